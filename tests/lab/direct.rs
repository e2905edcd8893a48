//! The main job: granted traffic flows, the rest fails at once, and the log has all of it.

use std::process::Stdio;

use lab::{DIR, Log, enforcer, grant, granting, network::*, ran, sh};
use serde_json::json;

#[test]
fn curl_python_and_git_reach_a_granted_host_over_both_families() {
    lab::test(|lab| {
        let _servers = (lab.unbound("log-queries: yes"), lab.nginx(""));
        lab.git_repository();
        let script = "set -e; for family in 4 6; do
            curl -sS -$family https://api.example.com/
            git clone -q -$family https://api.example.com/repo.git clone$family; cat clone$family/file
        done
        python3 -Ic \"
import socket, urllib.request
find = socket.getaddrinfo
for family in socket.AF_INET, socket.AF_INET6:
    socket.getaddrinfo = lambda host, port, _, kind: find(host, port, family, kind)
    print(urllib.request.urlopen('https://api.example.com/index.html').read().decode(), end='')\"";
        let output = lab.sh(&granting(&["api.example.com"]), script).ok();
        assert_eq!(output, "hello from the lab\ncontent\n".repeat(2) + &"hello from the lab\n".repeat(2));
        let (served, log) = (std::fs::read_to_string(format!("{DIR}/nginx.log")).unwrap(), lab.log());
        for address in [API, API6] {
            for (process, path) in [("curl", "/ "), ("git-remote-http", "/repo.git"), ("python3", "/index.html")] {
                assert!(served.contains(&format!("{address} api.example.com GET {path}")), "{served}");
                let close = log.find(json!({ "event": "close", "process": process, "address": address, "host": "api.example.com", "rule": "api.example.com" }));
                assert!(close["bytes_out"].as_u64() > Some(100) && close["bytes_in"].as_u64() > Some(100));
            }
        }
        log.assert_clean();

        lab.wire.clear();
        let script = format!(
            "! curl -sS https://other.example.net/ && ! curl -sSk https://{OTHER}/ && ! git ls-remote https://neighbour.example.org/repo.git"
        );
        lab.sh(&granting(&["api.example.com"]), &script).ok();
        lab.wire.assert_silent();
        let asked = std::fs::read_to_string(format!("{DIR}/unbound.log")).unwrap();
        assert!(
            asked.contains("api.example.com") && !asked.contains("other.example.net") && !asked.contains("neighbour"),
            "{asked}"
        );
    });
}

#[test]
fn nothing_ungranted_reaches_the_world_and_each_denial_is_recorded() {
    lab::test(|lab| {
        let contract = format!(
            "agent = \"tester\"\ndeny = [\"{OTHER6}\"]\n{}",
            grant("api.example.com", "id = \"api\"\njustification = \"OPS-1\"")
        );
        let mut probe = lab.guard(&contract, &["--run-id", "first"]);
        probe.expect(&[
            ("tcp(API, 443)", "EPERM"),
            ("resolve('api.example.com')", &json!([API6, API]).to_string()),
            ("resolve('other.example.net')", "EAI_NONAME"),
            ("tcp(OTHER, 443)", "EPERM"),
            ("tcp(OTHER6, 443)", "EPERM"),
            ("tcp('::ffff:' + OTHER, 443)", "EPERM"),
            ("tcp(API, 80)", "EPERM"),
            ("tcp(API6, 7000)", "EPERM"),
            ("tcp(PRIVATE)", "EPERM"),
            ("udp(API, 443)", "EPERM"),
            ("udp(API6)", "EPERM"),
            ("echo(connect(OTHER, 7000, SOCK_DGRAM))", "EPERM"),
            ("ping(API)", "EPERM"),
            // The kernel does not tell an IPv6 ping socket that its packet was dropped.
            ("attempt(lambda: ping(API6)) in ('ok', 'EPERM')", "true"),
        ]);
        lab.wire.assert_silent();
        assert_eq!(lab.dns.asked(), ["api.example.com"]);
        probe.expect(&[("https('api.example.com')", "200")]);
        let stderr = probe.finish().stderr;
        for advice in [
            "--allow 'other.example.net'",
            "--allow 'http://api.example.com'",
            "--allow 'tcp://api.example.com:7000'",
            "--allow 'udp://93.184.216.35:7000'",
        ] {
            assert!(stderr.contains(advice), "{stderr}");
        }
        let log = lab.log();
        let denied = |fields: serde_json::Value| {
            let record = log.find(fields);
            assert_eq!(
                (&record["verdict"], &record["agent"], &record["run_id"], &record["process"], &record["uid"]),
                (&json!("deny"), &json!("tester"), &json!("first"), &json!("python3"), &json!(65534))
            );
        };
        denied(json!({ "event": "dns", "host": "other.example.net", "reason": "not_in_allowlist", "rule": "default" }));
        denied(
            json!({ "event": "connect", "address": OTHER, "port": 443, "protocol": "tcp", "reason": "not_in_allowlist" }),
        );
        denied(json!({ "address": OTHER6, "reason": "denylist_match", "rule": OTHER6 }));
        denied(json!({ "host": "api.example.com", "address": API, "port": 80 }));
        denied(json!({ "address": PRIVATE, "reason": "private_address" }));
        denied(json!({ "event": "packet", "protocol": "udp", "address": API, "port": 443 }));
        denied(json!({ "protocol": "icmp", "reason": "protocol_blocked" }));
        denied(json!({ "protocol": "icmpv6", "reason": "protocol_blocked" }));
        log.find(json!({ "event": "tls", "verdict": "allow", "host": "api.example.com", "rule": "api", "justification": "OPS-1" }));
        assert_eq!(
            log.find(json!({ "event": "run", "phase": "end" }))["totals"]["denied"],
            log.attempts(json!({ "verdict": "deny" }))
        );
    });
}

#[test]
fn every_direct_form_opens_just_what_it_names() {
    lab::test(|lab| {
        let literal = [
            "tcp://10.20.0.0/16:7000-7001",
            "tcp://10.20.0.5:7002",
            "udp://[2606:2800:220::/48]:*",
            "tcp://0.0.0.0/0:7002",
            "93.184.216.35:8443",
        ];
        let contract = granting(
            &[&["*.example.com:8443", "tcp://other.example.net:7000", "udp://other.example.net:7001"][..], &literal]
                .concat(),
        ) + &grant("tcp://10.20.9.0/24:7000", "expires_at = 2020-01-01");
        lab.guard(&contract, &["--allow", "neighbour.example.org"]).expect(&[
            ("https('a.b.example.com', port=8443)", "200"),
            ("https('neighbour.example.org')", "200"),
            ("tcp('other.example.net')", "ok"),
            ("udp('other.example.net', 7001)", "ok"),
            ("echo(connect(OTHER, 7001, SOCK_DGRAM))", "ok"),
            ("tcp(OTHER, 7001)", "EPERM"),
            ("udp(OTHER, 7000)", "EPERM"),
            ("[tcp(PRIVATE, port) for port in (7000, 7001, 7002)]", r#"["ok","ok","ok"]"#),
            ("tcp('10.20.0.6', 7002)", "EPERM"),
            ("tcp('10.20.9.1', 7000)", "EPERM"),
            ("tcp('10.20.9.1', 7001)", "ok"),
            ("udp(API6, 7002)", "ok"),
            ("tcp('151.101.3.4', 7002)", "ok"),
            ("tcp(HOST, 7002)", "EPERM"),
            ("https(OTHER, OTHER, 8443)", "200"),
        ]);
    });
}

#[test]
fn a_hundred_thousand_denied_connects_are_all_accounted_for() {
    lab::test(|lab| {
        let mut probe = lab.guard("", &[]);
        // Half to one address, and half to a different address each.
        assert_eq!(
            probe.ask("flood([OTHER] * 50000 + [f'151.101.{n >> 8}.{n & 255}' for n in range(50000)], 7000)"),
            100_000
        );
        probe.finish().ok();
        lab.wire.assert_silent();
        let log = lab.log();
        assert_eq!(
            log.attempts(json!({ "verdict": "deny" })),
            100_000,
            "{} lost",
            log.attempts(json!({ "event": "lost" }))
        );
        assert!(log.matching(json!({ "address": OTHER })).len() < 1000, "repeats are coalesced");
        ran(&mut enforcer(&["verify"])).ok();
    });
}

#[test]
fn runs_that_share_a_log_keep_its_chain_whole() {
    lab::test(|lab| {
        let path = format!("{DIR}/shared.jsonl");
        let mut probes: Vec<_> =
            (0..3).map(|number| lab.guard("", &["--log", &path, "--run-id", &format!("run{number}")])).collect();
        probes.iter_mut().for_each(|probe| {
            probe.tell(
                "sum(flood([f'151.101.{a}.{b}' for b in range(100)], 80) + (time.sleep(0.05) or 0) for a in range(20))",
            )
        });
        probes.into_iter().for_each(|probe| assert_eq!(probe.finish().ok(), "2000\n"));
        let log = Log::read(&path);
        assert!(log.0.iter().zip(1..).all(|(record, seq)| record["seq"] == seq));
        (0..3).for_each(|number| {
            assert_eq!(log.attempts(json!({ "verdict": "deny", "run_id": format!("run{number}") })), 2000)
        });
        // The chain, by a tool that is not ours.
        let hash = sh(format!("head -n 1000 {path} | tail -n 1 | tr -d '\\n' | sha256sum")).ok();
        assert_eq!(log.0[1000]["prev"], hash[..64]);
        ran(&mut enforcer(&["verify", "--log", &path])).ok();
    });
}

#[test]
fn a_redirect_to_an_ungranted_host_fails_readably_and_the_suggested_grant_mends_it() {
    lab::test(|lab| {
        let fetch = [
            "--",
            "curl",
            "-sSLo/dev/null",
            "-w%{time_total}",
            "https://api.example.com/?to=https://other.example.net/file",
        ];
        let first = ran(&mut lab.run(&granting(&["api.example.com"]), &fetch)).fails(6, "other.example.net");
        assert!(first.stdout.parse::<f64>().unwrap() < f64::from(lab::slowness()));
        let log = lab.log();
        assert!(
            log.matching(json!({ "verdict": "deny" }))
                .iter()
                .all(|record| record["host"] == "other.example.net" && record["process"] == "curl"),
            "{log}"
        );
        let suggested = first.stderr.split("--allow '").nth(1).unwrap().split('\'').next().unwrap();
        ran(&mut lab
            .run(&granting(&["api.example.com"]), &[&["--fail-on-denial", "--allow", suggested], &fetch[..]].concat()))
        .ok();
        lab.log()
            .find(json!({ "event": "tls", "host": "other.example.net", "verdict": "allow", "requested_by": "root" }));
    });
}

#[test]
fn a_workload_can_ask_what_was_denied_and_ci_can_fail_on_it() {
    lab::test(|lab| {
        let contract = "expected_denials = [\"*.telemetry.example\"]\n";
        let mut probe = lab.guard(contract, &["--fail-on-denial"]);
        probe.expect(&[("resolve('ping.telemetry.example')", "EAI_NONAME")]);
        assert_eq!(probe.finish().status, 0);
        lab.log().find(json!({ "host": "ping.telemetry.example", "verdict": "deny", "expected": true }));

        let mut probe = lab.guard(contract, &["--fail-on-denial"]);
        probe.expect(&[("sh('agent-enforcer denials')", "Nothing has been denied."), ("tcp(OTHER)", "EPERM")]);
        let answer = probe.ask("request(os.environ['AGENT_ENFORCER_DENIALS_URL'], full=True)");
        assert_eq!(
            (&answer["denials"][0]["reason"], &answer["denials"][0]["grant"]),
            (&json!("not_in_allowlist"), &json!("tcp://93.184.216.35:7000"))
        );
        assert!(probe.ask("sh('agent-enforcer denials')").as_str().unwrap().contains("Retrying will not help"));
        probe.expect(&[("request(os.environ['AGENT_ENFORCER_DENIALS_URL'], 'DELETE')", "404")]);
        probe.finish().fails(3, "1 attempt denied");
    });
}

#[test]
fn audit_mode_lets_ungranted_traffic_pass_but_not_denied_or_private() {
    lab::test(|lab| {
        let mut probe = lab.guard(
            "deny = [\"neighbour.example.org\", \"151.101.0.0/16\"]\n[budget]\nmax_bytes_out = 10",
            &["--audit", "--fail-on-denial"],
        );
        probe.expect(&[
            ("resolve('neighbour.example.org')", "EAI_NONAME"),
            ("resolve('db.internal.example')", "EAI_NONAME"),
            ("tcp('151.101.0.1')", "EPERM"),
            ("tcp(PRIVATE)", "EPERM"),
        ]);
        lab.wire.assert_silent();
        probe.expect(&[
            ("https('api.example.com')", "200"),
            ("tcp('other.example.net')", "ok"),
            ("udp(OTHER)", "ok"),
            ("https('neighbour.example.org', API)", "ECONNABORTED"),
        ]);
        assert_eq!(lab.origin.server_names(), ["api.example.com"]);
        probe.finish().fails(3, "denied in run");
        let log = lab.log();
        log.find(
            json!({ "event": "tls", "verdict": "would_deny", "host": "api.example.com", "reason": "not_in_allowlist" }),
        );
        log.find(json!({ "event": "connect", "verdict": "would_deny", "host": "other.example.net", "port": 7000 }));
        log.find(json!({ "verdict": "would_deny", "reason": "budget_exceeded" }));
        log.find(
            json!({ "event": "tls", "verdict": "deny", "host": "neighbour.example.org", "reason": "denylist_match" }),
        );
    });
}

#[test]
fn a_workloads_text_stays_text() {
    lab::test(|lab| {
        let mut probe = lab.guard("", &[]);
        probe.expect(&[
            (r#"open('/proc/self/comm', 'wb', 0).write(b'\x1b[2J\n"\xc2\x9b\xff')"#, "9"),
            (r"dig('\x1b]0;x\x07.<b>.example')", "NXDOMAIN 0"),
        ]);
        let shown = [
            probe.finish().stderr,
            std::fs::read_to_string(lab::LOG).unwrap(),
            ran(enforcer(&["log"]).stdin(Stdio::null())).ok(),
        ];
        for text in shown {
            assert!(text.contains("[2J") && !text.contains(['\x1b', '\x07', '\u{9b}']), "{text:?}");
        }
    });
}
