//! Which state of the database a read sees, and a transaction as the service knows it.

use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashSet;
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use super::call::RpcContext;
use super::failure::FailureClass;
use super::reply;
use super::request::{ReadRequest, Request};
use super::service::{Backend, Service};
use crate::error::{Error, Result};
use crate::pb;
use crate::tasks::Spawned;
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
}

impl Service {
    /// Sends a lookup, a query or an aggregation, with retries.
    pub async fn read(
        &self,
        request: ReadRequest,
        view: &View,
        context: &RpcContext,
    ) -> Result<Bytes> {
        let request = match view {
            View::Latest => request.latest(),
            View::At(time) => request.at(*time),
            View::Transaction(session) => return Box::pin(session.read(request, context)).await,
        };
        Ok(self.repeat(request, context).await?)
    }
}

/// One attempt at a transaction. It begins with its first read.
pub(crate) struct Session {
    service: Arc<Service>,
    options: pb::TransactionOptions,
    /// That of the whole transaction.
    pub context: RpcContext,
    /// Held by the read that begins it, since two at once would begin two.
    beginning: Arc<tokio::sync::Mutex<()>>,
    state: Mutex<SessionState>,
}

#[derive(Default)]
struct SessionState {
    id: Option<Bytes>,
    /// The contention that ended it, which the closure may have swallowed.
    lost: Option<Error>,
    ended: bool,
    /// Whether it has read a secret key, which the service may name in any later failure.
    secret: bool,
    written_kinds: HashSet<String>,
}

impl Session {
    pub fn new(
        service: Arc<Service>,
        mode: pb::transaction_options::Mode,
        context: RpcContext,
    ) -> Arc<Self> {
        Arc::new(Self {
            service,
            options: pb::TransactionOptions { mode: Some(mode) },
            context,
            beginning: Arc::default(),
            state: Mutex::default(),
        })
    }

    pub fn has_read_secret(&self) -> bool {
        self.state.lock().secret
    }

    /// The contention that ended it, if any did.
    pub fn lost(&self) -> Option<Error> {
        self.state.lock().lost.clone()
    }

    pub fn note_write(&self, kind: &str) {
        let kinds = &mut self.state.lock().written_kinds;
        if !kinds.contains(kind) {
            kinds.insert(kind.to_owned());
        }
    }

    /// Refuses a query that would miss this transaction's writes. The empty kind is every kind.
    pub fn check_unwritten(&self, kind: &str) -> Result<()> {
        let kinds = &self.state.lock().written_kinds;
        if kinds.contains(kind) || (kind.is_empty() && !kinds.is_empty()) {
            return Err(Error::misuse(
                "a query cannot see what its transaction has written to this kind: query first, \
                 then write",
            ));
        }
        Ok(())
    }

    /// Its ID once it has begun. It fails if the transaction can take no more reads.
    fn id(&self) -> Result<Option<Bytes>> {
        let state = self.state.lock();
        if state.ended {
            return Err(Error::misuse("this query's transaction has ended"));
        }
        match &state.lost {
            Some(error) => Err(error.clone()),
            None => Ok(state.id.clone()),
        }
    }

    async fn read(
        self: &Arc<Self>,
        mut request: ReadRequest,
        context: &RpcContext,
    ) -> Result<Bytes> {
        {
            let mut state = self.state.lock();
            state.secret |= request.kind().secret;
            request.kind().secret = state.secret;
        }
        let context = RpcContext { deadline: self.context.deadline, ..context.clone() };
        loop {
            let beginning = self.beginning.clone().lock_owned().await;
            if let Some(id) = self.id()? {
                drop(beginning);
                return self.send(request.in_transaction(&id), &context).await;
            }
            if self.service.backend != Backend::Emulator {
                return self.begin(request.beginning(&self.options), beginning, context).await;
            }
            // The Firestore emulator leaks the locks of a read that begins a transaction.
            let begin = Request::begin(&self.service.root, &self.options);
            self.begin(begin, beginning, context.clone()).await?;
        }
    }

    /// Sends the request that begins the transaction. That is done in a task, so that the ID
    /// arrives and is rolled back even if the caller is dropped.
    async fn begin(
        self: &Arc<Self>,
        request: Request,
        beginning: OwnedMutexGuard<()>,
        context: RpcContext,
    ) -> Result<Bytes> {
        let session = self.clone();
        let mut task = self.service.tasks.spawn(async move {
            let _beginning = beginning;
            let rpc = request.kind.rpc;
            let reply = session.send(request, &context).await?;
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
        if state.ended {
            drop(state);
            self.abandon();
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
        if let Some(id) = self.end() {
            self.roll_back(&id);
        }
    }

    /// Its failure is ignored, since the service drops the locks by itself after a minute.
    pub fn roll_back(&self, id: &[u8]) -> Spawned<()> {
        let service = self.service.clone();
        let context = service.background(&self.context);
        let request = Request::rollback(&service.root, id);
        self.service.tasks.spawn(async move { _ = service.repeat(request, &context).await })
    }
}
