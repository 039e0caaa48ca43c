//! Cuts a kind into key ranges of about equal size.

use crate::client::{Datastore, Query};
use crate::error::Result;
use crate::model::{Entity, Key, Kind, Record};
use crate::query::{Field, Row};

/// How many keys are sampled for each cut, in a kind that has enough.
const OVERSAMPLING: usize = 32;
const RANGES_PER_TASK: usize = 32;
const MAX_RANGES: usize = 4096;
/// The cuts are stored in one entity.
const MAX_BYTES: usize = 700_000;

/// The keys at which each range after the first starts, in order.
pub(super) async fn cuts(db: &Datastore, kind: &str, tasks: u32) -> Result<Vec<Key<Record>>> {
    let ranges = RANGES_PER_TASK.saturating_mul(tasks as usize).min(MAX_RANGES);
    let mut sample = scattered_keys(db, kind, (ranges * OVERSAMPLING) as u64).await?;
    sample.sort_unstable();
    let longest = sample.iter().map(|key| key.raw.len_in(db.partition()) + 64).max();
    let ranges = ranges.min(sample.len() + 1).min(MAX_BYTES / longest.unwrap_or(1));
    let cut = |at: usize| sample.get(at * (sample.len() + 1) / ranges - 1).map(Key::relative);
    Ok((1..ranges).filter_map(cut).collect())
}

/// Up to `most` of the keys that the service has marked at random, which is about one in 128.
pub(super) async fn scattered_keys(
    db: &Datastore,
    kind: &str,
    most: u64,
) -> Result<Vec<Key<Record>>> {
    let query = db.records(&Kind::legacy(kind)?).order(Record::field("__scatter__").asc());
    let mut keys = query.limit(most).keys().stream();
    let mut sample = Vec::new();
    while let Some(key) = keys.try_next().await? {
        sample.push(key);
    }
    Ok(sample)
}

/// `query`, kept to the range with this index. The first and the last are open-ended.
pub(super) fn range<T: Entity, R: Row<Entity = T>>(
    query: &Query<T, R>,
    cuts: &[Key<Record>],
    index: usize,
) -> Result<Query<T, R>> {
    // The cuts of every namespace are stored in that of the job's handle.
    let cut = |at: Option<usize>| {
        at.and_then(|at| cuts.get(at)).map(|cut| cut.relative().cast::<T>()).transpose()
    };
    let from = cut(index.checked_sub(1))?;
    let to = cut(Some(index))?;
    let key = Field::key();
    Ok(query.clone().filter(from.map(|from| key.ge(from))).filter(to.map(|to| key.lt(to))))
}
