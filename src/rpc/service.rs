//! One database of the service, behind a transport.

use std::sync::Arc;

use bytes::Bytes;
use tokio::time::Instant;
use tracing::field::Empty;
use tracing::{Span, info_span};

use super::exactly_once::receipt::Receipts;
use super::failure::Verdict;
use super::retry::{Retrier, RetryPolicy};
use crate::status::Code;
use crate::tasks::Tasks;
use crate::traffic::Traffic;
use crate::traffic::cost::{Cost, Meters};
use crate::transport::{Rpc, RpcFailure, Transport};
use crate::wire::partition::Partition;
use crate::wire::protobuf::Put;

/// OpenTelemetry's `db.system.name`.
pub(crate) const SYSTEM: &str = "gcp.datastore";

/// What is behind the transport.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Backend {
    Hosted,
    Emulator,
    #[cfg(feature = "memory")]
    Embedded,
}

pub(crate) struct Service {
    transport: Arc<dyn Transport>,
    pub backend: Backend,
    /// The project and database, in the default namespace.
    pub root: Partition,
    pub retrier: Retrier,
    pub traffic: Traffic,
    /// All that `close` waits for.
    pub tasks: Tasks,
    pub(super) receipts: Receipts,
}

/// Whom an RPC is for.
#[derive(Clone)]
pub(crate) struct Errand {
    pub deadline: Instant,
    pub meters: Meters,
    /// The spans of the calls that it serves.
    pub spans: Vec<Span>,
    /// Whether it carries a key that must stay out of errors.
    pub secret: bool,
}

impl Service {
    pub fn new(
        transport: Arc<dyn Transport>,
        backend: Backend,
        root: Partition,
        policy: RetryPolicy,
        traffic: Traffic,
        seed: u64,
    ) -> Self {
        let retrier = Retrier::new(policy, seed);
        Self {
            transport,
            backend,
            root,
            retrier,
            traffic,
            tasks: Tasks::default(),
            receipts: Receipts::default(),
        }
    }

    /// The start of any request. Protobuf fields can come in any order, so the rest is appended.
    pub fn request(&self, capacity: usize) -> Vec<u8> {
        let Partition { project, database, .. } = &self.root;
        let mut request = Vec::with_capacity(capacity + project.len() + database.len() + 64);
        request.put_bytes(8, project.as_bytes());
        if !database.is_empty() {
            request.put_bytes(9, database.as_bytes());
        }
        request
    }

    /// One attempt, traced and metered.
    pub async fn attempt(
        &self,
        rpc: Rpc,
        request: Bytes,
        errand: &Errand,
        deadline: Instant,
        is_retry: bool,
    ) -> Result<Bytes, RpcFailure> {
        if deadline <= Instant::now() {
            return Err(RpcFailure::never_sent(
                Code::DeadlineExceeded,
                "it was still waiting its turn",
            ));
        }
        let span = self.span(rpc, errand);
        errand.meters.charge(Cost { rpcs: 1, retries: is_retry.into(), ..Cost::NOTHING });
        let outcome = self.transport.call(rpc, request, deadline).await;
        match &outcome {
            Ok(_) => self.retrier.note_success(),
            Err(failure) => {
                if failure.is_push_back() {
                    self.traffic.push_back();
                }
                span.record("db.response.status_code", tracing::field::debug(failure.code));
                span.record("otel.status_code", "ERROR");
            }
        }
        outcome
    }

    /// Sends a request that can be repeated at will, until it is answered or the policy gives up.
    pub async fn repeat(
        &self,
        rpc: Rpc,
        request: Bytes,
        errand: &Errand,
        in_transaction: bool,
    ) -> Result<Bytes, RpcFailure> {
        let mut retries = self.retrier.start(errand.deadline);
        loop {
            let deadline = retries.attempt_deadline();
            let failure = match self
                .attempt(rpc, request.clone(), errand, deadline, retries.is_retry())
                .await
            {
                Ok(reply) => return Ok(reply),
                Err(failure) => failure,
            };
            let ends_transaction = in_transaction && failure.verdict() == Verdict::Contention;
            if ends_transaction || !retries.pause_after(&failure).await {
                return Err(failure);
            }
        }
    }

    /// A child of the one call that the RPC serves, or linked to each of several.
    fn span(&self, rpc: Rpc, errand: &Errand) -> Span {
        let parent = if let [only] = &errand.spans[..] { only.id() } else { None };
        let span = info_span!(
            parent: parent,
            "datastore.rpc",
            otel.name = rpc.name(),
            otel.kind = "client",
            otel.status_code = Empty,
            db.system.name = SYSTEM,
            db.namespace = self.database_name(),
            db.operation.name = rpc.name(),
            db.response.status_code = Empty,
        );
        if errand.spans.len() > 1 {
            errand.spans.iter().for_each(|call| _ = span.follows_from(call));
        }
        span
    }

    pub fn database_name(&self) -> &str {
        if self.root.database.is_empty() { "(default)" } else { &self.root.database }
    }
}
