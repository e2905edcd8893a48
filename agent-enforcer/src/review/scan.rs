//! Reads a log on every core, and hands the results over in order.

use std::{ops::ControlFlow, path::Path, sync::mpsc::sync_channel};

use serde::Serialize;

use crate::audit::{Chunk, LogSet, ReadError, Record};

/// Each holds about 3 MB of lines and records.
const MAX_WORKERS: usize = 6;

/// Told how many of how many bytes are done.
pub type Progress<'a> = &'a (dyn Fn(u64, u64) + Sync);

/// Lines that are no records.
#[derive(Debug, Default, Serialize)]
pub struct Damage {
    /// Begun and not finished, as by a crash. What they held was never counted as written.
    pub torn: u64,
    pub unreadable: u64,
    pub first_unreadable: Option<String>,
}

impl Damage {
    /// The record on a line, or a note of why there is none. Blank lines are passed over.
    pub(super) fn parse(&mut self, chunk: &Chunk, number: u64, line: &[u8]) -> Option<Record> {
        match Record::parse(line) {
            Ok(record) => return Some(record),
            Err(_) if line.trim_ascii().is_empty() => {}
            Err(_) if Record::is_torn(line) => self.torn += 1,
            Err(why) => {
                self.unreadable += 1;
                self.first_unreadable.get_or_insert_with(|| format!("{}, line {number}: {why}", chunk.path.display()));
            }
        }
        None
    }

    pub(super) fn add(&mut self, later: Self) {
        self.torn += later.torn;
        self.unreadable += later.unreadable;
        self.first_unreadable = self.first_unreadable.take().or(later.first_unreadable);
    }

    pub fn warning(&self) -> Option<String> {
        let first = self.first_unreadable.as_ref()?;
        Some(format!(
            "{} could not be read and may hide records; the first is {first}",
            crate::text::plural(self.unreadable, "line")
        ))
    }
}

/// Reads to the present end of the log. `map` runs on many threads, and `fold` on this one.
pub(super) fn chunks<T: Send>(
    set: &mut LogSet,
    following: bool,
    progress: Progress<'_>,
    map: impl Fn(Chunk) -> T + Sync,
    mut fold: impl FnMut(T) -> ControlFlow<()>,
) -> Result<(), ReadError> {
    let workers = crate::threads::cores().min(MAX_WORKERS);
    std::thread::scope(|scope| {
        let (inputs, outputs): (Vec<_>, Vec<_>) = (0..workers)
            .map(|_| {
                let ((input, chunks), (results, output), map) = (sync_channel(1), sync_channel(1), &map);
                scope.spawn(move || chunks.iter().try_for_each(|chunk| results.send(map(chunk)).ok()));
                (input, output)
            })
            .unzip();
        // Chunks go round the workers, and results are taken in the same round.
        let reader = scope.spawn(move || {
            for input in inputs.iter().cycle() {
                if set.next_chunk(following)?.is_none_or(|chunk| input.send(chunk).is_err()) {
                    break;
                }
                progress(set.position(), set.size);
            }
            Ok(())
        });
        let _ = outputs.iter().cycle().map_while(|output| output.recv().ok()).try_for_each(&mut fold);
        drop(outputs);
        crate::threads::join(reader)
    })
}

/// Calls `each` with every record of the log.
pub(super) fn records(path: &Path, progress: Progress<'_>, mut each: impl FnMut(&Record)) -> Result<Damage, ReadError> {
    let parse = |chunk: Chunk| {
        let mut damage = Damage::default();
        let mut records = Vec::with_capacity(chunk.bytes.len() / 300);
        records.extend(chunk.lines().filter_map(|(number, line)| damage.parse(&chunk, number, line)));
        (records, damage)
    };
    let mut all = Damage::default();
    chunks(&mut LogSet::open(path)?, false, progress, parse, |(records, damage)| {
        records.iter().for_each(&mut each);
        all.add(damage);
        ControlFlow::Continue(())
    })?;
    Ok(all)
}
