//! A `Record` holds whatever is stored.

use std::time::{Duration, UNIX_EPOCH};

use typed_datastore::{Indexing, Record, Value};

use super::*;

fn vector(numbers: [f64; 2]) -> pb::Value {
    meaning(31, unindexed(array(numbers.map(double))))
}

fn oddities() -> Vec<(&'static str, pb::Value)> {
    let path = vec![pb::key::PathElement { kind: "Inner".into(), id_type: None }];
    let key = Some(pb::Key { partition_id: None, path });
    let keyed = pb::Entity { key, properties: named([("x", int(1))]) };
    let mut all = vec![
        ("time", timestamp(1, 0)),
        ("short", text("s")),
        ("long", meaning(15, unindexed(text(&long())))),
        ("packed", meaning(22, zlib(&b"abc"[..]))),
        ("packs", array([b"a", b"b"].map(|it| meaning(22, zlib(&it[..]))))),
        ("keyed", array([value(ValueType::EntityValue(keyed))])),
        ("a.b", entity([("c.d", timestamp(2, 0)), ("e", unindexed(null()))])),
    ];
    // The emulators cannot store one.
    all.extend((backend() == Backend::Embedded).then(|| ("vector", vector([1.0, 2.0]))));
    all
}

#[tokio::test]
async fn a_save_changes_only_what_was_set() {
    let mixed = [
        ("mixed", array([int(1), unindexed(int(2))])),
        ("mixed and long", array([text("a"), unindexed(text(&long()))])),
    ];
    let it = Existing::<Record>::new(oddities().into_iter().chain(mixed)).await;
    it.changes(|_| {}, []).await;
    let set_all_again = |it: &mut Record| {
        for (name, value) in it.clone().iter() {
            it.set(name, value.clone()).unwrap();
        }
    };
    it.changes(set_all_again, []).await;

    let set = |name, value: Value| move |it: &mut Record| _ = it.set(name, value).unwrap();
    let later = UNIX_EPOCH + Duration::from_secs(5);
    it.changes(set("time", later.into()), [("time", timestamp(5, 0))]).await;
    it.changes(set("short", long().into()), [("short", unindexed(text(&long())))]).await;
    it.changes(set("packed", vec![1_u8].into()), [("packed", blob([1]))]).await;
    it.changes(set("new", 1.into()), [("new", unindexed(int(1)))]).await;
    let Value::Array(packs) = it.read().await.unwrap().get("packs").cloned().unwrap() else {
        panic!()
    };
    let second = array([meaning(22, zlib(&b"b"[..]))]);
    it.changes(set("packs", packs[1..].to_vec().into()), [("packs", second)]).await;

    let hide = |it: &mut Record| _ = it.set_with("short", "s", Indexing::Unindexed).unwrap();
    it.changes(hide, [("short", unindexed(text("s")))]).await;
    assert!(!it.saved(|it| drop(it.remove("a.b"))).await.unwrap().contains_key("a.b"));
}

#[tokio::test]
async fn a_copy_is_stored_as_the_original_was() {
    let it = Existing::<Record>::new(oddities()).await;
    let copy = Kind::new("Copy").unwrap().key(KeyId::random());
    it.fixture.db.put(&copy, &it.read().await.unwrap().into_inner()).await.unwrap();
    assert_same(&it.fixture.get_raw(&copy).await, &it.before);
}

#[tokio::test]
async fn an_edited_vector_stays_a_vector() {
    #[derive(Entity)]
    struct Embedding {
        #[datastore(unindexed)]
        at: Vec<f64>,
    }
    if backend() == Backend::Embedded {
        let it = Existing::<Embedding>::new([("at", vector([1.0, 2.0]))]).await;
        it.changes(|it| it.at[0] = 3.0, [("at", vector([3.0, 2.0]))]).await;
    }
}
