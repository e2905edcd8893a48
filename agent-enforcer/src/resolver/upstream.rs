//! Asks the workload's own name servers. The query is built afresh, so only the name and the type leave.

use std::{
    io,
    net::{SocketAddr, UdpSocket},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::{Duration, Instant},
};

use hickory_proto::{
    op::{Edns, Message, MessageType, OpCode, Query, ResponseCode},
    rr::{Name, RecordType},
};
use parking_lot::Mutex;
use rustix::net::SocketType;
use tokio::{
    io::{Interest, unix::AsyncFd},
    net::TcpSocket,
    sync::Semaphore,
    time::timeout,
};

use super::{
    Steward,
    serve::{read_framed, write_framed},
    wire::EDNS_PAYLOAD,
};
use crate::contract::HostName;

/// Under the five seconds after which libc gives up, so that the client hears SERVFAIL.
const DEADLINE: Duration = Duration::from_millis(4500);

/// How long a server has before the next is asked too.
const PATIENCE: Duration = Duration::from_millis(700);

/// Queries in flight for one guard. More wait their turn.
const MAX_IN_FLIGHT: usize = 128;

/// A socket's port is half the defence against forged answers, so none is kept for long.
const SOCKET_LIFE: Duration = Duration::from_secs(1);

pub(super) struct Upstream {
    turns: Semaphore,
    idle: Mutex<Vec<Link>>,
    /// The server that answered last is asked first.
    preferred: AtomicUsize,
}

struct Link {
    socket: AsyncFd<UdpSocket>,
    server: SocketAddr,
    made: Instant,
}

impl Default for Upstream {
    fn default() -> Self {
        Self { turns: Semaphore::new(MAX_IN_FLIGHT), idle: Mutex::default(), preferred: AtomicUsize::new(0) }
    }
}

impl Upstream {
    /// A response whose code is NOERROR or NXDOMAIN, or why there is none.
    pub async fn ask(
        &self,
        steward: &dyn Steward,
        servers: &[SocketAddr],
        name: &HostName,
        kind: RecordType,
    ) -> Result<Message, String> {
        let id = u16::from_ne_bytes(crate::sys::random().map_err(|error| error.to_string())?);
        let mut query = Message::new(id, MessageType::Query, OpCode::Query);
        query.metadata.recursion_desired = true;
        let labels = name.as_str().split('.').map(str::as_bytes);
        query.add_query(Query::query(Name::from_labels(labels).map_err(|error| error.to_string())?, kind));
        query.edns.insert(Edns::new()).set_max_payload(EDNS_PAYLOAD);
        let ask_all = async {
            let _turn = self.turns.acquire().await;
            self.race(steward, servers, &query).await
        };
        timeout(DEADLINE, ask_all).await.unwrap_or_else(|_| Err("the upstream resolver did not answer in time".into()))
    }

    /// Starts the next server when the last is slow or has failed. A slow one may still win.
    async fn race(&self, steward: &dyn Steward, servers: &[SocketAddr], query: &Message) -> Result<Message, String> {
        let first = self.preferred.load(Relaxed);
        let tries = (0..servers.len()).map(|offset| (first + offset) % servers.len()).map(|at| async move {
            let response = self.exchange(steward, servers[at], query).await;
            response
                .map(|response| (at, response))
                .map_err(|error| format!("the upstream resolver {} failed: {error}", servers[at]))
        });
        let (at, response) = crate::race::staggered(tries, PATIENCE).await.map_err(Option::unwrap_or_default)?;
        self.preferred.store(at, Relaxed);
        Ok(response)
    }

    async fn exchange(&self, steward: &dyn Steward, server: SocketAddr, query: &Message) -> io::Result<Message> {
        let mut response = self.over_udp(steward, server, query).await?;
        if response.metadata.response_code == ResponseCode::FormErr {
            // RFC 6891, 7: this is how a server without EDNS answers.
            let mut plain = query.clone();
            plain.edns = None;
            response = self.over_udp(steward, server, &plain).await?;
        }
        if response.metadata.truncation {
            response = Box::pin(over_tcp(steward, server, query)).await?;
        }
        match response.metadata.response_code {
            ResponseCode::NoError | ResponseCode::NXDomain if response.queries == query.queries => {
                // Upstream may have changed the letter case.
                response.queries.clone_from(&query.queries);
                Ok(response)
            }
            code => Err(io::Error::other(format!("it answered {code:?}"))),
        }
    }

    async fn over_udp(&self, steward: &dyn Steward, server: SocketAddr, query: &Message) -> io::Result<Message> {
        let reused = self.idle.lock().pop().filter(|link| link.server == server && link.made.elapsed() < SOCKET_LIFE);
        let link = reused.map_or_else(|| Link::open(steward, server), Ok)?;
        let bytes = query.to_vec().map_err(io::Error::other)?;
        let mut patience = PATIENCE;
        loop {
            link.socket.get_ref().send(&bytes)?;
            if let Ok(response) = timeout(patience, link.response_to(query)).await {
                let response = response?;
                self.idle.lock().push(link);
                return Ok(response);
            }
            patience *= 2;
        }
    }

    pub fn close_idle(&self) {
        let mut idle = self.idle.lock();
        idle.retain(|link| link.made.elapsed() < SOCKET_LIFE);
        idle.shrink_to_fit();
    }
}

impl Link {
    fn open(steward: &dyn Steward, server: SocketAddr) -> io::Result<Self> {
        let socket = UdpSocket::from(steward.socket(server.ip(), SocketType::DGRAM)?);
        socket.connect(server)?;
        Ok(Self { socket: crate::sys::socket::watch(socket)?, server, made: Instant::now() })
    }

    /// Passes over whatever is not the answer.
    async fn response_to(&self, query: &Message) -> io::Result<Message> {
        loop {
            let received = self.socket.async_io(Interest::READABLE | Interest::ERROR, |socket| {
                let mut buffer = [std::mem::MaybeUninit::uninit(); 4096];
                let ((bytes, _), _) = rustix::net::recv(socket, &mut buffer, rustix::net::RecvFlags::empty())?;
                Ok(decode(bytes, query))
            });
            if let Some(response) = received.await? {
                return Ok(response);
            }
        }
    }
}

async fn over_tcp(steward: &dyn Steward, server: SocketAddr, query: &Message) -> io::Result<Message> {
    let mut stream =
        TcpSocket::from_std_stream(steward.socket(server.ip(), SocketType::STREAM)?.into()).connect(server).await?;
    write_framed(&mut stream, &query.to_vec().map_err(io::Error::other)?).await?;
    decode(&read_framed(&mut stream).await?, query).ok_or_else(|| io::Error::other("it answered another question"))
}

fn decode(bytes: &[u8], query: &Message) -> Option<Message> {
    // A truncated response may end in mid-record; only its header matters.
    let is_truncated = bytes.get(2)? & 0x02 != 0;
    let header = [bytes.get(..4)?, &[0; 8]].concat();
    let response = Message::from_vec(if is_truncated { &header } else { bytes }).ok()?;
    let is_error = !matches!(response.metadata.response_code, ResponseCode::NoError | ResponseCode::NXDomain);
    let is_ours = response.metadata.id == query.metadata.id && response.metadata.message_type == MessageType::Response;
    (is_ours && (is_truncated || is_error || response.queries == query.queries)).then_some(response)
}
