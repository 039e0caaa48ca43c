//! Whether a connection is still alive.
//!
//! Servers close a connection that pings often and carries nothing. So an idle one is not pinged:
//! it has to answer a ping before its next call instead.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use h2::{Ping, PingPong};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout, timeout_at};

/// How long a connection has to answer a ping before another is dialled in its place.
pub(super) const PING_GRACE: Duration = Duration::from_secs(1);
/// The longest that the calls already on it wait for that answer. It is far longer, since giving up
/// makes their outcome unknown.
const MAX_PING_WAIT: Duration = Duration::from_secs(20);
/// gRPC servers put up with this many pings between two replies, however close together.
const MAX_PINGS: u8 = 2;
const MIN_KEEPALIVE: Duration = Duration::from_millis(100);
const MAX_KEEPALIVE: Duration = Duration::from_secs(24 * 60 * 60);

/// Whether a connection may be given a new call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Usability {
    Usable,
    /// Not until it has answered a ping.
    NeedsPing,
    /// Not unless it answers after all. The calls that it carries go on.
    Silent,
    /// Only if no other can be had. It answered its last ping, but may not be pinged again until
    /// it has carried a reply.
    OutOfPings,
}

pub(super) struct Health {
    state: Mutex<HealthState>,
    calls: AtomicUsize,
    keepalive: Duration,
    ping_requested: Notify,
    /// Shared with the pool. It wakes the calls that wait for a connection.
    changed: Arc<Notify>,
}

struct HealthState {
    last_heard: Instant,
    ping_wanted_since: Option<Instant>,
    pings_since_reply: u8,
    is_out_of_pings: bool,
    has_carried_reply: bool,
    retired: bool,
}

impl Health {
    pub fn new(keepalive: Duration, changed: Arc<Notify>) -> Self {
        let state = Mutex::new(HealthState {
            last_heard: Instant::now(),
            ping_wanted_since: None,
            pings_since_reply: 0,
            is_out_of_pings: false,
            has_carried_reply: false,
            retired: false,
        });
        let keepalive = keepalive.clamp(MIN_KEEPALIVE, MAX_KEEPALIVE);
        Self { state, calls: 0.into(), keepalive, ping_requested: Notify::new(), changed }
    }

    pub fn usability(&self, now: Instant) -> Usability {
        let state = self.state.lock();
        match state.ping_wanted_since {
            _ if state.retired => Usability::Silent,
            _ if state.is_out_of_pings => Usability::OutOfPings,
            Some(since) if now >= since + PING_GRACE => Usability::Silent,
            None if now < state.last_heard + self.keepalive => Usability::Usable,
            _ => Usability::NeedsPing,
        }
    }

    pub fn calls(&self) -> usize {
        self.calls.load(SeqCst)
    }

    pub fn has_carried_reply(&self) -> bool {
        self.state.lock().has_carried_reply
    }

    pub fn call_started(&self) {
        self.calls.fetch_add(1, SeqCst);
    }

    pub fn call_ended(&self) {
        self.calls.fetch_sub(1, SeqCst);
        self.changed.notify_one();
    }

    /// Part of a reply arrived.
    pub fn note_reply(&self) {
        let mut state = self.state.lock();
        state.pings_since_reply = 0;
        state.has_carried_reply = true;
        if std::mem::take(&mut state.is_out_of_pings) {
            self.ping_requested.notify_one();
        }
        self.note_heard(state);
    }

    /// Keeps new calls off the connection until it has answered a ping.
    pub fn request_ping(&self) {
        self.state.lock().ping_wanted_since.get_or_insert_with(Instant::now);
        self.ping_requested.notify_one();
    }

    pub fn retire(&self) {
        self.state.lock().retired = true;
        self.changed.notify_waiters();
    }

    pub fn note_alive(&self) {
        self.note_heard(self.state.lock());
    }

    fn note_heard(&self, mut state: MutexGuard<'_, HealthState>) {
        state.last_heard = Instant::now();
        if state.ping_wanted_since.take().is_some() {
            drop(state);
            self.changed.notify_waiters();
        }
    }

    /// Sends the pings, and returns when the connection is dead.
    pub async fn watch(&self, mut pings: PingPong) {
        loop {
            self.until_ping_wanted().await;
            if !self.try_count_ping() {
                self.changed.notify_waiters();
                self.ping_requested.notified().await;
                continue;
            }
            if !self.answers(&mut pings).await {
                return;
            }
            self.note_alive();
        }
    }

    /// Returns once a ping has been requested, or calls have waited in silence for too long.
    async fn until_ping_wanted(&self) {
        loop {
            let now = Instant::now();
            let look_again = {
                let mut state = self.state.lock();
                let due = state.last_heard + self.keepalive;
                if self.calls() > 0 && now >= due {
                    state.ping_wanted_since.get_or_insert(now);
                }
                if state.ping_wanted_since.is_some() {
                    return;
                }
                if now < due { due } else { now + self.keepalive }
            };
            let _ = timeout_at(look_again, self.ping_requested.notified()).await;
        }
    }

    fn try_count_ping(&self) -> bool {
        let mut state = self.state.lock();
        state.is_out_of_pings = state.pings_since_reply >= MAX_PINGS;
        state.pings_since_reply += u8::from(!state.is_out_of_pings);
        !state.is_out_of_pings
    }

    async fn answers(&self, pings: &mut PingPong) -> bool {
        let mut pong = pin!(pings.ping(Ping::opaque()));
        loop {
            let asked = Instant::now();
            match timeout(self.keepalive.clamp(PING_GRACE, MAX_PING_WAIT), &mut pong).await {
                Ok(pong) => return pong.is_ok(),
                // The answer is queued behind replies that are still arriving.
                Err(_) if self.state.lock().last_heard > asked => {}
                Err(_) => return false,
            }
        }
    }
}
