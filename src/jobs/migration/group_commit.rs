//! Lets concurrent writes share one transaction, and its one read of the phase.
//!
//! Each key's writes are staged for the route that is expected, from reads that take no locks. A
//! task then reads the phase, and commits those whose route that confirms. It never waits for a
//! caller, so one that is paused holds no lock.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use futures::future::{BoxFuture, join};
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::backfill::is_about_data;
use super::key_queue::{Caller, KeyQueues};
use super::route::{Route, Source};
use super::{Mapping, Migration};
use crate::client::internal::{Staged, Turn};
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
    pub db: Datastore,
    pub queues: KeyQueues,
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

    bytes: usize,
}

/// What one key's run of callers writes. A key has one at a time.
struct PendingWrite {
    key: Key<Record>,
    route: Route,
    staged: Arc<Staged>,
    callers: Vec<Caller>,
    reply: Mutex<Option<oneshot::Sender<Result<Verdict>>>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Verdict {
    Stored,
    /// It must be staged again, as the phase gives it another route, or it clashes with another write.
    LeftOut,
}

/// Whether each write is judged on its own before it joins the commit, which takes more reads.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Screening {
    Off,
    On,
}

impl Committer {
    pub fn new(db: &Datastore) -> Self {
        let db = db.on_behalf_of(std::iter::empty());
        Self { db, queues: KeyQueues::default(), open_group: Mutex::default() }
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
        self.writes.len() < MAX_WRITES && self.bytes + write.staged.size() <= MAX_BYTES
    }

    fn push(&mut self, write: PendingWrite) {
        self.bytes += write.staged.size();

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
        self.callers.iter().any(Caller::is_waiting)
    }

    /// Adds it to the transaction, unless its callers have given up.
    fn send(&self, tx: &Transaction) -> Result<Verdict> {
        if self.callers.iter().any(Caller::put_in_doubt) {
            self.staged.add_to(tx).map(|()| Verdict::Stored)
        } else {
            Ok(Verdict::LeftOut)
        }
    }

    fn note_not_stored(&self) {
        // Of several, one that gives up may yet be stored with the others.
        if let [only] = &self.callers[..] {
            only.note_not_stored();
        }
    }

    fn answer(&self, result: Result<Verdict>) {
        if let Some(reply) = self.reply.lock().take() {
            let _ = reply.send(result);
        }
    }
}

impl<M: Mapping> Migration<M> {
    /// Commits what `callers` have staged, together with other keys' writes.
    pub(super) async fn commit(
        &self,
        key: &Key<M::New>,
        route: Route,
        staged: Arc<Staged>,
        callers: Vec<Caller>,
    ) -> Result<Verdict> {
        let (reply, verdict) = oneshot::channel();
        let reply = Mutex::new(Some(reply));
        let write = PendingWrite { key: key.untyped(), route, staged, callers, reply };
        if let Some(group) = self.committer.enqueue(write) {
            let this = self.clone();
            self.db
                .spawn(async move { this.commit_group(&|| group.close(), Screening::Off).await });
        }
        verdict.await.unwrap_or_else(|_| Err(Error::outcome_unknown(Error::runtime_ended())))
    }

    /// Commits the writes and answers their callers. If some are at fault, they are screened out,
    /// and failing that each half tries on its own. So each of those fails alone.
    fn commit_group<'a>(
        &'a self,
        writes: &'a (dyn Fn() -> &'a [PendingWrite] + Sync),
        screening: Screening,
    ) -> BoxFuture<'a, ()> {
        Box::pin(async move {
            let committed = self.try_to_commit(writes, screening).await;
            let writes = writes();
            match committed {
                Ok(Some(verdicts)) => {
                    writes.iter().zip(verdicts).for_each(|(write, it)| write.answer(it))
                }
                Err(error) if writes.len() == 1 || !is_about_one_write(&error) => {
                    writes.iter().for_each(|write| write.answer(Err(error.clone())))
                }
                Err(_) if screening == Screening::Off => {
                    writes.iter().for_each(PendingWrite::note_not_stored);
                    self.commit_group(&|| writes, Screening::On).await
                }
                Ok(None) | Err(_) => {
                    writes.iter().for_each(PendingWrite::note_not_stored);
                    let commit_half = async |half: &[PendingWrite]| {
                        if half.iter().any(PendingWrite::is_awaited) {
                            self.commit_group(&|| half, screening).await;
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
        screening: Screening,
    ) -> Result<Option<Vec<Result<Verdict>>>> {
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
            // Only on its right route does a refusal say anything about a write.
            let routed = || writes().iter().enumerate().filter(|(at, it)| it.route == routes[*at]);
            let staged = Vec::from_iter(routed().map(|(_, write)| &*write.staged));
            let turns = match screening {
                Screening::Off => vec![Ok(Turn::Now); staged.len()],
                Screening::On => self.committer.db.screen(&staged).await?,
            };
            let mut verdicts = vec![Ok(Verdict::LeftOut); routes.len()];
            for ((at, write), turn) in routed().zip(turns) {
                match turn {
                    Ok(Turn::Now) => verdicts[at] = Ok(write.send(tx)?),
                    Ok(Turn::Later) => {}
                    Err(refusal) => verdicts[at] = Err(refusal),
                }
            }
            Ok(Some(verdicts))
        };
        self.committer.db.transaction(commit).await
    }
}

fn is_about_one_write(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Conflict | ErrorKind::AlreadyExists) || is_about_data(error)
}
