//! Commits writes of one class, and tells each caller the truth about its own.

use std::collections::BTreeSet;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{BoxFuture, join_all};
use tokio::time::Instant;

use super::in_flight::Served;
use super::inquiry::{confirm_created, fail_unmet};
use super::markers::{Markers, Planned, plan_markers};
use super::queue::{BatchItem, MAX_BYTES};
use super::replies::ReplySender;
use super::rpc_batch::{RpcBatch, is_same_run, is_too_late};
use super::runs::mutations_of;
use super::upkeep::{keep_indexes, placed};
use super::waiting::timed_out;
use super::writes::{EarlierAttempt, PendingWrite, Returning, WriteClass};
use crate::error::{Error, ErrorKind};
use crate::model::stored::Revision;
use crate::rpc::commit::{OnUnclear, commit_error, has_several_suspects};
use crate::rpc::failure::{FailedRequest, FailureClass};
use crate::rpc::locks::key_hash;
use crate::rpc::markers::NewValues;
use crate::rpc::mutation::{Condition, Mutation};
use crate::rpc::request::{CommitMode, CommitRequest};
use crate::rpc::retry::{Retries, kept_losing};
use crate::rpc::service::Service;
use crate::status::Code;
use crate::traffic::cost::Meters;

type Writes = RpcBatch<PendingWrite>;

/// A refused batch is split so many ways, which finds one bad write among 500 in three rounds.
const SPLIT_WAYS: usize = 8;
/// A commit may have waited for a lock if it took this long, and several times as long as is usual.
const SLOW: Duration = Duration::from_millis(500);
const SLOW_FACTOR: u32 = 4;
/// Where a transaction takes only 25 entity groups, this many are left beside a receipt.
const MAX_GROUPS: usize = 24;

/// Answers every write.
pub(super) async fn commit<'a>(
    service: &'a Arc<Service>,
    mut batch: Writes,
    mut retries: Retries<'a>,
) -> Served {
    let mut served = Served::Unanswered;
    let mut has_inquired = false;
    let mut new_values = NewValues::Free;
    while !batch.items.is_empty() {
        let leases = keep_indexes(service, &mut batch).await;
        let mut markers = Markers::new();
        if leases.have_uniques() {
            match Box::pin(plan_markers(service, &mut batch, &leases, new_values, &mut served))
                .await
            {
                Planned::Markers(planned) => markers = planned,
                Planned::First(first) => {
                    served = commit_before(service, first, &mut batch, retries.clone())
                        .await
                        .max(served);
                    new_values = NewValues::MaybeTaken;
                    continue;
                }
            }
        }
        if batch.items.is_empty() {
            break;
        }
        retries.deadline = batch.deadline;
        let mode = if markers.is_empty() { mode_of(&batch) } else { CommitMode::Atomic };
        let knew_group_limit = service.limits_groups();
        if knew_group_limit && matches!(mode, CommitMode::Atomic) {
            let parts = parts_within_group_limit(&batch, markers.len());
            if parts.first() != parts.last() {
                return commit_each(service, batch.sort_into(parts), retries).await.max(served);
            }
        }
        let failure = match attempt(service, &batch, &markers, mode, &retries).await {
            Ok(revisions) => {
                if leases.have_ended() {
                    Box::pin(leases.repair(placed(&batch.items))).await;
                }
                succeed(&mut batch, revisions);
                return Served::Answered;
            }
            Err(failure) => failure,
        };
        if failure.is_verdict() && failure.class() == FailureClass::Refused {
            served = Served::Answered;
        }

        if failure.class() == FailureClass::Unclear {
            note_attempt(&mut batch, EarlierAttempt::MaybeStillApplies);
            let is_hopeless =
                |it: &&PendingWrite| it.returning != Returning::Created && !can_be_resent(it);
            fail_all(batch.items.iter().filter(is_hopeless), &failure);
            Box::pin(confirm_created(&mut batch)).await;
            fail_all(batch.items.iter().filter(|write| !can_be_resent(write)), &failure);
        } else if matches!(mode, CommitMode::NonTransactional) && failure.may_have_applied_in_part()
        {
            note_attempt(&mut batch, EarlierAttempt::MaybeApplied);
        }
        batch.drop_answered();

        if failure.is_over_group_limit() && !knew_group_limit {
            retries.note_failure();
            continue;
        }

        // Planning with reads finds a value that is taken. After that, another writer came between.
        if markers.iter().any(|(_, marker)| failure.may_be_unmet(marker.condition)) {
            if std::mem::replace(&mut new_values, NewValues::MaybeTaken) == NewValues::Free {
                retries.note_failure();
                continue;
            }
            if batch.runs().count() == 1 {
                Box::pin(after_lost_race(&mut batch, &mut retries, &failure)).await;
                continue;
            }
        }

        // One write may be the cause, and it must not take the others with it.
        if failure.may_be_one_writes_fault() {
            let hides_culprit = |it: &PendingWrite| has_several_suspects(&it.mutations, &failure);
            if (batch.runs().count() > SPLIT_WAYS || batch.items.iter().any(hides_culprit))
                && !std::mem::replace(&mut has_inquired, true)
                && Box::pin(fail_unmet(&batch, &failure)).await
            {
                retries.note_failure();
                batch.drop_answered();
                continue;
            }
            if should_split(service, &batch, &failure) {
                retries.note_failure();
                return commit_in_parts(service, batch, retries).await.max(served);
            }
        }

        let give_up = |write: &PendingWrite| fail_all([write], &failure);
        if batch.items.is_empty()
            || !batch.waiting_for(Box::pin(retries.pause_after(&failure)), give_up).await
        {
            fail_all(&batch.items, &failure);
            break;
        }
        let now = Instant::now();
        let is_late = |write: &&PendingWrite| {
            is_too_late(write.reply.call(), batch.deadline_of(write), batch.latency, now)
        };
        fail_all(batch.items.iter().filter(is_late), &failure);
        batch.drop_answered();
    }
    served
}

/// For a run that may have lost a race for a marker. Unless a condition of its own is at fault, it
/// backs off for as long as it has time.
async fn after_lost_race(batch: &mut Writes, retries: &mut Retries<'_>, failure: &FailedRequest) {
    let give_up = |write: &PendingWrite| write.fail(kept_losing(failure.to_error()));
    if !fail_unmet(batch, failure).await
        && !batch.waiting_for(Box::pin(retries.pause()), give_up).await
    {
        batch.items.iter().for_each(give_up);
    }
    batch.drop_answered();
}

/// Alone, an unconditional write goes atomically too, so that a refusal means not applied.
fn mode_of(batch: &Writes) -> CommitMode<'static> {
    let is_unconditional = batch.items.iter().all(|it| it.class == WriteClass::Unconditional);
    if is_unconditional && batch.runs().nth(1).is_some() {
        CommitMode::NonTransactional
    } else {
        CommitMode::Atomic
    }
}

/// The number of the commit that each run can be in, where entity groups are limited.
fn parts_within_group_limit(batch: &Writes, markers: usize) -> Vec<usize> {
    // Each marker is a group of its own.
    let runs = batch.runs().count();
    let room = (MAX_GROUPS * runs / (runs + markers)).max(1);
    let mut part = 0;
    let mut groups = BTreeSet::new();
    let part_of = |run| {
        let operations = <[_]>::iter(run).flat_map(PendingWrite::operations);
        let roots = operations.map(|it| (&it.partition.namespace, it.key.elements().next()));
        groups.extend(roots.clone());
        if groups.len() > room {
            part += 1;
            groups = roots.collect();
        }
        part
    };
    batch.runs().map(part_of).collect()
}

fn on_unclear<'a>(
    service: &Service,
    batch: &'a Writes,
    mode: CommitMode<'_>,
    meters: &'a Meters,
) -> OnUnclear<'a> {
    let writes = &batch.items;
    if matches!(mode, CommitMode::NonTransactional) {
        OnUnclear::Fail
    } else if writes.iter().any(|write| write.class == WriteClass::ExactlyOnce) {
        OnUnclear::CheckReceipt { payers: meters }
    } else if service.is_worth_a_receipt(writes.iter().map(|it| it.mutations.len()).sum()) {
        // Nobody asked for it, so it must not count once for each caller.
        OnUnclear::CheckReceipt { payers: &writes[0].reply.call().options.meters }
    } else if writes.iter().all(can_be_resent) {
        OnUnclear::Resend
    } else if writes.iter().all(|write| write.returning == Returning::Created) {
        OnUnclear::Look
    } else {
        OnUnclear::Fail
    }
}

fn can_be_resent(write: &PendingWrite) -> bool {
    write.class == WriteClass::Conditional && write.mutations.iter().all(Mutation::lands_once)
}

/// Sends the batch once.
async fn attempt(
    service: &Arc<Service>,
    batch: &Writes,
    markers: &Markers,
    mode: CommitMode<'_>,
    retries: &Retries<'_>,
) -> Result<Vec<Revision>, FailedRequest> {
    let mut request = request_for(service, mode, batch);
    // They go last, so that the results before theirs are the callers' own.
    for (options, marker) in markers {
        request.push(marker, &options.partition, &options.meters);
    }
    let context = batch.context();
    let start = Instant::now();
    let on_unclear = on_unclear(service, batch, mode, &context.meters);
    let sent = service.commit(request, on_unclear, batch.earliest, &context, retries);
    let give_up = |write: &PendingWrite| {
        write.fail_in_doubt(Error::timeout("while its commit was on its way"));
    };
    let result = batch.waiting_for(pin!(sent), give_up).await;

    // Nobody can have held a lock on an entity with a fresh ID.
    let writes = batch.items.iter().filter(|write| write.returning != Returning::Created);
    let hashes = writes.flat_map(PendingWrite::operations).map(|it| key_hash(it.partition, it.key));
    let code = result.as_ref().err().map(|failure| failure.code);
    let least_slow = if code == Some(Code::DeadlineExceeded) { Duration::ZERO } else { SLOW };
    if code == Some(Code::Aborted) || start.elapsed() > least_slow.max(SLOW_FACTOR * batch.latency)
    {
        service.locks.note_held_up(&hashes.collect::<Vec<_>>());
    } else if result.is_ok() {
        service.locks.note_prompt(hashes);
    }
    result
}

/// The one place where queued writes become a request.
fn request_for(service: &Service, mode: CommitMode<'_>, batch: &Writes) -> CommitRequest {
    // Of a run, less is sent than its writes hold.
    let size = batch.items.iter().map(PendingWrite::size).sum::<usize>().min(MAX_BYTES);
    let mut request = CommitRequest::new(&service.root, mode, size);
    for run in batch.runs() {
        let options = &run[0].reply.call().options;
        let mut push_all = |mutations: &[Mutation], meters: &Meters| {
            for mutation in mutations {
                request.push(mutation, &options.partition, meters);
            }
        };
        if let [only] = run {
            push_all(&only.mutations, &options.meters);
        } else {
            let meters = Meters::union(run.iter().map(|it| &it.reply.call().options.meters));
            push_all(&mutations_of(run), &meters);
        }
    }
    request
}

fn succeed(batch: &mut Writes, revisions: Vec<Revision>) {
    let mut revisions = revisions.into_iter();
    let mut sender = ReplySender::default();
    for run in batch.items.chunk_by_mut(is_same_run) {
        let Some((last, replaced)) = run.split_last_mut() else { continue };
        for write in replaced {
            write.succeed(std::iter::once(Revision::default()), &mut sender);
        }
        last.succeed(revisions.by_ref(), &mut sender);
    }
}

fn should_split(service: &Service, batch: &Writes, failure: &FailedRequest) -> bool {
    let runs = batch.runs().count();
    match failure.class() {
        // It may be the service that is in trouble, so the parts count as retries.
        FailureClass::Contention => runs > 1 && service.retrier.try_spend(runs.min(SPLIT_WAYS)),
        // The writes of one run agree on whether their entity must exist.
        _ => runs > 1 || (batch.items.len() > 1 && !failure.may_be_unmet(Condition::Present)),
    }
}

/// Commits the runs in groups, side by side. A single run goes in halves, one after the other.
fn commit_in_parts<'a>(
    service: &'a Arc<Service>,
    mut batch: Writes,
    retries: Retries<'a>,
) -> BoxFuture<'a, Served> {
    Box::pin(async move {
        let runs = batch.runs().count();
        if runs == 1 {
            let mut in_first_half = 0..batch.items.len() / 2;
            let first_half = batch.extract(|_| in_first_half.next().is_some());
            let served = commit_before(service, first_half, &mut batch, retries.clone()).await;
            return commit(service, batch, retries).await.max(served);
        }
        let parts = batch.sort_into((0..runs).map(|at| at / runs.div_ceil(SPLIT_WAYS)).collect());
        commit_each(service, parts, retries).await
    })
}

fn commit_each<'a>(
    service: &'a Arc<Service>,
    parts: Vec<Writes>,
    retries: Retries<'a>,
) -> BoxFuture<'a, Served> {
    Box::pin(async move {
        let commits = parts.into_iter().map(|part| commit(service, part, retries.clone()));
        join_all(commits).await.into_iter().max().unwrap_or_default()
    })
}

/// Commits `first`, while the writes of `rest` wait for as long as they can.
fn commit_before<'a>(
    service: &'a Arc<Service>,
    first: Writes,
    rest: &'a mut Writes,
    retries: Retries<'a>,
) -> BoxFuture<'a, Served> {
    Box::pin(async move {
        let committed = Box::pin(commit(service, first, retries));
        let served = rest.waiting_for(committed, |write| write.fail(timed_out())).await;
        rest.drop_answered();
        served
    })
}

fn note_attempt(batch: &mut Writes, attempt: EarlierAttempt) {
    batch.items.iter_mut().for_each(|write| write.earlier = write.earlier.max(attempt));
}

fn fail_all<'a>(writes: impl IntoIterator<Item = &'a PendingWrite>, failure: &FailedRequest) {
    for write in writes.into_iter().filter(|write| !write.reply.is_sent()) {
        let error = commit_error(&write.mutations, failure);
        // What the service finds invalid on its own, it did not apply in company either.
        let is_invalid =
            error.kind() == ErrorKind::Rejected && failure.code == Code::InvalidArgument;
        if is_invalid && write.earlier == EarlierAttempt::MaybeApplied {
            write.reply.send(Err(error));
        } else {
            write.fail(error);
        }
    }
}
