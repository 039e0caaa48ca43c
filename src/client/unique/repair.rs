//! Brings single markers in line with the entities, for jobs.

use crate::client::Datastore;
use crate::client::catalogs::Purpose;
use crate::error::{Error, ErrorKind, Result};
use crate::model::description::Model;
use crate::model::unique::{Unique, marker_key, owner_of};
use crate::rpc::call::Call;
use crate::rpc::markers::claim;
use crate::rpc::mutation::{Condition, Mutation};
use crate::rpc::reply::EntityResult;
use crate::wire::key::RawKey;
use crate::wire::time::Micros;

/// An entity whose value has no marker that names it.
struct Unmarked {
    entity: EntityResult,
    marker_key: RawKey,
    marker: Option<EntityResult>,
}

impl Datastore {
    /// How `model` computes each unique index that it declares.
    pub(crate) async fn declared_uniques(&self, model: &'static Model) -> Result<Vec<Unique>> {
        if model.uniques.is_empty() {
            return Ok(Vec::new());
        }
        let call = self.call("indexes", model.kind);
        let view = call.end(self.model_view(model.kind, model, Purpose::Use, &call).await)?;
        Ok(view.declared.iter().filter_map(|own| view.unique(own)).collect())
    }

    /// Whether the entity's value has no marker that names it. `seen` is the entity as it was read a
    /// moment ago.
    pub(crate) async fn lacks_marker(
        &self,
        key: &RawKey,
        seen: &[u8],
        unique: &Unique,
    ) -> Result<bool> {
        let call = self.call_on_kind("audit", key.last().kind);
        match self.find_unmarked(&call, key, Some(seen), unique).await {
            Err(error) if error.kind() == ErrorKind::InvalidValue => call.end(Ok(true)),
            unmarked => Ok(call.end(unmarked)?.is_some()),
        }
    }

    /// Gives the entity the marker for its value, and returns whether that took a write. Of two that
    /// have one value, one that has expired is deleted, and otherwise this one fails.
    pub(crate) async fn repair_marker(
        &self,
        key: &RawKey,
        seen: Option<&[u8]>,
        unique: &Unique,
        model: &Model,
    ) -> Result<bool> {
        let call = self.call_on_kind("repair", key.last().kind);
        let repaired = async {
            let mut retries = self.retries(call.deadline);
            while let Some(unmarked) = self.find_unmarked(&call, key, seen, unique).await? {
                match self.mark(&call, key, unmarked, unique, model).await {
                    Ok(()) => return Ok(true),
                    Err(error) => retries.after_lost_race(error).await?,
                }
            }
            Ok(false)
        };
        call.end(repaired.await.map_err(|error: Error| error.with_key(key)))
    }

    async fn find_unmarked(
        &self,
        call: &Call,
        key: &RawKey,
        seen: Option<&[u8]>,
        unique: &Unique,
    ) -> Result<Option<Unmarked>> {
        let partition = self.partition();
        let marker_of = |entity: &[u8]| {
            let marker = unique.marker_of(key, partition, entity);
            marker.map_err(|error| error.into_error(ErrorKind::InvalidValue, key))
        };
        let mut wanted = seen.map(marker_of).transpose()?;
        loop {
            let marker = match &wanted {
                Some(Some(marker_key)) => self.look_up_one(call, marker_key).await?,
                Some(None) => return Ok(None),
                None => None,
            };
            let owner =
                marker.as_ref().and_then(|it| owner_of(&it.entity, key.last().kind, partition));
            if owner == Some(key.local()) {
                return Ok(None);
            }
            // The marker may be gone only because the entity has another value by now.
            let Some(entity) = self.look_up_one(call, key).await? else { return Ok(None) };
            match (wanted.flatten(), marker_of(&entity.entity)?) {
                (Some(marker_key), Some(current)) if marker_key == current => {
                    return Ok(Some(Unmarked { entity, marker_key, marker }));
                }
                (_, current) => wanted = Some(current),
            }
        }
    }

    async fn mark(
        &self,
        call: &Call,
        key: &RawKey,
        Unmarked { entity, marker_key, marker }: Unmarked,
        unique: &Unique,
        model: &Model,
    ) -> Result<()> {
        let now = Micros::of(self.clock().now());
        let claim = claim(&marker_key, marker.as_ref(), key, self.partition());
        let holder = match &marker {
            Some(marker) => self.holder(call, key.last().kind, &marker_key, marker, unique).await?,
            None => None,
        };
        let mutations = match holder {
            None => vec![claim],
            Some((owner, held)) if held.has_expired(model, now) => {
                vec![delete_as_found(&owner, &held), claim]
            }
            Some(_) if entity.has_expired(model, now) => vec![delete_as_found(key, &entity)],
            Some((owner, _)) => {
                // They are duplicates only if both had the value at one time.
                let current = self.look_up_one(call, key).await?;
                let unchanged = Condition::At(entity.revision().version);
                if !unchanged.holds_for(current.map(|it| it.revision().version)) {
                    return Err(unchanged.unmet());
                }
                return Err(unique.taken(key, &owner, None));
            }
        };
        self.commit_atomic(call, mutations).await.map(drop)
    }

    /// The entity that a marker names, if that has the value.
    async fn holder(
        &self,
        call: &Call,
        kind: &str,
        marker_key: &RawKey,
        marker: &EntityResult,
        unique: &Unique,
    ) -> Result<Option<(RawKey, EntityResult)>> {
        let partition = self.partition();
        let Some(owner) = owner_of(&marker.entity, kind, partition) else { return Ok(None) };
        let found = self.look_up_one(call, &owner).await?;
        let holds = |it: &EntityResult| {
            unique.held_by(&owner, partition, &it.entity).as_ref() == Some(marker_key)
        };
        Ok(found.filter(holds).map(|found| (owner, found)))
    }

    /// Deletes a marker of `kind`, unless its owner has the value by the index `kept`.
    pub(crate) async fn clear_marker(
        &self,
        kind: &str,
        name: &str,
        kept: Option<&Unique>,
    ) -> Result<()> {
        let call = self.call_on_kind("repair", kind);
        let key = marker_key(name);
        let cleared = async {
            let Some(marker) = self.look_up_one(&call, &key).await? else { return Ok(()) };
            if let Some(unique) = kept
                && self.holder(&call, kind, &key, &marker, unique).await?.is_some()
            {
                return Ok(());
            }
            match self.commit_atomic(&call, vec![delete_as_found(&key, &marker)]).await {
                // Someone has claimed or released it since.
                Err(error) if error.kind() == ErrorKind::Conflict => Ok(()),
                deleted => deleted.map(drop),
            }
        };
        call.end(cleared.await)
    }
}

fn delete_as_found(key: &RawKey, found: &EntityResult) -> Mutation {
    Mutation::delete(key, Condition::At(found.revision().version))
}
