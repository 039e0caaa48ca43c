//! What the client holds in memory while the backend is stalled.

use std::time::Duration;

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::runtime::{Builder, Runtime};
use tokio::time::{sleep, timeout};
use typed_datastore::memory::Engine;
use typed_datastore::{Datastore, Entity, Key, Result};

const BOUND: u64 = 64 << 20;

#[derive(Entity)]
struct Event {
    body: String,
}

fn stalled() -> (Runtime, Engine, Datastore) {
    let runtime = Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let engine = runtime.block_on(async { Engine::new() });
    let db = engine.stall().datastore();
    (runtime, engine, db)
}

async fn put(db: &Datastore, id: u64, event: &Event) -> Result<()> {
    db.put(&Key::from_id(id as i64)?, event).await.map(drop)
}

/// The producer keeps nothing, so all that is on the heap is the library's.
#[test]
fn a_million_puts_that_nobody_waits_for_stay_under_the_bound() {
    let ((runtime, engine, db), event) = (stalled(), Event { body: "x".repeat(1_000) });
    let heap = allocation_counter::measure(|| {
        runtime.block_on(async {
            for id in 1..=1_000_000 {
                assert!(put(&db, id, &event).now_or_never().is_none());
                if id % 100 == 0 {
                    tokio::task::yield_now().await;
                }
            }
        })
    });
    engine.resume();
    runtime.block_on(db.close());
    let stored = engine.usage().writes;
    println!("{stored} puts were let in, and took {} bytes at most", heap.bytes_max);
    assert!(heap.bytes_max < BOUND && stored > 10_000);
}

#[test]
fn reads_and_updates_that_nobody_waits_for_are_forgotten() {
    let (runtime, _engine, db) = stalled();
    let heap = allocation_counter::measure(|| {
        runtime.block_on(async {
            for id in 1..=100_000 {
                let key = Key::<Event>::from_id(id).unwrap();
                assert!(db.get(&key).now_or_never().is_none());
                assert!(db.update(&key, |_| {}).now_or_never().is_none());
            }
        })
    });
    assert!(heap.bytes_max < BOUND / 8, "{}", heap.bytes_max);
}

#[test]
fn a_bulk_write_of_large_entities_is_bounded_in_bytes() {
    let (runtime, _engine, db) = stalled();
    let event = |id| (Key::from_id(id).unwrap(), Event { body: "x".repeat(100_000) });
    let heap = allocation_counter::measure(|| {
        let job = db.bulk_write((1..20_000).map(event)).into_future();
        assert!(runtime.block_on(async { timeout(Duration::from_secs(5), job).await }).is_err());
    });
    println!("a bulk write of 100 KB entities took {} bytes at most", heap.bytes_max);
    assert!((BOUND..2 * BOUND).contains(&heap.bytes_max));
}

/// Here each caller also has its place in line, whose size does not depend on the entity's.
#[test]
fn puts_that_wait_hold_no_copy_and_all_end_on_recovery() {
    const PLACE_IN_LINE: u64 = 512;
    let (puts, size) =
        (crate::setting("BACKLOG_PUTS", 8_000), crate::setting("BACKLOG_BYTES", 32_000));
    let ((runtime, engine, db), event) = (stalled(), Event { body: "x".repeat(size as usize) });
    let mut calls: FuturesUnordered<_> = (1..=puts).map(|id| put(&db, id, &event)).collect();
    let heap = allocation_counter::measure(|| {
        let first = runtime.block_on(async { timeout(Duration::from_secs(5), calls.next()).await });
        assert!(first.is_err(), "the backend is stalled");
    });
    println!("{puts} waiting puts of {size} bytes took {} bytes at most", heap.bytes_max);
    assert!(heap.bytes_max < BOUND.max(BOUND / 2 + puts * PLACE_IN_LINE));
    engine.resume();
    runtime.block_on(async {
        calls.for_each(async |stored| stored.unwrap()).await;
        sleep(Duration::from_secs(1)).await;
    });
    assert_eq!(engine.usage().writes, puts);
}
