//! What the watch reports.

use std::fmt;

/// A pattern that one kind's traffic has shown, at a rate at which it makes a hot spot.
///
/// It prints as a sentence with the remedy, and holds no key name or value.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct HotSpot {
    /// The kind.
    pub kind: String,
    /// What its traffic did.
    pub pattern: Pattern,
    /// For [`Pattern::MonotonicIndex`], the property.
    pub property: Option<String>,
}

/// A way in which traffic lands on one entity, or on one narrow range.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Pattern {
    /// Keys are written in order: 1, 2, 3; "Customer1", "Customer2"; version 7 UUIDs.
    SequentialKeys,
    /// An indexed value rises, or falls, from write to write.
    MonotonicIndex,
    /// One entity is read very often.
    HotReads,
    /// One entity is written very often.
    HotWrites,
    /// Neighbouring keys are deleted.
    NarrowDeletes,
    /// Traffic is at over twice what the 500/50/5 rule allows, counted from this client's start.
    OutrunsRamp,
}

impl fmt::Display for HotSpot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (symptom, remedy) = match self.pattern {
            Pattern::SequentialKeys => {
                ("its keys are written in order", "use `create`, `Key::random` or `Key::hashed`")
            }
            Pattern::MonotonicIndex => (
                "an indexed value keeps rising or falling",
                "use `index(sharded = N)` or `index(scope = field)`, or drop the index",
            ),
            Pattern::HotReads => ("one entity takes many reads", "use `Datastore::replicated`"),
            Pattern::HotWrites => {
                ("one entity takes many writes", "use `Datastore::counter` or `Datastore::sharded`")
            }
            Pattern::NarrowDeletes => (
                "many keys in a narrow range are deleted",
                "scatter the keys, delete more slowly, or let entities expire with `expires`",
            ),
            Pattern::OutrunsRamp => (
                "its traffic outruns the 500/50/5 rule",
                "unless the kind is used to this rate, apply `Builder::ramp`",
            ),
        };
        write!(f, "hot spot in kind {:?}", self.kind)?;
        if let Some(name) = &self.property {
            write!(f, ", property {name:?}")?;
        }
        write!(f, ": {symptom}; {remedy}")
    }
}
