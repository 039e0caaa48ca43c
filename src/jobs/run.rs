//! A named job's runs: when one begins, resumes and ends.

use std::time::SystemTime;

use futures::future::try_join_all;

use super::Summary;
use super::checkpoint::{delete_checkpoints, hashed_key, may_be_stale};
use super::context::{JobContext, with_retries};
use super::lease::{Lease, LeaseRecord, wait_for_silence};
use crate::Entity;
use crate::error::{Error, ErrorKind, Result};
use crate::model::{Key, Stored};

/// How many finished executions a job remembers, so that their late tasks do nothing.
const EXECUTIONS: usize = 16;

/// What a job does when its last run has finished, or was for other work.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Rerun {
    Never,
    /// For work that is safe to repeat.
    Anew,
}

/// A job's latest run. It holds no keys, and is all that stays when the run has ended.
#[derive(Entity, Clone, Default)]
#[datastore(kind = "TypedDatastoreJobRun")]
pub(super) struct RunRecord {
    pub job: String,
    action: String,
    repeatable: bool,
    pub work: String,
    /// The name under which the run's plans and checkpoints are stored.
    pub id: String,
    pub started: Option<SystemTime>,
    pub ended: Option<SystemTime>,
    execution: Option<String>,
    finished_executions: Vec<String>,
    tasks: u32,
    finished_tasks: Vec<u32>,
    pub rows: u64,
    pub changed: u64,
    pub spared: u64,
    pub failed: u64,
}

impl RunRecord {
    pub fn key(job: &str) -> Key<Self> {
        hashed_key([job])
    }

    fn finish_task(&mut self, index: u32, summary: &Summary, now: SystemTime) {
        if self.ended.is_some() || self.finished_tasks.contains(&index) {
            return;
        }
        self.finished_tasks.push(index);
        self.rows = self.rows.saturating_add(summary.rows);
        self.changed = self.changed.saturating_add(summary.changed);
        self.spared = self.spared.saturating_add(summary.spared);
        self.failed = self.failed.saturating_add(summary.failed);
        if self.finished_tasks.len() >= self.tasks as usize {
            self.ended = Some(now);
            self.finished_tasks.clear();
            self.finished_executions.splice(..0, self.execution.clone());
            self.finished_executions.truncate(EXECUTIONS);
        }
    }
}

/// One task's view of the run that it has joined.
#[derive(Clone, Default)]
pub(super) struct Run {
    pub id: String,
    pub progress: EarlierProgress,
}

/// What becomes of the checkpoints that a task finds in its ranges.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum EarlierProgress {
    #[default]
    Resume,
    /// The task has finished before, and is asked for its work again.
    Discard,
}

/// Runs one task of a named job.
pub(super) struct Runner<'a> {
    pub context: &'a JobContext,
    pub name: &'a str,
    pub action: &'static str,
    /// A digest of all that the job does, so that no run is resumed for other work.
    pub work: String,
    pub rerun: Rerun,
}

impl Runner<'_> {
    /// Joins the job's run or begins one, and does this task's `work` in it.
    ///
    /// If the job has no record, `unrecorded` says whether there are checkpoints under its bare name
    /// to go on from.
    pub async fn run<E: From<Error>, Found, Ran>(
        &self,
        unrecorded: impl Fn() -> Found,
        work: impl FnOnce(Run) -> Ran,
    ) -> Result<Summary, E>
    where
        Found: Future<Output = Result<bool>>,
        Ran: Future<Output = Result<Summary, E>>,
    {
        let JobContext { db, share, .. } = self.context;
        db.begin_write()?;
        if let Some(summary) = self.already_finished(self.read().await?.as_deref()).await? {
            return Ok(summary);
        }
        let key = LeaseRecord::key(self.name, share.index(), share.count());
        let mut lease = Lease::take(db, self.name, key).await?;
        let task = async {
            loop {
                let found = self.read().await?;
                if let Some(summary) = self.already_finished(found.as_deref()).await? {
                    return Ok(summary);
                }
                if let Some(run) = self.join(found, &unrecorded).await? {
                    let summary = work(run.clone()).await?;
                    self.finish(&run, &summary).await?;
                    return Ok(summary);
                }
            }
        };
        let result = tokio::select! {
            biased;
            result = task => result,
            error = lease.lost() => Err(error.into()),
        };
        lease.give_up().await;
        result
    }

    async fn read(&self) -> Result<Option<Stored<RunRecord>>> {
        let key = RunRecord::key(self.name);
        with_retries(|| self.context.db.get(&key)).await
    }

    /// The summary of a task that has come too late for any work.
    async fn already_finished(&self, record: Option<&RunRecord>) -> Result<Option<Summary>> {
        let Some(record) = record else { return Ok(None) };
        let execution = self.context.share.execution();
        let is_late = execution.as_ref().is_some_and(|it| record.finished_executions.contains(it));
        let is_same_work = record.work == self.work;
        if !is_same_work && (self.rerun == Rerun::Never || !record.repeatable) {
            return Err(name_is_taken(self.name));
        }
        if record.ended.is_some() {
            // The task that ended the run may have been stopped before it did this.
            delete_checkpoints(&self.context.db, &record.id).await?;
        }
        let is_finished = match self.rerun {
            Rerun::Never => record.ended.is_some(),
            Rerun::Anew => is_late && (is_same_work || record.execution != execution),
        };
        Ok(is_finished.then(|| {
            self.context.tracker.finish();
            Summary { already_finished: true, failed: record.failed, ..Summary::default() }
        }))
    }

    /// Returns `None` if another task has changed the record first.
    async fn join<F: Future<Output = Result<bool>>>(
        &self,
        found: Option<Stored<RunRecord>>,
        unrecorded: impl Fn() -> F,
    ) -> Result<Option<Run>> {
        let JobContext { db, share, .. } = self.context;
        let key = RunRecord::key(self.name);
        let Some(mut record) = found else {
            let mut record = self.new_record(Vec::new());
            if with_retries(&unrecorded).await? {
                record.id = self.name.to_owned();
            }
            let run = Run { id: record.id.clone(), ..Run::default() };
            let inserted = with_retries(|| db.insert(&key, record.clone())).await;
            return Ok(if_stored(inserted)?.map(|_| run));
        };
        let is_unfinished = record.ended.is_none();
        let is_same_fleet = record.tasks == share.count() && record.execution == share.execution();
        if is_unfinished && record.tasks != share.count() {
            self.require_stopped(record.tasks).await?;
        }
        let last_id = record.id.clone();
        let mut progress = EarlierProgress::Resume;
        if !is_unfinished || record.work != self.work {
            // Tasks that disagree about the work would each do a part of something else.
            if is_unfinished && is_same_fleet && share.count() > 1 {
                return Err(name_is_taken(self.name));
            }
            let mut finished = record.finished_executions.clone();
            finished.retain(|it| Some(it) != share.execution().as_ref());
            *record = self.new_record(finished);
        } else if !is_same_fleet {
            // The checkpoints stay, and give the counts again.
            let RunRecord { id, started, finished_executions, .. } = (*record).clone();
            *record = RunRecord { id, started, ..self.new_record(finished_executions) };
        } else if self.rerun == Rerun::Anew
            && record.execution.is_none()
            && record.finished_tasks.contains(&share.index())
        {
            record.finished_tasks.retain(|index| *index != share.index());
            progress = EarlierProgress::Discard;
        } else {
            return Ok(Some(Run { id: last_id, progress }));
        }
        let saved = with_retries(|| db.put_if(&key, &record, record.version())).await;
        if if_stored(saved)?.is_none() {
            return Ok(None);
        }
        if is_unfinished && record.id != last_id {
            delete_checkpoints(db, &last_id).await?;
        }
        Ok(Some(Run { id: record.id.clone(), progress }))
    }

    fn new_record(&self, finished_executions: Vec<String>) -> RunRecord {
        let JobContext { db, share, .. } = self.context;
        RunRecord {
            job: self.name.to_owned(),
            action: self.action.to_owned(),
            repeatable: self.rerun == Rerun::Anew,
            work: self.work.clone(),
            id: uuid::Uuid::new_v4().to_string(),
            started: Some(db.clock().now()),
            execution: share.execution(),
            finished_executions,
            tasks: share.count(),
            ..RunRecord::default()
        }
    }

    /// Fails if a task of a fleet of this size is alive.
    async fn require_stopped(&self, tasks: u32) -> Result<()> {
        let db = &self.context.db;
        let stopped = (0..tasks).map(|index| async move {
            let key = LeaseRecord::key(self.name, index, tasks);
            let Some(dead) = with_retries(|| wait_for_silence(db, self.name, &key)).await? else {
                return Ok(());
            };
            if_stored(with_retries(|| db.delete_if(&key, dead.version())).await).map(drop)
        });
        try_join_all(stopped).await.map(drop)
    }

    /// Records that this task is done. The last one ends the run.
    async fn finish(&self, run: &Run, summary: &Summary) -> Result<()> {
        let JobContext { db, share, .. } = self.context;
        let key = RunRecord::key(self.name);
        let finish = |record: &mut RunRecord| {
            if record.id == run.id && record.tasks == share.count() {
                record.finish_task(share.index(), summary, db.clock().now());
            }
        };
        match with_retries(|| db.update(&key, finish)).await {
            Ok(record) if record.id == run.id && record.ended.is_none() => Ok(()),
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
            _ => delete_checkpoints(db, &run.id).await,
        }
    }
}

/// `None` if the write may have lost to another.
fn if_stored<T>(written: Result<T>) -> Result<Option<T>> {
    match written {
        Err(error) if may_be_stale(error.kind()) => Ok(None),
        written => written.map(Some),
    }
}

pub(super) fn name_is_taken(name: &str) -> Error {
    Error::config(format!(
        "the job {name:?} was begun with another query or for other work: choose another name, or \
         call `forget_job`"
    ))
}
