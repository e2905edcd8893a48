//! A workload that does what a test tells it to. assets/probe.py has its vocabulary.

use std::{
    io::{BufRead, BufReader, Read, Write},
    process::{ChildStdin, ChildStdout, Command, Stdio},
};

use serde_json::Value;

use crate::{Background, Ran};

pub const SCRIPT: &str = "/srv/bin/probe.py";
pub const COMMAND: &[&str] = &["/usr/bin/python3", "-IS", SCRIPT];

pub struct Probe {
    pub process: Background,
    input: Option<ChildStdin>,
    output: BufReader<ChildStdout>,
    errors: std::fs::File,
}

impl Probe {
    /// `command` must end up running `COMMAND`.
    #[track_caller]
    pub fn start(command: &mut Command) -> Self {
        let errors = tempfile::tempfile().unwrap();
        let mut process =
            Background::start(command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(errors.try_clone().unwrap()));
        let (input, output) = (process.0.stdin.take(), BufReader::new(process.0.stdout.take().unwrap()));
        let mut probe = Self { process, input, output, errors };
        assert_eq!(probe.answer(), "ready");
        probe
    }

    /// Unguarded and as `nobody`, in `cgroup` (a path from the root, which is made) from its first instruction on.
    pub fn in_cgroup(cgroup: &str) -> Self {
        Self::start(
            Self::entering(cgroup).args(["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]).args(COMMAND),
        )
    }

    /// A command that enters `cgroup` and then runs its arguments.
    pub fn entering(cgroup: &str) -> Command {
        let path = format!("/sys/fs/cgroup/{cgroup}");
        std::fs::create_dir_all(&path).unwrap();
        let mut command = Command::new("sh");
        command.args(["-ec", "echo $$ > \"$0/cgroup.procs\"; exec \"$@\"", &path]);
        command
    }

    /// The value of a Python expression, or of the last line of several. An `OSError` gives its errno's name.
    #[track_caller]
    pub fn ask(&mut self, code: impl AsRef<str>) -> Value {
        self.tell(code);
        self.answer()
    }

    pub fn tell(&mut self, code: impl AsRef<str>) {
        writeln!(self.input.as_ref().unwrap(), "{}", Value::from(code.as_ref())).unwrap();
    }

    #[track_caller]
    pub fn answer(&mut self) -> Value {
        let mut line = String::new();
        self.output.read_line(&mut line).unwrap();
        serde_json::from_str(&line).unwrap_or_else(|_| panic!("the probe said {line:?} and:\n{}", self.errors()))
    }

    /// Checks the answer to each piece of code.
    #[track_caller]
    pub fn expect(&mut self, table: &[(&str, &str)]) {
        for (code, wanted) in table {
            let answer = self.ask(code);
            assert_eq!(answer.as_str().map_or_else(|| answer.to_string(), Into::into), *wanted, "{code}");
        }
    }

    pub fn finish(mut self) -> Ran {
        self.input = None;
        let mut stdout = Vec::new();
        self.output.read_to_end(&mut stdout).unwrap();
        std::process::Output { status: self.process.0.wait().unwrap(), stdout, stderr: self.errors().into() }.into()
    }

    fn errors(&self) -> String {
        use std::os::fd::AsRawFd;
        std::fs::read_to_string(format!("/proc/self/fd/{}", self.errors.as_raw_fd())).unwrap()
    }
}
