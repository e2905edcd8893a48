//! An address is not a name: the kernel reads the ClientHello.

use lab::{granting, network::*, sh};
use serde_json::json;

#[test]
fn a_neighbour_on_a_granted_address_is_refused_at_once() {
    lab::test(|lab| {
        let mut probe =
            lab.guard(&granting(&["api.example.com", "other.example.net", "neighbour.example.org:8443"]), &[]);
        probe.expect(&[(
            "https('api.example.com'), len(resolve('api.example.com') + resolve('other.example.net'))",
            "[200,4]",
        )]);
        lab.origin.server_names();
        lab.wire.clear();
        let mut times: Vec<_> = (0..5)
            .map(|_| probe.ask("first = hello('neighbour.example.org')\ntimed(lambda: greet(API, first))"))
            .collect();
        assert!(times.iter().all(|timed| timed[0] == "ECONNABORTED"), "{times:?}");
        times.sort_by(|a, b| a[1].as_f64().partial_cmp(&b[1].as_f64()).unwrap());
        assert!(times[2][1].as_f64().unwrap() < 0.1 * f64::from(lab::slowness()), "{times:?}");
        probe.expect(&[
            ("https('neighbour.example.org', API6)", "ECONNABORTED"),
            // Granted, but on another port; and granted, but at another address.
            ("resolve('neighbour.example.org') and https('neighbour.example.org', API)", "ECONNABORTED"),
            ("https('other.example.net', API)", "ECONNABORTED"),
            ("greet(API, hello(None))", "ECONNABORTED"),
            ("greet(API, b'GET / HTTP/1.1\\r\\nHost: neighbour.example.org\\r\\n\\r\\n')", "ECONNABORTED"),
            ("greet(API, hello('api.example.com').replace(b'api.example.com', b'api.example.co\\0'))", "ECONNABORTED"),
            ("greet(API, hello('api.example.com') + first)", "ECONNABORTED"),
        ]);
        lab.wire.assert_lacks("neighbour.example.org");
        probe.expect(&[
            ("attempt(lambda: greet(API, *(first[at:at + 7] for at in range(0, len(first), 7)))) in ('ECONNABORTED', 'EPIPE')", "true"),
            // The server takes an urgent byte out of the stream.
            ("s = connect(API, 443)\ns.send(hello('api.example.com')[:60], MSG_OOB)\ns.recv(1)", "ECONNABORTED"),
        ]);
        lab.wire.assert_lacks("neighbour.example.org");
        assert_eq!(lab.origin.server_names(), [""; 0]);
        probe.finish();
        let log = lab.log();
        log.find(json!({ "event": "tls", "verdict": "deny", "reason": "name_mismatch", "host": "neighbour.example.org", "address": API, "process": "python3" }));
        log.find(json!({ "event": "tls", "verdict": "deny", "reason": "protocol_blocked" }));
    });
}

#[test]
fn split_large_resumed_and_retried_hellos_pass() {
    lab::test(|lab| {
        // Clients do not offer this curve first, so each handshake has a HelloRetryRequest.
        let _nginx = lab.nginx("ssl_ecdh_curve secp521r1; ssl_session_cache shared:lab:1m;");
        let mut probe = lab.guard(&granting(&["api.example.com"]), &["--fail-on-denial"]);
        let grow = "
def extended(first, kind, size):
    body = first[9:]
    at = 35 + body[34]
    at += 2 + int.from_bytes(body[at:at + 2], 'big')
    at += 1 + body[at]
    extensions = struct.pack('!HH', kind, size) + bytes(size) + body[at + 2:]
    body = body[:at] + struct.pack('!H', len(extensions)) + extensions
    return b'\\1' + len(body).to_bytes(3, 'big') + body
def records(message, size):
    return b''.join(b'\\x16\\3\\1' + struct.pack('!H', len(part)) + part for part in (message[at:at + size] for at in range(0, len(message), size)))
first = hello('api.example.com')
len(resolve('api.example.com'))";
        probe.expect(&[
            (grow, "2"),
            ("shared = context()\ns = tls('api.example.com', using=shared)\nget(s)", "200"),
            ("again = tls('api.example.com', using=shared, session=s.session)\nget(again), again.session_reused", "[200,true]"),
            ("import ssl\nshared.maximum_version = ssl.TLSVersion.TLSv1_2\ns = tls('api.example.com', using=shared)\nget(s), get(tls('api.example.com', using=shared, session=s.session))", "[200,200]"),
            ("greet(API, *(first[at:at + 7] for at in range(0, len(first), 7)))", "answered"),
            ("greet(API, first.replace(b'api.example.com', b'API.Example.COM'))", "answered"),
            ("greet(API6, records(first[5:], 3))", "answered"),
            // As large as a post-quantum key share and a browser's dummy ECH, with the name after them.
            ("greet(API, records(extended(first, 0xfe0d, 4000), 1000))", "answered"),
        ]);
        lab.wire.clear();
        probe.expect(&[("https('api.example.com')", "200")]);
        let hellos = lab
            .wire
            .take()
            .into_iter()
            .filter(|packet| packet.payload.windows(15).any(|window| window == b"api.example.com"))
            .count();
        assert_eq!(hellos, 2, "the server asked for a second hello");
        probe.finish().ok();
    });
}

#[test]
fn connections_that_lose_packets_pass() {
    lab::test(|lab| {
        // Every third segment with data is lost: once on the way, and once on the host before our hook.
        let lossy = |hook, of| {
            format!(
                "nft 'table inet loss {{ chain c {{ type filter hook {hook} priority 0; tcp dport 443 meta length > 100 numgen inc mod 3 == {of} counter drop; }}; }}'"
            )
        };
        let mut probe = lab.guard(&granting(&["api.example.com"]), &["--fail-on-denial"]);
        let split = "first = hello('api.example.com')\n[greet(API, first[:100], first[100:200], first[200:]) for _ in range(2)], https('api.example.com')";
        probe.ask("resolve('api.example.com')");
        for (place, hook, which) in [("ip netns exec world", "input", 0), ("", "output", 1)] {
            sh(format!("{place} {}", lossy(hook, which))).ok();
            assert_eq!(probe.ask(split), json!([["answered", "answered"], 200]));
            assert!(!sh(format!("{place} nft list ruleset; {place} nft flush ruleset")).ok().contains("packets 0 "));
        }
        probe.finish().ok();
    });
}
