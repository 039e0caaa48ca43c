//! Pages, tokens and streams, with what the legacy emulator can run too.

use std::time::{Duration, SystemTime};

use futures::StreamExt;
use prost::Message;
use typed_datastore::memory::{Code, Engine, Fault};
use typed_datastore::{Datastore, Entity, ErrorKind, Kind, PageToken, Query, Row, Rpc};

use crate::queries::{Task, numbers, store_tasks, task_key, with_tasks};
use crate::support::*;

/// Every page, with each token passed through its text.
pub async fn pages<R: Row>(query: &Query<R::Entity, R>, size: usize) -> Vec<Vec<R>> {
    let (mut pages, mut token) = (Vec::new(), None::<PageToken>);
    loop {
        let page = query.page(size, token.as_ref()).await.unwrap();
        pages.push(page.items);
        let Some(next) = page.next else { return pages };
        token = Some(next.to_string().parse().unwrap());
    }
}

async fn sizes<R: Row>(query: &Query<R::Entity, R>, size: usize) -> Vec<usize> {
    pages(query, size).await.iter().map(Vec::len).collect()
}

fn in_order(db: &Datastore) -> Query<Task> {
    db.query().order(Task::fields().n().asc())
}

/// Each query that was sent, and the batch that answered it.
fn exchanges(engine: &Engine) -> Vec<(pb::Query, pb::QueryResultBatch)> {
    let exchange = |call: typed_datastore::memory::Call| {
        let request = pb::RunQueryRequest::decode(call.request()).unwrap();
        let Some(pb::run_query_request::QueryType::Query(query)) = request.query_type else {
            panic!("not a query")
        };
        (query, pb::RunQueryResponse::decode(call.reply().unwrap()).unwrap().batch.unwrap())
    };
    engine.take_calls().into_iter().map(exchange).collect()
}

#[tokio::test]
async fn next_is_none_exactly_when_nothing_follows() {
    let db = with_tasks(6).await;
    let query = in_order(&db);
    assert_eq!(sizes(&query, 1).await, [1; 6]);
    assert_eq!(sizes(&query, 3).await, [3, 3]);
    assert_eq!(sizes(&query, 5).await, [5, 1]);
    assert_eq!(sizes(&query, 6).await, [6]);
    assert_eq!(sizes(&query.clone().limit(4), 2).await, [2, 2]);
    assert_eq!(sizes(&query.clone().limit(5), 2).await, [2, 2, 1]);
    assert_eq!(sizes(&query.clone().limit(0), 2).await, [0]);
    assert_eq!(sizes(&query.clone().filter(Task::fields().n().gt(9)), 2).await, [0]);
    assert_eq!(kind_of(query.page(0, None).await), ErrorKind::InvalidQuery);
    assert_eq!(kind_of(query.page(usize::MAX, None).await), ErrorKind::InvalidQuery);
}

#[tokio::test]
async fn pages_streams_and_limits_go_on_past_a_batch() {
    let db = with_tasks(750).await;
    assert!(numbers(in_order(&db)).await.into_iter().eq(0..750));
    assert!(numbers(in_order(&db).limit(700)).await.into_iter().eq(0..700));
    assert_eq!(sizes(&in_order(&db).keys(), 300).await, [300, 300, 150]);
    let paged = pages(&in_order(&db).keys(), 601).await;
    assert!(paged.into_iter().flatten().eq((0..750).map(task_key)));
}

#[tokio::test]
async fn a_limit_counts_down_over_batches() {
    let (engine, db) = embedded();
    store_tasks(&db, 750).await;
    engine.record_calls();
    assert_eq!(collect(in_order(&db).keys().limit(700).stream()).await.len(), 700);
    let limits: Vec<_> = exchanges(&engine).iter().map(|(query, _)| query.limit).collect();
    assert_eq!(limits, [Some(700), Some(400), Some(100)]);
}

#[tokio::test]
async fn deleting_rows_between_pages_skips_no_other() {
    let db = with_tasks(6).await;
    let first = in_order(&db).page(3, None).await.unwrap();
    db.delete_all(first.items.iter().map(|task| task.key())).await.unwrap();
    let second = in_order(&db).page(9, first.next.as_ref()).await.unwrap();
    assert_eq!(second.map(|task| task.n).items, [3, 4, 5]);
}

#[tokio::test]
async fn a_token_fits_only_its_own_query_and_namespace() {
    let (db, f) = (with_tasks(4).await, Task::fields());
    let from = |db: &Datastore, least: i64| in_order(db).filter(f.n().ge(least));
    let token = from(&db, 0).page(1, None).await.unwrap().next;
    let others = [
        from(&db, 1),
        from(&db.namespace("other").unwrap(), 0),
        from(&db, 0).ancestor(&task_key(1)),
        db.query().filter(f.n().ge(0)).order(f.n().desc()),
        in_order(&db),
    ];
    for other in others {
        assert_eq!(kind_of(other.page(1, token.as_ref()).await), ErrorKind::InvalidPageToken);
    }
    assert_eq!(from(&db, 0).limit(3).page(9, token.as_ref()).await.unwrap().items.len(), 2);
}

#[tokio::test]
async fn any_damage_to_a_token_is_noticed() {
    let query = in_order(&with_tasks(4).await);
    let text = query.page(1, None).await.unwrap().next.unwrap().to_string();
    assert!(text.chars().all(|it| it.is_ascii_alphanumeric() || "-_".contains(it)));
    for at in 0..text.len() {
        let (before, after) = (&text[..at], &text[at + 1..]);
        let changed = (0..128).map(|byte| format!("{before}{}{after}", char::from(byte)));
        let cut = [before.to_owned(), [before, after].concat(), format!("{text}A")];
        for damaged in changed.chain(cut).filter(|damaged| *damaged != text) {
            let read = async { query.page(1, Some(&damaged.parse()?)).await };
            assert_eq!(kind_of(read.await), ErrorKind::InvalidPageToken, "{damaged}");
        }
    }
}

#[tokio::test]
async fn a_row_that_does_not_decode_blocks_no_other() {
    let fixture = Fixture::new().await;
    store_tasks(&fixture.db, 5).await;
    fixture.put_raw(&task_key(2), [("n", int(2)), ("name", int(7))]).await;
    let query = in_order(&fixture.db);
    let error = query.page(5, None).await.unwrap_err();
    assert_eq!((error.kind(), error.key()), (ErrorKind::Decode, Some(&task_key(2).untyped())));

    let expected = [Some(0), Some(1), None, Some(3), Some(4)];
    let streamed: Vec<_> = query.stream().map(|row| row.ok().map(|task| task.n)).collect().await;
    assert_eq!(streamed, expected);
    let paged = pages(&query.fallible(), 3).await.into_iter().flatten();
    assert!(paged.map(|row| row.ok().map(|task| task.n)).eq(expected));
}

#[tokio::test]
async fn expired_rows_count_against_neither_a_page_nor_a_limit() {
    #[derive(Entity)]
    struct Pass {
        #[datastore(index)]
        n: i64,
        #[datastore(expires)]
        until: SystemTime,
    }
    let (db, hour) = (db().await, Duration::from_secs(3600));
    let (now, live) = (db.clock().now(), [3, 4, 20, 21, 22, 23, 24]);
    let until = |n| if live.contains(&n) { now + hour } else { now - hour };
    db.create_all((0..40).map(|n| Pass { n, until: until(n) })).await.unwrap();
    let query = db.query::<Pass>().order(Pass::fields().n().asc());
    for (size, limit) in (1..=8).flat_map(|size| [(size, 3), (size, 4), (size, 99)]) {
        let (query, expected) = (query.clone().limit(limit as u64), &live[..limit.min(7)]);
        let paged = pages(&query, size).await;
        assert!(paged.iter().map(Vec::len).eq(expected.chunks(size).map(<[_]>::len)));
        assert!(paged.iter().flatten().map(|pass| &pass.n).eq(expected));
        assert!(collect(query.stream()).await.iter().map(|pass| &pass.n).eq(expected));
    }
    assert_eq!(query.first().await.unwrap().unwrap().n, 3);
    assert_eq!(kind_of(query.clone().keys().first().await), ErrorKind::InvalidQuery);
    assert_eq!(collect(query.including_expired().keys().stream()).await.len(), 40);
}

#[tokio::test]
async fn namespaces_kinds_and_properties_are_listed() {
    // The Firestore emulator has none of these.
    let db = if backend() == Backend::Firestore { Datastore::in_memory() } else { db().await };
    store_tasks(&db, 2).await;
    store_tasks(&db.namespace("tenant").unwrap(), 1).await;
    let names = async |query| {
        let pages: Vec<Vec<typed_datastore::Name>> = pages(&query, 4).await;
        pages.into_iter().flatten().map(String::from).collect::<Vec<_>>()
    };
    assert_eq!(names(db.namespace("tenant").unwrap().namespaces()).await, ["", "tenant"]);
    assert_eq!(names(db.kinds()).await, ["Task", "TypedDatastoreCatalog"]);
    assert!(names(db.namespace("empty").unwrap().kinds()).await.is_empty());
    let properties = names(db.properties(&Kind::new("Task").unwrap())).await;
    assert_eq!(properties, ["at", "bonus", "n", "name", "score", "tags"]);
}

#[tokio::test(start_paused = true)]
async fn an_empty_batch_is_not_the_end() {
    let (engine, db) = embedded();
    store_tasks(&db, 5).await;
    engine.limit_query_batches(3).record_calls();
    engine.inject(Rpc::RunQuery, Fault::Delay(Duration::ZERO)).inject(Rpc::RunQuery, Fault::Defer);
    assert_eq!(numbers(in_order(&db)).await, [0, 1, 2, 3, 4]);
    let sent = exchanges(&engine);
    assert!(sent.iter().map(|(_, batch)| batch.entity_results.len()).eq([3, 0, 2]));
    assert_eq!(sent[2].0.start_cursor, sent[1].1.end_cursor);

    engine.send_empty_batches(1.0);
    assert_eq!(kind_of(in_order(&db).page(2, None).await), ErrorKind::Timeout);
}

#[tokio::test(start_paused = true)]
async fn short_batches_and_faults_lose_and_repeat_nothing() {
    let ((engine, db), f) = (embedded(), Task::fields());
    store_tasks(&db, 70).await;
    engine.limit_query_batches(4).send_empty_batches(0.3);
    let faults = [Fault::CutConnection, Fault::ConnectionRefused, Fault::Defer, Fault::Abort];
    engine.inject_randomly_from(0.2, faults);
    for query in [in_order(&db), in_order(&db).filter(f.tags().contains_any(0..99))] {
        assert!(numbers(query.clone()).await.into_iter().eq(0..70));
        let paged = pages(&query, 10).await;
        assert!(paged.len() == 7 && paged.iter().flatten().map(|task| task.n).eq(0..70));
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_reads_one_batch_ahead_and_stops_when_dropped() {
    let (engine, db) = embedded();
    store_tasks(&db, 50).await;
    engine.limit_query_batches(10);
    let (mut stream, idle) = (in_order(&db).stream(), Duration::from_secs(1));
    tokio::time::sleep(idle).await;
    assert_eq!(engine.count(Rpc::RunQuery), 0);
    stream.try_next().await.unwrap();
    tokio::time::sleep(idle).await;
    assert_eq!(engine.count(Rpc::RunQuery), 2);

    engine.inject_times(Rpc::RunQuery, Fault::ConnectionRefused, 1000);
    assert_eq!(stream.by_ref().take(10).count().await, 10);
    drop(stream);
    let sent = engine.count(Rpc::RunQuery);
    tokio::time::sleep(60 * idle).await;
    assert_eq!(engine.count(Rpc::RunQuery), sent);
}

#[tokio::test(start_paused = true)]
async fn a_stream_goes_on_after_an_outage_and_repeats_a_refusal() {
    let (engine, db) = embedded();
    store_tasks(&db, 30).await;
    engine.limit_query_batches(4);
    let (mut stream, mut found, mut errors) = (in_order(&db).stream(), Vec::new(), Vec::new());
    while let Some(row) = stream.next().await {
        match row {
            Ok(task) => found.push(task.n),
            Err(error) => {
                errors.push(error.kind());
                engine.resume();
                continue;
            }
        }
        if found.len() == 5 {
            engine.stall();
        }
    }
    assert_eq!((found, errors), ((0..30).collect(), vec![ErrorKind::Timeout]));

    engine.inject(Rpc::RunQuery, Fault::FailBefore(Code::PermissionDenied));
    let rows: Vec<_> = in_order(&db).stream().map(kind_of).take(2).collect().await;
    assert_eq!(rows, [ErrorKind::PermissionDenied; 2]);
}
