//! The contract-wide keys that bear on reach.

use super::{Change, Words, grants::wider_types};
use crate::contract::{Contract, HostPattern, Mode, Ports};

pub(super) fn gains(from: &Contract, to: &Contract, words: Words) -> Vec<Change> {
    let (a, b) = (&from.budget, &to.budget);
    let has_limits =
        [b.max_connections, b.max_bytes_out, b.max_names, b.max_requests, b.max_cost].iter().any(Option::is_some)
            || to.grants.iter().any(|grant| grant.max_bytes_out.is_some());
    let window = |per: Option<std::time::Duration>| per.map_or("a run".into(), |per| format!("{per:?}"));
    let cost = |micros: Option<u64>| micros.map(|micros| micros as f64 / 1e6);
    let mut found = vec![
        (
            "mode",
            (from.mode, to.mode)
                .eq(&(Mode::Enforce, Mode::Audit))
                .then(|| words.shift("every public host:", "enforce", "audit")),
        ),
        ("budget", words.limit("max_connections", a.max_connections, b.max_connections)),
        ("budget", words.limit("max_bytes_out", a.max_bytes_out, b.max_bytes_out)),
        ("budget", words.limit("max_names", a.max_names, b.max_names)),
        ("budget", words.limit("max_requests", a.max_requests, b.max_requests)),
        ("budget", words.limit("max_cost", cost(a.max_cost), cost(b.max_cost))),
        (
            "budget",
            b.per
                .filter(|&new| has_limits && a.per.is_none_or(|old| new < old))
                .map(|_| words.shift("counted over", window(a.per), window(b.per))),
        ),
        ("fetch", words.limit("max_redirects", Some(from.fetch.max_redirects), Some(to.fetch.max_redirects))),
        ("fetch", words.limit("timeout", Some(from.fetch.timeout), Some(to.fetch.timeout))),
        ("fetch", words.limit("max_bytes", Some(from.fetch.max_bytes), Some(to.fetch.max_bytes))),
        ("fetch", words.limit("max_chars", Some(from.fetch.max_chars), Some(to.fetch.max_chars))),
        ("fetch", wider_types("types", Some(&from.fetch.types), Some(&to.fetch.types), words)),
    ];
    for (ports, peers) in to.listen.iter().flat_map(|listen| listen.from.iter().map(|peers| (listen.ports, peers))) {
        let admitted: Vec<_> = from
            .listen
            .iter()
            .filter(|old| old.from.iter().any(|range| range.contains(peers)))
            .map(|old| old.ports)
            .collect();
        let is_new = |piece: &Ports| ports.overlaps(*piece) && !admitted.iter().any(|old| old.overlaps(*piece));
        let peers = if peers.addr().is_loopback() { "the host's loopback".into() } else { peers.to_string() };
        found.extend(
            Ports::pieces(admitted.iter().copied().chain([ports]))
                .into_iter()
                .filter(is_new)
                .map(|piece| ("listen", Some(words.gain(format_args!("connections to port {piece} from {peers}"))))),
        );
    }
    // A denial also rejects the answers that lead granted names to it, which no host of a grant would show.
    let grants_names = to
        .grants
        .iter()
        .flat_map(|grant| &grant.destinations)
        .any(|destination| !matches!(destination.host, HostPattern::Range(_)));
    let lifted = from
        .deny
        .iter()
        .flat_map(|entry| &entry.hosts)
        .filter(|host| grants_names && to.denying_pattern(host).is_none());
    found.extend(lifted.map(|host| ("deny", Some(words.gain(format_args!("granted names that resolve to {host}"))))));
    let released = from.cgroups.iter().filter(|old| {
        !to.cgroups
            .iter()
            .any(|new| new.matches('/').count() == old.matches('/').count() && crate::text::wildcard_matches(new, old))
    });
    found.extend(released.map(|pattern| ("cgroups", Some(words.shift(pattern, "guarded", "not guarded")))));
    found.dedup();
    found
        .into_iter()
        .filter_map(|(subject, change)| {
            Some(Change { subject: subject.into(), change: change?, rule: None, justification: None })
        })
        .collect()
}
