//! What would lose or hide data is an error.

use std::collections::HashMap;
use std::time::SystemTime;

use typed_datastore::{Error, ErrorKind};

use super::*;
use crate::support::{Fixture, array, db, double, entity, int, kind_of, text, unindexed};

/// A mapping that keeps the value, and maps IDs with two functions.
struct Ids<T>(fn(i64) -> Option<i64>, fn(i64) -> Option<i64>, std::marker::PhantomData<T>);

impl<T: Root + Clone> Mapping for Ids<T> {
    type Old = T;
    type New = T;

    fn new_key(&self, old: &Key<T>) -> Option<Key<T>> {
        Key::from_id(self.0(old.id()?)?).ok()
    }

    fn old_key(&self, new: &Key<T>) -> Option<Key<T>> {
        Key::from_id(self.1(new.id()?)?).ok()
    }

    fn to_new(&self, old: &T) -> Result<T, ConversionError> {
        Ok(old.clone())
    }

    fn to_old(&self, new: &T, _: Option<&T>) -> Result<T, ConversionError> {
        Ok(new.clone())
    }
}

/// From IDs below 100 to those above.
fn shift<T>() -> Ids<T> {
    Ids(|id| (id < 100).then_some(id + 100), |id| (id > 100).then_some(id - 100), <_>::default())
}

/// Parallel reads are refused while an entity is bad, but release 0.1.0 could enter them.
async fn enter_unverified(db: &Datastore, migration: &Migration<NewKind>, phase: Phase) {
    if phase == Phase::ParallelReads {
        assert_eq!(kind_of(migration.enter(phase).await), ErrorKind::Misuse);
        skip_verification(db).await;
    }
    enter(migration, phase).await;
}

#[tokio::test]
async fn a_collision_is_an_error_and_overwrites_nothing() {
    let db = db().await;
    let (migration, twin) = (start::<NewKind>(&db, 7).await, Key::legacy_id(-7).unwrap());
    db.put(&twin, &customer(-7)).await.unwrap();
    assert_eq!(migration.verify().await.unwrap().problems, 1);
    for phase in [Phase::DualWrites, Phase::ParallelReads] {
        enter_unverified(&db, &migration, phase).await;
        let summary = incomplete(migration.backfill().await);
        assert_eq!((summary.changed, summary.failed), (7, 1));
        assert_eq!(summary.errors[0].key(), Some(&twin.untyped()));
        assert!(summary.errors[0].to_string().contains("collides"));
        assert_eq!(migration.verify().await.unwrap().problems, 1);
        assert_eq!(db.get(&key(7)).await.unwrap().unwrap().total, 7);
    }
    assert_eq!(kind_of(migration.enter(Phase::NewOnly).await), ErrorKind::Misuse);
    assert!(exists(&db, &twin).await);
}

#[tokio::test]
async fn a_key_needs_an_old_one_that_maps_back_until_the_last_phase() {
    let db = db().await;
    let (migration, stale) = (start::<NewKind>(&db, 1).await, open::<NewKind>(&db).await);
    let strays = ["badhash0-1", "nameless"].map(|name| Key::from_name(name).unwrap());
    for phase in [Phase::DualWrites, Phase::ParallelReads] {
        enter(&migration, phase).await;
        for stray in &strays {
            assert_eq!(kind_of(migration.get(stray).await), ErrorKind::InvalidKey);
            assert_eq!(kind_of(migration.put(stray, &client(1, 5)).await), ErrorKind::InvalidKey);
            assert_eq!(kind_of(migration.delete(stray).await), ErrorKind::InvalidKey);
        }
        fill(&migration).await;
    }
    migration.enter(Phase::NewOnly).await.unwrap();
    migration.put(&strays[1], &client(1, 5)).await.unwrap();
    assert_eq!(stale.get(&strays[1]).await.unwrap(), Some(client(1, 5)));
    assert_eq!(total(&migration, 1).await, Some(1));
}

#[tokio::test]
async fn schemes_that_overlap_within_one_kind_are_refused() {
    let db = db().await;

    let next = Ids::<Customer>(|id| Some(id + 1), |id| Some(id - 1), <_>::default());
    let migration = db.migration("next", next).await.unwrap();
    db.put_all([1, 2].map(|id| (old_key(id), customer(id)))).await.unwrap();
    let error = migration.put(&old_key(2), &customer(9)).await.unwrap_err();
    assert!(error.to_string().contains("both key schemes"), "{error}");
    assert_eq!(migration.verify().await.unwrap().problems, 2);
    assert_eq!(kind_of(migration.enter(Phase::DualWrites).await), ErrorKind::Misuse);
}

#[tokio::test]
async fn what_is_on_the_new_side_already_is_left_alone() {
    let db = db().await;
    let migration = start::<NewKind>(&db, 1).await;
    db.put(&key(1), &client(1, 99)).await.unwrap();
    let error = migration.enter(Phase::DualWrites).await.unwrap_err();
    assert_eq!(error.key(), Some(&key(1).untyped()));
    migration.roll_back().await.unwrap();
    assert_eq!(migration.backfill().await.unwrap().changed, 0);
    migration.delete(&key(1)).await.unwrap();
    assert_eq!(db.get(&key(1)).await.unwrap().unwrap().total, 99);
}

#[tokio::test]
async fn an_entity_that_does_not_decode_or_convert_stays_and_blocks_the_end() {
    let fixture = Fixture::new().await;
    let (db, migration) = (&fixture.db, start::<NewKind>(&fixture.db, 9).await);
    fixture.put_raw(&old_key(2), [("user", text("two"))]).await;
    db.put(&old_key(4), &Customer { points: "many".into(), ..customer(4) }).await.unwrap();
    // The new model declares this one, and the conversion cannot see it.
    fixture.put_raw(&old_key(6), [("user", int(6)), ("points", text("6")), ("vip", int(1))]).await;
    assert_eq!(kind_of(migration.get(&key(4)).await), ErrorKind::Decode);
    let all = migration.query(|old| old, |new| new);
    assert_eq!(kind_of(all.page(20, None).await), ErrorKind::Decode);
    let rows = all.fallible_page(20, None).await.unwrap().items;
    assert_eq!((rows.len(), rows.iter().flatten().count()), (9, 7));
    for phase in [Phase::DualWrites, Phase::ParallelReads] {
        enter_unverified(db, &migration, phase).await;
        let summary = incomplete(migration.backfill().await);
        assert_eq!((summary.changed, summary.failed), (6, 3));
        assert_eq!(migration.verify().await.unwrap().problems, 3);
        for id in [2, 4, 6] {
            migration.update(&key(id), |it| it.total = 0).await.unwrap_err();
            assert!(exists(db, &old_key(id)).await && !exists(db, &key(id)).await);
        }
    }
    db.put_all([2, 4, 6].map(|id| (old_key(id), customer(id)))).await.unwrap();
    fill(&migration).await;

    fixture.put_raw(&key(1), [("total", text("one"))]).await;
    assert_eq!(migration.verify().await.unwrap().errors[0].kind(), ErrorKind::Decode);
    assert_eq!(kind_of(migration.enter(Phase::NewOnly).await), ErrorKind::Misuse);
}

#[tokio::test]
async fn a_value_that_the_old_model_cannot_hold_is_refused_until_the_entity_moves() {
    let db = db().await;
    let migration = start::<NewKind>(&db, 1).await;
    enter(&migration, Phase::DualWrites).await;
    let swallowed = db.transaction(async |tx| {
        let promoted = migration.update_in(tx, &key(1), |it| (it.total, it.vip) = (5, true)).await;
        Ok::<_, Error>(promoted.unwrap_err())
    });
    let error = swallowed.await.unwrap();
    assert!(error.kind() == ErrorKind::InvalidValue && error.to_string().contains("\"vip\""));
    assert_eq!(total(&migration, 1).await, Some(1));

    fill(&migration).await;
    enter(&migration, Phase::ParallelReads).await;
    migration.update(&key(1), |it| it.vip = true).await.unwrap();
    assert!(migration.get(&key(1)).await.unwrap().unwrap().vip);
}

#[tokio::test]
async fn undeclared_properties_move_too() {
    let fixture = Fixture::new().await;
    let migration = start::<NewKind>(&fixture.db, 0).await;
    let undeclared = [
        ("note", unindexed(text("keep"))),
        ("old.style", array([int(1), int(2)])),
        ("nested", entity([("a", int(1)), ("b", text("c"))])),
    ];
    for id in 1..=3 {
        let declared = [("user", int(id)), ("points", text("0"))];
        fixture.put_raw(&old_key(id), declared.into_iter().chain(undeclared.clone())).await;
    }
    let has_them = |stored: HashMap<String, _>| {
        undeclared.iter().all(|(name, value)| stored.get(*name) == Some(value))
    };
    enter(&migration, Phase::DualWrites).await;
    migration.update(&key(1), |it| it.total = 1).await.unwrap();
    assert!(
        has_them(fixture.get_raw(&old_key(1)).await) && has_them(fixture.get_raw(&key(1)).await)
    );
    fill(&migration).await;
    enter(&migration, Phase::ParallelReads).await;
    migration.update(&key(2), |it| it.total = 2).await.unwrap();
    fill(&migration).await;
    for id in 1..=3 {
        let stored = fixture.get_raw(&key(id)).await;
        assert!(!stored.contains_key("points") && has_them(stored));
    }
}

#[tokio::test]
async fn what_bypasses_the_handle_is_found_and_repaired() {
    let fixture = Fixture::new().await;
    let (db, migration) = (&fixture.db, start::<NewKind>(&fixture.db, 5).await);
    enter(&migration, Phase::DualWrites).await;
    fill(&migration).await;
    db.update(&old_key(1), |it| it.points = "10".into()).await.unwrap();
    db.delete(&old_key(2)).await.unwrap();
    fixture.put_raw(&key(3), [("total", text("three"))]).await;
    let extra = [("user", int(4)), ("points", text("4")), ("ratio", double(f64::NAN))];
    fixture.put_raw(&old_key(4), extra).await;

    let onlooker = open::<NewKind>(&db.read_only()).await;
    assert_eq!(onlooker.verify().await.unwrap().problems, 4);
    assert!(migration.status().await.unwrap().verified);
    assert_eq!(migration.verify().await.unwrap().problems, 4);
    assert!(!migration.status().await.unwrap().verified);
    assert_eq!(migration.backfill().await.unwrap().changed, 4);
    assert!(migration.verify().await.unwrap().is_clean());

    enter(&migration, Phase::ParallelReads).await;
    fill(&migration).await;
    db.put(&old_key(6), &customer(6)).await.unwrap();
    let error = migration.enter(Phase::NewOnly).await.unwrap_err();
    assert_eq!(error.key(), Some(&old_key(6).untyped()));
}

async fn rows_deleted_past_the_handle_stay_deleted<C: Case>() {
    let db = db().await;
    let migration = start::<C>(&db, 4).await;
    migration.run_to(Phase::DualWrites, QUIET).await.unwrap();
    for id in 1..=3 {
        let query = db.query().filter(typed_datastore::Field::key().eq(old_key(id)));
        assert_eq!(query.delete(&format!("erase-{id}")).await.unwrap().changed, 1);
    }
    enter(&migration, Phase::ParallelReads).await;
    let first = C::key(1);
    assert!(migration.get(&first).await.unwrap().is_none());
    assert!(db.transaction(async |tx| migration.get_in(tx, &first).await).await.unwrap().is_none());
    assert_eq!(kind_of(migration.update(&first, |_| {}).await), ErrorKind::NotFound);
    migration.insert(&C::key(2), C::value(2, 20)).await.unwrap();
    migration.update(&C::key(4), |_| {}).await.unwrap();

    assert_eq!(migration.verify().await.unwrap().problems, 2);
    assert_eq!(migration.backfill().await.unwrap().changed, 2);
    migration.run_to(Phase::NewOnly, QUIET).await.unwrap();
    let all = migration.query(|old| old, |new| new);
    assert_eq!(super::queries::rows(&all, 10).await.unwrap(), [(2, 20), (4, 4)]);
}

#[tokio::test]
async fn rows_deleted_past_the_handle_after_the_last_comparison_stay_deleted() {
    rows_deleted_past_the_handle_stay_deleted::<NewKind>().await;
    rows_deleted_past_the_handle_stay_deleted::<SameKind>().await;
}

#[tokio::test]
async fn a_verification_that_a_rollback_overtakes_counts_for_nothing() {
    let db = db().await;
    let migration = start::<NewKind>(&db, 3).await;
    enter(&migration, Phase::DualWrites).await;
    fill(&migration).await;
    let job = migration.verify().batch_size(1).parallel(1);
    let (mut progress, mut running) = (job.progress(), job.into_future());
    tokio::select! {
        _ = &mut running => panic!("it was to be paused"),
        () = async { while progress.next().await.unwrap().done < 4 {} } => {}
    }
    migration.roll_back().await.unwrap();
    migration.backfill().await.unwrap();
    enter(&migration, Phase::DualWrites).await;
    assert_eq!(kind_of(running.await), ErrorKind::Conflict);
    assert!(!migration.status().await.unwrap().verified);
}

#[tokio::test]
async fn time_stamps_maps_and_sharded_indexes_survive() {
    #[derive(Entity, Debug, Clone, PartialEq)]
    struct Event {
        #[datastore(created, index(sharded = 4))]
        created: Option<SystemTime>,
        #[datastore(updated)]
        updated: Option<SystemTime>,
        counts: HashMap<String, i64>,
    }
    let db = db().await;
    let migration = db.migration("events", shift::<Event>()).await.unwrap();
    let (key, counts) = (Key::from_id(101).unwrap(), (0..20).map(|it| (it.to_string(), it)));
    let event = Event { created: None, updated: None, counts: counts.collect() };
    migration.insert(&key, event).await.unwrap();
    let first = migration.get(&key).await.unwrap().unwrap();
    enter(&migration, Phase::DualWrites).await;
    let edited = migration.update(&key, |it| _ = it.counts.remove("3")).await.unwrap();
    assert!(first.created.is_some() && edited.created == first.created);
    assert!(edited.updated > first.updated);
    assert!(migration.verify().await.unwrap().is_clean());
    enter(&migration, Phase::ParallelReads).await;
    fill(&migration).await;
    let newest = db.query::<Event>().order(Event::fields().created().desc());
    let found = newest.first().await.unwrap().unwrap();
    assert_eq!((found.key(), &*found), (&key, &edited));
}

#[tokio::test]
async fn names_and_models_are_checked() {
    #[derive(Entity, Clone)]
    struct Session {
        #[datastore(expires)]
        until: SystemTime,
    }
    let db = db().await;
    open::<NewKind>(&db).await;
    assert_eq!(kind_of(db.migration("scatter", SameKind).await), ErrorKind::Config);
    assert_eq!(kind_of(db.migration("", NewKind).await), ErrorKind::InvalidName);
    assert_eq!(kind_of(db.migration("sessions", shift::<Session>()).await), ErrorKind::Misuse);
}

#[tokio::test]
async fn a_key_from_another_namespace_is_refused_in_every_phase() {
    let db = crate::support::db().await;
    let here = start::<NewKind>(&db.namespace("a").unwrap(), 1).await;
    let there = start::<NewKind>(&db.namespace("b").unwrap(), 1).await;
    let (foreign, _) = there.query(|it| it, |it| it).page(1, None).await.unwrap().items.remove(0);
    let is_refused = async || {
        let refused = [
            here.get(&foreign).await.map(drop),
            here.put(&foreign, &client(1, 2)).await,
            here.update(&foreign, |it| it.total = 2).await.map(drop),
            here.delete(&foreign).await,
        ];
        refused.map(kind_of) == [ErrorKind::WrongPartition; 4]
    };
    assert!(is_refused().await);
    for phase in [Phase::DualWrites, Phase::ParallelReads] {
        enter(&here, phase).await;
        assert!(is_refused().await, "{phase:?}");
        fill(&here).await;
    }
    enter(&here, Phase::NewOnly).await;
    assert!(is_refused().await);
    assert_eq!(total(&here, 1).await, Some(1));
}
