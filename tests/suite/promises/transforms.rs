//! Changes that the service makes in place.

use std::time::{SystemTime, UNIX_EPOCH};

use typed_datastore::key;

use super::*;

#[derive(Entity, Debug, Clone, PartialEq)]
struct Post {
    #[datastore(index)]
    likes: i64,
    #[datastore(unindexed, rename = "top `score`")]
    best: f64,
    #[datastore(unindexed)]
    worst: i64,
    #[datastore(unindexed)]
    tags: Vec<String>,
    #[datastore(unindexed)]
    seen: SystemTime,
}

fn post() -> Post {
    Post { likes: 1, best: 1.5, worst: 5, tags: vec!["a".into(), "b".into()], seen: UNIX_EPOCH }
}

#[tokio::test]
async fn each_transform_changes_its_field_and_nothing_else() {
    let (fixture, key, f) = (Fixture::new().await, key!(Post, "a"), Post::fields());
    let db = &fixture.db;
    db.put(&key, &post()).await.unwrap();
    let mut stored = fixture.get_raw(&key).await;
    stored.insert("other".into(), text("kept"));
    fixture.put_raw(&key, stored.iter().map(|(name, it)| (name.as_str(), it.clone()))).await;

    let transforms = [
        f.likes().increment(2),
        f.best().raise_to(2.5),
        f.worst().lower_to(9),
        f.tags().add_missing(["b", "c"]),
        f.tags().remove_all(["a"]),
        f.seen().set_to_server_time(),
    ];
    let version = db.transform(&key, transforms).await.unwrap();
    let found = db.query::<Post>().filter(f.likes().eq(3)).first().await.unwrap().unwrap();
    let tags = vec!["b".into(), "c".into()];
    assert_eq!(*found, Post { likes: 3, best: 2.5, worst: 5, tags, seen: found.seen });
    assert!(found.seen > UNIX_EPOCH && found.version() == version);
    assert_eq!(fixture.get_raw(&key).await["other"], text("kept"));
}

#[tokio::test]
async fn concurrent_increments_all_count_and_a_missing_entity_stays_missing() {
    let (db, here, missing) = (db().await, key!(Post, "a"), key!(Post, "b"));
    db.put(&here, &post()).await.unwrap();
    let like = |key| db.transform(key, [Post::fields().likes().increment(1)]);
    let (liked, refused) = tokio::join!(join_all((0..20).map(|_| like(&here))), like(&missing));
    assert!(liked.iter().all(Result::is_ok));
    assert_eq!(kind_of(refused), ErrorKind::NotFound);
    assert_eq!(db.get(&here).await.unwrap().unwrap().likes, 21);
    assert_eq!(db.get(&missing).await.unwrap(), None);
}

#[tokio::test]
async fn in_a_transaction_a_transform_follows_a_put_and_cannot_be_read_back() {
    let (db, key) = (db().await, key!(Post, "a"));
    let transaction = db.transaction(async |tx| {
        tx.put(&key, &post())?;
        tx.transform(&key, [Post::fields().likes().increment(4)])?;
        Ok::<_, Error>(kind_of(tx.get(&key).await))
    });
    assert_eq!(transaction.await.unwrap(), ErrorKind::Misuse);
    assert_eq!(*db.get(&key).await.unwrap().unwrap(), Post { likes: 5, ..post() });
}

#[tokio::test]
async fn a_transform_never_drops_an_index_that_the_model_does_not_speak_of() {
    #[derive(Entity)]
    #[datastore(kind = "Post")]
    struct Unsaid {
        likes: i64,
    }
    let (db, key) = (db().await, key!(Post, "a"));
    db.put(&key, &post()).await.unwrap();
    let like = Unsaid::fields().likes().increment(1);
    assert_eq!(kind_of(db.transform(&key.cast().unwrap(), [like]).await), ErrorKind::Misuse);
    assert_eq!(db.query().filter(Post::fields().likes().eq(1)).count().await.unwrap(), 1);
}
