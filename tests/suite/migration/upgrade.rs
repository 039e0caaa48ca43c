//! A migration that release 0.1.0 left goes on.

use typed_datastore::Result;

use super::queries::rows;
use super::*;
use crate::support::db;

/// The state as that release stored it.
#[derive(Entity, Clone, Default, Debug)]
#[datastore(kind = "TypedDatastoreMigration")]
struct State {
    old_kind: String,
    new_kind: String,
    phase: String,
    cohort: f64,
    grown: Option<std::time::SystemTime>,
    generation: i64,
    verified: bool,
    complete: bool,
    moved: bool,
    groups: bool,
    rolled_back: bool,
}

/// Goes from dual writes to parallel reads as that release could, with no clean `verify`.
pub(super) async fn try_to_skip_verification(db: &Datastore) -> Result<()> {
    let enter = |state: &mut State| {
        if state.phase == "dual_writes" {
            state.phase = "parallel_reads".into();
            state.cohort = 0.0;
            state.grown = None;
            state.generation += 1;
            state.verified = false;
        }
    };
    db.replicated("scatter", 64)?.update(enter).await.map(drop)
}

pub(super) async fn skip_verification(db: &Datastore) {
    try_to_skip_verification(db).await.unwrap()
}

/// Of the customers 1 to 4, those in `old` and in `new` are on those sides. Copies have no mark.
async fn goes_on<C: Case>(state: State, old: &[i64], new: &[i64]) {
    let db = db().await;
    db.put_all(old.iter().map(|&id| (old_key(id), customer(id)))).await.unwrap();
    db.put_all(new.iter().map(|&id| (C::key(id), C::value(id, id)))).await.unwrap();
    let state = State { old_kind: "Customer".into(), new_kind: C::New::KIND.into(), ..state };
    db.replicated("scatter", 64).unwrap().put(&state).await.unwrap();

    let migration = open::<C>(&db).await;
    let found = migration.get_all((1..=4).map(C::key)).await.unwrap();
    assert!(found.iter().all(Option::is_some), "{state:?}");
    migration.update(&C::key(1), |it| *C::points(it) += 10).await.unwrap();
    migration.delete(&C::key(2)).await.unwrap();
    migration.insert(&C::key(5), C::value(5, 5)).await.unwrap();
    assert_eq!(migration.status().await.unwrap().can_roll_back, !state.moved, "{state:?}");

    migration.run_to(Phase::NewOnly, QUIET).await.unwrap();
    let all = migration.query(|old| old, |new| new);
    assert_eq!(rows(&all, 10).await.unwrap(), [(1, 11), (3, 3), (4, 4), (5, 5)], "{state:?}");
    for id in 1..=5 {
        assert!(!exists(&db, &old_key(id)).await, "{state:?}");
    }
}

async fn every_phase_goes_on<C: Case>() {
    let all = &[1, 2, 3, 4];
    let state = |phase: &str, cohort, generation| State {
        phase: phase.into(),
        cohort,
        generation,
        ..State::default()
    };
    let reads = || state("parallel_reads", 100.0, 2);
    let cases: [(State, &[i64], &[i64]); 10] = [
        (state("old_only", 0.0, 0), all, &[]),
        (State { rolled_back: true, ..state("old_only", 0.0, 2) }, all, &[2, 3]),
        (state("dual_writes", 50.0, 1), all, &[]),
        (State { verified: true, complete: true, ..state("dual_writes", 100.0, 1) }, all, all),
        (State { complete: true, ..state("parallel_reads", 0.0, 2) }, all, all),
        // The cohort had grown, but no write had come yet.
        (State { complete: true, ..reads() }, all, all),
        (reads(), all, &[]),
        (State { moved: true, ..reads() }, &[1, 3], &[2, 4]),
        (State { moved: true, complete: true, verified: true, ..reads() }, &[], all),
        (State { moved: true, complete: true, ..state("new_only", 100.0, 3) }, &[], all),
    ];
    for (state, old, new) in cases {
        goes_on::<C>(state, old, new).await;
    }
}

#[tokio::test]
async fn from_every_phase_across_two_kinds() {
    every_phase_goes_on::<NewKind>().await;
}

#[tokio::test]
async fn from_every_phase_within_one_kind() {
    every_phase_goes_on::<SameKind>().await;
}
