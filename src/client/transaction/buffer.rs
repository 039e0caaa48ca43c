//! Gathers the writes of one commit, so that each entity has one mutation.

use foldhash::HashMap;

use crate::client::Datastore;
use crate::client::rpc::mutation::{Condition, Mutation};
use crate::error::{Error, ErrorKind, Result};
use crate::model::Version;
use crate::model::path::RawKey;

/// Whether a stored entity counts as absent for a handle.
pub(super) type Hides = fn(&Datastore, &[u8]) -> bool;

#[derive(Default)]
pub(super) struct Buffer {
    /// In the order in which the entities were first written.
    pub entries: Vec<Entry>,
    positions: HashMap<RawKey, usize>,
    /// The version at which the transaction read each key, or `None` if nothing was stored.
    read: HashMap<RawKey, Option<Version>>,
}

pub(super) struct Entry {
    pub mutation: Mutation,
    /// Set for an insert that an expired entity must not stop.
    pub hides: Option<Hides>,
}

/// What a lookup sees of a key that has been written.
pub(super) enum Pending {
    Written(Vec<u8>),
    Deleted,
}

impl Buffer {
    pub fn note_read(&mut self, key: &RawKey, version: Option<Version>) {
        self.read.insert(key.local(), version);
    }

    pub fn pending(&self, key: &RawKey) -> Result<Option<Pending>> {
        let Some(entry) = self.positions.get(&key.local()).and_then(|&at| self.entries.get(at))
        else {
            return Ok(None);
        };
        match &entry.mutation {
            Mutation { patch: Some(_), .. } => {
                let message = "the result of a transform is not known until the commit: read first";
                Err(Error::new(ErrorKind::Misuse, message).about(key))
            }
            Mutation { properties, .. } => {
                Ok(Some(properties.clone().map_or(Pending::Deleted, Pending::Written)))
            }
        }
    }

    /// Adds a write. `Present` on one that is not a transform stands for a value that was read
    /// from this buffer.
    pub fn add(&mut self, mut new: Mutation, hides: Option<Hides>) -> Result<()> {
        new.key = new.key.local();
        if let (Condition::At(version), Some(read)) = (new.condition, self.read.get(&new.key)) {
            if *read != Some(version) {
                return Err(new.condition.unmet().about(&new.key));
            }
            // The transaction guards what it read, and a race must look like contention.
            new.condition = if new.properties.is_some() && self.positions.contains_key(&new.key) {
                Condition::Present
            } else {
                Condition::None
            };
        }
        match self.positions.get(&new.key).and_then(|&at| self.entries.get_mut(at)) {
            Some(entry) => combine(&mut entry.mutation, new),
            None => {
                self.positions.insert(new.key.clone(), self.entries.len());
                self.entries.push(Entry { mutation: new, hides });
                Ok(())
            }
        }
    }

    pub fn has(&self, key: &RawKey) -> bool {
        self.positions.contains_key(&key.local())
    }
}

/// Folds a later write into an earlier one, whose condition is the one on the stored entity.
fn combine(earlier: &mut Mutation, later: Mutation) -> Result<()> {
    let exists = earlier.properties.is_some();
    let unmet = |condition: Condition| Err(condition.unmet().about(&later.key));
    match (later.condition, earlier.condition) {
        (Condition::Absent, _) if exists => return unmet(Condition::Absent),
        (Condition::Present, _) if !exists && later.patch.is_some() => {
            return unmet(Condition::Present);
        }
        (Condition::Present | Condition::At(_), _) if !exists => {
            return unmet(Condition::At(Version::default()));
        }
        (Condition::At(_), Condition::None | Condition::Present) => {
            earlier.condition = later.condition
        }
        (Condition::At(_), first) if first != later.condition => return unmet(later.condition),
        _ => {}
    }
    match (later.patch, &mut earlier.patch) {
        (None, _) => (earlier.properties, earlier.patch) = (later.properties, None),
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
pub(super) fn into_mutations(entries: Vec<Entry>) -> Vec<Mutation> {
    let mut mutations = Vec::with_capacity(entries.len());
    for Entry { mut mutation, .. } in entries {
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
