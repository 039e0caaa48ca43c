//! The rules for names, at construction, and what keys can tell.

use std::collections::HashSet;

use typed_datastore::{Datastore, Entity, Error, ErrorKind, Key, KeyId, Kind, Record, key};

use crate::support::*;

#[derive(Entity, Debug)]
struct Shop {}

#[derive(Entity, Debug)]
#[datastore(parent = Shop, parent = Self)]
struct Folder {}

#[test]
fn bad_names_are_refused_at_construction() {
    let long = "é".repeat(751);
    for name in ["", "a/b", "__x__", "____", &long] {
        assert_eq!(kind_of(Key::<Shop>::from_name(name)), ErrorKind::InvalidName, "{name}");
        assert_eq!(kind_of(Key::<Shop>::hashed(name)), ErrorKind::InvalidName, "{name}");
        assert_eq!(kind_of(Kind::new(name)), ErrorKind::InvalidName, "{name}");
    }
    for name in ["__x", "x__", "___", "a.b c", &"x".repeat(1500)] {
        assert_eq!(Key::<Shop>::from_name(name).unwrap().name(), Some(name));
    }
    for id in [0, -1, i64::MIN] {
        assert_eq!(kind_of(Key::<Shop>::from_id(id)), ErrorKind::InvalidName);
    }
    for name in ["", "a.b", "__x__", "~shard~at", &long] {
        assert_eq!(kind_of(Record::new().set(name, 1)), ErrorKind::InvalidName, "{name}");
    }
    let db = Datastore::in_memory();
    for name in ["a/b", "a b", "é", "__x__", &"x".repeat(101)] {
        assert_eq!(kind_of(db.namespace(name)), ErrorKind::InvalidName, "{name}");
    }
}

#[test]
fn legacy_constructors_take_only_what_the_service_can_hold() {
    assert_eq!(Key::<Shop>::legacy_name("a/b").unwrap().name(), Some("a/b"));
    assert_eq!(Key::<Shop>::legacy_id(-1).unwrap().id(), Some(-1));
    assert_eq!(Kind::legacy("a/b").unwrap().as_str(), "a/b");
    assert_eq!(kind_of(Key::<Shop>::legacy_name("")), ErrorKind::InvalidName);
    assert_eq!(kind_of(Key::<Shop>::legacy_id(0)), ErrorKind::InvalidName);
}

#[test]
fn any_text_has_a_key() {
    let key = Key::<Shop>::digest("a/b@example.com");
    assert_eq!(key, Key::digest("a/b@example.com"));
    assert_ne!(key, Key::digest("a/c@example.com"));
    let random: uuid::Uuid = Key::<Shop>::random().name().unwrap().parse().unwrap();
    assert_eq!(random.get_version_num(), 4);
}

#[test]
fn a_key_knows_its_ancestors() {
    let shop = key!(Shop, "corner");
    let outer = key!(Folder, 1, parent = shop);
    let inner: Key<Folder> = outer.child(KeyId::from_name("in").unwrap());
    assert_eq!(format!("{inner:?}"), r#"Shop("corner")/Folder(1)/Folder("in")"#);
    assert_eq!((inner.parent::<Folder>(), inner.parent::<Shop>()), (Some(outer.clone()), None));
    assert_eq!(inner.ancestor::<Shop>(), Some(shop.clone()));
    assert_eq!(Vec::from_iter(inner.ancestors()), [outer.untyped(), shop.untyped()]);
    assert_eq!(key!(Folder, 1).parent::<Folder>(), None);
    assert_eq!(inner.untyped().cast::<Folder>().unwrap(), inner);
    assert_eq!(kind_of(inner.cast::<Shop>()), ErrorKind::InvalidKey);
}

#[tokio::test]
async fn a_key_of_any_length_is_the_same_when_built_read_and_taken_from_its_child() {
    let fixture = Fixture::new().await;
    let db = &fixture.db;
    let names = (1..=40).chain(110..=130).map(|len| Key::<Folder>::from_name("n".repeat(len)));
    let ids = (0..63).step_by(7).map(|bits| 1 << bits).chain([i64::MAX, -1]).map(Key::legacy_id);
    let roots = Vec::from_iter(names.chain(ids).map(Result::unwrap));
    let mut keys = HashSet::new();
    for root in roots {
        let child: Key<Folder> = root.child(KeyId::from_id(1).unwrap());
        assert_eq!(child.parent().as_ref(), Some(&root));
        // Stored through the generated types, so that the bytes are not the library's own.
        fixture.put_raw(&root, []).await;
        fixture.put_raw(&child, []).await;
        keys.extend([root, child]);
    }
    assert!(db.get_all(&keys).await.unwrap().iter().all(Option::is_some));
    assert_eq!(HashSet::from_iter(collect(db.query::<Folder>().keys().stream()).await), keys);
}

#[tokio::test]
async fn keys_sort_as_the_service_sorts_them() {
    let db = db().await;
    let roots = [
        key!(Folder, "b"),
        key!(Folder, 300),
        key!(Folder, "aa"),
        key!(Folder, 2),
        Key::legacy_id(-5).unwrap(),
    ];
    let children = roots.iter().map(|root| root.child(KeyId::from_id(9).unwrap()));
    let mut keys: Vec<_> = roots.iter().cloned().chain(children).collect();
    db.put_all(keys.iter().map(|key| (key, Folder {}))).await.unwrap();
    keys.sort();
    let query = db.query::<Folder>().order(Folder::fields().key().asc());
    assert_eq!(collect(query.keys().stream()).await, keys);
}

#[tokio::test]
async fn a_key_past_the_services_limits_fails_only_its_own_call() {
    let db = db().await;
    let below = |key: Key<Folder>, name: &str| key.child(KeyId::from_name(name).unwrap());
    let deep = std::iter::repeat_n("x", 100).fold(key!(Folder, 1), below);
    let long = std::iter::repeat_n(&*"x".repeat(1500), 5).fold(key!(Folder, 1), below);
    let fine = key!(Folder, 1);
    let (deep, long, fine) = tokio::join!(db.get(&deep), db.put(&long, &Folder {}), db.get(&fine));
    assert_eq!((kind_of(deep), kind_of(long)), (ErrorKind::InvalidKey, ErrorKind::InvalidKey));
    assert!(fine.unwrap().is_none());
}

#[test]
fn an_error_is_one_word_wide() {
    assert_eq!(size_of::<Result<(), Error>>(), size_of::<usize>());
}
