//! Where a namespace starts, and a migration of them all.

use typed_datastore::ErrorKind;
use typed_datastore::jobs::Share;

use super::*;
use crate::support::{Fixture, db, embedded, kind_of};

async fn phase_in(db: &Datastore, tenant: &str) -> Phase {
    open::<NewKind>(&db.namespace(tenant).unwrap()).await.status().await.unwrap().phase
}

#[tokio::test]
async fn a_new_tenant_starts_in_the_initial_phase_unless_it_has_old_entities() {
    let fixture = Fixture::new().await;
    let db = fixture.client(|builder| builder.require_namespace()).await;
    assert_eq!(db.initial_phase::<NewKind>("scatter").await.unwrap(), Phase::OldOnly);
    for (phase, places) in [
        (Phase::OldOnly, (true, false)),
        (Phase::DualWrites, (true, true)),
        (Phase::ParallelReads, (false, true)),
        (Phase::NewOnly, (false, true)),
    ] {
        db.set_initial_phase::<NewKind>("scatter", phase).await.unwrap();
        let late = db.namespace(&format!("late-{phase:?}")).unwrap();
        let migration = open::<NewKind>(&late).await;
        migration.insert(&key(1), client(1, 7)).await.unwrap();
        assert_eq!((exists(&late, &old_key(1)).await, exists(&late, &key(1)).await), places);
        assert_eq!(migration.query(|old| old, |new| new).count().await.unwrap(), 1);

        let dormant =
            start::<NewKind>(&db.namespace(&format!("dormant-{phase:?}")).unwrap(), 1).await;
        assert_eq!(dormant.status().await.unwrap().phase, Phase::OldOnly);
        assert_eq!(total(&dormant, 1).await, Some(1));
    }
    assert_eq!(phase_in(&db, "late-OldOnly").await, Phase::OldOnly);
}

async fn restored_entities_are_not_hidden<C: Case>() {
    let db = db().await;
    db.put(&C::key(1), &C::value(1, 7)).await.unwrap();
    let error = db.migration("scatter", C::default()).await.unwrap_err();
    assert_eq!((error.kind(), error.key()), (ErrorKind::Config, Some(&C::key(1).untyped())));

    db.set_initial_phase::<C>("scatter", Phase::NewOnly).await.unwrap();
    db.put(&old_key(2), &customer(2)).await.unwrap();
    assert_eq!(kind_of(db.migration("scatter", C::default()).await), ErrorKind::Config);
    db.delete(&old_key(2)).await.unwrap();
    assert!(open::<C>(&db).await.get(&C::key(1)).await.unwrap().is_some());
}

#[tokio::test]
async fn a_new_side_that_it_knows_nothing_of_is_refused() {
    restored_entities_are_not_hidden::<NewKind>().await;
    restored_entities_are_not_hidden::<SameKind>().await;
}

#[tokio::test]
async fn a_run_over_all_namespaces_leaves_no_tenant_behind() {
    let (_engine, db) = embedded();
    let tenant = |name| db.namespace(name).unwrap();
    let migration = start::<NewKind>(&db, 1).await;
    // One has never opened the migration, one is ahead, and one has an entity that cannot move.
    tenant("a").put(&old_key(2), &customer(2)).await.unwrap();
    begin_moves(&start::<NewKind>(&tenant("b"), 2).await).await;
    tenant("c").put(&old_key(2), &Customer { points: "many".into(), ..customer(2) }).await.unwrap();

    let run = || migration.run_to(Phase::NewOnly, QUIET).all_namespaces();
    let error = run().await.unwrap_err();
    assert!(error.to_string().contains("1 of 4 namespaces"), "{error}");
    assert!(error.to_string().contains("namespace \"c\""), "{error}");
    assert_eq!(phase_in(&db, "c").await, Phase::DualWrites);

    tenant("c").put(&old_key(2), &customer(2)).await.unwrap();
    let summary = run().await.unwrap();
    assert_eq!((summary.rows, summary.changed), (4, 1));
    for name in ["a", "b", "c"] {
        assert_eq!(tenant(name).get(&key(2)).await.unwrap().unwrap().total, 2);
    }
    open::<NewKind>(&tenant("late")).await.put(&key(1), &client(1, 7)).await.unwrap();
    assert_eq!(tenant("late").get(&key(1)).await.unwrap().unwrap().total, 7);
}

#[tokio::test]
async fn a_tenant_that_is_deleted_and_returns_agrees_with_the_handles_that_are_still_open() {
    let (_engine, db) = embedded();
    let tenant = db.namespace("tenant").unwrap();
    let agrees = async |survivor: Migration<NewKind>| {
        db.delete_namespace("tenant").await.unwrap();
        let fresh = open::<NewKind>(&tenant).await;
        survivor.insert(&key(1), client(1, 7)).await.unwrap();
        assert_eq!(kind_of(fresh.insert(&key(1), client(1, 8)).await), ErrorKind::AlreadyExists);
        fresh.insert(&key(2), client(2, 9)).await.unwrap();
        assert_eq!((total(&fresh, 1).await, total(&survivor, 2).await), (Some(7), Some(9)));
        db.delete_namespace("tenant").await.unwrap();
    };
    for phase in [Phase::DualWrites, Phase::ParallelReads, Phase::NewOnly] {
        let survivor = start::<NewKind>(&tenant, 1).await;
        survivor.run_to(phase, QUIET).await.unwrap();
        assert_eq!(survivor.status().await.unwrap().phase, phase);
        agrees(survivor).await;
    }
    assert_eq!(phase_in(&db, "other").await, Phase::OldOnly);

    // One that began in the last phase, which new tenants no longer do.
    db.set_initial_phase::<NewKind>("scatter", Phase::NewOnly).await.unwrap();
    assert_eq!(phase_in(&db, "late").await, Phase::NewOnly);
    db.set_initial_phase::<NewKind>("scatter", Phase::OldOnly).await.unwrap();
    db.delete_namespace("late").await.unwrap();
    assert_eq!(phase_in(&db, "late").await, Phase::NewOnly);
}

#[tokio::test]
async fn a_fleet_shares_the_namespaces() {
    let (_engine, db) = embedded();
    let migration = open::<NewKind>(&db).await;
    for name in ["a", "b", "c", "d", "e"] {
        db.namespace(name).unwrap().put(&old_key(1), &customer(1)).await.unwrap();
    }
    let task = |index| {
        let job = migration.run_to(Phase::DualWrites, QUIET).all_namespaces();
        job.share(Share::new(index, 2).unwrap())
    };
    let (first, second) = (task(0).await.unwrap(), task(1).await.unwrap());
    assert_eq!((first.rows + second.rows, first.changed + second.changed), (6, 6));
}

#[tokio::test(start_paused = true)]
async fn a_tenant_that_signs_up_during_the_run_is_not_missed() {
    for polls in 0..12 {
        let (engine, db) = embedded();
        engine.set_latency(std::time::Duration::from_millis(1));
        let migration = open::<NewKind>(&db).await;
        let late = engine.datastore().namespace("late").unwrap();
        let mut has_run = false;
        let run = async {
            migration.run_to(Phase::NewOnly, QUIET).all_namespaces().await.unwrap();
            has_run = true;
        };
        // One that was frozen for too long fails, and stores nothing.
        let _ = super::pauses::frozen(late.migration("scatter", NewKind), polls, run).await;
        let wanted = if has_run { Phase::NewOnly } else { Phase::OldOnly };
        assert_eq!(phase_in(&db, "late").await, wanted, "after {polls} polls");
    }
}
