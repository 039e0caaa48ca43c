//! `None`, NaN, defaults, split queries, hooks, stale companions and past times.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use typed_datastore::{Record, Rpc};

use super::*;

fn day(number: u32) -> SystemTime {
    UNIX_EPOCH + DAY * number
}

#[derive(Entity, Debug, Clone)]
struct Note {
    owner: String,
    #[datastore(index(unsharded))]
    trashed: Option<SystemTime>,
    #[datastore(index(sharded = 4, scope = owner))]
    seen: Option<SystemTime>,
}

fn note(time: Option<u32>) -> Note {
    Note { owner: "ada".into(), trashed: time.map(day), seen: time.map(day) }
}

#[tokio::test]
async fn a_range_on_an_option_matches_and_deletes_only_real_values() {
    let f = Note::fields();
    for early in [f.trashed().lt(day(5)), f.seen().le(day(5)), f.seen().within("ada").lt(day(5))] {
        let db = db().await;
        store(&db, [None, Some(1), Some(9)].map(note)).await;
        assert_eq!(matching(&db, early.clone()).await, [2]);
        assert_eq!(matching(&db, f.trashed().ne(day(1))).await, [1, 3]);
        assert_eq!(matching(&db, f.trashed().lt(None)).await, [0; 0]);

        assert_eq!(db.query::<Note>().filter(early).delete("trash").await.unwrap().changed, 1);
        assert_eq!(ids(db.query::<Note>().order(f.trashed().asc())).await, [1, 3]);
    }
}

#[tokio::test]
async fn a_delete_spares_what_is_no_value_of_the_fields_type() {
    #[derive(Entity, Debug)]
    struct Score {
        #[datastore(index)]
        points: i64,
    }
    let fixture = Fixture::new().await;
    for (id, points) in (1..).zip([null(), int(1), text("many"), int(9)]) {
        fixture.put_raw(&key::<Score>(id), [("points", points)]).await;
    }
    let points = Score::fields().points();
    let outside = fixture.db.query::<Score>().filter(points.lt(5).or(points.gt(7)));
    assert_eq!(outside.delete("outside").await.unwrap().changed, 2);
    assert_eq!(collect(fixture.db.query::<Score>().keys().stream()).await, [key(1), key(3)]);
}

#[tokio::test]
async fn nan_passes_only_negations() {
    #[derive(Entity, Debug)]
    struct Reading {
        #[datastore(index)]
        value: Option<f64>,
    }
    let db = db().await;
    let values = [None, Some(f64::NAN), Some(1.0), Some(f64::INFINITY), Some(f64::NEG_INFINITY)];
    store(&db, values.map(|value| Reading { value })).await;
    let value = Reading::fields().value();
    assert_eq!(matching(&db, value.gt(0.0)).await, [3, 4]);
    assert_eq!(matching(&db, value.lt(2.0)).await, [3, 5]);
    assert_eq!(matching(&db, value.ne(1.0)).await, [1, 2, 4, 5]);
    assert_eq!(matching(&db, value.is_not_null()).await, [2, 3, 4, 5]);
    assert_eq!(matching(&db, value.eq(f64::NAN).or(value.le(f64::NAN))).await, [0; 0]);
    assert_eq!(matching(&db, value.ne(f64::NAN)).await, [1, 2, 3, 4, 5]);
}

#[tokio::test]
async fn is_not_null_finds_structs_lists_and_maps() {
    #[derive(Entity, Debug, Default)]
    struct Person {
        #[datastore(index)]
        home: Option<Home>,
        #[datastore(index)]
        card: Option<Card>,
        #[datastore(index)]
        tags: Option<Vec<String>>,
    }
    #[derive(Property, Debug)]
    struct Home {
        #[datastore(index)]
        floor: i64,
    }
    #[derive(Property, Debug)]
    struct Card {
        number: String,
    }
    let (db, meter) = db().await.metered();
    let card = Some(Card { number: "1".into() });
    let full = Person { home: Some(Home { floor: -1 }), card, tags: Some(Vec::new()) };
    store(&db, [Person::default(), full, Person::default()]).await;

    let f = Person::fields();
    for is_set in [f.home().is_not_null(), f.card().is_not_null(), f.tags().is_not_null()] {
        assert_eq!(matching(&db, is_set).await, [2]);
    }
    assert_eq!(matching(&db, f.home().is_null().or(f.home().floor().gt(0))).await, [1, 3]);
    assert_eq!(ids(db.query::<Person>().order(f.home().floor().desc())).await, [2, 1, 3]);

    meter.take();
    db.query::<Person>().filter(f.home().is_not_null()).page(10, None).await.unwrap();
    assert_eq!(meter.cost().reads, 1, "an indexed field inside spares the scan");
}

#[tokio::test]
async fn an_entity_that_moves_between_the_parts_of_a_split_query_comes_once() {
    #[derive(Entity, Debug)]
    struct Job {
        #[datastore(index)]
        queue: i64,
    }
    let db = db().await;
    store(&db, [0, 0, 30, 30].map(|queue| Job { queue })).await;
    let query = db.query::<Job>().filter(Job::fields().queue().is_in(0..31)).keys();

    let first = query.page(2, None).await.unwrap();
    db.update(&key::<Job>(1), |job| job.queue = 30).await.unwrap();
    db.update(&key::<Job>(4), |job| job.queue = 0).await.unwrap();
    let rest = query.page(9, first.next.as_ref()).await.unwrap();
    assert_eq!([first.items, rest.items].concat(), [1, 2, 3, 4].map(key));
}

#[tokio::test]
async fn a_split_stream_reads_one_snapshot() {
    #[derive(Entity, Debug)]
    struct Job {
        #[datastore(index)]
        queue: i64,
    }
    let (engine, db) = embedded();
    engine.limit_query_batches(2);
    store(&db, (0..40).map(|id| Job { queue: if id == 0 { 0 } else { 30 } })).await;
    let mut stream = db.query::<Job>().filter(Job::fields().queue().is_in(0..31)).stream();
    stream.try_next().await.unwrap();
    // It moves to the part that has been read to its end.
    db.update(&key::<Job>(40), |job| job.queue = 0).await.unwrap();
    assert_eq!(collect(stream).await.len(), 39);
}

#[tokio::test]
async fn an_or_with_too_many_filters_is_split() {
    #[derive(Entity, Debug)]
    struct Cell {
        #[datastore(index)]
        a: i64,
        #[datastore(index)]
        b: i64,
        #[datastore(index)]
        c: i64,
        #[datastore(index)]
        d: i64,
    }
    let db = db().await;
    store(&db, (0..30).map(|n| Cell { a: n, b: n, c: n, d: n })).await;
    let f = Cell::fields();
    let tuple = |n| Filter::all([f.a().eq(n), f.b().eq(n), f.c().eq(n), f.d().eq(n)]);
    assert_eq!(matching(&db, Filter::any((0..26).map(tuple))).await, Vec::from_iter(1..=26));
}

#[tokio::test]
async fn projections_and_deletes_see_what_after_read_does() {
    #[derive(Entity, Debug)]
    #[datastore(after_read = tidy)]
    struct User {
        #[datastore(index)]
        email: String,
    }
    fn tidy(user: &mut User) {
        user.email.make_ascii_lowercase();
    }
    #[derive(Projection)]
    #[datastore(of = User)]
    struct Address {
        email: String,
    }
    let fixture = Fixture::new().await;
    fixture.put_raw(&key::<User>(1), [("email", text("ADA@X"))]).await;
    let address = fixture.db.query::<User>().project::<Address>().first().await.unwrap();
    assert_eq!(address.unwrap().email, "ada@x");
    let capitals = fixture.db.query::<User>().filter(User::fields().email().lt("a"));
    assert_eq!(capitals.delete("capitals").await.unwrap().changed, 0);
}

#[tokio::test]
async fn a_stale_companion_neither_returns_nor_deletes_its_entity() {
    let fixture = Fixture::new().await;
    let db = &fixture.db;
    store(db, [Some(1), Some(2), Some(3)].map(note)).await;
    // Another language edits the fields, and leaves the companions as they were.
    let today = value(ValueType::TimestampValue(day(20_000).into()));
    for (id, name, value) in [(1, "seen", today), (3, "owner", text("eve"))] {
        let mut properties = fixture.get_raw(&key::<Note>(id)).await;
        properties.insert(name.into(), value);
        fixture.put_raw(&key::<Note>(id), properties.iter().map(|(k, v)| (&**k, v.clone()))).await;
    }

    let seen = Note::fields().seen();
    let found = async |filter| {
        let rows = collect(db.query::<Note>().filter(filter).stream()).await;
        rows.iter().map(|row| row.key().id().unwrap()).collect::<Vec<_>>()
    };
    assert_eq!(found(seen.lt(day(5))).await, [2, 3]);
    assert_eq!(found(seen.within("ada").lt(day(5))).await, [2]);
    db.query::<Note>().filter(seen.lt(day(5))).delete("old").await.unwrap();
    assert_eq!(ids(db.query::<Note>()).await, [1]);
}

#[tokio::test(start_paused = true)]
async fn a_past_time_shows_what_was_alive_then() {
    #[derive(Entity, Debug)]
    struct Session {
        #[datastore(expires)]
        until: SystemTime,
    }
    let (engine, db) = embedded();
    let start = engine.clock().now();
    store(&db, [Session { until: start + MINUTE }]).await;
    engine.clock().advance(2 * MINUTE);
    assert!(db.get(&key::<Session>(1)).await.unwrap().is_none());

    let then = db.at(start + Duration::from_secs(30));
    assert!(then.get(&key::<Session>(1)).await.unwrap().is_some());
    assert_eq!(collect(then.query::<Session>().stream()).await.len(), 1);
    let seen = then.read_only_transaction(async |tx| tx.get(&key::<Session>(1)).await).await;
    assert!(seen.unwrap().is_some());
    assert!(
        db.at(start + Duration::from_secs(90)).get(&key::<Session>(1)).await.unwrap().is_none()
    );
}

#[tokio::test]
async fn distinct_goes_with_equalities_sums_and_long_lists() {
    #[derive(Entity, Debug)]
    struct Sale {
        #[datastore(index)]
        shop: i64,
        #[datastore(index)]
        cents: i64,
    }
    let db = db().await;
    store(&db, [(1, 5), (1, 6), (2, 7), (40, 8)].map(|(shop, cents)| Sale { shop, cents })).await;
    let f = Sale::fields();
    let shops = || db.query::<Sale>().distinct(f.shop());
    assert_eq!(ids(shops().filter(f.shop().eq(1))).await, [1]);
    assert_eq!(ids(shops().filter(f.shop().is_in([1, 2]))).await, [1, 3]);
    assert_eq!(ids(shops().filter(f.shop().is_in(0..50))).await, [1, 3, 4]);
    assert_eq!(shops().sum(f.cents()).await.unwrap(), 20);
    assert!(refusal(shops().order(f.cents().asc())).await.contains("`distinct` fields first"));
}

#[tokio::test]
async fn kinds_can_be_counted() {
    let (_, db) = embedded();
    store(&db, [note(None)]).await;
    assert_eq!(db.kinds().count().await.unwrap(), 2, "the notes and their catalog");
}

#[tokio::test]
async fn a_record_comes_once_whatever_its_property_holds() {
    let fixture = Fixture::new().await;
    for (id, n) in (1..).zip([array([int(7), int(1), int(3)]), int(2), null()]) {
        fixture.put_raw(&key::<Note>(id), [("n", n)]).await;
    }
    let notes = fixture.db.records(&typed_datastore::Kind::new("Note").unwrap());
    assert_eq!(
        ids(notes.filter(Record::field("n").lt(typed_datastore::Value::from(9)))).await,
        [1, 2]
    );
}

#[tokio::test]
async fn a_sharded_stream_of_large_entities_holds_few_at_once() {
    #[derive(Entity, Debug)]
    struct Scan {
        #[datastore(index(sharded = 2))]
        number: i64,
        image: Vec<u8>,
    }
    let (engine, db) = embedded();
    store(&db, (0..150).map(|number| Scan { number, image: vec![0; 900_000] })).await;
    let before = engine.usage().reads;
    let mut stream = db.query::<Scan>().order(Scan::fields().number().asc()).stream();
    stream.try_next().await.unwrap();
    tokio::time::sleep(50 * MILLISECOND).await;
    assert!(engine.usage().reads - before < 80, "{:?}", engine.usage());
    assert_eq!(collect(stream).await.len(), 149);
    assert!(engine.count(Rpc::Lookup) >= 5);
}
