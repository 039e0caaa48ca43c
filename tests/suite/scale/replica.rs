use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::time::{Duration, SystemTime};

use typed_datastore::{Datastore, Entity, Error, ErrorKind, KeyId, Kind, Record, Stored, key};

use crate::support::{self, Fixture, collect, db, embedded, int, kind_of, text, unindexed};

#[derive(Entity, Debug, Clone, PartialEq)]
struct Setting {
    #[datastore(index)]
    level: i64,
}

#[derive(Entity, Debug, Clone, PartialEq)]
#[datastore(kind = "Setting")]
struct NewerSetting {
    level: i64,
    note: String,
}

async fn copies(db: &Datastore) -> Vec<Stored<Record>> {
    collect(db.records(&Kind::new("TypedDatastoreReplica").unwrap()).stream()).await
}

#[tokio::test]
async fn put_update_and_delete_change_every_copy() {
    let db = db().await;
    let setting = db.replicated::<Setting>("site", 8).unwrap();
    let spawned = tokio::spawn(async move {
        assert_eq!(setting.get().await.unwrap(), None);
        assert_eq!(kind_of(setting.update(|_| {}).await), ErrorKind::NotFound);
        setting.put(&Setting { level: 1 }).await.unwrap();
        assert_eq!(setting.update(|it| it.level += 1).await.unwrap().level, 2);
        let stored = copies(&db).await;
        assert_eq!(stored.len(), 8);
        assert!(stored.iter().all(|copy| copy.get("level") == Some(&2.into())));
        assert!(collect(db.query::<Setting>().stream()).await.is_empty());
        setting.delete().await.unwrap();
        assert!(copies(&db).await.is_empty());
        assert_eq!(setting.get().await.unwrap(), None);
    });
    spawned.await.unwrap();
}

#[tokio::test]
async fn copies_are_added_and_removed_live() {
    let db = db().await;
    for (level, count) in [(1, 4), (2, 16), (3, 2)] {
        db.replicated("site", count).unwrap().put(&Setting { level }).await.unwrap();
        assert_eq!(copies(&db).await.len(), count);
        for count in 1..=20 {
            let found = db.replicated::<Setting>("site", count).unwrap().get().await.unwrap();
            assert_eq!(found, Some(Setting { level }));
        }
    }
    db.replicated::<Setting>("site", 1).unwrap().delete().await.unwrap();
    assert!(copies(&db).await.is_empty());
}

#[tokio::test]
async fn update_keeps_undeclared_properties_in_new_copies_too() {
    let db = db().await;
    let newer = NewerSetting { level: 1, note: "kept".into() };
    db.replicated("site", 2).unwrap().put(&newer).await.unwrap();
    db.replicated::<Setting>("site", 5).unwrap().update(|it| it.level = 2).await.unwrap();
    let stored = copies(&db).await;
    assert_eq!(stored.len(), 5);
    assert!(stored.iter().all(|copy| copy.get("note") == Some(&"kept".into())));
}

#[tokio::test]
async fn a_value_that_no_longer_decodes_can_be_replaced() {
    let db = db().await;
    db.replicated("site", 3).unwrap().put(&Setting { level: 1 }).await.unwrap();
    let newer = db.replicated::<NewerSetting>("site", 2).unwrap();
    assert_eq!(kind_of(newer.get().await), ErrorKind::Decode);
    newer.put(&NewerSetting { level: 2, note: String::new() }).await.unwrap();
    assert_eq!(newer.get().await.unwrap().unwrap().level, 2);
}

#[tokio::test]
async fn all_copies_get_one_time_stamp() {
    #[derive(Entity, Clone)]
    struct Stamped {
        level: i64,
        #[datastore(updated)]
        updated: SystemTime,
    }
    let db = db().await;
    let stamped = db.replicated("site", 4).unwrap();
    stamped.put(&Stamped { level: 1, updated: SystemTime::UNIX_EPOCH }).await.unwrap();
    let updated = stamped.update(|it| it.level = 2).await.unwrap().updated;
    assert!(updated > SystemTime::UNIX_EPOCH);
    assert!(copies(&db).await.iter().all(|copy| copy.get("updated") == Some(&updated.into())));
}

#[tokio::test]
async fn it_takes_part_in_a_transaction() {
    let db = db().await;
    let setting = db.replicated::<Setting>("site", 4).unwrap();
    let run = |fail: bool| {
        let setting = setting.clone();
        db.transaction(async move |tx| {
            setting.put_in(tx, &Setting { level: 1 }).await?;
            setting.update_in(tx, |it| it.level += 1).await?;
            tx.put(&key!(Setting, "mirror"), &setting.get_in(tx).await?.unwrap())?;
            if fail { Err(Error::new(ErrorKind::Misuse, "no")) } else { Ok(()) }
        })
    };
    run(true).await.unwrap_err();
    assert_eq!(setting.get().await.unwrap(), None);
    run(false).await.unwrap();
    assert_eq!(setting.get().await.unwrap(), Some(Setting { level: 2 }));
    assert_eq!(db.get(&key!(Setting, "mirror")).await.unwrap().unwrap().level, 2);

    let tenant = db.namespace("tenant").unwrap();
    let crossed = tenant.transaction(async |tx| setting.get_in(tx).await).await;
    assert_eq!(kind_of(crossed), ErrorKind::WrongPartition);
}

#[tokio::test(start_paused = true)]
async fn racing_readers_never_see_a_value_older_than_a_returned_write() {
    let (engine, db) = embedded();
    engine.set_latency(Duration::from_millis(3));
    db.replicated("site", 4).unwrap().put(&Setting { level: 0 }).await.unwrap();
    let returned = Arc::new(AtomicI64::new(0));
    // Writers take turns, so that later values are higher; readers run beside them.
    let writers = [2, 16, 5, 1].map(|count| engine.datastore().replicated("site", count).unwrap());
    let readers = [1, 3, 8, 16, 32].map(|count| {
        let (db, returned) = (engine.datastore(), returned.clone());
        tokio::spawn(async move {
            let (kept, mut reads) = (db.replicated::<Setting>("site", count).unwrap(), 0);
            while let least @ ..100 = returned.load(SeqCst) {
                let fresh = db.replicated("site", count).unwrap();
                let setting = if reads % 2 == 0 { &kept } else { &fresh };
                assert!(setting.get().await.unwrap().unwrap().level >= least);
                reads += 1;
            }
            reads
        })
    });
    for (level, writer) in (1..=100).zip(writers.iter().cycle()) {
        writer.put(&Setting { level }).await.unwrap();
        returned.store(level, SeqCst);
    }
    for reader in readers {
        assert!(reader.await.unwrap() > 50);
    }
}

#[tokio::test(start_paused = true)]
async fn racing_writers_with_different_counts_leave_no_stale_copy() {
    let (engine, db) = embedded();
    engine.set_latency(Duration::from_millis(3));
    db.replicated("site", 4).unwrap().put(&Setting { level: 0 }).await.unwrap();
    let writers = [2, 16, 5, 1].map(|count| {
        let db = engine.datastore();
        tokio::spawn(async move {
            for _ in 0..10 {
                let setting = db.replicated::<Setting>("site", count).unwrap();
                let least = setting.update(|it| it.level += 1).await.unwrap().level;
                let wide = db.replicated::<Setting>("site", 16).unwrap();
                assert!(wide.get().await.unwrap().unwrap().level >= least);
            }
        })
    });
    futures::future::try_join_all(writers).await.unwrap();
    assert!(copies(&db).await.iter().all(|copy| copy.get("level") == Some(&40.into())));
}

#[tokio::test]
async fn golden_layout() {
    let fixture = Fixture::new().await;
    let value = NewerSetting { level: 7, note: "hi".into() };
    fixture.db.replicated("site", 3).unwrap().put(&value).await.unwrap();
    let wanted = [("level", int(7)), ("note", text("hi")), ("~width", int(3))];
    let wanted = support::named(wanted.map(|(name, value)| (name, unindexed(value))));
    for start in ["d2a9", "52a9", "12a9"] {
        let name = format!("{start}6a3b490cf2285b2a354eb93a819cdc877cd2c77e0dbc137e8f04c6247c29");
        let key = Kind::new("TypedDatastoreReplica").unwrap().key(KeyId::from_name(name).unwrap());
        assert_eq!(fixture.get_raw(&key).await, wanted);
    }
    fixture.db.replicated("site", 3).unwrap().put(&Setting { level: 1 }).await.unwrap();
    assert!(copies(&fixture.db).await.iter().all(|copy| !copy.is_indexed("level")));
}

#[test]
fn bad_arguments_are_refused() {
    #[derive(Entity, Clone)]
    struct Session {
        #[datastore(expires)]
        until: SystemTime,
    }
    let db = Datastore::in_memory();
    assert_eq!(kind_of(db.replicated::<Setting>("", 8)), ErrorKind::InvalidName);
    assert_eq!(kind_of(db.replicated::<Setting>("a", 0)), ErrorKind::Config);
    assert_eq!(kind_of(db.replicated::<Setting>("a", 257)), ErrorKind::Config);
    assert_eq!(kind_of(db.replicated::<Session>("a", 8)), ErrorKind::Misuse);
}

#[tokio::test(start_paused = true)]
async fn a_get_that_reads_two_copies_has_one_deadline() {
    let (engine, db) = embedded();
    let timeout = Duration::from_secs(10);
    engine.set_latency(Duration::from_secs(8));
    for _ in 0..8 {
        let absent = db.with_timeout(timeout).replicated::<Setting>("absent", 64).unwrap();
        let start = tokio::time::Instant::now();
        let found = absent.get().await;
        assert!(start.elapsed() <= timeout, "{found:?} after {:?}", start.elapsed());
    }
}

#[tokio::test]
async fn a_transaction_reads_one_copy_and_others_read_others() {
    use prost::Message;
    let (engine, db) = embedded();
    let setting = db.replicated::<Setting>("site", 64).unwrap();
    setting.put(&Setting { level: 1 }).await.unwrap();
    engine.record_calls();
    let mut all = std::collections::HashSet::new();
    for _ in 0..8 {
        let read = async |tx: &typed_datastore::Transaction| {
            setting.get_in(tx).await?;
            tokio::try_join!(setting.get_in(tx), setting.get_in(tx))
        };
        db.transaction(read).await.unwrap();
        let mut calls = engine.take_calls();
        calls.retain(|call| call.rpc() == typed_datastore::Rpc::Lookup);
        let keys = calls
            .iter()
            .flat_map(|it| support::pb::LookupRequest::decode(it.request()).unwrap().keys);
        let copies = std::collections::HashSet::<_>::from_iter(keys.map(|key| key.encode_to_vec()));
        assert_eq!(copies.len(), 1);
        all.extend(copies);
    }
    assert!(all.len() > 1);
}
