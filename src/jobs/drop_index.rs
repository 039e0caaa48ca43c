//! Removes from a kind the indexes and old names that a model no longer has.

use super::context::JobContext;
use super::markers::{Unwanted, clear_markers};
use super::scan::Scanner;
use super::summary::RowOutcome;
use super::{Batch, Job, Scan, Summary};
use crate::catalog::entry::{Catalog, Entry, State};
use crate::client::Datastore;
use crate::error::{Error, ErrorKind, Result};
use crate::model::description::Model;
use crate::model::upkeep::{Duties, IndexAction, StrayCompanions};
use crate::model::{Entity, Key};

impl Datastore {
    /// A job that removes the indexes on `property` which the model does not declare, in all
    /// namespaces. If `property` is the old name of a renamed field, it retires that name for good.
    ///
    /// It is the only step that rules out a rollback, so run it once no older code is left. It stops
    /// the queries on those indexes, waits, stops their writers, waits again, and then strips them
    /// from every entity. Each wait takes about eleven minutes on the hosted service. An unfinished
    /// run resumes.
    ///
    /// It fails with [`IndexNotReady`](ErrorKind::IndexNotReady), and changes nothing, until a
    /// [`reindex`](Self::reindex) has built what the model declares in their place.
    pub fn drop_index<T: Entity>(&self, property: &str) -> Job<Scan<'static>> {
        let property = property.to_owned();
        Job::new(&self.including_expired().exactly_once(), move |mut context| async move {
            context.writable()?;
            if !context.widen_to_kind().await? {
                return Err(Error::misuse(
                    "indexes belong to the kind in all namespaces: run `drop_index` on the root handle",
                ));
            }
            let context = &context;
            let dropped = retire::<T>(context, &property).await?;
            let duties = &stripping::<T>(context, &property, &dropped).await?;
            let strip_all = |Batch { db, rows }: Batch<Key<T>>| async move {
                Summary::gather(&db, rows.iter().map(|key| strip(context, &db, key, duties))).await
            };
            let name = format!("drop_index {} {property}", T::KIND);
            let query = context.db.query::<T>().keys();
            let scanner =
                Scanner::new(context, &name, "drop_index", query).repeatable().after(&dropped);
            let summary = scanner.run(strip_all).await?;
            let mut has_ended = scanner.failures_of_ended_run().await? == Some(0);
            for entry in dropped.iter().filter(|entry| entry.state == State::Stripping) {
                if let Some(unique) = Catalog::default().unique(entry, Model::of::<T>()) {
                    has_ended &=
                        clear_markers(context, T::KIND, &unique, Unwanted::All(&dropped)).await?;
                }
            }
            if has_ended {
                let forget = |catalog: &mut Catalog| {
                    catalog.forget(&dropped);
                    Ok(())
                };
                context.change_catalog(T::KIND, forget).await?;
            }
            Ok(summary)
        })
    }
}

/// Returns the entries that are dropped, once nobody reads or writes them.
async fn retire<T: Entity>(context: &JobContext, property: &str) -> Result<Vec<Entry>> {
    let model = Model::of::<T>();
    let catalogs = context.db.catalogs()?;
    let no_catalog = || {
        Error::new(
            ErrorKind::IndexNotReady,
            "the kind has no catalog: run `reindex` to its end first",
        )
    };
    let retired = context.change_catalog(T::KIND, |catalog| catalog.retire(model, property));
    let stored = retired.await?.ok_or_else(no_catalog)?;
    let retiring = stored.catalog.dropped(model, property);
    if retiring.iter().any(|entry| entry.state == State::Retiring) {
        context.with_retries(|| catalogs.wait_until_known(&stored)).await?;
    }
    let stop_writers = |catalog: &mut Catalog| {
        catalog.stop_writers(property, &retiring);
        Ok(())
    };
    let stored = context.change_catalog(T::KIND, stop_writers).await?.ok_or_else(no_catalog)?;
    let dropped = stored.catalog.dropped(model, property);
    if !dropped.is_empty() {
        context.with_retries(|| catalogs.wait_until_known(&stored)).await?;
    }
    Ok(dropped)
}

/// What takes the dropped entries off an entity, and any companions that no catalog has listed.
async fn stripping<T: Entity>(
    context: &JobContext,
    property: &str,
    dropped: &[Entry],
) -> Result<Duties> {
    let mirrors = context.with_retries(|| context.db.listed_duties(T::KIND)).await?.mirrors.clone();
    let mut indexes = Vec::new();
    for entry in dropped.iter().filter(|entry| entry.state == State::Stripping) {
        let unindex = entry.index_name().map(|_| IndexAction::Unindex);
        indexes.extend(
            entry.companion().map(IndexAction::Remove).or(unindex).map(|it| entry.duty(it)),
        );
    }
    let kept = Model::of::<T>().entries().iter().filter_map(Entry::index_name).collect();
    let strays = Some(StrayCompanions { field: property.to_owned(), kept });
    Ok(Duties { mirrors, indexes, strays, ..Duties::default() })
}

async fn strip<T: Entity>(
    context: &JobContext,
    db: &Datastore,
    key: &Key<T>,
    duties: &Duties,
) -> Result<RowOutcome> {
    match context.with_retries(|| db.apply_duties(&key.raw, duties)).await {
        Ok(true) => Ok(RowOutcome::Changed),
        Ok(false) => Ok(RowOutcome::Unchanged),
        Err(error) if matches!(error.kind(), ErrorKind::InvalidValue | ErrorKind::Rejected) => {
            Ok(RowOutcome::Failed(error))
        }
        Err(error) => Err(error),
    }
}
