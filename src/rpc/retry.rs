//! The one retry policy.

use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::time::{Instant, sleep};

use super::failure::{FailedRequest, FailureClass};
use crate::error::{Error, ErrorKind, Result};
use crate::status::Code;
use crate::transport::Delivery;

/// Longer waits are cut to this, so that no sum of times overflows.
const LONGEST: Duration = Duration::from_secs(365 * 24 * 60 * 60);
/// How many retries can be saved up.
const BURST: f64 = 100.0;

/// How long calls may take, and how they are retried.
///
/// What is safe to repeat is not a setting: see the manual's [guarantees](crate::manual::guarantees).
///
/// ```
/// use std::time::Duration;
/// use typed_datastore::{Datastore, RetryPolicy};
///
/// let policy = RetryPolicy { timeout: Duration::from_secs(5), ..RetryPolicy::default() };
/// let builder = Datastore::builder("my-project").retry(policy);
/// ```
#[derive(Debug, Clone, PartialEq)]
pub struct RetryPolicy {
    /// The time for a whole call, retries included. 60 s by default.
    pub timeout: Duration,
    /// The time for one attempt that can safely be given up and made again. It doubles each time
    /// that it runs out, so that a slow query still ends. 10 s by default.
    pub attempt_timeout: Duration,
    /// The most that the first retry waits. Waits are random, and their bound doubles. 20 ms by default.
    pub first_backoff: Duration,
    /// The most that any retry waits for its backoff. 5 s by default.
    pub max_backoff: Duration,
    /// How many retries a second the client may send while nothing succeeds, after a first hundred.
    /// Others wait their turn, so that an outage is not amplified. 10 by default.
    pub retries_per_second: f64,
    /// How many further retries each successful RPC earns. 0.5 by default.
    pub retries_per_success: f64,
}

impl Default for RetryPolicy {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(60),
            attempt_timeout: Duration::from_secs(10),
            first_backoff: Duration::from_millis(20),
            max_backoff: Duration::from_secs(5),
            retries_per_second: 10.0,
            retries_per_success: 0.5,
        }
    }
}

impl RetryPolicy {
    pub(crate) fn check(&self) -> Result<()> {
        let times = [self.timeout, self.attempt_timeout, self.first_backoff, self.max_backoff];
        let rates = [self.retries_per_second, self.retries_per_success];
        if times.contains(&Duration::ZERO)
            || !rates.iter().all(|rate| rate.is_finite() && *rate >= 0.0)
        {
            let message =
                "a retry policy's times must be above zero, and its rates finite and not negative";
            return Err(Error::config(message));
        }
        Ok(())
    }
}

#[inline]
pub(crate) fn after(wait: Duration) -> Instant {
    later(Instant::now(), wait)
}

#[inline]
pub(crate) fn later(time: Instant, wait: Duration) -> Instant {
    time + wait.min(LONGEST)
}

/// Whether a write failed because another writer got there first.
pub(crate) fn is_lost_race(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Conflict | ErrorKind::AlreadyExists)
        && !error.is_taken_value()
}

/// The error for a call whose time ran out after it lost a race with `error`.
pub(crate) fn kept_losing(error: Error) -> Error {
    let context = "other writers kept winning until the call ran out of time";
    error.with_kind(ErrorKind::Contention).context(context)
}

/// The policy, and the budget and randomness that all of a client's calls share.
pub(crate) struct Retrier {
    pub policy: RetryPolicy,
    state: Mutex<Budget>,
}

struct Budget {
    rng: fastrand::Rng,
    /// Below zero, retries are waiting their turn.
    tokens: f64,
    refilled: Option<Instant>,
}

impl Retrier {
    pub fn new(policy: RetryPolicy, seed: u64) -> Self {
        let state = Budget { rng: fastrand::Rng::with_seed(seed), tokens: BURST, refilled: None };
        Self { policy, state: Mutex::new(state) }
    }

    pub fn start(&self, deadline: Instant) -> Retries<'_> {
        Retries { retrier: self, deadline, failures: 0, timeouts: 0, has_retried_once: false }
    }

    pub fn note_success(&self) {
        let mut state = self.state.lock();
        state.tokens = (state.tokens + self.policy.retries_per_success).min(BURST);
    }

    /// Takes `count` tokens if they are there now.
    pub fn try_spend(&self, count: usize) -> bool {
        let mut state = self.refilled();
        let are_there = state.tokens >= count as f64;
        if are_there {
            state.tokens -= count as f64;
        }
        are_there
    }

    fn refilled(&self) -> MutexGuard<'_, Budget> {
        let now = Instant::now();
        let mut state = self.state.lock();
        let idle = state.refilled.replace(now).map_or(0.0, |then| (now - then).as_secs_f64());
        state.tokens = (state.tokens + idle * self.policy.retries_per_second).min(BURST);
        state
    }

    /// Takes a token, and says how long until it is due. `None` if that is not within `left`.
    fn reserve(&self, left: Duration) -> Option<Duration> {
        let rate = self.policy.retries_per_second;
        let mut state = self.refilled();
        let wait = if state.tokens >= 1.0 { 0.0 } else { (1.0 - state.tokens) / rate };
        let wait = Duration::try_from_secs_f64(wait).ok().filter(|wait| *wait < left)?;
        state.tokens -= 1.0;
        Some(wait)
    }
}

/// One call's way through its attempts.
#[derive(Clone)]
pub(crate) struct Retries<'a> {
    retrier: &'a Retrier,
    pub deadline: Instant,
    failures: u32,
    timeouts: u32,
    /// Whether it has retried one of the failures that get a single retry.
    has_retried_once: bool,
}

impl Retries<'_> {
    pub fn is_retry(&self) -> bool {
        self.failures > 0
    }

    pub fn note_failure(&mut self) {
        self.failures = self.failures.saturating_add(1);
    }

    fn attempt_timeout(&self) -> Duration {
        self.retrier.policy.attempt_timeout.saturating_mul(1 << self.timeouts.min(16))
    }

    /// The deadline of an attempt that may be given up.
    pub fn attempt_deadline(&self) -> Instant {
        after(self.attempt_timeout()).min(self.deadline)
    }

    /// Like [`attempt_deadline`](Self::attempt_deadline), but it leaves time to learn the outcome.
    pub fn settling_deadline(&self) -> Instant {
        self.time_to_settle(self.deadline)
    }

    /// When to start on learning an attempt's outcome, which must be known by `deadline`.
    pub fn time_to_settle(&self, deadline: Instant) -> Instant {
        after((deadline.saturating_duration_since(Instant::now()) / 3).min(self.attempt_timeout()))
    }

    fn left(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }

    /// Waits for the attempt after `failure`, which the caller knows is safe to make. `false` if
    /// there should be none.
    pub async fn pause_after(&mut self, failure: &FailedRequest) -> bool {
        let class = failure.class();
        let is_retried_once = class == FailureClass::StaleToken
            || (failure.code == Code::Internal && failure.delivery == Delivery::Answered);
        if class == FailureClass::Refused
            || (is_retried_once && std::mem::replace(&mut self.has_retried_once, true))
        {
            return false;
        }
        self.timeouts += u32::from(
            failure.code == Code::DeadlineExceeded
                && matches!(failure.delivery, Delivery::Unanswered | Delivery::KnownNotApplied),
        );
        // What never left adds no load to a service that is failing.
        if class == FailureClass::NotSent {
            return self.pause().await;
        }
        self.pause_within_budget().await
    }

    /// Backs off, and waits for a turn in the retry budget. `false` if the deadline would pass.
    pub async fn pause_within_budget(&mut self) -> bool {
        match self.retrier.reserve(self.left()) {
            Some(turn) => self.pause_at_least(turn).await,
            None => false,
        }
    }

    /// Backs off if `error` says that another writer got there first, so that the caller can read
    /// again. Any other error is returned, and so is `Contention` once the time is up.
    pub async fn after_lost_race(&mut self, error: Error) -> Result<()> {
        if !is_lost_race(&error) {
            return Err(error);
        }
        if self.pause().await { Ok(()) } else { Err(kept_losing(error)) }
    }

    /// Backs off. `false` if the deadline would pass.
    pub async fn pause(&mut self) -> bool {
        self.pause_at_least(Duration::ZERO).await
    }

    async fn pause_at_least(&mut self, least: Duration) -> bool {
        let policy = &self.retrier.policy;
        let most =
            policy.first_backoff.saturating_mul(1 << self.failures.min(24)).min(policy.max_backoff);
        let wait =
            most.min(LONGEST).mul_f64(0.1 + 0.9 * self.retrier.state.lock().rng.f64()).max(least);
        self.note_failure();
        let in_time = wait < self.left();
        if in_time {
            sleep(wait).await;
        }
        in_time
    }
}
