//! The end of a guard.

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use agent_enforcer_common::{EventKind, GuardId, Role, Verdict, protocol};
use jiff::Timestamp;

use super::{Engine, Guard, Summary};
use crate::{
    account::Account,
    audit::{Attempt, Phase, Record, Rule, Totals},
    kernel::{self, Kernel, diag::Diag},
};

/// How long data that a process wrote before it ended may take to be delivered.
const LINGER: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The command of `run` has ended, with this status.
    Exited(i32),
    /// The cgroup was removed.
    Vanished,
    /// Another guard is about to take the cgroup. Everything is denied until it does.
    Replaced,
    /// The workload goes on without a guard.
    Detached,
}

impl Engine {
    /// Ends a guard and writes its last records. Ending it again only gives the summary.
    pub fn end(&self, guard: &Arc<Guard>, ending: Ending) -> Summary {
        let mut setup = guard.setup.lock();
        if let Some(site) = setup.site.take() {
            let counters = guard.account.counters();
            // With no event at all there was no connection, and `run -- true` is spared the listing.
            let has_connected = counters.produced.get() + counters.lost.get() > 0;
            let closed = match ending {
                Ending::Detached => {
                    self.account_for_open(guard).and_then(|()| Kernel::detach(guard.cgroup()).map_err(io::Error::other))
                }
                _ if has_connected => self.close_lingering(guard),
                _ => Ok(()),
            };
            closed.unwrap_or_else(|error| tracing::warn!("run {}: {error}", guard.run_id()));
            wait_until(|| ending == Ending::Detached || counters.in_flight.get() == 0);
            drop(site);
            wait_until(|| counters.in_flight.get() == 0);
            guard.rules.shut();
            self.drain_ring();
            self.release(guard, &mut setup);
            let (exit_status, detail) = match ending {
                Ending::Exited(status) => (Some(status), None),
                Ending::Replaced => (None, Some("another guard takes the cgroup")),
                Ending::Vanished => (None, Some("the cgroup was removed")),
                Ending::Detached => (None, Some("detached; the workload goes on unguarded")),
            };
            let (totals, log_error) = self.close_journal(guard.id, &guard.account, exit_status, detail.map(Into::into));
            setup.summary = Some(Summary { totals, denials: guard.account.journal.denials(), log_error });
        }
        setup.summary.clone().unwrap_or_default()
    }

    /// Undoes a guard that never became whole.
    pub(super) fn abandon(&self, guard: &Guard, setup: &mut super::instance::Setup, why: &kernel::Error) {
        setup.site = None;
        // A cgroup that has gone has no hooks left to take off.
        Kernel::detach(guard.cgroup()).unwrap_or_else(|error| tracing::debug!("{error}"));
        self.release(guard, setup);
        self.close_journal(guard.id, &guard.account, None, Some(format!("the guard could not be raised: {why}")));
    }

    fn release(&self, guard: &Guard, setup: &mut super::instance::Setup) {
        self.guards.write().remove(&guard.id);
        guard.rules.erase_all();
        setup.spec.unix_sockets = None;
        guard.share_sockets(self, setup).unwrap_or_else(|error| tracing::warn!("{error}"));
    }

    /// Returns why the log is behind, if it is. The records then wait for it.
    fn close_journal(
        &self,
        id: GuardId,
        account: &Arc<Account>,
        exit_status: Option<i32>,
        detail: Option<String>,
    ) -> (Totals, Option<String>) {
        // The totals are complete only after this flush. If it fails, the next one tells.
        let _ = account.flush();
        let totals = Totals::of(account.counters());
        let end = Record {
            phase: Some(Phase::End),
            exit_status,
            detail,
            totals: Some(Box::new(totals)),
            ..Record::new(EventKind::Run, Timestamp::now())
        };
        account.journal.announce(end);
        let flushed = account.flush();
        match &flushed {
            Ok(()) => self.forget(id),
            Err(_) => self.unsettled.lock().push((id, account.clone())),
        }
        (totals, flushed.err().map(|error| error.to_string()))
    }

    pub(super) fn forget(&self, id: GuardId) {
        self.store.remove(id);
        self.indices.lock().remove(&id.index());
    }

    /// Sockets outlive their processes while they have data to deliver. Each must end under guard, with its record.
    fn close_lingering(&self, guard: &Guard) -> io::Result<()> {
        let diag = Diag::open(&guard.netns())?;
        let deadline = Instant::now() + LINGER;
        loop {
            let mut sockets = diag.sockets(&self.kernel, protocol::TCP)?;
            sockets.retain(|socket| {
                socket.state.guard == guard.id && matches!(socket.state.role, Role::Direct | Role::Inbound | Role::Cut)
            });
            if Instant::now() >= deadline
                || sockets.iter().all(|socket| socket.unacknowledged <= 1 || socket.state.role == Role::Cut)
            {
                return sockets.iter().try_for_each(|socket| diag.destroy(socket));
            }
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    /// Writes the `close` record of each connection that will outlive the guard.
    fn account_for_open(&self, guard: &Guard) -> io::Result<()> {
        let diag = Diag::open(&guard.netns())?;
        let sockets = [diag.sockets(&self.kernel, protocol::TCP)?, diag.sockets(&self.kernel, protocol::UDP)?];
        for socket in sockets.iter().flatten().filter(|socket| socket.state.guard == guard.id) {
            let state = &socket.state;
            if state.role == Role::Cut {
                // What it has queued was refused, and would leave once the hooks are off.
                diag.destroy(socket)?;
            } else if state.bytes_out > 0 {
                let mut rules = guard.rules.state.lock();
                let attempt = Attempt {
                    verdict: Some(Verdict::Allow),
                    inbound: state.role == Role::Inbound,
                    host: rules.book.name_of(state.slot.name, state.peer.addr, false).map(|name| name.as_str().into()),
                    address: Some(state.peer.addr.into()),
                    port: Some(state.peer.port),
                    protocol: Some(state.peer.protocol),
                    rule: rules.ticket(state.slot.rule).map(|(ticket, _)| Rule(ticket.clone())),
                    detail: Some("still open when the guard was detached; bytes in are not known".into()),
                    ..Attempt::new(EventKind::Close, state.who)
                };
                guard.account.journal.note(
                    guard.account.counters(),
                    attempt,
                    Timestamp::now(),
                    Some((state.bytes_out, state.bytes_in)),
                );
            }
        }
        Ok(())
    }
}

fn wait_until(is_done: impl Fn() -> bool) {
    let deadline = Instant::now() + LINGER;
    while !is_done() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_micros(500));
    }
}
