//! The daemon in the lab.

use std::{os::unix::net::UnixDatagram, process::Stdio, time::Duration};

use serde_json::Value;

use crate::{Background, Probe, Ran, enforcer, ran, write};

pub const POLICIES: &str = "/srv/lab/policies";

pub struct Daemon {
    pub process: Background,
}

/// Writes an agent's contract into the daemon's folder.
pub fn contract(agent: &str, text: &str) {
    write(format!("{POLICIES}/{agent}.toml"), text);
}

pub fn control(arguments: &[&str]) -> Ran {
    ran(&mut enforcer(arguments))
}

pub fn status() -> Value {
    control(&["status", "--json"]).json()
}

/// A probe in a new cgroup of the same name as its run, guarded as `agent`.
#[track_caller]
pub fn attached(agent: &str, run_id: &str) -> Probe {
    let probe = Probe::in_cgroup(run_id);
    control(&["attach", "--agent", agent, "--cgroup", run_id, "--run-id", run_id]).ok();
    probe
}

impl Daemon {
    /// Returns once it has said that it is ready.
    #[track_caller]
    pub fn start(arguments: &[&str]) -> Self {
        Self::start_from(enforcer(&[]), arguments, Stdio::inherit())
    }

    #[track_caller]
    pub fn start_from(mut command: std::process::Command, arguments: &[&str], stdout: Stdio) -> Self {
        std::fs::create_dir_all(POLICIES).unwrap();
        let path = format!("/run/notify-{:08x}", fastrand::u32(..));
        let notices = UnixDatagram::bind(&path).unwrap();
        notices.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
        command
            .args(["daemon", "--policies", POLICIES])
            .args(arguments)
            .env("NOTIFY_SOCKET", &path)
            .env("AGENT_ENFORCER_LOG", "warn");
        let mut process = Background::start(command.stdin(Stdio::null()).stdout(stdout));
        let mut notice = [0; 256];
        while !notices.recv(&mut notice).is_ok_and(|len| notice[..len].starts_with(b"READY=1")) {
            assert!(process.0.try_wait().unwrap().is_none(), "the daemon did not start");
        }
        Self { process }
    }

    pub fn pid(&self) -> u32 {
        self.process.0.id()
    }

    /// A field of its `/proc/PID/status`.
    pub fn field(&self, name: &str) -> String {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        status
            .lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))
            .unwrap()
            .trim()
            .trim_end_matches(" kB")
            .into()
    }

    pub fn stop(mut self) {
        self.process.signal(nix::sys::signal::Signal::SIGTERM);
        assert!(self.process.0.wait().unwrap().success());
    }
}
