//! What the derives and the field types store.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use typed_datastore::{
    Compressed, Entity, ErrorKind, Form, GeoPoint, Indexing, Key, KeyId, Kind, Property, Record,
    Value, ValueError, ValueReader, ValueWriter, key,
};
use uuid::Uuid;

use crate::support::*;

#[derive(Property, Debug, Clone, PartialEq)]
struct Cents(i64);

#[derive(Property, Debug, Clone, Copy, PartialEq)]
#[datastore(rename_all = "snake_case")]
enum Status {
    InProgress,
    #[datastore(rename = "DONE")]
    Done,
}

#[derive(Property, Debug, Clone, PartialEq)]
struct Tree<T> {
    label: T,
    children: Vec<Self>,
}

#[derive(Debug, Clone, PartialEq)]
struct Ip(std::net::Ipv4Addr);

impl Property for Ip {
    const FORM: Form = String::FORM;

    fn write(&self, out: ValueWriter<'_>) -> Result<(), ValueError> {
        self.0.to_string().write(out)
    }

    fn read(value: ValueReader<'_>) -> Result<Self, ValueError> {
        String::read(value)?.parse().map(Ip).map_err(ValueError::custom)
    }
}

#[derive(Entity, Debug, Clone, PartialEq)]
struct Everything {
    flag: bool,
    small: i8,
    large: u64,
    wide: i128,
    single: f32,
    double: f64,
    text: String,
    bytes: Vec<u8>,
    blobs: Vec<Vec<u8>>,
    time: SystemTime,
    uuid: Uuid,
    reference: Key<Self>,
    place: GeoPoint,
    nothing: Option<String>,
    boxed: Box<u8>,
    holes: Vec<Option<u8>>,
    ordered: BTreeSet<i64>,
    hashed: HashSet<String>,
    map: HashMap<String, Vec<i64>>,
    tree_map: BTreeMap<String, Cents>,
    statuses: Vec<Status>,
    tree: Tree<String>,
    ip: Ip,
    any: Value,
}

fn everything() -> Everything {
    let leaf = Tree { label: "leaf".to_owned(), children: Vec::new() };
    Everything {
        flag: true,
        small: i8::MIN,
        large: i64::MAX as u64,
        wide: i64::MIN.into(),
        single: 0.1,
        double: -0.1,
        text: "žluťoučký 🐎\0".into(),
        bytes: vec![0, 255],
        blobs: vec![vec![], vec![1]],
        time: UNIX_EPOCH - Duration::from_micros(1_500_001),
        uuid: Uuid::from_u128(7),
        reference: key!(Everything, 5),
        place: GeoPoint { latitude: -90.0, longitude: 0.0 },
        nothing: None,
        boxed: Box::new(9),
        holes: vec![Some(1), None],
        ordered: [3, 1].into(),
        hashed: ["a".into(), "b".into()].into(),
        map: [("a".into(), vec![1]), ("b".into(), vec![])].into(),
        tree_map: [("price".into(), Cents(250))].into(),
        statuses: vec![Status::InProgress, Status::Done],
        tree: Tree { label: "root".into(), children: vec![leaf] },
        ip: Ip([10, 0, 0, 1].into()),
        any: Value::Array(vec![1.into(), "two".into()]),
    }
}

#[tokio::test]
async fn every_field_type_comes_back_as_it_went_in() {
    let (fixture, key) = (Fixture::new().await, key!(Everything, "all"));
    fixture.db.put(&key, &everything()).await.unwrap();
    assert_eq!(*fixture.db.get(&key).await.unwrap().unwrap(), everything());

    let raw = fixture.get_raw(&key).await;
    assert_eq!(raw["bytes"], blob([0, 255]));
    assert_eq!(raw["holes"], array([unindexed(int(1)), unindexed(null())]));
    assert_eq!(raw["statuses"], array(["in_progress", "DONE"].map(text).map(unindexed)));
    assert_eq!(raw["tree_map"], unindexed(entity([("price", unindexed(int(250)))])));
    assert_eq!(raw["uuid"], unindexed(text("00000000-0000-0000-0000-000000000007")));
    assert_eq!(raw["nothing"], unindexed(null()));
}

fn seven() -> i64 {
    7
}

#[derive(Entity, Debug, PartialEq)]
#[datastore(kind = "Renamed", rename_all = "camelCase")]
struct Attributes {
    #[datastore(index)]
    first_name: String,
    #[datastore(rename = "desc")]
    notes: String,
    #[datastore(index(unsharded))]
    r#type: Option<SystemTime>,
    #[datastore(default)]
    points: i64,
    #[datastore(default = seven)]
    lives: i64,
    #[datastore(default = "some_seven")]
    bonus: Option<i64>,
    #[datastore(skip)]
    cache: std::sync::OnceLock<u8>,
}

fn some_seven() -> Option<i64> {
    Some(7)
}

#[tokio::test]
async fn attributes_name_index_default_and_skip() {
    let (fixture, key) = (Fixture::new().await, key!(Attributes, "a"));
    assert_eq!(key.kind(), "Renamed");
    let stored = [("firstName", text("Ada")), ("desc", text("hi")), ("points", null())];
    fixture.put_raw(&key, stored).await;
    let mut found = fixture.db.get(&key).await.unwrap().unwrap().into_inner();
    assert_eq!((found.r#type, found.points, found.lives, found.bonus), (None, 0, 7, Some(7)));

    // `None` is a value of its own, which the default must not replace.
    (found.bonus, found.cache) = (None, 1.into());
    fixture.db.put(&key, &found).await.unwrap();
    let again = fixture.db.get(&key).await.unwrap().unwrap();
    assert_eq!((again.bonus, again.cache.get()), (None, None));
    let wanted = [
        ("firstName", text("Ada")),
        ("desc", unindexed(text("hi"))),
        ("type", null()),
        ("points", unindexed(int(0))),
        ("lives", unindexed(int(7))),
        ("bonus", unindexed(null())),
    ];
    assert_eq!(fixture.get_raw(&key).await, named(wanted));
}

#[derive(Entity, Debug)]
#[datastore(kind = "Holder")]
struct Holder<T> {
    held: T,
}

async fn read_as<T: Property + Send + Sync + 'static>(
    fixture: &Fixture,
    stored: pb::Value,
) -> Result<T, String> {
    let key = Key::<Holder<T>>::from_name("h").unwrap();
    fixture.put_raw(&key, [("held", stored)]).await;
    fixture.db.get(&key).await.map(|found| found.unwrap().into_inner().held).map_err(|error| {
        assert_eq!((error.kind(), error.key()), (ErrorKind::Decode, Some(&key.untyped())));
        error.to_string()
    })
}

#[tokio::test]
async fn a_value_is_read_only_if_nothing_is_lost() {
    let it = &Fixture::new().await;
    assert_eq!(read_as::<f64>(it, int(2)).await, Ok(2.0));
    assert_eq!(read_as::<u8>(it, double(2.0)).await, Ok(2));
    assert_eq!(read_as::<Vec<i64>>(it, int(2)).await, Ok(vec![2]));
    assert!(read_as::<f64>(it, int((1 << 53) + 1)).await.is_err());
    assert!(read_as::<f64>(it, int(i64::MAX)).await.is_err());
    assert!(read_as::<f32>(it, double(0.1)).await.is_err());
    assert!(read_as::<i64>(it, double(2.5)).await.is_err());
    assert!(read_as::<i64>(it, double(2f64.powi(63))).await.is_err());
    assert!(read_as::<u8>(it, int(256)).await.is_err());
    assert!(read_as::<u64>(it, int(-1)).await.is_err());
    assert!(read_as::<bool>(it, null()).await.is_err());
    assert!(read_as::<Status>(it, text("lost")).await.is_err());
    assert!(read_as::<SystemTime>(it, int(5)).await.is_err());
    assert!(read_as::<String>(it, value(ValueType::BlobValue(vec![0xff]))).await.is_err());
    let other_kind = value(ValueType::KeyValue(it.raw_key(&key!(Attributes, 1))));
    assert!(read_as::<Key<Everything>>(it, other_kind).await.is_err());

    let tree = entity([("label", int(1)), ("children", array([entity([("label", text("x"))])]))]);
    assert_eq!(
        read_as::<Tree<i64>>(it, tree).await.unwrap_err(),
        r#"Holder("h"): property "held.children[0].label": wanted an integer, found a string"#,
    );
}

async fn refusal<T: Property + Send + Sync + 'static>(held: T) -> String {
    let (db, meter) = db().await.metered();
    let error = db.put(&Key::from_name("h").unwrap(), &Holder { held }).await.unwrap_err();
    assert_eq!((error.kind(), meter.cost().rpcs), (ErrorKind::InvalidValue, 0));
    error.to_string()
}

#[tokio::test]
async fn a_value_that_the_service_cannot_hold_is_refused_by_name() {
    // Each would fit, but an entity that held both could not be read back.
    let halves = [1 << 20, 32 << 20].map(|len| Compressed(vec![0u8; len]));
    assert!(refusal(halves.to_vec()).await.contains(r#""held[1]": an entity's compressed values"#));
    assert!(refusal(u64::MAX).await.contains(r#"property "held": the number does not fit"#));
    assert!(refusal(GeoPoint { latitude: f64::NAN, longitude: 0.0 }).await.contains("latitude"));
    assert!(refusal(UNIX_EPOCH + Duration::from_secs(1 << 40)).await.contains("9999"));
    assert!(refusal(BTreeMap::from([("a.b".to_owned(), 1)])).await.contains(r#""held.a.b""#));
    assert!(refusal(Value::Array(vec![Value::Array(vec![])])).await.contains("array in an array"));
    assert!(refusal("x".repeat(1_048_488)).await.contains(r#"property "held": 1048488 bytes"#));
    assert!(
        refusal(vec!["x".repeat(600_000); 2]).await.contains(r#"property "held": the entity has"#)
    );
}

#[derive(Entity, Debug, Default)]
struct Limited {
    #[datastore(index)]
    title: String,
    #[datastore(index)]
    numbers: Vec<i64>,
    inner: Option<Box<Self>>,
}

#[tokio::test]
async fn the_limits_are_the_services_own() {
    let (db, key) = (db().await, key!(Limited, "a"));
    let nested = |depth| {
        (0..depth).fold(None, |inner, _| Some(Box::new(Limited { inner, ..Limited::default() })))
    };
    let cases: [(&str, &dyn Fn(usize) -> Limited); 3] = [
        ("title", &|over| Limited { title: "x".repeat(1500 + over), ..Limited::default() }),
        ("numbers", &|over| Limited {
            numbers: (0..19_999 + over as i64).collect(),
            ..Limited::default()
        }),
        ("inner", &|over| Limited { inner: nested(20 + over), ..Limited::default() }),
    ];
    for (property, sized) in cases {
        // The emulator allows fewer index entries than Google documents.
        if backend() == Backend::Embedded || property != "numbers" {
            db.put(&key, &sized(0)).await.unwrap();
        }
        let error = db.put(&key, &sized(1)).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidValue);
        assert!(error.to_string().contains(&format!("property \"{property}")), "{error}");
    }
}

#[tokio::test]
async fn times_are_rounded_down_to_microseconds() {
    let (db, key) = (db().await, Key::from_name("h").unwrap());
    let nanos = Duration::from_nanos;
    for (held, wanted) in [
        (UNIX_EPOCH + nanos(1999), UNIX_EPOCH + nanos(1000)),
        (UNIX_EPOCH - nanos(1), UNIX_EPOCH - nanos(1000)),
    ] {
        db.put(&key, &Holder { held }).await.unwrap();
        assert_eq!(db.get(&key).await.unwrap().unwrap().held, wanted);
    }
}

#[tokio::test]
async fn a_record_has_a_run_time_kind_and_the_same_checks() {
    let (db, kind) = (db().await, Kind::new("Loose").unwrap());
    let mut record = Record::new();
    record.set("text", "hi").unwrap().set_with("n", 3, Indexing::Indexed).unwrap();
    assert_eq!(kind_of(record.set("a.b", 1)), ErrorKind::InvalidName);
    assert_eq!(
        kind_of(record.set_with("at", UNIX_EPOCH, Indexing::Indexed)),
        ErrorKind::InvalidValue
    );

    let parent = kind.key(KeyId::random());
    let key = db.allocate_record_ids(&kind, Some(&parent), 1).await.unwrap().remove(0);
    db.insert(&key, record.clone()).await.unwrap();
    let found = db
        .records(&kind)
        .filter(Record::field("n").eq(Value::from(3)))
        .first()
        .await
        .unwrap()
        .unwrap();
    assert_eq!((found.key(), &*found), (&key, &record));
    assert_eq!((found.is_indexed("n"), found.is_indexed("text")), (true, false));

    record.set_legacy("a.b", 1, Indexing::Indexed).unwrap();
    db.put(&key, &record).await.unwrap();
    assert_eq!(
        db.records(&kind).filter(Record::field("a.b").eq(Value::from(1))).count().await.unwrap(),
        1
    );

    record.set("n", "x".repeat(1501)).unwrap();
    assert_eq!(kind_of(db.put(&key, &record).await), ErrorKind::InvalidValue);
}

/// The derives must assume nothing of the scope that they expand in.
#[allow(dead_code, non_camel_case_types)]
mod hostile_scope {
    #![no_implicit_prelude]

    struct Option;
    struct Result;
    struct Some;
    struct None;
    struct Ok;
    struct Vec;
    struct E;

    #[derive(::typed_datastore::Entity)]
    pub struct Model {
        #[datastore(index, default)]
        pub key: i64,
        #[datastore(index)]
        pub fields: bool,
        #[datastore(updated)]
        out: ::std::time::SystemTime,
        value: Choice,
    }

    #[derive(::typed_datastore::Property)]
    enum Choice {
        Match(i64),
        Self_ { entity: i64 },
    }

    #[derive(::typed_datastore::Projection)]
    #[datastore(of = Model)]
    struct Part {
        fields: bool,
    }
}

#[test]
fn a_field_named_key_keeps_its_name() {
    assert_eq!(format!("{:?}", hostile_scope::Model::fields().key()), r#"Field("key")"#);
}
