//! Encoded answers whose pins are written. A pin outlasts its answer, so a hit needs no new one.
//! Times are since boot, as the pins' are: an answer must not sleep through a suspend that its pin does not.

use std::{sync::Arc, time::Duration};

use foldhash::fast::RandomState;
use indexmap::IndexMap;

use super::Key;

/// Per guard; a small answer takes about 200 bytes. A miss costs only a query upstream.
const MAX_BYTES: usize = 40 << 10;
const ENTRY_BYTES: usize = 140;

#[derive(Default)]
pub(super) struct Cache {
    entries: IndexMap<Key, Entry, RandomState>,
    bytes: usize,
}

struct Entry {
    message: Arc<[u8]>,
    expires: u32,
    /// Another contract may reject the answer, or pin it on other ports.
    generation: u32,
}

impl Cache {
    /// The answer, and the seconds that it has left.
    pub fn get(&self, key: &Key, generation: u32, now: Duration) -> Option<(Arc<[u8]>, u32)> {
        let now = now.as_secs() as u32;
        let entry = self.entries.get(key).filter(|entry| entry.generation == generation && entry.expires > now)?;
        Some((entry.message.clone(), entry.expires - now))
    }

    pub fn insert(&mut self, key: Key, message: Arc<[u8]>, ttl: u32, generation: u32, now: Duration) {
        let entry = Entry { message, expires: now.as_secs() as u32 + ttl, generation };
        if ttl == 0 || entry.size() > MAX_BYTES {
            return;
        }
        while self.bytes + entry.size() > MAX_BYTES
            && let Some((_, evicted)) = self.entries.swap_remove_index(fastrand::usize(..self.entries.len().max(1)))
        {
            self.bytes -= evicted.size();
        }
        self.bytes += entry.size();
        self.bytes -= self.entries.insert(key, entry).map_or(0, |replaced| replaced.size());
    }

    pub fn expire(&mut self, now: Duration) {
        self.entries.retain(|_, entry| u64::from(entry.expires) > now.as_secs());
        self.entries.shrink_to_fit();
        self.bytes = self.entries.values().map(Entry::size).sum();
    }
}

impl Entry {
    fn size(&self) -> usize {
        ENTRY_BYTES + self.message.len()
    }
}

#[cfg(test)]
mod tests {
    use hickory_proto::rr::RecordType;

    use super::*;
    use crate::contract::HostName;

    fn key(number: usize) -> Key {
        (HostName::parse(&format!("n{number}.example")).unwrap(), RecordType::A)
    }

    #[test]
    fn an_answer_ends_with_its_ttl_or_its_generation() {
        let (mut cache, start) = (Cache::default(), Duration::from_secs(100));
        cache.insert(key(0), [1].into(), 10, 7, start);
        let left =
            |seconds, generation| cache.get(&key(0), generation, start + Duration::from_secs(seconds)).map(|hit| hit.1);
        assert_eq!([left(0, 7), left(4, 7), left(10, 7), left(0, 8)], [Some(10), Some(6), None, None]);
    }

    #[test]
    fn stays_within_its_size_and_keeps_the_newest() {
        let (mut cache, now) = (Cache::default(), Duration::from_secs(100));
        for number in 0..10_000 {
            cache.insert(key(number), [0; 60].into(), 60, 1, now);
            assert!(cache.get(&key(number), 1, now).is_some());
        }
        assert_eq!(cache.entries.len(), MAX_BYTES / (ENTRY_BYTES + 60));
    }
}
