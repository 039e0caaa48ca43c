//! Namespaces and databases stay apart.

use std::collections::{BTreeSet, HashSet};

use typed_datastore::{KeyId, Kind, Projection, Record, Value, key};

use super::*;

#[derive(Entity, Debug, Clone, PartialEq)]
#[datastore(parent = Account)]
struct Entry {}

#[derive(Entity, Debug, Clone, PartialEq)]
struct Link {
    #[datastore(index)]
    to: Key<Account>,
    clicks: i64,
}

#[derive(Entity, Debug, Clone)]
struct Links {
    #[datastore(index)]
    all: Vec<Key<Account>>,
}

#[derive(Projection)]
#[datastore(of = Link)]
struct Target {
    to: Key<Account>,
}

fn link(to: &Key<Account>) -> Link {
    Link { to: to.clone(), clicks: 0 }
}

#[tokio::test]
async fn an_empty_name_opens_no_namespace() {
    let tenant = db().await.namespace("a").unwrap();
    let error = tenant.namespace("").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidName);
    assert!(error.to_string().contains("default_namespace"), "{error}");
    assert_eq!(tenant.default_namespace().unwrap().namespace_name(), "");
}

#[tokio::test]
async fn every_key_that_was_read_or_created_remembers_its_namespace() {
    let db = db().await;
    let [a, b] = ["a", "b"].map(|name| db.namespace(name).unwrap());
    let inserted = a.insert(&key(0), account(1)).await.unwrap();
    a.put(&key!(Link, 1), &link(&key(0))).await.unwrap();
    let entry = a.create_child(&key(0), Entry {}).await.unwrap();
    let record = a.get(&key!(Link, 1).untyped()).await.unwrap().unwrap();
    let text = a.app_engine_key(&key(0), None).unwrap();
    let in_transaction = a.transaction(async |tx| {
        let created = tx.create(account(1)).await?;
        Ok::<_, Error>([tx.get(&created.relative()).await?.unwrap().key().clone(), created])
    });
    let mut keys = vec![
        inserted.key().clone(),
        inserted.key().untyped().cast().unwrap(),
        inserted.key().child::<Entry>(KeyId::random()).parent().unwrap(),
        entry.key().parent().unwrap(),
        a.get(&key(0)).await.unwrap().unwrap().key().clone(),
        a.update(&key(0), |_| {}).await.unwrap().key().clone(),
        a.create(account(1)).await.unwrap().key().clone(),
        a.create_all([account(1)]).await.unwrap()[0].key().clone(),
        a.allocate_ids(1).await.unwrap().remove(0),
        a.query::<Account>().first().await.unwrap().unwrap().key().clone(),
        a.query::<Account>().keys().first().await.unwrap().unwrap(),
        a.get(&key!(Link, 1)).await.unwrap().unwrap().to.clone(),
        a.query::<Link>().project::<Target>().first().await.unwrap().unwrap().to,
        record.get("to").unwrap().to().unwrap(),
        Value::of(inserted.key()).unwrap().to().unwrap(),
        a.parse_key(&text).unwrap(),
        b.follow(&a.absolute_key(&key(0)).unwrap()).unwrap().1,
    ];
    keys.extend(in_transaction.await.unwrap());
    for (at, key) in keys.iter().enumerate() {
        assert_eq!(kind_of(b.get(key).await), ErrorKind::WrongPartition, "key {at}");
        a.namespace("a").unwrap().get(key).await.unwrap();

        let built = key.relative();
        assert_eq!(b.get(&built).await.unwrap(), None);
        assert_eq!((key.to_string(), key.points_to()), (built.to_string(), None));
        assert_eq!(format!("{key:?}"), format!("{built:?}"));
        assert!(HashSet::from([key]).contains(&built) && BTreeSet::from([key]).contains(&built));
    }
}

#[tokio::test]
async fn a_key_from_another_namespace_cannot_be_used_or_stored() {
    let db = db().await;
    let tenant = db.namespace("b").unwrap();
    let read = db.insert(&key(0), account(1)).await.unwrap().key().clone();
    let named = db.app_engine_key(&key(0), None).unwrap().parse().unwrap();
    let from_go = key(0).to_string()[1..].parse().unwrap();
    let version = tenant.put(&key(0), &account(2)).await.unwrap();
    let (own, links) = (key!(Link, 1), key!(Links, 1));
    tenant.put(&own, &link(&key(0))).await.unwrap();
    tenant.put(&links, &Links { all: Vec::new() }).await.unwrap();

    for foreign in [read, named, from_go] {
        let mut record = Record::new();
        record.set("to", foreign.clone()).unwrap();
        let raise = || [Account::fields().balance().increment(1)];
        let used = [
            tenant.get_all([&key(0), &foreign]).await.map(drop),
            tenant.get_referenced(&[key(0), foreign.clone()], |key| [key]).await.map(drop),
            tenant.delete(&foreign).await,
            tenant.delete_if(&foreign, version).await,
            tenant.delete_all([&foreign]).await,
            tenant.put_all([(&foreign, account(3))]).await,
            tenant.update(&foreign, |it| it.balance = 3).await.map(drop),
            tenant.get_or_insert(&foreign, || account(3)).await.map(drop),
            tenant.transform(&foreign, raise()).await.map(drop),
            tenant.create_child(&foreign, Entry {}).await.map(drop),
            tenant.writes().delete(&foreign),
            tenant.transaction(async |tx| tx.get(&foreign).await).await.map(drop),
            tenant.bulk_write([(foreign.clone(), account(3))]).await.map(drop),
            tenant.query::<Entry>().ancestor(&foreign).first().await.map(drop),
            tenant.query().filter(Account::fields().key().eq(&foreign)).first().await.map(drop),
            tenant.query().filter(Link::fields().to().eq(&foreign)).first().await.map(drop),
            tenant.follow(&foreign).map(drop),
            tenant.absolute_key(&foreign).map(drop),
        ];
        assert_eq!(used.map(kind_of), [ErrorKind::WrongPartition; 18]);

        let replica = tenant.replicated::<Link>("link", 1).unwrap();
        let stored = [
            tenant.put(&own, &link(&foreign)).await.map(drop),
            tenant.create_all([link(&foreign)]).await.map(drop),
            tenant.update(&own, |it| it.to = foreign.clone()).await.map(drop),
            tenant.update(&links, |it| it.all.push(foreign.clone())).await.map(drop),
            tenant
                .transform(&links, [Links::fields().all().add_missing([&foreign])])
                .await
                .map(drop),
            tenant.transaction(async |tx| tx.put(&own, &link(&foreign))).await,
            tenant.put(&Kind::new("Any").unwrap().key(KeyId::random()), &record).await.map(drop),
            replica.put(&link(&foreign)).await,
        ];
        assert_eq!(stored.map(kind_of), [ErrorKind::WrongPartition; 8]);

        let writes = tenant.writes();
        writes.put(&key(0), &account(2)).unwrap();
        assert_eq!(tenant.commit(writes).await.unwrap().version(&foreign), None);
    }
    assert_eq!(balance(&tenant, 0).await, Some(2));
}

#[tokio::test]
async fn one_call_makes_a_key_relative_or_absolute() {
    let db = db().await;
    let tenant = db.namespace("b").unwrap();
    let read = db.insert(&key(0), account(1)).await.unwrap().key().clone();
    put(&tenant, 0, 2).await.unwrap();
    for (to, expected) in [(read.relative(), 2), (db.absolute_key(&read).unwrap(), 1)] {
        tenant.put(&key!(Link, 1), &link(&to)).await.unwrap();
        let found = tenant.query().filter(Link::fields().to().eq(&to)).first().await;
        let found = found.unwrap().unwrap().into_inner().to;
        assert_eq!(found, to);
        let (there, key) = tenant.follow(&found).unwrap();
        assert_eq!(there.get(&key).await.unwrap().unwrap().balance, expected);
    }
}

#[tokio::test]
async fn a_key_inside_json_follows_the_same_rules() {
    use typed_datastore::{Compressed, Json};

    #[derive(Entity, Debug)]
    struct Bag {
        keys: Compressed<Json<Vec<Key<Account>>>>,
    }
    let db = db().await;
    let tenant = db.namespace("b").unwrap();
    let bag = |key: &Key<Account>| Bag { keys: Compressed(Json(vec![key.clone()])) };
    let read = db.insert(&key(0), account(1)).await.unwrap().key().clone();
    let absolute = db.absolute_key(&read).unwrap();
    let through_serde = serde_json::from_value(serde_json::json!(absolute)).unwrap();
    for foreign in [&read, &through_serde] {
        let error = tenant.create(bag(foreign)).await.unwrap_err();
        assert_eq!((error.kind(), error.property()), (ErrorKind::WrongPartition, Some("keys")));
    }

    let read_back = async |key| {
        tenant.put(&key!(Bag, 1), &bag(key)).await.unwrap();
        tenant.get(&key!(Bag, 1)).await.unwrap().unwrap().keys[0].clone()
    };
    let built = key(0);
    assert_eq!(kind_of(db.get(&read_back(&built).await).await), ErrorKind::WrongPartition);
    assert_eq!(tenant.follow(&read_back(&absolute).await).unwrap().0.namespace_name(), "");
}

#[tokio::test]
async fn one_key_is_another_entity_in_each_namespace_and_database() {
    let fixture = Fixture::with_other_databases().await;
    let (tenant, named) =
        (fixture.db.namespace("a").unwrap(), fixture.client(|it| it.database("other-db")).await);
    let handles =
        [tenant.default_namespace().unwrap(), named.namespace("a").unwrap(), tenant, named];
    let numbered = || handles.iter().zip(0..);
    assert!(join_all(numbered().map(|(db, n)| put(db, 0, n))).await.iter().all(Result::is_ok));
    assert_eq!(join_all(handles.iter().map(|db| balance(db, 0))).await, [0, 1, 2, 3].map(Some));
    for (db, n) in numbered() {
        deposit(db, 0, 10).await.unwrap();
        let rows = collect(db.query::<Account>().stream()).await;
        assert!(rows.iter().map(|it| (it.key(), it.balance)).eq([(&key(0), n + 10)]));
    }
    assert_eq!(balance(&fixture.db, 0).await, Some(10));
}

#[tokio::test]
async fn a_mandatory_namespace_refuses_every_call_until_one_is_chosen() {
    let db = Fixture::new().await.client(|builder| builder.require_namespace()).await;
    let refused = [
        put(&db, 0, 1).await,
        add(&db, 0, 1).await,
        deposit(&db, 0, 1).await,
        db.get(&key(0)).await.map(drop),
        db.get_all([key(0)]).await.map(drop),
        db.create(account(1)).await.map(drop),
        db.query::<Account>().first().await.map(drop),
        db.query::<Account>().count().await.map(drop),
        db.namespace("a").unwrap().default_namespace().map(drop),
    ];
    assert_eq!(refused.map(kind_of), [ErrorKind::WrongPartition; 9]);
    put(&db.namespace("a").unwrap().exactly_once(), 0, 1).await.unwrap();
}

#[tokio::test]
async fn what_was_read_in_one_place_cannot_be_written_in_another() {
    let fixture = Fixture::with_other_databases().await;
    let home = fixture.db.namespace("a").unwrap();
    let mut stored = home.insert(&key(0), account(1)).await.unwrap();
    let named = fixture.client(|builder| builder.database("other-db")).await;
    for db in [fixture.db.clone(), named.namespace("a").unwrap()] {
        let writes = home.writes();
        writes.save(&stored).unwrap();
        let refused = [
            db.save(&mut stored).await,
            db.save_all([&mut stored]).await,
            db.put(&key(0), &stored).await.map(drop),
            db.transaction(async |tx| tx.save(&stored)).await,
            db.commit(writes).await.map(drop),
        ];
        assert_eq!(refused.map(kind_of), [ErrorKind::WrongPartition; 5]);
        assert_eq!(balance(&db, 0).await, None);
    }
}

#[tokio::test]
async fn a_foreign_reference_stays_intact_and_is_followed_only_on_request() {
    let (fixture, link) = (Fixture::with_other_databases().await, key!(Link, "a"));
    let db = &fixture.db;
    put(db, 0, 1).await.unwrap();
    put(&db.namespace("b").unwrap(), 0, 2).await.unwrap();
    for (database, followed) in [("", Ok(Some(2))), ("other-db", Err(ErrorKind::WrongPartition))] {
        let mut to = fixture.raw_key(&key(0));
        let partition = to.partition_id.as_mut().unwrap();
        (partition.database_id, partition.namespace_id) = (database.into(), "b".into());
        let to = value(ValueType::KeyValue(to));
        fixture.put_raw(&link, [("to", to.clone()), ("clicks", int(0))]).await;

        let read = db.update(&link, |link| link.clicks += 1).await.unwrap();
        assert_eq!(fixture.get_raw(&link).await["to"], to);
        assert_ne!(read.to, key(0));
        let refused = [
            db.get(&read.to).await.map(drop),
            db.delete(&read.to).await,
            db.put(&read.to, &account(3)).await.map(drop),
            db.transaction(async |tx| tx.get(&read.to).await).await.map(drop),
        ];
        assert_eq!(refused.map(kind_of), [ErrorKind::WrongPartition; 4]);
        let found = match db.follow(&read.to) {
            Ok((there, key)) => Ok(there.get(&key).await.unwrap().map(|it| it.balance)),
            Err(error) => Err(error.kind()),
        };
        assert_eq!(found, followed);
    }
}

#[tokio::test]
async fn a_reference_says_where_it_points_only_if_that_is_elsewhere() {
    let fixture = Fixture::with_other_databases().await;
    let link = key!(Link, "a");
    let here = fixture.db.project();
    assert_eq!(key(0).points_to(), None);
    for (place, is_elsewhere) in [
        ((here, "", ""), false),
        ((here, "", "b"), true),
        ((here, "other-db", ""), true),
        (("other-project", "", ""), true),
        (("other-project", "other-db", "b"), true),
    ] {
        let partition = pb::PartitionId {
            project_id: place.0.into(),
            database_id: place.1.into(),
            namespace_id: place.2.into(),
        };
        let to = pb::Key { partition_id: Some(partition), ..fixture.raw_key(&key(0)) };
        fixture.put_raw(&link, [("to", value(ValueType::KeyValue(to))), ("clicks", int(0))]).await;

        let read = fixture.db.get(&link).await.unwrap().unwrap();
        assert_eq!(read.to.points_to(), is_elsewhere.then_some(place));
        assert_eq!(read.to.untyped().points_to(), read.to.points_to());
        assert_eq!(read.key().points_to(), None);
    }
}

#[tokio::test]
async fn a_parent_used_as_an_ancestor_keeps_its_database_and_namespace() {
    let named =
        Fixture::with_other_databases().await.client(|builder| builder.database("other-db")).await;
    let db = named.namespace("a").unwrap();
    let child = key(0).child::<Entry>(KeyId::random());
    db.put(&child, &Entry {}).await.unwrap();
    let parent: Key<Account> = db.get(&child).await.unwrap().unwrap().key().parent().unwrap();
    assert_eq!(collect(db.query::<Entry>().ancestor(&parent).keys().stream()).await, [child]);
    assert_eq!(
        kind_of(named.query::<Entry>().ancestor(&parent).first().await),
        ErrorKind::WrongPartition
    );
    assert_eq!(
        collect(named.query::<Entry>().ancestor(&parent.relative()).keys().stream()).await,
        []
    );
}
