//! What the resolver and the gateway know of a run: its policy, its budgets and its journal.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use agent_enforcer_common::{Counters, Meter};
use foldhash::{HashMap, HashSet};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::{
    audit::{Attempt, Journal},
    contract::{Budget, Contract, Grant, HostName},
    policy::Policy,
};

/// Where a run's budgets are counted: in the kernel's maps for a guard, in memory for `fetch`.
pub trait Meters: Send + Sync {
    fn counters(&self) -> &Counters;
    /// The grant's own byte budget.
    fn own(&self, grant: &Grant) -> Option<&Meter>;
    fn window(&self) -> u64;
}

pub struct Account {
    pub journal: Journal,
    policy: watch::Sender<Arc<Policy>>,
    meters: Arc<dyn Meters>,
    /// The names that `max_names` has counted, and in which window.
    names: Mutex<(u64, HashSet<HostName>)>,
}

impl Account {
    pub fn new(policy: Policy, journal: Journal, meters: Arc<dyn Meters>) -> Self {
        Self { journal, policy: watch::Sender::new(Arc::new(policy)), meters, names: Mutex::default() }
    }

    /// For a contract that no guard stands behind.
    pub fn standalone(contract: Contract, journal: Journal) -> Self {
        let meters = Arc::new(InMemory::new(&contract));
        Self::new(Policy::standalone(contract), journal, meters)
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.policy.borrow().clone()
    }

    pub fn set_policy(&self, policy: Arc<Policy>) {
        self.policy.send_replace(policy);
    }

    /// Waits for a policy of another generation.
    pub async fn changed(&self, generation: u32) -> Arc<Policy> {
        let mut policies = self.policy.subscribe();
        let changed = policies.wait_for(|policy| policy.generation != generation).await;
        changed.expect("the sender is `self`").clone()
    }

    pub fn counters(&self) -> &Counters {
        self.meters.counters()
    }

    pub fn note(&self, attempt: Attempt) {
        self.journal.note(self.counters(), attempt, Timestamp::now(), None);
    }

    pub fn flush(&self) -> std::io::Result<()> {
        self.journal.flush(self.counters(), &self.policy().contract)
    }

    /// Whether `name` has been counted already, or fits in `max_names`.
    pub fn take_name(&self, contract: &Contract, name: &HostName) -> bool {
        if contract.budget.max_names.is_none() {
            return true;
        }
        let window = self.meters.window();
        let mut names = self.names.lock();
        if names.0 != window {
            *names = (window, HashSet::default());
        }
        names.1.contains(name) || (self.counters().names.take(1, window) && names.1.insert(name.clone()))
    }

    /// Marks names that an earlier process of this run has paid for.
    pub fn recall_names(&self, names: impl Iterator<Item = HostName>) {
        let window = self.meters.window();
        *self.names.lock() = (window, names.take(self.counters().names.used(window) as usize).collect());
    }

    pub fn take_bytes(&self, grant: Option<&Grant>, bytes: u64) -> bool {
        let own = grant.filter(|grant| grant.max_bytes_out.is_some()).and_then(|grant| self.meters.own(grant));
        self.counters().take_bytes(own, bytes, self.meters.window())
    }

    pub fn take_connection(&self) -> bool {
        self.counters().connections.take(1, self.meters.window())
    }

    /// Charges one request and its cost, or names the budget that is used up and charges nothing.
    pub fn take_request(&self, grant: Option<&Grant>, head_bytes: u64) -> Result<(), &'static str> {
        let (counters, window) = (self.counters(), self.meters.window());
        let cost = grant.and_then(|grant| grant.rules().cost).unwrap_or(0);
        if !counters.requests.take(1, window) {
            return Err("max_requests");
        }
        if cost > 0 && !counters.cost.take(cost, window) {
            counters.requests.refund(1);
            return Err("max_cost");
        }
        if !self.take_bytes(grant, head_bytes) {
            counters.requests.refund(1);
            counters.cost.refund(cost);
            return Err("max_bytes_out");
        }
        counters.spent.add(cost);
        Ok(())
    }
}

pub fn set_limits(counters: &Counters, budget: &Budget) {
    let limits = [
        (&counters.connections, budget.max_connections),
        (&counters.bytes_out, budget.max_bytes_out),
        (&counters.names, budget.max_names),
        (&counters.requests, budget.max_requests),
        (&counters.cost, budget.max_cost),
    ];
    limits.into_iter().for_each(|(meter, limit)| meter.limit.set(limit.unwrap_or(Meter::UNLIMITED)));
}

struct InMemory {
    counters: Counters,
    own: HashMap<String, Meter>,
    start: Instant,
    per: Option<Duration>,
}

impl InMemory {
    fn new(contract: &Contract) -> Self {
        let counters = Counters::default();
        set_limits(&counters, &contract.budget);
        counters.flushed_at.set(Timestamp::now().as_second() as u64);
        let meter = |grant: &Grant| {
            let meter = Meter::default();
            meter.limit.set(grant.max_bytes_out?);
            Some((grant.ticket.id.clone(), meter))
        };
        Self {
            counters,
            own: contract.grants.iter().filter_map(meter).collect(),
            start: Instant::now(),
            per: contract.budget.per,
        }
    }
}

impl Meters for InMemory {
    fn counters(&self) -> &Counters {
        &self.counters
    }

    fn own(&self, grant: &Grant) -> Option<&Meter> {
        self.own.get(&grant.ticket.id)
    }

    fn window(&self) -> u64 {
        self.per.map_or(0, |per| (self.start.elapsed().as_nanos() / per.as_nanos()) as u64)
    }
}
