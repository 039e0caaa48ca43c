//! Spans and metrics, with OpenTelemetry's names where it has any.
//!
//! No value, key, namespace or error text goes into either. A metric's labels come from the program
//! and the client's settings alone, so that the number of series does not grow with the data.

#[cfg_attr(not(feature = "metrics"), path = "no_metrics.rs")]
pub(crate) mod metrics;

use std::fmt;

use tokio::time::Instant;
use tracing::field::{Empty, debug};
use tracing::{Span, info_span};

use self::metrics::Metrics;
use super::call::{RpcContext, RpcPurpose};
use crate::error::Error;
use crate::query::plan::Spec;
use crate::status::Code;
use crate::transport::{Endpoint, Rpc};
use crate::wire::partition::Partition;

const SYSTEM: &str = "gcp.datastore";
const SERVICE: &str = "google.datastore.v1.Datastore";
/// The convention's limit on a query's summary.
const MAX_SUMMARY: usize = 255;

/// What one client reports. By default that is nothing.
#[derive(Default)]
pub(crate) struct Telemetry {
    database: Option<Database>,
    pub metrics: Metrics,
}

struct Database {
    /// `project|database`.
    name: String,
    server: Option<Endpoint>,
}

/// What a call does, and to what.
#[derive(Clone, Copy)]
pub(crate) struct Subject<'a> {
    pub operation: &'static str,
    /// Empty if it has none, or many.
    pub kind: &'a str,
    /// The kind if a model names it, and empty if it was chosen at run time.
    pub model_kind: &'static str,
    pub query: Option<&'a Spec>,
}

/// The name of the call's span.
impl fmt::Display for Subject<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { operation, kind, .. } = self;
        let space = if kind.is_empty() { "" } else { " " };
        let Some(query) = self.query else { return write!(f, "{operation}{space}{kind}") };
        let summary = format!("{operation}{space}{kind}{}", query.outline());
        f.write_str(&summary[..summary.floor_char_boundary(MAX_SUMMARY)])
    }
}

impl Telemetry {
    pub fn new(root: &Partition, server: Option<Endpoint>) -> Self {
        let database = if root.database.is_empty() { "(default)" } else { &root.database };
        let name = format!("{}|{database}", root.project);
        Self { metrics: Metrics::new(&name), database: Some(Database { name, server }) }
    }

    #[inline]
    pub fn call_span(&self, subject: Subject<'_>) -> Span {
        let Some(Database { name, server }) = &self.database else { return Span::none() };
        info_span!(
            "datastore",
            otel.name = %subject,
            otel.kind = "client",
            otel.status_code = Empty,
            db.system.name = SYSTEM,
            db.namespace = name,
            db.collection.name = (!subject.kind.is_empty()).then_some(subject.kind),
            db.operation.name = subject.operation,
            db.operation.batch.size = Empty,
            db.query.summary = subject.query.map(|_| display(subject)),
            db.query.text = subject.query.map(|query| display(query.text())),
            db.response.returned_rows = Empty,
            db.response.status_code = Empty,
            error.type = Empty,
            server.address = server.as_ref().map(Endpoint::host),
            server.port = server.as_ref().map(Endpoint::port),
        )
    }

    /// Starts to report an attempt that is `sent` now.
    pub(super) fn rpc(&self, rpc: Rpc, context: &RpcContext, sent: Instant) -> RpcReport<'_> {
        let span = self.rpc_span(rpc, context);
        RpcReport { metrics: &self.metrics, rpc, sent, span, code: Some(Code::Cancelled) }
    }

    /// A child of the one call that the RPC serves, or linked to each of several. It has no `db`
    /// fields, or the call would be counted twice.
    fn rpc_span(&self, rpc: Rpc, context: &RpcContext) -> Span {
        let Some(Database { server, .. }) = &self.database else { return Span::none() };
        let parent = if let [only] = &context.spans[..] { only.id() } else { None };
        let span = info_span!(
            parent: parent,
            "datastore.rpc",
            otel.name = format_args!("{SERVICE}/{}", rpc.name()),
            otel.kind = "client",
            otel.status_code = Empty,
            rpc.system.name = "grpc",
            rpc.method = format_args!("{SERVICE}/{}", rpc.name()),
            rpc.response.status_code = Empty,
            error.type = Empty,
            server.address = server.as_ref().map(Endpoint::host),
            server.port = server.as_ref().map(Endpoint::port),
            datastore.hedge = (context.purpose == RpcPurpose::Hedge).then_some(true),
        );
        if context.spans.len() > 1 {
            for call in &context.spans {
                span.follows_from(call);
            }
        }
        span
    }
}

/// Only the kind and the code go there, since messages hold key names.
#[cold]
pub(super) fn mark_failed(call: &Span, error: &Error) {
    call.record("error.type", debug(error.kind()));
    call.record("db.response.status_code", error.status().map(|status| status.code.grpc_name()));
    call.record("otel.status_code", "ERROR");
}

/// Reports an attempt when it is dropped: as cancelled, unless it was told otherwise.
pub(super) struct RpcReport<'a> {
    metrics: &'a Metrics,
    rpc: Rpc,
    sent: Instant,
    span: Span,
    /// `None` for success.
    code: Option<Code>,
}

impl RpcReport<'_> {
    pub fn succeeded(mut self) {
        self.code = None;
    }

    pub fn failed(mut self, code: Code) {
        self.code = Some(code);
        self.span.record("error.type", code.grpc_name());
        self.span.record("otel.status_code", "ERROR");
    }
}

impl Drop for RpcReport<'_> {
    fn drop(&mut self) {
        self.span.record("rpc.response.status_code", self.code.map_or("OK", Code::grpc_name));
        self.metrics.rpc_ended(self.rpc, self.code, self.sent);
    }
}
