//! Review tools on the logs of real runs.

use std::{io::BufRead, process::Stdio};

use jiff::{SignedDuration, Timestamp};
use lab::{
    Background, Daemon, LOG,
    daemon::{attached, contract, control},
    enforcer, granting,
    log::await_record,
};
use serde_json::json;

#[test]
fn a_learned_contract_passes_the_same_run_and_no_more() {
    lab::test(|lab| {
        let work = "https('api.example.com'), request('http://other.example.net/v1/items'), tcp('www.example.com'), udp(OTHER, 7001), attempt(lambda: tcp(PRIVATE))";
        let outcome = r#"[200,200,"ok","ok","EPERM"]"#;
        let mut probe = lab.guard("", &["--audit"]);
        probe.expect(&[(work, outcome)]);
        probe.finish();
        let learned = control(&["learn"]).ok();
        assert!(!learned.contains('*') && learned.contains("# Left out: tcp://10.20.0.5:7000"), "{learned}");
        let mut probe = lab.guard(&learned, &["--run-id", "second"]);
        probe.expect(&[(work, outcome), ("tcp(API, 7001)", "EPERM"), ("resolve('b.example.com')", "EAI_NONAME")]);
        probe.finish();
        assert_eq!(lab.log().attempts(json!({ "run_id": "second", "verdict": "deny", "event": "connect" })), 2);
    });
}

#[test]
fn the_daemon_raises_drift_live_and_follow_shows_it() {
    lab::test(|_| {
        // An hour of quiet history, which the daemon reads at its start.
        let line = |turn: i64| {
            let time = Timestamp::now() - SignedDuration::from_mins(5 * (13 - turn));
            json!({ "v": 1, "seq": turn, "time": time, "prev": "0".repeat(64), "event": "dns", "verdict": "allow", "agent": "agent", "host": "api.example.com" }).to_string() + "\n"
        };
        lab::write(LOG, (1..=12).map(line).collect::<String>());
        contract("agent", &granting(&["api.example.com"]));
        let _daemon = Daemon::start(&["--metrics", "127.0.0.1:9100"]);
        let mut follower = Background::start(
            enforcer(&["log", "--follow", "--since", "1h", "--event", "drift"]).stdout(Stdio::piped()),
        );
        attached("agent", "wanderer").ask("[dig(f'portal.office{at}.gov') for at in range(4)]");
        assert_eq!(await_record(json!({ "event": "drift" }))["alert"]["cluster"], "class government");
        let shown = std::io::BufReader::new(follower.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        assert!(shown.contains("class government"), "{shown}");
        lab::sh("curl -s 127.0.0.1:9100/metrics | grep '^agent_enforcer_drift.* 1$'").ok();
        control(&["drift"]).fails(1, "class government");
    });
}
