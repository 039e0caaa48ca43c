//! Writes of one entity.

use super::Datastore;
use crate::batch::editor::EditKind;
use crate::batch::writes::{Returning, Written};
use crate::error::Result;
use crate::model::description::Model;
use crate::model::save::draft::Draft;
use crate::model::stored::Origin;
use crate::model::{ChildOf, Entity, Key, Root, Stored, Version, Writable};
use crate::rpc::call::Call;
use crate::rpc::mutation::{Condition, Mutation};
use crate::rpc::reply::EntityResult;
use crate::wire::key::RawKey;

/// How often `create` takes another ID when someone has chosen one by hand that it was given.
const ID_TRIES: usize = 3;

impl Datastore {
    /// Stores `value` under a new, scattered ID. It never overwrites.
    ///
    /// It fails as [`put`](Self::put) does. After
    /// [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown), [`insert`](Self::insert) the value at
    /// the error's [`key`](crate::Error::key), since a second call could make a duplicate.
    pub async fn create<T: Root>(&self, value: T) -> Result<Stored<T>> {
        self.create_below(None, value).await
    }

    /// Like [`create`](Self::create), below a parent, which need not exist.
    ///
    /// It fails as [`put`](Self::put) does. After
    /// [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown), [`insert`](Self::insert) the value at
    /// the error's [`key`](crate::Error::key), since a second call could make a duplicate.
    pub async fn create_child<P: Entity, T: ChildOf<P>>(
        &self,
        parent: &Key<P>,
        value: T,
    ) -> Result<Stored<T>> {
        self.create_below(Some(&parent.raw), value).await
    }

    async fn create_below<T: Entity>(
        &self,
        parent: Option<&RawKey>,
        value: T,
    ) -> Result<Stored<T>> {
        let call = self.call("create", T::KIND);
        let created = async {
            let mut tries = 1;
            loop {
                let key = self.new_key::<T>(&call, parent).await?;
                match self.insert_once(&call, &key, &value, Returning::Created).await {
                    Err(error) if error.is_taken_key() && tries < ID_TRIES => tries += 1,
                    written => return Ok((key, written?)),
                }
            }
        };
        let (key, written) = call.end(created.await)?;
        Ok(self.newly_stored(&key, value, written))
    }

    /// Stores `value` under a key that must be free, or fails with
    /// [`AlreadyExists`](crate::ErrorKind::AlreadyExists).
    pub async fn insert<T: Entity>(&self, key: &Key<T>, value: T) -> Result<Stored<T>> {
        let call = self.call("insert", T::KIND);
        let written = if T::SCHEMA.expires.is_none() || self.options.include_expired {
            self.insert_once(&call, key, &value, Returning::Entity).await
        } else {
            Box::pin(self.insert_or_replace_expired(&call, key, &value)).await
        };
        let written = call.end(written)?;
        Ok(self.newly_stored(key, value, written))
    }

    /// It may take a second write, which no later one to this key must overtake. So it is an edit.
    async fn insert_or_replace_expired<T: Entity>(
        &self,
        call: &Call,
        key: &Key<T>,
        value: &T,
    ) -> Result<Written> {
        let insert = |found: Option<EntityResult>| {
            if found.is_some() && self.insert_condition::<T>(found.as_ref()) == Condition::Absent {
                return (Err(Condition::Absent.unmet()), None);
            }
            let encoded = Draft::bare(value).encode(&key.raw, self.partition(), self.clock());
            let properties = encoded.as_ref().ok().map(|it| it.properties.clone().into());
            (encoded, properties)
        };
        let inserted =
            self.queue_edit(call, &key.raw, Model::of::<T>(), EditKind::Insert, insert).await;
        inserted
            .and_then(|(encoded, revision)| {
                Ok(Written { revision, properties: encoded?.properties })
            })
            .map_err(|error| error.with_key(&key.raw))
    }

    async fn insert_once<T: Entity>(
        &self,
        call: &Call,
        key: &Key<T>,
        value: &T,
        returning: Returning,
    ) -> Result<Written> {
        let prepare = || self.prepare_write(&key.raw, &Draft::bare(value), Condition::Absent);
        self.write_one(call, &key.raw, returning, &prepare).await
    }

    /// Stores `value`, whatever was there, and returns the new version.
    ///
    /// A bare value replaces the whole entity. A [`Stored`] one brings along the undeclared
    /// properties that it was read with; unlike [`save`](Self::save), this does not check that
    /// nobody has written since.
    ///
    /// Of this client's puts that queue up on one key, only the last is sent. The others return a
    /// version that every conditional write refuses, as their values have been replaced.
    ///
    /// # Errors
    ///
    /// - [`InvalidValue`](crate::ErrorKind::InvalidValue) if the value breaks a limit of the
    ///   service, or `validate` refuses it.
    /// - [`AlreadyExists`](crate::ErrorKind::AlreadyExists) if another entity has its value of a
    ///   `unique` field.
    /// - [`ReadOnly`](crate::ErrorKind::ReadOnly) on a read-only handle.
    /// - [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown) if a reply was lost, so that the
    ///   value may have been stored.
    /// - Those of [any call](Self#errors).
    pub async fn put<V: Writable>(&self, key: &Key<V::Entity>, value: &V) -> Result<Version> {
        let draft = value.draft();
        let prepare = || self.prepare_write(&key.raw, &draft, Condition::None);
        self.write_call("put", key, prepare).await
    }

    /// Like [`put`](Self::put), but it fails with [`Conflict`](crate::ErrorKind::Conflict) unless the
    /// entity is at `version`, as HTTP's `If-Match` asks.
    pub async fn put_if<V: Writable>(
        &self,
        key: &Key<V::Entity>,
        value: &V,
        version: Version,
    ) -> Result<Version> {
        let draft = value.draft();
        let prepare = || self.prepare_write(&key.raw, &draft, Condition::At(version));
        self.write_call("put_if", key, prepare).await
    }

    /// Writes back an entity that was read, and updates its version.
    ///
    /// It fails with [`Conflict`](crate::ErrorKind::Conflict) if the entity was changed or deleted since.
    /// [`update`](Self::update) retries through that.
    pub async fn save<T: Entity>(&self, stored: &mut Stored<T>) -> Result<()> {
        let call = self.call("save", T::KIND);
        let key = &stored.key.raw;
        let draft = stored.draft();
        let condition = Condition::At(stored.version());
        let prepare = || self.prepare_write(key, &draft, condition).map(Mutation::in_place);
        let written = call.end(self.write_one(&call, key, Returning::Entity, &prepare).await)?;
        self.note_saved(stored, written);
        Ok(())
    }

    /// Deletes the entity, if there is one. Its descendants stay.
    ///
    /// It fails with [`ReadOnly`](crate::ErrorKind::ReadOnly) on a read-only handle, with
    /// [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown) if a reply was lost, and [as any call
    /// can](Self#errors).
    pub async fn delete<T: Entity>(&self, key: &Key<T>) -> Result<()> {
        self.write_call("delete", key, || self.prepare_delete::<T>(&key.raw, Condition::None))
            .await
            .map(drop)
    }

    /// Deletes the entity if it is at `version`, or fails with [`Conflict`](crate::ErrorKind::Conflict).
    pub async fn delete_if<T: Entity>(&self, key: &Key<T>, version: Version) -> Result<()> {
        self.write_call("delete_if", key, || {
            self.prepare_delete::<T>(&key.raw, Condition::At(version))
        })
        .await
        .map(drop)
    }

    /// A call that is one write, and returns the new version.
    async fn write_call<T: Entity>(
        &self,
        operation: &'static str,
        key: &Key<T>,
        prepare: impl Fn() -> Result<Mutation> + Sync,
    ) -> Result<Version> {
        let call = self.call(operation, T::KIND);
        let written = self.write_one(&call, &key.raw, Returning::Revision, &prepare).await;
        call.end(written.map(|written| written.revision.version))
    }

    /// A value that was just inserted, as a read would give it.
    pub(super) fn newly_stored<T: Entity>(
        &self,
        key: &Key<T>,
        value: T,
        written: Written,
    ) -> Stored<T> {
        Stored::written(key.relative(), value, self.origin_of(written.properties), written.revision)
    }

    /// Moves `stored` on to the state that its save left.
    pub(super) fn note_saved<T: Entity>(&self, stored: &mut Stored<T>, written: Written) {
        stored.rewritten(self.origin_of(written.properties), written.revision);
    }

    pub(super) fn origin_of(&self, properties: Vec<u8>) -> Origin {
        // The box sheds the spare capacity, which would otherwise live as long as the `Stored`.
        Origin { entity: properties.into_boxed_slice().into(), partition: self.partition().clone() }
    }

    #[inline]
    pub(super) fn prepare_write<T: Entity>(
        &self,
        key: &RawKey,
        draft: &Draft<'_, T>,
        condition: Condition,
    ) -> Result<Mutation> {
        let encoded = draft.encode(key, self.partition(), self.clock())?;
        // What a `put` replaces may not be what was read, so none of its values counts as unchanged. A
        // `Record` still needs that, to tell which name of a renamed property it has edited.
        let is_merge = condition != Condition::None || T::KIND.is_empty();
        let stored = if is_merge { draft.stored() } else { None };
        Ok(Mutation::write(key, possible(key, condition)?, encoded.properties)
            .by(Model::of::<T>(), stored))
    }

    pub(super) fn prepare_delete<T: Entity>(
        &self,
        key: &RawKey,
        condition: Condition,
    ) -> Result<Mutation> {
        key.require_usable(self.partition())?;
        Ok(Mutation::delete(key, possible(key, condition)?).deleted_by(Model::of::<T>()))
    }
}

/// No entity is at version zero or below, but the service would take zero to mean "absent".
#[inline]
pub(super) fn possible(key: &RawKey, condition: Condition) -> Result<Condition> {
    if matches!(condition, Condition::At(Version(..=0))) {
        Err(condition.unmet().with_key(key))
    } else {
        Ok(condition)
    }
}
