//! Models that change under traffic.

mod indexes;
mod leases;
mod renames;
mod shapes;
mod simulation;
mod types;

use typed_datastore::{Entity, Key, KeyId, Query, Root};

use crate::support::collect;

fn key<T: Root>(id: i64) -> Key<T> {
    Key::new(KeyId::from_name(format!("item-{id}")).unwrap())
}

/// The numbers of the rows that it returns, in its order. Its count must agree.
async fn ids<T: Entity>(query: Query<T>) -> Vec<i64> {
    let rows = collect(query.stream()).await;
    assert_eq!(query.count().await.unwrap(), rows.len() as u64);
    rows.iter().map(|row| id_of(row.key())).collect()
}

fn id_of<T>(key: &Key<T>) -> i64 {
    key.name().unwrap().trim_start_matches("item-").parse().unwrap()
}
