//! Transactions, and the snapshot that each read is served from.
//!
//! They are optimistic: a transaction reads one snapshot, and its commit is refused if anything
//! that it read has changed since. That makes them serializable at their commit times.

use std::collections::BTreeMap;
use std::time::Duration;

use prost::Message;
use tokio::time::Instant;

use super::{EngineService, HISTORY_MICROS, decode};
use crate::memory::check;
use crate::memory::query::ReadRange;
use crate::memory::status::{Result, Status, require};
use crate::memory::store::Database;
use crate::pb;
use crate::pb::commit_request::TransactionSelector;
use crate::pb::read_options::ConsistencyType;
use crate::pb::transaction_options::Mode;
use crate::transport::Rpc;

const MAX_IDLE: Duration = Duration::from_secs(60);
const MAX_AGE: Duration = Duration::from_secs(270);

pub(super) struct OpenTransaction {
    database: Database,
    pub read_only: bool,
    /// The time that it reads at. One that may write sets this at its first read, and not before,
    /// so that it conflicts as little as possible.
    pub snapshot: Option<i64>,
    pub reads: Vec<ReadRange>,
    began: Instant,
    last_used: Instant,
}

impl OpenTransaction {
    fn is_alive(&self) -> bool {
        self.last_used.elapsed() < MAX_IDLE && self.began.elapsed() < MAX_AGE
    }
}

pub(super) struct Transactions {
    open: BTreeMap<Vec<u8>, OpenTransaction>,
    last_id: u64,
}

impl Transactions {
    pub fn new(seed: u64) -> Self {
        Self { open: BTreeMap::new(), last_id: seed }
    }

    pub fn expire(&mut self) {
        self.open.retain(|_, transaction| transaction.is_alive());
    }

    pub fn snapshots(&self) -> impl Iterator<Item = i64> {
        self.open.values().filter_map(|transaction| transaction.snapshot)
    }

    /// Ends a transaction.
    pub fn take(&mut self, id: &[u8], database: &Database) -> Result<OpenTransaction> {
        self.resume(id, database)?;
        self.open.remove(id).ok_or_else(expired)
    }

    fn resume(&mut self, id: &[u8], database: &Database) -> Result<&mut OpenTransaction> {
        let transaction = self.open.get_mut(id).filter(|it| it.is_alive()).ok_or_else(expired)?;
        require!(transaction.database == *database, "The transaction is of another database.");
        transaction.last_used = Instant::now();
        Ok(transaction)
    }
}

fn expired() -> Status {
    Status::invalid("The referenced transaction has expired or is no longer valid.")
}

/// What one read sees.
pub(super) struct ReadView {
    pub time: i64,
    /// The ID of the transaction that the read began; empty if it began none.
    pub begun: Vec<u8>,
    /// The transaction whose commit depends on what is read.
    tracked_in: Option<Vec<u8>>,
}

impl EngineService {
    pub fn open_transactions(&mut self) -> usize {
        self.transactions.expire();
        self.transactions.open.len()
    }

    /// Ends the transaction that a request belongs to, if any.
    pub fn abort(&mut self, rpc: Rpc, request: &[u8]) {
        if let Ok(Some(id)) = transaction_of(rpc, request) {
            self.transactions.open.remove(&id);
        }
    }

    pub(super) fn begin_transaction(
        &mut self,
        request: pb::BeginTransactionRequest,
    ) -> Result<Vec<u8>> {
        let database = check::database(request.project_id, request.database_id)?;
        let transaction = self.begin(request.transaction_options.unwrap_or_default(), &database)?;
        Ok(pb::BeginTransactionResponse { transaction }.encode_to_vec())
    }

    pub(super) fn rollback(&mut self, request: pb::RollbackRequest) -> Result<Vec<u8>> {
        let database = check::database(request.project_id, request.database_id)?;
        self.transactions.take(&request.transaction, &database)?;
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
            Some(ConsistencyType::Transaction(id)) => (id, Vec::new()),
            Some(ConsistencyType::NewTransaction(options)) => {
                let id = self.begin(options, database)?;
                (id.clone(), id)
            }
        };
        let transaction = self.transactions.resume(&id, database)?;
        let time = *transaction.snapshot.get_or_insert(self.now);
        Ok(ReadView { time, begun, tracked_in: (!transaction.read_only).then_some(id) })
    }

    /// Makes the commit of the view's transaction depend on what it has read.
    pub(super) fn track_reads(
        &mut self,
        view: &ReadView,
        reads: impl IntoIterator<Item = ReadRange>,
    ) {
        if let Some(transaction) =
            view.tracked_in.as_ref().and_then(|id| self.transactions.open.get_mut(id))
        {
            transaction.reads.extend(reads);
        }
    }

    fn begin(&mut self, options: pb::TransactionOptions, database: &Database) -> Result<Vec<u8>> {
        let snapshot = match options.mode {
            None | Some(Mode::ReadWrite(_)) => None,
            Some(Mode::ReadOnly(only)) => {
                Some(only.read_time.map_or(Ok(self.now), |it| self.past(&it))?)
            }
        };
        let transaction = OpenTransaction {
            database: database.clone(),
            read_only: snapshot.is_some(),
            snapshot,
            reads: Vec::new(),
            began: Instant::now(),
            last_used: Instant::now(),
        };
        let transactions = &mut self.transactions;
        transactions.last_id = transactions.last_id.wrapping_add(1);
        // `tick` never clears them under a stopped clock, so abandoned transactions are cleared
        // here too.
        if transactions.last_id.is_multiple_of(1_024) {
            transactions.expire();
        }
        let id = transactions.last_id.to_be_bytes().to_vec();
        transactions.open.insert(id.clone(), transaction);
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
