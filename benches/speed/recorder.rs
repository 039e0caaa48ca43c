//! With `BENCH_METRICS=1` the library reports to Prometheus's recorder, to show what that costs.

use std::sync::Once;
use std::time::Duration;

use metrics_exporter_prometheus::PrometheusBuilder;

const BOUNDS: [f64; 9] = [0.001, 0.005, 0.01, 0.05, 0.1, 0.5, 1.0, 5.0, 10.0];

/// It must come before the first client is made.
pub fn install_if_asked() {
    static ONCE: Once = Once::new();
    if std::env::var_os("BENCH_METRICS").is_some() {
        ONCE.call_once(install);
    }
}

fn install() {
    let recorder =
        PrometheusBuilder::new().set_buckets(&BOUNDS).unwrap().install_recorder().unwrap();
    // Sorting the samples into buckets is part of the cost, so it is done often enough to be counted.
    std::thread::spawn(move || {
        loop {
            std::thread::sleep(Duration::from_millis(200));
            recorder.run_upkeep();
        }
    });
}
