//! Where the callers that write one entity wait, and meet the task that writes for them.
//!
//! A write's edit is its caller's closure, and may borrow, so it can run only in the caller's future.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout, timeout_at};

use super::found::{Found, Reads};
use super::route::Route;
use crate::client::internal::Staged;
use crate::error::{Error, Result};
use crate::model::{Key, Record};

/// A caller that takes no offer for this long may no longer be polled, so the others go on.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct KeyQueues(Mutex<HashMap<Key<Record>, mpsc::UnboundedSender<Caller>>>);

/// The callers of one key, in order, which one task serves.
pub(super) struct Line {
    key: Key<Record>,
    pub callers: VecDeque<Caller>,
    arrivals: mpsc::UnboundedReceiver<Caller>,
}

/// A caller, as the task sees it.
#[derive(Clone)]
pub(super) struct Caller {
    pub reads: Reads,
    deadline: Instant,
    inbox: mpsc::UnboundedSender<Message>,
    /// Whether its write may be stored even if it gives up.
    is_in_doubt: Arc<Mutex<bool>>,
}

/// A caller's own end of its place in line.
pub(super) struct Place {
    deadline: Instant,
    inbox: mpsc::UnboundedReceiver<Message>,
    is_in_doubt: Arc<Mutex<bool>>,
}

enum Message {
    /// It is empty if the task has taken it back.
    Offer(Arc<Mutex<Option<Offer>>>),
    LostPlace,
    Outcome(Result<()>),
}

/// Asks a caller to stage its write on what the writes before it leave.
pub(super) struct Offer {
    pub route: Route,
    pub found: Found,
    pub reply: oneshot::Sender<Staged>,
}

pub(super) enum Event {
    Offer(Offer),
    /// Nothing of its write is stored, and it must queue again.
    LostPlace,
    /// What became of the write that it staged last.
    Outcome(Result<()>),
}

pub(super) enum Answer {
    Staged(Staged),
    Gone,
    NotPolled,
}

impl KeyQueues {
    /// Takes the last place in the key's line. If it had none, this also returns the new line, which
    /// needs a task.
    pub fn join(&self, key: Key<Record>, reads: Reads, deadline: Instant) -> (Place, Option<Line>) {
        let (sender, inbox) = mpsc::unbounded_channel();
        let place = Place { deadline, inbox, is_in_doubt: Arc::default() };
        let is_in_doubt = place.is_in_doubt.clone();
        let caller = Caller { reads, deadline, inbox: sender, is_in_doubt };
        let mut queues = self.0.lock();
        if queues.get(&key).is_some_and(|queue| queue.send(caller.clone()).is_ok()) {
            return (place, None);
        }
        let (queue, arrivals) = mpsc::unbounded_channel();
        queues.insert(key.clone(), queue);
        (place, Some(Line { key, callers: [caller].into(), arrivals }))
    }

    /// Brings the line up to date, and returns its latest deadline. If nobody waits, the line ends.
    pub fn refill(&self, line: &mut Line) -> Option<Instant> {
        let mut queues = self.0.lock();
        line.callers.extend(std::iter::from_fn(|| line.arrivals.try_recv().ok()));
        line.callers.retain(Caller::is_waiting);
        if line.callers.is_empty() {
            queues.remove(&line.key);
        }
        line.callers.iter().map(|caller| caller.deadline).max()
    }
}

impl Caller {
    pub fn is_waiting(&self) -> bool {
        !self.inbox.is_closed()
    }

    pub async fn ask(&self, route: Route, found: &Found) -> Answer {
        let (reply, mut staged) = oneshot::channel();
        let offer = Arc::new(Mutex::new(Some(Offer { route, found: found.clone(), reply })));
        let unanswered = Arc::downgrade(&offer);
        let _ = self.inbox.send(Message::Offer(offer));
        let staged = match timeout(PATIENCE, &mut staged).await {
            Ok(staged) => staged,
            Err(_) if unanswered.upgrade().is_some_and(|it| it.lock().take().is_some()) => {
                return Answer::NotPolled;
            }
            // An edit that has started is waited for, however long it takes.
            Err(_) => staged.await,
        };
        staged.map_or(Answer::Gone, Answer::Staged)
    }

    /// Notes that its write may be stored from now on, unless it has given up. It returns whether
    /// it still waits.
    pub fn put_in_doubt(&self) -> bool {
        let mut is_in_doubt = self.is_in_doubt.lock();
        let is_waiting = self.is_waiting();
        *is_in_doubt |= is_waiting;
        is_waiting
    }

    pub fn note_not_stored(&self) {
        *self.is_in_doubt.lock() = false;
    }

    pub fn lose_place(self) {
        let _ = self.inbox.send(Message::LostPlace);
    }

    pub fn answer(&self, outcome: Result<()>) {
        let _ = self.inbox.send(Message::Outcome(outcome));
    }
}

impl Place {
    /// At the deadline, this is an outcome that says whether the write may be stored.
    pub async fn next_event(&mut self) -> Event {
        let cause = loop {
            match timeout_at(self.deadline, self.inbox.recv()).await {
                Ok(Some(Message::Outcome(outcome))) => return Event::Outcome(outcome),
                Ok(None) => break Error::runtime_ended(),
                Ok(Some(Message::LostPlace)) if Instant::now() < self.deadline => {
                    return Event::LostPlace;
                }
                Ok(Some(Message::Offer(offer))) if Instant::now() < self.deadline => {
                    if let Some(offer) = offer.lock().take() {
                        return Event::Offer(offer);
                    }
                }
                Ok(Some(_)) | Err(_) => break Error::timeout("before the write was confirmed"),
            }
        };
        // From here on the write is not sent, unless it is in doubt already.
        self.inbox.close();
        let is_in_doubt = *self.is_in_doubt.lock();
        while let Ok(message) = self.inbox.try_recv() {
            if let Message::Outcome(outcome) = message {
                return Event::Outcome(outcome);
            }
        }
        Event::Outcome(Err(if is_in_doubt { Error::outcome_unknown(cause) } else { cause }))
    }
}
