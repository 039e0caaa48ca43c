//! One database of the service, behind a transport.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytes::Bytes;
use tokio::time::Instant;
use tracing::field::Empty;
use tracing::{Span, info_span};

use super::call::{RpcContext, RpcPurpose, Sender};
use super::deadline::Answers;
use super::dropped::DroppedWrites;
use super::exactly_once::receipt::Receipts;
use super::failure::{FailedRequest, FailureClass};
use super::leases::LeaseSource;
use super::locks::Locks;
use super::request::Request;
use super::retry::{Retrier, Retries, RetryPolicy, after};
use super::trouble::Trouble;
use crate::query::index::Indexes;
use crate::status::Code;
use crate::tasks::{Tasks, in_task};
use crate::traffic::Traffic;
use crate::traffic::cost::Cost;
use crate::transport::{Rpc, RpcFailure, Transport};
use crate::wire::partition::Partition;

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
    pub trouble: Trouble,
    pub locks: Locks,
    pub leases: Option<Box<dyn LeaseSource>>,
    pub dropped: DroppedWrites,
    pub(super) answers: Answers,
    pub(super) receipts: Receipts,
    limits_groups: AtomicBool,
}

impl Service {
    /// See [`Transport::expect_indexes`].
    pub fn expect_indexes(&self, indexes: impl Fn() -> Indexes) {
        self.transport.expect_indexes(&indexes);
    }

    pub fn new(
        transport: Arc<dyn Transport>,
        backend: Backend,
        root: Partition,
        policy: RetryPolicy,
        traffic: Traffic,
        seed: u64,
    ) -> Self {
        Self {
            transport,
            backend,
            root,
            retrier: Retrier::new(policy, seed),
            traffic,
            tasks: Tasks::default(),
            trouble: Trouble::default(),
            locks: Locks::default(),
            leases: None,
            dropped: DroppedWrites::default(),
            answers: Answers::default(),
            receipts: Receipts::default(),
            limits_groups: AtomicBool::new(false),
        }
    }

    #[inline]
    pub fn lease_source(&self) -> Option<&dyn LeaseSource> {
        self.leases.as_deref()
    }

    /// Whether the database has refused a transaction for its number of entity groups.
    pub fn limits_groups(&self) -> bool {
        self.limits_groups.load(Relaxed)
    }

    /// Sends a request once, traced and metered, and waits until `deadline` at most.
    pub async fn attempt(
        &self,
        request: &Request,
        context: &RpcContext,
        deadline: Instant,
        retries: &Retries<'_>,
    ) -> Result<Bytes, FailedRequest> {
        let rpc = request.kind.rpc;
        let sent = Instant::now();
        if deadline <= sent {
            let late =
                RpcFailure::never_sent(Code::DeadlineExceeded, "it was still waiting its turn");
            return Err(FailedRequest::new(late, request.kind));
        }
        let span = self.span(rpc, context);
        context.meters.charge(Cost {
            rpcs: 1,
            retries: retries.is_retry().into(),
            ..Cost::NOTHING
        });
        self.answers.note_sent(rpc, sent);
        let failure = match self.send(request, context.sender, deadline).await {
            Ok(reply) => {
                self.answers.note_answered(rpc);
                self.retrier.note_success();
                self.trouble.note_success(rpc);
                return Ok(reply);
            }
            Err(failure) => FailedRequest::new(failure, request.kind),
        };
        if failure.is_verdict() && failure.class() == FailureClass::Refused {
            self.answers.note_answered(rpc);
        } else {
            self.answers.note_unanswered(rpc, sent);
        }
        self.trouble.note_failure(rpc, &failure);
        self.limits_groups.fetch_or(failure.is_over_group_limit(), Relaxed);
        if failure.is_push_back()
            || (failure.code == Code::Aborted && self.trouble.aborts_everything())
        {
            self.traffic.push_back();
        }
        span.record("db.response.status_code", tracing::field::debug(failure.code));
        span.record("otel.status_code", "ERROR");
        Err(failure)
    }

    async fn send(
        &self,
        request: &Request,
        sender: Sender,
        deadline: Instant,
    ) -> Result<Bytes, RpcFailure> {
        let rpc = request.kind.rpc;
        let bytes = request.bytes.clone();
        match sender {
            Sender::Task => self.transport.call(rpc, bytes, deadline).await,
            Sender::Caller => {
                let transport = self.transport.clone();
                let sent = in_task(async move { transport.call(rpc, bytes, deadline).await }).await;
                sent.map_err(|ended| RpcFailure::unanswered(Code::Cancelled, ended.to_string()))?
            }
        }
    }

    /// Sends a request that can be repeated at will, until it is answered or the policy gives up.
    pub async fn repeat(
        &self,
        request: Request,
        context: &RpcContext,
    ) -> Result<Bytes, FailedRequest> {
        let mut retries = self.retrier.start(context.deadline);
        loop {
            let deadline = match context.purpose {
                // It answers only once it has read everything, which may take a minute.
                _ if request.kind.rpc == Rpc::RunAggregationQuery => context.deadline,
                RpcPurpose::Ordinary => retries.attempt_deadline(),
                RpcPurpose::Settling => retries.settling_deadline(),
            };
            let failure = match self.attempt(&request, context, deadline, &retries).await {
                Ok(reply) => return Ok(reply),
                Err(failure) => failure,
            };
            let tries_again = match (failure.class(), context.purpose) {
                (FailureClass::Refused, _) => false,
                // The transaction is over, and only a new one can succeed.
                (FailureClass::Contention, _) if request.kind.in_transaction => false,
                (_, RpcPurpose::Ordinary) => retries.pause_after(&failure).await,
                (_, RpcPurpose::Settling) => retries.pause().await,
            };
            if !tries_again {
                return Err(failure);
            }
        }
    }

    /// For tidying up after `context`, which may itself be out of time.
    pub fn background(&self, context: &RpcContext) -> RpcContext {
        RpcContext { deadline: after(self.retrier.policy.attempt_timeout), ..context.clone() }
    }

    /// A child of the one call that the RPC serves, or linked to each of several.
    fn span(&self, rpc: Rpc, context: &RpcContext) -> Span {
        // The client that reads catalogs serves no one call, and leaves no trace.
        if self.leases.is_none() {
            return Span::none();
        }
        let parent = if let [only] = &context.spans[..] { only.id() } else { None };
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
        if context.spans.len() > 1 {
            for call in &context.spans {
                span.follows_from(call);
            }
        }
        span
    }

    pub fn database_name(&self) -> &str {
        if self.root.database.is_empty() { "(default)" } else { &self.root.database }
    }
}
