//! Keeps count of work in progress, so that others can wait for it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::task::JoinHandle;

use crate::error::{Error, Result};

/// Refuses work outside a tokio runtime, where a timer would panic.
#[inline]
pub(crate) fn check_runtime() -> Result<()> {
    Handle::try_current().map(drop).map_err(|_| Error::runtime_ended())
}

/// A set of running tasks. No task is kept waiting for work, so none outlives its client.
#[derive(Clone, Default)]
pub(crate) struct Tasks(Arc<TaskSet>);

#[derive(Default)]
struct TaskSet {
    numbers: Mutex<Numbers>,
    /// How many are running, which can be read without the lock.
    count: AtomicUsize,
    ended: Notify,
}

/// Tasks are numbered in the order in which they start.
#[derive(Default)]
struct Numbers {
    last: u64,
    running: BTreeSet<u64>,
}

/// One task, which ends when this is dropped.
pub(crate) struct Running(Arc<TaskSet>, u64);

impl Tasks {
    pub fn enter(&self) -> Running {
        let Numbers { last, running } = &mut *self.0.numbers.lock();
        *last += 1;
        running.insert(*last);
        self.0.count.fetch_add(1, SeqCst);
        Running(self.0.clone(), *last)
    }

    /// Runs `task` to its end, whatever becomes of the caller. With no runtime, it is dropped.
    pub fn spawn<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> Spawned<T> {
        let running = self.enter();
        let counted = async move {
            let _running = running;
            task.await
        };
        Spawned(Handle::try_current().ok().map(|runtime| runtime.spawn(counted)))
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.0.count.load(SeqCst) == 0
    }

    /// Waits for the tasks that are running now, and not for later ones.
    pub async fn wait_for_running(&self) {
        if self.is_idle() {
            return;
        }
        let last = self.0.numbers.lock().last;
        loop {
            let ended = self.0.ended.notified();
            if self.0.numbers.lock().running.first().is_none_or(|first| *first > last) {
                return;
            }
            ended.await;
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.0.numbers.lock().running.remove(&self.1);
        self.0.count.fetch_sub(1, SeqCst);
        self.0.ended.notify_waiters();
    }
}

/// A task that goes on if this is dropped.
pub(crate) struct Spawned<T>(Option<JoinHandle<T>>);

impl<T> Spawned<T> {
    pub async fn join(&mut self) -> Result<T> {
        let task = self.0.as_mut().ok_or_else(Error::runtime_ended)?;
        task.await.map_err(|_| Error::runtime_ended())
    }
}
