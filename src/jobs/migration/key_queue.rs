//! Lets one process's writes to an entity take turns, so that they keep their order and do not race.

use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;
use tokio::time::timeout;

use crate::model::{Key, Record};

/// A caller that has the turn and sends nothing for this long may no longer be polled, so the
/// others go on without it. That is safe, since every commit checks the versions that it read.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
pub(super) struct KeyQueues(Arc<Mutex<HashMap<Key<Record>, Weak<KeyQueue>>>>);

struct KeyQueue {
    all: KeyQueues,
    key: Key<Record>,
    lock: Arc<tokio::sync::Mutex<()>>,
    /// Rises when a turn begins and when a commit ends.
    steps: AtomicU64,
    commits_running: AtomicU64,
}

pub(super) struct Turn {
    _guard: OwnedMutexGuard<()>,
    queue: Arc<KeyQueue>,
}

/// Keeps a turn until its commit has ended, even if the caller goes away.
pub(super) struct Committing(Arc<Turn>);

impl KeyQueues {
    pub async fn turn(&self, key: &Key<Record>) -> Arc<Turn> {
        let mut queue = self.queue_of(key, None);
        loop {
            if let Some(guard) = queue.wait().await {
                queue.steps.fetch_add(1, SeqCst);
                return Arc::new(Turn { _guard: guard, queue });
            }
            queue = self.queue_of(key, Some(&queue));
        }
    }

    /// The key's queue, which is a new one if it had none or the `stalled` one.
    fn queue_of(&self, key: &Key<Record>, stalled: Option<&Arc<KeyQueue>>) -> Arc<KeyQueue> {
        let mut queues = self.0.lock();
        let is_live = |it: &&Weak<_>| stalled.is_none_or(|old| it.as_ptr() != Arc::as_ptr(old));
        queues.get(key).filter(is_live).and_then(Weak::upgrade).unwrap_or_else(|| {
            let queue = Arc::new(KeyQueue {
                all: self.clone(),
                key: key.clone(),
                lock: Arc::default(),
                steps: 0.into(),
                commits_running: 0.into(),
            });
            queues.insert(key.clone(), Arc::downgrade(&queue));
            queue
        })
    }
}

impl KeyQueue {
    /// `None` if the queue has stalled.
    async fn wait(&self) -> Option<OwnedMutexGuard<()>> {
        let mut lock = pin!(self.lock.clone().lock_owned());
        loop {
            let steps = self.steps.load(SeqCst);
            if let Ok(guard) = timeout(PATIENCE, &mut lock).await {
                return Some(guard);
            }
            if self.commits_running.load(SeqCst) == 0 && self.steps.load(SeqCst) == steps {
                return None;
            }
        }
    }
}

impl Drop for KeyQueue {
    fn drop(&mut self) {
        let mut queues = self.all.0.lock();
        if queues.get(&self.key).is_some_and(|queue| queue.strong_count() == 0) {
            queues.remove(&self.key);
        }
    }
}

impl Committing {
    pub fn new(turn: &Arc<Turn>) -> Self {
        turn.queue.commits_running.fetch_add(1, SeqCst);
        Self(turn.clone())
    }
}

impl Drop for Committing {
    fn drop(&mut self) {
        self.0.queue.steps.fetch_add(1, SeqCst);
        self.0.queue.commits_running.fetch_sub(1, SeqCst);
    }
}
