//! One request of a steered connection, from the client's bytes to the client's response.

use std::sync::Arc;

use agent_enforcer_common::{EventKind, Flow, Reason};
use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, StatusCode, Version, header, uri::Authority};
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use serde_json::json;

use super::{
    Failure, Gateway,
    download::Download,
    exchange::{Ask, logged_url, strip_hop_by_hop},
    origin::Dialect,
    tunnel::{self, Filters},
    upload::Upload,
};
use crate::{
    audit::Attempt,
    contract::{Host, Refusal, Scheme, Target, parse_url},
};

pub(super) type Reply = Response<Either<Download, Full<Bytes>>>;

/// What a connection's requests have in common.
pub(super) struct Client {
    pub flow: Flow,
    /// The host that TLS was set up for.
    pub tls: Option<Host>,
}

impl Gateway {
    pub(super) async fn respond(&self, client: &Client, mut request: Request<Incoming>) -> Reply {
        let wants_websocket = request.version() == Version::HTTP_11
            && request
                .headers()
                .get(header::UPGRADE)
                .is_some_and(|protocol| protocol.as_bytes().eq_ignore_ascii_case(b"websocket"));
        let upgrade = wants_websocket.then(|| hyper::upgrade::on(&mut request));
        let (mut head, body) = request.into_parts();
        let (target, url) = match locate(client, &head) {
            Ok(located) => located,
            Err(refusal) => {
                let attempt = Attempt::of_flow(EventKind::Request, &client.flow);
                self.account.note(client.tls.iter().fold(attempt, Attempt::to).denied(&refusal));
                let failure = Failure::Refused { reason: refusal.reason, detail: refusal.detail };
                return explain(&failure, &head.method, head.uri.path());
            }
        };
        let mut headers = std::mem::take(&mut head.headers);
        strip_hop_by_hop(&mut headers);
        let dialect = match head.version {
            _ if wants_websocket => Dialect::Http1,
            Version::HTTP_2 if client.tls.is_none() => Dialect::Http2,
            _ => Dialect::Either,
        };
        if wants_websocket {
            headers.extend(
                [(header::UPGRADE, "websocket"), (header::CONNECTION, "upgrade")]
                    .map(|(name, value)| (name, HeaderValue::from_static(value))),
            );
        }
        if head.version == Version::HTTP_2 {
            join_cookies(&mut headers);
        }
        let (path, query, asked) = (url.path(), head.uri.query(), Some(client.flow.asked.addr.into()));
        let (who, body) = (client.flow.who, Upload::streamed(body));
        let ask = Ask {
            who,
            target: target.clone(),
            method: head.method.clone(),
            path,
            query,
            headers,
            body,
            dialect,
            asked,
            fetch: None,
        };
        let mut response = match self.exchange(ask).await {
            Ok(response) => response,
            Err(failure) => return explain(&failure, &head.method, &logged_url(&target, path, query)),
        };
        // The client's connection has its own version, and hyper would close it after an HTTP/1.0 response.
        *response.version_mut() = head.version;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let lease = response.body().lease.clone();
            let Some(upgrade) = upgrade else {
                return explain(
                    &lease.fail(Failure::Transport("the origin switched protocols unasked".into())),
                    &head.method,
                    path,
                );
            };
            let filters = Filters { scrubber: response.body_mut().scrubber.take(), ..Filters::default() };
            tokio::spawn(switch(upgrade, hyper::upgrade::on(&mut response), lease, filters));
        }
        response.map(Either::Left)
    }
}

async fn switch(
    client: hyper::upgrade::OnUpgrade,
    origin: hyper::upgrade::OnUpgrade,
    lease: Arc<super::lease::Lease>,
    filters: Filters,
) {
    match tokio::try_join!(client, origin) {
        Ok((client, origin)) => tunnel::run(TokioIo::new(client), TokioIo::new(origin), lease, filters).await,
        Err(error) => drop(lease.fail(Failure::transport("the upgrade failed", &error))),
    }
}

/// Where the request is going. Every place that names a host must name the same one.
fn locate(client: &Client, head: &http::request::Parts) -> Result<(Target, url::Url), Refusal<'static>> {
    let invalid = |detail: &str| Refusal::new(Reason::InvalidUrl, detail.into());
    if head.method == Method::CONNECT {
        return Err(Refusal::new(Reason::ProtocolBlocked, "CONNECT would open a tunnel past inspection".into()));
    }
    if !head.uri.path().starts_with('/') {
        return Err(invalid("the request's target is not a path"));
    }
    let (scheme, port) = (if client.tls.is_some() { Scheme::Https } else { Scheme::Http }, client.flow.asked.port);
    let in_headers = head.headers.get_all(header::HOST).iter().map(|value| Authority::try_from(value.as_bytes()).ok());
    let mut named = in_headers.chain(head.uri.authority().cloned().map(Some));
    let first = named.next().unwrap_or_else(|| {
        client.tls.clone().unwrap_or(Host::Address(client.flow.asked.addr.into())).to_string().parse().ok()
    });
    let authority = first
        .filter(|authority| !authority.as_str().contains('@'))
        .ok_or_else(|| invalid("the Host header is malformed"))?;
    let (target, url) = parse_url(&format!("{}://{}:{port}{}", scheme.as_str(), authority.host(), head.uri.path()))?;
    if named.any(|other| other.as_ref() != Some(&authority)) || authority.port_u16().is_some_and(|named| named != port)
    {
        return Err(Refusal::new(
            Reason::NameMismatch,
            format!("the request names another host or port than {target}"),
        ));
    }
    match &client.tls {
        Some(host) if *host != target.host => Err(Refusal::new(
            Reason::NameMismatch,
            format!("TLS was set up for {host}, but the request is for {}", target.host),
        )),
        _ => Ok((target, url)),
    }
}

/// RFC 9113, 8.2.3: HTTP/2 may split a cookie that HTTP/1 needs whole.
fn join_cookies(headers: &mut http::HeaderMap) {
    let crumbs: Vec<_> = headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if crumbs.len() > 1
        && let Ok(cookie) = HeaderValue::from_bytes(&crumbs.join(&b"; "[..]))
    {
        headers.insert(header::COOKIE, cookie);
    }
}

/// 403 for what the contract refuses, 502 for what the origin did.
fn explain(failure: &Failure, method: &Method, url: &str) -> Reply {
    let (status, error, reason) = match failure {
        Failure::Refused { reason, .. } => (StatusCode::FORBIDDEN, "PolicyViolation", Some(reason.as_str())),
        Failure::Dns(_) | Failure::Transport(_) => (StatusCode::BAD_GATEWAY, "BadGateway", None),
    };
    let mut response = json_reply(
        status,
        &json!({ "error": error, "reason": reason, "detail": failure.to_string(), "url": url, "method": method.as_str() }),
    );
    if let Some(reason) = reason {
        response.headers_mut().insert("x-agentguard-block", HeaderValue::from_static("1"));
        response.headers_mut().insert("x-agentguard-reason", HeaderValue::from_static(reason));
    }
    response
}

pub(super) fn json_reply(status: StatusCode, body: &impl serde::Serialize) -> Reply {
    let mut text = Vec::new();
    crate::text::write_json(&mut text, body).expect("our replies are plain data");
    text.push(b'\n');
    let mut response = Response::new(Either::Right(Full::from(text)));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}
