//! Commits a batch of writes, and tells each caller the truth about its own.

use std::sync::Arc;

use futures::future::{BoxFuture, join_all};
use smallvec::SmallVec;

use super::key_order::lane_of;
use super::queue::{Batch, Work};
use super::replies::Reply;
use crate::error::{Error, ErrorKind, Result};
use crate::model::stored::Revision;
use crate::rpc::call::errand_for;
use crate::rpc::commit::{Care, Mode, blame};
use crate::rpc::failure::{Verdict, outcome_unknown};
use crate::rpc::mutation::Mutation;
use crate::rpc::retry::Retries;
use crate::rpc::service::Service;
use crate::traffic::Operation;
use crate::transport::{Delivery, RpcFailure};

/// A refused batch is split so many ways, which finds one bad write among 500 in three rounds.
const SPLIT_WAYS: usize = 8;

pub(crate) type Mutations = SmallVec<[Mutation; 1]>;
pub(crate) type Written = Result<SmallVec<[Revision; 1]>>;

/// Mutations that are applied together or not at all.
pub(crate) struct Job {
    mutations: Mutations,
    lanes: SmallVec<[u64; 1]>,
    reply: Reply<Written>,
    doubt: Doubt,
}

/// What earlier attempts may have done.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Doubt {
    None,
    /// It was in a loose commit that was refused, and so may have been applied.
    Applied,
    /// An attempt got no clear answer, and so may have landed or may yet.
    Landed,
}

/// Jobs share a commit only with their like.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Class {
    Blind,
    Conditional,
    ExactlyOnce,
}

impl Job {
    #[inline]
    pub fn new(mutations: Mutations, reply: Reply<Written>) -> Self {
        let partition = &reply.call().scope.partition;
        let mut lanes: SmallVec<_> = match reply.call().hold {
            Some(_) => SmallVec::new(),
            None => mutations.iter().map(|it| lane_of(partition, &it.key)).collect(),
        };
        if lanes.len() > 1 {
            lanes.sort_unstable();
            lanes.dedup();
        }
        Self { mutations, lanes, reply, doubt: Doubt::None }
    }

    #[inline]
    fn class(&self) -> Class {
        match &self.mutations[..] {
            _ if self.reply.call().scope.exactly_once => Class::ExactlyOnce,
            [only] if only.is_blind() => Class::Blind,
            _ => Class::Conditional,
        }
    }

    fn can_be_resent(&self) -> bool {
        self.class() == Class::Conditional && self.mutations.iter().all(Mutation::lands_once)
    }

    fn fail(&mut self, failure: &RpcFailure, secret: bool) {
        let error = blame(&self.mutations, failure, secret);
        // What the service finds invalid on its own, it did not apply in company either.
        let is_invalid = error.kind() == ErrorKind::Rejected
            && failure.code == crate::status::Code::InvalidArgument;
        self.reply.send(Err(match self.doubt {
            Doubt::None => error,
            Doubt::Applied if is_invalid => error,
            Doubt::Applied | Doubt::Landed => unknown(&self.mutations, error),
        }));
    }
}

/// Says that `mutations` may have been stored, and names the first of them.
pub(crate) fn unknown(mutations: &[Mutation], cause: Error) -> Error {
    let error = outcome_unknown(cause);
    mutations.first().map_or(error.clone(), |first| error.with_key(&first.key))
}

impl Work for Job {
    type Output = Written;

    const MAX_COUNT: usize = 500;

    fn reply(&self) -> &Reply<Written> {
        &self.reply
    }

    #[inline]
    fn size(&self) -> usize {
        self.mutations.iter().map(Mutation::size).sum()
    }

    fn lanes(&self) -> &[u64] {
        &self.lanes
    }

    #[inline]
    fn operations(&self) -> impl ExactSizeIterator<Item = Operation<'_>> {
        self.mutations.iter().map(|it| it.operation(&self.reply.call().scope.partition))
    }

    fn give_up(&mut self, error: Error) {
        self.reply.send(Err(error));
        self.mutations = Mutations::new();
    }

    async fn serve(mut batch: Batch<Self>) {
        drop(batch.extract(|job| !job.reply.is_open()));
        let service = batch.service();
        let retries = service.retrier.start(batch.deadline);
        let first = batch.items.first().map(Self::class);
        if batch.items.iter().all(|job| Some(job.class()) == first) {
            return commit(&service, batch, retries).await;
        }
        let classes = [Class::Blind, Class::Conditional, Class::ExactlyOnce];
        let batches = classes.map(|class| batch.extract(|job| job.class() == class));
        commit_each(&service, batches.into(), retries).await;
    }
}

fn commit_each<'a>(
    service: &'a Arc<Service>,
    batches: Vec<Batch<Job>>,
    retries: Retries<'a>,
) -> BoxFuture<'a, ()> {
    Box::pin(async move {
        _ = join_all(batches.into_iter().map(|batch| commit(service, batch, retries.clone()))).await
    })
}

/// Commits jobs of one class.
async fn commit<'a>(service: &'a Arc<Service>, mut batch: Batch<Job>, mut retries: Retries<'a>) {
    while let Some(class) = batch.items.first().map(Job::class) {
        let jobs = &mut batch.items;
        // Alone, a blind write goes atomically too, so that a refusal means it was not applied.
        let is_loose = class == Class::Blind && jobs.len() > 1;
        let care = match class {
            Class::ExactlyOnce => Care::Settle,
            _ if jobs.iter().all(Job::can_be_resent) => Care::Resend,
            _ => Care::Wait,
        };
        let mode = if is_loose { Mode::Loose } else { Mode::Atomic };
        let (mut request, mut count) =
            (service.commit_request(mode, jobs.iter().map(Job::size).sum()), 0);
        for job in jobs.iter() {
            job.mutations
                .iter()
                .for_each(|it| it.put(&job.reply.call().scope.partition, &mut request));
            count += job.mutations.len();
        }
        let calls =
            jobs.iter().map(|job| (job.reply.call(), job.mutations.iter().any(|it| it.key.secret)));
        let errand = errand_for(calls, batch.deadline);

        let failure = match service.commit(request, count, care, &errand, &retries).await {
            Ok(revisions) => return succeed(batch, revisions),
            Err(failure) => failure,
        };
        let verdict = failure.verdict();
        if verdict == Verdict::Unclear {
            jobs.iter_mut().for_each(|job| job.doubt = Doubt::Landed);
            let mut stuck = batch.extract(|job| !job.can_be_resent());
            stuck.items.iter_mut().for_each(|job| job.fail(&failure, errand.secret));
        } else if is_loose && failure.delivery != Delivery::NeverSent {
            jobs.iter_mut().for_each(|job| job.doubt = Doubt::Applied);
        }
        // One job may be the cause, and it must not take the others with it.
        if failure.may_be_one_writes_fault() && batch.items.len() > 1 {
            retries.note_failure();
            return commit_each(service, batch.split(SPLIT_WAYS), retries).await;
        }
        if batch.items.is_empty() || !retries.pause_after(&failure).await {
            return batch.items.iter_mut().for_each(|job| job.fail(&failure, errand.secret));
        }
    }
}

fn succeed(mut batch: Batch<Job>, revisions: Vec<Revision>) {
    batch.note_success();
    let mut revisions = revisions.into_iter();
    for job in &mut batch.items {
        let meters = &job.reply.call().scope.meters;
        job.mutations.iter().for_each(|mutation| meters.charge(mutation.cost()));
        job.reply.send(Ok(revisions.by_ref().take(job.mutations.len()).collect()));
    }
}
