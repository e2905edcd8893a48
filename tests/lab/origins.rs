//! The gateway's connections to origins: what an origin does to them must not reach the client.

use lab::{grant, granting, servers::WWW, write};
use serde_json::json;

#[test]
fn no_request_fails_or_waits_for_an_origins_http2_limits() {
    lab::test(|lab| {
        write(format!("{WWW}/slow/file"), vec![b'x'; 1 << 20]);
        let _nginx = lab.nginx(
            "keepalive_requests 5; http2_max_concurrent_streams 2; location /slow/ { limit_rate 1k; } location /any { return 200; }",
        );
        let mut probe = lab.guard(&grant("api.example.com", "inspect = true"), &[]);
        let stalled = "shared = context()
def stall():
    s = tls('api.example.com', using=shared)
    s.sendall(b'GET /slow/file HTTP/1.1\\r\\nHost: api.example.com\\r\\n\\r\\n')
    return s, s.recv(12)
held = [stall() for _ in range(5)]
{status for _, status in held}";
        let crowd = "import http.client
from concurrent.futures import ThreadPoolExecutor
def work(body):
    client = http.client.HTTPSConnection('api.example.com', context=shared)
    def ask():
        client.request('POST' if body else 'GET', '/any', body)
        with client.getresponse() as response: return response.read(), response.status
    return {ask() for _ in range(12)}
set().union(*ThreadPoolExecutor(8).map(work, [None, b'data'] * 4))";
        probe.expect(&[(stalled, "{b'HTTP/1.1 200'}"), (crowd, "{(b'', 200)}")]);
    });
}

#[test]
fn a_request_is_sent_again_only_if_the_origin_left_it_unread() {
    lab::test(|lab| {
        let mut probe = lab.guard(&grant("api.example.com", "inspect = true"), &[]);
        let mut sent = |code: &str, wanted| {
            probe.expect(&[("request('https://api.example.com/')", "200")]);
            lab.origin.requests();
            probe.expect(&[(code, wanted)]);
            lab.origin.requests().into_iter().map(|seen| seen.version).collect::<Vec<_>>()
        };
        // An internal error, then a refused stream.
        assert_eq!(sent("request('https://api.example.com/?reset=2')", "502"), ["HTTP/2.0"]);
        assert_eq!(sent("request('https://api.example.com/?reset=7')", "502"), ["HTTP/2.0", "HTTP/1.1"]);
        // Its body is gone, so the client is told what the origin said.
        sent("'REFUSED_STREAM' in sh('curl -sv --http2 -d data https://api.example.com/?reset=7')", "true");
    });
}

#[test]
fn bodies_arrive_whole_or_not_at_all() {
    lab::test(|lab| {
        let mut probe = lab.guard(&granting(&["http://api.example.com"]), &[]);
        probe.expect(&[
            ("resolve('api.example.com') and request('http://api.example.com/', 'POST', b'1\\r\\nx\\r\\n0\\r\\n\\r\\n', {'Transfer-Encoding': 'gzip, chunked'})", "protocol_blocked"),
            ("request('http://api.example.com/', headers={'Note': 'x' * 66000})", "protocol_blocked"),
        ]);
        lab.wire.assert_silent();
        probe.expect(&[
            ("request('http://api.example.com/', 'GET', iter([b'query']), full=True)['body_bytes']", "5"),
            ("request('http://api.example.com/?bytes=1', headers={'Note': 'x' * 65000})", "200"),
        ]);
    });
}

#[test]
fn requests_in_flight_have_a_limit() {
    lab::test(|lab| {
        let mut probe = lab.guard(&granting(&["http://api.example.com"]), &[]);
        let fill = "import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
def stream():
    s = connect(API, 80)
    s.sendall(b'GET /?events=2&gap=600000 HTTP/1.1\\r\\nHost: api.example.com\\r\\n\\r\\n')
    return s, s.recv(12)
held = resolve('api.example.com') and [stream() for _ in range(1024)]
{status for _, status in held}";
        probe.expect(&[(fill, "{b'HTTP/1.1 200'}"), ("request('http://api.example.com/')", "budget_exceeded")]);
        assert_eq!(lab.origin.requests().len(), 1024);
        probe.ask("held.pop()[0].close()");
        lab::eventually("room", || (probe.ask("request('http://api.example.com/')") == 200).then_some(()));
        probe.finish();
        lab.log().find(json!({ "verdict": "deny", "detail": "the guard has 1024 requests in flight" }));
    });
}
