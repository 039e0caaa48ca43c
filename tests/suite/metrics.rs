//! The metrics, as Prometheus would read them. Each test has a recorder for its own thread.

use futures::future::{join_all, try_join_all};
use metrics::set_default_local_recorder;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};
use tokio::time::{sleep, timeout};
use typed_datastore::memory::Fault;
use typed_datastore::{Code, Datastore, Entity, Error, ErrorKind, Key, Kind, Record, Rpc, Value};

use crate::support::*;

const CALLS: &str = "db_client_operation_duration_count";
const SECONDS: &str = "db_client_operation_duration_sum";
const RPCS: &str = "datastore_client_rpc_duration_count";
const BILLED: &str = "datastore_client_billed_operations";

#[derive(Entity, Debug, Clone)]
struct Task {
    #[datastore(index)]
    points: i64,
}

fn key(number: i64) -> Key<Task> {
    Key::from_id(number + 1).unwrap()
}

fn recorder() -> PrometheusRecorder {
    PrometheusBuilder::new().build_recorder()
}

/// The sum of the series of this name that have all these values among their labels.
fn total(recorder: &PrometheusRecorder, name: &str, values: &[&str]) -> f64 {
    let is_wanted = |line: &&str| {
        line.starts_with(&format!("{name}{{"))
            && values.iter().all(|value| line.contains(&format!("=\"{value}\"")))
    };
    let figure = |line: &str| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap();
    recorder.handle().render().lines().filter(is_wanted).map(figure).sum()
}

#[tokio::test(start_paused = true)]
async fn calls_rpcs_and_batches_are_counted_and_timed() {
    let recorder = recorder();
    let _guard = set_default_local_recorder(&recorder);
    let (engine, db) = embedded();
    engine.set_latency(ms(250));
    let keys = [0, 1, 2, 3].map(key);
    try_join_all(keys.iter().map(|key| db.get(key))).await.unwrap();
    engine.inject(Rpc::Commit, Fault::FailBefore(Code::ResourceExhausted));
    db.put_all(keys.iter().map(|key| (key, Task { points: 1 }))).await.unwrap();

    let get = ["in-memory|(default)", "gcp.datastore", "get", "Task"];
    for (name, labels, wanted) in [
        (CALLS, &get[..], 4.0),
        (SECONDS, &get, 1.0),
        (CALLS, &[], 5.0),
        (RPCS, &["Lookup", "OK"], 1.0),
        ("datastore_client_rpc_duration_sum", &["Lookup"], 0.25),
        (RPCS, &["Commit", "RESOURCE_EXHAUSTED"], 1.0),
        (RPCS, &[], engine.total_count() as f64),
        ("datastore_client_retries", &["Commit"], 1.0),
        ("datastore_client_batch_size_sum", &["Lookup"], 4.0),
        ("datastore_client_batch_size_sum", &["Commit"], 8.0),
    ] {
        assert_eq!(total(&recorder, name, labels), wanted, "{name} {labels:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn each_call_is_recorded_once_when_it_ends_and_the_bill_is_the_engines() {
    let recorder = recorder();
    let _guard = set_default_local_recorder(&recorder);
    let (engine, db) = embedded();
    engine.set_latency(ms(250));
    let mut tasks = db.create_all(vec![Task { points: 1 }; 501]).await.unwrap();
    db.save_all(&mut tasks[..2]).await.unwrap();
    db.update_all(tasks.iter().map(|it| it.key()), |it| it.points += 1).await.unwrap();
    db.query::<Task>().keys().fetch(3).await.unwrap();
    db.query::<Task>().count().await.unwrap();
    let first = tasks[0].key();
    engine.inject(Rpc::Commit, Fault::Abort);
    db.transaction(async |tx| tx.update(first, |it| it.points = 0).await).await.unwrap();
    db.read_only_transaction(async |tx| tx.get(first).await).await.unwrap();
    db.delete(first).await.unwrap();
    db.close().await;

    let calls = "create_all save_all update_all fetch aggregate transaction read_only_transaction";
    for call in calls.split(' ') {
        assert_eq!(total(&recorder, CALLS, &[call]), 1.0, "{call}");
        assert!(total(&recorder, SECONDS, &[call]) >= 0.25, "{call}");
    }
    assert!(total(&recorder, SECONDS, &["create_all"]) >= 0.5);
    assert!(!recorder.handle().render().contains("error_type"));
    let attempts = ["count", "sum"].map(|it| format!("datastore_client_transaction_attempts_{it}"));
    assert_eq!(attempts.map(|name| total(&recorder, &name, &[])), [1.0, 2.0]);
    let usage = engine.usage();
    assert_eq!(
        ["read", "write", "delete", "small"].map(|it| total(&recorder, BILLED, &[it]) as u64),
        [usage.reads, usage.writes, usage.deletes, usage.small_operations]
    );
}

#[tokio::test(start_paused = true)]
async fn failures_unknown_outcomes_and_cancelled_calls_are_told_apart() {
    let recorder = recorder();
    let _guard = set_default_local_recorder(&recorder);
    let (engine, db) = embedded();
    let key = key(0);
    db.insert(&key, Task { points: 1 }).await.unwrap();
    db.insert(&key, Task { points: 1 }).await.unwrap_err();
    engine.inject(Rpc::Commit, Fault::LoseReply);
    let added = db.transform(&key, [Task::fields().points().increment(1)]).await;
    assert_eq!(kind_of(added), ErrorKind::OutcomeUnknown);
    engine.stall();
    timeout(SECOND, db.get(&key)).await.unwrap_err();

    assert_eq!(total(&recorder, CALLS, &["insert", "AlreadyExists", "ALREADY_EXISTS"]), 1.0);
    assert_eq!(total(&recorder, "datastore_client_unknown_outcomes", &[]), 1.0);
    assert_eq!(total(&recorder, SECONDS, &["get", "Cancelled"]), 1.0);
    assert_eq!(total(&recorder, CALLS, &[]), 4.0);
}

#[tokio::test(start_paused = true)]
async fn the_depth_of_a_stalled_queue_is_that_of_all_clients() {
    let recorder = recorder();
    let _guard = set_default_local_recorder(&recorder);
    let (engine, one) = embedded();
    let two = engine.datastore();
    let depth = || total(&recorder, "datastore_client_queue_depth", &["Commit"]);
    engine.stall();
    // Each client sends its first write to the key, and holds the later ones back.
    let put = async |at: u64| {
        sleep(ms(at)).await;
        [&one, &two][at as usize % 2].put(&key(0), &Task { points: 1 }).await.unwrap();
    };
    let look = async {
        sleep(SECOND).await;
        assert_eq!(depth(), 8.0);
        engine.resume();
    };
    tokio::join!(join_all((0..10).map(put)), look);
    sleep(SECOND).await;
    assert_eq!(depth(), 0.0);
}

#[tokio::test(start_paused = true)]
async fn a_hedge_is_an_rpc_and_is_billed() {
    let recorder = recorder();
    let _guard = set_default_local_recorder(&recorder);
    let engine = engine_with_seed(0);
    let db = Datastore::builder("demo").hedge_reads(true).in_memory(&engine).unwrap();
    for at in 0..100 {
        engine.inject_times(Rpc::Lookup, Fault::LoseReply, usize::from(at == 99));
        db.get(&key(0)).await.unwrap();
    }
    for (name, labels, wanted) in [
        (CALLS, &[][..], 100),
        (RPCS, &["OK"], 100),
        (RPCS, &["CANCELLED"], 1),
        ("datastore_client_hedges", &["Lookup"], 1),
        ("datastore_client_hedges_won", &["Lookup"], 1),
        ("datastore_client_retries", &[], 0),
        (BILLED, &["read"], engine.usage().reads),
    ] {
        assert_eq!(total(&recorder, name, labels) as u64, wanted, "{name} {labels:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn no_label_comes_from_the_data() -> Result<(), Error> {
    let recorder = recorder();
    let _guard = set_default_local_recorder(&recorder);
    let db = Datastore::in_memory().namespace("private-tenant")?;
    let kind = Kind::new("PrivateKind")?;
    let key = db.allocate_record_ids(&kind, None, 1).await?.remove(0);
    let mut record = Record::new();
    record.set("private_name", "private-value")?;
    db.insert(&key, record.clone()).await?;
    db.insert(&key, record).await.unwrap_err();
    db.get(&key).await?;
    db.records(&kind)
        .filter(Record::field("private_name").eq(Value::from("private-value")))
        .first()
        .await?;
    db.forget_catalog(&kind).await?;
    db.counter("private-counter")?.add(1).await?;
    db.put_all((0..6000).map(|at| (self::key(at), Task { points: 0 }))).await?;

    assert_eq!(total(&recorder, "datastore_client_hot_spots", &["SequentialKeys"]), 1.0);
    assert_eq!(total(&recorder, CALLS, &["first"]), 1.0);
    let text = recorder.handle().render();
    assert!(!text.to_lowercase().contains("private"), "{text}");
    Ok(())
}
