//! Connections to origins: only to checked addresses, only over verified TLS, and kept for reuse.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use agent_enforcer_common::Reason;
use foldhash::HashMap;
use http::{Request, Response, Uri, Version, header};
use hyper::{
    body::{Body, Incoming},
    client::conn::{http1, http2},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use rustix::net::SocketType;
use rustls::{ClientConfig, RootCertStore, pki_types::ServerName};
use tokio::{
    io::{AsyncRead, AsyncWrite, BufReader},
    net::{TcpSocket, TcpStream},
};

use super::{Failure, Gateway, connection::MAX_HEAD_BYTES, lease::Lease, trust::host_roots, upload::Upload};
use crate::{
    contract::{Grant, Host, Refusal, Scheme, Target},
    policy::Policy,
    resolver,
};

/// For the look-up, the TCP handshake and the TLS handshake together.
const CONNECT_TIME: Duration = Duration::from_secs(15);

/// How long one address has before the next is tried too.
const PATIENCE: Duration = Duration::from_millis(250);

/// rustls by itself reads 4 kB at a time, which makes a download mostly system calls.
const READ_BYTES: usize = 128 << 10;

const IDLE_TIME: Duration = Duration::from_secs(30);

/// Idle connections of one guard.
const MAX_IDLE: usize = 256;

/// Which HTTP to speak to the origin.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Dialect {
    /// As TLS negotiates; HTTP/1.1 without TLS.
    Either,
    /// For an upgrade.
    Http1,
    /// Without TLS, because the client did so.
    Http2,
}

/// How to reach one origin for one request.
pub(super) struct Route<'a> {
    pub policy: &'a Policy,
    pub grant: Option<&'a Grant>,
    pub lease: &'a Lease,
    /// The address that the workload connected to.
    pub asked: Option<IpAddr>,
}

type Links = HashMap<(Target, Dialect), Vec<Link>>;

#[derive(Default)]
pub(super) struct Pool(Mutex<(Links, usize)>);

struct Link {
    sender: Sender,
    address: IpAddr,
    used: Instant,
}

enum Sender {
    Http1(http1::SendRequest<Upload>),
    Http2(http2::SendRequest<Upload>),
}

/// An HTTP/1 connection in use. Dropped, it closes. HTTP/2 ones are shared and stay in the pool.
pub(super) struct Loan(Option<(Arc<Pool>, (Target, Dialect), Link)>);

impl Loan {
    pub fn give_back(self) {
        if let Some((pool, key, link)) = self.0 {
            pool.put(key, link);
        }
    }
}

impl Pool {
    fn take(&self, key: &(Target, Dialect), is_fit: impl Fn(IpAddr) -> bool) -> Option<Link> {
        let (all, count) = &mut *self.0.lock();
        let links = all.get_mut(key)?;
        while let Some(link) = links.pop() {
            *count -= 1;
            match &link.sender {
                _ if !is_fit(link.address) => {}
                Sender::Http1(sender) if !sender.is_closed() => return Some(link),
                Sender::Http2(sender) if !sender.is_closed() => {
                    links.push(Link {
                        sender: Sender::Http2(sender.clone()),
                        address: link.address,
                        used: Instant::now(),
                    });
                    *count += 1;
                    return Some(link);
                }
                Sender::Http1(_) | Sender::Http2(_) => {}
            }
        }
        None
    }

    fn put(&self, key: (Target, Dialect), link: Link) {
        let (all, count) = &mut *self.0.lock();
        if *count < MAX_IDLE {
            *count += 1;
            all.entry(key).or_default().push(Link { used: Instant::now(), ..link });
        }
    }

    pub fn close_idle(&self) {
        let (all, count) = &mut *self.0.lock();
        all.values_mut().for_each(|links| links.retain(|link| link.used.elapsed() < IDLE_TIME));
        all.retain(|_, links| !links.is_empty());
        *count = all.values().map(Vec::len).sum();
    }
}

impl Gateway {
    /// `request` has a URI in origin form and a `Host` header.
    pub(super) async fn send(
        &self,
        route: &Route<'_>,
        dialect: Dialect,
        mut request: Request<Upload>,
    ) -> Result<(Response<Incoming>, Loan), Failure> {
        let target = &route.lease.purpose.target;
        let key = (target.clone(), dialect);
        let is_fit =
            |address| route.policy.contract.may_dial(route.grant, &target.host, address, route.policy.world()).is_ok();
        loop {
            let mut reused = self.pool.take(&key, is_fit);
            if let Some(Link { sender: Sender::Http1(sender), .. }) = &mut reused
                && sender.ready().await.is_err()
            {
                continue;
            }
            // The origin may close an idle connection just as we use it. A request that changes nothing is then sent again.
            let spare = (reused.is_some() && request.method().is_safe() && request.body().is_end_stream())
                .then(|| copy(&request));
            let was_reused = reused.is_some();
            let mut link = match reused {
                Some(link) => link,
                None => Box::pin(self.open(route, &key)).await?,
            };
            route.lease.connected(link.address);
            let sent = match &mut link.sender {
                Sender::Http1(sender) => sender.try_send_request(request).await,
                Sender::Http2(sender) => sender.try_send_request(for_http2(request, target)).await,
            };
            let mut error = match sent {
                Ok(response) => {
                    return Ok((
                        response,
                        Loan(matches!(link.sender, Sender::Http1(_)).then(|| (self.pool.clone(), key, link))),
                    ));
                }
                Err(error) => error,
            };
            let unsent = error.take_message().filter(|_| was_reused).map(for_http1);
            let error = error.into_error();
            request = unsent
                .or(spare.filter(|_| !error.is_parse()))
                .ok_or_else(|| Failure::transport("the origin gave no valid response", &error))?;
        }
    }

    async fn open(&self, route: &Route<'_>, key: &(Target, Dialect)) -> Result<Link, Failure> {
        let (target, dialect) = key;
        // The kernel has counted a steered connection already.
        if route.lease.purpose.via_fetch && !self.account.take_connection() {
            route.lease.exceed(Reason::BudgetExceeded, "max_connections is used up".into())?;
        }
        let opening = async {
            let (stream, address) = self.dial(route).await?;
            let sender = if target.scheme == Scheme::Https {
                let name = match &target.host {
                    Host::Name(name) => ServerName::try_from(name.to_string())
                        .map_err(|error| Failure::transport("the name does not suit TLS", &error))?,
                    Host::Address(address) => ServerName::from(*address),
                };
                let connector =
                    tokio_rustls::TlsConnector::from(CLIENTS[usize::from(*dialect == Dialect::Http1)].clone());
                let stream = connector
                    .connect(name, BufReader::with_capacity(READ_BYTES, stream))
                    .await
                    .map_err(|error| Failure::transport("TLS to the origin failed", &error))?;
                let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
                handshake(stream, is_http2).await
            } else {
                handshake(stream, *dialect == Dialect::Http2).await
            };
            Ok(Link {
                sender: sender.map_err(|error| Failure::transport("the origin does not speak HTTP", &error))?,
                address,
                used: Instant::now(),
            })
        };
        let link = within_connect_time(opening).await?;
        if let Sender::Http2(sender) = &link.sender {
            self.pool.put(key.clone(), Link { sender: Sender::Http2(sender.clone()), ..link });
        }
        Ok(link)
    }

    /// Connects to an address that was checked, and to no other: there is no second look-up to rebind.
    pub(super) async fn dial(&self, route: &Route<'_>) -> Result<(TcpStream, IpAddr), Failure> {
        let Target { host, port, .. } = &route.lease.purpose.target;
        let mut addresses = self.addresses(route).await?;
        let check =
            |&address: &IpAddr| route.policy.contract.may_dial(route.grant, host, address, route.policy.world());
        if matches!(host, Host::Name(name) if name.is_localhost()) {
            addresses.retain(|address| check(address).is_ok());
        }
        addresses.iter().try_for_each(check).or_else(|refusal| route.lease.refuse(&refusal))?;
        // The workload's choice first, then the two families in turn.
        addresses.sort_by_key(|&address| Some(address) != route.asked);
        let mut seen = [0, 0];
        addresses.sort_by_cached_key(|address| {
            seen[usize::from(address.is_ipv4())] += 1;
            seen[usize::from(address.is_ipv4())]
        });
        let tries = addresses.into_iter().take(8).map(|address| async move {
            let peer = SocketAddr::new(address.to_canonical(), *port);
            let socket =
                TcpSocket::from_std_stream(self.resolver.steward.socket(peer.ip(), SocketType::STREAM)?.into());
            socket.set_nodelay(true)?;
            socket.set_keepalive(true)?;
            socket.connect(peer).await.map(|stream| (stream, address))
        });
        crate::race::staggered(tries, PATIENCE).await.map_err(|error| match error {
            Some(error) => Failure::transport("cannot connect to the origin", &error),
            None => Failure::Dns(format!("{host} has no address")),
        })
    }

    async fn addresses(&self, route: &Route<'_>) -> Result<Vec<IpAddr>, Failure> {
        let name = match &route.lease.purpose.target.host {
            Host::Address(address) => return Ok(vec![*address]),
            Host::Name(name) if name.is_localhost() => {
                return Ok(vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]);
            }
            Host::Name(name) => name,
        };
        let pinned = route.asked.map(|_| self.resolver.steward.pinned(name)).unwrap_or_default();
        if !pinned.is_empty() {
            return Ok(pinned);
        }
        if !self.account.take_name(&route.policy.contract, name) {
            route.lease.exceed(Reason::BudgetExceeded, "max_names is used up".into())?;
        }
        self.resolver.addresses(name).await.map_err(|failure| match failure {
            resolver::Failure::Unavailable(why) => Failure::Dns(why),
            resolver::Failure::Refused(attempt) => {
                let rule = attempt.rule.as_ref().map(|rule| &rule.0);
                let refusal = Refusal {
                    reason: attempt.reason.unwrap_or(Reason::PrivateAddress),
                    detail: attempt.detail.clone().unwrap_or_default(),
                    rule,
                    grant: None,
                };
                route.lease.refuse(&refusal).err().unwrap_or(Failure::Dns(refusal.detail))
            }
        })
    }
}

pub(super) async fn within_connect_time<T>(opening: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    let too_slow = |_| Failure::Transport(format!("no connection to the origin within {CONNECT_TIME:?}"));
    tokio::time::timeout(CONNECT_TIME, opening).await.map_err(too_slow)?
}

/// For either HTTP, and for HTTP/1.1 alone.
static CLIENTS: LazyLock<[Arc<ClientConfig>; 2]> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(host_roots().iter().cloned());
    let roots = Arc::new(roots);
    [&["h2", "http/1.1"][..], &["http/1.1"]].map(|protocols| {
        let builder = ClientConfig::builder_with_provider(super::CRYPTO.clone()).with_safe_default_protocol_versions();
        let mut config = builder
            .expect("the provider has suites for both versions")
            .with_root_certificates(roots.clone())
            .with_no_client_auth();
        config.alpn_protocols = protocols.iter().map(|name| name.as_bytes().into()).collect();
        Arc::new(config)
    })
});

async fn handshake(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    is_http2: bool,
) -> hyper::Result<Sender> {
    let stream = TokioIo::new(stream);
    if is_http2 {
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder
            .max_header_list_size(MAX_HEAD_BYTES as u32)
            .initial_stream_window_size(2 << 20)
            .initial_connection_window_size(64 << 20);
        let (sender, connection) = builder.handshake(stream).await?;
        tokio::spawn(connection);
        return Ok(Sender::Http2(sender));
    }
    let (sender, connection) =
        http1::Builder::new().max_buf_size(super::connection::BUFFER_BYTES).handshake(stream).await?;
    tokio::spawn(connection.with_upgrades());
    Ok(Sender::Http1(sender))
}

fn copy(request: &Request<Upload>) -> Request<Upload> {
    let mut copy = Request::new(Upload::default());
    (*copy.method_mut(), *copy.uri_mut(), *copy.headers_mut()) =
        (request.method().clone(), request.uri().clone(), request.headers().clone());
    copy
}

/// HTTP/2 has the host in the URI.
fn for_http2(mut request: Request<Upload>, target: &Target) -> Request<Upload> {
    let mut parts = std::mem::take(request.uri_mut()).into_parts();
    parts.scheme =
        Some(if target.scheme == Scheme::Https { http::uri::Scheme::HTTPS } else { http::uri::Scheme::HTTP });
    parts.authority = request.headers_mut().remove(header::HOST).and_then(|host| host.as_bytes().try_into().ok());
    *request.uri_mut() = Uri::from_parts(parts).unwrap_or_default();
    *request.version_mut() = Version::HTTP_2;
    request
}

fn for_http1(mut request: Request<Upload>) -> Request<Upload> {
    let parts = std::mem::take(request.uri_mut()).into_parts();
    request.headers_mut().extend(parts.authority.and_then(|host| Some((header::HOST, host.as_str().try_into().ok()?))));
    *request.uri_mut() = parts.path_and_query.map(Uri::from).unwrap_or_default();
    *request.version_mut() = Version::HTTP_11;
    request
}
