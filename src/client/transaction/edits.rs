//! A transaction's writes that read first, or that return what they wrote.

use super::{Transaction, Writes};
use crate::client::Datastore;
use crate::error::{Error, ErrorKind, Result};
use crate::model::save::draft::{Base, Draft};
use crate::model::stored::Revision;
use crate::model::{Entity, Key, Root, Stored};
use crate::rpc::mutation::Condition;

impl Transaction {
    /// Reads the entity, edits it and saves it, or fails with [`NotFound`](crate::ErrorKind::NotFound).
    ///
    /// The result has its `updated` time at once. It gets its new [version](Stored::version) when
    /// the transaction commits, unless the entity is written again before that. Until then it has
    /// one that no conditional write accepts.
    pub async fn update<T: Entity>(
        &self,
        key: &Key<T>,
        edit: impl FnOnce(&mut T),
    ) -> Result<Stored<T>> {
        self.try_update(key, |value| {
            edit(value);
            Ok(())
        })
        .await
    }

    /// Like [`update`](Self::update), for an edit that can refuse. Then this call writes nothing.
    pub async fn try_update<T: Entity, E: From<Error>>(
        &self,
        key: &Key<T>,
        edit: impl FnOnce(&mut T) -> Result<(), E>,
    ) -> Result<Stored<T>, E> {
        let mut stored =
            self.get(key).await?.ok_or_else(|| Condition::Present.unmet().with_key(&key.raw))?;
        let base = Base::of_unedited(&stored);
        edit(&mut stored)?;
        self.save_if_edited(&mut stored, base)?;
        Ok(stored)
    }

    /// Like [`update`](Self::update), but a missing entity starts as `initial()`, and is edited too.
    ///
    /// It fails as [`get`](Self::get) and [`Writes::put`](crate::Writes::put) do.
    pub async fn update_or_insert<T: Entity>(
        &self,
        key: &Key<T>,
        initial: impl FnOnce() -> T,
        edit: impl FnOnce(&mut T),
    ) -> Result<Stored<T>> {
        let Some(mut stored) = self.get(key).await? else {
            let mut value = initial();
            edit(&mut value);
            return self.insert_after_read(key, value);
        };
        let base = Base::of_unedited(&stored);
        edit(&mut stored);
        self.save_if_edited(&mut stored, base)?;
        Ok(stored)
    }

    /// The entity, which is written as `initial()` if there is none.
    ///
    /// It fails as [`get`](Self::get) and [`Writes::put`](crate::Writes::put) do.
    pub async fn get_or_insert<T: Entity>(
        &self,
        key: &Key<T>,
        initial: impl FnOnce() -> T,
    ) -> Result<Stored<T>> {
        match self.get(key).await? {
            Some(found) => Ok(found),
            None => self.insert_after_read(key, initial()),
        }
    }

    /// An insert that fails at once if the key is taken, and not at the commit.
    pub(in crate::client) async fn insert_stored<T: Entity>(
        &self,
        key: &Key<T>,
        value: T,
    ) -> Result<Stored<T>> {
        match self.get(key).await {
            Ok(None) => self.insert_after_read(key, value),
            Err(error) if error.kind() != ErrorKind::Decode => Err(error),
            _ => Err(Condition::Absent.unmet().with_key(&key.raw)),
        }
    }

    pub(in crate::client) async fn create_stored<T: Root>(&self, value: T) -> Result<Stored<T>> {
        let key = self.new_key(None).await?;
        self.add_new(&key, value, Condition::Absent)
    }

    /// For a key at which this transaction has found no entity, or an expired one.
    fn insert_after_read<T: Entity>(&self, key: &Key<T>, value: T) -> Result<Stored<T>> {
        // The transaction guards what it read, and a race must look like contention.
        let is_free = self.buffer.lock().was_absent(&key.raw);
        self.add_new(key, value, if is_free { Condition::None } else { Condition::Absent })
    }
}

impl Writes {
    /// Adds a bare value, and returns it as [`Transaction::update`] would.
    fn add_new<T: Entity>(
        &self,
        key: &Key<T>,
        value: T,
        condition: Condition,
    ) -> Result<Stored<T>> {
        let mutation = self.db.prepare_write(&key.raw, &Draft::bare(&value), condition)?;
        let origin = self.db.origin_of(mutation.properties.clone().unwrap_or_default());
        let may_meet_expired = T::SCHEMA.expires.is_some() && condition == Condition::Absent;
        let insert_condition = may_meet_expired.then_some(Datastore::insert_condition::<T> as _);
        let mut entry = self.add_entry(mutation, insert_condition)?;
        let saved_as = entry.last_write.version;
        let receiver = entry.last_write.receiver();
        drop(entry);
        let mut stored = Stored::written(key.relative(), value, origin, Revision::default());
        stored.saved_as.set(saved_as);
        stored.awaited = Some(receiver);
        Ok(stored)
    }
}
