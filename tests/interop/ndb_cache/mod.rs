//! Writes beside NDB's Redis cache. Each test that needs a `redis-server` starts its own.

mod locks;
mod outages;
mod race;
mod server;
mod settings;

use prost::Message;
use typed_datastore::memory::{Engine, Fault};
use typed_datastore::{Datastore, Entity, Key, Rpc};

use self::server::Redis;
use crate::support::*;

/// Stands for an entity that NDB has cached.
const CACHED: &str = "\ncached";

#[derive(Entity, Debug, Default, PartialEq)]
struct Tally {
    ours: i64,
    theirs: i64,
}

fn tally(id: i64) -> Key<Tally> {
    Key::from_id(id).unwrap()
}

/// Where NDB caches a root entity with a numeric ID, by Google's generated types.
fn cache_key<T>(db: &Datastore, key: &Key<T>) -> Vec<u8> {
    let partition = pb::PartitionId {
        project_id: db.project().into(),
        database_id: db.database().into(),
        namespace_id: db.namespace_name().into(),
    };
    let id_type = key.id().map(pb::key::path_element::IdType::Id);
    let path = vec![pb::key::PathElement { kind: key.kind().into(), id_type }];
    [b"NDB30".into(), pb::Key { partition_id: Some(partition), path }.encode_to_vec()].concat()
}

fn beside(url: &str) -> (Engine, Datastore) {
    let engine = engine_with_seed(0);
    let db = Datastore::builder("p").ndb_cache(url).in_memory(&engine).unwrap();
    (engine, db)
}

#[track_caller]
fn until(mut holds: impl FnMut() -> bool) -> impl Future<Output = ()> {
    let place = std::panic::Location::caller();
    async move {
        let start = std::time::Instant::now();
        while !holds() {
            assert!(start.elapsed() < MINUTE, "what {place} waits for did not happen");
            tokio::time::sleep(ms(2)).await;
        }
    }
}

/// Runs `meanwhile` while the commit of `write` is on its way.
async fn during_commit<T>(
    engine: &Engine,
    write: impl Future<Output = T>,
    meanwhile: impl AsyncFnOnce(),
) -> T {
    // A stall holds up reads too, so it starts only once the commit has left.
    let sent = engine.inject(Rpc::Commit, Fault::Delay(2 * SECOND)).count(Rpc::Commit);
    let interfere = async {
        until(|| engine.count(Rpc::Commit) > sent).await;
        engine.stall();
        skip_seconds(2).await;
        meanwhile().await;
        engine.resume();
    };
    tokio::join!(write, interfere).0
}

/// Lets the client's tasks read what has come, and start their next timers.
async fn let_tasks_run() {
    for _ in 0..5 {
        tokio::time::sleep(MILLISECOND).await;
    }
}

/// Moves the client's timers on. Redis's clock stays as it is.
async fn skip_seconds(seconds: u32) {
    let_tasks_run().await;
    tokio::time::pause();
    tokio::time::advance(seconds * SECOND).await;
    tokio::time::resume();
}
