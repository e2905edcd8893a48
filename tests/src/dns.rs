//! A name server that a test can script, and that notes every question.

use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex},
    time::Duration,
};

use hickory_proto::{
    op::{Message, ResponseCode},
    rr::{Name, RData, Record, RecordType, rdata},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, UdpSocket},
    task::JoinSet,
};

use crate::network::{API, API6, DNS, OTHER, OTHER_DNS, OTHER6, PRIVATE, in_world};

/// A name, and its addresses or the name that it is an alias of. `*.` stands for every name below.
pub const ZONE: &[(&str, &[&str])] = &[
    ("api.example.com", &[API, API6]),
    ("*.example.com", &[API]),
    ("neighbour.example.org", &[API, API6]),
    ("other.example.net", &[OTHER, OTHER6]),
    ("api.example.gov", &[OTHER]),
    ("db.internal.example", &[PRIVATE]),
];

/// Changes a response, and says how long to wait before sending it; `None` for never.
type Script = Box<dyn FnMut(&mut Message) -> Option<Duration> + Send>;

#[derive(Default)]
struct State {
    zone: HashMap<String, (Vec<String>, u32)>,
    asked: Vec<String>,
    script: Option<Script>,
}

pub struct Dns {
    state: Arc<Mutex<State>>,
    tasks: Mutex<JoinSet<()>>,
}

impl Dns {
    pub(crate) fn start() -> Self {
        let dns = Self { state: Arc::default(), tasks: Mutex::default() };
        ZONE.iter().for_each(|(name, data)| dns.set(name, data, 60));
        [DNS, OTHER_DNS]
            .into_iter()
            .for_each(|address| in_world(|| dns.listen(SocketAddr::new(address.parse().unwrap(), 53))));
        dns
    }

    /// Serves in the caller's network namespace too. Call it within the lab's runtime.
    pub fn listen(&self, address: SocketAddr) {
        let (udp, tcp) = (std::net::UdpSocket::bind(address).unwrap(), std::net::TcpListener::bind(address).unwrap());
        udp.set_nonblocking(true).and(tcp.set_nonblocking(true)).unwrap();
        rustix::net::sockopt::set_socket_recv_buffer_size_force(&udp, 8 << 20).unwrap();
        let mut tasks = self.tasks.lock().unwrap();
        tasks.spawn(serve_udp(self.state.clone(), UdpSocket::from_std(udp).unwrap()));
        tasks.spawn(serve_tcp(self.state.clone(), TcpListener::from_std(tcp).unwrap()));
    }

    pub async fn stop(&self) {
        let mut tasks = std::mem::take(&mut *self.tasks.lock().unwrap());
        tasks.shutdown().await;
    }

    pub fn set(&self, name: &str, data: &[impl ToString], ttl: u32) {
        self.state.lock().unwrap().zone.insert(name.into(), (data.iter().map(ToString::to_string).collect(), ttl));
    }

    pub fn script(&self, script: impl FnMut(&mut Message) -> Option<Duration> + Send + 'static) {
        self.state.lock().unwrap().script = Some(Box::new(script));
    }

    /// The names asked for since the last call, as they were spelled, each once.
    pub fn asked(&self) -> Vec<String> {
        let mut asked = std::mem::take(&mut self.state.lock().unwrap().asked);
        asked.sort();
        asked.dedup();
        asked
    }
}

pub fn record(name: &Name, ttl: u32, data: &str) -> Record {
    let data = data
        .parse::<IpAddr>()
        .map_or_else(|_| RData::CNAME(rdata::CNAME(format!("{data}.").parse().unwrap())), RData::from);
    Record::from_rdata(name.clone(), ttl, data)
}

fn answer(state: &Mutex<State>, bytes: &[u8], is_udp: bool) -> Option<(Vec<u8>, Duration)> {
    let state = &mut *state.lock().unwrap();
    let mut message = Message::from_vec(bytes).ok()?.into_response();
    message.metadata.recursion_available = true;
    let (mut name, kind) = message.queries.first().map(|query| (query.name.clone(), query.query_type))?;
    state.asked.push(name.to_ascii().trim_end_matches('.').into());
    for _ in 0..8 {
        let text = name.to_lowercase().to_ascii();
        let text = text.trim_end_matches('.');
        let mut keys = std::iter::once(text.to_owned())
            .chain(text.match_indices('.').map(|(dot, _)| format!("*{}", &text[dot..])));
        let Some((data, ttl)) = keys.find_map(|key| state.zone.get(&key)) else {
            message.metadata.response_code = ResponseCode::NXDomain;
            break;
        };
        let before = message.answers.len();
        message.answers.extend(
            data.iter()
                .map(|data| record(&name, *ttl, data))
                .filter(|record| [kind, RecordType::CNAME].contains(&record.record_type())),
        );
        match message.answers[before..].last().map(|record| &record.data) {
            Some(RData::CNAME(target)) => name = target.0.clone(),
            _ => break,
        }
    }
    let delay = state.script.as_mut().map_or(Some(Duration::ZERO), |script| script(&mut message))?;
    let bytes = message.to_vec().unwrap();
    Some((
        if is_udp && bytes.len() > message.max_payload().into() { message.truncate().to_vec().unwrap() } else { bytes },
        delay,
    ))
}

async fn serve_udp(state: Arc<Mutex<State>>, socket: UdpSocket) {
    let (socket, mut buffer) = (Arc::new(socket), [0; 2048]);
    while let Ok((len, client)) = socket.recv_from(&mut buffer).await {
        match answer(&state, &buffer[..len], true) {
            Some((reply, Duration::ZERO)) => drop(socket.send_to(&reply, client).await),
            Some((reply, delay)) => {
                let socket = socket.clone();
                tokio::spawn(async move { (tokio::time::sleep(delay).await, socket.send_to(&reply, client).await) });
            }
            None => {}
        }
    }
}

async fn serve_tcp(state: Arc<Mutex<State>>, listener: TcpListener) {
    while let Ok((mut stream, _)) = listener.accept().await {
        let state = state.clone();
        tokio::spawn(async move {
            let mut query = vec![0; stream.read_u16().await.ok()?.into()];
            stream.read_exact(&mut query).await.ok()?;
            let (reply, _) = answer(&state, &query, false)?;
            stream.write_all(&[&(reply.len() as u16).to_be_bytes()[..], &reply].concat()).await.ok()
        });
    }
}
