//! Sizes a bulk write's batches by how long they take.

use std::time::Duration;

use parking_lot::Mutex;

/// What a commit should take. It holds locks for that long, and is given up after five times that.
const TARGET: Duration = Duration::from_secs(2);
const FIRST: usize = 50;
const LEAST: usize = 5;
const MOST: usize = 500;
/// The weight that the past keeps at each batch.
const DECAY: f64 = 0.8;

/// The writes in recent batches and the seconds that they took, as decaying sums.
pub(super) struct BatchSizer(Mutex<Option<(f64, f64)>>);

impl BatchSizer {
    pub fn new() -> Self {
        Self(Mutex::new(None))
    }

    pub fn note(&self, writes: usize, took: Duration) {
        let mut recent = self.0.lock();
        let (count, seconds) = recent.unwrap_or_default();
        *recent = Some((count * DECAY + writes as f64, seconds * DECAY + took.as_secs_f64()));
    }

    pub fn size(&self) -> usize {
        let fitting = |(writes, seconds): (f64, f64)| writes * TARGET.as_secs_f64() / seconds;
        self.0.lock().map_or(FIRST, |recent| (fitting(recent) as usize).clamp(LEAST, MOST))
    }
}
