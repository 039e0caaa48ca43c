//! A timer that exists only while something is waiting for it.

use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep_until};

#[derive(Default)]
pub(super) struct Alarm(Option<(Instant, JoinHandle<()>)>);

impl Alarm {
    /// Calls `ring` at `time`, unless the alarm is set to go off by then.
    pub fn set(&mut self, time: Instant, ring: impl FnOnce() + Send + 'static) {
        // A task also finishes with its runtime.
        if self.0.as_ref().is_some_and(|(set, task)| *set <= time && !task.is_finished()) {
            return;
        }
        self.cancel();
        let wait = async move {
            sleep_until(time).await;
            ring();
        };
        self.0 = Handle::try_current().ok().map(|runtime| (time, runtime.spawn(wait)));
    }

    #[inline]
    pub fn cancel(&mut self) {
        if let Some((_, task)) = self.0.take() {
            task.abort();
        }
    }
}
