//! How far a job has come.

use std::collections::VecDeque;
use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{Stream, StreamExt};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;

/// The rate is taken over this many samples, which are at least a second apart.
const RATE_SAMPLES: usize = 30;

/// How far one task of a job has come.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
#[non_exhaustive]
pub struct Progress {
    /// The entities handled, by earlier runs of the job too.
    pub done: u64,
    /// An estimate of what `done` will come to, once there is one. It is exact at the end.
    pub total: Option<u64>,
    /// Entities a second, over about the last half minute.
    pub rate: f64,
}

impl Progress {
    /// An estimate of the time that is left, at the present rate.
    pub fn remaining(&self) -> Option<Duration> {
        match self.total?.saturating_sub(self.done) {
            0 => Some(Duration::ZERO),
            left => Duration::try_from_secs_f64(left as f64 / self.rate).ok(),
        }
    }
}

/// A job's [`Progress`] as it changes. A slow reader gets the latest, and never holds up the job.
///
/// It ends when the job does, or is dropped.
#[must_use = "a stream does nothing until it is polled"]
pub struct ProgressStream(BoxStream<'static, Progress>);

impl ProgressStream {
    /// The next change, or `None` once the job has ended.
    pub async fn next(&mut self) -> Option<Progress> {
        self.0.next().await
    }
}

impl Stream for ProgressStream {
    type Item = Progress;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Progress>> {
        self.0.poll_next_unpin(cx)
    }
}

impl fmt::Debug for ProgressStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProgressStream").finish_non_exhaustive()
    }
}

/// The job's side of its progress streams.
#[derive(Default)]
pub(super) struct Tracker {
    latest: watch::Sender<Progress>,
    state: Mutex<TrackerState>,
}

#[derive(Default)]
struct TrackerState {
    /// What earlier runs handled, and what this one has.
    earlier: u64,
    handled: u64,
    samples: VecDeque<(Instant, u64)>,
    /// The size of the work that was counted beforehand.
    counted: Option<u64>,
    /// How many ranges were not counted. Their size is estimated from those that have ended.
    uncounted: u64,
    ended: u64,
    rows_in_ended: u64,
}

impl Tracker {
    pub fn subscribe(&self) -> ProgressStream {
        let changes = futures::stream::unfold(self.latest.subscribe(), |mut latest| async move {
            latest.changed().await.ok()?;
            let progress = *latest.borrow_and_update();
            Some((progress, latest))
        });
        ProgressStream(changes.fuse().boxed())
    }

    /// Adds work of about `rows` entities, if that is known, in so many ranges.
    pub fn expect(&self, rows: Option<u64>, ranges: usize) {
        self.change(|state| match rows {
            Some(rows) => state.counted = Some(state.counted.unwrap_or(0).saturating_add(rows)),
            None => state.uncounted += ranges as u64,
        });
    }

    /// Notes the size of a range that was not counted beforehand.
    pub fn learn(&self, rows: u64) {
        self.change(|state| {
            state.ended += 1;
            state.rows_in_ended = state.rows_in_ended.saturating_add(rows);
        });
    }

    pub fn resume(&self, rows: u64) {
        self.change(|state| state.earlier = state.earlier.saturating_add(rows));
    }

    pub fn advance(&self, rows: usize) {
        self.change(|state| state.handled += rows as u64);
    }

    pub fn finish(&self) {
        self.change(|state| {
            state.counted = Some(0);
            state.uncounted = 0;
        });
    }

    fn change(&self, change: impl FnOnce(&mut TrackerState)) {
        let mut state = self.state.lock();
        let now = Instant::now();
        if state.samples.back().is_none_or(|(then, _)| (now - *then).as_secs() >= 1) {
            let sample = (now, state.handled);
            state.samples.push_back(sample);
        }
        if state.samples.len() > RATE_SAMPLES {
            state.samples.pop_front();
        }
        change(&mut state);
        let rate = match state.samples.front() {
            Some(&(then, handled)) if then < now => {
                (state.handled - handled) as f64 / (now - then).as_secs_f64()
            }
            _ => 0.0,
        };
        let done = state.earlier.saturating_add(state.handled);
        let total = state.estimate().map(|total| total.max(done));
        self.latest.send_replace(Progress { done, total, rate });
    }
}

impl TrackerState {
    fn estimate(&self) -> Option<u64> {
        if self.uncounted == 0 {
            return self.counted;
        }
        let guess = self.rows_in_ended.saturating_mul(self.uncounted).checked_div(self.ended)?;
        Some(guess.saturating_add(self.counted.unwrap_or(0)))
    }
}
