//! Keeps the work on each key in order.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::hash::BuildHasher;

use foldhash::HashMap;
use tokio::sync::oneshot;

use crate::wire::key::RawKey;
use crate::wire::partition::Partition;

/// Stands for a key in the lines. Two keys with one hash only wait for each other.
#[inline]
pub(crate) fn key_hash(partition: &Partition, key: &RawKey) -> u64 {
    foldhash::quality::FixedState::default().hash_one((partition.namespace.as_bytes(), key.path()))
}

/// Holds an item back until the earlier ones on all of its keys are done.
pub(super) struct KeyOrder<T> {
    /// A key is here while it is in use, with the tickets of those who wait for it.
    lines: HashMap<u64, VecDeque<u64>>,
    /// By ticket.
    held: HashMap<u64, HeldItem<T>>,
    /// By ticket, the callers who wait to have a key to themselves.
    waiting_locks: HashMap<u64, oneshot::Sender<()>>,
    last_ticket: u64,
}

struct HeldItem<T> {
    item: T,
    /// How many of its keys it still waits for.
    keys_awaited: usize,
}

impl<T> Default for KeyOrder<T> {
    fn default() -> Self {
        Self {
            lines: HashMap::default(),
            held: HashMap::default(),
            waiting_locks: HashMap::default(),
            last_ticket: 0,
        }
    }
}

impl<T> KeyOrder<T> {
    /// Returns the item if it can go now. Its hashes must be distinct.
    #[inline]
    pub fn enter(&mut self, item: T, hashes_of: impl Fn(&T) -> &[u64]) -> Option<T> {
        self.last_ticket += 1;
        let mut keys_awaited = 0;
        for &hash in hashes_of(&item) {
            match self.lines.entry(hash) {
                Entry::Vacant(free) => _ = free.insert(VecDeque::new()),
                Entry::Occupied(mut line) => {
                    line.get_mut().push_back(self.last_ticket);
                    keys_awaited += 1;
                }
            }
        }
        if keys_awaited == 0 {
            return Some(item);
        }
        self.held.insert(self.last_ticket, HeldItem { item, keys_awaited });
        None
    }

    /// Passes a key to the next in line, and returns the item that waited only for that.
    #[inline]
    pub fn leave(&mut self, hash: u64) -> Option<T> {
        let Entry::Occupied(mut line) = self.lines.entry(hash) else { return None };
        let Some(ticket) = line.get_mut().pop_front() else {
            line.remove();
            return None;
        };
        let Entry::Occupied(mut held) = self.held.entry(ticket) else {
            let _ = self.waiting_locks.remove(&ticket)?.send(());
            return None;
        };
        held.get_mut().keys_awaited -= 1;
        (held.get().keys_awaited == 0).then(|| held.remove().item)
    }

    /// Joins the line for a key. It returns the ticket, and what to wait for if the key is in use.
    pub fn lock(&mut self, hash: u64) -> (u64, Option<oneshot::Receiver<()>>) {
        self.last_ticket += 1;
        let Some(line) = self.lines.get_mut(&hash) else {
            self.lines.insert(hash, VecDeque::new());
            return (self.last_ticket, None);
        };
        let (sender, receiver) = oneshot::channel();
        line.push_back(self.last_ticket);
        self.waiting_locks.insert(self.last_ticket, sender);
        (self.last_ticket, Some(receiver))
    }

    /// Ends a lock, whether or not its turn had come. It returns what [`leave`](Self::leave) does.
    pub fn unlock(&mut self, hash: u64, ticket: u64) -> Option<T> {
        if self.waiting_locks.remove(&ticket).is_none() {
            return self.leave(hash);
        }
        let line = self.lines.get_mut(&hash)?;
        line.remove(line.binary_search(&ticket).ok()?);
        None
    }

    pub fn held(&mut self) -> impl Iterator<Item = &mut T> {
        self.held.values_mut().map(|held| &mut held.item)
    }

    #[inline]
    pub fn holds_any(&self) -> bool {
        !self.held.is_empty()
    }

    /// Gives back the memory that a burst took.
    pub fn shrink_to(&mut self, capacity: usize) {
        self.lines.shrink_to(capacity);
        self.held.shrink_to(capacity);
        self.waiting_locks.shrink_to(capacity);
    }
}
