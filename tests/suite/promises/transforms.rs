//! Edits of single fields, blind or after a read.

use std::time::{SystemTime, UNIX_EPOCH};

use typed_datastore::{Clock, Property, key};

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
    db.transform(&key.cast().unwrap(), [Unsaid::fields().likes().increment(1)]).await.unwrap();
    assert_eq!(db.query().filter(Post::fields().likes().eq(2)).count().await.unwrap(), 1);
}

#[derive(Entity, Debug, Clone, PartialEq, Default)]
struct Ticket {
    #[datastore(index)]
    title: String,
    #[datastore(index(sharded = 4))]
    rank: i64,
    #[datastore(index)]
    scores: Vec<i64>,
    body: String,
}

#[tokio::test]
async fn set_sends_only_its_field_and_that_fields_companion() {
    let (engine, db) = embedded();
    let (key, f) = (key!(Ticket, 1), Ticket::fields());
    let ticket = Ticket { body: "x".repeat(900_000), ..Ticket::default() };
    db.put(&key, &ticket).await.unwrap();
    engine.record_calls();
    db.transform(&key, [f.title().set("Hello"), f.rank().set(5)]).await.unwrap();
    let calls = engine.take_calls();
    assert_eq!(Vec::from_iter(calls.iter().map(|call| call.rpc())), [Rpc::Commit]);
    assert!(calls[0].request().len() < 500);
    let found = db.query().filter(f.rank().eq(5)).first().await.unwrap().unwrap();
    assert!(*found == Ticket { title: "Hello".into(), rank: 5, ..ticket });

    let error = db.transform(&key, [f.title().set("x".repeat(1501))]).await.unwrap_err();
    assert_eq!((error.kind(), error.property()), (ErrorKind::InvalidValue, Some("title")));
}

#[tokio::test]
async fn a_transform_of_elements_changes_each() {
    let (db, key) = (db().await, key!(Ticket, 1));
    db.put(&key, &Ticket { scores: vec![10, 20, i64::MAX], ..Ticket::default() }).await.unwrap();
    db.transform(&key, [Ticket::fields().scores().element().increment(1)]).await.unwrap();
    assert_eq!(db.get(&key).await.unwrap().unwrap().scores, [11, 21, i64::MAX]);
}

#[tokio::test]
async fn a_field_of_another_variant_cannot_be_transformed() {
    #[derive(Entity, Debug, PartialEq)]
    enum Pet {
        Cat {
            #[datastore(unindexed)]
            lives: i64,
        },
        Dog {},
    }
    let fixture = Fixture::new().await;
    let (db, cat, dog) = (&fixture.db, key!(Pet, "cat"), key!(Pet, "dog"));
    db.put_all([(&cat, Pet::Cat { lives: 9 }), (&dog, Pet::Dog {})]).await.unwrap();
    let fall = || [Pet::fields().lives().increment(-1)];
    assert_eq!(*db.transform_and_get(&cat, fall()).await.unwrap(), Pet::Cat { lives: 8 });
    let error = db.transform(&dog, fall()).await.unwrap_err();
    assert_eq!((error.kind(), error.property()), (ErrorKind::InvalidValue, Some("lives")));
    assert!(!fixture.get_raw(&dog).await.contains_key("lives"));
}

#[tokio::test]
async fn an_expired_entity_is_not_found() {
    #[derive(Entity)]
    struct Login {
        #[datastore(unindexed)]
        uses: i64,
        #[datastore(expires)]
        until: SystemTime,
    }
    let (db, key) = (db().await, key!(Login, 1));
    db.put(&key, &Login { uses: 0, until: UNIX_EPOCH }).await.unwrap();
    let used = || [Login::fields().uses().increment(1)];
    assert_eq!(kind_of(db.transform(&key, used()).await), ErrorKind::NotFound);
    let in_transaction = db.transaction(async |tx| tx.transform(&key, used())).await;
    assert_eq!(kind_of(in_transaction), ErrorKind::NotFound);
    assert_eq!(db.including_expired().transform_and_get(&key, used()).await.unwrap().uses, 1);
}

#[tokio::test]
async fn the_server_time_is_the_services_and_leaves_an_unindexed_field_so() {
    let fixture = Fixture::new().await;
    let db = fixture.client(|it| it.clock(Clock::stopped_at(UNIX_EPOCH))).await;
    let (stored, unsaved) = (key!(Post, "a"), key!(Post, "b"));
    let start = db.service_time().await.unwrap() - SECOND;
    let see = || [Post::fields().seen().set_to_server_time()];
    db.put(&stored, &post()).await.unwrap();
    let together = join_all((0..3).map(|_| db.transform(&stored, see()))).await;
    assert!(together.iter().all(Result::is_ok));
    let writes = db.writes();
    writes.put(&unsaved, &post()).unwrap();
    writes.transform(&unsaved, see()).unwrap();
    db.commit(writes).await.unwrap();
    for key in [stored, unsaved] {
        assert!(db.get(&key).await.unwrap().unwrap().seen > start);
        assert!(fixture.get_raw(&key).await["seen"].exclude_from_indexes);
    }
}

#[tokio::test]
async fn each_caller_gets_the_number_that_its_own_increment_gave() {
    let fixture = Fixture::new().await;
    let clients = [fixture.db.clone(), fixture.client(|it| it).await];
    let key = key!(Post, "a");
    clients[0].put(&key, &post()).await.unwrap();
    let next = async |n: usize| {
        let like = [Post::fields().likes().increment(1)];
        clients[n % 2].transform_and_get(&key, like).await.unwrap().likes
    };
    let mut numbers = join_all((0..20).map(next)).await;
    numbers.sort_unstable();
    assert_eq!(numbers, Vec::from_iter(2..22));
}

#[tokio::test(start_paused = true)]
async fn a_commit_that_reads_first_outlasts_races_but_not_a_stale_version() {
    let (engine, db) = distant().await;
    let (ticket, f) = (key!(Ticket, 1), Ticket::fields());
    db.put(&ticket, &Ticket::default()).await.unwrap();
    let raise = async |n: i64| {
        let writes = db.writes();
        writes.transform(&ticket, [f.rank().increment(1)])?;
        writes.transform(&key(0), [Account::fields().balance().increment(n)])?;
        db.commit(writes).await
    };
    assert!(join_all((1..=5).map(raise)).await.iter().all(Result::is_ok));
    assert_eq!(db.query().filter(f.rank().eq(5)).count().await.unwrap(), 1);
    assert_eq!(balance(&db, 0).await, Some(15));

    let stale = db.put(&key(0), &account(1)).await.unwrap();
    put(&db, 0, 2).await.unwrap();
    let writes = db.writes();
    writes.transform(&ticket, [f.rank().increment(1)]).unwrap();
    writes.put_if(&key(0), &account(3), stale).unwrap();
    engine.take_calls();
    assert_eq!(kind_of(db.commit(writes).await), ErrorKind::Conflict);
    assert_eq!(commits(&engine).len(), 1);
    assert_eq!(db.get(&ticket).await.unwrap().unwrap().rank, 5);
}

#[tokio::test]
async fn transforms_apply_in_order_however_many_and_in_however_many_calls() {
    let (db, key, f) = (db().await, key!(Post, "a"), Post::fields());
    let likes = async || db.get(&key).await.unwrap().unwrap().likes;
    db.put(&key, &post()).await.unwrap();
    let steps = || [f.likes().increment(100), f.likes().set(7), f.likes().increment(1)];
    db.transform(&key, steps()).await.unwrap();
    assert_eq!(likes().await, 8);
    let in_turn = db.transaction(async |tx| {
        steps().into_iter().try_for_each(|step| tx.transform(&key, [step]))
    });
    in_turn.await.unwrap();
    assert_eq!(likes().await, 8);
    db.transform(&key, vec![f.likes().increment(1); 600]).await.unwrap();
    assert_eq!(likes().await, 608);
}

#[tokio::test]
async fn a_transform_that_stands_for_no_edit_is_refused() {
    #[derive(Property, Debug, PartialEq)]
    enum Color {
        Red,
    }
    #[derive(Entity)]
    struct Odd {
        #[datastore(index)]
        count: Option<i64>,
        #[datastore(index)]
        color: Color,
        bytes: Vec<u8>,
    }
    let (db, key, f) = (db().await, key!(Odd, 1), Odd::fields());
    db.put(&key, &Odd { count: None, color: Color::Red, bytes: vec![] }).await.unwrap();
    for transform in [
        f.count().increment(None::<i64>),
        f.count().set_to_server_time(),
        f.bytes().add_missing([1]),
        f.key().set(&key),
    ] {
        assert_eq!(kind_of(db.transform(&key, [transform]).await), ErrorKind::Misuse);
    }
    let unknown = db.transform(&key, [f.color().by_name().set("Blue")]).await;
    assert_eq!(kind_of(unknown), ErrorKind::InvalidValue);
}
