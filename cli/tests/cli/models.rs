//! `model`. What it must write is in `expected/`, and is compiled here.

#[rustfmt::skip]
#[path = "expected/awkward.rs"]
mod awkward;
#[path = "expected/shop.rs"]
mod shop;

use typed_datastore::jobs::Flaw;
use typed_datastore::{Datastore, Entity};

use crate::*;

/// The model reads every entity, and an edit of nothing can be saved.
async fn assert_fits<T: Entity>(db: &Datastore) {
    let report = db.audit::<T>().await.unwrap();
    assert!(report.rows > 0 && report.is_clean(), "{report}");
    for stored in db.query::<T>().fetch(100).await.unwrap() {
        db.put(stored.key(), &stored).await.unwrap();
    }
}

#[tokio::test]
async fn the_models_of_the_sample_pass_the_audit() {
    assert_eq!(
        out(shop(), &["model", "Product", "Customer", "Order"]),
        include_str!("expected/shop.rs")
    );
    let db = Datastore::in_memory_from(shop()).await.unwrap();
    assert_fits::<shop::Customer>(&db).await;
    assert_fits::<shop::Order>(&db).await;
    assert_fits::<shop::Product>(&db).await;
    // A property is missing, but no index lacks an entity for that.
    assert_eq!(db.audit::<shop::Customer>().await.unwrap().count(Flaw::Missing, "notes"), 1);
}

#[tokio::test]
async fn awkward_names_and_shapes_give_models_that_pass_the_audit() {
    let dump = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cli/awkward.jsonl");
    let source = out(&dump, &["model", "String", "a/b\"]", "Pet", "shapes"]);
    assert_eq!(source, include_str!("expected/awkward.rs"));
    let db = Datastore::in_memory_from(dump).await.unwrap();
    assert_fits::<awkward::StringModel>(&db).await;
    assert_fits::<awkward::AB>(&db).await;
    assert_fits::<awkward::Pet>(&db).await;
    assert_fits::<awkward::Shapes>(&db).await;
}
