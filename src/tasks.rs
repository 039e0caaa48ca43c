//! Keeps count of work in progress, so that others can wait for it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use futures::FutureExt;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio_util::task::AbortOnDropHandle;

use crate::error::{Error, Result};

/// Refuses work outside a tokio runtime, where a timer would panic.
#[inline]
pub(crate) fn check_runtime() -> Result<()> {
    Handle::try_current().map(drop).map_err(|_| Error::runtime_ended())
}

/// Runs `work` in a task that stops with the caller.
///
/// This is for work that holds something shared, such as a place in a line. A caller may stop
/// being polled without being dropped, and the work must go on all the same.
pub(crate) async fn in_task<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
) -> Result<T> {
    let runtime = Handle::try_current().map_err(|_| Error::runtime_ended())?;
    AbortOnDropHandle::new(runtime.spawn(work)).await.map_err(|_| Error::runtime_ended())
}

/// A set of running tasks. No task is kept waiting for work, so none outlives its client.
#[derive(Clone, Default)]
pub(crate) struct Tasks(Arc<TaskCount>);

#[derive(Default)]
struct TaskCount {
    running: AtomicUsize,
    became_idle: Notify,
}

/// One task, which ends when this is dropped. No caller's future may own it.
pub(crate) struct Running(Arc<TaskCount>);

impl Tasks {
    pub fn enter(&self) -> Running {
        self.0.running.fetch_add(1, SeqCst);
        Running(self.0.clone())
    }

    /// Runs `task` to its end, whatever becomes of the caller. With no runtime, it is dropped.
    pub fn spawn<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> Spawned<T> {
        let running = self.enter();
        // An async block would hold the task twice.
        let counted = task.inspect(move |_| drop(running));
        Spawned(Handle::try_current().ok().map(|runtime| runtime.spawn(counted)))
    }

    pub async fn wait_until_idle(&self) {
        loop {
            let became_idle = self.0.became_idle.notified();
            if self.0.running.load(SeqCst) == 0 {
                return;
            }
            became_idle.await;
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if self.0.running.fetch_sub(1, SeqCst) == 1 {
            self.0.became_idle.notify_waiters();
        }
    }
}

/// A task that goes on if this is dropped.
pub(crate) struct Spawned<T>(Option<JoinHandle<T>>);

impl<T> Spawned<T> {
    pub async fn join(&mut self) -> Result<T> {
        let task = self.0.as_mut().ok_or_else(Error::runtime_ended)?;
        task.await.map_err(|_| Error::runtime_ended())
    }

    pub fn abort(&self) {
        self.0.iter().for_each(JoinHandle::abort);
    }
}
