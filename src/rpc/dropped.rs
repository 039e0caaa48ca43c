//! Writes that are still on their way, though their callers are gone.
//!
//! Such a caller has moved on, so a transaction that it starts next must come after the write.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::locks::LockTarget;
use super::service::Service;
use crate::wire::key::RawKey;
use crate::wire::partition::Partition;

#[derive(Default)]
pub(crate) struct DroppedWrites {
    state: Mutex<DroppedState>,
    ended: Notify,
}

/// The calls are numbered in the order in which they were dropped.
#[derive(Default)]
struct DroppedState {
    last: u64,
    on_target: HashMap<LockTarget, BTreeSet<u64>>,
}

/// The writes that had been dropped at some moment.
#[derive(Clone, Copy)]
pub(crate) struct DroppedSoFar(u64);

impl DroppedWrites {
    pub fn so_far(&self) -> DroppedSoFar {
        DroppedSoFar(self.state.lock().last)
    }

    pub fn is_empty(&self) -> bool {
        self.state.lock().on_target.is_empty()
    }

    /// Whether one of `writes` is still on its way to one of `targets`.
    pub fn any_on(&self, writes: DroppedSoFar, targets: &[LockTarget]) -> bool {
        let state = self.state.lock();
        let mut oldest = targets.iter().filter_map(|it| state.on_target.get(it)?.first());
        oldest.any(|&number| number <= writes.0)
    }

    pub async fn wait_for(&self, writes: DroppedSoFar, mut targets: &[LockTarget]) {
        loop {
            let ended = self.ended.notified();
            let is_busy = |it: &LockTarget| self.any_on(writes, std::slice::from_ref(it));
            let Some(first_busy) = targets.iter().position(is_busy) else { return };
            targets = &targets[first_busy..];
            ended.await;
        }
    }
}

impl Service {
    /// Remembers a dropped write to `keys` until `end` is ready.
    pub fn note_dropped<'k>(
        self: &Arc<Self>,
        partition: &Partition,
        keys: impl Iterator<Item = &'k RawKey>,
        end: impl Future + Send + 'static,
    ) {
        let targets: HashSet<_> = keys.flat_map(|key| LockTarget::met_by(partition, key)).collect();
        let targets = Vec::from_iter(targets);
        let mut state = self.dropped.state.lock();
        state.last += 1;
        let number = state.last;
        for &target in &targets {
            state.on_target.entry(target).or_default().insert(number);
        }
        drop(state);
        let write = DroppedWrite { service: self.clone(), number, targets };
        self.tasks.spawn(async move {
            let _write = write;
            end.await;
        });
    }
}

/// Forgets the write, however its task ends.
struct DroppedWrite {
    service: Arc<Service>,
    number: u64,
    targets: Vec<LockTarget>,
}

impl Drop for DroppedWrite {
    fn drop(&mut self) {
        let dropped = &self.service.dropped;
        let on_target = &mut dropped.state.lock().on_target;
        for target in &self.targets {
            let numbers = on_target.entry(*target).or_default();
            numbers.remove(&self.number);
            if numbers.is_empty() {
                on_target.remove(target);
            }
        }
        if on_target.is_empty() {
            on_target.shrink_to_fit();
        }
        dropped.ended.notify_waiters();
    }
}
