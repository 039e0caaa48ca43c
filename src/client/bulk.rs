//! Writes of many entities. They are not atomic: each entity has its own outcome.

use std::fmt;

use futures::StreamExt;
use futures::future::{BoxFuture, join_all};

use super::Datastore;
use crate::batch::writes::Mutations;
use crate::error::{Error, ErrorKind, Result};
use crate::model::save::draft::Draft;
use crate::model::stored::{Origin, Revision};
use crate::model::{AsKey, Entity, Key, Record, Root, Stored, Writable};
use crate::rpc::call::Call;
use crate::rpc::failure::runtime_ended;
use crate::rpc::mutation::{Condition, Mutation};
use crate::wire::key::RawKey;

/// How many entities `update_all` edits at a time: one full commit.
const PARALLEL_UPDATES: usize = 500;

/// What became of one entity in a failed write of many; see [`Error::outcomes`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Outcome {
    /// The entity's key. For `create_all`, this is where it is if it was stored.
    pub key: Key<Record>,
    /// Whether it was stored.
    pub status: WriteStatus,
}

/// Whether a write was stored.
#[derive(Debug, Clone)]
pub enum WriteStatus {
    /// It was.
    Stored,
    /// It was not, and will not be.
    NotStored(Error),
    /// It may have been, or may yet be.
    Unknown(Error),
}

impl Error {
    /// After a failed write of many entities, what became of each, in the caller's order.
    ///
    /// It is empty if the call failed before anything was sent, and so nothing was stored.
    pub fn outcomes(&self) -> &[Outcome] {
        self.detail::<Vec<Outcome>>().map_or(&[], Vec::as_slice)
    }

    /// The error of a write of many, of whose failures this is the worst.
    pub(crate) fn for_many(&self, any_stored: bool, tally: fmt::Arguments<'_>) -> Self {
        let is_partial = any_stored && self.kind() != ErrorKind::OutcomeUnknown;
        let kind = if is_partial { ErrorKind::PartlyStored } else { self.kind() };
        let error = Self::new(kind, format!("{tally}; first: {self}")).caused_by(self.clone());
        self.key().cloned().into_iter().fold(error, Self::with_detail)
    }
}

impl Datastore {
    /// [`put`](Self::put) for any number of entities. Of two with one key, the later stays.
    ///
    /// All are checked before any is sent. After that each can fail on its own: the error is then
    /// [`OutcomeUnknown`](ErrorKind::OutcomeUnknown) if any is in doubt, else
    /// [`PartlyStored`](ErrorKind::PartlyStored) if any was stored, and has their
    /// [`outcomes`](Error::outcomes). For all or nothing, use [`commit`](Self::commit).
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
            let written = call.end(self.write_each(&call, &entities, prepare).await)?;
            call.end(sum_up(entities.iter().map(|(key, _)| &key.as_key().raw), written).map(drop))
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
            let prepare = |key: &K| self.prepare_delete(&key.as_key().raw, Condition::None);
            let written = call.end(self.write_each(&call, &keys, prepare).await)?;
            call.end(sum_up(keys.iter().map(|key| &key.as_key().raw), written).map(drop))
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
            let keys = call.end(self.new_keys(&call, None, values.len()).await)?;
            call.end(self.insert_each(&call, keys.into_iter().zip(values).collect()).await)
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
            call.end(self.insert_each(&call, entities).await)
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
            };
            let written = call.end(self.write_each_kept(&call, &entities, prepare).await)?;
            let saved = entities.iter_mut().zip(written).map(|(stored, written)| {
                written.map(|(origin, revision)| stored.rewritten(origin, revision))
            });
            let saved = saved.collect();
            call.end(sum_up(entities.iter().map(|stored| &stored.key.raw), saved).map(drop))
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
            let (keys, edit) = (&keys, &edit);
            let updates =
                futures::stream::iter(0..keys.len()).map(|at| self.update(&keys[at], edit));
            let updated = updates.buffered(PARALLEL_UPDATES).collect().await;
            sum_up(keys.iter().map(|key| &key.raw), updated)
        })
    }

    /// Puts each value, or deletes where there is none. Unlike in `put_all`, one that is invalid
    /// fails alone.
    pub(crate) async fn write_all<I, V: Writable>(
        &self,
        items: &[I],
        parts: fn(&I) -> (&Key<V::Entity>, Option<&V>),
    ) -> Vec<Result<()>> {
        let call = self.bulk_call("bulk_write", V::Entity::KIND, items.len());
        let mut results = vec![Ok(()); items.len()];
        let prepare = |(item, result): (&I, &mut Result<()>)| {
            let mutation = match parts(item) {
                (key, Some(value)) => self.prepare_write(&key.raw, &value.draft(), Condition::None),
                (key, None) => self.prepare_delete(&key.raw, Condition::None),
            };
            mutation.map(|it| Mutations::from_buf([it])).map_err(|error| *result = Err(error)).ok()
        };
        let jobs = || Ok(Vec::from_iter(items.iter().zip(&mut results).filter_map(prepare)));
        let mut written =
            call.end(self.submit(&call, jobs).await).map(|it| Vec::from_iter(it).into_iter());
        for (item, result) in items.iter().zip(&mut results).filter(|(_, it)| it.is_ok()) {
            let outcome = match &mut written {
                Ok(written) => written.next().unwrap_or_else(|| Err(runtime_ended())).map(drop),
                Err(error) => Err(error.clone()),
            };
            *result = outcome.map_err(|error| error.with_key(&parts(item).0.raw));
        }
        results
    }

    async fn insert_each<T: Entity>(
        &self,
        call: &Call,
        entities: Vec<(Key<T>, T)>,
    ) -> Result<Vec<Stored<T>>> {
        let prepare = |(key, value): &(Key<T>, T)| {
            self.prepare_write(&key.raw, &Draft::new_entity(value), Condition::Absent)
        };
        let mut written = self.write_each_kept(call, &entities, prepare).await?;
        let mut second_tries = Vec::new();
        for ((key, value), written) in entities.iter().zip(&mut written) {
            if self.may_be_expired::<T, _>(written) {
                second_tries
                    .push(async { *written = self.replace_expired(call, key, value).await });
            }
        }
        join_all(second_tries).await;
        let written = sum_up(entities.iter().map(|(key, _)| &key.raw), written)?;
        let stored = |((key, value), (origin, revision)): ((Key<T>, T), _)| {
            Stored::written(key.local(), value, origin, revision)
        };
        Ok(entities.into_iter().zip(written).map(stored).collect())
    }

    async fn write_each_kept<I>(
        &self,
        call: &Call,
        items: &[I],
        prepare: impl Fn(&I) -> Result<Mutation>,
    ) -> Result<Vec<Result<(Origin, Revision)>>> {
        let mut origins = Vec::with_capacity(items.len());
        let keep =
            |item: &I| prepare(item).inspect(|mutation| origins.push(self.origin_of(mutation)));
        let written = self.write_each(call, items, keep).await?;
        Ok(origins
            .into_iter()
            .zip(written)
            .map(|(origin, written)| Ok((origin, written?)))
            .collect())
    }

    async fn write_each<I>(
        &self,
        call: &Call,
        items: &[I],
        mut prepare: impl FnMut(&I) -> Result<Mutation>,
    ) -> Result<Vec<Result<Revision>>> {
        let prepare_all = || {
            let mut jobs = Vec::with_capacity(items.len());
            for item in items {
                jobs.push(Mutations::from_buf([prepare(item)?]));
            }
            Ok(jobs)
        };
        let written = self.submit(call, prepare_all).await?;
        Ok(written.map(|written| Ok(written?.first().copied().unwrap_or_default())).collect())
    }
}

/// All the results, or one error that has the outcome of each.
fn sum_up<'a, T>(
    keys: impl Iterator<Item = &'a RawKey>,
    results: Vec<Result<T>>,
) -> Result<Vec<T>> {
    let is_unknown = |error: &&Error| error.kind() == ErrorKind::OutcomeUnknown;
    let errors = || results.iter().filter_map(|result| result.as_ref().err());
    let Some(worst) = errors().find(is_unknown).or(errors().next()).cloned() else {
        return Ok(results.into_iter().flatten().collect());
    };
    let (failed, unknown) = (errors().count(), errors().filter(is_unknown).count());
    let stored = results.len() - failed;
    let tally =
        format_args!("{stored} stored, {} not stored and {unknown} unknown", failed - unknown);
    let error = worst.for_many(stored > 0, tally);
    let outcome = |(key, result): (&RawKey, Result<T>)| {
        let status = match result {
            Ok(_) => WriteStatus::Stored,
            Err(error) if is_unknown(&&error) => WriteStatus::Unknown(error.with_key(key)),
            Err(error) => WriteStatus::NotStored(error.with_key(key)),
        };
        Outcome { key: Key::from_raw(key.clone()), status }
    };
    Err(error.with_detail(keys.zip(results).map(outcome).collect::<Vec<_>>()))
}
