//! Connections, opened as the load asks for them.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::connection::Connection;
use super::dial::{DIAL_TIMEOUT, Dialer};
use super::health::{PING_GRACE, Usability};
use crate::transport::RpcFailure;

/// The pause before a dial, after one that failed or whose connection ended unused. It doubles
/// each time, up to the longest.
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

pub(super) struct ConnectionPool {
    dialer: Arc<Dialer>,
    max_connections: usize,
    state: Arc<Mutex<PoolState>>,
    changed: Arc<Notify>,
}

#[derive(Default)]
struct PoolState {
    /// All that count against the limit. One that the server has told to go away does not.
    connections: Vec<Arc<Connection>>,
    /// The one dial under way, and its start.
    dial: Option<(AbortOnDropHandle<()>, Instant)>,
    /// Why the last dial failed, if it did, and when.
    failed: Option<(RpcFailure, Instant)>,
    /// The last pause, and when it ends.
    pause: Option<(Duration, Instant)>,
}

impl PoolState {
    /// Filling connections in order lets light traffic share one, and so share system calls. It
    /// looks no further than the first that is in trouble.
    fn first_with_room(&self, now: Instant) -> Option<&Arc<Connection>> {
        let is_usable = |it: &&Arc<Connection>| it.health.usability(now) == Usability::Usable;
        self.connections.iter().take_while(is_usable).find(|it| it.has_ample_room())
    }

    /// Closes the connections that can take no call and carry none.
    fn prune(&mut self, now: Instant) {
        let is_spent = |connection: &mut Arc<Connection>| {
            let usability = connection.health.usability(now);
            let is_useless = matches!(usability, Usability::Silent | Usability::OutOfPings);
            (is_useless && connection.health.calls() == 0) || !connection.is_open()
        };
        let spent: Vec<_> = self.connections.extract_if(.., is_spent).collect();
        if spent.iter().any(|connection| connection.health.has_carried_reply()) {
            self.pause = None;
        } else if !spent.is_empty() {
            self.back_off(now);
        }
    }

    fn back_off(&mut self, now: Instant) {
        let pause = self.pause.map_or(FIRST_PAUSE, |(last, _)| (2 * last).min(LONGEST_PAUSE));
        self.pause = Some((pause, now + pause.mul_f64(0.5 + fastrand::f64() / 2.0)));
    }
}

/// Room for one call on a connection.
pub(super) struct CallSlot(Arc<Connection>);

impl CallSlot {
    fn new(connection: &Arc<Connection>) -> Self {
        connection.health.call_started();
        Self(connection.clone())
    }

    pub fn connection(&self) -> &Connection {
        &self.0
    }
}

impl Drop for CallSlot {
    fn drop(&mut self) {
        self.0.health.call_ended();
    }
}

impl ConnectionPool {
    pub fn new(dialer: Arc<Dialer>, max_connections: usize) -> Self {
        Self { dialer, max_connections, state: Arc::default(), changed: Arc::default() }
    }

    pub fn dialer(&self) -> &Dialer {
        &self.dialer
    }

    /// Waits for room. Fails if there is no connection and a dial fails meanwhile.
    pub async fn acquire(&self) -> Result<CallSlot, RpcFailure> {
        let asked = Instant::now();
        if let Some(slot) = self.try_acquire(asked, asked)? {
            return Ok(slot);
        }
        loop {
            let mut changed = pin!(self.changed.notified());
            changed.as_mut().enable();
            if let Some(slot) = self.try_acquire(asked, Instant::now())? {
                return Ok(slot);
            }
            // The wait is bounded, since nothing notifies us of a ping that goes unanswered, or of
            // a task whose runtime has stopped.
            let _ = timeout(PING_GRACE / 4, changed).await;
        }
    }

    fn try_acquire(&self, asked: Instant, now: Instant) -> Result<Option<CallSlot>, RpcFailure> {
        let mut state = self.state.lock();
        // Asking each connection whether it is open takes its locks, and mostly only one matters.
        if let Some(connection) = state.first_with_room(now).filter(|it| it.is_open()) {
            return Ok(Some(CallSlot::new(connection)));
        }
        state.prune(now);

        let mut least_busy: Option<(&Arc<Connection>, usize)> = None;
        let mut needs_ping = None;
        let mut last_resort = None;
        let mut any_is_usable = false;
        for connection in &state.connections {
            let calls = connection.health.calls();
            let capacity = connection.capacity();
            let usability = connection.health.usability(now);
            match usability {
                Usability::NeedsPing => needs_ping = needs_ping.or(Some(connection)),
                Usability::OutOfPings if calls < capacity => last_resort = Some(connection),
                _ => {}
            }
            if usability != Usability::Usable {
                continue;
            }
            any_is_usable = true;
            if connection.has_ample_room() {
                return Ok(Some(CallSlot::new(connection)));
            }
            if calls < capacity && least_busy.is_none_or(|(_, fewest)| calls < fewest) {
                least_busy = Some((connection, calls));
            }
        }

        let slot = least_busy.map(|(connection, _)| CallSlot::new(connection));
        if let Some(connection) = needs_ping {
            // A ping is cheaper than a dial.
            connection.health.request_ping();
            return Ok(slot);
        }
        if state.connections.len() >= self.max_connections {
            return Ok(slot.or_else(|| last_resort.map(CallSlot::new)));
        }
        match &state.failed {
            Some((failure, at)) if !any_is_usable && *at > asked => return Err(failure.clone()),
            _ => self.start_dial(state, now),
        }
        Ok(slot)
    }

    /// Dials in a task of its own, so that cancelling one caller does not fail the others.
    fn start_dial(&self, mut state: MutexGuard<'_, PoolState>, now: Instant) {
        // A dial that outlasts its own timeout is on a runtime that nobody drives.
        let under_way = |(task, started): &(AbortOnDropHandle<()>, Instant)| {
            !task.is_finished() && now < *started + DIAL_TIMEOUT + PING_GRACE
        };
        if state.dial.as_ref().is_some_and(under_way) {
            return;
        }
        let dialer = self.dialer.clone();
        let changed = self.changed.clone();
        let pool = Arc::downgrade(&self.state);
        let start = state.pause.map_or(now, |(_, end)| end.max(now));
        let task = AbortOnDropHandle::new(tokio::spawn(async move {
            if start > now {
                sleep_until(start).await;
            }
            let dialed = dialer.dial(changed.clone()).await;
            let Some(pool) = pool.upgrade() else { return };
            let mut state = pool.lock();
            state.dial = None;
            state.failed = match dialed {
                Ok(connection) => {
                    state.connections.push(Arc::new(connection));
                    None
                }
                Err(failure) => {
                    state.back_off(Instant::now());
                    Some((failure, Instant::now()))
                }
            };
            changed.notify_waiters();
        }));
        state.dial = Some((task, start));
    }
}
