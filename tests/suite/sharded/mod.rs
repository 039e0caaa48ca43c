//! Sharded and scoped indexes: what they cost, and what they refuse.

mod like_plain;

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use futures::StreamExt;
use tokio::time::Instant;
use typed_datastore::memory::Fault;
use typed_datastore::{Aggregate, Datastore, Entity, Error, ErrorKind, Key, Query, Rpc, key};

use crate::paging::pages;
use crate::support::*;

#[derive(Entity, Debug, Clone, PartialEq)]
pub struct Event {
    #[datastore(index(sharded = 16, scope = user))]
    pub at: SystemTime,
    pub user: String,
    #[datastore(index)]
    pub group: i64,
    #[datastore(index)]
    pub points: Option<i64>,
}

pub fn event(n: i64) -> Event {
    let at = UNIX_EPOCH + Duration::from_secs(n as u64);
    Event { at, user: "ada".into(), group: n % 2, points: (n % 4 != 0).then_some(n) }
}

fn newest(db: &Datastore) -> Query<Event> {
    db.query().order(Event::fields().at().desc())
}

/// The same kind, at other shard counts.
macro_rules! ticks {
    ($($model:ident $shards:literal),*) => {$(
        #[derive(Entity, Debug)]
        #[datastore(kind = "Tick")]
        struct $model {
            #[datastore(index(sharded = $shards))]
            n: i64,
        }
    )*};
}

ticks!(OneShard 1, Tick 16, MostShards 256);

/// The numbers below `count`, of which those that are `crowded` share one shard.
async fn store_ticks(db: &Datastore, count: i64, crowded: fn(&i64) -> bool) {
    let (crowded, spread): (Vec<_>, Vec<_>) = (0..count).partition(crowded);
    db.create_all(crowded.into_iter().map(|n| OneShard { n })).await.unwrap();
    db.create_all(spread.into_iter().map(|n| Tick { n })).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_page_bills_its_rows_and_one_read_a_shard_in_three_round_trips() {
    type Skew = (&'static str, fn(&i64) -> bool);
    let skews: [Skew; 3] =
        [("even", |_| false), ("first 600 in one", |n| *n < 600), ("most in one", |n| n % 10 != 0)];
    for (skew, crowded) in skews {
        let ((engine, db), n) = (embedded(), Tick::fields().n());
        store_ticks(&db, 2000, crowded).await;
        // On paused time, the clock counts the round trips.
        engine.set_latency(Duration::from_secs(1));
        let (query, mut token) = (db.query::<Tick>().order(n.asc()), None);
        for first in [0, 100, 200] {
            let (before, start) = (engine.usage(), Instant::now());
            let page = query.page(100, token.as_ref()).await.unwrap();
            let (usage, trips) = (engine.usage() - before, start.elapsed().as_secs());
            println!("{skew}, from {first}: {trips} round trips, {usage:?}");
            assert!(page.items.iter().map(|tick| tick.n).eq(first..first + 100));
            assert!(usage.reads <= 118 && trips == 3 && usage.index_entries_scanned <= 1617);
            token = page.next;
        }

        let before = engine.usage();
        let narrow = query.clone().filter(n.ge(700)).filter(n.lt(703));
        assert_eq!(narrow.page(100, None).await.unwrap().items.len(), 3);
        assert_eq!((engine.usage() - before).reads, 1 + 16 + 3);

        let before = engine.usage();
        assert!(collect(query.stream()).await.iter().map(|tick| tick.n).eq(0..2000));
        let usage = engine.usage() - before;
        println!("{skew}, streamed: {usage:?}");
        assert!(usage.reads <= 2100 && usage.index_entries_scanned == 2001);
    }
}

#[tokio::test(start_paused = true)]
async fn even_shards_are_asked_for_less_until_one_turns_out_crowded() {
    let ((engine, db), n) = (embedded(), Tick::fields().n());
    store_ticks(&db, 2000, |n| *n < 600).await;
    engine.set_latency(Duration::from_secs(1));
    let page_from = async |first: i64| {
        let (before, start) = (engine.usage(), Instant::now());
        let query = db.query::<Tick>().filter(n.ge(first)).order(n.asc());
        let page = query.page(100, None).await.unwrap();
        assert!(page.items.iter().map(|tick| tick.n).eq(first..first + 100));
        (start.elapsed().as_secs(), (engine.usage() - before).index_entries_scanned)
    };
    assert!(matches!(page_from(600).await, (3, 1000..)));
    assert!(matches!(page_from(700).await, (3, ..400)));
    assert!(page_from(0).await.0 > 3);
    assert!(matches!(page_from(700).await, (3, 1000..)));
    assert_eq!(page_from(0).await.0, 3);
}

#[tokio::test(start_paused = true)]
async fn a_token_is_short_and_a_page_three_round_trips_at_the_most_shards() {
    let (engine, db) = embedded();
    db.create_all((0..1000).map(|n| MostShards { n })).await.unwrap();
    engine.set_latency(Duration::from_secs(1));
    let (before, start) = (engine.usage(), Instant::now());
    let page = db.query::<Tick>().order(Tick::fields().n().desc()).page(100, None).await.unwrap();
    let (usage, length) = (engine.usage() - before, page.next.unwrap().to_string().len());
    println!("256 shards: {usage:?}, a token of {length} characters");
    assert!(page.items.iter().map(|tick| tick.n).eq((900..1000).rev()));
    assert!(usage.reads <= 1 + 256 + 101 && start.elapsed().as_secs() == 3 && length < 80);
}

#[tokio::test(start_paused = true)]
async fn a_page_and_a_count_are_each_one_snapshot() {
    let (engine, db) = embedded();
    store_ticks(&db, 40, |_| false).await;
    let query = db.query::<Tick>().order(Tick::fields().n().asc());
    let keys = collect(query.clone().keys().stream()).await;
    engine.set_latency(Duration::from_secs(2));
    // This lands after the probes and before the shards are read.
    let delete = async {
        tokio::time::sleep(Duration::from_millis(500)).await;
        db.delete_all(&keys).await.unwrap();
    };
    let (page, count, ()) = tokio::join!(query.page(50, None), query.count(), delete);
    assert_eq!((page.unwrap().items.len(), count.unwrap()), (40, 40));
    assert_eq!(query.count().await.unwrap(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_slow_stream_outlives_its_snapshot_and_any_fault() {
    let (engine, db) = embedded();
    store_ticks(&db, 150, |n| n % 2 == 0).await;
    engine.limit_query_batches(3).send_empty_batches(0.1).limit_lookups(7);
    engine.inject_randomly_from(0.05, [Fault::CutConnection, Fault::Defer]);
    let (mut stream, mut found) =
        (db.query::<Tick>().order(Tick::fields().n().asc()).stream(), Vec::new());
    while let Some(row) = stream.next().await {
        let Ok(tick) = row else {
            engine.resume();
            continue;
        };
        found.push(tick.n);
        match tick.n {
            40 | 90 => tokio::time::sleep(Duration::from_secs(2 * 3600)).await,
            60 => _ = engine.stall(),
            _ => {}
        }
    }
    assert_eq!(found, (0..150).collect::<Vec<_>>());
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_has_every_row_asks_no_more() {
    let (engine, db) = embedded();
    store_ticks(&db, 5, |_| true).await;
    let mut stream = db.query::<Tick>().order(Tick::fields().n().asc()).stream();
    while stream.try_next().await.unwrap().is_some() {
        tokio::time::sleep(Duration::from_secs(100)).await;
    }
    assert_eq!((engine.count(Rpc::RunQuery), engine.count(Rpc::Lookup)), (2, 1));
}

#[tokio::test]
async fn pages_streams_and_figures_work_in_a_transaction() {
    let (db, f) = (db().await, Event::fields());
    db.create_all((0..20).map(event)).await.unwrap();
    let checked = db.transaction(async |tx| {
        for order in [f.at().desc(), f.at().within("ada").desc()] {
            let query = tx.query::<Event>().filter(f.group().eq(0)).order(order);
            let expected: Vec<_> = (0..10).rev().map(|n| event(2 * n)).collect();
            assert!(pages(&query, 4).await.iter().flatten().map(|it| &**it).eq(&expected));
            assert!(collect(query.stream()).await.iter().map(|it| &**it).eq(&expected));
            let figures = (Aggregate::count(), f.points().sum(), f.points().avg());
            assert_eq!(query.aggregate(figures).await?, (10, 50, Some(10.0)));
        }
        Ok::<_, Error>(())
    });
    checked.await.unwrap();
}

#[tokio::test]
async fn what_cannot_be_served_is_refused_with_the_reason() {
    let (db, f) = (db().await, Event::fields());
    let now = event(0).at;
    for (query, reason) in [
        (newest(&db).order(f.group().asc()), "only sort order"),
        (db.query().filter(f.at().gt(now)).order(f.group().asc()), "only sort order"),
        (newest(&db).filter(f.at().within("ada").gt(now)), "one scope"),
        (db.query().filter(f.at().within("a").all()).order(f.at().within("b").asc()), "one scope"),
        (db.query().filter(f.at().gt(now).or(f.group().eq(1))), "inside an `or`"),
        (newest(&db).distinct(f.group()), "`distinct`"),
    ] {
        let error = query.first().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidQuery);
        assert!(error.to_string().contains(reason), "{error}");
    }
}

#[tokio::test]
async fn a_scope_never_sees_the_rows_of_another() {
    let (db, f) = (db().await, Event::fields());
    let users = ["", "a", "a\0", "a!", "a~", "a/b", "ab", "null", "~", &"a".repeat(5000)];
    let events = users.iter().flat_map(|&user| (0..3).map(move |n| (user.to_owned(), n)));
    db.create_all(events.map(|(user, n)| Event { user, ..event(n) })).await.unwrap();
    for user in users {
        let at = f.at().within(user);
        let found = collect(db.query::<Event>().order(at.desc()).stream()).await;
        let expected = (0..3).rev().map(|n| Event { user: user.into(), ..event(n) });
        assert!(found.into_iter().map(|it| it.into_inner()).eq(expected), "{user:.9?}");
        assert_eq!(db.query().filter(at.all()).count().await.unwrap(), 3);
    }
}

#[tokio::test]
async fn a_scoped_page_is_one_rpc_and_follows_its_scope() {
    #[derive(Entity)]
    struct Post {
        author: Option<Key<Event>>,
        #[datastore(index(scope = author))]
        n: i64,
    }
    let (engine, db) = embedded();
    let db = db.namespace("tenant").unwrap();
    let authors = [Some(key!(Event, 1)), Some(key!(Event, "1")), None];
    let posts = (0..30).map(|n| Post { author: authors[n as usize % 3].clone(), n });
    let posts = db.create_all(posts).await.unwrap();
    db.update(posts[29].key(), |post| post.author = authors[0].clone()).await.unwrap();
    for (author, expected) in authors.iter().zip([[29, 27], [28, 25], [26, 23]]) {
        let (before, rpcs) = (engine.usage(), engine.total_count());
        let query = db.query::<Post>().order(Post::fields().n().within(author).desc());
        assert_eq!(query.page(2, None).await.unwrap().map(|post| post.n).items, expected);
        assert_eq!(((engine.usage() - before).reads, engine.total_count() - rpcs), (3, 1));
    }
}
