//! One database of the service, behind a transport.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytes::Bytes;
use futures::future::BoxFuture;
use tokio::time::Instant;

use super::call::{RpcContext, RpcPurpose, Sender};
use super::deadline::Answers;
use super::dropped::DroppedWrites;
use super::exactly_once::receipt::Receipts;
use super::failure::{FailedRequest, FailureClass};
use super::hedge::{Answer, Hedger};
use super::leases::LeaseSource;
use super::locks::Locks;
use super::request::{Request, RequestKind};
use super::retry::{Retrier, Retries, RetryPolicy, after};
use super::telemetry::Telemetry;
use super::trouble::Trouble;
use crate::query::index::Indexes;
use crate::status::Code;
use crate::tasks::{Tasks, in_task};
use crate::traffic::Traffic;
use crate::traffic::cost::{Bill, Cost, Meters};
use crate::transport::{Rpc, RpcFailure, Transport};
use crate::wire::partition::Partition;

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
    pub telemetry: Telemetry,
    /// `None` if reads are not hedged.
    pub hedger: Option<Hedger>,
    /// All that `close` waits for.
    pub tasks: Tasks,
    pub trouble: Trouble,
    pub locks: Locks,
    pub leases: Option<Box<dyn LeaseSource>>,
    #[cfg(feature = "ndb-cache")]
    pub ndb_cache: Option<super::ndb_cache::NdbCache>,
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
        mut traffic: Traffic,
        telemetry: Telemetry,
        seed: u64,
    ) -> Self {
        traffic.on_hot_spot(telemetry.metrics.hot_spot_counter());
        Self {
            transport,
            backend,
            root,
            retrier: Retrier::new(policy, seed),
            traffic,
            telemetry,
            hedger: None,
            tasks: Tasks::default(),
            trouble: Trouble::default(),
            locks: Locks::default(),
            leases: None,
            #[cfg(feature = "ndb-cache")]
            ndb_cache: None,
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
        let report = self.telemetry.rpc(rpc, context, sent);
        self.count_attempt(request.kind, context, retries);
        self.answers.note_sent(rpc, sent);
        let failure = match self.send(request, context, deadline).await {
            Ok(reply) => {
                report.succeeded();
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
        report.failed(failure.code);
        Err(failure)
    }

    fn count_attempt(&self, kind: RequestKind, context: &RpcContext, retries: &Retries<'_>) {
        let metrics = &self.telemetry.metrics;
        let is_hedge = context.purpose == RpcPurpose::Hedge;
        if is_hedge {
            metrics.hedge(kind.rpc);
        }
        if retries.is_retry() {
            metrics.retry(kind.rpc);
        }
        if matches!(kind.rpc, Rpc::Lookup | Rpc::Commit) {
            metrics.batch(kind.rpc, kind.entities);
        }
        context.meters.charge(Cost {
            rpcs: 1,
            retries: retries.is_retry().into(),
            hedges: is_hedge.into(),
            ..Cost::NOTHING
        });
    }

    /// Counts billed operations, for `meters` and for the client as a whole.
    pub fn charge(&self, meters: &Meters, cost: Cost) {
        meters.charge(cost);
        self.charge_client(cost);
    }

    pub(super) fn charge_bill(&self, bill: &Bill) {
        bill.charge_meters();
        self.charge_client(bill.total);
    }

    pub(super) fn charge_client(&self, cost: Cost) {
        self.telemetry.metrics.billed(cost);
        if let Some(hedger) = self.hedger.as_ref().filter(|_| cost.reads > 0) {
            hedger.earn(cost.reads);
        }
    }

    async fn send(
        &self,
        request: &Request,
        context: &RpcContext,
        deadline: Instant,
    ) -> Result<Bytes, RpcFailure> {
        let rpc = request.kind.rpc;
        let bytes = request.bytes.clone();
        let purpose = context.purpose;
        match context.sender {
            Sender::Task => call(&*self.transport, purpose, rpc, bytes, deadline).await,
            Sender::Caller => {
                let transport = self.transport.clone();
                let sent =
                    in_task(async move { call(&*transport, purpose, rpc, bytes, deadline).await })
                        .await;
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
        Ok(self.until_answered(request, context).await?.bytes)
    }

    pub(super) async fn until_answered(
        &self,
        request: Request,
        context: &RpcContext,
    ) -> Result<Answer, FailedRequest> {
        let mut retries = self.retrier.start(context.deadline);
        let mut is_doubled = false;
        loop {
            let deadline = match context.purpose {
                // It answers only once it has read everything, which may take a minute.
                _ if request.kind.rpc == Rpc::RunAggregationQuery => context.deadline,
                RpcPurpose::Settling => retries.settling_deadline(),
                _ => retries.attempt_deadline(),
            };
            let (outcome, abandoned_copy) =
                self.attempt_hedged(&request, context, deadline, &retries).await;
            is_doubled |= abandoned_copy;
            let failure = match outcome {
                Ok(bytes) => return Ok(Answer { bytes, is_doubled }),
                Err(failure) => failure,
            };
            let tries_again = match (failure.class(), context.purpose) {
                (FailureClass::Refused, _) => false,
                // The transaction is over, and only a new one can succeed.
                (FailureClass::Contention, _) if request.kind.in_transaction => false,
                (_, RpcPurpose::Settling) => retries.pause().await,
                _ => retries.pause_after(&failure).await,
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
}

fn call(
    transport: &dyn Transport,
    purpose: RpcPurpose,
    rpc: Rpc,
    request: Bytes,
    deadline: Instant,
) -> BoxFuture<'_, Result<Bytes, RpcFailure>> {
    match purpose {
        RpcPurpose::Hedge => transport.call_apart(rpc, request, deadline),
        RpcPurpose::Ordinary | RpcPurpose::Settling => transport.call(rpc, request, deadline),
    }
}
