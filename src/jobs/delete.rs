//! Deletes what a query finds.

use super::context::JobContext;
use super::scan::Scanner;
use super::summary::RowOutcome;
use super::{Batch, Job, Scan, Summary};
use crate::client::{Datastore, Query};
use crate::error::{Error, ErrorKind, Result};
use crate::model::{Entity, Key, Version};
use crate::query::Row;
use crate::query::plan::Select;
use crate::query::row::RawRow;

impl<T: Entity> Query<T> {
    /// A job that deletes every entity that matches, whether or not it decodes or has expired.
    ///
    /// Each is deleted at the version that matched, so one that is edited meanwhile is
    /// [`spared`](Summary::spared). It splits the query as a [`scan`](Self::scan) does. An unfinished
    /// run goes on by `name` with its counts, but reads from the start, so that it also deletes what
    /// was stored since it stopped. A limit and `distinct` are refused, since a resumed job would
    /// find other rows for them; so is a query over all kinds that has no ancestor.
    ///
    /// A `None` filter or an empty [`Filter::all`](crate::Filter::all) is refused too, so that an
    /// absent parameter does not widen the delete. To delete a whole kind, call no `filter`.
    ///
    /// ```
    /// # use typed_datastore::{Datastore, Entity};
    /// # #[derive(Entity)] struct Task { #[datastore(index)] done: bool }
    /// # #[tokio::main] async fn main() -> typed_datastore::Result<()> {
    /// # let db = Datastore::in_memory();
    /// # db.create_all([Task { done: true }, Task { done: false }]).await?;
    /// let done = db.query::<Task>().filter(Task::fields().done().eq(true));
    /// assert_eq!(done.delete("clear-done").await?.changed, 1);
    /// # Ok(()) }
    /// ```
    pub fn delete(&self, name: &str) -> Job<Scan<'static>> {
        let query = self.clone().returning::<VersionedKey<T>>();
        let name = name.to_owned();
        Job::new(&self.db().including_expired().exactly_once(), move |context| async move {
            let context = context.writable()?;
            require_deletable(&query)?;
            let delete_all = |Batch::<VersionedKey<T>> { db, rows }| async move {
                Summary::gather(&db, rows.into_iter().map(|row| row.delete(context, &db))).await
            };
            Scanner::new(context, &name, "delete", query).repeatable().run(delete_all).await
        })
    }
}

pub(super) fn require_deletable<T: Entity, R: Row<Entity = T>>(query: &Query<T, R>) -> Result<()> {
    let spec = query.spec();
    if spec.limit.is_some() || !spec.distinct.is_empty() {
        return Err(Error::invalid_query("a query with a limit or `distinct` cannot be deleted"));
    }
    if spec.has_blank_filter {
        return Err(Error::invalid_query(
            "a query that was given a `None` filter or an empty `Filter::all` cannot be \
             deleted: if you mean to delete more, leave that call out",
        ));
    }
    if spec.kind.is_empty() && spec.ancestor.is_none() {
        return Err(Error::invalid_query(
            "a query that is to be deleted needs a kind or an ancestor",
        ));
    }
    Ok(())
}

/// An entity as a query saw it, which need not decode.
pub(super) struct VersionedKey<T> {
    key: Key<T>,
    version: Version,
}

impl<T: Entity> VersionedKey<T> {
    /// Deletes the entity, unless it has changed since.
    pub async fn delete(self, context: &JobContext, db: &Datastore) -> Result<RowOutcome> {
        match context.with_retries(|| db.delete_if(&self.key, self.version)).await {
            Ok(()) => Ok(RowOutcome::Changed),
            Err(error) if error.kind() == ErrorKind::Conflict => Ok(RowOutcome::Spared),
            Err(error) => Err(error),
        }
    }
}

impl<T: Entity> Row for VersionedKey<T> {
    type Entity = T;

    fn select() -> Select {
        Select::CheckedEntities
    }

    fn decode(row: RawRow<'_>) -> Result<Self> {
        Ok(Self { version: row.revision.version, key: Key::decode(row)? })
    }
}
