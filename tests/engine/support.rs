//! Short ways to write requests.

use std::ops::Deref;
use std::time::Duration;

pub use googleapis_tonic_google_datastore_v1::google::datastore::v1 as pb;
pub use pb::property_filter::Operator as Op;
pub use pb::read_options::ConsistencyType as Read;
pub use pb::value::ValueType as V;
pub use typed_datastore::Rpc;
pub use typed_datastore::memory::{Code, Engine, Fault, Status};

use pb::commit_request::{Mode, TransactionSelector};
use pb::key::path_element::IdType;
use pb::mutation::Operation;
use prost::Message;

pub const PROJECT: &str = "demo";
pub const TIMEOUT: Duration = Duration::from_secs(10);

pub type Reply<T> = Result<T, Status>;

pub fn code<T>(reply: Reply<T>) -> Option<Code> {
    reply.err().map(|status| status.code)
}

pub fn value(value: V) -> pb::Value {
    pb::Value { value_type: Some(value), ..Default::default() }
}

pub fn int(integer: i64) -> pb::Value {
    value(V::IntegerValue(integer))
}

pub fn text(text: impl Into<String>) -> pb::Value {
    value(V::StringValue(text.into()))
}

pub fn array(values: impl IntoIterator<Item = pb::Value>) -> pb::Value {
    value(V::ArrayValue(pb::ArrayValue { values: values.into_iter().collect() }))
}

pub fn unindexed(value: pb::Value) -> pb::Value {
    pb::Value { exclude_from_indexes: true, ..value }
}

pub type Properties<'a> = &'a [(&'a str, pb::Value)];

fn entity(key: Option<pb::Key>, properties: Properties) -> pb::Entity {
    let properties = properties.iter().map(|(name, value)| (name.to_string(), value.clone()));
    pb::Entity { key, properties: properties.collect() }
}

pub fn embedded(properties: Properties) -> pb::Value {
    value(V::EntityValue(entity(None, properties)))
}

pub fn path(elements: &[(&str, Option<IdType>)]) -> pb::Key {
    let path = elements.iter().cloned();
    let path = path.map(|(kind, id_type)| pb::key::PathElement { kind: kind.into(), id_type });
    let partition = pb::PartitionId { project_id: PROJECT.into(), ..Default::default() };
    pb::Key { partition_id: Some(partition), path: path.collect() }
}

/// A key of the kind `T`.
pub fn key(id: i64) -> pb::Key {
    path(&[("T", Some(IdType::Id(id)))])
}

pub fn id_of(result: &pb::EntityResult) -> i64 {
    match result.entity.as_ref().unwrap().key.as_ref().unwrap().path.last().unwrap().id_type {
        Some(IdType::Id(id)) => id,
        ref other => panic!("{other:?} is no ID"),
    }
}

pub fn write(
    verb: fn(pb::Entity) -> Operation,
    key: pb::Key,
    properties: Properties,
) -> pb::Mutation {
    pb::Mutation { operation: Some(verb(entity(Some(key), properties))), ..Default::default() }
}

pub fn put(id: i64, properties: Properties) -> pb::Mutation {
    write(Operation::Upsert, key(id), properties)
}

pub fn delete(id: i64) -> pb::Mutation {
    pb::Mutation { operation: Some(Operation::Delete(key(id))), ..Default::default() }
}

pub fn property(name: &str) -> Option<pb::PropertyReference> {
    Some(pb::PropertyReference { name: name.into() })
}

pub fn filter(name: &str, op: Op, value: pb::Value) -> pb::Filter {
    let filter = pb::PropertyFilter { property: property(name), op: op.into(), value: Some(value) };
    pb::Filter { filter_type: Some(pb::filter::FilterType::PropertyFilter(filter)) }
}

fn composite(op: pb::composite_filter::Operator, filters: Vec<pb::Filter>) -> pb::Filter {
    let filter = pb::CompositeFilter { op: op.into(), filters };
    pb::Filter { filter_type: Some(pb::filter::FilterType::CompositeFilter(filter)) }
}

pub fn or(filters: Vec<pb::Filter>) -> pb::Filter {
    composite(pb::composite_filter::Operator::Or, filters)
}

/// A query on the kind `T`. An order that starts with `-` is descending.
pub fn query(filters: Vec<pb::Filter>, orders: &[&str]) -> pb::Query {
    let order = orders.iter().map(|order| pb::PropertyOrder {
        property: property(order.trim_start_matches('-')),
        direction: if order.starts_with('-') { 2 } else { 1 },
    });
    pb::Query {
        kind: vec![pb::KindExpression { name: "T".into() }],
        filter: (!filters.is_empty())
            .then(|| composite(pb::composite_filter::Operator::And, filters)),
        order: order.collect(),
        ..Default::default()
    }
}

pub fn projecting(names: &[&str], query: pb::Query) -> pb::Query {
    let projection = names.iter().map(|name| pb::Projection { property: property(name) });
    pb::Query { projection: projection.collect(), ..query }
}

fn options(read: Option<Read>) -> Option<pb::ReadOptions> {
    Some(pb::ReadOptions { consistency_type: read })
}

pub fn commit_request(
    selector: Option<TransactionSelector>,
    mutations: Vec<pb::Mutation>,
) -> pb::CommitRequest {
    let mode = if selector.is_some() { Mode::Transactional } else { Mode::NonTransactional };
    pb::CommitRequest {
        project_id: PROJECT.into(),
        mode: mode.into(),
        mutations,
        transaction_selector: selector,
        ..Default::default()
    }
}

pub fn query_request(query: pb::Query, read: Option<Read>) -> pb::RunQueryRequest {
    pb::RunQueryRequest {
        project_id: PROJECT.into(),
        read_options: options(read),
        query_type: Some(pb::run_query_request::QueryType::Query(query)),
        ..Default::default()
    }
}

#[derive(Default, Clone)]
pub struct Db(pub Engine);

impl Deref for Db {
    type Target = Engine;

    fn deref(&self) -> &Engine {
        &self.0
    }
}

impl Db {
    /// Entities 1 to `count`, each with `n` = its ID and `odd` = 0 or 1.
    pub async fn numbered(count: i64) -> Self {
        let db = Self::default();
        let all = (1..=count).map(|id| put(id, &[("n", int(id)), ("odd", int(id % 2))]));
        db.commit(all.collect()).await.unwrap();
        db
    }

    pub async fn call<R: Message + Default>(&self, rpc: Rpc, request: impl Message) -> Reply<R> {
        let reply = self.raw_with_faults(rpc, &request.encode_to_vec(), TIMEOUT).await?;
        Ok(R::decode(reply.as_slice()).unwrap())
    }

    pub async fn commit(&self, mutations: Vec<pb::Mutation>) -> Reply<pb::CommitResponse> {
        self.call(Rpc::Commit, commit_request(None, mutations)).await
    }

    pub async fn atomically(&self, mutations: Vec<pb::Mutation>) -> Reply<pb::CommitResponse> {
        let selector = TransactionSelector::SingleUseTransaction(Default::default());
        self.call(Rpc::Commit, commit_request(Some(selector), mutations)).await
    }

    pub async fn begin(&self) -> Vec<u8> {
        let request =
            pb::BeginTransactionRequest { project_id: PROJECT.into(), ..Default::default() };
        let reply: pb::BeginTransactionResponse =
            self.call(Rpc::BeginTransaction, request).await.unwrap();
        reply.transaction
    }

    pub async fn finish(
        &self,
        id: &[u8],
        mutations: Vec<pb::Mutation>,
    ) -> Reply<pb::CommitResponse> {
        let selector = TransactionSelector::Transaction(id.to_vec());
        self.call(Rpc::Commit, commit_request(Some(selector), mutations)).await
    }

    pub async fn lookup(
        &self,
        ids: impl IntoIterator<Item = i64>,
        read: Option<Read>,
    ) -> Reply<pb::LookupResponse> {
        let request = pb::LookupRequest {
            project_id: PROJECT.into(),
            read_options: options(read),
            keys: ids.into_iter().map(key).collect(),
            ..Default::default()
        };
        self.call(Rpc::Lookup, request).await
    }

    pub async fn get(&self, id: i64, name: &str) -> Option<pb::Value> {
        self.lookup([id], None).await.unwrap().found.pop()?.entity?.properties.remove(name)
    }

    pub async fn batch(&self, query: pb::Query, read: Option<Read>) -> Reply<pb::QueryResultBatch> {
        let reply: pb::RunQueryResponse =
            self.call(Rpc::RunQuery, query_request(query, read)).await?;
        Ok(reply.batch.unwrap())
    }

    /// Follows the cursors to the end.
    pub async fn ids_at(&self, mut query: pb::Query, read: Option<Read>) -> Vec<i64> {
        let mut ids = Vec::new();
        loop {
            let batch = self.batch(query.clone(), read.clone()).await.unwrap();
            ids.extend(batch.entity_results.iter().map(id_of));
            if batch.more_results() != pb::query_result_batch::MoreResultsType::NotFinished {
                return ids;
            }
            query.offset -= batch.skipped_results;
            query.limit = query.limit.map(|limit| limit - batch.entity_results.len() as i32);
            query.start_cursor = batch.end_cursor;
        }
    }

    pub async fn ids(&self, query: pb::Query) -> Vec<i64> {
        self.ids_at(query, None).await
    }

    pub async fn stored(&self) -> Vec<i64> {
        self.ids(query(vec![], &[])).await
    }
}
