//! Runs random calls under random faults on paused time, and checks all that they reported.
//!
//! `SIMULATION_SEEDS` is the number of seeds, and `SIMULATION_FIRST_SEED` the first of them.

mod backlog;
#[path = "../support/history.rs"]
mod history;
mod workload;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use prost::Message;
use typed_datastore::memory::{Call, Concurrency, Engine};
use typed_datastore::{RetryPolicy, Rpc};

use crate::workload::{Log, Score, Worker};

const CLIENTS: usize = 4;
const WORKERS_PER_CLIENT: usize = 2;
const CALLS_PER_WORKER: usize = 63;
const FAULT_RATE: f64 = 0.2;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect("a number"))
}

fn on_paused_time<T>(future: impl Future<Output = T>) -> T {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.enable_time().start_paused(true).build().unwrap().block_on(future)
}

/// The longest that a write can take to land, from the start of its call.
fn longest_flight() -> Duration {
    RetryPolicy::default().timeout + Duration::from_secs(3)
}

#[test]
fn every_history_is_linearizable_and_every_outcome_true() {
    let first = setting("SIMULATION_FIRST_SEED", 0);
    let (mut plain, mut exact) = (Score::default(), Score::default());
    for seed in first..first + setting("SIMULATION_SEEDS", 200) {
        let run = on_paused_time(simulate(seed, &mut plain, &mut exact));
        run.unwrap_or_else(|fault| panic!("seed {seed}: {fault}"));
    }
    println!("by default: {plain:?}\nexactly once: {exact:?}");
    assert!(plain.unknown > 0 && exact.cancelled > 0, "the faults never struck");
    let ended = exact.answered + exact.failed + exact.unknown;
    assert!(exact.unknown * 100 <= ended, "over 1% of the outcomes are unknown");
    assert!(exact.answered * 100 >= ended * 95, "over 5% of the calls gave up");
}

async fn simulate(seed: u64, plain: &mut Score, exact: &mut Score) -> Result<(), String> {
    let (engine, mut rng) = (Engine::with_seed(seed), fastrand::Rng::with_seed(seed));
    let (log, observer) = (Arc::new(Log::default()), engine.datastore());
    workload::prepare(&observer).await;
    engine.set_latency(Duration::from_millis(rng.u64(2..40))).shuffle_lookups(true);
    engine.set_concurrency(Concurrency::Optimistic).record_calls().inject_randomly(FAULT_RATE);

    let mut workers = Vec::new();
    for client in 0..CLIENTS {
        let (db, exactly_once) = (engine.datastore(), client % 2 == 0);
        let db = if exactly_once { db.exactly_once() } else { db };
        for _ in 0..WORKERS_PER_CLIENT {
            let worker = Worker::new(db.clone(), exactly_once, log.clone(), rng.fork());
            workers.push((exactly_once, tokio::spawn(worker.run(CALLS_PER_WORKER))));
        }
    }
    for (exactly_once, worker) in workers {
        let score = worker.await.map_err(|panic| panic.to_string())?;
        if exactly_once { exact.add(&score) } else { plain.add(&score) }
    }
    engine.clear_faults();
    tokio::time::sleep(2 * longest_flight()).await;
    if tokio::runtime::Handle::current().metrics().num_alive_tasks() > 0 {
        return Err("a task is left over".into());
    }
    check_transactions_ended(&engine.take_calls())?;
    log.check(&observer).await
}

/// The transaction that a `LookupResponse` begins, or that a commit or a rollback names.
#[derive(Message)]
struct Begun {
    #[prost(bytes = "vec", tag = "5")]
    id: Vec<u8>,
}

#[derive(Message)]
struct Ended {
    #[prost(bytes = "vec", tag = "1")]
    id: Vec<u8>,
}

fn check_transactions_ended(calls: &[Call]) -> Result<(), String> {
    let (mut open, mut begun) = (HashSet::new(), 0);
    for call in calls {
        match (call.rpc(), call.reply()) {
            (Rpc::Lookup, Some(reply)) => {
                let Begun { id } = Begun::decode(reply).unwrap();
                begun += usize::from(!id.is_empty() && open.insert(id));
            }
            (Rpc::Commit | Rpc::Rollback, _) => {
                open.remove(&Ended::decode(call.request()).unwrap().id);
            }
            _ => {}
        }
    }
    match open.len() {
        0 if begun > 0 => Ok(()),
        left => Err(format!("{left} of {begun} transactions got no commit and no rollback")),
    }
}
