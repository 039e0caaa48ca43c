//! Compares `Counter` with the documented recipe: a transaction on a random shard for each add.
//!
//! `scripts/with-emulator legacy cargo bench --bench counter` runs it, and `--profile dev` added to
//! that runs it in a debug build. The other emulator's locks would flatter the counter.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tokio::task::JoinSet;
use typed_datastore::{Cost, Datastore, Entity, Key, Result};

const CLIENTS: usize = 8;
const CALLERS: usize = 100;
const SHARDS: usize = 16;
const WARM_UP: Duration = Duration::from_secs(10);
const MEASURED: Duration = Duration::from_secs(15);

#[derive(Entity)]
struct Shard {
    count: i64,
}

async fn by_recipe(db: Datastore) -> Result<()> {
    let key = Key::<Shard>::from_name(format!("shard-{}", fastrand::usize(..SHARDS)))?;
    db.transaction(async |tx| {
        let count = tx.get(&key).await?.map_or(0, |shard| shard.count);
        tx.put(&key, &Shard { count: count + 1 })
    })
    .await
}

async fn by_counter(db: Datastore) -> Result<()> {
    db.counter("views")?.with_shards(SHARDS)?.add(1).await
}

#[derive(Default)]
struct Outcomes {
    stored: AtomicU64,
    failed: AtomicU64,
}

/// Prints a line of the table, and returns the adds a second.
async fn measure<F>(host: &str, name: &str, add: fn(Datastore) -> F) -> Result<f64>
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    let (outcomes, mut callers) = (Arc::<Outcomes>::default(), JoinSet::new());
    let (project, mut clients) = (format!("bench-{}", fastrand::u32(..)), Vec::new());
    for _ in 0..CLIENTS {
        let builder = Datastore::builder(&project).emulator(host).without_hot_spot_watch();
        let (db, meter) = builder.connect().await?.metered();
        for _ in 0..CALLERS {
            let (db, outcomes) = (db.clone(), outcomes.clone());
            callers.spawn(async move {
                loop {
                    let outcome = add(db.clone()).await;
                    let count = if outcome.is_ok() { &outcomes.stored } else { &outcomes.failed };
                    count.fetch_add(1, Relaxed);
                }
            });
        }
        clients.push((db, meter));
    }
    let take = || {
        let mut cost = Cost::default();
        clients.iter().for_each(|(_, meter)| cost += meter.take());
        (outcomes.stored.swap(0, Relaxed) as f64, outcomes.failed.swap(0, Relaxed), cost)
    };
    tokio::time::sleep(WARM_UP).await;
    take();
    tokio::time::sleep(MEASURED).await;
    let (stored, failed, cost) = take();
    callers.shutdown().await;
    futures::future::join_all(clients.iter().map(|(db, _)| db.close())).await;

    let rate = stored / MEASURED.as_secs_f64();
    let [reads, writes, rpcs] = [cost.reads, cost.writes, cost.rpcs].map(|it| it as f64 / stored);
    println!("| {name} | {rate:.0} | {reads:.3} | {writes:.3} | {rpcs:.3} | {failed} |");
    Ok(rate)
}

#[tokio::main]
async fn main() -> Result<()> {
    let Ok(host) = std::env::var("DATASTORE_EMULATOR_HOST") else {
        println!("Skipped: run `scripts/with-emulator legacy cargo bench --bench counter`.");
        return Ok(());
    };
    let emulator = std::env::var("DATASTORE_EMULATOR_KIND").unwrap_or_else(|_| "unknown".into());
    let build = if cfg!(debug_assertions) { "debug" } else { "release" };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    println!(
        "{emulator} emulator, {build} build, {cores} cores; {CLIENTS} clients with {CALLERS} callers each, {SHARDS} shards; {MEASURED:?} after {WARM_UP:?} of warm-up\n"
    );
    println!("| | Adds a second | Reads per add | Writes per add | RPCs per add | Failed |");
    println!("|---|---|---|---|---|---|");
    // The recipe goes second, and so meets the warmer emulator.
    let counter = measure(&host, "`Counter`", by_counter).await?;
    let recipe = measure(&host, "A transaction for each add", by_recipe).await?;
    println!("\nThe counter makes {:.0} times as many adds a second.", counter / recipe);
    Ok(())
}
