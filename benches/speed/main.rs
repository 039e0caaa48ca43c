//! Client CPU, latency and throughput against a null server on loopback.
//!
//! ```text
//! cargo bench                         every row
//! cargo bench -- get_all 5ms          the rows whose name holds one of these
//! cargo bench -- --bulk               how a bulk write grows with its length
//! cargo test --bench speed            a moment of every row, to see that it runs
//! benches/peers/run                   Google's Python and Node clients too
//! ```
//!
//! A null server shows what a client itself costs. It says nothing of the service's own time.

mod bulk;
mod client;
mod hand_written;
mod library;
mod measure;
mod models;
mod peers;
mod recorder;
mod report;
mod rows;
mod server;
mod tail;

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use googleapis_tonic_google_datastore_v1::google::datastore::v1 as pb;

use crate::hand_written::HandWritten;
use crate::library::Library;
use crate::measure::{Bench, Sample, measure};
use crate::rows::{ROWS, Row};

/// The argument that makes this program run one row once, followed by the client's name.
const CLIENT: &str = "--client=";

type Measure = fn(&Bench, &Row) -> Sample;

/// The baseline comes first. A client after it is judged against each row's floor.
const CLIENTS: &[(&str, Measure)] =
    &[("hand-written", measure::<HandWritten>), ("this library", measure::<Library>)];

fn main() {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let option = |name| args.iter().find_map(|arg| arg.strip_prefix(name));
    if let Some(core) = option(server::SERVE) {
        return server::serve(core.parse().unwrap());
    }

    if let Some(load) = option(bulk::LOAD) {
        return bulk::load(load);
    }

    // `cargo bench` passes --bench, and `cargo test` does not.
    let (rounds, run_time) = match option("--bench") {
        Some(_) => (7, Duration::from_secs(1)),
        None => (1, Duration::from_millis(20)),
    };
    let filters: Vec<_> = args.iter().filter(|arg| !arg.starts_with('-')).collect();
    if filters.is_empty() && option("--bulk").is_none()
        || filters.iter().any(|f| tail::NAME.contains(*f))
    {
        tail::compare(if option("--bench").is_some() { 15_000 } else { 100 });
    }
    let chosen = |row: &&Row| filters.is_empty() || filters.iter().any(|f| row.name.contains(*f));
    let rows: Vec<&Row> = ROWS.iter().filter(chosen).collect();
    if rows.is_empty() {
        return;
    }

    let cores = core_affinity::get_core_ids().expect("the list of cores");
    let cores = [cores[0], cores[cores.len() - 1]];
    if cores[0] == cores[1] {
        println!("Warning: the client and the server do not have a core each.");
    }
    let start = || Bench::start(cores, run_time);

    if let Some(client) = option(CLIENT) {
        let (_, measure) = CLIENTS.iter().find(|(name, _)| *name == client).expect("a client");
        let row = ROWS.iter().find(|row| row.name == filters[0]).expect("a row");
        return println!("{}", serde_json::to_string(&measure(&start(), row)).unwrap());
    }
    if option("--bulk").is_some() {
        return bulk::compare(&start().server);
    }
    println!("Medians of {rounds} interleaved runs of {run_time:?}.\n");
    report::heading(CLIENTS.iter().map(|(name, _)| *name));
    for row in &rows {
        report::line(row, &interleave(rounds, CLIENTS, |(name, _)| in_own_process(name, row)));
    }
    if let Some(installed) = option("--peers=").map(PathBuf::from) {
        let bench = start();
        println!();
        report::peers_heading(peers::PEERS.iter().map(|peer| peer.name));
        for row in rows.iter().filter(|row| peers::can_run(row)) {
            let run = |peer: &peers::Peer| peer.measure(&installed, &bench, row);
            report::peers_line(row, &interleave(rounds, peers::PEERS, run));
        }
    }
}

/// A process that has run other rows has a grown heap, which spares it page faults.
fn in_own_process(client: &str, row: &Row) -> Sample {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(std::env::args().find(|arg| arg == "--bench"));
    command.arg(format!("{CLIENT}{client}")).arg(row.name).stderr(Stdio::inherit());
    serde_json::from_slice(&command.output().unwrap().stdout).expect("a sample")
}

/// The median sample of each contender. They take turns, so that drift falls on all alike.
fn interleave<C>(rounds: usize, contenders: &[C], run: impl Fn(&C) -> Sample) -> Vec<Sample> {
    let mut samples = vec![Vec::new(); contenders.len()];
    for _ in 0..rounds {
        for (contender, samples) in contenders.iter().zip(&mut samples) {
            samples.push(run(contender));
        }
    }
    samples.iter().map(|samples| Sample::median(samples)).collect()
}
