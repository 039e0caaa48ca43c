//! What the catalog costs, and how long it is held.

use std::time::Duration;

use futures::future::try_join_all;
use tokio::time::{Instant, sleep};
use typed_datastore::memory::{Code, Engine, Fault};
use typed_datastore::{Datastore, Entity, ErrorKind, Kind, Rpc};

use super::{ids, key};
use crate::support::{embedded, kind_of};

#[derive(Entity, Clone)]
struct Task {
    #[datastore(index)]
    done: bool,
}

#[derive(Entity, Clone)]
#[datastore(kind = "Task")]
struct RankedTask {
    #[datastore(index)]
    done: bool,
    #[datastore(index)]
    rank: Option<i64>,
}

const TASK: Task = Task { done: false };
const ROUND_TRIP: Duration = Duration::from_millis(10);

fn watched() -> (Engine, Datastore) {
    let (engine, db) = embedded();
    engine.include_catalog_traffic(true).set_latency(ROUND_TRIP);
    (engine, db)
}

#[tokio::test(start_paused = true)]
async fn a_thousand_clients_start_at_once_on_a_new_kind() {
    let (engine, db) = watched();
    let clients: Vec<_> = (0..1000).map(|_| engine.datastore()).collect();
    try_join_all(clients.iter().map(|client| client.create(TASK))).await.unwrap();
    assert_eq!(
        db.query::<Task>().filter(Task::fields().done().eq(false)).count().await.unwrap(),
        1000
    );
    let catalogs = db.records(&Kind::new("TypedDatastoreCatalog").unwrap());
    assert_eq!(catalogs.count().await.unwrap(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_busy_client_never_waits_for_the_catalog_again_in_any_namespace() {
    let (engine, db) = watched();
    db.put(&key(0), &TASK).await.unwrap();
    let lookups = engine.count(Rpc::Lookup);
    for tenant in 0..10_000 {
        let start = Instant::now();
        db.namespace(&format!("t{tenant}")).unwrap().put(&key(0), &TASK).await.unwrap();
        assert_eq!(start.elapsed(), ROUND_TRIP);
        sleep(Duration::from_millis(90)).await;
    }
    assert_eq!(engine.count(Rpc::Lookup) - lookups, 1000 / 150);
}

#[tokio::test(start_paused = true)]
async fn gets_read_no_catalog_and_queries_make_none() {
    let (engine, db) = watched();
    db.get(&key::<Task>(1)).await.unwrap();
    assert_eq!(engine.total_count(), 1);
    db.query::<Task>().first().await.unwrap();
    assert_eq!(engine.count(Rpc::Commit), 0);
    engine.datastore().put(&key(1), &TASK).await.unwrap();
    let by_rank = db.query::<RankedTask>().order(RankedTask::fields().rank().asc());
    assert_eq!(kind_of(by_rank.first().await), ErrorKind::IndexNotReady);
}

#[tokio::test(start_paused = true)]
async fn a_catalog_that_cannot_be_read_fails_the_writes_of_its_kind_alone_and_unsent() {
    #[derive(Entity)]
    struct Note {}
    let (engine, db) = watched();
    db.put(&key(1), &Note {}).await.unwrap();
    engine.inject(Rpc::Lookup, Fault::FailBefore(Code::PermissionDenied));
    let (task_key, note_key) = (key(1), key(2));
    let (task, note) = tokio::join!(db.put(&task_key, &TASK), db.put(&note_key, &Note {}));
    assert_eq!(kind_of(task), ErrorKind::PermissionDenied);
    note.unwrap();
    assert!(db.get(&task_key).await.unwrap().is_none());
}

#[tokio::test(start_paused = true)]
async fn a_write_that_is_answered_after_its_lease_is_repaired() {
    let (engine, _) = embedded();
    let client = || Datastore::builder("test").wait_for_leases().in_memory(&engine).unwrap();
    let (paused, operator) = (client().with_timeout(Duration::from_secs(7200)), client());
    paused.put(&key(1), &TASK).await.unwrap();
    engine.inject(Rpc::Commit, Fault::Delay(Duration::from_secs(3600)));
    let late = tokio::spawn(async move { paused.put(&key(2), &TASK).await });
    sleep(Duration::from_secs(1)).await;
    let start = Instant::now();
    assert_eq!(operator.reindex::<RankedTask>("rank").await.unwrap().rows, 1);
    assert!(start.elapsed() >= Duration::from_secs(630));
    late.await.unwrap().unwrap();
    assert_eq!(
        ids(operator.query::<RankedTask>().order(RankedTask::fields().rank().asc())).await,
        [1, 2]
    );
}
