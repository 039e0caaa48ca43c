//! What each of the application's writes stores on each route.
//!
//! All of a write is checked before any of it joins a commit. So a caller who swallows an error
//! commits none of it, and nothing is stored that could not be moved.

use super::copies::{is_copy, unmarked};
use super::mapping::KeyPair;
use super::route::{Route, Source, still_at_version};
use super::{Mapping, Migration};
use crate::client::internal::{Condition, Staged};
use crate::error::Result;
use crate::model::save::draft::Draft;
use crate::model::{Entity, Key, Record, Stored, Writable};

impl<M: Mapping> Migration<M> {
    pub(super) fn stage_put(
        &self,
        route: Route,
        key: &Key<M::New>,
        value: &M::New,
    ) -> Result<Staged>
    where
        M::Old: Writable<Entity = M::Old>,
        M::New: Writable<Entity = M::New>,
    {
        if let Route::Old | Route::Both = route {
            let old = self.old_form(key, value, None)?;
            let pair = self.pair_of_new(key)?;
            return Ok(self.stage_old(route, &pair, old.draft(), None, Condition::None)?.0);
        }
        let new = self.preview(key, value.draft())?;
        let mut staged = self.stage_moved(key, &new, None, Condition::None)?;
        if route == Route::Move {
            staged.delete(&self.db, &self.pair_of_new(key)?.old, Condition::None)?;
        }
        Ok(staged)
    }

    pub(super) async fn stage_insert(
        &self,
        source: Source<'_>,
        route: Route,
        key: &Key<M::New>,
        value: &M::New,
    ) -> Result<Staged> {
        let taken = || Condition::Absent.unmet().with_key(&key.raw);
        if route != Route::New {
            let pair = self.pair_of_new(key)?;
            if source.get(&pair.old).await?.is_some() {
                return Err(taken());
            }
            if route != Route::Move {
                let old = self.old_form(key, value, None)?;
                let absent = source.unchanged::<M::Old>(None);
                return Ok(self.stage_old(route, &pair, Draft::bare(&old), None, absent)?.0);
            }
        }
        // An entity that would be moved gains no old one, so only the new key needs a guard.
        let found = source.get(key).await?;
        if found.as_ref().is_some_and(|new| !is_orphan(route, new)) {
            return Err(taken());
        }
        let new = self.preview(key, Draft::bare(value))?;
        self.stage_moved(key, &new, None, source.unchanged(found.as_ref()))
    }

    /// Also returns the value that a read will give.
    pub(super) async fn stage_update(
        &self,
        source: Source<'_>,
        route: Route,
        key: &Key<M::New>,
        edit: impl FnOnce(&mut M::New),
    ) -> Result<(Staged, M::New)> {
        let missing = || Condition::Present.unmet().with_key(&key.raw);
        if route != Route::New {
            let pair = self.pair_of_new(key)?;
            match source.get(&pair.old).await? {
                Some(old) => return self.stage_edit_of_old(source, route, &pair, old, edit),
                None if route == Route::Move => {}
                None => return Err(missing()),
            }
        }
        let found = source.get(key).await?.filter(|new| !is_orphan(route, new));
        let mut new = found.ok_or_else(missing)?;
        edit(&mut new);
        let db = &self.db;
        if new.draft().encode_if_edited(None, &key.raw, db.partition(), db.clock())?.is_none() {
            new.unchanged();
            return Ok((Staged::default(), new.into_inner()));
        }
        let edited = self.preview(key, new.draft())?;
        let staged = self.stage_moved(key, &edited, Some(&new), source.unchanged(Some(&new)))?;
        Ok((staged, edited.into_inner()))
    }

    fn stage_edit_of_old(
        &self,
        source: Source<'_>,
        route: Route,
        pair: &KeyPair<M>,
        mut old: Stored<M::Old>,
        edit: impl FnOnce(&mut M::New),
    ) -> Result<(Staged, M::New)> {
        let unchanged = source.unchanged(Some(&old));
        if route == Route::Move {
            let mut new = self.preview(&pair.new, self.copy_of(&old)?.draft())?;
            edit(&mut new);
            let edited = self.preview(&pair.new, new.draft())?;
            let mut staged = self.stage_moved(&pair.new, &edited, None, Condition::None)?;
            staged.delete(&self.db, &pair.old, unchanged)?;
            return Ok((staged, edited.into_inner()));
        }
        let mut value = self.value_of(&old)?;
        edit(&mut value);
        *old = self.old_form(&pair.new, &value, Some(&old))?;
        self.stage_old(route, pair, old.draft(), Some(&old), unchanged)
    }

    /// `found`, which is either side's entity, must be unchanged if it is given.
    pub(super) fn stage_delete(
        &self,
        route: Route,
        key: &Key<M::New>,
        found: Option<&Stored<Record>>,
    ) -> Result<Staged> {
        let condition = |key: Key<Record>| {
            found.filter(|found| *found.key() == key).map_or(Condition::None, still_at_version)
        };
        // Each side is deleted by its model, which frees its unique values.
        let mut staged = Staged::default();
        if route != Route::New {
            let old = self.pair_of_new(key)?.old;
            staged.delete(&self.db, &old, condition(old.untyped()))?;
        }
        if route != Route::Old {
            staged.delete(&self.db, key, condition(key.untyped()))?;
        }
        Ok(staged)
    }

    /// Writes the old entity, and returns the value that a read will give.
    fn stage_old(
        &self,
        route: Route,
        pair: &KeyPair<M>,
        old: Draft<'_, M::Old>,
        before: Option<&Stored<M::Old>>,
        condition: Condition,
    ) -> Result<(Staged, M::New)> {
        let old = self.preview(&pair.old, old)?;
        let copy = self.preview(&pair.new, self.copy_of(&old)?.draft())?;
        let mut staged = Staged::default();
        staged.put(&self.db, &pair.old, old.draft(), before, condition)?;
        if route == Route::Both {
            let marked = self.marked(&old, &copy)?;
            staged.put(&self.db, &pair.new, marked.draft(), None, Condition::None)?;
        }
        Ok((staged, copy.into_inner()))
    }

    /// Writes a new entity that is no copy.
    pub(super) fn stage_moved(
        &self,
        key: &Key<M::New>,
        new: &Stored<M::New>,
        before: Option<&Stored<M::New>>,
        condition: Condition,
    ) -> Result<Staged> {
        let mut staged = Staged::default();
        if is_copy(new) {
            // A model that holds its undeclared properties can have taken the mark from a query.
            staged.put(&self.db, key, unmarked(new)?.draft(), before, condition)?;
        } else {
            staged.put(&self.db, key, new.draft(), before, condition)?;
        }
        Ok(staged)
    }

    pub(super) fn preview<T: Entity>(&self, key: &Key<T>, it: Draft<'_, T>) -> Result<Stored<T>> {
        it.preview(key, self.db.partition(), self.db.clock())
    }
}

/// Whether a new entity that has no old one is only the copy of one that other code has deleted.
fn is_orphan<T>(route: Route, new: &Stored<T>) -> bool {
    route == Route::Move && is_copy(new)
}
