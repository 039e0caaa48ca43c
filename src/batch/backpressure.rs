//! Bounds a queue's bytes, and makes calls wait their turn when it is full.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tokio::sync::{Mutex, MutexGuard, Notify};

/// A request in flight holds a second copy, and a buffer can be up to twice its content.
const CAPACITY: usize = 16 << 20;

#[derive(Default)]
pub(crate) struct Gate {
    used: AtomicUsize,
    waiting: AtomicUsize,
    /// Fair, so calls are queued in the order in which they came.
    turnstile: Mutex<()>,
    room: Notify,
}

/// The right to queue next, which is given up on drop.
pub(crate) struct Turn<'a> {
    gate: &'a Gate,
    _turnstile: Option<MutexGuard<'a, ()>>,
}

/// Bytes that count against the bound until this is dropped.
pub(crate) struct Weight(Arc<Gate>, usize);

impl Gate {
    /// Whether a call can be queued at once. Its size does not matter, so that it need not be
    /// encoded while it waits.
    #[inline]
    pub fn is_open(&self) -> bool {
        self.waiting.load(SeqCst) == 0 && self.used.load(SeqCst) < CAPACITY
    }

    /// Waits for earlier calls, then for room.
    pub async fn wait(&self) -> Turn<'_> {
        self.waiting.fetch_add(1, SeqCst);
        let mut turn = Turn { gate: self, _turnstile: None };
        // Older tokios make a busy task yield before it has taken its place in line.
        turn._turnstile = Some(tokio::task::unconstrained(self.turnstile.lock()).await);
        loop {
            let room = self.room.notified();
            if self.used.load(SeqCst) < CAPACITY {
                return turn;
            }
            room.await;
        }
    }

    /// One call counts for at most a quarter, so that a huge one does not shut out the rest.
    #[inline]
    pub fn weigh(self: &Arc<Self>, bytes: usize) -> Weight {
        let bytes = bytes.min(CAPACITY / 4);
        self.used.fetch_add(bytes, SeqCst);
        Weight(self.clone(), bytes)
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.gate.waiting.fetch_sub(1, SeqCst);
    }
}

impl Drop for Weight {
    #[inline]
    fn drop(&mut self) {
        if self.0.used.fetch_sub(self.1, SeqCst) >= CAPACITY {
            self.0.room.notify_waiters();
        }
    }
}
