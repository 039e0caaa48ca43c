//! A call has one deadline, which a long call has anew while the service answers.

use typed_datastore::scale::Ramp;

use super::*;

const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Entity, Debug)]
struct Event {
    #[datastore(index(sharded = 4))]
    sequence: i64,
}

/// Asserts that `call` fails once its one timeout has passed.
async fn fails_after_one_timeout<T>(call: impl Future<Output = Result<T>>) -> Error {
    let started = Instant::now();
    let error = call.await.err().expect("the call fails");
    assert!(started.elapsed() <= TIMEOUT + 300 * MILLISECOND, "{:?}", started.elapsed());
    error
}

#[tokio::test(start_paused = true)]
async fn the_queries_and_lookups_of_a_sharded_page_share_one_deadline() {
    let (engine, db) = embedded();
    db.create_all((0..5).map(|sequence| Event { sequence })).await.unwrap();
    engine.inject(Rpc::RunQuery, Fault::Delay(4900 * MILLISECOND));
    engine.inject_times(Rpc::Lookup, Fault::LoseRequest, 100);

    let query = db.with_timeout(TIMEOUT).query::<Event>().order(Event::fields().sequence().asc());
    assert_eq!(fails_after_one_timeout(query.page(10, None)).await.kind(), ErrorKind::Timeout);
}

#[tokio::test(start_paused = true)]
async fn the_read_and_the_write_of_get_or_insert_share_one_deadline() {
    let (engine, db) = embedded();
    engine.inject(Rpc::Lookup, Fault::Delay(4900 * MILLISECOND));
    engine.inject_times(Rpc::Commit, Fault::LoseRequest, 100);
    fails_after_one_timeout(db.with_timeout(TIMEOUT).get_or_insert(&key(0), || account(1))).await;
}

#[tokio::test(start_paused = true)]
async fn a_long_read_outlasts_its_timeout_while_the_service_defers_keys() {
    let (engine, db) = embedded();
    db.put_all(accounts(1000)).await.unwrap();
    engine.set_latency(SECOND);
    engine.limit_lookups(50);
    let found = db.with_timeout(TIMEOUT).get_all((0..1000).map(key)).await.unwrap();
    assert!(found.iter().all(Option::is_some));
}

#[tokio::test(start_paused = true)]
async fn long_calls_on_a_stalled_backend_fail_after_one_timeout() {
    let (engine, db) = embedded();
    let db = db.with_timeout(TIMEOUT);
    let past = db.at(engine.clock().now());
    engine.stall();

    fails_after_one_timeout(db.update_all((0..5000).map(key), |it| it.balance += 1)).await;
    fails_after_one_timeout(past.get_all((0..20_000).map(key))).await;
    fails_after_one_timeout(db.get_all((0..70_000).map(key))).await;
    fails_after_one_timeout(db.delete_all((0..35_000).map(key))).await;
    fails_after_one_timeout(db.allocate_ids::<Account>(20_000)).await;
    fails_after_one_timeout(db.reserve_ids((0..2000).map(key))).await;
}

#[tokio::test(start_paused = true)]
async fn reads_that_succeed_do_not_renew_an_update_all_whose_commits_are_lost() {
    let (engine, db) = embedded();
    db.put_all(accounts(1500)).await.unwrap();
    engine.inject_times(Rpc::Commit, Fault::LoseRequest, 1000);

    let db = db.with_timeout(TIMEOUT);
    fails_after_one_timeout(db.update_all((0..1500).map(key), |it| it.balance += 1)).await;
}

#[tokio::test(start_paused = true)]
async fn a_ramp_does_not_keep_a_long_call_alive_on_a_stalled_backend() {
    let engine = Engine::new();
    let builder = Datastore::builder("ramped").ramp::<Account>(Ramp::new());
    let db = builder.in_memory(&engine).unwrap().with_timeout(TIMEOUT);
    engine.stall();

    let started = Instant::now();
    db.put_all(accounts(20_000)).await.unwrap_err();
    // The first batch waits a second at the ramp.
    assert!(started.elapsed() <= TIMEOUT + SECOND + 300 * MILLISECOND, "{:?}", started.elapsed());
}

#[tokio::test(start_paused = true)]
async fn long_calls_outlast_their_timeout_while_the_service_answers() {
    let (engine, db) = embedded();
    engine.set_latency(900 * MILLISECOND);
    let db = db.with_timeout(2 * SECOND);

    let created = db.create_all((0..17_000).map(account)).await.unwrap();
    let keys = || created.iter().map(|it| it.key());
    let past = db.at(engine.clock().now());
    assert!(past.get_all(keys()).await.unwrap().iter().all(Option::is_some));
    assert_eq!(db.allocate_ids::<Account>(17_000).await.unwrap().len(), 17_000);
    db.reserve_ids(keys().take(2000)).await.unwrap();
    db.update_all(keys().take(1500), |it| it.balance += 1).await.unwrap();
}
