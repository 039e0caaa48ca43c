//! Numeric IDs from the service's allocator.

use std::sync::Arc;

use foldhash::HashMap;
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use tokio::time::timeout_at;

use super::Datastore;
use crate::error::{Error, ErrorKind, Result};
use crate::model::{AsKey, ChildOf, Entity, Key, Kind, Record, Root};
use crate::pb;
use crate::rpc::call::Call;
use crate::rpc::failure::timeout;
use crate::rpc::reply;
use crate::rpc::retry::after;
use crate::rpc::service::{Errand, Service};
use crate::traffic::Cost;
use crate::transport::Rpc;
use crate::wire::key::{Element, Id, RawKey};
use crate::wire::partition::Partition;
use crate::wire::protobuf::{Malformed, Put, bytes_len};

const IDS_PER_RPC: usize = 500;
const PARALLEL_RPCS: usize = 16;
/// A pool's first helping. It doubles each time, up to four RPCs.
const FIRST_HELPING: usize = 8;
const MAX_HELPING: usize = 4 * IDS_PER_RPC;
/// Past this many, the pools that nobody is using are dropped. Unused IDs cost nothing.
const MAX_POOLS: usize = 1024;

/// IDs allocated ahead, so that `create` takes one round trip. An ID is only reserved for its own
/// namespace, parent and kind, so each of those has a pool.
#[derive(Default)]
pub(super) struct IdPools(Mutex<HashMap<Vec<u8>, Arc<Pool>>>);

struct Pool {
    /// The `Key` message that lacks its last ID.
    incomplete: Vec<u8>,
    ids: Mutex<Vec<i64>>,
    /// Held while IDs are fetched, with the size of the last helping.
    refill: Arc<tokio::sync::Mutex<usize>>,
}

fn incomplete_key(partition: &Partition, parent: Option<&RawKey>, kind: &str) -> Vec<u8> {
    let mut key = Vec::with_capacity(128);
    key.put_bytes(1, partition.encoded());
    key.extend_from_slice(parent.map_or(&[], RawKey::path));
    key.put_header(2, bytes_len(1, kind.len()));
    key.put_bytes(1, kind.as_bytes());
    key
}

impl IdPools {
    fn pool(&self, incomplete: Vec<u8>) -> Arc<Pool> {
        let mut pools = self.0.lock();
        if let Some(pool) = pools.get(&incomplete) {
            return pool.clone();
        }
        if pools.len() >= MAX_POOLS && pools.len().is_power_of_two() {
            pools.retain(|_, pool| Arc::strong_count(pool) > 1);
        }
        let pool = Arc::new(Pool {
            incomplete: incomplete.clone(),
            ids: Mutex::default(),
            refill: Arc::default(),
        });
        pools.insert(incomplete, pool.clone());
        pool
    }
}

impl Pool {
    /// An ID if one is at hand, and how many are left.
    fn take(&self) -> Option<(i64, usize)> {
        let mut ids = self.ids.lock();
        Some((ids.pop()?, ids.len()))
    }

    async fn fill(
        self: &Arc<Self>,
        service: &Service,
        helping: &mut usize,
        errand: &Errand,
    ) -> Result<()> {
        // Everyone who holds the pool is about to want one.
        *helping = (*helping * 2).max(FIRST_HELPING + Arc::strong_count(self)).min(MAX_HELPING);
        let ids = allocate(service, &self.incomplete, *helping, errand).await?;
        self.ids.lock().extend(ids);
        Ok(())
    }
}

/// A repeat only wastes IDs, so it is retried like a read.
async fn allocate(
    service: &Service,
    incomplete: &[u8],
    count: usize,
    errand: &Errand,
) -> Result<Vec<i64>> {
    let helping = |start: usize| async move {
        let count = (count - start).min(IDS_PER_RPC);
        let mut request = service.request(count * (incomplete.len() + 3));
        (0..count).for_each(|_| request.put_bytes(1, incomplete));
        let reply = service.repeat(Rpc::AllocateIds, request.into(), errand, false).await;
        let reply: pb::AllocateIdsResponse =
            reply::decode(reply.map_err(|it| it.to_error(errand.secret))?)?;
        errand.meters.charge(Cost { small_operations: count as u64, ..Cost::NOTHING });
        let id = |key: pb::Key| match key.path.last()?.id_type {
            Some(pb::key::path_element::IdType::Id(id)) => Some(id),
            _ => None,
        };
        let ids: Vec<_> = reply.keys.into_iter().filter_map(id).collect();
        if ids.len() == count { Ok(ids) } else { Err(Error::from(Malformed)) }
    };
    futures::stream::iter((0..count).step_by(IDS_PER_RPC))
        .map(helping)
        .buffered(PARALLEL_RPCS)
        .try_concat()
        .await
}

impl Datastore {
    /// Keys with new, scattered IDs that the service will never hand out again. Nothing is stored.
    pub async fn allocate_ids<T: Root>(&self, count: usize) -> Result<Vec<Key<T>>> {
        let call = self.bulk_call("allocate_ids", T::KIND, count);
        call.end(self.new_keys(&call, None, count).await)
    }

    /// Like [`allocate_ids`](Self::allocate_ids), below a parent.
    pub async fn allocate_child_ids<P: Entity, T: ChildOf<P>>(
        &self,
        parent: &Key<P>,
        count: usize,
    ) -> Result<Vec<Key<T>>> {
        let call = self.bulk_call("allocate_ids", T::KIND, count);
        call.end(self.new_keys(&call, Some(&parent.raw), count).await)
    }

    /// Like [`allocate_ids`](Self::allocate_ids), for [`Record`]s.
    pub async fn allocate_record_ids(
        &self,
        kind: &Kind,
        parent: Option<&Key<Record>>,
        count: usize,
    ) -> Result<Vec<Key<Record>>> {
        let call = self.bulk_call("allocate_ids", kind.as_str(), count);
        call.end(
            self.allocate_keys(&call, parent.map(|parent| &parent.raw), kind.as_str(), count).await,
        )
    }

    /// Keeps the service from handing out the IDs of these keys, such as those of an import.
    pub fn reserve_ids<K: AsKey>(
        &self,
        keys: impl IntoIterator<Item = K>,
    ) -> futures::future::BoxFuture<'_, Result<()>> {
        let keys: Vec<_> = keys.into_iter().map(|key| key.as_key().raw.clone()).collect();
        let call = self.bulk_call("reserve_ids", K::Entity::KIND, keys.len());
        Box::pin(async move { call.end(self.reserve(&call, &keys).await) })
    }

    async fn reserve(&self, call: &Call, keys: &[RawKey]) -> Result<()> {
        self.require_mutable()?;
        for key in keys {
            key.require_usable(self.partition())?;
            if matches!(key.last().id, Id::Name(_)) {
                return Err(Error::new(ErrorKind::InvalidKey, "only a numeric ID can be reserved")
                    .with_key(key));
            }
        }
        let service = &self.shared.service;
        for keys in keys.chunks(IDS_PER_RPC) {
            let mut request = service.request(0);
            keys.iter().for_each(|key| request.put_bytes(1, &key.encode(self.partition())));
            let errand = Errand {
                deadline: after(self.scope.timeout),
                ..call.errand(keys.iter().any(|key| key.secret))
            };
            service
                .repeat(Rpc::ReserveIds, request.into(), &errand, false)
                .await
                .map_err(|it| it.to_error(errand.secret))?;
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
        let (incomplete, errand) =
            (self.incomplete(parent, kind)?, call.errand(parent.is_some_and(|it| it.secret)));
        let ids = allocate(&self.shared.service, &incomplete, count, &errand).await?;
        Ok(ids.into_iter().map(|id| numbered(parent, kind, id)).collect())
    }

    /// One key, from the pool.
    pub(super) async fn new_key<T: Entity>(
        &self,
        call: &Call,
        parent: Option<&RawKey>,
    ) -> Result<Key<T>> {
        let (pool, service) =
            (self.shared.ids.pool(self.incomplete(parent, T::KIND)?), &self.shared.service);
        let errand = || call.errand(parent.is_some_and(|parent| parent.secret));
        let (id, left) = loop {
            if let Some(taken) = pool.take() {
                break taken;
            }
            let refill = async {
                let mut helping = timeout_at(call.deadline, pool.refill.lock())
                    .await
                    .map_err(|_| timeout("while IDs were allocated"))?;
                if pool.ids.lock().is_empty() {
                    pool.fill(service, &mut helping, &errand()).await
                } else {
                    Ok(())
                }
            };
            Box::pin(refill).await?;
        };
        if let Ok(mut helping) = pool.refill.clone().try_lock_owned()
            && left < *helping / 2
        {
            let (owned, errand) = (service.clone(), service.background(&errand()));
            service.tasks.spawn(async move { pool.fill(&owned, &mut helping, &errand).await });
        }
        Ok(numbered(parent, T::KIND, id))
    }

    fn incomplete(&self, parent: Option<&RawKey>, kind: &str) -> Result<Vec<u8>> {
        self.require_mutable()?;
        parent.map_or(Ok(()), |parent| parent.require_usable(self.partition()))?;
        Ok(incomplete_key(self.partition(), parent, kind))
    }
}

fn numbered<T: Entity>(parent: Option<&RawKey>, kind: &str, id: i64) -> Key<T> {
    let mut key = RawKey::new(parent, Element { kind, id: Id::Number(id) });
    key.home = None;
    Key::from_raw(key)
}
