//! Counting in bounded memory.

use std::{collections::BTreeMap, hash::Hash};

use foldhash::HashMap;
use jiff::Timestamp;
use serde::Serialize;

/// Keys counted at once. When full, the rarer half is dropped; a frequent key is never among them.
const MAX_KEYS: usize = 20_000;

/// The first so many keys are notable from their first occurrence, later ones from their second.
const EARLY_KEYS: u64 = 1000;

const MAX_BUCKETS: i64 = 96;

/// In seconds, each a multiple of the one before. Past the last they double.
const WIDTHS: &[i64] = &[1, 5, 15, 60, 300, 900, 3600, 3 * 3600, 6 * 3600, 86_400];

pub(super) struct Top<K, V> {
    entries: HashMap<K, (u64, V)>,
    keys_seen: u64,
}

impl<K, V> Default for Top<K, V> {
    fn default() -> Self {
        Self { entries: HashMap::default(), keys_seen: 0 }
    }
}

impl<K: Hash + Ord, V> Top<K, V> {
    /// `update` is also told whether the key stands a chance of being shown.
    pub fn add(&mut self, key: K, count: u64, new: impl FnOnce() -> V, update: impl FnOnce(&mut V, bool)) {
        if self.entries.len() >= MAX_KEYS {
            let mut counts: Vec<_> = self.entries.values().map(|(count, _)| *count).collect();
            let median = *counts.select_nth_unstable(MAX_KEYS / 2).1;
            let mut ties = (0..MAX_KEYS / 20).map(|_| true);
            self.entries.retain(|_, (count, _)| *count > median || (*count == median && ties.next().is_some()));
            self.keys_seen = MAX_KEYS as u64 * 2;
        }
        let (sum, value) = self.entries.entry(key).or_insert_with(|| {
            self.keys_seen += 1;
            (0, new())
        });
        *sum = sum.saturating_add(count);
        update(value, *sum > 1 || self.keys_seen <= EARLY_KEYS || self.keys_seen.is_multiple_of(100));
    }

    pub fn is_pruned(&self) -> bool {
        self.keys_seen > MAX_KEYS as u64
    }

    /// The most frequent first.
    pub fn finish(self) -> impl Iterator<Item = (K, u64, V)> {
        let mut all: Vec<_> = self.entries.into_iter().map(|(key, (count, value))| (key, count, value)).collect();
        all.sort_unstable_by(|a, b| (b.1, &a.0).cmp(&(a.1, &b.0)));
        all.into_iter()
    }
}

#[derive(Debug, Serialize)]
pub struct Bucket {
    pub start: Timestamp,
    pub denials: u64,
}

/// Widens its buckets as the period grows.
pub(super) struct Timeline {
    width: i64,
    buckets: BTreeMap<i64, u64>,
}

impl Default for Timeline {
    fn default() -> Self {
        Self { width: 1, buckets: BTreeMap::new() }
    }
}

impl Timeline {
    pub fn add(&mut self, time: Timestamp, denials: u64) {
        let sum = self.buckets.entry(time.as_second().div_euclid(self.width)).or_default();
        *sum = sum.saturating_add(denials);
        while self.span().is_some_and(|(first, last)| last - first >= MAX_BUCKETS) {
            let width = WIDTHS.iter().copied().find(|&width| width > self.width).unwrap_or(self.width * 2);
            for (at, denials) in std::mem::take(&mut self.buckets) {
                let sum = self.buckets.entry(at.div_euclid(width / self.width)).or_default();
                *sum = sum.saturating_add(denials);
            }
            self.width = width;
        }
    }

    fn span(&self) -> Option<(i64, i64)> {
        Some((*self.buckets.first_key_value()?.0, *self.buckets.last_key_value()?.0))
    }

    /// The width in seconds, and every bucket of the period, empty ones too.
    pub fn finish(self) -> (i64, Vec<Bucket>) {
        let bucket = |at| Bucket {
            start: Timestamp::from_second(at * self.width).unwrap_or_default(),
            denials: self.buckets.get(&at).copied().unwrap_or(0),
        };
        (self.width, self.span().into_iter().flat_map(|(first, last)| first..=last).map(bucket).collect())
    }
}
