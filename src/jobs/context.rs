//! What every running job has: its settings, its pace and its progress.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryStreamExt};

use super::progress::Tracker;
use super::{Share, Summary};
use crate::catalog::entry::Catalog;
use crate::catalog::view::StoredCatalog;
use crate::client::Datastore;
use crate::error::{Error, ErrorKind, Result};
use crate::tasks::check_runtime;
use crate::traffic::Ramp;

/// How often a step is tried. Each try is a call that retries for its own timeout.
const TRIES: u32 = 5;
/// Below this, checkpoints and receipts would be much of a job's cost.
const SMALL_BATCH: usize = 20;

pub(super) struct JobContext {
    pub db: Datastore,
    pub ramp: Option<Ramp>,
    pub share: Share,
    pub parallel: usize,
    pub batch_size: usize,
    pub all_namespaces: bool,
    pub listed_namespaces: Option<Vec<String>>,
    pub tracker: Tracker,
    /// The client's count of push-backs, as of the last one that was passed on to the ramp.
    push_backs: AtomicU64,
}

impl JobContext {
    pub fn new(db: &Datastore) -> Self {
        Self {
            db: db.clone(),
            ramp: db.is_hosted().then(Ramp::new),
            share: Share::WHOLE,
            parallel: 16,
            batch_size: 200,
            all_namespaces: false,
            listed_namespaces: None,
            tracker: Tracker::default(),
            push_backs: AtomicU64::new(0),
        }
    }

    /// Checks the settings, and cuts the ramp down to this task's share.
    pub fn started(mut self) -> Result<Self> {
        if self.parallel == 0 {
            return Err(Error::config("a job's `parallel` must be above zero"));
        }
        if !(1..=10_000).contains(&self.batch_size) {
            return Err(Error::config("a job's `batch_size` must be from 1 to 10,000"));
        }
        if let Some(ramp) = &mut self.ramp
            && self.share.count() > 1
        {
            *ramp = ramp.split(self.share.index() as usize, self.share.count() as usize)?;
        }
        self.push_backs = self.db.push_backs().into();
        self.tracker.advance(0);
        Ok(self)
    }

    /// For a job that must write, so that it fails before it has read anything.
    pub fn writable(&self) -> Result<&Self> {
        if self.db.is_read_only() {
            return Err(Error::new(
                ErrorKind::ReadOnly,
                "this job writes, but its handle is read-only",
            ));
        }
        Ok(self)
    }

    /// Makes a job on the root handle cover every namespace. It returns whether the job covers them.
    pub async fn widen_to_kind(&mut self) -> Result<bool> {
        if !self.db.namespace_name().is_empty() {
            return Ok(self.all_namespaces && self.listed_namespaces.is_none());
        }
        self.db = self.db.root();
        let can_list = !self.db.is_emulator() || self.db.namespaces().first().await.is_ok();
        self.all_namespaces |= can_list;
        Ok(self.listed_namespaces.is_none() || !can_list)
    }

    /// Edits the kind's catalog, if it has one.
    pub async fn change_catalog(
        &self,
        kind: &str,
        edit: impl Fn(&mut Catalog) -> Result<()> + Sync,
    ) -> Result<Option<Arc<StoredCatalog>>> {
        let catalogs = self.db.catalogs()?;
        with_retries(|| catalogs.change(kind, &|| None, &edit)).await
    }

    pub fn next_batch_size(&self) -> usize {
        self.paced(self.batch_size)
    }

    /// Cuts a batch down to about a second of the ramp, so that the traffic is even and no row
    /// grows stale while it waits.
    pub fn paced(&self, size: usize) -> usize {
        self.ramp.as_ref().map_or(size, |ramp| size.min((ramp.rate() as usize).max(SMALL_BATCH)))
    }

    /// Waits until the ramp lets this task handle so many entities.
    pub async fn admit(&self, entities: usize) {
        // With no runtime there is no timer, and the calls that follow say so.
        let Some(ramp) = self.ramp.as_ref().filter(|_| check_runtime().is_ok()) else { return };
        let push_backs = self.db.push_backs();
        if self.push_backs.fetch_max(push_backs, Relaxed) < push_backs {
            ramp.push_back();
        }
        ramp.acquire(entities).await;
    }

    pub async fn with_retries<T, F>(&self, step: impl FnMut() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        with_retries(step).await
    }

    /// Finds the parts of the work in each of the job's namespaces, and runs them side by side.
    pub async fn run_parts<P, E, Found, Ran>(
        &self,
        find: impl FnMut(Datastore) -> Found,
        run: impl FnMut(P) -> Ran,
    ) -> Result<Summary, E>
    where
        E: From<Error>,
        Found: Future<Output = Result<Vec<P>>>,
        Ran: Future<Output = Result<Summary, E>>,
    {
        let parts = self.namespaces().map_ok(find).try_buffer_unordered(self.parallel);
        let parts = parts.map_ok(ok_stream).try_flatten().map_err(E::from);
        let mut summaries = std::pin::pin!(parts.map_ok(run).try_buffer_unordered(self.parallel));
        let mut all = Summary::default();
        while let Some(summary) = summaries.try_next().await? {
            all.add(Summary { ranges: summary.ranges.max(1), ..summary });
        }
        self.tracker.finish();
        Ok(all)
    }

    pub fn namespaces(&self) -> BoxStream<'_, Result<Datastore>> {
        if let Some(names) = &self.listed_namespaces {
            return futures::stream::iter(Vec::from_iter(
                names.iter().map(|name| self.db.listed_namespace(name)),
            ))
            .boxed();
        }
        if !self.all_namespaces {
            return ok_stream(vec![self.db.clone()]).boxed();
        }
        let pages = futures::stream::try_unfold(Some(None), move |next| async move {
            let Some(token) = next else { return Ok(None) };
            let all = self.db.namespaces();
            let page = self.with_retries(|| all.page(300, token.as_ref())).await;
            let page = page.map_err(|error| error.context("cannot list the namespaces"))?;
            let handles = page.items.iter().filter_map(|name| self.enter(name));
            Ok::<_, Error>(Some((ok_stream(handles.collect()), page.next.map(Some))))
        });
        pages.try_flatten().boxed()
    }

    /// `None` for a namespace that no call can use: the service's own, and the default one for a
    /// client that requires another.
    fn enter(&self, namespace: &str) -> Option<Datastore> {
        self.db.listed_namespace(namespace).ok()
    }
}

/// Runs a step that is safe to repeat. It retries for long enough to outlast an outage of some
/// minutes.
pub(super) async fn with_retries<T, F>(mut step: impl FnMut() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let mut failures = 0;
    loop {
        match step().await {
            Err(error) => pause_after(error, &mut failures).await?,
            result => return result,
        }
    }
}

/// Returns the error, unless the step is to be tried again.
pub(super) async fn pause_after(error: Error, failures: &mut u32) -> Result<()> {
    *failures += 1;
    if *failures == TRIES || !is_worth_repeating(&error) {
        return Err(error);
    }
    tokio::time::sleep(Duration::from_millis(100 << *failures)).await;
    Ok(())
}

/// Whether a step that is safe to repeat may succeed if it is.
pub(super) fn is_worth_repeating(error: &Error) -> bool {
    error.is_transient() || error.kind() == ErrorKind::OutcomeUnknown
}

fn ok_stream<T>(items: Vec<T>) -> impl Stream<Item = Result<T>> {
    futures::stream::iter(items).map(Ok)
}
