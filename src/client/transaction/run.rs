//! Runs a transaction's closure until it commits, and always ends what it began.

use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use tokio::time::timeout_at;
use tracing::Instrument;

use super::Transaction;
use super::commit::{AttemptFailure, roll_back};
use super::scope::PreparedCommit;
use super::watchdog::{Watchdog, closure_timeout};
use crate::client::Datastore;
use crate::error::{Error, Result};
use crate::pb::transaction_options::{Mode, ReadOnly, ReadWrite};
use crate::rpc::call::Call;
use crate::rpc::dropped::DroppedSoFar;
use crate::rpc::locks::LockTarget;
use crate::rpc::mutation::Mutation;
use crate::rpc::session::{Session, View};

tokio::task_local! {
    static IN_CLOSURE: ();
}

/// Rolls back on every way out, a panic and a dropped future included.
struct OpenSession(Arc<Session>);

impl Drop for OpenSession {
    fn drop(&mut self) {
        self.0.abandon();
    }
}

impl Datastore {
    /// Refuses a call that a transaction's closure makes past its transaction.
    #[inline]
    pub(in crate::client) fn check_no_escape(&self) -> Result<()> {
        let is_allowed = || {
            self.options.outside_transaction || matches!(self.options.view, View::Transaction(_))
        };
        if IN_CLOSURE.try_with(|()| ()).is_ok() && !is_allowed() {
            return Err(Error::misuse(
                "a read or write through the handle inside a transaction's closure would be no part \
                 of the transaction: make it through `tx`, or ask for this with `outside_transaction()`",
            ));
        }
        Ok(())
    }

    /// Runs `body`, and commits its writes if it returns `Ok`, provided that nothing that it read
    /// has changed.
    ///
    /// On contention `body` runs again, with backoff, until the call's time is up; so it should
    /// have no effects except through `tx`. An error, a panic or dropping the future rolls back.
    /// A read or write through a handle inside `body` is refused, unless the handle is
    /// [`outside_transaction`](Self::outside_transaction).
    ///
    /// Write the closure as `async |tx|`. As it may run again, it cannot capture a `&mut`, and
    /// what it moves must be `Clone`.
    ///
    /// It fails with the error of `body`, with that of a write whose condition does not hold, or
    /// with [`Contention`](crate::ErrorKind::Contention) once the time is up. Nothing is stored
    /// then. After [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown), all its writes may have
    /// been.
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
        call.end_if_failed(self.check_direct_write())?;
        let service = &self.shared.service;
        let watchdog = Watchdog::start(service, call.deadline);
        let dropped = service.dropped.so_far();
        let mut retries = self.retries(call.deadline);
        let mut previous_id = Bytes::new();
        let mut attempts = 0;
        let outcome = loop {
            attempts += 1;
            // Naming the last attempt that began keeps the transaction's place in line for locks.
            let mode = Mode::ReadWrite(ReadWrite { previous_transaction: previous_id.to_vec() });
            let (open, tx) = self.begin(&call, mode, dropped);
            let attempt = pin!(self.attempt(&call, &open.0, tx, body.clone(), &mut previous_id));
            let failure = match watchdog.watch(&open.0, attempt).await {
                Ok(outcome) => break Ok(outcome),
                Err(failure) => failure,
            };
            open.0.abandon();
            let runs_again = match &failure {
                AttemptFailure::Rerun(_) if service.trouble.aborts_everything() => {
                    retries.pause_within_budget().await
                }
                AttemptFailure::Rerun(_) => retries.pause().await,
                AttemptFailure::Retry(_, request) => retries.pause_after(request).await,
                AttemptFailure::Final(_) => false,
            };
            if !runs_again {
                break Err(failure.into_error());
            }
        };
        service.telemetry.metrics.transaction_ended(attempts);
        call.end(outcome)?
    }

    /// Runs `body` once, and commits or rolls back. The inner result is the closure's own.
    ///
    /// If the transaction began, it leaves its ID in `previous_id`.
    async fn attempt<T, E>(
        &self,
        call: &Call,
        session: &Arc<Session>,
        tx: Transaction,
        body: impl AsyncFnOnce(&Transaction) -> Result<T, E>,
        previous_id: &mut Bytes,
    ) -> Result<Result<T, E>, AttemptFailure> {
        let run = IN_CLOSURE.scope((), body(&tx)).instrument(call.span.clone());
        let outcome = timeout_at(call.deadline, run).await;
        let outcome = match outcome {
            Ok(Ok(value)) => tx.prepare_commit(call).await.map(|commit| Ok((value, commit))),
            Ok(Err(refusal)) => Ok(Err(refusal)),
            Err(_) => Err(closure_timeout()),
        };

        let outcome = match outcome {
            Ok(Ok((value, commit))) => {
                let waited = self.wait_for_dropped(call, session, &commit.mutations).await;
                waited.map(|()| Ok((value, commit)))
            }
            outcome => outcome,
        };

        let id = session.end();
        if let Some(id) = &id {
            previous_id.clone_from(id);
        }
        let uncommitted = match (session.lost(), outcome) {
            (None, Ok(Ok((value, PreparedCommit { mutations, receivers })))) => {
                let revisions = self.commit_transaction(call, session, id, mutations).await?;
                for (receiver, revision) in receivers.into_iter().zip(revisions) {
                    if let Some(receiver) = receiver {
                        receiver.get_or_init(|| revision);
                    }
                }
                tx.run_callbacks();
                return Ok(Ok(value));
            }
            // Whatever the closure made of that error, it did not see one state of the database.
            (Some(lost), _) => Err(AttemptFailure::Rerun(lost)),
            (None, Ok(Err(refusal))) => Ok(Err(refusal)),
            (None, Err(error)) => Err(AttemptFailure::Final(error)),
        };
        if let Some(id) = id {
            roll_back(session, &id).await;
        }
        uncommitted
    }

    /// Waits for the dropped writes to the entities that the transaction is about to write.
    async fn wait_for_dropped(
        &self,
        call: &Call,
        session: &Session,
        mutations: &[Mutation],
    ) -> Result<()> {
        let target = |mutation: &Mutation| LockTarget::entity(self.partition(), &mutation.key);
        if self.shared.service.dropped.is_empty() {
            return Ok(());
        }
        let targets: Vec<_> = mutations.iter().map(target).collect();
        let waited =
            Box::pin(timeout_at(call.deadline, session.come_after_dropped(&targets))).await;
        waited.map_err(|_| Error::timeout("behind earlier writes"))?
    }

    /// Runs `body` on one snapshot, which takes no locks and cannot conflict. Writes are refused,
    /// and so are calls through a handle, as in [`transaction`](Self::transaction).
    ///
    /// On a handle from [`at`](Self::at), the snapshot is of that time.
    ///
    /// It fails with the error of `body`, and [as any call can](Self#errors).
    pub async fn read_only_transaction<T, E: From<Error>>(
        &self,
        body: impl AsyncFnOnce(&Transaction) -> Result<T, E>,
    ) -> Result<T, E> {
        let call = self.call("read_only_transaction", "");
        call.end_if_failed(self.check_open().and_then(|()| self.check_no_escape()))?;
        let service = &self.shared.service;
        let _watchdog = Watchdog::start(service, call.deadline);
        let read_time = match self.options.view {
            View::At(time) => Some(time.to_pb()),
            _ => None,
        };
        let mode = Mode::ReadOnly(ReadOnly { read_time });
        let (open, tx) = self.read_only().begin(&call, mode, service.dropped.so_far());
        let run = IN_CLOSURE.scope((), body(&tx)).instrument(call.span.clone());
        let outcome = timeout_at(call.deadline, run).await;
        drop(open);
        call.end(outcome.map_err(|_| closure_timeout()))?.inspect(|_| tx.run_callbacks())
    }

    fn begin(&self, call: &Call, mode: Mode, dropped: DroppedSoFar) -> (OpenSession, Transaction) {
        let session = Session::new(self.shared.service.clone(), mode, dropped, call.context());
        let db = self.with(|options| {
            options.view = View::Transaction(session.clone());
            options.outlives_close = true;
        });
        (OpenSession(session), Transaction::new(&db))
    }
}
