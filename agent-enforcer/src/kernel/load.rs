//! Loads the embedded object.

use std::{
    os::fd::{AsFd, OwnedFd},
    path::Path,
    sync::Mutex,
};

use aya::{
    Btf, Ebpf, EbpfLoader,
    maps::{Map as AnyMap, MapData},
    programs::Program as AnyProgram,
};

use super::{
    Doing, Error, Kernel, Result, Ring,
    hooks::{self, HOOKS, Hook, Program},
};
use crate::sys::bpf::{Map, Shared};

/// Built by `cargo xtask ebpf`.
static OBJECT: &[u8] = aya::include_bytes_aligned!("programs.o");

/// The tries take memory only for what they hold; guards have limits of their own.
const TRIE_ENTRIES: u32 = 1 << 30;

const MAPS: &[&str] = &[
    "CONFIGS",
    "SOCKETS",
    "HELLOS",
    "UNIX_OWNERS",
    "RANGES",
    "PORTS",
    "PINS",
    "COUNTERS",
    "METERS",
    "FLOWS",
    "TALKS",
    "SHARED",
    "EVENTS",
];

/// Sizes of the maps that take their memory at once.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    guards: u32,
    ring_bytes: u32,
    /// Steered flows, and likewise UDP peers; the least recently used make way.
    flows: u32,
    /// Grants with a byte budget of their own, and likewise shared unix sockets.
    meters: u32,
}

impl Capacity {
    pub const ONE_RUN: Self = Self { guards: 2, ring_bytes: 16 << 20, flows: 16 << 10, meters: 8 << 10 };
    pub const HOST: Self =
        Self { guards: agent_enforcer_common::MAX_GUARDS, ring_bytes: 32 << 20, flows: 128 << 10, meters: 128 << 10 };
}

impl Kernel {
    /// With `pin_dir`, the maps outlive this process, and those already there are taken over.
    pub fn load(capacity: Capacity, pin_dir: Option<&Path>) -> Result<(Self, Ring)> {
        let (ebpf, btf) = std::thread::scope(|scope| {
            let ebpf = scope.spawn(|| create_maps(capacity, pin_dir));
            // On this thread, whose heap the C library can give back afterwards.
            let btf = hooks::has_lsm().then(|| Btf::from_sys_fs().ok()).flatten();
            (crate::threads::join(ebpf), btf)
        });
        let mut ebpf = ebpf?;
        let programs = load_programs(&mut ebpf, btf.as_ref())?;
        let mut take = |name| take_map(&mut ebpf, name);
        let layout = "use the maps; if another version left them, stop its guards and remove its pins";
        let kernel = Self {
            programs,
            configs: Map::new(&take("CONFIGS")).doing(layout)?,
            ranges: Map::new(&take("RANGES")).doing(layout)?,
            ports: Map::new(&take("PORTS")).doing(layout)?,
            pins: Map::new(&take("PINS")).doing(layout)?,
            flows: Map::new(&take("FLOWS")).doing(layout)?,
            shared: Map::new(&take("SHARED")).doing(layout)?,
            sockets: Map::new(&take("SOCKETS")).doing(layout)?,
            counters: Shared::new(&take("COUNTERS")).doing(layout)?,
            meters: Shared::new(&take("METERS")).doing(layout)?,
        };
        Ok((kernel, Ring::new(take("EVENTS"))?))
    }
}

fn create_maps(capacity: Capacity, pin_dir: Option<&Path>) -> Result<Ebpf> {
    let mut loader = EbpfLoader::new();
    // The programs read no kernel structure by name.
    loader.btf(None);
    let Capacity { guards, ring_bytes, flows, meters } = capacity;
    let sizes = [
        ("COUNTERS", guards),
        ("EVENTS", ring_bytes),
        ("FLOWS", flows),
        ("TALKS", flows),
        ("METERS", meters),
        ("SHARED", meters),
    ];
    for (name, entries) in sizes.into_iter().chain(["RANGES", "PORTS", "PINS"].map(|name| (name, TRIE_ENTRIES))) {
        loader.map_max_entries(name, entries);
    }
    for (dir, name) in pin_dir.into_iter().flat_map(|dir| MAPS.iter().map(move |name| (dir, name))) {
        loader.map_pin_path(name, dir.join(name));
    }
    loader
        .load(OBJECT)
        .doing("create the eBPF maps, which takes root and Linux 6.1 or later (`agent-enforcer doctor` says more)")
}

/// The verifier takes most of the start-up time, so programs load side by side, the largest first.
fn load_programs(ebpf: &mut Ebpf, btf: Option<&Btf>) -> Result<Vec<Program>> {
    let mut work: Vec<_> = ebpf
        .programs_mut()
        .filter_map(|(name, program)| Some((HOOKS.iter().position(|hook| hook.name == name)?, program)))
        .collect();
    work.sort_by_key(|(at, _)| *at);
    let work = Mutex::new(work);
    let load_some = || {
        let next = || work.lock().ok()?.pop();
        std::iter::from_fn(next).map(|(at, program)| (at, load(&HOOKS[at], program, btf))).collect::<Vec<_>>()
    };
    let mut loaded = std::thread::scope(|scope| {
        let helper = scope.spawn(load_some);
        let mut loaded = load_some();
        loaded.extend(crate::threads::join(helper));
        loaded
    });
    loaded.sort_by_key(|(at, _)| *at);
    let mut programs = Vec::new();
    for (at, result) in loaded {
        programs.extend(result?.map(|fd| Program { hook: &HOOKS[at], fd }));
    }
    if programs.len() < HOOKS.len() {
        programs.retain(|program| program.hook.lsm.is_none());
    }
    Ok(programs)
}

/// `None` for an LSM program on a kernel that does not take them.
fn load(hook: &Hook, program: &mut AnyProgram, btf: Option<&Btf>) -> Result<Option<OwnedFd>> {
    let loaded = match (&mut *program, hook.lsm.zip(btf)) {
        (AnyProgram::CgroupSkb(program), _) => program.load(),
        (AnyProgram::CgroupSockAddr(program), _) => program.load(),
        (AnyProgram::CgroupSock(program), _) => program.load(),
        (AnyProgram::CgroupSockopt(program), _) => program.load(),
        (AnyProgram::SockOps(program), _) => program.load(),
        (AnyProgram::LsmCgroup(program), Some((name, btf))) => match program.load(name, btf) {
            // Some hosts forbid the program type outright, before the verifier runs.
            Err(aya::programs::ProgramError::LoadError { io_error, .. })
                if io_error.raw_os_error() == Some(libc::EPERM) =>
            {
                return Ok(None);
            }
            loaded => loaded,
        },
        (AnyProgram::LsmCgroup(_), None) => return Ok(None),
        _ => return Err(Error::new(format!("load {}", hook.name), "it has an unexpected type")),
    };
    let action = format!("load the program {}", hook.name);
    loaded.doing(&action)?;
    program.fd().doing(&action)?.as_fd().try_clone_to_owned().doing(&action).map(Some)
}

fn take_map(ebpf: &mut Ebpf, name: &str) -> MapData {
    match ebpf.take_map(name) {
        Some(
            AnyMap::Array(map)
            | AnyMap::CgroupStorage(map)
            | AnyMap::HashMap(map)
            | AnyMap::LpmTrie(map)
            | AnyMap::LruHashMap(map)
            | AnyMap::RingBuf(map)
            | AnyMap::SkStorage(map),
        ) => map,
        _ => unreachable!("the embedded object has the map {name}"),
    }
}
