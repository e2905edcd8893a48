//! Takes the programs through the kernel's verifier.

use std::{
    io,
    os::fd::BorrowedFd,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use aya_obj::Object;

use super::{
    Doing, Result,
    hooks::{HOOKS, Hook, Program},
    lsm,
};
use crate::sys::program::{self, Code};

/// More would only wait for the largest program.
const MAX_THREADS: usize = 4;

/// The verifier takes most of the start-up time, so programs load side by side, the largest first.
/// Those of the security module come all or none.
pub(super) fn all(object: &Object, types: BorrowedFd<'_>) -> Result<Vec<Program>> {
    let (next, targets) = (AtomicUsize::new(0), std::sync::LazyLock::new(lsm::Targets::find));
    let load = |hook: &'static Hook| {
        let function = &object.functions[&object.programs[hook.name].function_key()];
        let Some(target) = hook.lsm.map_or(Some(0), |name| targets.as_ref()?.id_of(name)) else { return Ok(None) };
        let code = Code { name: hook.name, program_type: hook.program_type, kind: hook.kind, target, function, types };
        match program::load(&code, &object.license) {
            // Some hosts forbid the program type outright, before the verifier runs.
            Err(error) if hook.lsm.is_some() && error.kind() == io::ErrorKind::PermissionDenied => Ok(None),
            fd => Ok(Some(Program { hook, fd: fd.doing(format_args!("load the program {}", hook.name))? })),
        }
    };
    let load_some = || {
        let turns = std::iter::from_fn(|| HOOKS.len().checked_sub(next.fetch_add(1, Relaxed) + 1));
        turns.map(|at| (at, load(&HOOKS[at]))).collect::<Vec<_>>()
    };
    let mut loaded = std::thread::scope(|scope| {
        let helpers: Vec<_> = (1..crate::threads::cores().min(MAX_THREADS)).map(|_| scope.spawn(load_some)).collect();
        load_some().into_iter().chain(helpers.into_iter().flat_map(crate::threads::join)).collect::<Vec<_>>()
    });
    loaded.sort_by_key(|(at, _)| *at);
    let mut programs = loaded.into_iter().filter_map(|(_, program)| program.transpose()).collect::<Result<Vec<_>>>()?;
    if programs.len() < HOOKS.len() {
        programs.retain(|program| program.hook.lsm.is_none());
    }
    Ok(programs)
}
