//! `log`: the records that match, and whether that answer can be trusted.

use std::{collections::BTreeMap, ops::ControlFlow, path::Path, time::Duration};

use compact_str::CompactString;
use jiff::Timestamp;
use serde::Serialize;

use super::{Damage, Filter, Progress, filter::Sieve, scan};
use crate::{
    audit::{Chunk, EventKind, LogSet, Phase, ReadError, Record},
    text::plural,
};

const FOLLOW_PAUSE: Duration = Duration::from_millis(100);

/// Rules whose traffic is summed up apart.
const MAX_RULES: usize = 1000;

#[derive(Debug, Default, Serialize)]
pub struct Answer {
    pub records: u64,
    /// By rule.
    pub traffic: BTreeMap<CompactString, Traffic>,
    /// Attempts of these runs, in this window, that the log holds only as a count.
    pub lost: u64,
    /// Whether the log has any record of the agent and run asked for.
    pub is_known: bool,
    /// Runs that have started, less those that have ended.
    pub open_runs: i64,
    /// The log's first record, if older ones have been deleted.
    pub begins: Option<Timestamp>,
    pub damage: Damage,
}

#[derive(Debug, Default, Serialize)]
pub struct Traffic {
    pub bytes_out: u64,
    pub bytes_in: u64,
    pub justification: Option<CompactString>,
    pub requested_by: Option<CompactString>,
    pub approved_by: Option<CompactString>,
}

impl Answer {
    /// Why the answer may be incomplete.
    pub fn doubts(&self, filter: &Filter) -> Vec<String> {
        let asked = [("run", &filter.run_id), ("agent", &filter.agent)]
            .map(|(kind, name)| name.as_ref().map(|name| format!("{kind} {name:?}")));
        let asked = asked.into_iter().flatten().collect::<Vec<_>>().join(" of ");
        let unknown = (!self.is_known && !asked.is_empty()).then(|| format!("the log has no record of {asked}"));
        let lost = (self.lost > 0)
            .then(|| format!("{} in this window went unrecorded (see `--event lost`)", plural(self.lost, "attempt")));
        let is_cut = |begins: &Timestamp| {
            filter.since.is_none_or(|since| since < *begins)
                && (filter.run_id.is_none() || self.open_runs < 0 || !self.is_known)
        };
        let cut = self
            .begins
            .filter(is_cut)
            .map(|begins| format!("the log begins at {begins}; older records have been deleted"));
        [unknown, lost, cut, self.damage.warning()].into_iter().flatten().collect()
    }

    fn add(&mut self, later: Self) {
        self.records += later.records;
        self.lost = self.lost.saturating_add(later.lost);
        self.is_known |= later.is_known;
        self.open_runs += later.open_runs;
        self.damage.add(later.damage);
        later.traffic.into_iter().for_each(|(rule, traffic)| self.add_traffic(rule, traffic));
    }

    fn add_traffic(&mut self, rule: CompactString, more: Traffic) {
        let is_listed = self.traffic.len() < MAX_RULES || self.traffic.contains_key(&rule);
        let sum = self.traffic.entry(if is_listed { rule } else { "(others)".into() }).or_default();
        let (bytes_out, bytes_in) =
            (sum.bytes_out.saturating_add(more.bytes_out), sum.bytes_in.saturating_add(more.bytes_in));
        *sum = Traffic { bytes_out, bytes_in, ..if is_listed { more } else { Traffic::default() } };
    }
}

/// `render` writes a matching record, given with its line, to a buffer that `print` then gets.
/// With `follow` this returns only when `print` says so.
pub fn run(
    path: &Path,
    filter: &Filter,
    follow: bool,
    progress: Progress<'_>,
    render: impl Fn(&Record, &[u8], &mut Vec<u8>) + Sync,
    mut print: impl FnMut(&[u8]) -> ControlFlow<()>,
) -> Result<Answer, ReadError> {
    let sieve = Sieve::new(filter);
    let search = |chunk: Chunk| {
        let (mut answer, mut out) = (Answer::default(), Vec::new());
        answer.begins = chunk
            .lines()
            .next()
            .filter(|_| chunk.first_line == 1)
            .and_then(|(_, line)| Record::parse(line).ok())
            .filter(|first| first.seq > 1)
            .map(|first| first.time);
        for (number, line) in chunk.lines() {
            let Some(record) = sieve
                .passes(filter, line, &mut answer.is_known)
                .then(|| answer.damage.parse(&chunk, number, line))
                .flatten()
            else {
                continue;
            };
            if !filter.is_of_run(&record) {
                continue;
            }
            answer.is_known = true;
            answer.open_runs += record.phase.map_or(0, |phase| if phase == Phase::Start { 1 } else { -1 });
            if record.event == EventKind::Lost && filter.overlaps(record.since.unwrap_or(record.time), record.time) {
                answer.lost = answer.lost.saturating_add(record.attempts());
            }
            if filter.matches(&record) {
                render(&record, line, &mut out);
                answer.records += 1;
                if let Record {
                    bytes_out: Some(bytes_out),
                    bytes_in,
                    rule,
                    justification,
                    requested_by,
                    approved_by,
                    ..
                } = record
                {
                    answer.add_traffic(
                        rule.unwrap_or("default".into()),
                        Traffic {
                            bytes_out,
                            bytes_in: bytes_in.unwrap_or(0),
                            justification,
                            requested_by,
                            approved_by,
                        },
                    );
                }
            }
        }
        (answer, out)
    };
    let (mut set, mut all) = (LogSet::open(path)?, None::<Answer>);
    let mut take = |(answer, out): (Answer, Vec<u8>)| {
        all.get_or_insert_with(|| Answer { begins: answer.begins, ..Answer::default() }).add(answer);
        if out.is_empty() { ControlFlow::Continue(()) } else { print(&out) }
    };
    let mut flow = ControlFlow::Continue(());
    scan::chunks(&mut set, follow, progress, search, |found| {
        flow = take(found);
        flow
    })?;
    while follow && flow.is_continue() {
        match set.next_chunk(true)? {
            Some(chunk) => flow = take(search(chunk)),
            None => std::thread::sleep(FOLLOW_PAUSE),
        }
    }
    Ok(all.unwrap_or_default())
}
