//! Bounds a queue's bytes, and makes calls wait their turn when it is full.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tokio::sync::{Mutex, MutexGuard, Notify};

/// The memory in use is a few times this: a request in flight holds a second copy, and a buffer can
/// be up to twice its content.
const CAPACITY: usize = 16 << 20;

#[derive(Default)]
pub(crate) struct Backpressure {
    used: AtomicUsize,
    waiting: AtomicUsize,
    /// Held by the first of those who wait. It is fair, so calls are queued in the order that they came.
    first_in_line: Mutex<()>,
    room_made: Notify,
}

/// The right to queue next, which is given up on drop.
pub(crate) struct QueueTurn<'a> {
    backpressure: &'a Backpressure,
    _first_in_line: Option<MutexGuard<'a, ()>>,
}

/// Bytes that count against the bound until this is dropped.
pub(crate) struct BytePermit {
    backpressure: Arc<Backpressure>,
    bytes: usize,
}

impl Backpressure {
    /// Whether a call can be queued at once. Its size does not matter, so that it need not be
    /// encoded while it waits.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.waiting.load(SeqCst) == 0 && self.used.load(SeqCst) < CAPACITY
    }

    /// Waits for earlier calls, then for room.
    pub async fn wait(&self) -> QueueTurn<'_> {
        self.waiting.fetch_add(1, SeqCst);
        let mut turn = QueueTurn { backpressure: self, _first_in_line: None };
        // Older tokios make a busy task yield before it has taken its place in line.
        turn._first_in_line = Some(tokio::task::unconstrained(self.first_in_line.lock()).await);
        loop {
            let room_made = self.room_made.notified();
            if self.used.load(SeqCst) < CAPACITY {
                return turn;
            }
            room_made.await;
        }
    }

    /// One call counts for at most a quarter, so that a huge one does not shut out the rest.
    #[inline]
    pub fn take(self: &Arc<Self>, bytes: usize) -> BytePermit {
        let bytes = bytes.min(CAPACITY / 4);
        self.used.fetch_add(bytes, SeqCst);
        BytePermit { backpressure: self.clone(), bytes }
    }
}

impl Drop for QueueTurn<'_> {
    fn drop(&mut self) {
        self.backpressure.waiting.fetch_sub(1, SeqCst);
    }
}

impl Drop for BytePermit {
    #[inline]
    fn drop(&mut self) {
        if self.backpressure.used.fetch_sub(self.bytes, SeqCst) >= CAPACITY {
            self.backpressure.room_made.notify_waiters();
        }
    }
}
