//! A field that changes its type.

use typed_datastore::{Entity, ErrorKind, Property};

use super::{ids, key};
use crate::support::{db, kind_of};

macro_rules! item {
    ($model:ident, $type:ty $(, $($attribute:tt)+)?) => {
        #[derive(Entity, Debug, Clone, PartialEq)]
        #[datastore(kind = "Item")]
        struct $model {
            #[datastore(index $(, $($attribute)+)?)]
            value: $type,
        }
    };
}

#[tokio::test]
async fn an_integer_becomes_a_float() {
    item!(Old, i64);
    item!(New, f64);
    let db = db().await;
    let cheap_by_old = || db.query::<Old>().filter(Old::fields().value().lt(100));
    let cheap_by_new = || db.query::<New>().filter(New::fields().value().lt(100.0));
    db.put_all([(key(1), Old { value: 500 }), (key(2), Old { value: 1 })]).await.unwrap();
    db.put(&key(3), &New { value: 2.0 }).await.unwrap();
    db.put(&key(4), &New { value: 200.5 }).await.unwrap();
    assert_eq!(kind_of(cheap_by_new().first().await), ErrorKind::IndexNotReady);
    assert_eq!(ids(cheap_by_old()).await, [2, 3]);
    assert_eq!(kind_of(db.get(&key::<Old>(4)).await), ErrorKind::Decode);

    db.reindex::<New>("float").await.unwrap();
    db.put(&key(5), &Old { value: 3 }).await.unwrap();
    assert_eq!(ids(cheap_by_new()).await, [2, 3, 5]);
    assert_eq!(kind_of(cheap_by_old().first().await), ErrorKind::IndexNotReady);
    assert!(db.audit::<New>().await.unwrap().is_clean());
}

#[tokio::test]
async fn a_string_becomes_bytes() {
    item!(Old, String);
    item!(New, Vec<u8>);
    let db = db().await;
    let by_new = || db.query::<New>().filter(New::fields().value().eq(b"a".to_vec()));
    db.put(&key(1), &Old { value: "a".into() }).await.unwrap();
    db.put(&key(2), &New { value: b"a".into() }).await.unwrap();
    assert_eq!(ids(db.query::<Old>().filter(Old::fields().value().eq("a"))).await, [1, 2]);
    assert_eq!(kind_of(by_new().first().await), ErrorKind::IndexNotReady);
    db.reindex::<New>("bytes").await.unwrap();
    assert_eq!(ids(by_new()).await, [1, 2]);
}

#[tokio::test]
async fn a_plain_enum_gains_a_variant_with_data() {
    #[derive(Property, Debug, Clone, PartialEq)]
    enum OldStatus {
        Open,
    }
    #[derive(Property, Debug, Clone, PartialEq)]
    enum Status {
        Open,
        Closed { reason: String },
    }
    item!(Old, OldStatus);
    item!(New, Status);
    let db = db().await;
    let open = || db.query::<New>().filter(New::fields().value().is_open());
    db.put(&key(1), &Old { value: OldStatus::Open }).await.unwrap();
    assert_eq!(db.get(&key::<New>(1)).await.unwrap().unwrap().value, Status::Open);
    db.put(&key(2), &New { value: Status::Open }).await.unwrap();
    db.put(&key(3), &New { value: Status::Closed { reason: "done".into() } }).await.unwrap();
    assert_eq!(
        ids(db.query::<Old>().filter(Old::fields().value().eq(OldStatus::Open))).await,
        [1, 2]
    );
    assert_eq!(kind_of(db.get(&key::<Old>(3)).await), ErrorKind::Decode);
    assert_eq!(kind_of(open().first().await), ErrorKind::IndexNotReady);
    let stale = db.get(&key::<Old>(1)).await.unwrap().unwrap();

    db.reindex::<New>("reasons").await.unwrap();
    assert_eq!(kind_of(db.put(stale.key(), &stale).await), ErrorKind::InvalidValue);
    assert_eq!(ids(open()).await, [1, 2]);
    assert_eq!(
        kind_of(db.put(&key(4), &Old { value: OldStatus::Open }).await),
        ErrorKind::InvalidValue
    );
}

fn five() -> i64 {
    5
}

item!(Optional, Option<i64>);
item!(Defaulted, i64, default = five);

#[tokio::test]
async fn an_option_becomes_a_default_and_its_nulls_are_found_there() {
    let (db, value) = (db().await, Defaulted::fields().value());
    let rows =
        [(1, Some(9)), (2, None), (3, Some(1))].map(|(id, value)| (key(id), Optional { value }));
    db.put_all(rows).await.unwrap();
    assert_eq!(ids(db.query::<Defaulted>().filter(value.eq(5))).await, [2]);
    assert_eq!(ids(db.query::<Defaulted>().order(value.asc())).await, [3, 2, 1]);
    assert_eq!(db.query::<Defaulted>().sum(value).await.unwrap(), 15);
}

#[tokio::test]
async fn a_sharded_index_hides_no_null_from_a_model_with_a_default() {
    macro_rules! sharded {
        ($model:ident, $type:ty $(, $($attribute:tt)+)?) => {
            #[derive(Entity, Debug)]
            #[datastore(kind = "Item")]
            struct $model {
                #[datastore(index(sharded = 2) $(, $($attribute)+)?)]
                value: $type,
            }
        };
    }
    sharded!(Required, i64);
    sharded!(Optional, Option<i64>);
    sharded!(Defaulted, i64, default = five);
    let db = db().await;
    let fives = || db.query::<Defaulted>().filter(Defaulted::fields().value().eq(5));
    db.put(&key(1), &Required { value: 5 }).await.unwrap();
    assert_eq!(kind_of(db.put(&key(2), &Optional { value: None }).await), ErrorKind::InvalidValue);
    assert_eq!(ids(fives()).await, [1]);

    db.reindex::<Optional>("optional").await.unwrap();
    db.put(&key(2), &Optional { value: None }).await.unwrap();
    assert_eq!(kind_of(fives().first().await), ErrorKind::IndexNotReady);
    db.reindex::<Defaulted>("default").await.unwrap();
    assert_eq!(ids(fives()).await.len(), 2);
}

#[tokio::test]
async fn a_default_becomes_an_option_and_none_waits_for_the_reindex() {
    let db = db().await;
    db.put(&key(1), &Defaulted { value: 5 }).await.unwrap();
    assert_eq!(kind_of(db.put(&key(2), &Optional { value: None }).await), ErrorKind::InvalidValue);
    db.reindex::<Optional>("optional").await.unwrap();
    db.put(&key(2), &Optional { value: None }).await.unwrap();
    let mut found = ids(db.query::<Defaulted>().filter(Defaulted::fields().value().eq(5))).await;
    found.sort();
    assert_eq!(found, [1, 2]);
}
