use tokio::time::{Instant, sleep};
use typed_datastore::scale::Ramp;
use typed_datastore::{ErrorKind, Filter, KeyId, Kind, Record, key};

use super::{Item, Session, fill, item, session, stored_sessions};
use crate::support::{Fixture, collect, db, embedded, kind_of, minutes, ms, text, value};

#[tokio::test]
async fn what_matches_is_deleted_even_if_it_does_not_decode() {
    let fixture = Fixture::new().await;
    let (db, f) = (&fixture.db, Item::fields());
    fill(db, 300).await;
    let odd = value(crate::support::ValueType::BooleanValue(true));
    fixture.put_raw(&key!(Item, "broken"), [("odd", odd), ("number", text("one"))]).await;

    let odd = db.query::<Item>().filter(f.odd().eq(true)).delete("odd").batch_size(40);
    assert_eq!(odd.await.unwrap().changed, 151);
    let high = db.query::<Item>().filter(f.number().ge(100)).delete("high").batch_size(40);
    assert_eq!(high.await.unwrap().changed, 100);
    let left = collect(db.query::<Item>().stream()).await;
    assert_eq!(
        Vec::from_iter(left.iter().map(|it| it.number)),
        Vec::from_iter((0..100).step_by(2))
    );
}

#[tokio::test(start_paused = true)]
async fn an_entity_edited_while_the_ramp_holds_its_batch_is_spared() {
    let (_, db) = embedded();
    fill(&db, 20).await;
    let odd = db.query::<Item>().filter(Item::fields().odd().eq(true));
    let job = odd.delete("odd").ramp(Ramp::new().up_to(2).unwrap());
    let edit = async {
        sleep(ms(100)).await;
        db.update(&item(19).0, |it| it.odd = false).await
    };
    let start = Instant::now();
    let (summary, _) = tokio::try_join!(job.into_future(), edit).unwrap();
    assert!(start.elapsed() >= ms(4000));
    assert_eq!((summary.changed, summary.spared), (9, 1));
    assert!(db.get(&item(19).0).await.unwrap().is_some());
}

#[tokio::test]
async fn a_tree_can_be_deleted_but_not_a_database_or_a_limit() {
    let db = db().await;
    fill(&db, 2).await;
    let child = Kind::new("Part").unwrap().key_below(&item(0).0, KeyId::random());
    db.put(&child, &Record::new()).await.unwrap();

    assert_eq!(kind_of(db.query::<Record>().delete("all").await), ErrorKind::InvalidQuery);
    assert_eq!(kind_of(db.query::<Item>().limit(1).delete("one").await), ErrorKind::InvalidQuery);
    assert_eq!(db.query::<Record>().ancestor(&item(0).0).delete("tree").await.unwrap().changed, 2);
    assert_eq!(collect(db.query::<Item>().keys().stream()).await, [item(1).0]);
}

#[tokio::test]
async fn an_absent_filter_deletes_nothing() {
    let (db, f) = (db().await, Item::fields());
    fill(&db, 4).await;
    let all = db.query::<Item>();
    for query in [
        all.clone().filter(None),
        all.clone().filter(Filter::all([])),
        all.clone().filter(f.odd().eq(true)).filter(None),
        all.clone().filter(Filter::all([]).and(f.odd().eq(true))),
        all.clone().filter(f.odd().eq(true).or(Filter::all([]))),
    ] {
        assert_eq!(kind_of(query.delete("clear").await), ErrorKind::InvalidQuery);
    }
    let odd = all.clone().filter(Some(f.odd().eq(true)));
    assert_eq!(odd.delete("clear").await.unwrap().changed, 2);
    assert_eq!(all.delete("clear").await.unwrap().changed, 2);
}

#[tokio::test]
async fn expired_entities_are_deleted_too() {
    let db = db().await;
    let now = db.clock().now();
    db.put(&session(0), &Session { until: now - minutes(5) }).await.unwrap();
    db.put(&session(1), &Session { until: now + minutes(5) }).await.unwrap();
    assert_eq!(db.query::<Session>().delete("all").await.unwrap().changed, 2);
    assert_eq!(stored_sessions(&db).await, 0);
}

#[tokio::test]
async fn a_namespace_is_deleted_whole_and_alone() {
    let db = db().await;
    let [gone, kept] = ["gone", "kept"].map(|name| db.namespace(name).unwrap());
    for db in [&db, &gone, &kept] {
        fill(db, 120).await;
    }
    let child = Kind::new("Part").unwrap().key_below(&item(0).0, KeyId::random());
    gone.put(&child, &Record::new()).await.unwrap();
    gone.put(&session(0), &Session { until: std::time::UNIX_EPOCH }).await.unwrap();
    gone.reindex::<Item>("leaves-a-record").await.unwrap();

    assert_eq!(kind_of(db.delete_namespace("").await), ErrorKind::Misuse);
    assert_eq!(kind_of(db.delete_namespace("gone").all_namespaces().await), ErrorKind::Config);
    assert_eq!(db.delete_namespace("gone").batch_size(25).await.unwrap().changed, 123);
    assert!(gone.query::<Record>().keys().first().await.unwrap().is_none());
    // The catalog is the whole database's, even that of a kind which only this tenant had.
    let catalogs = db.records(&Kind::new("TypedDatastoreCatalog").unwrap());
    assert_eq!(crate::support::collect(catalogs.stream()).await.len(), 2);
    for db in [&db, &kept] {
        assert_eq!(db.query::<Item>().count().await.unwrap(), 120);
    }
}
