//! Keeps the work on each key in order.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use crate::model::partition::Partition;
use crate::model::path::RawKey;

/// Two keys with one hash only wait for each other.
#[inline]
pub(crate) fn lane_of(partition: &Partition, key: &RawKey) -> u64 {
    foldhash::quality::FixedState::default().hash_one((partition.namespace.as_bytes(), key.path()))
}

/// Holds an item back until the earlier ones in all of its lanes are done.
pub(super) struct Lanes<T> {
    /// A lane is here while it is in use, with the tickets of those who wait for it.
    busy: HashMap<u64, VecDeque<u64>>,
    /// Each with the number of lanes that it still waits for.
    held: HashMap<u64, (usize, T)>,
    tickets: u64,
}

impl<T> Default for Lanes<T> {
    fn default() -> Self {
        Self { busy: HashMap::default(), held: HashMap::default(), tickets: 0 }
    }
}

impl<T> Lanes<T> {
    /// Returns the item if it can go now. Its lanes must be distinct.
    #[inline]
    pub fn enter(&mut self, item: T, lanes: impl Fn(&T) -> &[u64]) -> Option<T> {
        self.tickets += 1;
        let mut blockers = 0;
        for &lane in lanes(&item) {
            match self.busy.entry(lane) {
                Entry::Vacant(free) => _ = free.insert(VecDeque::new()),
                Entry::Occupied(mut taken) => {
                    taken.get_mut().push_back(self.tickets);
                    blockers += 1;
                }
            }
        }
        if blockers == 0 {
            return Some(item);
        }
        self.held.insert(self.tickets, (blockers, item));
        None
    }

    /// Frees a lane, and returns the item that waited only for that.
    #[inline]
    pub fn leave(&mut self, lane: u64) -> Option<T> {
        let Entry::Occupied(mut waiting) = self.busy.entry(lane) else { return None };
        let Some(ticket) = waiting.get_mut().pop_front() else {
            waiting.remove();
            return None;
        };
        let Entry::Occupied(mut held) = self.held.entry(ticket) else { return None };
        held.get_mut().0 -= 1;
        (held.get().0 == 0).then(|| held.remove().1)
    }

    /// Gives back what a burst took.
    pub fn shrink_to(&mut self, capacity: usize) {
        self.busy.shrink_to(capacity);
        self.held.shrink_to(capacity);
    }
}

/// Makes this client's read-edit-write loops on one key take turns, rather than defeat each other.
#[derive(Default)]
pub(crate) struct KeyLocks(Mutex<HashMap<u64, (usize, Arc<tokio::sync::Mutex<()>>)>>);

pub(crate) struct KeyLock<'a> {
    locks: &'a KeyLocks,
    lane: u64,
    _held: Option<OwnedMutexGuard<()>>,
}

impl KeyLocks {
    pub async fn lock(&self, lane: u64) -> KeyLock<'_> {
        let mutex = {
            let mut locks = self.0.lock();
            let (users, mutex) = locks.entry(lane).or_default();
            *users += 1;
            mutex.clone()
        };
        let mut lock = KeyLock { locks: self, lane, _held: None };
        lock._held = Some(mutex.lock_owned().await);
        lock
    }
}

impl Drop for KeyLock<'_> {
    fn drop(&mut self) {
        if let Entry::Occupied(mut entry) = self.locks.0.lock().entry(self.lane) {
            entry.get_mut().0 -= 1;
            if entry.get().0 == 0 {
                entry.remove();
            }
        }
    }
}
