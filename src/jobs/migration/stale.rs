//! Frees the unique values that only a stale copy holds.
//!
//! Code that bypasses the handle changes or deletes an old entity, and not its copy. Reads ignore that
//! copy, so it must not block a value either.

use super::copies::is_copy;
use super::mapping::{KeyPair, Side, has_one_kind};
use super::route::Route;
use super::verify::FoundRecord;
use super::{Mapping, Migration, Phase};
use crate::client::Transaction;
use crate::client::internal::Staged;
use crate::error::Result;
use crate::model::unique::owner_of;
use crate::model::{Entity, Key, Record};

impl<M: Mapping> Migration<M> {
    /// Adds a write to a transaction, and with it what frees its values. That cannot wait for a
    /// refusal, which would go straight to the transaction's caller.
    pub(super) async fn add_in(&self, tx: &Transaction, route: Route, write: Staged) -> Result<()> {
        let holders = self.stale_holders(route, &write).await?;
        self.mend(tx, &holders).await?;
        write.add_to(tx)
    }

    /// For a write whose value was taken. It returns whether another try may succeed.
    pub(super) async fn free_values(&self, route: Route, write: &Staged) -> Result<bool> {
        let holders = self.stale_holders(route, write).await?;
        if holders.is_empty() {
            return Ok(false);
        }
        self.committer.db.transaction(async |tx| self.mend(tx, &holders).await).await
    }

    /// The entities whose copies look stale, and hold values of `write`. It takes no locks.
    async fn stale_holders(&self, route: Route, write: &Staged) -> Result<Vec<KeyPair<M>>> {
        let meets_copies = match route {
            Route::Old => has_one_kind::<M>(),
            Route::Both | Route::Move => true,
            Route::New => false,
        };
        let db = self.committer.db.outside_transaction();
        let mut markers = if meets_copies { write.markers(&db).await? } else { Vec::new() };
        markers.retain(|(kind, _)| *kind == M::New::KIND);
        if markers.is_empty() {
            return Ok(Vec::new());
        }
        let keys = Vec::from_iter(markers.into_iter().map(|(_, it)| Key::<Record>::from_raw(it)));
        let mut stale = Vec::new();
        for marker in db.get_all(keys).await?.into_iter().flatten() {
            let owner = owner_of(&marker.origin.entity, M::New::KIND, db.partition());
            let Some(owner) = owner.map(Key::from_raw) else { continue };
            if self.side_of(&owner) == Side::New
                && !write.touches(&owner)
                && let Ok(pair) = self.pair_of(&owner)
            {
                let (old, new) = (pair.old.untyped(), pair.new.untyped());
                let sides = futures::try_join!(db.get(&old), db.get(&new))?;
                if self.mending(self.last_seen_state().phase, &pair, sides).await?.is_some() {
                    stale.push(pair);
                }
            }
        }
        Ok(stale)
    }

    /// Returns whether any of them had a stale copy.
    async fn mend(&self, tx: &Transaction, pairs: &[KeyPair<M>]) -> Result<bool> {
        if pairs.is_empty() {
            return Ok(false);
        }
        let phase = self.state_in(tx).await?.phase;
        let mut has_mended = false;
        for (pair, sides) in pairs.iter().zip(self.both_sides(tx, pairs).await?) {
            if let Some(mending) = self.mending(phase, pair, sides).await? {
                mending.add_to(tx)?;
                has_mended = true;
            }
        }
        Ok(has_mended)
    }

    /// What a backfill would do about the new entity, if that is a stale copy.
    async fn mending(
        &self,
        phase: Phase,
        pair: &KeyPair<M>,
        (old, new): (FoundRecord, FoundRecord),
    ) -> Result<Option<Staged>> {
        if phase == Phase::NewOnly || !new.as_ref().is_some_and(is_copy) {
            return Ok(None);
        }
        // After a rollback no copy is wanted.
        let old = old.filter(|_| phase != Phase::OldOnly);
        let duties = self.new_duties().await?;
        // One that cannot be converted stays as it is, and `verify` reports it.
        Ok(self.stage_copy(pair, (old, new), &duties).unwrap_or_default())
    }
}
