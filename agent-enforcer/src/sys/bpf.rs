//! The `bpf` system call.

use std::{
    io,
    os::fd::{AsFd, AsRawFd},
};

/// Two 32-bit fields of `union bpf_attr` share a word.
pub(super) fn pair(first: u32, second: u32) -> u64 {
    bytemuck::cast([first, second])
}

pub(super) fn halves(word: u64) -> [u32; 2] {
    bytemuck::cast(word)
}

pub(super) fn number(fd: &impl AsFd) -> u32 {
    fd.as_fd().as_raw_fd() as u32
}

/// `attr` is the start of `union bpf_attr`; the kernel takes the rest for zeros.
///
/// # Safety
/// Every address in `attr` must be valid for what `command` reads and writes through it,
/// and `attr` must reach to the last field that `command` writes.
pub(super) unsafe fn bpf(command: i32, attr: &mut [u64]) -> io::Result<i64> {
    // SAFETY: `attr` has the size given; the caller vouches for its contents.
    super::check(unsafe { libc::syscall(libc::SYS_bpf, command, attr.as_mut_ptr(), size_of_val(attr)) })
}
