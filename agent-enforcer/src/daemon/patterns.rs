//! `cgroups` patterns: guards for cgroups as they appear.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem::MaybeUninit,
    os::{fd::OwnedFd, unix::fs::DirEntryExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    fs::inotify,
};

use super::{Service, State};
use crate::{
    control::Attachment,
    guard::{Ending, Guard, Origin},
    kernel::cgroup::{self, Cgroup},
    text::wildcard_matches,
};

const ROUND: Timespec = Timespec { tv_sec: 0, tv_nsec: 500_000_000 };

/// By cgroup id, so that a cgroup which is made again starts afresh.
#[derive(Default)]
pub(super) struct Findings {
    contested: BTreeMap<u64, String>,
    failed: BTreeMap<u64, String>,
    /// Detached by hand.
    released: BTreeSet<u64>,
}

impl Findings {
    /// Such a guard denies everything until only one contract claims it.
    pub fn is_contested(&self, guard: &Guard) -> bool {
        guard.origin == Origin::Pattern && self.contested.contains_key(&guard.cgroup().id())
    }

    pub fn release(&mut self, cgroup: &Cgroup) {
        self.released.insert(cgroup.id());
    }

    pub fn forget_failures(&mut self) {
        self.failed.clear();
    }

    pub fn problems(&self) -> impl Iterator<Item = String> {
        self.contested.values().chain(self.failed.values()).cloned()
    }
}

impl Service {
    /// Starts a thread for the service's own upkeep. `alive` is called each round.
    pub fn watch(self: Arc<Self>, alive: impl Fn(&Self) + Send + 'static) -> std::io::Result<()> {
        let watcher = inotify::init(inotify::CreateFlags::CLOEXEC | inotify::CreateFlags::NONBLOCK)?;
        std::thread::Builder::new().name("patterns".into()).spawn(move || self.keep_watching(watcher, alive)).map(drop)
    }

    fn keep_watching(self: Arc<Self>, watcher: OwnedFd, alive: impl Fn(&Self)) -> ! {
        loop {
            {
                let state = &mut *self.state.lock();
                self.follow_patterns(state, Some(&watcher));
                self.prune_ledger(state);
                self.prune_trust();
            }
            self.rehome();
            alive(&self);
            // An interrupted wait is only an early one.
            let _ = poll(&mut [PollFd::new(&watcher, PollFlags::IN)], Some(&ROUND));
            while rustix::io::read(&watcher, &mut [MaybeUninit::uninit(); 4096]).is_ok() {}
        }
    }

    pub(super) fn follow_patterns(&self, state: &mut State, watcher: Option<&OwnedFd>) {
        let (Some(folder), Ok(root)) = (&state.folder, cgroup::root()) else { return };
        let patterns: Vec<_> = folder
            .entries()
            .flat_map(|entry| {
                entry.contract.cgroups.iter().map(|pattern| (&*entry.contract.agent, pattern.split('/').collect()))
            })
            .collect();
        let mut claims = BTreeMap::new();
        scan(root, &patterns, watcher, &mut claims);
        let guards: BTreeMap<_, _> =
            self.engine.guards().into_iter().map(|guard| (guard.cgroup().id(), guard)).collect();
        let Findings { failed, released, contested } = &mut state.patterns;
        failed.retain(|id, _| claims.contains_key(id));
        released.retain(|id| claims.contains_key(id));
        let were_contested = std::mem::take(contested);
        for (id, (path, agents)) in claims {
            if state.patterns.released.contains(&id) || state.patterns.failed.contains_key(&id) {
                continue;
            }
            let mut guard = guards.get(&id).cloned();
            let mut rivals = agents.clone();
            rivals.extend(
                guard.iter().filter(|guard| guard.origin != Origin::Pattern).map(|guard| guard.agent().to_owned()),
            );
            if rivals.len() > 1 {
                let outcome = if guard.as_ref().is_none_or(|guard| guard.origin == Origin::Pattern) {
                    "it is denied everything meanwhile"
                } else {
                    "it keeps the one that it was attached with"
                };
                let problem = format!(
                    "two contracts on one cgroup are an error: {} is claimed by {rivals:?}; {outcome}",
                    path.strip_prefix(root).unwrap_or(&path).display()
                );
                if !were_contested.contains_key(&id) {
                    tracing::error!("{problem}");
                }
                state.patterns.contested.insert(id, problem);
            } else if let Some(outdated) = guard.take_if(|guard| !agents.contains(guard.agent())) {
                self.engine.end(&outdated, Ending::Replaced);
            }
            if let (None, Some(agent)) = (guard, agents.into_iter().next()) {
                self.pick_up(state, id, path, agent);
            }
        }
        if !were_contested.keys().eq(state.patterns.contested.keys()) {
            let why = "the number of contracts that claim the cgroup changed";
            self.apply(state, &self.engine.guards(), why).unwrap_or_else(|error| tracing::error!("{error}"));
        }
    }

    fn pick_up(&self, state: &mut State, id: u64, path: PathBuf, agent: String) {
        let Some(cgroup) = Cgroup::open(&path).ok().filter(|cgroup| cgroup.id() == id) else { return };
        // Nobody is there to answer a refusal, and some guard is better than none.
        let attachment = Attachment {
            agent,
            cgroup: path,
            run_id: None,
            origin: Origin::Pattern,
            container: None,
            share_sockets: Vec::new(),
            force: true,
        };
        match self.raise(state, &cgroup, attachment) {
            Ok((_, warnings)) => warnings.iter().for_each(|warning| tracing::warn!("{cgroup}: {warning}")),
            Err(_) if !cgroup.exists() => {}
            Err(error) => {
                tracing::error!("{error}");
                state.patterns.failed.insert(id, error);
            }
        }
    }
}

type Pattern<'a> = (&'a str, Vec<&'a str>);

/// Finds the cgroups below `dir` that `patterns` match, with the agents that claim each.
fn scan(
    dir: &Path,
    patterns: &[Pattern<'_>],
    watcher: Option<&OwnedFd>,
    claims: &mut BTreeMap<u64, (PathBuf, BTreeSet<String>)>,
) {
    if patterns.is_empty() {
        return;
    }
    // Watched before it is listed, so that no cgroup falls in between. Without the watch, the next round finds it.
    let _ = watcher.map(|watcher| inotify::add_watch(watcher, dir, inotify::WatchFlags::CREATE));
    for entry in std::fs::read_dir(dir)
        .into_iter()
        .flatten()
        .flatten()
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
    {
        let name = entry.file_name();
        let name = name.to_string_lossy();
        let mut deeper = Vec::new();
        for (agent, parts) in patterns.iter().filter(|(_, parts)| {
            !name.starts_with(crate::guard::RUN_CGROUP_PREFIX) && wildcard_matches(parts[0], &name)
        }) {
            match &parts[1..] {
                [] => claims
                    .entry(entry.ino())
                    .or_insert_with(|| (entry.path(), BTreeSet::new()))
                    .1
                    .extend([(*agent).to_owned()]),
                rest => deeper.push((*agent, rest.to_vec())),
            }
        }
        scan(&entry.path(), &deeper, watcher, claims);
    }
}
