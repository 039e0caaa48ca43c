//! The forms in which each of Google's clients stores a value.

use std::io::repeat;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use prost::Message;
use typed_datastore::{Compressed, ErrorKind, Property, Undeclared};

use super::*;

#[derive(Entity, Debug)]
#[datastore(shared)]
struct One<V> {
    #[datastore(unindexed)]
    v: V,
}

/// Asserts that `stored` reads as `expected`, and that a save leaves it alone.
async fn reads_as<V>(stored: impl Into<Option<pb::Value>>, expected: V)
where
    V: Property + PartialEq + std::fmt::Debug + Send + Sync + 'static,
{
    let it = Existing::<One<V>>::new(stored.into().map(|stored| ("v", stored))).await;
    it.changes(|it| assert_eq!(it.v, expected), []).await;
}

async fn is_refused<V: Property + Send + Sync + 'static>(stored: pb::Value) {
    let it = Existing::<One<V>>::new([("v", stored)]).await;
    assert_eq!(kind_of(it.read().await), ErrorKind::Decode);
}

#[derive(Property, Debug, PartialEq)]
#[datastore(shared)]
struct Inner {
    #[datastore(unindexed)]
    n: Option<i64>,
}

#[derive(Property)]
#[datastore(shared)]
struct InnerWithRest {
    #[datastore(unindexed)]
    n: Option<i64>,
    #[datastore(rest)]
    rest: Undeclared,
}

#[tokio::test]
async fn nulls_omissions_and_single_values() {
    reads_as(null(), None::<i64>).await;
    reads_as(None, None::<Inner>).await;
    for nothing in [None, Some(null()), Some(array([]))] {
        reads_as(nothing, Vec::<String>::new()).await;
    }
    reads_as(text("only"), vec!["only".to_owned()]).await;
    reads_as(entity([("n", int(1))]), vec![Inner { n: Some(1) }]).await;
    is_refused::<i64>(null()).await;
    is_refused::<i64>(array([int(1)])).await;
}

#[tokio::test]
async fn numbers_and_times_are_read_only_without_loss() {
    reads_as(int(2), 2.0).await;
    reads_as(array([int(2), double(2.5)]), vec![2.0, 2.5]).await;
    is_refused::<f64>(int((1 << 53) + 1)).await;
    is_refused::<i64>(double(2.5)).await;
    reads_as(timestamp(1, 5_000_000), UNIX_EPOCH + Duration::from_millis(1005)).await;
    let far = 300_000_000_000_000_000;
    let it = Existing::<One<SystemTime>>::new([("v", meaning(7, int(far)))]).await;
    it.changes(|it| assert_eq!(it.v, UNIX_EPOCH + Duration::from_micros(far as u64)), []).await;
}

#[tokio::test]
async fn compressed_blobs() {
    let packed = || zlib("naïve".as_bytes());
    reads_as(meaning(22, packed()), "naïve".to_owned()).await;
    reads_as(array([meaning(22, packed())]), vec!["naïve".as_bytes().to_vec()]).await;
    for stored in [meaning(22, packed()), packed(), blob("naïve"), text("naïve")] {
        reads_as(stored, Compressed("naïve".to_owned())).await;
    }
    is_refused::<Vec<u8>>(meaning(22, blob("not zlib"))).await;
    let Some(ValueType::BlobValue(whole)) = packed().value_type else { panic!() };
    is_refused::<Vec<u8>>(meaning(22, blob(&whole[..whole.len() - 6]))).await;

    let it = Existing::<One<Compressed<String>>>::new([("v", text("old"))]).await;
    it.changes(|it| *it.v = "naïve".into(), [("v", meaning(22, packed()))]).await;
    it.refuses(|it| *it.v = "x".repeat(33 << 20), "32 MiB").await;
    let it = Existing::<One<Vec<u8>>>::new([("v", meaning(22, packed()))]).await;
    it.changes(|it| it.v = vec![1], [("v", blob([1]))]).await;
}

#[tokio::test]
async fn a_zlib_file_of_the_users_own_is_not_inflated() {
    #[derive(Property, Debug, PartialEq)]
    #[datastore(shared)]
    struct File {
        #[datastore(unindexed)]
        data: Compressed<Vec<u8>>,
    }
    let stored = || zlib(&b"content"[..]);
    let Some(ValueType::BlobValue(file)) = stored().value_type else { panic!() };
    let data = || Compressed(file.to_vec());
    reads_as(stored(), data()).await;
    reads_as(array([stored()]), vec![data()]).await;
    reads_as(array([entity([("data", stored())])]), vec![File { data: data() }]).await;

    let it = Existing::<One<Option<Compressed<Vec<u8>>>>>::new([]).await;
    it.fixture.db.update(&it.key, |it| it.v = Some(data())).await.unwrap();
    assert_eq!(it.read().await.unwrap().v, Some(data()));

    // NDB does not mark what it compresses in its parallel arrays.
    let it = Existing::<One<Vec<File>>>::new([("v.data", array([stored()]))]).await;
    assert_eq!(*it.read().await.unwrap().v[0].data, b"content");
}

#[tokio::test]
async fn the_blobs_of_an_entity_cannot_inflate_without_bound() {
    let bomb = meaning(22, zlib(repeat(0).take(1 << 20)));
    is_refused::<Vec<Vec<u8>>>(array(vec![bomb; 500])).await;
}

#[tokio::test]
async fn ndbs_serialized_entities() {
    let members = |n| [("n", n), ("extra", text("e"))];
    let bytes = pb::Entity { key: None, properties: named(members(int(1))) }.encode_to_vec();
    for stored in [blob(bytes.clone()), meaning(22, zlib(&*bytes))] {
        reads_as(stored.clone(), Inner { n: Some(1) }).await;
        let edited = || unindexed(entity(members(unindexed(int(2)))));
        let it = Existing::<One<Inner>>::new([("v", stored.clone())]).await;
        it.changes(|it| it.v.n = Some(2), [("v", edited())]).await;
        let it = Existing::<One<Vec<Inner>>>::new([("v", array([stored.clone()]))]).await;
        it.refuses(|it| it.v[0].n = Some(2), ADD_REST).await;
        let it = Existing::<One<Vec<InnerWithRest>>>::new([("v", array([stored]))]).await;
        it.changes(|it| it.v[0].n = Some(2), [("v", array([edited()]))]).await;
    }
    // Python 2's NDB serialized another message, which must not pass for an empty entity.
    is_refused::<Inner>(blob(*b"\x6a\x00\x72\x03\x1a\x01n")).await;
}

#[tokio::test]
async fn objectifys_subclasses_and_enums() {
    #[derive(Property, Debug, PartialEq)]
    #[datastore(rename_all = "SCREAMING_SNAKE_CASE")]
    enum Coat {
        Short,
        VeryLong,
    }
    #[derive(Entity, Debug)]
    #[datastore(shared, tag = "^d")]
    enum Animal {
        Cat {
            #[datastore(unindexed)]
            coat: Coat,
        },
    }
    let it = Existing::new([
        ("^d", unindexed(text("Cat"))),
        ("^i", array([text("Mammal"), text("Cat")])),
        ("coat", unindexed(text("SHORT"))),
    ]);
    let grow = |Animal::Cat { coat }: &mut Animal| *coat = Coat::VeryLong;
    it.await.changes(grow, [("coat", unindexed(text("VERY_LONG")))]).await;
}

#[tokio::test]
async fn json_blobs() {
    use std::collections::HashMap;

    use typed_datastore::Json;

    type Scores = Json<HashMap<String, Option<f64>>>;
    let (spaced, scores) =
        (r#"{"b": 1, "a": null}"#, [("a".into(), None), ("b".into(), Some(1.0))]);
    for stored in [blob(spaced), text(spaced), meaning(22, zlib(spaced.as_bytes()))] {
        reads_as::<Scores>(stored.clone(), Json(scores.clone().into())).await;
        reads_as::<Compressed<Scores>>(stored, Compressed(Json(scores.clone().into()))).await;
    }
    is_refused::<Scores>(blob("{")).await;

    let it = Existing::<One<Scores>>::new([("v", blob(spaced))]).await;
    let add = |score| move |it: &mut One<Scores>| it.v.extend([("é😀".into(), Some(score))]);
    it.changes(add(0.1), [("v", blob(r#"{"a":null,"b":1,"\u00e9\ud83d\ude00":0.1}"#))]).await;
    it.refuses(add(f64::NAN), "JSON cannot hold the number NaN").await;
}

/// Each library's instant, time without a zone, date and time of day, around the same moment.
#[tokio::test]
async fn calendar_types() {
    async fn is_stored_as<V>(value: V, stored: &pb::Value)
    where
        V: Property + Clone + Send + Sync + 'static,
    {
        let it = Existing::<One<Option<V>>>::new([]).await;
        it.changes(|it| it.v = Some(value), [("v", unindexed(stored.clone()))]).await;
        let it = Existing::<One<V>>::new([("v", stored.clone())]).await;
        let read = typed_datastore::Value::of(&it.read().await.unwrap().v).unwrap();
        assert_eq!(
            Some(&read),
            it.read().await.unwrap().read_as::<typed_datastore::Record>().unwrap().get("v")
        );
    }
    // 23:59:59.000001999 on the last day before 1970, which must round down and not towards zero.
    let (instant, date) = (timestamp(-1, 1000), timestamp(-86_400, 0));
    let time_of_day = timestamp(86_399, 1000);

    let chrono = chrono::DateTime::from_timestamp(-1, 1999).unwrap();
    is_stored_as(chrono, &instant).await;
    is_stored_as(chrono.naive_utc(), &instant).await;
    is_stored_as(chrono.date_naive(), &date).await;
    is_stored_as(chrono.time(), &time_of_day).await;

    let jiff = jiff::civil::datetime(1969, 12, 31, 23, 59, 59, 1999);
    is_stored_as(jiff::Timestamp::new(-1, 1999).unwrap(), &instant).await;
    is_stored_as(jiff, &instant).await;
    is_stored_as(jiff.date(), &date).await;
    is_stored_as(jiff.time(), &time_of_day).await;

    let time = time::OffsetDateTime::from_unix_timestamp_nanos(-999_998_001).unwrap();
    is_stored_as(time.to_offset(time::UtcOffset::from_hms(2, 0, 0).unwrap()), &instant).await;
    is_stored_as(time.date().with_time(time.time()), &instant).await;
    is_stored_as(time.date(), &date).await;
    is_stored_as(time.time(), &time_of_day).await;

    is_refused::<chrono::NaiveDate>(instant.clone()).await;
    is_refused::<jiff::civil::Time>(instant).await;
    let it = Existing::<One<Option<chrono::NaiveDate>>>::new([]).await;
    it.refuses(|it| it.v = Some(chrono::NaiveDate::MAX), "the years 1 to 9999").await;
}
