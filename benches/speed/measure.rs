//! One run of one row on one client.

use std::hint::black_box;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use core_affinity::CoreId;
use cpu_time::ProcessTime;
use futures::future::try_join_all;
use serde::{Deserialize, Serialize};
use tokio::runtime::{Builder, Handle, Runtime};

use crate::client::Client;
use crate::models::{Large, Model, Order, Pair, Partial, Task, Wide};
use crate::rows::{Call, Load, Row, Shape};
use crate::server::{SCAN_ROWS, Server};

/// As long as the IDs that the service allocates.
const FIRST_ID: i64 = 5_000_000_000_000_000;

pub struct Bench {
    pub server: Server,
    /// The client's, then the server's.
    pub cores: [CoreId; 2],
    pub run_time: Duration,
}

impl Bench {
    /// Starts the server, and keeps this thread to the client's core.
    pub fn start(cores: [CoreId; 2], run_time: Duration) -> Self {
        let server = Server::start(cores[1]);
        core_affinity::set_for_current(cores[0]);
        Self { server, cores, run_time }
    }
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Sample {
    /// Of the whole process, kernel time included.
    pub cpu_micros_per_entity: f64,
    /// Taken for a lone caller and for Poisson arrivals.
    pub median_latency_micros: f64,
    pub calls_per_second: f64,
    pub rpcs_per_call: f64,
}

impl Sample {
    pub fn median(samples: &[Self]) -> Self {
        let of = |figure: fn(&Self) -> f64| median(samples.iter().map(figure).collect());
        Self {
            cpu_micros_per_entity: of(|it| it.cpu_micros_per_entity),
            median_latency_micros: of(|it| it.median_latency_micros),
            calls_per_second: of(|it| it.calls_per_second),
            rpcs_per_call: of(|it| it.rpcs_per_call),
        }
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or_default()
}

fn micros(time: Duration) -> f64 {
    time.as_secs_f64() * 1e6
}

pub fn measure<C: Client>(bench: &Bench, row: &Row) -> Sample {
    match row.shape {
        Shape::Task => measure_model::<C, Task>(bench, row),
        Shape::Pair => measure_model::<C, Pair>(bench, row),
        Shape::Wide => measure_model::<C, Wide>(bench, row),
        Shape::Large => measure_model::<C, Large>(bench, row),
        Shape::Order => measure_model::<C, Order>(bench, row),
        Shape::Partial => measure_model::<C, Partial>(bench, row),
    }
}

fn measure_model<C: Client, M: Model>(bench: &Bench, row: &Row) -> Sample {
    runtime(bench, row).block_on(async {
        let client = C::connect(bench.server.address(row.distant), row.distant).await;
        let job = Arc::new(Job { client, call: row.call, value: M::sample() });
        job.run(row.load, bench.run_time / 4).await;

        let rpcs_before = bench.server.rpcs();
        let (started, cpu) = (Instant::now(), ProcessTime::now());
        let tallies = job.run(row.load, bench.run_time).await;
        let (elapsed, cpu) = (started.elapsed(), cpu.elapsed());

        let calls = tallies.iter().map(|tally| tally.calls).sum::<usize>() as f64;
        let latencies = tallies.into_iter().flat_map(|tally| tally.latencies);
        Sample {
            cpu_micros_per_entity: micros(cpu) / calls / entities_per_call(row.call) as f64,
            median_latency_micros: median(latencies.map(micros).collect()),
            calls_per_second: calls / elapsed.as_secs_f64(),
            rpcs_per_call: (bench.server.rpcs() - rpcs_before) as f64 / calls,
        }
    })
}

fn runtime(bench: &Bench, row: &Row) -> Runtime {
    if !row.two_threads {
        return Builder::new_current_thread().enable_all().build().unwrap();
    }
    let (cores, started) = (bench.cores, AtomicUsize::new(0));
    let pin = move || {
        core_affinity::set_for_current(cores[started.fetch_add(1, Ordering::Relaxed) % 2]);
    };
    Builder::new_multi_thread().worker_threads(2).on_thread_start(pin).enable_all().build().unwrap()
}

pub fn entities_per_call(call: Call) -> usize {
    match call {
        Call::GetAll(count) | Call::PutAll(count) => count,
        Call::Scan => SCAN_ROWS,
        _ => 1,
    }
}

struct Job<C, M> {
    client: C,
    call: Call,
    value: M,
}

#[derive(Default)]
struct Tally {
    calls: usize,
    latencies: Vec<Duration>,
}

impl<C: Client, M: Model> Job<C, M> {
    async fn run(self: &Arc<Self>, load: Load, time: Duration) -> Vec<Tally> {
        let end = Instant::now() + time;
        let tasks = match load {
            Load::Callers(callers) => (0..callers as i64)
                .map(|caller| tokio::spawn(self.clone().repeat(caller, callers == 1, end)))
                .collect(),
            Load::Poisson(rate) => {
                let (job, runtime) = (self.clone(), Handle::current());
                let arrive = move |(id, at)| runtime.spawn(job.clone().once(id, at));
                let pace = move || (FIRST_ID..).zip(arrivals(rate, end)).map(arrive).collect();
                let tasks: Vec<_> = tokio::task::spawn_blocking(pace).await.unwrap();
                tasks
            }
        };
        try_join_all(tasks).await.unwrap()
    }

    /// No two calls name the same key, except one caller's saves, so none can be spared.
    async fn repeat(self: Arc<Self>, caller: i64, timed: bool, end: Instant) -> Tally {
        let (mut id, mut loaded) = (FIRST_ID + (caller << 32), None);
        let (mut tally, mut started) = (Tally::default(), Instant::now());
        while tally.calls == 0 || started < end {
            self.call(id, &mut loaded).await;
            let ended = Instant::now();
            tally.calls += 1;
            tally.latencies.extend(timed.then(|| ended - started));
            (id, started) = (id + entities_per_call(self.call) as i64, ended);
        }
        tally
    }

    async fn once(self: Arc<Self>, id: i64, arrived: Instant) -> Tally {
        self.call(id, &mut None).await;
        Tally { calls: 1, latencies: vec![arrived.elapsed()] }
    }

    async fn call(&self, id: i64, loaded: &mut Option<C::Loaded<M>>) {
        let Self { client, value, .. } = self;
        let ids = |count| (id..).take(count).collect::<Vec<_>>();
        match self.call {
            Call::Get => drop(black_box(client.get::<M>(id).await)),
            Call::Put => client.put(id, value).await,
            Call::GetAll(count) => {
                assert_eq!(black_box(client.get_all::<M>(&ids(count)).await).len(), count);
            }
            Call::PutAll(count) => client.put_all(&ids(count), value).await,
            Call::Scan => assert_eq!(client.scan::<M>().await, SCAN_ROWS),
            Call::Create => assert!(client.create(value).await > 0),
            Call::Save => {
                let loaded = match loaded {
                    Some(loaded) => loaded,
                    None => loaded.insert(client.get::<M>(id).await),
                };
                client.save::<M>(loaded).await;
            }
            Call::Update => client.update::<M>(id).await,
            Call::Transact => client.transact::<M>(id).await,
        }
    }
}

/// Sleeps until each arrival, on a thread: tokio's timer would bunch them by the millisecond.
fn arrivals(rate: u32, end: Instant) -> impl Iterator<Item = Instant> {
    let (mut random, mut due) = (fastrand::Rng::with_seed(1), Instant::now());
    std::iter::from_fn(move || {
        due += Duration::from_secs_f64(-(1.0 - random.f64()).ln() / f64::from(rate));
        std::thread::sleep(due.saturating_duration_since(Instant::now()));
        (due < end).then(Instant::now)
    })
}
