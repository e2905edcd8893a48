//! Loopback, and connections from outside.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpListener, TcpStream, UdpSocket},
    time::Duration,
};

use lab::{granting, network::*, slowness};
use serde_json::json;

#[test]
fn a_workload_reaches_its_own_listeners_and_none_of_the_hosts() {
    lab::test(|lab| {
        let (hidden, hidden_udp, granted) = (
            TcpListener::bind("[::]:9000").unwrap(),
            UdpSocket::bind("[::]:9000").unwrap(),
            TcpListener::bind("[::]:9001").unwrap(),
        );
        hidden.set_nonblocking(true).and(hidden_udp.set_nonblocking(true)).unwrap();
        let mut probe = lab.guard(&granting(&["tcp://localhost:9001"]), &[]);
        probe.expect(&[
            ("[tcp(host, serve(host)) for host in ('127.0.0.1', '::1', '127.0.5.5')]", r#"["ok","ok","ok"]"#),
            ("port = serve('::')\n[tcp(host, port) for host in ('localhost', '::1', '0.0.0.0', '::ffff:127.0.0.1')]", r#"["ok","ok","ok","ok"]"#),
            ("[udp(host, serve(host, kind=SOCK_DGRAM)) for host in ('127.0.0.1', '::1')]", r#"["ok","ok"]"#),
            ("sh(f'echo child | python3 -ISc \"import socket; s = socket.create_connection((\\'::1\\', {port})); s.send(input().encode()); print(s.recv(9).decode())\"')", "child"),
            // Polling for a server that is not up yet.
            ("tcp('127.0.0.1', 9999)", "ECONNREFUSED"),
            ("connect('127.0.0.1', 9001) and connect('::1', 9001) and 'ok'", "ok"),
            ("sh('agent-enforcer denials')", "Nothing has been denied."),
            ("{attempt(lambda: tcp(host, 9000)) for host in ('127.0.0.1', '127.1.2.3', '::1', '0.0.0.0', '::', HOST)}", "{'EPERM'}"),
            ("{attempt(lambda: udp(host, 9000)) for host in ('127.0.0.1', '::1', '0.0.0.0', HOST)}", "{'EPERM'}"),
        ]);
        assert!(granted.accept().is_ok() && hidden.accept().is_err() && hidden_udp.recv(&mut [0; 16]).is_err());
        probe.finish();
        lab.log().find(json!({ "verdict": "deny", "address": "127.0.0.1", "port": 9000, "reason": "private_address" }));
    });
}

/// Whether the workload's echo server answers, over TCP and over UDP.
fn answers(address: &str, port: u16) -> (bool, bool) {
    let (peer, wait) = (SocketAddr::new(address.parse().unwrap(), port), Duration::from_millis(300) * slowness());
    let tcp = TcpStream::connect_timeout(&peer, wait)
        .and_then(|mut stream| stream.write_all(b"hi").and_then(|()| stream.read_exact(&mut [0; 2])));
    let udp = UdpSocket::bind("[::]:0").unwrap();
    udp.set_read_timeout(Some(wait)).and_then(|()| udp.send_to(b"hi", peer)).unwrap();
    (tcp.is_ok(), udp.recv(&mut [0; 2]).is_ok())
}

#[test]
fn outside_connections_are_answered_only_on_listen_ports() {
    lab::test(|lab| {
        let mut probe = lab.guard("listen = [8000, { port = \"8001-8002\", from = [\"93.184.215.0/24\"] }]", &[]);
        probe.ask("[serve('::', port, kind) for port in (8000, 8001, 8003) for kind in (SOCK_STREAM, SOCK_DGRAM)]");
        assert_eq!(
            [answers("127.0.0.1", 8000), answers("::1", 8001), answers("127.0.0.1", 8003)],
            [(true, true), (true, true), (false, false)]
        );
        assert_eq!(in_world(|| [answers(HOST, 8000), answers(HOST, 8003), answers(HOST6, 8001)]), [(false, false); 3]);
        lab.wire.assert_silent();
        assert_eq!(in_world(|| answers(HOST, 8001)), (true, true));
        // A UDP listener may answer only peers that wrote to it.
        probe.expect(&[("s = make(HOST, SOCK_DGRAM)\ns.bind(('', 8002))\nudp('93.184.215.2', 7000, sock=s)", "EPERM")]);
        let stderr = probe.finish().stderr;
        assert!(stderr.contains("add listen = [8003]"), "{stderr}");
        let log = lab.log();
        log.find(json!({ "event": "connect", "direction": "in", "verdict": "allow", "rule": "listen", "address": "93.184.215.2", "port": 8001 }));
        log.find(json!({ "event": "connect", "direction": "in", "verdict": "deny", "address": "93.184.215.2", "port": 8000 }));
    });
}
