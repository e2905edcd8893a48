//! The command's view of the file system: the host's, less whatever could act for it or undo its guard.

use std::{
    collections::BTreeSet,
    fs, io,
    os::{
        fd::OwnedFd,
        unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, chown, symlink},
    },
    path::{Path, PathBuf},
};

use rustix::{
    fs::CWD,
    mount::{
        MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, mount, mount_bind, mount_bind_recursive,
        mount_change, move_mount, open_tree,
    },
};

use super::{Go, Plan};
use crate::{
    kernel::{self, Doing, Error, Result, diag::Diag, netns::Netns},
    sys::process::mount_read_only,
};

/// In the command's own `/run`, where the host's folder of that name is hidden.
pub(super) const TRUST_DIR: &str = crate::control::RUN_DIR;

/// Holds what other mounts are made from. It is covered before the command starts.
const STAGE: &str = "/run/.stage";

/// Root could change the host through these without any capability.
const SYSTEM_DIRS: &[&str] =
    &["/usr", "/etc", "/boot", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/var/spool", "/var/lib/dpkg"];
const KERNEL_CONTROLS: &[&str] = &["/proc/sys", "/proc/sysrq-trigger", "/proc/irq", "/proc/bus", "/sys"];

/// Packets written to a tun device that the host has set up pass no hook.
const DEVICES: &[&str] = &["/dev/net/tun", "/dev/vhost-net", "/dev/vhost-vsock", "/dev/mem", "/dev/kmem", "/dev/port"];

const OUR_DIRS: &[&str] = &["/var/log/agent-enforcer", "/var/lib/agent-enforcer"];

pub(super) struct View {
    cwd: PathBuf,
    held: BTreeSet<PathBuf>,
}

impl View {
    /// All that does not depend on the guard, so that it overlaps with the guard's making.
    pub fn isolate(plan: &Plan) -> Result<Self> {
        let cwd = std::env::current_dir().doing("find the working directory")?;
        // The host's later mounts stay out too: one could bring a second /proc or a new socket.
        mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
            .doing("make the mounts private")?;
        let table = kernel::mounts("self").doing("list the mounts")?;
        let sockets = host_sockets(plan);
        private_run(plan, &cwd).doing("make a private /run")?;
        mount("proc", "/proc", "proc", MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC, None)
            .doing("mount /proc")?;
        for other in table.iter().filter(|other| !other.point.starts_with("/proc") && !other.point.starts_with("/run"))
        {
            match &*other.kind {
                "proc" | "bpf" => hide(&other.point),
                "cgroup" | "cgroup2" | "sysfs" if !other.point.starts_with("/sys") => protect(&other.point),
                _ => Ok(()),
            }?;
        }
        let is_root = plan.user.uid == 0;
        KERNEL_CONTROLS
            .iter()
            .chain(if is_root { SYSTEM_DIRS } else { &[] })
            .map(Path::new)
            .filter(|path| !path.is_symlink())
            .try_for_each(protect)?;
        let disks = fs::read_dir("/dev")
            .into_iter()
            .flatten()
            .flatten()
            .filter(|entry| is_root && entry.file_type().is_ok_and(|kind| kind.is_block_device()));
        let devices = DEVICES
            .iter()
            .map(PathBuf::from)
            .filter(|path| is_root || fs::metadata(path).is_ok_and(|found| found.mode() & 0o066 != 0));
        disks
            .map(|entry| entry.path())
            .chain(devices)
            .chain(OUR_DIRS.iter().map(PathBuf::from))
            .chain(sockets)
            .try_for_each(|path| hide(&path))?;
        Ok(Self { cwd, held: BTreeSet::new() })
    }

    pub fn finish(mut self, go: &Go) -> Result<()> {
        for (paths, cover) in [(&go.protect, protect as fn(&Path) -> Result<()>), (&go.hide, hide)] {
            // A pipe, or a link to one such as /dev/stdin, needs no cover.
            for path in
                paths.iter().filter(|path| fs::metadata(path).is_ok_and(|found| found.is_file() || found.is_dir()))
            {
                let Ok(real) = path.canonicalize() else { continue };
                self.hold_in_place(path)
                    .and_then(|()| self.hold_in_place(&real))
                    .doing(format_args!("hold {} in place", path.display()))?;
                cover(&real)?;
            }
        }
        mount("tmpfs", STAGE, "tmpfs", MountFlags::RDONLY, c"mode=0").doing("cover the staging folder")?;
        if Path::new(TRUST_DIR).exists() {
            protect(Path::new(TRUST_DIR))?;
        }
        // By name, or the command would still stand in a folder that is now covered.
        std::env::set_current_dir(&self.cwd).doing(format_args!("enter {} in the command's view", self.cwd.display()))
    }

    /// Keeps the folders above `path`, and any link on the way, from being renamed or removed, which
    /// would let another file take its place. The kernel refuses that for anything with a mount on
    /// it, even a mount made through another path, so the folders themselves gain no mount boundary.
    fn hold_in_place(&mut self, path: &Path) -> io::Result<()> {
        let steps =
            path.ancestors().filter(|step| step.components().count() > 2 && (*step != path || step.is_symlink()));
        for step in steps.filter(|step| !step.starts_with("/proc") && !step.starts_with("/dev/fd")) {
            if self.held.insert(step.to_owned()) {
                let twin = Path::new(STAGE).join(self.held.len().to_string());
                if fs::symlink_metadata(step)?.is_dir() { fs::create_dir(&twin) } else { fs::write(&twin, "") }?;
                for _ in 0..2 {
                    attach(
                        open_tree(
                            CWD,
                            step,
                            OpenTreeFlags::OPEN_TREE_CLONE
                                | OpenTreeFlags::OPEN_TREE_CLOEXEC
                                | OpenTreeFlags::AT_SYMLINK_NOFOLLOW,
                        )?,
                        &twin,
                    )?;
                }
            }
        }
        Ok(())
    }
}

/// Hides Docker, D-Bus, systemd, nscd and the like all at once.
fn private_run(plan: &Plan, cwd: &Path) -> io::Result<()> {
    let resolv_conf = fs::canonicalize("/etc/resolv.conf")
        .ok()
        .filter(|path| path.starts_with("/run"))
        .and_then(|path| Some((fs::read(&path).ok()?, path)));
    let links: Vec<_> = fs::read_dir("/run")?
        .flatten()
        .filter_map(|entry| Some((fs::read_link(entry.path()).ok()?, entry.path())))
        .collect();
    let workplace = Some((cwd, cwd)).filter(|_| {
        cwd.starts_with("/run")
            && cwd.components().count() > 3
            && !cwd.starts_with("/run/user")
            && !cwd.starts_with("/run/systemd")
            && !cwd.starts_with(TRUST_DIR)
    });
    let kept = plan
        .shared_sockets
        .iter()
        .map(|(place, socket)| (&**place, &**socket))
        .chain(workplace)
        .filter(|(place, _)| place.starts_with("/run"));
    let kept =
        kept.map(|(place, source)| Ok((place, source.is_dir(), copy_of(source)?))).collect::<io::Result<Vec<_>>>()?;

    let umask = rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    let flags = MountFlags::NOSUID | MountFlags::NODEV;
    mount("tmpfs", "/run", "tmpfs", flags, c"mode=755")?;
    if !Path::new("/var/run").is_symlink() && Path::new("/var/run").is_dir() {
        mount_bind("/run", "/var/run")?;
    }
    let own = Path::new("/run/user").join(plan.user.uid.to_string());
    for (dir, mode) in [
        (&*own, 0o700),
        (Path::new("/run/lock"), 0o1777),
        (Path::new(STAGE), 0o700),
        (&Path::new(STAGE).join("dir"), 0),
    ] {
        fs::create_dir_all(dir)?;
        fs::set_permissions(dir, fs::Permissions::from_mode(mode))?;
    }
    chown(&own, Some(plan.user.uid), Some(plan.user.gid))?;
    fs::write(Path::new(STAGE).join("file"), "")?;
    fs::set_permissions(Path::new(STAGE).join("file"), fs::Permissions::from_mode(0o0))?;
    // Read-only from the start, so that every cover made from it is.
    for blank in ["dir", "file"].map(|name| Path::new(STAGE).join(name)) {
        mount_bind(&blank, &blank)?;
        mount_read_only(&blank)?;
    }
    let make_parent = |path: &Path| path.parent().map_or(Ok(()), fs::create_dir_all);
    if let Some((contents, path)) = resolv_conf {
        make_parent(&path)?;
        fs::write(path, contents)?;
    }
    for (place, is_dir, copy) in kept {
        make_parent(place)?;
        if is_dir { fs::create_dir_all(place) } else { fs::write(place, "") }?;
        attach(copy, place)?;
    }
    links.iter().filter(|(_, link)| !link.exists()).try_for_each(|(target, link)| symlink(target, link))?;
    rustix::process::umask(umask);
    Ok(())
}

/// The sockets that listen outside `/run` now. A server may rename its socket after binding, as
/// SSH's connection sharing does, so each one's whole folder is searched.
fn host_sockets(plan: &Plan) -> Vec<PathBuf> {
    let listed = Netns::own()
        .and_then(|netns| Diag::open(&netns)?.unix_sockets())
        .map(|sockets| sockets.into_iter().map(|socket| socket.name).collect());
    let names: Vec<PathBuf> = listed.unwrap_or_else(|_| {
        let table = fs::read_to_string("/proc/net/unix").unwrap_or_default();
        table.lines().filter_map(|line| line.find(" /").map(|at| line[at + 1..].into())).collect()
    });
    let dirs: BTreeSet<_> = names.iter().filter(|name| name.is_absolute()).filter_map(|name| name.parent()).collect();
    let dirs: BTreeSet<_> =
        dirs.into_iter().filter_map(|dir| dir.canonicalize().ok()).filter(|dir| !dir.starts_with("/run")).collect();
    let entries = dirs.iter().flat_map(|dir| fs::read_dir(dir).into_iter().flatten().flatten());
    let sockets =
        entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_socket())).map(|entry| entry.path());
    sockets.filter(|path| !plan.shared_sockets.iter().any(|(_, shared)| shared == path)).collect()
}

fn copy_of(path: &Path) -> io::Result<OwnedFd> {
    Ok(open_tree(CWD, path, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)?)
}

fn attach(mount: OwnedFd, place: &Path) -> io::Result<()> {
    Ok(move_mount(mount, "", CWD, place, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}

fn protect(path: &Path) -> Result<()> {
    let made = match mount_read_only(path) {
        // It is no mount point yet.
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {
            mount_bind_recursive(path, path).map_err(Into::into).and_then(|()| mount_read_only(path))
        }
        made => made,
    };
    unless_missing(made, "make read-only", path)
}

fn hide(path: &Path) -> Result<()> {
    let blank = Path::new(STAGE).join(if path.is_dir() { "dir" } else { "file" });
    unless_missing(mount_bind(blank, path).map_err(Into::into), "hide", path)
}

fn unless_missing(result: io::Result<()>, action: &str, path: &Path) -> Result<()> {
    match result {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            Err(Error::new(format!("{action} {}", path.display()), error.to_string()))
        }
        _ => Ok(()),
    }
}
