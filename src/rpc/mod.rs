//! Single RPCs: their requests and replies, their retries, and what their failures mean.
//!
//! A read is a [`request::ReadRequest`], which [`Service::read`](service::Service::read) sends in
//! the caller's [`session::View`] until it is answered or the retry policy gives up. Every lookup
//! goes through [`Service::lookup`](service::Service::lookup), which asks again for deferred keys.
//! A slow read may be [sent twice](hedge).
//!
//! A write is a [`mutation::Mutation`] in a [`request::CommitRequest`], which
//! [`Service::commit`](service::Service::commit) sends once. Whether to send it again is for the
//! caller to decide, from the [`failure::FailureClass`], since only it knows what is safe to repeat.
//!
//! These hold throughout:
//! - Every RPC passes through [`Service::attempt`](service::Service::attempt), which traces and
//!   counts it, and sends nothing after its deadline.
//! - Each attempt runs in a task, so a caller that is not polled keeps no connection busy.
//! - A commit is `Ok` only if the service confirmed each of its mutations, and only then is it billed.
//! - A failure is `Unclear` unless it is certain that the request was not applied and never will be.
//! - What a failure means follows from its code and its request. The service's text decides only
//!   between meanings that the request allows.

pub(crate) mod call;
mod cause;
pub(crate) mod commit;
pub(crate) mod deadline;
pub(crate) mod dropped;
mod exactly_once;
pub(crate) mod failure;
pub(crate) mod hedge;
pub(crate) mod leases;
pub(crate) mod locks;
pub(crate) mod lookup;
pub(crate) mod markers;
pub(crate) mod mutation;
#[cfg(feature = "ndb-cache")]
pub(crate) mod ndb_cache;
pub(crate) mod reply;
pub(crate) mod request;
pub(crate) mod retry;
pub(crate) mod service;
pub(crate) mod session;
pub(crate) mod telemetry;
mod trouble;

pub(crate) use exactly_once::receipt::KIND as RECEIPT_KIND;
