//! A backend for each test, and raw access to it.

use std::collections::HashMap;

use pb::key::path_element::IdType;
use prost::Message;
use typed_datastore::memory::{Concurrency, Engine};
use typed_datastore::{Builder, Datastore, Key, Rpc};

use super::hosted::{HOSTED_URL, HostedDatabase};
use super::values::{named, pb};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Backend {
    Embedded,
    Firestore,
    Legacy,
    Hosted,
}

pub fn emulator_host() -> Option<String> {
    std::env::var("DATASTORE_EMULATOR_HOST").ok().filter(|host| !host.is_empty())
}

pub fn backend() -> Backend {
    match (emulator_host(), std::env::var("DATASTORE_EMULATOR_KIND").as_deref()) {
        _ if HostedDatabase::from_env().is_some() => Backend::Hosted,
        (None, _) => Backend::Embedded,
        (Some(_), Ok("legacy")) => Backend::Legacy,
        (Some(_), _) => Backend::Firestore,
    }
}

/// Where to log the indexes that the tests would need on the hosted service.
pub fn index_log() -> Option<String> {
    std::env::var("INDEX_LOG").ok()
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
    server: Server,
}

/// What serves a fixture.
enum Server {
    Engine(Engine),
    Emulator { host: String },
    Hosted(HostedDatabase),
}

impl Server {
    async fn connect(&self, builder: Builder) -> Datastore {
        match self {
            Self::Engine(engine) => builder.in_memory(engine).unwrap(),
            Self::Emulator { host } => builder.emulator(host).connect().await.unwrap(),
            Self::Hosted(database) => database.connect(builder),
        }
    }
}

impl Fixture {
    /// On the hosted service a test has one database, so this empties its earlier fixtures.
    pub async fn new() -> Self {
        let Some(database) = HostedDatabase::from_env() else {
            return Self::with_other_databases().await;
        };
        database.take_turn().await;
        let db = database.connect(Datastore::builder(&database.project).database(&database.id));
        Self { db, server: Server::Hosted(database) }
    }

    /// For a test that needs more than one database, and so is never on the hosted service.
    pub async fn with_other_databases() -> Self {
        let server = match emulator_host() {
            Some(host) => Server::Emulator { host },
            None => Server::Engine(engine_with_seed(0)),
        };
        if let (Server::Engine(engine), Some(log)) = (&server, index_log()) {
            engine.log_needed_indexes(log).unwrap();
        }
        let project = format!("test-{}", uuid::Uuid::new_v4().simple());
        Self { db: server.connect(Datastore::builder(project)).await, server }
    }

    /// Another client of the same database, as if in another process.
    pub async fn client(&self, configure: impl FnOnce(Builder) -> Builder) -> Datastore {
        let builder = Datastore::builder(self.db.project()).database(self.db.database());
        self.server.connect(configure(builder)).await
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
        let partition = pb::PartitionId {
            project_id: self.db.project().into(),
            database_id: self.db.database().into(),
            ..Default::default()
        };
        pb::Key { partition_id: Some(partition), path }
    }

    /// Stores these properties, as another language might have.
    pub async fn put_raw<'a, T>(
        &self,
        key: &Key<T>,
        properties: impl IntoIterator<Item = (&'a str, pb::Value)>,
    ) {
        self.try_put_raw(key, properties).await.unwrap();
    }

    /// Like [`put_raw`](Self::put_raw), but returns the text of a refusal.
    pub async fn try_put_raw<'a, T>(
        &self,
        key: &Key<T>,
        properties: impl IntoIterator<Item = (&'a str, pb::Value)>,
    ) -> Result<(), String> {
        self.upsert(pb::Entity { key: Some(self.raw_key(key)), properties: named(properties) })
            .await
    }

    async fn upsert(&self, entity: pb::Entity) -> Result<(), String> {
        let operation = Some(pb::mutation::Operation::Upsert(entity));
        let request = pb::CommitRequest {
            project_id: self.db.project().into(),
            database_id: self.db.database().into(),
            mode: pb::commit_request::Mode::NonTransactional.into(),
            mutations: vec![pb::Mutation { operation, ..Default::default() }],
            ..Default::default()
        };
        self.send_raw(Rpc::Commit, request).await.map(drop)
    }

    /// The stored properties, as Google's generated types see them.
    pub async fn get_raw<T>(&self, key: &Key<T>) -> HashMap<String, pb::Value> {
        self.look_up(self.raw_key(key)).await
    }

    async fn look_up(&self, key: pb::Key) -> HashMap<String, pb::Value> {
        let keys = vec![key];
        let request = pb::LookupRequest {
            project_id: self.db.project().into(),
            database_id: self.db.database().into(),
            keys,
            ..Default::default()
        };
        let reply = self.send_raw(Rpc::Lookup, request).await.unwrap();
        let mut reply = pb::LookupResponse::decode(&*reply).unwrap();
        reply.found.pop().expect("the entity exists").entity.unwrap().properties
    }

    /// Google's backends also take protobuf over plain HTTP, which needs none of the client's code.
    async fn send_raw(&self, rpc: Rpc, request: impl Message) -> Result<Vec<u8>, String> {
        let request = request.encode_to_vec();
        let http = reqwest::Client::builder();
        let (http, url) = match &self.server {
            Server::Engine(engine) => {
                return engine.raw(rpc, &request).await.map_err(|status| status.message);
            }
            Server::Emulator { host } => {
                (http.no_proxy().tls_certs_only([]), format!("http://{host}"))
            }
            Server::Hosted(database) => {
                (http.default_headers(database.headers().await), HOSTED_URL.into())
            }
        };
        let url = format!("{url}/v1/projects/{}:{}", self.db.project(), rpc.name().to_lowercase());
        let post = http.build().unwrap().post(url);
        let post = post.header("content-type", "application/x-protobuf").body(request);
        let reply = post.send().await.unwrap();
        let status = reply.status();
        let body = reply.bytes().await.unwrap();
        if status.is_success() {
            Ok(body.into())
        } else {
            Err(String::from_utf8_lossy(&body).into())
        }
    }
}
