//! Bulk writes, scans, audits, reindexing and expiry.

mod scan;

use std::time::Duration;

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

const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}
