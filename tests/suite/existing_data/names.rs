//! Names that may not be given any more, and are still in use.

use std::collections::BTreeMap;

use typed_datastore::{ErrorKind, Record};

use super::*;

#[derive(Entity, Debug, Clone)]
#[datastore(legacy_kind = "old/Kind")]
struct Old {
    #[datastore(index, legacy_name = "a.b")]
    dotted: i64,
    map: BTreeMap<String, i64>,
}

fn old(dotted: i64, entry: i64) -> [(&'static str, pb::Value); 3] {
    [("a.b", int(dotted)), ("c.d", int(0)), ("map", entity([("example.com", int(entry))]))]
}

#[tokio::test]
async fn they_can_be_found_read_saved_and_deleted() {
    assert_eq!(kind_of(Key::<Old>::from_name("a/b")), ErrorKind::InvalidName);
    assert_eq!(kind_of(Key::<Old>::from_id(-5)), ErrorKind::InvalidName);
    for key in [Key::<Old>::legacy_name("a/b").unwrap(), Key::legacy_id(-5).unwrap()] {
        let fixture = Fixture::new().await;
        let db = &fixture.db;
        fixture.put_raw(&key, old(1, 1)).await;

        let query = db.query::<Old>().filter(Old::fields().dotted().eq(1));
        let mut found = query.first().await.unwrap().unwrap();
        assert_eq!(found.key(), &key);
        found.dotted = 2;
        db.save(&mut found).await.unwrap();
        db.update(&key, |it| it.map.values_mut().for_each(|it| *it = 3)).await.unwrap();
        assert_same(&fixture.get_raw(&key).await, &named(old(2, 3)));

        let kind = Kind::legacy("old/Kind").unwrap();
        let mut record = db.records(&kind).first().await.unwrap().unwrap();
        record.set("a.b", 4).unwrap();
        db.save(&mut record).await.unwrap();
        assert_same(&fixture.get_raw(&key).await, &named(old(4, 3)));

        db.delete(record.key()).await.unwrap();
        assert!(db.get(&key).await.unwrap().is_none());
    }
}

#[tokio::test]
async fn only_new_ones_are_refused() {
    let it = Existing::<Old>::new(old(1, 1)).await;
    it.changes(|it| it.map.clear(), [("map", entity([]))]).await;
    for name in ["example.org", "__x__", ""] {
        it.refuses(|it| it.map.extend([(name.into(), 1)]), "property \"map").await;
    }
    let bare = it.read().await.unwrap().into_inner();
    assert_eq!(kind_of(it.fixture.db.put(&it.key, &bare).await), ErrorKind::InvalidValue);
    assert_eq!(kind_of(Record::new().set("a.b", 1)), ErrorKind::InvalidName);
}
