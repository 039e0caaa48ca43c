//! Commits a batch of writes, and tells each caller the truth about its own.

use std::sync::Arc;

use futures::future::{BoxFuture, join_all};
use smallvec::SmallVec;

use super::key_order::key_hash;
use super::queue::{BatchItem, RpcBatch};
use super::replies::Reply;
use crate::error::{Error, ErrorKind, Result};
use crate::model::stored::Revision;
use crate::rpc::call::RpcContext;
use crate::rpc::commit::{OnUnclear, WRITES_PER_COMMIT, commit_error, unknown_outcome};
use crate::rpc::failure::{FailedRequest, FailureClass};
use crate::rpc::mutation::Mutation;
use crate::rpc::request::{CommitMode, CommitRequest};
use crate::rpc::retry::Retries;
use crate::rpc::service::Service;
use crate::status::Code;
use crate::traffic::Operation;
use crate::transport::Rpc;

/// A refused batch is split so many ways, which finds one bad write among 500 in three rounds.
const SPLIT_WAYS: usize = 8;

pub(crate) type Mutations = SmallVec<[Mutation; 1]>;
/// What each mutation of a write left.
pub(crate) type WriteResult = Result<SmallVec<[Written; 1]>>;

/// What a mutation left.
#[derive(Default)]
pub(crate) struct Written {
    pub revision: Revision,
    /// The properties that were sent, if the caller asked to have them back.
    pub properties: Vec<u8>,
}

/// What a caller needs back from a write.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Returning {
    Revision,
    /// The properties too, for a `Stored` to merge later edits into.
    Entity,
}

/// Mutations that are applied together or not at all.
pub(crate) struct PendingWrite {
    mutations: Mutations,
    key_hashes: SmallVec<[u64; 1]>,
    reply: Reply<WriteResult>,
    returning: Returning,
    earlier: EarlierAttempt,
}

/// What earlier attempts at a write may have done.
#[derive(Clone, Copy, PartialEq, Eq)]
enum EarlierAttempt {
    NotApplied,
    /// It was in a non-transactional commit that was refused, and such a one can apply in part.
    MaybeApplied,
    /// It got no clear answer, so it may have been applied, or may yet be.
    MaybeStillApplies,
}

/// Writes share a commit only with others of their class.
#[derive(Clone, Copy, PartialEq, Eq)]
enum WriteClass {
    /// A `put` or a `delete`, which nothing stored can refuse.
    Unconditional,
    Conditional,
    ExactlyOnce,
}

impl PendingWrite {
    #[inline]
    pub fn new(mutations: Mutations, returning: Returning, reply: Reply<WriteResult>) -> Self {
        let call = reply.call();
        let mut key_hashes: SmallVec<_> = match call.key_lock {
            // The call is first in line for its key already.
            Some(_) => SmallVec::new(),
            None => mutations.iter().map(|it| key_hash(&call.options.partition, &it.key)).collect(),
        };
        if key_hashes.len() > 1 {
            key_hashes.sort_unstable();
            key_hashes.dedup();
        }
        Self { mutations, key_hashes, reply, returning, earlier: EarlierAttempt::NotApplied }
    }

    #[inline]
    fn class(&self) -> WriteClass {
        match &self.mutations[..] {
            _ if self.reply.call().options.exactly_once => WriteClass::ExactlyOnce,
            [only] if only.is_unconditional() => WriteClass::Unconditional,
            _ => WriteClass::Conditional,
        }
    }

    fn can_be_resent(&self) -> bool {
        self.class() == WriteClass::Conditional && self.mutations.iter().all(Mutation::lands_once)
    }

    #[inline]
    fn succeed(&mut self, revisions: &mut impl Iterator<Item = Revision>) {
        let returning = self.returning;
        let written = self.mutations.iter_mut().zip(revisions).map(|(mutation, revision)| {
            let properties = match returning {
                Returning::Revision => Vec::new(),
                Returning::Entity => mutation.properties.take().unwrap_or_default(),
            };
            Written { revision, properties }
        });
        self.reply.send(Ok(written.collect()));
    }

    fn fail(&mut self, failure: &FailedRequest) {
        let error = commit_error(&self.mutations, failure);
        // What the service finds invalid on its own, it did not apply in company either.
        let is_invalid =
            error.kind() == ErrorKind::Rejected && failure.code == Code::InvalidArgument;
        let error = match self.earlier {
            EarlierAttempt::NotApplied => error,
            EarlierAttempt::MaybeApplied if is_invalid => error,
            _ => unknown_outcome(&self.mutations, error),
        };
        self.reply.send(Err(error));
    }
}

impl BatchItem for PendingWrite {
    type Output = WriteResult;

    const RPC: Rpc = Rpc::Commit;
    const MAX_COUNT: usize = WRITES_PER_COMMIT;

    fn reply(&self) -> &Reply<WriteResult> {
        &self.reply
    }

    #[inline]
    fn size(&self) -> usize {
        self.mutations.iter().map(Mutation::size).sum()
    }

    fn key_hashes(&self) -> &[u64] {
        &self.key_hashes
    }

    #[inline]
    fn operations(&self) -> impl ExactSizeIterator<Item = Operation<'_>> {
        self.mutations.iter().map(|it| it.operation(&self.reply.call().options.partition))
    }

    fn fail_unsent(&mut self, error: Error) {
        self.reply.send(Err(error));
        self.mutations = Mutations::new();
    }

    async fn serve(mut batch: RpcBatch<Self>) {
        // Some may have run out of time behind an earlier write to their key.
        drop(batch.extract(|write| write.reply.is_sent()));
        let service = batch.service();
        let retries = service.retrier.start(batch.deadline);
        let first_class = batch.items.first().map(Self::class);
        if batch.items.iter().all(|write| Some(write.class()) == first_class) {
            return commit(&service, batch, retries).await;
        }
        let classes = [WriteClass::Unconditional, WriteClass::Conditional, WriteClass::ExactlyOnce];
        let batches = classes.map(|class| batch.extract(|write| write.class() == class));
        commit_each(&service, batches.into(), retries).await;
    }
}

fn commit_each<'a>(
    service: &'a Arc<Service>,
    batches: Vec<RpcBatch<PendingWrite>>,
    retries: Retries<'a>,
) -> BoxFuture<'a, ()> {
    let commits = batches.into_iter().map(|batch| commit(service, batch, retries.clone()));
    let all = join_all(commits);
    Box::pin(async { _ = all.await })
}

/// Commits writes of one class, and answers them all.
async fn commit<'a>(
    service: &'a Arc<Service>,
    mut batch: RpcBatch<PendingWrite>,
    mut retries: Retries<'a>,
) {
    while let Some(class) = batch.items.first().map(PendingWrite::class) {
        let writes = &batch.items;
        // Alone, an unconditional write goes atomically too, so that a refusal means not applied.
        let mode = match class {
            WriteClass::Unconditional if writes.len() > 1 => CommitMode::NonTransactional,
            _ => CommitMode::Atomic,
        };
        let on_unclear = match class {
            WriteClass::ExactlyOnce => OnUnclear::CheckReceipt,
            _ if writes.iter().all(PendingWrite::can_be_resent) => OnUnclear::Resend,
            _ => OnUnclear::Fail,
        };
        let request = request_for(service, mode, writes);
        let context = RpcContext::of(writes.iter().map(|write| write.reply.call()), batch.deadline);
        let failure = match service.commit(request, on_unclear, &context, &retries).await {
            Ok(revisions) => {
                let mut revisions = revisions.into_iter();
                return batch.items.iter_mut().for_each(|write| write.succeed(&mut revisions));
            }
            Err(failure) => failure,
        };

        if failure.class() == FailureClass::Unclear {
            note_attempt(&mut batch, EarlierAttempt::MaybeStillApplies);
            fail_all(batch.extract(|write| !write.can_be_resent()), &failure);
        } else if matches!(mode, CommitMode::NonTransactional) && failure.may_have_applied_in_part()
        {
            note_attempt(&mut batch, EarlierAttempt::MaybeApplied);
        }
        // One write may be the cause, and it must not take the others with it.
        if failure.may_be_one_writes_fault() && batch.items.len() > 1 {
            retries.note_failure();
            return commit_each(service, batch.split(SPLIT_WAYS), retries).await;
        }
        if batch.items.is_empty() || !retries.pause_after(&failure).await {
            return fail_all(batch, &failure);
        }
    }
}

fn request_for(service: &Service, mode: CommitMode<'_>, writes: &[PendingWrite]) -> CommitRequest {
    let size = writes.iter().map(PendingWrite::size).sum();
    let mut request = CommitRequest::new(&service.root, mode, size);
    for write in writes {
        let options = &write.reply.call().options;
        for mutation in &write.mutations {
            request.push(mutation, &options.partition, &options.meters);
        }
    }
    request
}

fn note_attempt(batch: &mut RpcBatch<PendingWrite>, attempt: EarlierAttempt) {
    batch.items.iter_mut().for_each(|write| write.earlier = attempt);
}

fn fail_all(mut batch: RpcBatch<PendingWrite>, failure: &FailedRequest) {
    batch.items.iter_mut().for_each(|write| write.fail(failure));
}
