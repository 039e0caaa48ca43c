//! Counts the commonest items of a stream in bounded memory, by Misra and Gries's method.

use foldhash::HashMap;

/// At most `N` items, each with a value. No count is ever too high, and none is too low by more
/// than an `N`th of the stream.
#[derive(Default)]
pub(super) struct Frequent<V, const N: usize>(HashMap<u64, (u32, V)>);

/// Keeps a count from staying long after its item has gone quiet.
const MAX_COUNT: u32 = 1 << 10;

impl<V: Default, const N: usize> Frequent<V, N> {
    /// Counts `item`. If there is no room for it, all others lose a count instead.
    pub fn count(&mut self, item: u64) -> Option<(u32, &mut V)> {
        if self.0.len() >= N && !self.0.contains_key(&item) {
            self.0.retain(|_, (count, _)| {
                *count -= 1;
                *count > 0
            });
            return None;
        }
        let (count, value) = self.0.entry(item).or_default();
        *count = (*count + 1).min(MAX_COUNT);
        Some((*count, value))
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }
}
