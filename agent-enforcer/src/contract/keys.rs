//! Holds a request to the keys of one grant that covers its host and path.

use http::{HeaderMap, HeaderValue, Method};

use super::{Body, Contract, Grant, Reason, Refusal, Request, World};

/// Many frameworks let a header stand in for the method, and some for the path.
const METHOD_OVERRIDES: &[&str] = &["x-http-method-override", "x-http-method", "x-method-override"];
const PATH_OVERRIDES: &[&str] = &["x-original-url", "x-rewrite-url"];

impl Contract {
    /// Judges a request under one grant. `Ok(Some(limit))` asks for the body; an error tells how far it got.
    pub(super) fn under<'c>(
        &self,
        grant: &'c Grant,
        request: &Request<'_>,
        world: World<'_>,
    ) -> Result<Option<u64>, (u8, Refusal<'c>)> {
        let (rules, id, method) = (grant.rules(), &grant.ticket.id, request.method);
        let refuse = |stage, reason, detail| Err((stage, Refusal::by(grant, reason, detail)));
        if !self.admits_name(grant, &request.target.host) {
            return refuse(0, Reason::PrivateAddress, format!("grant {id:?} has no `private` key"));
        }
        if !grant.is_live(world.now) {
            return Err((1, Refusal::ended(grant)));
        }
        if rules.fetch_only && !request.via_fetch {
            return refuse(2, Reason::NotInAllowlist, format!("grant {id:?} is usable only through the fetch tool"));
        }
        if rules.methods.as_ref().is_some_and(|methods| !methods.contains(method)) {
            return refuse(3, Reason::MethodBlocked, format!("grant {id:?} does not permit {method}"));
        }
        let overrides = |names| overrides(request.headers, names);
        let permits = |methods: &Vec<Method>, value: &HeaderValue| {
            methods.iter().any(|method| value.as_bytes().eq_ignore_ascii_case(method.as_str().as_bytes()))
        };
        if rules
            .methods
            .iter()
            .chain(&self.methods)
            .any(|methods| overrides(METHOD_OVERRIDES).any(|value| !permits(methods, value)))
        {
            return refuse(
                3,
                Reason::MethodBlocked,
                format!("a header asks for a method that grant {id:?} does not permit"),
            );
        }
        if overrides(PATH_OVERRIDES).next().is_some() {
            return refuse(3, Reason::PathBlocked, "a header asks the server for another path".into());
        }
        if method == Method::TRACE && !rules.secret_headers.is_empty() {
            return refuse(3, Reason::MethodBlocked, "TRACE would echo the credential".into());
        }
        if !rules.websocket && request.headers.is_some_and(|headers| headers.contains_key(http::header::UPGRADE)) {
            return refuse(
                3,
                Reason::ProtocolBlocked,
                format!("grant {id:?} does not permit upgrades; see `websocket`"),
            );
        }
        let takes_no_body = self.only_reads(request.target.scheme, grant);
        match (&rules.payload_class, request.body) {
            (Some(class), _) => class
                .check(request)
                .or_else(|why| refuse(4, Reason::PayloadBlocked, format!("{why} (payload class {:?})", class.name))),
            (None, Body::Coming(None)) if takes_no_body => Ok(Some(0)),
            (None, body) if takes_no_body && body.len() != Some(0) => {
                refuse(4, Reason::PayloadBlocked, format!("grant {id:?} only reads, so it takes no body"))
            }
            (None, _) => Ok(None),
        }
    }
}

/// Servers in the manner of CGI read `_` and `.` in a name as `-` (RFC 3875, 4.1.18).
fn overrides<'h>(headers: Option<&'h HeaderMap>, names: &'static [&str]) -> impl Iterator<Item = &'h HeaderValue> {
    let is_alike = |given: &str, known: &str| {
        given.len() == known.len()
            && given.bytes().zip(known.bytes()).all(|(a, b)| a == b || (b == b'-' && !a.is_ascii_alphanumeric()))
    };
    let named =
        headers.into_iter().flatten().filter(move |(name, _)| names.iter().any(|known| is_alike(name.as_str(), known)));
    named.map(|(_, value)| value)
}
