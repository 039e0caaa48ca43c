//! The partitioned scan, on which most jobs are built.

use std::time::{Duration, SystemTime};

use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::checkpoint::{Checkpoint, JobPlan, VersionedState, delete_checkpoints, is_finished};
use super::context::JobContext;
use super::run::{EarlierProgress, Rerun, Run, RunRecord, Runner, name_is_taken};
use super::{Job, Scan, Summary, split};
use crate::catalog::entry::{Entry, State};
use crate::client::{Datastore, Query};
use crate::error::{Error, Result};
use crate::model::Entity;
use crate::model::entity::FieldInfo;
use crate::query::{PageToken, Row};
use crate::wire::hash;

const MAX_NAME: usize = 500;
/// A run that goes on this soon counts as never stopped. So one that is killed again and again ends.
const PROMPT_RESTART: Duration = Duration::from_secs(60);

/// Neighbouring rows of a scan, which its handler gets together.
#[derive(Debug)]
#[non_exhaustive]
pub struct Batch<R> {
    /// A handle on the rows' namespace.
    pub db: Datastore,
    /// At least one row.
    pub rows: Vec<R>,
}

impl<T: Entity, R: Row<Entity = T>> Query<T, R> {
    /// A job that gives every row to `handler`, in batches from many key ranges at once.
    ///
    /// After each batch a checkpoint is stored under `name`. So a job that was stopped, or whose
    /// handler failed, resumes when it is run again, and handles at least once every entity that
    /// matched throughout. One that has finished does nothing and
    /// [says so](Summary::already_finished), until it is
    /// [forgotten](Datastore::forget_job). A read-only handle keeps no checkpoints.
    ///
    /// A query with an order, a limit, a projection or an inequality cannot be split by key, and is
    /// read as one range. An entity whose sort value moves behind the scan meanwhile is then missed.
    ///
    /// The handler is cloned for each batch, so it cannot capture `&mut`, and what it moves must be
    /// `Clone`.
    ///
    /// ```
    /// # use typed_datastore::{Datastore, Entity};
    /// # #[derive(Entity)] struct Task { points: i64 }
    /// # #[tokio::main] async fn main() -> typed_datastore::Result<()> {
    /// # let db = Datastore::in_memory();
    /// # db.create(Task { points: 500 }).await?;
    /// let job = db.query::<Task>().keys().scan("cap-points", async |batch| {
    ///     batch.db.update_all(&batch.rows, |task| task.points = task.points.min(100)).await?;
    ///     Ok::<_, typed_datastore::Error>(())
    /// });
    /// assert_eq!(job.await?.rows, 1);
    /// # Ok(()) }
    /// ```
    pub fn scan<'a, H, F, E>(&self, name: &str, handler: H) -> Job<Scan<'a, Summary, E>>
    where
        H: FnOnce(Batch<R>) -> F + Clone + Send + Sync + 'a,
        F: Future<Output = Result<(), E>> + Send + 'a,
        E: From<Error> + Send + 'a,
    {
        let query = self.clone();
        let name = name.to_owned();
        Job::new(self.db(), move |context| async move {
            let handle = |batch: Batch<R>| {
                let rows = batch.rows.len() as u64;
                let handled = handler.clone()(batch);
                async move { handled.await.map(|()| Summary { rows, ..Summary::default() }) }
            };
            Scanner::new(&context, &name, "scan", query).run(handle).await
        })
    }
}

/// One task's run of a scan.
pub(super) struct Scanner<'a, T, R> {
    pub context: &'a JobContext,
    pub name: &'a str,
    /// What is done with the rows. Together with the query, it identifies the job's work.
    pub action: &'static str,
    pub query: Query<T, R>,
    /// The most rows to read in each namespace, which its ranges share equally.
    pub sample: Option<u64>,
    pub rerun: Rerun,
    /// The catalog's entries that it serves. What was scanned before they were listed does not count.
    pub entries: String,
    pub resumption: Resumption,
    pub started: Instant,
    pub resumed: Mutex<Resumed<T, R>>,
}

/// What a task has taken over from an earlier call.
pub(super) struct Resumed<T, R> {
    /// Those that it does not read from their start.
    ranges: Vec<Query<T, R>>,
    /// The service's time of the last checkpoint.
    stopped: Option<SystemTime>,
}

impl<T, R> Default for Resumed<T, R> {
    fn default() -> Self {
        Self { ranges: Vec::new(), stopped: None }
    }
}

/// Where a range goes on that an earlier call has begun.
#[derive(Clone, Copy)]
pub(super) enum Resumption {
    AtCheckpoint,
    /// The same, unless rows have failed there. They may have been mended, and their errors are lost.
    UnlessFailed,
    /// What is handled ceases to match, so all that lies behind the checkpoint is still to do.
    AtStart,
}

impl Resumption {
    fn go_on_from(self, stored: Checkpoint) -> Checkpoint {
        let rows = match self {
            Self::AtCheckpoint => return stored,
            Self::UnlessFailed if stored.failed == 0 => return stored,
            Self::UnlessFailed => 0,
            Self::AtStart => stored.changed,
        };
        Checkpoint { job: stored.job, rows, changed: stored.changed, ..Checkpoint::default() }
    }
}

struct ScanRange<T, R> {
    query: Query<T, R>,
    checkpoint: VersionedState<Checkpoint>,
    is_counted: bool,
}

impl<'a, T: Entity, R: Row<Entity = T>> Scanner<'a, T, R> {
    pub fn new(
        context: &'a JobContext,
        name: &'a str,
        action: &'static str,
        query: Query<T, R>,
    ) -> Self {
        Self {
            context,
            name,
            action,
            query,
            sample: None,
            rerun: Rerun::Never,
            entries: String::new(),
            resumption: Resumption::AtCheckpoint,
            started: Instant::now(),
            resumed: Mutex::default(),
        }
    }

    /// For a scan that counts only if it began once every writer knew of `entries`. Those writers
    /// keep the rows that it has passed, so it can go on from its checkpoints.
    pub fn after(self, entries: &[Entry]) -> Self {
        let changing =
            entries.iter().filter(|entry| entry.state != State::Ready || entry.has_news());
        let entries = changing.map(|entry| format!("{entry:?}")).collect();
        Self { entries, resumption: Resumption::UnlessFailed, ..self }
    }

    /// How many rows failed in all tasks together, if the run of this work has ended.
    pub async fn failures_of_ended_run(&self) -> Result<Option<u64>> {
        let key = RunRecord::key(self.name);
        let work = self.whole_work()?;
        let record = self.context.with_retries(|| self.context.db.get(&key)).await?;
        Ok(record.filter(|it| it.ended.is_some() && it.work == work).map(|it| it.failed))
    }

    /// For work that is safe to repeat. It starts anew after a run that finished or was for another
    /// query or model, and it is an error if any row fails. An unfinished run keeps its ranges and its
    /// counts, and reads each range from its start.
    pub fn repeatable(self) -> Self {
        Self { rerun: Rerun::Anew, resumption: Resumption::AtStart, ..self }
    }

    pub async fn run<E, F>(&self, handle: impl Fn(Batch<R>) -> F + Sync) -> Result<Summary, E>
    where
        E: From<Error>,
        F: Future<Output = Result<Summary, E>>,
    {
        if !(1..=MAX_NAME).contains(&self.name.len()) {
            return Err(Error::config(format!("a job's name has 1 to {MAX_NAME} bytes")).into());
        }
        if !self.keeps_checkpoints() && self.context.share.count() > 1 {
            let message = "a job that writes nothing cannot be shared: its tasks could not store \
                           the split that they must agree on";
            return Err(Error::config(message).into());
        }
        let as_begun = self.as_begun().await?;
        let (this, handle) = (as_begun.as_ref().unwrap_or(self), &handle);
        let scan = move |run: Run| async move {
            this.context
                .run_parts(|db| this.ranges(&run, db), |range| this.read(range, handle))
                .await
        };
        if !self.keeps_checkpoints() {
            return scan(Run::default()).await;
        }
        let Self { context, name, action, rerun, .. } = *self;
        let runner = Runner { context, name, action, work: this.whole_work()?, rerun };
        let summary = runner.run(|| this.adopts_checkpoints(), scan).await?;
        match rerun {
            Rerun::Never => Ok(summary),
            Rerun::Anew => Ok(summary.require_complete()?),
        }
    }

    /// After a [`run`](Self::run), reads once more the ranges that it resumed, for what was stored
    /// behind their checkpoints while it stood still. That adds no `rows` to the run's `summary`.
    pub async fn catch_up<F: Future<Output = Result<Summary>>>(
        &self,
        mut summary: Summary,
        handle: impl Fn(Batch<R>) -> F + Sync,
    ) -> Result<Summary> {
        let Resumed { ranges, stopped } = std::mem::take(&mut *self.resumed.lock());
        if let Some(stopped) = stopped
            && let Ok(now) = self.context.with_retries(|| self.context.db.service_time()).await
            && now < stopped + self.started.elapsed() + PROMPT_RESTART
        {
            return Ok(summary);
        }
        let handle = &handle;
        let read = |query| async move {
            let mut position = Checkpoint::default();
            let mut summary = Summary::default();
            while !position.finished {
                summary.add(self.read_batch(&query, &mut position, handle).await?.1);
            }
            Ok::<_, Error>(summary)
        };
        let mut passes =
            futures::stream::iter(ranges).map(read).buffer_unordered(self.context.parallel);
        while let Some(pass) = passes.try_next().await? {
            summary.add(Summary { rows: 0, ..pass });
        }
        summary.require_complete()
    }

    /// This scan in the form that its run began on, if the model has declared another index since.
    async fn as_begun(&self) -> Result<Option<Self>> {
        if self.rerun == Rerun::Anew || self.query.spec().targets().is_empty() {
            return Ok(None);
        }
        let key = RunRecord::key(self.name);
        let record = self.context.with_retries(|| self.context.db.get(&key)).await?;
        let work = self.whole_work()?;
        let Some(record) = record.filter(|record| record.work != work) else { return Ok(None) };
        let in_form = |query| Self {
            query,
            entries: self.entries.clone(),
            resumed: Mutex::default(),
            ..*self
        };
        let mut forms = self.query.in_each_form().await?.into_iter().map(in_form);
        Ok(forms.find(|form| form.whole_work().is_ok_and(|work| work == record.work)))
    }

    /// A digest of the work in the namespace of `query`.
    fn work(&self, query: &Query<T, R>) -> Result<String> {
        Ok(hex::encode(hash::digest([self.action.as_bytes(), &query.fingerprint()?])))
    }

    /// A digest of the work in all the job's namespaces.
    fn whole_work(&self) -> Result<String> {
        let scope = match &self.context.listed_namespaces {
            Some(names) => &format!("{names:?}"),
            None if self.context.all_namespaces => "all",
            None => "one",
        };
        // What a run did for another model is not done for this one.
        let model = match self.rerun {
            Rerun::Never => String::new(),
            Rerun::Anew => {
                format!("{} {:?}{}", describe(T::FIELDS), T::SCHEMA.companions, self.entries)
            }
        };
        Ok(hex::encode(hash::digest([&self.work(&self.query)?, scope, &model])))
    }

    /// Whether the job goes on from checkpoints under its bare name, where release 0.1.0 stored them.
    async fn adopts_checkpoints(&self) -> Result<bool> {
        let db = &self.context.db;
        let Some(plan) = JobPlan::all_of(db, self.name).first().await? else { return Ok(false) };
        let is_same_work =
            plan.work == self.work(&self.query.on(&db.listed_namespace(&plan.namespace)?))?;
        match self.rerun {
            Rerun::Never if is_same_work => Ok(true),
            Rerun::Never => Err(name_is_taken(self.name)),
            Rerun::Anew
                if is_same_work
                    && self.entries.is_empty()
                    && !is_finished(db, self.name).await? =>
            {
                Ok(true)
            }
            Rerun::Anew => delete_checkpoints(db, self.name).await.map(|()| false),
        }
    }

    fn keeps_checkpoints(&self) -> bool {
        !self.context.db.is_read_only()
    }

    /// This task's ranges in one namespace.
    async fn ranges(&self, run: &Run, db: Datastore) -> Result<Vec<ScanRange<T, R>>> {
        let context = self.context;
        let query = self.query.on(&db);
        let plan = context.with_retries(|| self.plan(run, &query)).await?;
        let all = plan.cuts.len() + 1;
        let mine = context.share.of(db.namespace_name(), all);
        let keys: Vec<_> = mine.iter().map(|&index| plan.key_of_range(index)).collect();
        let mut found = if self.keeps_checkpoints() {
            context.with_retries(|| context.db.get_all(&keys)).await?.into_iter()
        } else {
            Vec::new().into_iter()
        };
        let estimate = plan.estimate.map(|it| it.saturating_mul(mine.len() as u64) / all as u64);
        context.tracker.expect(estimate, mine.len());
        let range = |(index, key)| {
            let initial = Checkpoint { job: run.id.clone(), ..Checkpoint::default() };
            let found = found.next().flatten();
            let mut resumed = self.resumed.lock();
            resumed.stopped = resumed.stopped.max(found.as_ref().and_then(|it| it.update_time()));
            let mut checkpoint = VersionedState::new(key, found, initial.clone());
            checkpoint.state = match run.progress {
                EarlierProgress::Resume => self.resumption.go_on_from(checkpoint.state),
                EarlierProgress::Discard => initial,
            };
            context.tracker.resume(checkpoint.state.rows);
            let mut query = split::range(&query, &plan.cuts, index)?;
            if let Some(rows) = self.sample {
                query = query.limit(rows.saturating_add(index as u64) / all as u64);
            }
            if checkpoint.state.finished || checkpoint.state.token.is_some() {
                resumed.ranges.push(query.clone());
            }
            Ok(ScanRange { query, checkpoint, is_counted: estimate.is_some() })
        };
        mine.into_iter().zip(keys).map(range).collect()
    }

    async fn plan(&self, run: &Run, query: &Query<T, R>) -> Result<JobPlan> {
        let work = self.work(query)?;
        if !self.keeps_checkpoints() {
            return self.new_plan(run, query, work).await;
        }
        let db = &self.context.db;
        let key = JobPlan::key(&run.id, query.db().namespace_name());
        let plan = match db.get(&key).await? {
            Some(plan) => plan,
            None => {
                let plan = self.new_plan(run, query, work.clone()).await?;
                db.get_or_insert(&key, || plan.clone()).await?
            }
        };
        if plan.work != work {
            return Err(name_is_taken(self.name));
        }
        Ok(plan.into_inner())
    }

    async fn new_plan(&self, run: &Run, query: &Query<T, R>, work: String) -> Result<JobPlan> {
        let db = query.db();
        let cuts = if query.splits_by_key() {
            split::cuts(db, &query.spec().kind, self.context.share.count()).await?
        } else {
            Vec::new()
        };
        let mut read = query.clone();
        if let Some(rows) = self.sample {
            read = read.limit(rows);
        }
        Ok(JobPlan {
            job: run.id.clone(),
            namespace: db.namespace_name().to_owned(),
            work,
            id: uuid::Uuid::new_v4().to_string(),
            cuts,
            estimate: read.estimate().await,
        })
    }

    async fn read<E, F>(
        &self,
        ScanRange { query, mut checkpoint, is_counted }: ScanRange<T, R>,
        handle: &impl Fn(Batch<R>) -> F,
    ) -> Result<Summary, E>
    where
        E: From<Error>,
        F: Future<Output = Result<Summary, E>>,
    {
        let context = self.context;
        let mut summary = Summary { resumed: checkpoint.state.rows, ..checkpoint.state.summary() };
        // A store whose outcome is unknown can bring back the checkpoint of an earlier call.
        let mut position = checkpoint.state.clone();
        while !position.finished {
            let (rows, batch) = self.read_batch(&query, &mut position, handle).await?;
            summary.add(batch);
            position.count(&summary);
            if self.keeps_checkpoints() {
                checkpoint.state = position.clone();
                checkpoint.store(context).await?;
            }
            context.tracker.advance(rows);
        }
        if !is_counted {
            context.tracker.learn(summary.rows);
        }
        Ok(summary)
    }

    /// Handles the rows that follow `position`, and moves it past them. It also returns their number.
    async fn read_batch<E, F>(
        &self,
        query: &Query<T, R>,
        position: &mut Checkpoint,
        handle: &impl Fn(Batch<R>) -> F,
    ) -> Result<(usize, Summary), E>
    where
        E: From<Error>,
        F: Future<Output = Result<Summary, E>>,
    {
        let context = self.context;
        let token: Option<PageToken> = position.token.as_deref().map(str::parse).transpose()?;
        let page = context
            .with_retries(|| query.bounded_page(context.next_batch_size(), token.as_ref()))
            .await?;
        let mut summary = Summary::default();
        let rows = page.items.len();
        if rows > 0 {
            context.admit(rows).await;
            summary = handle(Batch { db: query.db().clone(), rows: page.items }).await?;
        }
        position.finished = page.next.is_none();
        position.token = page.next.map(|token| token.to_string());
        Ok((rows, summary))
    }
}

/// What a repair depends on in these fields and their structs, as text that all processes agree on.
fn describe(fields: &'static [FieldInfo]) -> String {
    let mut structs = Vec::new();
    let mut waiting = vec![fields];
    while let Some(fields) = waiting.pop() {
        let attributes = |it: &FieldInfo| (it.name, it.aliases, it.index, it.default.is_some());
        let described = Vec::from_iter(fields.iter().map(attributes));
        // A struct can hold itself.
        if !structs.contains(&described) {
            structs.push(described);
            waiting.extend(fields.iter().map(|field| field.form.members()));
        }
    }
    format!("{structs:?}")
}
