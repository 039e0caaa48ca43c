//! Unique values keep one owner, and are blocked by nothing else.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::future::join_all;
use typed_datastore::{Error, Kind, Result};

use super::*;
use crate::support::{collect, db, embedded};

texts!(plain: "Old" #[datastore(unique)] email: String
    => "New" #[datastore(unique)] email: String, String::clone, String::clone);
texts!(renamed: "Old" #[datastore(unique)] email: String
    => "New" #[datastore(unique)] mail: String, str::to_uppercase, str::to_lowercase);
texts!(rekeyed: "One" #[datastore(unique)] email: String
    => "One" #[datastore(unique)] email: String, String::clone, String::clone);
texts!(converted: "One" #[datastore(unique)] email: String
    => "One" #[datastore(unique)] email: String, str::to_uppercase, str::to_lowercase);
texts!(folded: "One" #[datastore(unique(ignore_case))] email: String
    => "One" #[datastore(unique(ignore_case))] email: String, str::to_uppercase, str::to_lowercase);

const UNFINISHED: [Phase; 3] = [Phase::OldOnly, Phase::DualWrites, Phase::ParallelReads];

fn is_taken<T>(result: &Result<T>) -> bool {
    let is_taken = |it: &Error| it.kind() == ErrorKind::AlreadyExists && it.property().is_some();
    result.as_ref().is_err_and(is_taken)
}

async fn markers(db: &Datastore) -> usize {
    collect(db.records(&Kind::new("TypedDatastoreUnique").unwrap()).keys().stream()).await.len()
}

/// Goes on to `phase` from the one before, and leaves its backfill undone.
async fn advance<M: Mapping>(migration: &Migration<M>, phase: Phase) {
    if phase != Phase::OldOnly {
        fill(migration).await;
        enter(migration, phase).await;
    }
}

async fn keeps_one_owner<T: Texts>() {
    let db = db().await;
    // The conversion leaves the last as it is.
    let migration = T::start(&db, &["ada", "bob", "3"]).await;
    for phase in UNFINISHED {
        advance(&migration, phase).await;
        for text in ["ada", "bob", "3"] {
            let result = migration.insert(&T::key(9), T::value(text)).await;
            assert!(is_taken(&result), "{text} under {phase:?}: {result:?}");
            assert_eq!(result.unwrap_err().key(), Some(&T::key(9).untyped()));
        }
        for text in ["1", "eve", "ada"] {
            migration.put(&T::key(1), &T::value(text)).await.unwrap();
            assert!(is_taken(&migration.put(&T::key(2), &T::value(text)).await));
        }
    }
    migration.run_to(Phase::NewOnly, QUIET).await.unwrap();
    assert_eq!(markers(&db).await, 3);
}

#[tokio::test]
async fn a_value_has_one_owner_in_every_phase_however_it_is_converted() {
    keeps_one_owner::<renamed::Map>().await;
    keeps_one_owner::<converted::Map>().await;
    keeps_one_owner::<folded::Map>().await;
}

#[tokio::test]
async fn two_values_that_convert_to_one_stop_the_backfill_of_the_copies() {
    for texts in [["ada", "Ada"], ["ADA", "ada"]] {
        let migration = converted::Map::start(&db().await, &texts).await;
        enter(&migration, Phase::DualWrites).await;
        let [error] = &incomplete(migration.backfill().await).errors[..] else { panic!() };
        assert_eq!(error.property(), Some("email"));
    }
}

#[tokio::test]
async fn a_backfill_gives_a_copy_the_value_that_its_original_held_for_it() {
    use converted::Map;
    let db = db().await;
    let migration = Map::start(&db, &["ADA"]).await;
    advance(&migration, Phase::DualWrites).await;
    fill(&migration).await;
    db.put(&Map::id(1), &Map::old("ada")).await.unwrap();
    assert!(!migration.verify().await.unwrap().is_clean());
    advance(&migration, Phase::ParallelReads).await;
    assert!(is_taken(&migration.insert(&Map::key(9), Map::value("ada")).await));
}

#[tokio::test(start_paused = true)]
async fn a_taken_value_is_refused_although_the_next_write_replaces_it() {
    use plain::Map;
    let (engine, db) = embedded();
    engine.set_latency(Duration::from_millis(5));
    let (migration, hot) = (Map::start(&db, &["hot", "taken"]).await, Map::key(1));
    for phase in UNFINISHED {
        advance(&migration, phase).await;
        migration.put(&hot, &Map::value("hot")).await.unwrap();
        let update = |at| {
            migration.update(&hot, move |it| {
                it.count += 1;
                if let Some(email) = [(5, "taken"), (6, "free")].iter().find(|it| it.0 == at) {
                    it.email = email.1.into();
                }
            })
        };
        let results = join_all((0..24).map(update)).await;
        assert!(is_taken(&results[5]), "{phase:?}");
        assert_eq!(results.iter().flatten().count(), 23);
        assert_eq!(migration.get(&hot).await.unwrap().unwrap().count, 23);

        let taken = Map::value("taken");
        let (put, deleted) =
            tokio::join!(biased; migration.put(&hot, &taken), migration.delete(&hot));
        assert!(is_taken(&put) && deleted.is_ok(), "{phase:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn refused_writes_in_a_crowd_take_at_most_three_times_the_rpcs_of_plain_ones() {
    use plain::Map;
    let (engine, db) = embedded();
    engine.set_latency(Duration::from_millis(10));
    let migration = Map::start(&db, &["taken"]).await;
    let plain = db.namespace("plain").unwrap();
    plain.put(&Map::key(1), &Map::value("taken")).await.unwrap();
    for (round, phase) in (1..).zip(UNFINISHED) {
        advance(&migration, phase).await;
        // Every tenth wants a value that is taken, and then one that only the first of them gets.
        for (first, wanted, refused) in [(0, "taken".into(), 30), (500, format!("{round}"), 29)] {
            let row = |id: i64| {
                let text = if id % 10 == 7 { wanted.clone() } else { format!("user {id}") };
                (Map::key(id), Map::value(&text))
            };
            let rows = Vec::from_iter((0..300).map(|at| row(1000 * round + first + at)));
            let before = engine.total_count();
            let results = join_all(rows.iter().map(|(key, value)| migration.put(key, value))).await;
            let between = engine.total_count();
            join_all(rows.iter().map(|(key, value)| plain.put(key, value))).await;
            let (rpcs, plain_rpcs) = (between - before, engine.total_count() - between);
            println!("{phase:?}, {wanted}: {rpcs} against {plain_rpcs}");
            assert!(rpcs <= 3 * plain_rpcs);

            assert_eq!(results.iter().filter(|it| is_taken(it)).count(), refused);
            let stored = migration.get_all(rows.iter().map(|(key, _)| key)).await.unwrap();
            assert!(results.iter().zip(stored).all(|(put, it)| put.is_ok() == it.is_some()));
        }
    }
}

async fn stale_copies_block_nothing<T: Texts>() {
    for phase in [Phase::DualWrites, Phase::ParallelReads] {
        let db = db().await;
        let migration = T::start(&db, &["ada", "bob", "eve"]).await;
        migration.run_to(Phase::DualWrites, QUIET).await.unwrap();
        enter(&migration, phase).await;
        db.delete_all([T::id(1), T::id(2)]).await.unwrap();
        db.put(&T::id(3), &T::old("ivy")).await.unwrap();

        migration.insert(&T::key(7), T::value("ada")).await.unwrap();
        migration.insert(&T::key(8), T::value("eve")).await.unwrap();
        let key = T::key(9);
        db.transaction(async |tx| migration.insert_in(tx, &key, T::value("bob")).await)
            .await
            .unwrap();
        assert!(is_taken(&migration.insert(&T::key(6), T::value("ivy")).await));
        migration.run_to(Phase::NewOnly, QUIET).await.unwrap();
        assert_eq!((db.query::<T::New>().count().await.unwrap(), markers(&db).await), (4, 4));
    }
}

#[tokio::test]
async fn the_copy_of_what_other_code_has_deleted_or_changed_blocks_no_value() {
    stale_copies_block_nothing::<plain::Map>().await;
    stale_copies_block_nothing::<converted::Map>().await;
}

#[tokio::test]
async fn a_copy_that_a_rollback_left_blocks_no_value() {
    use converted::Map;
    let db = db().await;
    let migration = Map::start(&db, &["ada"]).await;
    migration.run_to(Phase::DualWrites, QUIET).await.unwrap();
    migration.roll_back().await.unwrap();
    migration.delete(&Map::key(1)).await.unwrap();
    migration.insert(&Map::key(2), Map::value("ada")).await.unwrap();
    migration.backfill().await.unwrap();
    assert_eq!(markers(&db).await, 1);
}

#[tokio::test]
async fn a_backfill_mends_the_copies_of_values_that_other_code_has_swapped() {
    use plain::Map;
    let (_engine, db) = embedded();
    let migration = Map::start(&db, &["ada", "bob"]).await;
    migration.run_to(Phase::DualWrites, QUIET).await.unwrap();
    let swap = db.writes();
    swap.put(&Map::id(1), &Map::old("bob")).unwrap();
    swap.put(&Map::id(2), &Map::old("ada")).unwrap();
    db.commit(swap).await.unwrap();
    migration.backfill().batch_size(1).parallel(1).await.unwrap();
    assert!(migration.verify().await.unwrap().is_clean());
}

async fn deletes_free_markers<T: Texts>() {
    for last in UNFINISHED {
        let db = db().await;
        let migration = T::start(&db, &["ada", "bob", "eve", "ivy"]).await;
        for phase in UNFINISHED.into_iter().filter(|phase| *phase <= last) {
            advance(&migration, phase).await;
        }
        migration.update(&T::key(1), |it| *T::count(it) += 1).await.unwrap();
        migration.delete(&T::key(1)).await.unwrap();
        db.transaction(async |tx| migration.delete_in(tx, &T::key(2)).await).await.unwrap();
        db.delete(&T::id(3)).await.unwrap();
        migration.backfill().await.unwrap();
        migration.query(|old| old, |new| new).delete("all").await.unwrap();
        assert_eq!(markers(&db).await, 0, "{last:?}");
    }
}

#[tokio::test]
async fn deletes_leave_no_marker_behind() {
    deletes_free_markers::<plain::Map>().await;
    deletes_free_markers::<rekeyed::Map>().await;
}

#[tokio::test]
async fn a_transaction_of_a_spawned_task_swaps_two_values() {
    use converted::Map;
    let db = db().await;
    let migration = Map::start(&db, &["ada", "bob"]).await;
    for (phase, texts) in
        UNFINISHED.into_iter().zip([["bob", "ada"], ["ada", "bob"], ["bob", "ada"]])
    {
        advance(&migration, phase).await;
        let (db, writer) = (db.clone(), migration.clone());
        let swap = async move {
            db.transaction(async |tx| {
                writer.put_in(tx, &Map::key(1), &Map::value(texts[0])).await?;
                writer.put_in(tx, &Map::key(2), &Map::value(texts[1])).await
            })
            .await
        };
        tokio::spawn(swap).await.unwrap().unwrap();
        let first = migration.get(&Map::key(1)).await.unwrap().unwrap();
        assert_eq!(first.email, texts[0].to_uppercase());
    }
}

/// Crowds on two servers race for a few values while the migration runs.
async fn race<T: Texts>(seed: u64) {
    let (engine, db) = embedded();
    engine.set_latency(Duration::from_millis(5));
    let servers = [T::start(&db, &["a", "b", "c", "d"]).await, T::start(&db, &[]).await];
    let keys = Vec::from_iter((1..=4).map(T::key));
    let texts = ["a", "b", "c", "d", "e", "f", "7"];
    let mut random = fastrand::Rng::with_seed(seed);
    let mut held = [0, 1, 2, 3];
    let traffic = async {
        while servers[0].status().await.unwrap().phase != Phase::NewOnly {
            // The count tells which text was stored.
            let wanted = [(); 4].map(|()| random.usize(..texts.len()));
            let values = wanted.map(|at| {
                let mut value = T::value(texts[at]);
                *T::count(&mut value) = at as i64 + 1;
                value
            });
            let puts = (0..4).map(|at| servers[random.usize(..2)].put(&keys[at], &values[at]));
            for (at, result) in join_all(puts).await.into_iter().enumerate() {
                assert!(result.is_ok() || is_taken(&result), "seed {seed}: {result:?}");
                held[at] = if result.is_ok() { wanted[at] } else { held[at] };
            }
            let stored = servers[1].get_all(&keys).await.unwrap().into_iter().flatten();
            let stored = (0..).zip(stored).map(|(at, mut it)| match *T::count(&mut it) {
                0 => at,
                count => count as usize - 1,
            });
            assert_eq!(Vec::from_iter(stored), held, "seed {seed}");
            assert_eq!(BTreeSet::from(held).len(), 4, "seed {seed}: {held:?}");
        }
    };
    tokio::join!(traffic, async { servers[0].run_to(Phase::NewOnly, QUIET).await.unwrap() });
    // A put that raced another may have left a marker behind, which must block nothing.
    for (at, text) in texts.into_iter().enumerate() {
        let result = servers[0].put(&T::key(9), &T::value(text)).await;
        assert_eq!(is_taken(&result), held.contains(&at), "seed {seed}, {text}: {result:?}");
        assert_eq!(result.is_ok(), !held.contains(&at), "seed {seed}, {text}: {result:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn racing_writes_never_share_a_value_while_it_runs() {
    for seed in 0..3 {
        race::<renamed::Map>(seed).await;
        race::<converted::Map>(seed).await;
    }
}
