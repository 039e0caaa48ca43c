//! A field that changes its name.

use std::time::Duration;

use typed_datastore::{Entity, ErrorKind, Kind, Property, Record};

use super::{ids, key};
use crate::support::{Fixture, embedded, kind_of};

#[derive(Property, Debug, Clone, PartialEq)]
struct OldHome {
    #[datastore(index)]
    town: String,
}

#[derive(Entity, Debug, Clone, PartialEq)]
#[datastore(kind = "User")]
struct Old {
    #[datastore(index)]
    nick: Option<String>,
    labels: Vec<String>,
    #[datastore(index(sharded = 4))]
    points: i64,
    #[datastore(index)]
    home: OldHome,
    visits: i64,
}

#[derive(Property, Debug, Clone, PartialEq)]
struct MiddleHome {
    #[datastore(index, alias = "town")]
    city: String,
}

#[derive(Entity, Debug, Clone, PartialEq)]
#[datastore(kind = "User")]
struct Middle {
    #[datastore(index, alias = "nick")]
    handle: Option<String>,
    #[datastore(alias = "labels")]
    tags: Vec<String>,
    #[datastore(index(sharded = 4), alias = "points")]
    score: i64,
    #[datastore(index, alias = "home")]
    address: MiddleHome,
    visits: i64,
}

#[derive(Property, Debug, Clone, PartialEq)]
struct Address {
    #[datastore(index)]
    city: String,
}

#[derive(Entity, Debug, Clone, PartialEq)]
#[datastore(kind = "User")]
struct New {
    #[datastore(index)]
    handle: Option<String>,
    tags: Vec<String>,
    #[datastore(index(sharded = 4))]
    score: i64,
    #[datastore(index)]
    address: Address,
    visits: i64,
}

fn old(name: &str) -> Old {
    let home = OldHome { town: name.into() };
    Old {
        nick: Some(name.into()),
        labels: vec![name.into()],
        points: name.len() as i64,
        home,
        visits: 0,
    }
}

fn middle(name: &str) -> Middle {
    let Old { nick, labels, points, home, visits } = old(name);
    Middle {
        handle: nick,
        tags: labels,
        score: points,
        address: MiddleHome { city: home.town },
        visits,
    }
}

fn new(name: &str) -> New {
    let Old { nick, labels, points, home, visits } = old(name);
    New { handle: nick, tags: labels, score: points, address: Address { city: home.town }, visits }
}

#[tokio::test]
async fn a_rename_loses_no_value_and_hides_no_row_at_any_step() {
    let fixture = Fixture::new().await;
    let db = &fixture.db;
    let (o, m, n) = (Old::fields(), Middle::fields(), New::fields());
    let by_old = |name: &str| {
        let filter =
            o.nick().eq(name).and(o.home().town().eq(name)).and(o.points().eq(name.len() as i64));
        ids(db.query::<Old>().filter(filter))
    };
    let by_middle = |name: &str| {
        let filter = m
            .handle()
            .eq(name)
            .and(m.address().city().eq(name))
            .and(m.score().eq(name.len() as i64));
        ids(db.query::<Middle>().filter(filter))
    };
    let by_new = |name: &str| {
        let filter = n
            .handle()
            .eq(name)
            .and(n.address().city().eq(name))
            .and(n.score().eq(name.len() as i64));
        ids(db.query::<New>().filter(filter))
    };

    db.put_all([(key(1), old("ada")), (key(2), old("bob"))]).await.unwrap();
    db.update(&key(2), |it| *it = middle("ada")).await.unwrap();
    db.put(&key(3), &middle("ada")).await.unwrap();
    for id in [2, 3] {
        let edited = db.update(&key::<Old>(id), |it| it.visits += 1).await.unwrap();
        assert_eq!(*edited, Old { visits: 1, ..old("ada") });
        assert_eq!(
            *db.get(&key::<Middle>(id)).await.unwrap().unwrap(),
            Middle { visits: 1, ..middle("ada") }
        );
    }
    assert_eq!(sorted(by_old("ada").await), [1, 2, 3]);
    assert_eq!(sorted(by_middle("ada").await), [1, 2, 3]);
    assert_eq!(kind_of(db.drop_index::<Middle>("nick").await), ErrorKind::IndexNotReady);

    db.reindex::<Middle>("rename").await.unwrap();
    db.update(&key(1), |it| *it = old("grace")).await.unwrap();
    db.update(&key(2), |it| *it = new("grace")).await.unwrap();
    db.put(&key(4), &old("grace")).await.unwrap();
    db.put(&key(5), &new("grace")).await.unwrap();
    for id in [1, 2, 4, 5] {
        assert_eq!(*db.get(&key::<Old>(id)).await.unwrap().unwrap(), old("grace"));
        assert_eq!(*db.get(&key::<New>(id)).await.unwrap().unwrap(), new("grace"));
    }
    for found in [by_old("grace").await, by_middle("grace").await, by_new("grace").await] {
        assert_eq!(sorted(found), [1, 2, 4, 5]);
    }
    assert!(db.audit::<Middle>().await.unwrap().is_clean());

    for name in ["nick", "labels", "points", "home", "address.town"] {
        db.drop_index::<New>(name).await.unwrap();
    }
    db.put(&key(6), &middle("grace")).await.unwrap();
    assert_eq!(sorted(by_new("grace").await), [1, 2, 4, 5, 6]);
    for id in [1, 6] {
        let names = sorted(fixture.get_raw(&key::<New>(id)).await.into_keys().collect());
        assert_eq!(names, ["address", "handle", "score", "tags", "visits", "~shard~score"]);
        assert_eq!(*db.get(&key::<New>(id)).await.unwrap().unwrap(), new("grace"));
    }
    assert_eq!(kind_of(db.put(&key(1), &old("late")).await), ErrorKind::InvalidValue);
}

#[tokio::test]
async fn a_record_can_edit_either_name() {
    let fixture = Fixture::new().await;
    let db = &fixture.db;
    db.put(&key(1), &middle("ada")).await.unwrap();
    for name in ["handle", "nick"] {
        let mut record = db.get(&key::<Old>(1).untyped()).await.unwrap().unwrap();
        record.set(name, name).unwrap();
        db.save(&mut record).await.unwrap();
        assert_eq!(db.get(&key::<Old>(1)).await.unwrap().unwrap().nick.as_deref(), Some(name));
        assert_eq!(ids(db.query::<New>().filter(New::fields().handle().eq(name))).await, [1]);
    }
}

#[tokio::test]
async fn a_record_that_is_written_again_keeps_its_edit_of_either_name() {
    let fixture = Fixture::new().await;
    let (db, key) = (&fixture.db, key::<Old>(1));
    let nick = async || db.get(&key).await.unwrap().unwrap().nick.clone().unwrap();
    db.put(&self::key(1), &middle("ada")).await.unwrap();
    for name in ["handle", "nick"] {
        let set = |text: &'static str| move |it: &mut Record| _ = it.set(name, text).unwrap();
        let mut record = db.update(&key.untyped(), set("updated")).await.unwrap();
        db.save(&mut record).await.unwrap();
        assert_eq!(nick().await, "updated");
        set("saved")(&mut record);
        db.save(&mut record).await.unwrap();
        db.save(&mut record).await.unwrap();
        assert_eq!(nick().await, "saved");

        let twice = db.transaction(async |tx| {
            tx.update(&key.untyped(), set("first")).await?;
            tx.update(&key.untyped(), set("second")).await
        });
        db.save(&mut twice.await.unwrap()).await.unwrap();
        assert_eq!(nick().await, "second");
    }
}

#[tokio::test]
async fn two_models_in_one_transaction_see_each_others_edits() {
    let fixture = Fixture::new().await;
    let db = &fixture.db;
    db.put(&key(1), &middle("ada")).await.unwrap();
    let edits = db.transaction(async |tx| {
        tx.update(&key::<Old>(1), |it| it.labels.push("old".into())).await?;
        tx.update(&key::<New>(1), |it| it.tags.push("new".into())).await?;
        tx.update(&key::<Old>(1), |it| it.visits += 1).await
    });
    edits.await.unwrap();
    assert_eq!(db.get(&key::<New>(1)).await.unwrap().unwrap().tags, ["ada", "old", "new"]);
}

fn sorted<T: Ord>(mut items: Vec<T>) -> Vec<T> {
    items.sort();
    items
}

#[tokio::test(start_paused = true)]
async fn a_records_edit_is_kept_if_the_lease_ends_while_it_is_read() {
    let (engine, db) = embedded();
    db.put(&key(1), &middle("ada")).await.unwrap();
    engine.set_latency(Duration::from_secs(1));
    let record_key = key::<Old>(1).untyped();
    let update = db.update(&record_key, |it| _ = it.set("handle", "updated").unwrap());
    let end_leases = async {
        tokio::time::sleep(Duration::from_millis(500)).await;
        engine.datastore().forget_catalog(&Kind::new("Another").unwrap()).await.unwrap();
    };
    let (record, ()) = tokio::join!(update, end_leases);
    db.save(&mut record.unwrap()).await.unwrap();
    assert_eq!(db.get(&key::<Old>(1)).await.unwrap().unwrap().nick.as_deref(), Some("updated"));
}
