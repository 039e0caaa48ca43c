//! What the watch knows of one kind in one namespace.

use std::time::Duration;

use foldhash::HashMap;
use tokio::time::Instant;

use super::frequent::Frequent;
use super::trend::{SortPrefix, Trend, sort_prefix};
use super::{Pattern, SAMPLING, hash};
use crate::model::companion::Companion;
use crate::traffic::{Action, Operation, ramp};
use crate::wire::key::RawKey;
use crate::wire::raw::{self, Data, Raw};

/// Counts start again after this long.
const WINDOW: Duration = Duration::from_secs(10);
const HIGH_RATE: u32 = samples_at(500, WINDOW);
/// Writes to one entity go one round trip at a time, so they are hot at a far lower rate.
const LONG_WINDOW: Duration = Duration::from_secs(60);
const HIGH_RATE_FOR_ONE_ENTITY: u32 = samples_at(20, LONG_WINDOW);
/// A real ramp may be a step ahead of the one that is reckoned here.
const RAMP_MARGIN: f64 = 2.0;
const MAX_ENTITIES: usize = 64;
const MAX_PROPERTIES: usize = 32;
const REFERENCE_KEYS: usize = 32;

/// How many samples a window gets at this many operations a second.
const fn samples_at(per_second: u64, window: Duration) -> u32 {
    (per_second * window.as_secs() / SAMPLING) as u32
}

/// Takes a pattern, and the property that it is about.
pub(super) type OnPattern<'a> = dyn FnMut(Pattern, Option<&[u8]>) + 'a;

pub(super) struct KindWatch {
    window: SampleCount,
    long_window: SampleCount,
    step: SampleCount,
    /// The rate that a standard ramp would have reached.
    allowed: f64,
    reads: Frequent<(), MAX_ENTITIES>,
    writes: Frequent<(), MAX_ENTITIES>,
    written: Trend<RawKey>,
    /// By the hash of a property's path.
    values: HashMap<u64, Trend<SortPrefix>>,
    deleted: Trend<RawKey>,
    /// How many deletes there were, and the lowest and highest key.
    delete_span: Option<(u32, RawKey, RawKey)>,
    /// Some keys that were read or written, to tell how narrow a range is.
    reference_keys: Vec<RawKey>,
}

struct SampleCount {
    since: Instant,
    samples: u64,
}

impl SampleCount {
    /// Counts a sample. If `length` has passed it starts again first, and returns the rate until then.
    fn count(&mut self, now: Instant, length: Duration) -> Option<f64> {
        let passed = now.saturating_duration_since(self.since);
        let ended = (passed >= length).then(|| self.rate_over(passed));
        if ended.is_some() {
            *self = Self { since: now, samples: 0 };
        }
        self.samples += 1;
        ended
    }

    fn rate_over(&self, time: Duration) -> f64 {
        (self.samples * SAMPLING) as f64 / time.as_secs_f64()
    }
}

impl KindWatch {
    pub fn new(now: Instant) -> Self {
        Self {
            window: SampleCount { since: now, samples: 0 },
            long_window: SampleCount { since: now, samples: 0 },
            step: SampleCount { since: now, samples: 0 },
            allowed: ramp::START,
            reads: Frequent::default(),
            writes: Frequent::default(),
            written: Trend::default(),
            values: HashMap::default(),
            deleted: Trend::default(),
            delete_span: None,
            reference_keys: Vec::new(),
        }
    }

    pub fn sample(&mut self, operation: Operation<'_>, now: Instant, report: &mut OnPattern<'_>) {
        if self.window.count(now, WINDOW).is_some() {
            self.restart();
        }
        if self.long_window.count(now, LONG_WINDOW).is_some() {
            self.writes.clear();
        }
        if let Some(achieved) = self.step.count(now, ramp::STEP) {
            self.allowed = ramp::grown(self.allowed, achieved);
        }
        let Operation { key, action, .. } = operation;
        let id = hash(key.path());
        if self.window.rate_over(WINDOW) > RAMP_MARGIN * self.allowed {
            report(Pattern::OutrunsRamp, None);
        }
        match action {
            Action::Read => {
                if self.reads.count(id).is_some_and(|(count, ())| count >= HIGH_RATE) {
                    report(Pattern::HotReads, None);
                }
                self.note_reference_key(key, id);
            }
            Action::Write(properties) => {
                let writes = self.writes.count(id).map_or(0, |(count, ())| count);
                if writes >= HIGH_RATE_FOR_ONE_ENTITY {
                    report(Pattern::HotWrites, None);
                }
                if self.written.add(key.clone(), HIGH_RATE) {
                    report(Pattern::SequentialKeys, None);
                }
                self.note_reference_key(key, id);
                for (name, value) in raw::properties(properties).flatten() {
                    if Companion::named(name).is_none() && self.has_trend(hash(name), value) {
                        report(Pattern::MonotonicIndex, Some(name));
                    }
                }
            }
            Action::Delete => {
                let is_ordered = self.deleted.add(key.clone(), HIGH_RATE);
                if self.is_narrow_with(key) || is_ordered {
                    report(Pattern::NarrowDeletes, None);
                }
            }
        }
    }

    fn restart(&mut self) {
        self.reads.clear();
        self.written.restart();
        self.values.clear();
        self.deleted.restart();
        self.delete_span = None;
    }

    /// Samples an indexed value, and says whether its property shows a trend. Of a list it takes
    /// the first element, and of an embedded entity every property. The recursion is bounded,
    /// since the value was encoded within the service's limit on depth.
    fn has_trend(&mut self, path: u64, value: &[u8]) -> bool {
        let Ok(value @ Raw { data, flags, .. }) = Raw::parse(value) else { return false };
        match data {
            _ if flags.excluded => false,
            Data::Array(array) => raw::elements(array)
                .flatten()
                .next()
                .is_some_and(|it| self.has_trend(path, it.bytes)),
            Data::Entity(entity) => raw::properties(entity)
                .flatten()
                .any(|(name, value)| self.has_trend(hash((path, name)), value)),
            _ if self.values.len() >= MAX_PROPERTIES && !self.values.contains_key(&path) => false,
            _ => sort_prefix(value.data).is_some_and(|sort_prefix| {
                self.values.entry(path).or_default().add(sort_prefix, HIGH_RATE)
            }),
        }
    }

    /// Keeps a key in place of another now and then, so that the keys span a long time.
    fn note_reference_key(&mut self, key: &RawKey, id: u64) {
        if self.reference_keys.len() < REFERENCE_KEYS {
            self.reference_keys.push(key.clone());
        } else if let Some(old) = self.reference_keys.get_mut(id as usize % (2 * REFERENCE_KEYS)) {
            *old = key.clone();
        }
    }

    /// Samples a delete, and says whether the deletes, in whatever order, lie in a narrow range:
    /// one with most of the reference keys outside it, on both sides.
    fn is_narrow_with(&mut self, key: &RawKey) -> bool {
        let (count, lowest, highest) =
            self.delete_span.get_or_insert_with(|| (0, key.clone(), key.clone()));
        *count += 1;
        if key < lowest {
            *lowest = key.clone();
        } else if key > highest {
            *highest = key.clone();
        }
        if *count != HIGH_RATE {
            return false;
        }
        let below = self.reference_keys.iter().filter(|it| *it < lowest).count();
        let above = self.reference_keys.iter().filter(|it| *it > highest).count();
        // Scattered deletes leave about one key in forty outside their span.
        below.min(above) > 0 && below + above >= REFERENCE_KEYS * 3 / 4
    }
}
