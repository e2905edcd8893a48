//! `grant` and `revoke`.

use std::{io, path::PathBuf};

use jiff::Timestamp;

use super::{Result, STATE_DIR, Service, State};
use crate::{
    contract::{Contract, Destination, Expiry},
    control::{Action, Amended, Change, Scope, private_dir},
    guard::{Amendments, Guard, load_json, save_json},
};

/// The emergency changes in force.
#[derive(Clone, Default)]
pub(super) struct Ledger {
    changes: Vec<Change>,
    is_stored: bool,
}

fn path() -> PathBuf {
    PathBuf::from(STATE_DIR).join("changes.json")
}

impl Ledger {
    pub fn open(is_stored: bool) -> Result<Self> {
        match load_json(&path()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Self { changes: Vec::new(), is_stored }),
            // To go on without it would undo every revocation.
            loaded => loaded
                .map(|changes| Self { changes, is_stored })
                .map_err(|error| format!("cannot read {}: {error}", path().display())),
        }
    }

    pub fn amendments(&self, agent: &str, run_id: &str) -> Amendments {
        let mut amendments = Amendments::default();
        for change in self.changes.iter().filter(|change| change.scope.covers(agent, run_id)) {
            match &change.action {
                Action::Grant(extra) => amendments.grants.extend(Some(extra).filter(|_| !has_ended(change)).cloned()),
                Action::Revoke(Some(rule)) => amendments.revoked_rules.extend([rule.clone()]),
                Action::Revoke(None) => amendments.revoked = true,
                Action::Restore(_) => {}
            }
        }
        amendments
    }

    /// Returns whether anything changed.
    fn enter(&mut self, change: &Change) -> bool {
        let count = self.changes.len();
        match &change.action {
            Action::Restore(rule) => {
                self.changes.retain(|old| (&old.scope, &old.action) != (&change.scope, &Action::Revoke(rule.clone())))
            }
            // A revoked emergency grant goes altogether, or it would keep its host from the contract's wider grants.
            Action::Revoke(Some(rule))
                if self
                    .changes
                    .extract_if(.., |old| {
                        old.scope == change.scope
                            && matches!(&old.action, Action::Grant(extra) if extra.ticket.id == *rule)
                    })
                    .count()
                    > 0 => {}
            _ => self.changes.push(change.clone()),
        }
        self.changes.len() != count
    }

    fn store(&self) -> Result<()> {
        let stored = if self.is_stored {
            private_dir(STATE_DIR.as_ref()).and_then(|()| save_json(&path(), &self.changes))
        } else {
            Ok(())
        };
        stored.map_err(|error| {
            format!(
                "the change is in force, but will not outlast a restart: cannot write {}: {error}",
                path().display()
            )
        })
    }
}

fn has_ended(change: &Change) -> bool {
    matches!(&change.action, Action::Grant(extra) if extra.ticket.expires_at <= Expiry::At(Timestamp::now()))
}

impl Scope {
    fn covers(&self, agent: &str, run_id: &str) -> bool {
        match self {
            Self::Agent(name) => name == agent,
            Self::Run(id) => id == run_id,
        }
    }
}

impl Service {
    pub(super) fn amend(&self, change: Change) -> Result<Amended> {
        let state = &mut *self.state.lock();
        let mut guards = self.engine.guards();
        guards.retain(|guard| change.scope.covers(guard.agent(), guard.run_id()));
        let in_folder = match &change.scope {
            Scope::Agent(agent) => {
                state.folder.as_ref().and_then(|folder| folder.get(agent).ok()).map(|entry| entry.contract.clone())
            }
            Scope::Run(_) => None,
        };
        let contracts: Vec<_> =
            guards.iter().map(|guard| guard.account.policy().contract.clone()).chain(in_folder).collect();
        let is_restore = matches!(change.action, Action::Restore(_));
        if contracts.is_empty() && !is_restore {
            return Ok(Amended::default());
        }
        let mut ledger = state.ledger.clone();
        if !ledger.enter(&change) {
            return Ok(Amended::default());
        }
        match &change.action {
            Action::Grant(extra) => {
                contracts.iter().try_for_each(|contract| may_grant(contract, &extra.destination))?;
                // A grant that makes a contract invalid, such as one that bypasses inspection, must fail for all or none.
                let bundles = guards.iter().map(|guard| guard.bundle()).chain(
                    state
                        .folder
                        .iter()
                        .flat_map(|folder| folder.entries())
                        .filter(|entry| change.scope.covers(&entry.contract.agent, ""))
                        .map(|entry| entry.bundle.clone()),
                );
                for bundle in bundles.collect::<foldhash::HashSet<_>>() {
                    self.engine
                        .contract(Amendments { grants: vec![extra.clone()], ..Amendments::default() }.apply(&bundle))?;
                }
            }
            Action::Revoke(Some(rule))
                if ledger.changes.len() > state.ledger.changes.len()
                    && !contracts
                        .iter()
                        .flat_map(|contract| &contract.grants)
                        .any(|grant| grant.ticket.id == *rule) =>
            {
                let ids: Vec<_> =
                    contracts[0].grants.iter().take(20).map(|grant| format!("{:?}", grant.ticket.id)).collect();
                return Err(format!("no grant has the id {rule:?}; the contract has {}", ids.join(", ")));
            }
            _ => {}
        }
        state.ledger = ledger;
        // The kernel first: a full disk must not hold up a revocation.
        let applied = self.apply(state, &guards, &describe(&change));
        state.ledger.store().and(applied)?;
        let runs = guards.iter().map(|guard| guard.run_id().to_owned()).collect();
        Ok(Amended { runs, is_kept: state.ledger.is_stored && (is_restore || matches!(change.scope, Scope::Agent(_))) })
    }

    /// Takes out the emergency grants that have ended.
    pub(super) fn prune_ledger(&self, state: &mut State) {
        if state.ledger.changes.extract_if(.., |change| has_ended(change)).count() > 0 {
            let applied = self.apply(state, &self.engine.guards(), "an emergency grant ended");
            state.ledger.store().and(applied).unwrap_or_else(|error| tracing::warn!("{error}"));
        }
    }

    pub(super) fn apply(&self, state: &State, guards: &[std::sync::Arc<Guard>], why: &str) -> Result<()> {
        let changes = guards.iter().map(|guard| {
            guard
                .change(&self.engine, None, state.amendments(guard), why)
                .map_err(|error| format!("run {}: {error}", guard.run_id()))
        });
        // Every guard is tried, whatever became of the one before.
        let applied = changes.collect::<Vec<_>>().into_iter().try_for_each(|changed| changed.map(drop));
        self.engine.flush();
        applied
    }
}

fn may_grant(contract: &Contract, destination: &str) -> Result<()> {
    match Destination::parse(destination)?.iter().find_map(|to| contract.denying_pattern(&to.host)) {
        Some(entry) => {
            Err(format!("the contract of {:?} has deny {:?}, and no grant beats it", contract.agent, entry.ticket.id))
        }
        None => Ok(()),
    }
}

fn describe(Change { action, by, .. }: &Change) -> String {
    let what = |rule: &Option<String>| rule.as_ref().map_or("all traffic".to_owned(), |rule| format!("grant {rule:?}"));
    match action {
        Action::Grant(extra) => format!("{by} granted {} until {}", extra.destination, extra.ticket.expires_at),
        Action::Revoke(rule) => format!("{by} revoked {}", what(rule)),
        Action::Restore(rule) => format!("{by} restored {}", what(rule)),
    }
}
