//! Scans and deletes of what a migration's query finds.

use std::marker::PhantomData;

use super::backfill::is_about_data;
use super::found::{Found, Reads};
use super::mapping::{Side, has_one_kind};
use super::query::{KeyAndValue, mixed};
use super::{Mapping, Migration, MigrationQuery};
use crate::client::internal::Staged;
use crate::client::{Datastore, Query};
use crate::error::{Error, ErrorKind, Result};
use crate::jobs::context::JobContext;
use crate::jobs::delete::require_deletable;
use crate::jobs::scan::Scanner;
use crate::jobs::summary::RowOutcome;
use crate::jobs::{Batch, Job, Scan, Summary};
use crate::model::{Entity, Record, Stored};
use crate::query::Row;
use crate::query::plan::{Select, Spec};
use crate::query::row::RawRow;

impl<M: Mapping> MigrationQuery<M> {
    /// A job that gives every value and its new key to `handler`, as [`Query::scan`] does.
    ///
    /// It reads the side that has every entity. If moves begin while it reads the old one, it fails
    /// with [`Conflict`](ErrorKind::Conflict), and starts over on the new one when it is run again.
    pub fn scan<'a, H, F, E>(&self, name: &str, handler: H) -> Job<Scan<'a, Summary, E>>
    where
        H: FnOnce(Batch<KeyAndValue<M::New>>) -> F + Clone + Send + Sync + 'a,
        F: Future<Output = Result<(), E>> + Send + 'a,
        E: From<Error> + Send + 'a,
    {
        let this = self.clone();
        let name = name.to_owned();
        Job::new(&self.migration.db, move |context| async move {
            let migration = &this.migration;
            let side = this.side_for(&context).await?;
            let handle = |db, found: Vec<Stored<Record>>| {
                let rows = found.iter().map(|found| migration.row_on(side, found));
                let rows = rows.collect::<Result<Vec<_>>>();
                let handler = handler.clone();
                async move {
                    let rows = rows?;
                    let summary = Summary { rows: rows.len() as u64, ..Summary::default() };
                    if !rows.is_empty() {
                        handler(Batch { db, rows }).await?;
                    }
                    Ok::<_, E>(summary)
                }
            };
            this.run(&context, &name, Action::Scan, side, handle).await
        })
    }

    /// A job that deletes every entity that matches from both sides, as [`Query::delete`] does.
    ///
    /// It fails as [`scan`](Self::scan) does if moves begin meanwhile.
    pub fn delete(&self, name: &str) -> Job<Scan<'static>> {
        let this = self.clone();
        let name = name.to_owned();
        Job::new(&self.migration.db, move |context| async move {
            let context = context.writable()?;
            require_deletable(&this.old)?;
            require_deletable(&this.new)?;
            let Migration { db, name: migration_name, mapping, .. } = &this.migration;
            let writer =
                &Migration::new(&db.exactly_once(), migration_name.clone(), mapping.clone())?;
            let side = this.side_for(context).await?;
            let delete_all = |db, found: Vec<Stored<Record>>| async move {
                let deletes = found.into_iter().map(|it| writer.delete_matched(context, it));
                Summary::gather(&db, deletes).await
            };
            this.run(context, &name, Action::Delete, side, delete_all).await
        })
    }

    /// The side that has every entity.
    async fn side_for(&self, context: &JobContext) -> Result<Side> {
        let state = self.migration.state_for(context).await?;
        let is_cut = |spec: &Spec| spec.limit.is_some() || !spec.distinct.is_empty();
        let holds_both = has_one_kind::<M>() && !state.is_finished();
        if holds_both && (is_cut(self.old.spec()) || is_cut(self.new.spec())) {
            return Err(mixed("a limit or `distinct`"));
        }
        if state.moved { state.require_complete().map(|()| Side::New) } else { Ok(Side::Old) }
    }

    /// Gives `handle` what the query finds on one side.
    async fn run<E: From<Error>, F: Future<Output = Result<Summary, E>>>(
        &self,
        context: &JobContext,
        name: &str,
        action: Action,
        side: Side,
        handle: impl Fn(Datastore, Vec<Stored<Record>>) -> F + Sync,
    ) -> Result<Summary, E> {
        let migration = &self.migration;
        let handle = |db, mut found: Vec<Stored<Record>>| {
            // After the migration, a new key need not belong to the mapping's scheme.
            if side == Side::Old || !migration.is_finished() {
                found.retain(|found| migration.side_of(found.key()) == side);
            }
            handle(db, found)
        };
        if side == Side::New {
            return action.run(context, name, side, &self.new, handle).await;
        }
        let summary = action.run(context, name, side, &self.old, handle).await?;
        if context.with_retries(|| migration.state()).await?.moved {
            if !context.db.is_read_only() {
                context.with_retries(|| context.db.forget_job(name)).await?;
            }
            let message = "moves began while the job read the old side, so it may have missed \
                           entities: run it again";
            return Err(Error::new(ErrorKind::Conflict, message).into());
        }
        Ok(summary)
    }
}

#[derive(Clone, Copy)]
enum Action {
    Scan,
    Delete,
}

impl Action {
    async fn run<T: Entity, E: From<Error>, F: Future<Output = Result<Summary, E>>>(
        self,
        context: &JobContext,
        name: &str,
        side: Side,
        query: &Query<T>,
        handle: impl Fn(Datastore, Vec<Stored<Record>>) -> F + Sync,
    ) -> Result<Summary, E> {
        // Within one kind the two queries can be equal, and must not share checkpoints.
        let action = match (self, side) {
            (Self::Scan, Side::Old) => "scan old",
            (Self::Scan, Side::New) => "scan new",
            (Self::Delete, Side::Old) => "delete old",
            (Self::Delete, Side::New) => "delete new",
        };
        let scanner = Scanner::new(context, name, action, query.clone().returning::<Matched<T>>());
        let handle = |Batch::<Matched<T>> { db, rows }| {
            handle(db, rows.into_iter().map(|row| row.0).collect())
        };
        match self {
            Self::Scan => scanner.run(handle).await,
            Self::Delete => scanner.repeatable().run(handle).await,
        }
    }
}

impl<M: Mapping> Migration<M> {
    fn row_on(&self, side: Side, found: &Stored<Record>) -> Result<KeyAndValue<M::New>> {
        match side {
            Side::Old => self.row_of(&found.read_as()?),
            Side::New => found.read_as::<M::New>().map(|new| (new.key().clone(), new.into_inner())),
        }
    }

    /// Deletes the entity, unless it has been edited since it `matched`. A move is no edit, so the
    /// properties are compared and not the versions.
    async fn delete_matched(
        &self,
        context: &JobContext,
        matched: Stored<Record>,
    ) -> Result<RowOutcome> {
        let matched = &matched;
        let deleted = async {
            let key = &match self.side_of(matched.key()) {
                Side::Old => self.pair_of(matched.key())?.new,
                Side::New => matched.key().cast()?,
            };
            let stage = |route, found: Found| async move {
                match found.get(matched.key())? {
                    Some(found) if self.difference_of(matched, &found)?.is_none() => {
                        Ok((self.stage_delete(route, key, Some(&found))?, RowOutcome::Changed))
                    }
                    _ => Ok((Staged::default(), RowOutcome::Spared)),
                }
            };
            context.with_retries(|| self.write(key, Reads::BothSides, stage)).await
        };
        match deleted.await {
            Err(error) if is_about_data(&error) => Ok(RowOutcome::Failed(error)),
            outcome => outcome,
        }
    }
}

/// An entity as a query of `T` saw it, which need not decode.
struct Matched<T>(Stored<Record>, PhantomData<fn() -> T>);

impl<T: Entity> Row for Matched<T> {
    type Entity = T;

    fn select() -> Select {
        Select::Entities
    }

    fn decode(row: RawRow<'_>) -> Result<Self> {
        Ok(Self(<Stored<Record> as Row>::decode(row)?, PhantomData))
    }
}
