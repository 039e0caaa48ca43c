//! What release 0.1.0 stored opens whole. `contents` says how the dump was made.

mod contents;

use std::time::Duration;

use typed_datastore::memory::Engine;
use typed_datastore::{Clock, Datastore, Error, Rpc, key};

use self::contents::*;
use crate::support::collect;

async fn opened() -> Datastore {
    let engine = Engine::new();
    engine.set_clock(Clock::stopped_at(start()));
    engine.raw(Rpc::Commit, include_bytes!("0.1.0.pb")).await.unwrap();
    Datastore::builder("test").in_memory(&engine).unwrap()
}

#[tokio::test]
async fn entities_and_their_indexes_open_before_and_after_a_reindex() {
    let (db, f) = (opened().await, Visit::fields());
    for _ in 0..2 {
        let all = collect(db.query::<Visit>().order(f.at().asc()).stream()).await;
        assert!(all.into_iter().map(|it| it.into_inner()).eq((0..6).map(visit)));
        let in_europe = db.query::<Visit>().filter(f.at().within("eu").ge(start()));
        assert_eq!(in_europe.count().await.unwrap(), 3);
        let tagged =
            db.query::<Visit>().filter(f.tags().contains("tag-1").and(f.status().is_open()));
        assert_eq!(tagged.count().await.unwrap(), 1);
        assert!(db.audit::<Visit>().await.unwrap().is_clean());
        db.reindex::<Visit>("adopt").await.unwrap();
    }
}

#[tokio::test]
async fn key_strings_and_page_tokens_open() {
    let db = opened().await;
    for text in ["kEhAKBVZpc2l0Ggd2aXNpdC0z", "agR0ZXN0chILEgVWaXNpdCIHdmlzaXQtMww"] {
        assert_eq!(db.parse_key::<Visit>(text).unwrap(), visit_key(3));
    }
    let token =
        "CioxODAwNjY1MTcyOGE3YzI0MCE1OWUxMGUzNzI1NjJlMGI4N2MzMWFmYmUQAtREDvH5IMcy".parse().unwrap();
    let by_time = db.query::<Visit>().order(Visit::fields().at().asc());
    assert_eq!(*by_time.page(1, Some(&token)).await.unwrap().items[0], visit(2));
}

#[tokio::test]
async fn counters_and_replicas_open() {
    let db = opened().await;
    let views = db.counter("views").unwrap();
    views.add(1).await.unwrap();
    assert_eq!(views.total().await.unwrap(), 42);
    let settings = db.replicated::<Settings>("site", 3).unwrap();
    assert_eq!(settings.get().await.unwrap(), Some(Settings { banner: "Welcome".into() }));
}

#[tokio::test(start_paused = true)]
async fn a_scan_a_sweep_and_a_migration_go_on() {
    let db = opened().await;
    let by_time = db.query::<Visit>().order(Visit::fields().at().asc());
    let summary = by_time.scan("export", async |_| Ok::<_, Error>(())).await.unwrap();
    assert_eq!((summary.rows, summary.resumed), (6, 2));

    db.clock().advance(Duration::from_secs(3600));
    assert_eq!(db.sweep::<Session>().await.unwrap().changed, 1);

    let orders = db.migration("renumber", Renumber).await.unwrap();
    orders.backfill().await.unwrap();
    assert!(orders.verify().await.unwrap().is_clean());
    for (key, items) in [(key!(Order, "before"), 1), (key!(Order, "during"), 2)] {
        assert_eq!(db.get(&key).await.unwrap().unwrap().items, items);
    }
}
