//! Gathers the writes of one commit, so that each entity has one mutation.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use foldhash::HashMap;
use smallvec::SmallVec;

use super::transforms::TransformCall;
use crate::client::Datastore;
use crate::error::{Error, ErrorKind, Result};
use crate::model::Version;
use crate::model::stored::RevisionReceiver;
use crate::rpc::mutation::{Condition, Mutation};
use crate::rpc::reply::EntityResult;
use crate::wire::key::RawKey;

/// A model's [`Datastore::insert_condition`].
pub(super) type InsertCondition = fn(&Datastore, Option<&EntityResult>) -> Condition;

#[derive(Default)]
pub(super) struct Buffer {
    /// In the order in which the entities were first written.
    pub entries: Vec<BufferedWrite>,
    positions: HashMap<RawKey, usize>,
    /// The version at which the transaction read each key, or `None` if nothing was stored.
    read: HashMap<RawKey, Option<Version>>,
    /// Drawn when it is first needed.
    pub random: Option<u32>,
    /// Whether a commit has taken its entries, so that a later one would be lost.
    is_taken: bool,
}

#[derive(Clone)]
pub(super) struct BufferedWrite {
    /// It has an empty patch if the entity has only been transformed.
    pub mutation: Mutation,
    /// They come after `mutation`, and are not yet part of it.
    pub transforms: Vec<Arc<dyn TransformCall>>,
    /// Set for an insert that an expired entity must not stop.
    pub insert_condition: Option<InsertCondition>,
    pub last_write: LastWrite,
}

/// The latest of the writes that were folded into one mutation.
#[derive(Clone)]
pub(super) struct LastWrite {
    /// Stands for the state that it left, until the commit. It is below zero, so no stored entity
    /// has it, and no other write in this process has it either.
    pub version: Version,
    /// Made once a value shows that state.
    receiver: Option<RevisionReceiver>,
}

impl LastWrite {
    fn new() -> Self {
        static NEXT: AtomicI64 = AtomicI64::new(-1);
        Self { version: Version(NEXT.fetch_sub(1, Relaxed)), receiver: None }
    }

    pub fn receiver(&mut self) -> RevisionReceiver {
        self.receiver.get_or_insert_default().clone()
    }
}

/// The values that wait to learn what a commit left, in the order of their entities' writes.
pub(super) struct RevisionReceivers(SmallVec<[(RawKey, RevisionReceiver); 1]>);

impl RevisionReceivers {
    pub fn of(entries: &[BufferedWrite]) -> Self {
        let receiver = |it: &BufferedWrite| {
            it.last_write.receiver.clone().map(|receiver| (it.mutation.key.clone(), receiver))
        };
        Self(entries.iter().filter_map(receiver).collect())
    }

    /// `mutations` are those of the same entries.
    pub fn in_order_of(self, mutations: &[Mutation]) -> Vec<Option<RevisionReceiver>> {
        let mut receivers = self.0.into_iter().peekable();
        let receiver_of = |it: &Mutation| Some(receivers.next_if(|(key, _)| *key == it.key)?.1);
        mutations.iter().map(receiver_of).collect()
    }
}

/// What a lookup sees of a key that has been written.
pub(super) enum Pending {
    Written(Box<Mutation>, Version, RevisionReceiver),
    Deleted,
}

pub(super) fn transaction_ended() -> Error {
    Error::misuse("this transaction has ended")
}

impl Buffer {
    pub fn take_entries(&mut self) -> Vec<BufferedWrite> {
        std::mem::replace(self, Self { is_taken: true, ..Self::default() }).entries
    }

    /// Whether the transaction has read the key, and nothing was stored.
    pub fn was_absent(&self, key: &RawKey) -> bool {
        self.read.get(&key.local()) == Some(&None)
    }
    pub fn note_read(&mut self, key: &RawKey, version: Option<Version>) {
        self.read.insert(key.local(), version);
    }

    pub fn pending(&mut self, key: &RawKey) -> Result<Option<Pending>> {
        let Some(entry) = self.entry(key) else { return Ok(None) };
        match &entry.mutation {
            _ if !entry.transforms.is_empty() => {
                let message = "the result of a transform is not known until the commit: read first";
                Err(Error::misuse(message).with_key(key))
            }
            Mutation { properties: None, .. } => Ok(Some(Pending::Deleted)),
            written => {
                let last = &mut entry.last_write;
                Ok(Some(Pending::Written(Box::new(written.clone()), last.version, last.receiver())))
            }
        }
    }

    /// What a write that is based on `version` must check. It is refused if the entity has been written
    /// here since, as it would be outside. `saved_as` is the last write of the value that is saved.
    pub fn condition(
        &mut self,
        key: &RawKey,
        version: Version,
        saved_as: Option<Version>,
    ) -> Result<Condition> {
        let Some(entry) = self.entry(key) else { return Ok(Condition::At(version)) };
        let current = entry.last_write.version;
        if version == current || saved_as == Some(current) {
            return Ok(Condition::Present);
        }
        let message = "this version was read before another write to the entity in the same commit, \
                       which this one would undo: read it again";
        Err(Error::new(ErrorKind::Conflict, message).with_key(key))
    }

    /// Adds a write. `Present` on one that is not a transform stands for a value that was read
    /// from this buffer.
    pub fn add(
        &mut self,
        mut new: Mutation,
        insert_condition: Option<InsertCondition>,
    ) -> Result<&mut BufferedWrite> {
        if self.is_taken {
            return Err(transaction_ended());
        }
        new.key = new.key.local();
        if let (Condition::At(version), Some(read)) = (new.condition, self.read.get(&new.key)) {
            if *read != Some(version) {
                return Err(new.condition.unmet().with_key(&new.key));
            }
            // The transaction guards what it read, and a race must look like contention.
            new.condition = Condition::None;
        }
        let last_write = LastWrite::new();
        let at = match self.positions.get(&new.key) {
            Some(&at) => {
                combine(&mut self.entries[at], new)?;
                self.entries[at].last_write = last_write;
                at
            }
            None => {
                self.positions.insert(new.key.clone(), self.entries.len());
                if self.entries.is_empty() {
                    // Most commits have one write, and a vector would start with room for four.
                    self.entries.reserve_exact(1);
                }
                self.entries.push(BufferedWrite {
                    mutation: new,
                    transforms: Vec::new(),
                    insert_condition,
                    last_write,
                });
                self.entries.len() - 1
            }
        };
        Ok(&mut self.entries[at])
    }

    fn entry(&mut self, key: &RawKey) -> Option<&mut BufferedWrite> {
        self.entries.get_mut(*self.positions.get(&key.local())?)
    }
}

/// Folds a later write into an earlier one, whose condition is the one on the stored entity.
fn combine(earlier: &mut BufferedWrite, later: Mutation) -> Result<()> {
    let exists = earlier.mutation.properties.is_some();
    let unmet = match later.condition {
        Condition::Absent if exists => Some(Condition::Absent),
        Condition::Present if !exists && later.patch.is_some() => Some(Condition::Present),
        Condition::Present if !exists => Some(Condition::At(Version::default())),
        _ => None,
    };
    if let Some(condition) = unmet {
        return Err(condition.unmet().with_key(&later.key));
    }
    if later.patch.is_none() {
        earlier.mutation.properties = later.properties;
        earlier.mutation.model = later.model;
        // A merge into the earlier write is also one into what that was merged into. But only its own
        // origin tells which name of a renamed property a `Record` has edited.
        let is_record = later.model.is_some_and(|model| model.kind.is_empty());
        if later.stored.is_none() || later.condition != Condition::Present || is_record {
            earlier.mutation.stored = later.stored;
            earlier.mutation.replaces = None;
        }
        earlier.mutation.patch = None;
        earlier.transforms.clear();
    }
    Ok(())
}

/// The mutations to send. A delete cannot itself require that the entity is absent or present, so
/// a write that does goes before it.
pub(super) fn into_mutations(entries: Vec<BufferedWrite>) -> Vec<Mutation> {
    let mut mutations = Vec::with_capacity(entries.len());
    for BufferedWrite { mut mutation, .. } in entries {
        if mutation.properties.is_none()
            && matches!(mutation.condition, Condition::Absent | Condition::Present)
        {
            let condition = std::mem::replace(&mut mutation.condition, Condition::None);
            mutations.push(Mutation::write(&mutation.key, condition, Vec::new()));
        }
        mutations.push(mutation);
    }
    mutations
}
