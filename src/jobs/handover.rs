//! Lets a bulk write pass a unique value from one entity to another, although it shuffles them.
//!
//! A write that finds its value taken waits, and goes again once the owner has been written. No key
//! comes twice in such a window, so that cannot undo a later write.

use foldhash::HashMap;

use super::{Change, Failure};
use crate::error::Result;
use crate::model::Writable;
use crate::wire::key::RawKey;

/// The writes of one window that wait for a value.
pub(super) struct Handovers<V: Writable> {
    /// By the value's owner.
    waiting: HashMap<RawKey, Vec<Failure<V>>>,
    /// The entities that were written since the waiting writes were last looked at.
    written: Vec<RawKey>,
}

impl<V: Writable> Handovers<V> {
    pub fn new() -> Self {
        Self { waiting: HashMap::default(), written: Vec::new() }
    }

    /// Returns the write's outcome, unless it is to wait.
    pub fn note(
        &mut self,
        change: Change<V>,
        result: Result<()>,
    ) -> Option<Result<(), Failure<V>>> {
        let Err(error) = result else {
            if Change::<V>::CAN_HAND_OVER {
                self.written.push(change.key().raw.local());
            }
            return Some(Ok(()));
        };
        let owner = error.owner_of_value().filter(|_| Change::<V>::CAN_HAND_OVER).cloned();
        let failure = Failure { change, error };
        let Some(owner) = owner else { return Some(Err(failure)) };
        self.waiting.entry(owner).or_default().push(failure);
        None
    }

    /// Takes the writes whose values may be free by now.
    pub fn take_freed(&mut self) -> Vec<Change<V>> {
        let freed = self.written.drain(..).filter_map(|owner| self.waiting.remove(&owner));
        freed.flatten().map(|failure| failure.change).collect()
    }

    /// Takes all that still wait.
    pub fn take_refused(&mut self) -> Vec<Failure<V>> {
        self.waiting.drain().flat_map(|(_, failures)| failures).collect()
    }
}
