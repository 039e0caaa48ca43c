//! The hand-written codec against Google's generated types, on seeded random entities.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use fastrand::Rng;
use prost::Message;
use typed_datastore::{
    Datastore, Entity, ErrorKind, GeoPoint, Indexing, Key, KeyId, Kind, Record, Value, key,
};

use crate::support::mock::{Mock, Reply};
use crate::support::*;

/// Makes each value twice: as the library's, and independently as the generated type.
struct Generator<'a> {
    rng: Rng,
    fixture: &'a Fixture,
}

impl Generator<'_> {
    /// Lengths gather where a varint grows by a byte.
    fn len(&mut self, most: usize) -> usize {
        let near = self.rng.choice([0, 5, 5, 5, 110, 16_370]).unwrap();
        (near + self.rng.usize(..24)).min(most)
    }

    fn text(&mut self, most: usize) -> String {
        let ascii = "x".repeat(self.len(most - 4));
        if self.rng.bool() { ascii } else { format!("{ascii}{}", self.rng.char(..)) }
    }

    fn integer(&mut self) -> i64 {
        self.rng.i64(..) >> self.rng.u32(..64)
    }

    fn key(&mut self) -> Key<Record> {
        let kind = Kind::new(format!("K{}", self.rng.char('à'..'ž'))).unwrap();
        let id = match self.rng.bool() {
            true => KeyId::legacy_id(self.integer() | 1),
            false => KeyId::legacy_name(format!("n{}", self.text(200))),
        };
        if self.rng.u8(..3) == 0 {
            kind.key_below(&self.key(), id.unwrap())
        } else {
            kind.key(id.unwrap())
        }
    }

    fn value(&mut self, depth: u8, indexed: bool, in_array: bool) -> (Value, pb::Value) {
        let most = if indexed { 1500 } else { 20_000 };
        let (ours, theirs) = match self.rng.u8(..if depth == 0 { 9 } else { 12 }) {
            0 => (Value::Null, ValueType::NullValue(0)),
            1 => twice(self.rng.bool(), ValueType::BooleanValue),
            2 => twice(self.integer(), ValueType::IntegerValue),
            3 => twice(self.integer() as f64 / self.rng.f64(), ValueType::DoubleValue),
            4 => twice(self.text(most), ValueType::StringValue),
            5 => twice(vec![self.rng.u8(..); self.len(most)], ValueType::BlobValue),
            6 => {
                let span = Duration::from_micros(
                    self.rng.u64(..60_000_000_000_000_000) >> self.rng.u32(..60),
                );
                let time = if self.rng.bool() { UNIX_EPOCH + span } else { UNIX_EPOCH - span };
                twice(time, |time| ValueType::TimestampValue(time.into()))
            }
            7 => {
                let point =
                    GeoPoint { latitude: self.rng.i8(-90..=90).into(), longitude: self.rng.f64() };
                let mut theirs = ValueType::GeoPointValue(Default::default());
                if let ValueType::GeoPointValue(it) = &mut theirs {
                    (it.latitude, it.longitude) = (point.latitude, point.longitude);
                }
                (point.into(), theirs)
            }
            8 => twice(self.key(), |key| ValueType::KeyValue(self.fixture.raw_key(&key))),
            9 | 10 if !in_array => {
                let count = self.rng.usize(..5);
                let (ours, theirs): (Vec<_>, Vec<_>) =
                    (0..count).map(|_| self.value(depth - 1, indexed, true)).unzip();
                return (ours.into(), array(theirs));
            }
            _ => {
                let (record, properties) = self.record(depth - 1, indexed);
                (record.into(), ValueType::EntityValue(pb::Entity { key: None, properties }))
            }
        };
        (ours, pb::Value { exclude_from_indexes: !indexed, ..value(theirs) })
    }

    fn record(&mut self, depth: u8, may_index: bool) -> (Record, HashMap<String, pb::Value>) {
        let (mut record, mut properties) = (Record::new(), HashMap::new());
        for at in 0..self.rng.usize(..7) {
            let (name, indexed) =
                (format!("{at}{}", "é".repeat(self.len(70))), may_index && self.rng.bool());
            let (ours, theirs) = self.value(depth, indexed, false);
            record
                .set_with(
                    &name,
                    ours,
                    if indexed { Indexing::Unsharded } else { Indexing::Unindexed },
                )
                .unwrap();
            properties.insert(name, theirs);
        }
        (record, properties)
    }
}

fn twice<T: Clone + Into<Value>>(it: T, theirs: impl FnOnce(T) -> ValueType) -> (Value, ValueType) {
    (it.clone().into(), theirs(it))
}

#[tokio::test]
async fn the_codec_agrees_with_the_generated_types_both_ways() {
    let fixture = Fixture::new().await;
    for seed in 0..if backend() == Backend::Embedded { 1000 } else { 100 } {
        let mut generator = Generator { rng: Rng::with_seed(seed), fixture: &fixture };
        let (key, (record, properties)) = (generator.key(), generator.record(3, true));

        fixture.db.put(&key, &record).await.unwrap();
        assert_eq!(fixture.get_raw(&key).await, properties, "seed {seed}");

        fixture
            .put_raw(&key, properties.iter().map(|(name, value)| (name.as_str(), value.clone())))
            .await;
        assert_eq!(*fixture.db.get(&key).await.unwrap().unwrap(), record, "seed {seed}");
    }
}

#[derive(Entity, Debug, Clone, PartialEq)]
struct Typed {
    #[datastore(index(sharded = 4))]
    at: SystemTime,
    text: String,
    owner: Option<Key<Self>>,
    place: GeoPoint,
    children: Vec<Self>,
}

/// Serves whatever bytes it is given as the properties of the entity that is asked for.
async fn serving(properties: Arc<Mutex<Vec<u8>>>) -> (Mock, Datastore) {
    let mock = Mock::start(move |call| {
        let field = |number: u8, bytes: &[u8]| {
            let mut out = vec![number << 3 | 2];
            prost::encode_length_delimiter(bytes.len(), &mut out).unwrap();
            [&out, bytes].concat()
        };
        let key = pb::LookupRequest::decode(call.message).unwrap().keys.remove(0);
        let entity = [field(1, &key.encode_to_vec()), properties.lock().unwrap().clone()].concat();
        let result = [field(1, &entity), vec![4 << 3, 1]].concat();
        std::future::ready(Reply::Message(Bytes::from(field(1, &result))))
    })
    .await;
    let db = Datastore::builder("damaged").endpoint(mock.url()).connect().await.unwrap();
    (mock, db)
}

#[tokio::test]
async fn damaged_bytes_give_an_error_and_never_a_panic() {
    let (fixture, key) = (Fixture::new().await, key!(Typed, "a"));
    let leaf = Typed {
        at: SystemTime::now(),
        text: "héllo".into(),
        owner: Some(key.clone()),
        place: GeoPoint::default(),
        children: vec![],
    };
    fixture
        .db
        .put(&key, &Typed { children: vec![leaf.clone(), leaf.clone()], ..leaf })
        .await
        .unwrap();
    let whole = pb::Entity { key: None, properties: fixture.get_raw(&key).await }.encode_to_vec();

    let served = Arc::new(Mutex::new(Vec::new()));
    let (_mock, db) = serving(served.clone()).await;
    let (mut rng, mut refused) = (Rng::with_seed(1), 0);
    for _ in 0..1500 {
        let mut damaged = whole.clone();
        let at = rng.usize(..damaged.len());
        match rng.u8(..4) {
            0 => damaged.truncate(at),
            1 => damaged[at] ^= 1 << rng.u8(..8),
            2 => damaged.insert(at, rng.u8(..)),
            _ => drop(damaged.splice(at..at, [0xff; 11])),
        }
        *served.lock().unwrap() = damaged;
        if let Ok(Some(record)) = db.get(&key.untyped()).await {
            drop(db.writes().save(&record));
        }
        match db.get(&key).await {
            Ok(found) => drop(db.writes().save(&found.unwrap())),
            Err(error) => refused += usize::from(error.kind() == ErrorKind::Decode),
        }
    }
    assert!(refused > 1000, "only {refused} were refused");
}

#[tokio::test]
async fn nesting_without_end_is_refused_before_the_stack_runs_out() {
    // Each level is an entity with the one property `a`. It is built inside out, and reversed.
    let mut reversed = Vec::new();
    for _ in 0..50_000 {
        for header in [&[6 << 3 | 2][..], &[1 << 3 | 2, 1, b'a', 2 << 3 | 2], &[3 << 3 | 2]] {
            let mut prefix = header.to_vec();
            prost::encode_length_delimiter(reversed.len(), &mut prefix).unwrap();
            reversed.extend(prefix.iter().rev());
        }
    }
    reversed.reverse();
    let (_mock, db) = serving(Arc::new(Mutex::new(reversed))).await;
    let error = db.get(&key!(Typed, "a").untyped()).await.unwrap_err();
    assert!(error.to_string().contains("nested deeper than the service allows"));
}
