//! One of the user's calls while it runs, and whom an RPC is for.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tracing::Span;

use super::commit::WRITES_PER_COMMIT;
use super::session::View;
use super::telemetry::mark_failed;
use super::telemetry::metrics::CallTimer;
use crate::error::Result;
use crate::traffic::cost::Meters;
use crate::wire::partition::Partition;
use crate::wire::time::Micros;

const MAX_SLACK: Duration = Duration::from_millis(250);

/// What a handle has chosen, and its calls follow.
#[derive(Clone)]
pub(crate) struct HandleOptions {
    pub partition: Arc<Partition>,
    pub view: View,
    /// The past time that it reads, also in a transaction. What has expired since is still there.
    pub read_time: Option<Micros>,
    pub meters: Meters,
    pub timeout: Duration,
    /// Set if its calls are the steps of a procedure, which must end by then.
    pub steps_until: Option<Instant>,
    pub read_only: bool,
    pub exactly_once: bool,
    pub include_expired: bool,
    pub outside_transaction: bool,
    /// Whether it is for work that began before `close`, which therefore must not refuse it.
    pub outlives_close: bool,
    /// Whether a mandatory namespace has yet to be chosen.
    pub needs_namespace: bool,
}

#[derive(Clone)]
pub(crate) struct Call {
    pub options: Arc<HandleOptions>,
    pub deadline: Instant,
    pub length: Length,
    pub span: Span,
    /// That of a clone does nothing, so the original must be the one that is ended.
    pub timer: CallTimer,
}

/// How a call takes its turn, and whether its deadline is fixed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Length {
    Short,
    /// It has more entities than one commit takes, so it gives way to short calls, and has its time
    /// anew while the service answers.
    Long,
    /// It is the read or the write of edits or a procedure whose turn has come, so it waits in no line again.
    Step,
}

impl Call {
    /// For an RPC that serves this call alone.
    pub fn context(&self) -> RpcContext {
        RpcContext::of([self], self.deadline)
    }

    /// How much earlier than its deadline it may be ended, so that one timer serves many calls.
    pub fn slack(&self) -> Duration {
        Self::slack_of(self.options.timeout)
    }

    pub fn slack_of(timeout: Duration) -> Duration {
        (timeout / 32).min(MAX_SLACK)
    }

    /// The same call, on `count` entities.
    pub fn on_entities(self, count: usize) -> Self {
        let is_long = count > WRITES_PER_COMMIT && self.length == Length::Short;
        if is_long { Self { length: Length::Long, ..self } } else { self }
    }

    /// Reports how the call ended. One that is dropped without this was cancelled.
    #[inline]
    pub fn end<T>(&self, result: Result<T>) -> Result<T> {
        let error = result.as_ref().err();
        if let Some(error) = error {
            mark_failed(&self.span, error);
        }
        self.timer.stop(error);
        result
    }

    /// Like [`end`](Self::end), for a query that returns as many rows as `count` says.
    pub fn end_with_rows<T>(&self, result: Result<T>, count: fn(&T) -> usize) -> Result<T> {
        self.span.record("db.response.returned_rows", result.as_ref().ok().map(count));
        self.end(result)
    }

    /// For the result of a step, which ends the call only if it is an error.
    #[inline]
    pub fn end_if_failed<T>(&self, result: Result<T>) -> Result<T> {
        result.or_else(|error| self.end(Err(error)))
    }
}

/// Whom an RPC is for, and how long they can wait.
#[derive(Clone)]
pub(crate) struct RpcContext {
    pub deadline: Instant,
    pub meters: Meters,
    /// The spans of the calls that it serves.
    pub spans: Vec<Span>,
    pub purpose: RpcPurpose,
    pub sender: Sender,
}

/// Whose future sends an RPC.
#[derive(Clone, Copy)]
pub(crate) enum Sender {
    /// The user's, which may stop being polled at any time.
    Caller,
    /// That of one of the client's own tasks.
    Task,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum RpcPurpose {
    Ordinary,
    /// To overtake a slow read.
    Hedge,
    /// To learn the outcome of a commit, or to free locks. Its attempts are short and outside the
    /// retry budget, since giving up would leave the caller not knowing, or others waiting.
    Settling,
}

impl RpcContext {
    /// For an RPC that serves all of `calls`.
    #[inline]
    pub fn of<'a>(calls: impl IntoIterator<Item = &'a Call>, deadline: Instant) -> Self {
        let mut spans = Vec::new();
        let meters = Meters::union(calls.into_iter().map(|call| {
            if !call.span.is_disabled() && spans.last() != Some(&call.span) {
                spans.push(call.span.clone());
            }
            &call.options.meters
        }));
        Self { deadline, meters, spans, purpose: RpcPurpose::Ordinary, sender: Sender::Caller }
    }

    /// The same, for RPCs that one of the client's own tasks sends.
    #[inline]
    pub fn in_task(self) -> Self {
        Self { sender: Sender::Task, ..self }
    }
}
