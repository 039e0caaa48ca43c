//! Numeric IDs from the service's allocator.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::timeout_at;

use super::Datastore;
use crate::batch::ids::{IDS_PER_RPC, PendingId};
use crate::batch::{BatchQueue, Placement};
use crate::error::{Error, ErrorKind, Result};
use crate::model::{AsKey, ChildOf, Entity, Key, Kind, Record, Root};
use crate::rpc::call::{Call, RpcContext};
use crate::rpc::request::{IncompleteKey, Request};
use crate::transport::Rpc;
use crate::wire::key::{Element, Id, RawKey, Tie};

/// How many more IDs than are wanted a pool fetches at first. That doubles each time, up to four RPCs.
const FIRST_SPARES: usize = 8;
const MAX_FETCH_SIZE: usize = 4 * IDS_PER_RPC;
/// Past this many, the pools that nobody is using are dropped. Unused IDs cost nothing.
const MAX_POOLS: usize = 1024;

/// IDs allocated ahead, so that `create` takes one round trip. An ID is only reserved for its own
/// namespace, parent and kind, so each of those has a pool.
#[derive(Default)]
pub(super) struct IdPools(Mutex<HashMap<IncompleteKey, Arc<IdPool>>>);

struct IdPool {
    key: Arc<IncompleteKey>,
    state: Mutex<PoolState>,
}

#[derive(Default)]
struct PoolState {
    ids: Vec<i64>,
    /// That of the last fetch.
    fetch_size: usize,
    /// The last fetch, which is under way until its task has dropped the sender.
    fetch: Option<Fetch>,
}

/// Holds a fetch's error, if it had one.
type Fetch = watch::Receiver<Option<Error>>;

impl IdPools {
    fn pool(&self, key: IncompleteKey) -> Arc<IdPool> {
        let mut pools = self.0.lock();
        if let Some(pool) = pools.get(&key) {
            return pool.clone();
        }
        if pools.len() >= MAX_POOLS && pools.len().is_power_of_two() {
            pools.retain(|_, pool| Arc::strong_count(pool) > 1);
        }
        let pool = Arc::new(IdPool { key: Arc::new(key.clone()), state: Mutex::default() });
        pools.insert(key, pool.clone());
        pool
    }
}

impl IdPool {
    async fn take(self: &Arc<Self>, db: &Datastore, call: &Call) -> Result<i64> {
        loop {
            let (id, is_low) = {
                let mut state = self.state.lock();
                (state.ids.pop(), state.ids.len() < state.fetch_size / 2)
            };
            let Some(id) = id else {
                Box::pin(self.wait_for_fetch(db, call)).await?;
                continue;
            };
            if is_low {
                let deadline = || db.shared.service.background(&call.context()).deadline;
                self.fetch(db, || Call { deadline: deadline(), ..call.clone() });
            }
            return Ok(id);
        }
    }

    /// A fetch that ran on another caller's time is no reason to fail.
    async fn wait_for_fetch(self: &Arc<Self>, db: &Datastore, call: &Call) -> Result<()> {
        let mut is_own = false;
        let mut fetch = self.fetch(db, || {
            is_own = true;
            call.clone()
        });
        let ended = async { while fetch.changed().await.is_ok() {} };
        if is_own {
            ended.await;
        } else if timeout_at(call.deadline, ended).await.is_err() {
            return Err(Error::timeout("while IDs were allocated"));
        }
        let error = fetch.borrow().clone();
        error.filter(|error| is_own || !error.is_transient()).map_or(Ok(()), Err)
    }

    /// Starts a fetch unless one is under way. It runs in a task, so it waits for no caller.
    fn fetch(self: &Arc<Self>, db: &Datastore, call: impl FnOnce() -> Call) -> Fetch {
        let mut state = self.state.lock();
        if let Some(fetch) = state.fetch.as_ref().filter(|fetch| fetch.has_changed().is_ok()) {
            return fetch.clone();
        }
        let (failure, fetch) = watch::channel(Some(Error::runtime_ended()));
        state.fetch = Some(fetch.clone());
        drop(state);
        let call = call();
        let pool = self.clone();
        let queue = db.shared.allocations.clone();
        db.shared.service.tasks.spawn(async move {
            failure.send_replace(pool.fill(&queue, &call).await.err());
        });
        fetch
    }

    async fn fill(self: &Arc<Self>, queue: &Arc<BatchQueue<PendingId>>, call: &Call) -> Result<()> {
        // Where many pools fill at once, as for the children of many parents, most are used once.
        let spares = if queue.is_empty() { FIRST_SPARES } else { 0 };
        // Everyone who holds the pool, other than the map and this task, is about to want one.
        let wanted = spares + Arc::strong_count(self).saturating_sub(2).max(1);
        let count = {
            let mut state = self.state.lock();
            state.fetch_size = (state.fetch_size * 2).max(wanted).min(MAX_FETCH_SIZE);
            state.fetch_size
        };
        let ids = allocate(queue, &self.key, count, call).await?;
        self.state.lock().ids.extend(ids);
        Ok(())
    }
}

async fn allocate(
    queue: &Arc<BatchQueue<PendingId>>,
    key: &Arc<IncompleteKey>,
    count: usize,
    call: &Call,
) -> Result<Vec<i64>> {
    let pending = |_, reply| PendingId { key: key.clone(), reply };
    let mut ids = Vec::new();
    // In parts, so that the memory for a mistaken count is not asked for at once.
    while ids.len() < count {
        let part = 0..(count - ids.len()).min(16 * IDS_PER_RPC);
        for id in queue.push(call, Placement::default(), part, pending).await {
            ids.push(id.unwrap_or_else(|| Err(Error::runtime_ended()))?);
        }
    }
    Ok(ids)
}

impl Datastore {
    /// Keys with new, scattered IDs that the service will never hand out again. Nothing is stored.
    ///
    /// It fails with [`ReadOnly`](ErrorKind::ReadOnly) on a read-only handle, and [as any call
    /// can](Self#errors).
    pub async fn allocate_ids<T: Root>(&self, count: usize) -> Result<Vec<Key<T>>> {
        let call = self.call("allocate_ids", T::KIND).on_entities(count);
        call.end(self.new_keys(&call, None, count).await)
    }

    /// Like [`allocate_ids`](Self::allocate_ids), below a parent.
    ///
    /// It fails with [`ReadOnly`](ErrorKind::ReadOnly) on a read-only handle, and [as any call
    /// can](Self#errors).
    pub async fn allocate_child_ids<P: Entity, T: ChildOf<P>>(
        &self,
        parent: &Key<P>,
        count: usize,
    ) -> Result<Vec<Key<T>>> {
        let call = self.call("allocate_ids", T::KIND).on_entities(count);
        call.end(self.new_keys(&call, Some(&parent.raw), count).await)
    }

    /// Like [`allocate_ids`](Self::allocate_ids), for [`Record`]s.
    ///
    /// It fails with [`ReadOnly`](ErrorKind::ReadOnly) on a read-only handle, and [as any call
    /// can](Self#errors).
    pub async fn allocate_record_ids(
        &self,
        kind: &Kind,
        parent: Option<&Key<Record>>,
        count: usize,
    ) -> Result<Vec<Key<Record>>> {
        let call = self.call_on_kind("allocate_ids", kind.as_str()).on_entities(count);
        call.end(
            self.allocate_keys(&call, parent.map(|parent| &parent.raw), kind.as_str(), count).await,
        )
    }

    /// Keeps the service from handing out the IDs of these keys, such as those of an import.
    ///
    /// It fails with [`InvalidKey`](ErrorKind::InvalidKey) if a key has a name and not an ID, and
    /// with [`ReadOnly`](ErrorKind::ReadOnly) on a read-only handle.
    pub fn reserve_ids<K: AsKey>(
        &self,
        keys: impl IntoIterator<Item = K>,
    ) -> futures::future::BoxFuture<'_, Result<()>> {
        let keys: Vec<_> = keys.into_iter().map(|key| key.as_key().raw.clone()).collect();
        let call = self.bulk_call("reserve_ids", K::Entity::KIND, keys.len());
        Box::pin(async move { call.end(self.reserve(&call, &keys).await) })
    }

    async fn reserve(&self, call: &Call, keys: &[RawKey]) -> Result<()> {
        self.check_not_read_only()?;
        for key in keys {
            key.require_usable(self.partition())?;
            if matches!(key.last().id, Id::Name(_)) {
                return Err(Error::new(ErrorKind::InvalidKey, "only a numeric ID can be reserved")
                    .with_key(key));
            }
        }
        let service = &self.shared.service;
        for keys in keys.chunks(IDS_PER_RPC) {
            let context = RpcContext::of([call], service.renewed_deadline(call, Rpc::ReserveIds));
            service.repeat(Request::reserve_ids(self.partition(), keys), &context).await?;
        }
        Ok(())
    }

    pub(super) async fn new_keys<T: Entity>(
        &self,
        call: &Call,
        parent: Option<&RawKey>,
        count: usize,
    ) -> Result<Vec<Key<T>>> {
        self.allocate_keys(call, parent, T::KIND, count).await
    }

    async fn allocate_keys<T: Entity>(
        &self,
        call: &Call,
        parent: Option<&RawKey>,
        kind: &str,
        count: usize,
    ) -> Result<Vec<Key<T>>> {
        let key = Arc::new(self.incomplete_key(parent, kind)?);
        let ids = allocate(&self.shared.allocations, &key, count, call).await?;
        Ok(ids.into_iter().map(|id| self.numbered(parent, kind, id)).collect())
    }

    /// One key, from the pool.
    pub(super) async fn new_key<T: Entity>(
        &self,
        call: &Call,
        parent: Option<&RawKey>,
    ) -> Result<Key<T>> {
        let pool = self.shared.ids.pool(self.incomplete_key(parent, T::KIND)?);
        Ok(self.numbered(parent, T::KIND, pool.take(self, call).await?))
    }

    fn incomplete_key(&self, parent: Option<&RawKey>, kind: &str) -> Result<IncompleteKey> {
        self.check_not_read_only()?;
        if let Some(parent) = parent {
            parent.require_usable(self.partition())?;
        }
        Ok(IncompleteKey::new(self.partition(), parent, kind))
    }

    fn numbered<T: Entity>(&self, parent: Option<&RawKey>, kind: &str, id: i64) -> Key<T> {
        let mut key = RawKey::new(parent, Element { kind, id: Id::Number(id) });
        key.tie_to(self.partition().clone(), Tie::Guard);
        Key::from_raw(key)
    }
}
