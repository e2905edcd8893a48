//! `attach`, `detach`, `reload`, `grant` and `revoke`.

use std::{
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;

use super::{Exit, Outcome, output, shared, usage};
use crate::{
    contract::{Destination, Expiry, Extra, Ticket, values},
    control::{self, Action, Amended, Attachment, Change, DAEMON_SOCKET, Guarded, Reloaded, Request, Scope},
    gateway::{desk, trust},
    guard::Origin,
    kernel::cgroup::Cgroup,
    text::plural,
};

/// Where the drop-in's `EnvironmentFile` looks.
const UNIT_DIRS: &str = "/run/agent-enforcer-units";

/// Longer needs belong in the contract, where they are reviewed.
const LONGEST_GRANT: Duration = Duration::from_secs(30 * 86_400);

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct Selector {
    /// A cgroup, by its path from the cgroup root
    #[arg(long, value_name = "PATH")]
    cgroup: Option<PathBuf>,
    /// A systemd unit's cgroup
    #[arg(long, value_name = "NAME")]
    unit: Option<String>,
    /// The cgroup that a process is in, with everything else in it
    #[arg(long, value_name = "N")]
    pid: Option<u32>,
}

#[derive(clap::Args)]
pub struct Attach {
    /// The agent whose contract to enforce
    #[arg(long, value_name = "NAME")]
    agent: String,
    #[command(flatten)]
    selector: Selector,
    /// Names the run in the log
    #[arg(long, value_name = "ID", value_parser = shared::run_id)]
    run_id: Option<String>,
    /// Let the workload go on using one of the host's unix sockets
    #[arg(long, value_name = "PATH")]
    share_socket: Vec<PathBuf>,
    /// Guard the workload even though it could get round the guard
    #[arg(long)]
    force: bool,
    /// For the systemd drop-in: the unit is starting, and this command is its first
    #[arg(long, requires = "unit")]
    starting: bool,
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct Whom {
    /// Every run of this agent, now and later
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// One run
    #[arg(long, value_name = "ID")]
    run_id: Option<String>,
}

#[derive(clap::Args)]
pub struct Grant {
    /// A destination, in any form that a contract takes
    #[arg(value_name = "DEST")]
    destination: String,
    #[command(flatten)]
    whom: Whom,
    /// How long it lasts, up to 30 days
    #[arg(long = "for", value_name = "TIME", default_value = "1h", value_parser = values::duration)]
    length: Duration,
    /// The ticket or the reason
    #[arg(long, value_name = "TEXT")]
    justification: String,
}

#[derive(clap::Args)]
pub struct Revoke {
    #[command(flatten)]
    whom: Whom,
    /// The id of one grant; without it, all traffic ends
    #[arg(long, value_name = "ID")]
    rule: Option<String>,
    /// Lift the same revocation
    #[arg(long)]
    undo: bool,
}

fn ask<T: serde::de::DeserializeOwned>(request: Request) -> Result<T> {
    Ok(control::call(DAEMON_SOCKET.as_ref(), &request)?)
}

impl Selector {
    fn resolve(&self) -> Result<PathBuf> {
        if let Some(unit) = &self.unit {
            let shown = Command::new("systemctl")
                .args(["show", "--property=ControlGroup", "--value", "--", unit])
                .output()
                .context("cannot run systemctl")?;
            let path = String::from_utf8_lossy(&shown.stdout).trim().to_owned();
            ensure!(
                !path.is_empty(),
                "the unit {unit:?} is not running, so it has no cgroup {}",
                String::from_utf8_lossy(&shown.stderr).trim()
            );
            return Ok(path.into());
        }
        Ok(self
            .pid
            .map_or_else(|| Cgroup::open(self.cgroup.as_deref().unwrap_or(Path::new("/"))), Cgroup::of_process)?
            .name()
            .into())
    }
}

pub fn attach(args: Attach) -> Outcome {
    let is_starting = args.starting;
    // Any other status of an `ExecCondition` would skip the unit quietly, and not fail it.
    attach_to(args).map_err(|error| if is_starting { Exit(255, format!("{error:#}")).into() } else { error })
}

fn attach_to(Attach { agent, selector, run_id, share_socket, force, starting }: Attach) -> Outcome {
    let unit = selector.unit.as_deref().filter(|_| starting);
    let cgroup = match unit {
        // With delegation, systemd runs this command one level down.
        Some(unit) => Cgroup::of_process("self")?
            .name()
            .ancestors()
            .find(|cgroup| cgroup.ends_with(unit) || cgroup.ends_with(format!("_{unit}")))
            .context("this command does not run inside that unit")?
            .into(),
        None => selector.resolve()?,
    };
    let share_sockets = share_socket.iter().map(std::path::absolute).collect::<Result<_, _>>()?;
    let origin = if starting { Origin::Unit } else { Origin::Attach };
    let run_id = run_id.or_else(|| std::env::var("INVOCATION_ID").ok().filter(|_| starting));
    let guarded: Guarded = ask(Request::Attach(Box::new(Attachment {
        agent: agent.clone(),
        cgroup: cgroup.clone(),
        run_id,
        origin,
        container: None,
        share_sockets,
        force,
    })))?;
    guarded.warnings.iter().for_each(output::notice);
    if let Some(unit) = unit {
        write_environment(&Path::new(UNIT_DIRS).join(unit), &guarded).context("cannot write the unit's environment")?;
    }
    output::line(format_args!("guarding {} as {agent}, run {}", cgroup.display(), guarded.run_id)).map(|()| true)
}

fn write_environment(dir: &Path, guarded: &Guarded) -> std::io::Result<()> {
    std::fs::create_dir_all(dir)?;
    let mut variables: Vec<_> = desk::ENVIRONMENT
        .into_iter()
        .chain([("AGENT_ENFORCER_RUN_ID", &*guarded.run_id)])
        .map(|(name, value)| (name, value.into()))
        .collect();
    if let Some(certificate) = &guarded.certificate {
        trust::write(dir, certificate, trust::host_roots().iter().cloned())?;
        variables.extend(trust::environment(dir, std::env::var_os("JAVA_TOOL_OPTIONS").as_deref()));
    }
    let quoted = |value: &std::ffi::OsString| {
        ["\\", "\"", "$", "`"]
            .iter()
            .fold(value.to_string_lossy().into_owned(), |text, mark| text.replace(mark, &format!("\\{mark}")))
    };
    std::fs::write(
        dir.join("environment"),
        variables.iter().map(|(name, value)| format!("{name}=\"{}\"\n", quoted(value))).collect::<String>(),
    )
}

pub fn detach(selector: Selector) -> Outcome {
    let cgroup = selector.resolve()?;
    let run_id: Option<String> = ask(Request::Detach { cgroup: cgroup.clone() })?;
    output::line(format_args!(
        "{} is no longer guarded{}",
        cgroup.display(),
        run_id.map(|id| format!("; run {id} has ended")).unwrap_or_default()
    ))
    .map(|()| true)
}

pub fn reload() -> Outcome {
    let reloaded: Reloaded = ask(Request::Reload)?;
    reloaded.problems.iter().for_each(output::notice);
    output::line(format_args!(
        "{} in force; {} changed",
        plural(reloaded.contracts as u64, "contract"),
        plural(reloaded.changed_guards as u64, "guard")
    ))?;
    Ok(reloaded.problems.is_empty())
}

pub fn grant(Grant { destination, whom, length, justification }: Grant) -> Outcome {
    Destination::parse(&destination).map_err(usage)?;
    if justification.trim().is_empty() || length > LONGEST_GRANT {
        return Err(usage("an emergency grant needs a justification, and lasts 30 days at most"));
    }
    let end = Timestamp::from_millisecond((Timestamp::now() + length).as_millisecond())?;
    let id = format!("emergency-{:06x}", fastrand::u32(..1 << 24));
    let ticket = Ticket {
        id: id.clone(),
        expires_at: Expiry::At(end),
        requested_by: Some(shared::operator()),
        justification: Some(justification),
        ..Ticket::default()
    };
    amend(
        whom,
        Action::Grant(Extra { destination: destination.clone(), ticket }),
        &format!("granted {destination} until {end:.0} as rule {id}"),
    )
}

pub fn revoke(Revoke { whom, rule, undo }: Revoke) -> Outcome {
    let what = rule.as_ref().map_or("all traffic".into(), |rule| format!("grant {rule:?}"));
    if undo {
        amend(whom, Action::Restore(rule), &format!("restored {what}"))
    } else {
        amend(whom, Action::Revoke(rule), &format!("revoked {what}"))
    }
}

fn amend(whom: Whom, action: Action, done: &str) -> Outcome {
    let scope = whom.agent.map_or_else(|| Scope::Run(whom.run_id.unwrap_or_default()), Scope::Agent);
    let is_undo = matches!(action, Action::Restore(_));
    let replies = control::broadcast::<Amended>(&Request::Amend(Change {
        scope: scope.clone(),
        action,
        by: shared::operator(),
    }))?;
    let (mut all, mut is_whole) = (Amended::default(), true);
    for reply in replies {
        match reply {
            Ok(Amended { runs, is_kept }) => {
                all = Amended { runs: [all.runs, runs].concat(), is_kept: all.is_kept || is_kept }
            }
            Err(error) => is_whole = (output::notice(error), false).1,
        }
    }
    match (all.runs.is_empty() && !all.is_kept, is_whole, scope) {
        (false, ..) => output::line(format_args!(
            "{done}, for {}{}",
            plural(all.runs.len() as u64, "run"),
            if all.is_kept { " and any later one" } else { "" }
        ))
        .map(|()| is_whole),
        (true, false, _) => Ok(false),
        (true, true, _) if is_undo => {
            bail!("there is no such revocation; give the same --agent, --run-id and --rule as when revoking")
        }
        (true, true, Scope::Agent(name) | Scope::Run(name)) => {
            bail!("no guard or contract that can be reached is for {name:?}; `agent-enforcer status` lists them")
        }
    }
}
