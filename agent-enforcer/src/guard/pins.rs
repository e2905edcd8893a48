//! Opens the addresses that a guard's names resolve to.

use std::{io, net::IpAddr, os::fd::OwnedFd, time::Duration};

use agent_enforcer_common::{Addr, GuardId};
use foldhash::HashSet;
use rustix::net::SocketType;
use smallvec::SmallVec;

use super::{
    book::{self, Book, Changes, PERMANENT},
    rules::{Rules, State},
};
use crate::{
    contract::{HostName, Mode},
    policy::Policy,
    resolver::{self, Busy, Steward},
    sys::clock,
};

/// Longer than anything but a switch of rules holds a guard's state.
const PATIENCE: Duration = Duration::from_micros(50);

impl Steward for Rules {
    fn pin(&self, name: &HostName, addresses: &[IpAddr], ttl: u32) -> Result<Result<(), String>, Busy> {
        Ok(self.write_pins(&mut *self.state.try_lock_for(PATIENCE).ok_or(Busy)?, name, addresses, ttl))
    }

    fn pinned(&self, name: &HostName) -> Result<Vec<IpAddr>, Busy> {
        let state = self.state.try_lock_for(PATIENCE).ok_or(Busy)?;
        Ok(state.book.fresh(name, clock::boot_secs()).into_iter().map(Into::into).collect())
    }

    fn socket(&self, peer: IpAddr, kind: SocketType) -> io::Result<OwnedFd> {
        self.netns.read().within(|| resolver::new_socket(peer, kind))
    }
}

impl Rules {
    fn write_pins(&self, state: &mut State, name: &HostName, addresses: &[IpAddr], ttl: u32) -> Result<(), String> {
        if state.config.guard == GuardId::NONE {
            return Err("the guard has ended".into());
        }
        let id = state.book.id(name);
        let mut addrs: SmallVec<[_; 8]> = addresses.iter().map(|&address| Addr::from(address).judged()).collect();
        addrs.sort_unstable();
        addrs.dedup();
        if state.book.count() + addrs.iter().filter(|&&addr| state.book.until_of(id, addr).is_none()).count()
            > self.max_pins
        {
            state.pressed = true;
            return Err(format!("the guard holds its limit of {} pins; see --max-pins", self.max_pins));
        }
        let mut changes = Changes::default();
        let news: SmallVec<[_; 4]> = state.with_terms(&self.meters, |book, terms| {
            let until = book::until(terms.boot_secs, ttl);
            addrs
                .into_iter()
                .filter_map(|addr| Some((name, addr, book.extend(id, name, addr, until, terms, &mut changes)?)))
                .collect()
        });
        state.file.append(news.iter().copied(), &state.book);
        let written =
            self.kernel.pins.insert_all(changes.write).and_then(|()| self.kernel.pins.remove_all(&changes.delete));
        written.map_err(|error| {
            // Marked as lapsed, they are written again at the next query.
            news.into_iter().for_each(|(name, addr, _)| state.book.set(id, name, addr, 0));
            state.pressed = true;
            format!("the kernel has no room for more pins: {error}")
        })
    }
}

/// Pins the granted names of a hosts file, whose clients never ask DNS. Returns whether the book changed.
pub(super) fn pin_hosts(book: &mut Book, hosts: &[(HostName, IpAddr)], policy: &Policy) -> bool {
    let (contract, world) = (&*policy.contract, policy.world());
    let is_wanted = |(name, address): &&(HostName, IpAddr)| {
        contract
            .openings(name, *address, world)
            .is_ok_and(|openings| !openings.is_empty() || contract.mode == Mode::Audit)
    };
    let wanted: HashSet<_> = hosts
        .iter()
        .filter(is_wanted)
        .map(|(name, address)| (name, Addr::from(crate::contract::judged(*address))))
        .collect();
    let permanent = || book.pins().filter(|&(_, _, until)| until == PERMANENT);
    if permanent().count() == wanted.len() && permanent().all(|(name, addr, _)| wanted.contains(&(name, addr))) {
        return false;
    }
    book.lapse_permanent(clock::boot_secs());
    wanted.into_iter().for_each(|(name, addr)| book.set(book.id(name), name, addr, PERMANENT));
    true
}
