//! Latency by percentile, when a few RPCs are very slow.
//!
//! Gets arrive at a fixed rate whatever became of earlier ones, so a slow one hides no others. No
//! CPU is counted, so the server is a thread of this process.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use futures::future::try_join_all;
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Runtime};

use crate::client::Client;
use crate::hand_written::HandWritten;
use crate::library::Library;
use crate::models::Task;
use crate::server::{DELAY, DelayLine, Replies, delay_line, listen};

pub const NAME: &str = "5ms, tail of get";
const SLOW: Duration = Duration::from_secs(1);
const SLOW_SHARE: f64 = 0.01;
const BETWEEN_CALLS: Duration = Duration::from_millis(1);
const PERCENTILES: [f64; 4] = [50.0, 90.0, 99.0, 99.9];
/// How many times lower than the baseline's our last percentile must be.
const FLOOR: f64 = 20.0;

/// Times this many gets on each client, after a tenth as many to warm up, and prints the table.
pub fn compare(calls: usize) {
    let baseline = measure::<HandWritten>(calls);
    let ours = measure::<Library>(calls);
    let heading: String = PERCENTILES.map(|it| format!(" {:>9}", format!("p{it} ms"))).concat();
    println!("{NAME}: {}% of RPCs take {SLOW:?}, {calls} calls", 100.0 * SLOW_SHARE);
    println!("{:<14}{heading} {:>9}", "", "RPCs/call");
    for (name, Tail { millis, rpcs_per_call }) in
        [("hand-written", baseline), ("this library", ours)]
    {
        let columns = millis.map(|it| format!(" {it:>9.1}")).concat();
        println!("{name:<14}{columns} {rpcs_per_call:>9.3}");
    }
    let ratio = baseline.millis[3] / ours.millis[3];
    let verdict = if ratio >= FLOOR { "met" } else { "MISSED" };
    println!("floor: p99.9 >= {FLOOR}x lower {ratio:>6.2}x {verdict}\n");
}

#[derive(Clone, Copy)]
struct Tail {
    /// At each of `PERCENTILES`.
    millis: [f64; 4],
    rpcs_per_call: f64,
}

fn measure<C: Client>(calls: usize) -> Tail {
    let server = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let replies = Arc::new(Replies::new());
    let address = serve(&server, replies.clone());
    let rpcs = || replies.rpcs.load(std::sync::atomic::Ordering::Relaxed);
    Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let client = C::connect(&address, true).await;
        latencies(&client, calls / 10).await;
        let rpcs_before = rpcs();
        let mut latencies = latencies(&client, calls).await;
        latencies.sort();
        let at = |percentile: f64| latencies[((calls - 1) as f64 * percentile / 100.0) as usize];
        Tail {
            millis: PERCENTILES.map(|it| at(it).as_secs_f64() * 1e3),
            rpcs_per_call: (rpcs() - rpcs_before) as f64 / calls as f64,
        }
    })
}

async fn latencies<C: Client>(client: &C, calls: usize) -> Vec<Duration> {
    let mut arrivals = tokio::time::interval(BETWEEN_CALLS);
    let mut tasks = Vec::new();
    for id in 1..=calls as i64 {
        arrivals.tick().await;
        let (client, arrived) = (client.clone(), Instant::now());
        tasks.push(tokio::spawn(async move {
            client.get::<Task>(id).await;
            arrived.elapsed()
        }));
    }
    try_join_all(tasks).await.unwrap()
}

/// Returns its address.
fn serve(runtime: &Runtime, replies: Arc<Replies>) -> String {
    let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let address = listener.local_addr().unwrap().to_string();
    runtime.spawn(listen(listener, replies, Some(uneven_line())));
    address
}

/// Passes each reply to an ordinary line, or to one that is told of a later arrival.
fn uneven_line() -> DelayLine {
    let (line, queue): (DelayLine, _) = mpsc::channel();
    let (usual, slow) = (delay_line(), delay_line());
    std::thread::spawn(move || {
        let mut random = fastrand::Rng::with_seed(1);
        for (arrived, respond, reply) in queue {
            if random.f64() < SLOW_SHARE {
                slow.send((arrived + (SLOW - DELAY), respond, reply)).unwrap();
            } else {
                usual.send((arrived, respond, reply)).unwrap();
            }
        }
    });
    line
}
