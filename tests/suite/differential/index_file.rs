//! The legacy emulator judges the indexes that we ask for. `scripts/check-indexes` runs these
//! tests in turn, since the emulator must have its file before it starts.

use std::time::Duration;

use typed_datastore::memory::Engine;
use typed_datastore::{Datastore, ErrorKind, Indexes};

use super::case::{Case, Rows};
use super::data::{self, Brief};
use super::{cases, run};
use crate::support::{Backend, backend, db};

/// Those that send a query. A limit of zero or an empty range of a companion sends none.
async fn shapes(engine: &Engine) -> Vec<Case> {
    let (db, mut shapes) = (engine.datastore(), Vec::new());
    data::store(&db, false).await;
    for case in cases(300, true) {
        let before = engine.total_count();
        run(&case, &db).await.unwrap();
        shapes.extend((engine.total_count() > before).then_some(case));
    }
    shapes
}

async fn legacy() -> Datastore {
    assert_eq!(backend(), Backend::Legacy);
    let db = db().await;
    data::store(&db, false).await;
    db
}

#[tokio::test]
#[ignore = "run by scripts/check-indexes"]
async fn the_engine_writes_the_file() {
    let engine = Engine::new();
    shapes(&engine).await;
    engine.record_indexes(std::env::var("INDEX_FILE").unwrap()).unwrap();
    let minimal = engine.needed_indexes().minimal();
    std::fs::write(std::env::var("MINIMAL_INDEX_FILE").unwrap(), minimal.to_string()).unwrap();
    println!(
        "{} indexes serve the {} that are needed",
        minimal.len(),
        engine.needed_indexes().len()
    );
    assert!(engine.needed_indexes().to_string().contains("~shard~spread"));
    assert!(engine.needed_indexes().to_string().contains("~scope~text~spread"));
}

#[tokio::test]
#[ignore = "run by scripts/check-indexes"]
async fn with_the_file_every_query_runs() {
    let db = legacy().await;
    for case in shapes(&Engine::new()).await {
        run(&case, &db).await.unwrap_or_else(|error| panic!("{error}\n  in {case:?}"));
    }
}

#[tokio::test]
#[ignore = "run by scripts/check-indexes"]
async fn with_no_file_it_refuses_the_queries_that_we_say_need_one() {
    let (db, shapes, mut refused) = (legacy().await, shapes(&Engine::new()).await, 0);
    for case in &shapes {
        let ours = match case.rows {
            Rows::Entities => case.query(&db).indexes(),
            Rows::Keys => case.query(&db).keys().indexes(),
            Rows::Briefs => case.query(&db).project::<Brief>().indexes(),
        };
        let ours = ours.unwrap();
        let Err(error) = run(case, &db).await else {
            assert!(ours.is_empty(), "it needs none of {ours}\n  in {case:?}");
            continue;
        };
        assert_eq!(error.kind(), ErrorKind::MissingIndex, "{error}\n  in {case:?}");
        assert_eq!(error.missing_index(), Some(&ours), "{error}\n  in {case:?}");
        refused += 1;
    }
    println!("{refused} of {} queries need an index", shapes.len());
    assert!(refused > 50 && shapes.len() - refused > 25);
}

#[tokio::test]
#[ignore = "run by scripts/check-indexes"]
async fn its_own_file_covers_all_that_we_ask_for() {
    let (db, engine) = (legacy().await, Engine::new());
    for case in shapes(&engine).await {
        run(&case, &db).await.unwrap();
    }
    // The emulator writes in the background.
    let (path, mut extra) = (std::env::var("INDEX_FILE").unwrap(), engine.needed_indexes());
    for _ in 0..20 {
        let theirs = Indexes::from_yaml(std::fs::read(&path).unwrap()).unwrap_or_default();
        extra = extra.into_iter().filter(|index| !theirs.covers(index)).collect();
        if extra.is_empty() {
            return;
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
    panic!("it does not ask for {extra}");
}
