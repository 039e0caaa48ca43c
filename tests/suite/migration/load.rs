//! Many callers at once: none deadlocks, and their writes share transactions.

use std::time::Duration;

use futures::future::{join_all, try_join_all};
use typed_datastore::memory::{Engine, Fault};
use typed_datastore::{Error, ErrorKind, Result, Rpc};

use super::*;
use crate::support::{Fixture, embedded, kind_of};

#[tokio::test]
async fn thirty_two_servers_open_it_at_once() {
    let fixture = Fixture::new().await;
    let servers = join_all([(); 32].map(|()| fixture.client(|builder| builder))).await;
    for migration in join_all(servers.iter().map(open::<NewKind>)).await {
        assert_eq!(migration.status().await.unwrap().phase, Phase::OldOnly);
    }
    let (db, meter) = fixture.db.metered();
    open::<NewKind>(&db).await;
    assert_eq!((meter.cost().reads, meter.cost().writes), (1, 0));
}

#[tokio::test]
async fn the_first_movers_write_only_their_own_entities() {
    let fixture = Fixture::new().await;
    let operator = start::<NewKind>(&fixture.db, 24).await;
    let (db, meter) = fixture.db.metered();
    let servers = join_all([(); 24].map(|()| open::<NewKind>(&db))).await;
    begin_moves(&operator).await;
    let keys = Vec::from_iter((1..=24).map(key));
    let moves = servers.iter().zip(&keys).map(|(it, key)| it.update(key, |it| it.total = 0));
    try_join_all(moves).await.unwrap();
    assert_eq!((meter.cost().writes, meter.cost().deletes), (24, 24));
}

#[tokio::test]
async fn updates_of_one_key_take_turns_in_each_of_several_servers() {
    let fixture = Fixture::new().await;
    let servers = [start::<NewKind>(&fixture.db, 1).await, open(&fixture.db).await];
    let first = key(1);
    for (phase, wanted) in [(Phase::DualWrites, 49), (Phase::ParallelReads, 97)] {
        enter(&servers[0], phase).await;
        let adds = (0..48).map(|at| servers[at % 2].update(&first, |it| it.total += 1));
        try_join_all(adds).await.unwrap();
        assert_eq!(total(&servers[0], 1).await, Some(wanted));
        fill(&servers[0]).await;
    }
}

async fn rpcs<T, F: Future<Output = Result<T>>>(
    engine: &Engine,
    calls: impl Iterator<Item = F>,
) -> u64 {
    let before = engine.total_count();
    try_join_all(calls).await.unwrap();
    engine.total_count() - before
}

#[tokio::test(start_paused = true)]
async fn writes_take_at_most_three_times_the_rpcs_of_plain_ones() {
    let (engine, db) = embedded();
    engine.set_latency(Duration::from_millis(5));
    let migration = start::<NewKind>(&db, 500).await;
    let plain = db.namespace("plain").unwrap();
    let entities = Vec::from_iter((1..=500).map(|id| (key(id), client(id, 0))));
    let all = || entities.iter();
    let one = || std::iter::repeat_n(&entities[0].0, 24);
    let add = |it: &mut Client| it.total += 1;
    let wanted = [
        rpcs(&engine, all().map(|(key, value)| plain.put(key, value))).await,
        rpcs(&engine, all().map(|(key, _)| plain.update(key, add))).await,
        rpcs(&engine, one().map(|key| plain.update(key, add))).await,
    ];
    for phase in [Phase::OldOnly, Phase::DualWrites, Phase::ParallelReads] {
        if phase != Phase::OldOnly {
            enter(&migration, phase).await;
        }
        let taken = [
            rpcs(&engine, all().map(|(key, value)| migration.put(key, value))).await,
            rpcs(&engine, all().map(|(key, _)| migration.update(key, add))).await,
            rpcs(&engine, one().map(|key| migration.update(key, add))).await,
        ];
        println!("{phase:?}: {taken:?} against {wanted:?}");
        assert!(taken.iter().zip(wanted).all(|(taken, wanted)| *taken <= 3 * wanted));

        assert_eq!((total(&migration, 1).await, total(&migration, 2).await), (Some(25), Some(1)));
        fill(&migration).await;
    }
}

#[tokio::test(start_paused = true)]
async fn writes_of_one_key_that_share_a_commit_each_see_those_before() {
    let (engine, db) = embedded();
    engine.set_latency(Duration::from_millis(5));
    let (migration, first) = (start::<NewKind>(&db, 1).await, key(1));
    let add = || async { migration.update(&first, |it| it.total += 1).await.map(|it| it.total) };
    for phase in [Phase::OldOnly, Phase::DualWrites, Phase::ParallelReads] {
        if phase != Phase::OldOnly {
            enter(&migration, phase).await;
        }
        let ten = client(1, 10);
        migration.put(&first, &ten).await.unwrap();
        let commits = engine.count(Rpc::Commit);
        let (added, taken, deleted, missing, inserted, again) = tokio::join!(
            biased;
            add(),
            migration.insert(&first, client(1, 20)),
            migration.delete(&first),
            add(),
            migration.insert(&first, client(1, 30)),
            add(),
        );
        deleted.and(inserted).unwrap();
        assert_eq!((added.unwrap(), again.unwrap()), (11, 31));
        assert_eq!(
            [kind_of(taken), kind_of(missing)],
            [ErrorKind::AlreadyExists, ErrorKind::NotFound]
        );
        assert_eq!(
            (engine.count(Rpc::Commit) - commits, total(&migration, 1).await),
            (1, Some(31))
        );

        // A delete cannot check what the insert before it must.
        let second = key(2);
        tokio::try_join!(biased; migration.insert(&second, client(2, 0)), migration.delete(&second)).unwrap();
        assert_eq!(total(&migration, 2).await, None);
        fill(&migration).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_conflict_runs_all_the_edits_again_and_releases_no_refusal() {
    let (engine, db) = embedded();
    engine.set_latency(Duration::from_millis(10));
    let (one, other) = (start::<NewKind>(&db, 0).await, open::<NewKind>(&db).await);
    let (first, theirs) = (key(1), client(1, 100));
    // The other's put lands after the run has found nothing, and before it commits.
    let (put, missing, inserted, added) = tokio::join!(
        biased;
        other.put(&first, &theirs),
        one.update(&first, |it| it.total += 1),
        one.insert(&first, client(1, 0)),
        one.update(&first, |it| it.total += 10),
    );
    put.unwrap();
    assert_eq!(kind_of(inserted), ErrorKind::AlreadyExists);
    assert_eq!((missing.unwrap().total, added.unwrap().total), (101, 111));
}

#[tokio::test(start_paused = true)]
async fn a_write_that_the_service_refuses_fails_alone_in_its_run() {
    let (engine, db) = embedded();
    let (migration, first) = (start::<NewKind>(&db, 1).await, key(1));
    // The run of four, its first half, and then the first write alone.
    engine.inject_times(Rpc::Commit, Fault::FailBefore(typed_datastore::Code::InvalidArgument), 3);
    let results =
        join_all([1, 10, 100, 1000].map(|n| migration.update(&first, move |it| it.total += n)))
            .await;
    let kinds = Vec::from_iter(results.iter().map(|it| it.as_ref().err().map(Error::kind)));
    assert_eq!(kinds, [Some(ErrorKind::Rejected), None, None, None]);
    assert_eq!(total(&migration, 1).await, Some(1111));
}

#[tokio::test(start_paused = true)]
async fn a_hot_key_takes_a_thousand_updates_a_second() {
    let (engine, db) = embedded();
    engine.set_latency(Duration::from_millis(20));
    let (migration, first) = (start::<NewKind>(&db, 1).await, key(1));
    enter(&migration, Phase::DualWrites).await;
    let add = async |at| {
        tokio::time::sleep(Duration::from_millis(at)).await;
        let started = tokio::time::Instant::now();
        migration.update(&first, |it| it.total += 1).await.map(|_| started.elapsed())
    };
    let waits = try_join_all((0..500).map(add)).await.unwrap();
    assert!(
        waits.iter().all(|wait| *wait < Duration::from_millis(200)),
        "{:?}",
        waits.iter().max()
    );
    assert_eq!(total(&migration, 1).await, Some(501));
}

#[tokio::test(start_paused = true)]
async fn a_write_that_loses_a_race_does_not_fail_those_in_its_commit() {
    let (engine, db) = embedded();
    engine.set_latency(Duration::from_millis(5));
    let (one, other) = (start::<NewKind>(&db, 0).await, open::<NewKind>(&db).await);
    let entities = |ids: std::ops::Range<i64>| ids.map(|id| (key(id), client(id, id)));
    let results = tokio::join!(one.insert_all(entities(1..21)), other.insert_all(entities(20..40)));
    let errors = Vec::from_iter([results.0, results.1].into_iter().filter_map(Result::err));
    assert_eq!(Vec::from_iter(errors.iter().map(Error::key)), [Some(&key(20).untyped())]);
    assert_eq!(one.query(|old| old, |new| new).count().await.unwrap(), 39);
}

#[tokio::test(start_paused = true)]
async fn a_write_that_fails_says_whether_it_may_be_stored() {
    let (engine, db) = embedded();
    let migration = start::<NewKind>(&db, 1).await;
    engine.stall();
    assert_eq!(kind_of(migration.put(&key(1), &client(1, 2)).await), ErrorKind::Timeout);
    engine.resume();
    tokio::time::sleep(crate::support::MINUTE).await;
    assert_eq!(total(&migration, 1).await, Some(1));

    engine.inject(Rpc::Commit, Fault::CutConnection);
    assert_eq!(kind_of(migration.put(&key(1), &client(1, 3)).await), ErrorKind::OutcomeUnknown);
    assert_eq!(total(&migration, 1).await, Some(3));
}

#[tokio::test(start_paused = true)]
async fn close_waits_for_the_writes_that_have_begun() {
    let (engine, db) = embedded();
    let migration = start::<NewKind>(&db, 1).await;
    engine.set_latency(Duration::from_millis(5));
    let first = key(1);
    let adds = try_join_all((0..5).map(|_| migration.update(&first, |it| it.total += 1)));
    let close = async {
        db.close().await;
        total(&open(&engine.datastore()).await, 1).await
    };
    let (added, after_close) = tokio::join!(biased; adds, close);
    assert_eq!((added.unwrap().len(), after_close), (5, Some(6)));
    assert_eq!(kind_of(migration.delete(&first).await), ErrorKind::Closed);
}
