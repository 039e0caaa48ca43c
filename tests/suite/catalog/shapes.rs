//! Changes to what lies around an indexed field: its struct, its scope and its variants.

use std::collections::BTreeMap;

use typed_datastore::{Datastore, Entity, ErrorKind, Property};

use super::{ids, key};
use crate::support::{db, embedded, kind_of};

macro_rules! model {
    ($model:item) => {
        #[derive(Entity, Debug, Clone)]
        #[datastore(kind = "Item")]
        $model
    };
}

fn europe() -> String {
    "eu".into()
}

#[tokio::test]
async fn a_scope_with_a_default_holds_the_rows_of_models_that_lack_it() {
    model!(
        struct Old {
            at: i64,
        }
    );
    model!(
        struct Optional {
            region: Option<String>,
            #[datastore(index(scope = region))]
            at: i64,
        }
    );
    model!(
        struct New {
            #[datastore(default = europe)]
            region: String,
            #[datastore(index(scope = region))]
            at: i64,
        }
    );
    let db = db().await;
    let in_europe = || db.query::<New>().order(New::fields().at().within("eu").asc());
    db.put(&key(1), &Optional { region: None, at: 1 }).await.unwrap();
    assert_eq!(kind_of(in_europe().first().await), ErrorKind::IndexNotReady);

    db.reindex::<New>("default").await.unwrap();
    db.put(&key(2), &Old { at: 2 }).await.unwrap();
    assert_eq!(
        kind_of(db.put(&key(3), &Optional { region: None, at: 3 }).await),
        ErrorKind::InvalidValue
    );
    assert_eq!(ids(in_europe()).await, [1, 2]);
}

#[derive(Property, Debug, Clone, Default)]
struct Stock {
    #[datastore(index)]
    count: i64,
}

#[tokio::test]
async fn an_optional_struct_gains_a_default() {
    model!(
        struct Old {
            #[datastore(index)]
            stock: Option<Stock>,
        }
    );
    model!(
        struct New {
            #[datastore(index, default)]
            stock: Stock,
        }
    );
    let db = db().await;
    let sold_out = || db.query::<New>().filter(New::fields().stock().count().eq(0));
    db.put(&key(1), &Old { stock: None }).await.unwrap();
    assert_eq!(kind_of(sold_out().first().await), ErrorKind::IndexNotReady);
    db.reindex::<New>("default").await.unwrap();
    assert_eq!(kind_of(db.put(&key(2), &Old { stock: None }).await), ErrorKind::InvalidValue);
    assert_eq!(ids(sold_out()).await, [1]);
}

#[tokio::test]
async fn a_field_is_found_in_just_the_variants_that_the_model_has_it_in() {
    model!(
        enum Bare {
            Cat {},
            Dog {},
        }
    );
    model!(
        enum Old {
            Cat {
                #[datastore(index)]
                age: Option<i64>,
            },
            Dog {},
        }
    );
    model!(
        enum New {
            Cat {
                #[datastore(index)]
                age: Option<i64>,
            },
            Dog {
                #[datastore(index)]
                age: Option<i64>,
            },
        }
    );
    let db = db().await;
    let by_old = || db.query::<Old>().filter(Old::fields().age().eq(3));
    let by_new = || db.query::<New>().order(New::fields().age().asc());
    db.put_all([1, 2].map(|id| (key(id), Old::Cat { age: Some(3) }))).await.unwrap();
    db.update(&key(2), |it| *it = Bare::Dog {}).await.unwrap();
    db.put(&key(3), &New::Dog { age: Some(3) }).await.unwrap();
    assert_eq!(ids(by_old()).await, [1]);
    assert_eq!(kind_of(by_new().first().await), ErrorKind::IndexNotReady);

    db.reindex::<New>("dogs").await.unwrap();
    db.put(&key(4), &Old::Dog {}).await.unwrap();
    assert_eq!(ids(by_old()).await, [1]);
    assert_eq!(ids(by_new()).await.len(), 4);
}

#[tokio::test]
async fn a_field_of_the_values_of_a_map_is_renamed() {
    #[derive(Property, Debug, Clone)]
    struct OldHome {
        town: Option<String>,
    }
    #[derive(Property, Debug, Clone)]
    struct MiddleHome {
        #[datastore(alias = "town")]
        city: Option<String>,
    }
    #[derive(Property, Debug, Clone)]
    struct Home {
        city: Option<String>,
    }
    model!(
        struct Old {
            homes: BTreeMap<String, OldHome>,
        }
    );
    model!(
        struct Middle {
            homes: BTreeMap<String, MiddleHome>,
        }
    );
    model!(
        struct New {
            homes: BTreeMap<String, Home>,
        }
    );
    let db = db().await;
    let old = Old { homes: [("summer".into(), OldHome { town: Some("Oslo".into()) })].into() };
    db.put(&key(1), &old).await.unwrap();
    db.reindex::<Middle>("rename").await.unwrap();
    db.put(&key(1), &old).await.unwrap();
    let edit = |it: &mut New| {
        it.homes.values_mut().flat_map(|it| &mut it.city).for_each(|it| it.push('!'))
    };
    db.update(&key(1), edit).await.unwrap();
    let town = async || db.get(&key::<Old>(1)).await.unwrap().unwrap().homes["summer"].town.clone();
    assert_eq!(town().await.as_deref(), Some("Oslo!"));
    db.drop_index::<New>("homes.*.town").await.unwrap();
    assert_eq!(town().await, None);
}

#[tokio::test]
async fn a_field_is_renamed_twice_and_its_old_names_are_not_for_others() {
    model!(
        struct First {
            a: i64,
        }
    );
    model!(
        struct Second {
            #[datastore(alias = "a")]
            b: i64,
        }
    );
    model!(
        struct Third {
            #[datastore(alias = "b")]
            c: i64,
        }
    );
    model!(
        struct Reusing {
            b: i64,
            a: Option<i64>,
        }
    );
    let db = db().await;
    db.put(&key(1), &First { a: 1 }).await.unwrap();
    db.reindex::<Second>("rename").await.unwrap();
    db.update(&key::<Third>(1), |it| it.c = 2).await.unwrap();
    db.put(&key(2), &Third { c: 2 }).await.unwrap();
    for id in [1, 2] {
        assert_eq!(db.get(&key::<First>(id)).await.unwrap().unwrap().a, 2);
        assert_eq!(db.get(&key::<Third>(id)).await.unwrap().unwrap().c, 2);
    }
    let reuse = async || db.put(&key(3), &Reusing { b: 1, a: Some(2) }).await.unwrap_err();
    assert_eq!(reuse().await.property(), Some("a"));
    db.drop_index::<Second>("a").await.unwrap();
    assert_eq!(reuse().await.property(), Some("a"));
}

#[tokio::test]
async fn a_renamed_field_has_its_composite_indexes_recorded_under_both_names() {
    #[derive(Entity)]
    #[datastore(kind = "Parcel")]
    struct Old {
        #[datastore(index)]
        depot: String,
        #[datastore(index)]
        weight: i64,
    }
    #[derive(Entity)]
    struct Parcel {
        #[datastore(index)]
        depot: String,
        #[datastore(index, alias = "weight")]
        grams: i64,
    }
    let list = |db: &Datastore| {
        let f = Parcel::fields();
        db.query().filter(f.depot().eq("north")).order(f.grams().asc())
    };
    let old = || Old { depot: "north".into(), weight: 5 };
    let (empty, db) = embedded();
    list(&db).first().await.unwrap();
    let recorded = empty.needed_indexes();
    assert_eq!(recorded, list(&db).indexes().unwrap());

    let (with_old_rows, db) = embedded();
    db.create(old()).await.unwrap();
    list(&db).first().await.unwrap();
    assert_eq!(with_old_rows.needed_indexes(), recorded);

    let (production, db) = embedded();
    production.require_indexes(recorded);
    db.create(old()).await.unwrap();
    assert_eq!(list(&db).fetch(9).await.unwrap().len(), 1);
    db.reindex::<Parcel>("grams").await.unwrap();
    db.drop_index::<Parcel>("weight").await.unwrap();
    assert_eq!(list(&db).fetch(9).await.unwrap().len(), 1);

    let error = db.query().order(Old::fields().weight().asc()).first().await.map(drop).unwrap_err();
    assert!(error.to_string().contains("a model with the new name"), "{error}");
}
