//! Reads and writes by key.

use typed_datastore::{
    Datastore, Entity, Error, ErrorKind, Key, KeyId, Rpc, Version, WriteStatus, key,
};

use crate::support::*;

#[derive(Entity, Debug, Clone, PartialEq)]
struct Note {
    #[datastore(index)]
    n: i64,
}

#[derive(Entity, Debug, Clone, PartialEq)]
#[datastore(parent = Note)]
struct Reply {
    text: String,
}

fn keys(count: usize) -> Vec<Key<Note>> {
    (0..count).map(|n| Key::hashed(&n.to_string()).unwrap()).collect()
}

async fn n_of(db: &Datastore, key: &Key<Note>) -> Option<i64> {
    db.get(key).await.unwrap().map(|note| note.n)
}

#[tokio::test]
async fn create_gives_each_value_its_own_scattered_id() {
    let db = db().await;
    let one = db.create(Note { n: -1 }).await.unwrap();
    let many = db.create_all((0..600).map(|n| Note { n })).await.unwrap();
    assert_eq!(db.get(one.key()).await.unwrap().unwrap(), one);
    let found = db.get_all(many.iter().map(|note| note.key())).await.unwrap();
    assert_eq!(found.into_iter().flatten().collect::<Vec<_>>(), many);
    assert!(many.iter().map(|note| note.n).eq(0..600));

    let reply = db.create_child(one.key(), Reply { text: "hi".into() }).await.unwrap();
    assert_eq!(reply.key().parent().as_ref(), Some(one.key()));
    assert_eq!(db.get(reply.key()).await.unwrap().unwrap().text, "hi");
}

#[tokio::test]
async fn insert_never_overwrites_and_put_does() {
    let (db, key) = (db().await, key!(Note, "a"));
    db.insert(&key, Note { n: 1 }).await.unwrap();
    let error = db.insert(&key, Note { n: 2 }).await.unwrap_err();
    assert_eq!((error.kind(), error.key()), (ErrorKind::AlreadyExists, Some(&key.untyped())));
    assert_eq!(n_of(&db, &key).await, Some(1));
    let version = db.put(&key, &Note { n: 3 }).await.unwrap();
    let found = db.get(&key).await.unwrap().unwrap();
    assert_eq!((found.n, found.version()), (3, version));
    db.delete(&key).await.unwrap();
    db.delete(&key).await.unwrap();
    assert_eq!(n_of(&db, &key).await, None);
}

#[tokio::test]
async fn save_refuses_a_copy_that_was_changed_or_deleted_since() {
    let (db, key) = (db().await, key!(Note, "a"));
    let mut fresh = db.insert(&key, Note { n: 0 }).await.unwrap();
    let mut stale = fresh.clone();
    for n in [1, 2] {
        fresh.n = n;
        db.save(&mut fresh).await.unwrap();
    }
    stale.n = 9;
    assert_eq!(kind_of(db.save(&mut stale).await), ErrorKind::Conflict);
    assert_eq!(db.get(&key).await.unwrap().unwrap(), fresh);
    db.delete(&key).await.unwrap();
    assert_eq!(kind_of(db.save(&mut fresh).await), ErrorKind::Conflict);
    assert_eq!(n_of(&db, &key).await, None);
}

#[tokio::test]
async fn writes_can_depend_on_a_version() {
    let (db, key) = (db().await, key!(Note, "a"));
    let first = db.put(&key, &Note { n: 1 }).await.unwrap();
    let etag: Version = first.to_string().parse().unwrap();
    let second = db.put_if(&key, &Note { n: 2 }, etag).await.unwrap();
    assert_eq!(kind_of(db.put_if(&key, &Note { n: 3 }, first).await), ErrorKind::Conflict);
    assert_eq!(kind_of(db.update_if(&key, first, |note| note.n = 3).await), ErrorKind::Conflict);
    assert_eq!(kind_of(db.delete_if(&key, first).await), ErrorKind::Conflict);
    let third = db.update_if(&key, second, |note| note.n += 5).await.unwrap();
    assert_eq!(n_of(&db, &key).await, Some(7));
    db.delete_if(&key, third.version()).await.unwrap();
    // The service would read version zero as "must be absent", which this entity now is.
    assert_eq!(
        kind_of(db.put_if(&key, &Note { n: 4 }, Version::default()).await),
        ErrorKind::Conflict
    );
    assert_eq!(n_of(&db, &key).await, None);
}

#[tokio::test]
async fn update_never_brings_back_and_skips_a_write_of_nothing() {
    let ((db, meter), key) = (db().await.metered(), key!(Note, "a"));
    assert_eq!(kind_of(db.update(&key, |note| note.n = 1).await), ErrorKind::NotFound);
    db.put(&key, &Note { n: 1 }).await.unwrap();
    meter.take();
    db.update(&key, |note| note.n = 1).await.unwrap();
    assert_eq!((meter.cost().rpcs, meter.cost().writes), (1, 0));

    let refusal = db.try_update(&key, |note| {
        note.n = 5;
        Err(Error::new(ErrorKind::Misuse, "no"))
    });
    assert_eq!(kind_of(refusal.await), ErrorKind::Misuse);
    assert_eq!(n_of(&db, &key).await, Some(1));
}

#[tokio::test]
async fn racing_first_writers_agree() {
    let (fixture, key) = (Fixture::new().await, key!(Note, "a"));
    let other = fixture.client(|it| it).await;
    let (a, b) = tokio::join!(
        fixture.db.get_or_insert(&key, || Note { n: 1 }),
        other.get_or_insert(&key, || Note { n: 2 })
    );
    assert_eq!(a.unwrap(), b.unwrap());

    let key = key!(Note, "b");
    let add = async |db: &Datastore| {
        db.update_or_insert(&key, || Note { n: 10 }, |note| note.n += 1).await.unwrap()
    };
    tokio::join!(add(&fixture.db), add(&other), add(&other));
    assert_eq!(n_of(&other, &key).await, Some(13));
}

#[tokio::test]
async fn bulk_calls_take_any_length_and_keep_the_callers_order() {
    let (db, keys) = (db().await, keys(2300));
    db.put_all(keys.iter().zip(0..).filter(|(_, n)| n % 3 != 1).map(|(key, n)| (key, Note { n })))
        .await
        .unwrap();
    let found = db.get_all(keys.iter().chain(&keys[..2])).await.unwrap();
    let wanted = (0..2300).chain(0..2).map(|n| (n % 3 != 1).then_some(n));
    assert!(found.iter().map(|note| note.as_ref().map(|note| note.n)).eq(wanted));

    let mut notes: Vec<_> = found.into_iter().take(900).flatten().collect();
    notes.iter_mut().for_each(|note| note.n = -1);
    db.save_all(&mut notes).await.unwrap();
    let updated =
        db.update_all(notes.iter().map(|note| note.key()), |note| note.n -= 1).await.unwrap();
    assert!(updated.len() == 600 && updated.iter().all(|note| note.n == -2));

    db.delete_all(&keys).await.unwrap();
    assert!(db.get_all(&keys).await.unwrap().iter().all(Option::is_none));
}

#[tokio::test]
async fn bulk_calls_are_chunked_by_bytes() {
    let (db, parent) = (db().await, key!(Note, "a"));
    let keys: Vec<Key<Reply>> = (0..14).map(|_| parent.child(KeyId::random())).collect();
    let big = Reply { text: "x".repeat(900_000) };
    db.put_all(keys.iter().map(|key| (key, &big))).await.unwrap();
    assert!(db.get_all(&keys).await.unwrap().iter().all(|reply| **reply.as_ref().unwrap() == big));
}

#[tokio::test]
async fn empty_bulk_calls_send_nothing() {
    let (db, meter) = db().await.metered();
    let none = keys(0);
    assert!(db.get_all(&none).await.unwrap().is_empty());
    db.put_all(none.iter().map(|key| (key, Note { n: 0 }))).await.unwrap();
    db.delete_all(&none).await.unwrap();
    assert!(db.create_all(Vec::<Note>::new()).await.unwrap().is_empty());
    db.commit(db.writes()).await.unwrap();
    assert_eq!(meter.cost().rpcs, 0);
}

#[tokio::test]
async fn a_failed_bulk_write_says_what_became_of_each_entity() {
    let (db, keys) = (db().await, keys(20));
    db.put(&keys[7], &Note { n: -1 }).await.unwrap();
    let error = db.insert_all(keys.iter().zip((0..).map(|n| Note { n }))).await.unwrap_err();
    assert_eq!((error.kind(), error.key()), (ErrorKind::PartlyStored, Some(&keys[7].untyped())));
    assert_eq!(error.outcomes().len(), 20);
    for ((n, outcome), key) in (0..).zip(error.outcomes()).zip(&keys) {
        assert_eq!(outcome.key, key.untyped());
        match &outcome.status {
            WriteStatus::NotStored(error) => {
                assert_eq!((n, error.kind()), (7, ErrorKind::AlreadyExists))
            }
            status => {
                assert!(matches!(status, WriteStatus::Stored) && n_of(&db, key).await == Some(n))
            }
        }
    }
}

#[tokio::test]
async fn one_invalid_value_stops_a_bulk_write_before_anything_is_sent() {
    let ((db, meter), parent) = (db().await.metered(), key!(Note, "a"));
    let (good, bad) = (key!(Reply, "good", parent = parent), key!(Reply, "bad", parent = parent));
    let replies =
        [(&good, Reply { text: "hi".into() }), (&bad, Reply { text: "x".repeat(2 << 20) })];
    let error = db.put_all(replies).await.unwrap_err();
    assert_eq!((error.kind(), error.key()), (ErrorKind::InvalidValue, Some(&bad.untyped())));
    assert_eq!((error.outcomes().len(), meter.cost().rpcs), (0, 0));
}

#[tokio::test]
async fn ids_can_be_allocated_and_reserved() {
    let db = db().await;
    let mut keys = db.allocate_ids::<Note>(1200).await.unwrap();
    db.reserve_ids(&keys).await.unwrap();
    let children: Vec<Key<Reply>> = db.allocate_child_ids(&keys[0], 2).await.unwrap();
    assert!(
        children
            .iter()
            .all(|child| child.parent().as_ref() == Some(&keys[0]) && child.id().is_some())
    );
    keys.sort();
    keys.dedup();
    assert_eq!(keys.len(), 1200);
    assert_eq!(kind_of(db.reserve_ids([key!(Note, "named")]).await), ErrorKind::InvalidKey);
}

#[tokio::test]
async fn create_takes_one_round_trip_once_its_pool_is_warm() {
    let (engine, db) = embedded();
    db.create(Note { n: 0 }).await.unwrap();
    engine.record_calls();
    db.create(Note { n: 1 }).await.unwrap();
    assert_eq!(Vec::from_iter(engine.take_calls().iter().map(|call| call.rpc())), [Rpc::Commit]);
    for n in 0..2000 {
        db.create(Note { n }).await.unwrap();
    }
    assert!(engine.count(Rpc::AllocateIds) < 20);
}

#[tokio::test]
async fn children_of_many_parents_share_their_allocations() {
    #[derive(Entity)]
    #[datastore(parent = Note)]
    struct Remark {}
    let (engine, db) = embedded();
    let parents = Vec::from_iter((1..=2000).map(|id| Key::<Note>::from_id(id).unwrap()));
    let creates = parents.iter().map(|parent| db.create_child(parent, Remark {}));
    let created = futures::future::try_join_all(creates).await.unwrap();
    assert!(engine.count(Rpc::AllocateIds) <= 40, "{}", engine.count(Rpc::AllocateIds));
    for (parent, child) in parents.iter().zip(&created) {
        assert_eq!(child.key().parent::<Note>().as_ref(), Some(parent));
    }
    assert_eq!(db.query::<Remark>().count().await.unwrap(), 2000);
}

/// Each of these has a natural signature that compiles, but not inside a spawned task.
#[tokio::test(flavor = "multi_thread")]
async fn every_call_can_be_made_from_a_spawned_task() {
    let db = db().await;
    let calls = tokio::spawn(async move {
        let (keys, f) = (keys(3), Note::fields());
        db.insert_all(keys.iter().map(|key| (key, Note { n: 0 }))).await?;
        db.put_all(keys.iter().map(|key| (key, Note { n: 1 }))).await?;
        let mut notes: Vec<_> = db
            .get_all(keys.iter().filter(|key| key.id().is_none()))
            .await?
            .into_iter()
            .flatten()
            .collect();
        db.save_all(notes.iter_mut().filter(|note| note.n == 1)).await?;
        db.update_all(keys.iter().filter(|key| key.id().is_none()), |note| note.n += 1).await?;
        db.update(&keys[0], |note| note.n += 1).await?;
        db.get_or_insert(&keys[0], || Note { n: 0 }).await?;
        db.transform(&keys[0], [1].iter().map(|by| f.n().increment(by))).await?;
        db.transaction(async |tx| {
            let notes = tx.get_all(keys.iter().filter(|key| key.id().is_none())).await?;
            tx.query::<Note>().page(5, None).await?;
            tx.update(&keys[0], |note| note.n += notes.len() as i64).await?;
            tx.create(Note { n: 0 }).await
        })
        .await?;
        db.read_only_transaction(async |tx| tx.get(&keys[0]).await).await?;
        let writes = db.writes();
        writes.delete(&keys[2])?;
        db.commit(writes).await?;
        let query = db.query::<Note>().order(f.n().desc());
        query.explain().await.ok();
        let top = query.stream().try_next().await?.map(|note| note.n);
        let sums = (top, query.count().await?, query.sum(f.n()).await?);
        db.delete_all(keys.iter().filter(|key| key.id().is_none())).await?;
        db.close().await;
        Ok::<_, Error>(sums)
    });
    assert_eq!(calls.await.unwrap().unwrap(), (Some(7), 3, 9));
}
