//! Limits what is in flight to what the service answers in good time.
//!
//! A request that waits in an overloaded service until its caller gives up is work wasted. So the
//! waiting is done in the client, where it costs nothing: when answers take more than a small part
//! of the timeout, fewer entities are let out.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

use crate::rpc::retry::later;

pub(super) const MAX_BATCHES: usize = 64;
/// The limit on entities never goes below this.
const MIN_LIMIT: usize = 16;
/// Long calls go only while fewer entities than this are in flight, which doubles with each round trip.
const FIRST_WINDOW: usize = 2000;
/// Batches should take no more than this part of their calls' timeout.
const PARTS_OF_TIMEOUT: u32 = 8;
/// Fewer batches than this may be late by chance. So many, with none answered since, are not.
const SLOW_TOGETHER: usize = 4;
/// A batch is overdue once a later one is answered in a fraction of its age. It is then lost, or
/// waits for a lock, and says nothing of the service's load.
const OVERDUE_FACTOR: u32 = 4;
const OVERDUE_AFTER: Duration = Duration::from_millis(100);
/// If nothing could leave for this long, one batch does, to learn whether the rest are overdue.
const PROBE_AFTER: Duration = Duration::from_secs(2);

/// Whether the service gave a batch a clear answer.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Served {
    #[default]
    Unanswered,
    Answered,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum LongCalls {
    MayGo,
    MustWait,
}

pub(super) struct InFlight {
    /// Oldest first, without the overdue.
    flights: VecDeque<Flight>,
    entities: usize,
    limit: usize,
    /// The limit for long calls, which would fill the service's queue before any answer showed that.
    window: usize,
    /// The shortest timeout of any call since the queue was last idle.
    shortest_timeout: Duration,
    last_number: u64,
    last_start: Option<Instant>,
    /// The number of the latest batch that was answered.
    latest_answered: u64,
    /// How long a batch takes when this client adds no load.
    unloaded_latency: Option<Duration>,
    /// How long batches have taken lately.
    pub latency: Duration,
    /// When the first of the flights that have not been overtaken will have taken too long.
    first_late: Option<Instant>,
    /// The count of such answers that the limit has been lowered for.
    times_over_capacity: u64,
    /// Whether there has been one since the queue was last idle.
    is_near_capacity: bool,
}

struct Flight {
    number: u64,
    start: Instant,
    entities: usize,
    /// The entities in flight once it had left, its own included.
    load: usize,
    /// The shortest of its calls' timeouts.
    timeout: Duration,
}

impl InFlight {
    pub fn new() -> Self {
        Self {
            flights: VecDeque::new(),
            entities: 0,
            limit: usize::MAX,
            window: FIRST_WINDOW,
            shortest_timeout: Duration::MAX,
            last_number: 0,
            last_start: None,
            latest_answered: 0,
            unloaded_latency: None,
            latency: Duration::ZERO,
            first_late: None,
            times_over_capacity: 0,
            is_near_capacity: false,
        }
    }

    #[inline]
    pub fn batches(&self) -> usize {
        self.flights.len()
    }

    /// How many entities a batch may take now.
    #[inline]
    pub fn allowance(&self) -> usize {
        let left = self.limit.saturating_sub(self.entities);
        // The limit falls only once a slow batch has ended, and much could be sent before then.
        let is_behind = || {
            let unanswered =
                self.flights.iter().rev().take_while(|it| it.number > self.latest_answered);
            unanswered.take(SLOW_TOGETHER).count() == SLOW_TOGETHER
                && self.entities >= MIN_LIMIT
                && self.first_late.is_some_and(|time| time < Instant::now())
        };
        if left > 0 && self.batches() < MAX_BATCHES && !is_behind() {
            // With a single batch in flight, the service would be idle for each round trip.
            left.min(self.limit.div_ceil(3))
        } else if self.is_probe_due() {
            MIN_LIMIT
        } else {
            0
        }
    }

    #[inline]
    pub fn long_calls(&self) -> LongCalls {
        let may_go = self.entities < self.window || self.is_probe_due();
        if may_go { LongCalls::MayGo } else { LongCalls::MustWait }
    }

    fn is_probe_due(&self) -> bool {
        self.next_probe().is_none_or(|time| time <= Instant::now())
    }

    pub fn next_probe(&self) -> Option<Instant> {
        self.last_start.map(|start| start + PROBE_AFTER)
    }

    /// Returns the batch's number.
    pub fn start(&mut self, entities: usize, timeout: Duration, now: Instant) -> u64 {
        self.entities += entities;
        self.shortest_timeout = self.shortest_timeout.min(timeout);
        self.last_number += 1;
        self.last_start = Some(now);
        let number = self.last_number;
        let flight = Flight { number, start: now, entities, load: self.entities, timeout };
        let late = later(now, self.target(&flight));
        self.first_late = Some(self.first_late.map_or(late, |first| first.min(late)));
        self.flights.push_back(flight);
        number
    }

    /// How long a batch should take at most.
    fn target(&self, flight: &Flight) -> Duration {
        self.target_for(flight.timeout)
    }

    fn target_for(&self, timeout: Duration) -> Duration {
        let unloaded = self.unloaded_latency.unwrap_or_default();
        (timeout / PARTS_OF_TIMEOUT).max(unloaded + unloaded / 2)
    }

    pub fn end(&mut self, number: u64, served: Served, times_over_capacity: u64) {
        let position = self.flights.binary_search_by_key(&number, |flight| flight.number);
        let Some(flight) = position.ok().and_then(|at| self.flights.remove(at)) else { return };
        self.entities -= flight.entities;
        let now = Instant::now();
        let took = now - flight.start;
        // One that was overtaken was slow for a reason of its own.
        let was_overtaken = number < self.latest_answered;
        if served == Served::Answered && !was_overtaken {
            self.note_answer(&flight, took, now);
        }

        let current = self.flights.iter().filter(|it| it.number > self.latest_answered);
        self.first_late = current.map(|it| later(it.start, self.target(it))).min();

        let target = self.target(&flight);
        // The service got through `load` entities in that time, or not even in that.
        let fitting = (flight.load as f64 * target.div_duration_f64(took)) as usize;
        if std::mem::replace(&mut self.times_over_capacity, times_over_capacity)
            < times_over_capacity
        {
            self.limit = self.limit.min(flight.load - flight.load / 4);
            self.is_near_capacity = true;
        } else if took > target && !was_overtaken {
            self.limit = self.limit.min(fitting);
        } else if took <= target && served == Served::Answered {
            // That doubles it with each round trip, or else adds an eighth.
            let step =
                if self.is_near_capacity { flight.entities.div_ceil(8) } else { flight.entities };
            self.limit = fitting.clamp(self.limit, self.limit.saturating_add(step));
        }
        self.limit = self.limit.max(MIN_LIMIT);
        if served == Served::Answered && !was_overtaken {
            // The most hurried call waits in the service behind all that long ones have sent.
            let target = self.target_for(self.shortest_timeout);
            let fitting = (flight.load as f64 * target.div_duration_f64(took)) as usize;
            let grown = self.window.saturating_add(flight.entities);
            let least = if took > target { FIRST_WINDOW / 2 } else { self.window };
            self.window = fitting.min(grown).max(least.min(self.window));
        }
    }

    fn note_answer(&mut self, flight: &Flight, took: Duration, now: Instant) {
        self.latest_answered = flight.number;
        self.latency = self.latency - self.latency / 4 + took / 4;
        let had_little_load = flight.load.max(self.entities) <= MIN_LIMIT;
        if had_little_load || self.unloaded_latency.is_none_or(|unloaded| took < unloaded) {
            self.unloaded_latency = Some(took);
        }
        let longest = took.saturating_mul(OVERDUE_FACTOR).saturating_add(OVERDUE_AFTER);
        while let Some(overdue) = self.flights.pop_front_if(|it| later(it.start, longest) < now) {
            self.entities -= overdue.entities;
        }
    }

    /// What was learned under an earlier load says nothing of the next.
    pub fn note_idle(&mut self) {
        self.limit = usize::MAX;
        self.window = FIRST_WINDOW;
        self.shortest_timeout = Duration::MAX;
        self.is_near_capacity = false;
    }
}
