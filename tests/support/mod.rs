//! What the tests share. The suite takes all of it, and the fault simulation only `history`.

mod backend;
mod durations;
pub mod history;
pub mod hosted;
pub mod mock;
pub mod proxy;
mod values;

use typed_datastore::{ErrorKind, QueryStream, Row};

pub use self::backend::*;
pub use self::durations::*;
pub use self::values::*;

pub async fn collect<R: Row>(mut stream: QueryStream<R>) -> Vec<R> {
    let mut rows = Vec::new();
    while let Some(row) = stream.try_next().await.unwrap() {
        rows.push(row);
    }
    rows
}

#[track_caller]
pub fn kind_of<T>(result: typed_datastore::Result<T>) -> ErrorKind {
    result.err().expect("the call fails").kind()
}
