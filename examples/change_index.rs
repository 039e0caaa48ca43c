//! Takes a live kind from a plain index to a sharded one: `cargo run --example change_index`.
//!
//! An old and a new server write all the while, and after each step both count the rows by their index.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

use typed_datastore::memory::Engine;
use typed_datastore::{Datastore, Entity, Result};

#[derive(Entity)]
#[datastore(kind = "Visit")]
struct OldVisit {
    #[datastore(index(unsharded))]
    at: SystemTime,
}

#[derive(Entity)]
struct Visit {
    #[datastore(index(sharded = 16))]
    at: SystemTime,
}

struct Servers {
    old: Datastore,
    new: Datastore,
    written: AtomicU64,
}

impl Servers {
    async fn serve(&self, visits: u64) -> Result<()> {
        for _ in 0..visits {
            self.old.create(OldVisit { at: SystemTime::now() }).await?;
            self.new.create(Visit { at: SystemTime::now() }).await?;
            self.written.fetch_add(2, Relaxed);
        }
        Ok(())
    }

    async fn report(&self, step: &str) -> Result<()> {
        let start = SystemTime::UNIX_EPOCH;
        let by_old = self.old.query::<OldVisit>().filter(OldVisit::fields().at().gt(start));
        let by_new = self.new.query::<Visit>().filter(Visit::fields().at().gt(start));
        let written = self.written.load(Relaxed);
        println!("{step}: {written} written");
        println!("  the old server finds {}", by_old.count().await?);
        println!("  the new server finds {}", by_new.count().await?);
        for index in self.new.indexes::<Visit>().await? {
            println!("  {index}");
        }
        assert_eq!((by_old.count().await?, by_new.count().await?), (written, written));
        Ok(())
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let engine = Engine::new();
    let servers = Servers { old: engine.datastore(), new: engine.datastore(), written: 0.into() };
    servers.serve(500).await?;
    servers.report("Deployed").await?;

    let reindex = servers.new.reindex::<Visit>("shard-at").into_future();
    tokio::try_join!(reindex, servers.serve(100))?;
    servers.report("Reindexed").await?;

    // The old server is gone by now.
    let dropped = servers.new.drop_index::<Visit>("at").await?;
    println!("Dropped the plain index from {} entities", dropped.changed);
    for index in servers.new.indexes::<Visit>().await? {
        println!("  {index}");
    }
    Ok(())
}
