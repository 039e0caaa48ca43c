//! What a job did.

use futures::FutureExt;
use futures::future::join_all;

use crate::client::Datastore;
use crate::error::{Error, ErrorKind, Result};
use crate::model::Kind;

/// How many errors a summary keeps.
const ERRORS: usize = 100;

/// What one task of a job did. The counts of a run that was resumed include what it did before.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Summary {
    /// Whether the task did nothing, because its run had finished before. The counts are then zero,
    /// except that `failed` is that of the whole run.
    pub already_finished: bool,
    /// The entities handled.
    pub rows: u64,
    /// Those of them that were handled before the run was resumed.
    pub resumed: u64,
    /// Those that the job wrote or deleted. What a scan's own handler writes is not counted.
    pub changed: u64,
    /// Those that it did not delete, because they changed meanwhile or have not expired.
    pub spared: u64,
    /// Those that it went past, because they do not decode or cannot be written.
    pub failed: u64,
    /// Why, for this run's first hundred of those. Each error has its [`key`](Error::key).
    pub errors: Vec<Error>,
    /// The key ranges, or the shards of an index, that were this task's.
    pub ranges: u64,
    /// For a load, the kinds that its dump holds, in order.
    pub kinds: Vec<Kind>,
}

/// What became of one entity.
pub(super) enum RowOutcome {
    Unchanged,
    Changed,
    Spared,
    Failed(Error),
}

impl Error {
    /// What the job did, if this is [`Incomplete`](ErrorKind::Incomplete).
    pub fn summary(&self) -> Option<&Summary> {
        self.detail()
    }
}

impl Summary {
    /// Makes an error of a summary with entities that failed.
    pub(super) fn require_complete(self) -> Result<Self> {
        if self.failed == 0 {
            return Ok(self);
        }
        let mut message = format!("the job went past {} entities that failed", self.failed);
        if let Some(first) = self.errors.first() {
            message = format!("{message}, such as {first}");
        } else if self.already_finished {
            message = format!("{message}: run it in a new execution to see which");
        }
        Err(Error::new(ErrorKind::Incomplete, message).with_detail(self))
    }
    pub(super) fn of(outcomes: impl IntoIterator<Item = RowOutcome>) -> Self {
        let mut summary = Self::default();
        for outcome in outcomes {
            summary.rows += 1;
            match outcome {
                RowOutcome::Unchanged => {}
                RowOutcome::Changed => summary.changed += 1,
                RowOutcome::Spared => summary.spared += 1,
                RowOutcome::Failed(error) => {
                    summary.failed += 1;
                    summary.errors.push(error);
                }
            }
        }
        summary
    }

    /// Handles a batch's entities together, so that their writes share commits.
    pub(super) fn gather<F: Future<Output = Result<RowOutcome>>>(
        db: &Datastore,
        outcomes: impl IntoIterator<Item = F>,
    ) -> impl Future<Output = Result<Self>> {
        let with_namespace = |error: Error| match db.namespace_name() {
            "" => error,
            name => error.context(format_args!("in the namespace {name:?}")),
        };
        join_all(outcomes).map(move |outcomes| {
            let summary =
                Self::of(outcomes.into_iter().collect::<Result<Vec<_>>>().map_err(with_namespace)?);
            Ok(Self { errors: summary.errors.into_iter().map(with_namespace).collect(), ..summary })
        })
    }

    pub(super) fn add(&mut self, other: Self) {
        self.rows = self.rows.saturating_add(other.rows);
        self.resumed = self.resumed.saturating_add(other.resumed);
        self.changed = self.changed.saturating_add(other.changed);
        self.spared = self.spared.saturating_add(other.spared);
        self.failed = self.failed.saturating_add(other.failed);
        self.ranges += other.ranges;
        self.errors.extend(other.errors);
        self.errors.truncate(ERRORS);
    }
}
