//! Transforms: blind where that is certain to equal `update`, and otherwise an edit like any other.

use super::Datastore;
use super::edit::Edited;
use crate::batch::editor::EditKind;
use crate::batch::writes::Returning;
use crate::error::{Error, ErrorKind, Result};
use crate::model::description::Model;
use crate::model::stored::Revision;
use crate::model::{Entity, Key, Stored, Version};
use crate::query::Transform;
use crate::query::transform::{BlindWrite, apply, is_blind};
use crate::rpc::call::Call;
use crate::rpc::locks::key_hash;
use crate::rpc::mutation::{Condition, Mutation, Patch};
use crate::rpc::reply::EntityResult;
use crate::wire::key::RawKey;

impl Datastore {
    /// Edits some fields, in order, and gives what the same edit would give in
    /// [`update`](Self::update). It fails with [`NotFound`](crate::ErrorKind::NotFound) if there is
    /// no such entity.
    ///
    /// Where the service is certain to get that result by itself, only the changes are sent, with
    /// no read and so no conflict. Otherwise it reads first, as `update` does. The manual's page on
    /// [transforms](crate::manual::transforms) lists the cases.
    ///
    /// ```
    /// # use typed_datastore::{Datastore, Entity};
    /// #[derive(Entity)]
    /// struct Post {
    ///     #[datastore(index)]
    ///     title: String,
    ///     #[datastore(unindexed)]
    ///     likes: i64,
    /// }
    ///
    /// # #[tokio::main] async fn main() -> typed_datastore::Result<()> {
    /// # let db = Datastore::in_memory();
    /// # let key = db.create(Post { title: "".into(), likes: 0 }).await?.key().clone();
    /// let f = Post::fields();
    /// db.transform(&key, [f.title().set("Hello"), f.likes().increment(1)]).await?;
    /// assert_eq!(db.transform_and_get(&key, [f.likes().increment(1)]).await?.likes, 2);
    /// # Ok(()) }
    /// ```
    pub fn transform<'a, T: Entity, I: IntoIterator<Item = Transform<T>>>(
        &'a self,
        key: &'a Key<T>,
        transforms: I,
    ) -> impl Future<Output = Result<Version>> + use<'a, T, I> {
        let transforms = Vec::from_iter(transforms);
        async move {
            let call = self.call("transform", T::KIND);
            call.end(self.transform_either_way(&call, key, &transforms).await)
        }
    }

    /// Like [`transform`](Self::transform), but it returns the entity as these transforms left it,
    /// such as with the number that an increment gave this caller alone. It always reads first.
    ///
    /// It fails as [`update`](Self::update) does.
    pub fn transform_and_get<'a, T: Entity, I: IntoIterator<Item = Transform<T>>>(
        &'a self,
        key: &'a Key<T>,
        transforms: I,
    ) -> impl Future<Output = Result<Stored<T>>> + use<'a, T, I> {
        let transforms = Vec::from_iter(transforms);
        async move {
            let call = self.call("transform_and_get", T::KIND);
            call.end(self.transform_after_read(&call, key, &transforms, EditKind::Shared).await)
        }
    }

    /// The one place where a direct call chooses between a blind write and a read first.
    async fn transform_either_way<T: Entity>(
        &self,
        call: &Call,
        key: &Key<T>,
        transforms: &[Transform<T>],
    ) -> Result<Version> {
        let is_blind = is_blind(transforms);
        let as_edit = is_blind.then(|| self.edit_on_hot_key(&key.raw, transforms)).flatten();
        if is_blind && as_edit.is_none() {
            let prepare = || self.prepare_blind(&key.raw, transforms);
            match self.write_one(call, &key.raw, Returning::Revision, &prepare).await {
                // It was not sent, since the kind's catalog lists an index that only a read can keep.
                Err(error) if error.kind() == ErrorKind::IndexNotReady => {}
                written => return Ok(written?.revision.version),
            }
        }
        let kind = as_edit.unwrap_or(EditKind::Shared);
        Ok(Box::pin(self.transform_after_read(call, key, transforms, kind)).await?.version())
    }

    /// On a key where other writes are queuing up, it can share their commit only as an edit.
    fn edit_on_hot_key<T: Entity>(
        &self,
        key: &RawKey,
        transforms: &[Transform<T>],
    ) -> Option<EditKind> {
        let queue = &self.shared.writes;
        let hash = key_hash(self.partition(), key);
        if !queue.has_line_on(hash) || transforms.iter().any(Transform::needs_server_time) {
            return None;
        }
        queue.edit_for(hash, &*self.prepare_blind(key, transforms).ok()?.patch?)
    }

    async fn transform_after_read<T: Entity>(
        &self,
        call: &Call,
        key: &Key<T>,
        transforms: &[Transform<T>],
        kind: EditKind,
    ) -> Result<Stored<T>> {
        let transformed = async {
            transforms.iter().try_for_each(Transform::check)?;
            // The service's time comes with a lookup, and so not with a value that others have edited.
            let needs_time = transforms.iter().any(Transform::needs_server_time);
            let kind = if needs_time { EditKind::Versioned } else { kind };
            let edit = |found| match self.transform_copy(key, found, transforms) {
                Ok((stored, properties)) => (Ok(stored), properties),
                Err(error) => (Err(error), None),
            };
            let (stored, revision) =
                self.queue_edit(call, &key.raw, Model::of::<T>(), kind, edit).await?;
            let mut stored = stored?;
            let created = revision.created.or(stored.revision.created);
            stored.revision = Revision { created, ..revision };
            Ok(stored)
        };
        transformed.await.map_err(|error: Error| error.with_key(&key.raw))
    }

    /// Makes the transforms on an entity that was read.
    pub(super) fn transform_copy<T: Entity>(
        &self,
        key: &Key<T>,
        found: Option<EntityResult>,
        transforms: &[Transform<T>],
    ) -> Result<Edited<T>> {
        let server_time = found.as_ref().and_then(|found| found.read_time);
        let mut edit = |value: &mut T, _| apply(transforms, value, self.partition(), server_time);
        self.edit_copy(key, found, &mut || None, &mut edit)?
    }

    pub(super) fn prepare_blind<T: Entity>(
        &self,
        key: &RawKey,
        transforms: &[Transform<T>],
    ) -> Result<Mutation> {
        key.require_usable(self.partition())?;
        let BlindWrite { properties, mask, transforms } =
            BlindWrite::of(transforms, key, self.partition(), self.clock())?;
        let patch = Some(Box::new(Patch { mask, transforms }));
        Ok(Mutation {
            patch,
            ..Mutation::write(key, Condition::Present, properties).by(Model::of::<T>(), None)
        })
    }
}
