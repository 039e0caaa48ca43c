//! A timer that exists only while something is waiting for it.

use tokio::runtime::Handle;
use tokio::time::{Instant, sleep_until};
use tokio_util::task::AbortOnDropHandle;

#[derive(Default)]
pub(super) struct Alarm(Option<(Instant, AbortOnDropHandle<()>)>);

impl Alarm {
    /// Calls `ring` at `time`, unless the alarm is set to go off by then.
    pub fn set(&mut self, time: Instant, ring: impl FnOnce() + Send + 'static) {
        // A task also finishes with its runtime.
        if self.0.as_ref().is_some_and(|(set, task)| *set <= time && !task.is_finished()) {
            return;
        }
        let wait = async move {
            sleep_until(time).await;
            ring();
        };
        let task = Handle::try_current().ok().map(|runtime| runtime.spawn(wait));
        self.0 = task.map(|task| (time, AbortOnDropHandle::new(task)));
    }

    #[inline]
    pub fn cancel(&mut self) {
        self.0 = None;
    }
}
