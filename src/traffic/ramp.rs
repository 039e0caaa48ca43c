//! The 500/50/5 rule as a limiter.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::time::{Instant, sleep};

use crate::error::{Error, Result};

pub(crate) const START: f64 = 500.0;
pub(crate) const GROWTH: f64 = 1.5;
pub(crate) const STEP: Duration = Duration::from_secs(5 * 60);
/// How many seconds of unused allowance are kept.
const BURST: f64 = 0.1;
/// Signs of push-back this close together have one cause.
const ONE_INCIDENT: Duration = Duration::from_secs(1);
const HARDEST_BRAKE: f64 = 1.0 / 32.0;
const RECOVERY_STEP: Duration = Duration::from_secs(10);
/// A waiter looks this often whether the rate has changed.
const LONGEST_NAP: f64 = 10.0;
/// In seconds of the rate, so that a burst of commits does not starve the calls after it.
const MOST_OWED: f64 = 10.0;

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
pub struct Ramp(Arc<Inner>);

struct Inner {
    plan: Plan,
    /// Held by the one waiter that is being served. It is fair, so waiters go in order.
    turn: tokio::sync::Mutex<()>,
    bucket: Mutex<Bucket>,
}

/// Rates are those of the whole fleet.
#[derive(Debug, Clone, Copy)]
struct Plan {
    start: f64,
    most: f64,
    index: usize,
    count: usize,
}

struct Bucket {
    /// The rate that use has earned.
    earned: f64,
    most: f64,
    /// The share of that which push-back has left.
    brake: f64,
    /// Below zero, operations are being paid for.
    tokens: f64,
    /// For operations that did not wait. Those who are waiting already do not pay it.
    owed: f64,
    /// The operations let through since `times.step` began.
    used: f64,
    /// `None` until the first use.
    times: Option<Times>,
    pushed_back: Option<Instant>,
}

#[derive(Clone, Copy)]
struct Times {
    refilled: Instant,
    step: Instant,
}

impl Ramp {
    /// A ramp that starts at 500 operations a second, and has no ceiling.
    pub fn new() -> Self {
        Self::of(Plan { start: START, most: f64::INFINITY, index: 0, count: 1 })
    }

    /// A new ramp like this one that starts at another rate, for a kind known to take that much.
    pub fn starting_at(&self, per_second: u32) -> Result<Self> {
        Ok(Self::of(Plan { start: positive(per_second)?, ..self.0.plan }))
    }

    /// A new ramp like this one that never goes above this rate.
    pub fn up_to(&self, per_second: u32) -> Result<Self> {
        Ok(Self::of(Plan { most: positive(per_second)?, ..self.0.plan }))
    }

    /// A new ramp with the share of machine `index`, from 0, in a fleet of `count`.
    ///
    /// The shares add up to this ramp's rates, and need no contact with each other.
    pub fn split(&self, index: usize, count: usize) -> Result<Self> {
        let plan = self.0.plan;
        match plan.count.checked_mul(count) {
            Some(total) if index < count => {
                Ok(Self::of(Plan { index: plan.index * count + index, count: total, ..plan }))
            }
            _ => {
                let message = format!("a fleet of {count} has no machine with the index {index}");
                Err(Error::config(message))
            }
        }
    }

    fn of(plan: Plan) -> Self {
        let count = plan.count as f64;
        let mut bucket = Bucket {
            earned: plan.start.min(plan.most) / count,
            most: plan.most / count,
            brake: 1.0,
            tokens: 0.0,
            owed: 0.0,
            used: 0.0,
            times: None,
            pushed_back: None,
        };
        // Machines that start together then take turns, and do not all fire at once.
        bucket.tokens = bucket.capacity() - plan.index as f64 / count;
        Self(Arc::new(Inner { plan, turn: Default::default(), bucket: Mutex::new(bucket) }))
    }

    /// Waits until `operations` more may start. Callers are served in order, and one that is
    /// dropped uses nothing up.
    pub async fn acquire(&self, operations: usize) {
        let _turn = self.0.turn.lock().await;
        {
            let mut bucket = self.bucket();
            bucket.tokens -= std::mem::take(&mut bucket.owed) + operations as f64;
        }
        let mut unpaid = Refund { ramp: self, operations };
        while let Some(nap) = self.time_in_debt() {
            sleep(nap).await;
        }
        self.bucket().used += std::mem::take(&mut unpaid.operations) as f64;
    }

    /// Lets `operations` start if they need not wait.
    pub(crate) fn try_acquire(&self, operations: usize) -> bool {
        let (turn, mut bucket) = (self.0.turn.try_lock(), self.bucket());
        let is_free = turn.is_ok() && bucket.tokens >= bucket.owed + operations as f64;
        if is_free {
            bucket.tokens -= operations as f64;
            bucket.used += operations as f64;
        }
        is_free
    }

    /// Counts operations that did not wait, so that later ones wait for them.
    pub(crate) fn charge(&self, operations: usize) {
        let mut bucket = self.bucket();
        bucket.owed = (bucket.owed + operations as f64).min(bucket.rate() * MOST_OWED);
        bucket.used += operations as f64;
    }

    /// Says that the service is overloaded: it timed out, or answered that it is unavailable or
    /// out of capacity.
    ///
    /// The rate halves, at most once a second and down to a 32nd. Every 10 quiet seconds it then
    /// rises by half, and once it is back the 5 minutes to the next step start again.
    pub fn push_back(&self) {
        let (mut bucket, now) = (self.bucket(), Instant::now());
        if bucket.pushed_back.is_none_or(|then| now - then >= ONE_INCIDENT) {
            bucket.brake = (bucket.brake / 2.0).max(HARDEST_BRAKE);
            bucket.tokens = bucket.tokens.min(bucket.capacity());
            (bucket.pushed_back, bucket.used) = (Some(now), 0.0);
            bucket.times = Some(Times { refilled: now, step: now });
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
        (seconds > 1e-6).then(|| Duration::from_secs_f64(seconds.min(LONGEST_NAP)))
    }

    fn bucket(&self) -> MutexGuard<'_, Bucket> {
        let mut bucket = self.0.bucket.lock();
        bucket.advance(Instant::now());
        bucket
    }
}

/// The rate allowed after a step in which `allowed` was, and `achieved` was used.
pub(super) fn grown(allowed: f64, achieved: f64) -> f64 {
    // Operations come in lumps, so nearly all counts as all.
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
        self.earned * self.brake
    }

    fn capacity(&self) -> f64 {
        (self.rate() * BURST).max(1.0)
    }

    /// Refills up to `now`, each stretch of time at the rate that held in it.
    fn advance(&mut self, now: Instant) {
        let mut times = self.times.unwrap_or(Times { refilled: now, step: now });
        while times.refilled < now {
            let step_end = times.step + if self.brake < 1.0 { RECOVERY_STEP } else { STEP };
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
        if self.brake < 1.0 {
            self.brake = (self.brake * GROWTH).min(1.0);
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
            let mut bucket = self.ramp.bucket();
            bucket.tokens = (bucket.tokens + self.operations as f64).min(bucket.capacity());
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
        f.debug_struct("Ramp").field("plan", &self.0.plan).field("rate", &self.rate()).finish()
    }
}
