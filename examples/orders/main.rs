//! A multi-tenant orders service on axum: `cargo run --example orders [ADDRESS]`.
//!
//! It runs on the embedded engine, or on Google's emulator if `DATASTORE_EMULATOR_HOST` is set.
//! To stay short it has no passwords and no roles: signing up returns a login's token.
//!
//! ```text
//! curl localhost:8080/acme/users --json '{"email": "ada@example.com", "name": "Ada"}'
//! curl localhost:8080/acme/orders --oauth2-bearer TOKEN \
//!     --json '{"lines": [{"product": "socks", "quantity": 2, "cents": 450}]}'
//! curl 'localhost:8080/acme/orders?status=open' --oauth2-bearer TOKEN
//! curl localhost:8080/acme/users/ada@example.com --oauth2-bearer TOKEN
//! curl localhost:8080/metrics
//! ```

mod accounts;
mod orders;
mod problem;
mod settings;
mod telemetry;
#[cfg(test)]
mod tests;

use axum::Router;
use axum::routing::{get, post};
use metrics_exporter_prometheus::PrometheusHandle;
use tokio::net::TcpListener;
use typed_datastore::Datastore;
use typed_datastore::memory::Engine;

fn app(db: Datastore, metrics: PrometheusHandle) -> Router {
    Router::new()
        .route("/{tenant}/users", post(accounts::sign_up))
        .route("/{tenant}/users/{email}", get(accounts::find))
        .route("/{tenant}/logins", post(accounts::renew))
        .route("/{tenant}/orders", get(orders::list).post(orders::place))
        .route("/{tenant}/orders/{id}", get(orders::show).patch(orders::change))
        .route("/{tenant}/feed", get(orders::feed))
        .route("/{tenant}/me/orders", get(orders::mine))
        .route("/{tenant}/settings", get(settings::show).put(settings::replace))
        .with_state(db)
        .merge(telemetry::routes(metrics))
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    // The recorder comes before the client, which keeps the series that it registers.
    let recorder = telemetry::recorder()?;
    let metrics = recorder.handle();
    metrics::set_global_recorder(recorder)?;

    let builder = Datastore::builder("orders").require_namespace();
    let db = match std::env::var("DATASTORE_EMULATOR_HOST") {
        Ok(host) if !host.is_empty() => builder.connect().await?,
        _ => builder.in_memory(&Engine::new())?,
    };
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:8080".into());
    let listener = TcpListener::bind(address).await?;
    println!("Listening on http://{}", listener.local_addr()?);

    let interrupted = async { _ = tokio::signal::ctrl_c().await };
    axum::serve(listener, app(db.clone(), metrics)).with_graceful_shutdown(interrupted).await?;
    db.close().await;
    Ok(())
}
