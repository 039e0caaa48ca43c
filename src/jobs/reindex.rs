//! Brings stored entities up to their model.

use super::context::{JobContext, is_worth_repeating};
use super::scan::Scanner;
use super::summary::RowOutcome;
use super::{Batch, Job, Scan, Summary};
use crate::client::Datastore;
use crate::error::{ErrorKind, Result};
use crate::model::{Entity, Stored};

/// How often an entity is read again after someone else has written it first.
const TRIES: usize = 10;

impl Datastore {
    /// A job that [repairs](Self::repair) every entity of a kind, after an `index`, a `default` or
    /// an `alias` was added to its model.
    ///
    /// It writes only entities that lack something, each under a version check, and keeps
    /// concurrent edits, undeclared properties and `updated` times. Those that do not decode or
    /// cannot be written are passed, and the job then ends as
    /// [`Incomplete`](ErrorKind::Incomplete). An unfinished run resumes by `name`, and after a
    /// finished one the job starts anew.
    pub fn reindex<T: Entity>(&self, name: &str) -> Job<Scan<'static>> {
        let name = name.to_owned();
        Job::new(&self.including_expired().exactly_once(), move |context| async move {
            let context = context.writable()?;
            let repair_all = |Batch { db, rows }| async move {
                Summary::gather(&db, rows.into_iter().map(|row| outcome_of::<T>(context, &db, row)))
                    .await
            };
            let query = context.db.query::<T>().fallible();
            Scanner::new(context, &name, "reindex", query).repeatable().run(repair_all).await
        })
    }
}

async fn outcome_of<T: Entity>(
    context: &JobContext,
    db: &Datastore,
    row: Result<Stored<T>>,
) -> Result<RowOutcome> {
    use ErrorKind::{Conflict, Decode, InvalidValue, Rejected};
    match repair(context, db, row).await {
        Ok(true) => Ok(RowOutcome::Changed),
        Ok(false) => Ok(RowOutcome::Unchanged),
        Err(error) if matches!(error.kind(), Decode | InvalidValue | Rejected | Conflict) => {
            Ok(RowOutcome::Failed(error))
        }
        Err(error) => Err(error),
    }
}

async fn repair<T: Entity>(
    context: &JobContext,
    db: &Datastore,
    row: Result<Stored<T>>,
) -> Result<bool> {
    let mut stored = row?;
    for _ in 1..TRIES {
        match db.repair(&mut stored).await {
            Err(error) if error.kind() == ErrorKind::Conflict || is_worth_repeating(&error) => {}
            repaired => return repaired,
        }
        let Some(newer) = context.with_retries(|| db.get(stored.key())).await? else {
            return Ok(false);
        };
        stored = newer;
    }
    db.repair(&mut stored).await
}
