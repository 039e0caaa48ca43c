//! What commits do to Redis.

use futures::FutureExt;
use typed_datastore::{Error, ErrorKind, KeyId, key};

use super::*;

#[tokio::test]
#[ignore = "needs redis-server: use tests/interop/run"]
async fn keys_are_those_that_ndb_makes() {
    #[derive(Entity)]
    #[datastore(kind = "A")]
    struct Top {}
    #[derive(Entity)]
    struct P {}
    #[derive(Entity)]
    #[datastore(parent = P)]
    struct A {}

    let redis = Redis::start();
    let (engine, db) = beside(&redis.url());
    let named = Datastore::builder("p").database("db1-x").ndb_cache(redis.url());
    let named = named.in_memory(&engine).unwrap().namespace("ns").unwrap();
    let top = b"NDB30\x0a\x03\x12\x01p\x12\x06\x0a\x01A\x10\xac\x02";
    let child = b"NDB30\x0a\x0e\x12\x01p\x1a\x05db1-x\x22\x02ns\
        \x12\x06\x0a\x01P\x1a\x01x\x12\x06\x0a\x01A\x10\xac\x02";
    let key = key!(P, "x").child::<A>(KeyId::from_id(300).unwrap());
    let is_locked = async || assert!(redis.is_locked(top));
    during_commit(&engine, db.put(&key!(Top, 300), &Top {}), is_locked).await.unwrap();
    let is_locked = async || assert!(redis.is_locked(child));
    during_commit(&engine, named.put(&key, &A {}), is_locked).await.unwrap();
    assert_eq!(redis.size(), 0);
}

#[tokio::test]
#[ignore = "needs redis-server: use tests/interop/run"]
async fn every_way_to_write_locks_before_its_commit_and_clears_before_it_returns() {
    let redis = Redis::start();
    let (engine, db) = beside(&redis.url());
    let (key, value) = (&tally(1), &Tally::default());
    let cached = &cache_key(&db, key);
    let in_transaction = db.transaction(async |tx| {
        tx.get(key).await?;
        tx.put(key, value)
    });
    let writes = [
        db.insert(key, Tally::default()).map(|it| drop(it.unwrap())).boxed_local(),
        db.put(key, value).map(|it| _ = it.unwrap()).boxed_local(),
        db.update(key, |it| it.ours += 1).map(|it| drop(it.unwrap())).boxed_local(),
        async { _ = db.transform(key, [Tally::fields().ours().increment(1)]).await.unwrap() }
            .boxed_local(),
        in_transaction.map(Result::unwrap).boxed_local(),
        db.transaction(async |tx| tx.put(key, value)).map(Result::unwrap).boxed_local(),
        async { assert!(db.insert(key, Tally::default()).await.is_err()) }.boxed_local(),
        db.delete(key).map(Result::unwrap).boxed_local(),
    ];
    for write in writes {
        redis.set(cached, CACHED);
        during_commit(&engine, write, async || assert!(redis.is_locked(cached))).await;
        assert_eq!(redis.size(), 0);
    }

    db.put(key, value).await.unwrap();
    redis.set(cached, CACHED);
    db.query::<Tally>().delete("all").await.unwrap();
    assert_eq!(redis.get(cached), None);
}

#[tokio::test]
#[ignore = "needs redis-server: use tests/interop/run"]
async fn new_ids_markers_and_further_namespaces_are_locked() {
    #[derive(Entity)]
    struct Member {
        #[datastore(unique)]
        email: String,
    }

    let redis = Redis::start();
    let (engine, db) = beside(&redis.url());
    let mut locked = Vec::<Vec<u8>>::new();
    let create = db.create(Member { email: "ada@example.com".into() });
    let member = during_commit(&engine, create, async || locked = redis.ask("KEYS", "*")).await;
    assert!(locked.contains(&cache_key(&db, member.unwrap().key())));
    assert_eq!(locked.len(), 2);

    let spaces = [db.clone(), db.namespace("acme").unwrap()];
    for reads in [false, true] {
        let write = db.transaction(async |tx| {
            if reads {
                tx.get(&tally(1)).await?;
            }
            tx.put(&tally(1), &Tally::default())?;
            tx.namespace("acme")?.put(&tally(1), &Tally::default())?;
            Ok::<_, Error>(())
        });
        let are_locked = async || {
            assert!(spaces.iter().all(|db| redis.is_locked(&cache_key(db, &tally(1)))));
        };
        during_commit(&engine, write, are_locked).await.unwrap();
    }
    assert_eq!(redis.size(), 0);
}

#[tokio::test]
#[ignore = "needs redis-server: use tests/interop/run"]
async fn a_commit_of_any_size_takes_two_round_trips_and_a_read_none() {
    let redis = Redis::start();
    let (_, db) = beside(&redis.url());
    for size in [1, 5_000] {
        redis.tell("CONFIG RESETSTAT");
        redis.set(&cache_key(&db, &tally(size)), CACHED);
        let writes = db.writes();
        (1..=size).for_each(|id| writes.put(&tally(id), &Tally::default()).unwrap());
        db.commit(writes).await.unwrap();
        db.transaction(async |tx| tx.get(&tally(1)).await).await.unwrap();
        assert_eq!(db.query::<Tally>().count().await.unwrap(), size as u64);
        assert_eq!((redis.scripts_run(), redis.size()), (2, 0));
    }
}

#[tokio::test]
#[ignore = "needs redis-server: use tests/interop/run"]
async fn the_tokens_of_other_writers_stay_until_they_lapse() {
    let redis = Redis::start();
    let (engine, db) = beside(&redis.url());
    let cached = &cache_key(&db, &tally(1));
    let (now, _): (i64, i64) = redis.ask("TIME", None::<&str>);
    let running = format!(".running@{}", now + 300);

    redis.set(cached, &format!("00.ndb.killed@{now}"));
    let outlasts_commit = async || assert!(redis.seconds_left(cached) > 330);
    during_commit(&engine, db.delete(&tally(1)), outlasts_commit).await.unwrap();
    assert_eq!(redis.get(cached).unwrap(), "00.ndb");
    assert!((1..=64).contains(&redis.seconds_left(cached)));

    let join = async || redis.ask("APPEND", (cached, &running));
    during_commit(&engine, db.delete(&tally(1)), join).await.unwrap();
    assert_eq!(redis.get(cached).unwrap(), format!("00.ndb{running}"));
    assert!((65..=300).contains(&redis.seconds_left(cached)));

    // A reader's claim to fill, and what NDB's last writer leaves.
    for value in ["0-claim", ""] {
        redis.set(cached, value);
        db.delete(&tally(1)).await.unwrap();
        assert_eq!(redis.size(), 0);
    }
}

#[tokio::test]
#[ignore = "needs redis-server: use tests/interop/run"]
async fn the_lock_of_a_slow_commit_is_renewed() {
    let redis = Redis::start();
    let (engine, db) = beside(&redis.url());
    let cached = &cache_key(&db, &tally(1));
    let is_renewed = async || {
        redis.ask::<()>("EXPIRE", (cached, 64));
        skip_seconds(31).await;
        until(|| redis.seconds_left(cached) > 330).await;
    };
    during_commit(&engine, db.with_timeout(DAY).delete(&tally(1)), is_renewed).await.unwrap();
    assert_eq!(redis.size(), 0);
}

#[tokio::test]
#[ignore = "needs redis-server: use tests/interop/run"]
async fn unclear_commits_share_a_lock_that_is_renewed_until_they_cannot_land() {
    let mut redis = Redis::start();
    let (engine, db) = beside(&redis.url());
    let cached = &cache_key(&db, &tally(1));
    for _ in 0..3 {
        engine.inject(Rpc::Commit, Fault::CutConnection);
        assert_eq!(kind_of(db.delete(&tally(1)).await), ErrorKind::OutcomeUnknown);
    }
    db.delete(&tally(1)).await.unwrap();
    db.close().await;
    drop(db);
    until(|| redis.get(cached).unwrap().matches('.').count() == 1).await;

    // NDB's writes shorten it.
    redis.ask::<()>("EXPIRE", (cached, 64));
    skip_seconds(30).await;
    until(|| redis.seconds_left(cached) > 300).await;

    redis.restart();
    let mut renewals = 1;
    let runtime = tokio::runtime::Handle::current().metrics();
    while runtime.num_alive_tasks() > 0 {
        redis.set(cached, CACHED);
        skip_seconds(30).await;
        until(|| redis.is_locked(cached)).await;
        let_tasks_run().await;
        renewals += 1;
        assert!(renewals <= 11);
    }
    // Real time passes too.
    assert!(renewals >= 10);
}

#[tokio::test]
#[ignore = "needs redis-server: use tests/interop/run"]
async fn attempts_whose_outcome_is_known_leave_no_lock() {
    let redis = Redis::start();
    let (engine, db) = beside(&redis.url());
    let db = db.exactly_once();
    db.put(&tally(1), &Tally::default()).await.unwrap();
    let unclear = Fault::FailBefore(typed_datastore::Code::Unavailable);
    for fault in [Fault::CutConnection, unclear, Fault::ConnectionRefused, Fault::Abort] {
        engine.inject(Rpc::Commit, fault);
        db.transform(&tally(1), [Tally::fields().ours().increment(1)]).await.unwrap();
        assert_eq!(redis.size(), 0, "{fault:?}");
    }
    assert_eq!(db.get(&tally(1)).await.unwrap().unwrap().ours, 4);
}

#[tokio::test]
#[ignore = "needs redis-server: use tests/interop/run"]
async fn the_lock_of_a_cancelled_caller_stays_with_its_commit_and_close_waits_for_both() {
    let redis = Redis::start();
    let (engine, db) = beside(&redis.url());
    let put = async |id| db.put(&tally(id), &Tally::default()).await.map(drop);
    let transact = db.transaction(async |tx| {
        tx.get(&tally(2)).await?;
        engine.stall();
        tx.put(&tally(2), &Tally::default())
    });
    for (id, write) in [(2, transact.boxed_local()), (1, put(1).boxed_local())] {
        let cached = &cache_key(&db, &tally(id));
        tokio::select! {
            _ = write => panic!("the engine is stalled"),
            () = until(|| redis.is_locked(cached)) => {}
        }
    }
    until(|| engine.count(Rpc::Commit) == 2).await;
    assert_eq!(redis.size(), 2);
    engine.resume();
    db.close().await;
    assert_eq!(redis.size(), 0);
    let reader = Datastore::builder("p").in_memory(&engine).unwrap();
    assert_eq!(reader.query::<Tally>().count().await.unwrap(), 2);
}

#[tokio::test]
#[ignore = "needs redis-server: use tests/interop/run"]
async fn the_repair_of_a_write_that_outlasted_its_catalog_is_locked_too() {
    #[derive(Entity)]
    #[datastore(kind = "Tally")]
    struct Indexed {
        #[datastore(index)]
        ours: i64,
    }

    let (redis, engine) = (Redis::start(), engine_with_seed(0));
    let db = Datastore::builder("p").wait_for_leases().ndb_cache(redis.url());
    let db = db.in_memory(&engine).unwrap().with_timeout(DAY);
    let operator = Datastore::builder("p").in_memory(&engine).unwrap();
    let (late, value) = (tally(2), Tally::default());
    db.put(&tally(1), &value).await.unwrap();
    engine.inject(Rpc::Commit, Fault::Delay(minutes(6)));
    let reindex = async {
        until(|| engine.count(Rpc::Commit) == 2).await;
        operator.reindex::<Indexed>("ours").await.unwrap();
        redis.tell("CONFIG RESETSTAT");
        skip_seconds(361).await;
    };
    tokio::join!(db.put(&late, &value), reindex).0.unwrap();
    let found = operator.query::<Indexed>().filter(Indexed::fields().ours().eq(0));
    assert_eq!(found.count().await.unwrap(), 2);
    // The write's unlock and perhaps a renewal, and then the repair's two.
    assert!(redis.scripts_run() >= 3);
}
