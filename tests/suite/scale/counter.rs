use crate::support::engine_with_seed;
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use typed_datastore::memory::Fault;
use typed_datastore::{Datastore, Error, ErrorKind, KeyId, Kind, Rpc};

use crate::support::{Fixture, collect, db, embedded, int, kind_of, named, unindexed};

fn shard_kind() -> Kind {
    Kind::new("TypedDatastoreShard").unwrap()
}

async fn total(db: &Datastore, name: &str) -> i64 {
    db.counter(name).unwrap().total().await.unwrap()
}

#[tokio::test]
async fn add_total_and_reset() {
    let db = db().await;
    let spawned = tokio::spawn(async move {
        let views = db.counter("views/today").unwrap();
        assert_eq!(views.total().await.unwrap(), 0);
        views.reset().await.unwrap();
        for amount in [5, -2, 10] {
            views.add(amount).await.unwrap();
        }
        db.counter("other").unwrap().add(-4).await.unwrap();
        let names = ["views/today", "none", "other", "other"];
        assert_eq!(db.counter_totals(names.iter()).await.unwrap(), [13, 0, -4, -4]);
        assert_eq!(total(&db.namespace("tenant").unwrap(), "other").await, 0);
        views.reset().await.unwrap();
        views.add(1).await.unwrap();
        assert_eq!(db.counter_totals(names).await.unwrap(), [1, 0, -4, -4]);
    });
    spawned.await.unwrap();
}

#[tokio::test]
async fn the_shard_count_can_change_at_any_time() {
    let db = db().await;
    let with = |shards| db.counter("views").unwrap().with_shards(shards).unwrap();
    for (round, shards) in [2, 40, 1, 8].into_iter().enumerate() {
        for _ in 0..5 {
            with(shards).add(1).await.unwrap();
        }
        for shards in [1, 8, 64] {
            assert_eq!(with(shards).total().await.unwrap(), 5 * (round as i64 + 1));
        }
    }
    with(1).reset().await.unwrap();
    assert_eq!(with(64).total().await.unwrap(), 0);
    assert_eq!(collect(db.records(&shard_kind()).stream()).await.len(), 1);
}

#[tokio::test]
async fn it_adds_inside_a_transaction() {
    let db = db().await;
    let views = db.counter("views").unwrap().with_shards(2).unwrap();
    let spawned = tokio::spawn(async move {
        for fail in [true, false, false] {
            let run = db.transaction(async |tx| {
                for _ in 0..5 {
                    views.add_in(tx, 1).await?;
                }
                assert_eq!(kind_of(views.add(1).await), ErrorKind::Misuse);
                if fail { Err(Error::new(ErrorKind::Misuse, "no")) } else { Ok(()) }
            });
            assert_eq!(run.await.is_err(), fail);
        }
        assert_eq!(views.total().await.unwrap(), 10);
    });
    spawned.await.unwrap();
}

#[tokio::test]
async fn overflow_is_an_error_for_the_add_at_fault_alone() {
    let db = db().await;
    let views = db.counter("views").unwrap().with_shards(1).unwrap();
    views.add(i64::MAX - 10).await.unwrap();
    let outcomes = join_all([1, 2, 100, 3].map(|amount| views.add(amount))).await;
    let kinds: Vec<_> = outcomes.iter().map(|it| it.as_ref().err().map(Error::kind)).collect();
    assert_eq!(kinds, [None, None, Some(ErrorKind::InvalidValue), None]);
    assert_eq!(views.total().await.unwrap(), i64::MAX - 4);
}

#[tokio::test]
async fn a_total_that_does_not_fit_is_an_error() {
    let (_, db) = embedded();
    let views = db.counter("views").unwrap().with_shards(256).unwrap();
    for _ in 0..2 {
        while views.add(i64::MAX).await.is_err() {}
    }
    assert_eq!(kind_of(views.total().await), ErrorKind::InvalidValue);
    views.add(-i64::MAX).await.unwrap();
    assert_eq!(views.total().await.unwrap(), i64::MAX);
}

#[tokio::test]
async fn concurrent_adds_share_a_write_though_each_makes_its_own_counter() {
    let (engine, db) = embedded();
    let add = async |db: Datastore| db.counter("views")?.with_shards(1)?.add(1).await;
    add(db.clone()).await.unwrap();
    let (before, (metered, meter)) = (engine.count(Rpc::Commit), db.metered());
    let handles =
        (0..1000).map(|at| if at == 500 { &metered } else { &db }.default_namespace().unwrap());
    try_join_all(handles.map(add)).await.unwrap();
    assert_eq!(engine.count(Rpc::Commit) - before, 1);
    assert_eq!((meter.cost().reads, meter.cost().writes), (1, 2));
    assert_eq!(total(&db, "views").await, 1001);
}

#[tokio::test]
async fn each_of_very_many_meters_counts_a_shared_write_once() {
    let (_, db) = embedded();
    let (db, whole) = db.metered();
    let add = async |db: &Datastore| db.counter("views")?.with_shards(1)?.add(1).await;
    add(&db).await.unwrap();
    tokio::time::sleep(Duration::from_millis(10)).await;
    whole.take();
    let (handles, meters): (Vec<_>, Vec<_>) = (0..20_000).map(|_| db.metered()).unzip();
    try_join_all(handles.iter().map(add)).await.unwrap();
    assert!(meters.iter().all(|meter| meter.cost().writes == 2));
    assert!(whole.cost().writes < 1000);
}

#[tokio::test]
async fn tenants_never_share_a_write() {
    let db = db().await;
    let tenants = ["a", "b"].map(|name| db.namespace(name).unwrap());
    let counters = tenants.each_ref().map(|db| db.counter("views").unwrap());
    tokio::try_join!(counters[0].add(1), counters[1].add(10)).unwrap();
    assert_eq!([total(&tenants[0], "views").await, total(&tenants[1], "views").await], [1, 10]);
    let crossed = db.transaction(async |tx| counters[0].add_in(tx, 1).await).await;
    assert_eq!(kind_of(crossed), ErrorKind::WrongPartition);
    assert_eq!(kind_of(db.read_only().counter("a").unwrap().add(1).await), ErrorKind::ReadOnly);
}

/// An add that has committed must not be applied again by its retry.
#[tokio::test(start_paused = true)]
async fn an_add_whose_reply_is_lost_or_late_counts_once() {
    let late = Fault::ApplyLate(Duration::from_secs(5));
    for fault in [Fault::LoseReply, Fault::CutConnection, Fault::LoseRequest, late] {
        let (engine, db) = embedded();
        db.counter("warm-up").unwrap().add(1).await.unwrap();
        engine.inject(Rpc::Commit, fault);
        db.counter("views").unwrap().add(1).await.unwrap();
        tokio::time::sleep(Duration::from_secs(60)).await;
        assert_eq!(total(&db, "views").await, 1);
    }
}

#[tokio::test(start_paused = true)]
async fn in_an_outage_an_add_that_never_left_is_not_in_doubt() {
    let (engine, db) = embedded();
    engine.stall();
    let patient = db.counter("views").unwrap();
    let first = tokio::spawn(async move { patient.add(1).await });
    tokio::time::sleep(Duration::from_secs(1)).await;
    let hasty = db.with_timeout(Duration::from_secs(1)).counter("views").unwrap();
    assert_eq!(kind_of(hasty.add(10).await), ErrorKind::Timeout);
    engine.resume();
    first.await.unwrap().unwrap();
    tokio::time::sleep(Duration::from_secs(60)).await;
    assert_eq!(total(&db, "views").await, 1);
}

#[tokio::test(start_paused = true)]
async fn the_total_matches_the_outcomes_under_faults_and_changing_shard_counts() {
    for seed in 0..3 {
        let engine = engine_with_seed(seed);
        engine.set_latency(Duration::from_millis(5));
        engine.inject_randomly(0.2);
        let clients: Vec<_> = (0..8).map(|_| engine.datastore()).collect();
        let callers = (0..800).map(|caller| {
            let db = clients[caller % 8].clone();
            tokio::spawn(async move {
                let mut outcomes = Vec::new();
                for add in (caller..10_000).step_by(800) {
                    let shards = [4, 32, 1, 16, 64][(add / 800 + caller % 8) % 5];
                    let counter = db.counter("views").unwrap().with_shards(shards).unwrap();
                    outcomes.push(counter.add(1).await.err().map(|error| error.kind()));
                }
                outcomes
            })
        });
        let outcomes = try_join_all(callers).await.unwrap().concat();
        engine.clear_faults();
        tokio::time::sleep(Duration::from_secs(600)).await;
        let count = |wanted| outcomes.iter().filter(|it| **it == wanted).count() as i64;
        let (stored, unknown) = (count(None), count(Some(ErrorKind::OutcomeUnknown)));
        let total = total(&clients[0], "views").await;
        let summary = format!("seed {seed}: {stored} stored, {unknown} unknown, total {total}");
        println!("{summary}");
        assert_eq!(outcomes.len(), 10_000);
        assert!((stored..=stored + unknown).contains(&total), "{summary}");
        assert!(stored >= 9_000, "{summary}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_total_is_one_snapshot() {
    let (engine, db) = embedded();
    engine.set_latency(Duration::from_millis(2));
    engine.limit_lookups(3);
    let views = db.counter("views").unwrap();
    let moves = async {
        for _ in 0..40 {
            let there_and_back = async |tx: &typed_datastore::Transaction| {
                views.add_in(tx, 1).await?;
                views.add_in(tx, -1).await
            };
            db.transaction(there_and_back).await.unwrap();
        }
    };
    let reads = async {
        for _ in 0..20 {
            assert_eq!(views.clone().with_shards(2).unwrap().total().await.unwrap(), 0);
        }
    };
    tokio::join!(moves, reads);
}

#[tokio::test]
async fn golden_layout() {
    let fixture = Fixture::new().await;
    let key = |start| {
        shard_kind().key(
            KeyId::from_name(format!(
                "{start}f2592374a7ed5022794a4ef25ac37e35938af44b0dd08586f2e78cfbce6b"
            ))
            .unwrap(),
        )
    };
    let shard =
        |count, width| [("count", unindexed(int(count))), ("~width", unindexed(int(width)))];
    let [first, second, last] = ["7bc0", "fbc0", "7ac0"].map(key);
    let views = fixture.db.counter("views").unwrap().with_shards(1).unwrap();
    views.add(7).await.unwrap();
    assert_eq!(fixture.get_raw(&first).await, named(shard(7, 1)));
    for (key, count) in [(first, 1), (second, 20), (last, 300)] {
        fixture.put_raw(&key, shard(count, 256)).await;
    }
    assert_eq!(views.total().await.unwrap(), 321);
}

#[test]
fn bad_arguments_are_refused() {
    let db = Datastore::in_memory();
    assert_eq!(kind_of(db.counter("")), ErrorKind::InvalidName);
    for shards in [0, 257] {
        assert_eq!(kind_of(db.counter("a").unwrap().with_shards(shards)), ErrorKind::Config);
    }
}

#[tokio::test]
async fn close_waits_for_queued_adds() {
    let (engine, db) = embedded();
    let views = db.counter("views").unwrap();
    let (added, ()) = tokio::join!(try_join_all((0..10).map(|_| views.add(1))), db.close());
    added.unwrap();
    assert_eq!(kind_of(views.add(1).await), ErrorKind::Closed);
    assert_eq!(total(&engine.datastore(), "views").await, 10);
}
