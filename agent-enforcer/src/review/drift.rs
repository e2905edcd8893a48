//! `drift`: the live detector, run over a log.

use std::path::Path;

use jiff::Timestamp;
use serde::Serialize;

use super::{Damage, Filter, Progress, scan};
use crate::{
    audit::{Alert, ReadError, Record},
    drift::Detector,
};

/// The latest are kept.
const MAX_FINDINGS: usize = 10_000;

#[derive(Debug, Serialize)]
pub struct Finding {
    pub time: Timestamp,
    pub agent: String,
    pub run_id: Option<String>,
    pub message: String,
    #[serde(flatten)]
    pub alert: Alert,
}

#[derive(Debug, Default, Serialize)]
pub struct Drift {
    pub findings: std::collections::VecDeque<Finding>,
    pub agents: usize,
    /// Agents whose rate cannot be judged yet.
    pub too_little_history: Vec<String>,
    pub damage: Damage,
}

/// History before the filter's window still counts as history.
#[derive(Default)]
pub(super) struct Watcher {
    detector: Detector,
    drift: Drift,
}

impl Watcher {
    pub fn observe(&mut self, record: &Record, filter: &Filter) {
        if filter.agent.as_ref().is_some_and(|agent| record.agent.as_deref() != Some(agent)) {
            return;
        }
        for found in self.detector.observe(record).into_iter().filter(|found| filter.matches(found)) {
            let (Some(alert), Some(agent)) = (found.alert, found.agent) else { continue };
            if self.drift.findings.len() == MAX_FINDINGS {
                self.drift.findings.pop_front();
            }
            self.drift.findings.push_back(Finding {
                time: found.time,
                agent: agent.into(),
                run_id: found.run_id.map(Into::into),
                message: alert.to_string(),
                alert: *alert,
            });
        }
    }

    pub fn finish(self, damage: Damage) -> Drift {
        Drift { agents: self.detector.agents(), too_little_history: self.detector.unjudged(), damage, ..self.drift }
    }
}

pub fn run(path: &Path, filter: &Filter, progress: Progress<'_>) -> Result<Drift, ReadError> {
    let mut watcher = Watcher::default();
    let damage = scan::records(path, progress, |record| watcher.observe(record, filter))?;
    Ok(watcher.finish(damage))
}
