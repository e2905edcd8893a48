//! Deadlines and budgets.

use std::time::Duration;

use jiff::Timestamp;
use lab::{grant, granting, network::*, slowness};
use serde_json::json;

#[test]
fn an_expiring_grant_cuts_its_open_connections() {
    lab::test(|lab| {
        let end = Timestamp::now() + Duration::from_secs(3) * slowness();
        let expiring = |destination| grant(destination, &format!("expires_at = {end}"));
        let contract = granting(&["*.example.com", "tcp://other.example.net:7001"])
            + &["api.example.com", "tcp://other.example.net:7000", "udp://93.184.216.35:7000"].map(expiring).concat();
        let mut probe = lab.guard(&contract, &[]);
        let open = "idle, busy, lasting = (connect('other.example.net', port) for port in (7000, 7000, 7001))
secure, beside, datagrams = tls('api.example.com'), tls('www.example.com'), connect(OTHER, 7000, SOCK_DGRAM)
[echo(sock) for sock in (idle, busy, lasting, datagrams)], get(secure)";
        assert_eq!(probe.ask(open), json!([["ok", "ok", "ok", "ok"], 200]));
        // Each message bears the time just before it was sent.
        let ended = probe.ask("def chatter():\n    while echo(busy, b'@%d;' % time.time_ns()) == 'ok': time.sleep(0.005)\nattempt(chatter), attempt(lambda: idle.recv(1)), attempt(lambda: secure.recv(1) or 'ECONNABORTED'), time.time()");
        assert_eq!(ended.as_array().unwrap()[..3], ["ECONNABORTED"; 3]);
        let late = ended[3].as_f64().unwrap() - end.as_nanosecond() as f64 / 1e9;
        assert!((0.0..f64::from(slowness())).contains(&late), "cut {late} s after the deadline");
        let stamps = lab.wire.take().into_iter().filter_map(|packet| {
            str::from_utf8(&packet.payload).ok()?.strip_prefix('@')?.strip_suffix(';')?.parse::<i128>().ok()
        });
        assert!(stamps.max().unwrap() < end.as_nanosecond());
        probe.expect(&[
            ("echo(datagrams)", "EPERM"),
            ("tcp(OTHER)", "EPERM"),
            ("dig('api.example.com')", "NXDOMAIN 0"),
        ]);
        lab.wire.assert_silent();
        // The wildcard keeps the address open, but the expired name does not fall to it.
        probe.expect(&[
            ("echo(lasting)", "ok"),
            ("get(beside)", "200"),
            ("https('api.example.com', API)", "ECONNABORTED"),
        ]);
        probe.finish();
        let log = lab.log();
        assert_eq!(
            log.attempts(json!({ "event": "packet", "protocol": "tcp", "reason": "grant_expired" })),
            3,
            "{log}"
        );
        log.find(json!({ "event": "tls", "reason": "grant_expired", "host": "api.example.com" }));
    });
}

#[test]
fn budgets_hold_and_close_records_count_the_bytes() {
    lab::test(|lab| {
        let contract = format!(
            "[budget]\nmax_connections = 6\nmax_bytes_out = 20000\nmax_names = 2\n{}",
            granting(&["tcp://*.example.com:7000", "udp://93.184.216.35:7000"])
        ) + &grant("tcp://other.example.net:7001", "max_bytes_out = \"1kB\"");
        let mut probe = lab.guard(&contract, &[]);
        probe.expect(&[
            ("tcp('api.example.com', 7000, bytes(5000))", "ok"),
            ("s = connect('other.example.net', 7001)\necho(s, bytes(1000))", "ok"),
            ("echo(s, b'x')", "ECONNABORTED"),
            ("resolve('third.example.com')", "EAI_NONAME"),
            ("udp(OTHER, 7000, bytes(1000))", "ok"),
            (
                "s = connect('api.example.com', 7000)\n[attempt(lambda: echo(s, bytes(4000))) for _ in range(4)]",
                r#"["ok","ok","ok","ECONNABORTED"]"#,
            ),
            ("udp(OTHER, 7000, bytes(1001))", "EPERM"),
            ("tcp(API, 7000, bytes(1000))", "ok"),
            ("tcp(API)", "EPERM"),
        ]);
        assert_eq!(lab.wire.take().iter().map(|packet| packet.payload.len()).sum::<usize>(), 20_000);
        assert!(!lab.dns.asked().contains(&"third.example.com".into()));
        probe.finish();
        let log = lab.log();
        for (host, protocol, bytes) in [
            (json!("api.example.com"), "tcp", 18_000),
            (json!("other.example.net"), "tcp", 1000),
            (json!(null), "udp", 1000),
        ] {
            let closes = json!({ "event": "close", "host": host, "protocol": protocol });
            assert_eq!((log.sum("bytes_out", closes.clone()), log.sum("bytes_in", closes)), (bytes, bytes), "{log}");
        }
        for event in ["dns", "connect", "packet"] {
            log.find(json!({ "event": event, "reason": "budget_exceeded" }));
        }
    });
}

#[test]
fn a_window_gives_a_fresh_budget() {
    lab::test(|lab| {
        let mut probe = lab.guard(
            &format!(
                "[budget]\nmax_connections = 2\nper = \"{}s\"\n{}",
                slowness(),
                granting(&[&format!("tcp://{OTHER}:7000")])
            ),
            &[],
        );
        let pattern = probe.ask("start, seen = time.monotonic(), ''\nwhile time.monotonic() < start + 3.2 * SLOWNESS: seen += '+' if attempt(lambda: tcp(OTHER)) == 'ok' else '-'; time.sleep(0.02)\nseen");
        let bursts: Vec<_> = pattern.as_str().unwrap().split('-').filter(|burst| !burst.is_empty()).collect();
        // The first may straddle two windows, and the last be cut short.
        assert!(
            (3..=5).contains(&bursts.len()) && bursts[1..bursts.len() - 1].iter().all(|burst| *burst == "++"),
            "{pattern}"
        );
    });
}

#[test]
fn data_written_just_before_exit_is_delivered_and_counted() {
    lab::test(|lab| {
        let listener = in_world(|| std::net::TcpListener::bind((OTHER, 9000)).unwrap());
        let mut probe = lab.guard(&granting(&[&format!("tcp://{OTHER}:9000")]), &[]);
        probe.tell("s = connect(OTHER, 9000)\ns.sendall(bytes(400000))\nos._exit(0)");
        let (mut stream, _) = listener.accept().unwrap();
        std::thread::sleep(Duration::from_millis(500));
        assert_eq!(std::io::copy(&mut stream, &mut std::io::sink()).unwrap(), 400_000);
        probe.finish().ok();
        lab.log().find(json!({ "event": "close", "bytes_out": 400_000 }));
    });
}
