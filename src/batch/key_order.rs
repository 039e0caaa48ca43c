//! Keeps the work on each key in order.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;
use smallvec::SmallVec;

/// The keys of one item, each once.
pub(crate) type KeyHashes = SmallVec<[u64; 1]>;

/// A place in the lines of some keys. Later ones are greater.
pub(super) type Ticket = u64;

/// Holds an item back until the earlier ones on all of its keys are done.
pub(super) struct KeyOrder<T> {
    /// A key is here while it is in use.
    lines: HashMap<u64, Line>,
    /// For each ticket that is not first on all of its keys, on how many it is not.
    keys_awaited: HashMap<Ticket, usize>,
    /// The items of such tickets. A ticket that was only reserved has none yet.
    held: BTreeMap<Ticket, T>,
    last_ticket: Ticket,
}

#[allow(clippy::box_collection)]
struct Line {
    /// How many have the key now. Several do if they go together, as a run.
    holders: usize,
    /// Most keys never have a line, and are cheaper without one.
    waiting: Option<Box<BTreeSet<Ticket>>>,
}

/// Who has just become first on all of its keys.
pub(super) enum Next<T> {
    Item(T),
    Reserved(Ticket),
}

impl<T> Default for KeyOrder<T> {
    fn default() -> Self {
        Self {
            lines: HashMap::default(),
            keys_awaited: HashMap::default(),
            held: BTreeMap::new(),
            last_ticket: 0,
        }
    }
}

impl<T> KeyOrder<T> {
    /// Joins the lines of these keys.
    #[inline]
    pub fn join(&mut self, hashes: &[u64]) -> Ticket {
        self.last_ticket += 1;
        for &hash in hashes {
            match self.lines.entry(hash) {
                Entry::Vacant(free) => _ = free.insert(Line { holders: 1, waiting: None }),
                Entry::Occupied(line) => {
                    line.into_mut().waiting.get_or_insert_default().insert(self.last_ticket);
                    *self.keys_awaited.entry(self.last_ticket).or_default() += 1;
                }
            }
        }
        self.last_ticket
    }

    #[inline]
    pub fn is_first(&self, ticket: Ticket) -> bool {
        !self.keys_awaited.contains_key(&ticket)
    }

    /// Keeps an item until its ticket is first.
    pub fn hold(&mut self, ticket: Ticket, item: T) {
        self.held.insert(ticket, item);
    }

    /// Gives up a key that the caller has. The last of its holders passes it on.
    #[inline]
    pub fn leave(&mut self, hash: u64) -> Option<Next<T>> {
        let Entry::Occupied(mut entry) = self.lines.entry(hash) else { return None };
        let line = entry.get_mut();
        if line.holders > 1 {
            line.holders -= 1;
            return None;
        }
        let Some(ticket) = line.waiting.as_mut().and_then(|waiting| waiting.pop_first()) else {
            entry.remove();
            return None;
        };
        let Entry::Occupied(mut awaited) = self.keys_awaited.entry(ticket) else { return None };
        *awaited.get_mut() -= 1;
        if *awaited.get() > 0 {
            return None;
        }
        awaited.remove();
        Some(self.held.remove(&ticket).map_or(Next::Reserved(ticket), Next::Item))
    }

    /// Leaves the line of one of a ticket's keys, whether or not its turn had come there.
    pub fn cancel(&mut self, ticket: Ticket, hash: u64) -> Option<Next<T>> {
        self.keys_awaited.remove(&ticket);
        let waiting = self.lines.get_mut(&hash)?.waiting.as_mut();
        if waiting.is_some_and(|waiting| waiting.remove(&ticket)) { None } else { self.leave(hash) }
    }

    /// Lets the next item on a key share it with its holders, if `can_share` says so. That must
    /// refuse an item that has other keys.
    pub fn share(&mut self, hash: u64, can_share: impl FnOnce(&T) -> bool) -> Option<T> {
        let line = self.lines.get_mut(&hash)?;
        let waiting = line.waiting.as_mut()?;
        let ticket = *waiting.first()?;
        if !can_share(self.held.get(&ticket)?) {
            return None;
        }
        waiting.pop_first();
        line.holders += 1;
        self.keys_awaited.remove(&ticket);
        self.held.remove(&ticket)
    }

    /// The held items among the last `count` in a key's line.
    pub fn last_held(&self, hash: u64, count: usize) -> impl Iterator<Item = &T> {
        let waiting = self.lines.get(&hash).and_then(|line| line.waiting.as_deref());
        waiting.into_iter().flatten().rev().take(count).filter_map(|ticket| self.held.get(ticket))
    }

    /// Takes out some held items, whose tickets must then be cancelled.
    pub fn extract_held(&mut self, mut is_wanted: impl FnMut(&T) -> bool) -> Vec<(Ticket, T)> {
        self.held.extract_if(.., |_, item| is_wanted(item)).collect()
    }

    #[inline]
    pub fn held_count(&self) -> usize {
        self.held.len()
    }

    /// Gives back the memory that a burst took.
    pub fn shrink_to(&mut self, capacity: usize) {
        self.lines.shrink_to(capacity);
        self.keys_awaited.shrink_to(capacity);
    }
}
