//! Seeded random contracts, and a naive evaluator that shares no code with the product.

use fastrand::Rng;

use crate::network::{API, API6, OTHER, PRIVATE};

pub const NAMES: [(&str, &str); 7] = [
    ("example.com", API),
    ("a.example.com", API),
    ("x.a.example.com", API),
    ("b.example.com", OTHER),
    ("badexample.com", API),
    ("six.example.org", API6),
    ("db.internal.example", PRIVATE),
];
pub const ADDRESSES: [&str; 4] = [API, OTHER, PRIVATE, API6];
pub const METHODS: [&str; 2] = ["GET", "POST"];
pub const PATHS: [&str; 5] = ["/", "/v1/", "/v1/admin/", "/v1/admins/", "/v10/"];
pub const SERVICES: [(&str, u16); 10] = [
    ("https", 443),
    ("https", 8443),
    ("http", 80),
    ("http", 8080),
    ("tcp", 7000),
    ("tcp", 7001),
    ("tcp", 7002),
    ("udp", 7000),
    ("udp", 7001),
    ("udp", 7002),
];

const WILDCARDS: [&str; 4] = ["*", "*.example.com", "*.a.example.com", "*.internal.example"];

/// Each with its prefix length and the addresses that it holds.
const RANGES: [(&str, usize, &[&str]); 5] = [
    (API, 32, &[API]),
    (OTHER, 32, &[OTHER]),
    ("93.184.216.0/24", 24, &[API, OTHER]),
    ("10.20.0.0/16", 16, &[PRIVATE]),
    ("[2606:2800:220::/48]", 48, &[API6]),
];

#[derive(Clone, Debug)]
struct Grant {
    scheme: &'static str,
    host: &'static str,
    ports: (u16, u16),
    path: &'static str,
    method: Option<&'static str>,
    is_live: bool,
}

#[derive(Clone, Debug)]
pub struct Model {
    grants: Vec<Grant>,
    deny: Vec<&'static str>,
    opens_private: bool,
}

pub fn pick<T: Copy>(random: &mut Rng, all: &[T]) -> T {
    all[random.usize(..all.len())]
}

/// How specific `pattern` is, if it covers `host`.
fn rank(pattern: &str, host: &str) -> Option<usize> {
    if let Some((_, bits, addresses)) = RANGES.iter().find(|range| range.0 == pattern) {
        return addresses.contains(&host).then_some(*bits);
    }
    match pattern.strip_prefix("*.") {
        _ if ADDRESSES.contains(&host) => None,
        Some(parent) => (host == parent || host.ends_with(&pattern[1..])).then_some(parent.len()),
        None if pattern == "*" => Some(0),
        None => (pattern == host).then_some(usize::MAX),
    }
}

impl Model {
    pub fn random(random: &mut Rng) -> Self {
        let host = |random: &mut Rng, with_ranges| match random.u8(..if with_ranges { 6 } else { 4 }) {
            0 | 1 => pick(random, &NAMES).0,
            2 | 3 => pick(random, &WILDCARDS),
            _ => pick(random, &RANGES).0,
        };
        let grant = |random: &mut Rng| {
            let (scheme, port) = pick(random, &SERVICES);
            let is_web = scheme.starts_with("http");
            Grant {
                scheme,
                host: host(random, !is_web),
                ports: (port, if is_web { port } else { random.u16(port..=7002) }),
                path: if is_web && random.u8(..3) == 0 { pick(random, &PATHS[1..3]) } else { "/" },
                method: (is_web && random.u8(..3) == 0).then(|| pick(random, &METHODS)),
                is_live: random.u8(..5) > 0,
            }
        };
        Self {
            grants: (0..random.u8(1..30)).map(|_| grant(random)).collect(),
            deny: (0..random.u8(..3))
                .map(|_| host(random, true))
                .filter(|host| *host != "*" && !host.starts_with('['))
                .collect(),
            opens_private: random.bool(),
        }
    }

    /// Removing a grant can widen reach, since a wider one then decides.
    pub fn without_one(&self, random: &mut Rng) -> Self {
        let mut other = self.clone();
        if random.u8(..4) > 0 || other.deny.pop().is_none() {
            other.grants.remove(random.usize(..other.grants.len()));
        }
        other
    }

    pub fn toml(&self) -> String {
        let grant = |(at, Grant { scheme, host, ports: (first, last), path, method, is_live }): (usize, &Grant)| {
            let (ports, path) = (
                if first == last { first.to_string() } else { format!("{first}-{last}") },
                if *path == "/" { "" } else { path },
            );
            let methods = method.map(|method| format!("methods = [\"{method}\"]\n")).unwrap_or_default();
            let private = if self.opens_private && RANGES.iter().all(|range| range.0 != *host) {
                "private = \"10.20.0.0/16\"\n"
            } else {
                ""
            };
            let expiry = if *is_live { "" } else { "expires_at = 2020-01-01\n" };
            crate::grant(
                &format!("{scheme}://{host}:{ports}{path}"),
                &format!("id = \"g{at}\"\n{methods}{private}{expiry}"),
            )
        };
        format!("deny = {:?}\n{}", self.deny, self.grants.iter().enumerate().map(grant).collect::<String>())
    }

    /// What `check` must say, knowing no name's address.
    pub fn allows(&self, (scheme, port): (&str, u16), host: &str, method: &str, path: &str) -> bool {
        let mut grants: Vec<_> = self
            .grants
            .iter()
            .filter(|grant| grant.scheme == scheme && (grant.ports.0..=grant.ports.1).contains(&port))
            .collect();
        let narrowest = grants.iter().filter_map(|grant| rank(grant.host, host)).max();
        grants
            .retain(|grant| narrowest.is_some() && rank(grant.host, host) == narrowest && path.starts_with(grant.path));
        let longest = grants.iter().map(|grant| grant.path.len()).max();
        !self.denies(host)
            && grants.iter().any(|grant| {
                Some(grant.path.len()) == longest && grant.is_live && grant.method.is_none_or(|only| only == method)
            })
    }

    /// Whether a request for a name gets to its address.
    pub fn delivers(&self, service: (&str, u16), (name, address): (&str, &str), method: &str, path: &str) -> bool {
        !self.denies(address) && (address != PRIVATE || self.opens_private) && self.allows(service, name, method, path)
    }

    pub fn delivers_any(&self, service: (&str, u16), name: (&str, &str)) -> bool {
        METHODS.iter().any(|method| PATHS.iter().any(|path| self.delivers(service, name, method, path)))
    }

    pub fn resolves(&self, name: (&str, &str)) -> bool {
        SERVICES.iter().any(|&service| self.delivers_any(service, name))
    }

    /// Whether raw bytes get to an address, once every name has been looked up.
    pub fn carries(&self, service: (&str, u16), address: &str) -> bool {
        self.allows(service, address, "GET", "/")
            || NAMES.iter().any(|&name| name.1 == address && self.delivers_any(service, name))
    }

    fn denies(&self, host: &str) -> bool {
        self.deny.iter().any(|pattern| rank(pattern, host).is_some())
    }
}
