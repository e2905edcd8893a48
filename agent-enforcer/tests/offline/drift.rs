//! The drift detector on seeded, made-up histories.

use agent_enforcer::{audit::Record, drift::Detector};
use fastrand::Rng;
use serde_json::json;

const HISTORIES: u64 = 200;

/// A day, in windows of five minutes.
const WINDOWS: i64 = 288;

type Incident = fn(&mut Rng, u32) -> Vec<String>;

/// Denied hosts or addresses in one window, given the agent's usual number.
const INCIDENTS: [(&str, Incident); 4] = [
    ("a rise", |random, usual| (0..40 + 6 * usual).map(|_| format!("site{}.org", random.u32(..))).collect()),
    ("one domain", |_, _| (0..6).map(|at| format!("n{at}.paste.example")).collect()),
    ("government", |_, _| (0..4).map(|at| format!("portal.office{at}.gov.uk")).collect()),
    ("one range", |_, _| (0..6).map(|at| format!("151.101.7.{at}")).collect()),
];

/// Alerts in a day of uneven work, retries in bursts and typos; and in the window after it, which holds `incident`.
fn alerts(seed: u64, incident: Incident) -> (usize, usize) {
    let (mut random, mut detector) = (Rng::with_seed(seed), Detector::default());
    let (usual, mut counts) = (random.u32(1..12), [0, 0]);
    let template = crate::logs::record(0, json!({ "verdict": "deny", "reason": "not_in_allowlist" }));
    for window in 0..=WINDOWS {
        let time = template.time + jiff::SignedDuration::from_mins(5 * window);
        let denial = |host: String, count| Record {
            time,
            count: Some(count),
            address: host.parse().ok(),
            host: (!host.starts_with("151.")).then(|| host.into()),
            ..template.clone()
        };
        let mut records = vec![Record {
            verdict: Some(agent_enforcer::audit::Verdict::Allow),
            ..denial("api.example.com".into(), random.u64(20..400))
        }];
        for _ in 0..random.u32(..=usual) {
            records.push(match random.u8(..20) {
                0 => denial(format!("typo{}.example.com", random.u16(..)), 2),
                1..4 => denial(format!("exmaple{}.com", random.u16(..)), 2),
                4 => denial("telemetry0.example.net".into(), random.u64(10..60)),
                _ => denial(format!("telemetry{}.example.net", random.u8(..3)), random.u64(1..3)),
            });
        }
        if window == WINDOWS {
            records.extend(incident(&mut random, usual).into_iter().map(|host| denial(host, 1)));
        }
        counts[usize::from(window == WINDOWS)] +=
            records.iter().map(|record| detector.observe(record).len()).sum::<usize>();
    }
    counts.into()
}

#[test]
fn incidents_are_found_and_a_trickle_raises_nothing() {
    let mut false_alarms = 0;
    for (at, (name, incident)) in (0..).zip(INCIDENTS) {
        let results: Vec<_> = (0..HISTORIES / 4).map(|seed| alerts(4 * seed + at, incident)).collect();
        let hits = results.iter().filter(|(_, during)| *during > 0).count();
        false_alarms += results.iter().map(|(before, _)| before).sum::<usize>();
        println!("{name}: {hits} of {} found", results.len());
        assert!(hits * 100 >= results.len() * 95, "{name}: {hits}");
    }
    println!("{false_alarms} false alarms in {HISTORIES} days");
    assert!(false_alarms as u64 <= HISTORIES / 20, "{false_alarms}");
}
