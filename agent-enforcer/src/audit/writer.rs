//! Appends records to a log and keeps its chain, alongside any number of other writers.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{Digest, Record, reader::MAX_LINE_BYTES, rotated};
use crate::sys::identity;

/// Anyone who can read a log can lock it. If it does not grow for this long meanwhile, the write
/// fails and is counted as lost. Behind other writers we wait our turn, up to the second time.
const LOCK_PATIENCE: Duration = Duration::from_secs(5);
const LONGEST_QUEUE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug)]
pub struct Rotation {
    pub size: u64,
    /// How many rotated files to keep; all if absent.
    pub keep: Option<usize>,
}

impl Rotation {
    pub const DEFAULT: Self = Self { size: 256 << 20, keep: None };
}

pub type Copier = Box<dyn Fn(&[u8]) + Send + Sync>;

pub struct Log {
    path: PathBuf,
    /// Set where we may open the path again, with our own rights, to make a rotation.
    rotation: Option<Rotation>,
    copier: Option<Copier>,
    tail: Mutex<Tail>,
}

struct Tail {
    file: File,
    /// The file's size after our last write. Any other size means that someone else wrote.
    end: Option<u64>,
    seq: u64,
    prev: Digest,
}

impl Log {
    /// Opens the log at `path` with the calling thread's rights, making its folder if need be.
    pub fn open(path: &Path, rotation: Option<Rotation>) -> io::Result<Self> {
        let mut tail =
            Tail { file: open(path).map_err(|error| named(path, error))?, end: None, seq: 0, prev: Digest::default() };
        if tail.file.metadata()?.is_file() {
            // Another writer may be in mid-line.
            lock(&tail.file).and_then(|()| tail.catch_up(path)).map_err(|error| named(path, error))?;
            tail.file.unlock()?;
        }
        Ok(Self { path: path.to_owned(), rotation, copier: None, tail: Mutex::new(tail) })
    }

    /// `copier` gets every batch of lines that was written.
    pub fn copied_to(self, copier: Copier) -> Self {
        Self { copier: Some(copier), ..self }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether `path` leads to the file that is being written.
    pub fn is_at(&self, path: &Path) -> bool {
        identity(fs::metadata(path)).is_some_and(|named| identity(self.tail.lock().file.metadata()) == Some(named))
    }

    /// A path by which another root process can open this very file, whatever its name there.
    pub fn handle(&self) -> PathBuf {
        use std::os::fd::AsRawFd;
        format!("/proc/{}/fd/{}", std::process::id(), self.tail.lock().file.as_raw_fd()).into()
    }

    /// Writes all of `records` or none, and numbers them.
    pub fn append(&self, records: &mut [Record]) -> io::Result<()> {
        let mut tail = self.tail.lock();
        let written = if tail.file.metadata()?.is_file() {
            let written = self.lock_current(&mut tail).and_then(|()| tail.write(records));
            tail.file.unlock()?;
            written
        } else {
            tail.write(records)
        };
        let lines = written.map_err(|error| named(&self.path, error))?;
        self.copier.iter().for_each(|copier| copier(&lines));
        Ok(())
    }

    /// Locks the file that the path now leads to, with `tail` at its end.
    fn lock_current(&self, tail: &mut Tail) -> io::Result<()> {
        loop {
            lock(&tail.file)?;
            tail.catch_up(&self.path)?;
            let Some(rotation) = self.rotation else {
                let Some(successor) = self.successor(&tail.file) else { return Ok(()) };
                (tail.file, tail.end) = (successor, None);
                continue;
            };
            if identity(fs::metadata(&self.path)) == identity(tail.file.metadata()) {
                if tail.end < Some(rotation.size) {
                    return Ok(());
                }
                self.rotate(tail.seq, rotation)?;
            }
            (tail.file, tail.end) = (open(&self.path)?, None);
        }
    }

    /// The file that another writer's rotation has put at the path. We may have more rights by now than
    /// whoever named the path, so it must be one that the same people can write.
    fn successor(&self, old: &File) -> Option<File> {
        let (old, rights) =
            (old.metadata().ok()?, |file: &fs::Metadata| (file.dev(), file.uid(), file.gid(), file.mode()));
        let follows = |new: fs::Metadata| new.ino() != old.ino() && rights(&new) == rights(&old);
        // In mid-rotation the path leads nowhere.
        let look =
            |_| fs::symlink_metadata(&self.path).inspect_err(|_| std::thread::sleep(Duration::from_millis(1))).ok();
        (0..50).find_map(look).is_some_and(follows).then_some(())?;
        let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
        File::options()
            .read(true)
            .append(true)
            .custom_flags(flags)
            .open(&self.path)
            .ok()
            .filter(|new| new.metadata().is_ok_and(follows))
    }

    fn rotate(&self, last_seq: u64, rotation: Rotation) -> io::Result<()> {
        let mut name = self.path.clone().into_os_string();
        name.push(format!(".{last_seq:012}"));
        while Path::new(&name).exists() {
            name.push("0");
        }
        fs::rename(&self.path, name)?;
        let rotated = rotated::list(&self.path)?;
        // The newest stays whatever `keep` says: the next line chains from it.
        let excess = rotation.keep.map_or(0, |keep| rotated.len().saturating_sub(keep.max(1)));
        rotated[..excess].iter().try_for_each(fs::remove_file)
    }
}

impl Tail {
    fn catch_up(&mut self, path: &Path) -> io::Result<()> {
        let len = self.file.metadata()?.len();
        if self.end == Some(len) {
            return Ok(());
        }
        if len > 0 {
            let (seq, prev, is_torn) = last_link(&self.file, len)?;
            (self.seq, self.prev) = (seq, prev);
            if is_torn {
                // The torn line stays as it is, and the chain goes on from it.
                self.file.write_all(b"\n")?;
            }
        } else if let Some((seq, prev)) = rotated::last_link(path)?.filter(|(seq, _)| *seq > self.seq) {
            (self.seq, self.prev) = (seq, prev);
        }
        self.end = Some(self.file.metadata()?.len());
        Ok(())
    }

    fn write(&mut self, records: &mut [Record]) -> io::Result<Vec<u8>> {
        let mut lines = Vec::with_capacity(records.len() * 400);
        let (mut seq, mut prev) = (self.seq, self.prev);
        for record in records {
            seq += 1;
            (record.seq, record.prev) = (seq, prev);
            let start = lines.len();
            crate::text::write_json(&mut lines, record)?;
            prev = Digest::of(&lines[start..]);
            lines.push(b'\n');
        }
        if let Err(error) = self.file.write_all(&lines) {
            // If this fails too, the next writer finds a torn line.
            let _ = self.end.map(|end| self.file.set_len(end));
            return Err(error);
        }
        (self.seq, self.prev, self.end) = (seq, prev, self.end.map(|end| end + lines.len() as u64));
        Ok(lines)
    }
}

/// The last sequence number of a log, the hash of its last line, and whether that line lacks its end.
pub(super) fn last_link(file: &File, len: u64) -> io::Result<(u64, Digest, bool)> {
    let mut size = 8 << 10;
    loop {
        let mut tail = vec![0; size.min(len) as usize];
        let start = len - tail.len() as u64;
        file.read_exact_at(&mut tail, start)?;
        let body = tail.strip_suffix(b"\n");
        // The first piece may be the end of a longer line.
        let lines: Vec<_> = body.unwrap_or(&tail).split(|&byte| byte == b'\n').skip(usize::from(start > 0)).collect();
        let seq =
            lines.iter().rev().find_map(|line| serde_json::from_slice::<Record>(line).ok()).map(|record| record.seq);
        match (seq, lines.last()) {
            (Some(seq), Some(last)) => return Ok((seq, Digest::of(last), body.is_none())),
            (None, Some(last)) if start == 0 && lines.iter().all(|line| Record::is_torn(line)) => {
                return Ok((0, Digest::of(last), body.is_none()));
            }
            _ if start == 0 || size > 2 * MAX_LINE_BYTES as u64 => {
                return Err(io::Error::other("it holds something other than an audit log"));
            }
            _ => size *= 8,
        }
    }
}

fn open(path: &Path) -> io::Result<File> {
    if let Some(dir) = path.parent() {
        fs::create_dir_all(dir)?;
    }
    // A pipe opened for reading too would never report that its reader has gone.
    let is_stream = fs::metadata(path).is_ok_and(|found| !found.is_file());
    File::options().read(!is_stream).append(true).create(true).mode(0o640).open(path)
}

fn lock(file: &File) -> io::Result<()> {
    let (start, mut grown) = (Instant::now(), (0, Instant::now()));
    loop {
        match file.try_lock() {
            Err(fs::TryLockError::WouldBlock) => std::thread::sleep(Duration::from_micros(500)),
            locked => return Ok(locked?),
        }
        let len = file.metadata()?.len();
        if len != grown.0 {
            grown = (len, Instant::now());
        } else if grown.1.elapsed() > LOCK_PATIENCE || start.elapsed() > LONGEST_QUEUE {
            return Err(io::Error::other("another process keeps it locked"));
        }
    }
}

fn named(path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot write the log {}: {error}", path.display()))
}
