//! Each limit of a contract, a URL list and a log, from both sides, under a cap on processor time and memory.

use lab::{Ran, grant, granting};
use serde_json::json;

use crate::Folder;

/// Writes a contract that has this much of what is limited.
type OfSize<'a> = &'a dyn Fn(usize) -> String;

fn capped(folder: &Folder, line: &str) -> Ran {
    let mut command = std::process::Command::new("prlimit");
    command.args(["--cpu=60", "--data=536870912", env!("CARGO_BIN_EXE_agent-enforcer")]).args(line.split(' '));
    lab::ran(command.current_dir(folder.path("")))
}

#[test]
fn a_contract_is_read_up_to_each_limit_and_refused_by_name_past_it() {
    let each = |count, one: &dyn Fn(usize) -> String| (0..count).map(one).collect::<Vec<_>>();
    let method = |at: usize| "M".repeat(at + 1);
    let limits: [(usize, &str, OfSize); 8] = [
        (2048, "2048", &|bytes| granting(&[&format!("{:a<1$}/", "https://example.com/", bytes - 1)])),
        (337, "2048", &|letters| granting(&[&format!("https://example.com/{}/", "é".repeat(letters))])),
        (8192, "8192", &|bytes| grant("example.com", &format!("id = \"{}\"", "a".repeat(bytes)))),
        (8, "other granted ranges", &|count| {
            each(count, &|at| grant(&format!("tcp://23.0.0.0/{}:1", 8 + at), "")).concat()
        }),
        (1000, "port ranges", &|count| each(count, &|at| grant(&format!("example.com:{}", 100 + at), "")).concat()),
        (1000, "this very destination", &|count| grant("example.com", "").repeat(count)),
        (1000, "entries and ranges", &|count| format!("listen = {}", json!((1..=count).collect::<Vec<_>>()))),
        (64, "methods", &|count| format!("methods = {}", json!(each(count, &method)))),
    ];
    for (most, cause, contract) in limits {
        let folder = Folder::with(&[("full.toml", &contract(most)), ("past.toml", &contract(most + 1))]);
        capped(&folder, "diff full.toml full.toml").ok();
        capped(&folder, "validate-policy --policy past.toml").fails(1, cause);
    }
}

#[test]
fn deep_endless_or_self_multiplying_files_are_refused() {
    let nested = |open: &str, close: &str| open.repeat(100_000) + &close.repeat(100_000);
    let aliases = "a: &a [x, x]\nb: &b [*a, *a]\ndestination: *b\n";
    for (name, text, cause) in [
        ("c.toml", format!("deny = {}", nested("[", "]")), "recurs"),
        ("c.json", nested("[", "]"), "recursion"),
        ("t.yaml", nested("[", "]"), "t.yaml"),
        ("t.yaml", aliases.into(), "alias"),
        ("c.toml", "include = \"c.toml\"".into(), "include"),
        ("c.toml", "= =\n".repeat(400_000), "not valid TOML"),
    ] {
        let folder = Folder::with(&[("c.toml", "include = \"t.yaml\""), (name, &text)]);
        capped(&folder, &format!("validate-policy --policy {}", name.replace("t.yaml", "c.toml"))).fails(1, cause);
    }
    let classes: String = (0..200).map(|at| format!("payload_classes.c{at}.schema = \"s.json\"\n")).collect();
    let folder = Folder::with(&[("c.toml", &classes), ("s.json", &format!("{{}}{}", " ".repeat(1 << 20)))]);
    capped(&folder, "validate-policy --policy c.toml").fails(1, "128 MiB together");
    capped(&folder, "validate-policy --policy /dev/zero").fails(1, "128");
}

#[test]
fn a_file_that_two_patterns_name_is_included_once() {
    let ticket = grant("example.com", "id = \"one\"");
    let folder = Folder::with(&[("c.toml", "include = [\"t/*.toml\", \"t/a.toml\"]"), ("t/a.toml", &ticket)]);
    folder.run("check https://example.com --policy c.toml").ok();
}

#[test]
fn a_url_and_a_line_of_a_log_have_a_length() {
    let url = |bytes: usize| format!("https://example.com/{}\n", "a".repeat(bytes - 20));
    let urls = [64 << 10, (64 << 10) + 1, 20 << 20, 21].map(url).concat();
    let folder = Folder::with(&[("c.toml", &granting(&["example.com"])), ("urls", &urls)]);
    let verdicts = capped(&folder, "check-batch urls --policy c.toml").stdout;
    assert_eq!(
        verdicts.lines().map(|line| line.contains("\"allowed\":true")).collect::<Vec<_>>(),
        [true, false, false, true]
    );
    for command in ["log", "verify", "report", "drift", "learn"] {
        capped(&folder, &format!("{command} --log /dev/zero")).fails(1, "longer than 8 MiB");
    }
}
