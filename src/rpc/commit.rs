//! The one place that sends a commit.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::call::RpcContext;
use super::failure::{FailedRequest, FailureClass};
use super::mutation::{Condition, Mutation};
use super::reply::{self, CommitReply, EntityResult};
use super::request::{Commit, CommitRequest};
use super::retry::Retries;
use super::service::Service;
use crate::error::{Error, Result};
use crate::model::stored::Revision;
use crate::status::{Code, Status};
use crate::traffic::cost::Meters;
use crate::transport::RpcFailure;

/// How many mutations of separate calls share a commit.
pub(crate) const WRITES_PER_COMMIT: usize = 500;
const MAX_REQUEST: usize = 10 << 20;
/// From this many writes on, a receipt adds little to a commit's cost, and so goes unasked.
pub(crate) const WRITES_WORTH_A_RECEIPT: usize = 16;
/// The longest that a commit is taken to need to land.
pub(crate) const LANDING: Duration = Duration::from_secs(330);

/// What is to be done about an attempt that gets no clear answer.
#[derive(Clone, Copy)]
pub(crate) enum OnUnclear<'a> {
    /// Nothing can be, so the attempt gets all the time that there is.
    Fail,
    /// The caller can send it again, so the attempt is given up early.
    Resend,
    /// The caller can look for what it wrote, so the attempt leaves some time for that.
    Look,
    /// A receipt shows whether it was applied. If not, it fails as known not to be.
    CheckReceipt {
        /// The meters that the receipt is charged to.
        payers: &'a Meters,
    },
}

impl Service {
    /// Whether a commit of so many writes gets a receipt that nobody asked for. It is an entity
    /// group of its own, so where those are limited it could get the commit refused.
    pub fn is_worth_a_receipt(&self, writes: usize) -> bool {
        writes >= WRITES_WORTH_A_RECEIPT && !self.limits_groups()
    }

    /// Sends a commit once, and returns what each mutation left. The most hurried of its callers
    /// needs to know `by` then.
    pub async fn commit(
        self: &Arc<Self>,
        request: CommitRequest,
        on_unclear: OnUnclear<'_>,
        by: Instant,
        context: &RpcContext,
        retries: &Retries<'_>,
    ) -> Result<Vec<Revision>, FailedRequest> {
        let send = |request| self.send_and_settle(request, on_unclear, by, context, retries);
        // Around the receipt too, so that a commit which it settles is unlocked at once.
        #[cfg(feature = "ndb-cache")]
        if let Some(cache) = &self.ndb_cache {
            return Box::pin(cache.around(request, by, context.deadline, send)).await;
        }
        send(request).await
    }

    async fn send_and_settle(
        self: &Arc<Self>,
        request: CommitRequest,
        on_unclear: OnUnclear<'_>,
        by: Instant,
        context: &RpcContext,
        retries: &Retries<'_>,
    ) -> Result<Vec<Revision>, FailedRequest> {
        let deadline = match on_unclear {
            OnUnclear::Fail => context.deadline,
            OnUnclear::Resend => retries.attempt_deadline(),
            OnUnclear::Look => context.deadline - (context.deadline - Instant::now()) / 4,
            OnUnclear::CheckReceipt { payers } => {
                let commit = self.commit_with_receipt(request, by, payers, context, retries);
                return Box::pin(commit).await;
            }
        };
        self.send_commit(&request.finish(), context, deadline, retries).await
    }

    pub(super) async fn send_commit(
        &self,
        commit: &Commit,
        context: &RpcContext,
        deadline: Instant,
        retries: &Retries<'_>,
    ) -> Result<Vec<Revision>, FailedRequest> {
        let reply = self.attempt(&commit.request, context, deadline, retries).await?;
        match reply::decode::<CommitReply>(reply) {
            // A conflict in a successful reply means that the `FAIL` strategy was ignored, and then
            // the rest of an atomic commit was applied without the part that it depended on.
            Ok(reply) if reply.revisions.len() == commit.count && !reply.any_conflict => {
                self.charge_bill(&commit.bill);
                Ok(reply.revisions)
            }
            _ => {
                let message = "the reply does not confirm every write";
                let failure = RpcFailure::unanswered(Code::Internal, message);
                Err(FailedRequest::new(failure, commit.request.kind))
            }
        }
    }
}

/// Refuses mutations that do not fit in one commit.
pub(crate) fn check_size(mutations: &[Mutation]) -> Result<()> {
    let size: usize = mutations.iter().map(Mutation::size).sum();
    if size > MAX_REQUEST {
        return Err(Error::invalid_value(format!(
            "the writes come to about {size} bytes, and one commit holds {MAX_REQUEST}"
        )));
    }
    Ok(())
}

/// The error for `mutations`, which were committed together and alone. It names the key if only
/// one can be at fault.
pub(crate) fn commit_error(mutations: &[Mutation], failure: &FailedRequest) -> Error {
    let mut suspects: Vec<_> =
        mutations.iter().filter(|mutation| failure.may_be_unmet(mutation.condition)).collect();
    suspects.sort_by_key(|suspect| suspect.condition == Condition::Present);
    let error = match suspects.first() {
        Some(suspect) if failure.class() == FailureClass::Refused => {
            suspect.condition.unmet().with_status(failure.status())
        }
        _ => failure.to_error(),
    };
    match (&suspects[..], mutations) {
        (&[only], _) | (_, [only]) => error.with_key(&only.key),
        _ => error,
    }
}

/// Whether only a lookup can tell which of `mutations` turned their commit away.
pub(crate) fn has_several_suspects(mutations: &[Mutation], failure: &FailedRequest) -> bool {
    mutations.iter().filter(|mutation| failure.may_be_unmet(mutation.condition)).nth(1).is_some()
}

/// The error for a mutation of a failed commit, if what was `found` afterwards fails its condition.
pub(crate) fn unmet_error(
    Mutation { key, condition, .. }: &Mutation,
    found: Option<&EntityResult>,
    failure: &FailedRequest,
) -> Option<Error> {
    if condition.holds_for(found.map(|found| found.revision().version)) {
        return None;
    }
    // The service's text may be about another entity.
    let status = failure.may_be_unmet(*condition).then(|| Status::new(failure.code, ""));
    Some(condition.unmet().with_status(status).with_key(key))
}

/// Says that `mutations` may have been stored, and names the first of them.
pub(crate) fn unknown_outcome(mutations: &[Mutation], cause: Error) -> Error {
    let error = Error::outcome_unknown(cause);
    match mutations.first() {
        Some(first) => error.with_key(&first.key),
        None => error,
    }
}
