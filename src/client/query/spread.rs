//! Learns whether a page's rows lie evenly over the shards.
//!
//! Keys spread evenly, so a shard seldom has much over its share of a page. But entities from before
//! the count was raised crowd the old shards, and asking those again would take a round trip. So a
//! shard is asked for a whole page until one has shown that less would do.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// How long an uneven page counts for more than the even ones after it.
const REMEMBERED_FOR: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(in crate::client) struct ShardSpread(Mutex<Spread>);

#[derive(Default, PartialEq, Eq)]
enum Spread {
    #[default]
    Unknown,
    Even,
    UnevenAt(Instant),
}

impl ShardSpread {
    pub(super) fn is_even(&self) -> bool {
        *self.0.lock() == Spread::Even
    }

    pub(super) fn note_even(&self) {
        let mut spread = self.0.lock();
        if !matches!(*spread, Spread::UnevenAt(time) if time.elapsed() < REMEMBERED_FOR) {
            *spread = Spread::Even;
        }
    }

    pub(super) fn note_uneven(&self) {
        *self.0.lock() = Spread::UnevenAt(Instant::now());
    }
}
