//! Keeps count of work in progress, so that others can wait for it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::task::JoinHandle;

use crate::error::Result;
use crate::rpc::failure::runtime_ended;

/// A set of running jobs. No task is kept waiting for work, so none outlives its client.
#[derive(Clone, Default)]
pub(crate) struct Tasks(Arc<Inner>);

#[derive(Default)]
struct Inner {
    /// The number of the next job, and those of the running ones.
    jobs: Mutex<(u64, BTreeSet<u64>)>,
    running: AtomicUsize,
    ended: Notify,
}

/// One job, which ends when this is dropped.
pub(crate) struct Running(Arc<Inner>, u64);

impl Tasks {
    pub fn enter(&self) -> Running {
        let (next, running) = &mut *self.0.jobs.lock();
        *next += 1;
        running.insert(*next);
        self.0.running.fetch_add(1, SeqCst);
        Running(self.0.clone(), *next)
    }

    /// Runs `job` to its end, whatever becomes of the caller. With no runtime, it is dropped.
    pub fn spawn<T: Send + 'static>(
        &self,
        job: impl Future<Output = T> + Send + 'static,
    ) -> Spawned<T> {
        let running = self.enter();
        let counted = async move {
            let _running = running;
            job.await
        };
        Spawned(Handle::try_current().ok().map(|runtime| runtime.spawn(counted)))
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.0.running.load(SeqCst) == 0
    }

    /// Waits for the jobs that are running now, and not for later ones.
    pub async fn wait_for_running(&self) {
        if self.is_idle() {
            return;
        }
        let last = self.0.jobs.lock().0;
        loop {
            let ended = self.0.ended.notified();
            if self.0.jobs.lock().1.first().is_none_or(|first| *first > last) {
                return;
            }
            ended.await;
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.0.jobs.lock().1.remove(&self.1);
        self.0.running.fetch_sub(1, SeqCst);
        self.0.ended.notify_waiters();
    }
}

/// A job that goes on if this is dropped.
pub(crate) struct Spawned<T>(Option<JoinHandle<T>>);

impl<T> Spawned<T> {
    pub async fn join(&mut self) -> Result<T> {
        self.0.as_mut().ok_or_else(runtime_ended)?.await.map_err(|_| runtime_ended())
    }

    pub fn abort(&self) {
        self.0.iter().for_each(JoinHandle::abort);
    }
}
