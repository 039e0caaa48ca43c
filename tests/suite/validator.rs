//! The engine refuses the writes that Google's validator refuses, and no others.

use typed_datastore::{
    Code, Entity, ErrorKind, Indexing, KeyId, Kind, Property, Value, Version, key,
};

use crate::promises::{account, balance, key};
use crate::support::*;

#[tokio::test]
async fn a_version_that_was_never_stored_is_a_conflict() {
    let db = db().await;
    let stored = db.put(&key(0), &account(0)).await.unwrap();
    let next = stored.to_string().parse::<i64>().unwrap() + 1;
    for number in [next, next + 1_000_000_000, i64::MAX, 0] {
        let version: Version = number.to_string().parse().unwrap();
        for key in [key(0), key(1)] {
            assert_eq!(kind_of(db.put_if(&key, &account(1), version).await), ErrorKind::Conflict);
            assert_eq!(kind_of(db.delete_if(&key, version).await), ErrorKind::Conflict);
        }
    }
    assert_eq!(balance(&db, 0).await, Some(0));

    let error = db.delete_if(&key(0), next.to_string().parse().unwrap()).await.unwrap_err();
    assert_eq!(error.status().unwrap().code, Code::InvalidArgument);
}

#[tokio::test]
async fn long_text_and_compressed_blobs_cannot_be_indexed() {
    let fixture = Fixture::new().await;
    let key = Kind::new("Note").unwrap().key(KeyId::random());
    let bytes = || value(ValueType::BlobValue(vec![1]));
    for (value, is_valid) in [
        (meaning(15, unindexed(text("a"))), true),
        (meaning(22, unindexed(bytes())), true),
        (meaning(15, text("a")), false),
        (meaning(22, bytes()), false),
        (array([meaning(15, text("a"))]), false),
        (unindexed(entity([("inner", meaning(22, bytes()))])), false),
        (meaning(15, unindexed(int(1))), false),
        (meaning(22, unindexed(text("a"))), false),
    ] {
        let stored = fixture.try_put_raw(&key, [("p", value.clone())]).await;
        assert_eq!(stored.is_ok(), is_valid, "{value:?}: {stored:?}");
    }
}

#[derive(Entity, Debug)]
struct Note {
    #[datastore(index)]
    text: String,
    #[datastore(index)]
    tags: Vec<String>,
}

#[tokio::test]
async fn long_text_that_gains_an_index_is_written_as_plain_text() {
    let fixture = Fixture::new().await;
    let (db, key) = (&fixture.db, key!(Note, 1));
    let long = || meaning(15, unindexed(text("a")));
    let store = || fixture.put_raw(&key, [("text", long()), ("tags", array([long()]))]);
    let by_text = db.query::<Note>().filter(Note::fields().text().eq("a"));

    store().await;
    db.update(&key, |note| note.tags.push("b".into())).await.unwrap();

    store().await;
    db.repair(&mut db.get(&key).await.unwrap().unwrap()).await.unwrap();
    assert_eq!(by_text.count().await.unwrap(), 1);

    store().await;
    let mut record = db.get(&key.untyped()).await.unwrap().unwrap();
    record.set_with("text", Value::from("a"), Indexing::Indexed).unwrap();
    db.save(&mut record).await.unwrap();
    assert_eq!(by_text.count().await.unwrap(), 1);
}

#[derive(Entity, Debug, PartialEq)]
struct Tree {
    branches: Vec<Branch>,
}

#[derive(Property, Debug, PartialEq)]
struct Branch {
    branches: Vec<Branch>,
}

#[tokio::test]
async fn lists_count_toward_the_depth_of_nesting() {
    let db = db().await;
    let key = key!(Tree, 1);
    // Each level is a list and a struct. The innermost list is empty, and so does not count.
    let tree = |levels| Tree {
        branches: (0..levels).fold(Vec::new(), |branches, _| vec![Branch { branches }]),
    };
    db.put(&key, &tree(10)).await.unwrap();
    assert_eq!(*db.get(&key).await.unwrap().unwrap(), tree(10));
    // The legacy emulator does not count lists, and Google's documentation names only structs.
    for levels in [11, 16] {
        let refusal = db.put(&key, &tree(levels)).await.err().map(|error| error.kind());
        assert_eq!(refusal, (backend() != Backend::Legacy).then_some(ErrorKind::Rejected));
    }
    // No backend could parse this, so it must not be sent along with other callers' writes.
    assert_eq!(kind_of(db.put(&key, &tree(20)).await), ErrorKind::InvalidValue);
}
