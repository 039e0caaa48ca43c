//! Transactions, and the snapshot that each read is served from.
//!
//! A pessimistic transaction reads the latest state, and locks what it has read. An optimistic one
//! reads one snapshot, and its commit is refused if anything that it read has changed since. Either
//! way they are serializable at their commit times.

use std::time::Duration;

use prost::Message;
use tokio::time::Instant;

use super::locks::{Reads, Unserved};
use super::{EngineService, HISTORY_MICROS, decode};
use crate::memory::check;
use crate::memory::status::{Result, Status, require};
use crate::memory::store::Database;
use crate::pb;
use crate::pb::commit_request::TransactionSelector;
use crate::pb::read_options::ConsistencyType;
use crate::pb::transaction_options::Mode;
use crate::transport::Rpc;

const MAX_IDLE: Duration = Duration::from_secs(60);
pub(super) const MAX_AGE: Duration = Duration::from_secs(270);

/// How a database keeps its transactions apart; see
/// [`Engine::set_concurrency`](crate::memory::Engine::set_concurrency).
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Concurrency {
    /// A transaction locks what it reads, and writes to that wait until it ends. In a deadlock the
    /// youngest transaction is aborted. This is the hosted service's default too.
    #[default]
    Pessimistic,
    /// Nothing waits. A transaction is aborted at its commit if what it read has changed.
    Optimistic,
}

/// Younger transactions sort later. Both parts are numbers of requests, in the order of arrival.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct TransactionId {
    /// That of the request that began its first attempt.
    first_began: u64,
    began: u64,
}

impl TransactionId {
    pub fn first_attempt(arrival: u64) -> Self {
        Self { first_began: arrival, began: arrival }
    }

    pub fn began_with(self, arrival: u64) -> bool {
        self.began == arrival
    }

    fn encode(self) -> Vec<u8> {
        [self.first_began.to_be_bytes(), self.began.to_be_bytes()].concat()
    }

    fn decode(id: &[u8]) -> Option<Self> {
        let (first_began, began) = id.split_first_chunk()?;
        Some(Self {
            first_began: u64::from_be_bytes(*first_began),
            began: u64::from_be_bytes(began.try_into().ok()?),
        })
    }
}

pub(super) struct OpenTransaction {
    pub database: Database,
    pub concurrency: Concurrency,
    pub read_only: bool,
    /// The time that it reads at, unless it takes locks. One that may write sets this at its first
    /// read, and not before, so that it conflicts as little as possible.
    pub snapshot: Option<i64>,
    pub reads: Reads,
    pub began: Instant,
    pub last_used: Instant,
}

impl OpenTransaction {
    pub fn expiry(&self) -> Instant {
        (self.last_used + MAX_IDLE).min(self.began + MAX_AGE)
    }
}

pub(super) fn expired() -> Status {
    Status::invalid("The referenced transaction has expired or is no longer valid.")
}

/// What one read sees.
pub(super) struct ReadView {
    pub time: i64,
    /// The ID of the transaction that the read began; empty if it began none.
    pub begun: Vec<u8>,
    /// The transaction whose commit depends on what is read.
    pub tracked_in: Option<TransactionId>,
}

impl EngineService {
    pub fn open_transactions(&mut self) -> usize {
        self.catch_up();
        self.transactions.len()
    }

    /// Ends the transaction that a request belongs to, if any.
    pub fn abort(&mut self, rpc: Rpc, request: &[u8]) {
        if let Ok(Some(id)) = transaction_of(rpc, request)
            && let Some(id) = TransactionId::decode(&id)
        {
            self.end_transaction(id, &expired());
            self.serve_unblocked();
        }
    }

    /// Ends the transactions whose time is up, and notes when the next one's may be.
    pub(super) fn expire_transactions(&mut self) {
        let now = Instant::now();
        if self.next_expiry.is_some_and(|next| now < next) {
            return;
        }
        let mut next = now + MAX_IDLE;
        for (id, expiry) in self.expiries() {
            if expiry <= now {
                self.end_transaction(id, &expired());
            } else {
                next = next.min(expiry);
            }
        }
        self.next_expiry = Some(next);
    }

    /// The open transaction that a request names.
    pub(super) fn resume(&mut self, id: &[u8], database: &Database) -> Result<TransactionId> {
        let id = TransactionId::decode(id).ok_or_else(expired)?;
        let transaction = self.transactions.get_mut(&id).ok_or_else(expired)?;
        require!(transaction.database == *database, "The transaction is of another database.");
        transaction.last_used = Instant::now();
        Ok(id)
    }

    pub(super) fn begin_transaction(
        &mut self,
        request: pb::BeginTransactionRequest,
    ) -> Result<Vec<u8>> {
        let database = check::database(request.project_id, request.database_id)?;
        let id = self.begin(request.transaction_options.unwrap_or_default(), &database)?;
        Ok(pb::BeginTransactionResponse { transaction: id.encode() }.encode_to_vec())
    }

    pub(super) fn rollback(&mut self, request: pb::RollbackRequest) -> Result<Vec<u8>> {
        let database = check::database(request.project_id, request.database_id)?;
        let id = self.resume(&request.transaction, &database)?;
        self.end_transaction(id, &expired());
        Ok(pb::RollbackResponse {}.encode_to_vec())
    }

    /// Call this once the request is known to be valid, since it may begin a transaction.
    pub(super) fn view(
        &mut self,
        options: Option<pb::ReadOptions>,
        database: &Database,
    ) -> Result<ReadView> {
        let outside = |time| Ok(ReadView { time, begun: Vec::new(), tracked_in: None });
        let (id, begun) = match options.and_then(|options| options.consistency_type) {
            None | Some(ConsistencyType::ReadConsistency(_)) => return outside(self.now),
            Some(ConsistencyType::ReadTime(time)) => return outside(self.past(&time)?),
            Some(ConsistencyType::Transaction(id)) => (self.resume(&id, database)?, Vec::new()),
            Some(ConsistencyType::NewTransaction(options)) => {
                let id = self.begin(options, database)?;
                (id, id.encode())
            }
        };
        let transaction = self.transactions.get_mut(&id).ok_or_else(expired)?;
        let time = match transaction.concurrency {
            Concurrency::Pessimistic => transaction.snapshot.unwrap_or(self.now),
            Concurrency::Optimistic => *transaction.snapshot.get_or_insert(self.now),
        };
        Ok(ReadView { time, begun, tracked_in: (!transaction.read_only).then_some(id) })
    }

    /// Makes the view's transaction depend on what it has read, or wait to read it again.
    pub(super) fn track_reads(
        &mut self,
        view: &ReadView,
        database: &Database,
        reads: Reads,
    ) -> Result<(), Unserved> {
        let Some(id) = view.tracked_in else { return Ok(()) };
        self.lock_shared(id, database, &reads)?;
        let known = &mut self.transactions.get_mut(&id).ok_or_else(expired)?.reads;
        known.entities.extend(reads.entities);
        known.ranges.extend(reads.ranges);
        Ok(())
    }

    /// A request that is served again, after it has waited for locks, begins the same transaction.
    fn begin(
        &mut self,
        options: pb::TransactionOptions,
        database: &Database,
    ) -> Result<TransactionId> {
        let (snapshot, previous) = match options.mode {
            None => (None, None),
            Some(Mode::ReadWrite(it)) => (None, TransactionId::decode(&it.previous_transaction)),
            Some(Mode::ReadOnly(only)) => {
                (Some(only.read_time.map_or(Ok(self.now), |it| self.past(&it))?), None)
            }
        };
        let first_began = previous.map_or(self.arrival, |previous| previous.first_began);
        let id = TransactionId { first_began, began: self.arrival };
        self.transactions.entry(id).or_insert_with(|| OpenTransaction {
            database: database.clone(),
            concurrency: self.concurrency,
            read_only: snapshot.is_some(),
            snapshot,
            reads: Reads::default(),
            began: Instant::now(),
            last_used: Instant::now(),
        });
        Ok(id)
    }

    fn past(&self, read_time: &prost_types::Timestamp) -> Result<i64> {
        let time = check::timestamp(read_time)?;
        require!(read_time.nanos % 1_000 == 0, "The read time must be in whole microseconds.");
        require!(time <= self.now, "The read time is in the future.");
        require!(time >= self.now - HISTORY_MICROS, "The read time is more than an hour ago.");
        Ok(time)
    }
}

fn transaction_of(rpc: Rpc, request: &[u8]) -> Result<Option<Vec<u8>>> {
    let options = match rpc {
        Rpc::Lookup => decode::<pb::LookupRequest>(request)?.read_options,
        Rpc::RunQuery => decode::<pb::RunQueryRequest>(request)?.read_options,
        Rpc::RunAggregationQuery => decode::<pb::RunAggregationQueryRequest>(request)?.read_options,
        Rpc::Rollback => return Ok(Some(decode::<pb::RollbackRequest>(request)?.transaction)),
        Rpc::Commit => match decode::<pb::CommitRequest>(request)?.transaction_selector {
            Some(TransactionSelector::Transaction(id)) => return Ok(Some(id)),
            _ => None,
        },
        Rpc::BeginTransaction | Rpc::AllocateIds | Rpc::ReserveIds => None,
    };
    Ok(match options.and_then(|options| options.consistency_type) {
        Some(ConsistencyType::Transaction(id)) => Some(id),
        _ => None,
    })
}
