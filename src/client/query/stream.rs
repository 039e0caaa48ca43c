//! Streams a query's rows, one batch ahead of the reader.

use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures::stream::{BoxStream, Fuse, FusedStream};
use futures::{Stream, StreamExt};

use super::Query;
use super::merge::Hit;
use super::reader::{Reader, decode};
use crate::client::Datastore;
use crate::error::{ErrorKind, Result};
use crate::model::Entity;
use crate::query::Row;
use crate::query::token::Position;
use crate::rpc::session::View;
use crate::tasks::{Spawned, Tasks};

/// The most rows to ask for at once. The service usually stops at 300.
const BATCH: usize = 1000;

/// All of a query's rows, in bounded memory; see [`Query::stream`].
#[must_use = "a stream does nothing until it is polled"]
pub struct QueryStream<R> {
    db: Datastore,
    constants: Vec<u8>,
    hits: std::vec::IntoIter<Hit>,
    batches: Fuse<BoxStream<'static, Result<Vec<Hit>>>>,
    row: PhantomData<fn() -> R>,
}

impl<T: Entity, R: Row<Entity = T>> Query<T, R> {
    /// All the rows. Outside a transaction, the next batch is fetched while one is read.
    ///
    /// After a row that does not decode, and after an outage that outlasted the retries, the stream
    /// can be polled again and goes on where it was. Any other error ends it.
    ///
    /// ```
    /// # use typed_datastore::{Datastore, Entity};
    /// # #[derive(Entity)] struct Task { points: i64 }
    /// # #[tokio::main] async fn main() -> typed_datastore::Result<()> {
    /// # let db = Datastore::in_memory();
    /// # db.create_all([Task { points: 1 }, Task { points: 2 }]).await?;
    /// let (mut tasks, mut points) = (db.query::<Task>().stream(), 0);
    /// while let Some(task) = tasks.try_next().await? {
    ///     points += task.points;
    /// }
    /// assert_eq!(points, 3);
    /// # Ok(()) }
    /// ```
    pub fn stream(&self) -> QueryStream<R> {
        let reader =
            self.runner(R::select()).and_then(|it| Reader::new::<T>(it, &Position::default()));
        let constants = reader.as_ref().map_or(Vec::new(), |reader| reader.constants().to_vec());
        let batches = match reader {
            Ok(reader) => {
                let feed =
                    Feed { reader, kind: self.spec.kind.clone(), span: tracing::Span::current() };
                futures::stream::unfold(State::Idle(Box::new(feed)), State::step).boxed()
            }
            Err(error) => futures::stream::iter([Err(error)]).boxed(),
        };
        QueryStream {
            db: self.db.clone(),
            constants,
            hits: Vec::new().into_iter(),
            batches: batches.fuse(),
            row: PhantomData,
        }
    }
}

struct Feed {
    reader: Reader,
    kind: String,
    /// Where the stream was made, so that a batch fetched ahead is traced there too.
    span: tracing::Span,
}

type Fetched = (Box<Feed>, Result<Vec<Hit>>);

impl Feed {
    async fn fetch(mut self: Box<Self>) -> Fetched {
        let call = self.span.in_scope(|| self.reader.db().call("stream", &self.kind));
        let hits = call.end(self.reader.next(BATCH, &call).await);
        (self, hits)
    }
}

enum State {
    Idle(Box<Feed>),
    Ahead(Prefetch),
    Ended,
}

/// Stops with its stream.
struct Prefetch(Spawned<Fetched>);

impl Drop for Prefetch {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl State {
    async fn step(self) -> Option<(Result<Vec<Hit>>, Self)> {
        let (feed, hits) = match self {
            Self::Ended => return None,
            Self::Idle(feed) => feed.fetch().await,
            Self::Ahead(mut prefetch) => match prefetch.0.join().await {
                Ok(fetched) => fetched,
                Err(error) => return Some((Err(error), Self::Ended)),
            },
        };
        let next = match &hits {
            Ok(hits) if hits.is_empty() => return None,
            Ok(_) if feed.reader.is_done() => Self::Ended,
            // Reading ahead would lock rows that the transaction may never look at.
            Ok(_) if matches!(feed.reader.db().scope.view, View::Transaction(_)) => {
                Self::Idle(feed)
            }
            Ok(_) => {
                let prefetch = Prefetch(Tasks::default().spawn(feed.fetch()));
                // Lets the request leave before a reader that never awaits takes the thread.
                tokio::task::yield_now().await;
                Self::Ahead(prefetch)
            }
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::Timeout | ErrorKind::Unavailable | ErrorKind::Internal
                ) =>
            {
                Self::Idle(feed)
            }
            Err(_) => Self::Ended,
        };
        Some((hits, next))
    }
}

impl<R: Row> QueryStream<R> {
    /// The next row, or `None` at the end. Dropping the future loses no row.
    pub async fn try_next(&mut self) -> Result<Option<R>> {
        self.next().await.transpose()
    }
}

impl<R: Row> Stream for QueryStream<R> {
    type Item = Result<R>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<R>>> {
        loop {
            if let Some(hit) = self.hits.next() {
                // A row may have expired while it waited for a slow reader.
                if self.db.hides::<R::Entity>(&hit.row.entity) {
                    continue;
                }
                return Poll::Ready(Some(decode(&hit, &self.constants, &self.db)));
            }
            match ready!(self.batches.poll_next_unpin(cx)) {
                Some(hits) => self.hits = hits?.into_iter(),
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
