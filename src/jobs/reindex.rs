//! Brings a kind's catalog and its stored entities up to a model.

use std::collections::BTreeSet;

use parking_lot::Mutex;

use super::context::{JobContext, is_worth_repeating};
use super::markers::{Unwanted, clear_markers};
use super::scan::Scanner;
use super::summary::RowOutcome;
use super::{Batch, Job, Scan, Summary};
use crate::catalog::entry::{Catalog, Entry, State};
use crate::client::Datastore;
use crate::error::{Error, ErrorKind, Result};
use crate::model::description::Model;
use crate::model::unique::Unique;
use crate::model::upkeep::Duties;
use crate::model::{Entity, Key, Record, Stored};
use crate::wire::time::Micros;

/// How often an entity is read again after someone else has written it first.
const TRIES: usize = 10;

impl Datastore {
    /// A job that builds the indexes that a model declares and its kind lacks, and
    /// [repairs](Self::repair) every entity. Run it after any change to a model, and after an import.
    ///
    /// On a handle of the default namespace it covers all namespaces. It lists the new indexes in the
    /// kind's catalog, waits until every writer must know of them, which takes about eleven minutes
    /// on the hosted service, fills them, and marks them ready. On a tenant's handle it only repairs
    /// that tenant's entities.
    ///
    /// It writes only entities that lack something, each under a version check, and keeps
    /// concurrent edits, undeclared properties and `updated` times. Those that do not decode, keep a
    /// flaw or cannot be written are passed, and the job then ends as
    /// [`Incomplete`](ErrorKind::Incomplete). An index that cannot be computed for one of them does
    /// not become ready, nor does a `unique` one in which two have the same value. An unfinished run
    /// resumes by `name` and makes its indexes ready. If it had stood still for over a minute, it then
    /// reads again what it had passed before, since an import may have come between. After a finished
    /// run the job starts anew.
    pub fn reindex<T: Entity>(&self, name: &str) -> Job<Scan<'static>> {
        let name = name.to_owned();
        Job::new(&self.including_expired().exactly_once(), move |mut context| async move {
            context.writable()?;
            let covers_kind = context.widen_to_kind().await?;
            let context = &context;
            let entries = if covers_kind { announce::<T>(context).await? } else { Vec::new() };
            let reindexer = &Reindexer::new::<T>(context).await?;
            let repair_all = |Batch { db, rows }| async move {
                Summary::gather(
                    &db,
                    rows.into_iter().map(|row| reindexer.outcome_of::<T>(&db, row)),
                )
                .await
            };
            let query = context.db.query::<T>().fallible();
            let scanner =
                Scanner::new(context, &name, "reindex", query).repeatable().after(&entries);
            let scanned = scanner.run(repair_all).await;
            if !entries.is_empty()
                && let Some(failed) = scanner.failures_of_ended_run().await?
            {
                let filled = reindexer.unblocked(entries, failed);
                let complete = |catalog: &mut Catalog| {
                    catalog.complete(Model::of::<T>(), &filled);
                    Ok(())
                };
                context.change_catalog(T::KIND, complete).await?;
            }
            let summary = scanner.catch_up(scanned?, repair_all).await?;
            for (_, unique) in &reindexer.uniques {
                clear_markers(context, T::KIND, unique, Unwanted::Stale).await?;
            }
            Ok(summary)
        })
    }
}

/// Lists the model's indexes, and returns their entries once every writer keeps them.
async fn announce<T: Entity>(context: &JobContext) -> Result<Vec<Entry>> {
    let model = Model::of::<T>();
    let catalogs = context.db.catalogs()?;
    if !Catalog::is_for(T::KIND) {
        return Ok(Vec::new());
    }
    let adopt = || model.owns_kind().then(|| Catalog::for_adoption(model));
    let edit = |catalog: &mut Catalog| catalog.outdate(model);
    let outdate = || catalogs.change(T::KIND, &adopt, &edit);
    let Some(stored) = context.with_retries(outdate).await? else { return Ok(Vec::new()) };
    let mut outdated = stored.catalog.entries.clone();
    outdated.retain(|entry| entry.state == State::Outdated);
    if !outdated.is_empty() {
        context.with_retries(|| catalogs.wait_until_known(&stored)).await?;
    }
    let announced = context.change_catalog(T::KIND, |catalog| catalog.announce(model, &outdated));
    let Some(stored) = announced.await? else { return Ok(Vec::new()) };
    if stored.catalog.has_news_for(model) {
        context.with_retries(|| catalogs.wait_until_known(&stored)).await?;
    }
    Ok(model.entries().iter().filter_map(|own| stored.catalog.find(own)).cloned().collect())
}

/// Passes on an error that should stop the job, as it is not one entity's fault.
fn require_about_row(error: &Error) -> Result<()> {
    use ErrorKind::{AlreadyExists, Conflict, Decode, InvalidValue, Rejected};
    match error.kind() {
        AlreadyExists | Conflict | Decode | InvalidValue | Rejected => Ok(()),
        _ => Err(error.clone()),
    }
}

struct Reindexer<'a> {
    context: &'a JobContext,
    /// Each of the model's entries, with the duty to keep it alone.
    checks: Vec<(Entry, Duties)>,
    /// The model's unique indexes, each with the position of its check.
    uniques: Vec<(usize, Unique)>,
    failures: Mutex<Failures>,
}

#[derive(Default)]
struct Failures {
    rows: u64,
    /// The positions of the checks that some entity has failed.
    blocked: BTreeSet<usize>,
}

impl<'a> Reindexer<'a> {
    async fn new<T: Entity>(context: &'a JobContext) -> Result<Self> {
        let with_duties = |entry: Entry| {
            let indexes = Vec::from_iter(entry.upkeep().map(|action| entry.duty(action)));
            (entry, Duties { indexes, ..Duties::default() })
        };
        let checks: Vec<_> = Model::of::<T>().entries().into_iter().map(with_duties).collect();
        let uniques =
            context.with_retries(|| context.db.declared_uniques(Model::of::<T>())).await?;
        let positions = (0..checks.len()).filter(|&at| checks[at].0.is_unique());
        let uniques = positions.zip(uniques).collect();
        Ok(Self { context, checks, uniques, failures: Mutex::default() })
    }

    async fn outcome_of<T: Entity>(
        &self,
        db: &Datastore,
        row: Result<Stored<T>>,
    ) -> Result<RowOutcome> {
        let key = row.as_ref().map_or_else(|it| it.key().cloned(), |it| Some(it.key().untyped()));
        let seen = row.as_ref().ok().map(|stored| stored.origin.entity.clone());
        let mut blocked = Vec::new();
        let mut changed = self.repair(db, row).await;
        if let Err(error) = &changed {
            require_about_row(error)?;
            let salvaged = match &key {
                Some(key) => self.salvage::<T>(db, key).await.ok(),
                None => None,
            };
            blocked = salvaged.unwrap_or_else(|| (0..self.checks.len()).collect());
            // The value that the model would give it, such as a default, is another entity's.
            let is_taken =
                |it: &Unique| error.is_taken_value() && error.property() == Some(&it.property);
            blocked.extend(self.uniques.iter().filter(|(_, it)| is_taken(it)).map(|(at, _)| at));
        }
        for (position, unique) in &self.uniques {
            let Some(key) = &key else { break };
            let mark = || db.repair_marker(&key.raw, seen.as_deref(), unique, Model::of::<T>());
            let marked = self.context.with_retries(mark).await;
            if let Err(error) = &marked {
                require_about_row(error)?;
                blocked.push(*position);
            }
            changed = changed.and_then(|changed| Ok(marked? || changed));
        }
        Ok(match changed {
            Ok(true) => RowOutcome::Changed,
            Ok(false) => RowOutcome::Unchanged,
            Err(error) => {
                let mut failures = self.failures.lock();
                failures.rows += 1;
                failures.blocked.extend(blocked);
                RowOutcome::Failed(match error.owner_of_value().cloned() {
                    Some(owner) => error.context(format_args!("a duplicate of {owner:?}")),
                    None => error,
                })
            }
        })
    }

    async fn repair<T: Entity>(&self, db: &Datastore, row: Result<Stored<T>>) -> Result<bool> {
        let mut stored = row?;
        let mut tries = 1;
        let changed = loop {
            match db.repair(&mut stored).await {
                Err(error)
                    if tries < TRIES
                        && (error.kind() == ErrorKind::Conflict || is_worth_repeating(&error)) =>
                {
                    tries += 1
                }
                repaired => break repaired?,
            }
            let Some(newer) = self.context.with_retries(|| db.get(stored.key())).await? else {
                return Ok(false);
            };
            stored = newer;
        };
        stored.require_repaired(Micros::of(db.clock().now()))?;
        Ok(changed)
    }

    /// Gives an entity that cannot be repaired as a whole the indexes that can be computed for it, and
    /// returns the positions of the others.
    async fn salvage<T: Entity>(&self, db: &Datastore, key: &Key<Record>) -> Result<Vec<usize>> {
        let listed = db.listed_duties(T::KIND).await?;
        let own = self.checks.iter().flat_map(|(_, duties)| &duties.indexes).cloned();
        let duties =
            Duties { mirrors: listed.mirrors.clone(), indexes: own.collect(), ..Duties::default() };
        // Without a catalog nothing waits for this, and the entity is better left as it is.
        if !listed.is_empty() {
            self.context.with_retries(|| db.apply_duties(&key.raw, &duties)).await?;
        }
        let Some(stored) = self.context.with_retries(|| db.get(key)).await? else {
            return Ok(Vec::new());
        };
        let is_blocked = |duties| {
            !matches!(db.with_duties(&key.raw, duties, &stored.origin.entity, None), Ok(None))
        };
        Ok((0..self.checks.len()).filter(|&at| is_blocked(&self.checks[at].1)).collect())
    }

    /// Those of `entries` that every entity has, given that the whole run has `failed` so many.
    fn unblocked(&self, mut entries: Vec<Entry>, failed: u64) -> Vec<Entry> {
        let failures = self.failures.lock();
        // Of the failures of another task, or before a restart, it is not known what they block.
        let is_blocked = |entry: &Entry| {
            failed > failures.rows
                || failures.blocked.iter().any(|&at| self.checks[at].0.is_same_index(entry))
        };
        entries.retain(|entry| !is_blocked(entry));
        entries
    }
}
