//! Items that travel together, each with a deadline of its own.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::TryFutureExt;
use futures::future::join_all;
use tokio::time::{Instant, timeout_at};

use super::in_flight::Served;
use super::queue::{BatchItem, BatchQueue};
use super::waiting::Taken;
use crate::error::{Error, ErrorKind, Result};
use crate::rpc::call::{Call, RpcContext};
use crate::rpc::service::Service;

/// Dropping it lets the next items on its keys go.
pub(crate) struct RpcBatch<I: BatchItem> {
    /// Those of one run are next to each other, in order.
    pub(super) items: Vec<I>,
    /// When the most hurried of its calls ends.
    pub(super) earliest: Instant,
    /// When the last of them does.
    pub(super) deadline: Instant,
    /// How long batches had been taking when it left.
    pub(super) latency: Duration,
    pub(super) queue: Arc<BatchQueue<I>>,
}

/// The first and the last of some deadlines.
#[derive(Clone, Copy, Default)]
pub(super) struct Deadlines(Option<(Instant, Instant)>);

impl Deadlines {
    #[inline]
    pub fn add(&mut self, deadline: Instant) {
        let (earliest, latest) = self.0.unwrap_or((deadline, deadline));
        self.0 = Some((earliest.min(deadline), latest.max(deadline)));
    }

    /// Those that lie within `slack` count as one, so that their calls end together.
    fn rounded(self, slack: Duration) -> Option<(Instant, Instant)> {
        let (earliest, latest) = self.0?;
        Some((earliest, if latest - earliest <= slack { earliest } else { latest }))
    }
}

/// Whether a call that must end by `deadline` had better fail unsent, given that batches take
/// `latency`. One that has hardly waited always goes, as `latency` may be out of date.
pub(super) fn is_too_late(call: &Call, deadline: Instant, latency: Duration, now: Instant) -> bool {
    deadline.saturating_duration_since(now) <= (2 * latency).min(call.options.timeout / 4 * 3)
}

impl<I: BatchItem> RpcBatch<I> {
    /// `None` if nothing was taken.
    pub(super) fn new(
        queue: &Arc<BatchQueue<I>>,
        taken: Taken<I>,
        latency: Duration,
    ) -> Option<Self> {
        let (earliest, deadline) = taken.deadlines.rounded(Call::slack_of(taken.timeout))?;
        Some(Self { items: taken.items, earliest, deadline, latency, queue: queue.clone() })
    }

    pub(super) fn service(&self) -> Arc<Service> {
        self.queue.service.clone()
    }

    pub(super) fn deadline_of(&self, item: &I) -> Instant {
        self.queue.service.renewed_deadline(item.reply().call(), I::RPC)
    }

    /// For an RPC that serves it.
    pub(super) fn context(&self) -> RpcContext {
        RpcContext::of(self.items.iter().map(|item| item.reply().call()), self.deadline).in_task()
    }

    /// Its items, in groups of those that are sent as one.
    #[inline]
    pub(super) fn runs(&self) -> impl Iterator<Item = &[I]> + Clone {
        self.items.chunk_by(is_same_run)
    }

    /// Takes its deadlines from the calls that are left in it, but not past `limit`.
    pub(super) fn renew_deadlines(&mut self, limit: Option<Instant>) {
        let mut deadlines = Deadlines::default();
        let mut slack = Duration::MAX;
        for items in self.items.chunk_by(|a, b| a.reply().same_call(b.reply())) {
            let deadline = self.deadline_of(&items[0]);
            deadlines.add(limit.map_or(deadline, |limit| limit.min(deadline)));
            slack = slack.min(items[0].reply().call().slack());
        }
        if let Some(rounded) = deadlines.rounded(slack) {
            (self.earliest, self.deadline) = rounded;
        }
    }

    fn part(&self, items: Vec<I>) -> Self {
        let mut part = Self { items, queue: self.queue.clone(), ..*self };
        part.renew_deadlines(Some(self.deadline));
        part
    }

    /// Moves some items to a batch of their own. Of a run, that must be all or the first ones.
    pub(super) fn extract(&mut self, mut is_wanted: impl FnMut(&I) -> bool) -> Self {
        let items = self.items.extract_if(.., |item| is_wanted(item)).collect();
        self.part(items)
    }

    /// Lets go of the items that have been answered.
    pub(super) fn drop_answered(&mut self) {
        if self.items.iter().all(|item| item.reply().is_sent()) {
            self.release();
        } else if self.items.iter().any(|item| item.reply().is_sent()) {
            drop(self.extract(|item| item.reply().is_sent()));
            self.renew_deadlines(Some(self.deadline));
        }
    }

    fn release(&mut self) {
        // Only items with keys have anything to release.
        if self.items.iter().any(|item| !item.key_hashes().is_empty()) {
            self.queue.change(|waiting| self.items.iter().for_each(|item| waiting.release(item)));
        }
        self.items.clear();
    }

    /// Makes a batch for each group that `groups` names, which has one entry for each run.
    pub(super) fn sort_into<G: Ord + Copy>(mut self, groups: Vec<G>) -> Vec<Self> {
        let lengths: Vec<_> = self.runs().map(<[I]>::len).collect();
        let mut items = std::mem::take(&mut self.items).into_iter();
        let runs = Vec::from_iter(groups.into_iter().zip(lengths));
        let mut parts = Vec::with_capacity(runs.len());
        for together in runs.chunk_by(|a, b| a.0 == b.0) {
            let count = together.iter().map(|(_, length)| length).sum();
            let mut part = Vec::with_capacity(count);
            part.extend(items.by_ref().take(count));
            parts.push((together[0].0, part));
        }
        parts.sort_by_key(|(group, _)| *group);
        parts.dedup_by(|(group, later), (kept_group, kept)| {
            let is_same = group == kept_group;
            if is_same {
                kept.append(later);
            }
            is_same
        });
        parts.into_iter().map(|(_, items)| self.part(items)).collect()
    }

    /// Serves items that may be sent twice. `send` answers those that it is given, or fails.
    pub(super) async fn serve_together<'a, F: Future<Output = Result<()>>>(
        &'a self,
        when: &'static str,
        send: impl Fn(&'a [I]) -> F,
    ) -> Served {
        let fail_all =
            |items: &[I], error: &Error| items.iter().for_each(|it| it.fail(error.clone()));
        let serve = async {
            let Err(error) = send(&self.items).await else { return Served::Answered };
            let calls = self.items.chunk_by(|a, b| a.reply().same_call(b.reply()));
            if error.kind() != ErrorKind::Rejected || calls.clone().nth(1).is_none() {
                fail_all(&self.items, &error);
                return Served::Unanswered;
            }
            // Only the call whose key was at fault should fail.
            let alone = |items| send(items).inspect_err(move |error| fail_all(items, error));
            join_all(calls.map(alone)).await;
            Served::Answered
        };
        self.waiting_for(pin!(serve), |item| item.fail(Error::timeout(when))).await
    }

    /// Waits for `work`, which ends by the batch's deadline. Meanwhile `give_up` answers each item
    /// whose own deadline comes before that.
    ///
    /// It is pinned by the caller, or this future would hold two copies of it.
    #[inline]
    pub(super) async fn waiting_for<T>(
        &self,
        work: impl Future<Output = T> + Unpin,
        give_up: impl Fn(&I),
    ) -> T {
        if self.earliest < self.deadline {
            // The box keeps a timer out of every future that awaits this.
            return Box::pin(self.giving_up_early(work, give_up)).await;
        }
        work.await
    }

    async fn giving_up_early<T>(
        &self,
        mut work: impl Future<Output = T> + Unpin,
        give_up: impl Fn(&I),
    ) -> T {
        let mut next = self.earliest;
        while next < self.deadline {
            if let Ok(output) = timeout_at(next, &mut work).await {
                return output;
            }
            let now = Instant::now();
            next = self.deadline;
            for item in self.items.iter().filter(|item| !item.reply().is_sent()) {
                match self.deadline_of(item) {
                    deadline if deadline >= self.deadline => {}
                    deadline if deadline <= now + item.reply().call().slack() => give_up(item),
                    deadline => next = next.min(deadline),
                }
            }
        }
        work.await
    }
}

/// Two items have one key at the same time only if they form a run.
#[inline]
pub(super) fn is_same_run<I: BatchItem>(a: &I, b: &I) -> bool {
    matches!((a.key_hashes(), b.key_hashes()), ([a], [b]) if a == b)
}

impl<I: BatchItem> Drop for RpcBatch<I> {
    fn drop(&mut self) {
        self.release();
    }
}
