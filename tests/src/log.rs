//! The audit log, read with none of the product's code.

use std::path::Path;

use serde_json::Value;

pub struct Log(pub Vec<Value>);

impl Log {
    /// A line that is still being written is left for the next read.
    pub fn read(path: impl AsRef<Path>) -> Self {
        let text = std::fs::read_to_string(path).unwrap_or_default();
        Self(
            text.split_inclusive('\n')
                .filter(|line| line.ends_with("}\n"))
                .filter_map(|line| serde_json::from_str(line).ok())
                .collect(),
        )
    }

    /// The records that have every field of `pattern`. A null stands for a field that is absent.
    pub fn matching(&self, pattern: Value) -> Vec<&Value> {
        self.0
            .iter()
            .filter(|record| pattern.as_object().unwrap().iter().all(|(field, value)| record[field] == *value))
            .collect()
    }

    /// How many attempts those stand for.
    pub fn attempts(&self, pattern: Value) -> u64 {
        self.matching(pattern).iter().map(|record| record["count"].as_u64().unwrap_or(1)).sum()
    }

    pub fn sum(&self, field: &str, pattern: Value) -> u64 {
        self.matching(pattern).iter().filter_map(|record| record[field].as_u64()).sum()
    }

    #[track_caller]
    pub fn find(&self, pattern: Value) -> &Value {
        self.matching(pattern.clone())
            .first()
            .unwrap_or_else(|| panic!("no record matches {pattern}; the log has:\n{self}"))
    }

    #[track_caller]
    pub fn assert_none(&self, pattern: Value) {
        assert!(self.matching(pattern.clone()).is_empty(), "a record matches {pattern}; the log has:\n{self}");
    }

    #[track_caller]
    pub fn assert_clean(&self) {
        self.find(serde_json::json!({ "event": "run" }));
        for pattern in [
            serde_json::json!({ "verdict": "deny" }),
            serde_json::json!({ "verdict": "would_deny" }),
            serde_json::json!({ "event": "lost" }),
        ] {
            self.assert_none(pattern);
        }
    }
}

impl std::fmt::Display for Log {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.iter().skip(self.0.len().saturating_sub(60)).try_for_each(|record| {
            let mut record = record.as_object().unwrap().clone();
            record.retain(|field, _| {
                !["v", "prev", "time", "grants", "hash", "seq", "uid", "pid"].contains(&field.as_str())
            });
            writeln!(f, "{}", Value::Object(record))
        })
    }
}

/// Waits for a record in the default log.
#[track_caller]
pub fn await_record(pattern: Value) -> Value {
    let deadline = std::time::Instant::now() + std::time::Duration::from_secs(10) * crate::slowness();
    loop {
        let log = Log::read(crate::LOG);
        if !log.matching(pattern.clone()).is_empty() || std::time::Instant::now() > deadline {
            return log.find(pattern).clone();
        }
        std::thread::sleep(std::time::Duration::from_millis(50));
    }
}
