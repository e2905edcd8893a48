//! The service around an engine. `daemon` runs one for the host, and `run` one of its own when there is none.

mod amend;
mod attach;
pub mod copy;
mod exposure;
mod folder;
pub mod metrics;
pub mod oci;
mod patterns;
pub mod startup;
mod status;

use std::{net::SocketAddr, path::PathBuf, sync::Arc};

use parking_lot::Mutex;
use serde::Serialize;

pub use self::exposure::HOST_SERVICES;
use self::{amend::Ledger, folder::Folder};
use crate::{
    control::{Guarded, Reloaded, Request},
    guard::{Ending, Engine, Guard, Origin, Spec},
    kernel,
    resolver::Source,
};

/// Emergency changes and the last good contracts, which outlast a reboot.
pub const STATE_DIR: &str = "/var/lib/agent-enforcer";

type Result<T> = std::result::Result<T, String>;

pub struct Service {
    pub engine: Arc<Engine>,
    /// The upstream for workloads that name none of their own.
    resolver: Option<SocketAddr>,
    /// Held through each change, so that a guard that is being made misses none.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Absent in a `run`.
    folder: Option<Folder>,
    ledger: Ledger,
    patterns: patterns::Findings,
}

impl From<kernel::Error> for String {
    fn from(error: kernel::Error) -> Self {
        error.to_string()
    }
}

impl Service {
    /// It obeys the emergency changes that a daemon has stored, and stores none.
    pub fn for_one_run(engine: Arc<Engine>) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            engine,
            resolver: None,
            state: Mutex::new(State { ledger: Ledger::open(false)?, ..State::default() }),
        }))
    }

    pub fn for_host(engine: Arc<Engine>, policies: PathBuf, resolver: Option<SocketAddr>) -> Result<Arc<Self>> {
        let state = State { folder: Some(Folder::new(policies)?), ledger: Ledger::open(true)?, ..State::default() };
        let service = Arc::new(Self { engine, resolver, state: Mutex::new(state) });
        service.reload()?.problems.iter().for_each(|problem| tracing::error!("{problem}"));
        Ok(service)
    }

    pub fn handle(&self, request: Request) -> Result<serde_json::Value> {
        fn reply(result: Result<impl Serialize>) -> Result<serde_json::Value> {
            serde_json::to_value(result?).map_err(|error| error.to_string())
        }
        match request {
            Request::Run(spec) => reply(self.run(*spec)),
            Request::End { id, status } => {
                let guard = self.engine.guard(id).filter(|guard| guard.origin == Origin::Run);
                reply(
                    guard
                        .map(|guard| self.engine.end(&guard, Ending::Exited(status)))
                        .ok_or_else(|| "the daemon no longer knows this run".into()),
                )
            }
            Request::Attach(attachment) => reply(self.attach(*attachment)),
            Request::Detach { cgroup } => reply(self.detach(&cgroup)),
            Request::Inspects { agent } => {
                reply(self.state.lock().folder()?.get(&agent).map(|entry| entry.contract.needs_gateway()))
            }
            Request::HasLsm => reply(Ok(self.engine.kernel.has_lsm_hooks())),
            Request::Reload => reply(self.reload()),
            Request::Status => reply(Ok(self.status())),
            Request::Amend(change) => reply(self.amend(change)),
        }
    }

    pub fn run(&self, mut spec: Spec) -> Result<Guarded> {
        spec.origin = Origin::Run;
        spec.resolver.server = spec.resolver.server.or(self.resolver);
        // Parsed before the lock is taken, and held so that the engine finds it.
        let contract = self.engine.contract(spec.bundle.clone())?;
        let state = self.state.lock();
        let amendments = state.ledger.amendments(&contract.agent, &spec.run_id);
        self.guarded(&state, &*self.engine.add(spec, amendments)?, Vec::new())
    }

    /// Reads the folder again and brings every guard up to date, each in one step.
    pub fn reload(&self) -> Result<Reloaded> {
        let state = &mut *self.state.lock();
        let folder = state.folder.as_mut().ok_or(NO_FOLDER)?;
        folder.reload(&self.engine)?;
        let mut reloaded = Reloaded { contracts: folder.agents().len(), ..Reloaded::default() };
        for guard in self.engine.guards() {
            let bundle = state.folder()?.bundle_for(&guard);
            let changed = guard
                .change(&self.engine, bundle, state.amendments(&guard), "reloaded")
                .and_then(|changed| guard.repair(&self.engine).map(|()| changed));
            match changed {
                Ok(changed) => reloaded.changed_guards += usize::from(changed),
                // Its workload has just ended, and the guard is about to.
                Err(_) if !guard.cgroup().exists() => {}
                Err(error) => {
                    reloaded.problems.push(format!("run {} keeps its last contract: {error}", guard.run_id()))
                }
            }
        }
        self.engine.flush();
        state.patterns.forget_failures();
        self.follow_patterns(state, None);
        reloaded.problems.extend(state.problems(&self.engine));
        crate::sys::memory::release();
        Ok(reloaded)
    }

    fn guarded(&self, state: &State, guard: &Guard, warnings: Vec<String>) -> Result<Guarded> {
        let folder = state.folder.iter();
        Ok(Guarded {
            id: guard.id,
            run_id: guard.run_id().into(),
            certificate: guard.certificate()?,
            has_lsm: self.engine.kernel.has_lsm_hooks(),
            protect: folder.clone().map(|folder| folder.dir.clone()).collect(),
            hide: folder.flat_map(Folder::secrets).chain(std::path::absolute(self.engine.log.path())).collect(),
            warnings,
        })
    }

    fn host_resolver(&self) -> Source {
        Source::host(self.resolver)
    }
}

const NO_FOLDER: &str = "this takes the daemon";

impl State {
    fn folder(&self) -> Result<&Folder> {
        self.folder.as_ref().ok_or_else(|| NO_FOLDER.into())
    }

    fn amendments(&self, guard: &Guard) -> crate::guard::Amendments {
        let mut amendments = self.ledger.amendments(guard.agent(), guard.run_id());
        amendments.revoked |= self.patterns.is_contested(guard);
        amendments
    }

    fn problems(&self, engine: &Engine) -> Vec<String> {
        self.folder.iter().flat_map(|folder| folder.problems(engine)).chain(self.patterns.problems()).collect()
    }
}
