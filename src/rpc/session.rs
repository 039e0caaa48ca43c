//! Which state of the database a read sees, and a transaction as the service knows it.

use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashSet;
use parking_lot::Mutex;
use prost::Message;

use super::failure::Verdict;
use super::service::{Backend, Errand, Service};
use crate::error::{Error, Result};
use crate::pb;
use crate::pb::read_options::ConsistencyType;
use crate::tasks::Spawned;
use crate::transport::{Rpc, RpcFailure};
use crate::wire::protobuf::{Fields, Malformed, Put};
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
    pub fn pinned(&self, read_time: Option<prost_types::Timestamp>) -> Self {
        match (self, read_time) {
            (Self::Latest, Some(time)) => Self::At(Micros::from_pb(time)),
            _ => self.clone(),
        }
    }
}

fn with_options(mut request: Vec<u8>, consistency: ConsistencyType) -> Bytes {
    request.put_bytes(1, &pb::ReadOptions { consistency_type: Some(consistency) }.encode_to_vec());
    request.into()
}

impl Service {
    /// Sends a lookup, a query or an aggregation, all of which keep their options in field 1.
    pub async fn read(
        &self,
        rpc: Rpc,
        request: Vec<u8>,
        view: &View,
        errand: &Errand,
    ) -> Result<Bytes> {
        let request = match view {
            View::Latest => request.into(),
            View::At(time) => with_options(request, ConsistencyType::ReadTime(time.to_pb())),
            View::Transaction(session) => {
                return Box::pin(session.read(rpc, request, errand)).await;
            }
        };
        self.repeat(rpc, request, errand, false)
            .await
            .map_err(|failure| failure.to_error(errand.secret))
    }
}

/// One attempt at a transaction. It begins with its first read.
pub(crate) struct Session {
    service: Arc<Service>,
    options: pb::TransactionOptions,
    /// Held by the read that begins it, since two at once would begin two.
    beginning: Arc<tokio::sync::Mutex<()>>,
    state: Mutex<State>,
}

struct State {
    errand: Errand,
    id: Option<Bytes>,
    /// The contention that ended it, which the closure may have swallowed.
    lost: Option<Error>,
    ended: bool,
    written_kinds: HashSet<String>,
}

impl Session {
    pub fn new(
        service: Arc<Service>,
        mode: pb::transaction_options::Mode,
        errand: Errand,
    ) -> Arc<Self> {
        let state =
            State { errand, id: None, lost: None, ended: false, written_kinds: HashSet::default() };
        let options = pb::TransactionOptions { mode: Some(mode) };
        Arc::new(Self { service, options, beginning: Arc::default(), state: Mutex::new(state) })
    }

    /// The transaction's own errand, which is secret once any of its reads was.
    pub fn errand(&self) -> Errand {
        self.state.lock().errand.clone()
    }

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
    pub fn require_unwritten(&self, kind: &str) -> Result<()> {
        let kinds = &self.state.lock().written_kinds;
        if kinds.contains(kind) || (kind.is_empty() && !kinds.is_empty()) {
            let message = "a query cannot see what its transaction has written to this kind: query first, then write";
            return Err(Error::misuse(message));
        }
        Ok(())
    }

    fn id(&self) -> Result<Option<Bytes>> {
        match &*self.state.lock() {
            State { ended: true, .. } => Err(Error::misuse("this query's transaction has ended")),
            State { lost: Some(error), .. } => Err(error.clone()),
            State { id, .. } => Ok(id.clone()),
        }
    }

    async fn read(
        self: &Arc<Self>,
        rpc: Rpc,
        mut request: Vec<u8>,
        errand: &Errand,
    ) -> Result<Bytes> {
        let errand = {
            let own = &mut self.state.lock().errand;
            own.secret |= errand.secret;
            Errand { deadline: own.deadline, secret: own.secret, ..errand.clone() }
        };
        loop {
            let beginning = self.beginning.clone().lock_owned().await;
            if let Some(id) = self.id()? {
                drop(beginning);
                return self
                    .send(
                        rpc,
                        with_options(request, ConsistencyType::Transaction(id.into())),
                        &errand,
                    )
                    .await;
            }
            // The Firestore emulator leaks the locks of a read that begins a transaction.
            let in_read = self.service.backend != Backend::Emulator;
            let (first, begin, id_field) = if in_read {
                (
                    rpc,
                    with_options(
                        std::mem::take(&mut request),
                        ConsistencyType::NewTransaction(self.options.clone()),
                    ),
                    5,
                )
            } else {
                let mut begin = self.service.request(0);
                begin.put_bytes(10, &self.options.encode_to_vec());
                (Rpc::BeginTransaction, begin.into(), 1)
            };
            // A task, so that the ID arrives and is rolled back even if this read is dropped.
            let (session, errand) = (self.clone(), errand.clone());
            let reply = self
                .service
                .tasks
                .spawn(async move {
                    let _beginning = beginning;
                    let reply = session.send(first, begin, &errand).await?;
                    session.begun(Fields(&reply).repeated(id_field).last().ok_or(Malformed)??);
                    Ok::<_, Error>(reply)
                })
                .join()
                .await??;
            if in_read {
                return Ok(reply);
            }
        }
    }

    async fn send(&self, rpc: Rpc, request: Bytes, errand: &Errand) -> Result<Bytes> {
        self.service.repeat(rpc, request, errand, true).await.map_err(|failure: RpcFailure| {
            let error = failure.to_error(errand.secret);
            if failure.verdict() == Verdict::Contention {
                self.state.lock().lost = Some(error.clone());
            }
            error
        })
    }

    fn begun(&self, id: &[u8]) {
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
    pub fn abandon(&self) -> Option<Spawned<()>> {
        self.end().map(|id| self.roll_back(&id))
    }

    /// Best effort: the service drops the locks by itself after a minute.
    pub fn roll_back(&self, id: &[u8]) -> Spawned<()> {
        let (service, errand) = (self.service.clone(), self.service.background(&self.errand()));
        let mut request = service.request(0);
        request.put_bytes(1, id);
        self.service.tasks.spawn(async move {
            _ = service.repeat(Rpc::Rollback, request.into(), &errand, true).await
        })
    }
}
