//! The application's writes.

use parking_lot::Mutex;

use super::mapping::KeyPair;
use super::state::MigrationState;
use super::{Mapping, Migration, Phase};
use crate::client::Transaction;
use crate::client::internal::Condition;
use crate::error::Result;
use crate::model::save::draft::Draft;
use crate::model::{Entity, Key, Stored, Writable};

/// Where the write of one entity goes.
enum Route<M: Mapping> {
    /// To the old key, and perhaps to a copy under the new one.
    Old(KeyPair<M>, CopyMode),
    /// To the new key, and the old entity is deleted.
    Move(KeyPair<M>, MigrationState),
    New,
}

/// Whether a write to the old key also writes a copy under the new one.
#[derive(Clone, Copy, PartialEq, Eq)]
enum CopyMode {
    WithCopy,
    NoCopy,
}

impl<M: Mapping> Migration<M> {
    /// Stores `value`, whatever was there, as [`Datastore::put`](crate::Datastore::put) does.
    pub async fn put(&self, key: &Key<M::New>, value: &M::New) -> Result<()>
    where
        M::Old: Writable<Entity = M::Old>,
        M::New: Writable<Entity = M::New>,
    {
        if self.is_finished() {
            self.db.put(key, value).await.map(drop)
        } else {
            self.db.transaction(async |tx| self.put_in(tx, key, value).await).await
        }
    }

    /// Stores `value`, or fails with [`AlreadyExists`](crate::ErrorKind::AlreadyExists).
    pub async fn insert(&self, key: &Key<M::New>, value: M::New) -> Result<()> {
        if self.is_finished() {
            self.db.insert(key, value).await.map(drop)
        } else {
            self.db.transaction(async |tx| self.insert_new(tx, key, &value).await).await
        }
    }

    /// Edits the value and returns it, or fails with [`NotFound`](crate::ErrorKind::NotFound).
    ///
    /// Undeclared properties are kept. On contention `edit` runs again.
    pub async fn update(&self, key: &Key<M::New>, edit: impl FnMut(&mut M::New)) -> Result<M::New> {
        if self.is_finished() {
            return self.db.update(key, edit).await.map(Stored::into_inner);
        }
        let edit = Mutex::new(edit);
        self.db.transaction(async |tx| self.update_in(tx, key, |it| edit.lock()(it)).await).await
    }

    /// Deletes the entity, if there is one.
    pub async fn delete(&self, key: &Key<M::New>) -> Result<()> {
        if self.is_finished() {
            self.db.delete(key).await
        } else {
            self.db.transaction(async |tx| self.delete_in(tx, key).await).await
        }
    }

    /// [`put`](Self::put) in a transaction.
    pub async fn put_in(&self, tx: &Transaction, key: &Key<M::New>, value: &M::New) -> Result<()>
    where
        M::Old: Writable<Entity = M::Old>,
        M::New: Writable<Entity = M::New>,
    {
        match self.route(tx, key).await? {
            Route::Old(pair, copy_mode) => {
                let old = self.old_form(key, value, None)?;
                self.write_old(tx, &pair, copy_mode, old.draft()).map(drop)
            }
            Route::Move(pair, state) => self.move_as(tx, &state, &pair, value).await,
            Route::New => tx.put(key, value),
        }
    }

    /// [`insert`](Self::insert) in a transaction.
    pub async fn insert_in(
        &self,
        tx: &Transaction,
        key: &Key<M::New>,
        value: M::New,
    ) -> Result<()> {
        self.insert_new(tx, key, &value).await
    }

    /// [`update`](Self::update) in a transaction.
    pub async fn update_in(
        &self,
        tx: &Transaction,
        key: &Key<M::New>,
        edit: impl FnOnce(&mut M::New),
    ) -> Result<M::New> {
        match self.route(tx, key).await? {
            Route::Old(pair, copy_mode) => {
                let old = tx.get(&pair.old).await?;
                let mut old = old.ok_or_else(|| Condition::Present.unmet().with_key(&key.raw))?;
                let mut value = self.value_of(&old)?;
                edit(&mut value);
                *old = self.old_form(key, &value, Some(&old))?;
                return self.write_old(tx, &pair, copy_mode, old.draft());
            }
            Route::Move(pair, state) => {
                if let Some(old) = tx.get(&pair.old).await? {
                    self.move_as(tx, &state, &pair, &self.copy_of(&old)?).await?;
                }
            }
            Route::New => {}
        }
        tx.update(key, edit).await.map(Stored::into_inner)
    }

    /// [`delete`](Self::delete) in a transaction.
    pub async fn delete_in(&self, tx: &Transaction, key: &Key<M::New>) -> Result<()> {
        match self.route(tx, key).await? {
            Route::Old(pair, CopyMode::NoCopy) => tx.delete(&pair.old),
            Route::Old(pair, _) | Route::Move(pair, _) => {
                tx.delete(&pair.old).and_then(|()| tx.delete(key))
            }
            Route::New => tx.delete(key),
        }
    }

    async fn insert_new(&self, tx: &Transaction, key: &Key<M::New>, value: &M::New) -> Result<()> {
        let route = self.route(tx, key).await?;
        let is_taken = match &route {
            Route::Old(pair, _) => tx.get(&pair.old).await?.is_some(),
            Route::Move(pair, _) => {
                let (old, new) = futures::try_join!(tx.get(&pair.old), tx.get(key))?;
                old.is_some() || new.is_some()
            }
            Route::New => tx.get(key).await?.is_some(),
        };
        if is_taken {
            return Err(Condition::Absent.unmet().with_key(&key.raw));
        }
        if let Route::Old(pair, copy_mode) = route {
            let old = self.old_form(key, value, None)?;
            return self.write_old(tx, &pair, copy_mode, Draft::bare(&old)).map(drop);
        }
        let new = self.preview(key, Draft::bare(value))?;
        if let Route::Move(_, state) = route {
            self.note_move(tx, &state).await?;
        }
        tx.put(key, &new)
    }

    async fn route(&self, tx: &Transaction, key: &Key<M::New>) -> Result<Route<M>> {
        if self.is_finished() {
            return tx.require_partition_of(&self.db, "this migration").map(|()| Route::New);
        }
        let state = self.state_in(tx).await?;
        if state.is_finished() {
            return Ok(Route::New);
        }
        let pair = self.pair_of_new(key)?;
        let is_member = self.is_in_cohort(&state, &pair)?;
        if state.phase != Phase::ParallelReads {
            let copy_mode = if is_member { CopyMode::WithCopy } else { CopyMode::NoCopy };
            return Ok(Route::Old(pair, copy_mode));
        }
        if is_member || (state.groups && self.has_status(tx, &pair).await?) {
            return Ok(Route::Move(pair, state));
        }
        // The copies stay up to date, since queries and reads that miss may use them.
        Ok(Route::Old(pair, CopyMode::WithCopy))
    }

    /// Writes the old entity, and returns the value that a read will give.
    ///
    /// Both forms are checked before either is written, so that a caller who swallows the error
    /// commits neither, and so that nothing is stored that could not be moved.
    fn write_old(
        &self,
        tx: &Transaction,
        pair: &KeyPair<M>,
        copy_mode: CopyMode,
        old: Draft<'_, M::Old>,
    ) -> Result<M::New> {
        let old = self.preview(&pair.old, old)?;
        let copy = self.copy_of(&old)?;
        let value = self.preview(&pair.new, copy.draft())?.into_inner();
        tx.put(&pair.old, &old)?;
        if copy_mode == CopyMode::WithCopy {
            tx.put(&pair.new, &copy)?;
        }
        Ok(value)
    }

    /// Replaces the old entity with `new`.
    pub(super) async fn move_as(
        &self,
        tx: &Transaction,
        state: &MigrationState,
        pair: &KeyPair<M>,
        new: &(impl Writable<Entity = M::New> + Sync),
    ) -> Result<()> {
        self.note_move(tx, state).await?;
        tx.put(&pair.new, new)?;
        tx.delete(&pair.old)
    }

    /// Rules out a rollback, in the same commit as the first move.
    async fn note_move(&self, tx: &Transaction, state: &MigrationState) -> Result<()> {
        if !state.moved {
            self.replica.update_in(tx, |state| state.moved = true).await?;
        }
        Ok(())
    }

    pub(super) fn preview<T: Entity>(&self, key: &Key<T>, it: Draft<'_, T>) -> Result<Stored<T>> {
        it.preview(key, self.db.partition(), self.db.clock())
    }
}
