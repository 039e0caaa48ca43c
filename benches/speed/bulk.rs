//! How a bulk write's memory and time grow with its length. Each load is a process of its own, so
//! that the peak is its alone. The peak comes from `/proc`, so this needs Linux.

use std::process::Command;
use std::time::Instant;

use cpu_time::ProcessTime;
use typed_datastore::{Datastore, Key};

use crate::models::{Model, Task};
use crate::server::Server;

/// The argument that makes this program one load, followed by `entities@address`.
pub const LOAD: &str = "--load=";
const SIZES: [u64; 2] = [100_000, 1_000_000];
const ROUNDS: usize = 5;

/// The child's side. Prints its peak memory in MiB, its CPU seconds and its wall seconds.
pub fn load(argument: &str) {
    let (entities, address) = argument.split_once('@').unwrap();
    let entities: u64 = entities.parse().unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (cpu, wall) = runtime.block_on(async {
        let db = Datastore::builder("bench").emulator(address).connect().await.unwrap();
        let task = |at| (Key::from_name(format!("task-{at:09}")).unwrap(), Task::sample());
        let (cpu, wall) = (ProcessTime::now(), Instant::now());
        assert_eq!(db.bulk_write((0..entities).map(task)).await.unwrap().changed, entities);
        (cpu.elapsed(), wall.elapsed())
    });
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    let kib: f64 = peak.trim_end_matches("kB").trim().parse().unwrap();
    println!("{} {} {}", kib / 1024.0, cpu.as_secs_f64(), wall.as_secs_f64());
}

/// The parent's side.
pub fn compare(server: &Server) {
    let run = |entities| {
        let mut child = Command::new(std::env::current_exe().unwrap());
        let output = child.arg(format!("{LOAD}{entities}@{}", server.address(false))).output();
        let output = output.unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let figures = String::from_utf8(output.stdout).unwrap();
        Vec::from_iter(figures.split_whitespace().map(|it| it.parse::<f64>().unwrap()))
    };
    let rounds = Vec::from_iter((0..ROUNDS).map(|_| SIZES.map(run)));
    println!("Medians of {ROUNDS} interleaved runs.\n");
    println!("| Entities | {} | {} | Ratio |\n|---|---|---|---|", SIZES[0], SIZES[1]);
    for (figure, name) in ["Peak memory, MiB", "Client CPU, s", "Wall time, s"].iter().enumerate() {
        let [small, large] = [0, 1].map(|size| {
            let mut samples = Vec::from_iter(rounds.iter().map(|round| round[size][figure]));
            samples.sort_by(f64::total_cmp);
            samples[ROUNDS / 2]
        });
        println!("| {name} | {small:.2} | {large:.2} | {:.2} |", large / small);
    }
}
