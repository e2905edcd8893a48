//! The control socket: one JSON request and one JSON reply for each connection.

mod messages;

use std::{
    fs,
    io::{self, IoSlice, Read, Write},
    mem::MaybeUninit,
    os::unix::{
        fs::{DirBuilderExt, PermissionsExt},
        net::{UnixListener, UnixStream},
    },
    path::{Path, PathBuf},
    time::Duration,
};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, UCred,
    sockopt,
};
use serde::{Serialize, de::DeserializeOwned};

pub use self::messages::*;

pub const RUN_DIR: &str = "/run/agent-enforcer";
pub const DAEMON_SOCKET: &str = "/run/agent-enforcer/control.sock";

/// Each `run` without a daemon listens here, so that emergency changes reach it too.
const RUNS_DIR: &str = "/run/agent-enforcer/runs";

/// Room for the largest contract with its includes.
const MAX_MESSAGE_BYTES: u64 = 512 << 20;

const REQUEST_TIME: Duration = Duration::from_secs(10);
const REPLY_TIME: Duration = Duration::from_secs(120);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "the daemon is not running; start it with `systemctl start agent-enforcer`, or `agent-enforcer daemon --policies DIR`"
    )]
    NotRunning,
    #[error("only the host's root may control agent-enforcer; use sudo")]
    NotRoot,
    #[error("no answer from the daemon: {0}")]
    Broken(#[from] io::Error),
    #[error("{0}")]
    Refused(String),
}

pub fn call<T: DeserializeOwned>(socket: &Path, request: &Request) -> Result<T, Error> {
    let mut stream = UnixStream::connect(socket).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => Error::NotRunning,
        io::ErrorKind::PermissionDenied => Error::NotRoot,
        _ => error.into(),
    })?;
    stream.set_read_timeout(Some(REPLY_TIME))?;
    stream.set_write_timeout(Some(REPLY_TIME))?;
    prove_root(&stream)?;
    stream.write_all(&serde_json::to_vec(request).map_err(io::Error::from)?)?;
    stream.shutdown(std::net::Shutdown::Write)?;
    read_message::<Result<T, String>>(&stream)?.map_err(Error::Refused)
}

/// A workload may well have user id 0, so that proves nothing. Instead the client sends the
/// server's own process id as its credentials, which the kernel allows only with `CAP_SYS_ADMIN`
/// over the server's PID namespace.
fn prove_root(stream: &UnixStream) -> Result<(), Error> {
    let server =
        nix::sys::socket::getsockopt(stream, nix::sys::socket::sockopt::PeerCredentials).map_err(io::Error::from)?;
    let pid = rustix::process::Pid::from_raw(server.pid()).ok_or(Error::NotRoot)?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmCredentials(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmCredentials(UCred {
        pid,
        uid: rustix::process::geteuid(),
        gid: rustix::process::getegid(),
    }));
    match rustix::net::sendmsg(stream, &[IoSlice::new(b"\n")], &mut control, SendFlags::NOSIGNAL) {
        Err(rustix::io::Errno::PERM) => Err(Error::NotRoot),
        sent => sent.map(drop).map_err(|error| Error::Broken(error.into())),
    }
}

fn is_root(stream: &UnixStream) -> io::Result<bool> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmCredentials(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    // Checked first: a peer in a PID namespace that we cannot see would arrive as process 0.
    let peer = nix::sys::socket::getsockopt(stream, nix::sys::socket::sockopt::PeerCredentials)?;
    if peer.pid() == 0
        || peer.uid() != 0
        || rustix::net::recvmsg(stream, &mut [io::IoSliceMut::new(&mut [0])], &mut control, RecvFlags::empty())?.bytes
            == 0
    {
        return Ok(false);
    }
    Ok(control.drain().any(|message| matches!(message, RecvAncillaryMessage::ScmCredentials(claim) if claim.pid == rustix::process::getpid())))
}

fn read_message<T: DeserializeOwned>(stream: &UnixStream) -> io::Result<T> {
    let mut bytes = Vec::new();
    stream.take(MAX_MESSAGE_BYTES).read_to_end(&mut bytes)?;
    if bytes.is_empty() {
        return Err(io::Error::other("it closed the connection"));
    }
    Ok(serde_json::from_slice(&bytes)?)
}

/// A socket that is listened on; dropping it removes the file.
pub struct Server {
    path: PathBuf,
}

impl Server {
    /// Serves each request on a thread of its own.
    pub fn start(
        path: &Path,
        handle: impl Fn(Request) -> Result<serde_json::Value, String> + Send + Sync + 'static,
    ) -> io::Result<Self> {
        private_dir(path.parent().unwrap_or(Path::new(RUN_DIR)))?;
        // The caller holds the daemon's lock, or the name has its own process id.
        let _ = fs::remove_file(path);
        let listener = UnixListener::bind(path)?;
        fs::set_permissions(path, fs::Permissions::from_mode(0o600))?;
        sockopt::set_socket_passcred(&listener, true)?;
        let handle = std::sync::Arc::new(handle);
        std::thread::Builder::new().name("control".into()).spawn(move || {
            for stream in listener.incoming() {
                let handle = handle.clone();
                let started =
                    stream.and_then(|stream| std::thread::Builder::new().spawn(move || answer(&stream, &*handle)));
                if let Err(error) = started {
                    tracing::warn!("cannot take a control connection: {error}");
                    std::thread::sleep(Duration::from_millis(100));
                }
            }
        })?;
        Ok(Self { path: path.to_owned() })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // One that stays is found dead, and removed, by the next caller.
        let _ = fs::remove_file(&self.path);
    }
}

fn answer<T: Serialize>(mut stream: &UnixStream, handle: &impl Fn(Request) -> Result<T, String>) -> io::Result<()> {
    stream.set_read_timeout(Some(REQUEST_TIME))?;
    stream.set_write_timeout(Some(REQUEST_TIME))?;
    // The kernel wants the option on the connection too; the listener's covers what is sent before `accept`.
    sockopt::set_socket_passcred(stream, true)?;
    let reply = if is_root(stream)? {
        read_message(stream)
            .map_err(|error| {
                format!("the daemon cannot read the request ({error}); if it is older than this command, restart it")
            })
            .and_then(handle)
    } else {
        Err(Error::NotRoot.to_string())
    };
    stream.write_all(&serde_json::to_vec(&reply)?)
}

pub fn private_dir(path: &Path) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(path)
}

pub fn own_run_socket() -> PathBuf {
    Path::new(RUNS_DIR).join(format!("{}-{:08x}.sock", std::process::id(), fastrand::u32(..)))
}

/// Sends `request` to the daemon and to every `run` that has an engine of its own. The daemon's
/// reply comes first, if it is running.
pub fn broadcast<T: DeserializeOwned>(request: &Request) -> Result<Vec<Result<T, Error>>, Error> {
    if !rustix::process::geteuid().is_root() {
        return Err(Error::NotRoot);
    }
    let runs = fs::read_dir(RUNS_DIR).into_iter().flatten().flatten().map(|entry| entry.path());
    let sockets: Vec<_> = [PathBuf::from(DAEMON_SOCKET)].into_iter().chain(runs).collect();
    // Side by side, so that one stopped process delays no other's revocation.
    Ok(std::thread::scope(|scope| {
        let calls: Vec<_> =
            sockets.iter().map(|socket| scope.spawn(move || call::<serde_json::Value>(socket, request))).collect();
        let replies = calls.into_iter().zip(&sockets).filter_map(|(call, socket)| match call.join().ok()? {
            Err(Error::NotRunning) => socket.starts_with(RUNS_DIR).then(|| fs::remove_file(socket)).and(None),
            reply => {
                Some(reply.and_then(|value| serde_json::from_value(value).map_err(|error| Error::Broken(error.into()))))
            }
        });
        replies.collect()
    }))
}
