//! Writes that are encoded before it is known which transaction will take them.

use super::Writes;
use crate::client::Datastore;
use crate::error::Result;
use crate::model::description::Model;
use crate::model::save::draft::Draft;
use crate::model::stored::Revision;
use crate::model::{Entity, Key, Record, Stored};
use crate::rpc::mutation::{Condition, Mutation};

/// Checked and encoded writes, each to another entity.
#[derive(Default)]
pub(crate) struct Staged(pub(super) Vec<Mutation>);

impl Staged {
    /// `draft` is of a `T`, or of a record that holds one and a mark of the library's. Either way it
    /// keeps `T`'s indexes, for which only the values of `edited` count as unchanged.
    pub fn put<T: Entity, D: Entity>(
        &mut self,
        db: &Datastore,
        key: &Key<T>,
        draft: Draft<'_, D>,
        edited: Option<&Stored<T>>,
        condition: Condition,
    ) -> Result<()> {
        // A version below zero is that of the transaction's own write, which has yet to be judged.
        let stored = edited.filter(|it| it.version().0 >= 0).map(|it| it.origin.entity.clone());
        self.0.push(db.prepare_write(&key.raw, &draft, condition)?.by(Model::of::<T>(), stored));
        Ok(())
    }

    pub fn delete<T: Entity>(
        &mut self,
        db: &Datastore,
        key: &Key<T>,
        condition: Condition,
    ) -> Result<()> {
        db.prepare_delete::<T>(&key.raw, condition).map(|mutation| self.0.push(mutation))
    }

    pub fn touches<T>(&self, key: &Key<T>) -> bool {
        self.0.iter().any(|mutation| mutation.key.local() == key.raw.local())
    }

    /// The entities that they store, which have no version yet.
    pub fn entities(&self, db: &Datastore) -> Result<Vec<Stored<Record>>> {
        let decode = |Mutation { key, properties, .. }: &Mutation| {
            let key = Key::from_raw(key.clone());
            Some(Stored::decode(key, properties.as_ref()?, Revision::default(), db.partition()))
        };
        self.0.iter().filter_map(decode).collect()
    }

    /// Whether `later` can be folded into these. A delete cannot check that its entity was absent.
    pub fn can_take(&self, later: &Self) -> bool {
        let mut inserts = self.0.iter().filter(|it| it.condition == Condition::Absent);
        !inserts
            .any(|insert| later.0.iter().any(|it| it.key == insert.key && it.properties.is_none()))
    }

    /// Folds in writes that were staged on what these leave. An entity keeps its first condition.
    pub fn take(&mut self, later: Self) {
        for mutation in later.0 {
            if let Some(earlier) = self.0.iter_mut().find(|it| it.key == mutation.key) {
                let stored = mutation.stored.and(earlier.stored.take());
                *earlier = Mutation { condition: earlier.condition, stored, ..mutation };
            } else {
                self.0.push(mutation);
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn size(&self) -> usize {
        self.0.iter().map(Mutation::size).sum()
    }

    /// Adds them with their conditions. `writes` must have no other write to their entities.
    pub fn add_to(&self, writes: &Writes) -> Result<()> {
        self.0.iter().try_for_each(|mutation| writes.add(mutation.clone(), None))
    }
}
