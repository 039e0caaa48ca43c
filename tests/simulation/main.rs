//! Runs random calls under random faults on paused time, and checks all that they reported.
//!
//! `SIMULATION_SEEDS` is the number of seeds, and `SIMULATION_FIRST_SEED` the first of them.

mod backlog;
mod goodput;
#[path = "../support/history.rs"]
mod history;
mod workload;

use std::collections::{BTreeMap, HashSet};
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

/// What one seed's calls run on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Setup {
    Locking,
    Optimistic,
    /// It takes locks, and serves fewer operations than the calls need.
    Overloaded,
}

impl Setup {
    fn of(seed: u64) -> Self {
        [Self::Locking, Self::Optimistic, Self::Locking, Self::Overloaded][seed as usize % 4]
    }

    /// The longest that a write can take to land, from the start of its call.
    fn longest_flight(self) -> Duration {
        let for_locks = if self == Self::Optimistic { 0 } else { 270 };
        RetryPolicy::default().timeout + Duration::from_secs(5 + for_locks)
    }
}

#[test]
fn every_history_is_linearizable_and_every_outcome_true() {
    let first = setting("SIMULATION_FIRST_SEED", 0);
    let mut scores = BTreeMap::<_, [Score; 2]>::new();
    for seed in first..first + setting("SIMULATION_SEEDS", 120) {
        let [plain, exact] = scores.entry(Setup::of(seed)).or_default();
        let run = on_paused_time(simulate(seed, plain, exact));
        run.unwrap_or_else(|fault| panic!("seed {seed}: {fault}"));
    }
    for (setup, [plain, exact]) in &scores {
        println!("{setup:?}\n  by default: {plain:?}\n  exactly once: {exact:?}");
    }
    for (setup, [plain, exact]) in scores {
        assert!(plain.unknown > 0 && exact.cancelled > 0, "the faults never struck");
        // A lost commit keeps its transaction's locks for a minute, which is all of a call's time.
        let (most_unknown, least_answered) =
            if setup == Setup::Optimistic { (1, 95) } else { (3, 92) };
        let ended = exact.answered + exact.failed + exact.unknown;
        assert!(exact.unknown * 100 <= ended * most_unknown, "{setup:?}: too many are unknown");
        assert!(exact.answered * 100 >= ended * least_answered, "{setup:?}: too many gave up");
    }
}

async fn simulate(seed: u64, plain: &mut Score, exact: &mut Score) -> Result<(), String> {
    let (engine, mut rng) = (Engine::with_seed(seed), fastrand::Rng::with_seed(seed));
    let setup = Setup::of(seed);
    let (log, observer) = (Arc::new(Log::new(setup.longest_flight())), engine.datastore());
    workload::prepare(&observer).await;
    match setup {
        Setup::Locking => &engine,
        Setup::Optimistic => engine.set_concurrency(Concurrency::Optimistic),
        Setup::Overloaded => engine.set_capacity(10, Duration::from_millis(rng.u64(..2000))),
    };
    engine.set_latency(Duration::from_millis(rng.u64(2..40))).shuffle_lookups(true);
    engine.record_calls().inject_randomly(FAULT_RATE);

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
    tokio::time::sleep(2 * setup.longest_flight()).await;
    if tokio::runtime::Handle::current().metrics().num_alive_tasks() > 0 {
        return Err("a task is left over".into());
    }
    check_transactions_ended(&engine.take_calls())?;
    log.check(&observer).await
}

/// The transaction that a `LookupResponse` begins.
#[derive(Message)]
struct Begun {
    #[prost(bytes = "vec", tag = "5")]
    id: Vec<u8>,
}

/// The transaction that a `BeginTransactionResponse`, a commit or a rollback names.
#[derive(Message)]
struct Named {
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
            (Rpc::BeginTransaction, Some(reply)) => {
                begun += usize::from(open.insert(Named::decode(reply).unwrap().id));
            }
            (Rpc::Commit | Rpc::Rollback, _) => {
                open.remove(&Named::decode(call.request()).unwrap().id);
            }
            _ => {}
        }
    }
    match open.len() {
        0 if begun > 0 => Ok(()),
        left => Err(format!("{left} of {begun} transactions got no commit and no rollback")),
    }
}
