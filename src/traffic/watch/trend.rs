//! Tells whether sampled values keep rising, or keep falling.

use std::cmp::Ordering;
use std::collections::VecDeque;

use crate::wire::raw::Data;
use crate::wire::time::Micros;

/// A sample is compared with the one this many before it, so that the small reorderings of
/// concurrent callers do not hide a trend.
const LAG: usize = 8;
/// With these, a random order is about eight standard deviations short of a trend.
const LEAST_STEPS: u32 = 60;
const LEAST_ODDS: u32 = 4;

pub(super) struct Trend<V> {
    recent: VecDeque<V>,
    samples: u32,
    rises: u32,
    falls: u32,
}

impl<V> Default for Trend<V> {
    fn default() -> Self {
        Self { recent: VecDeque::new(), samples: 0, rises: 0, falls: 0 }
    }
}

impl<V: Ord> Trend<V> {
    /// Adds a sample, and says whether there are `least` and they show a trend.
    pub fn add(&mut self, value: V, least: u32) -> bool {
        if self.recent.len() == LAG {
            match self.recent.pop_front().map(|earlier| value.cmp(&earlier)) {
                Some(Ordering::Greater) => self.rises += 1,
                Some(Ordering::Less) => self.falls += 1,
                _ => {}
            }
        }
        self.recent.push_back(value);
        self.samples += 1;
        let along = self.rises.max(self.falls);
        let against = self.rises.min(self.falls);
        self.samples >= least && along >= LEAST_STEPS && along / LEAST_ODDS >= against
    }

    pub fn restart(&mut self) {
        self.samples = 0;
        self.rises = 0;
        self.falls = 0;
    }
}

/// The start of a value, in a form that sorts as values of its type do.
pub(super) type SortPrefix = [u8; 32];

pub(super) fn sort_prefix(data: Data<'_>) -> Option<SortPrefix> {
    let number;
    let bytes = match data {
        Data::Text(bytes) | Data::Blob(bytes) => bytes,
        _ => {
            let signed = match data {
                Data::Integer(value) => value,
                Data::Time(time) => Micros::decode(time).ok()?.0,
                Data::Double(bits) if (bits as i64) < 0 => bits as i64 ^ i64::MAX,
                Data::Double(bits) => bits as i64,
                _ => return None,
            };
            number = (signed ^ i64::MIN).to_be_bytes();
            &number
        }
    };
    let mut prefix = SortPrefix::default();
    for (to, from) in prefix.iter_mut().zip(bytes) {
        *to = *from;
    }
    Some(prefix)
}
