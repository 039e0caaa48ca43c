//! The baseline: tonic and prost as a careful user would write them, with one RPC for each call.
//! It has no retries and no deadlines, which only flatters it.

pub mod convert;

use std::collections::HashMap;
use std::hint::black_box;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tonic::Request;
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::{Channel, Endpoint};

use crate::client::{Client, PROJECT};
use crate::models::Model;
use crate::pb;
use crate::pb::commit_request::{Mode, TransactionSelector};
use crate::pb::datastore_client::DatastoreClient;
use crate::pb::key::path_element::IdType;
use crate::pb::mutation::{ConflictDetectionStrategy, ConflictResolutionStrategy, Operation};
use crate::pb::query_result_batch::MoreResultsType;
use crate::pb::read_options::ConsistencyType;

#[derive(Clone)]
pub struct HandWritten {
    channels: Arc<[DatastoreClient<Channel>]>,
    turn: Arc<AtomicUsize>,
    routing: AsciiMetadataValue,
}

pub struct Loaded<M> {
    id: i64,
    version: i64,
    value: M,
}

impl HandWritten {
    fn stub(&self) -> DatastoreClient<Channel> {
        self.channels[self.turn.fetch_add(1, Ordering::Relaxed) % self.channels.len()].clone()
    }

    fn routed<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        request.metadata_mut().insert("x-goog-request-params", self.routing.clone());
        request
    }

    async fn lookup<M: Model>(
        &self,
        ids: &[i64],
        consistency: Option<ConsistencyType>,
    ) -> pb::LookupResponse {
        let request = pb::LookupRequest {
            project_id: PROJECT.into(),
            keys: ids.iter().map(|&id| key::<M>(Some(id))).collect(),
            read_options: consistency.map(|it| pb::ReadOptions { consistency_type: Some(it) }),
            ..Default::default()
        };
        self.stub().lookup(self.routed(request)).await.unwrap().into_inner()
    }

    async fn commit(
        &self,
        mutations: Vec<pb::Mutation>,
        transaction: Option<Vec<u8>>,
    ) -> Vec<pb::MutationResult> {
        let mode = if transaction.is_some() { Mode::Transactional } else { Mode::NonTransactional };
        let request = pb::CommitRequest {
            project_id: PROJECT.into(),
            mode: mode.into(),
            mutations,
            transaction_selector: transaction.map(TransactionSelector::Transaction),
            ..Default::default()
        };
        self.stub().commit(self.routed(request)).await.unwrap().into_inner().mutation_results
    }
}

impl Client for HandWritten {
    type Loaded<M: Model> = Loaded<M>;

    async fn connect(address: &str, distant: bool) -> Self {
        let endpoint = Endpoint::try_from(format!("http://{address}"))
            .unwrap()
            .initial_stream_window_size(16 << 20)
            .initial_connection_window_size(64 << 20);
        // One channel costs the least CPU, but its 100 streams hold back calls that take long.
        let mut channels = Vec::new();
        for _ in 0..if distant { 4 } else { 1 } {
            let channel = endpoint.connect().await.unwrap();
            channels.push(DatastoreClient::new(channel).max_decoding_message_size(usize::MAX));
        }
        let routing = format!("project_id={PROJECT}").parse().unwrap();
        Self { channels: channels.into(), turn: Arc::default(), routing }
    }

    async fn get<M: Model>(&self, id: i64) -> Loaded<M> {
        load(self.lookup::<M>(&[id], None).await.found.pop().unwrap())
    }

    async fn get_all<M: Model>(&self, ids: &[i64]) -> Vec<Loaded<M>> {
        // The service answers in any order.
        let found = self.lookup::<M>(ids, None).await.found.into_iter().map(load::<M>);
        let mut by_id: HashMap<_, _> = found.map(|loaded| (loaded.id, loaded)).collect();
        ids.iter().map(|id| by_id.remove(id).unwrap()).collect()
    }

    async fn put<M: Model>(&self, id: i64, value: &M) {
        self.put_all(&[id], value).await;
    }

    async fn put_all<M: Model>(&self, ids: &[i64], value: &M) {
        let upsert = |&id| mutation(Operation::Upsert(entity(Some(id), value)));
        self.commit(ids.iter().map(upsert).collect(), None).await;
    }

    async fn create<M: Model>(&self, value: &M) -> i64 {
        let results = self.commit(vec![mutation(Operation::Insert(entity(None, value)))], None);
        id_of(results.await[0].key.as_ref().unwrap())
    }

    async fn save<M: Model>(&self, loaded: &mut Loaded<M>) {
        loaded.value.edit();
        let checked = pb::Mutation {
            conflict_detection_strategy: Some(ConflictDetectionStrategy::BaseVersion(
                loaded.version,
            )),
            conflict_resolution_strategy: ConflictResolutionStrategy::Fail.into(),
            ..mutation(Operation::Update(entity(Some(loaded.id), &loaded.value)))
        };
        loaded.version = self.commit(vec![checked], None).await[0].version;
    }

    async fn update<M: Model>(&self, id: i64) {
        self.save(&mut self.get::<M>(id).await).await;
    }

    async fn transact<M: Model>(&self, id: i64) {
        let begin = ConsistencyType::NewTransaction(pb::TransactionOptions::default());
        let mut read = self.lookup::<M>(&[id], Some(begin)).await;
        let mut value: M = load(read.found.pop().unwrap()).value;
        value.edit();
        let write = mutation(Operation::Update(entity(Some(id), &value)));
        self.commit(vec![write], Some(read.transaction)).await;
    }

    async fn scan<M: Model>(&self) -> usize {
        let (mut rows, mut start_cursor) = (0, Vec::new());
        loop {
            let kind = vec![pb::KindExpression { name: M::KIND.into() }];
            let query = pb::Query { kind, start_cursor, ..Default::default() };
            let request = pb::RunQueryRequest {
                project_id: PROJECT.into(),
                query_type: Some(pb::run_query_request::QueryType::Query(query)),
                ..Default::default()
            };
            let response = self.stub().run_query(self.routed(request)).await.unwrap();
            let batch = response.into_inner().batch.unwrap();
            let more = batch.more_results() == MoreResultsType::NotFinished;
            for result in batch.entity_results {
                black_box(load::<M>(result));
                rows += 1;
            }
            if !more {
                return rows;
            }
            start_cursor = batch.end_cursor;
        }
    }
}

fn key<M: Model>(id: Option<i64>) -> pb::Key {
    let element = pb::key::PathElement { kind: M::KIND.into(), id_type: id.map(IdType::Id) };
    pb::Key { partition_id: None, path: vec![element] }
}

fn id_of(key: &pb::Key) -> i64 {
    let Some(IdType::Id(id)) = key.path[0].id_type else { panic!("{key:?} has no ID") };
    id
}

fn entity<M: Model>(id: Option<i64>, value: &M) -> pb::Entity {
    pb::Entity { key: Some(key::<M>(id)), properties: value.to_properties() }
}

fn mutation(operation: Operation) -> pb::Mutation {
    pb::Mutation { operation: Some(operation), ..Default::default() }
}

fn load<M: Model>(result: pb::EntityResult) -> Loaded<M> {
    let entity = result.entity.unwrap();
    let value = M::from_properties(entity.properties);
    Loaded { id: id_of(&entity.key.unwrap()), version: result.version, value }
}
