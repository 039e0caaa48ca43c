//! One row for each feature.

use std::hint::black_box;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use futures::future::LocalBoxFuture;
use typed_datastore::jobs::Phase;
use typed_datastore::scale::{Cohort, Ramp, Rollover};
use typed_datastore::{Compressed, Error, Json, Result, Store};

use crate::world::*;

pub struct Row {
    pub name: &'static str,
    pub runs: usize,
    /// Does the work once, and returns how many calls or entities that was.
    pub run: for<'a> fn(&'a World) -> LocalBoxFuture<'a, Result<usize>>,
}

/// Rows of one call each, whose result is dropped.
macro_rules! calls {
    (|$world:ident, $db:ident, $f:ident| $($name:literal => $call:expr,)*) => {
        [$(Row { name: $name, runs: 3, run: |$world| Box::pin(async move {
            #[allow(unused_variables)]
            let ($db, $f) = (&$world.db, Event::fields());
            let _result = black_box($call);
            Ok(1)
        }) }),*]
    };
}

/// Rows that work through a whole kind once, and return its size.
macro_rules! jobs {
    (|$world:ident, $db:ident| $($name:literal => $job:expr,)*) => {
        [$(Row { name: $name, runs: 1, run: |$world| Box::pin(async move {
            let $db = &$world.db;
            Ok($job as usize)
        }) }),*]
    };
}

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

pub fn all() -> Vec<Row> {
    let calls = calls! { |it, db, f|
        "get" => db.get(&it.key()).await?,
        "get_all of 100" => db.get_all((0..100).map(|_| it.key())).await?,
        "get, as a record" => db.get(&it.key().untyped()).await?,
        "get, read-only transaction" => db.read_only_transaction(async |tx| tx.get(&it.key()).await).await?,
        "get_or_insert, found" => db.get_or_insert(&it.key(), || it.event()).await?,
        "page of 50" => db.query::<Event>().page(50, None).await?,
        "page, in order" => db.query().order(f.score().desc()).page(50, None).await?,
        "page, filter and order" => db.query().filter(f.user().eq(3)).order(f.score().desc()).page(50, None).await?,
        "page, keys" => db.query().filter(f.score().ge(it.number() / 2)).keys().page(50, None).await?,
        "page, projection" => db.query().project::<Score>().page(50, None).await?.map(|row| row.score),
        "page, is_in of 100" => db.query().filter(f.score().is_in((0..100).map(|_| it.number()))).page(50, None).await?,
        "page, 16 shards" => db.query().order(f.at().desc()).page(50, None).await?,
        "page, scoped" => db.query().order(f.at().within(3).desc()).page(50, None).await?,
        "fetch of 50" => db.query::<Event>().fetch(50).await?,
        "page, forth twice and back" => forth_and_back(db.query().order(f.score().desc())).await?,
        "page, the same on 16 shards" => forth_and_back(db.query().order(f.at().desc())).await?,
        "count_up_to 1,000" => db.query().filter(f.user().eq(3)).count_up_to(1000).await?,
        "sum of about 100" => db.query().filter(f.score().lt(100)).sum(f.score()).await?,
        "explain" => db.query().order(f.score().desc()).explain().await?,
        "needed indexes" => db.query().filter(f.user().eq(3)).order(f.at().desc()).indexes()?,
        "put, two companions" => db.put(&it.key(), &it.event()).await?,
        "put, exactly once" => db.exactly_once().put(&it.key(), &it.event()).await?,
        "update" => db.update(&it.key(), |event| event.likes += 1).await?,
        "transform" => db.transform(&it.key(), [f.likes().increment(1)]).await?,
        "transform, set" => db.transform(&it.key(), [f.likes().set(7)]).await?,
        "transform_and_get" => db.transform_and_get(&it.key(), [f.likes().increment(1)]).await?,
        "update, through Store" => Store::update(db, &it.key(), |event| event.likes += 1).await?,
        "create, then delete" => db.delete(db.create(it.event()).await?.key()).await?,
        "unique, create then delete" => db.delete(db.create(Member { email: email(-1) }).await?.key()).await?,
        "unique, get_by" => db.get_by(Member::fields().email(), email(it.number() / 10)).await?,
        "transaction" => db.transaction(async |tx| tx.update(&it.key(), |event| event.likes += 1).await).await?,
        "transaction, two namespaces" => db.transaction(async |tx| {
            tx.update(&it.key(), |event| event.likes += 1).await?;
            tx.after_commit(|| black_box(()));
            tx.namespace("other")?.update_or_insert(&key(0), || Old { n: 0 }, |old| old.n += 1).await
        }).await?,
        "tree of 10, put and delete" => db.delete_tree(&it.tree().await?).await?,
        "tree of 10, in a transaction" => {
            let root = it.tree().await?;
            db.transaction(async |tx| tx.delete_tree(&root).await).await?
        },
        "put and get, hook and conversions" => {
            db.put(&key(0), &Device::new()).await?;
            db.get(&key::<Device>(0)).await?
        },
        "atomic commit of 2" => {
            let writes = db.writes();
            writes.put_all([(it.key(), it.event()), (it.key(), it.event())])?;
            db.commit(writes).await?
        },
        "put and get, compressed and JSON" => {
            let document = Document { body: Compressed("text ".repeat(2000)), extra: Json(vec![7; 100]) };
            db.put(&key(0), &document).await?;
            db.get(&key::<Document>(0)).await?
        },
        "key string, there and back" => db.parse_key::<Event>(&db.app_engine_key(&it.key(), None)?)?,
        "counter, add" => db.counter("views")?.add(1).await?,
        "counter, total" => db.counter("views")?.total().await?,
        "replica of 8, put" => db.replicated("settings", 8)?.put(&Old { n: it.number() }).await?,
        "replica of 8, get" => db.replicated::<Old>("settings", 8)?.get().await?,
        "ramp" => Ramp::new().acquire(1).await,
        "cohort" => Cohort::new("salt", 10)?.contains(it.number()),
        "rollover" => Rollover::new(DAY, DAY / 12)?.prefix_for(it.number(), SystemTime::now()),
    };
    let jobs = jobs! { |it, db|
        "stream" => drain(db.query::<Event>()).await?,
        "stream, 16 shards" => drain(db.query().order(Event::fields().at().asc())).await?,
        "scan" => db.query::<Event>().scan("scan", async |_| Ok::<_, Error>(())).await?.rows,
        "audit" => db.audit::<Event>().await.map(|_| it.size)?,
        "reindex, nothing to do" => db.reindex::<Event>("reindex").await?.rows,
        "bulk write, then sweep a tenth" => {
            db.bulk_write((0..it.size / 10).map(|n| (key(n), Login { until: UNIX_EPOCH }))).await?;
            db.clock().advance(DAY);
            db.sweep::<Login>().await?.changed
        },
        "bulk write, then migrate a tenth" => {
            db.bulk_write((0..it.size / 10).map(|n| (key(n), Old { n: 0 }))).await?;
            let migration = db.migration("rename", Renaming).await?;
            for phase in [Phase::DualWrites, Phase::ParallelReads] {
                migration.enter(phase).await?;
                migration.grow_to(100, 1).await?;
                migration.backfill().await?;
                assert!(migration.verify().await?.is_clean());
            }
            it.size / 10
        },
        "delete by query, a tenth" => db.query().filter(Event::fields().user().eq(3)).delete("delete").await?.changed,
    };
    calls.into_iter().chain(jobs).collect()
}

async fn forth_and_back(query: typed_datastore::Query<Event>) -> Result<usize> {
    let query = query.reversible();
    let first = query.page(50, None).await?;
    let second = query.page(50, first.next.as_ref()).await?;
    Ok(query.page(50, second.previous.as_ref()).await?.items.len())
}

async fn drain(query: typed_datastore::Query<Event>) -> Result<usize> {
    let (mut stream, mut rows) = (query.stream(), 0);
    while stream.try_next().await?.is_some() {
        rows += 1;
    }
    Ok(rows)
}
