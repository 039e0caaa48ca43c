//! New indexes, and new forms of them.

use std::time::Duration;

use typed_datastore::jobs::Flaw;
use typed_datastore::{
    Entity, Error, ErrorKind, IndexForm, IndexState, Indexes, Kind, NextStep, Property, Record,
    Rpc, Value,
};

use super::{id_of, ids, key};
use crate::support::{Backend, Fixture, backend, db, embedded, int, kind_of};

#[derive(Entity, Debug, Clone)]
#[datastore(kind = "Post")]
struct Plain {
    #[datastore(index)]
    at: i64,
    #[datastore(index)]
    open: bool,
}

#[derive(Entity, Debug, Clone)]
#[datastore(kind = "Post")]
struct Sharded {
    #[datastore(index(sharded = 4))]
    at: i64,
    #[datastore(index)]
    open: bool,
}

fn plain(at: i64) -> Plain {
    Plain { at, open: true }
}

fn sharded(at: i64) -> Sharded {
    Sharded { at, open: true }
}

#[tokio::test]
async fn a_plain_index_becomes_a_sharded_one_and_both_models_see_every_row() {
    let fixture = Fixture::new().await;
    let old = fixture.client(|it| it).await;
    let new = &fixture.db;
    let by_old = || old.query::<Plain>().order(Plain::fields().at().desc());
    let by_new = || new.query::<Sharded>().order(Sharded::fields().at().desc());
    old.put_all((0..5).map(|n| (key(n), plain(n)))).await.unwrap();
    new.put(&key(5), &sharded(5)).await.unwrap();
    new.update(&key::<Sharded>(0), |it| it.at = 9).await.unwrap();
    assert_eq!(ids(by_old()).await, [0, 5, 4, 3, 2, 1]);
    assert_eq!(ids(by_new()).await, [0, 5, 4, 3, 2, 1]);
    let begun = by_new().page(2, None).await.unwrap().next;
    assert_eq!(kind_of(new.drop_index::<Sharded>("at").await), ErrorKind::IndexNotReady);

    new.reindex::<Sharded>("shard").await.unwrap();
    old.put(&key(6), &plain(6)).await.unwrap();
    old.transaction(async |tx| tx.update(&key::<Plain>(1), |it| it.at = -1).await).await.unwrap();
    assert_eq!(ids(by_old()).await, [0, 6, 5, 4, 3, 2, 1]);
    assert_eq!(ids(by_new()).await, [0, 6, 5, 4, 3, 2, 1]);
    assert_eq!(by_new().page(1, begun.as_ref()).await.unwrap().items[0].at, 4);
    let next = by_new().page(2, None).await.unwrap().next;
    assert_eq!(by_old().page(1, next.as_ref()).await.unwrap().items[0].at, 5);

    assert_eq!(new.drop_index::<Sharded>("at").await.unwrap().changed, 7);
    assert!(fixture.get_raw(&key::<Plain>(6)).await["at"].exclude_from_indexes);
    assert_eq!(ids(by_new()).await, [0, 6, 5, 4, 3, 2, 1]);
    assert_eq!(kind_of(by_new().page(1, begun.as_ref()).await), ErrorKind::InvalidPageToken);
    let indexes = new.indexes::<Sharded>().await.unwrap();
    let forms: Vec<_> = indexes.iter().map(|it| (&*it.property, &it.form, it.next_step)).collect();
    assert_eq!(forms, [("open", &IndexForm::Plain, None), ("at", &IndexForm::Sharded, None)]);
}

#[tokio::test]
async fn a_scan_resumes_on_its_own_form_after_the_model_has_declared_another() {
    let db = db().await;
    db.put_all((0..6).map(|n| (key(n), plain(n)))).await.unwrap();
    let by_old = db.query::<Plain>().order(Plain::fields().at().asc());
    let stopped = by_old.scan("report", async |batch| match batch.rows[0].at {
        0 => Ok(()),
        _ => Err(Error::new(ErrorKind::Closed, "the old code stops")),
    });
    stopped.batch_size(2).await.unwrap_err();

    db.reindex::<Sharded>("shard").await.unwrap();
    let by_new = db.query::<Sharded>().order(Sharded::fields().at().asc());
    let resumed = by_new.scan("report", async |batch| {
        assert_eq!(Vec::from_iter(batch.rows.iter().map(|it| it.at)), [2, 3, 4, 5]);
        Ok::<_, Error>(())
    });
    assert_eq!(resumed.await.unwrap().resumed, 2);
}

#[tokio::test]
async fn a_stream_whose_index_is_dropped_fails_and_does_not_end_short() {
    let (engine, db) = embedded();
    db.put_all((0..30).map(|n| (key(n), plain(n)))).await.unwrap();
    engine.limit_query_batches(3);
    let mut stream = db.query::<Sharded>().order(Sharded::fields().at().asc()).stream();
    stream.try_next().await.unwrap();
    db.reindex::<Sharded>("shard").await.unwrap();
    db.drop_index::<Sharded>("at").await.unwrap();
    let rest = futures::TryStreamExt::try_collect::<Vec<_>>(stream).await;
    assert_eq!(kind_of(rest), ErrorKind::IndexNotReady);
}

#[tokio::test]
async fn a_read_only_transaction_uses_no_index_that_its_snapshot_lacks() {
    let (_, db) = embedded();
    db.put(&key(1), &plain(1)).await.unwrap();
    let counted = db.read_only_transaction(async |tx| {
        tx.get(&key::<Plain>(1)).await?;
        let db = db.clone();
        tokio::spawn(async move { db.reindex::<Sharded>("shard").await }).await.unwrap()?;
        tx.query::<Sharded>().filter(Sharded::fields().at().eq(1)).count().await
    });
    assert_eq!(counted.await.unwrap(), 1);
}

#[tokio::test]
async fn a_new_tenant_of_a_kind_with_older_data_makes_no_catalog() {
    let (_, db) = embedded();
    let mut older = Record::new();
    older.set("at", 1).unwrap();
    db.namespace("old").unwrap().put(&key::<Plain>(1).untyped(), &older).await.unwrap();
    db.namespace("new").unwrap().put(&key(1), &plain(1)).await.unwrap();
    assert_eq!(db.indexes::<Plain>().await.unwrap()[0].state, IndexState::Trusted);
}

#[derive(Property, Debug, Clone, PartialEq)]
struct OldHome {
    city: String,
    note: String,
}

#[derive(Entity, Debug, Clone)]
#[datastore(kind = "User")]
struct OldUser {
    home: OldHome,
    past: Vec<OldHome>,
}

#[derive(Property, Debug, Clone, PartialEq)]
struct Home {
    #[datastore(index)]
    city: String,
    note: String,
    #[datastore(index)]
    zip: Option<i64>,
}

#[derive(Entity, Debug, Clone)]
struct User {
    #[datastore(index)]
    home: Home,
    #[datastore(index)]
    past: Vec<Home>,
    #[datastore(index, default = seven)]
    level: i64,
}

fn seven() -> i64 {
    7
}

fn old_user(city: &str) -> OldUser {
    let home = OldHome { city: city.into(), note: "n".repeat(2000) };
    OldUser { past: vec![home.clone()], home }
}

#[tokio::test]
async fn a_new_index_is_refused_until_it_is_built_and_then_old_writers_keep_it() {
    let (db, f) = (db().await, User::fields());
    db.put(&key(1), &old_user("Oslo")).await.unwrap();
    let filters = || {
        // That emulator finds nothing by a property of the entities in a list.
        let in_list =
            (backend() != Backend::Firestore).then(|| f.past().any(|it| it.zip().is_null()));
        [f.level().eq(7), f.home().city().eq("Oslo"), f.home().zip().is_null()]
            .into_iter()
            .chain(in_list)
    };
    for filter in filters() {
        let query = db.query::<User>().filter(filter);
        let error = query.first().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::IndexNotReady);
        assert!(error.to_string().contains("reindex::<User>"), "{error}");
        assert_eq!(kind_of(query.count().await), ErrorKind::IndexNotReady);
        assert_eq!(kind_of(query.stream().try_next().await), ErrorKind::IndexNotReady);
        assert_eq!(kind_of(query.delete("some").await), ErrorKind::IndexNotReady);
        assert!(query.allow_incomplete().first().await.unwrap().is_none());
    }
    assert_eq!(db.query::<User>().sum(f.level()).await.unwrap(), 7);
    let report = db.audit::<User>().await.unwrap();
    assert!(
        report
            .indexes
            .iter()
            .all(|it| (it.state, it.next_step) == (IndexState::Unlisted, Some(NextStep::Reindex)))
    );
    assert!(
        report.to_string().contains("\"level\" (plain) is not built: run `reindex`"),
        "{report}"
    );

    db.reindex::<User>("new").await.unwrap();
    db.put(&key(2), &old_user("Oslo")).await.unwrap();
    db.update(&key::<OldUser>(1), |it| it.past.extend(old_user("Rome").past)).await.unwrap();
    for filter in filters() {
        assert_eq!(ids(db.query::<User>().filter(filter)).await, [1, 2]);
    }
    assert!(db.audit::<User>().await.unwrap().is_clean());

    let error = db.put(&key(3), &old_user(&"x".repeat(1501))).await.unwrap_err();
    assert_eq!((error.kind(), error.property()), (ErrorKind::InvalidValue, Some("home.city")));
    assert!(db.get(&key::<OldUser>(3)).await.unwrap().is_none());
}

#[tokio::test]
async fn a_row_blocks_only_the_index_that_cannot_be_computed_for_it() {
    let (db, f) = (db().await, User::fields());
    db.put(&key(1), &old_user(&"x".repeat(1501))).await.unwrap();
    assert_eq!(kind_of(db.reindex::<User>("new").await), ErrorKind::Incomplete);
    assert_eq!(ids(db.query::<User>().filter(f.level().eq(7))).await, [1]);
    let by_city = db.query::<User>().order(f.home().city().asc());
    assert_eq!(kind_of(by_city.first().await), ErrorKind::IndexNotReady);

    db.update(&key::<OldUser>(1), |it| it.home.note.clear()).await.unwrap();
    db.put(&key(1), &old_user("Oslo")).await.unwrap();
    db.reindex::<User>("new").await.unwrap();
    assert_eq!(ids(by_city).await, [1]);
}

#[tokio::test]
async fn a_reindex_on_the_root_handle_covers_every_tenant_and_one_on_a_tenants_readies_nothing() {
    let db = db().await;
    let tenants = ["a", "b"].map(|name| db.namespace(name).unwrap());
    for tenant in &tenants {
        tenant.put(&key(1), &old_user("Oslo")).await.unwrap();
    }
    let query = tenants[1].query::<User>().filter(User::fields().level().eq(7));
    assert_eq!(tenants[0].reindex::<User>("one").await.unwrap().changed, 1);
    assert_eq!(kind_of(query.first().await), ErrorKind::IndexNotReady);
    assert_eq!(kind_of(tenants[0].drop_index::<User>("level").await), ErrorKind::Misuse);

    let mut job = db.reindex::<User>("all");
    if backend() == Backend::Firestore {
        job = job.namespaces(["a", "b"]);
    } else {
        assert_eq!(db.audit::<User>().await.unwrap().count(Flaw::Missing, "level"), 1);
    }
    assert_eq!(job.await.unwrap().changed, 1);
    assert_eq!(ids(query).await, [1]);
}

#[tokio::test]
async fn records_read_and_keep_a_sharded_index() {
    let (db, kind) = (db().await, Kind::new("Post").unwrap());
    db.put(&key(1), &sharded(10)).await.unwrap();
    let mut record = db.get(&key::<Sharded>(1).untyped()).await.unwrap().unwrap().into_inner();
    record.remove("~shard~at");
    record.set("at", 20).unwrap();
    db.put(&key::<Sharded>(2).untyped(), &record).await.unwrap();
    assert_eq!(ids(db.query::<Sharded>().filter(Sharded::fields().at().ge(5))).await, [1, 2]);
    assert_eq!(
        ids(db.records(&kind).filter(Record::field("at").lt(Value::Integer(15)))).await,
        [1]
    );
}

#[tokio::test]
async fn a_transform_by_a_model_without_the_sharded_index_leaves_it_right() {
    let db = db().await;
    db.put(&key(1), &sharded(0)).await.unwrap();
    db.transform(&key(1), [Plain::fields().at().increment(1000)]).await.unwrap();
    let writes = db.writes();
    writes.transform(&key(1), [Plain::fields().at().increment(1)]).unwrap();
    db.commit(writes).await.unwrap();
    let at = Sharded::fields().at();
    assert_eq!(ids(db.query::<Sharded>().filter(at.eq(1001))).await, [1]);
    assert_eq!(db.query::<Sharded>().filter(at.eq(0)).count().await.unwrap(), 0);
}

#[tokio::test]
async fn a_removed_sharded_index_is_reported_and_then_dropped() {
    #[derive(Entity)]
    #[datastore(kind = "Page")]
    struct Before {
        #[datastore(index(sharded = 4))]
        url: String,
    }
    #[derive(Entity)]
    struct Page {
        url: String,
    }
    let fixture = Fixture::new().await;
    let db = &fixture.db;
    db.put(&key(1), &Before { url: "a".into() }).await.unwrap();
    let report = db.audit::<Page>().await.unwrap();
    assert_eq!(
        (report.count(Flaw::UnusedIndex, "url"), report.indexes[0].next_step),
        (1, Some(NextStep::DropIndex))
    );
    db.drop_index::<Page>("url").await.unwrap();
    db.update(&key::<Page>(1), |it| it.url = "x".repeat(2000)).await.unwrap();
    assert_eq!(fixture.get_raw(&key::<Page>(1)).await.len(), 1);
    let by_url = db.query::<Before>().order(Before::fields().url().asc());
    assert_eq!(kind_of(by_url.first().await), ErrorKind::IndexNotReady);
}

#[tokio::test]
async fn a_reindex_moves_rows_down_to_fewer_shards() {
    #[derive(Entity)]
    #[datastore(kind = "Post")]
    struct Wide {
        #[datastore(index(sharded = 256))]
        at: i64,
        #[datastore(index)]
        open: bool,
    }
    let (engine, db) = embedded();
    db.put_all((0..200).map(|at| (key(at), Wide { at, open: true }))).await.unwrap();
    db.reindex::<Sharded>("fewer").await.unwrap();
    let before = engine.count(Rpc::RunQuery);
    let page =
        db.query::<Sharded>().order(Sharded::fields().at().asc()).page(10, None).await.unwrap();
    assert!(page.items.iter().map(|row| id_of(row.key())).eq(0..10));
    assert!(engine.count(Rpc::RunQuery) - before < 10);
}

#[tokio::test]
async fn a_form_whose_composite_index_is_missing_gives_way_to_another() {
    let (engine, db) = embedded();
    db.put(&key(1), &plain(1)).await.unwrap();
    let f = Plain::fields();
    let deployed: Indexes =
        db.query::<Plain>().filter(f.open().eq(true)).order(f.at().desc()).indexes().unwrap();
    db.reindex::<Sharded>("shard").await.unwrap();
    engine.require_indexes(deployed);
    let f = Sharded::fields();
    let query = db.query::<Sharded>().filter(f.open().eq(true)).order(f.at().desc());
    assert_eq!(query.page(5, None).await.unwrap().items.len(), 1);
    engine.require_indexes(Indexes::default());
    assert_eq!(kind_of(query.first().await), ErrorKind::MissingIndex);
}

#[tokio::test(start_paused = true)]
async fn an_index_is_not_ready_for_a_read_of_the_past_nor_for_a_stream_that_outlasts_it()
-> Result<(), Error> {
    let (engine, db) = embedded();
    db.put_all((0..9).map(|n| (key(n), old_user("Oslo")))).await?;
    tokio::time::sleep(Duration::from_secs(1)).await;
    let before = db.service_time().await?;
    tokio::time::sleep(Duration::from_secs(1)).await;
    db.reindex::<User>("new").await?;
    let is_seven = || User::fields().level().eq(7);
    assert_eq!(
        kind_of(db.at(before).query::<User>().filter(is_seven()).count().await),
        ErrorKind::IndexNotReady
    );

    engine.limit_query_batches(2);
    let mut stream = db.query::<User>().filter(is_seven()).stream();
    stream.try_next().await?;
    db.drop_index::<OldUser>("level").await?;
    let end = loop {
        match stream.try_next().await {
            Ok(Some(_)) => {}
            end => break end,
        }
    };
    assert_eq!(kind_of(end), ErrorKind::IndexNotReady);
    Ok(())
}

#[tokio::test]
async fn older_data_has_no_catalog_until_a_reindex_adopts_it() {
    let fixture = Fixture::new().await;
    let (db, kind) = (&fixture.db, Kind::new("Post").unwrap());
    let open = crate::support::value(crate::support::pb::value::ValueType::BooleanValue(true));
    fixture.put_raw(&key::<Plain>(1), [("at", int(1)), ("open", open)]).await;
    db.put(&key(2), &plain(2)).await.unwrap();
    let by_at = || db.query::<Plain>().order(Plain::fields().at().asc());
    assert_eq!(ids(by_at()).await, [1, 2]);
    assert_eq!(db.indexes_of(&kind).await.unwrap(), []);

    assert_eq!(db.reindex::<Plain>("adopt").await.unwrap().changed, 0);
    assert_eq!(ids(db.query::<Sharded>().order(Sharded::fields().at().asc())).await, [1, 2]);
    assert_eq!(db.indexes_of(&kind).await.unwrap().len(), 2);
    db.forget_catalog(&kind).await.unwrap();
    assert_eq!(db.indexes_of(&kind).await.unwrap(), []);
}
