//! The fetch tool, as a command, as an endpoint and over MCP.

use std::{
    io::{BufRead, BufReader, Write},
    process::{Command, Stdio},
    time::Duration,
};

use lab::{BINARY, Background, Log, grant, granting, network::*, ran, slowness, write};
use serde_json::{Value, json};

/// Without root.
fn fetch(url: &str, arguments: &[&str]) -> Value {
    let result = ran(Command::new("setpriv")
        .args(["--reuid=65534", "--regid=65534", "--clear-groups", BINARY, "fetch", url])
        .args(arguments));
    let printed = result.json();
    assert_eq!(result.status, i32::from(printed["ok"] != true));
    printed
}

#[track_caller]
fn assert_codes(arguments: &[&str], table: &[(&str, &str)]) {
    for (url, code) in table {
        let printed = fetch(url, arguments);
        assert_eq!(printed["error"]["code"], *code, "{url}: {printed}");
    }
}

#[test]
fn nothing_private_is_fetched_by_any_spelling_or_redirect() {
    lab::test(|lab| {
        lab.dns.set("half.example.com", &[API, "fd00:20::5"], 60);
        let local = std::net::TcpListener::bind("[::]:80").unwrap();
        local.set_nonblocking(true).unwrap();
        assert_codes(
            &[],
            &[
                ("not a url", "SSRF_INVALID_URL"),
                ("https://user:hunter2@api.example.com/", "SSRF_INVALID_URL"),
                ("file:///etc/passwd", "SSRF_BLOCKED_SCHEME"),
                ("tcp://api.example.com:7000", "SSRF_BLOCKED_SCHEME"),
                ("http://localhost/", "SSRF_BLOCKED_HOSTNAME"),
                ("http://printer.LOCAL./", "SSRF_BLOCKED_HOSTNAME"),
                ("http://10.20.0.999/", "SSRF_BLOCKED_NUMERIC_HOST"),
                ("http://10.20.0.5/", "SSRF_BLOCKED_PRIVATE_IP"),
                ("http://0xa.0x14.5/", "SSRF_BLOCKED_PRIVATE_IP"),
                ("http://2130706433/", "SSRF_BLOCKED_PRIVATE_IP"),
                ("http://[::ffff:a14:5]/", "SSRF_BLOCKED_PRIVATE_IP"),
                ("http://93.184.215.1/", "SSRF_BLOCKED_PRIVATE_IP"),
                ("http://db.internal.example/", "SSRF_BLOCKED_PRIVATE_IP"),
                ("http://half.example.com/", "SSRF_BLOCKED_PRIVATE_IP"),
                ("http://missing.example/", "SSRF_DNS_FAILED"),
            ],
        );
        lab.wire.assert_silent();
        assert!(!fetch("https://user:hunter2@api.example.com/", &[]).to_string().contains("hunter2"));
        assert_codes(
            &[],
            &[
                ("https://api.example.com/?to=http://10.20.0.5/", "SSRF_BLOCKED_PRIVATE_IP"),
                ("https://api.example.com/?to=http://db.internal.example/", "SSRF_BLOCKED_PRIVATE_IP"),
                ("https://api.example.com/?to=file:///etc/passwd", "SSRF_BLOCKED_SCHEME"),
            ],
        );
        // A name that turns private at its second look-up: the connection goes to the address that was checked.
        let mut answers = [API, PRIVATE].into_iter().cycle();
        lab.dns.script(move |response| {
            if !response.answers.is_empty() {
                response.answers = vec![lab::dns::record(&response.queries[0].name, 0, answers.next().unwrap())];
            }
            Some(Duration::ZERO)
        });
        assert_eq!(fetch("http://rebind.example.com/", &[])["status"], 200);
        assert!(lab.wire.take().iter().all(|packet| packet.to.to_string() != PRIVATE) && local.accept().is_err());
    });
}

#[test]
fn redirects_budgets_and_charsets() {
    lab::test(|lab| {
        let page = fetch(
            "https://api.example.com/?to=/?to=https://other.example.net/?type=text/plain;charset=ISO-8859-1&hex=63e9#part",
            &[],
        );
        assert_eq!(
            page,
            json!({ "ok": true, "url": "https://other.example.net/?type=text/plain;charset=ISO-8859-1&hex=63e9", "status": 200, "contentType": "text/plain;charset=ISO-8859-1", "body": "cé" })
        );
        assert_eq!(fetch(&format!("http://{API}/?type=none&gzip=1&bytes=3"), &[])["body"], "xxx");
        assert_codes(
            &[],
            &[
                ("https://api.example.com/?to=", "SSRF_REDIRECT_LOOP"),
                ("https://api.example.com/?status=302", "SSRF_REDIRECT_INVALID"),
                ("https://api.example.com/?to=/?to=/?to=/?to=/", "SSRF_TOO_MANY_REDIRECTS"),
                ("https://api.example.com/?status=404", "HTTP_ERROR"),
                ("https://api.example.com/?bytes=524289", "RESPONSE_TOO_LARGE"),
                ("https://api.example.com/?bytes=2000000&gzip=1", "RESPONSE_TOO_LARGE"),
                ("https://api.example.com/?type=image/png", "RESPONSE_TYPE_DENIED"),
                ("https://untrusted.example.com/", "REQUEST_FAILED"),
            ],
        );

        write(
            "contract.toml",
            format!(
                "[fetch]\nmax_chars = 2\ntimeout = \"{}s\"\n{}",
                slowness(),
                grant("api.example.com", "methods = [\"GET\"]") + &granting(&["other.example.net"])
            ),
        );
        let guarded = ["--policy", "contract.toml", "--log", "fetch.jsonl"];
        assert_eq!(
            fetch("https://api.example.com/?hex=c3a9e282ac78", &guarded)
                .as_object()
                .unwrap()
                .iter()
                .filter(|(key, _)| ["body", "truncated"].contains(&key.as_str()))
                .map(|(_, value)| value)
                .collect::<Vec<_>>(),
            [&json!("é€"), &json!(true)]
        );
        assert_codes(&guarded, &[("https://api.example.com/?events=9&gap=60000", "REQUEST_TIMEOUT")]);
        lab.dns.asked();
        let refused = fetch("https://api.example.com/?to=https://neighbour.example.org/", &guarded);
        assert_eq!(
            (&refused["error"]["code"], &refused["error"]["detail"], lab.dns.asked()),
            (&json!("POLICY_DENIED"), &json!("not_in_allowlist"), vec!["api.example.com".into()])
        );
        // The method is judged afresh too, and the caller's headers stay with the first host.
        let post = [&guarded[..], &["--method", "POST", "-H", "Authorization: mine"]].concat();
        assert_eq!(
            fetch("https://other.example.net/?status=307&to=https://api.example.com/", &post)["error"]["detail"],
            "method_blocked"
        );
        lab.origin.requests();
        assert_eq!(fetch("https://other.example.net/?status=303&to=https://api.example.com/", &post)["ok"], true);
        assert_eq!(
            lab.origin
                .requests()
                .iter()
                .map(|seen| (&*seen.method, seen.headers.contains_key("authorization")))
                .collect::<Vec<_>>(),
            [("POST", true), ("GET", false)]
        );
        let log = Log::read("fetch.jsonl");
        log.find(
            json!({ "event": "request", "verdict": "deny", "host": "neighbour.example.org", "agent": "contract" }),
        );
        assert_eq!(log.attempts(json!({ "event": "request" })), 8, "{log}");
    });
}

#[test]
fn the_endpoint_takes_agent_and_run_from_the_guard() {
    lab::test(|lab| {
        let mut probe = lab.guard(
            &format!("agent = \"reader\"\n{}", grant("api.example.com", "via = \"fetch\"")),
            &["--run-id", "mine"],
        );
        probe.ask("call = lambda **fields: request(os.environ['AGENT_ENFORCER_FETCH_URL'], 'POST', json.dumps(fields), full=True)");
        probe.expect(&[
            ("resolve('api.example.com')", "EAI_NONAME"),
            ("call(url='https://other.example.net/')['error']['code']", "POLICY_DENIED"),
            (
                "'unknown field `run_id`' in call(url='https://api.example.com/', run_id='yours')['error']['message']",
                "true",
            ),
        ]);
        lab.wire.assert_silent();
        probe.expect(&[("seen = json.loads(call(method='PUT', url='https://api.example.com/', headers={'X-A': 'b'}, body='four')['body'])\nseen['method'], seen['headers']['x-a'], seen['body_bytes']", r#"["PUT","b",4]"#)]);
        // The look-up opened nothing to the workload itself.
        probe.expect(&[("connect(API, 443)", "EPERM")]);
        probe.finish();
        lab.log().find(json!({ "event": "request", "verdict": "allow", "method": "PUT", "agent": "reader", "run_id": "mine", "process": "python3" }));
    });
}

/// The suite of real clients does the same with the official Python client.
#[test]
fn the_mcp_server_fetches_and_checks() {
    lab::test(|_| {
        write("contract.toml", granting(&["api.example.com"]));
        let mut server = Background::start(
            lab::enforcer(&["mcp", "--policy", "contract.toml"]).stdin(Stdio::piped()).stdout(Stdio::piped()),
        );
        let (mut input, mut output) =
            (server.0.stdin.take().unwrap(), BufReader::new(server.0.stdout.take().unwrap()).lines());
        let mut call = |method: &str, params: Value| {
            let id = (!method.starts_with("notifications")).then_some(1);
            let mut message = json!({ "jsonrpc": "2.0", "method": method, "params": params });
            id.into_iter().for_each(|id| message["id"] = id.into());
            writeln!(input, "{message}").unwrap();
            id.map(|_| serde_json::from_str::<Value>(&output.next().unwrap().unwrap()).unwrap()["result"].take())
                .unwrap_or_default()
        };
        call(
            "initialize",
            json!({ "protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": { "name": "lab", "version": "1" } }),
        );
        call("notifications/initialized", json!({}));
        let mut tool = |name, url| call("tools/call", json!({ "name": name, "arguments": { "url": url } }));
        assert_eq!(tool("fetch", "https://api.example.com/?bytes=2")["structuredContent"]["body"], "xx");
        assert_eq!(tool("fetch", "https://other.example.net/")["isError"], true);
        assert_eq!(tool("check_url", "https://other.example.net/")["structuredContent"]["reason"], "not_in_allowlist");
    });
}
