//! The printed tables.

use crate::measure::Sample;
use crate::rows::{Floor, Load, Row};
use crate::server::DELAY;

pub fn heading<'a>(clients: impl Iterator<Item = &'a str>) {
    let columns: String = clients.map(|name| format!(" {name:>15} {:>9}", "RPCs/call")).collect();
    println!("{:<28} {:<14}{columns}   floor", "", "");
}

/// `samples` starts with the baseline's.
pub fn line(row: &Row, samples: &[Sample]) {
    let column = |it: &Sample| format!(" {:>15.2} {:>9.2}", figure(row, it), it.rpcs_per_call);
    let columns: String = samples.iter().map(column).collect();
    let verdicts: String = samples[1..].iter().map(|it| verdict(row, &samples[0], it)).collect();
    println!("{:<28} {:<14}{columns}   {:<26}{verdicts}", row.name, unit(row), floor(row));
}

pub fn peers_heading<'a>(peers: impl Iterator<Item = &'a str>) {
    let columns: String = peers.map(|name| format!(" {name:>15}")).collect();
    println!("{:<28} {:<14}{columns}", "", "");
}

pub fn peers_line(row: &Row, samples: &[Sample]) {
    let columns: String = samples.iter().map(|it| format!(" {:>15.2}", figure(row, it))).collect();
    println!("{:<28} {:<14}{columns}", row.name, unit(row));
}

fn unit(row: &Row) -> &'static str {
    match row.floor {
        Floor::LessCpu(_) => "CPU µs/entity",
        Floor::MoreCalls(_) | Floor::ShareOfCeiling(_) => "calls/s",
        Floor::Latency(_) | Floor::RoundTrips(_) => "median µs",
    }
}

fn figure(row: &Row, sample: &Sample) -> f64 {
    match row.floor {
        Floor::LessCpu(_) => sample.cpu_micros_per_entity,
        Floor::MoreCalls(_) | Floor::ShareOfCeiling(_) => sample.calls_per_second,
        Floor::Latency(_) | Floor::RoundTrips(_) => sample.median_latency_micros,
    }
}

/// The calls a second that the round trip allows.
fn ceiling(row: &Row) -> f64 {
    match row.load {
        Load::Callers(callers) => callers as f64 / DELAY.as_secs_f64(),
        Load::Poisson(rate) => rate.into(),
    }
}

fn floor(row: &Row) -> String {
    match row.floor {
        Floor::LessCpu(times) => format!(">= {times}x less CPU"),
        Floor::MoreCalls(times) => format!(">= {times}x the calls"),
        Floor::Latency(times) => format!("<= {times}x the latency"),
        Floor::ShareOfCeiling(share) => format!(">= {share}x {:.0} calls/s", ceiling(row)),
        Floor::RoundTrips(times) => format!("<= {times}x the round trip"),
    }
}

fn verdict(row: &Row, baseline: &Sample, judged: &Sample) -> String {
    let (baseline, judged) = (figure(row, baseline), figure(row, judged));
    let at_least = |ratio, floor| (ratio, ratio >= floor);
    let at_most = |ratio, floor| (ratio, ratio <= floor);
    let (ratio, met): (f64, _) = match row.floor {
        Floor::LessCpu(times) => at_least(baseline / judged, times),
        Floor::MoreCalls(times) => at_least(judged / baseline, times),
        Floor::Latency(times) => at_most(judged / baseline, times),
        Floor::ShareOfCeiling(share) => at_least(judged / ceiling(row), share),
        Floor::RoundTrips(times) => at_most(judged / DELAY.as_micros() as f64, times),
    };
    format!(" {ratio:>6.2}x {}", if met { "met" } else { "MISSED" })
}
