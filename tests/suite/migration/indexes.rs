//! A new model that does not fit its kind's indexes is turned away while a rollback is possible.

use typed_datastore::{Kind, Result};

use super::*;
use crate::support::{db, embedded, kind_of};

texts!(renamed: "One" #[datastore(index)] email: String
    => "One" #[datastore(index)] mail: String, String::clone, String::clone);
texts!(renamed_unique: "One" #[datastore(unique)] email: String
    => "One" #[datastore(unique)] mail: String, String::clone, String::clone);
texts!(dropped: "One" #[datastore(index)] email: String
    => "One" mail: String, String::clone, String::clone);
texts!(dropped_option: "One" #[datastore(index)] email: Option<String>
    => "One" mail: Option<String>, Option::clone, Option::clone);
texts!(added: "One" email: String
    => "One" #[datastore(unique)] email: String, String::clone, String::clone);
texts!(retyped: "One" #[datastore(index)] email: String
    => "One" #[datastore(index)] email: i64, |it: &str| it.len() as i64, |it: &i64| "x".repeat(*it as usize));
texts!(grown: "One" #[datastore(index)] email: String
    => "One" email: String, |it: &str| it.repeat(2), |it: &str| it[..it.len() / 2].to_owned());
texts!(unindexed: "One" email: String => "One" email: String, String::clone, String::clone);
texts!(unaware: "One" email: String => "Other" email: String, String::clone, String::clone);

#[track_caller]
fn assert_refused<T>(result: Result<T>, remedy: &str) {
    let error = result.err().expect("it is refused");
    assert_eq!((error.kind(), error.property()), (ErrorKind::Misuse, Some("email")), "{error}");
    assert!(error.to_string().contains(remedy), "{error}");
}

/// Returns the database, in which nothing has begun.
async fn is_refused<T: Texts>(remedy: &str) -> (Datastore, Migration<T>) {
    let (_engine, db) = embedded();
    let migration = T::start(&db, &["ada"]).await;
    assert_refused(migration.verify().await, remedy);
    assert_refused(migration.enter(Phase::DualWrites).await, remedy);
    assert_refused(migration.run_to(Phase::NewOnly, QUIET).all_namespaces().await, remedy);
    assert_refused(db.set_initial_phase::<T>("texts", Phase::NewOnly).await, remedy);
    assert_eq!(migration.status().await.unwrap().phase, Phase::OldOnly);
    assert_eq!(db.initial_phase::<T>("texts").await.unwrap(), Phase::OldOnly);
    migration.put(&T::key(2), &T::value("bobby")).await.unwrap();
    (db, migration)
}

async fn runs_to_its_end<T: Texts>(db: &Datastore, migration: &Migration<T>) {
    for phase in [Phase::DualWrites, Phase::ParallelReads, Phase::NewOnly] {
        migration.run_to(phase, QUIET).await.unwrap();
        migration.put(&T::key(2), &T::value("eve")).await.unwrap();
        migration.update(&T::key(1), |it| *T::count(it) += 1).await.unwrap();
    }
    assert_eq!(db.query::<T::New>().count().await.unwrap(), 2);
}

#[tokio::test]
async fn within_a_kind_an_index_that_is_renamed_or_retyped_is_refused() {
    is_refused::<renamed::Map>("same name in both models").await;
    is_refused::<renamed_unique::Map>("same name in both models").await;
    is_refused::<retyped::Map>("another kind").await;
}

#[tokio::test]
async fn within_a_kind_a_unique_index_that_neither_model_declares_is_refused() {
    let (_engine, db) = embedded();
    db.put(&renamed_unique::Map::id(1), &renamed_unique::Map::old("ada")).await.unwrap();
    let migration = unindexed::Map::start(&db, &[]).await;
    assert_refused(migration.enter(Phase::DualWrites).await, "neither model");
}

#[tokio::test]
async fn within_a_kind_a_model_that_lacks_the_scope_of_an_index_is_refused() {
    #[derive(Entity)]
    #[datastore(kind = "One")]
    struct Scoped {
        email: String,
        #[datastore(index(scope = email))]
        count: i64,
    }
    let (_engine, db) = embedded();
    db.put(&Key::from_id(1).unwrap(), &Scoped { email: "ada".into(), count: 0 }).await.unwrap();
    let migration = dropped::Map::start(&db, &[]).await;
    assert_refused(migration.enter(Phase::DualWrites).await, "`drop_index`");
}

#[tokio::test]
async fn it_goes_on_once_the_index_is_dropped_or_built() {
    let (db, migration) = is_refused::<dropped::Map>("`drop_index`").await;
    db.drop_index::<dropped::New>("email").await.unwrap();
    runs_to_its_end(&db, &migration).await;

    let (db, migration) = is_refused::<added::Map>("`reindex`").await;
    db.reindex::<added::New>("unique").await.unwrap();
    runs_to_its_end(&db, &migration).await;
}

#[tokio::test]
async fn an_index_that_is_listed_under_dual_writes_is_met_before_the_last_rollback() {
    let (_engine, db) = embedded();
    let migration = dropped::Map::start(&db, &["ada"]).await;
    db.forget_catalog(&Kind::new("One").unwrap()).await.unwrap();
    migration.run_to(Phase::DualWrites, QUIET).await.unwrap();
    // The copies do not decode, but the index is listed by then.
    db.reindex::<dropped::Old>("adopt").await.unwrap_err();
    assert_refused(migration.enter(Phase::ParallelReads).await, "`drop_index`");
    migration.roll_back().await.unwrap();
}

#[tokio::test]
async fn a_renamed_index_moves_in_a_kind_with_no_catalog() {
    let (_engine, db) = embedded();
    let migration = renamed::Map::start(&db, &["ada"]).await;
    db.forget_catalog(&Kind::new("One").unwrap()).await.unwrap();
    runs_to_its_end(&db, &migration).await;
}

#[tokio::test]
async fn a_copy_that_gains_a_default_for_an_index_still_agrees() {
    let db = db().await;
    runs_to_its_end(&db, &dropped_option::Map::start(&db, &["ada"]).await).await;
}

#[tokio::test]
async fn a_value_that_could_not_be_indexed_after_its_move_gets_no_copy() {
    use grown::Map;
    let long = "x".repeat(1000);
    let migration = Map::start(&db().await, &["ada", &long]).await;
    assert_eq!(migration.verify().await.unwrap().problems, 1);
    enter(&migration, Phase::DualWrites).await;
    assert_eq!(incomplete(migration.backfill().await).failed, 1);
    assert_eq!(
        kind_of(migration.put(&Map::key(1), &Map::value(&long)).await),
        ErrorKind::InvalidValue
    );
}

#[tokio::test(start_paused = true)]
async fn a_write_keeps_the_indexes_that_only_the_catalog_lists() {
    use unaware::Map;
    let (_engine, db) = embedded();
    db.put(&renamed::Map::id(1), &renamed::Map::old("ada")).await.unwrap();
    let (migration, first) = (Map::start(&db, &[]).await, Map::key(1));
    let long = "x".repeat(2000);
    assert_eq!(
        kind_of(migration.insert(&Map::key(2), Map::value(&long)).await),
        ErrorKind::InvalidValue
    );
    let (refused, replaced) = tokio::join!(
        biased;
        migration.update(&first, |it| it.email.clone_from(&long)),
        migration.update(&first, |it| it.email = "bob".into()),
    );
    assert_eq!(
        (kind_of(refused), replaced.unwrap().email),
        (ErrorKind::InvalidValue, "bob".into())
    );
}
