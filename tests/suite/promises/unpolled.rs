//! A future that is not polled holds up nothing but itself.

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use typed_datastore::scale::Ramp;

use super::*;

/// Starts `calls`, lets them get on for a while, and then keeps them without polling them.
async fn left_unpolled<F: Future>(
    calls: impl IntoIterator<Item = F>,
    polled_for: Duration,
) -> FuturesUnordered<F> {
    let mut calls: FuturesUnordered<_> = calls.into_iter().collect();
    assert!(timeout(polled_for, calls.next()).await.is_err(), "one has ended already");
    calls
}

#[tokio::test(start_paused = true)]
async fn large_writes_in_a_buffered_stream_hold_up_no_write_in_its_loop() {
    let ((_, db), page) = (distant().await, page(10_000));
    let write = |call: i64| {
        db.put_all((0..500).map(|n| (page_key(500 * call + n), &page)).collect::<Vec<_>>())
    };
    let mut writes = futures::stream::iter(0..16).map(write).buffer_unordered(8);
    while let Some(written) = writes.next().await {
        written.unwrap();
        assert!(time_of(put(&db, 0, 1)).await <= 3 * ROUND_TRIP);
    }
}

#[tokio::test(start_paused = true)]
async fn large_reads_in_a_buffered_stream_hold_up_no_read_in_its_loop() {
    let (_, db) = distant().await;
    let read = |call: i64| db.get_all((0..5000).map(move |n| key(5000 * call + n)));
    let mut reads = futures::stream::iter(0..16).map(read).buffer_unordered(8);
    while let Some(found) = reads.next().await {
        found.unwrap();
        assert!(time_of(db.get(&key(0))).await <= 2 * ROUND_TRIP);
    }
}

#[tokio::test(start_paused = true)]
async fn writes_that_wait_for_room_unpolled_lose_their_keys_and_are_stored_when_polled() {
    let ((engine, db), large, small) = (distant().await, page(1_000_000), page(1));
    let keys: Vec<_> = (0..40).map(page_key).collect();
    engine.stall();
    let puts = left_unpolled(keys.iter().map(|key| db.put(key, &large)), ROUND_TRIP).await;
    engine.resume();

    assert!(time_of(put(&db, 0, 1)).await <= 3 * ROUND_TRIP);
    assert!(time_of(db.put(&keys[39], &small)).await <= 2 * SECOND);
    assert!(puts.all(async |put| put.is_ok()).await);
    assert_eq!(db.query::<Page>().count().await.unwrap(), 40);
}

#[tokio::test(start_paused = true)]
async fn updates_in_a_buffered_stream_give_way_to_one_in_its_loop() {
    let (_, db) = distant().await;
    let mut updates = futures::stream::iter(0..40).map(|_| add(&db, 0, 1)).buffer_unordered(8);
    while let Some(updated) = updates.next().await {
        updated.unwrap();
        assert!(time_of(add(&db, 0, 100)).await <= SECOND / 2);
    }
    assert_eq!(balance(&db, 0).await, Some(40 * 101));
}

#[tokio::test(start_paused = true)]
async fn an_update_behind_an_unpolled_one_ends_by_its_deadline() {
    let (_, db) = distant().await;
    let hurried = db.with_timeout(ms(90));
    let _in_flight = tokio::spawn(async move { add(&db, 0, 1).await });
    sleep(ms(1)).await;
    let _unpolled = left_unpolled([add(&hurried, 0, 1)], ms(1)).await;
    let (_, took) = timed(add(&hurried, 0, 1)).await;
    assert!(took <= ms(91), "{took:?}");
}

#[tokio::test(start_paused = true)]
async fn many_unpolled_updates_cost_their_key_one_short_wait() {
    let (_, db) = distant().await;
    let updates = left_unpolled((0..500).map(|_| add(&db, 0, 1)), MILLISECOND).await;
    assert!(time_of(add(&db, 0, 1000)).await <= SECOND / 4);
    assert_eq!(balance(&db, 0).await, Some(1000));
    assert!(updates.all(async |updated| updated.is_ok()).await);
    assert_eq!(balance(&db, 0).await, Some(1500));
}

#[tokio::test(start_paused = true)]
async fn close_returns_by_the_deadline_of_calls_that_nobody_polls() {
    for polled_for in [1, 15, 25, 35].map(ms) {
        let (engine, db) = distant().await;
        let db = db.with_timeout(5 * SECOND);
        put(&db, 1, 0).await.unwrap();
        let updates = left_unpolled((0..8).map(|_| add(&db, 0, 1)), polled_for).await;
        let _transaction = left_unpolled([deposit(&db, 1, 1)], polled_for).await;
        timeout(5 * SECOND + ROUND_TRIP, db.close()).await.unwrap();
        assert_eq!(engine.open_transactions(), 0);

        let stored = balance(&engine.datastore(), 0).await;
        let succeeded = updates.filter(|updated| std::future::ready(updated.is_ok())).count().await;
        assert_eq!(stored, Some(succeeded as i64));
    }
}

#[tokio::test(start_paused = true)]
async fn a_transaction_that_is_not_polled_gives_up_its_locks_and_runs_again() {
    let (engine, db) = distant().await;
    let mut transaction = left_unpolled([deposit(&db, 0, 1)], 15 * MILLISECOND).await;
    assert!(time_of(put(&engine.datastore(), 0, 10)).await <= 2 * SECOND + ROUND_TRIP);
    transaction.next().await.unwrap().unwrap();
    assert_eq!(balance(&db, 0).await, Some(11));
}

#[tokio::test(start_paused = true)]
async fn a_transaction_that_is_polled_keeps_its_locks_however_long_it_waits() {
    let (engine, db) = distant().await;
    let slow = db.transaction(async |tx| {
        tx.update(&key(0), |it| it.balance += 1).await?;
        sleep(20 * SECOND).await;
        Ok::<_, Error>(())
    });
    slow.await.unwrap();
    assert_eq!(rpcs(&engine), [Rpc::Lookup, Rpc::Commit]);
}

#[tokio::test(start_paused = true)]
async fn reads_that_wait_unpolled_for_their_transaction_to_begin_hold_up_no_other() {
    let (_, db) = distant().await;
    let keys = [0, 1, 2].map(key);
    let transaction = db.transaction(async |tx| {
        let _unpolled = left_unpolled(keys.iter().map(|key| tx.get(key)), MILLISECOND).await;
        tx.get(&key(3)).await
    });
    assert!(time_of(transaction).await <= 3 * ROUND_TRIP);
}

#[tokio::test(start_paused = true)]
async fn creates_that_wait_unpolled_for_ids_hold_up_no_other() {
    let (_, db) = distant().await;
    let _unpolled = left_unpolled((0..3).map(|n| db.create(account(n))), MILLISECOND).await;
    assert!(time_of(db.create(account(9))).await <= 2 * ROUND_TRIP);
}

#[tokio::test(start_paused = true)]
async fn calls_that_wait_unpolled_at_a_ramp_hold_up_no_other() {
    let (engine, ramp) = (engine_with_seed(0), Ramp::new().starting_at(1000).unwrap());
    let db = Datastore::builder("p").ramp::<Account>(ramp.clone()).in_memory(&engine).unwrap();
    let past = db.at(engine.clock().now());
    let _acquiring = left_unpolled([ramp.acquire(500), ramp.acquire(500)], MILLISECOND).await;
    let _reading = left_unpolled([past.get_all((0..1000).map(key))], MILLISECOND).await;
    let query = db.query::<Account>();
    let _querying = left_unpolled([query.count(), query.count()], MILLISECOND).await;
    assert!(time_of(db.get_all((0..1000).map(key))).await <= 3 * SECOND);
}
