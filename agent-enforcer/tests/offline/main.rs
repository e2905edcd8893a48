//! What needs no root and no network: the commands that read contracts and logs, and the pure core.

mod contracts;
mod drift;
mod layers;
mod limits;
mod logs;
mod review;
mod stored;
mod tables;

use std::path::{Path, PathBuf};

use lab::Ran;

pub fn repo() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// A folder in which commands run.
pub struct Folder(tempfile::TempDir);

impl Folder {
    pub fn with(files: &[(&str, &str)]) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        files.iter().for_each(|(name, text)| folder.write(name, text));
        folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        lab::write(self.path(name), contents);
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    /// Arguments are split at spaces.
    pub fn run(&self, line: &str) -> Ran {
        lab::ran(
            std::process::Command::new(env!("CARGO_BIN_EXE_agent-enforcer"))
                .args(line.split(' '))
                .current_dir(self.0.path()),
        )
    }
}
