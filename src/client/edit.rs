//! Writes that read first, and try again if someone else wrote in between.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use bytes::Bytes;
use futures::FutureExt;

use super::Datastore;
use super::catalogs::Purpose;
use super::submit::only_written;
use super::write::possible;
use crate::batch::editor::{EditKind, Editor, Offer};
use crate::batch::writes::{PendingWrite, Returning, WriteResult};
use crate::batch::{Placement, Replies};
use crate::error::{Error, Result};
use crate::model::codec::aliases::is_same_entity;
use crate::model::description::Model;
use crate::model::save::draft::{Base, Draft, Encoded};
use crate::model::stored::Revision;
use crate::model::{Entity, Key, Stored, Version, Writable};
use crate::rpc::call::Call;

use crate::rpc::mutation::{Condition, Mutation};
use crate::rpc::reply::EntityResult;
use crate::wire::key::RawKey;

impl Datastore {
    /// Reads the entity, edits it and saves it: the usual way to change one.
    ///
    /// If someone else writes in between, `edit` runs again on the new value, so it should have no
    /// other effects. If it changes nothing, nothing is written. A missing entity is
    /// [`NotFound`](crate::ErrorKind::NotFound), and is never brought back.
    ///
    /// One client's concurrent updates of an entity share a read and a commit. Each returns the
    /// value as its own edit left it, but only the last has a [`Version`] that can be written by.
    ///
    /// It fails with [`Decode`](crate::ErrorKind::Decode) if the stored entity does not fit the
    /// model, with [`Contention`](crate::ErrorKind::Contention) if other writers keep winning until
    /// the time is up, and otherwise as [`put`](Self::put) does.
    pub async fn update<T: Entity>(
        &self,
        key: &Key<T>,
        edit: impl FnMut(&mut T),
    ) -> Result<Stored<T>> {
        self.edit(self.call("update", T::KIND), key, EditKind::Shared, || None, infallible(edit))
            .await?
    }

    /// Like [`update`](Self::update), for an edit that can refuse. Then nothing is written.
    pub async fn try_update<T: Entity, E: From<Error>>(
        &self,
        key: &Key<T>,
        mut edit: impl FnMut(&mut T) -> Result<(), E>,
    ) -> Result<Stored<T>, E> {
        self.edit(
            self.call("update", T::KIND),
            key,
            EditKind::Shared,
            || None,
            |value, _| edit(value),
        )
        .await?
    }

    /// Like [`update`](Self::update), but it fails with [`Conflict`](crate::ErrorKind::Conflict) unless the
    /// entity is at `version`, as HTTP's `If-Match` asks.
    pub async fn update_if<T: Entity>(
        &self,
        key: &Key<T>,
        version: Version,
        mut edit: impl FnMut(&mut T),
    ) -> Result<Stored<T>> {
        let checked = |value: &mut T, found| {
            if found != version {
                return Err(Condition::At(version).unmet().with_key(&key.raw));
            }
            edit(value);
            Ok(())
        };
        self.edit(self.call("update_if", T::KIND), key, EditKind::Versioned, || None, checked)
            .await?
    }

    /// Like [`update`](Self::update), but a missing entity starts as `initial()`, and is edited too.
    ///
    /// It fails as [`update`](Self::update) does, but never with
    /// [`NotFound`](crate::ErrorKind::NotFound).
    pub async fn update_or_insert<T: Entity>(
        &self,
        key: &Key<T>,
        mut initial: impl FnMut() -> T,
        edit: impl FnMut(&mut T),
    ) -> Result<Stored<T>> {
        let call = self.call("update_or_insert", T::KIND);
        self.edit(call, key, EditKind::Shared, || Some(initial()), infallible(edit)).await?
    }

    /// The entity, which is stored as `initial()` if there is none. Of racing callers, one wins
    /// and all get its value.
    ///
    /// It fails as [`update`](Self::update) does, but never with
    /// [`NotFound`](crate::ErrorKind::NotFound).
    pub async fn get_or_insert<T: Entity>(
        &self,
        key: &Key<T>,
        mut initial: impl FnMut() -> T,
    ) -> Result<Stored<T>> {
        let call = self.call("get_or_insert", T::KIND);
        // One that is found is not edited, or what the model's hooks make of it would be written.
        let found_or_new = |found| match self.decode_to_edit(key, found)? {
            Some(stored) => Ok(Ok((stored, None))),
            None => self.new_copy(key, initial()).map(Ok),
        };
        self.edit_copies(call, key, EditKind::Shared, found_or_new).await?
    }

    /// Writes what the model declares and the stored entity lacks: properties, defaults in place
    /// of nulls, indexes, companions, the field's own type, and every name of a renamed field. It
    /// leaves `updated` alone.
    ///
    /// It returns whether there was anything to write, and fails as [`save`](Self::save) does.
    pub async fn repair<T: Entity>(&self, stored: &mut Stored<T>) -> Result<bool> {
        let call = self.call("repair", T::KIND);
        let repaired = async {
            let key = &stored.key.raw;
            let encoded = stored.draft().repairing().encode(key, self.partition(), self.clock())?;
            let view =
                self.model_view(key.last().kind, Model::of::<T>(), Purpose::Use, &call).await?;
            let before = &stored.origin.entity;
            let changed =
                match self.with_duties(key, &view.duties, &encoded.properties, Some(before))? {
                    // The duties may only undo what the model has changed.
                    Some(kept) => !is_same_entity(&kept, before)?,
                    None => encoded.changed,
                };
            if changed {
                self.write_back(&call, stored, encoded.properties).await?;
            }
            Ok(changed)
        };
        call.end(repaired.await)
    }

    /// Reads, edits and writes until no other writer comes between. The outer error is the
    /// library's, and the inner one the edit's own.
    pub(super) async fn edit<T: Entity, E>(
        &self,
        call: Call,
        key: &Key<T>,
        kind: EditKind,
        mut initial: impl FnMut() -> Option<T>,
        mut edit: impl FnMut(&mut T, Version) -> Result<(), E>,
    ) -> Result<Result<Stored<T>, E>> {
        let edit_copy = |found| self.edit_copy(key, found, &mut initial, &mut edit);
        self.edit_copies(call, key, kind, edit_copy).await
    }

    /// Like [`edit`](Self::edit), with a function that takes the entity as it was read.
    async fn edit_copies<T: Entity, E>(
        &self,
        call: Call,
        key: &Key<T>,
        kind: EditKind,
        mut edit_copy: impl FnMut(Option<EntityResult>) -> Result<Result<Edited<T>, E>>,
    ) -> Result<Result<Stored<T>, E>> {
        let edit_copy = |found| match edit_copy(found) {
            Ok(Ok((stored, properties))) => (Ok(Ok(stored)), properties),
            Ok(Err(refusal)) => (Ok(Err(refusal)), None),
            Err(error) => (Err(error), None),
        };
        let edited = self.queue_edit(&call, &key.raw, Model::of::<T>(), kind, edit_copy).await;
        let edited = edited.and_then(|(edited, revision)| {
            Ok(edited?.map(|mut stored| {
                let created = revision.created.or(stored.revision.created);
                stored.revision = Revision { created, ..revision };
                stored
            }))
        });
        call.end(edited.map_err(|error| error.with_key(&key.raw)))
    }

    /// Runs the edit once. With the value come its properties, if there is anything to write.
    pub(super) fn edit_copy<T: Entity, E>(
        &self,
        key: &Key<T>,
        found: Option<EntityResult>,
        initial: &mut impl FnMut() -> Option<T>,
        edit: &mut impl FnMut(&mut T, Version) -> Result<(), E>,
    ) -> Result<Result<Edited<T>, E>> {
        let Some(mut stored) = self.decode_to_edit(key, found)? else {
            let mut value = initial().ok_or_else(|| Condition::Present.unmet())?;
            if let Err(refusal) = edit(&mut value, Version::default()) {
                return Ok(Err(refusal));
            }
            return self.new_copy(key, value).map(Ok);
        };
        let version = stored.version();
        let base = Base::of_unedited(&stored);
        if let Err(refusal) = edit(&mut stored.value, version) {
            return Ok(Err(refusal));
        }
        let Some(properties) = self.encode_edit(&stored, base)? else {
            stored.unchanged();
            return Ok(Ok((stored, None)));
        };
        stored.rewritten(self.origin_of(properties.clone()), Revision::default());
        Ok(Ok((stored, Some(properties.into()))))
    }

    /// A value for a key that has no entity, and its properties.
    fn new_copy<T: Entity>(&self, key: &Key<T>, value: T) -> Result<Edited<T>> {
        let encoded = Draft::bare(&value).encode(&key.raw, self.partition(), self.clock())?;
        let origin = self.origin_of(encoded.properties);
        let properties = origin.entity.clone();
        Ok((Stored::written(key.relative(), value, origin, Revision::default()), Some(properties)))
    }

    /// The properties of a value that was read, if it has been edited.
    pub(super) fn encode_edit<T: Entity>(
        &self,
        stored: &Stored<T>,
        base: Option<Base>,
    ) -> Result<Option<Vec<u8>>> {
        let key = &stored.key.raw;
        let encoded = stored.draft().encode_if_edited(base, key, self.partition(), self.clock())?;
        let Some(Encoded { properties, .. }) = encoded else { return Ok(None) };
        // A `Record` shows both names of a renamed property, so they must agree before its next edit.
        // The catalog was read for this edit, but its lease may have ended since.
        let catalogs = self.shared.catalogs.as_ref().filter(|_| T::KIND.is_empty());
        let duties = catalogs.and_then(|it| it.last_duties(key.last().kind, Model::of::<T>()));
        let Some(duties) = duties else { return Ok(Some(properties)) };
        let kept = self.with_duties(key, &duties, &properties, Some(&stored.origin.entity))?;
        Ok(Some(kept.unwrap_or(properties)))
    }

    /// Queues an edit, and runs it whenever the queue asks. It is given the entity, and returns a
    /// result and any new properties. The last result comes back once it is known to hold.
    pub(super) async fn queue_edit<R>(
        &self,
        call: &Call,
        key: &RawKey,
        model: &'static Model,
        kind: EditKind,
        mut edit: impl FnMut(Option<EntityResult>) -> (R, Option<Bytes>),
    ) -> Result<(R, Revision)> {
        let mut places_lost = 0;
        loop {
            self.check_direct_write()?;
            key.require_usable(self.partition())?;
            let editor = Editor::new(key, model, kind, &self.shared.lookups, places_lost);
            let parts = std::iter::once(editor.clone());
            let replies =
                self.shared.writes.push(call, Placement::default(), parts, PendingWrite::edit);
            let mut queued =
                QueuedEdit { db: self, key, editor, replies: Some(replies), has_changed: false };
            let mut result = None;
            let mut written = poll_fn(|cx| {
                if let Some(Offer { found, edited }) = queued.editor.poll_offer(cx) {
                    let (latest, properties) = edit(found);
                    result = Some(latest);
                    queued.has_changed |= properties.is_some();
                    let _ = edited.send(properties);
                }
                queued.replies.as_mut().map_or(Poll::Pending, |replies| replies.poll_unpin(cx))
            })
            .await;
            queued.replies = None;
            if !queued.editor.has_lost_place() {
                let revision = only_written(written.pop().flatten())?.revision;
                return Ok((result.ok_or_else(Error::runtime_ended)?, revision));
            }
            places_lost += 1;
        }
    }

    async fn write_back<T: Entity>(
        &self,
        call: &Call,
        stored: &mut Stored<T>,
        properties: Vec<u8>,
    ) -> Result<()> {
        let key = &stored.key.raw;
        let mutation =
            Mutation::write(key, possible(key, Condition::At(stored.version()))?, properties)
                .by(Model::of::<T>(), Some(stored.origin.entity.clone()))
                .in_place();
        let written =
            self.write_one(call, key, Returning::Entity, &|| Ok(mutation.clone())).await?;
        self.note_saved(stored, written);
        Ok(())
    }
}

/// An edited value, and its properties if they are to be written.
pub(super) type Edited<T> = (Stored<T>, Option<Bytes>);

/// An edit that is in the queue. If its caller goes away it does not run again, but a change that it
/// has made may be on its way.
struct QueuedEdit<'a> {
    db: &'a Datastore,
    key: &'a RawKey,
    editor: Arc<Editor>,
    /// `None` once it has ended.
    replies: Option<Replies<WriteResult>>,
    has_changed: bool,
}

impl Drop for QueuedEdit<'_> {
    fn drop(&mut self) {
        self.editor.leave();
        if let Some(replies) = self.replies.take().filter(|_| self.has_changed) {
            let keys = std::iter::once(self.key);
            self.db.shared.service.note_dropped(self.db.partition(), keys, replies);
        }
    }
}

pub(super) fn infallible<T>(
    mut edit: impl FnMut(&mut T),
) -> impl FnMut(&mut T, Version) -> Result<()> {
    move |value, _| {
        edit(value);
        Ok(())
    }
}
