//! The review tools on made-up logs of two sizes.

use std::{
    fs::File,
    io::{BufWriter, Write},
    process::Command,
};

use aws_lc_rs::digest::{SHA256, digest};
use lab::{BINARY, Lab};

use crate::table::{compare, single, time};

pub fn run(_: &Lab) {
    generate("small.jsonl", 500_000);
    generate("large.jsonl", 5_000_000);
    let query = ["log", "--json", "--host", "host7.example.com", "--verdict", "allow"];
    let tool = |words: &[&str], log: &str| {
        time(Command::new("/usr/bin/time").args(["-qf%M", "-opeak", BINARY]).args(words).args(["--log", log]), &[0, 1])
            / 1e3
    };
    let jq = || {
        time(
            Command::new("jq").args([
                "-c",
                "select(.host == \"host7.example.com\" and .verdict == \"allow\")",
                "large.jsonl",
            ]),
            &[0],
        ) / 1e3
    };
    compare("Filtering 5,000,000 records", "s", 1, &[("`log`", &|| tool(&query, "large.jsonl")), ("jq", &jq)]);
    for words in [&query[..], &["verify"], &["drift"], &["report"], &["learn", "--agent", "agent-3"]] {
        compare(
            &format!("`{}`", words[0]),
            "s",
            1,
            &[
                ("500,000 records", &|| tool(words, "small.jsonl")),
                ("5,000,000 records", &|| tool(words, "large.jsonl")),
            ],
        );
        single(
            "",
            "its peak memory",
            std::fs::read_to_string("peak").unwrap().trim().parse::<f64>().unwrap() / 1e3,
            "MB",
        );
    }
    ["small.jsonl", "large.jsonl"].into_iter().for_each(|path| std::fs::remove_file(path).unwrap());
}

/// Twenty agents and 2,000 hosts; one record in twenty is a denial, of one of 100,000 names.
fn generate(path: &str, count: u64) {
    let (mut file, mut prev) = (BufWriter::with_capacity(1 << 20, File::create(path).unwrap()), "0".repeat(64));
    for seq in 1..=count {
        let (agent, host, time) = (
            fastrand::u8(..20),
            fastrand::u32(..2000),
            jiff::Timestamp::from_millisecond(1_900_000_000_000 + seq as i64 * 101).unwrap(),
        );
        let who = format!(
            r#""agent":"agent-{agent}","run_id":"run-{agent}-{}","pid":{},"process":"python3","uid":1000"#,
            seq / 50_000,
            1000 + host
        );
        let place = format!(
            r#""host":"host{host}.example.com","address":"151.101.{}.{}","port":443,"protocol":"tcp""#,
            host / 256,
            host % 256
        );
        let ticket = r#""rule":"web","justification":"OPS-4821","requested_by":"platform-team""#;
        let rest = match fastrand::u8(..20) {
            0 => format!(
                r#""dns","verdict":"would_deny","reason":"not_in_allowlist",{who},"host":"n{}.site{}.org","rule":"default""#,
                host % 50,
                fastrand::u32(..2000)
            ),
            1..10 => format!(r#""tls","verdict":"allow",{who},{place},{ticket}"#),
            _ => format!(
                r#""close","verdict":"allow",{who},{place},"bytes_out":{},"bytes_in":{},{ticket}"#,
                fastrand::u16(..),
                fastrand::u32(..1 << 20)
            ),
        };
        let line = format!(r#"{{"v":1,"seq":{seq},"time":"{time}","prev":"{prev}","event":{rest}}}"#);
        prev = hex::encode(digest(&SHA256, line.as_bytes()));
        writeln!(file, "{line}").unwrap();
    }
    file.flush().unwrap();
}
