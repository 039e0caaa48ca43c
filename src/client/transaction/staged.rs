//! Writes that are encoded before it is known which transaction will take them.

use super::Writes;
use crate::client::Datastore;
use crate::error::Result;
use crate::model::description::Model;
use crate::model::save::draft::Draft;
use crate::model::{Entity, Key, Record};
use crate::rpc::mutation::{Condition, Mutation};

/// Checked and encoded writes, each to another entity.
#[derive(Default)]
pub(crate) struct Staged(Vec<Mutation>);

impl Staged {
    pub fn put<T: Entity>(
        &mut self,
        db: &Datastore,
        key: &Key<T>,
        draft: Draft<'_, T>,
        condition: Condition,
    ) -> Result<()> {
        db.prepare_write(&key.raw, &draft, condition).map(|mutation| self.0.push(mutation))
    }

    /// Puts a record that holds a `T` and a mark of the library's, so that it keeps `T`'s indexes.
    pub fn put_as<T: Entity>(
        &mut self,
        db: &Datastore,
        key: &Key<T>,
        record: Draft<'_, Record>,
        condition: Condition,
    ) -> Result<()> {
        let mutation = db.prepare_write(&key.raw, &record, condition)?;
        self.0.push(Mutation { model: Some(Model::of::<T>()), ..mutation });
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

    pub fn size(&self) -> usize {
        self.0.iter().map(Mutation::size).sum()
    }

    /// Adds them with their conditions. `writes` must have no other write to their entities.
    pub fn add_to(&self, writes: &Writes) -> Result<()> {
        self.0.iter().try_for_each(|mutation| writes.add(mutation.clone(), None))
    }
}
