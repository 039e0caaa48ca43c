//! What each phase does, and the ways between them.

use std::time::Duration;

use tokio::time::{Instant, timeout};
use typed_datastore::jobs::{Share, UserStatus};
use typed_datastore::scale::Cohort;
use typed_datastore::{Error, ErrorKind, Rpc, WriteStatus};

use super::*;
use crate::support::{db, embedded, kind_of};

async fn every_call_works<C: Case>(migration: &Migration<C>, id: i64) {
    let (key, points) = (C::key(id), |mut value| *C::points(&mut value));
    assert_eq!(kind_of(migration.update(&key, |_| {}).await), ErrorKind::NotFound);
    migration.insert(&key, C::value(id, 1)).await.unwrap();
    assert_eq!(kind_of(migration.insert(&key, C::value(id, 9)).await), ErrorKind::AlreadyExists);
    assert_eq!(points(migration.update(&key, |it| *C::points(it) += 1).await.unwrap()), 2);
    migration.put(&key, &C::value(id, 3)).await.unwrap();
    let found = migration.get_all([&key, &C::key(999), &C::key(1)]).await.unwrap();
    assert_eq!(
        Vec::from_iter(found.into_iter().map(|it| it.map(points))),
        [Some(3), None, Some(1)]
    );
    migration.delete(&key).await.unwrap();
    assert!(migration.get(&key).await.unwrap().is_none());

    let keys = [id, id + 1, id + 2].map(C::key);
    let entity = |at: usize, points| (&keys[at], C::value(id + at as i64, points));
    migration.put_all([entity(0, 1), entity(1, 1), entity(0, 2)]).await.unwrap();
    let error = migration.insert_all([entity(1, 9), entity(2, 3)]).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::PartlyStored);
    assert!(matches!(
        Vec::from_iter(error.outcomes().iter().map(|it| &it.status))[..],
        [WriteStatus::NotStored(_), WriteStatus::Stored]
    ));
    let updated = migration.update_all(&keys, |it| *C::points(it) *= 10).await.unwrap();
    assert_eq!(Vec::from_iter(updated.into_iter().map(points)), [20, 10, 30]);
    migration.delete_all(&keys).await.unwrap();
    assert!(migration.get_all(&keys).await.unwrap().iter().all(Option::is_none));
}

async fn runs_to_the_end<C: Case>() {
    let db = db().await;
    let (migration, stale) = (start::<C>(&db, 60).await, open::<C>(&db).await);
    every_call_works(&migration, 100).await;
    assert!(migration.verify().await.unwrap().is_clean());
    for phase in [Phase::DualWrites, Phase::ParallelReads] {
        migration.enter(phase).await.unwrap();
        every_call_works(&migration, 100).await;
        migration.grow_to(100, QUIET).await.unwrap();
        every_call_works(&migration, 100).await;
        assert_eq!(migration.verify().await.unwrap().problems, 60);
        assert_eq!(migration.backfill().batch_size(25).await.unwrap().changed, 60);
        assert!(migration.verify().await.unwrap().is_clean());
    }
    migration.enter(Phase::NewOnly).await.unwrap();
    every_call_works(&migration, 100).await;

    stale.put(&C::key(2), &C::value(2, 2)).await.unwrap();
    for id in 1..=60 {
        assert_eq!(*C::points(&mut db.get(&C::key(id)).await.unwrap().unwrap()), id);
        assert!(!exists(&db, &old_key(id)).await);
    }
}

#[tokio::test]
async fn a_kind_moves_to_another() {
    tokio::spawn(runs_to_the_end::<NewKind>()).await.unwrap();
}

#[tokio::test]
async fn a_kind_moves_to_another_key_scheme() {
    tokio::spawn(runs_to_the_end::<SameKind>()).await.unwrap();
}

#[tokio::test]
async fn no_step_can_be_skipped() {
    let migration = start::<NewKind>(&db().await, 3).await;
    let refused = |result: Result<(), Error>| assert_eq!(kind_of(result), ErrorKind::Misuse);
    refused(migration.enter(Phase::ParallelReads).await);
    refused(migration.grow_to(10, QUIET).await);
    assert_eq!(migration.backfill().await.unwrap().rows, 0);
    for (phase, next) in
        [(Phase::DualWrites, Phase::ParallelReads), (Phase::ParallelReads, Phase::NewOnly)]
    {
        migration.enter(phase).await.unwrap();
        migration.grow_to(99, QUIET).await.unwrap();
        refused(migration.backfill().await.map(drop));
        refused(migration.verify().await.map(drop));
        refused(migration.enter(next).await);
        migration.grow_to(100, QUIET).await.unwrap();
        refused(migration.backfill().all_namespaces().await.map(drop));
        if phase == Phase::DualWrites {
            refused(migration.enter(next).await);
            assert_eq!(migration.verify().await.unwrap().problems, 3);
            refused(migration.enter(next).await);
            fill(&migration).await;
            refused(migration.enter(Phase::NewOnly).await);
        }
    }
    // The verdict of dual writes does not carry over, and a backfill is no verdict.
    migration.backfill().await.unwrap();
    refused(migration.enter(Phase::NewOnly).await);
    let half = Share::new(0, 2).unwrap();
    assert_eq!(kind_of(migration.verify().share(half).await), ErrorKind::Config);
    fill(&migration).await;
    migration.enter(Phase::NewOnly).await.unwrap();
    migration.enter(Phase::NewOnly).await.unwrap();
    refused(migration.enter(Phase::OldOnly).await);
}

#[tokio::test]
async fn parallel_reads_find_what_was_copied_and_what_was_not() {
    let db = db().await;
    let migration = start::<NewKind>(&db, 5).await;
    enter(&migration, Phase::DualWrites).await;
    for id in [1, 2, 4] {
        migration.update(&key(id), |it| it.total *= 10).await.unwrap();
    }
    migration.delete(&key(2)).await.unwrap();
    skip_verification(&db).await;
    enter(&migration, Phase::ParallelReads).await;
    migration.update(&key(5), |it| it.total *= 10).await.unwrap();
    migration.delete(&key(4)).await.unwrap();
    assert!(!exists(&db, &old_key(5)).await && !exists(&db, &key(3)).await);

    for _ in ["before the backfill", "after it"] {
        let found = migration.get_all((1..=5).map(key)).await.unwrap();
        let totals = Vec::from_iter(found.into_iter().map(|it| it.map(|it| it.total)));
        assert_eq!(totals, [Some(10), None, Some(3), None, Some(50)]);
        fill(&migration).await;
    }
}

#[tokio::test]
async fn a_rollback_keeps_every_write_and_its_copies_never_come_back() {
    let db = db().await;
    let migration = start::<NewKind>(&db, 3).await;
    enter(&migration, Phase::DualWrites).await;
    fill(&migration).await;
    migration.update(&key(1), |it| it.total = 10).await.unwrap();
    migration.roll_back().await.unwrap();
    let old = db.get(&old_key(1)).await.unwrap().unwrap();
    assert_eq!((&*old.points, &*old.fax), ("10", "555"));

    migration.delete(&key(2)).await.unwrap();
    assert_eq!(total(&migration, 2).await, None);
    assert_eq!(kind_of(migration.enter(Phase::DualWrites).await), ErrorKind::Misuse);
    assert_eq!(migration.backfill().await.unwrap().changed, 3);
    db.put(&key(9), &client(9, 9)).await.unwrap();
    assert_eq!(migration.backfill().await.unwrap().changed, 0, "it clears only once");
    assert!(exists(&db, &key(9)).await);
    db.delete(&key(9)).await.unwrap();
    begin_moves(&migration).await;
    fill(&migration).await;
    assert_eq!((total(&migration, 1).await, total(&migration, 2).await), (Some(10), None));
}

#[tokio::test]
async fn a_rollback_is_refused_once_the_operator_lets_entities_move() {
    let migration = start::<NewKind>(&db().await, 3).await;
    for may_move in [false, true] {
        migration.run_to(Phase::DualWrites, QUIET).await.unwrap();
        migration.enter(Phase::ParallelReads).await.unwrap();
        migration.update(&key(1), |it| it.total += 1).await.unwrap();
        if may_move {
            migration.grow_to(1, QUIET).await.unwrap();
        }
        assert_eq!(migration.status().await.unwrap().can_roll_back, !may_move);
        assert_eq!(migration.roll_back().await.is_err(), may_move);
    }
}

#[tokio::test(start_paused = true)]
async fn the_cohort_grows_by_half_every_five_minutes() {
    let (_engine, db) = embedded();
    let (migration, other) = (start::<NewKind>(&db, 0).await, open::<NewKind>(&db).await);
    migration.enter(Phase::DualWrites).await.unwrap();
    let started = Instant::now();
    let mut seen = Vec::new();
    for _ in 0..4 {
        // Neither a restart nor a second process gains a step.
        for process in [&migration, &other] {
            timeout(Duration::from_secs(151), process.grow_to(100, 5000)).await.unwrap_err();
        }
        seen.push(migration.status().await.unwrap().cohort);
    }
    assert_eq!(seen, [15.0, 22.5, 33.75, 50.625]);
    migration.grow_to(100, 5000).await.unwrap();
    assert_eq!(started.elapsed().as_secs() / 60, 30);
    migration.grow_to(5, 5000).await.unwrap();
    assert_eq!(migration.status().await.unwrap().cohort, 100.0);
    assert_eq!(kind_of(migration.grow_to(101, 5000).await), ErrorKind::Config);
    assert_eq!(kind_of(migration.grow_to(100, 0).await), ErrorKind::Config);
}

#[tokio::test]
async fn only_the_cohort_is_copied_and_moved() {
    let db = db().await;
    let (migration, cohort) =
        (start::<NewKind>(&db, 16).await, Cohort::new("scatter", 50).unwrap());
    assert!((1..USERS as usize).contains(&(0..USERS).filter(|it| cohort.contains(it)).count()));
    for phase in [Phase::DualWrites, Phase::ParallelReads] {
        migration.enter(phase).await.unwrap();
        migration.grow_to(50, QUIET).await.unwrap();
        for id in 1..=16 {
            migration.update(&key(id), |it| it.total += 1).await.unwrap();
            let is_member = cohort.contains(id % USERS);
            let wanted =
                if phase == Phase::DualWrites { (true, is_member) } else { (!is_member, true) };
            assert_eq!((exists(&db, &old_key(id)).await, exists(&db, &key(id)).await), wanted);
        }
        migration.grow_to(100, QUIET).await.unwrap();
        fill(&migration).await;
    }
}

#[tokio::test]
async fn users_move_in_groups_with_a_status_for_each() {
    let db = db().await;
    let migration = start::<NewKind>(&db, 24).await;

    let group = || {
        migration.move_users([1, 2], |query, user| {
            query.filter(Customer::fields().user().eq(user.parse::<i64>().unwrap()))
        })
    };
    let statuses = async || {
        let all = ["1", "2", "3"].map(|user| migration.user_status(user));
        futures::future::try_join_all(all).await.unwrap()
    };
    enter(&migration, Phase::DualWrites).await;
    assert_eq!(kind_of(group().await), ErrorKind::Misuse);
    fill(&migration).await;
    migration.enter(Phase::ParallelReads).await.unwrap();
    db.put(&old_key(10), &Customer { points: "many".into(), ..customer(10) }).await.unwrap();

    let summary = incomplete(group().await);
    assert_eq!((summary.changed, summary.failed), (5, 1));
    assert_eq!(statuses().await, [UserStatus::Moved, UserStatus::Moving, UserStatus::NotStarted]);
    assert_eq!((total(&migration, 9).await, total(&migration, 3).await), (Some(9), Some(3)));
    for id in [33, 35] {
        migration.insert(&key(id), client(id, 0)).await.unwrap();
    }
    assert!(!exists(&db, &old_key(33)).await && exists(&db, &old_key(35)).await);

    migration.put(&key(10), &client(10, 10)).await.unwrap();
    group().await.unwrap();
    assert_eq!(statuses().await, [UserStatus::Moved, UserStatus::Moved, UserStatus::NotStarted]);

    // After the end, an old entity that other code writes must not replace the new one.
    enter(&migration, Phase::ParallelReads).await;
    fill(&migration).await;
    migration.enter(Phase::NewOnly).await.unwrap();
    db.put(&old_key(9), &Customer { points: "-1".into(), ..customer(9) }).await.unwrap();
    assert_eq!((group().await.unwrap().changed, total(&migration, 9).await), (0, Some(9)));
}

#[tokio::test]
async fn a_transaction_spans_a_moved_entity_and_an_unmoved_one() {
    let db = db().await;
    let migration = start::<NewKind>(&db, 2).await;
    migration.run_to(Phase::DualWrites, QUIET).await.unwrap();
    migration.enter(Phase::ParallelReads).await.unwrap();
    migration.move_users([1], |query, _| query).await.unwrap();
    assert!(exists(&db, &old_key(2)).await);
    let transfer = db.transaction(async |tx| {
        migration.update_in(tx, &key(1), |it| it.total -= 1).await?;
        migration.update_in(tx, &key(2), |it| it.total += 1).await?;
        Ok::<_, Error>((migration.get_in(tx, &key(1)).await?, migration.get_in(tx, &key(2)).await?))
    });
    assert_eq!(transfer.await.unwrap(), (Some(client(1, 0)), Some(client(2, 3))));
    assert_eq!((total(&migration, 1).await, total(&migration, 2).await), (Some(0), Some(3)));

    let elsewhere = db.namespace("elsewhere").unwrap();
    let stray = elsewhere.transaction(async |tx| migration.delete_in(tx, &key(1)).await);
    assert_eq!(kind_of(stray.await), ErrorKind::WrongPartition);
}

#[tokio::test]
async fn an_insert_in_a_transaction_goes_where_the_phase_says_and_shares_its_fate() {
    let db = db().await;
    let migration = start::<NewKind>(&db, 1).await;
    let insert_both = async |ids: [i64; 2]| {
        let transaction = db.transaction(async |tx| {
            migration.insert_in(tx, &key(ids[0]), client(ids[0], 70)).await?;
            migration.insert_in(tx, &key(ids[1]), client(ids[1], 70)).await
        });
        transaction.await
    };
    let places = async |id| (exists(&db, &old_key(id)).await, exists(&db, &key(id)).await);
    for (phase, id, old_and_new) in [
        (Phase::OldOnly, 10, (true, false)),
        (Phase::DualWrites, 20, (true, true)),
        (Phase::ParallelReads, 30, (false, true)),
        (Phase::NewOnly, 40, (false, true)),
    ] {
        match phase {
            Phase::DualWrites => enter(&migration, phase).await,
            Phase::ParallelReads => {
                fill(&migration).await;
                enter(&migration, phase).await;
            }
            Phase::NewOnly => {
                fill(&migration).await;
                migration.enter(phase).await.unwrap();
            }
            _ => {}
        }
        // Customer 1 moves only in the last backfill. The other is taken by the first insert.
        for taken in [1, id] {
            assert_eq!(kind_of(insert_both([id, taken]).await), ErrorKind::AlreadyExists);
            assert_eq!(places(id).await, (false, false), "{phase:?}");
        }
        assert_eq!(total(&migration, 1).await, Some(1), "{phase:?}");

        insert_both([id, id + 1]).await.unwrap();
        for id in [id, id + 1] {
            assert_eq!(places(id).await, old_and_new, "{phase:?}");
            assert_eq!(migration.get(&key(id)).await.unwrap(), Some(client(id, 70)), "{phase:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_stopped_backfill_resumes() {
    let (engine, db) = embedded();
    let migration = start::<NewKind>(&db, 100).await;
    enter(&migration, Phase::DualWrites).await;
    engine.set_latency(Duration::from_millis(10));
    let job = migration.backfill().batch_size(10).parallel(1);
    let mut progress = job.progress();
    tokio::select! {
        _ = job.into_future() => panic!("it was to be stopped"),
        () = async { while progress.next().await.unwrap().done < 30 {} } => {}
    }
    let summary = migration.backfill().await.unwrap();
    assert!((30..100).contains(&summary.resumed), "{summary:?}");
    assert_eq!(summary.changed, 100);
    assert!(migration.verify().await.unwrap().is_clean());
}

#[tokio::test]
async fn a_fleet_shares_a_backfill_and_starts_over_after_a_verification_fails() {
    let (engine, db) = embedded();
    let migration = start::<NewKind>(&db, 600).await;
    enter(&migration, Phase::DualWrites).await;
    for wanted in [600, 1] {
        let task = |index| migration.backfill().share(Share::new(index, 2).unwrap());
        assert_eq!(task(0).await.unwrap().changed + task(1).await.unwrap().changed, wanted);
        assert!(migration.verify().await.unwrap().is_clean());
        db.delete(&key(7)).await.unwrap();
        assert_eq!(migration.verify().await.unwrap().problems, 1);
    }
    assert!(engine.count(Rpc::Commit) < 200, "entities share transactions");
}

#[tokio::test]
async fn the_first_copy_gives_a_new_kind_its_catalog() {
    for is_written in [false, true] {
        let db = db().await;
        let migration = start::<NewKind>(&db, 2).await;
        enter(&migration, Phase::DualWrites).await;
        if is_written {
            migration.put(&key(1), &client(1, 5)).await.unwrap();
        }
        migration.run_to(Phase::NewOnly, QUIET).await.unwrap();
        let indexes = db.indexes::<Client>().await.unwrap();
        assert!(!indexes.is_empty(), "{indexes:?}");
        assert!(indexes.iter().all(|index| index.next_step.is_none()), "{indexes:?}");
    }
}
