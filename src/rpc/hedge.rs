//! Sends a slow read again, and takes the first answer.
//!
//! A hedge is the same request, sent later. So either answer shows every write that had returned
//! when the first was sent, and no call joins a request once it has left.

use std::pin::{Pin, pin};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use super::call::{RpcContext, RpcPurpose};
use super::failure::FailedRequest;
use super::request::{Request, RequestKind};
use super::retry::{Retries, later};
use super::service::Service;
use crate::transport::Rpc;

/// So many billed reads pay for one of a hedge. They include the hedges' own, so those add at most
/// one read in 34.
const READS_PER_EXTRA: u64 = 35;
/// The most extra reads that can be saved up: those of the largest lookup.
const MAX_SAVED: u64 = 1000;
/// How many latencies make one estimate, and how many of the slowest it leaves out.
const WINDOW: usize = 64;
const OUTLIERS: usize = 3;
/// A read is slow once it has taken this many times as long as any of the rest.
const SLOW_FACTOR: u32 = 2;
/// Below this, a delay is more likely the process's own.
const MIN_DELAY: Duration = Duration::from_millis(10);
/// How long there are no hedges after a push-back.
const PAUSE: Duration = Duration::from_secs(10);
/// Reads of up to 3, 15, 63, 255, and more entities are compared among themselves.
const SIZES: usize = 5;

/// The reply to a read.
pub(crate) struct Answer {
    pub bytes: Bytes,
    /// Whether a second copy of the request was abandoned. The service may have served that too, so
    /// it is charged as if it had.
    pub is_doubled: bool,
}

/// Knows when a read is slow, and whether another can be afforded.
#[derive(Default)]
pub(crate) struct Hedger(Mutex<HedgerState>);

#[derive(Default)]
struct HedgerState {
    /// Billed reads that have not yet paid for a hedge.
    credit: u64,
    lookups: [Latencies; SIZES],
    queries: [Latencies; SIZES],
}

#[derive(Default)]
struct Latencies {
    /// Those since the last estimate.
    recent: Vec<Duration>,
    slow_after: Option<Duration>,
}

impl HedgerState {
    fn by_size(&mut self, rpc: Rpc) -> &mut [Latencies; SIZES] {
        if rpc == Rpc::Lookup { &mut self.lookups } else { &mut self.queries }
    }
}

fn size_class(kind: RequestKind) -> usize {
    (kind.entities.max(1).ilog(4) as usize).min(SIZES - 1)
}

impl Hedger {
    /// `None` until enough reads like this one have been answered. The size of a shared lookup
    /// varies, so a rare size goes by its neighbours.
    fn slow_after(&self, kind: RequestKind) -> Option<Duration> {
        let mut state = self.0.lock();
        let by_size = state.by_size(kind.rpc);
        let own = size_class(kind);
        [own, own + 1, own.saturating_sub(1)].iter().find_map(|&at| by_size.get(at)?.slow_after)
    }

    fn note_latency(&self, kind: RequestKind, latency: Duration) {
        let mut state = self.0.lock();
        let Latencies { recent, slow_after } = &mut state.by_size(kind.rpc)[size_class(kind)];
        recent.push(latency);
        if recent.len() == WINDOW {
            let (_, usual, _) = recent.select_nth_unstable(WINDOW - 1 - OUTLIERS);
            *slow_after = Some(usual.saturating_mul(SLOW_FACTOR).max(MIN_DELAY));
            recent.clear();
        }
    }

    pub fn earn(&self, billed_reads: u64) {
        let credit = &mut self.0.lock().credit;
        *credit = credit.saturating_add(billed_reads).min(MAX_SAVED * READS_PER_EXTRA);
    }

    fn try_spend(&self, extra_reads: u64) -> bool {
        let credit = &mut self.0.lock().credit;
        let left = credit.checked_sub(extra_reads.saturating_mul(READS_PER_EXTRA));
        *credit = left.unwrap_or(*credit);
        left.is_some()
    }

    /// Takes back reads that a hedge was allowed, and cannot have made.
    pub fn refund(&self, extra_reads: u64) {
        self.earn(extra_reads.saturating_mul(READS_PER_EXTRA));
    }
}

type Attempt = Result<Bytes, FailedRequest>;

impl Service {
    /// An [`attempt`](Self::attempt), and a hedge if that is slow and the request allows one. With
    /// the outcome comes whether a copy of the request was abandoned.
    pub(super) async fn attempt_hedged(
        &self,
        request: &Request,
        context: &RpcContext,
        deadline: Instant,
        retries: &Retries<'_>,
    ) -> (Attempt, bool) {
        let kind = request.kind;
        let mut first = pin!(self.attempt(request, context, deadline, retries));
        let may_hedge = kind.hedge_price.is_some()
            && !kind.in_transaction
            && !retries.is_retry()
            && context.purpose == RpcPurpose::Ordinary;
        let Some(hedger) = self.hedger.as_ref().filter(|_| may_hedge) else {
            return (first.await, false);
        };

        let sent = Instant::now();
        let slow_at = hedger.slow_after(kind).map(|delay| later(sent, delay));
        let (outcome, is_doubled) = match slow_at.filter(|time| *time < deadline) {
            None => (first.await, false),
            Some(time) => match timeout_at(time, &mut first).await {
                Ok(outcome) => (outcome, false),
                Err(_) if self.can_afford(hedger, kind) => {
                    Box::pin(self.race(first, request, context, deadline, retries)).await
                }
                Err(_) => (first.await, false),
            },
        };
        if outcome.is_ok() {
            hedger.note_latency(kind, sent.elapsed());
        }
        (outcome, is_doubled)
    }

    fn can_afford(&self, hedger: &Hedger, kind: RequestKind) -> bool {
        !self.traffic.was_pushed_back_within(PAUSE)
            && kind.hedge_price.is_some_and(|reads| hedger.try_spend(reads.into()))
    }

    /// A hedge that fails changes nothing. If `first` fails, the caller retries as it always would.
    async fn race(
        &self,
        mut first: Pin<&mut impl Future<Output = Attempt>>,
        request: &Request,
        context: &RpcContext,
        deadline: Instant,
        retries: &Retries<'_>,
    ) -> (Attempt, bool) {
        let context = RpcContext { purpose: RpcPurpose::Hedge, ..context.clone() };
        tokio::select! {
            // The hedge's turn is first, so that it has always begun when it is abandoned.
            biased;
            hedged = self.attempt(request, &context, deadline, retries) => match hedged {
                Ok(reply) => {
                    self.telemetry.metrics.hedge_won(request.kind.rpc);
                    (Ok(reply), true)
                }
                Err(_) => (first.await, false),
            },
            outcome = &mut first => (outcome, true),
        }
    }
}
