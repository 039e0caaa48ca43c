//! A query means what it says in Rust.

mod draw;
mod enums;
mod lists;
mod oracle;
mod rows;

use typed_datastore::{
    Aggregate, Datastore, Entity, ErrorKind, Filter, Key, Projection, Property, Query, Root,
};

use crate::support::*;

fn key<T: Root>(id: i64) -> Key<T> {
    Key::from_id(id).unwrap()
}

/// Stores the values under the IDs 1, 2 and so on.
async fn store<T>(db: &Datastore, values: impl IntoIterator<Item = T>)
where
    T: Root,
{
    db.insert_all((1..).map(key::<T>).zip(values)).await.unwrap();
}

/// The IDs of the rows, on which a stream, pages of one, keys and a count must agree.
async fn ids<T: Entity>(query: Query<T>) -> Vec<i64> {
    let streamed: Vec<_> =
        collect(query.stream()).await.iter().map(|it| it.key().clone()).collect();
    let mut paged = Vec::new();
    let mut token = None;
    loop {
        let page = query.clone().keys().page(1, token.as_ref()).await.unwrap();
        paged.extend(page.items);
        token = page.next;
        if token.is_none() {
            break;
        }
    }
    assert_eq!(paged, streamed);
    assert_eq!(query.count().await.unwrap(), streamed.len() as u64);
    streamed.iter().map(|key| key.id().unwrap()).collect()
}

/// The IDs of the entities that pass, in ascending order.
async fn matching<T: Entity>(db: &Datastore, filter: Filter<T>) -> Vec<i64> {
    let mut ids = ids(db.query::<T>().filter(filter)).await;
    ids.sort_unstable();
    ids
}

/// The message with which a query is refused.
async fn refusal<T: Entity>(query: Query<T>) -> String {
    let error = query.first().await.err().expect("the query is refused");
    assert_eq!(error.kind(), ErrorKind::InvalidQuery, "{error}");
    assert!(error.property().is_some(), "{error}");
    error.to_string()
}
