//! Gathers the writes of one commit, so that each entity has one mutation.

use bytes::Bytes;
use foldhash::HashMap;

use crate::client::Datastore;
use crate::error::{Error, ErrorKind, Result};
use crate::model::Version;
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
}

pub(super) struct BufferedWrite {
    pub mutation: Mutation,
    /// Set for an insert that an expired entity must not stop.
    pub insert_condition: Option<InsertCondition>,
    /// What a value that is read back from here has for a version. It is below zero, so no stored
    /// entity has it, and each write changes it.
    version: Version,
    /// The copy that made the last write, if that was a `save`.
    saved_from: Option<CopyId>,
}

/// Tells the copies of an entity apart by the bytes that each was read from. It keeps those alive,
/// so that no later copy can get their address.
#[derive(Clone)]
pub(super) struct CopyId(pub Bytes);

impl PartialEq for CopyId {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_ptr() == other.0.as_ptr()
    }
}

/// What a lookup sees of a key that has been written.
pub(super) enum Pending {
    Written(Vec<u8>, Version),
    Deleted,
}

impl Buffer {
    pub fn note_read(&mut self, key: &RawKey, version: Option<Version>) {
        self.read.insert(key.local(), version);
    }

    pub fn pending(&self, key: &RawKey) -> Result<Option<Pending>> {
        let Some(entry) = self.entry(key) else { return Ok(None) };
        match &entry.mutation {
            Mutation { patch: Some(_), .. } => {
                let message = "the result of a transform is not known until the commit: read first";
                Err(Error::misuse(message).with_key(key))
            }
            Mutation { properties: None, .. } => Ok(Some(Pending::Deleted)),
            Mutation { properties: Some(properties), .. } => {
                Ok(Some(Pending::Written(properties.clone(), entry.version)))
            }
        }
    }

    /// What a write that is based on `version` must check. It is refused if the entity has been written
    /// here since, as it would be outside, unless by a `save` of the same copy.
    pub fn condition(
        &self,
        key: &RawKey,
        version: Version,
        copy: Option<&CopyId>,
    ) -> Result<Condition> {
        let Some(entry) = self.entry(key) else { return Ok(Condition::At(version)) };
        let is_last_writer = copy.is_some() && copy == entry.saved_from.as_ref();
        if version == entry.version || is_last_writer {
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
        saved_from: Option<CopyId>,
    ) -> Result<()> {
        new.key = new.key.local();
        if let (Condition::At(version), Some(read)) = (new.condition, self.read.get(&new.key)) {
            if *read != Some(version) {
                return Err(new.condition.unmet().with_key(&new.key));
            }
            // The transaction guards what it read, and a race must look like contention.
            new.condition = Condition::None;
        }
        match self.positions.get(&new.key).and_then(|&at| self.entries.get_mut(at)) {
            Some(entry) => {
                combine(&mut entry.mutation, new)?;
                entry.version = Version(entry.version.0 - 1);
                entry.saved_from = saved_from;
                Ok(())
            }
            None => {
                self.positions.insert(new.key.clone(), self.entries.len());
                self.entries.push(BufferedWrite {
                    mutation: new,
                    insert_condition,
                    version: Version(-1),
                    saved_from,
                });
                Ok(())
            }
        }
    }

    fn entry(&self, key: &RawKey) -> Option<&BufferedWrite> {
        self.entries.get(*self.positions.get(&key.local())?)
    }
}

/// Folds a later write into an earlier one, whose condition is the one on the stored entity.
fn combine(earlier: &mut Mutation, later: Mutation) -> Result<()> {
    let exists = earlier.properties.is_some();
    let unmet = match later.condition {
        Condition::Absent if exists => Some(Condition::Absent),
        Condition::Present if !exists && later.patch.is_some() => Some(Condition::Present),
        Condition::Present if !exists => Some(Condition::At(Version::default())),
        _ => None,
    };
    if let Some(condition) = unmet {
        return Err(condition.unmet().with_key(&later.key));
    }
    match (later.patch, &mut earlier.patch) {
        (None, _) => {
            earlier.properties = later.properties;
            earlier.patch = None;
        }
        (Some(patch), Some(first)) => first.transforms.extend(patch.transforms),
        (Some(mut patch), none) => {
            patch.mask = None;
            *none = Some(patch);
        }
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
