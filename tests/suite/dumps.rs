//! Dumps: their format, and the jobs that write and load them.

use std::io::Cursor;
use std::time::Duration;

use serde_json::{Value as Json, json};
use typed_datastore::dump::{Header, RawData, RawEntity, Reader, Writer};
use typed_datastore::jobs::{ConversionError, Job, Load, Mapping, Phase};
use typed_datastore::memory::Engine;
use typed_datastore::scale::{Counter, Ramp};
use typed_datastore::{
    Clock, Datastore, Entity, Error, ErrorKind, Key, KeyId, Kind, Record, Rpc, Value, key,
};

use crate::support::*;

const SHOP: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/shop.jsonl");

fn key_in(project: &str, namespace: &str, name: &str) -> Json {
    let mut partition = json!({"projectId": project});
    if !namespace.is_empty() {
        partition["namespaceId"] = namespace.into();
    }
    json!({"partitionId": partition, "path": [{"kind": "Thing", "name": name}]})
}

/// An entity with every type, as it is written for that project and namespace.
fn everything(project: &str, namespace: &str) -> Json {
    let own = key_in(project, namespace, "own");
    let incomplete = json!({"partitionId": own["partitionId"], "path": [{"kind": "Part"}]});
    let doubles =
        json!(["NaN", "Infinity", "-Infinity", -0.0, 5e-324, 0.1, 1.7976931348623157e308]);
    let doubles =
        Vec::from_iter(doubles.as_array().unwrap().iter().map(|it| json!({"doubleValue": it})));
    json!({"key": key_in(project, namespace, "a/b"), "properties": {
        "null": {"nullValue": null, "excludeFromIndexes": true},
        "bool": {"booleanValue": false},
        "least": {"integerValue": i64::MIN.to_string()},
        "most": {"integerValue": i64::MAX.to_string()},
        "doubles": {"arrayValue": {"values": doubles}},
        "first": {"timestampValue": "0001-01-01T00:00:00Z"},
        "last": {"timestampValue": "9999-12-31T23:59:59.999999Z"},
        "a.\u{1b}": {"stringValue": "\"\\\n\0\u{9b}\u{202e}é😀"},
        "long": {"stringValue": "x".repeat(2000), "meaning": 15, "excludeFromIndexes": true},
        "zlib": {"blobValue": "eJwDAAAAAAE=", "meaning": 22, "excludeFromIndexes": true},
        "place": {"geoPointValue": {"latitude": 0.0, "longitude": -180.0}},
        "empty": {"arrayValue": {"values": []}},
        "flags": {"arrayValue": {"values": [
            {"integerValue": "1"}, {"stringValue": "", "excludeFromIndexes": true},
        ]}},
        "own": {"keyValue": own},
        "neighbour": {"keyValue": key_in(project, "neighbour", "n")},
        "foreign": {"keyValue": key_in("elsewhere", "", "f")},
        "inside": {"arrayValue": {"values": [{"entityValue": {"key": incomplete, "properties": {
            "own": {"keyValue": own, "excludeFromIndexes": true},
        }}}]}},
    }})
}

fn thing(name: &str, number: i64) -> String {
    let properties = json!({"number": {"integerValue": number}});
    json!({"key": {"path": [{"kind": "Thing", "name": name}]}, "properties": properties})
        .to_string()
        + "\n"
}

fn things(count: i64) -> String {
    (0..count).map(|number| thing(&format!("t{number}"), number)).collect()
}

fn load(db: &Datastore, text: impl ToString) -> Job<Load<Cursor<String>>> {
    db.load(Cursor::new(text.to_string()))
}

fn kind() -> Kind {
    Kind::new("Thing").unwrap()
}

async fn dump(db: &Datastore, kinds: &[Kind]) -> String {
    let mut file = Vec::new();
    db.dump(kinds, &mut file).await.unwrap();
    String::from_utf8(file).unwrap()
}

fn read(text: &str) -> typed_datastore::Result<Vec<String>> {
    Reader::new(text.as_bytes()).map(|entity| entity?.to_json()).collect()
}

#[tokio::test]
async fn a_load_and_a_dump_lose_nothing_and_move_the_references() {
    let db = db().await.namespace("new").unwrap();
    assert_eq!(load(&db, everything("source", "old")).await.unwrap().changed, 1);
    let file = dump(&db, &[kind()]).await;
    let line = file.lines().nth(1).unwrap();
    assert_eq!(serde_json::from_str::<Json>(line).unwrap(), everything(db.project(), "new"));
    assert!(line.contains("-0.0") && !line.contains(['\u{1b}', '\u{9b}', '\u{202e}']));

    let stored = db.records(&kind()).first().await.unwrap().unwrap();
    assert_eq!(stored.get("own"), Some(&kind().key(KeyId::from_name("own").unwrap()).into()));
    let raw = RawEntity::from(&stored).properties().unwrap();
    assert_eq!((raw["long"].meaning, raw["long"].is_indexed, raw["long"].size), (15, false, 2001));
    assert_eq!(raw["zlib"].inflated(), Some(Vec::new()));
    assert_eq!(raw["bool"].data, RawData::Single(false.into()));
}

#[test]
fn other_spellings_read_alike() {
    let plain = std::fs::read_to_string(SHOP).unwrap();
    let expected = read(&plain).unwrap();
    assert_eq!(expected, Vec::from_iter(plain.lines().filter(|it| it.starts_with("{\"key\""))));
    assert_eq!(read(&format!("\u{feff}{}", plain.replace('\n', "\r\n \r\n"))).unwrap(), expected);
    assert_eq!(read(plain.trim_end()).unwrap(), expected);
    assert_eq!(read(&expected.join("\n")).unwrap(), expected);
    assert_eq!(read(&plain.repeat(2)).unwrap().len(), 2 * expected.len());

    let one = |id: Json, value: Json| {
        let line = json!({"properties": {"p": value}, "key": {"path": [{"kind": "A", "id": id}]}});
        read(&line.to_string()).unwrap()
    };
    for (spelt, usual) in [
        (json!({"integer_value": i64::MAX}), json!({"integerValue": i64::MAX.to_string()})),
        (json!({"nullValue": "NULL_VALUE"}), json!({"nullValue": null})),
        (json!({"doubleValue": "2"}), json!({"doubleValue": 2.0})),
        (json!({"blobValue": "-_8"}), json!({"blobValue": "+/8="})),
        (json!({"arrayValue": {}}), json!({"arrayValue": {"values": []}})),
        (
            json!({"timestampValue": "2024-01-01T02:00:00+02:00"}),
            json!({"timestampValue": "2024-01-01T00:00:00Z"}),
        ),
    ] {
        assert_eq!(one(7.into(), spelt), one("7".into(), usual));
    }
}

#[tokio::test]
async fn a_bad_line_is_named_and_nothing_is_written() {
    let with = |value: &str| {
        format!(r#"{{"key":{{"path":[{{"kind":"A","id":1}}]}},"properties":{{"p":{value}}}}}"#)
    };
    let at = |step: &str| format!(r#"{{"key":{{"path":[{step}]}}}}"#);
    let (engine, db) = embedded();
    for (line, reason) in [
        ("{".to_owned(), "EOF"),
        ("{}".to_owned(), "`key`"),
        (r#"{"name":"hush"}"#.to_owned(), "unknown field"),
        (with(r#""hush""#), "a value with its type"),
        (with("{}"), "no type"),
        (with(r#"{"nullValue":null,"booleanValue":true}"#), "two types"),
        (with(r#"{"booleanValue":"hush"}"#), "a boolean"),
        (with(r#"{"integerValue":"9223372036854775808"}"#), "fits in i64"),
        (with(r#"{"integerValue":1.5}"#), "fits in i64"),
        (with(r#"{"doubleValue":1e999}"#), "fits in f64"),
        (with(r#"{"doubleValue":"-1e999"}"#), "fits in f64"),
        (thing("t0", 7), "an earlier line"),
        (thing("t1", 7), "an earlier line"),
        (json!({"key": key_in("other-project", "", "t1")}).to_string(), "an earlier line"),
        (with(r#"{"blobValue":"hush!"}"#), "base64"),
        (with(r#"{"timestampValue":"hush é"}"#), "timestamp"),
        (with(r#"{"timestampValue":"2023-02-30T00:00:00Z"}"#), "timestamp"),
        (with(r#"{"geoPointValue":{"latitude":91}}"#), "latitude"),
        (with(r#"{"arrayValue":{"values":[{"arrayValue":{}}]}}"#), "array in an array"),
        (with(r#"{"arrayValue":{},"excludeFromIndexes":true}"#), "elements"),
        (with(r#"{"nullValue":null},"p":{"nullValue":null}"#), "twice"),
        (with(r#"{"nullValue":null},"__p__":{"nullValue":null}"#), "reserved"),
        (with(&format!(r#"{{"stringValue":"{}"}}"#, "hush".repeat(400))), "limit of 1500"),
        (with(&r#"{"entityValue":{"properties":{"p":"#.repeat(500)), "recursion"),
        (
            with(
                &(r#"{"entityValue":{"properties":{"p":"#.repeat(21)
                    + r#"{"nullValue":0}"#
                    + &"}}}".repeat(21)),
            ),
            "20 deep",
        ),
        (at(""), "needs a path"),
        (at(r#"{"kind":"A"}"#), "a name or an ID"),
        (at(r#"{"kind":"A","id":0}"#), "zero"),
        (at(r#"{"kind":"A","id":1,"name":"hush"}"#), "not both"),
        (at(r#"{"kind":"A","name":"__hush__"}"#), "reserved"),
        (r#"{"typedDatastoreDump":{"version":2}}"#.to_owned(), "version 2"),
        (r#"{"typedDatastoreEnd":{"entities":2}}"#.to_owned(), "no header"),
        (json!({"key": key_in("p", "other", "b")}).to_string(), "namespaces"),
    ] {
        let error = load(&db, format!("{}\n{line}\n", things(2))).await.unwrap_err();
        let message = error.to_string();
        assert_eq!((error.kind(), error.line()), (ErrorKind::Config, Some(4)), "{message}");
        assert!(message.starts_with("line 4: ") && message.contains(reason), "{message}");
        assert!(!message.contains("hush"), "{message}");
    }
    assert_eq!(engine.total_count(), 0);
}

#[test]
fn a_dump_that_lacks_any_part_is_refused() {
    let mut writer = Writer::new(Vec::new(), &Header::default()).unwrap();
    Reader::new(things(2).as_bytes()).for_each(|it| writer.write(&it.unwrap()).unwrap());
    let whole = String::from_utf8(writer.finish().unwrap()).unwrap();
    assert!(read("\u{feff}\n \n").unwrap_err().to_string().contains("empty"));
    for end in 0..whole.len() - 1 {
        assert!(read(&whole[..end]).unwrap_err().line().is_some(), "{end}");
    }
    for line in whole.split_inclusive('\n') {
        assert!(read(&whole.replace(line, "")).is_err(), "{line}");
    }
    assert!(read(&(whole + &thing("more", 0))).is_err());
}

#[tokio::test]
async fn a_load_overwrites_only_when_asked_and_can_be_run_again() {
    let db = db().await;
    load(&db, thing("t7", -1) + &things(5)).await.unwrap();
    let again = load(&db, things(60)).await.unwrap();
    assert_eq!((again.rows, again.changed, again.spared), (60, 54, 6));
    let key = kind().key(KeyId::from_name("t7").unwrap());
    let number = async || db.get(&key).await.unwrap().unwrap().get("number").cloned();
    assert_eq!(number().await, Some(Value::Integer(-1)));
    assert_eq!(load(&db, things(60)).overwrite().await.unwrap().changed, 60);
    assert_eq!(number().await, Some(Value::Integer(7)));
    assert_eq!(read(&dump(&db, &[kind()]).await).unwrap().len(), 60);
}

#[tokio::test]
async fn a_load_keeps_the_indexes_of_a_catalog_and_never_writes_one() {
    #[derive(Entity)]
    struct Thing {
        #[datastore(unique, index(sharded = 4))]
        number: i64,
    }
    let db = Datastore::in_memory();
    db.put(&key!(Thing, "first"), &Thing { number: 100 }).await.unwrap();
    assert_eq!(read(&dump(&db, &[]).await).unwrap().len(), 1);
    let catalogs = Kind::new("TypedDatastoreCatalog").unwrap();
    let refused = db.dump(std::slice::from_ref(&catalogs), Vec::new()).await;
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::Misuse);

    let catalog = db.records(&catalogs).raw().first().await.unwrap().unwrap().to_json().unwrap();
    let empty = Datastore::in_memory();
    assert_eq!(load(&empty, things(3) + &catalog).await.unwrap().changed, 3);
    assert_eq!(empty.records(&catalogs).count().await.unwrap(), 0);

    load(&db, things(3)).await.unwrap();
    let number = Thing::fields().number();
    assert_eq!(db.query::<Thing>().filter(number.ge(1)).count().await.unwrap(), 3);
    assert!(db.get_by(number, 2).await.unwrap().is_some());
    let taken = load(&db, thing("other", 100)).await.unwrap_err();
    assert_eq!((taken.kind(), taken.property()), (ErrorKind::AlreadyExists, Some("number")));
}

#[tokio::test]
async fn fixtures_load_in_one_line_and_namespaces_stay_apart() {
    let db = Datastore::in_memory_from(SHOP).await.unwrap();
    assert_eq!(db.query::<Record>().fetch(100).await.unwrap().len(), 11);
    let missing = Datastore::in_memory_from("no-such.jsonl").await.unwrap_err();
    assert!(missing.to_string().starts_with("no-such.jsonl: "));

    let (engine, db) = embedded();
    let tenants = ["a", "", "b", "a"].iter().zip(1..).map(|(namespace, id)| {
        let key = json!({"partitionId": {"namespaceId": namespace}, "path": [{"kind": "Thing", "id": id}]});
        json!({"key": key, "properties": {"same": {"keyValue": {"path": key["path"]}}}}).to_string() + "\n"
    });
    load(&db, tenants.collect::<String>()).all_namespaces().await.unwrap();
    assert_eq!(engine.count(Rpc::ReserveIds), 4);
    let rows = db.namespace("a").unwrap().records(&kind()).fetch(9).await.unwrap();
    assert!(
        rows.len() == 2 && rows.iter().all(|it| it.get("same") == Some(&it.key().clone().into()))
    );
    assert_eq!(db.dump(&[], Vec::new()).await.unwrap().rows, 1);
    assert_eq!(db.dump(&[], Vec::new()).all_namespaces().await.unwrap().rows, 4);
}

#[tokio::test(start_paused = true)]
async fn a_dump_is_one_snapshot_and_says_when_that_expires() {
    let engine = Engine::new();
    engine.set_clock(Clock::running_from(std::time::UNIX_EPOCH + Duration::from_secs(1 << 30)));
    engine.limit_query_batches(10);
    let db = engine.datastore();
    load(&db, things(50)).await.unwrap();
    let before = read(&dump(&db, &[]).await).unwrap();
    let slow = || Ramp::new().up_to(1).unwrap();

    let mut file = Vec::new();
    let edit = async {
        tokio::time::sleep(Duration::from_secs(5)).await;
        load(&db, thing("t9", -1) + &thing("z", 0)).overwrite().await.unwrap();
    };
    let job = db.dump(&[], &mut file).batch_size(1).ramp(slow());
    tokio::join!(job.into_future(), edit).0.unwrap();
    assert_eq!(read(str::from_utf8(&file).unwrap()).unwrap(), before);

    let mut file = Vec::new();
    let wait = async {
        tokio::time::sleep(Duration::from_secs(5)).await;
        engine.clock().advance(Duration::from_secs(3600));
    };
    let job = db.dump(&[], &mut file).batch_size(1).ramp(slow());
    let error = tokio::join!(job.into_future(), wait).0.unwrap_err();
    assert!(error.to_string().contains("snapshot has expired"), "{error}");
    assert!(read(str::from_utf8(&file).unwrap()).unwrap_err().to_string().contains("cut short"));
}

#[tokio::test]
async fn a_sample_comes_from_all_over_the_kind() {
    let db = Datastore::in_memory();
    let key = |id| kind().key(KeyId::from_id(id).unwrap());
    db.bulk_write((1..=2000).map(|id| (key(id), Record::new()))).await.unwrap();
    // The service has marked enough keys for the first, and too few for the second.
    for size in [8, 100] {
        let sample: Vec<Key<Record>> = db.sample_keys(&kind(), size).await.unwrap();
        assert_eq!(sample.len(), size);
        assert!(sample.is_sorted() && sample[0] < key(800) && sample[size - 1] > key(1200));
    }
    assert_eq!(db.sample_keys(&kind(), 5000).await.unwrap().len(), 2000);
}

#[derive(Entity, Clone)]
struct Banner {
    text: String,
}

#[tokio::test]
async fn a_counter_is_spared_or_replaced_whole() {
    let db = Datastore::in_memory();
    let narrow = db.counter("visits").unwrap().with_shards(2).unwrap();
    let wide = db.counter("visits").unwrap().with_shards(21).unwrap();
    let add = async |counter: &Counter, times| {
        for _ in 0..times {
            counter.add(1).await.unwrap();
        }
    };
    add(&narrow, 3).await;
    let early = dump(&db, &[]).await;
    add(&wide, 100).await;
    let late = dump(&db, &[]).await;

    load(&db, &early).overwrite().await.unwrap();
    assert_eq!((narrow.total().await.unwrap(), wide.total().await.unwrap()), (3, 3));
    let shards = db.records(&Kind::new("TypedDatastoreShard").unwrap()).fetch(99).await.unwrap();
    assert!(shards.iter().all(|it| it.get("~width") == Some(&Value::Integer(21))));

    let plain = load(&db, &late).await.unwrap();
    assert_eq!((plain.changed, wide.total().await.unwrap()), (0, 3));
    load(&db, &late).overwrite().await.unwrap();
    assert_eq!(narrow.total().await.unwrap(), 103);
    narrow.reset().await.unwrap();
    assert_eq!(wide.total().await.unwrap(), 0);

    let other = db.namespace("other").unwrap();
    assert_eq!(load(&other, &late).await.unwrap().changed, plain.spared);
    assert_eq!(other.counter("visits").unwrap().total().await.unwrap(), 103);
}

#[tokio::test]
async fn a_replica_is_spared_or_replaced_whole() {
    let db = db().await;
    let kinds = [Kind::new("TypedDatastoreReplica").unwrap()];
    let put = async |copies, text: &str| {
        db.replicated("site", copies).unwrap().put(&Banner { text: text.into() }).await.unwrap();
        dump(&db, &kinds).await
    };
    let wide = put(11, "wide").await;
    let narrow = put(2, "narrow").await;
    let stored = async || read(&dump(&db, &kinds).await).unwrap();
    assert_eq!(load(&db, &wide).await.unwrap().spared, 11);
    assert_eq!(stored().await, read(&narrow).unwrap());
    for file in [wide, narrow] {
        load(&db, &file).overwrite().await.unwrap();
        assert_eq!(stored().await, read(&file).unwrap());
    }
}

#[derive(Entity)]
struct Old {}

#[derive(Entity)]
struct New {}

struct Renaming;

impl Mapping for Renaming {
    type Old = Old;
    type New = New;

    fn new_key(&self, old: &Key<Old>) -> Option<Key<New>> {
        Some(Key::new(old.key_id()))
    }

    fn old_key(&self, new: &Key<New>) -> Option<Key<Old>> {
        Some(Key::new(new.key_id()))
    }

    fn to_new(&self, _: &Old) -> Result<New, ConversionError> {
        Ok(New {})
    }

    fn to_old(&self, _: &New, _: Option<&Old>) -> Result<Old, ConversionError> {
        Ok(Old {})
    }
}

#[tokio::test(start_paused = true)]
async fn a_load_that_could_hide_entities_of_a_migration_is_refused() {
    let db = Datastore::in_memory();
    let refused = async |db: &Datastore, file: &str, reason: &str| {
        let before = read(&dump(db, &[]).await).unwrap();
        for job in [load(db, file), load(db, file).overwrite()] {
            let error = job.await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Config);
            assert!(error.to_string().contains(reason), "{error}");
        }
        assert_eq!(read(&dump(db, &[]).await).unwrap(), before);
    };
    db.put(&key!(Old, "a"), &Old {}).await.unwrap();
    let unopened = dump(&db, &[]).await;
    let migration = db.migration("m", Renaming).await.unwrap();
    let mut files = vec![dump(&db, &[]).await];
    load(&db, &unopened).await.unwrap();
    for phase in [Phase::DualWrites, Phase::ParallelReads, Phase::NewOnly] {
        migration.run_to(phase, 10).await.unwrap();
        refused(&db, &unopened, "the dump has no phase").await;
        for file in &files {
            refused(&db, file, &format!("in the dump and in {phase:?} here")).await;
        }
        let file = dump(&db, &[]).await;

        let copy = Datastore::in_memory();
        assert_eq!(load(&copy, &file).await.is_err(), phase == Phase::ParallelReads);
        for _ in 0..2 {
            load(&copy, &file).overwrite().await.unwrap();
        }
        let copied = copy.migration("m", Renaming).await.unwrap();
        assert!(copied.get(&key!(New, "a")).await.unwrap().is_some());

        let unmigrated = Datastore::in_memory();
        unmigrated.put(&key!(Old, "own"), &Old {}).await.unwrap();
        refused(&unmigrated, &file, "could hide the entities of \"Old\"").await;
        unmigrated.migration("m", Renaming).await.unwrap();
        refused(&unmigrated, &file, "in OldOnly here").await;
        files.push(file);
    }
}

#[tokio::test]
async fn job_runs_stay_in_their_database() {
    let bill = async |db: &Datastore| {
        db.query::<Old>().scan("bill", async |_| Ok::<_, Error>(())).await.unwrap().rows
    };
    let db = Datastore::in_memory();
    db.put(&key!(Old, "a"), &Old {}).await.unwrap();
    assert_eq!(bill(&db).await, 1);
    let file = dump(&db, &[]).await;
    assert!(!file.contains("TypedDatastore"));

    let all = db.query::<Record>().raw().fetch(99).await.unwrap();
    let lines = String::from_iter(all.iter().map(|it| it.to_json().unwrap() + "\n"));
    assert!(lines.contains("TypedDatastoreJobRun"));
    let other = Datastore::in_memory();
    assert_eq!(load(&other, lines).await.unwrap().kinds, [Kind::new("Old").unwrap()]);
    assert_eq!(bill(&other).await, 1);
}

#[tokio::test]
async fn a_backup_is_restored_after_unique_values_changed_hands() {
    #[derive(Entity)]
    struct Seat {
        #[datastore(unique)]
        row: i64,
        #[datastore(unique)]
        ticket: i64,
    }
    let db = db().await;
    let key = |id| Key::<Seat>::from_name(format!("s{id}")).unwrap();
    let arrange = async |seats: [(i64, i64); 7]| {
        let writes = db.writes();
        for (id, (row, ticket)) in (0..).zip(seats) {
            writes.put(&key(id), &Seat { row, ticket }).unwrap();
        }
        db.commit(writes).await.unwrap();
    };
    arrange([0, 1, 2, 3, 4, 5, 6].map(|it| (it, it))).await;
    let kinds = [Kind::new("Seat").unwrap()];
    let backup = dump(&db, &kinds).await;
    // A swap that is tied to a ring of three by the other field, and a chain.
    arrange([(1, 0), (0, 2), (3, 1), (4, 3), (2, 4), (6, 5), (7, 6)]).await;
    assert_eq!(load(&db, &backup).overwrite().await.unwrap().changed, 7);
    assert_eq!(read(&dump(&db, &kinds).await).unwrap(), read(&backup).unwrap());
    for id in 0..7 {
        let seat = db.get_by(Seat::fields().row(), id).await.unwrap().unwrap();
        assert_eq!((seat.key().name(), seat.ticket), (key(id).name(), id));
    }

    db.delete(&key(0)).await.unwrap();
    db.put(&key(9), &Seat { row: 0, ticket: 9 }).await.unwrap();
    let taken = load(&db, &backup).overwrite().await.unwrap_err();
    assert_eq!((taken.kind(), taken.property()), (ErrorKind::PartlyStored, Some("row")));
    assert!(taken.to_string().contains("change or delete the one"), "{taken}");
}
