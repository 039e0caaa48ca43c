//! Settling a commit with a receipt, and tidying the receipts away.

use typed_datastore::{Kind, Record};

use super::faults::{UNCLEAR, WRITES, total, write};
use super::*;

async fn receipts(db: &Datastore) -> Vec<Key<Record>> {
    collect(db.records(&Kind::new("TypedDatastoreReceipt").unwrap()).keys().stream()).await
}

/// A handle that has its receipt, so that the next commit is a caller's.
async fn warm() -> (Engine, Datastore) {
    let (engine, db) = opened().await;
    put(&db.exactly_once(), 9, 0).await.unwrap();
    (engine, db.exactly_once())
}

#[tokio::test(start_paused = true)]
async fn every_write_lands_once_whatever_strikes_it_and_its_settling() {
    for (first, second) in UNCLEAR.into_iter().flat_map(|first| UNCLEAR.map(|it| (first, it))) {
        for way in 0..WRITES {
            let (engine, db) = warm().await;
            engine.inject(Rpc::Commit, first).inject(Rpc::Commit, second);
            write(&db, way).await.unwrap();
            add(&db, 0, 10).await.unwrap();
            sleep(5 * SECOND).await;
            assert_eq!(total(&db).await, 11, "{first:?} {second:?} {way}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_settled_write_returns_the_entitys_true_version() {
    // The second write changes nothing, and so keeps the old version.
    for to in [1, 0] {
        let (engine, db) = warm().await;
        engine.inject(Rpc::Commit, Fault::CutConnection);
        engine.inject(Rpc::Lookup, Fault::Delay(MILLISECOND)).inject(Rpc::Lookup, Fault::Defer);
        let version = db.put(&key(0), &account(to)).await.unwrap();
        assert_eq!(db.get(&key(0)).await.unwrap().unwrap().version(), version);
    }
}

#[tokio::test(start_paused = true)]
async fn a_settled_write_never_returns_the_version_of_a_later_one() {
    let (engine, db) = warm().await;
    engine.inject(Rpc::Commit, Fault::LoseReply);
    let (mine, other) = (key(0), engine.datastore());
    let (version, ()) = tokio::join!(async { db.put(&mine, &account(1)).await }, async {
        sleep(SECOND).await;
        put(&other, 0, 2).await.unwrap();
    });
    assert_eq!(kind_of(db.delete_if(&mine, version.unwrap()).await), ErrorKind::Conflict);
}

#[tokio::test(start_paused = true)]
async fn the_outcome_is_unknown_if_the_outage_lasts_or_the_receipt_goes() {
    let (engine, db) = warm().await;
    engine.inject_times(Rpc::Commit, Fault::LoseRequest, 1_000);
    assert_eq!(kind_of(add(&db, 0, 1).await), ErrorKind::OutcomeUnknown);

    let (engine, db) = warm().await;
    engine.inject(Rpc::Commit, Fault::LoseReply);
    let (added, ()) = tokio::join!(add(&db, 0, 1), async {
        sleep(SECOND).await;
        engine.datastore().delete_all(receipts(&db).await).await.unwrap();
    });
    assert_eq!((kind_of(added), total(&db).await), (ErrorKind::OutcomeUnknown, 1));
}

#[tokio::test]
async fn a_receipt_that_was_swept_is_replaced_and_a_conflict_is_still_one() {
    let plain = db().await;
    let db = plain.exactly_once();
    let mut stale = db.insert(&key(0), account(0)).await.unwrap();
    for way in [0, 2] {
        plain.delete_all(receipts(&db).await).await.unwrap();
        write(&db, way).await.unwrap();
    }
    assert_eq!((kind_of(db.save(&mut stale).await), total(&db).await), (ErrorKind::Conflict, 2));
}

#[tokio::test]
async fn a_receipt_keeps_its_layout_is_reused_and_goes_on_close() {
    let fixture = Fixture::new().await;
    let db = fixture.client(|builder| builder).await.namespace("tenant").unwrap().exactly_once();
    for n in 0..10 {
        put(&db, n, n).await.unwrap();
    }
    let [receipt] = &receipts(&fixture.db).await[..] else { panic!("one receipt serves all") };
    assert_eq!(receipt.name().unwrap().parse::<uuid::Uuid>().unwrap().get_version_num(), 4);
    let stored = fixture.get_raw(receipt).await;
    let token = &stored["token"];
    assert!(stored.len() == 1 && token.exclude_from_indexes);
    assert!(matches!(&token.value_type, Some(ValueType::BlobValue(it)) if it.len() == 16));
    db.close().await;
    assert_eq!(receipts(&fixture.db).await, []);
}

#[tokio::test(start_paused = true)]
async fn receipts_that_clients_left_behind_are_swept_after_a_day() {
    let (engine, db) = opened().await;
    let crash = async |clients| {
        for _ in 0..clients {
            add(&engine.datastore().exactly_once(), 0, 1).await.unwrap();
            sleep(SECOND).await;
        }
        receipts(&db).await.len()
    };
    assert_eq!(crash(30).await, 30);
    let mut left = 0;
    for _ in 0..30 {
        engine.clock().advance(25 * 60 * 60 * SECOND);
        left = crash(2).await;
    }
    assert!(left < 20, "{left} of 90 are left");
}
