//! Process 1 of the command's PID namespace. It stays outside the cgroup. When it ends, for any
//! reason, the kernel kills every process in the namespace.

use std::{
    io::{self, Read, Write},
    os::{
        fd::{AsFd, OwnedFd, RawFd},
        unix::{net::UnixStream, process::CommandExt},
    },
    path::Path,
    process::Command,
};

use nix::sys::{
    signal::{SigSet, Signal, kill},
    signalfd::{SfdFlags, SignalFd},
};
use rustix::{
    event::{PollFd, PollFlags, poll},
    process::{Pid, WaitOptions, wait},
    thread::CapabilitySet,
};

use super::{
    FAILED, Go, Plan, confine, mounts,
    supervise::{Order, Report},
};
use crate::{
    gateway::{desk, trust},
    kernel::{Doing, Result, cgroup::Cgroup},
    sys,
    text::printable,
};

pub(super) fn main(
    plan: &Plan,
    inherited: &[(RawFd, OwnedFd)],
    parent: &Cgroup,
    cgroup: &Cgroup,
    mut channel: UnixStream,
    mask: SigSet,
) -> i32 {
    let report = start(plan, inherited, cgroup, &mut channel, mask).and_then(|command| {
        command.map_or(Ok(None), |command| tend(command, &mut channel).doing("wait for the command"))
    });
    let report = report.unwrap_or_else(|error| {
        eprintln!("agent-enforcer: {error}");
        Some(Report::Exited(FAILED))
    });
    // It fails only when nobody is left.
    let _ = kill(nix::unistd::Pid::from_raw(-1), Signal::SIGKILL);
    while !matches!(wait(WaitOptions::empty()), Err(rustix::io::Errno::CHILD)) {}
    if report.is_none_or(|report| channel.write_all(&report.encode()).is_err()) {
        // `run` is dead, so cleaning up falls to us. Our own view of cgroupfs is read-only; this descriptor's is not.
        let _ =
            rustix::fs::unlinkat(parent, cgroup.name().file_name().unwrap_or_default(), rustix::fs::AtFlags::REMOVEDIR);
    }
    0
}

/// `None` if `run` gave up, or died, before the guard was whole.
fn start(
    plan: &Plan,
    inherited: &[(RawFd, OwnedFd)],
    cgroup: &Cgroup,
    channel: &mut UnixStream,
    mask: SigSet,
) -> Result<Option<Pid>> {
    // An ignored SIGCHLD would leave nothing to wait for.
    sys::process::restore_default(Signal::SIGCHLD);
    let view = mounts::View::isolate(plan)?;
    let Ok(go) = read_go(channel) else { return Ok(None) };
    let mut environment = plan.caller.environment_for(&plan.user);
    environment.extend(desk::environment(Some(&go.run_id)).into_iter().map(|(name, value)| (name.into(), value)));
    if let Some(certificate) = &go.certificate {
        let dir = Path::new(mounts::TRUST_DIR);
        trust::write(dir, certificate, plan.roots.iter().cloned()).doing("write the certificates")?;
        let variables = trust::environment(
            dir,
            environment.get(std::ffi::OsStr::new("JAVA_TOOL_OPTIONS")).map(|options| &**options),
        );
        environment.extend(variables.into_iter().map(|(name, value)| (name.into(), value)));
    }
    view.finish(&go)?;
    let command = sys::process::spawn(0, Some(cgroup.as_fd()), || {
        let confined = confine::apply(plan, go.has_lsm).and_then(|()| mask.thread_set_mask().doing("unblock signals"));
        if let Err(error) = confined.and_then(|()| sys::process::inherit_only(inherited).doing("pass descriptors on")) {
            eprintln!("agent-enforcer: {error}");
            return FAILED;
        }
        let error = Command::new(&plan.command[0]).args(&plan.command[1..]).env_clear().envs(&environment).exec();
        cannot_start(plan, &error, &environment)
    });
    let command = command.doing("start the command in its cgroup")?;
    // With one capability more than the workload, we are also out of reach of its ptrace.
    sys::limit_capabilities(CapabilitySet::KILL).doing("drop capabilities")?;
    Ok(Some(command))
}

/// The search of `PATH` reports a folder that the user cannot enter, even if the program is nowhere.
fn cannot_start(
    plan: &Plan,
    error: &io::Error,
    environment: &std::collections::BTreeMap<std::ffi::OsString, std::ffi::OsString>,
) -> i32 {
    let program = Path::new(&plan.command[0]);
    let path = environment.get(std::ffi::OsStr::new("PATH")).cloned().unwrap_or_default();
    let is_nowhere =
        program.components().count() == 1 && !std::env::split_paths(&path).any(|dir| dir.join(program).exists());
    let (status, why) = if is_nowhere || error.kind() == io::ErrorKind::NotFound {
        (127, "not found".into())
    } else {
        (126, error.to_string())
    };
    eprintln!("agent-enforcer: cannot run {} as {}: {why}", printable(&program.to_string_lossy()), plan.user.name);
    status
}

fn read_go(channel: &mut UnixStream) -> io::Result<Go> {
    let mut len = [0; 4];
    channel.read_exact(&mut len)?;
    let mut message = vec![0; u32::from_ne_bytes(len) as usize];
    channel.read_exact(&mut message)?;
    Ok(serde_json::from_slice(&message)?)
}

/// Reaps orphans and passes signals on until the command ends. `None` if `run` ends first.
fn tend(command: Pid, channel: &mut UnixStream) -> io::Result<Option<Report>> {
    let children =
        SignalFd::with_flags(&[Signal::SIGCHLD].into_iter().collect(), SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
    loop {
        while children.read_signal()?.is_some() {}
        while let Some((pid, status)) = wait(WaitOptions::NOHANG | WaitOptions::UNTRACED)? {
            match (pid == command, status.exit_status(), status.terminating_signal(), status.stopping_signal()) {
                (true, Some(code), ..) => return Ok(Some(Report::Exited(code))),
                (true, _, Some(signal), _) => return Ok(Some(Report::Killed(signal))),
                (true, .., Some(signal)) => channel.write_all(&Report::Stopped(signal).encode())?,
                _ => {}
            }
        }
        let mut waits = [PollFd::new(&children, PollFlags::IN), PollFd::new(channel, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut waits, None))?;
        if !waits[1].revents().is_empty() {
            let Some(Order { signal, to_group }) = Order::read(channel) else { return Ok(None) };
            // The command may have just ended.
            let _ = kill(nix::unistd::Pid::from_raw(if to_group { 0 } else { command.as_raw_nonzero().get() }), signal);
        }
    }
}
