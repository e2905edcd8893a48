//! Every packet that reaches the world. A denial is proved by this staying empty.

use std::{io::Read, net::IpAddr, sync::Mutex};

use socket2::{Domain, Protocol, Socket, Type};

use crate::network::{DNS, in_world};

const ETH_P_ALL: u16 = 3;

#[derive(Clone)]
pub struct Packet {
    pub to: IpAddr,
    pub protocol: u8,
    pub port: u16,
    pub is_reset: bool,
    pub payload: Vec<u8>,
}

impl std::fmt::Debug for Packet {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "protocol {} to {} port {} with {} bytes", self.protocol, self.to, self.port, self.payload.len())
    }
}

/// The kernel queues each packet here before it delivers it, so reading needs no thread and no wait.
pub struct Wire(Mutex<Option<Socket>>);

impl Wire {
    pub(crate) fn open() -> Self {
        let socket = in_world(|| {
            Socket::new(Domain::PACKET, Type::DGRAM, Some(Protocol::from(i32::from(ETH_P_ALL.to_be())))).unwrap()
        });
        rustix::net::sockopt::set_socket_recv_buffer_size_force(&socket, 64 << 20).unwrap();
        socket.set_nonblocking(true).unwrap();
        Self(Mutex::new(Some(socket)))
    }

    /// For benchmarks, which must not pay for the copies.
    pub fn close(&self) {
        *self.0.lock().unwrap() = None;
    }

    /// What has arrived since the last call, except the guard's own queries to its upstream.
    pub fn take(&self) -> Vec<Packet> {
        let socket = self.0.lock().unwrap();
        let mut buffer = vec![0; 70_000];
        let frames = std::iter::from_fn(|| {
            socket.as_ref().expect("the wire is open").read(&mut buffer).ok().map(|len| parse(&buffer[..len]))
        });
        frames.flatten().filter(|packet| (packet.to, packet.port) != (DNS.parse().unwrap(), 53)).collect()
    }

    /// Forgets what has arrived, once connections that were just closed have said their last.
    pub fn clear(&self) {
        while !(std::thread::sleep(std::time::Duration::from_millis(60) * crate::slowness()), self.take()).1.is_empty()
        {
        }
    }

    #[track_caller]
    pub fn assert_silent(&self) {
        let packets = self.take();
        assert!(packets.is_empty(), "these reached the world: {packets:#?}");
    }

    /// Fails if `text` is in what has arrived since the last call.
    #[track_caller]
    pub fn assert_lacks(&self, text: &str) {
        let bytes: Vec<u8> = self.take().into_iter().flat_map(|packet| packet.payload).collect();
        assert!(!bytes.windows(text.len()).any(|window| window == text.as_bytes()), "{text:?} reached the world");
    }
}

/// `None` for what the world itself sent, and for the kernel's own neighbour discovery.
fn parse(frame: &[u8]) -> Option<Packet> {
    let (from, to, protocol, rest): (IpAddr, IpAddr, u8, _) = match frame.first()? >> 4 {
        4 => (
            <[u8; 4]>::try_from(&frame[12..16]).ok()?.into(),
            <[u8; 4]>::try_from(&frame[16..20]).ok()?.into(),
            frame[9],
            &frame[usize::from(frame[0] & 15) * 4..],
        ),
        6 => (
            <[u8; 16]>::try_from(&frame[8..24]).ok()?.into(),
            <[u8; 16]>::try_from(&frame[24..40]).ok()?.into(),
            frame[6],
            &frame[40..],
        ),
        _ => return None,
    };
    let sender = from.to_string();
    let is_ours = [crate::network::HOST, crate::network::HOST6].contains(&&*sender)
        || from.is_loopback()
        || (sender.starts_with("172.30.") && !sender.ends_with(".1"));
    if !is_ours || (protocol == 58 && (133..=137).contains(rest.first()?)) {
        return None;
    }
    let port = if protocol == 6 || protocol == 17 { u16::from_be_bytes([rest[2], rest[3]]) } else { 0 };
    let header = match protocol {
        6 => usize::from(rest[12] >> 4) * 4,
        17 => 8,
        _ => 0,
    };
    Some(Packet { to, protocol, port, is_reset: protocol == 6 && rest[13] & 4 != 0, payload: rest[header..].to_vec() })
}
