//! Namespaces and databases stay apart.

use typed_datastore::{KeyId, key};

use super::*;

#[derive(Entity, Debug, Clone, PartialEq)]
#[datastore(parent = Account)]
struct Entry {}

#[derive(Entity, Debug, Clone, PartialEq)]
struct Link {
    to: Key<Account>,
    clicks: i64,
}

#[tokio::test]
async fn one_key_is_another_entity_in_each_namespace_and_database() {
    let fixture = Fixture::with_other_databases().await;
    let (tenant, named) =
        (fixture.db.namespace("a").unwrap(), fixture.client(|it| it.database("other-db")).await);
    let handles = [tenant.namespace("").unwrap(), named.namespace("a").unwrap(), tenant, named];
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
        db.namespace("a").unwrap().namespace("").map(drop),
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
    assert_eq!(collect(named.query::<Entry>().ancestor(&parent).keys().stream()).await, []);
}
