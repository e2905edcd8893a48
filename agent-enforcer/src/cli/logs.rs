//! The commands that read the audit log.

use std::{ops::ControlFlow, path::PathBuf, time::Duration};

use anyhow::{Context, anyhow, ensure};
use jiff::Timestamp;

use super::{
    Outcome,
    output::{self, Meter},
    record, shared, usage,
};
use crate::{
    audit::{DEFAULT_LOG, Digest, EventKind, Verdict},
    contract::{Bundle, HostPattern, World, values},
    review::{drift, learn, query, report, verify},
    text::plural,
};

#[derive(clap::Args)]
pub struct Source {
    /// The audit log; its rotated files are read with it
    #[arg(long, value_name = "FILE", default_value = DEFAULT_LOG)]
    log: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct Scope {
    /// Only this agent
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// Only this run
    #[arg(long, value_name = "ID")]
    run_id: Option<String>,
    /// From this time on: an instant, a date, or a time before now such as 2h
    #[arg(long, value_name = "TIME", value_parser = shared::past, allow_hyphen_values = true)]
    since: Option<Timestamp>,
    /// Up to this time
    #[arg(long, value_name = "TIME", value_parser = shared::past, allow_hyphen_values = true)]
    until: Option<Timestamp>,
}

#[derive(clap::Args)]
#[command(
    after_help = "Exit status: 1 if the answer may be incomplete: the run is unknown, or records were lost or cannot be read."
)]
pub struct Search {
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    scope: Scope,
    /// Only this name, wildcard, address or range
    #[arg(long)]
    host: Option<String>,
    /// Only this verdict: allow, deny or would_deny
    #[arg(long, value_parser = |text: &str| word(text, Verdict::ALL, Verdict::as_str))]
    verdict: Option<Verdict>,
    /// Only this kind of record, such as dns, connect, request, close or lost
    #[arg(long, value_parser = |text: &str| word(text, EventKind::ALL, EventKind::as_str))]
    event: Option<EventKind>,
    /// Go on printing records as they are written
    #[arg(long, short, conflicts_with = "until")]
    follow: bool,
}

#[derive(clap::Args)]
pub struct Verify {
    #[command(flatten)]
    source: Source,
    /// A head that an earlier `verify` printed; the log must still hold it
    #[arg(long, value_name = "HASH")]
    head: Option<Digest>,
    /// The hash before the first line, where older files were deleted on purpose
    #[arg(long, value_name = "HASH")]
    from: Option<Digest>,
}

#[derive(clap::Args)]
pub struct Report {
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    scope: Scope,
    /// Print one self-contained HTML page, and not Markdown
    #[arg(long, conflicts_with = "json")]
    html: bool,
}

#[derive(clap::Args)]
pub struct Drift {
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    scope: Scope,
}

#[derive(clap::Args)]
pub struct Learn {
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    scope: Scope,
    /// Propose only what this contract lacks
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Add the proposals to that file, keeping its comments
    #[arg(long, requires = "policy")]
    write: bool,
    /// How long the proposed grants last
    #[arg(long = "for", value_name = "TIME", default_value = "90d", value_parser = values::duration)]
    length: Duration,
    /// Also propose private addresses
    #[arg(long)]
    private: bool,
    /// Propose a wildcard for three or more hosts of one domain
    #[arg(long)]
    wildcards: bool,
}

fn word<T: Copy>(text: &str, all: &[T], name: fn(T) -> &'static str) -> Result<T, String> {
    values::choice(&text.replace('-', "_"), &all.iter().map(|&value| (name(value), value)).collect::<Vec<_>>())
}

impl Scope {
    fn filter(self) -> anyhow::Result<query::Filter> {
        let Self { agent, run_id, since, until } = self;
        match since.zip(until) {
            Some((since, until)) if since > until => {
                Err(usage(format!("--since {since:.0} is after --until {until:.0}")))
            }
            _ => Ok(query::Filter { agent, run_id, since, until, ..query::Filter::default() }),
        }
    }
}

pub fn search(Search { source, scope, host, verdict, event, follow }: Search) -> Outcome {
    let hosts = host.map(|host| HostPattern::parse(host.trim())).transpose().map_err(usage)?;
    let filter = query::Filter { hosts, verdict, event, ..scope.filter()? };
    let (meter, colour) = (Meter::new(), output::has_colour(&std::io::stdout()));
    let render = |found: &_, line: &[u8], out: &mut Vec<u8>| {
        if source.json {
            out.extend([line.trim_ascii_end(), b"\n"].into_iter().flatten())
        } else {
            record::render(found, colour, out)
        }
    };
    let mut printed = Ok(());
    let answer = query::run(&source.log, &filter, follow, &|done, total| meter.show(done, total), render, |out| {
        meter.clear();
        printed = output::bytes(out);
        if printed.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;
    drop(meter);
    printed?;
    let doubts = answer.doubts(&filter);
    if !source.json && !answer.traffic.is_empty() {
        let text = |text: &Option<compact_str::CompactString>| text.as_deref().unwrap_or("-").to_owned();
        let header = ["RULE", "SENT", "RECEIVED", "TICKET", "REQUESTED BY", "APPROVED BY"].map(String::from).to_vec();
        let rows = answer.traffic.iter().map(|(rule, sum)| {
            vec![
                rule.to_string(),
                output::size(sum.bytes_out),
                output::size(sum.bytes_in),
                text(&sum.justification),
                text(&sum.requested_by),
                text(&sum.approved_by),
            ]
        });
        output::text(&format!("\n{}", output::table(&[header].into_iter().chain(rows).collect::<Vec<_>>())))?;
    }
    if answer.records == 0 && doubts.is_empty() && !source.json {
        output::notice("no record matches, and none was lost in this window");
    }
    if filter.run_id.is_some() && answer.open_runs > 0 {
        output::notice("the run has no end record; the bytes of its open connections are not in the log yet");
    }
    doubts.iter().for_each(|doubt| output::notice(format_args!("this answer may be incomplete: {doubt}")));
    Ok(doubts.is_empty())
}

pub fn verify(Verify { source, head, from }: Verify) -> Outcome {
    let meter = Meter::new();
    let verified = verify::run(&source.log, head, from, &|done, total| meter.show(done, total))?;
    drop(meter);
    if source.json {
        return output::json(&verified, false).map(|()| verified.ok);
    }
    let place = |at: &verify::Position| format!("{}, line {}", at.file.display(), at.line);
    verified.torn.iter().try_for_each(|at| {
        output::line(format_args!("torn: {} was left unfinished by a crash; nothing before it is lost", place(at)))
    })?;
    match (&verified.fault, verified.head) {
        (Some(fault), _) => output::line(format_args!(
            "{}: {}: {}",
            format!("{:?}", fault.kind).to_lowercase(),
            fault.at.as_ref().map_or("the log is empty".into(), place),
            fault.message
        )),
        (None, Some(head)) => output::line(format_args!("ok: {}, head {head}", plural(verified.records, "record"))),
        (None, None) => output::line("ok: the log is empty"),
    }?;
    Ok(verified.ok)
}

pub fn report(Report { source, scope, html }: Report) -> Outcome {
    let meter = Meter::new();
    let report = report::run(&source.log, &scope.filter()?, Timestamp::now(), &|done, total| meter.show(done, total))?;
    drop(meter);
    if source.json {
        output::json(&report, false)
    } else {
        output::text(&if html { report.html() } else { report.markdown() }?)
    }
    .map(|()| true)
}

pub fn drift(Drift { source, scope }: Drift) -> Outcome {
    let meter = Meter::new();
    let drift = drift::run(&source.log, &scope.filter()?, &|done, total| meter.show(done, total))?;
    drop(meter);
    drift.damage.warning().iter().for_each(output::notice);
    if source.json {
        return output::json(&drift, false).map(|()| drift.findings.is_empty());
    }
    drift.findings.iter().try_for_each(|finding| {
        output::line(format_args!(
            "{:.0} {} (run {}): {}",
            finding.time,
            finding.agent,
            finding.run_id.as_deref().unwrap_or("?"),
            finding.message
        ))
    })?;
    if drift.findings.is_empty() {
        output::line(format_args!("no drift in {}", plural(drift.agents as u64, "agent")))?;
    }
    if !drift.too_little_history.is_empty() {
        output::notice(format_args!(
            "too little history to judge the denial rate of {}",
            drift.too_little_history.join(", ")
        ));
    }
    Ok(drift.findings.is_empty())
}

pub fn learn(Learn { source, scope, policy, write, length, private, wildcards }: Learn) -> Outcome {
    let mut bundle = policy.as_ref().map(Bundle::file);
    let existing = bundle.as_mut().map(shared::load).transpose()?;
    let mut filter = scope.filter()?;
    if filter.run_id.is_none() {
        filter.agent = filter.agent.or(existing.as_ref().map(|contract| contract.agent.clone()));
    }
    let (meter, now) = (Meter::new(), Timestamp::now());
    let options = learn::Options { existing: existing.as_ref(), private, wildcards };
    let learned =
        learn::run(&source.log, &filter, options, World { now, own: &[] }, &|done, total| meter.show(done, total))?;
    drop(meter);
    ensure!(
        !learned.agents.is_empty(),
        "the log has no record{}",
        filter
            .run_id
            .or(filter.agent)
            .map(|name| format!(" of {name:?}; choose with --agent or --run-id"))
            .unwrap_or_default()
    );
    ensure!(
        learned.agents.len() == 1,
        "the log has several agents, {:?}; choose with --agent or --run-id",
        learned.agents
    );
    let expires = jiff::tz::Offset::UTC.to_datetime(now + length).date().tomorrow()?;
    if let (true, Some(path), Some(bundle)) = (write, &policy, &bundle) {
        let text =
            learned.add_to(bundle.contents(path).unwrap_or_default(), expires).map_err(|error| anyhow!(error))?;
        shared::load(&mut Bundle::text(path, &text))
            .context("the additions do not fit the contract, so it is left as it was")?;
        replace(path, &text).with_context(|| format!("cannot write {}", path.display()))?;
        learned.left_out.iter().for_each(|note| output::notice(format_args!("left out: {note}")));
        output::notice(format_args!(
            "added {} to {}; fill in each ticket",
            plural(learned.grants.len() as u64, "grant"),
            path.display()
        ));
    } else if !source.json {
        let agent = learned.agents.first().filter(|_| existing.is_none());
        output::text(&learned.to_toml(agent.map(String::as_str), expires).map_err(|error| anyhow!(error))?)?;
        if existing.is_some() && learned.grants.is_empty() && learned.listen.is_empty() {
            output::notice("the contract needs no new grant");
        }
    }
    source.json.then(|| output::json(&learned, false)).transpose().map(|_| true)
}

/// In one step, so that a full disk leaves the contract whole.
fn replace(path: &std::path::Path, text: &str) -> std::io::Result<()> {
    use std::os::unix::fs::MetadataExt;
    let path = path.canonicalize()?;
    let (old, fresh) = (path.metadata()?, path.with_extension(format!("{:08x}", fastrand::u32(..))));
    let mut file = std::fs::File::create_new(&fresh)?;
    // Only root can give a file away, and only root needs to.
    let _ = std::os::unix::fs::fchown(&file, Some(old.uid()), Some(old.gid()));
    let written = file
        .set_permissions(old.permissions())
        .and_then(|()| std::io::Write::write_all(&mut file, text.as_bytes()))
        .and_then(|()| std::fs::rename(&fresh, &path));
    written.inspect_err(|_| drop(std::fs::remove_file(&fresh)))
}
