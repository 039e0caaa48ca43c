//! Runs a transaction's closure until it commits, and always ends what it began.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::timeout_at;
use tracing::Instrument;

use super::Transaction;
use crate::batch::lane_of;
use crate::batch::writes::unknown;
use crate::client::Datastore;
use crate::error::{Error, Result};
use crate::pb::transaction_options::{Mode as Access, ReadOnly, ReadWrite};
use crate::rpc::call::Call;
use crate::rpc::commit::{Care, Mode, blame};
use crate::rpc::failure::{Verdict, outcome_unknown, timeout};
use crate::rpc::mutation::Mutation;
use crate::rpc::service::Errand;
use crate::rpc::session::{Session, View};
use crate::tasks::Spawned;
use crate::transport::RpcFailure;

/// How long a failed transaction waits for its rollback, which goes on without it after that.
const ROLLBACK_PATIENCE: Duration = Duration::from_secs(1);

tokio::task_local! {
    static IN_CLOSURE: ();
}

/// Whether the caller is inside the closure of a transaction that may be run again.
#[inline]
pub(crate) fn is_in_closure() -> bool {
    IN_CLOSURE.try_with(|()| ()).is_ok()
}

/// Rolls back on every way out, a panic and a dropped future included.
struct Open(Arc<Session>);

impl Drop for Open {
    fn drop(&mut self) {
        self.0.abandon();
    }
}

/// Why a commit failed.
enum Setback {
    /// Nothing was applied, and another run of the closure may succeed.
    Rerun(Error),
    /// The same, but the service is in trouble, so the rerun counts as a retry.
    Retry(Error, RpcFailure),
    Final(Error),
}

impl Datastore {
    /// Runs `body`, and commits its writes if it returns `Ok`, provided that nothing that it read
    /// has changed.
    ///
    /// On contention `body` runs again, with backoff, until the call's time is up; so it should
    /// have no effects except through `tx`. An error, a panic or dropping the future rolls back.
    ///
    /// Write the closure as `async |tx|`. As it may run again, it cannot capture a `&mut`, and
    /// what it moves must be `Clone`.
    ///
    /// ```
    /// # use typed_datastore::{Datastore, Entity, Error, key};
    /// # #[derive(Entity)] struct Account { balance: i64 }
    /// # #[tokio::main] async fn main() -> typed_datastore::Result<()> {
    /// # let db = Datastore::in_memory();
    /// # let (from, to) = (key!(Account, "a"), key!(Account, "b"));
    /// # db.put_all([(&from, Account { balance: 10 }), (&to, Account { balance: 0 })]).await?;
    /// db.transaction(async |tx| {
    ///     tx.update(&from, |account| account.balance -= 3).await?;
    ///     tx.update(&to, |account| account.balance += 3).await?;
    ///     Ok::<_, Error>(())
    /// })
    /// .await?;
    /// # Ok(()) }
    /// ```
    pub async fn transaction<T, E: From<Error>>(
        &self,
        body: impl AsyncFnOnce(&Transaction) -> Result<T, E> + Clone,
    ) -> Result<T, E> {
        let call = self.call("transaction", "");
        call.end(self.require_writable())?;
        let _running = self.shared.service.tasks.enter();
        let dropped =
            timeout_at(call.deadline, self.shared.dropped_writes.wait_for_running()).await;
        call.end(dropped.map_err(|_| timeout("behind earlier writes")))?;
        let mut retries = self.shared.service.retrier.start(call.deadline);
        let mut previous = Bytes::new();
        loop {
            // Naming the attempt that failed keeps its place in line for locks.
            let access = Access::ReadWrite(ReadWrite { previous_transaction: previous.to_vec() });
            let (open, tx) = self.begin(&call, access);
            let run = IN_CLOSURE.scope((), body.clone()(&tx)).instrument(call.span.clone());
            let outcome = timeout_at(call.deadline, run).await;
            let mutations = match &outcome {
                Ok(Ok(_)) => tx.finish(&call).await,
                _ => Err(timeout("in the transaction's closure")),
            };
            let (session, id) = (&open.0, open.0.end());
            previous = id.clone().unwrap_or(previous);
            let setback = match (session.lost(), mutations) {
                (None, Ok(mutations)) => {
                    self.commit_attempt(&call, session, id, mutations).await.err()
                }
                (lost, mutations) => {
                    roll_back(session, id).await;
                    match (lost, &outcome) {
                        (Some(lost), _) => Some(Setback::Rerun(lost)),
                        (None, Ok(Err(_))) => None,
                        (None, _) => mutations.err().map(Setback::Final),
                    }
                }
            };
            match (setback, outcome) {
                (None, Ok(outcome)) => return outcome,
                (Some(Setback::Rerun(_)), _) if retries.pause().await => {}
                (Some(Setback::Retry(_, failure)), _) if retries.pause_after(&failure).await => {}
                (
                    Some(Setback::Rerun(error) | Setback::Retry(error, _) | Setback::Final(error)),
                    _,
                ) => {
                    return Ok(call.end(Err(error))?);
                }
                (None, Err(_)) => {
                    return Ok(call.end(Err(timeout("in the transaction's closure")))?);
                }
            }
        }
    }

    /// Runs `body` on one snapshot, which takes no locks and cannot conflict. Writes are refused.
    ///
    /// On a handle from [`at`](Self::at), the snapshot is of that time.
    pub async fn read_only_transaction<T, E: From<Error>>(
        &self,
        body: impl AsyncFnOnce(&Transaction) -> Result<T, E>,
    ) -> Result<T, E> {
        let call = self.call("read_only_transaction", "");
        call.end(self.require_readable())?;
        let _running = self.shared.service.tasks.enter();
        let read_time =
            if let View::At(time) = self.scope.view { Some(time.to_pb()) } else { None };
        let (_open, tx) = self.read_only().begin(&call, Access::ReadOnly(ReadOnly { read_time }));
        let outcome = timeout_at(call.deadline, body(&tx).instrument(call.span.clone())).await;
        call.end(outcome.map_err(|_| timeout("in the transaction's closure")))?
    }

    fn begin(&self, call: &Call, access: Access) -> (Open, Transaction) {
        let session = Session::new(self.shared.service.clone(), access, call.errand(false));
        let db = self.with(|scope| {
            (scope.view, scope.accepted) = (View::Transaction(session.clone()), true)
        });
        (Open(session), Transaction(db.writes()))
    }

    async fn commit_attempt(
        &self,
        call: &Call,
        session: &Arc<Session>,
        id: Option<Bytes>,
        mutations: Vec<Mutation>,
    ) -> Result<(), Setback> {
        let Some(id) = id else {
            // It read nothing, so it is an atomic commit like any other. It began before `close`.
            let db = self.with(|scope| scope.accepted = true);
            return db.commit_queued(call, mutations).await.map(drop).map_err(Setback::Final);
        };
        // A task, so that a commit that was started ends, and its transaction with it.
        let (db, owned) = (self.clone(), session.clone());
        let first = mutations.first().map(|it| it.key.clone());
        let lanes = mutations.iter().map(|it| lane_of(self.partition(), &it.key)).collect();
        let task = self.shared.service.tasks.spawn(async move {
            let committed = db.send_commit(&owned, &id, &mutations).await;
            if committed.is_err() {
                roll_back(&owned, Some(id)).await;
            }
            committed
        });
        let mut committing = Committing { db: self, lanes, task: Some(task) };
        let committed = match &mut committing.task {
            Some(task) => task.join().await,
            None => Ok(Ok(())),
        };
        committing.task = None;
        committed.unwrap_or_else(|ended| {
            let error = outcome_unknown(ended);
            Err(Setback::Final(first.iter().fold(error, Error::with_key)))
        })
    }

    async fn send_commit(
        &self,
        session: &Session,
        id: &[u8],
        mutations: &[Mutation],
    ) -> Result<(), Setback> {
        let service = &self.shared.service;
        let errand = session.errand();
        let errand =
            Errand { secret: errand.secret || mutations.iter().any(|it| it.key.secret), ..errand };
        let care = match mutations {
            [] => Care::Resend,
            _ if self.scope.exactly_once => Care::Settle,
            _ => Care::Wait,
        };
        service.traffic.admit_at_once(mutations.iter().map(|it| it.operation(self.partition())));
        let mut retries = service.retrier.start(errand.deadline);
        loop {
            let mut request = service
                .commit_request(Mode::Transaction(id), mutations.iter().map(Mutation::size).sum());
            mutations.iter().for_each(|mutation| mutation.put(self.partition(), &mut request));
            let failure =
                match service.commit(request, mutations.len(), care, &errand, &retries).await {
                    Ok(_) => {
                        mutations.iter().for_each(|mutation| errand.meters.charge(mutation.cost()));
                        return Ok(());
                    }
                    Err(failure) => failure,
                };
            let error = blame(mutations, &failure, errand.secret);
            return Err(match failure.verdict() {
                Verdict::NotSent | Verdict::StaleToken if retries.pause_after(&failure).await => {
                    continue;
                }
                Verdict::Unclear if !mutations.is_empty() => {
                    Setback::Final(unknown(mutations, error))
                }
                Verdict::Contention => Setback::Rerun(error),
                Verdict::Unclear | Verdict::Overloaded => Setback::Retry(error, failure),
                Verdict::NotSent | Verdict::StaleToken | Verdict::Refused => Setback::Final(error),
            });
        }
    }
}

async fn roll_back(session: &Session, id: Option<Bytes>) {
    if let Some(id) = id {
        let _ = tokio::time::timeout(ROLLBACK_PATIENCE, session.roll_back(&id).join()).await;
    }
}

/// A commit on its way. If its caller goes away, later writes to its entities wait until it ends.
///
/// It never waits in their lanes itself: a write ahead of it may be waiting for its locks.
struct Committing<'a> {
    db: &'a Datastore,
    lanes: Vec<u64>,
    task: Option<Spawned<Result<(), Setback>>>,
}

impl Drop for Committing<'_> {
    fn drop(&mut self) {
        if let Some(mut task) = self.task.take() {
            let shared = &self.db.shared;
            let holds: Vec<_> = self.lanes.iter().map(|&lane| shared.writes.hold(lane)).collect();
            shared.dropped_writes.spawn(async move {
                let _holds = holds;
                let _ = task.join().await;
            });
        }
    }
}
