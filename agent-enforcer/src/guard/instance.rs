//! One guard: a contract in force on a cgroup subtree.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use agent_enforcer_common::{Addr, Config, EventKind, GuardId, NameKey, SharedSocket};
use foldhash::HashSet;
use jiff::Timestamp;
use parking_lot::Mutex;

use super::{
    Amendments, Engine, Origin, Spec, Summary,
    book::Book,
    meters::GuardMeters,
    rules::{Rules, State, pin_hosts},
    site::Site,
    store::Saved,
};
use crate::{
    account::{Account, Meters},
    audit::{Journal, Log, Phase, Record},
    contract::{Bundle, Contract},
    gateway::{Authority, Gateway},
    kernel::{self, Doing, Error, cgroup::Cgroup, diag::Diag, netns::Netns},
    policy::Policy,
    resolver::{Resolver, Snapshot, Source},
};

pub struct Guard {
    pub id: GuardId,
    pub origin: Origin,
    pub started: Timestamp,
    pub account: Arc<Account>,
    pub(super) rules: Arc<Rules>,
    authority: Arc<Authority>,
    /// Held through every change, which puts changes in order.
    pub(super) setup: Mutex<Setup>,
    /// Some open socket may have to be destroyed.
    pub(super) needs_cut: AtomicBool,
    /// Traffic was steered and found no listener.
    pub(super) unserved: AtomicBool,
}

pub(super) struct Setup {
    pub spec: Spec,
    pub amendments: Amendments,
    /// Absent once the guard has ended.
    pub site: Option<Site>,
    /// The settings whose hosts file is pinned.
    pub settings: Option<Arc<Snapshot>>,
    pub since: Timestamp,
    pub lost_seen: u64,
    pub summary: Option<Summary>,
    shared: HashSet<SharedSocket>,
}

/// What a guard is made from, whether it is new or adopted.
pub(super) struct Parts {
    pub config: Config,
    pub cgroup: Cgroup,
    pub netns: Netns,
    pub spec: Spec,
    pub amendments: Amendments,
    pub policy: Policy,
    pub logs: Vec<Arc<Log>>,
    pub started: Timestamp,
    pub meters: std::collections::BTreeMap<String, u32>,
    pub authority: Authority,
}

pub(super) fn new_config(guard: GuardId, spec: &Spec, is_alone: bool) -> kernel::Result<Config> {
    let key = crate::sys::random::<16>().doing("make a key")?;
    let flags =
        if spec.unix_sockets.is_some() { Config::OWN_UNIX_ONLY } else { 0 } | if is_alone { Config::ALONE } else { 0 };
    let upstream_port = spec.resolver.server.map_or(53, |server| server.port()).into();
    Ok(Config { guard, flags, upstream_port, name_key: NameKey(bytemuck::cast(key)), epoch: kernel::boot_ns(), ..Config::default() })
}

impl Guard {
    /// Nothing is written to the kernel yet.
    pub(super) fn assemble(engine: &Engine, parts: Parts) -> Self {
        let Parts { config, cgroup, netns, spec, amendments, policy, logs, started, meters, authority } = parts;
        let id = config.guard;
        let meters = Arc::new(GuardMeters::new(engine.kernel.clone(), engine.taken.clone(), id, meters));
        let journal = Journal::new(&policy.contract.agent, &spec.run_id, logs, engine.observer.clone());
        let account = Arc::new(Account::new(policy, journal, meters.clone()));
        let state = Mutex::new(State::new(config, account.policy(), engine.store.pin_file(id)));
        let rules = Arc::new(Rules {
            kernel: engine.kernel.clone(),
            cgroup,
            meters,
            netns: Arc::new(netns).into(),
            max_pins: spec.max_pins.unwrap_or(engine.max_pins),
            state,
        });
        let origin = spec.origin;
        let setup = Mutex::new(Setup {
            spec,
            amendments,
            site: None,
            settings: None,
            since: started,
            lost_seen: 0,
            summary: None,
            shared: HashSet::default(),
        });
        Self {
            id,
            origin,
            started,
            account,
            rules,
            authority: Arc::new(authority),
            setup,
            needs_cut: false.into(),
            unserved: false.into(),
        }
    }

    pub fn agent(&self) -> &str {
        &self.account.journal.agent
    }

    pub fn run_id(&self) -> &str {
        &self.account.journal.run_id
    }

    pub fn cgroup(&self) -> &Cgroup {
        &self.rules.cgroup
    }

    pub fn netns(&self) -> Arc<Netns> {
        self.rules.netns.read().clone()
    }

    /// The contract as it was given, without amendments.
    pub fn bundle(&self) -> Bundle {
        self.setup.lock().spec.bundle.clone()
    }

    /// Pins held, the most that may be, and other entries in the tries.
    pub fn map_use(&self) -> (usize, usize, usize) {
        let state = self.rules.state.lock();
        (state.book.count(), self.rules.max_pins, state.entries())
    }

    pub fn next_expiry(&self) -> Option<Timestamp> {
        self.rules.state.lock().next_expiry
    }

    pub fn window(&self) -> u64 {
        self.rules.meters.window()
    }

    /// Whether steered traffic has found no listener since the last call.
    pub fn take_unserved(&self) -> bool {
        self.unserved.swap(false, Relaxed)
    }

    /// The certificate that the workload must trust, if its contract has any use for the gateway.
    pub fn certificate(&self) -> kernel::Result<Option<String>> {
        let made =
            self.account.policy().contract.needs_gateway().then(|| self.authority.certificate().map(str::to_owned));
        made.transpose().map_err(|error| Error::new("make a certificate authority", error.to_string()))
    }

    /// Puts another contract, or other amendments, in force in one step. `why` goes to the log.
    pub fn change(
        &self,
        engine: &Engine,
        bundle: Option<Bundle>,
        amendments: Amendments,
        why: &str,
    ) -> kernel::Result<bool> {
        let setup = &mut *self.setup.lock();
        let bundle = bundle.unwrap_or_else(|| setup.spec.bundle.clone());
        if setup.site.is_none() || (&bundle, &amendments) == (&setup.spec.bundle, &setup.amendments) {
            return Ok(false);
        }
        let contract = engine.contract(amendments.apply(&bundle))?;
        let before =
            (std::mem::replace(&mut setup.spec.bundle, bundle), std::mem::replace(&mut setup.amendments, amendments));
        if let Err(error) = self.install(
            engine,
            setup,
            contract.clone(),
            |_| false,
            |config| engine.kernel.configure(self.cgroup(), config),
        ) {
            (setup.spec.bundle, setup.amendments) = before;
            return Err(error);
        }
        self.account.journal.announce_contract(contract, Some(why.into()));
        Ok(true)
    }

    /// Attaches again any hook that something else has taken off.
    pub fn repair(&self, engine: &Engine) -> kernel::Result<()> {
        let setup = self.setup.lock();
        if setup.site.is_none() || !self.cgroup().exists() || engine.kernel.missing(self.cgroup()).1.is_empty() {
            return Ok(());
        }
        let config = self.rules.state.lock().config;
        engine.kernel.attach(self.cgroup(), &config)
    }

    /// Serves the workload in another network namespace, or with other resolver settings.
    pub fn rehome(&self, engine: &Arc<Engine>, netns: Netns, source: Source) -> kernel::Result<()> {
        let setup = &mut *self.setup.lock();
        if setup.site.is_none() {
            return Ok(());
        }
        *self.rules.netns.write() = Arc::new(netns);
        setup.spec.resolver = source;
        let ports = self.open_site(engine, setup)?;
        self.rules.reconfigure(Some(ports))?;
        self.reinstall(engine, setup, |_| false)
    }

    pub(super) fn open_site(
        &self,
        engine: &Arc<Engine>,
        setup: &mut Setup,
    ) -> kernel::Result<agent_enforcer_common::ServicePorts> {
        let resolver = Arc::new(Resolver::new(self.account.clone(), self.rules.clone(), setup.spec.resolver.clone()));
        let gateway = Arc::new(Gateway::new(resolver.clone(), Some(self.authority.clone())));
        let (weak, account) = (Arc::downgrade(engine), self.account.clone());
        let settle = Arc::new(move || {
            weak.upgrade().inspect(|engine| engine.drain_ring());
            // A log that is behind is the engine's to report.
            let _ = account.flush();
        });
        Ok(setup.site.insert(Site::open(&self.rules, resolver, gateway, settle, &engine.runtime)?).ports)
    }

    /// Writes the same contract as a new generation, after `edit` has changed the book.
    pub(super) fn reinstall(
        &self,
        engine: &Engine,
        setup: &mut Setup,
        edit: impl FnOnce(&mut Book) -> bool,
    ) -> kernel::Result<()> {
        self.install(engine, setup, self.account.policy().contract.clone(), edit, |config| {
            engine.kernel.configure(self.cgroup(), config)
        })
    }

    pub(super) fn install(
        &self,
        engine: &Engine,
        setup: &mut Setup,
        contract: Arc<Contract>,
        edit: impl FnOnce(&mut Book) -> bool,
        flip: impl FnOnce(&Config) -> kernel::Result<()>,
    ) -> kernel::Result<()> {
        let policy = Policy {
            contract,
            own: engine.own_addresses(),
            revoked: setup.amendments.revoked,
            generation: engine.kernel.next_generation(),
        };
        if policy.contract.needs_gateway() {
            self.authority
                .certificate()
                .map_err(|error| Error::new("make a certificate authority", error.to_string()))?;
        }
        let is_first = self.account.policy().generation == 0;
        let prepared = self.rules.prepare(policy, false)?;
        let policy = prepared.policy.clone();
        setup.settings = setup.site.as_ref().map(|site| site.resolver.settings.current());
        setup.since = Timestamp::now();
        let hosts = setup.settings.as_ref().map_or(&[][..], |settings| &settings.hosts);
        self.rules.switch(
            prepared,
            |book| edit(book) | pin_hosts(book, hosts, &policy),
            |config| {
                // Saved first: an engine that dies in between finds that the generations differ, and finishes the change.
                self.save(engine, setup, &policy, config)?;
                flip(config)?;
                self.account.set_policy(policy.clone());
                Ok(())
            },
        )?;
        if !is_first {
            engine.request_cut(self);
        }
        Ok(())
    }

    fn save(&self, engine: &Engine, setup: &Setup, policy: &Policy, config: &Config) -> kernel::Result<()> {
        let saved = || Saved {
            id: self.id,
            cgroup_id: self.cgroup().id(),
            netns_id: self.netns().id(),
            name_key: config.name_key.0,
            started: self.started,
            spec: setup.spec.clone(),
            amendments: setup.amendments.clone(),
            generation: policy.generation,
            since: setup.since,
            own: policy.own.to_vec(),
            meters: self.rules.meters.saved(),
            authority: self.authority.saved().cloned(),
        };
        engine.store.save(self.id, saved).doing("save the guard's state")
    }

    /// Lets the workload reach the unix sockets that are now bound to its shared paths.
    pub(super) fn share_sockets(&self, engine: &Engine, setup: &mut Setup) -> kernel::Result<()> {
        let paths = setup.spec.unix_sockets.iter().flatten().filter(|_| engine.kernel.has_lsm_hooks());
        let files: Vec<_> = paths.filter_map(|path| std::fs::metadata(path).ok()).collect();
        let mut wanted = HashSet::default();
        if !files.is_empty() {
            let sockets =
                Netns::own().and_then(|netns| Diag::open(&netns)?.unix_sockets()).doing("list unix sockets")?;
            let shared = sockets.iter().filter(|socket| files.iter().any(|file| socket.is_bound_to(file)));
            wanted.extend(shared.map(|socket| SharedSocket { cookie: socket.cookie, guard: self.id, pad: 0 }));
        }
        wanted
            .difference(&setup.shared)
            .try_for_each(|key| engine.kernel.shared.insert(key, &0))
            .doing("share a unix socket")?;
        setup
            .shared
            .difference(&wanted)
            .try_for_each(|key| engine.kernel.shared.remove(key))
            .doing("stop sharing a unix socket")?;
        setup.shared = wanted;
        Ok(())
    }

    pub(super) fn announce_start(&self, spec: &Spec) {
        let start = Record {
            phase: Some(Phase::Start),
            cgroup: Some(self.cgroup().to_string()),
            process: spec.program.as_deref().map(Into::into),
            detail: spec.detail.clone(),
            ..Record::new(EventKind::Run, self.started)
        };
        self.account.journal.announce(start);
        self.account.journal.announce_contract(self.account.policy().contract.clone(), None);
    }

    pub(super) fn addresses_in_use(&self, engine: &Engine) -> std::io::Result<HashSet<Addr>> {
        let diag = Diag::open(&self.netns())?;
        let sockets = [
            diag.sockets(&engine.kernel, libc::IPPROTO_TCP as u8)?,
            diag.sockets(&engine.kernel, libc::IPPROTO_UDP as u8)?,
        ];
        Ok(sockets
            .iter()
            .flatten()
            .filter(|socket| socket.state.guard == self.id)
            .map(|socket| socket.state.peer.addr.judged())
            .collect())
    }
}
