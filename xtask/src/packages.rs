//! The Debian packages that each task needs.

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result};

use crate::shell::{Run, as_root};

pub const EBPF: &[&str] = &["llvm-22", "llvm-22-dev"];
pub const DEMO: &[&str] = &["curl", "iproute2", "nginx-light", "unbound"];
pub const LAB: &[&str] =
    &["bpftool", "git", "nftables", "openssh-client", "openssh-server", "procps", "python3", "runc", "sudo"];
pub const BENCH: &[&str] =
    &["bubblewrap", "dnsmasq-base", "dnsperf", "haproxy", "jq", "ripgrep", "socat", "squid-openssl", "time", "wrk"];
pub const VM: &[&str] = &["busybox-static", "cpio", "kmod", "qemu-system-x86", "systemd", "xz-utils"];

/// Installs those of `groups` that are missing, without starting their services.
pub fn install(groups: &[&[&str]]) -> Result<()> {
    let installed = Command::new("dpkg-query")
        .args(["--show", "--showformat=${db:Status-Status} ${Package}\n"])
        .text()
        .with_context(|| format!("not a Debian system; install these by hand: {}", groups.concat().join(" ")))?;
    let has = |package: &str| installed.lines().any(|line| line.strip_prefix("installed ") == Some(package));
    let missing: Vec<_> = groups.concat().into_iter().filter(|package| !has(package)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    eprintln!("installing {}", missing.join(" "));
    update()?;
    as_root("env")?
        .args(["DEBIAN_FRONTEND=noninteractive", "SYSTEMD_OFFLINE=1", "RUNLEVEL=1"])
        .args(["apt-get", "install", "--yes", "--quiet", "--no-install-recommends"])
        .args(missing)
        .run()
}

/// One unreachable source fails the update, yet the others may have what we need.
pub fn update() -> Result<()> {
    as_root("apt-get")?.args(["update", "--quiet"]).status()?;
    Ok(())
}

/// Unpacks packages into a folder, without installing them.
pub fn unpack(packages: &[&str], dir: &Path) -> Result<()> {
    let downloads = dir.with_extension("downloads");
    fs::create_dir_all(&downloads)?;
    Command::new("apt-get")
        .args(["download", "--quiet", "-oAPT::Sandbox::User=root"])
        .args(packages)
        .current_dir(&downloads)
        .run()?;
    fs::read_dir(&downloads)?
        .try_for_each(|deb| Command::new("dpkg-deb").arg("--extract").arg(deb?.path()).arg(dir).run())?;
    Ok(fs::remove_dir_all(downloads)?)
}
