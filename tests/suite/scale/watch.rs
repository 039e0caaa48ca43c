use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use futures::future::try_join_all;
use tokio::time::sleep;
use typed_datastore::memory::Engine;
use typed_datastore::scale::{Pattern, Ramp};
use typed_datastore::{Datastore, Entity, Key, KeyId, Kind, Record, key};

const MANY: u64 = 6000;

#[derive(Entity, Clone)]
struct Bare {}

#[derive(Entity, Clone)]
struct Reading {
    #[datastore(index)]
    level: i64,
    #[datastore(index(unsharded))]
    at: SystemTime,
    serial: u64,
}

fn patterns(db: &Datastore) -> Vec<Pattern> {
    db.hot_spots().iter().map(|found| found.pattern).collect()
}

fn scattered(number: u64) -> u64 {
    fastrand::Rng::with_seed(number).u64(1..1 << 50)
}

fn id<T: typed_datastore::Root>(number: u64) -> Key<T> {
    Key::from_id(number as i64).unwrap()
}

fn reading(level: i64, seconds: u64, serial: u64) -> Reading {
    Reading { level, at: UNIX_EPOCH + Duration::from_secs(seconds), serial }
}

async fn put_bare(db: &Datastore, keys: impl Iterator<Item = Key<Bare>>) {
    db.put_all(keys.map(|key| (key, Bare {}))).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn sequential_keys() {
    let sequences: [fn(u64) -> Key<Bare>; 3] = [
        id,
        |number| Key::from_name(format!("Customer{number}")).unwrap(),
        |_| Key::from_name(uuid::Uuid::now_v7().to_string()).unwrap(),
    ];
    for sequence in sequences {
        let db = Datastore::in_memory();
        put_bare(&db, (1..MANY).map(sequence)).await;
        assert_eq!(patterns(&db), [Pattern::SequentialKeys]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_rising_or_falling_indexed_value() {
    type Make = fn(u64) -> Reading;
    let rising: Make = |number| reading(0, number / 100, 0);
    for (make, name) in [(rising, "at"), (|number| reading(100 - number as i64, 0, 0), "level")] {
        let db = Datastore::in_memory();
        db.create_all((0..MANY).map(make)).await.unwrap();
        assert_eq!(patterns(&db), [Pattern::MonotonicIndex]);
        assert_eq!(db.hot_spots()[0].property.as_deref(), Some(name));
    }
}

#[tokio::test(start_paused = true)]
async fn one_entity_read_or_written() {
    let (engine, key) = (Engine::new(), key!(Bare, "hot"));
    let db = engine.datastore();
    try_join_all((0..MANY).map(|_| db.get(&key))).await.unwrap();
    assert_eq!(patterns(&db), [Pattern::HotReads]);
    let db = engine.datastore();
    engine.set_latency(Duration::from_millis(15));
    for _ in 0..1300 {
        db.transaction(async |tx| tx.put(&key, &Bare {})).await.unwrap();
    }
    assert_eq!(patterns(&db), [Pattern::HotWrites]);
}

#[tokio::test(start_paused = true)]
async fn deletes_in_order_or_in_a_narrow_range() {
    let db = Datastore::in_memory();
    db.delete_all((1..MANY).map(id::<Bare>)).await.unwrap();
    assert_eq!(patterns(&db), [Pattern::NarrowDeletes]);

    let db = Datastore::in_memory();
    db.get_all((0..3000).map(scattered).map(id::<Bare>)).await.unwrap();
    let narrow = (0..MANY).map(|number| id::<Bare>((1 << 49) + scattered(number) % 10_000_000));
    db.delete_all(narrow).await.unwrap();
    assert_eq!(patterns(&db), [Pattern::NarrowDeletes]);
}

#[tokio::test(start_paused = true)]
async fn traffic_that_outruns_the_ramp_unless_the_kind_has_one() {
    let (engine, fast) = (Engine::new(), Ramp::new().starting_at(100_000).unwrap());
    let builder = || Datastore::builder("p");
    let builders = [builder(), builder().ramp::<Bare>(fast), builder().without_hot_spot_watch()];
    for (builder, wanted) in builders.into_iter().zip([&[Pattern::OutrunsRamp][..], &[], &[]]) {
        let db = builder.in_memory(&engine).unwrap();
        db.get_all((0..11_000).map(scattered).map(id::<Bare>)).await.unwrap();
        assert_eq!(patterns(&db), wanted);
    }
}

#[tokio::test(start_paused = true)]
async fn scattered_traffic_triggers_nothing() {
    let db = Datastore::in_memory();
    for round in 0..3 {
        let numbers = || round * MANY..(round + 1) * MANY;
        let keys: Vec<Key<Reading>> = numbers().map(scattered).map(id).collect();
        let values = numbers().map(|it| reading(it as i64 % 3, scattered(!it) % 100_000, it));
        db.put_all(keys.iter().zip(values)).await.unwrap();
        sleep(Duration::from_secs(10)).await;
        db.get_all(&keys).await.unwrap();
        sleep(Duration::from_secs(10)).await;
        db.delete_all(&keys).await.unwrap();
        sleep(Duration::from_secs(10)).await;
    }
    assert_eq!(db.hot_spots(), []);
}

#[tokio::test(start_paused = true)]
async fn a_low_rate_and_the_librarys_own_kinds_trigger_nothing() {
    let db = Datastore::in_memory();
    for second in 0..30 {
        put_bare(&db, (1..=200).map(|number| id(200 * second + number))).await;
        sleep(Duration::from_secs(1)).await;
    }
    let replica = db.replicated::<Bare>("site", 1).unwrap();
    try_join_all((0..MANY).map(|_| replica.get())).await.unwrap();
    assert_eq!(db.hot_spots(), []);
}

#[tokio::test(start_paused = true)]
async fn a_hot_kind_is_found_among_thousands_of_others() {
    let db = Datastore::in_memory();
    let keys = (0..2 * MANY).map(|number| {
        let kind = if number % 3 == 0 { format!("Kind{number}") } else { "Hot".into() };
        Kind::new(kind).unwrap().key(KeyId::from_id(1).unwrap())
    });
    db.get_all(keys.collect::<Vec<Key<Record>>>()).await.unwrap();
    assert_eq!(patterns(&db), [Pattern::HotReads]);
}

#[tokio::test(start_paused = true)]
async fn it_warns_once_with_the_kind_and_the_remedy_and_no_key() {
    let log = tempfile::NamedTempFile::new().unwrap();
    let subscriber = tracing_subscriber::fmt()
        .with_max_level(tracing::Level::WARN)
        .with_writer(Arc::new(log.reopen().unwrap()))
        .finish();
    let _default = tracing::subscriber::set_default(subscriber);
    // With one subscriber alone, a test on another thread could cache the warning as unwanted.
    let _other = tracing::Dispatch::new(tracing_subscriber::registry());
    let db = Datastore::in_memory();
    for _ in 0..2 {
        put_bare(&db, (0..MANY).map(|it| Key::from_name(format!("secret{it:05}")).unwrap())).await;
        sleep(Duration::from_secs(10)).await;
    }
    let log = std::fs::read_to_string(log.path()).unwrap();
    assert_eq!(log.lines().count(), 1, "{log}");
    assert!(log.contains("\"Bare\"") && log.contains("Key::hashed") && !log.contains("secret"));
}
