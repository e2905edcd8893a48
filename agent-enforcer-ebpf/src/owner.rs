//! Who would receive a packet on loopback.

use core::ffi::c_void;

use agent_enforcer_common::{Config, Endpoint, Role, protocol};
use aya_ebpf::{
    bindings::BPF_F_CURRENT_NETNS,
    helpers::{bpf_sk_lookup_tcp, bpf_sk_lookup_udp, bpf_sk_release},
};

use crate::maps::SOCKETS;

#[derive(Clone, Copy, PartialEq)]
#[repr(u32)]
pub enum Owner {
    Nobody,
    Workload,
    /// This guard's resolver and gateway.
    Service,
    /// Another guard's, which no grant opens.
    OtherService,
    Stranger,
}

/// Finds the socket that a packet from `from` to `to` would reach.
#[inline(always)]
pub fn owner(ctx: *mut c_void, config: &Config, from: &Endpoint, to: &Endpoint) -> Owner {
    if to.addr.is_v4() { look_up::<3>(ctx, config, from, to) } else { look_up::<9>(ctx, config, from, to) }
}

/// One function for each size of tuple, since older verifiers lose track of a size that is a variable.
#[inline(never)]
fn look_up<const WORDS: usize>(ctx: *mut c_void, config: &Config, from: &Endpoint, to: &Endpoint) -> Owner {
    let mut tuple = [u32::from_ne_bytes(bytemuck::cast([from.port.to_be(), to.port.to_be()])); WORDS];
    for at in 0..WORDS / 2 {
        (tuple[at], tuple[WORDS / 2 + at]) = (from.addr.0[4 - WORDS / 2 + at], to.addr.0[4 - WORDS / 2 + at]);
    }
    let (size, netns) = (size_of_val(&tuple) as u32, BPF_F_CURRENT_NETNS as u64);
    // SAFETY: `tuple` has the layout of `bpf_sock_tuple`, and the socket is released below.
    let sk = unsafe {
        if to.protocol == protocol::TCP {
            bpf_sk_lookup_tcp(ctx, tuple.as_mut_ptr().cast(), size, netns, 0)
        } else {
            bpf_sk_lookup_udp(ctx, tuple.as_mut_ptr().cast(), size, netns, 0)
        }
    };
    if sk.is_null() {
        return Owner::Nobody;
    }
    let owner = match SOCKETS.get(sk).map(|socket| (socket.guard == config.guard, socket.role == Role::Service)) {
        Some((true, false)) => Owner::Workload,
        Some((true, true)) => Owner::Service,
        Some((false, true)) => Owner::OtherService,
        Some((false, false)) | None => Owner::Stranger,
    };
    // SAFETY: the look-up took this reference.
    unsafe { bpf_sk_release(sk.cast()) };
    owner
}

/// Finds the listener at `to`, whatever the source.
#[inline(always)]
pub fn listener(ctx: *mut c_void, config: &Config, to: &Endpoint) -> Owner {
    owner(ctx, config, &Endpoint::new(to.addr.loopback(), 0, to.protocol), to)
}
