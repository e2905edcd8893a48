//! Which records a question is about.

use compact_str::CompactString;
use jiff::Timestamp;
use memchr::memmem::Finder;

use crate::{
    audit::{EventKind, Record, Verdict},
    contract::{Host, HostPattern},
};

/// How our writer starts each line. Only such lines are judged by their raw text.
const LINE_START: &[u8] = b"{\"v\":1,\"seq\":";

#[derive(Clone, Debug, Default)]
pub struct Filter {
    pub agent: Option<String>,
    pub run_id: Option<String>,
    pub hosts: Option<Vec<HostPattern>>,
    pub verdict: Option<Verdict>,
    pub event: Option<EventKind>,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
}

impl Filter {
    pub fn is_of_run(&self, record: &Record) -> bool {
        let is = |wanted: &Option<String>, found: &Option<CompactString>| {
            wanted.as_ref().is_none_or(|wanted| found.as_deref() == Some(wanted))
        };
        is(&self.agent, &record.agent) && is(&self.run_id, &record.run_id)
    }

    /// Whether the stretch from `first` to `last` touches the window.
    pub fn overlaps(&self, first: Timestamp, last: Timestamp) -> bool {
        self.since.is_none_or(|since| last >= since) && self.until.is_none_or(|until| first <= until)
    }

    pub fn matches(&self, record: &Record) -> bool {
        let is_to = |patterns: &Vec<HostPattern>| {
            let hosts = [record.peer(), record.address.map(Host::Address)];
            // A name that is no host name may still lie under a wildcard.
            let is_below = |pattern: &HostPattern| matches!((pattern, &record.host), (HostPattern::Below(parent), Some(host)) if host.trim_end_matches('.').ends_with(&format!(".{parent}")));
            patterns.iter().any(|pattern| {
                hosts.iter().flatten().any(|host| pattern.matches(host)) || (hosts[0].is_none() && is_below(pattern))
            })
        };
        self.is_of_run(record)
            && self.overlaps(record.since.unwrap_or(record.time), record.time)
            && self.verdict.is_none_or(|verdict| record.verdict == Some(verdict))
            && self.event.is_none_or(|event| record.event == event)
            && self.hosts.as_ref().is_none_or(is_to)
    }
}

/// Text that a matching line must hold. Most lines are settled by it, unparsed.
pub(super) struct Sieve {
    of_run: Vec<Finder<'static>>,
    others: Vec<Finder<'static>>,
    lost: Finder<'static>,
    run: Finder<'static>,
}

impl Sieve {
    pub fn new(filter: &Filter) -> Self {
        let finder = |text: &[u8]| Finder::new(text).into_owned();
        let field = |name: &str, value: &str| {
            let mut text = format!("\"{name}\":").into_bytes();
            crate::text::write_json(&mut text, &value).expect("a string");
            finder(&text)
        };
        let host = match filter.hosts.as_deref() {
            Some([HostPattern::Exact(name) | HostPattern::Below(name)]) => Some(finder(name.as_str().as_bytes())),
            _ => None,
        };
        let of_run = [
            filter.run_id.as_ref().map(|id| field("run_id", id)),
            filter.agent.as_ref().map(|agent| field("agent", agent)),
        ];
        let others = [
            host,
            filter.verdict.map(|verdict| field("verdict", verdict.as_str())),
            filter.event.map(|event| field("event", event.as_str())),
        ];
        Self {
            of_run: of_run.into_iter().flatten().collect(),
            others: others.into_iter().flatten().collect(),
            lost: field("event", "lost"),
            run: field("event", "run"),
        }
    }

    /// Whether the line must be parsed. `is_known` is set if it is of the run at all.
    pub fn passes(&self, filter: &Filter, line: &[u8], is_known: &mut bool) -> bool {
        if !line.starts_with(LINE_START) || !line.ends_with(b"}") {
            return true;
        }
        if !self.of_run.iter().all(|needle| needle.find(line).is_some()) {
            return false;
        }
        *is_known = true;
        let is_in_window = || {
            (filter.since.is_none() && filter.until.is_none())
                || time_of(line).is_none_or(|time| filter.overlaps(time, time))
        };
        // The event's name ends within the line's first 200 bytes.
        let head = &line[..line.len().min(200)];
        (self.others.iter().all(|needle| needle.find(line).is_some()) && is_in_window())
            || self.lost.find(head).is_some()
            || self.run.find(head).is_some()
    }
}

/// The value of the third field.
fn time_of(line: &[u8]) -> Option<Timestamp> {
    let mut quotes = memchr::memchr_iter(b'"', line).skip(6);
    jiff::fmt::temporal::DateTimeParser::new().parse_timestamp(&line[quotes.next()? + 1..quotes.next()?]).ok()
}
