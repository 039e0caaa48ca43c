//! Reads by key.

use std::collections::HashMap;

use futures::StreamExt;
use futures::future::BoxFuture;

use super::Datastore;
use crate::batch::Replies;
use crate::batch::lookups::{self, Found, Want};
use crate::error::Result;
use crate::model::save::draft::expiry_of;
use crate::model::{AsKey, Entity, Key, Stored};
use crate::rpc::call::Call;
use crate::rpc::failure::runtime_ended;
use crate::rpc::reply::EntityResult;
use crate::rpc::session::View;
use crate::wire::key::RawKey;
use crate::wire::time::Micros;

/// The keys of one lookup that is not shared, few enough for 3 MiB however long they are.
const KEYS_PER_LOOKUP: usize = 500;
const PARALLEL_LOOKUPS: usize = 16;

impl Datastore {
    /// The entity with this key, if there is one.
    ///
    /// Concurrent calls share RPCs, and a lone one leaves at once. It sees every write that had
    /// returned when it was issued.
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
            let call = self.bulk_call("get_all", K::Entity::KIND, keys.len());
            let raw = keys.iter().map(|key| key.as_key().raw.clone()).collect();
            let found = self.look_up(&call, raw, &self.scope.view).await;
            call.end(found.and_then(|found| {
                let mut rows = Vec::with_capacity(keys.len());
                for (key, found) in keys.iter().zip(found) {
                    rows.push(self.decode(key.as_key(), found?)?);
                }
                Ok(rows)
            }))
        })
    }

    /// The entities that `rows` refer to, in one lookup. Those that do not exist are left out.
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
    /// assert_eq!(owners[&page.items[0].owner].name, "Ada");
    /// # Ok(()) }
    /// ```
    pub fn get_referenced<'a, R, U: Entity, I: IntoIterator<Item = &'a Key<U>>>(
        &'a self,
        rows: &'a [R],
        references: impl FnMut(&'a R) -> I,
    ) -> BoxFuture<'a, Result<HashMap<Key<U>, Stored<U>>>> {
        let mut seen = foldhash::HashSet::default();
        let found = self.get_all(rows.iter().flat_map(references).filter(|key| seen.insert(*key)));
        Box::pin(async {
            Ok(found.await?.into_iter().flatten().map(|it| (it.key.clone(), it)).collect())
        })
    }

    pub(super) fn bulk_call(&self, operation: &'static str, kind: &str, size: usize) -> Call {
        let call = self.call(operation, kind);
        call.span.record("db.operation.batch.size", size);
        call
    }

    /// The entity as it is stored, expired or not.
    pub(super) async fn look_up_one(&self, call: &Call, key: &RawKey) -> Found {
        let lookups = &self.shared.lookups;
        if !(matches!(self.scope.view, View::Latest) && lookups.has_room()) {
            let found = Box::pin(self.look_up(call, vec![key.clone()], &self.scope.view)).await;
            return found?.next().unwrap_or_else(|| Err(runtime_ended()));
        }
        self.admit(call)?;
        key.require_usable(self.partition())?;
        let replies = lookups.push(call, key.path().len(), [key].into_iter(), |key, reply| Want {
            key: key.clone(),
            reply,
        });
        replies
            .await
            .pop()
            .flatten()
            .unwrap_or_else(|| Err(runtime_ended()))
            .map_err(|error| error.with_key(key))
    }

    /// The entities as they are stored in `view`, expired or not.
    pub(super) async fn look_up(
        &self,
        call: &Call,
        keys: Vec<RawKey>,
        view: &View,
    ) -> Result<impl Iterator<Item = Found> + use<>> {
        self.admit(call)?;
        keys.iter().try_for_each(|key| key.require_usable(self.partition()))?;
        let replies = if matches!(view, View::Latest) {
            let lookups = &self.shared.lookups;
            let _turn = lookups.wait_for_room(call).await?;
            let bytes = keys.iter().map(|key| key.path().len()).sum();
            lookups.push(call, bytes, keys.into_iter(), |key, reply| Want { key, reply })
        } else {
            let replies = Replies::new(call, keys.len(), None);
            let mut wants = keys
                .into_iter()
                .enumerate()
                .map(|(at, key)| Want { key, reply: replies.reply(at) });
            let chunks = std::iter::from_fn(|| {
                Some(Vec::from_iter(wants.by_ref().take(KEYS_PER_LOOKUP)))
                    .filter(|it| !it.is_empty())
            });
            let chunks: Vec<_> = chunks.collect();
            let (service, timeout) = (&self.shared.service, self.scope.timeout);
            let answer = |wants| lookups::answer_alone(service, wants, view, timeout);
            futures::stream::iter(chunks).for_each_concurrent(PARALLEL_LOOKUPS, answer).await;
            replies
        };
        Ok(replies.await.into_iter().map(|found| found.unwrap_or_else(|| Err(runtime_ended()))))
    }

    /// The entity as the user sees it: an expired one is absent.
    #[inline]
    pub(super) fn decode<T: Entity>(
        &self,
        key: &Key<T>,
        found: Option<EntityResult>,
    ) -> Result<Option<Stored<T>>> {
        let Some(found) = found.filter(|found| !self.hides::<T>(&found.entity)) else {
            return Ok(None);
        };
        Stored::decode_kept(key.local(), found.entity_to_keep(), found.revision(), self.partition())
            .map(Some)
    }

    /// Whether the entity has expired, and this handle does not include such.
    #[inline]
    pub(super) fn hides<T: Entity>(&self, entity: &[u8]) -> bool {
        T::SCHEMA.expires.is_some()
            && !self.scope.include_expired
            && expiry_of::<T>(entity).is_some_and(|time| time <= Micros::of(self.clock().now()))
    }
}
