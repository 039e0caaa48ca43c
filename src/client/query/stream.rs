//! Streams a query's rows, one batch ahead of the reader.

use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures::stream::{BoxStream, Fuse, FusedStream};
use futures::{Stream, StreamExt};

use tokio_util::task::AbortOnDropHandle;

use super::Query;
use super::forms::QueryForm;
use super::reader::{FetchedRow, Reader};
use crate::client::Datastore;
use crate::error::{Error, ErrorKind, Result};
use crate::model::Entity;
use crate::query::Row;
use crate::query::plan::Select;
use crate::query::token::Position;
use crate::rpc::call::Call;
use crate::rpc::session::View;
use crate::tasks::check_runtime;

/// The most rows to ask for at once. The service usually stops at 300.
const BATCH: usize = 1000;
/// About the most bytes to ask for at once. A stream holds two batches.
pub(super) const BATCH_BYTES: usize = 32 << 20;
/// Keeps a loop that skips errors from spinning on a stream that cannot go on.
const REPEAT_ERROR_AFTER: Duration = Duration::from_millis(100);

/// All of a query's rows, in bounded memory; see [`Query::stream`].
#[must_use = "a stream does nothing until it is polled"]
pub struct QueryStream<R> {
    db: Datastore,
    constants: Vec<u8>,
    rows: std::vec::IntoIter<FetchedRow>,
    batches: Fuse<BoxStream<'static, Result<RowBatch>>>,
    row: PhantomData<fn() -> R>,
}

struct RowBatch {
    rows: Vec<FetchedRow>,
    /// Those of the plan that gave them.
    constants: Vec<u8>,
}

impl<T: Entity, R: Row<Entity = T>> Query<T, R> {
    /// All the rows. Outside a transaction, the next batch is fetched while one is read.
    ///
    /// It ends only after the last row. After a row that does not decode, and after a
    /// [transient](crate::Error::is_transient) error, it can be polled again and goes on where it
    /// was. After any other error it cannot go on, and every further poll returns that error.
    ///
    /// ```
    /// # use typed_datastore::{Datastore, Entity};
    /// # #[derive(Entity)] struct Task { points: i64 }
    /// # #[tokio::main] async fn main() -> typed_datastore::Result<()> {
    /// # let db = Datastore::in_memory();
    /// # db.create_all([Task { points: 1 }, Task { points: 2 }]).await?;
    /// let mut tasks = db.query::<Task>().stream();
    /// let mut points = 0;
    /// while let Some(task) = tasks.try_next().await? {
    ///     points += task.points;
    /// }
    /// assert_eq!(points, 3);
    /// # Ok(()) }
    /// ```
    pub fn stream(&self) -> QueryStream<R> {
        let select = R::select();
        let state = match self.runner(select.clone()) {
            Ok(_) => {
                let query = self.clone().returning();
                StreamState::Idle(Box::new(Feed::<T> {
                    query,
                    select,
                    reader: None,
                    span: tracing::Span::current(),
                }))
            }
            Err(error) => StreamState::Invalid(error),
        };
        let batches = futures::stream::unfold(state, StreamState::step).boxed();
        QueryStream {
            db: self.db.clone(),
            constants: Vec::new(),
            rows: Vec::new().into_iter(),
            batches: batches.fuse(),
            row: PhantomData,
        }
    }
}

struct Feed<T> {
    query: Query<T>,
    select: Select,
    /// `None` until the first batch has settled which form of the query is read.
    reader: Option<Reader>,
    /// Where the stream was made, so that a batch fetched ahead is traced there too.
    span: tracing::Span,
}

type Fetched<T> = (Box<Feed<T>>, Result<RowBatch>);

impl<T: Entity> Feed<T> {
    async fn fetch(mut self: Box<Self>) -> Fetched<T> {
        let call = self.span.in_scope(|| self.query.call("stream"));
        let rows = call.end_with_rows(self.next(&call).await, |batch| batch.rows.len());
        (self, rows)
    }

    async fn next(&mut self, call: &Call) -> Result<RowBatch> {
        let start = |form: QueryForm<'_>| {
            let reader = Reader::new(form.runner, form.plan, &Position::default());
            let mut reader = reader.within_bytes(BATCH_BYTES);
            async move { Ok((reader.next(BATCH, call).await?, reader)) }
        };
        let (rows, reader) = match &mut self.reader {
            Some(reader) => (reader.next(BATCH, call).await?, reader),
            none => {
                let (rows, reader) =
                    self.query.in_ready_form(self.select.clone(), call, start).await?;
                (rows, none.insert(reader))
            }
        };
        Ok(RowBatch { rows, constants: reader.constants().to_vec() })
    }
}

enum StreamState<T> {
    Idle(Box<Feed<T>>),
    /// The next batch is being fetched, by a task that stops with the stream.
    Ahead(AbortOnDropHandle<Fetched<T>>),
    /// The query cannot run, which the reader has yet to learn.
    Invalid(Error),
    /// It cannot go on, for a reason that the reader has been given.
    Failed(Error),
    Ended,
}

impl<T: Entity> StreamState<T> {
    async fn step(self) -> Option<(Result<RowBatch>, Self)> {
        let (feed, rows) = match self {
            Self::Ended => return None,
            Self::Invalid(error) => return Some(Self::fail(error)),
            Self::Failed(error) => {
                if check_runtime().is_ok() {
                    tokio::time::sleep(REPEAT_ERROR_AFTER).await;
                }
                return Some(Self::fail(error));
            }
            Self::Idle(feed) => feed.fetch().await,
            Self::Ahead(task) => match task.await {
                Ok(fetched) => fetched,
                Err(_) => return Some(Self::fail(Error::runtime_ended())),
            },
        };
        // A stream that was made outside a transaction can be polled inside one.
        if let Err(error) = feed.query.db.check_no_escape() {
            return Some(Self::fail(error));
        }
        let in_transaction = matches!(feed.query.db.options.view, View::Transaction(_));
        let next = match &rows {
            Ok(batch) if batch.rows.is_empty() => return None,
            Ok(_) if feed.reader.as_ref().is_some_and(Reader::is_done) => Self::Ended,
            // Reading ahead would lock rows that the transaction may never look at.
            Ok(_) if in_transaction => Self::Idle(feed),
            Ok(_) => {
                let task = AbortOnDropHandle::new(tokio::spawn(feed.fetch()));
                // Lets the request leave before a reader that never awaits takes the thread.
                tokio::task::yield_now().await;
                Self::Ahead(task)
            }
            // That has ended the transaction, so it will not pass however often this is polled.
            Err(error) if in_transaction && error.kind() == ErrorKind::Contention => {
                Self::Failed(error.clone().with_kind(ErrorKind::Closed))
            }
            Err(error) if error.is_transient() => Self::Idle(feed),
            Err(error) => Self::Failed(error.clone()),
        };
        Some((rows, next))
    }

    fn fail(error: Error) -> (Result<RowBatch>, Self) {
        (Err(error.clone()), Self::Failed(error))
    }
}

impl<R: Row> QueryStream<R> {
    /// The next row, or `None` at the end. Dropping the future loses no row.
    ///
    /// It fails as [`Query::page`] does. [`Query::stream`] says after which errors it can go on.
    pub async fn try_next(&mut self) -> Result<Option<R>> {
        self.next().await.transpose()
    }
}

impl<R: Row> Stream for QueryStream<R> {
    type Item = Result<R>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<R>>> {
        loop {
            if let Some(fetched) = self.rows.next() {
                // A row may have expired while it waited for a slow reader.
                if self.db.is_expired::<R::Entity>(&fetched.row.entity) {
                    continue;
                }
                return Poll::Ready(Some(fetched.decode(&self.constants, &self.db)));
            }
            match ready!(self.batches.poll_next_unpin(cx)) {
                Some(batch) => {
                    let RowBatch { rows, constants } = batch?;
                    self.rows = rows.into_iter();
                    self.constants = constants;
                }
                None => return Poll::Ready(None),
            }
        }
    }
}

impl<R: Row> FusedStream for QueryStream<R> {
    fn is_terminated(&self) -> bool {
        self.batches.is_terminated()
    }
}

impl<R> fmt::Debug for QueryStream<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QueryStream").finish_non_exhaustive()
    }
}
