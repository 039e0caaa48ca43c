//! What jobs store. A release that changes any of this strands the jobs that are under way.

use std::time::{Duration, UNIX_EPOCH};

use typed_datastore::memory::Engine;
use typed_datastore::{Clock, Datastore, Error, Key, KeyId, Kind, Record, Value};

use super::{Item, Session, fill, item, session};
use crate::support::{collect, embedded, kind_of, minutes};

fn key(kind: &str, name: &str) -> Key<Record> {
    Kind::new(kind).unwrap().key(KeyId::from_name(name).unwrap())
}

/// Each property, with a `*` after the name of one that is indexed.
async fn properties(db: &Datastore, key: &Key<Record>) -> Vec<(String, Value)> {
    let record = db.get(key).await.unwrap().unwrap();
    let mark = |name| format!("{name}{}", if record.is_indexed(name) { "*" } else { "" });
    record.iter().map(|(name, value)| (mark(name), value.clone())).collect()
}

fn listed<const N: usize>(properties: [(&str, Value); N]) -> Vec<(String, Value)> {
    properties.map(|(name, value)| (name.to_owned(), value)).into()
}

#[tokio::test]
async fn a_plan_and_a_checkpoint() {
    let db = embedded().1.namespace("tenant").unwrap();
    fill(&db, 10).await;
    let scan = |fails_at| {
        let job = db.query::<Item>().scan("nightly", async move |batch| {
            match batch.rows.iter().any(|it| it.number == fails_at) {
                true => Err(Error::new(typed_datastore::ErrorKind::Misuse, "stop")),
                false => Ok(()),
            }
        });
        job.batch_size(2).parallel(1)
    };
    // As release 0.1.0 left it.
    let plan = key(
        "TypedDatastoreJob",
        "896a52349f9963e5a8df76d1617b63e21cff4344ba0d12c8059ebc8ca66f4e91",
    );
    db.put(&plan, &old_plan(SCAN_WORK)).await.unwrap();
    scan(7).await.unwrap_err();
    let second = key(
        "TypedDatastoreJobRange",
        "c6203a5bd8c9198f3dd384be6caa016a93389bff4e618e626abbfbecc730bf21",
    );
    let checkpoint = |finished: bool, rows: i64, token| {
        listed([
            ("changed", 0.into()),
            ("failed", 0.into()),
            ("finished", finished.into()),
            ("job*", "nightly".into()),
            ("rows", rows.into()),
            ("spared", 0.into()),
            ("token", token),
        ])
    };
    let rest = db.query::<Item>().filter(Item::fields().key().ge(item(4).0));
    let token = rest.page(2, None).await.unwrap().next.unwrap().to_string();
    assert_eq!(properties(&db, &second).await, checkpoint(false, 2, token.into()));
    let summary = scan(-1).await.unwrap();
    assert_eq!((summary.rows, summary.resumed), (10, 6));

    let left = collect(db.query::<Record>().stream()).await;
    let left = Vec::from_iter(left.iter().filter(|it| it.key().kind() != "Item"));
    let [run] = left[..] else { panic!("{left:?}") };
    assert_eq!(run.key().kind(), "TypedDatastoreJobRun");
    let mut stored = properties(&db, run.key()).await;
    stored.retain(|(name, _)| !["started", "ended", "work"].contains(&name.as_str()));
    let wanted = [
        ("action", "scan".into()),
        ("changed", 0.into()),
        ("execution", Value::Null),
        ("failed", 0.into()),
        ("finished_executions", Value::Array(Vec::new())),
        ("finished_tasks", Value::Array(Vec::new())),
        ("id", "nightly".into()),
        ("job", "nightly".into()),
        ("repeatable", false.into()),
        ("rows", 10.into()),
        ("spared", 0.into()),
        ("tasks", 1.into()),
    ];
    assert_eq!(stored, listed(wanted));
}

const SCAN_WORK: &str = "0d36e19dcd1bf09262c27d453e0e4d6c72184503b9b1dbd09775211e094d383b";

fn old_plan(work: &str) -> Record {
    let mut plan = Record::new();
    plan.set_with("job", "nightly", typed_datastore::Indexing::Indexed).unwrap();
    plan.set("namespace", "tenant").unwrap().set("work", work).unwrap();
    plan.set("id", "fixed").unwrap().set("estimate", 10).unwrap();
    plan.set("cuts", vec![Value::from(item(4).0)]).unwrap();
    plan
}

#[tokio::test]
async fn an_old_plan_for_another_query_stops_a_scan_but_not_a_delete() {
    let db = embedded().1.namespace("tenant").unwrap();
    fill(&db, 10).await;
    let plan = key(
        "TypedDatastoreJob",
        "896a52349f9963e5a8df76d1617b63e21cff4344ba0d12c8059ebc8ca66f4e91",
    );
    db.put(&plan, &old_plan("planned otherwise")).await.unwrap();
    let scan = db.query::<Item>().scan("nightly", async |_| Ok::<_, Error>(()));
    assert_eq!(kind_of(scan.await), typed_datastore::ErrorKind::Config);
    assert_eq!(db.query::<Item>().delete("nightly").await.unwrap().changed, 10);
    assert!(db.get(&plan).await.unwrap().is_none());
}

#[tokio::test]
async fn a_delete_or_reindex_that_the_last_release_left_unfinished_resumes() {
    const DELETE: &str = "98c80f7ba1238a38b3de750154098a172cc28e1733bd4fe45628c1ec28ab719c";
    const REINDEX: &str = "5d8830b785a62e24908e7f9295842cbc6a8c911b8b85db84f628b8eec4133ae9";
    for work in [DELETE, REINDEX] {
        let db = embedded().1.namespace("tenant").unwrap();
        fill(&db, 10).await;
        let plan = key(
            "TypedDatastoreJob",
            "896a52349f9963e5a8df76d1617b63e21cff4344ba0d12c8059ebc8ca66f4e91",
        );
        let second = key(
            "TypedDatastoreJobRange",
            "c6203a5bd8c9198f3dd384be6caa016a93389bff4e618e626abbfbecc730bf21",
        );
        let mut finished = Record::new();
        finished.set_with("job", "nightly", typed_datastore::Indexing::Indexed).unwrap();
        finished.set("finished", true).unwrap().set("token", Value::Null).unwrap();
        for (name, count) in [("rows", 6), ("changed", 0), ("spared", 0), ("failed", 0)] {
            finished.set(name, count).unwrap();
        }
        db.put_all([(&plan, old_plan(work)), (&second, finished)]).await.unwrap();
        let run = || match work {
            DELETE => db.query::<Item>().delete("nightly"),
            _ => db.reindex::<Item>("nightly"),
        };
        let summary = run().await.unwrap();
        // A delete has only its `changed` to go on from.
        assert_eq!((summary.rows, summary.resumed), (10, if work == DELETE { 0 } else { 6 }));
        assert_eq!(run().await.unwrap().resumed, 0);
    }
}

#[tokio::test(start_paused = true)]
async fn an_expiry_index_and_its_sweeper() {
    let (engine, now) = (Engine::new(), UNIX_EPOCH + Duration::from_secs(1_700_000_000));
    let db = engine.set_clock(Clock::stopped_at(now)).datastore().namespace("tenant").unwrap();
    db.put(&session(0), &Session { until: UNIX_EPOCH }).await.unwrap();
    let wanted = [
        ("until", UNIX_EPOCH.into()),
        ("~expiry~until*", "09180060a24181e4000!478db54d3333f4f12a6263ef".into()),
    ];
    assert_eq!(properties(&db, &session(0).untyped()).await, listed(wanted));

    let now = now + minutes(1);
    db.clock().set(now);
    db.sweep::<Session>().await.unwrap();
    let position = "180060a241bb1c700!~";
    let wanted = [
        ("kind", "Session".into()),
        ("namespace", "tenant".into()),
        ("recheck_due", (now + minutes(60)).into()),
        ("recheck_until", position.into()),
        ("rested", (now + minutes(60)).into()),
        ("swept", vec![Value::from(position); 10].into()),
    ];
    let sweeper = key(
        "TypedDatastoreSweeper",
        "0445952c8a8b8f277c94ff237767e5256ab7fc9ed3183ff26a287bd12c854c1d",
    );
    assert_eq!(properties(&db, &sweeper).await, listed(wanted));
}
