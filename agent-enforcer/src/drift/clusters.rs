//! Denied destinations that are new to an agent and have something in common.

use std::{collections::VecDeque, hash::BuildHasher, net::IpAddr};

use foldhash::{HashMap, HashSet, fast::FixedState};
use ipnet::IpNet;

use crate::{
    audit::{Alert, Record},
    contract::{HostName, Reason, private},
};

/// Active windows over which new destinations add up to a cluster: an hour of steady work.
const SPAN: u64 = 12;

/// A cluster is news with `least` new destinations, if the agent's own pace would bunch them so less often than `chance`.
#[derive(Clone, Copy)]
struct Bar {
    least: usize,
    chance: f64,
}

const METADATA: Bar = Bar { least: 1, chance: f64::INFINITY };
const CLASS: Bar = Bar { least: 3, chance: 1e-2 };
/// Typos gather in the domains that an agent uses, so this bar is the highest.
const PLACE: Bar = Bar { least: 4, chance: 1e-5 };

/// What one agent remembers; about 1 MB when full. Past it, the older half is forgotten.
const MAX_SEEN: usize = 20_000;
const MAX_CLUSTERS: usize = 1000;

const MAX_NAMED: usize = 10;

#[derive(Default)]
pub(super) struct Clusters {
    /// The newer half, then the older.
    seen: [HashSet<u64>; 2],
    clusters: HashMap<String, Cluster>,
}

#[derive(Default)]
struct Cluster {
    /// The latest new destinations: the window, the name and the denials of each.
    recent: VecDeque<(u64, String, u64)>,
    /// New destinations before those.
    earlier: u64,
    quiet_until: u64,
}

pub(super) fn identity(record: &Record) -> u64 {
    match &record.host {
        Some(host) => FixedState::default().hash_one(host),
        None => FixedState::default().hash_one(record.address),
    }
}

impl Clusters {
    /// `age` counts the agent's active windows before this one.
    pub fn observe(&mut self, record: &Record, age: u64) -> Vec<Alert> {
        let key = identity(record);
        if self.seen[0].len() >= MAX_SEEN / 2 {
            self.seen = [HashSet::default(), std::mem::take(&mut self.seen[0])];
        }
        if !self.seen[0].insert(key) || self.seen[1].contains(&key) || !record.is_denial() {
            return Vec::new();
        }
        let Some(name) =
            record.host.as_deref().map(str::to_owned).or(record.address.map(|address| address.to_string()))
        else {
            return Vec::new();
        };
        let class = class_of(record)
            .map(|class| (format!("class {class}"), if class == "metadata" { METADATA } else { CLASS }));
        let place = match (&record.host, record.address) {
            (Some(host), _) => registered_domain(host).map(|domain| format!("domain {domain}")),
            (None, address) => address.and_then(range_of).map(|range| format!("range {range}")),
        };
        let mut alerts = Vec::new();
        for (label, bar) in class.into_iter().chain(place.map(|place| (place, PLACE))) {
            if self.clusters.len() >= MAX_CLUSTERS && !self.clusters.contains_key(&label) {
                self.forget_smallest();
            }
            let cluster = self.clusters.entry(label.clone()).or_default();
            if cluster.add(age, &name, record.attempts(), bar) {
                let destinations =
                    cluster.recent.iter().rev().take(MAX_NAMED).rev().map(|(_, name, _)| name.clone()).collect();
                alerts.push(Alert::NewCluster {
                    cluster: label,
                    destinations,
                    denials: cluster.recent.iter().fold(0, |sum, (.., denials)| sum.saturating_add(*denials)),
                });
            }
        }
        alerts
    }

    /// Frees half of the room at once, so that a flood of new domains costs little for each.
    fn forget_smallest(&mut self) {
        let size = |cluster: &Cluster| {
            (cluster.earlier + cluster.recent.len() as u64, cluster.recent.back().map(|newest| newest.0))
        };
        let mut all: Vec<_> = self.clusters.drain().collect();
        all.sort_by(|a, b| (size(&b.1), &b.0).cmp(&(size(&a.1), &a.0)));
        self.clusters.extend(all.into_iter().take(MAX_CLUSTERS / 2));
    }
}

impl Cluster {
    /// Returns whether the cluster has just become news.
    fn add(&mut self, age: u64, name: &str, denials: u64, bar: Bar) -> bool {
        while self.recent.pop_front_if(|(window, ..)| *window + SPAN <= age).is_some()
            || (self.recent.len() >= 64 && self.recent.pop_front().is_some())
        {
            self.earlier += 1;
        }
        // In an agent's first window everything is new, and all of it is history.
        if age == 0 {
            self.earlier += 1;
            return false;
        }
        self.recent.push_back((age, name.into(), denials));
        let share = (age - self.recent[0].0 + 1) as f64 / (age + 1) as f64;
        let is_unlikely = binomial_tail(self.recent.len(), self.earlier + self.recent.len() as u64, share) < bar.chance;
        let is_news = age >= self.quiet_until && self.recent.len() >= bar.least && is_unlikely;
        if is_news || age < self.quiet_until {
            self.quiet_until = age + SPAN;
        }
        is_news
    }
}

/// The chance that `count` or more of `total` arrivals, at an even pace, fall into one `share` of the time.
fn binomial_tail(count: usize, total: u64, share: f64) -> f64 {
    let step = |term: &mut f64, at: u64| {
        Some(std::mem::replace(term, *term * (total - at) as f64 / (at + 1) as f64 * share / (1.0 - share)))
    };
    1.0 - (0..count as u64).scan((1.0 - share).powf(total as f64), step).sum::<f64>()
}

pub fn registered_domain(host: &str) -> Option<&str> {
    psl::domain_str(host)
}

/// `metadata`, `private` or `government`, if the destination is one.
pub fn class_of(record: &Record) -> Option<&'static str> {
    let name = record.host.as_deref().and_then(HostName::from_ascii);
    if record.address.is_some_and(private::is_metadata)
        || name.as_ref().is_some_and(|name| name.as_str().starts_with("metadata.goog"))
    {
        Some("metadata")
    } else if record.reason == Some(Reason::PrivateAddress) {
        Some("private")
    } else {
        name.filter(is_government).map(|_| "government")
    }
}

fn is_government(name: &HostName) -> bool {
    let mut labels = name.as_str().rsplit('.');
    match (labels.next(), labels.next()) {
        (Some("gov" | "mil"), _) => true,
        (Some(country), Some(second)) if country.len() == 2 => {
            ["gov", "gob", "gouv", "govt", "go", "gv", "mil"].contains(&second)
                || [("ca", "gc"), ("eu", "europa"), ("ch", "admin"), ("de", "bund")].contains(&(country, second))
        }
        _ => false,
    }
}

fn range_of(address: IpAddr) -> Option<IpNet> {
    IpNet::new(address, if address.is_ipv4() { 24 } else { 48 }).ok().map(|range| range.trunc())
}
