//! Commits one attempt at a transaction.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use super::unlocked::UsersConditions;
use crate::batch::Room;
use crate::batch::writes::PendingWrite;
use crate::client::Datastore;
use crate::error::{Error, Result};
use crate::model::stored::Revision;
use crate::rpc::call::Call;
use crate::rpc::commit::{OnUnclear, commit_error, unknown_outcome};
use crate::rpc::failure::{FailedRequest, FailureClass};
use crate::rpc::leases::{Leases, Placed};
use crate::rpc::mutation::Mutation;
use crate::rpc::request::{CommitMode, CommitRequest};
use crate::rpc::retry::after;
use crate::rpc::session::Session;
use crate::tasks::Spawned;
use crate::wire::key::RawKey;

/// How long a failed transaction waits for its rollback, which goes on without it after that.
const MAX_WAIT_FOR_ROLLBACK: Duration = Duration::from_secs(1);

/// Why an attempt at a transaction did not commit.
pub(super) enum AttemptFailure {
    /// Nothing was applied, and another run of the closure may succeed.
    Rerun(Error),
    /// The same, but the service is in trouble, so the rerun counts against the retry budget.
    Retry(Error, FailedRequest),
    Final(Error),
}

impl AttemptFailure {
    pub fn into_error(self) -> Error {
        let (Self::Rerun(error) | Self::Retry(error, _) | Self::Final(error)) = self;
        error
    }
}

impl Datastore {
    /// Returns what each mutation left. `id` is `None` if the transaction read nothing, and so
    /// never began.
    pub(super) async fn commit_transaction(
        &self,
        call: &Call,
        session: &Arc<Session>,
        id: Option<Bytes>,
        mutations: Vec<Mutation>,
    ) -> Result<Vec<Revision>, AttemptFailure> {
        let db = self.with(|options| options.outlives_close = true);
        let users_conditions = UsersConditions::among(&db, session, &mutations);
        match (db.commit_once(call, session, id, mutations).await, users_conditions) {
            (Err(failure), Some(users)) => Err(Box::pin(users.judge(&db, call, failure)).await),
            (committed, _) => committed,
        }
    }

    async fn commit_once(
        &self,
        call: &Call,
        session: &Arc<Session>,
        id: Option<Bytes>,
        mutations: Vec<Mutation>,
    ) -> Result<Vec<Revision>, AttemptFailure> {
        let Some(id) = id else {
            // The queue takes a write of one entity to be in the namespace of its call.
            let db = match &mutations[..] {
                [only] => self.at_home_of(&only.key),
                _ => self.clone(),
            };
            let call = Call { options: db.options.clone(), ..call.clone() };
            return Box::pin(db.commit_atomic(&call, mutations))
                .await
                .map(|written| written.into_iter().map(|written| written.revision).collect())
                .map_err(AttemptFailure::Final);
        };
        let keys = mutations.iter().map(|mutation| mutation.key.clone()).collect();
        // In a task, a commit that was started always ends, and its transaction with it.
        let task = self.shared.service.tasks.spawn({
            let db = self.clone();
            let session = session.clone();
            async move {
                let committed = db.commit_with_indexes(&session, &id, mutations).await;
                if committed.is_err() {
                    Box::pin(roll_back(&session, &id)).await;
                }
                session.abandon();
                committed
            }
        });
        RunningCommit { db: self, keys, task: Some(task) }.join().await
    }

    async fn commit_with_indexes(
        &self,
        session: &Session,
        id: &[u8],
        mut mutations: Vec<Mutation>,
    ) -> Result<Vec<Revision>, AttemptFailure> {
        let leases = self.keep_indexes(&mut mutations, session.context.deadline).await;
        let leases = leases.map_err(AttemptFailure::Final)?;
        let mut markers = Vec::new();
        if leases.have_uniques() {
            let context = session.context.clone().in_task();
            markers = Box::pin(self.plan_markers(session, &mutations, &leases, &context)).await?;
        }
        let revisions = self.send_commit(session, id, &mutations, &markers).await?;
        if leases.have_ended() {
            Box::pin(leases.repair(self.placed(&mutations))).await;
        }
        Ok(revisions)
    }

    fn placed<'a>(&'a self, mutations: &'a [Mutation]) -> Vec<Placed<'a>> {
        mutations.iter().map(|mutation| mutation.placed(self.partition())).collect()
    }

    async fn keep_indexes(
        &self,
        mutations: &mut [Mutation],
        deadline: Instant,
    ) -> Result<Leases<'_>> {
        let source = self.shared.service.lease_source();
        let leases = match Leases::held(source, mutations.iter()) {
            Some(leases) => leases,
            None => Box::pin(Leases::acquire(source, self.placed(mutations), deadline)).await,
        };
        if !leases.ask_nothing() {
            mutations
                .iter_mut()
                .try_for_each(|mutation| leases.apply(self.partition(), mutation))?;
        }
        Ok(leases)
    }

    async fn send_commit(
        &self,
        session: &Session,
        id: &[u8],
        mutations: &[Mutation],
        markers: &[Mutation],
    ) -> Result<Vec<Revision>, AttemptFailure> {
        let service = &self.shared.service;
        let context = session.context.clone().in_task();
        let has_unasked_receipt =
            !self.options.exactly_once && service.is_worth_a_receipt(mutations.len());
        let on_unclear = match mutations {
            [] => OnUnclear::Resend,
            _ if self.options.exactly_once || has_unasked_receipt => {
                OnUnclear::CheckReceipt { payers: &context.meters }
            }
            _ => OnUnclear::Fail,
        };
        service.traffic.admit_at_once(mutations.iter().map(|it| it.operation(self.partition())));
        let mut retries = self.retries(session.context.deadline);
        loop {
            let mut request = self.commit_request(session, id, mutations);
            for marker in markers {
                request.push(marker, self.partition(), &self.options.meters);
            }
            let sent = service.commit(request, on_unclear, context.deadline, &context, &retries);
            let failure = match sent.await {
                Ok(revisions) => return Ok(revisions),
                Err(failure) => failure,
            };
            let error = commit_error(mutations, &failure);
            match failure.class() {
                // The transaction is still open, so the same commit can go again.
                FailureClass::NotSent | FailureClass::StaleToken => {
                    if !retries.pause_after(&failure).await {
                        return Err(AttemptFailure::Final(error));
                    }
                }
                FailureClass::Unclear if !mutations.is_empty() => {
                    return Err(AttemptFailure::Final(unknown_outcome(mutations, error)));
                }
                FailureClass::Unclear | FailureClass::Overloaded => {
                    return Err(AttemptFailure::Retry(error, failure));
                }
                FailureClass::Contention => {
                    let keys = mutations.iter().map(|mutation| &mutation.key);
                    service.locks.note_held_up(&PendingWrite::hashes_of(self.partition(), keys));
                    return Err(AttemptFailure::Rerun(error));
                }
                // The next run has no receipt, and so may fit.
                FailureClass::Refused if has_unasked_receipt && failure.is_over_group_limit() => {
                    return Err(AttemptFailure::Rerun(error));
                }
                FailureClass::Refused => {
                    return Err(Box::pin(
                        self.judge_refusal(mutations, markers, &failure, &context),
                    )
                    .await);
                }
            }
        }
    }

    fn commit_request(
        &self,
        session: &Session,
        id: &[u8],
        mutations: &[Mutation],
    ) -> CommitRequest {
        let size = mutations.iter().map(Mutation::size).sum();
        let mut request = CommitRequest::new(self.partition(), CommitMode::Transaction(id), size);
        request.kind().secret = session.has_read_secret();
        for mutation in mutations {
            request.push(mutation, self.partition(), &self.options.meters);
        }
        request
    }
}

pub(super) async fn roll_back(session: &Session, id: &[u8]) {
    let until = after(MAX_WAIT_FOR_ROLLBACK).min(session.context.deadline);
    let _ = tokio::time::timeout_at(until, session.roll_back(id).join()).await;
}

/// A commit on its way. If its caller goes away, later writes to its entities wait until it ends.
///
/// It never waits in line for those entities itself, since a write ahead of it may be waiting for
/// its locks.
struct RunningCommit<'a> {
    db: &'a Datastore,
    keys: Vec<RawKey>,
    /// `None` once it has ended.
    task: Option<Spawned<Result<Vec<Revision>, AttemptFailure>>>,
}

impl RunningCommit<'_> {
    async fn join(&mut self) -> Result<Vec<Revision>, AttemptFailure> {
        let Some(task) = &mut self.task else { return Ok(Vec::new()) };
        let joined = task.join().await;
        self.task = None;
        joined.map_err(|ended| {
            let unknown = Error::outcome_unknown(ended);
            AttemptFailure::Final(self.keys.iter().take(1).fold(unknown, Error::with_key))
        })?
    }
}

impl Drop for RunningCommit<'_> {
    fn drop(&mut self) {
        let Some(mut task) = self.task.take() else { return };
        let shared = &self.db.shared;
        let partition = self.db.partition();
        let keys = || self.keys.iter();
        let places: Vec<_> = keys().map(|key| PendingWrite::hashes_of(partition, [key])).collect();
        let reservation = (!places.is_empty()).then(|| shared.writes.reserve(places, Room::MAIN));
        shared.service.note_dropped(partition, keys(), async move {
            let _reservation = reservation;
            let _ = task.join().await;
        });
    }
}
