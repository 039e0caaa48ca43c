//! A locked or stuck entity holds up only the calls that need it.

use tokio::sync::Notify;
use typed_datastore::memory::Concurrency;

use super::*;

/// Keeps account 0 locked while `meanwhile` runs.
async fn holding<T>(db: &Datastore, meanwhile: impl Future<Output = T>) -> T {
    let (locked, done) = (Notify::new(), Notify::new());
    let holder = db.transaction(async |tx| {
        tx.get(&key(0)).await?;
        locked.notify_one();
        done.notified().await;
        Ok::<_, Error>(())
    });
    let meanwhile = async {
        locked.notified().await;
        let output = meanwhile.await;
        done.notify_one();
        output
    };
    let (held, output) = tokio::join!(holder, meanwhile);
    held.unwrap();
    output
}

#[tokio::test]
async fn puts_go_on_beside_one_that_waits_for_this_clients_transaction() {
    let db = db().await;
    let mut locked = Box::pin(put(&db, 0, 1));
    let others = async {
        assert!((&mut locked).now_or_never().is_none());
        join_all((1..=40).map(|n| put(&db, n, n))).await
    };
    let others = timeout(30 * SECOND, holding(&db, others)).await.unwrap();
    assert!(others.iter().all(Result::is_ok));
    locked.await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn writes_of_other_kinds_go_on_beside_those_that_wait_for_a_query() {
    let ((_, db), page) = (distant().await, page(1));
    let holder = db.transaction(async |tx| {
        tx.query::<Account>().count().await?;
        sleep(5 * SECOND).await;
        Ok::<_, Error>(())
    });
    let writes = async {
        sleep(SECOND).await;
        let other_kind = page_key(0);
        tokio::join!(put(&db, 7, 1), time_of(db.put(&other_kind, &page)))
    };
    let (held, (waited, took)) = tokio::join!(holder, writes);
    assert_eq!((held.and(waited).ok(), took), (Some(()), ROUND_TRIP));
}

#[tokio::test(start_paused = true)]
async fn another_clients_lock_holds_up_one_commit_and_then_its_key_goes_alone() {
    let (engine, db) = distant().await;
    engine.set_concurrency(Concurrency::Pessimistic);
    let other = engine.datastore();
    let mut held_up = Vec::new();
    for _ in 0..4 {
        let puts = async {
            sleep(SECOND).await;
            let together = join_all((0..=40).map(|n| time_of(put(&db, n, n))));
            let (together, later) = tokio::join!(together, async {
                sleep(ROUND_TRIP).await;
                time_of(put(&db, 50, 0)).await
            });
            assert_eq!(later, ROUND_TRIP);
            together.iter().filter(|took| **took > ROUND_TRIP).count()
        };
        held_up.push(tokio::join!(holding(&other, sleep(5 * SECOND)), puts).1);
    }
    assert_eq!(held_up, [41, 1, 1, 1]);
    engine.take_calls();
    join_all((0..=40).map(|n| put(&db, n, n))).await;
    assert_eq!(commits(&engine).len(), 2, "the others share a commit again");
}

#[tokio::test(start_paused = true)]
async fn a_dropped_write_holds_up_only_the_transactions_on_its_key() {
    let (engine, db) = distant().await;
    put(&db, 1, 0).await.unwrap();
    engine.inject(Rpc::Commit, Fault::Delay(30 * SECOND));
    assert!(timeout(SECOND, put(&db, 0, 10)).await.is_err());

    assert_eq!(time_of(deposit(&db, 1, 1)).await, 2 * ROUND_TRIP);
    let (zero, other) = (key(0), key(1));
    let query = async |tx: &typed_datastore::Transaction| tx.query::<Account>().first().await;
    let (second_read, blind, queried) = tokio::join!(
        db.transaction(async |tx| tx.get(&other).await.and(tx.get(&zero).await)),
        db.transaction(async |tx| tx
            .get(&other)
            .await
            .and(tx.transform(&zero, [Account::fields().balance().increment(1)]))),
        db.transaction(query),
    );
    blind.unwrap();
    assert!([second_read, queried].into_iter().all(|it| it.unwrap().unwrap().balance >= 10));
    assert_eq!(balance(&db, 0).await, Some(11));
}

#[tokio::test(start_paused = true)]
async fn a_transaction_never_keeps_its_locks_while_it_waits_for_a_dropped_write() {
    let (engine, db) = distant().await;
    put(&db, 1, 0).await.unwrap();
    // The dropped put is behind a commit that needs the transaction's first key.
    engine.inject(Rpc::Commit, Fault::Delay(SECOND));
    let both = db.writes();
    both.put_all([0, 1].map(|n| (key(n), account(5)))).unwrap();
    let (committed, took) = tokio::join!(biased; db.commit(both), async {
        assert!(put(&db, 1, 10).now_or_never().is_none());
        time_of(db.transaction(async |tx| {
            tx.get(&key(0)).await?;
            tx.update(&key(1), |it| it.balance += 1).await
        }))
        .await
    });
    assert!(committed.is_ok() && took < 2 * SECOND);
    assert_eq!(balance(&db, 1).await, Some(11));
}

#[tokio::test(start_paused = true)]
async fn a_transaction_that_is_dropped_at_any_moment_leaves_no_lock() {
    for moment in (5..100).step_by(10).map(ms) {
        let (engine, _) = distant().await;
        let _ = timeout(moment, deposit(&engine.datastore(), 0, 1)).await;
        sleep(SECOND).await;
        assert_eq!(engine.open_transactions(), 0, "{moment:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn after_a_lost_reply_transactions_begin_before_they_lock() {
    let (engine, db) = distant().await;
    engine.inject(Rpc::Lookup, Fault::CutConnection);
    balance(&db, 0).await;
    engine.inject(Rpc::Lookup, Fault::CutConnection);
    assert!(time_of(deposit(&db, 0, 1)).await < SECOND);
    assert_eq!(engine.open_transactions(), 0);

    sleep(2 * MINUTE).await;
    assert_eq!(time_of(deposit(&db, 0, 1)).await, 2 * ROUND_TRIP);
}

#[tokio::test]
async fn transactions_that_add_to_a_new_counter_do_not_deadlock() {
    let fixture = Fixture::new().await;
    let add = async |n: i64| {
        let db = fixture.client(|builder| builder).await;
        let counter = db.counter("views")?;
        db.transaction(async |tx| {
            if n % 2 == 0 {
                tx.get(&key(n)).await?;
            }
            counter.add_in(tx, 1).await?;
            tx.put(&key(n), &account(n))
        })
        .await
    };
    assert!(join_all((0..16).map(add)).await.iter().all(Result::is_ok));
    assert_eq!(fixture.db.counter("views").unwrap().total().await.unwrap(), 16);
}

#[tokio::test(start_paused = true)]
async fn counters_and_replicas_take_no_lock_to_write() {
    let (engine, db) = distant().await;
    let write = async |n: i64| {
        let db = engine.datastore();
        let (counter, replica) = (db.counter("views")?, db.replicated::<Account>("limit", 4)?);
        db.transaction(async |tx| counter.add_in(tx, 1).await).await?;
        replica.put(&account(n)).await?;
        replica.update(|it| it.balance += 1).await.map(drop)
    };
    assert!(join_all((0..16).map(write)).await.iter().all(Result::is_ok));
    let (counter, replica) =
        (db.counter("views").unwrap(), db.replicated::<Account>("limit", 4).unwrap());
    tokio::try_join!(counter.reset(), counter.reset(), replica.delete()).unwrap();

    let lookups = requests::<pb::LookupRequest>(&engine, Rpc::Lookup);
    assert!(lookups.iter().all(|lookup| lookup.read_options.is_none()));
    assert_eq!((counter.total().await.unwrap(), replica.get().await.unwrap()), (0, None));
}

#[tokio::test(start_paused = true)]
async fn a_users_conflict_beside_a_busy_counter_is_still_a_conflict() {
    let (engine, db) = distant().await;
    let stale = db.get(&key(0)).await.unwrap().unwrap();
    put(&db, 0, 1).await.unwrap();
    let [counter, busy] = [db.clone(), engine.datastore()]
        .map(|db| db.counter("views").unwrap().with_shards(1).unwrap());
    let transaction = db.transaction(async |tx| {
        counter.add_in(tx, 1000).await?;
        tx.save(&stale)
    });
    let ((saved, took), _) =
        tokio::join!(timed(transaction), at_rate(100, 200, async |_| busy.add(1).await));
    let error = saved.unwrap_err();
    assert_eq!((error.kind(), error.key()), (ErrorKind::Conflict, Some(&key(0).untyped())));
    assert!(took < SECOND && counter.total().await.unwrap() == 200);
}
