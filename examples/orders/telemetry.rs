//! The library's metrics, for Prometheus to scrape.

use std::time::Duration;

use axum::Router;
use axum::routing::get;
use metrics_exporter_prometheus::{
    BuildError, Matcher, PrometheusBuilder, PrometheusHandle, PrometheusRecorder,
};

/// OpenTelemetry's bounds for the duration of a database call.
const SECONDS: [f64; 9] = [0.001, 0.005, 0.01, 0.05, 0.1, 0.5, 1.0, 5.0, 10.0];
const COUNTS: [f64; 8] = [1.0, 2.0, 5.0, 10.0, 50.0, 100.0, 500.0, 1000.0];

pub fn recorder() -> Result<PrometheusRecorder, BuildError> {
    let builder = PrometheusBuilder::new()
        .with_recommended_naming(true)
        .set_buckets(&COUNTS)?
        .set_buckets_for_metric(Matcher::Suffix("duration".into()), &SECONDS)?;
    Ok(builder.build_recorder())
}

/// A real service keeps this route from its users, such as on a port of its own.
pub fn routes(metrics: PrometheusHandle) -> Router {
    tokio::spawn(keep_up(metrics.clone()));
    Router::new().route("/metrics", get(async move || metrics.render()))
}

/// The recorder holds each sample until this, or a scrape, sorts it into its bucket.
async fn keep_up(metrics: PrometheusHandle) {
    loop {
        tokio::time::sleep(Duration::from_secs(5)).await;
        metrics.run_upkeep();
    }
}
