//! Runs libFuzzer on each parser. Corpora and findings are kept in target/fuzz.

use std::{fs, process::Command};

use anyhow::Result;

use crate::{
    packages,
    shell::{Run, cargo, root, target},
};

const HELLO: &[u8] = b"\x16\x03\x01\0\x3b\x01\0\0\x37\x03\x03--------------------------------\0\0\x02\x13\x01\x01\0\0\x0c\0\0\0\x08\0\x06\0\0\x03a.b";

const LOG: &[u8] = include_bytes!("../../agent-enforcer/tests/stored/audit-v1.jsonl");

/// Each with its first inputs.
const TARGETS: &[(&str, &[&[u8]])] = &[
    (
        "destination",
        &[
            b"https://*.example.com:8443/v1/a%20b/",
            b"udp://[fd00:1::/64]:*",
            b"tcp://10.20.0.0/16:8000-8999",
            b"tcp://localhost:1",
        ],
    ),
    ("contract", &[include_bytes!("../../policies/coding-agent.toml"), include_bytes!("../../policies/minimal.toml")]),
    ("hello", &[HELLO]),
    ("path", &[b"open/a/..%2f%2e%2e;x/b\\c"]),
    ("payload", &[br#"{"a\u0041": ["\\\u004b%4b\ud83d\ude00\n"]}"#]),
    ("log", &[LOG]),
    ("review", &[LOG]),
    (
        "control",
        &[
            br#"{"end":{"id":1,"status":0}}"#,
            br#"{"attach":{"agent":"a","cgroup":"/a","origin":"attach","share_sockets":[],"force":false}}"#,
        ],
    ),
];

pub fn run(seconds: u32) -> Result<()> {
    packages::install(&[&["g++"]])?;
    // With the lab selected too, the libraries are those that the tests have built.
    cargo()
        .args(["build", "--locked", "--package=fuzz", "--package=lab", "--bin=fuzz"])
        .env("RUSTC_WORKSPACE_WRAPPER", root().join("xtask/assets/with-coverage"))
        .run()?;
    for (name, seeds) in TARGETS {
        let dir = target().join("fuzz").join(name);
        fs::create_dir_all(dir.join("corpus"))?;
        seeds.iter().enumerate().try_for_each(|(at, seed)| fs::write(dir.join(format!("corpus/seed-{at}")), seed))?;
        eprintln!("== {name}");
        let limits = [
            &format!("-max_total_time={seconds}"),
            "-timeout=5",
            "-max_len=8192",
            "-verbosity=0",
            "-print_final_stats=1",
            "-print_funcs=0",
        ];
        Command::new(target().join("debug/fuzz"))
            .args(limits)
            .arg("corpus")
            .env("FUZZ_TARGET", name)
            .current_dir(dir)
            .run()?;
    }
    Ok(())
}
