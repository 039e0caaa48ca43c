//! The jobs that a namespace has records of.

use std::collections::BTreeMap;
use std::time::SystemTime;

use super::Summary;
use super::checkpoint::{Checkpoint, delete_checkpoints, delete_keys, is_finished};
use super::lease::{LeaseRecord, SILENCE};
use super::run::RunRecord;
use crate::client::Datastore;
use crate::error::Result;

/// A named job's latest run, from [`Datastore::jobs`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct JobStatus {
    /// The job's name.
    pub name: String,
    /// How the run stands.
    pub state: JobState,
    /// When it began. Release 0.1.0 stored no times.
    pub started: Option<SystemTime>,
    /// When it ended.
    pub ended: Option<SystemTime>,
    /// The entities that all its tasks have handled so far.
    pub rows: u64,
    /// See [`Summary::changed`].
    pub changed: u64,
    /// See [`Summary::spared`].
    pub spared: u64,
    /// See [`Summary::failed`].
    pub failed: u64,
}

/// How a job's latest run stands.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum JobState {
    /// A worker has renewed its lease in the last 20 seconds.
    Running,
    /// It has work left and no worker. Running it again resumes it.
    Stopped,
    /// It has done all its work.
    Finished,
    /// It came to the end, but some entities [`failed`](JobStatus::failed).
    Incomplete,
}

impl JobStatus {
    fn stopped(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            state: JobState::Stopped,
            started: None,
            ended: None,
            rows: 0,
            changed: 0,
            spared: 0,
            failed: 0,
        }
    }

    fn counting(self, Summary { rows, changed, spared, failed, .. }: Summary) -> Self {
        Self { rows, changed, spared, failed, ..self }
    }

    fn end(&mut self) {
        self.state = if self.failed > 0 { JobState::Incomplete } else { JobState::Finished };
    }
}

impl Datastore {
    /// The named jobs that were run through a handle on this namespace, in order of their names.
    ///
    /// It fails [as any call can](Self#errors).
    ///
    /// ```
    /// # use typed_datastore::{Datastore, Entity, jobs::JobState};
    /// # #[derive(Entity)] struct Task {}
    /// # #[tokio::main] async fn main() -> typed_datastore::Result<()> {
    /// # let db = Datastore::in_memory();
    /// db.query::<Task>().delete("clear").await?;
    /// let jobs = db.jobs().await?;
    /// assert_eq!((jobs[0].name.as_str(), jobs[0].state), ("clear", JobState::Finished));
    /// # Ok(()) }
    /// ```
    pub async fn jobs(&self) -> Result<Vec<JobStatus>> {
        let mut jobs = BTreeMap::new();
        // Checkpoints are stored under the ID of their run, or under the name of a job with no record.
        let mut unclaimed = BTreeMap::<String, Summary>::new();
        let mut checkpoints = self.query::<Checkpoint>().stream();
        while let Some(checkpoint) = checkpoints.try_next().await? {
            unclaimed.entry(checkpoint.job.clone()).or_default().add(checkpoint.summary());
        }
        let mut records = self.query::<RunRecord>().stream();
        while let Some(record) = records.try_next().await? {
            let RunRecord { job, id, started, ended, rows, changed, spared, failed, .. } =
                record.into_inner();
            let so_far = unclaimed.remove(&id).unwrap_or_default();
            let mut status = JobStatus { started, ended, ..JobStatus::stopped(&job) };
            if ended.is_some() {
                status = JobStatus { rows, changed, spared, failed, ..status };
                status.end();
            } else {
                status = status.counting(so_far);
            }
            jobs.insert(job, status);
        }
        for (name, so_far) in unclaimed {
            let mut status = JobStatus::stopped(&name).counting(so_far);
            if is_finished(self, &name).await? {
                status.end();
            }
            jobs.entry(name).or_insert(status);
        }
        let mut leases = self.query::<LeaseRecord>().stream();
        while let Some(lease) = leases.try_next().await? {
            let silence = self.clock().now().duration_since(lease.renewed).unwrap_or_default();
            if let Some(status) = jobs.get_mut(&lease.job)
                && status.state == JobState::Stopped
                && silence < SILENCE
            {
                status.state = JobState::Running;
            }
        }
        Ok(jobs.into_values().collect())
    }

    /// Deletes all that is stored of the job with this name, so that it starts over when it is run
    /// again. A worker that is running it stops with an error.
    pub async fn forget_job(&self, name: &str) -> Result<()> {
        self.begin_write()?;
        delete_keys(self.query().filter(LeaseRecord::fields().job().eq(name))).await?;
        delete_checkpoints(self, name).await?;
        let key = RunRecord::key(name);
        if let Some(record) = self.get(&key).await? {
            delete_checkpoints(self, &record.id).await?;
            self.delete(&key).await?;
        }
        Ok(())
    }
}
