//! How long a call may wait.
//!
//! A short call has one deadline. A long call fails once the service has left the client without
//! an answer for one timeout, so time that it spends in line or at a ramp does not count.

use std::pin::pin;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use super::call::{Call, Length};
use super::retry::later;
use super::service::Service;
use crate::error::{Error, Result};
use crate::traffic::{KindRamp, Operation};
use crate::transport::Rpc;

/// When the service last answered each sort of RPC.
#[derive(Default)]
pub(super) struct Answers(Mutex<HashMap<Rpc, Timeline>>);

#[derive(Clone, Copy)]
struct Timeline {
    last_sent: Instant,
    last_answered: Option<Instant>,
    /// Since when requests have gone without any answer.
    silent_since: Option<Instant>,
}

impl Answers {
    pub fn note_sent(&self, rpc: Rpc, now: Instant) {
        let first = Timeline { last_sent: now, last_answered: None, silent_since: None };
        let mut timelines = self.0.lock();
        let timeline = timelines.entry(rpc).or_insert(first);
        timeline.last_sent = now;
        timeline.silent_since.get_or_insert(now);
    }

    pub fn note_answered(&self, rpc: Rpc) {
        if let Some(timeline) = self.0.lock().get_mut(&rpc) {
            timeline.last_answered = Some(Instant::now());
            timeline.silent_since = None;
        }
    }

    /// The request may be older than the last answer, which then only interrupted the silence.
    pub fn note_unanswered(&self, rpc: Rpc, sent: Instant) {
        if let Some(timeline) = self.0.lock().get_mut(&rpc) {
            let since = timeline.last_answered.map_or(sent, |answered| answered.max(sent));
            timeline.silent_since = Some(timeline.silent_since.map_or(since, |it| it.min(since)));
        }
    }

    /// A silence counts only if some request was sent in the last `timeout` before `deadline`,
    /// which is to say since the call began.
    fn silent_since(&self, rpc: Rpc, deadline: Instant, timeout: Duration) -> Option<Instant> {
        let timeline = *self.0.lock().get(&rpc)?;
        timeline.silent_since.filter(|_| later(timeline.last_sent, timeout) >= deadline)
    }
}

/// When a short call that came to a ramp `since` gives up. A write that was sent at the last moment
/// would end in doubt, so it fails unsent well before.
pub(crate) fn halfway(since: Instant, deadline: Instant) -> Instant {
    deadline - (deadline - since) / 2
}

pub(crate) fn ramp_timeout() -> Error {
    Error::timeout("at the kind's ramp")
}

impl Service {
    /// The deadline for the next `rpc` of `call`.
    #[inline]
    pub fn renewed_deadline(&self, call: &Call, rpc: Rpc) -> Instant {
        if call.length != Length::Long {
            return call.deadline;
        }
        let timeout = call.options.timeout;
        let silent_since = self.answers.silent_since(rpc, call.deadline, timeout);
        call.deadline.max(later(silent_since.unwrap_or_else(Instant::now), timeout))
    }

    /// Waits for something that comes before an `rpc` of `call`. `None` if the call's time ran out.
    pub async fn wait_before<T>(
        &self,
        call: &Call,
        rpc: Rpc,
        wait: impl Future<Output = T>,
    ) -> Option<T> {
        let mut wait = pin!(wait);
        let mut deadline = self.renewed_deadline(call, rpc);
        loop {
            if let Ok(output) = timeout_at(deadline, &mut wait).await {
                return Some(output);
            }
            deadline = self.renewed_deadline(call, rpc);
            if deadline <= Instant::now() {
                return None;
            }
        }
    }

    /// Waits until `ramp` lets `count` operations of `call` through.
    pub async fn wait_at_ramp(
        &self,
        ramp: &KindRamp,
        count: usize,
        call: &Call,
        rpc: Rpc,
    ) -> Result<()> {
        let acquire = ramp.acquire(count, call.length == Length::Long);
        let admitted = match call.length {
            Length::Long => self.wait_before(call, rpc, acquire).await,
            _ => timeout_at(halfway(Instant::now(), call.deadline), acquire).await.ok(),
        };
        admitted.ok_or_else(ramp_timeout)
    }

    /// Takes the operations of an RPC that serves `call` alone past the ramps and the watch.
    pub async fn admit(&self, operations: &[Operation<'_>], call: &Call, rpc: Rpc) -> Result<()> {
        for ramp in &self.traffic.ramps {
            let count = ramp.count(operations.iter().copied());
            if count > 0 {
                self.wait_at_ramp(ramp, count, call, rpc).await?;
            }
        }
        self.traffic.observe(operations.len(), |at| operations.get(at).copied());
        Ok(())
    }
}
