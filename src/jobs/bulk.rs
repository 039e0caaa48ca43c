//! Writes a stream of any length.

use std::fmt;
use std::pin::Pin;
use std::task::{self, Poll};

use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::context::JobContext;
use super::handover::Handovers;
use super::sizer::BatchSizer;
use super::window::{DEFAULT_SIZE, ShuffleWindow};
use super::{Job, Summary};
use crate::client::Datastore;
use crate::client::internal::{BulkOperation, worst_failure};
use crate::error::{Error, Result};
use crate::model::{Entity, Key, Stored, Writable};

/// One write of a [bulk write](Datastore::bulk_write). A pair of a key and a value is a `Put`.
#[non_exhaustive]
pub enum Change<V: Writable> {
    /// Stores the value, as [`Datastore::put`] does.
    Put(Key<V::Entity>, V),
    /// Deletes the entity, if there is one.
    Delete(Key<V::Entity>),
    /// Stores the value, as [`Datastore::insert`] does. Only [`Datastore::bulk_insert`] makes these.
    #[non_exhaustive]
    Insert {
        /// The key, which must be free.
        key: Key<V::Entity>,
        /// The value.
        value: V::Entity,
    },
}

impl<V: Writable> Change<V> {
    /// Whether one write can depend on another to a different key, by taking its unique value.
    pub(super) const CAN_HAND_OVER: bool = !V::Entity::SCHEMA.uniques.is_empty();

    /// The entity's key.
    pub fn key(&self) -> &Key<V::Entity> {
        let (Self::Put(key, _) | Self::Insert { key, .. } | Self::Delete(key)) = self;
        key
    }

    fn sized(self, db: &Datastore) -> (Self, usize) {
        let size = db.size_of_write(self.operation());
        (self, size)
    }

    fn operation(&self) -> BulkOperation<'_, V> {
        match self {
            Self::Put(key, value) => BulkOperation::Put(key, value),
            Self::Insert { key, value } => BulkOperation::Insert(key, value),
            Self::Delete(key) => BulkOperation::Delete(key),
        }
    }
}

impl<V: Writable + fmt::Debug> fmt::Debug for Change<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Put(key, value) => f.debug_tuple("Put").field(key).field(value).finish(),
            Self::Delete(key) => f.debug_tuple("Delete").field(key).finish(),
            Self::Insert { key, .. } => {
                f.debug_struct("Insert").field("key", key).finish_non_exhaustive()
            }
        }
    }
}

impl<V: Writable> From<(Key<V::Entity>, V)> for Change<V> {
    fn from((key, value): (Key<V::Entity>, V)) -> Self {
        Self::Put(key, value)
    }
}

/// The work of a [`Job`] that writes `V`s; see [`Datastore::bulk_write`].
pub struct BulkWrite<'a, V: Writable> {
    changes: BoxStream<'a, Change<V>>,
    window: usize,
}

impl Datastore {
    /// A job that makes any number of puts and deletes, in bounded memory.
    ///
    /// They are shuffled within a [window](Job::window), so that sorted input is not written in
    /// sequence; those of one key keep their order, and a write can take a `unique` value that an
    /// earlier one gives up. Batches shrink when the service is slow, and each goes
    /// [`exactly_once`](Self::exactly_once).
    ///
    /// Awaiting the job stops it at the first write that fails. [`failures`](Job::failures) goes on,
    /// and hands each such write back.
    ///
    /// ```
    /// # use typed_datastore::{Datastore, Entity, Key};
    /// # #[derive(Entity)] struct Task { points: i64 }
    /// # #[tokio::main] async fn main() -> typed_datastore::Result<()> {
    /// # let db = Datastore::in_memory();
    /// let tasks = (0..1000).map(|points| (Key::random(), Task { points }));
    /// assert_eq!(db.bulk_write(tasks).await?.changed, 1000);
    /// # Ok(()) }
    /// ```
    pub fn bulk_write<'a, V: Writable>(
        &self,
        changes: impl IntoIterator<Item: Into<Change<V>>, IntoIter: Send + 'a>,
    ) -> Job<BulkWrite<'a, V>> {
        self.bulk_write_stream(futures::stream::iter(changes))
    }

    /// [`bulk_write`](Self::bulk_write) for a stream, which is read no faster than it is written.
    ///
    /// It fails as that does.
    pub fn bulk_write_stream<'a, V: Writable>(
        &self,
        changes: impl Stream<Item: Into<Change<V>>> + Send + 'a,
    ) -> Job<BulkWrite<'a, V>> {
        let work = BulkWrite { changes: changes.map(|it| it.into()).boxed(), window: DEFAULT_SIZE };
        Job { context: JobContext::new(&self.exactly_once()), work }
    }

    /// A [bulk write](Self::bulk_write) that never overwrites, so that it can load a `shared` kind
    /// too. A write whose key is taken fails with [`AlreadyExists`](crate::ErrorKind::AlreadyExists).
    ///
    /// ```
    /// # use typed_datastore::{Datastore, Entity, Key};
    /// # #[derive(Entity)] #[datastore(shared)] struct Task { #[datastore(index)] points: i64 }
    /// # #[tokio::main] async fn main() -> typed_datastore::Result<()> {
    /// # let db = Datastore::in_memory();
    /// let tasks = (0..1000).map(|points| (Key::random(), Task { points }));
    /// assert_eq!(db.bulk_insert(tasks).await?.changed, 1000);
    /// # Ok(()) }
    /// ```
    pub fn bulk_insert<'a, T: Entity>(
        &self,
        entities: impl IntoIterator<Item = (Key<T>, T), IntoIter: Send + 'a>,
    ) -> Job<BulkWrite<'a, Stored<T>>> {
        self.bulk_insert_stream(futures::stream::iter(entities))
    }

    /// [`bulk_insert`](Self::bulk_insert) for a stream, which is read no faster than it is written.
    ///
    /// It fails as that does.
    pub fn bulk_insert_stream<'a, T: Entity>(
        &self,
        entities: impl Stream<Item = (Key<T>, T)> + Send + 'a,
    ) -> Job<BulkWrite<'a, Stored<T>>> {
        self.bulk_write_stream(
            entities.map(|(key, value)| Change::<Stored<T>>::Insert { key, value }),
        )
    }
}

impl<'a, V: Writable + Send + Sync + 'a> Job<BulkWrite<'a, V>> {
    /// How many writes are held and shuffled together, from 1 up; 10,000 by default. A window also
    /// closes a second after its first write came, and at 32 MiB, or that much for each 10,000.
    pub fn window(mut self, writes: usize) -> Self {
        self.work.window = writes;
        self
    }

    /// Runs the job as a stream of the writes that failed. All the others have been stored once
    /// it ends.
    ///
    /// It fails at once with [`ReadOnly`](crate::ErrorKind::ReadOnly) on a read-only handle, and
    /// with [`Config`](crate::ErrorKind::Config) for a bad setting.
    pub fn failures(self) -> Result<Failures<'a, V>> {
        let runs = futures::stream::unfold(self.start()?, |(writer, mut input)| async move {
            let (_, failures) = writer.finish_or_fail(&mut input).await;
            (!failures.is_empty()).then(|| (futures::stream::iter(failures), (writer, input)))
        });
        Ok(Failures(runs.flatten().fuse().boxed()))
    }

    fn start(self) -> Result<(BulkWriter, Unwritten<'a, V>)> {
        let context = self.context.started()?;
        let BulkWrite { changes, window } = self.work;
        context.writable()?;
        if window == 0 {
            return Err(Error::config("a bulk write's `window` must be above zero"));
        }
        let (least, most) = changes.size_hint();
        context.tracker.expect((most == Some(least)).then_some(least as u64), 1);
        let db = context.db.clone();
        let sized = changes.map(move |change| change.sized(&db));
        let window = ShuffleWindow::new(sized.boxed(), window);
        Ok((BulkWriter::new(context), Unwritten::new(window)))
    }
}

impl<'a, V: Writable + Send + Sync + 'a> IntoFuture for Job<BulkWrite<'a, V>> {
    type Output = Result<Summary>;
    type IntoFuture = BoxFuture<'a, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let started = self.start();
        Box::pin(async {
            let (writer, mut input) = started?;
            let (stored, failures) = writer.finish_or_fail(&mut input).await;
            let errors = failures.iter().map(|failure| &failure.error);
            match worst_failure(
                errors,
                stored,
                format_args!("the bulk write stopped with {stored} stored"),
            ) {
                Some(error) => Err(error),
                None => Ok(Summary { rows: stored, changed: stored, ..Summary::default() }),
            }
        })
    }
}

pub(super) struct Unwritten<'a, V: Writable> {
    window: ShuffleWindow<'a, V>,
    handovers: Handovers<V>,
}

impl<'a, V: Writable> Unwritten<'a, V> {
    pub fn new(window: ShuffleWindow<'a, V>) -> Self {
        Self { window, handovers: Handovers::new() }
    }
}

pub(super) struct BulkWriter {
    pub context: JobContext,
    sizer: BatchSizer,
}

impl BulkWriter {
    pub fn new(context: JobContext) -> Self {
        Self { context, sizer: BatchSizer::new() }
    }

    /// For a job that has no other input.
    async fn finish_or_fail<V: Writable + Send + Sync>(
        &self,
        input: &mut Unwritten<'_, V>,
    ) -> (u64, Vec<Failure<V>>) {
        let (stored, failures) = self.write_until_failure(&self.context.db, input).await;
        if failures.is_empty() {
            self.context.tracker.finish();
        }
        (stored, failures)
    }

    /// Writes to the end of the input, or until a write fails. It returns how many were stored, and
    /// the failures.
    ///
    /// It finishes every batch that has started before it returns, so that nothing is in doubt
    /// while the user handles a failure.
    pub async fn write_until_failure<V: Writable + Send + Sync>(
        &self,
        db: &Datastore,
        input: &mut Unwritten<'_, V>,
    ) -> (u64, Vec<Failure<V>>) {
        let mut stored = 0;
        loop {
            let (count, failures) = self.write_available(db, input).await;
            stored += count;
            if !failures.is_empty() || !input.window.is_open() {
                return (stored, failures);
            }
            let freed = input.handovers.take_freed();
            if !freed.is_empty() {
                input.window.put_back(freed.into_iter().map(|change| change.sized(db)));
                continue;
            }
            input.window.close();
            let refused = input.handovers.take_refused();
            if !refused.is_empty() {
                self.context.tracker.advance(refused.len());
                return (stored, refused);
            }
        }
    }

    /// The same, but it also stops at the end of a window that is open.
    async fn write_available<V: Writable + Send + Sync>(
        &self,
        db: &Datastore,
        Unwritten { window, handovers }: &mut Unwritten<'_, V>,
    ) -> (u64, Vec<Failure<V>>) {
        let failed = &Notify::new();
        let batches = futures::stream::unfold(window, |window| async move {
            let batch = tokio::select! {
                biased;
                () = failed.notified() => None,
                batch = window.take(self.context.paced(self.sizer.size())) => batch,
            }?;
            self.context.admit(batch.len()).await;
            Some((self.write(db, batch), window))
        });
        // Batches are first polled in this order, which is then that of the client's queue.
        let mut batches = batches.buffer_unordered(self.context.parallel).boxed();
        let mut stored = 0;
        let mut failures = Vec::new();
        while let Some(results) = batches.next().await {
            let mut ended = 0;
            for outcome in results.filter_map(|(change, result)| handovers.note(change, result)) {
                ended += 1;
                match outcome {
                    Ok(()) => stored += 1,
                    Err(failure) => failures.push(failure),
                }
            }
            self.context.tracker.advance(ended);
            if !failures.is_empty() {
                failed.notify_one();
            }
        }
        (stored, failures)
    }

    async fn write<V: Writable>(
        &self,
        db: &Datastore,
        batch: Vec<Change<V>>,
    ) -> impl Iterator<Item = (Change<V>, Result<()>)> + use<V> {
        let start = Instant::now();
        let count = batch.len();
        let results = db.write_all(&batch, |it| &it.key().raw, Change::operation).await;
        self.sizer.note(count, start.elapsed());
        batch.into_iter().zip(results)
    }
}

/// A write that failed.
#[derive(Debug)]
#[non_exhaustive]
pub struct Failure<V: Writable> {
    /// The write.
    pub change: Change<V>,
    /// Why. It was not stored, unless this is [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown).
    pub error: Error,
}

/// A running bulk write, as a stream of its failures. Dropping it stops the job.
#[must_use = "nothing is written until the stream is read to its end"]
pub struct Failures<'a, V: Writable>(BoxStream<'a, Failure<V>>);

impl<V: Writable> Failures<'_, V> {
    /// The next write that failed, or `None` once all have been made.
    pub async fn next(&mut self) -> Option<Failure<V>> {
        self.0.next().await
    }
}

impl<V: Writable> Stream for Failures<'_, V> {
    type Item = Failure<V>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Option<Failure<V>>> {
        self.0.poll_next_unpin(cx)
    }
}

impl<V: Writable> fmt::Debug for Failures<'_, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Failures").finish_non_exhaustive()
    }
}

impl<V: Writable> fmt::Debug for BulkWrite<'_, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BulkWrite").field("window", &self.window).finish_non_exhaustive()
    }
}
