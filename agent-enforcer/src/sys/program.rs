//! Loads programs, and attaches them for as long as their cgroup lasts.

use std::{
    ffi::CStr,
    io,
    os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd},
};

use bytemuck::Zeroable;

use super::bpf::{bpf, halves, number, pair};

const PROG_LOAD: i32 = 5;
const PROG_ATTACH: i32 = 8;
const PROG_DETACH: i32 = 9;
const PROG_GET_FD_BY_ID: i32 = 13;
const OBJ_GET_INFO_BY_FD: i32 = 15;
const PROG_QUERY: i32 = 16;
const BTF_LOAD: i32 = 18;

const F_ALLOW_MULTI: u32 = 2;
const F_REPLACE: u32 = 4;

/// Before Linux 6.4 the verifier keeps the start of a log that does not fit, and the cause is at the end.
const LOG_BYTES: usize = 16 << 20;
const LOG_LINES_SHOWN: usize = 12;

pub struct Code<'a> {
    /// At most 15 bytes are kept.
    pub name: &'a str,
    pub program_type: u32,
    /// The attach type.
    pub kind: u32,
    /// For an LSM program, the id of its hook among the kernel's types.
    pub target: u32,
    pub function: &'a aya_obj::Function,
    /// From `load_types`.
    pub types: BorrowedFd<'a>,
}

pub fn load_types(btf: &[u8]) -> io::Result<OwnedFd> {
    // SAFETY: the buffer has the size given, and the command returns a new descriptor.
    unsafe { open(BTF_LOAD, &mut [btf.as_ptr() as u64, 0, pair(btf.len() as u32, 0), 0]) }
}

/// If the verifier refuses, the error ends with its last words. Only `EPERM` keeps its kind.
pub fn load(code: &Code<'_>, licence: &CStr) -> io::Result<OwnedFd> {
    let function = code.function;
    let (functions, lines) = (function.func_info.func_info_bytes(), function.line_info.line_info_bytes());
    let mut name = [0_u64; 2];
    bytemuck::bytes_of_mut(&mut name)[..15].iter_mut().zip(code.name.bytes()).for_each(|(to, from)| *to = from);
    let try_with = |log: &mut [u8]| {
        let mut attr = [
            pair(code.program_type, function.instructions.len() as u32),
            function.instructions.as_ptr() as u64,
            licence.as_ptr() as u64,
            pair((!log.is_empty()).into(), log.len() as u32),
            if log.is_empty() { 0 } else { log.as_mut_ptr() as u64 },
            0,
            name[0],
            name[1],
            pair(0, code.kind),
            pair(number(&code.types), function.func_info_rec_size as u32),
            functions.as_ptr() as u64,
            pair(function.func_info.len() as u32, function.line_info_rec_size as u32),
            lines.as_ptr() as u64,
            pair(function.line_info.len() as u32, code.target),
        ];
        // SAFETY: each buffer has the size given with it, and the command returns a new descriptor.
        unsafe { open(PROG_LOAD, &mut attr) }
    };
    // The verifier gives up when a signal is pending.
    let is_interrupted =
        |tried: &io::Result<_>| tried.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
    let error = match std::iter::repeat_with(|| try_with(&mut [])).take(5).find(|tried| !is_interrupted(tried)) {
        Some(Err(error)) if error.raw_os_error() != Some(libc::EPERM) => error,
        tried => return tried.unwrap_or(Err(io::ErrorKind::Interrupted.into())),
    };
    let mut log = vec![0; LOG_BYTES - 1];
    try_with(&mut log).map_err(|_| {
        let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
        let lines: Vec<_> = log.lines().collect();
        io::Error::other(format!("{error}\n{}", lines[lines.len().saturating_sub(LOG_LINES_SHOWN)..].join("\n")))
    })
}

/// # Safety
/// As for [`bpf`], and `command` must return a new descriptor.
unsafe fn open(command: i32, attr: &mut [u64]) -> io::Result<OwnedFd> {
    // SAFETY: the caller vouches for both.
    unsafe { bpf(command, attr).map(|fd| OwnedFd::from_raw_fd(fd as i32)) }
}

/// Attaches beside other programs, or in one step in the place of `old`.
///
/// Unlike a link, this needs no descriptor and no pin to stay: it ends with the cgroup's last socket.
pub fn attach(cgroup: impl AsFd, program: impl AsFd, kind: u32, old: Option<BorrowedFd<'_>>) -> io::Result<()> {
    let flags = F_ALLOW_MULTI | old.map_or(0, |_| F_REPLACE);
    // SAFETY: the command takes no address.
    unsafe {
        bpf(
            PROG_ATTACH,
            &mut [pair(number(&cgroup), number(&program)), pair(kind, flags), pair(old.as_ref().map_or(0, number), 0)],
        )
    }
    .map(drop)
}

pub fn detach(cgroup: impl AsFd, program: impl AsFd, kind: u32) -> io::Result<()> {
    // SAFETY: the command takes no address.
    unsafe { bpf(PROG_DETACH, &mut [pair(number(&cgroup), number(&program)), pair(kind, 0)]) }.map(drop)
}

/// The programs of one attach type on a cgroup, by name; with `inherited`, its ancestors' too.
pub fn attached(cgroup: impl AsFd, kind: u32, inherited: bool) -> io::Result<Vec<(String, OwnedFd)>> {
    let (mut ids, mut flags) = ([0_u32; 256], [0_u32; 256]);
    // A query for LSM programs is invalid without room for their flags, and one for inherited programs is invalid with it.
    let flags = if inherited { 0 } else { flags.as_mut_ptr() as u64 };
    let mut attr = [
        pair(number(&cgroup), kind),
        pair(inherited.into(), 0),
        ids.as_mut_ptr() as u64,
        pair(ids.len() as u32, 0),
        flags,
        // Newer kernels write a revision into the eighth word.
        0,
        0,
        0,
    ];
    // SAFETY: each array holds as many entries as the count says.
    unsafe { bpf(PROG_QUERY, &mut attr) }?;
    let mut programs = Vec::new();
    for &id in ids.iter().take(halves(attr[3])[0] as usize) {
        // SAFETY: the command takes no address, and returns a new descriptor.
        let fd = match unsafe { open(PROG_GET_FD_BY_ID, &mut [pair(id, 0)]) } {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            fd => fd?,
        };
        // `struct bpf_prog_info`, up to and with its name.
        let mut info = <[u64; 10]>::zeroed();
        // SAFETY: the buffer has the size given, and its zeros ask for no further array.
        unsafe {
            bpf(OBJ_GET_INFO_BY_FD, &mut [pair(number(&fd), size_of_val(&info) as u32), info.as_mut_ptr() as u64])
        }?;
        let name = bytemuck::cast_slice::<_, u8>(&info[8..]).split(|&byte| byte == 0).next().unwrap_or_default();
        programs.push((String::from_utf8_lossy(name).into_owned(), fd));
    }
    Ok(programs)
}
