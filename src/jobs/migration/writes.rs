//! The application's writes.

use futures::StreamExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;

use super::found::Reads;
use super::group_commit::MAX_WRITES;
use super::route::Source;
use super::{Mapping, Migration};
use crate::client::Transaction;
use crate::client::internal::all_or_outcomes;
use crate::error::Result;
use crate::model::{AsKey, Entity, Key, Stored, Writable};

/// How many writes of one `_all` call are under way at once.
const UNDER_WAY: usize = 4 * MAX_WRITES;

impl<M: Mapping> Migration<M> {
    /// Stores `value`, whatever was there, as [`Datastore::put`](crate::Datastore::put) does.
    ///
    /// It fails as that does, with [`InvalidKey`](crate::ErrorKind::InvalidKey) if the mapping has
    /// no old key for it, and with [`InvalidValue`](crate::ErrorKind::InvalidValue) if the mapping
    /// does not turn its old form back into `value`.
    pub async fn put(&self, key: &Key<M::New>, value: &M::New) -> Result<()>
    where
        M::Old: Writable<Entity = M::Old>,
        M::New: Writable<Entity = M::New>,
    {
        if self.is_finished() {
            return self.db.put(key, value).await.map(drop);
        }
        let stage = |route, _| async move { Ok((self.stage_put(route, key, value)?, ())) };
        self.db.traced("migration.put", M::New::KIND, self.write(key, Reads::Nothing, stage)).await
    }

    /// Stores `value`, or fails with [`AlreadyExists`](crate::ErrorKind::AlreadyExists).
    pub async fn insert(&self, key: &Key<M::New>, value: M::New) -> Result<()> {
        if self.is_finished() {
            return self.db.insert(key, value).await.map(drop);
        }
        let value = &value;
        let stage = |route, found| async move {
            Ok((self.stage_insert(Source::Run(&found), route, key, value).await?, ()))
        };
        self.db.traced("migration.insert", M::New::KIND, self.write(key, Reads::Value, stage)).await
    }

    /// Edits the value and returns it, or fails with [`NotFound`](crate::ErrorKind::NotFound).
    ///
    /// Undeclared properties are kept. If someone else writes in between, or the phase has changed,
    /// `edit` runs again.
    pub async fn update(&self, key: &Key<M::New>, edit: impl FnMut(&mut M::New)) -> Result<M::New> {
        if self.is_finished() {
            return self.db.update(key, edit).await.map(Stored::into_inner);
        }
        let edit = &Mutex::new(edit);
        let stage = |route, found| async move {
            self.stage_update(Source::Run(&found), route, key, move |it| edit.lock()(it)).await
        };
        self.db.traced("migration.update", M::New::KIND, self.write(key, Reads::Value, stage)).await
    }

    /// Deletes the entity, if there is one.
    ///
    /// It fails with [`InvalidKey`](crate::ErrorKind::InvalidKey) if the mapping has no old key for
    /// it, and as [`Datastore::delete`](crate::Datastore::delete) does.
    pub async fn delete(&self, key: &Key<M::New>) -> Result<()> {
        if self.is_finished() {
            return self.db.delete(key).await;
        }
        let stage = |route, _| async move { Ok((self.stage_delete(route, key, None)?, ())) };
        self.db
            .traced("migration.delete", M::New::KIND, self.write(key, Reads::Nothing, stage))
            .await
    }

    /// [`put`](Self::put) for any number of entities.
    ///
    /// Each can fail on its own. The error is then as that of
    /// [`Datastore::put_all`](crate::Datastore::put_all), and has their
    /// [`outcomes`](crate::Error::outcomes).
    pub fn put_all<K: AsKey<Entity = M::New>>(
        &self,
        entities: impl IntoIterator<Item = (K, M::New)>,
    ) -> BoxFuture<'_, Result<()>>
    where
        M::Old: Writable<Entity = M::Old>,
        M::New: Writable<Entity = M::New>,
    {
        let put = move |key, value| async move { self.put(&key, &value).await };
        without_results(write_each(with_owned_keys(entities), put))
    }

    /// [`insert`](Self::insert) for any number of entities. It fails as [`put_all`](Self::put_all) does.
    pub fn insert_all<K: AsKey<Entity = M::New>>(
        &self,
        entities: impl IntoIterator<Item = (K, M::New)>,
    ) -> BoxFuture<'_, Result<()>> {
        let insert = move |key, value| async move { self.insert(&key, value).await };
        without_results(write_each(with_owned_keys(entities), insert))
    }

    /// [`update`](Self::update) for any number of keys, whose values come back in order. It fails as
    /// [`put_all`](Self::put_all) does.
    pub fn update_all<'a, K: AsKey<Entity = M::New>>(
        &'a self,
        keys: impl IntoIterator<Item = K>,
        edit: impl Fn(&mut M::New) + Send + Sync + 'a,
    ) -> BoxFuture<'a, Result<Vec<M::New>>> {
        let keys = with_owned_keys(keys.into_iter().map(|key| (key, ())));
        Box::pin(async move {
            let edit = &edit;
            write_each(keys, move |key, ()| async move { self.update(&key, edit).await }).await
        })
    }

    /// [`delete`](Self::delete) for any number of keys. It fails as [`put_all`](Self::put_all) does.
    pub fn delete_all<K: AsKey<Entity = M::New>>(
        &self,
        keys: impl IntoIterator<Item = K>,
    ) -> BoxFuture<'_, Result<()>> {
        let keys = with_owned_keys(keys.into_iter().map(|key| (key, ())));
        without_results(write_each(keys, move |key, ()| async move { self.delete(&key).await }))
    }

    /// [`put`](Self::put) in a transaction. It fails as that does.
    pub async fn put_in(&self, tx: &Transaction, key: &Key<M::New>, value: &M::New) -> Result<()>
    where
        M::Old: Writable<Entity = M::Old>,
        M::New: Writable<Entity = M::New>,
    {
        let route = self.route_in(tx, key).await?;
        self.add_in(tx, route, self.stage_put(route, key, value)?).await
    }

    /// [`insert`](Self::insert) in a transaction. It fails as that does.
    pub async fn insert_in(
        &self,
        tx: &Transaction,
        key: &Key<M::New>,
        value: M::New,
    ) -> Result<()> {
        let route = self.route_in(tx, key).await?;
        let staged = self.stage_insert(Source::Transaction(tx), route, key, &value).await?;
        self.add_in(tx, route, staged).await
    }

    /// [`update`](Self::update) in a transaction. It fails as that does.
    pub async fn update_in(
        &self,
        tx: &Transaction,
        key: &Key<M::New>,
        edit: impl FnOnce(&mut M::New),
    ) -> Result<M::New> {
        let route = self.route_in(tx, key).await?;
        let (staged, value) = self.stage_update(Source::Transaction(tx), route, key, edit).await?;
        self.add_in(tx, route, staged).await.map(|()| value)
    }

    /// [`delete`](Self::delete) in a transaction. It fails as that does.
    pub async fn delete_in(&self, tx: &Transaction, key: &Key<M::New>) -> Result<()> {
        self.stage_delete(self.route_in(tx, key).await?, key, None)?.add_to(tx)
    }
}

fn with_owned_keys<K: AsKey, V>(
    items: impl IntoIterator<Item = (K, V)>,
) -> Vec<(Key<K::Entity>, V)> {
    items.into_iter().map(|(key, value)| (key.as_key().clone(), value)).collect()
}

async fn write_each<N, V, T, F: Future<Output = Result<T>>>(
    items: Vec<(Key<N>, V)>,
    write: impl Fn(Key<N>, V) -> F,
) -> Result<Vec<T>> {
    let keys: Vec<_> = items.iter().map(|(key, _)| key.raw.clone()).collect();
    let writes = futures::stream::iter(items).map(|(key, value)| write(key, value));
    let results = writes.buffered(UNDER_WAY).collect().await;
    all_or_outcomes(keys.iter(), results)
}

fn without_results<'a>(
    written: impl Future<Output = Result<Vec<()>>> + Send + 'a,
) -> BoxFuture<'a, Result<()>> {
    Box::pin(async move { written.await.map(drop) })
}
