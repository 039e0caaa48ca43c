//! Finds how fast one entity, one counter and one kind can be written.
//!
//! ```text
//! cargo run --release --example load_test -- [--seconds N] [--hosted PROJECT]
//! ```
//!
//! It runs on the embedded engine, or on Google's emulator if `DATASTORE_EMULATOR_HOST` is set. Only
//! `--hosted` sends it to the service, where it is billed and does not ramp up: use a project that
//! serves nobody. It works in a namespace of its own, and empties that at the end, also on Ctrl-C.

use std::error::Error;
use std::time::{Duration, Instant};

use futures::future::join_all;
use typed_datastore::memory::Engine;
use typed_datastore::{Datastore, Entity, Record, Result, key};

const USAGE: &str = "usage: load_test [--seconds N] [--hosted PROJECT]";
/// One client puts its own writes to an entity in line, so it takes several to contend.
const CLIENTS: usize = 4;
const CALLERS: [usize; 5] = [1, 4, 16, 64, 256];

#[derive(Entity, Default)]
struct Tally {
    count: i64,
}

#[derive(Entity)]
struct Event {
    text: String,
}

#[derive(Debug, Clone, Copy)]
enum Target {
    Entity,
    Counter,
    Kind,
}

impl Target {
    async fn write(self, db: &Datastore) -> Result<()> {
        match self {
            Self::Entity => {
                let key = key!(Tally, "hot");
                db.update_or_insert(&key, Tally::default, |tally| tally.count += 1).await.map(drop)
            }
            Self::Counter => db.counter("hot")?.add(1).await,
            Self::Kind => db.create(Event { text: "load".into() }).await.map(drop),
        }
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let (mut step, mut hosted) = (Duration::from_secs(2), None);
    let mut arguments = std::env::args().skip(1);
    while let Some(flag) = arguments.next() {
        match (flag.as_str(), arguments.next()) {
            ("--seconds", Some(seconds)) => step = Duration::try_from_secs_f64(seconds.parse()?)?,
            ("--hosted", Some(project)) => hosted = Some(project),
            _ => return Err(USAGE.into()),
        }
    }
    let namespace = format!("load-test-{}", uuid::Uuid::new_v4());
    let (engine, mut clients) = (Engine::new(), Vec::new());
    let emulator = std::env::var("DATASTORE_EMULATOR_HOST").ok().filter(|host| !host.is_empty());
    for _ in 0..CLIENTS {
        let db = match (&hosted, &emulator) {
            (Some(_), Some(_)) => {
                return Err("unset DATASTORE_EMULATOR_HOST to use --hosted".into());
            }
            (Some(project), None) => Datastore::connect(project).await?,
            (None, Some(host)) => Datastore::builder("load-test").emulator(host).connect().await?,
            (None, None) => engine.datastore(),
        };
        clients.push(db.namespace(&namespace)?);
    }
    let backend = hosted.or(emulator).unwrap_or("the embedded engine".into());
    println!("Writing to {backend}, in the namespace {namespace}, from {CLIENTS} clients.");

    tokio::select! {
        () = load(&clients, step) => {}
        _ = tokio::signal::ctrl_c() => println!("\nInterrupted."),
    }
    let mut findings: Vec<_> =
        clients.iter().flat_map(Datastore::hot_spots).map(|it| it.to_string()).collect();
    findings.sort();
    findings.dedup();
    println!("\nHot spots found: {}", findings.len());
    findings.iter().for_each(|finding| println!("  {finding}"));

    println!("Deleted {} entities.", clean_up(&clients[0]).await?);
    join_all(clients.iter().map(Datastore::close)).await;
    Ok(())
}

async fn load(clients: &[Datastore], step: Duration) {
    for target in [Target::Entity, Target::Counter, Target::Kind] {
        println!("\nOne {target:?}\n callers   writes/s   p50 ms   p90 ms   p99 ms   failed");
        let mut best = 0.0;
        for callers in CALLERS {
            let rate = measure(target, clients, callers, step).await;
            // Past the limit, more callers only wait longer.
            if rate < best * 0.8 {
                break;
            }
            best = rate.max(best);
        }
        println!(" At most {best:.0} writes a second.");
    }
}

/// Prints one line, and returns its rate.
async fn measure(target: Target, clients: &[Datastore], callers: usize, step: Duration) -> f64 {
    let (started, mut tasks) = (Instant::now(), tokio::task::JoinSet::new());
    for caller in 0..callers {
        let db = clients[caller % clients.len()].clone();
        tasks.spawn(async move {
            let mut calls = Vec::new();
            while calls.is_empty() || started.elapsed() < step {
                let sent = Instant::now();
                calls.push(target.write(&db).await.map(|()| sent.elapsed()));
            }
            calls
        });
    }
    let calls: Vec<_> = tasks.join_all().await.into_iter().flatten().collect();
    let mut latencies: Vec<Duration> = calls.iter().flatten().copied().collect();
    latencies.sort();
    let rate = latencies.len() as f64 / started.elapsed().as_secs_f64();
    let [p50, p90, p99] = [50, 90, 99].map(|percent| {
        latencies.get(latencies.len() * percent / 100).map_or(f64::NAN, |it| it.as_secs_f64() * 1e3)
    });
    let failed = calls.len() - latencies.len();
    println!("{callers:>8} {rate:>10.0} {p50:>8.2} {p90:>8.2} {p99:>8.2} {failed:>8}");
    calls
        .iter()
        .find_map(|call| call.as_ref().err())
        .inspect(|error| println!("         such as: {error}"));
    rate
}

/// Deletes the entities of every kind, the counter's shards included, until none is left.
async fn clean_up(db: &Datastore) -> Result<usize> {
    let (everything, mut deleted, mut token) = (db.query::<Record>().keys(), 0, None);
    loop {
        let page = everything.page(5000, token.as_ref()).await?;
        if page.items.is_empty() && token.is_none() {
            return Ok(deleted);
        }
        db.delete_all(&page.items).await?;
        (deleted, token) = (deleted + page.items.len(), page.next);
    }
}
