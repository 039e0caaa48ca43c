//! Frees the locks of a transaction whose future is no longer polled.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

use crate::error::{Error, ErrorKind};
use crate::rpc::service::Service;
use crate::rpc::session::Session;
use crate::tasks::Spawned;

/// The transaction is woken this often, and must have been polled by the next time.
const CHECK_EVERY: Duration = Duration::from_secs(1);

/// A task beside one transaction. `close` waits for it, and so at most until the deadline.
pub(super) struct Watchdog {
    watched: Arc<Mutex<Watched>>,
    task: Spawned<()>,
}

#[derive(Default)]
struct Watched {
    session: Weak<Session>,
    /// Set between polls, until it is used.
    waker: Option<Waker>,
    awaits_poll: bool,
}

impl Watchdog {
    pub fn start(service: &Service, deadline: Instant) -> Self {
        let watched = Arc::<Mutex<Watched>>::default();
        let task = service.tasks.spawn({
            let watched = watched.clone();
            async move {
                while Instant::now() + CHECK_EVERY <= deadline {
                    sleep(CHECK_EVERY).await;
                    check(&watched);
                }
                sleep_until(deadline).await;
                give_up(&watched, closure_timeout());
            }
        });
        Self { watched, task }
    }

    /// Runs one attempt, whose session this is.
    pub async fn watch<F: Future>(
        &self,
        session: &Arc<Session>,
        mut attempt: Pin<&mut F>,
    ) -> F::Output {
        self.watched.lock().session = Arc::downgrade(session);
        poll_fn(|cx| {
            let last = self.note_polled(None);
            let polled = attempt.as_mut().poll(cx);
            if polled.is_pending() {
                let same = last.filter(|last| last.will_wake(cx.waker()));
                self.note_polled(same.or_else(|| Some(cx.waker().clone())));
            }
            polled
        })
        .await
    }

    /// Returns the waker that it had.
    fn note_polled(&self, waker: Option<Waker>) -> Option<Waker> {
        let mut watched = self.watched.lock();
        watched.awaits_poll = false;
        std::mem::replace(&mut watched.waker, waker)
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.task.abort();
    }
}

fn check(watched: &Mutex<Watched>) {
    let mut state = watched.lock();
    if let Some(waker) = state.waker.take() {
        state.awaits_poll = true;
        waker.wake();
    } else if state.awaits_poll {
        drop(state);
        let message = "the transaction was not polled, so it gave up its locks";
        give_up(watched, Error::new(ErrorKind::Contention, message));
    }
}

fn give_up(watched: &Mutex<Watched>, error: Error) {
    let session = watched.lock().session.upgrade();
    session.inspect(|session| session.give_up(error));
}

pub(super) fn closure_timeout() -> Error {
    Error::timeout("in the transaction's closure")
}
