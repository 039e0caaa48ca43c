//! Passes an entity to the caller whose edit is next, and the edited one back.
//!
//! The edit is the caller's closure, and may borrow, so it can run only in the caller's future.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::oneshot::{self, error::TryRecvError};
use tokio::time::{Instant, sleep_until, timeout_at};

use super::BatchQueue;
use super::lookups::PendingLookup;
use crate::model::description::Model;
use crate::rpc::reply::EntityResult;
use crate::wire::key::RawKey;

/// How long a caller has to be polled, once it is woken. That doubles each time that it loses its
/// place, so that one which is only slow gets through.
const PATIENCE: Duration = Duration::from_millis(50);
const MAX_DOUBLINGS: u32 = 5;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum EditKind {
    /// It may share its read and its commit with others.
    Shared,
    /// The same, for a transform that could have gone with no read. It has the hash of that
    /// write's mask.
    Transform(u64),
    /// It depends on the stored version, so it goes alone.
    Versioned,
    /// It goes alone, and is first tried on an absent entity, with no read.
    Insert,
}

/// Where a queued edit and its caller meet.
pub(crate) struct Editor {
    pub(super) key: RawKey,
    pub(super) model: &'static Model,
    pub(super) kind: EditKind,
    pub(super) lookups: Arc<BatchQueue<PendingLookup>>,
    patience: Duration,
    state: Mutex<EditorState>,
}

#[derive(Default)]
struct EditorState {
    offer: Option<Offer>,
    /// `None` before the caller is first polled, and from a wake until it is polled again.
    caller: Option<Waker>,
    is_gone: bool,
    has_lost_place: bool,
}

/// The entity as the edits before this one have left it.
pub(crate) struct Offer {
    pub found: Option<EntityResult>,
    /// Takes the new properties, or `None` if the edit changed nothing.
    pub edited: oneshot::Sender<Option<Bytes>>,
}

impl Editor {
    pub fn new(
        key: &RawKey,
        model: &'static Model,
        kind: EditKind,
        lookups: &Arc<BatchQueue<PendingLookup>>,
        places_lost: u32,
    ) -> Arc<Self> {
        Arc::new(Self {
            key: key.clone(),
            model,
            kind,
            lookups: lookups.clone(),
            patience: PATIENCE * (1 << places_lost.min(MAX_DOUBLINGS)),
            state: Mutex::default(),
        })
    }

    /// For the caller, on every poll.
    pub fn poll_offer(&self, cx: &Context<'_>) -> Option<Offer> {
        let mut state = self.state.lock();
        if !state.caller.as_ref().is_some_and(|caller| caller.will_wake(cx.waker())) {
            state.caller = Some(cx.waker().clone());
        }
        state.offer.take()
    }

    /// The caller has ended, or was dropped.
    pub fn leave(&self) {
        let mut state = self.state.lock();
        state.is_gone = true;
        state.offer = None;
    }

    /// Whether its edit was passed over, and must be queued again.
    pub fn has_lost_place(&self) -> bool {
        self.state.lock().has_lost_place
    }

    pub(super) fn is_gone(&self) -> bool {
        self.state.lock().is_gone
    }

    /// Has the caller edit `found`. `None` if it is gone, or was not polled in time.
    pub(super) async fn ask(
        &self,
        found: Option<&EntityResult>,
        deadline: Instant,
    ) -> Option<Option<Bytes>> {
        let (edited, mut answer) = oneshot::channel();
        {
            let mut state = self.state.lock();
            if state.is_gone || state.has_lost_place {
                return None;
            }
            state.offer = Some(Offer { found: found.cloned(), edited });
            Self::wake(state);
        }
        // The caller mostly answers before this task runs again, and a timer costs a system call.
        let_woken_task_run().await;
        match answer.try_recv() {
            Err(TryRecvError::Empty) => Box::pin(self.wait_for(answer, deadline)).await,
            answer => answer.ok(),
        }
    }

    async fn wait_for(
        &self,
        mut answer: oneshot::Receiver<Option<Bytes>>,
        deadline: Instant,
    ) -> Option<Option<Bytes>> {
        if let Ok(answer) =
            timeout_at(deadline.min(Instant::now() + self.patience), Pin::new(&mut answer)).await
        {
            return answer.ok();
        }
        tokio::task::yield_now().await;
        {
            // An edit that has started is waited for, however long it takes.
            let mut state = self.state.lock();
            state.has_lost_place = state.offer.take().is_some();
        }
        answer.await.ok()
    }

    /// Takes their places from those of `editors` that are not being polled, all in one wait.
    pub(super) async fn roll_call(editors: &[&Self], deadline: Instant) {
        editors.iter().for_each(|editor| Self::wake(editor.state.lock()));
        let Some(patience) = editors.iter().map(|editor| editor.patience).max() else { return };
        sleep_until(deadline.min(Instant::now() + patience)).await;
        tokio::task::yield_now().await;
        for editor in editors {
            let mut state = editor.state.lock();
            state.has_lost_place |= state.caller.is_none();
        }
    }

    fn wake(mut state: MutexGuard<'_, EditorState>) {
        let caller = state.caller.take();
        drop(state);
        caller.into_iter().for_each(Waker::wake);
    }
}

/// Goes to the back of the run queue. `yield_now` would also wait for the runtime to poll for I/O.
async fn let_woken_task_run() {
    let mut has_yielded = false;
    poll_fn(|cx| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await
}
