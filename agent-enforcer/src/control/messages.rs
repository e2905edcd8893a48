use std::path::PathBuf;

use agent_enforcer_common::GuardId;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    audit::Totals,
    contract::{Extra, Mode},
    guard::{Origin, Spec},
    resolver::Source,
};

/// Each names the type of its reply.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// [`Guarded`].
    Run(Box<Spec>),
    /// A [`crate::guard::Summary`].
    End { id: GuardId, status: i32 },
    /// [`Guarded`].
    Attach(Box<Attachment>),
    /// The run's id, if the daemon knew the guard.
    Detach { cgroup: PathBuf },
    /// Whether the agent's contract has any use for the gateway.
    Inspects { agent: String },
    /// Whether the LSM hooks are loaded.
    HasLsm,
    /// [`Reloaded`].
    Reload,
    /// [`Status`].
    Status,
    /// [`Amended`].
    Amend(Change),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Attachment {
    pub agent: String,
    pub cgroup: PathBuf,
    pub run_id: Option<String>,
    pub origin: Origin,
    /// For a container: its first process, and its own resolver settings.
    pub container: Option<(u32, Source)>,
    pub share_sockets: Vec<PathBuf>,
    /// Guard the workload even though it has a way round.
    pub force: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Guarded {
    pub id: GuardId,
    pub run_id: String,
    /// In PEM, if the workload must trust the gateway.
    pub certificate: Option<String>,
    pub has_lsm: bool,
    /// Files of the engine that the workload must not change, and those that it must not read either.
    pub protect: Vec<PathBuf>,
    pub hide: Vec<PathBuf>,
    pub warnings: Vec<String>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Reloaded {
    pub contracts: usize,
    pub changed_guards: usize,
    pub problems: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Change {
    pub scope: Scope,
    pub action: Action,
    /// Who asked, for the log.
    pub by: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    Agent(String),
    Run(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Grant(Extra),
    /// One rule, or all traffic.
    Revoke(Option<String>),
    Restore(Option<String>),
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Amended {
    /// The runs that it reached now.
    pub runs: Vec<String>,
    /// It will also reach the agent's later runs.
    pub is_kept: bool,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Status {
    pub daemon: Option<DaemonStatus>,
    pub guards: Vec<GuardStatus>,
    pub problems: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct DaemonStatus {
    pub version: String,
    pub pid: u32,
    pub policies: PathBuf,
    pub log: PathBuf,
    pub agents: Vec<String>,
    pub lsm: bool,
    pub max_guards: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct GuardStatus {
    pub agent: String,
    pub run_id: String,
    pub origin: Origin,
    pub cgroup: PathBuf,
    pub started: Timestamp,
    pub mode: Mode,
    pub revoked: bool,
    pub contract: String,
    /// As the kernel reports them now.
    pub hooks_attached: usize,
    pub hooks_missing: Vec<String>,
    pub pins: usize,
    pub max_pins: usize,
    pub rule_entries: usize,
    pub budgets: Vec<BudgetUse>,
    /// Grants that end within a week.
    pub expiring: Vec<Expiring>,
    pub totals: Totals,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct BudgetUse {
    pub name: String,
    pub used: f64,
    pub limit: f64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Expiring {
    pub rule: String,
    pub expires_at: Timestamp,
}
