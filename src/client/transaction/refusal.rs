//! The markers that a transaction's commit needs, and whose condition turned that commit away.

use super::commit::AttemptFailure;
use crate::client::Datastore;
use crate::error::{Error, ErrorKind};
use crate::rpc::call::RpcContext;
use crate::rpc::commit::{commit_error, has_several_suspects, unmet_error};
use crate::rpc::failure::FailedRequest;
use crate::rpc::leases::Leases;
use crate::rpc::markers::NewValues;
use crate::rpc::mutation::Mutation;
use crate::rpc::request::LookupMask;
use crate::rpc::retry::kept_losing;
use crate::rpc::session::{Session, View};

impl Datastore {
    /// They are always read, since a wrong guess would cost a whole run of the closure.
    ///
    /// They are read in the latest state, which in an optimistic database may no longer be the one
    /// that the closure went by. So a refusal is final only if it holds in that state too.
    pub(super) async fn plan_markers(
        &self,
        session: &Session,
        mutations: &[Mutation],
        leases: &Leases<'_>,
        context: &RpcContext,
    ) -> Result<Vec<Mutation>, AttemptFailure> {
        let plan_in = |view: View| async move {
            let writes = vec![(&*self.options, mutations)];
            let service = &self.shared.service;
            let plans = service.plan_markers(writes, leases, NewValues::MaybeTaken, &view, context);
            plans.await.pop().unwrap_or(Ok(Vec::new()))
        };
        let error = match plan_in(View::Latest).await {
            Ok(markers) => return Ok(markers),
            Err(error) if error.kind() == ErrorKind::Contention => {
                return Err(AttemptFailure::Rerun(error));
            }
            Err(error) => error,
        };
        let Some(time) = session
            .first_read_time()
            .filter(|time| is_refusal(&error) && !error.was_taken_at(*time))
        else {
            return Err(AttemptFailure::Final(error));
        };
        let held_then = match plan_in(View::At(time)).await {
            Ok(_) => false,
            Err(then) if is_refusal(&then) => {
                (then.kind(), then.key(), then.property())
                    == (error.kind(), error.key(), error.property())
            }
            // A backend that cannot read the past would never let the closure end.
            Err(then) => then.kind() != ErrorKind::Contention && !then.is_transient(),
        };
        Err(if held_then {
            AttemptFailure::Final(error)
        } else {
            AttemptFailure::Rerun(kept_losing(error))
        })
    }

    /// What a refused commit comes to. The service does not say which write it was about.
    pub(super) async fn judge_refusal(
        &self,
        mutations: &[Mutation],
        markers: &[Mutation],
        failure: &FailedRequest,
        context: &RpcContext,
    ) -> AttemptFailure {
        let may_be_marker = markers.iter().any(|marker| failure.may_be_unmet(marker.condition));
        if (may_be_marker || has_several_suspects(mutations, failure))
            && let Some(error) = self.first_unmet(mutations, failure, context).await
        {
            return AttemptFailure::Final(error);
        }
        if may_be_marker {
            return AttemptFailure::Rerun(kept_losing(failure.to_error()));
        }
        AttemptFailure::Final(commit_error(mutations, failure))
    }

    async fn first_unmet(
        &self,
        mutations: &[Mutation],
        failure: &FailedRequest,
        context: &RpcContext,
    ) -> Option<Error> {
        let suspects: Vec<_> =
            mutations.iter().filter(|it| failure.may_be_unmet(it.condition)).collect();
        let keys = suspects.iter().map(|it| &it.key);
        let keys =
            keys.map(|key| (key.partition_for(self.partition()), key, &context.meters)).collect();
        let found = self.shared.service.lookup_latest(keys, LookupMask::KeysOnly, context).await;
        let mut answers = suspects.into_iter().zip(found.ok()?);
        answers.find_map(|(mutation, found)| unmet_error(mutation, found.as_ref(), failure))
    }
}

/// Whether it is what is stored that turns the writes away.
fn is_refusal(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::AlreadyExists | ErrorKind::Conflict | ErrorKind::NotFound)
}
