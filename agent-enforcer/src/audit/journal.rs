//! One run's way into the log: attempts are coalesced here, and written or counted as lost.

use std::sync::Arc;

use agent_enforcer_common::{Counters, EventKind, Reason};
use compact_str::CompactString;
use foldhash::fast::RandomState;
use indexmap::{IndexMap, map::Entry};
use jiff::Timestamp;
use parking_lot::Mutex;

use super::{Attempt, Denial, Log, Record, Totals};
use crate::contract::Contract;

/// Distinct attempts held between two flushes; about 60 MB. More are counted as lost.
const MAX_PENDING: usize = 250_000;

/// Attempts turned into records at a time, which bounds the memory of a flush.
const BATCH: usize = 2048;

/// Distinct denials kept for the summary and for the workload's questions.
const MAX_DENIALS: usize = 200;

/// Sees every record on its way to the log, and may answer with records of its own.
pub trait Observer: Send + Sync {
    fn observe(&self, records: &[Record]) -> Vec<Record>;
}

pub struct Journal {
    pub agent: CompactString,
    pub run_id: CompactString,
    pending: Mutex<IndexMap<Attempt, Sums, RandomState>>,
    notices: Mutex<Vec<Notice>>,
    /// Held for a whole flush, so that records reach the log in order.
    outlets: Mutex<Vec<Outlet>>,
    denials: Mutex<IndexMap<(String, Reason), Denial>>,
    observer: Option<Arc<dyn Observer>>,
}

enum Notice {
    Record(Box<Record>),
    Contract(Arc<Contract>, Timestamp, Option<String>),
}

struct Sums {
    time: Timestamp,
    count: u64,
    bytes: Option<(u64, u64)>,
}

struct Outlet {
    log: Arc<Log>,
    /// `run` and `contract` records that the log has yet to take. They wait, since nothing repeats them.
    waiting: Vec<Record>,
    /// Attempts that this log does not hold and has not been told of, and when the first was made.
    missed: Option<(u64, Timestamp)>,
}

impl Journal {
    pub fn new(agent: &str, run_id: &str, logs: Vec<Arc<Log>>, observer: Option<Arc<dyn Observer>>) -> Self {
        let outlets = logs.into_iter().map(|log| Outlet { log, waiting: Vec::new(), missed: None }).collect();
        let (pending, notices, denials) = Default::default();
        Self {
            agent: agent.into(),
            run_id: run_id.into(),
            pending,
            notices,
            outlets: Mutex::new(outlets),
            denials,
            observer,
        }
    }

    /// `bytes` is out, then in.
    pub fn note(&self, counters: &Counters, attempt: Attempt, time: Timestamp, bytes: Option<(u64, u64)>) {
        let mut pending = self.pending.lock();
        let is_full = pending.len() >= MAX_PENDING;
        match pending.entry(attempt) {
            Entry::Occupied(known) => {
                let sums = known.into_mut();
                sums.count += 1;
                sums.bytes = sums.bytes.zip(bytes).map(|(sum, more)| (sum.0 + more.0, sum.1 + more.1));
            }
            Entry::Vacant(_) if is_full => {
                counters.lost.add(1);
                return;
            }
            Entry::Vacant(new) => drop(new.insert(Sums { time, count: 1, bytes })),
        }
        counters.noted.add(1);
    }

    /// Queues a record that is no attempt. The next flush writes it first.
    pub fn announce(&self, record: Record) {
        self.notices.lock().push(Notice::Record(Box::new(record)));
    }

    /// The records of a large contract take a while to make, so the flush makes them.
    pub fn announce_contract(&self, contract: Arc<Contract>, detail: Option<String>) {
        self.notices.lock().push(Notice::Contract(contract, Timestamp::now(), detail));
    }

    /// Writes what is pending. An error means that some log is behind; it is told how far once it takes writes again.
    pub fn flush(&self, counters: &Counters, contract: &Contract) -> std::io::Result<()> {
        let mut outlets = self.outlets.lock();
        for notice in std::mem::take(&mut *self.notices.lock()) {
            let mut records = match notice {
                Notice::Record(record) => vec![*record],
                Notice::Contract(contract, time, detail) => Record::of_contract(&contract, time, detail),
            };
            records.iter_mut().for_each(|record| self.sign(record));
            outlets.iter_mut().for_each(|outlet| outlet.waiting.extend(records.iter().cloned()));
        }
        let lost = counters.lost.get() - counters.reported.get();
        let (pending, noted) = {
            let mut pending = self.pending.lock();
            (std::mem::take(&mut *pending), counters.noted.get())
        };
        // The last flush saw all that was lost until then. This one may follow a stop of any length.
        let since = Timestamp::from_second(counters.flushed_at.get() as i64).unwrap_or_default();
        counters.flushed_at.set(Timestamp::now().as_second() as u64);
        if lost > 0 {
            // From here on they are attempts like any other that a log has yet to account for.
            counters.noted.add(lost);
            counters.reported.add(lost);
            outlets.iter_mut().for_each(|outlet| outlet.miss(lost, since));
            if let Some(observer) = &self.observer {
                observer.observe(&[self.lost_record(lost, since)]);
            }
        }
        let mut result = outlets.iter_mut().map(|outlet| outlet.catch_up(self)).fold(Ok(()), Result::and);
        let mut pending = pending.into_iter();
        while pending.len() > 0 {
            let mut records: Vec<_> =
                pending.by_ref().take(BATCH).map(|(attempt, sums)| self.record(attempt, sums, contract)).collect();
            records.sort_by_key(|record| record.time);
            self.tally(&records, counters, pending.len() < BATCH);
            let attempts = records.iter().map(Record::attempts).sum();
            let alerts = self.observer.as_ref().map(|observer| observer.observe(&records));
            records.extend(alerts.into_iter().flatten());
            for outlet in outlets.iter_mut() {
                if outlet.missed.is_some()
                    || !outlet.waiting.is_empty()
                    || outlet.log.append(&mut records).map_err(|error| result = Err(error)).is_err()
                {
                    outlet.miss(attempts, records[0].time);
                }
            }
        }
        counters
            .settled
            .set(noted + lost - outlets.first().and_then(|outlet| outlet.missed).map_or(0, |(count, _)| count));
        result
    }

    /// The latest distinct denials, oldest first.
    pub fn denials(&self) -> Vec<Denial> {
        self.denials.lock().values().cloned().collect()
    }

    fn record(&self, attempt: Attempt, sums: Sums, contract: &Contract) -> Record {
        let mut record = attempt.into_record(sums.time);
        record.count = Some(sums.count).filter(|&count| count > 1);
        (record.bytes_out, record.bytes_in) = sums.bytes.unzip();
        if record.is_denial() && !contract.expected_denials.is_empty() {
            let hosts = [record.peer(), record.address.map(crate::contract::Host::Address)];
            record.expected =
                hosts.iter().flatten().any(|host| contract.expects_denial(host, record.port)).then_some(true);
        }
        self.sign(&mut record);
        record
    }

    fn lost_record(&self, count: u64, since: Timestamp) -> Record {
        let mut record =
            Record { count: Some(count), since: Some(since), ..Record::new(EventKind::Lost, Timestamp::now()) };
        self.sign(&mut record);
        record
    }

    fn sign(&self, record: &mut Record) {
        (record.agent, record.run_id) = (Some(self.agent.clone()), Some(self.run_id.clone()));
    }

    fn tally(&self, records: &[Record], counters: &Counters, is_recent: bool) {
        for record in records {
            counters.allowed.add(if record.is_allowed_attempt() { record.attempts() } else { 0 });
            counters.denied.add(if record.is_denial() { record.attempts() } else { 0 });
            counters.unexpected.add(if record.is_denial() && record.expected.is_none() {
                record.attempts()
            } else {
                0
            });
            counters.sent.add(record.bytes_out.unwrap_or(0));
            counters.received.add(record.bytes_in.unwrap_or(0));
        }
        // In a flood, all but the last would be pushed out again at once.
        let latest: Vec<_> =
            records.iter().rev().filter(|record| is_recent && record.is_denial()).take(2 * MAX_DENIALS).collect();
        let mut denials = self.denials.lock();
        for denial in latest.into_iter().rev().filter_map(Denial::of) {
            match denials.entry((denial.destination.clone(), denial.reason)) {
                Entry::Occupied(mut known) => {
                    *known.get_mut() = Denial { count: known.get().count + denial.count, ..denial }
                }
                Entry::Vacant(new) => drop(new.insert(denial)),
            }
        }
        let excess = denials.len().saturating_sub(MAX_DENIALS);
        denials.drain(..excess);
    }
}

impl Outlet {
    fn miss(&mut self, count: u64, time: Timestamp) {
        self.missed.get_or_insert((0, time)).0 += count;
    }

    fn catch_up(&mut self, journal: &Journal) -> std::io::Result<()> {
        if let Some((count, since)) = self.missed {
            let lost = journal.lost_record(count, since);
            // A run's end is its last record.
            let at = self.waiting.iter().position(|record| record.totals.is_some()).unwrap_or(self.waiting.len());
            self.waiting.insert(at, lost);
            self.log.append(&mut self.waiting).inspect_err(|_| drop(self.waiting.remove(at)))?;
        } else if !self.waiting.is_empty() {
            self.log.append(&mut self.waiting)?;
        }
        (self.waiting, self.missed) = (Vec::new(), None);
        Ok(())
    }
}

impl Totals {
    pub fn of(counters: &Counters) -> Self {
        Self {
            allowed: counters.allowed.get(),
            denied: counters.denied.get(),
            unexpected: counters.unexpected.get(),
            lost: counters.lost.get(),
            bytes_out: counters.sent.get(),
            bytes_in: counters.received.get(),
            cost: counters.spent.get() as f64 / 1e6,
        }
    }
}
