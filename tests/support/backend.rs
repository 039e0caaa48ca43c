//! A backend for each test, and raw access to it.

use std::collections::HashMap;

use pb::datastore_client::DatastoreClient;
use pb::key::path_element::IdType;
use prost::Message;
use typed_datastore::memory::{Concurrency, Engine};
use typed_datastore::{Builder, Datastore, Key, Rpc};

use super::values::{named, pb};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Backend {
    Embedded,
    Firestore,
    Legacy,
}

pub fn emulator_host() -> Option<String> {
    std::env::var("DATASTORE_EMULATOR_HOST").ok().filter(|host| !host.is_empty())
}

pub fn backend() -> Backend {
    match (emulator_host(), std::env::var("DATASTORE_EMULATOR_KIND").as_deref()) {
        (None, _) => Backend::Embedded,
        (Some(_), Ok("legacy")) => Backend::Legacy,
        (Some(_), _) => Backend::Firestore,
    }
}

/// A handle on an empty database.
pub async fn db() -> Datastore {
    Fixture::new().await.db
}

/// The engine takes locks, unless `ENGINE_CONCURRENCY` is `optimistic`.
pub fn concurrency() -> Concurrency {
    match std::env::var("ENGINE_CONCURRENCY").as_deref() {
        Ok("optimistic") => Concurrency::Optimistic,
        Ok("pessimistic") | Err(_) => Concurrency::Pessimistic,
        Ok(other) => panic!("ENGINE_CONCURRENCY is `optimistic` or `pessimistic`, not {other:?}"),
    }
}

/// An empty engine in the mode of this run.
pub fn engine_with_seed(seed: u64) -> Engine {
    Engine::with_seed(seed).set_concurrency(concurrency()).clone()
}

/// A handle on an embedded engine, for a test that needs its controls.
pub fn embedded() -> (Engine, Datastore) {
    let engine = engine_with_seed(0);
    let db = engine.datastore();
    (engine, db)
}

/// An empty database, which can also be reached without the client.
pub struct Fixture {
    pub db: Datastore,
    project: String,
    engine: Engine,
}

impl Fixture {
    pub async fn new() -> Self {
        let project = format!("test-{}", uuid::Uuid::new_v4().simple());
        let engine = engine_with_seed(0);
        let db = connect(Datastore::builder(&project), &engine).await;
        Self { db, project, engine }
    }

    /// Another client of the same project, as if in another process.
    pub async fn client(&self, configure: impl FnOnce(Builder) -> Builder) -> Datastore {
        connect(configure(Datastore::builder(&self.project)), &self.engine).await
    }

    /// The wire form of a key in the default namespace.
    pub fn raw_key<T>(&self, key: &Key<T>) -> pb::Key {
        let element = |key: Key<_>| pb::key::PathElement {
            kind: key.kind().to_owned(),
            id_type: key.id().map(IdType::Id).or(key.name().map(|name| IdType::Name(name.into()))),
        };
        let mut path: Vec<_> =
            [key.untyped()].into_iter().chain(key.ancestors()).map(element).collect();
        path.reverse();
        let partition = pb::PartitionId { project_id: self.project.clone(), ..Default::default() };
        pb::Key { partition_id: Some(partition), path }
    }

    /// Stores these properties, as another language might have.
    pub async fn put_raw<'a, T>(
        &self,
        key: &Key<T>,
        properties: impl IntoIterator<Item = (&'a str, pb::Value)>,
    ) {
        let entity = pb::Entity { key: Some(self.raw_key(key)), properties: named(properties) };
        let operation = Some(pb::mutation::Operation::Upsert(entity));
        let request = pb::CommitRequest {
            project_id: self.project.clone(),
            mode: pb::commit_request::Mode::NonTransactional.into(),
            mutations: vec![pb::Mutation { operation, ..Default::default() }],
            ..Default::default()
        };
        match grpc().await {
            Some(mut grpc) => drop(grpc.commit(request).await.unwrap()),
            None => drop(self.engine.raw(Rpc::Commit, &request.encode_to_vec()).await.unwrap()),
        }
    }

    /// The stored properties, as Google's generated types see them.
    pub async fn get_raw<T>(&self, key: &Key<T>) -> HashMap<String, pb::Value> {
        let keys = vec![self.raw_key(key)];
        let request =
            pb::LookupRequest { project_id: self.project.clone(), keys, ..Default::default() };
        let mut reply = match grpc().await {
            Some(mut grpc) => grpc.lookup(request).await.unwrap().into_inner(),
            None => {
                let reply = self.engine.raw(Rpc::Lookup, &request.encode_to_vec()).await.unwrap();
                pb::LookupResponse::decode(&*reply).unwrap()
            }
        };
        reply.found.pop().expect("the entity exists").entity.unwrap().properties
    }
}

async fn connect(builder: Builder, engine: &Engine) -> Datastore {
    match emulator_host() {
        Some(_) => builder.connect().await.unwrap(),
        None => builder.in_memory(engine).unwrap(),
    }
}

async fn grpc() -> Option<DatastoreClient<tonic::transport::Channel>> {
    let endpoint = tonic::transport::Endpoint::new(format!("http://{}", emulator_host()?)).unwrap();
    Some(DatastoreClient::new(endpoint.connect().await.unwrap()))
}
