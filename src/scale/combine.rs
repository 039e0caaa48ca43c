//! Combines one client's concurrent adds to a sharded value into one write.
//!
//! A value has a queue for as long as a task is writing to it. Each write takes what queued up
//! during the one before, so a lone add waits for no timer.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use foldhash::HashMap;
use futures::FutureExt;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};

use super::piece::ValueAddress;
use super::sharded::{Merge, Sharded};
use crate::client::Datastore;
use crate::error::{Error, ErrorKind, Result};

/// The most adds that wait for one value. A caller that was dropped leaves its add behind, so
/// nothing else bounds them.
const MAX_QUEUED: usize = 1 << 20;

/// A namespace, and a value in it.
type QueueKey = (String, ValueAddress);

struct Queues<T>(Mutex<HashMap<QueueKey, Vec<PendingAdd<T>>>>);

impl<T> Default for Queues<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

struct PendingAdd<T> {
    to: Sharded<T>,
    change: T,
    deadline: Instant,
    /// Set by the writer as it takes the add, or by the caller as it gives up: whoever is first.
    claimed: Arc<AtomicBool>,
    reply: oneshot::Sender<Result<()>>,
}

pub(super) async fn add<T: Merge>(to: &Sharded<T>, change: T) -> Result<()> {
    let deadline = to.db.begin_write()?;
    let (reply, outcome) = oneshot::channel();
    let claimed = Arc::<AtomicBool>::default();
    enqueue(PendingAdd { to: to.clone(), change, deadline, claimed: claimed.clone(), reply })?;
    let cause = match timeout_at(deadline, outcome).await {
        Ok(Ok(outcome)) => return outcome,
        Ok(Err(_)) => Error::new(ErrorKind::Closed, "the runtime has ended"),
        Err(_) => Error::timeout("while adds were being stored"),
    };
    if claimed.swap(true, SeqCst) {
        Err(Error::outcome_unknown(cause).with_key(&to.first_key().raw))
    } else {
        Err(cause)
    }
}

fn enqueue<T: Merge>(add: PendingAdd<T>) -> Result<()> {
    let db = add.to.db.clone();
    let queues = db.local::<Queues<T>>();
    let queue_key = (db.namespace_name().to_owned(), add.to.address);
    let queue_key = match queues.0.lock().entry(queue_key) {
        Entry::Occupied(queue) if queue.get().len() >= MAX_QUEUED => {
            return Err(Error::new(ErrorKind::Exhausted, "a million adds are waiting already"));
        }
        Entry::Occupied(queue) => {
            queue.into_mut().push(add);
            return Ok(());
        }
        Entry::Vacant(vacant) => vacant.insert_entry(vec![add]).key().clone(),
    };
    let mut owner = QueueOwner { queues, queue_key: Some(queue_key) };
    db.spawn(async move {
        while let Some(adds) = owner.take() {
            store_when_admitted(adds).await;
            // The callers that were just answered may be about to add again.
            tokio::task::yield_now().await;
        }
    });
    Ok(())
}

/// The owner of one queue, which is removed however its task ends.
struct QueueOwner<T> {
    queues: Arc<Queues<T>>,
    queue_key: Option<QueueKey>,
}

impl<T> QueueOwner<T> {
    fn take(&mut self) -> Option<Vec<PendingAdd<T>>> {
        let mut queues = self.queues.0.lock();
        let adds = std::mem::take(queues.get_mut(self.queue_key.as_ref()?)?);
        if adds.is_empty() {
            queues.remove(&self.queue_key.take()?);
            return None;
        }
        Some(adds)
    }
}

impl<T> Drop for QueueOwner<T> {
    fn drop(&mut self) {
        if let Some(queue_key) = &self.queue_key {
            // Named, so that the adds are dropped after the lock is released.
            let _abandoned = self.queues.0.lock().remove(queue_key);
        }
    }
}

async fn store_when_admitted<T: Merge>(adds: Vec<PendingAdd<T>>) {
    let Some(last) = adds.iter().max_by_key(|add| add.deadline) else { return };
    let deadline = last.deadline;
    let db = last.to.db.on_behalf_of(adds.iter().map(|add| &add.to.db));
    let waiting = Arc::new(Mutex::new(adds));
    let admitted = waiting.clone();
    let store = |db| async move {
        let adds = std::mem::take(&mut *admitted.lock());
        store_adds(&db, adds, deadline).await
    };
    if let Err(error) = db.when_admitted(deadline, |db| store(db).boxed()).await {
        for add in waiting.lock().drain(..) {
            let _ = add.reply.send(Err(error.clone()));
        }
    }
}

/// Stores `adds` together. If they cannot be merged or do not fit, each half tries on its own, so
/// that only the add at fault fails.
async fn store_adds<T: Merge>(db: &Datastore, mut adds: Vec<PendingAdd<T>>, deadline: Instant) {
    adds.retain(|add| !add.claimed.swap(true, SeqCst));
    let mut groups = VecDeque::from([adds]);
    while let Some(mut adds) = groups.pop_front() {
        let Some(last) = adds.iter().max_by_key(|add| add.deadline) else { continue };
        let changes: Vec<_> = adds.iter().map(|add| &add.change).collect();
        // A merge runs before the commit that it is for, so after a panic nothing is stored.
        let stored = AssertUnwindSafe(last.to.store(db, &changes, deadline)).catch_unwind().await;
        match stored.unwrap_or_else(|_| Err(Error::invalid_value("its `merge` panicked"))) {
            Err(error) if error.kind() == ErrorKind::InvalidValue && adds.len() > 1 => {
                let later = adds.split_off(adds.len() / 2);
                groups.extend([adds, later]);
            }
            outcome => {
                for add in adds {
                    let _ = add.reply.send(outcome.clone());
                }
            }
        }
    }
}
