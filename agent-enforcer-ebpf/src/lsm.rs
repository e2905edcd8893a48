//! What the cgroup socket hooks do not see: other address families, and unix sockets.

use core::ffi::c_void;

use agent_enforcer_common::{Addr, Config, Endpoint, Reason, SharedSocket, protocol};
use aya_ebpf::{helpers::bpf_get_socket_cookie, macros::lsm_cgroup, programs::LsmContext};

use crate::{
    DROP, PASS,
    maps::{self, SHARED, UNIX_OWNERS},
    report::report_call,
};

const AF_UNIX: i32 = 1;
const AF_INET: i32 = 2;
const AF_INET6: i32 = 10;
const AF_NETLINK: i32 = 16;
const AF_ALG: i32 = 38;
const SOCK_PACKET: i32 = 10;

#[lsm_cgroup(hook = "socket_create")]
fn ae_family(ctx: LsmContext) -> i32 {
    let (family, kind): (i32, i32) = (ctx.arg(0), ctx.arg(1));
    // The kernel turns an IPv4 socket of type `SOCK_PACKET` into a packet socket after this hook.
    if matches!(family, AF_UNIX | AF_INET | AF_INET6 | AF_NETLINK | AF_ALG) && kind != SOCK_PACKET {
        return PASS;
    }
    if let Some(config) = maps::config() {
        let peer = Endpoint::new(Addr::default(), family as u16, protocol::FAMILY);
        report_call(config, &peer, 0, Reason::ProtocolBlocked);
    }
    DROP
}

#[lsm_cgroup(hook = "socket_post_create")]
fn ae_unix_create(ctx: LsmContext) -> i32 {
    if ctx.arg::<i32>(1) == AF_UNIX
        && let Some(config) = maps::config()
        && let Some(sk) = sk_of(ctx.arg(0))
        && let Some(owner) = UNIX_OWNERS.get_or_create(sk)
    {
        *owner = config.guard;
    }
    PASS
}

#[lsm_cgroup(hook = "unix_stream_connect")]
fn ae_unix_connect(ctx: LsmContext) -> i32 {
    may_reach(Some(ctx.arg(1)))
}

#[lsm_cgroup(hook = "unix_may_send")]
fn ae_unix_send(ctx: LsmContext) -> i32 {
    may_reach(sk_of(ctx.arg(1)))
}

#[inline(always)]
fn may_reach(sk: Option<*const c_void>) -> i32 {
    let (Some(config), Some(sk)) = (maps::config(), sk) else { return DROP };
    if !config.has(Config::OWN_UNIX_ONLY) || UNIX_OWNERS.get(sk).is_some_and(|owner| *owner == config.guard) {
        return PASS;
    }
    // SAFETY: the verifier tracks `sk` as a socket.
    let cookie = unsafe { bpf_get_socket_cookie(sk.cast_mut()) };
    if SHARED.get_ptr(SharedSocket { cookie, guard: config.guard, pad: 0 }).is_some() {
        return PASS;
    }
    report_call(config, &Endpoint::new(Addr::default(), 0, protocol::UNIX), cookie, Reason::ProtocolBlocked);
    DROP
}

/// `socket->sk`, the fourth word of `struct socket` since Linux 5.3. Were it to move, the verifier
/// would refuse the program, since it knows each field's type.
#[inline(always)]
fn sk_of(socket: *const *const c_void) -> Option<*const c_void> {
    // SAFETY: see above.
    let sk = unsafe { socket.add(3).read() };
    (!sk.is_null()).then_some(sk)
}
