//! Any text as a page token, and any content in a token that passes the check.

#![no_main]

use std::sync::LazyLock;

use tokio::runtime::{Builder, Runtime};
use typed_datastore::{Datastore, Entity, ErrorKind, Key, PageToken, Query};

#[derive(Entity)]
struct Row {
    #[datastore(index)]
    plain: i64,
    #[datastore(index(sharded = 2))]
    sharded: i64,
}

/// One query for each kind of position: a cursor, a cursor for each part, and a sharded one.
static QUERIES: LazyLock<(Runtime, [Query<Row>; 3])> = LazyLock::new(|| {
    let runtime = Builder::new_current_thread().enable_time().build().unwrap();
    let (db, f) = (Datastore::in_memory(), Row::fields());
    for id in 1..=4 {
        let row = Row { plain: id, sharded: id };
        runtime.block_on(db.put(&Key::from_id(id).unwrap(), &row)).unwrap();
    }
    let queries = [
        db.query().order(f.plain().asc()).limit(3),
        db.query().filter(f.plain().is_in(0..31_i64)),
        db.query().order(f.sharded().desc()),
    ];
    (runtime, queries)
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (runtime, queries) = &*QUERIES;
    let Some((choice, bytes)) = bytes.split_first() else { return };
    let query = &queries[usize::from(*choice) % queries.len()];
    let parsed = String::from_utf8_lossy(bytes).parse::<PageToken>().ok();
    for token in parsed.into_iter().chain([query.forge_token(bytes).unwrap()]) {
        match runtime.block_on(query.page(2, Some(&token))) {
            Ok(page) => assert!(page.items.len() <= 2),
            Err(error) => assert_eq!(error.kind(), ErrorKind::InvalidPageToken, "{error:?}"),
        }
    }
});
