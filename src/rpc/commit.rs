//! One attempt at a commit.

use bytes::Bytes;
use tokio::time::Instant;

use super::failure::Verdict;
use super::mutation::{Condition, Mutation};
use super::reply::{self, CommitReply};
use super::retry::Retries;
use super::service::{Errand, Service};
use crate::error::{Error, Result};
use crate::model::stored::Revision;
use crate::pb::commit_request::Mode as WireMode;
use crate::status::Code;
use crate::transport::{Delivery, Rpc, RpcFailure};
use crate::wire::protobuf::Put;

const MAX_REQUEST: usize = 10 << 20;

#[derive(Clone, Copy)]
pub(crate) enum Mode<'a> {
    /// Each mutation stands alone, so a failure may have applied some.
    Loose,
    /// All or nothing, in one RPC.
    Atomic,
    Transaction(&'a [u8]),
}

/// How much to do about an attempt that gets no clear answer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Care {
    /// Nothing can be done, so it gets all the time that there is.
    Wait,
    /// The caller can resend it, so it is given up early.
    Resend,
    /// Find out, with a receipt. One that did not land fails as annulled.
    Settle,
}

impl Service {
    /// The start of a `CommitRequest`, to which mutations are appended.
    pub fn commit_request(&self, mode: Mode<'_>, capacity: usize) -> Vec<u8> {
        let mut request = self.request(capacity);
        let wire_mode = if matches!(mode, Mode::Loose) {
            WireMode::NonTransactional
        } else {
            WireMode::Transactional
        };
        request.put_number(5, wire_mode as u64);
        match mode {
            Mode::Loose => {}
            // `single_use_transaction`, with an empty `read_write` in it.
            Mode::Atomic => request.put_bytes(10, &[0x0a, 0]),
            Mode::Transaction(id) => request.put_bytes(1, id),
        }
        request
    }

    /// Sends a commit of `count` mutations once, and returns what each left.
    pub async fn commit(
        self: &std::sync::Arc<Self>,
        request: Vec<u8>,
        count: usize,
        care: Care,
        errand: &Errand,
        retries: &Retries<'_>,
    ) -> Result<Vec<Revision>, RpcFailure> {
        let deadline = match care {
            Care::Wait => errand.deadline,
            Care::Resend => retries.attempt_deadline(),
            Care::Settle => {
                return Box::pin(self.commit_with_receipt(request, count, errand, retries)).await;
            }
        };
        self.send_commit(request.into(), count, errand, deadline, retries.is_retry()).await
    }

    pub(super) async fn send_commit(
        &self,
        request: Bytes,
        count: usize,
        errand: &Errand,
        deadline: Instant,
        is_retry: bool,
    ) -> Result<Vec<Revision>, RpcFailure> {
        let reply = self.attempt(Rpc::Commit, request, errand, deadline, is_retry).await?;
        // A conflict in a successful reply means that the `FAIL` strategy was ignored, and then
        // the rest of an atomic commit was applied without the part that it depended on.
        let is_whole = |reply: &CommitReply| reply.revisions.len() == count && !reply.any_conflict;
        match reply::decode(reply).ok().filter(is_whole) {
            Some(reply) => Ok(reply.revisions),
            None => Err(RpcFailure::unanswered(
                Code::Internal,
                "the reply does not confirm every write",
            )),
        }
    }
}

pub(crate) fn require_small(mutations: &[Mutation]) -> Result<()> {
    match mutations.iter().map(Mutation::size).sum() {
        ..=MAX_REQUEST => Ok(()),
        size => {
            let message = format!(
                "the writes come to about {size} bytes, and one commit holds {MAX_REQUEST}"
            );
            Err(Error::invalid_value(message))
        }
    }
}

/// The error for `mutations`, committed together and alone. It names the key if only one can be at fault.
pub(crate) fn blame(mutations: &[Mutation], failure: &RpcFailure, secret: bool) -> Error {
    let suspects = |is_suspect: fn(Condition) -> bool| -> Vec<_> {
        mutations.iter().filter(|mutation| is_suspect(mutation.condition)).collect()
    };
    let mut suspects = match (failure.delivery, failure.code) {
        (Delivery::Answered, Code::AlreadyExists) => suspects(|it| it == Condition::Absent),
        (Delivery::Answered, Code::FailedPrecondition) => {
            suspects(|it| matches!(it, Condition::At(_)))
        }
        (Delivery::Answered, Code::NotFound) => {
            suspects(|it| matches!(it, Condition::At(_) | Condition::Present))
        }
        _ => Vec::new(),
    };
    suspects.sort_by_key(|suspect| suspect.condition == Condition::Present);
    let error = match suspects.first() {
        Some(suspect) if failure.verdict() == Verdict::Refused => suspect.condition.unmet(),
        _ => failure.to_error(secret),
    };
    match (&suspects[..], mutations) {
        (&[only], _) | (_, [only]) => error.with_key(&only.key),
        _ => error,
    }
}
