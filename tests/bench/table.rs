//! Interleaves contenders, and prints a Markdown table.

use std::{
    process::{Command, Stdio},
    time::Instant,
};

pub type Contender<'a> = (&'a str, &'a dyn Fn() -> f64);

pub fn header() {
    println!("| Work | Contender | Median | Spread | Ratio to the first |\n|---|---|---|---|---|");
}

/// Each round runs every contender once, starting from a different one. A ratio is the median of the rounds' ratios.
pub fn compare(work: &str, unit: &str, rounds: usize, contenders: &[Contender<'_>]) {
    let mut samples = vec![Vec::new(); contenders.len()];
    for at in (0..rounds).flat_map(|round| (0..contenders.len()).map(move |turn| (round + turn) % contenders.len())) {
        samples[at].push(contenders[at].1());
    }
    for (at, ((name, _), own)) in contenders.iter().zip(&samples).enumerate() {
        let ratio = quantile(own.iter().zip(&samples[0]).map(|(own, first)| own / first).collect(), 0.5);
        let [low, median, high] = [0.25, 0.5, 0.75].map(|share| quantile(own.clone(), share));
        let spread = if rounds > 2 { format!("{:.0}%", 100.0 * (high - low) / median) } else { String::new() };
        let (work, ratio) = if at == 0 { (work, String::new()) } else { ("", figure(ratio)) };
        println!("| {work} | {name} | {} {unit} | {spread} | {ratio} |", figure(median));
    }
}

/// A figure that is taken once.
pub fn single(work: &str, name: &str, value: f64, unit: &str) {
    println!("| {work} | {name} | {} {unit} | | |", figure(value));
}

pub fn quantile(mut values: Vec<f64>, share: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values[((values.len() - 1) as f64 * share).round() as usize]
}

fn figure(value: f64) -> String {
    let decimals = if value == 0.0 { 0 } else { (2.0 - value.abs().log10().floor()).clamp(0.0, 4.0) as usize };
    format!("{value:.decimals$}")
}

/// Milliseconds from start to exit. The command must end with one of `statuses`.
pub fn time(command: &mut Command, statuses: &[i32]) -> f64 {
    let start = Instant::now();
    let output = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).output().unwrap();
    let elapsed = start.elapsed();
    assert!(output.status.code().is_some_and(|code| statuses.contains(&code)), "{command:?}: {output:?}");
    elapsed.as_secs_f64() * 1e3
}

/// The number after `label` in a tool's output.
pub fn number_after(text: &str, label: &str) -> f64 {
    let (_, rest) = text.split_once(label).unwrap_or_else(|| panic!("no {label:?} in:\n{text}"));
    rest.split_whitespace().next().unwrap().parse().unwrap()
}
