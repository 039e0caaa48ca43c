//! Reads by key.

use std::collections::HashMap;

use futures::future::BoxFuture;
use futures::{StreamExt, TryStreamExt};

use super::Datastore;
use crate::batch::lookups::{LookupResult, PendingLookup};
use crate::batch::{Placement, Results, collect_small};
use crate::error::{Error, Result};
use crate::model::{AsKey, Entity, Key, Stored};
use crate::rpc::call::{Call, RpcContext};
use crate::rpc::lookup::KEYS_PER_LOOKUP;
use crate::rpc::reply::EntityResult;
use crate::rpc::request::LookupMask;
use crate::rpc::session::View;
use crate::traffic::{Action, Operation};
use crate::transport::Rpc;
use crate::wire::key::RawKey;

const PARALLEL_LOOKUPS: usize = 16;

/// A key with or without its type.
pub(super) trait AsRawKey: Sync {
    fn as_raw(&self) -> &RawKey;
}

impl AsRawKey for RawKey {
    fn as_raw(&self) -> &RawKey {
        self
    }
}

impl<K: AsKey + Sync> AsRawKey for K {
    fn as_raw(&self) -> &RawKey {
        &self.as_key().raw
    }
}

impl Datastore {
    /// The entity with this key, if there is one.
    ///
    /// Concurrent calls share RPCs, and a lone one leaves at once. It sees every write that had
    /// returned when it was issued.
    ///
    /// It fails with [`Decode`](crate::ErrorKind::Decode) if the entity does not fit the model, and
    /// [as any call can](Self#errors).
    pub async fn get<T: Entity>(&self, key: &Key<T>) -> Result<Option<Stored<T>>> {
        let call = self.call("get", T::KIND);
        let found = self.look_up_one(&call, &key.raw).await;
        call.end(found.and_then(|found| self.decode(key, found)))
    }

    /// The entities with these keys, in the same order. There may be any number, and repeats.
    ///
    /// One entity that does not decode fails the call. To go on past it, read each with
    /// [`get`](Self::get), concurrently.
    pub fn get_all<'a, K: AsKey + Send + Sync + 'a>(
        &'a self,
        keys: impl IntoIterator<Item = K>,
    ) -> BoxFuture<'a, Result<Vec<Option<Stored<K::Entity>>>>> {
        let keys: Vec<K> = keys.into_iter().collect();
        Box::pin(async move {
            let call = self.call("get_all", K::Entity::KIND).on_entities(keys.len());
            let rows = async {
                let found = self.look_up(&call, &keys, &self.options.view).await?;
                let mut rows = Vec::with_capacity(keys.len());
                for (key, found) in keys.iter().zip(found) {
                    rows.push(self.decode(key.as_key(), found?)?);
                }
                Ok(rows)
            };
            call.end(rows.await)
        })
    }

    /// The entities that `rows` refer to, in one lookup. Those that do not exist are left out.
    ///
    /// It fails as [`get_all`](Self::get_all) does.
    ///
    /// ```
    /// # use typed_datastore::{Datastore, Entity, Key};
    /// # #[derive(Entity)] struct User { name: String }
    /// # #[derive(Entity)] struct Task { owner: Key<User> }
    /// # #[tokio::main] async fn main() -> typed_datastore::Result<()> {
    /// # let db = Datastore::in_memory();
    /// # let ada = db.create(User { name: "Ada".into() }).await?;
    /// # db.create(Task { owner: ada.key().clone() }).await?;
    /// let page = db.query::<Task>().page(50, None).await?;
    /// let owners = db.get_referenced(&page.items, |task| [&task.owner]).await?;
    /// for task in &page.items {
    ///     let owner = owners.get(&task.owner).map_or("nobody", |owner| &owner.name);
    ///     assert_eq!(owner, "Ada");
    /// }
    /// # Ok(()) }
    /// ```
    pub fn get_referenced<'a, R, U: Entity, I: IntoIterator<Item = &'a Key<U>>>(
        &'a self,
        rows: &'a [R],
        references: impl FnMut(&'a R) -> I,
    ) -> BoxFuture<'a, Result<HashMap<Key<U>, Stored<U>>>> {
        by_key(self.get_all(self.without_repeats(rows.iter().flat_map(references))))
    }

    pub(super) fn without_repeats<'k, T>(
        &self,
        keys: impl Iterator<Item = &'k Key<T>>,
    ) -> Vec<&'k Key<T>> {
        let mut seen = foldhash::HashSet::default();
        // A key from another namespace can equal one from this, and must not pass as its repeat.
        let is_wanted = |key: &&'k Key<T>| {
            seen.insert(*key) || key.raw.require_usable(self.partition()).is_err()
        };
        keys.filter(is_wanted).collect()
    }

    /// The entity as it is stored in this handle's view, expired or not.
    #[inline]
    pub(super) async fn look_up_one(&self, call: &Call, key: &RawKey) -> LookupResult {
        let mut results =
            self.results_for(call, std::slice::from_ref(key), &self.options.view).await?;
        result_of(key, results.first_mut().and_then(Option::take))
    }

    /// The entities as they are stored in `view`, expired or not. Each error names its key.
    #[inline]
    pub(super) async fn look_up<'k, K: AsRawKey>(
        &self,
        call: &Call,
        keys: &'k [K],
        view: &View,
    ) -> Result<Found<'k, K>> {
        let results = self.results_for(call, keys, view).await?;
        Ok(Found { keys: keys.iter(), results: results.into_iter() })
    }

    /// Reads of the latest state share RPCs through the queue. Any other view needs RPCs of its own.
    #[inline]
    async fn results_for<K: AsRawKey>(
        &self,
        call: &Call,
        keys: &[K],
        view: &View,
    ) -> Result<Results<LookupResult>> {
        self.check_open()?;
        self.check_no_escape()?;
        for key in keys {
            key.as_raw().require_usable(self.partition())?;
        }
        if matches!(view, View::Latest) {
            let pending = |key: &K, reply| PendingLookup { key: key.as_raw().local(), reply };
            Ok(self.shared.lookups.push(call, Placement::default(), keys.iter(), pending).await)
        } else {
            let keys = collect_small(keys.iter().map(K::as_raw));
            Box::pin(self.look_up_unshared(call, &keys, view)).await
        }
    }

    async fn look_up_unshared(
        &self,
        call: &Call,
        keys: &[&RawKey],
        view: &View,
    ) -> Result<Results<LookupResult>> {
        let found = if (1..=KEYS_PER_LOOKUP).contains(&keys.len()) {
            self.look_up_chunk(call, keys, view).await?
        } else {
            let chunks = keys.chunks(KEYS_PER_LOOKUP);
            let lookups = Vec::from_iter(chunks.map(|keys| self.look_up_chunk(call, keys, view)));
            futures::stream::iter(lookups).buffered(PARALLEL_LOOKUPS).try_concat().await?
        };
        Ok(collect_small(found.into_iter().map(|found| Some(Ok(found)))))
    }

    async fn look_up_chunk(
        &self,
        call: &Call,
        keys: &[&RawKey],
        view: &View,
    ) -> Result<Vec<Option<EntityResult>>> {
        let service = &self.shared.service;
        let partition = &**self.partition();
        let read = |key| Operation { partition, key, action: Action::Read };
        let reads = collect_small(keys.iter().copied().map(read));
        let found = async {
            service.admit(&reads, call, Rpc::Lookup).await?;
            let context = RpcContext::of([call], service.renewed_deadline(call, Rpc::Lookup));
            let keys = reads.iter().map(|read| (partition, read.key)).collect();
            service.lookup_direct(keys, LookupMask::Whole, view, &context).await
        };
        found.await.map(|found| found.entities).map_err(|error| with_first(error, keys))
    }

    /// The entity as the user sees it: an expired one is absent.
    #[inline]
    pub(super) fn decode<T: Entity>(
        &self,
        key: &Key<T>,
        found: Option<EntityResult>,
    ) -> Result<Option<Stored<T>>> {
        let Some(found) = found.filter(|found| !self.is_expired::<T>(&found.entity)) else {
            return Ok(None);
        };
        self.decode_found(key, &found).map(Some)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn decode_found<T: Entity>(
        &self,
        key: &Key<T>,
        found: &EntityResult,
    ) -> Result<Stored<T>> {
        Stored::decode_kept(
            key.relative(),
            found.entity_to_keep(),
            found.revision(),
            self.partition(),
        )
    }
}

/// The entities that a `get_all` finds, by their keys.
pub(super) fn by_key<T: Entity>(
    found: BoxFuture<'_, Result<Vec<Option<Stored<T>>>>>,
) -> BoxFuture<'_, Result<HashMap<Key<T>, Stored<T>>>> {
    Box::pin(async {
        Ok(found.await?.into_iter().flatten().map(|it| (it.key.clone(), it)).collect())
    })
}

fn with_first(error: Error, keys: &[&RawKey]) -> Error {
    match keys.first() {
        Some(key) => error.with_key(key),
        None => error,
    }
}

/// The result for each key of a lookup, in order.
pub(super) struct Found<'k, K> {
    keys: std::slice::Iter<'k, K>,
    results: <Results<LookupResult> as IntoIterator>::IntoIter,
}

impl<K: AsRawKey> Iterator for Found<'_, K> {
    type Item = LookupResult;

    #[inline]
    fn next(&mut self) -> Option<LookupResult> {
        Some(result_of(self.keys.next()?.as_raw(), self.results.next()?))
    }
}

/// A lookup has no result if its task died.
#[inline]
fn result_of(key: &RawKey, result: Option<LookupResult>) -> LookupResult {
    match result {
        Some(Ok(found)) => Ok(found),
        Some(Err(error)) => Err(error.with_key(key)),
        None => Err(Error::runtime_ended().with_key(key)),
    }
}
