//! Transforms that wait for a commit, and become mutations when it is prepared.

use std::sync::Arc;

use bytes::Bytes;

use super::Writes;
use super::buffer::BufferedWrite;
use crate::client::Datastore;
use crate::client::catalogs::Purpose;
use crate::error::Result;
use crate::model::description::Model;
use crate::model::{Entity, Key, Version};
use crate::query::Transform;
use crate::query::transform::{MAX_TRANSFORMS, is_blind};
use crate::rpc::call::Call;
use crate::rpc::mutation::{Condition, Mutation, Patch};
use crate::rpc::reply::EntityResult;
use crate::rpc::session::View;
use crate::wire::raw::{self, Slot};
use crate::wire::time::Micros;

/// One call of [`Writes::transform`], whatever its model.
pub(super) trait TransformCall: Send + Sync {
    /// `None` if it must read first.
    fn blind(&self, db: &Datastore) -> Result<Option<Mutation>>;

    /// The new properties, if it changes any.
    fn apply(&self, db: &Datastore, found: EntityResult) -> Result<Option<Bytes>>;

    fn needs_server_time(&self) -> bool;

    fn model(&self) -> &'static Model;
}

struct Transforms<T> {
    key: Key<T>,
    transforms: Vec<Transform<T>>,
}

impl<T: Entity> TransformCall for Transforms<T> {
    fn blind(&self, db: &Datastore) -> Result<Option<Mutation>> {
        let prepare = || db.prepare_blind(&self.key.raw, &self.transforms);
        is_blind(&self.transforms).then(prepare).transpose()
    }

    fn apply(&self, db: &Datastore, found: EntityResult) -> Result<Option<Bytes>> {
        let edited = db.transform_copy(&self.key, Some(found), &self.transforms);
        Ok(edited.map_err(|error| error.with_key(&self.key.raw))?.1)
    }

    fn model(&self) -> &'static Model {
        Model::of::<T>()
    }

    fn needs_server_time(&self) -> bool {
        self.transforms.iter().any(Transform::needs_server_time)
    }
}

impl Writes {
    /// Edits some fields of an entity that must exist, as [`Datastore::transform`] does.
    ///
    /// If that takes a read, it is made at the commit. The result is not known before then.
    ///
    /// If there is no such entity, the commit fails with [`NotFound`](crate::ErrorKind::NotFound).
    /// Otherwise it fails as [`put`](Self::put) does.
    pub fn transform<T: Entity>(
        &self,
        key: &Key<T>,
        transforms: impl IntoIterator<Item = Transform<T>>,
    ) -> Result<()> {
        let transforms = Vec::from_iter(transforms);
        key.raw.require_usable(self.db.partition())?;
        transforms.iter().try_for_each(Transform::check).map_err(|it| it.with_key(&key.raw))?;
        let no_change = Mutation {
            patch: Some(Box::new(Patch::default())),
            ..Mutation::write(&key.raw, Condition::Present, Vec::new())
        };
        let call = Arc::new(Transforms { key: key.clone(), transforms });
        self.add_entry(no_change, None)?.transforms.push(call);
        Ok(())
    }

    /// Folds the transforms of each entry into its mutation, and returns the versions that it read.
    ///
    /// This is the one place where a commit chooses between a blind write and a read first.
    pub(super) async fn resolve_transforms(
        &self,
        entries: &mut [BufferedWrite],
        call: &Call,
    ) -> Result<Vec<Version>> {
        let mut to_read = Vec::new();
        for entry in entries.iter_mut().filter(|entry| !entry.transforms.is_empty()) {
            if entry.mutation.patch.is_none() {
                Box::pin(self.transform_unsaved(entry)).await?;
            } else if let Some(blind) = self.blind_mutation(entry)?
                && self.keeps_indexes(&blind, call).await?
            {
                entry.mutation = blind;
            } else {
                to_read.push(entry);
            }
        }
        self.transform_after_read(to_read, call).await
    }

    /// Whether an entry may need an answer from the service before it can be queued.
    pub(super) fn must_wait_for(&self, entry: &BufferedWrite) -> bool {
        let is_known_to_be_blind = || {
            let blind = self.blind_mutation(entry).ok()??;
            let duties = self.db.held_duties(blind.key.last().kind, blind.model?)?;
            Some(entry.mutation.patch.is_some() && !blind.patch?.concerns(&duties))
        };
        entry.insert_condition.is_some()
            || (!entry.transforms.is_empty() && is_known_to_be_blind() != Some(true))
    }

    /// Whether a blind mutation leaves right all that its kind's catalog lists.
    async fn keeps_indexes(&self, blind: &Mutation, call: &Call) -> Result<bool> {
        let (Some(patch), Some(model)) = (&blind.patch, blind.model) else { return Ok(true) };
        let view = self.db.model_view(blind.key.last().kind, model, Purpose::Use, call).await?;
        Ok(!patch.concerns(&view.duties))
    }

    /// One mutation for all the calls. They must set the same properties, since the service sets
    /// those before it computes any.
    fn blind_mutation(&self, entry: &BufferedWrite) -> Result<Option<Mutation>> {
        let mut combined: Option<Mutation> = None;
        for call in &entry.transforms {
            let Some(mut later) = call.blind(&self.db)? else { return Ok(None) };
            if let Some((earlier, later)) =
                combined.and_then(|it| it.patch).zip(later.patch.as_mut())
            {
                let count = earlier.transforms.len() + later.transforms.len();
                if earlier.mask != later.mask || count > MAX_TRANSFORMS {
                    return Ok(None);
                }
                later.transforms.splice(..0, earlier.transforms);
            }
            combined = Some(later);
        }
        Ok(combined)
    }

    /// For an entity whose whole value this commit writes anyway.
    async fn transform_unsaved(&self, entry: &mut BufferedWrite) -> Result<()> {
        let properties = entry.mutation.properties.take().unwrap_or_default();
        let mut unsaved = EntityResult::unsaved(properties.into());
        if entry.transforms.iter().any(|call| call.needs_server_time()) {
            unsaved.read_time = Some(Micros::of(self.db.service_time().await?));
        }
        entry.mutation.properties = Some(self.transformed(entry, unsaved)?);
        Ok(())
    }

    /// An entity that comes out unchanged is written too, so that the commit depends on its version.
    async fn transform_after_read(
        &self,
        entries: Vec<&mut BufferedWrite>,
        call: &Call,
    ) -> Result<Vec<Version>> {
        let mut versions = Vec::new();
        if entries.is_empty() {
            return Ok(versions);
        }
        let view = &self.db.options.view;
        let keys: Vec<_> = entries.iter().map(|entry| entry.mutation.key.clone()).collect();
        let found = self.db.look_up(call, &keys, view).await?;
        for ((entry, key), found) in entries.into_iter().zip(&keys).zip(found) {
            let found = found?.ok_or_else(|| Condition::Present.unmet().with_key(key))?;
            let version = found.revision().version;
            let condition = match view {
                // The transaction guards what it read.
                View::Transaction(_) => Condition::None,
                _ => Condition::At(version),
            };
            let stored = Some(found.entity.clone());
            let model = entry.transforms.last().map(|call| call.model());
            let mutation = Mutation::write(key, condition, self.transformed(entry, found)?);
            entry.mutation = Mutation { model, stored, replaces: Some(version), ..mutation };
            versions.push(version);
        }
        Ok(versions)
    }

    /// The properties of `found` after all of the entry's transforms.
    fn transformed(&self, entry: &BufferedWrite, mut found: EntityResult) -> Result<Vec<u8>> {
        for call in &entry.transforms {
            if let Some(properties) = call.apply(&self.db, found.clone())? {
                found.entity = properties;
            }
        }
        // An entity that is as it was read still has its key.
        let mut properties = Vec::with_capacity(found.entity.len());
        for property in raw::properties(&found.entity) {
            let (name, value) = property?;
            Slot::Property(name).copy(&mut properties, value);
        }
        Ok(properties)
    }
}
