//! The one way to set up, watch and run a job.

use std::fmt;

use futures::future::BoxFuture;

use super::context::JobContext;
use super::{ProgressStream, Share, Summary};
use crate::client::Datastore;
use crate::error::Error;
use crate::traffic::Ramp;

/// A job that has not started. Awaiting it runs it, and dropping that future stops it.
///
/// ```
/// # use typed_datastore::{Datastore, Entity, Error, jobs::Share};
/// # #[derive(Entity)] struct Task {}
/// # #[tokio::main] async fn main() -> typed_datastore::Result<()> {
/// # let db = Datastore::in_memory();
/// # db.create(Task {}).await?;
/// let job = db.query::<Task>().scan("export", async |_batch| Ok::<_, Error>(()));
/// let job = job.share(Share::from_env()?);
///
/// let mut progress = job.progress();
/// tokio::spawn(async move {
///     while let Some(now) = progress.next().await {
///         println!("{} done, {:.0} a second", now.done, now.rate);
///     }
/// });
/// assert_eq!(job.await?.rows, 1);
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// Any job fails with [`Config`](crate::ErrorKind::Config) if a setting is out of range, and [as
/// any call can](crate::Datastore#errors). One that writes fails with
/// [`ReadOnly`](crate::ErrorKind::ReadOnly) on a read-only handle. One that has a name fails with
/// [`AlreadyRunning`](crate::ErrorKind::AlreadyRunning) while another worker runs it.
#[must_use = "a job does nothing until it is awaited"]
pub struct Job<W> {
    pub(super) context: JobContext,
    pub(super) work: W,
}

/// The work of a [`Job`] that reads stored entities, and ends with an `O` or an `E`.
pub struct Scan<'a, O = Summary, E = Error>(StartFn<'a, O, E>);

type StartFn<'a, O, E> = Box<dyn FnOnce(JobContext) -> BoxFuture<'a, Result<O, E>> + Send + 'a>;

impl<W> Job<W> {
    /// Paces the job with `ramp`, at one operation for each entity.
    ///
    /// By default, a job on the hosted service has a new ramp of its own, and others have none.
    pub fn ramp(mut self, ramp: Ramp) -> Self {
        self.context.ramp = Some(ramp);
        self
    }

    /// Lets the job go as fast as it can, which is safe only where nothing else needs the kind.
    pub fn without_ramp(mut self) -> Self {
        self.context.ramp = None;
        self
    }

    /// Makes this process one of several tasks that run the same job. It takes its share of the
    /// ramp, as a new ramp, and of the ranges. A bulk write has no ranges, so each task needs its own input.
    pub fn share(mut self, share: Share) -> Self {
        self.context.share = share;
        self
    }

    /// The most batches to work on at once, from 1 up; 16 by default. Each takes up to 8 MiB.
    pub fn parallel(mut self, batches: usize) -> Self {
        self.context.parallel = batches;
        self
    }

    /// The job's progress, to be read while it runs.
    pub fn progress(&self) -> ProgressStream {
        self.context.tracker.subscribe()
    }
}

impl<'a, O, E> Job<Scan<'a, O, E>> {
    pub(super) fn new<F>(db: &Datastore, work: impl FnOnce(JobContext) -> F + Send + 'a) -> Self
    where
        F: Future<Output = Result<O, E>> + Send + 'a,
    {
        Self {
            context: JobContext::new(db),
            work: Scan(Box::new(|context| Box::pin(work(context)))),
        }
    }

    /// Runs in every namespace, and not only in the handle's.
    ///
    /// Google's Firestore emulator cannot list namespaces, so there the job fails.
    pub fn all_namespaces(mut self) -> Self {
        self.context.all_namespaces = true;
        self
    }

    /// Runs in these namespaces, of which `""` is the default one.
    ///
    /// On a backend that cannot list namespaces, [`reindex`](Datastore::reindex) and
    /// [`drop_index`](Datastore::drop_index) take these to be all that there are.
    pub fn namespaces(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.context.listed_namespaces = Some(names.into_iter().map(Into::into).collect());
        self
    }

    /// The most entities in a batch, from 1 to 10,000; 200 by default.
    pub fn batch_size(mut self, entities: usize) -> Self {
        self.context.batch_size = entities;
        self
    }
}

impl<'a, O: 'a, E: From<Error> + 'a> IntoFuture for Job<Scan<'a, O, E>> {
    type Output = Result<O, E>;
    type IntoFuture = BoxFuture<'a, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        match self.context.started() {
            Ok(context) => (self.work.0)(context),
            Err(error) => Box::pin(async { Err(error.into()) }),
        }
    }
}

impl<W> fmt::Debug for Job<W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let JobContext { db, share, .. } = &self.context;
        f.debug_struct("Job").field("db", db).field("share", share).finish_non_exhaustive()
    }
}

impl<O, E> fmt::Debug for Scan<'_, O, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scan").finish_non_exhaustive()
    }
}
