use std::time::Duration;

use futures::future::{join_all, try_join_all};
use tokio::time::{Instant, sleep};
use typed_datastore::memory::{Code, Engine, Fault};
use typed_datastore::scale::Ramp;
use typed_datastore::{Datastore, Entity, Error, ErrorKind, Key, Record, Rpc, key};

use crate::support::kind_of;

#[derive(Entity, Clone)]
struct Fresh {
    number: usize,
}

#[derive(Entity)]
struct Settled {}

fn ramped(per_second: u32) -> (Engine, Datastore, Ramp) {
    let (engine, ramp) = (Engine::new(), Ramp::new().starting_at(per_second).unwrap());
    let db = Datastore::builder("p").ramp::<Fresh>(ramp.clone()).in_memory(&engine).unwrap();
    (engine, db, ramp)
}

fn fresh(count: usize) -> Vec<(Key<Fresh>, Fresh)> {
    (0..count).map(|number| (Key::digest(&number.to_string()), Fresh { number })).collect()
}

async fn seconds<T>(work: impl Future<Output = typed_datastore::Result<T>>) -> f64 {
    let start = Instant::now();
    work.await.unwrap();
    start.elapsed().as_secs_f64().round()
}

#[tokio::test(start_paused = true)]
async fn every_kind_of_call_is_held_to_the_ramp() {
    let ((_, db, _), rows) = (ramped(10), fresh(50));
    let keys = || rows.iter().map(|(key, _)| key);
    let (query, one) = (db.query::<Fresh>(), &rows[0]);
    assert_eq!(seconds(db.get(&one.0)).await, 0.0);
    assert_eq!(seconds(try_join_all(rows.iter().map(|(key, it)| db.put(key, it)))).await, 5.0);
    assert_eq!(seconds(db.get_all(keys())).await, 5.0);
    assert_eq!(seconds(try_join_all((0..50).map(|_| query.count()))).await, 5.0);
    let transaction = db.transaction(async |tx| {
        tx.get_all(keys()).await?;
        tx.delete_all(keys())
    });
    assert_eq!(seconds(transaction).await, 5.0);
    assert_eq!(seconds(db.delete(&one.0)).await, 5.0, "it waits for the commit before it");
}

#[tokio::test(start_paused = true)]
async fn a_bulk_call_outlasts_its_timeout_and_holds_up_no_other_kind() {
    let (engine, db, _) = ramped(50);
    let others = async {
        sleep(Duration::from_secs(25)).await;
        // Two commits, each with a receipt, which was made once.
        assert_eq!(engine.usage().writes, 1000 + 3);
        assert_eq!(seconds(db.put(&key!(Settled, "a"), &Settled {})).await, 0.0);
        assert!(seconds(db.get(&key!(Fresh, "a"))).await <= 10.0);
    };
    assert_eq!(tokio::join!(seconds(db.put_all(fresh(4000))), others).0, 80.0);
}

#[tokio::test(start_paused = true)]
async fn writes_to_one_key_stay_in_order() {
    let ((_, db, _), key) = (ramped(10), key!(Fresh, "a"));
    let values: Vec<_> = (0..30).map(|number| Fresh { number }).collect();
    join_all(values.iter().map(|value| db.put(&key, value))).await;
    assert_eq!(db.get(&key).await.unwrap().unwrap().number, 29);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_cannot_get_through_fails_unsent() {
    let (engine, db, _) = ramped(1);
    let error: Error = db.put_all(fresh(100)).await.unwrap_err();
    assert_eq!((error.kind(), engine.count(Rpc::Commit)), (ErrorKind::Timeout, 0));
}

#[tokio::test(start_paused = true)]
async fn it_backs_off_when_the_service_pushes_back() {
    let (engine, db, ramp) = ramped(500);
    engine.inject(Rpc::Lookup, Fault::FailBefore(Code::ResourceExhausted));
    db.get(&key!(Fresh, "a")).await.unwrap();
    assert_eq!(ramp.rate(), 250.0);
}

#[test]
fn a_record_has_no_kind_to_ramp() {
    let builder = Datastore::builder("p").ramp::<Record>(Ramp::new());
    assert_eq!(kind_of(builder.in_memory(&Engine::new())), ErrorKind::Config);
}

#[tokio::test(start_paused = true)]
async fn a_burst_of_commits_does_not_starve_later_calls() {
    let ((_, db, _), rows) = (ramped(10), fresh(3000));
    let burst = db.transaction(async |tx| {
        tx.get(&key!(Settled, 1)).await?;
        tx.delete_all(rows.iter().map(|(key, _)| key))
    });
    assert_eq!(seconds(burst).await, 0.0);
    assert_eq!(seconds(db.get(&rows[0].0)).await, 10.0);
}
