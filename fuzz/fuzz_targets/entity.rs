//! Any bytes as an entity, through a read, an edit and the merge.
//!
//! Each input is used as it is, and as the recipe for a well-formed entity. For that one, what a
//! save sends must read back as the value that was saved.

#![no_main]

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::io::Read;
use std::time::SystemTime;

use googleapis_tonic_google_datastore_v1::google::datastore::v1 as pb;
use libfuzzer_sys::arbitrary::{Result, Unstructured};
use pb::value::ValueType;
use prost::Message;
use typed_datastore::fuzzing::{read, write};
use typed_datastore::{Compressed, Entity, GeoPoint, Json, Key, Property, Record, Value, key};

#[derive(Entity, Debug)]
struct Model {
    #[datastore(index, alias = "old")]
    n: Option<i64>,
    #[datastore(index(sharded = 4))]
    t: Option<SystemTime>,
    s: Option<String>,
    z: Option<Compressed<Vec<u8>>>,
    j: Option<Json<serde_json::Value>>,
    k: Option<Key<Record>>,
    g: Option<GeoPoint>,
    #[datastore(index)]
    a: Option<Inner>,
    #[datastore(index)]
    b: Vec<Option<Inner>>,
    #[datastore(dotted)]
    c: Vec<Inner>,
    m: BTreeMap<String, Inner>,
    e: Option<Shape>,
}

#[derive(Property, Debug, Clone, Default)]
struct Inner {
    #[datastore(index)]
    n: Option<i64>,
    s: BTreeSet<String>,
    a: Option<Box<Leaf>>,
}

#[derive(Property, Debug, Clone)]
struct Leaf {
    n: Option<f64>,
    v: Value,
}

#[derive(Property, Debug)]
#[datastore(tag = "s")]
enum Shape {
    #[datastore(rename = "")]
    Empty,
    #[datastore(rename = "x")]
    Full { b: Vec<Inner> },
}

const NAMES: &[&str] = &[
    "n", "old", "t", "s", "z", "j", "k", "g", "a", "b", "c", "m", "e", "v", "other", "a.n", "a.s",
    "a.a.n", "a.other", "b.n", "b.other", "c.n", "c.a.n", "c.other",
];

fn entity(recipe: &mut Unstructured<'_>, depth: u8) -> Result<pb::Entity> {
    let mut entity = pb::Entity::default();
    for _ in 0..recipe.int_in_range(0..=5)? {
        entity.properties.insert(recipe.choose(NAMES)?.to_string(), value(recipe, depth, true)?);
    }
    Ok(entity)
}

fn value(recipe: &mut Unstructured<'_>, depth: u8, may_be_array: bool) -> Result<pb::Value> {
    let mut meaning = *recipe.choose(&[0, 0, 7, 15, 22])?;
    let mut exclude_from_indexes = recipe.arbitrary()?;
    let value_type = match recipe.int_in_range(0..=8)? {
        1 => ValueType::IntegerValue(recipe.arbitrary::<i8>()?.into()),
        2 => ValueType::DoubleValue(recipe.arbitrary()?),
        3 => ValueType::StringValue(
            recipe.choose(&["", "x", "[1]"])?.repeat(recipe.int_in_range(1..=2)?),
        ),
        4 => ValueType::BlobValue(recipe.arbitrary()?),
        5 => {
            let plain = std::io::repeat(b'1').take(1 << recipe.int_in_range(0..=12)?);
            let mut blob = Vec::new();
            flate2::read::ZlibEncoder::new(plain, Default::default())
                .read_to_end(&mut blob)
                .unwrap();
            ValueType::BlobValue(blob)
        }
        6 => {
            let seconds = recipe.arbitrary::<i32>()?.into();
            ValueType::TimestampValue(prost_types::Timestamp { seconds, nanos: 0 })
        }
        7 if depth < 20 => ValueType::EntityValue(entity(recipe, depth + 1)?),
        8 if may_be_array => {
            (meaning, exclude_from_indexes) = (0, false);
            let values = (0..recipe.int_in_range(0..=4)?).map(|_| value(recipe, depth, false));
            ValueType::ArrayValue(pb::ArrayValue { values: values.collect::<Result<_>>()? })
        }
        _ => ValueType::NullValue(0),
    };
    Ok(pb::Value { meaning, exclude_from_indexes, value_type: Some(value_type) })
}

fn edit_model(model: &mut Model, choice: u8) {
    let fresh = Inner { n: Some(1000), ..Inner::default() };
    match choice % 10 {
        0 => model.n = Some(1000),
        1 => model.a = model.a.take().xor(Some(fresh)),
        2 => model.a.iter_mut().chain(model.m.values_mut()).for_each(|it| it.a = None),
        3 => model.b.reverse(),
        4 => model.b.insert(0, Some(fresh)),
        5 => model.b.iter_mut().flatten().chain(&mut model.c).for_each(|it| it.n = Some(1000)),
        6 => drop((model.b.pop(), model.c.pop(), model.m.pop_first())),
        7 => (model.s, model.z) = (Some("long".repeat(400)), Some(vec![1].into())),
        8 => model.e = Some(Shape::Full { b: vec![fresh] }),
        _ => {}
    }
}

fn edit_record(record: &mut Record, choice: u8) {
    let name = NAMES[usize::from(choice) % NAMES.len()];
    if let Some(Value::Array(mut values)) = record.get(name).cloned() {
        values.reverse();
        record.set(name, values).unwrap();
    }
}

fn save<T: Entity + Debug>(key: Key<T>, bytes: &[u8], check: bool, edit: impl FnOnce(&mut T)) {
    let Ok(mut stored) = read(key.clone(), bytes) else { return };
    edit(&mut stored);
    let Ok(written) = write(&stored) else { return };
    if check {
        let show = |bytes| pb::Entity::decode(bytes).unwrap();
        let again = read(key, &written).map(|again| shown(&*again));
        let (before, after) = (show(bytes), show(&written));
        assert_eq!(again.ok(), Some(shown(&*stored)), "\nbefore: {before:?}\nafter: {after:?}");
    }
}

/// `Debug`, in which NaN equals itself.
fn shown(value: &impl Debug) -> String {
    format!("{value:?}")
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&choice, bytes)) = bytes.split_first() else { return };
    let built = entity(&mut Unstructured::new(bytes), 0).unwrap_or_default().encode_to_vec();
    for (bytes, check) in [(bytes, false), (&built, true)] {
        save(key!(Model, 1), bytes, check, |model| edit_model(model, choice));
        save(key!(Model, 1).untyped(), bytes, false, |record| edit_record(record, choice));
    }
});
