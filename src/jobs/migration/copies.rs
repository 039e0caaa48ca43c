//! The mark that tells a copy from an entity that has moved.
//!
//! Without it, the copy of an old entity that other code has deleted would pass for a moved one.

use super::mapping::{KeyPair, has_one_kind};
use super::verify::FoundRecord;
use super::{Mapping, Migration};
use crate::catalog::entry::Catalog;
use crate::client::Transaction;
use crate::client::internal::{Condition, Staged};
use crate::error::Result;
use crate::model::description::Model;
use crate::model::save::draft::difference;
use crate::model::unique::{COPY_MARK as MARK, SAME_KIND};
use crate::model::upkeep::Duties;
use crate::model::{Entity, Key, Record, Stored, Value, Writable};
use crate::wire::raw;

pub(super) fn is_copy<T>(new: &Stored<T>) -> bool {
    raw::find(&new.origin.entity, MARK.as_bytes()).is_ok_and(|mark| mark.is_some())
}

pub(super) fn unmarked<T: Entity>(new: &Stored<T>) -> Result<Stored<Record>> {
    let mut record = new.read_as::<Record>()?;
    record.remove(MARK);
    Ok(record)
}

impl<M: Mapping> Migration<M> {
    /// `new` as the copy of `old`.
    pub(super) fn marked(
        &self,
        old: &Stored<M::Old>,
        new: &Stored<M::New>,
    ) -> Result<Stored<Record>> {
        let mark = if has_one_kind::<M>() {
            Value::from(self.same_kind_mark(old, new))
        } else {
            Value::from(true)
        };
        let mut record = new.read_as::<Record>()?;
        record.set(MARK, mark)?;
        Ok(record)
    }

    /// It names the unique indexes in which the mapping changes the value. The original holds the
    /// others, since one value cannot have two owners.
    fn same_kind_mark(&self, old: &Stored<M::Old>, new: &Stored<M::New>) -> String {
        let mut mark = SAME_KIND.to_owned();
        for model in [Model::of::<M::New>(), Model::of::<M::Old>()] {
            for unique in
                model.unique_entries().flat_map(|it| Catalog::default().unique(&it, model))
            {
                let held_by = |entity| unique.held_by(&new.key().raw, self.db.partition(), entity);
                let prefix = unique.prefix(M::New::KIND);
                if held_by(&old.origin.entity) != held_by(&new.origin.entity)
                    && !mark.contains(&prefix)
                {
                    mark.extend([" ", &prefix]);
                }
            }
        }
        mark
    }

    /// The copy that an old entity should have, once the catalog's `duties` are done.
    pub(super) fn wanted_copy(
        &self,
        pair: &KeyPair<M>,
        old: &Stored<Record>,
        duties: &Duties,
    ) -> Result<Stored<Record>> {
        let old = old.read_as()?;
        let copy = self.marked(&old, &self.preview(&pair.new, self.copy_of(&old)?.draft())?)?;
        self.as_stored(self.preview(copy.key(), copy.draft())?, duties)
    }

    /// What makes the new side a copy of the old one, unless it is that already.
    pub(super) fn stage_copy(
        &self,
        pair: &KeyPair<M>,
        (old, new): (FoundRecord, FoundRecord),
        duties: &Duties,
    ) -> Result<Option<Staged>> {
        let mut staged = Staged::default();
        match (old.map(|old| self.wanted_copy(pair, &old, duties)).transpose()?, new) {
            (None, None) => return Ok(None),
            (None, Some(_)) => staged.delete(&self.db, &pair.new, Condition::None)?,
            (Some(wanted), Some(new))
                if is_copy(&new) && self.disagreement(&wanted, &new)?.is_none() =>
            {
                return Ok(None);
            }
            (Some(wanted), _) => {
                staged.put(&self.db, &pair.new, wanted.draft(), None, Condition::None)?
            }
        }
        Ok(Some(staged))
    }

    /// A property in which `stored` is not the copy that is `wanted`. Release 0.1.0 marked none.
    pub(super) fn disagreement(
        &self,
        wanted: &Stored<Record>,
        stored: &Record,
    ) -> Result<Option<String>> {
        let has_other_mark = stored.get(MARK).is_some_and(|it| Some(it) != wanted.get(MARK));
        Ok(self.difference_of(wanted, stored)?.or(has_other_mark.then(|| MARK.to_owned())))
    }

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
