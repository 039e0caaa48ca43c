//! The way by which a client reads and writes catalogs, which tests do not see unless they ask.

use std::sync::atomic::Ordering::Relaxed;

use async_trait::async_trait;
use bytes::Bytes;
use tokio::time::Instant;

use super::engine::Engine;
use super::service::{Billing, ServeMode};
use crate::transport::{Delivery, Rpc, RpcFailure, Transport};

pub(crate) struct CatalogTransport(pub Engine);

#[async_trait]
impl Transport for CatalogTransport {
    async fn call(&self, rpc: Rpc, request: Bytes, deadline: Instant) -> Result<Bytes, RpcFailure> {
        let Self(engine) = self;
        if engine.0.includes_catalog_traffic.load(Relaxed) {
            return engine.call(rpc, request, deadline).await;
        }
        let reply = engine.handle(rpc, request, ServeMode::Full, Billing::Free).await;
        reply.map(Bytes::from).map_err(|status| status.into_failure(Delivery::Answered))
    }
}

impl Engine {
    /// Whether clients' reads and writes of catalogs meet faults, latency and stalls, and are counted,
    /// billed and recorded. By default they are not, so that a test sees only its own calls.
    pub fn include_catalog_traffic(&self, included: bool) -> &Self {
        self.0.includes_catalog_traffic.store(included, Relaxed);
        self
    }
}
