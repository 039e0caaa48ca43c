//! Writes of one entity.

use bytes::Bytes;

use super::Datastore;
use super::transaction::is_in_closure;
use crate::batch::writes::{Job, Mutations, Written};
use crate::batch::{Replies, Turn};
use crate::error::{Error, ErrorKind, Result};
use crate::model::save::draft::{Draft, touch};
use crate::model::stored::{Origin, Revision};
use crate::model::{ChildOf, Entity, Key, Root, Stored, Version, Writable};
use crate::query::Transform;
use crate::rpc::call::Call;
use crate::rpc::failure::{outcome_unknown, runtime_ended};
use crate::rpc::mutation::{Condition, Mutation, Patch};
use crate::wire::key::RawKey;

/// How often `create` takes another ID when someone has chosen one by hand that it was given.
const ID_TRIES: usize = 3;

impl Datastore {
    /// Stores `value` under a new, scattered ID. It never overwrites.
    pub async fn create<T: Root>(&self, value: T) -> Result<Stored<T>> {
        self.create_below(None, value).await
    }

    /// Like [`create`](Self::create), below a parent, which need not exist.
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
        let mut tries = 1;
        let written = loop {
            let key = match self.new_key::<T>(&call, parent).await {
                Ok(key) => key,
                Err(error) => break Err(error),
            };
            match self.write_kept(&call, &key, Draft::new_entity(&value), Condition::Absent).await {
                Err(error) if error.kind() == ErrorKind::AlreadyExists && tries < ID_TRIES => {
                    tries += 1
                }
                written => break written.map(|written| (key, written)),
            }
        };
        call.end(written)
            .map(|(key, (origin, revision))| Stored::written(key, value, origin, revision))
    }

    /// Stores `value` under a key that must be free, or fails with
    /// [`AlreadyExists`](ErrorKind::AlreadyExists).
    pub async fn insert<T: Entity>(&self, key: &Key<T>, value: T) -> Result<Stored<T>> {
        let mut call = self.call("insert", T::KIND);
        if T::SCHEMA.expires.is_some() {
            // It may take a second write, which no later one to this key must overtake.
            call = call
                .end(self.take_lane(&call, &key.raw).await.map_err(|it| it.with_key(&key.raw)))?;
        }
        let mut written =
            self.write_kept(&call, key, Draft::new_entity(&value), Condition::Absent).await;
        if self.may_be_expired::<T, _>(&written) {
            written = Box::pin(self.replace_expired(&call, key, &value)).await;
        }
        call.end(written)
            .map(|(origin, revision)| Stored::written(key.local(), value, origin, revision))
    }

    /// Stores `value`, whatever was there, and returns the new version.
    ///
    /// A bare value replaces the whole entity. A [`Stored`] one brings along the undeclared
    /// properties that it was read with; unlike [`save`](Self::save), this does not check that
    /// nobody has written since.
    pub async fn put<V: Writable>(&self, key: &Key<V::Entity>, value: &V) -> Result<Version> {
        let draft = value.draft();
        let prepare = || self.prepare_write(&key.raw, &draft, Condition::None);
        self.write_one("put", key, prepare).await
    }

    /// Like [`put`](Self::put), but it fails with [`Conflict`](ErrorKind::Conflict) unless the
    /// entity is at `version`, as HTTP's `If-Match` asks.
    pub async fn put_if<V: Writable>(
        &self,
        key: &Key<V::Entity>,
        value: &V,
        version: Version,
    ) -> Result<Version> {
        let draft = value.draft();
        let prepare = || self.prepare_write(&key.raw, &draft, Condition::At(version));
        self.write_one("put_if", key, prepare).await
    }

    /// Writes back an entity that was read, and updates its version.
    ///
    /// It fails with [`Conflict`](ErrorKind::Conflict) if the entity was changed or deleted since.
    /// [`update`](Self::update) retries through that.
    pub async fn save<T: Entity>(&self, stored: &mut Stored<T>) -> Result<()> {
        let call = self.call("save", T::KIND);
        let written = self
            .write_kept(&call, &stored.key, stored.draft(), Condition::At(stored.version()))
            .await;
        call.end(written).map(|(origin, revision)| stored.rewritten(origin, revision))
    }

    /// Deletes the entity, if there is one. Its descendants stay.
    pub async fn delete<T: Entity>(&self, key: &Key<T>) -> Result<()> {
        self.write_one("delete", key, || self.prepare_delete(&key.raw, Condition::None))
            .await
            .map(drop)
    }

    /// Deletes the entity if it is at `version`, or fails with [`Conflict`](ErrorKind::Conflict).
    pub async fn delete_if<T: Entity>(&self, key: &Key<T>, version: Version) -> Result<()> {
        self.write_one("delete_if", key, || self.prepare_delete(&key.raw, Condition::At(version)))
            .await
            .map(drop)
    }

    /// Has the service change some fields in place, with no read first and so no conflict.
    ///
    /// It fails with [`NotFound`](ErrorKind::NotFound) if there is no such entity.
    ///
    /// ```
    /// # use typed_datastore::{Datastore, Entity};
    /// #[derive(Entity)]
    /// struct Post {
    ///     #[datastore(unindexed)]
    ///     likes: i64,
    ///     #[datastore(index)]
    ///     tags: Vec<String>,
    /// }
    ///
    /// # #[tokio::main] async fn main() -> typed_datastore::Result<()> {
    /// # let db = Datastore::in_memory();
    /// # let key = db.create(Post { likes: 0, tags: vec![] }).await?.key().clone();
    /// let f = Post::fields();
    /// db.transform(&key, [f.likes().increment(1), f.tags().add_missing(["liked"])]).await?;
    /// assert_eq!(db.get(&key).await?.unwrap().likes, 1);
    /// # Ok(()) }
    /// ```
    pub fn transform<'a, T: Entity, I: IntoIterator<Item = Transform<T>>>(
        &'a self,
        key: &'a Key<T>,
        transforms: I,
    ) -> impl Future<Output = Result<Version>> + use<'a, T, I> {
        let transforms = Vec::from_iter(transforms);
        self.write_one("transform", key, move || self.prepare_transform(&key.raw, &transforms))
    }

    async fn write_one<T: Entity>(
        &self,
        operation: &'static str,
        key: &Key<T>,
        prepare: impl FnOnce() -> Result<Mutation>,
    ) -> Result<Version> {
        let call = self.call(operation, T::KIND);
        call.end(self.write(&call, &key.raw, prepare).await.map(|revision| revision.version))
    }

    /// Writes a value, and keeps the bytes for a [`Stored`] to be merged into later.
    pub(super) async fn write_kept<T: Entity>(
        &self,
        call: &Call,
        key: &Key<T>,
        draft: Draft<'_, T>,
        condition: Condition,
    ) -> Result<(Origin, Revision)> {
        let mut origin = None;
        let prepare = || {
            self.prepare_write(&key.raw, &draft, condition)
                .inspect(|it| origin = Some(self.origin_of(it)))
        };
        let revision = self.write(call, &key.raw, prepare).await?;
        Ok((origin.ok_or_else(runtime_ended)?, revision))
    }

    pub(super) fn origin_of(&self, mutation: &Mutation) -> Origin {
        Origin {
            entity: Bytes::copy_from_slice(mutation.properties.as_deref().unwrap_or_default()),
            partition: self.partition().clone(),
        }
    }

    /// Queues one mutation. It is prepared only once there is room, so that waiting holds no bytes.
    pub(super) async fn write(
        &self,
        call: &Call,
        key: &RawKey,
        prepare: impl FnOnce() -> Result<Mutation>,
    ) -> Result<Revision> {
        let mut written = self
            .submit(call, || Ok([Mutations::from_buf([prepare()?])]))
            .await
            .map_err(|error| error.with_key(key))?;
        let revisions = written
            .next()
            .unwrap_or_else(|| Err(runtime_ended()))
            .map_err(|error| error.with_key(key))?;
        Ok(revisions.first().copied().unwrap_or_default())
    }

    /// Queues jobs and waits for them all. An outer error means that none was queued.
    pub(super) async fn submit<P, J>(
        &self,
        call: &Call,
        prepare: P,
    ) -> Result<impl Iterator<Item = Written> + use<P, J>>
    where
        P: FnOnce() -> Result<J>,
        J: AsRef<[Mutations]> + IntoIterator<Item = Mutations, IntoIter: ExactSizeIterator>,
    {
        let writes = &self.shared.writes;
        let turn = match call.hold {
            Some(_) => None,
            None => self.wait_to_write(call).await?,
        };
        let mut queued = {
            let jobs = prepare()?;
            let bytes = jobs.as_ref().iter().flatten().map(Mutation::size).sum();
            Queued { db: self, replies: Some(writes.push(call, bytes, jobs.into_iter(), Job::new)) }
        };
        drop(turn);
        let results = match &mut queued.replies {
            Some(replies) => replies.await,
            None => Default::default(),
        };
        queued.replies = None;
        Ok(results
            .into_iter()
            .map(|written| written.unwrap_or_else(|| Err(outcome_unknown(runtime_ended())))))
    }

    /// Waits for room in the queue. Keep the turn until the write has its place in line.
    #[inline]
    pub(super) async fn wait_to_write(&self, call: &Call) -> Result<Option<Turn<'_>>> {
        self.require_writable()?;
        match &self.shared.writes {
            writes if writes.has_room() => Ok(None),
            writes => Box::pin(writes.wait_for_room(call)).await.map(Some),
        }
    }

    #[inline]
    pub(super) fn require_writable(&self) -> Result<()> {
        self.require_mutable()?;
        if is_in_closure() && !self.scope.outside_transaction {
            let message = "a write through the handle inside a transaction's closure would not be part of \
                           it, and would be repeated with it: write through `tx`, or ask for this with \
                           `outside_transaction()`";
            return Err(Error::misuse(message));
        }
        Ok(())
    }

    #[inline]
    pub(super) fn require_mutable(&self) -> Result<()> {
        self.require_readable()?;
        if self.scope.read_only {
            return Err(Error::new(ErrorKind::ReadOnly, "this handle or transaction is read-only"));
        }
        Ok(())
    }

    #[inline]
    pub(super) fn prepare_write<T: Entity>(
        &self,
        key: &RawKey,
        draft: &Draft<'_, T>,
        condition: Condition,
    ) -> Result<Mutation> {
        let encoded = draft.encode(key, self.partition(), self.clock())?;
        Ok(Mutation::write(key, possible(key, condition)?, encoded.properties))
    }

    pub(super) fn prepare_delete(&self, key: &RawKey, condition: Condition) -> Result<Mutation> {
        key.require_usable(self.partition())?;
        Ok(Mutation::delete(key, possible(key, condition)?))
    }

    pub(super) fn prepare_transform<T: Entity>(
        &self,
        key: &RawKey,
        transforms: &[Transform<T>],
    ) -> Result<Mutation> {
        key.require_usable(self.partition())?;
        let transforms =
            transforms.iter().map(|it| it.to_pb(self.partition())).collect::<Result<_>>();
        let (properties, mask) = touch::<T>(key, self.partition(), self.clock())?;
        let patch = Patch {
            mask: Some(mask),
            transforms: transforms.map_err(|error| error.with_key(key))?,
        };
        Ok(Mutation {
            patch: Some(Box::new(patch)),
            ..Mutation::write(key, Condition::Present, properties)
        })
    }
}

/// No entity is at version zero or below, but the service would take zero to mean "absent".
#[inline]
fn possible(key: &RawKey, condition: Condition) -> Result<Condition> {
    if matches!(condition, Condition::At(Version(..=0))) {
        Err(condition.unmet().with_key(key))
    } else {
        Ok(condition)
    }
}

/// Writes that are in the queue. If their caller goes away, they are remembered until they end.
struct Queued<'a> {
    db: &'a Datastore,
    replies: Option<Replies<Written>>,
}

impl Drop for Queued<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(replies) = self.replies.take() {
            self.db.shared.dropped_writes.spawn(replies);
        }
    }
}
