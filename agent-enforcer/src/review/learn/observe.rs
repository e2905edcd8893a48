//! What a run needed, from its records.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use foldhash::{HashMap, HashSet};
use http::Method;

use crate::{
    audit::{EventKind, Record, Verdict},
    contract::{Host, Reason, Scheme, Target, judged, parse_url, private},
    text::plural,
};

/// More than any contract that someone could review; about 40 MB.
const MAX_TARGETS: usize = 50_000;

/// Paths of one host. Past this they are cut back, a segment at a time.
const MAX_PATHS: usize = 12;

const MAX_LISTED: usize = 16;

#[derive(Debug, Default)]
pub(super) struct Need {
    /// Methods by path.
    pub requests: BTreeMap<String, Vec<Method>>,
    /// How many segments of a path are kept; all if absent.
    pub depth: Option<usize>,
    /// Some traffic was not inspected, so its requests are unknown.
    pub is_direct: bool,
    pub is_lookup_only: bool,
    pub has_refused_payload: bool,
    pub private: BTreeSet<IpAddr>,
    pub processes: BTreeSet<String>,
}

#[derive(Default)]
pub(super) struct Observations {
    agents: BTreeSet<String>,
    /// A bare connection counts as `Tcp` until the end, when it is known whether TLS or HTTP followed.
    needs: HashMap<Target, Need>,
    lookups: HashMap<Host, Need>,
    /// Addresses and ports at which a name was spoken.
    named: HashSet<(IpAddr, u16)>,
    listen: BTreeMap<u16, BTreeSet<IpAddr>>,
    unfit: BTreeSet<String>,
    lost: u64,
    is_full: bool,
}

type Findings = (BTreeSet<String>, BTreeMap<u16, BTreeSet<IpAddr>>, Vec<String>, BTreeMap<Target, Need>);

impl Observations {
    pub fn add(&mut self, record: &Record) {
        if let Some(agent) =
            record.agent.as_deref().filter(|agent| self.agents.len() < MAX_LISTED && !self.agents.contains(*agent))
        {
            self.agents.insert(agent.into());
        }
        self.lost = self.lost.saturating_add(if record.event == EventKind::Lost { record.attempts() } else { 0 });
        if record.verdict.is_none() || record.expected.is_some() || record.event == EventKind::Close {
            return;
        }
        if let (Some(_), Some(port), Some(peer)) = (record.direction, record.port, record.address) {
            let peers = self.listen.entry(port).or_default();
            return peers.extend(
                (peers.len() < MAX_LISTED && record.reason != Some(Reason::DenylistMatch)).then_some(judged(peer)),
            );
        }
        let is_for_a_grant = record.reason.is_none_or(|reason| {
            use Reason::*;
            matches!(
                reason,
                NotInAllowlist
                    | GrantExpired
                    | PinExpired
                    | PrivateAddress
                    | NameMismatch
                    | PathBlocked
                    | MethodBlocked
                    | PayloadBlocked
            )
        });
        let is_raw_on_tls = record.event == EventKind::Tls
            && record.reason == Some(Reason::ProtocolBlocked)
            && record.verdict == Some(Verdict::WouldDeny);
        if !((is_for_a_grant || is_raw_on_tls) && self.note(record, is_raw_on_tls).is_some())
            && record.is_denial()
            && self.unfit.len() < 200
        {
            self.unfit.insert(format!(
                "{}: {}, which no new grant changes",
                record.describe(),
                record.reason.map_or("", Reason::as_str)
            ));
        }
    }

    fn note(&mut self, record: &Record, is_raw_on_tls: bool) -> Option<()> {
        let url = record.url.as_deref().and_then(|url| parse_url(url).ok());
        let host = match record.peer()? {
            Host::Address(address) => Host::Address(judged(address)),
            name => name,
        };
        let scheme = match (record.event, record.protocol.as_deref()) {
            (EventKind::Tls, _) if !is_raw_on_tls => Scheme::Https,
            (_, Some("udp")) => Scheme::Udp,
            _ => Scheme::Tcp,
        };
        let has_room = self.needs.len() + self.lookups.len() < MAX_TARGETS;
        let need = if record.event == EventKind::Dns {
            entry(&mut self.lookups, host, has_room)
        } else {
            let target = url.as_ref().map_or_else(
                || Some(Target { scheme, host, port: record.port? }),
                |(target, _)| Some(target.clone()),
            )?;
            self.named.extend(
                record
                    .address
                    .filter(|_| target.scheme.is_web() && self.named.len() < MAX_TARGETS)
                    .map(|address| (judged(address), target.port)),
            );
            entry(&mut self.needs, target, has_room)
        };
        self.is_full |= need.is_none();
        let Some(need) = need else { return Some(()) };
        need.is_direct |= record.event == EventKind::Tls;
        need.has_refused_payload |= record.reason == Some(Reason::PayloadBlocked);
        need.private.extend(
            record
                .address
                .filter(|&address| private::is_private(address, &[]) || record.reason == Some(Reason::PrivateAddress))
                .map(judged)
                .filter(|_| need.private.len() < MAX_LISTED),
        );
        if let Some(process) =
            record.process.as_deref().filter(|process| need.processes.len() < 4 && !need.processes.contains(*process))
        {
            need.processes.insert(process.into());
        }
        if let (Some((_, url)), Some(method)) = (url, record.method.as_deref()) {
            need.add_request(url.path(), method.parse().ok()?);
        }
        Some(())
    }

    pub fn finish(mut self) -> Findings {
        let web: HashSet<_> = self
            .needs
            .keys()
            .filter(|target| target.scheme.is_web())
            .map(|target| (target.host.clone(), target.port))
            .collect();
        let mut needs = BTreeMap::new();
        for (mut target, need) in self.needs {
            if target.scheme == Scheme::Tcp && !need.is_direct {
                if web.contains(&(target.host.clone(), target.port))
                    || target.host.literal().is_some_and(|address| self.named.contains(&(address, target.port)))
                {
                    continue;
                }
                // A connection that failed before it spoke, or plain HTTP, which audit mode does not read.
                target.scheme = [Scheme::Https, Scheme::Http]
                    .into_iter()
                    .find(|scheme| scheme.default_port() == Some(target.port) && target.host.literal().is_none())
                    .unwrap_or(Scheme::Tcp);
            }
            needs.insert(target, need);
        }
        let mut reached = HashSet::default();
        for (target, need) in &mut needs {
            need.private.extend(self.lookups.get(&target.host).into_iter().flat_map(|lookup| &lookup.private));
            reached.insert(target.host.clone());
        }
        self.lookups.retain(|host, _| !reached.contains(host));
        needs.extend(self.lookups.into_iter().map(|(host, need)| {
            (Target { scheme: Scheme::Https, host, port: 443 }, Need { is_lookup_only: true, ..need })
        }));
        let full = self.is_full.then(|| format!("destinations past the first {MAX_TARGETS}"));
        let lost = (self.lost > 0).then(|| format!("{} that went unrecorded", plural(self.lost, "attempt")));
        (self.agents, self.listen, self.unfit.into_iter().chain(full).chain(lost).collect(), needs)
    }
}

fn entry<K: std::hash::Hash + Eq>(map: &mut HashMap<K, Need>, key: K, has_room: bool) -> Option<&mut Need> {
    if has_room { Some(map.entry(key).or_default()) } else { map.get_mut(&key) }
}

impl Need {
    fn add_request(&mut self, path: &str, method: Method) {
        // A `*` or a comma cannot stand in a destination, so the path ends before its segment.
        let segments =
            path.split('/').skip(1).take_while(|segment| !segment.is_empty() && !segment.contains(['*', ',']));
        let path: String = segments.take(self.depth.unwrap_or(usize::MAX)).flat_map(|segment| ["/", segment]).collect();
        let methods = self.requests.entry(path).or_default();
        if !methods.contains(&method) {
            methods.push(method);
        }
        if self.requests.len() > MAX_PATHS {
            self.depth = self.requests.keys().map(|path| path.matches('/').count().saturating_sub(1)).max();
            for (path, methods) in std::mem::take(&mut self.requests) {
                methods.into_iter().for_each(|method| self.add_request(&path, method));
            }
        }
    }
}
