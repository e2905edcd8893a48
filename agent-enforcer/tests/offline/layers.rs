//! The table of modules in docs/architecture.md is true.

use std::{fs, path::Path};

use regex::Regex;

use crate::repo;

fn source(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| source(&entry.unwrap().path())).collect(),
        Err(_) if path.extension().is_none_or(|extension| extension == "rs") => {
            fs::read_to_string(path.with_extension("rs")).unwrap()
        }
        Err(_) => String::new(),
    }
}

#[test]
fn each_module_uses_only_those_in_rows_below_it() {
    let manual = fs::read_to_string(repo().join("docs/architecture.md")).unwrap();
    let rows =
        manual.lines().skip_while(|line| !line.starts_with("| Module")).skip(2).take_while(|line| !line.is_empty());
    let rows: Vec<Vec<_>> =
        rows.map(|row| row.split('|').nth(1).unwrap().split('`').skip(1).step_by(2).collect()).collect();
    let declared = fs::read_to_string(repo().join("agent-enforcer/src/lib.rs")).unwrap().matches("mod ").count();
    assert_eq!(rows.concat().len(), declared);
    for (at, row) in rows.iter().enumerate() {
        for module in row {
            let text = source(&repo().join("agent-enforcer/src").join(module));
            for above in rows[..=at].concat().into_iter().filter(|other| other != module) {
                // After `crate::`, or at the top level of a list that follows it.
                let uses = Regex::new(&format!(r"crate::(\{{([^;]*\n    |([\w:]+, )*))?{above}::")).unwrap();
                assert!(!uses.is_match(&text), "{module} uses {above}");
            }
        }
    }
}
