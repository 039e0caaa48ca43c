//! The one seam between the client and a backend: an RPC and its bytes in, bytes or a failure out.

mod credentials;
pub(crate) mod environment;
mod grpc;
#[cfg(feature = "ndb-cache")]
mod redis;
mod tls;

use async_trait::async_trait;
use bytes::Bytes;
use tokio::time::Instant;

use crate::query::index::Indexes;

use crate::status::Code;

#[cfg(feature = "ndb-cache")]
pub(crate) use self::redis::Redis;
pub(crate) use credentials::CredentialsSource;
pub(crate) use grpc::{Endpoint, Grpc, GrpcSettings};

/// One of the service's eight methods.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Rpc {
    /// Reads entities by key.
    Lookup,
    /// Reads one batch of a query.
    RunQuery,
    /// Counts, sums or averages over a query.
    RunAggregationQuery,
    /// Starts a transaction.
    BeginTransaction,
    /// Writes, and ends a transaction if there is one.
    Commit,
    /// Abandons a transaction.
    Rollback,
    /// Hands out numeric IDs.
    AllocateIds,
    /// Keeps the allocator off some numeric IDs.
    ReserveIds,
}

impl Rpc {
    /// The method's name in `google.datastore.v1.Datastore`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Lookup => "Lookup",
            Self::RunQuery => "RunQuery",
            Self::RunAggregationQuery => "RunAggregationQuery",
            Self::BeginTransaction => "BeginTransaction",
            Self::Commit => "Commit",
            Self::Rollback => "Rollback",
            Self::AllocateIds => "AllocateIds",
            Self::ReserveIds => "ReserveIds",
        }
    }
}

/// How far a failed request got.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Delivery {
    /// The service has not acted on it and never will.
    NeverSent,
    /// The service answered with this status. The code says whether it acted.
    Answered,
    /// No answer came that we could read: the service may have acted, or may yet.
    Unanswered,
    /// It got no clear answer, and the client has since made sure that it never applies.
    KnownNotApplied,
}

/// A failed attempt at an RPC.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{code:?}: {message}")]
pub(crate) struct RpcFailure {
    pub delivery: Delivery,
    pub code: Code,
    pub message: String,
}

impl RpcFailure {
    pub fn never_sent(code: Code, message: impl Into<String>) -> Self {
        Self { delivery: Delivery::NeverSent, code, message: message.into() }
    }

    pub fn answered(code: Code, message: impl Into<String>) -> Self {
        Self { delivery: Delivery::Answered, code, message: message.into() }
    }

    pub fn unanswered(code: Code, message: impl Into<String>) -> Self {
        Self { delivery: Delivery::Unanswered, code, message: message.into() }
    }
}

/// A backend.
#[async_trait]
pub(crate) trait Transport: Send + Sync + 'static {
    /// Makes one attempt, and returns by `deadline`. The bytes are protobuf messages, unframed.
    async fn call(&self, rpc: Rpc, request: Bytes, deadline: Instant) -> Result<Bytes, RpcFailure>;

    /// Like [`call`](Self::call), on a connection that carries no ordinary call.
    async fn call_apart(
        &self,
        rpc: Rpc,
        request: Bytes,
        deadline: Instant,
    ) -> Result<Bytes, RpcFailure> {
        self.call(rpc, request, deadline).await
    }

    /// Where it connects to, if anywhere.
    fn endpoint(&self) -> Option<Endpoint> {
        None
    }

    /// Tells a backend that records indexes of those that a query's other pages or forms will need.
    fn expect_indexes(&self, _: &dyn Fn() -> Indexes) {}
}
