//! The mark that tells a copy from an entity that has moved.
//!
//! Without it, the copy of an old entity that other code has deleted would pass for a moved one.

use super::mapping::has_one_kind;
use super::verify::FoundRecord;
use super::{Mapping, Migration};
use crate::client::Transaction;
use crate::error::Result;
use crate::model::save::draft::difference;
use crate::model::unique::{COPY_MARK as MARK, SAME_KIND};
use crate::model::{Entity, Key, Record, Stored, Value};
use crate::wire::raw;

pub(super) fn is_copy<T>(new: &Stored<T>) -> bool {
    raw::find(&new.origin.entity, MARK.as_bytes()).is_ok_and(|mark| mark.is_some())
}

pub(super) fn marked<M: Mapping>(new: &Stored<M::New>) -> Result<Stored<Record>> {
    let mut record = new.read_as::<Record>()?;
    record
        .set(MARK, if has_one_kind::<M>() { Value::from(SAME_KIND) } else { Value::from(true) })?;
    Ok(record)
}

pub(super) fn unmarked<T: Entity>(new: &Stored<T>) -> Result<Stored<Record>> {
    let mut record = new.read_as::<Record>()?;
    record.remove(MARK);
    Ok(record)
}

impl<M: Mapping> Migration<M> {
    /// The keys of those of `found` that are copies and have no old entity.
    pub(super) async fn orphans(&self, found: &[FoundRecord]) -> Result<Vec<Key<Record>>> {
        let copies = found.iter().flatten().filter(|found| is_copy(found));
        let pairs: Vec<_> = copies.filter_map(|copy| self.pair_of(copy.key()).ok()).collect();
        if pairs.is_empty() {
            return Ok(Vec::new());
        }
        // Both sides are read at one time, or a move in between would look like a delete.
        let read = async |tx: &Transaction| self.both_sides(tx, &pairs).await;
        let sides = self.db.read_only_transaction(read).await?;
        let orphan = |(old, new): (FoundRecord, FoundRecord)| {
            new.filter(|new| old.is_none() && is_copy(new)).map(|new| new.key().clone())
        };
        Ok(sides.into_iter().filter_map(orphan).collect())
    }

    /// A property other than the mark in which two entities differ.
    pub(super) fn difference_of(
        &self,
        one: &Stored<Record>,
        other: &Record,
    ) -> Result<Option<String>> {
        let without_mark = |record: &Record| {
            let mut record = record.clone();
            record.remove(MARK);
            record
        };
        difference(&without_mark(one), &without_mark(other), &one.key().raw, self.db.partition())
    }
}
