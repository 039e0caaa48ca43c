//! Lets concurrent writes share one transaction, and its one read of the phase.
//!
//! A caller stages its write for the route that it expects, from reads that take no locks. A task
//! then reads the phase, and commits those writes whose route that confirms. It never waits for a
//! caller, so one that is paused holds no lock.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use foldhash::HashSet;
use futures::future::{BoxFuture, join};
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};

use super::backfill::is_about_data;
use super::key_queue::{Committing, KeyQueues, Turn};
use super::route::{Route, Source};
use super::{Mapping, Migration};
use crate::client::internal::Staged;
use crate::client::{Datastore, Transaction};
use crate::error::{Error, ErrorKind, Result};
use crate::model::{Key, Record};

/// Each has up to two mutations.
pub(super) const MAX_WRITES: usize = 250;
const MAX_BYTES: usize = 3 << 20;
/// A group takes writes until it has read the phase, unless that takes longer than this.
const MAX_OPEN: Duration = Duration::from_millis(50);
/// A group that has failed this often is split, since one of its entities may be locked or hot.
const RUNS_TOGETHER: usize = 2;

pub(super) struct Committer {
    /// For calls that have been let in, which `close` does not refuse.
    db: Datastore,
    queues: KeyQueues,
    open_group: Mutex<Weak<Group>>,
}

/// The writes of one transaction.
struct Group {
    opened: Instant,
    /// `None` once it is closed.
    joined: Mutex<Option<Joined>>,
    writes: OnceLock<Vec<PendingWrite>>,
}

#[derive(Default)]
struct Joined {
    writes: Vec<PendingWrite>,
    keys: HashSet<Key<Record>>,
    bytes: usize,
}

struct PendingWrite {
    key: Key<Record>,
    route: Route,
    staged: Staged,
    /// Whether it is in a commit that may be applied.
    is_sent: Arc<Mutex<bool>>,
    caller: Mutex<Option<(oneshot::Sender<Result<Verdict>>, Committing)>>,
}

#[derive(Clone, Copy)]
enum Verdict {
    Stored,
    /// It was left out, because the phase gives it another route.
    WrongRoute,
}

impl Committer {
    pub fn new(db: &Datastore) -> Self {
        let db = db.on_behalf_of(std::iter::empty());
        Self { db, queues: KeyQueues::default(), open_group: Mutex::default() }
    }

    pub fn source(&self) -> Source<'_> {
        Source::Latest(&self.db)
    }

    /// Adds a write to the open group. If that has no place for it, this returns a new group.
    fn enqueue(&self, write: PendingWrite) -> Option<Arc<Group>> {
        let mut open = self.open_group.lock();
        if let Some(group) = open.upgrade().filter(|group| group.opened.elapsed() < MAX_OPEN)
            && let Some(joined) = group.joined.lock().as_mut().filter(|it| it.has_place(&write))
        {
            joined.push(write);
            return None;
        }
        let mut joined = Joined::default();
        joined.push(write);
        let joined = Mutex::new(Some(joined));
        let group = Arc::new(Group { opened: Instant::now(), joined, writes: OnceLock::new() });
        *open = Arc::downgrade(&group);
        Some(group)
    }
}

impl Joined {
    fn has_place(&self, write: &PendingWrite) -> bool {
        self.writes.len() < MAX_WRITES
            && self.bytes + write.staged.size() <= MAX_BYTES
            && !self.keys.contains(&write.key)
    }

    fn push(&mut self, write: PendingWrite) {
        self.bytes += write.staged.size();
        self.keys.insert(write.key.clone());
        self.writes.push(write);
    }
}

impl Group {
    fn close(&self) -> &[PendingWrite] {
        self.writes.get_or_init(|| self.joined.lock().take().unwrap_or_default().writes)
    }
}

impl PendingWrite {
    fn is_awaited(&self) -> bool {
        self.caller.lock().as_ref().is_some_and(|(reply, _)| !reply.is_closed())
    }

    /// Adds it to the transaction, unless its caller has given up or its route is not `route`.
    fn send(&self, tx: &Transaction, route: Route) -> Result<Verdict> {
        let mut is_sent = self.is_sent.lock();
        *is_sent = route == self.route && self.is_awaited();
        if *is_sent {
            self.staged.add_to(tx).map(|()| Verdict::Stored)
        } else {
            Ok(Verdict::WrongRoute)
        }
    }

    fn note_not_stored(&self) {
        *self.is_sent.lock() = false;
    }

    fn answer(&self, result: Result<Verdict>) {
        if let Some((reply, _committing)) = self.caller.lock().take() {
            let _ = reply.send(result);
        }
    }
}

impl<M: Mapping> Migration<M> {
    /// Commits what `stage` gives for the key's route. It runs again if the route has changed, or
    /// what it read has.
    pub(super) async fn write<T, F>(
        &self,
        key: &Key<M::New>,
        stage: impl Fn(Route) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<(Staged, T)>>,
    {
        let deadline = self.db.begin_write()?;
        let _running = self.db.keep_open();
        let turn = timeout_at(deadline, self.committer.queues.turn(&key.untyped())).await;
        let turn = turn.map_err(|_| Error::timeout("behind earlier writes to the entity"))?;
        let mut retries = self.db.retries(deadline);
        loop {
            let planned = timeout_at(deadline, self.plan(key, &stage)).await;
            let (route, (staged, output)) =
                planned.map_err(|_| Error::timeout("while reading the entity"))??;
            match self.commit(key, route, staged, &turn, deadline).await {
                Ok(Verdict::Stored) => return Ok(output),
                Ok(Verdict::WrongRoute) => {}
                Err(error) => retries.after_lost_race(error.with_key(&key.raw)).await?,
            }
        }
    }

    /// Stages a write for the state that was last seen. A refusal stands only if that state's route
    /// still holds.
    async fn plan<S, F>(&self, key: &Key<M::New>, stage: impl Fn(Route) -> F) -> Result<(Route, S)>
    where
        F: Future<Output = Result<S>>,
    {
        let source = self.committer.source();
        let mut route = match self.route(source, &self.last_seen_state(), key).await {
            Ok(route) => route,
            // In the last phase a key needs no old one.
            Err(_) => self.route(source, &self.state().await?, key).await?,
        };
        loop {
            let refusal = match stage(route).await {
                Ok(staged) => return Ok((route, staged)),
                Err(error) if error.is_transient() => return Err(error),
                Err(refusal) => refusal,
            };
            let current = self.route(source, &self.state().await?, key).await?;
            if std::mem::replace(&mut route, current) == current {
                return Err(refusal);
            }
        }
    }

    async fn commit(
        &self,
        key: &Key<M::New>,
        route: Route,
        staged: Staged,
        turn: &Arc<Turn>,
        deadline: Instant,
    ) -> Result<Verdict> {
        let (reply, mut outcome) = oneshot::channel();
        let is_sent = Arc::<Mutex<bool>>::default();
        let caller = Mutex::new(Some((reply, Committing::new(turn))));
        let write =
            PendingWrite { key: key.untyped(), route, staged, is_sent: is_sent.clone(), caller };
        if let Some(group) = self.committer.enqueue(write) {
            let this = self.clone();
            self.db.spawn(async move { this.commit_group(&|| group.close()).await });
        }
        let cause = match timeout_at(deadline, &mut outcome).await {
            Ok(Ok(result)) => return result,
            Ok(Err(_)) => Error::runtime_ended(),
            Err(_) => Error::timeout("while the write was being stored"),
        };
        // From here on the write is not sent, if it has not been.
        outcome.close();
        if let Ok(result) = outcome.try_recv() {
            return result;
        }
        Err(if *is_sent.lock() { Error::outcome_unknown(cause) } else { cause })
    }

    /// Commits the writes and answers their callers. If one of them is at fault, each half tries on
    /// its own, so that it fails alone.
    fn commit_group<'a>(
        &'a self,
        writes: &'a (dyn Fn() -> &'a [PendingWrite] + Sync),
    ) -> BoxFuture<'a, ()> {
        Box::pin(async move {
            let committed = self.try_to_commit(writes).await;
            let writes = writes();
            match committed {
                Ok(Some(verdicts)) => {
                    writes.iter().zip(verdicts).for_each(|(write, it)| write.answer(Ok(it)))
                }
                Err(error) if writes.len() == 1 || !is_about_one_write(&error) => {
                    writes.iter().for_each(|write| write.answer(Err(error.clone())))
                }
                Ok(None) | Err(_) => {
                    writes.iter().for_each(PendingWrite::note_not_stored);
                    let commit_half = async |half: &[PendingWrite]| {
                        if half.iter().any(PendingWrite::is_awaited) {
                            self.commit_group(&|| half).await;
                        }
                    };
                    let (first, second) = writes.split_at(writes.len() / 2);
                    join(commit_half(first), commit_half(second)).await;
                }
            }
        })
    }

    /// A verdict for each write, or `None` if they should be split.
    async fn try_to_commit<'a>(
        &self,
        writes: &(dyn Fn() -> &'a [PendingWrite] + Sync),
    ) -> Result<Option<Vec<Verdict>>> {
        let runs = AtomicUsize::new(0);
        let commit = async |tx: &Transaction| {
            let earlier_runs = runs.fetch_add(1, Relaxed);
            if earlier_runs > 0 {
                writes().iter().for_each(PendingWrite::note_not_stored);
            }
            if earlier_runs >= RUNS_TOGETHER && writes().len() > 1 {
                return Ok(None);
            }
            let state = self.state_in(tx).await?;
            let keys = writes().iter().map(|write| write.key.cast()).collect::<Result<Vec<_>>>()?;
            let routes = self.routes(Source::Transaction(tx), &state, &keys).await?;
            let verdicts = writes().iter().zip(routes).map(|(write, route)| write.send(tx, route));
            verdicts.collect::<Result<_>>().map(Some)
        };
        self.committer.db.transaction(commit).await
    }
}

fn is_about_one_write(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Conflict | ErrorKind::AlreadyExists) || is_about_data(error)
}
