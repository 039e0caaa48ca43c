//! Finds hot spots in a sample of a client's operations.
//!
//! A batch costs one atomic addition. Only the sampled operations are parsed, or take the lock.

mod finding;
mod frequent;
mod kind;
mod trend;

use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub use finding::{HotSpot, Pattern};
use foldhash::quality::FixedState;
use frequent::Frequent;
use kind::KindWatch;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Operation;

/// One operation in this many is looked at.
const SAMPLING: u64 = 64;
const MAX_KINDS: usize = 64;
const MAX_FINDINGS: usize = 256;
/// What the library's own kinds start with.
const OWN_KINDS: &str = "TypedDatastore";

pub(super) struct Watch {
    seen: AtomicU64,
    /// The kinds that have a ramp, which may rightly be faster than the standard one.
    ramped: Vec<String>,
    state: Mutex<WatchState>,
    pub on_found: Box<dyn Fn(Pattern) + Send + Sync>,
}

#[derive(Default)]
struct WatchState {
    /// By the hash of a namespace and a kind.
    kinds: Frequent<Option<Box<KindWatch>>, MAX_KINDS>,
    findings: Vec<HotSpot>,
}

fn hash(value: impl std::hash::Hash) -> u64 {
    FixedState::default().hash_one(value)
}

impl Watch {
    pub fn new(ramped: Vec<String>) -> Self {
        Self {
            seen: AtomicU64::new(0),
            ramped,
            state: Mutex::default(),
            on_found: Box::new(|_| {}),
        }
    }

    /// Takes `count` operations, and asks `at` for those in the sample, in rising order.
    #[inline]
    pub fn observe<'a>(&self, count: usize, mut at: impl FnMut(usize) -> Option<Operation<'a>>) {
        let start = self.seen.fetch_add(count as u64, Relaxed);
        let end = start.saturating_add(count as u64);
        for block in start / SAMPLING..end.div_ceil(SAMPLING) {
            // The position in the block varies, so that periodic traffic is sampled fairly.
            let chosen = block * SAMPLING + hash(block) % SAMPLING;
            if (start..end).contains(&chosen)
                && let Some(operation) = at((chosen - start) as usize)
            {
                self.sample(operation);
            }
        }
    }

    #[cold]
    fn sample(&self, operation: Operation<'_>) {
        let kind = operation.key.last().kind;
        if kind.starts_with(OWN_KINDS) {
            return;
        }
        let id = hash((&operation.partition.namespace, kind));
        let now = Instant::now();
        let mut state = self.state.lock();
        let WatchState { kinds, findings } = &mut *state;
        let Some((_, watch)) = kinds.count(id) else { return };
        let known = findings.len();
        let watch = watch.get_or_insert_with(|| Box::new(KindWatch::new(now)));
        watch.sample(operation, now, &mut |pattern, property| {
            let is_known = findings.iter().any(|it| it.pattern == pattern && it.kind == kind);
            let is_paced =
                pattern == Pattern::OutrunsRamp && self.ramped.iter().any(|it| it == kind);
            if !is_known && !is_paced && findings.len() < MAX_FINDINGS {
                let property = property.map(|name| String::from_utf8_lossy(name).into_owned());
                findings.push(HotSpot { kind: kind.to_owned(), pattern, property });
            }
        });
        let new = findings.get(known..).unwrap_or_default().to_vec();
        // A subscriber is the user's code, and may itself call the client.
        drop(state);
        for found in new {
            (self.on_found)(found.pattern);
            tracing::warn!(
                target: "typed_datastore::hot_spot",
                kind = found.kind,
                pattern = ?found.pattern,
                "{found}"
            );
        }
    }

    pub fn findings(&self) -> Vec<HotSpot> {
        self.state.lock().findings.clone()
    }
}
