//! One of the user's calls, while it runs.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tracing::Span;

use super::service::Errand;
use super::session::View;
use crate::error::Result;
use crate::traffic::cost::Meters;
use crate::wire::partition::Partition;

/// What a handle has chosen, and its calls follow.
#[derive(Clone)]
pub(crate) struct Scope {
    pub partition: Arc<Partition>,
    pub view: View,
    pub meters: Meters,
    pub timeout: Duration,
    pub read_only: bool,
    pub exactly_once: bool,
    pub include_expired: bool,
    pub outside_transaction: bool,
    /// Whether it is for work that `close` waits for, and so must not refuse.
    pub accepted: bool,
    /// Whether a mandatory namespace has yet to be chosen.
    pub needs_namespace: bool,
}

#[derive(Clone)]
pub(crate) struct Call {
    pub scope: Arc<Scope>,
    pub deadline: Instant,
    pub span: Span,
    /// The lane of the one entity that it reads and then writes. A call that has its lane was let
    /// in already: it waits for nothing more, and `close` waits for it.
    pub hold: Option<Arc<dyn Send + Sync>>,
}

impl Call {
    /// For an RPC that serves this call alone.
    pub fn errand(&self, secret: bool) -> Errand {
        errand_for([(self, secret)], self.deadline)
    }

    /// Marks the span if the call failed. Only the kind goes there: messages hold key names.
    #[inline]
    pub fn end<T>(&self, result: Result<T>) -> Result<T> {
        if let Err(error) = &result {
            self.span.record("error.type", tracing::field::debug(error.kind()));
            self.span.record("otel.status_code", "ERROR");
        }
        result
    }
}

/// For an RPC that serves these calls, each with whether its key is secret.
pub(crate) fn errand_for<'a>(
    calls: impl IntoIterator<Item = (&'a Call, bool)>,
    deadline: Instant,
) -> Errand {
    let mut errand =
        Errand { deadline, meters: Meters::default(), spans: Vec::new(), secret: false };
    for (call, secret) in calls {
        errand.secret |= secret;
        errand.meters.add_all(&call.scope.meters);
        if !call.span.is_disabled() && errand.spans.last() != Some(&call.span) {
            errand.spans.push(call.span.clone());
        }
    }
    errand
}
