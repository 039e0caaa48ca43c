//! Moves writes from one time prefix to the next gradually.

use std::ops::{Range, RangeInclusive};
use std::time::{Duration, SystemTime};

use super::cohort::{BUCKETS, bucket};
use crate::error::{Error, Result};
use crate::wire::time::Micros;

const PREFIX_DIGITS: usize = 10;

/// Key prefixes that change with time, such as one for each day.
///
/// A new prefix is a range that the service has not split yet, so it must not take all writes at
/// once. During the handover at the start of each period, the share of IDs that get the new prefix
/// rises evenly from none to all. The choice depends only on the ID and the time.
///
/// ```
/// use std::time::{Duration, UNIX_EPOCH};
/// use typed_datastore::scale::Rollover;
///
/// const HOUR: Duration = Duration::from_secs(60 * 60);
/// let daily = Rollover::new(24 * HOUR, 2 * HOUR)?;
///
/// let one_in_the_morning = UNIX_EPOCH + 20_000 * 24 * HOUR + HOUR;
/// let prefixes = daily.prefixes_at(one_in_the_morning);
/// assert_eq!(prefixes, ["0000019999", "0000020000"]);
/// assert!(prefixes.contains(&daily.prefix_for("event-7", one_in_the_morning)));
/// # Ok::<(), typed_datastore::Error>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rollover {
    /// In microseconds, as is `handover`.
    period: u64,
    handover: u64,
}

impl Rollover {
    /// A new prefix every `period`, counted from 1970 in UTC, which takes over during `handover`.
    ///
    /// It fails unless the handover is at least a second, and no longer than the period.
    pub fn new(period: Duration, handover: Duration) -> Result<Self> {
        if !(Duration::from_secs(1)..=period).contains(&handover) {
            let message = "a rollover's handover must be at least a second, and at most its period";
            return Err(Error::config(message));
        }
        let micros = |time: Duration| u64::try_from(time.as_micros()).unwrap_or(u64::MAX);
        Ok(Self { period: micros(period), handover: micros(handover) })
    }

    /// The prefix for the entity with this ID, written at `time`. The ID counts as text.
    pub fn prefix_for(&self, id: impl std::fmt::Display, time: SystemTime) -> String {
        let id_bucket = u128::from(bucket("rollover", "", &id.to_string()));
        let delay = id_bucket * u128::from(self.handover) / u128::from(BUCKETS);
        prefix(since_1970(time).saturating_sub(delay as u64) / self.period)
    }

    /// The one or two prefixes that writes at `time` have, oldest first.
    pub fn prefixes_at(&self, time: SystemTime) -> Vec<String> {
        self.periods(since_1970(time), since_1970(time)).map(prefix).collect()
    }

    /// The prefixes to read for all that was written within `times`, oldest first.
    pub fn prefixes_during(
        &self,
        times: Range<SystemTime>,
    ) -> impl DoubleEndedIterator<Item = String> + use<> {
        // The last instant before the end, whose microsecond may be the end's own.
        let last = times.end.checked_sub(Duration::from_nanos(1)).filter(|_| !times.is_empty());
        let periods = last.map(|last| self.periods(since_1970(times.start), since_1970(last)));
        periods.into_iter().flatten().map(prefix)
    }

    fn periods(&self, first: u64, last: u64) -> RangeInclusive<u64> {
        first.saturating_sub(self.handover - 1) / self.period..=last / self.period
    }
}

/// Earlier times count as 1970.
fn since_1970(time: SystemTime) -> u64 {
    Micros::of(time).0.try_into().unwrap_or(0)
}

fn prefix(period: u64) -> String {
    format!("{period:0PREFIX_DIGITS$}")
}
