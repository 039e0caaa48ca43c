//! The 500/50/5 rule as a limiter.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::time::{Instant, sleep};

use crate::error::{Error, Result};
use crate::tasks::in_task;

pub(crate) const START: f64 = 500.0;
pub(crate) const GROWTH: f64 = 1.5;
pub(crate) const STEP: Duration = Duration::from_secs(5 * 60);
/// How many seconds of unused allowance are kept.
const BURST: f64 = 0.1;
/// Signs of push-back this close together have one cause.
const ONE_INCIDENT: Duration = Duration::from_secs(1);
const MIN_THROTTLE: f64 = 1.0 / 32.0;
const RECOVERY_STEP: Duration = Duration::from_secs(10);
/// In seconds. A waiter wakes at least this often, to see whether the rate has changed.
const MAX_SLEEP: f64 = 10.0;
/// The cap on `Bucket::owed`, in seconds at the current rate. It keeps a burst of commits from
/// starving the calls after it.
const MAX_OWED: f64 = 10.0;

/// A limit on operations that follows Google's 500/50/5 rule: 500 a second at first, and half as
/// much again every 5 minutes.
///
/// It grows from what was used, not from what was allowed, so an idle ramp stays where it is.
/// Clones share one allowance. [`Builder::ramp`](crate::Builder::ramp) applies one to a kind.
///
/// ```
/// use typed_datastore::scale::Ramp;
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> typed_datastore::Result<()> {
/// let ramp = Ramp::new().split(0, 4)?; // the first of four machines
/// ramp.acquire(100).await; // before each 100 operations
/// assert_eq!(ramp.rate(), 125.0);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Ramp(Arc<SharedRamp>);

struct SharedRamp {
    settings: RampSettings,
    /// Held by the one waiter that is being served. It is fair, so waiters go in order.
    turn: tokio::sync::Mutex<()>,
    bucket: Mutex<Bucket>,
}

/// Rates are those of the whole fleet.
#[derive(Debug, Clone, Copy)]
struct RampSettings {
    start: f64,
    most: f64,
    index: usize,
    count: usize,
}

struct Bucket {
    /// The rate that the ramp has grown to.
    earned: f64,
    most: f64,
    /// The share of `earned` that is allowed. It is below one after push-back.
    throttle: f64,
    /// The operations that may start now. It is negative while a waiter waits for its own.
    tokens: f64,
    /// Operations that started without waiting. The next caller waits for them, and one that is
    /// waiting already does not.
    owed: f64,
    /// The operations let through since `times.step` began.
    used: f64,
    /// `None` until the first use.
    times: Option<BucketTimes>,
    pushed_back: Option<Instant>,
}

#[derive(Clone, Copy)]
struct BucketTimes {
    refilled: Instant,
    step: Instant,
}

impl Ramp {
    /// A ramp that starts at 500 operations a second, and has no ceiling.
    pub fn new() -> Self {
        Self::of(RampSettings { start: START, most: f64::INFINITY, index: 0, count: 1 })
    }

    /// A new ramp like this one that starts at another rate, for a kind known to take that much.
    ///
    /// A rate of zero is [`Config`](crate::ErrorKind::Config).
    pub fn starting_at(&self, per_second: u32) -> Result<Self> {
        Ok(Self::of(RampSettings { start: positive(per_second)?, ..self.0.settings }))
    }

    /// A new ramp like this one that never goes above this rate.
    ///
    /// A rate of zero is [`Config`](crate::ErrorKind::Config).
    pub fn up_to(&self, per_second: u32) -> Result<Self> {
        Ok(Self::of(RampSettings { most: positive(per_second)?, ..self.0.settings }))
    }

    /// A new ramp with the share of machine `index`, from 0, in a fleet of `count`.
    ///
    /// The shares add up to this ramp's rates, and need no contact with each other.
    ///
    /// It fails with [`Config`](crate::ErrorKind::Config) unless `index` is below `count`.
    pub fn split(&self, index: usize, count: usize) -> Result<Self> {
        let settings = self.0.settings;
        match settings.count.checked_mul(count) {
            Some(total) if index < count => Ok(Self::of(RampSettings {
                index: settings.index * count + index,
                count: total,
                ..settings
            })),
            _ => {
                let message = format!("a fleet of {count} has no machine with the index {index}");
                Err(Error::config(message))
            }
        }
    }

    fn of(settings: RampSettings) -> Self {
        let count = settings.count as f64;
        let mut bucket = Bucket {
            earned: settings.start.min(settings.most) / count,
            most: settings.most / count,
            throttle: 1.0,
            tokens: 0.0,
            owed: 0.0,
            used: 0.0,
            times: None,
            pushed_back: None,
        };
        // Machines that start together then take turns, and do not all fire at once.
        bucket.tokens = bucket.capacity() - settings.index as f64 / count;
        Self(Arc::new(SharedRamp {
            settings,
            turn: Default::default(),
            bucket: Mutex::new(bucket),
        }))
    }

    /// Waits until `operations` more may start. Callers are served in order, and one that is
    /// dropped uses nothing up. One that is no longer polled holds up no other.
    ///
    /// # Panics
    ///
    /// It waits on a Tokio timer, so it panics if it has to wait outside a runtime with timers on.
    pub async fn acquire(&self, operations: usize) {
        if !self.try_acquire(operations) {
            let ramp = self.clone();
            let _ = in_task(async move { ramp.wait_in_turn(operations).await }).await;
        }
    }

    async fn wait_in_turn(&self, operations: usize) {
        let _turn = self.0.turn.lock().await;
        {
            let mut bucket = self.bucket();
            bucket.tokens -= std::mem::take(&mut bucket.owed) + operations as f64;
        }
        let mut unpaid = Refund { ramp: self, operations };
        while let Some(wait) = self.time_in_debt() {
            sleep(wait).await;
        }
        self.bucket().used += std::mem::take(&mut unpaid.operations) as f64;
    }

    /// Lets `operations` start if they need not wait.
    pub(crate) fn try_acquire(&self, operations: usize) -> bool {
        let turn = self.0.turn.try_lock();
        let mut bucket = self.bucket();
        let is_free = turn.is_ok() && bucket.tokens >= bucket.owed + operations as f64;
        if is_free {
            bucket.tokens -= operations as f64;
            bucket.used += operations as f64;
        }
        is_free
    }

    /// Gives back operations that were let through, and will not start after all.
    pub(crate) fn refund(&self, operations: usize) {
        let mut bucket = self.bucket();
        bucket.tokens = (bucket.tokens + operations as f64).min(bucket.capacity());
    }

    /// Counts operations that did not wait, so that later ones wait for them.
    pub(crate) fn charge(&self, operations: usize) {
        let mut bucket = self.bucket();
        bucket.owed = (bucket.owed + operations as f64).min(bucket.rate() * MAX_OWED);
        bucket.used += operations as f64;
    }

    /// Says that the service is overloaded: it timed out, or answered that it is unavailable or
    /// out of capacity.
    ///
    /// The rate halves, at most once a second and down to a 32nd. Every 10 quiet seconds it then
    /// rises by half, and once it is back the 5 minutes to the next step start again.
    pub fn push_back(&self) {
        let mut bucket = self.bucket();
        let now = Instant::now();
        if bucket.pushed_back.is_none_or(|then| now - then >= ONE_INCIDENT) {
            bucket.throttle = (bucket.throttle / 2.0).max(MIN_THROTTLE);
            bucket.tokens = bucket.tokens.min(bucket.capacity());
            bucket.pushed_back = Some(now);
            bucket.used = 0.0;
            bucket.times = Some(BucketTimes { refilled: now, step: now });
        }
    }

    /// The operations a second that it allows now.
    pub fn rate(&self) -> f64 {
        let mut bucket = self.0.bucket.lock();
        if bucket.times.is_some() {
            bucket.advance(Instant::now());
        }
        bucket.rate()
    }

    fn time_in_debt(&self) -> Option<Duration> {
        let bucket = self.bucket();
        let seconds = -bucket.tokens / bucket.rate();
        (seconds > 1e-6).then(|| Duration::from_secs_f64(seconds.min(MAX_SLEEP)))
    }

    fn bucket(&self) -> MutexGuard<'_, Bucket> {
        let mut bucket = self.0.bucket.lock();
        bucket.advance(Instant::now());
        bucket
    }
}

/// The rate for the next step, given the rates that were allowed and achieved in the last.
pub(super) fn grown(allowed: f64, achieved: f64) -> f64 {
    // Operations come in batches, so 95% of the allowance counts as all of it.
    if achieved >= 0.95 * allowed { allowed * GROWTH } else { allowed.max(achieved * GROWTH) }
}

fn positive(per_second: u32) -> Result<f64> {
    match per_second {
        0 => Err(Error::config("a ramp's rate must be above zero")),
        _ => Ok(per_second.into()),
    }
}

impl Bucket {
    fn rate(&self) -> f64 {
        self.earned * self.throttle
    }

    fn capacity(&self) -> f64 {
        (self.rate() * BURST).max(1.0)
    }

    /// Refills up to `now`, each stretch of time at the rate that held in it.
    fn advance(&mut self, now: Instant) {
        let mut times = self.times.unwrap_or(BucketTimes { refilled: now, step: now });
        while times.refilled < now {
            let step_end = times.step + if self.throttle < 1.0 { RECOVERY_STEP } else { STEP };
            let until = step_end.min(now);
            let offered = self.rate() * (until - times.refilled).as_secs_f64();
            let paid = self.owed.min(self.tokens + offered).max(0.0);
            self.owed -= paid;
            self.tokens = (self.tokens + offered - paid).min(self.capacity());
            times.refilled = until;
            if until == step_end {
                self.step_up();
                times.step = until;
            }
        }
        self.times = Some(times);
    }

    fn step_up(&mut self) {
        let achieved = std::mem::take(&mut self.used) / STEP.as_secs_f64();
        if self.throttle < 1.0 {
            self.throttle = (self.throttle * GROWTH).min(1.0);
        } else {
            self.earned = grown(self.earned, achieved).min(self.most);
        }
    }
}

/// Gives back what a dropped waiter was charged.
struct Refund<'a> {
    ramp: &'a Ramp,
    operations: usize,
}

impl Drop for Refund<'_> {
    fn drop(&mut self) {
        if self.operations > 0 {
            self.ramp.refund(self.operations);
        }
    }
}

impl Default for Ramp {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Ramp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ramp")
            .field("settings", &self.0.settings)
            .field("rate", &self.rate())
            .finish()
    }
}
