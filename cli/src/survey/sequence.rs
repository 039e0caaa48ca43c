//! Tells values and keys that rise from those that are scattered.

use std::collections::{BTreeMap, BTreeSet};
use std::time::UNIX_EPOCH;

use typed_datastore::{Key, Record, Value};

use crate::show;

/// The years 2001 to 2039, as seconds since 1970.
const RECENT: std::ops::Range<i64> = 1_000_000_000..2_200_000_000;
const DAY: u64 = 86_400;
/// Fewer than this say nothing.
const LEAST_KEYS: usize = 5;
/// Scattered IDs lie further apart than this, even among billions.
const DENSE_GAP: u64 = 100_000;

/// Whether it could be the time of its write. A bare date, or a time of day, is most often not.
pub fn looks_like_time(value: &Value) -> bool {
    match value {
        Value::Timestamp(time) => time
            .duration_since(UNIX_EPOCH)
            .is_ok_and(|it| it.as_secs() > DAY && it.as_secs() % DAY != 0),
        Value::Integer(number) => is_epoch(*number),
        Value::Double(number) => is_epoch(*number as i64),
        Value::String(text) => text.len() > 10 && starts_with_time(text),
        _ => false,
    }
}

/// In seconds, milliseconds, microseconds or nanoseconds.
fn is_epoch(number: i64) -> bool {
    [1, 1_000, 1_000_000, 1_000_000_000].iter().any(|unit| RECENT.contains(&(number / unit)))
}

/// A date, or a UUID of version 7.
fn starts_with_time(text: &str) -> bool {
    let is_dated = text.get(..10).is_some_and(|date| show::parse_time(date).is_ok());
    is_dated || (text.len() == 36 && text.starts_with("01") && text.get(13..15) == Some("-7"))
}

/// Whether most of these keys are of one sequence.
pub fn are_sequential(keys: &BTreeSet<Key<Record>>) -> bool {
    let mut numbers = BTreeMap::<_, Vec<i64>>::new();
    for key in keys {
        let numbered = key.name().map_or(key.id().map(|id| ("", id)), split_number);
        if let Some((prefix, number)) = numbered {
            numbers.entry((key.kind(), prefix)).or_default().push(number);
        }
    }
    let dense: usize = numbers.into_values().filter_map(dense_count).sum();
    let is_timed = |key: &&Key<Record>| match key.name() {
        Some(name) => starts_with_time(name) || split_number(name).is_some_and(|it| is_epoch(it.1)),
        None => key.id().is_some_and(is_epoch),
    };
    let timed = keys.iter().filter(is_timed).count();
    keys.len() >= LEAST_KEYS && 10 * dense.max(timed) >= 8 * keys.len()
}

/// "Customer" and 12, for "Customer12".
fn split_number(name: &str) -> Option<(&str, i64)> {
    let prefix = name.trim_end_matches(|it: char| it.is_ascii_digit());
    Some((prefix, name[prefix.len()..].parse().ok()?))
}

/// How many there are, if they lie close together.
fn dense_count(mut numbers: Vec<i64>) -> Option<usize> {
    numbers.sort_unstable();
    let mut gaps = Vec::from_iter(numbers.windows(2).map(|pair| pair[0].abs_diff(pair[1])));
    gaps.sort_unstable();
    (*gaps.get(gaps.len() / 2)? <= DENSE_GAP).then_some(numbers.len())
}
