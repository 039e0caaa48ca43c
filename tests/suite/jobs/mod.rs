//! Bulk writes, scans, audits, reindexing and expiry.

mod audit;
mod bulk;
mod contention;
mod delete;
mod expiry;
mod layout;
mod runs;
mod scan;
mod simulation;
mod sweep;

use std::time::SystemTime;

use typed_datastore::jobs::{Progress, ProgressStream};
use typed_datastore::{Datastore, Entity, Key};

#[derive(Entity, Debug, Clone, PartialEq)]
struct Item {
    #[datastore(index)]
    number: i64,
    #[datastore(index)]
    odd: bool,
}

fn item(number: i64) -> (Key<Item>, Item) {
    (Key::from_name(format!("item-{number:06}")).unwrap(), Item { number, odd: number % 2 == 1 })
}

async fn fill(db: &Datastore, items: i64) {
    db.put_all((0..items).map(item)).await.unwrap();
}

async fn all_of(mut stream: ProgressStream) -> Vec<Progress> {
    let mut all = Vec::new();
    while let Some(progress) = stream.next().await {
        all.push(progress);
    }
    all
}

#[derive(Entity, Debug, Clone, PartialEq)]
struct Session {
    #[datastore(expires)]
    until: SystemTime,
}

/// The same kind, as code with fewer shards writes it.
#[derive(Entity, Debug, Clone, PartialEq)]
#[datastore(kind = "Session")]
struct NarrowSession {
    #[datastore(expires(sharded = 2))]
    until: SystemTime,
}

fn session(number: usize) -> Key<Session> {
    Key::from_name(format!("session-{number}")).unwrap()
}

/// How many sessions are stored, expired or not.
async fn stored_sessions(db: &Datastore) -> u64 {
    db.query::<Session>().including_expired().count().await.unwrap()
}
