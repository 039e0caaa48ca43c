//! Writes of many entities. They are not atomic: each entity has its own outcome.

use futures::StreamExt;
use futures::future::{BoxFuture, join_all};

use super::Datastore;
use super::edit::infallible;
use super::outcomes::all_or_outcomes;
use super::submit::{Targets, WriteResults, with_receipts};
use crate::batch::editor::EditKind;
use crate::batch::writes::{Returning, Written};
use crate::error::Result;
use crate::model::save::draft::Draft;
use crate::model::{AsKey, Entity, Key, Root, Stored, Writable};
use crate::rpc::call::{Call, Length};
use crate::rpc::commit::WRITES_PER_COMMIT;
use crate::rpc::mutation::{Condition, Mutation};
use crate::transport::Rpc;
use crate::wire::key::RawKey;

impl Datastore {
    /// [`put`](Self::put) for any number of entities. Of two with one key, the later stays.
    ///
    /// All are checked before any is sent. After that each can fail on its own: the error is then
    /// [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown) if any is in doubt, else
    /// [`PartlyStored`](crate::ErrorKind::PartlyStored) if any was stored, and has their
    /// [`outcomes`](crate::Error::outcomes). For all or nothing, use [`commit`](Self::commit).
    pub fn put_all<'a, K, V>(
        &'a self,
        entities: impl IntoIterator<Item = (K, V)>,
    ) -> BoxFuture<'a, Result<()>>
    where
        K: AsKey<Entity = V::Entity> + Send + Sync + 'a,
        V: Writable + Send + Sync + 'a,
    {
        let entities = Vec::from_iter(entities);
        Box::pin(async move {
            let call = self.bulk_call("put_all", V::Entity::KIND, entities.len());
            let prepare = |(key, value): &(K, V)| {
                self.prepare_write(&key.as_key().raw, &value.draft(), Condition::None)
            };
            let targets = Targets { items: &entities, key_of: |(key, _)| &key.as_key().raw };
            let written = self.write_many(&call, targets, Returning::Revision, prepare).await;
            let keys = entities.iter().map(|(key, _)| &key.as_key().raw);
            call.end(written.and_then(|written| all_stored(keys, written)))
        })
    }

    /// [`delete`](Self::delete) for any number of keys. It fails as [`put_all`](Self::put_all) does.
    pub fn delete_all<'a, K: AsKey + Send + Sync + 'a>(
        &'a self,
        keys: impl IntoIterator<Item = K>,
    ) -> BoxFuture<'a, Result<()>> {
        let keys = Vec::from_iter(keys);
        Box::pin(async move {
            let call = self.bulk_call("delete_all", K::Entity::KIND, keys.len());
            let prepare =
                |key: &K| self.prepare_delete::<K::Entity>(&key.as_key().raw, Condition::None);
            let targets = Targets { items: &keys, key_of: |key| &key.as_key().raw };
            let written = self.write_many(&call, targets, Returning::Revision, prepare).await;
            let keys = keys.iter().map(|key| &key.as_key().raw);
            call.end(written.and_then(|written| all_stored(keys, written)))
        })
    }

    /// [`create`](Self::create) for any number of values, which come back in order. It fails as
    /// [`put_all`](Self::put_all) does.
    pub fn create_all<T: Root>(
        &self,
        values: impl IntoIterator<Item = T>,
    ) -> BoxFuture<'_, Result<Vec<Stored<T>>>> {
        let values = Vec::from_iter(values);
        Box::pin(async move {
            let call = self.bulk_call("create_all", T::KIND, values.len());
            let keys = call.end_if_failed(self.new_keys(&call, None, values.len()).await)?;
            let entities = keys.into_iter().zip(values).collect();
            call.end(self.insert_many(&call, entities, Returning::Created).await)
        })
    }

    /// [`insert`](Self::insert) for any number of entities, which come back in order. It fails as
    /// [`put_all`](Self::put_all) does.
    pub fn insert_all<K: AsKey>(
        &self,
        entities: impl IntoIterator<Item = (K, K::Entity)>,
    ) -> BoxFuture<'_, Result<Vec<Stored<K::Entity>>>> {
        let entities: Vec<_> =
            entities.into_iter().map(|(key, value)| (key.as_key().clone(), value)).collect();
        Box::pin(async move {
            let call = self.bulk_call("insert_all", K::Entity::KIND, entities.len());
            call.end(self.insert_many(&call, entities, Returning::Entity).await)
        })
    }

    /// [`save`](Self::save) for any number of entities. It fails as [`put_all`](Self::put_all)
    /// does, and those that were stored have their new versions even then.
    pub fn save_all<'a, T: Entity>(
        &'a self,
        entities: impl IntoIterator<Item = &'a mut Stored<T>>,
    ) -> BoxFuture<'a, Result<()>> {
        let mut entities = Vec::from_iter(entities);
        Box::pin(async move {
            let call = self.bulk_call("save_all", T::KIND, entities.len());
            let prepare = |it: &&mut Stored<T>| {
                self.prepare_write(&it.key.raw, &it.draft(), Condition::At(it.version()))
                    .map(Mutation::in_place)
            };
            let targets = Targets { items: &entities, key_of: |stored| &stored.key.raw };
            let written = self.write_many(&call, targets, Returning::Entity, prepare).await;
            let saved = entities
                .iter_mut()
                .zip(call.end_if_failed(written)?.into_each())
                .map(|(stored, written)| written.map(|written| self.note_saved(stored, written)));
            let saved = saved.collect();
            call.end(all_or_outcomes(entities.iter().map(|it| &it.key.raw), saved).map(drop))
        })
    }

    /// [`update`](Self::update) for any number of keys, whose entities come back in order. It
    /// fails as [`put_all`](Self::put_all) does, except that each value is checked on its own.
    pub fn update_all<'a, K: AsKey>(
        &'a self,
        keys: impl IntoIterator<Item = K>,
        edit: impl Fn(&mut K::Entity) + Send + Sync + 'a,
    ) -> BoxFuture<'a, Result<Vec<Stored<K::Entity>>>> {
        let keys: Vec<_> = keys.into_iter().map(|key| key.as_key().clone()).collect();
        Box::pin(async move {
            let call = self.bulk_call("update_all", K::Entity::KIND, keys.len());
            let whole =
                if call.length == Length::Long { with_receipts(&call) } else { call.clone() };
            let update = |at: usize| {
                let part = self.part_of(&whole);
                let edited =
                    self.edit(part, &keys[at], EditKind::Shared, || None, infallible(&edit));
                async { edited.await? }
            };
            let updates = futures::stream::iter(0..keys.len()).map(update);
            let updated = updates.buffered(WRITES_PER_COMMIT).collect().await;
            call.end(all_or_outcomes(keys.iter().map(|key| &key.raw), updated))
        })
    }

    /// A short call for one read and write of `call`, with the time that is left to it.
    fn part_of(&self, call: &Call) -> Call {
        let service = &self.shared.service;
        let read_by = service.renewed_deadline(call, Rpc::Lookup);
        let written_by = service.renewed_deadline(call, Rpc::Commit);
        Call { deadline: read_by.min(written_by), length: Length::Short, ..call.clone() }
    }

    async fn insert_many<T: Entity>(
        &self,
        call: &Call,
        entities: Vec<(Key<T>, T)>,
        returning: Returning,
    ) -> Result<Vec<Stored<T>>> {
        let prepare = |(key, value): &(Key<T>, T)| {
            self.prepare_write(&key.raw, &Draft::bare(value), Condition::Absent)
        };
        let targets = Targets { items: &entities, key_of: |(key, _)| &key.raw };
        let mut results = self.write_many(call, targets, returning, prepare).await?.into_each();
        let mut second_tries = Vec::new();
        for ((key, value), result) in entities.iter().zip(&mut results) {
            if let Err(taken) = result
                && self.may_have_met_expired::<T>(taken)
            {
                let second_try = self.insert_over_expired(call, key, value, taken.clone());
                second_tries.push(async { *result = second_try.await });
            }
        }
        join_all(second_tries).await;
        let written = all_or_outcomes(entities.iter().map(|(key, _)| &key.raw), results)?;
        let stored = |((key, value), written): ((Key<T>, T), Written)| {
            self.newly_stored(&key, value, written)
        };
        Ok(entities.into_iter().zip(written).map(stored).collect())
    }
}

/// [`all_or_outcomes`], for a call that returns nothing.
fn all_stored<'a>(keys: impl Iterator<Item = &'a RawKey>, results: WriteResults) -> Result<()> {
    if results.are_all_stored() {
        return Ok(());
    }
    all_or_outcomes(keys, results.into_each()).map(drop)
}
