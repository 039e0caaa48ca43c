//! What the layers above need, beyond the public calls, to add calls of their own.

use tracing::Instrument;

use super::{Datastore, Writes};
use crate::error::Result;

impl Datastore {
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
