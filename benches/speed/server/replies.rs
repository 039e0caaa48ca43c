//! What the server answers. Every key of a known kind exists, and every write succeeds and is
//! forgotten. Entities are spliced in as canned bytes, and never decoded beyond their key.

use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

use bytes::Bytes;
use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint, encoded_len_varint};
use prost_types::Timestamp;

use super::SCAN_ROWS;
use crate::hand_written::convert::{Properties, Property};
use crate::models::{Large, Model, Order, Pair, Partial, Task, Wide};
use crate::pb;
use crate::pb::entity_result::ResultType;
use crate::pb::key::path_element::IdType;
use crate::pb::query_result_batch::MoreResultsType;
use crate::pb::read_options::ConsistencyType;

const BATCH_ROWS: usize = 300;
const CURSOR_BYTES: usize = 40;
const TRANSACTION: &[u8] = &[7; 32];

/// The parts of the busiest requests that matter here, with the rest left undecoded.
mod slim {
    use bytes::Bytes;
    use prost::Message;

    #[derive(Message)]
    pub struct Lookup {
        #[prost(message, optional, tag = "1")]
        pub read_options: Option<crate::pb::ReadOptions>,
        #[prost(bytes = "bytes", repeated, tag = "3")]
        pub keys: Vec<Bytes>,
    }

    #[derive(Message)]
    pub struct Commit {
        #[prost(message, repeated, tag = "6")]
        pub mutations: Vec<Mutation>,
    }

    #[derive(Message)]
    pub struct Mutation {
        #[prost(message, optional, tag = "4")]
        pub insert: Option<Entity>,
        #[prost(message, optional, tag = "6")]
        pub upsert: Option<Entity>,
    }

    #[derive(Message)]
    pub struct Entity {
        #[prost(bytes = "bytes", tag = "1")]
        pub key: Bytes,
    }

    /// Read as a single field, a repeated one merges its elements: right for a key with no parent.
    #[derive(Message)]
    pub struct Key {
        #[prost(message, required, tag = "2")]
        pub path: Element,
    }

    #[derive(Message)]
    pub struct Element {
        #[prost(bytes = "bytes", tag = "1")]
        pub kind: Bytes,
        #[prost(int64, tag = "2")]
        pub id: i64,
        #[prost(bytes = "bytes", tag = "3")]
        pub name: Bytes,
    }
}

pub struct Replies {
    pub rpcs: AtomicU64,
    next_id: AtomicI64,
    /// Each kind, and the encoded properties of its entities.
    kinds: Vec<(&'static str, Vec<u8>)>,
    /// The encoded version and times of an entity that was read.
    metadata: Vec<u8>,
}

impl Replies {
    pub fn new() -> Self {
        fn kind<M: Model>(more: Properties) -> (&'static str, Vec<u8>) {
            let properties = M::sample().to_properties().into_iter().chain(more).collect();
            (M::KIND, pb::Entity { key: None, properties }.encode_to_vec())
        }
        let undeclared = (0..48).map(|i| (format!("other_{i}"), format!("value {i}").to_value()));
        let (version, time) = now();
        let metadata = pb::EntityResult {
            version,
            create_time: time,
            update_time: time,
            ..Default::default()
        };
        Self {
            rpcs: AtomicU64::new(0),
            next_id: AtomicI64::new(4_000_000_000_000_000),
            kinds: vec![
                kind::<Task>(Properties::new()),
                kind::<Pair>(Properties::new()),
                kind::<Wide>(Properties::new()),
                kind::<Large>(Properties::new()),
                kind::<Order>(Properties::new()),
                kind::<Partial>(undeclared.collect()),
            ],
            metadata: metadata.encode_to_vec(),
        }
    }

    pub fn write(&self, method: &str, request: Bytes, out: &mut Vec<u8>) {
        self.rpcs.fetch_add(1, Relaxed);
        match method {
            "Lookup" => self.lookup(decode(request), out),
            "Commit" => self.commit(decode(request), out),
            "RunQuery" => self.run_query(decode(request), out),
            "RunAggregationQuery" => append(&aggregate(decode(request)), out),
            "BeginTransaction" => {
                append(&pb::BeginTransactionResponse { transaction: TRANSACTION.into() }, out);
            }
            "AllocateIds" => {
                let keys = decode::<pb::AllocateIdsRequest>(request).keys;
                let keys = keys.into_iter().map(|key| self.complete(key)).collect();
                append(&pb::AllocateIdsResponse { keys }, out);
            }
            "Rollback" | "ReserveIds" => {}
            _ => panic!("no such method: {method}"),
        }
    }

    fn properties(&self, kind: &[u8]) -> Option<&[u8]> {
        self.kinds.iter().find(|(name, _)| name.as_bytes() == kind).map(|(_, bytes)| &bytes[..])
    }

    fn complete(&self, mut key: pb::Key) -> pb::Key {
        key.path.last_mut().unwrap().id_type = Some(IdType::Id(self.next_id.fetch_add(1, Relaxed)));
        key
    }

    fn lookup(&self, request: slim::Lookup, out: &mut Vec<u8>) {
        const FOUND: u32 = 1;
        const MISSING: u32 = 2;
        for key in &request.keys {
            match self.properties(&decode::<slim::Key>(key.clone()).path.kind) {
                Some(properties) => entity_result(FOUND, key, properties, &self.metadata, out),
                None => entity_result(MISSING, key, &[], &self.metadata, out),
            }
        }
        let (transaction, read_time) = (begun(request.read_options), now().1);
        append(&pb::LookupResponse { transaction, read_time, ..Default::default() }, out);
    }

    fn commit(&self, request: slim::Commit, out: &mut Vec<u8>) {
        let (version, time) = now();
        let incomplete = |entity: &slim::Entity| {
            let path = decode::<slim::Key>(entity.key.clone()).path;
            path.id == 0 && path.name.is_empty()
        };
        let result = |mutation: slim::Mutation| pb::MutationResult {
            key: (mutation.insert.or(mutation.upsert).filter(incomplete))
                .map(|entity| self.complete(decode(entity.key))),
            version,
            create_time: time,
            update_time: time,
            ..Default::default()
        };
        let mutation_results = request.mutations.into_iter().map(result).collect();
        append(&pb::CommitResponse { mutation_results, index_updates: 0, commit_time: time }, out);
    }

    /// Honours the kind, the limit and the start cursor.
    fn run_query(&self, request: pb::RunQueryRequest, out: &mut Vec<u8>) {
        const BATCH: u32 = 1;
        const ROWS: u32 = 2;
        const CURSOR: u32 = 3;
        let Some(pb::run_query_request::QueryType::Query(query)) = request.query_type else {
            panic!("GQL is not served");
        };
        let kind = query.kind[0].name.clone();
        let Some(properties) = self.properties(kind.as_bytes()) else {
            let batch = Some(pb::QueryResultBatch::default());
            return append(&pb::RunQueryResponse { batch, ..Default::default() }, out);
        };
        let start = query.start_cursor.first_chunk().map_or(0, |&at| usize::from_le_bytes(at));
        let limit = query.limit.map_or(SCAN_ROWS, |limit| start + limit as usize);
        let end = SCAN_ROWS.min(limit).min(start + BATCH_ROWS);

        let partition = pb::PartitionId {
            project_id: request.project_id,
            ..request.partition_id.unwrap_or_default()
        };
        let path = vec![pb::key::PathElement { kind, id_type: None }];
        let mut key = pb::Key { partition_id: Some(partition), path };
        let mut batch = Vec::with_capacity((end - start) * (properties.len() + 200));
        let mut rest = Vec::new();
        for position in start + 1..=end {
            key.path[0].id_type = Some(IdType::Id(5_000_000_000_000_000 + position as i64));
            rest.clone_from(&self.metadata);
            field(CURSOR, &cursor(position), &mut rest);
            entity_result(ROWS, &key.encode_to_vec(), properties, &rest, &mut batch);
        }
        let more = match end {
            SCAN_ROWS => MoreResultsType::NoMoreResults,
            _ if end == limit => MoreResultsType::MoreResultsAfterLimit,
            _ => MoreResultsType::NotFinished,
        };
        let (snapshot_version, read_time) = now();
        let summary = pb::QueryResultBatch {
            entity_result_type: ResultType::Full.into(),
            end_cursor: cursor(end).into(),
            more_results: more.into(),
            snapshot_version,
            read_time,
            ..Default::default()
        };
        append(&summary, &mut batch);
        field(BATCH, &batch, out);
        let transaction = begun(request.read_options);
        append(&pb::RunQueryResponse { transaction, ..Default::default() }, out);
    }
}

/// Every aggregate is the number of rows.
fn aggregate(request: pb::RunAggregationQueryRequest) -> pb::RunAggregationQueryResponse {
    use pb::run_aggregation_query_request::QueryType::AggregationQuery;
    let Some(AggregationQuery(query)) = request.query_type else { panic!("GQL is not served") };
    let aggregates = query.aggregations.into_iter().zip(1..).map(|(aggregation, number)| {
        let alias = Some(aggregation.alias).filter(|alias| !alias.is_empty());
        (alias.unwrap_or_else(|| format!("property_{number}")), (SCAN_ROWS as i64).to_value())
    });
    let result = pb::AggregationResult { aggregate_properties: aggregates.collect() };
    let batch = pb::AggregationResultBatch {
        aggregation_results: vec![result],
        more_results: MoreResultsType::NoMoreResults.into(),
        read_time: now().1,
    };
    let transaction = begun(request.read_options);
    pb::RunAggregationQueryResponse { batch: Some(batch), transaction, ..Default::default() }
}

/// The ID of the transaction that a read begins, if it does.
fn begun(options: Option<pb::ReadOptions>) -> Vec<u8> {
    match options.and_then(|options| options.consistency_type) {
        Some(ConsistencyType::NewTransaction(_)) => TRANSACTION.into(),
        _ => Vec::new(),
    }
}

/// A version and its time, in whole microseconds.
fn now() -> (i64, Option<Timestamp>) {
    let micros = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_micros() as i64;
    let nanos = (micros % 1_000_000 * 1000) as i32;
    (micros, Some(Timestamp { seconds: micros / 1_000_000, nanos }))
}

fn cursor(position: usize) -> [u8; CURSOR_BYTES] {
    let mut cursor = [0; CURSOR_BYTES];
    *cursor.first_chunk_mut().unwrap() = position.to_le_bytes();
    cursor
}

fn decode<M: Message + Default>(bytes: Bytes) -> M {
    M::decode(bytes).unwrap()
}

/// Protobuf merges what follows a message into it.
fn append(message: &impl Message, out: &mut Vec<u8>) {
    message.encode(out).unwrap();
}

/// Writes an `EntityResult` as the field `tag`. `rest` is its fields other than the entity.
fn entity_result(tag: u32, key: &[u8], properties: &[u8], rest: &[u8], out: &mut Vec<u8>) {
    const ENTITY: u32 = 1;
    const KEY: u32 = 1;
    let as_field = |length: usize| 1 + encoded_len_varint(length as u64) + length;
    let entity = as_field(key.len()) + properties.len();
    field_head(tag, as_field(entity) + rest.len(), out);
    field_head(ENTITY, entity, out);
    field(KEY, key, out);
    out.extend_from_slice(properties);
    out.extend_from_slice(rest);
}

fn field(tag: u32, bytes: &[u8], out: &mut Vec<u8>) {
    field_head(tag, bytes.len(), out);
    out.extend_from_slice(bytes);
}

fn field_head(tag: u32, length: usize, out: &mut Vec<u8>) {
    encode_key(tag, WireType::LengthDelimited, out);
    encode_varint(length as u64, out);
}
