//! An entity whose `expires` time has passed counts as absent, though it is still stored.

use super::Datastore;
use crate::batch::writes::{Returning, Written};
use crate::error::{Error, Result};
use crate::model::save::draft::{Draft, expiry_of};
use crate::model::{Entity, Key, Stored};
use crate::rpc::call::Call;
use crate::rpc::mutation::Condition;
use crate::rpc::reply::EntityResult;
use crate::rpc::session::View;
use crate::transport::Rpc;
use crate::wire::time::Micros;

impl Datastore {
    /// Whether the entity has expired, and this handle does not include such.
    #[inline]
    pub(super) fn is_expired<T: Entity>(&self, entity: &[u8]) -> bool {
        T::SCHEMA.expires.is_some()
            && !self.options.include_expired
            && expiry_of::<T>(entity).is_some_and(|time| {
                time <= self.options.read_time.unwrap_or_else(|| Micros::of(self.clock().now()))
            })
    }

    /// Whether a write may take the entity for absent. The service's clock must agree, so that a
    /// client whose own is fast replaces nothing that is alive.
    fn may_replace<T: Entity>(&self, found: &EntityResult) -> bool {
        self.is_expired::<T>(&found.entity)
            && found.read_time.is_none_or(|now| expiry_of::<T>(&found.entity) <= Some(now))
    }

    /// The entity as a write sees it: one that it may replace is absent.
    pub(super) fn decode_to_edit<T: Entity>(
        &self,
        key: &Key<T>,
        found: Option<EntityResult>,
    ) -> Result<Option<Stored<T>>> {
        let found = found.filter(|found| !self.may_replace::<T>(found));
        found.map(|found| self.decode_found(key, &found)).transpose()
    }

    /// The condition for an insert at a key where `found` was read. An expired entity is replaced,
    /// provided that nobody has renewed it since.
    pub(super) fn insert_condition<T: Entity>(&self, found: Option<&EntityResult>) -> Condition {
        match (found.filter(|found| self.may_replace::<T>(found)), &self.options.view) {
            (None, _) => Condition::Absent,
            // The transaction guards what it read.
            (Some(_), View::Transaction(_)) => Condition::None,
            (Some(expired), _) => Condition::At(expired.revision().version),
        }
    }

    /// Whether an insert that failed with `error` may have met an expired entity.
    pub(super) fn may_have_met_expired<T: Entity>(&self, error: &Error) -> bool {
        T::SCHEMA.expires.is_some() && !self.options.include_expired && error.is_taken_key()
    }

    /// Finishes an insert that found its key taken, or fails with `taken` if that entity is alive.
    pub(super) async fn insert_over_expired<T: Entity>(
        &self,
        call: &Call,
        key: &Key<T>,
        value: &T,
        taken: Error,
    ) -> Result<Written> {
        let mut retries = self.retries(self.shared.service.renewed_deadline(call, Rpc::Commit));
        loop {
            let found = self.look_up_one(call, &key.raw).await?;
            let condition = self.insert_condition::<T>(found.as_ref());
            if found.is_some() && condition == Condition::Absent {
                return Err(taken);
            }
            let prepare = || self.prepare_write(&key.raw, &Draft::bare(value), condition);
            match self.write_one(call, &key.raw, Returning::Entity, &prepare).await {
                Ok(written) => return Ok(written),
                Err(error) => retries.after_lost_race(error).await?,
            }
        }
    }
}
