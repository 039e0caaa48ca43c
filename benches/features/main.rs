//! Each feature on the embedded engine, with 10,000 and with 1,000,000 entities stored.
//!
//! ```text
//! cargo bench --bench features            every row
//! cargo bench --bench features -- page    the rows whose name holds one of these
//! ```
//!
//! The CPU is the client's and the engine's together. The ratio shows whether a feature's cost
//! grows with the data, and the other columns what it would be billed.

mod rows;
mod world;

use std::time::{Duration, Instant};

use cpu_time::ProcessTime;
use typed_datastore::Cost;

use crate::rows::Row;
use crate::world::World;

/// Rows that are also timed in turn with another, for the ratio between the two.
const PAIRS: [[&str; 2]; 2] =
    [["page, 16 shards", "page, in order"], ["page, 16 shards", "page of 50"]];
const ROUNDS_OF_A_PAIR: usize = 51;

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let (flags, filters): (Vec<_>, Vec<_>) = args.iter().partition(|arg| arg.starts_with('-'));
    let mut rows = rows::all();
    rows.retain(|row| filters.is_empty() || filters.iter().any(|it| row.name.contains(*it)));
    // `cargo bench` passes --bench, and `cargo test` nothing. Any other flag is for another target.
    let (sizes, run_time) = match &flags[..] {
        _ if rows.is_empty() => return,
        [] => ([1_000, 2_000], Duration::ZERO),
        [flag] if *flag == "--bench" => ([10_000, 1_000_000], Duration::from_millis(200)),
        _ => return,
    };
    let worlds = [World::new(sizes[0]).await, World::new(sizes[1]).await];

    for names in PAIRS {
        let pair = names.map(|name| rows.iter().find(|row| row.name == name));
        let [Some(row), Some(baseline)] = pair else { continue };
        for world in &worlds {
            let ratio = ratio_between(row, baseline, world, run_time / 10).await;
            println!("{:?} costs {ratio:.1} times {:?}, of {}.", names[0], names[1], world.size);
        }
    }

    let [small, large] = sizes;
    println!("CPU µs for each call, or for each entity of a job. Medians of interleaved runs.\n");
    println!(
        "{:<34} {small:>9} {large:>9} {:>6} {:>6} {:>7} {:>7}",
        "", "ratio", "RPCs", "reads", "writes"
    );
    for row in rows {
        let mut samples = [Vec::new(), Vec::new()];
        // The first of several runs also builds the engine's indexes, and the median drops it.
        for _ in 0..row.runs {
            for (world, samples) in worlds.iter().zip(&mut samples) {
                samples.push(measure(&row, world, run_time).await);
            }
        }
        let [(small, ..), (large, cost, count)] = samples.map(|mut samples| {
            samples.sort_by(|a, b| a.0.total_cmp(&b.0));
            samples[samples.len() / 2]
        });
        let [rpcs, reads, writes] =
            [cost.rpcs, cost.reads, cost.writes + cost.deletes].map(|it| it as f64 / count);
        let ratio = large / small;
        println!(
            "{:<34} {small:>9.2} {large:>9.2} {ratio:>6.2} {rpcs:>6.2} {reads:>7.2} {writes:>7.2}",
            row.name
        );
    }
}

/// The median of many short rounds, so that drift falls on both alike.
async fn ratio_between(row: &Row, baseline: &Row, world: &World, run_time: Duration) -> f64 {
    let mut ratios = Vec::new();
    for _ in 0..ROUNDS_OF_A_PAIR {
        let (cpu, ..) = measure(row, world, run_time).await;
        let (baseline_cpu, ..) = measure(baseline, world, run_time).await;
        ratios.push(cpu / baseline_cpu);
    }
    ratios.sort_by(f64::total_cmp);
    ratios[ratios.len() / 2]
}

/// The CPU for each unit of work, the cost of all of it, and how many units there were.
async fn measure(row: &Row, world: &World, run_time: Duration) -> (f64, Cost, f64) {
    world.meter.take();
    let (started, cpu, mut count) = (Instant::now(), ProcessTime::now(), 0);
    while count == 0 || (row.runs > 1 && started.elapsed() < run_time) {
        count += (row.run)(world).await.unwrap_or_else(|error| panic!("{}: {error:?}", row.name));
    }
    (cpu.elapsed().as_secs_f64() * 1e6 / count as f64, world.meter.take(), count as f64)
}
