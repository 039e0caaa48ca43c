//! Keeps a second worker off a task while the first is alive.
//!
//! The holder renews its lease every few seconds, and others tell whether it is alive by watching
//! that. So no two clocks need to agree.

use std::time::{Duration, SystemTime};

use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use super::checkpoint::{hashed_key, may_be_stale};
use super::context::{is_worth_repeating, with_retries};
use crate::Entity;
use crate::client::Datastore;
use crate::error::{Error, ErrorKind, Result};
use crate::model::{Key, Stored};

const RENEW_EVERY: Duration = Duration::from_secs(3);
const LOOK_EVERY: Duration = Duration::from_millis(250);
/// A worker that has not renewed its lease for this long counts as dead.
pub(super) const SILENCE: Duration = Duration::from_secs(20);

/// The lease of one task, as it is stored.
#[derive(Entity, Clone)]
#[datastore(kind = "TypedDatastoreJobLease")]
pub(super) struct LeaseRecord {
    #[datastore(index)]
    pub job: String,
    worker: String,
    renewals: u64,
    /// By the worker's clock, and only for the list of jobs.
    #[datastore(updated)]
    pub renewed: SystemTime,
}

impl LeaseRecord {
    pub fn key(job: &str, index: u32, count: u32) -> Key<Self> {
        hashed_key([job, &index.to_string(), &count.to_string()])
    }
}

/// A lease that is held. Dropping it gives it up in the background.
pub(super) struct Lease {
    stop: oneshot::Sender<()>,
    /// Gets an error if the lease is lost, and closes once it is given up.
    ended: oneshot::Receiver<Error>,
}

impl Lease {
    /// Waits for a dead worker's lease to run out, and fails if that worker is alive.
    pub async fn take(db: &Datastore, job: &str, key: Key<LeaseRecord>) -> Result<Self> {
        let holder = Holder {
            db: db.clone(),
            key,
            job: job.to_owned(),
            worker: uuid::Uuid::new_v4().to_string(),
        };
        let (stop, stopped) = oneshot::channel();
        let (taken, is_taken) = oneshot::channel();
        let (lost, mut ended) = oneshot::channel();
        // On a task of its own, so that a busy handler does not hold up the renewals.
        db.spawn(async move {
            let failure = tokio::select! {
                biased;
                _ = stopped => None,
                held = holder.hold(taken) => held.err(),
            };
            holder.give_up().await;
            failure.map(|error| lost.send(error));
        });
        match is_taken.await {
            Ok(()) => Ok(Self { stop, ended }),
            Err(_) => Err(reason(&mut ended).await),
        }
    }

    /// Waits until the lease is lost, and says why.
    pub async fn lost(&mut self) -> Error {
        reason(&mut self.ended).await
    }

    pub async fn give_up(self) {
        drop(self.stop);
        if !self.ended.is_terminated() {
            let _ = self.ended.await;
        }
    }
}

async fn reason(ended: &mut oneshot::Receiver<Error>) -> Error {
    ended.await.unwrap_or_else(|_| Error::runtime_ended())
}

struct Holder {
    db: Datastore,
    key: Key<LeaseRecord>,
    job: String,
    worker: String,
}

impl Holder {
    /// Takes the lease, and renews it until that fails.
    async fn hold(&self, taken: oneshot::Sender<()>) -> Result<()> {
        with_retries(|| self.take()).await?;
        let _ = taken.send(());
        loop {
            sleep(RENEW_EVERY).await;
            match self.renew().await {
                Err(error) if !is_worth_repeating(&error) => return Err(error),
                _ => {}
            }
        }
    }

    async fn take(&self) -> Result<()> {
        let Self { db, key, job, worker } = self;
        let mine = LeaseRecord {
            job: job.clone(),
            worker: worker.clone(),
            renewals: 0,
            renewed: SystemTime::UNIX_EPOCH,
        };
        while self.find().await?.is_none() {
            let written = match wait_for_silence(db, job, key).await? {
                Some(dead) => db.put_if(key, &mine, dead.version()).await.map(drop),
                None => db.insert(key, mine.clone()).await.map(drop),
            };
            match written {
                Err(error) if may_be_stale(error.kind()) => {}
                written => return written,
            }
        }
        Ok(())
    }

    async fn renew(&self) -> Result<()> {
        let Some(mut lease) = self.find().await? else {
            let message = format!("another worker has taken over the job {:?}", self.job);
            return Err(Error::new(ErrorKind::AlreadyRunning, message));
        };
        lease.renewals = lease.renewals.wrapping_add(1);
        match self.db.save(&mut lease).await {
            // The next renewal finds out who has it.
            Err(error) if error.kind() == ErrorKind::Conflict => Ok(()),
            saved => saved,
        }
    }

    /// The lease, if it is this worker's.
    async fn find(&self) -> Result<Option<Stored<LeaseRecord>>> {
        Ok(self.db.get(&self.key).await?.filter(|lease| lease.worker == self.worker))
    }

    /// If this fails, the lease runs out instead.
    async fn give_up(mut self) {
        self.db = self.db.on_behalf_of(std::iter::empty());
        let delete = || async {
            let Some(lease) = self.find().await? else { return Ok(()) };
            self.db.delete_if(&self.key, lease.version()).await
        };
        // A renewal that was on its way can come between.
        while with_retries(delete).await.is_err_and(|error| error.kind() == ErrorKind::Conflict) {}
    }
}

/// How long ago a lease was renewed, if the service tells its time.
async fn age(db: &Datastore, lease: &Stored<LeaseRecord>) -> Option<Duration> {
    db.service_time().await.ok()?.duration_since(lease.update_time()?).ok()
}

/// Waits until nobody holds a lease, or its holder is dead, and returns what is then stored.
pub(super) async fn wait_for_silence(
    db: &Datastore,
    job: &str,
    key: &Key<LeaseRecord>,
) -> Result<Option<Stored<LeaseRecord>>> {
    let mut first: Option<(Stored<LeaseRecord>, Instant)> = None;
    loop {
        let asked = Instant::now();
        let Some(lease) = db.get(key).await? else { return Ok(None) };
        match first.as_ref().filter(|(first, _)| first.worker == lease.worker) {
            // A single renewal may have been on its way when the worker stopped.
            Some((first, _)) if lease.renewals.wrapping_sub(first.renewals) > 1 => {
                let message = format!(
                    "the job {job:?} is running elsewhere: wait for it, or give each worker its \
                     own `share` of one count"
                );
                return Err(Error::new(ErrorKind::AlreadyRunning, message));
            }
            Some((first, dead_at)) if asked >= *dead_at => {
                if lease.renewals == first.renewals || asked >= *dead_at + SILENCE {
                    return Ok(Some(lease));
                }
            }
            Some(_) => {}
            None => {
                let left = SILENCE.saturating_sub(age(db, &lease).await.unwrap_or_default());
                first = Some((lease, Instant::now() + left));
            }
        }
        sleep(LOOK_EVERY).await;
    }
}
