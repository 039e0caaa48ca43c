//! The service itself: a request in, a reply or a refusal out, one at a time.
//!
//! A request that meets a lock has no effect, and is served again from its start once that is free.

mod commit;
mod ids;
mod locks;
mod lookup;
mod mutation;
mod run_query;
mod transaction;
mod transform;

use std::collections::BTreeMap;
use std::time::UNIX_EPOCH;

use bytes::Bytes;
use fastrand::Rng;
use prost::Message;
use tokio::sync::oneshot;
use tokio::time::Instant;

use self::ids::IdAllocator;
use self::locks::{Request, Unserved, Waiting};
pub use self::transaction::Concurrency;
use self::transaction::{OpenTransaction, TransactionId};
use super::index_file::IndexRegistry;
use super::observe::Usage;
use super::status::{Code, Result, Status, require};
use super::store::{Database, DatabaseStore};
use crate::clock::Clock;
use crate::transport::Rpc;

const MAX_REQUEST_BYTES: usize = 10 << 20;
/// A lookup defers keys, and a query ends its batch, once the reply is this large.
const FULL_REPLY_BYTES: usize = 32 << 20;
const MINUTE_MICROS: i64 = 60_000_000;
/// How far back a `read_time` may lie.
const HISTORY_MICROS: i64 = 60 * MINUTE_MICROS;

/// How much of a request the service does.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum ServeMode {
    Full,
    /// A lookup defers half of its keys, and a query returns an empty batch.
    Deferring,
    /// This many mutations of a non-transactional commit, and nothing of any other request.
    Prefix(usize),
}

/// Whether a request counts in the engine's usage.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Billing {
    Billed,
    Free,
}

/// How the service splits and orders its replies, within what the contract allows.
pub(super) struct ReplySettings {
    pub lookup_keys: usize,
    pub shuffle_lookups: bool,
    pub batch_rows: usize,
    pub empty_batch_rate: f64,
}

pub(super) struct EngineService {
    pub clock: Clock,
    pub reply_settings: ReplySettings,
    pub indexes: IndexRegistry,
    pub concurrency: Concurrency,
    /// The bill so far.
    pub usage: Usage,
    rng: Rng,
    ids: IdAllocator,
    stores: BTreeMap<Database, DatabaseStore>,
    transactions: BTreeMap<TransactionId, OpenTransaction>,
    /// No transaction expires before this.
    next_expiry: Option<Instant>,
    waiting: Waiting,
    /// The number of the last request that arrived.
    last_arrival: u64,
    /// The number of the request that is being served.
    arrival: u64,
    /// The latest time that anything was read or written at, in microseconds. Every commit is
    /// later, which makes each read a snapshot that stays as it is.
    now: i64,
    last_sweep: i64,
    /// The bill of the request that is being served.
    cost: Usage,
}

impl EngineService {
    pub fn new(mut rng: Rng, clock: Clock) -> Self {
        Self {
            clock,
            reply_settings: ReplySettings {
                lookup_keys: usize::MAX,
                shuffle_lookups: false,
                batch_rows: 300,
                empty_batch_rate: 0.0,
            },
            indexes: IndexRegistry::default(),
            ids: IdAllocator::new(rng.u64(..)),
            concurrency: Concurrency::default(),
            usage: Usage::default(),
            transactions: BTreeMap::new(),
            next_expiry: None,
            waiting: Waiting::new(),
            last_arrival: rng.u64(..) / 2,
            arrival: 0,
            rng,
            stores: BTreeMap::new(),
            now: 0,
            last_sweep: 0,
            cost: Usage::default(),
        }
    }

    /// The reply is there at once, unless the request must wait for a lock.
    pub fn handle(
        &mut self,
        rpc: Rpc,
        bytes: Bytes,
        mode: ServeMode,
        billing: Billing,
    ) -> oneshot::Receiver<Result<Vec<u8>>> {
        self.catch_up();
        let (reply, receiver) = oneshot::channel();
        self.last_arrival += 1;
        let request = Request { rpc, bytes, mode, billing, arrived: Instant::now(), reply };
        self.serve(self.last_arrival, request);
        self.serve_unblocked();
        receiver
    }

    /// Does what has come due with time. It returns when more may.
    pub fn catch_up(&mut self) -> Instant {
        self.tick();
        self.expire_transactions();
        self.serve_unblocked();
        self.next_expiry.unwrap_or_else(Instant::now)
    }

    fn serve(&mut self, arrival: u64, request: Request) {
        self.arrival = arrival;
        let served = self.dispatch(request.rpc, &request.bytes, request.mode);
        let usage = std::mem::take(&mut self.cost);
        let reply = match served {
            Ok(reply) => Ok(reply),
            Err(Unserved::Refused(status)) => Err(status),
            Err(Unserved::Blocked(wait)) => return self.wait(request, wait),
        };
        if request.billing == Billing::Billed {
            self.usage += usage;
        }
        let _ = request.reply.send(reply);
    }

    fn dispatch(&mut self, rpc: Rpc, request: &[u8], mode: ServeMode) -> Result<Vec<u8>, Unserved> {
        require!(
            request.len() <= MAX_REQUEST_BYTES,
            "Request payload size exceeds the limit: {MAX_REQUEST_BYTES} bytes."
        );
        match (rpc, mode) {
            (Rpc::Commit, ServeMode::Prefix(count)) => self.commit_prefix(decode(request)?, count),
            (_, ServeMode::Prefix(_)) => Err(Status::new(Code::Cancelled, "not served").into()),
            (Rpc::Commit, _) => self.commit(decode(request)?),
            (Rpc::Lookup, _) => self.lookup(decode(request)?, mode),
            (Rpc::RunQuery, _) => self.run_query(decode(request)?, mode),
            (Rpc::RunAggregationQuery, _) => self.run_aggregation(decode(request)?),
            (Rpc::BeginTransaction, _) => Ok(self.begin_transaction(decode(request)?)?),
            (Rpc::Rollback, _) => Ok(self.rollback(decode(request)?)?),
            (Rpc::AllocateIds, _) => Ok(self.allocate_ids(decode(request)?)?),
            (Rpc::ReserveIds, _) => Ok(self.reserve_ids(decode(request)?)?),
        }
    }

    /// Catches up with the clock, and now and then frees what no read can reach any more.
    fn tick(&mut self) {
        let clock = self.clock.now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros();
        self.now = self.now.max(clock.min(super::check::MAX_MICROS as u128) as i64);
        if self.now - self.last_sweep >= MINUTE_MICROS {
            self.last_sweep = self.now;
            let snapshots = self.transactions.values().filter_map(|it| it.snapshot);
            let horizon = snapshots.fold(self.now - HISTORY_MICROS, i64::min);
            self.stores.retain(|_, store| {
                store.forget_before(horizon);
                !store.is_empty()
            });
        }
    }
}

fn decode<M: Message + Default>(request: &[u8]) -> Result<M> {
    M::decode(request).map_err(|error| Status::invalid(error.to_string()))
}
