//! A query is right in every phase, or refused.

use std::sync::Mutex;

use typed_datastore::jobs::MigrationQuery;
use typed_datastore::{Error, ErrorKind, Result};

use super::*;
use crate::support::{db, kind_of};

/// The IDs and points of all rows, by ID.
pub(super) async fn rows<C: Case>(
    query: &MigrationQuery<C>,
    size: usize,
) -> Result<Vec<(i64, i64)>> {
    let (mut rows, mut token) = (Vec::new(), None);
    loop {
        let page = query.page(size, token.as_ref()).await?;
        for (key, mut value) in page.items {
            rows.push((id_of(&key).unwrap(), *C::points(&mut value)));
        }
        let Some(next) = page.next else { break };
        token = Some(next.to_string().parse()?);
    }
    rows.sort_unstable();
    Ok(rows)
}

/// `is_counted` says whether a count works in the middle phases.
async fn is_right_throughout<C: Case>(
    migration: Migration<C>,
    query: MigrationQuery<C>,
    is_counted: bool,
) {
    let check = async |is_counted: bool| {
        assert_eq!(rows(&query, 2).await.unwrap(), [(1, 1), (9, 9), (17, 17)]);
        let wanted = if is_counted { Ok(3) } else { Err(ErrorKind::InvalidQuery) };
        assert_eq!(query.count().await.map_err(|error| error.kind()), wanted);
    };
    check(true).await;
    let early = query.page(1, None).await.unwrap().next;
    enter(&migration, Phase::DualWrites).await;
    migration.update(&C::key(9), |_| {}).await.unwrap();
    check(is_counted).await;
    migration.roll_back().await.unwrap();
    check(is_counted).await;
    fill(&migration).await;
    check(true).await;
    enter(&migration, Phase::DualWrites).await;
    fill(&migration).await;
    enter(&migration, Phase::ParallelReads).await;
    check(is_counted).await;
    migration.update(&C::key(9), |_| {}).await.unwrap();
    check(is_counted).await;
    fill(&migration).await;
    migration.enter(Phase::NewOnly).await.unwrap();
    check(true).await;
    assert_eq!(kind_of(query.page(1, early.as_ref()).await), ErrorKind::InvalidPageToken);
}

#[tokio::test]
async fn across_two_kinds() {
    let migration = start::<NewKind>(&db().await, 20).await;
    let query = migration.query(
        |old| old.filter(Customer::fields().user().eq(1)),
        |new| new.filter(Client::fields().user().eq(1)),
    );
    is_right_throughout(migration, query, true).await;
}

#[tokio::test]
async fn within_one_kind() {
    let migration = start::<SameKind>(&db().await, 20).await;
    let query = migration.query(
        |old| old.filter(Customer::fields().user().eq(1)),
        |new| new.filter(Rekeyed::fields().user().eq(1)),
    );
    is_right_throughout(migration, query, false).await;
}

#[tokio::test]
async fn a_limit_is_refused_while_one_kind_holds_both_schemes() {
    let migration = start::<SameKind>(&db().await, 3).await;
    let query = migration.query(|old| old.limit(2), |new| new.limit(2));
    assert_eq!(rows(&query, 5).await.unwrap().len(), 2);
    enter(&migration, Phase::DualWrites).await;
    assert_eq!(kind_of(query.page(5, None).await), ErrorKind::InvalidQuery);
}

#[tokio::test]
async fn it_is_refused_while_neither_side_has_every_entity() {
    let db = db().await;
    let migration = start::<NewKind>(&db, 2).await;
    let query = migration.query(|old| old, |new| new);
    enter(&migration, Phase::DualWrites).await;
    skip_verification(&db).await;
    assert_eq!(query.count().await.unwrap(), 2);
    migration.grow_to(100, QUIET).await.unwrap();
    assert_eq!(kind_of(query.delete("all").await), ErrorKind::InvalidQuery);
    migration.update(&key(1), |it| it.total = 10).await.unwrap();
    let error = query.page(5, None).await.unwrap_err();
    assert!(error.kind() == ErrorKind::InvalidQuery && error.to_string().contains("backfill"));
    fill(&migration).await;
    assert_eq!(rows(&query, 5).await.unwrap(), [(1, 10), (2, 2)]);
}

/// Runs `check` on a migration of 20 customers in each phase.
async fn in_each_phase<C: Case>(check: impl AsyncFn(&Datastore, Migration<C>)) {
    for phase in [Phase::OldOnly, Phase::DualWrites, Phase::ParallelReads, Phase::NewOnly] {
        let db = db().await;
        let migration = start::<C>(&db, 20).await;
        if phase == Phase::ParallelReads {
            begin_moves(&migration).await;
            migration.update(&C::key(9), |_| {}).await.unwrap();
        } else {
            migration.run_to(phase, QUIET).await.unwrap();
        }
        check(&db, migration).await;
    }
}

async fn scans_and_deletes<C: Case>(
    db: &Datastore,
    migration: &Migration<C>,
    query: MigrationQuery<C>,
) {
    let seen = Mutex::new(Vec::new());
    let scan = query.scan("export", async |batch| {
        let rows = batch.rows.into_iter().map(|(key, mut it)| (id_of(&key), *C::points(&mut it)));
        seen.lock().unwrap().extend(rows);
        Ok::<_, Error>(())
    });
    assert_eq!(scan.await.unwrap().rows, 3);
    let mut seen = seen.into_inner().unwrap();
    seen.sort_unstable();
    assert_eq!(seen, [1, 9, 17].map(|id| (Some(id), id)));

    assert_eq!(query.delete("erase").await.unwrap().changed, 3);
    for id in [1, 9, 17] {
        assert!(!exists(db, &old_key(id)).await && !exists(db, &C::key(id)).await);
    }
    assert_eq!(rows(&migration.query(|old| old, |new| new), 50).await.unwrap().len(), 17);
}

#[tokio::test]
async fn a_scan_and_a_delete_work_in_every_phase_across_two_kinds() {
    in_each_phase::<NewKind>(async |db, migration| {
        let query = migration.query(
            |old| old.filter(Customer::fields().user().eq(1)),
            |new| new.filter(Client::fields().user().eq(1)),
        );
        scans_and_deletes(db, &migration, query).await
    })
    .await;
}

#[tokio::test]
async fn a_scan_and_a_delete_work_in_every_phase_within_one_kind() {
    in_each_phase::<SameKind>(async |db, migration| {
        let query = migration.query(
            |old| old.filter(Customer::fields().user().eq(1)),
            |new| new.filter(Rekeyed::fields().user().eq(1)),
        );
        scans_and_deletes(db, &migration, query).await
    })
    .await;
}

#[tokio::test]
async fn a_scan_that_moves_overtake_fails_and_then_starts_over() {
    let migration = start::<NewKind>(&db().await, 6).await;
    let all = migration.query(|old| old, |new| new);
    let overtaken =
        all.scan("export", async |_| migration.run_to(Phase::ParallelReads, QUIET).await.map(drop));
    assert_eq!(kind_of(overtaken.batch_size(2).parallel(1).await), ErrorKind::Conflict);
    assert_eq!(all.scan("export", async |_| Ok::<_, Error>(())).await.unwrap().rows, 6);
}

#[tokio::test(start_paused = true)]
async fn a_delete_spares_what_was_edited_but_not_what_only_moved() {
    let (_engine, db) = crate::support::embedded();
    let migration = start::<NewKind>(&db, 2).await;
    begin_moves(&migration).await;
    // The job has read its rows, and waits at its ramp.
    let ramp = typed_datastore::scale::Ramp::new();
    ramp.acquire(500).await;
    let hold_up = ramp.acquire(2000);
    let delete = migration.query(|old| old, |new| new).delete("erase").ramp(ramp.clone());
    let meanwhile = async {
        tokio::time::sleep(std::time::Duration::from_millis(500)).await;
        migration.update(&key(1), |it| it.total = 10).await.unwrap();
        assert_eq!(migration.backfill().await.unwrap().changed, 1);
    };
    let summary = tokio::join!(biased; hold_up, delete.into_future(), meanwhile).1.unwrap();
    assert_eq!((summary.changed, summary.spared), (1, 1));
    assert_eq!((total(&migration, 1).await, total(&migration, 2).await), (Some(10), None));
}

#[tokio::test]
async fn a_delete_refuses_an_absent_filter_on_either_side() {
    let migration = start::<NewKind>(&db().await, 3).await;
    let (old_filter, new_filter) = (Customer::fields().user().eq(1), Client::fields().user().eq(1));
    for (old_filter, new_filter) in [(None, Some(new_filter)), (Some(old_filter), None)] {
        let query = migration.query(|old| old.filter(old_filter), |new| new.filter(new_filter));
        assert_eq!(kind_of(query.delete("erase").await), ErrorKind::InvalidQuery);
    }
    assert_eq!(total(&migration, 1).await, Some(1));
}
