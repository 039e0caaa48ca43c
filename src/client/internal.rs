//! What the layers above need, beyond the public calls, to add calls of their own.

use std::any::Any;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::Instant;
use tracing::Instrument;

pub(crate) use super::edit::is_lost_race;
use super::{Datastore, Writes};
use crate::error::Result;
pub(crate) use crate::rpc::failure::{outcome_unknown, timeout};
pub(crate) use crate::rpc::mutation::Condition;
use crate::rpc::retry::{Retries, after};

/// State that lasts as long as a client, one of each type.
#[derive(Default)]
pub(super) struct Locals(Mutex<Vec<Arc<dyn Any + Send + Sync>>>);

impl Datastore {
    /// The `S` that all handles of this client share.
    pub(crate) fn local<S: Any + Default + Send + Sync>(&self) -> Arc<S> {
        let mut locals = self.shared.locals.0.lock();
        locals.iter().find_map(|local| local.clone().downcast().ok()).unwrap_or_else(|| {
            let new = Arc::<S>::default();
            locals.push(new.clone());
            new
        })
    }

    /// Checks that this handle may write here and now, and returns the deadline for that.
    pub(crate) fn begin_write(&self) -> Result<Instant> {
        self.require_writable().map(|()| after(self.scope.timeout))
    }

    /// Runs `work` to its end, which `close` waits for.
    pub(crate) fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.shared.service.tasks.spawn(work);
    }

    /// The client's backoff, for a loop that must end by `deadline`.
    pub(crate) fn retries(&self, deadline: Instant) -> Retries<'_> {
        self.shared.service.retrier.start(deadline)
    }

    /// A handle for spawned work that `others` share. Their meters count it too, and `close` lets
    /// it finish.
    pub(crate) fn on_behalf_of<'a>(&self, others: impl Iterator<Item = &'a Self>) -> Self {
        self.with(|scope| {
            scope.accepted = true;
            others.for_each(|other| scope.meters.add_all(&other.scope.meters));
        })
    }

    /// Runs `work` in the span of a call.
    pub(crate) async fn traced<T>(
        &self,
        operation: &'static str,
        kind: &str,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let call = self.call(operation, kind);
        call.end(work.instrument(call.span.clone()).await)
    }
}

impl Writes {
    /// Refuses `what`, which was made from `db`, unless these writes go to the same namespace.
    pub(crate) fn require_partition_of(&self, db: &Datastore, what: &str) -> Result<()> {
        self.db.partition().require_same(db.partition(), what)
    }
}
