//! `grant` and `revoke`.

use std::time::Duration;

use anyhow::bail;
use jiff::Timestamp;

use super::{Outcome, output, shared, usage};
use crate::{
    contract::{Destination, Expiry, Extra, Ticket, values},
    control::{self, Action, Amended, Change, Request, Scope},
    text::plural,
};

/// Longer needs belong in the contract, where they are reviewed.
const LONGEST_GRANT: Duration = Duration::from_secs(30 * 86_400);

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
            Err(error) => {
                output::notice(error);
                is_whole = false;
            }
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
