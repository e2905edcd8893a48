//! The daemon in the lab.

use std::{
    os::unix::net::UnixDatagram,
    process::Stdio,
    time::Duration,
};

use serde_json::Value;

use crate::{Background, Probe, Ran, enforcer, ran, slowness, write};

pub const POLICIES: &str = "/srv/lab/policies";

pub struct Daemon {
    pub process: Background,
    /// Where it sends what it has to tell systemd.
    pub notices: UnixDatagram,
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
        notices.set_read_timeout(Some(Duration::from_secs(30) * slowness())).unwrap();
        command.args(["daemon", "--policies", POLICIES]).args(arguments).env("NOTIFY_SOCKET", &path).env("AGENT_ENFORCER_LOG", "warn");
        let daemon = Self { process: Background::start(command.stdin(Stdio::null()).stdout(stdout)), notices };
        daemon.await_notice("READY=1");
        // A queue that nobody reads would fill, and block the daemon's next notice.
        std::fs::remove_file(path).unwrap();
        daemon
    }

    #[track_caller]
    fn await_notice(&self, wanted: &str) {
        let mut buffer = [0; 256];
        loop {
            let len = self.notices.recv(&mut buffer).expect("the daemon starts");
            if buffer[..len].starts_with(wanted.as_bytes()) {
                return;
            }
        }
    }

    pub fn pid(&self) -> u32 {
        self.process.0.id()
    }

    /// A field of its `/proc/PID/status`.
    pub fn field(&self, name: &str) -> String {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap().trim().trim_end_matches(" kB").into()
    }

    pub fn stop(mut self) {
        self.process.signal(nix::sys::signal::Signal::SIGTERM);
        assert!(self.process.0.wait().unwrap().success());
    }
}
