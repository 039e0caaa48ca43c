//! The service's requests, written straight to bytes.
//!
//! Protobuf fields can come in any order, so each request starts with its database and has the rest
//! appended.

use bytes::Bytes;
use prost::Message;

use super::locks::LockTarget;
use super::mutation::{Condition, Mutation};
use crate::pb;
use crate::pb::commit_request::Mode;
use crate::pb::read_options::ConsistencyType;
use crate::query::KEY;
use crate::traffic::cost::{Bill, Meters};
use crate::transport::Rpc;
use crate::wire::key::RawKey;
use crate::wire::partition::Partition;
use crate::wire::protobuf::Put;
use crate::wire::time::Micros;

// In every request.
const PROJECT: u32 = 8;
const DATABASE: u32 = 9;
// In lookups, queries and aggregations.
const READ_OPTIONS: u32 = 1;
const LOOKUP_KEY: u32 = 3;
const LOOKUP_MASK: u32 = 5;
const QUERY_PARTITION: u32 = 2;
const QUERY: u32 = 3;
const QUERY_EXPLAIN: u32 = 12;
// In commits and rollbacks.
const TRANSACTION: u32 = 1;
const COMMIT_MODE: u32 = 5;
const COMMIT_SINGLE_USE: u32 = 10;
const BEGIN_OPTIONS: u32 = 10;
// In AllocateIds and ReserveIds.
const IDS_KEY: u32 = 1;

/// A `TransactionOptions` message that holds an empty `read_write`.
const READ_WRITE: &[u8] = &[0x0a, 0];

/// A request that is ready to send.
#[derive(Clone)]
pub(crate) struct Request {
    pub kind: RequestKind,
    pub bytes: Bytes,
}

/// What must be known of a request to tell what its failure means, and how to count it.
#[derive(Debug, Clone, Copy)]
pub(crate) struct RequestKind {
    pub rpc: Rpc,
    pub has_cursor: bool,
    pub in_transaction: bool,
    /// Whether one of its writes fails if its entity does not exist.
    pub needs_entity: bool,
    /// Whether it carries a key that must stay out of errors.
    pub secret: bool,
    /// Its keys or mutations, or the most rows that it asks for.
    pub entities: u32,
    /// For a read that may be hedged, the most reads that it can be billed.
    pub hedge_price: Option<u32>,
}

impl RequestKind {
    pub fn is_query(self) -> bool {
        matches!(self.rpc, Rpc::RunQuery | Rpc::RunAggregationQuery)
    }
}

/// A request that is being written.
struct RequestBuffer {
    kind: RequestKind,
    bytes: Vec<u8>,
}

impl RequestBuffer {
    fn new(rpc: Rpc, database: &Partition, capacity: usize) -> Self {
        let Partition { project, database, .. } = database;
        let mut bytes = Vec::with_capacity(capacity + project.len() + database.len() + 64);
        bytes.put_bytes(PROJECT, project.as_bytes());
        if !database.is_empty() {
            bytes.put_bytes(DATABASE, database.as_bytes());
        }
        let kind = RequestKind {
            rpc,
            has_cursor: false,
            in_transaction: false,
            needs_entity: false,
            secret: false,
            entities: 0,
            hedge_price: None,
        };
        Self { kind, bytes }
    }

    #[inline]
    fn put_key(&mut self, field: u32, partition: &Partition, key: &RawKey) {
        self.kind.secret |= key.secret;
        self.kind.entities += 1;
        self.bytes.put_header(field, key.len_in(partition));
        key.put_in(partition, &mut self.bytes);
    }

    fn finish(self) -> Request {
        Request { kind: self.kind, bytes: self.bytes.into() }
    }
}

impl Request {
    pub fn begin(database: &Partition, options: &pb::TransactionOptions) -> Self {
        let mut request = RequestBuffer::new(Rpc::BeginTransaction, database, 0);
        request.kind.in_transaction = true;
        request.bytes.put_bytes(BEGIN_OPTIONS, &options.encode_to_vec());
        request.finish()
    }

    pub fn rollback(database: &Partition, transaction: &[u8]) -> Self {
        let mut request = RequestBuffer::new(Rpc::Rollback, database, 0);
        request.kind.in_transaction = true;
        request.bytes.put_bytes(TRANSACTION, transaction);
        request.finish()
    }

    pub fn allocate_ids<'a>(
        database: &Partition,
        keys: impl Iterator<Item = &'a IncompleteKey> + Clone,
    ) -> Self {
        let size = keys.clone().map(IncompleteKey::size).sum();
        let mut request = RequestBuffer::new(Rpc::AllocateIds, database, size);
        for key in keys {
            request.kind.secret |= key.secret;
            request.bytes.put_bytes(IDS_KEY, &key.message);
        }
        request.finish()
    }

    pub fn reserve_ids(partition: &Partition, keys: &[RawKey]) -> Self {
        let mut request = RequestBuffer::new(Rpc::ReserveIds, partition, 0);
        for key in keys {
            request.put_key(IDS_KEY, partition, key);
        }
        request.finish()
    }
}

/// A key that lacks its last ID.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct IncompleteKey {
    message: Vec<u8>,
    secret: bool,
}

impl IncompleteKey {
    pub fn new(partition: &Partition, parent: Option<&RawKey>, kind: &str) -> Self {
        Self {
            message: crate::wire::key::encode_incomplete(partition, parent, kind),
            secret: parent.is_some_and(|parent| parent.secret),
        }
    }

    /// In a request.
    pub fn size(&self) -> usize {
        self.message.len() + 3
    }
}

/// A lookup, query or aggregation that has yet to say which state of the database it reads.
///
/// A query and an aggregation also know what they would lock in a transaction.
pub(crate) struct ReadRequest(RequestBuffer, Option<LockTarget>);

impl ReadRequest {
    /// `capacity` is about the size of the keys that will be added.
    pub fn lookup(database: &Partition, mask: LookupMask, capacity: usize) -> Self {
        let mut request = RequestBuffer::new(Rpc::Lookup, database, capacity);
        if mask == LookupMask::KeysOnly {
            let mask = pb::PropertyMask { paths: vec![KEY.into()] };
            request.bytes.put_bytes(LOOKUP_MASK, &mask.encode_to_vec());
        }
        Self(request, None)
    }

    /// Adds a key to a lookup.
    #[inline]
    pub fn add_key(&mut self, partition: &Partition, key: &RawKey) {
        self.0.put_key(LOOKUP_KEY, partition, key);
    }

    pub fn query(
        partition: &Partition,
        query: &pb::Query,
        explain: Option<pb::ExplainOptions>,
    ) -> Self {
        let mut request = Self::in_partition(Rpc::RunQuery, partition, query, &query.kind);
        request.0.kind.has_cursor = !query.start_cursor.is_empty();
        request.0.kind.entities = query.limit.unwrap_or(i32::MAX).unsigned_abs();
        if let Some(options) = explain {
            request.0.bytes.put_bytes(QUERY_EXPLAIN, &options.encode_to_vec());
        }
        request
    }

    pub fn aggregation(partition: &Partition, query: &pb::AggregationQuery) -> Self {
        let kinds = match &query.query_type {
            Some(pb::aggregation_query::QueryType::NestedQuery(nested)) => &nested.kind[..],
            None => &[],
        };
        Self::in_partition(Rpc::RunAggregationQuery, partition, query, kinds)
    }

    fn in_partition(
        rpc: Rpc,
        partition: &Partition,
        query: &impl Message,
        kinds: &[pb::KindExpression],
    ) -> Self {
        let query = query.encode_to_vec();
        let mut request = RequestBuffer::new(rpc, partition, query.len());
        request.bytes.put_bytes(QUERY_PARTITION, partition.encoded());
        request.bytes.put_bytes(QUERY, &query);
        Self(request, Some(LockTarget::kind(partition, kinds.first().map_or("", |it| &it.name))))
    }

    pub fn queried(&self) -> Option<LockTarget> {
        self.1
    }

    pub fn kind(&mut self) -> &mut RequestKind {
        &mut self.0.kind
    }

    pub fn latest(self) -> Request {
        self.0.finish()
    }

    pub fn at(self, time: Micros) -> Request {
        self.with_options(ConsistencyType::ReadTime(time.to_pb()))
    }

    pub fn in_transaction(mut self, id: &[u8]) -> Request {
        self.0.kind.in_transaction = true;
        self.with_options(ConsistencyType::Transaction(id.to_vec()))
    }

    pub fn beginning(mut self, options: &pb::TransactionOptions) -> Request {
        self.0.kind.in_transaction = true;
        self.with_options(ConsistencyType::NewTransaction(options.clone()))
    }

    fn with_options(mut self, consistency: ConsistencyType) -> Request {
        let options = pb::ReadOptions { consistency_type: Some(consistency) };
        self.0.bytes.put_bytes(READ_OPTIONS, &options.encode_to_vec());
        self.0.finish()
    }
}

/// What a lookup returns of each entity.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum LookupMask {
    Whole,
    KeysOnly,
}

#[derive(Clone, Copy)]
pub(crate) enum CommitMode<'a> {
    /// Each mutation stands alone, so a failure may have applied some.
    NonTransactional,
    /// All or nothing, in one RPC.
    Atomic,
    /// It ends the transaction with this ID.
    Transaction(&'a [u8]),
}

/// A commit to which mutations are being added.
pub(crate) struct CommitRequest {
    request: RequestBuffer,
    count: usize,
    bill: Bill,
}

/// A commit that is ready to send.
pub(super) struct Commit {
    pub request: Request,
    /// How many mutations it has.
    pub count: usize,
    /// What it costs if it is applied.
    pub bill: Bill,
}

impl CommitRequest {
    /// `capacity` is about the size of the mutations that will be added.
    pub fn new(database: &Partition, mode: CommitMode<'_>, capacity: usize) -> Self {
        let mut request = RequestBuffer::new(Rpc::Commit, database, capacity);
        let wire_mode = match mode {
            CommitMode::NonTransactional => Mode::NonTransactional,
            CommitMode::Atomic | CommitMode::Transaction(_) => Mode::Transactional,
        };
        request.bytes.put_number(COMMIT_MODE, wire_mode as u64);
        match mode {
            CommitMode::NonTransactional => {}
            CommitMode::Atomic => request.bytes.put_bytes(COMMIT_SINGLE_USE, READ_WRITE),
            CommitMode::Transaction(id) => {
                request.kind.in_transaction = true;
                request.bytes.put_bytes(TRANSACTION, id);
            }
        }
        Self { request, count: 0, bill: Bill::default() }
    }

    /// Adds a mutation, which is charged to `meters` if it is applied.
    #[inline]
    pub fn push(&mut self, mutation: &Mutation, partition: &Partition, meters: &Meters) {
        mutation.put(partition, &mut self.request.bytes);
        self.request.kind.secret |= mutation.key.secret;
        self.request.kind.needs_entity |=
            matches!(mutation.condition, Condition::Present | Condition::At(_));
        self.count += 1;
        self.bill.add(meters, mutation.cost());
    }

    pub fn kind(&mut self) -> &mut RequestKind {
        &mut self.request.kind
    }

    /// The `Key` message of each mutation.
    #[cfg(feature = "ndb-cache")]
    pub(super) fn keys(&self) -> impl Iterator<Item = &[u8]> {
        super::mutation::keys_in(&self.request.bytes)
    }

    pub(super) fn finish(mut self) -> Commit {
        self.request.kind.entities = self.count as u32;
        Commit { request: self.request.finish(), count: self.count, bill: self.bill }
    }
}
