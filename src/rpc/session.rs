//! Which state of the database a read sees, and a transaction as the service knows it.

use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashSet;
use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::sync::Notify;

use super::call::{RpcContext, RpcPurpose};
use super::dropped::DroppedSoFar;
use super::failure::FailureClass;
use super::hedge::Answer;
use super::locks::LockTarget;
use super::reply;
use super::request::{ReadRequest, Request};
use super::service::{Backend, Service};
use crate::error::{Error, ErrorKind, Result};
use crate::pb;
use crate::pb::transaction_options::Mode;
use crate::tasks::Spawned;
use crate::wire::partition::Partition;
use crate::wire::time::Micros;

#[derive(Clone, Default)]
pub(crate) enum View {
    #[default]
    Latest,
    At(Micros),
    Transaction(Arc<Session>),
}

impl View {
    /// This view, or the snapshot that a reply came from if this one would move on.
    pub fn pinned(&self, read_time: Option<Micros>) -> Self {
        match (self, read_time) {
            (Self::Latest, Some(time)) => Self::At(time),
            _ => self.clone(),
        }
    }

    /// Notes the time that a reply in this view was read at.
    #[inline]
    pub fn note_read_time(&self, read_time: Option<Micros>) {
        if let Self::Transaction(session) = self {
            let first = &mut session.state.lock().first_read_time;
            *first = first.or(read_time);
        }
    }
}

impl Service {
    /// Sends a lookup, a query or an aggregation, with retries.
    pub async fn read(
        &self,
        request: ReadRequest,
        view: &View,
        context: &RpcContext,
    ) -> Result<Answer> {
        let request = match view {
            View::Latest => request.latest(),
            View::At(time) => request.at(*time),
            View::Transaction(session) => {
                let bytes = session.read(request, context).await?;
                return Ok(Answer { bytes, is_doubled: false });
            }
        };
        Ok(self.until_answered(request, context).await?)
    }
}

/// One attempt at a transaction. It begins with its first read.
pub(crate) struct Session {
    service: Arc<Service>,
    options: pb::TransactionOptions,
    /// That of the whole transaction.
    pub context: RpcContext,
    /// The dropped writes that it must come after.
    dropped: DroppedSoFar,
    beginning_ended: Notify,
    state: Mutex<SessionState>,
}

#[derive(Default)]
struct SessionState {
    id: Option<Bytes>,
    /// Whether a request to begin it is on its way. A second would begin another.
    is_beginning: bool,
    /// What it has locked, or is about to.
    locked: HashSet<LockTarget>,
    /// What the library has read for it without a lock.
    unlocked: HashSet<LockTarget>,
    /// The contention that ended it, which the closure may have swallowed.
    lost: Option<Error>,
    ended: bool,
    first_read_time: Option<Micros>,
    /// Whether it has read a secret key, which the service may name in any later failure.
    secret: bool,
    /// The queries that would miss its writes.
    written_kinds: HashSet<LockTarget>,
}

enum Progress {
    NotBegun,
    Beginning,
    Begun(Bytes),
}

impl SessionState {
    /// Fails if the transaction can take no more reads.
    fn check_open(&self) -> Result<()> {
        if self.ended {
            return Err(Error::misuse("this transaction has ended"));
        }
        self.lost.clone().map_or(Ok(()), Err)
    }

    /// The one caller who is told `NotBegun` must begin it.
    fn progress(&mut self) -> Result<Progress> {
        self.check_open()?;
        Ok(match &self.id {
            Some(id) => Progress::Begun(id.clone()),
            None if std::mem::replace(&mut self.is_beginning, true) => Progress::Beginning,
            None => Progress::NotBegun,
        })
    }
}

/// Lets the other reads go on, however the request that begins a session ends.
struct Beginning(Arc<Session>);

impl Drop for Beginning {
    fn drop(&mut self) {
        self.0.state.lock().is_beginning = false;
        self.0.beginning_ended.notify_waiters();
    }
}

impl Session {
    pub fn new(
        service: Arc<Service>,
        mode: Mode,
        dropped: DroppedSoFar,
        context: RpcContext,
    ) -> Arc<Self> {
        Arc::new(Self {
            service,
            options: pb::TransactionOptions { mode: Some(mode) },
            context,
            dropped,
            beginning_ended: Notify::new(),
            state: Mutex::default(),
        })
    }

    /// For a read-only one that has read.
    pub fn snapshot_time(&self) -> Option<Micros> {
        self.first_read_time().filter(|_| !self.takes_locks())
    }

    /// In an optimistic database, all its reads see the state of this time.
    pub fn first_read_time(&self) -> Option<Micros> {
        self.state.lock().first_read_time
    }

    pub fn has_read_secret(&self) -> bool {
        self.state.lock().secret
    }

    /// The contention that ended it, if any did.
    pub fn lost(&self) -> Option<Error> {
        self.state.lock().lost.clone()
    }

    /// Refuses a write that comes after its end.
    pub fn note_write(&self, partition: &Partition, kind: &str) -> Result<()> {
        let mut state = self.state.lock();
        if state.ended {
            return state.check_open();
        }
        state.written_kinds.extend([kind, ""].map(|kind| LockTarget::kind(partition, kind)));
        Ok(())
    }

    /// Refuses a query that would miss this transaction's writes. The empty kind is every kind.
    pub fn check_unwritten(&self, partition: &Partition, kind: &str) -> Result<()> {
        if self.state.lock().written_kinds.contains(&LockTarget::kind(partition, kind)) {
            return Err(Error::misuse(
                "a query cannot see what its transaction has written to this kind: query first, \
                 then write",
            ));
        }
        Ok(())
    }

    pub fn has_locked(&self, target: LockTarget) -> bool {
        self.state.lock().locked.contains(&target)
    }

    pub fn note_unlocked_read(&self, target: LockTarget) {
        self.state.lock().unlocked.insert(target);
    }

    pub fn has_read_unlocked(&self, target: LockTarget) -> bool {
        self.state.lock().unlocked.contains(&target)
    }

    /// Waits for the dropped writes to `targets`, which a read is about to lock.
    pub(super) async fn before_locking(
        &self,
        mut targets: SmallVec<[LockTarget; 1]>,
    ) -> Result<()> {
        if !self.takes_locks() {
            return Ok(());
        }
        self.come_after_dropped(&targets).await?;
        let mut state = self.state.lock();
        state.check_open()?;
        targets.retain(|target| state.locked.insert(*target));
        self.service.locks.note_taken(targets.into_iter());
        Ok(())
    }

    /// Waits for the dropped writes to `targets`. Those may be waiting for this transaction's
    /// locks, so if it has any it gives them up first, and must run again.
    pub async fn come_after_dropped(&self, targets: &[LockTarget]) -> Result<()> {
        if !self.service.dropped.any_on(self.dropped, targets) {
            return Ok(());
        }
        if !self.state.lock().locked.is_empty() {
            let message = "the transaction gave way to an earlier write";
            self.give_up(Error::new(ErrorKind::Contention, message));
        }
        Box::pin(self.service.dropped.wait_for(self.dropped, targets)).await;
        self.state.lock().check_open()
    }

    fn takes_locks(&self) -> bool {
        matches!(self.options.mode, Some(Mode::ReadWrite(_)))
    }

    /// Frees its locks, unless it has ended. The closure then runs again, as after contention.
    pub fn give_up(&self, reason: Error) {
        let mut state = self.state.lock();
        if !state.ended && self.takes_locks() {
            state.lost.get_or_insert(reason);
            drop(state);
            self.release();
        }
    }

    async fn read(
        self: &Arc<Self>,
        mut request: ReadRequest,
        context: &RpcContext,
    ) -> Result<Bytes> {
        if let Some(kind) = request.queried() {
            self.before_locking([kind].into()).await?;
        }
        {
            let mut state = self.state.lock();
            state.secret |= request.kind().secret;
            request.kind().secret = state.secret;
        }
        let context = RpcContext { deadline: self.context.deadline, ..context.clone() };
        loop {
            let beginning_ended = self.beginning_ended.notified();
            let progress = self.state.lock().progress()?;
            match progress {
                Progress::Begun(id) => {
                    return Box::pin(self.send(request.in_transaction(&id), &context)).await;
                }
                Progress::Beginning => beginning_ended.await,
                Progress::NotBegun if self.can_begin_with_read() => {
                    return self.begin(request.beginning(&self.options), context).await;
                }
                Progress::NotBegun => {
                    let begin = Request::begin(&self.service.root, &self.options);
                    self.begin(begin, context.clone()).await?;
                }
            }
        }
    }

    /// That saves a round trip. But if its reply is lost, its locks stay until they expire, and
    /// the Firestore emulator always leaks them.
    fn can_begin_with_read(&self) -> bool {
        self.service.backend != Backend::Emulator
            && !(self.takes_locks() && self.service.trouble.is_unreliable())
    }

    /// Sends the request that begins the transaction. That is done in a task, so that the ID
    /// arrives and is rolled back even if the caller is dropped.
    async fn begin(self: &Arc<Self>, request: Request, context: RpcContext) -> Result<Bytes> {
        let beginning = Beginning(self.clone());
        let mut task = self.service.tasks.spawn(async move {
            let Beginning(session) = &beginning;
            let rpc = request.kind.rpc;
            let reply = session.send(request, &context.in_task()).await?;
            session.note_begun(reply::transaction_id(rpc, &reply)?);
            Ok(reply)
        });
        task.join().await?
    }

    async fn send(&self, request: Request, context: &RpcContext) -> Result<Bytes> {
        self.service.repeat(request, context).await.map_err(|failure| {
            let error = failure.to_error();
            if failure.class() == FailureClass::Contention {
                self.state.lock().lost = Some(error.clone());
            }
            error
        })
    }

    fn note_begun(&self, id: &[u8]) {
        let mut state = self.state.lock();
        state.id = Some(Bytes::copy_from_slice(id));
        if state.check_open().is_err() {
            drop(state);
            self.release();
        }
    }

    /// Stops further reads. Whoever gets the ID must commit it or roll it back.
    pub fn end(&self) -> Option<Bytes> {
        let mut state = self.state.lock();
        state.ended = true;
        state.id.take()
    }

    /// Ends it, and starts a rollback if it has begun and nobody has its ID.
    pub fn abandon(&self) {
        self.state.lock().ended = true;
        self.release();
    }

    fn release(&self) {
        let mut state = self.state.lock();
        let id = state.id.take();
        self.service.locks.note_freed(state.locked.drain());
        drop(state);
        if let Some(id) = id {
            self.roll_back(&id);
        }
    }

    /// Its failure is ignored, since the service drops the locks by itself after a minute.
    pub fn roll_back(&self, id: &[u8]) -> Spawned<()> {
        let service = self.service.clone();
        let context = service.background(&self.context).in_task();
        let context = RpcContext { purpose: RpcPurpose::Settling, ..context };
        let request = Request::rollback(&service.root, id);
        self.service.tasks.spawn(async move { _ = service.repeat(request, &context).await })
    }
}
