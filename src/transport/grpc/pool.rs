//! Connections, opened as the load asks for them.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::connection::Connection;
use super::dial::{DIAL_TIMEOUT, Dialer};
use super::health::{PING_GRACE, Usability};
use crate::transport::RpcFailure;

/// After a failed dial, how long the pool makes do with the connections that it has.
const GROWTH_PAUSE: Duration = Duration::from_secs(1);

pub(super) struct ConnectionPool {
    dialer: Arc<Dialer>,
    max_connections: usize,
    state: Arc<Mutex<PoolState>>,
    changed: Arc<Notify>,
}

struct PoolState {
    connections: Vec<Arc<Connection>>,
    /// The one dial under way, and its start.
    dial: Option<(AbortOnDropHandle<()>, Instant)>,
    /// Why the last dial failed, if it did, and when.
    failed: Option<(RpcFailure, Instant)>,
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
    pub fn new(dialer: Dialer, max_connections: usize) -> Self {
        let state = PoolState { connections: Vec::new(), dial: None, failed: None };
        let state = Arc::new(Mutex::new(state));
        Self { dialer: Arc::new(dialer), max_connections, state, changed: Arc::default() }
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
        state
            .connections
            .retain(|it| it.health.usability(now) != Usability::Retired && it.is_open());

        // Filling connections in order lets light traffic share one, and so share system calls.
        let mut least_busy: Option<(&Arc<Connection>, usize)> = None;
        let mut needs_ping = None;
        for connection in &state.connections {
            if connection.health.usability(now) != Usability::Usable {
                needs_ping.get_or_insert(connection);
                continue;
            }
            let calls = connection.health.calls();
            let capacity = connection.capacity();
            if calls < capacity.div_ceil(2) {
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
        match (&state.failed, state.connections.len()) {
            (Some((failure, at)), 0) if *at > asked => return Err(failure.clone()),
            (Some((_, at)), 1..) if now < *at + GROWTH_PAUSE => {}
            (_, open) if open < self.max_connections => self.start_dial(state, now),
            _ => {}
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
        let task = AbortOnDropHandle::new(tokio::spawn(async move {
            let dialed = dialer.dial(changed.clone()).await;
            let Some(pool) = pool.upgrade() else { return };
            let mut state = pool.lock();
            state.dial = None;
            state.failed = match dialed {
                Ok(connection) => {
                    state.connections.push(Arc::new(connection));
                    None
                }
                Err(failure) => Some((failure, Instant::now())),
            };
            changed.notify_waiters();
        }));
        state.dial = Some((task, now));
    }
}
