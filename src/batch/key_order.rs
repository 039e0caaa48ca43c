//! Keeps the work on each key in order.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::hash::BuildHasher;

use foldhash::HashMap;
use tokio::sync::oneshot;

use crate::wire::key::RawKey;
use crate::wire::partition::Partition;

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
    /// Those who wait to have a lane to themselves.
    claims: HashMap<u64, oneshot::Sender<()>>,
    tickets: u64,
}

impl<T> Default for Lanes<T> {
    fn default() -> Self {
        let (busy, held, claims) = Default::default();
        Self { busy, held, claims, tickets: 0 }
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
        let Entry::Occupied(mut held) = self.held.entry(ticket) else {
            let _ = self.claims.remove(&ticket)?.send(());
            return None;
        };
        held.get_mut().0 -= 1;
        (held.get().0 == 0).then(|| held.remove().1)
    }

    /// Joins the line for a lane. It returns the ticket, and what to wait for if the lane is busy.
    pub fn claim(&mut self, lane: u64) -> (u64, Option<oneshot::Receiver<()>>) {
        self.tickets += 1;
        let Some(waiting) = self.busy.get_mut(&lane) else {
            self.busy.insert(lane, VecDeque::new());
            return (self.tickets, None);
        };
        let (sender, receiver) = oneshot::channel();
        waiting.push_back(self.tickets);
        self.claims.insert(self.tickets, sender);
        (self.tickets, Some(receiver))
    }

    /// Ends a claim, whether or not its turn had come, as [`leave`](Self::leave) does.
    pub fn release(&mut self, lane: u64, ticket: u64) -> Option<T> {
        if self.claims.remove(&ticket).is_none() {
            return self.leave(lane);
        }
        let waiting = self.busy.get_mut(&lane)?;
        waiting.remove(waiting.binary_search(&ticket).ok()?);
        None
    }

    pub fn held(&mut self) -> impl Iterator<Item = &mut T> {
        self.held.values_mut().map(|(_, item)| item)
    }

    #[inline]
    pub fn holds_any(&self) -> bool {
        !self.held.is_empty()
    }

    /// Gives back what a burst took.
    pub fn shrink_to(&mut self, capacity: usize) {
        self.busy.shrink_to(capacity);
        self.held.shrink_to(capacity);
        self.claims.shrink_to(capacity);
    }
}
