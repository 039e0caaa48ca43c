//! Moves 100,000 orders from sequential IDs to scattered keys, while servers go on using them.
//!
//! It runs on the embedded engine. Pass a number to move that many instead.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use typed_datastore::jobs::{ConversionError, Job, Mapping, Migration, Phase, Scan};
use typed_datastore::{Datastore, Entity, Key};

type Result<T, E = Box<dyn std::error::Error + Send + Sync>> = std::result::Result<T, E>;

const SERVERS: usize = 4;
/// Operations a second from all servers. Above 500, a cohort would grow in steps of 5 minutes.
const PEAK: u32 = 400;

#[derive(Entity)]
#[datastore(kind = "Order")]
struct OldOrder {
    items: String,
}

#[derive(Entity)]
#[datastore(kind = "OrderV2")]
struct Order {
    items: i64,
}

/// Order 7 moves from the ID 7 to the name "7902699b-7".
struct Scatter;

impl Mapping for Scatter {
    type Old = OldOrder;
    type New = Order;

    fn new_key(&self, old: &Key<OldOrder>) -> Option<Key<Order>> {
        order_key(old.id()?).ok()
    }

    fn old_key(&self, new: &Key<Order>) -> Option<Key<OldOrder>> {
        let (_hash, number) = new.name()?.split_once('-')?;
        Key::from_id(number.parse().ok()?).ok()
    }

    fn to_new(&self, old: &OldOrder) -> Result<Order, ConversionError> {
        Ok(Order { items: old.items.parse()? })
    }

    fn to_old(&self, new: &Order, _: Option<&OldOrder>) -> Result<OldOrder, ConversionError> {
        Ok(OldOrder { items: new.items.to_string() })
    }
}

fn order_key(number: i64) -> typed_datastore::Result<Key<Order>> {
    Key::hashed(&number.to_string())
}

#[tokio::main]
async fn main() -> Result<()> {
    let count: i64 = std::env::args().nth(1).map_or(Ok(100_000), |count| count.parse())?;
    if count < 1 {
        return Err("there must be at least one order".into());
    }
    let db = Datastore::in_memory();
    let keys = (1..=count).map(Key::from_id).collect::<typed_datastore::Result<Vec<_>>>()?;
    db.put_all(keys.into_iter().map(|key| (key, OldOrder { items: "1".into() }))).await?;
    println!("{count} orders have sequential IDs");

    // Each server opens the migration for itself, and is never told of a phase change.
    let (stop, mut servers) = (Arc::new(AtomicBool::new(false)), Vec::new());
    for _ in 0..SERVERS {
        let orders = db.migration("scatter-orders", Scatter).await?;
        servers.push(tokio::spawn(serve(orders, count, stop.clone())));
    }

    let migration = db.migration("scatter-orders", Scatter).await?;
    for (phase, verb) in [(Phase::DualWrites, "copy"), (Phase::ParallelReads, "move")] {
        migration.enter(phase).await?;
        migration.grow_to(100, PEAK).await?;
        println!("{phase:?}");
        let summary = show(verb, migration.backfill()).await?;
        println!("  {verb}: {} by the backfill", summary.changed);
        let verification = show("verify", migration.verify()).await?;
        if !verification.is_clean() {
            return Err(format!("{verification:?}").into());
        }
        println!("  verify: clean, {} checked", verification.checked);
    }
    migration.enter(Phase::NewOnly).await?;

    stop.store(true, Relaxed);
    let mut added = 0;
    for server in servers {
        added += server.await??;
    }
    let (mut orders, mut items) = (db.query::<Order>().stream(), 0);
    while let Some(order) = orders.try_next().await? {
        items += order.items;
    }
    if items != count + added {
        return Err(format!("{items} items are stored, not {}", count + added).into());
    }
    println!("NewOnly, after a clean verify: none of {added} live writes was lost");
    Ok(())
}

/// Adds items to random orders until it is stopped, and returns how many.
async fn serve(orders: Migration<Scatter>, count: i64, stop: Arc<AtomicBool>) -> Result<i64> {
    let mut added = 0;
    while !stop.load(Relaxed) {
        let key = order_key(fastrand::i64(1..=count))?;
        let written = orders.update(&key, |order| order.items += 1).await?;
        added += 1;
        if orders.get(&key).await?.is_none_or(|read| read.items < written.items) {
            return Err(format!("a stale read of {key:?}").into());
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    Ok(added)
}

/// Runs a job behind a progress bar.
async fn show<O: 'static>(label: &'static str, job: Job<Scan<'static, O>>) -> Result<O> {
    let style = ProgressStyle::with_template("  {msg:6} {bar:40} {pos}/{len}, {eta} left")?;
    let (bar, mut progress) =
        (ProgressBar::new(0).with_style(style).with_message(label), job.progress());
    let draw = async {
        while let Some(now) = progress.next().await {
            bar.set_length(now.total.unwrap_or(now.done));
            bar.set_position(now.done);
        }
        bar.finish_and_clear();
    };
    Ok(tokio::join!(job.into_future(), draw).0?)
}
