//! Writes that wait for a commit.

use std::fmt;
use std::sync::Arc;

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use super::buffer::{self, Buffer, BufferedWrite, InsertCondition};
use crate::client::Datastore;
use crate::error::Result;
use crate::model::description::Model;
use crate::model::save::draft::{Base, Draft};
use crate::model::stored::Revision;
use crate::model::{AsKey, ChildOf, Entity, Key, Root, Stored, Version, Writable};
use crate::rpc::call::{Call, Length};
use crate::rpc::commit::check_size;
use crate::rpc::mutation::{Condition, Mutation};
use crate::rpc::session::View;
use crate::wire::key::RawKey;
use crate::wire::partition::Partition;

/// Writes that are applied together or not at all.
///
/// They are checked and encoded at once, and sent at the commit, so most methods are not async. A
/// [`Transaction`](super::Transaction) derefs to this. On its own it takes one RPC, and logs a
/// warning if it is dropped with writes that were never committed.
///
/// ```
/// # use typed_datastore::{Datastore, Entity, key};
/// # #[derive(Entity)] struct Account { balance: i64 }
/// # #[tokio::main] async fn main() -> typed_datastore::Result<()> {
/// # let db = Datastore::in_memory();
/// let mut from = db.insert(&key!(Account, "a"), Account { balance: 10 }).await?;
/// from.balance -= 3;
///
/// let writes = db.writes();
/// writes.save(&from)?; // only if it is unchanged since
/// writes.insert(&key!(Account, "b"), Account { balance: 3 })?; // only if it is new
/// db.commit(writes).await?;
/// # Ok(()) }
/// ```
#[must_use = "nothing is stored until the writes are passed to `commit`"]
pub struct Writes {
    pub(in crate::client) db: Datastore,
    pub(super) buffer: Mutex<Buffer>,
}

/// The versions that a [`commit`](Datastore::commit) left.
#[derive(Debug, Clone, Default)]
pub struct Committed {
    partition: Arc<Partition>,
    versions: foldhash::HashMap<RawKey, Version>,
}

impl Committed {
    /// The new version of an entity that was written.
    pub fn version<T>(&self, key: &Key<T>) -> Option<Version> {
        key.raw.require_usable(&self.partition).ok()?;
        self.versions.get(&key.raw.local()).copied()
    }
}

impl Datastore {
    /// An empty set of writes, for [`commit`](Self::commit).
    pub fn writes(&self) -> Writes {
        Writes { db: self.clone(), buffer: Mutex::default() }
    }

    /// Applies all of `writes` or none, in one commit and with no locks held before it.
    ///
    /// If a version check or an insert fails, so does the commit, with that write's error, which
    /// names its [`key`](crate::Error::key) where a lookup afterwards can tell. The
    /// commit is [exactly once](Self::exactly_once) if either this handle or the one that made
    /// `writes` is, and the meters of both count it.
    pub async fn commit(&self, writes: Writes) -> Result<Committed> {
        let db = self.with(|options| {
            options.exactly_once |= writes.db.options.exactly_once;
            options.meters.add_all(&writes.db.options.meters);
        });
        let call = db.call("commit", "");
        let entries = writes.take_entries();
        let committed = async {
            db.check_direct_write()?;
            db.partition().require_same(writes.db.partition(), "this set of writes")?;
            if entries.iter().any(|entry| writes.must_wait_for(entry)) {
                return Box::pin(db.commit_in_place(&call, &writes, entries)).await;
            }
            db.commit_entries(&call, &writes, entries).await
        };
        call.end(committed.await)
    }

    /// For a commit that reads first, and must not lose its place on its keys meanwhile.
    async fn commit_in_place(
        &self,
        call: &Call,
        writes: &Writes,
        entries: Vec<BufferedWrite>,
    ) -> Result<Committed> {
        let keys = entries.iter().map(|entry| entry.mutation.key.clone()).collect();
        let size = entries.iter().map(|entry| entry.mutation.size()).sum();
        let step = Call { length: Length::Step, ..call.clone() };
        let writes = writes.db.with(|options| options.outlives_close = true).writes();
        let commit = async move |db: Self| db.commit_entries(&step, &writes, entries).await;
        self.run_procedure(call, keys, size, |db| Box::pin(commit(db))).await
    }

    /// Starts again if an entity that a transform had to read was written since.
    async fn commit_entries(
        &self,
        call: &Call,
        writes: &Writes,
        mut entries: Vec<BufferedWrite>,
    ) -> Result<Committed> {
        let has_transforms = entries.iter().any(|entry| !entry.transforms.is_empty());
        let unresolved = if has_transforms { entries.clone() } else { Vec::new() };
        let mut read = writes.resolve_transforms(&mut entries, call).await?;
        let mut retries = self.retries(call.deadline);
        loop {
            let error = match self.commit_mutations(call, writes.finish(entries, call).await?).await
            {
                Err(error) if !read.is_empty() => error,
                outcome => return outcome,
            };
            retries.after_lost_race(error.clone()).await?;
            entries = unresolved.clone();
            let read_again = writes.resolve_transforms(&mut entries, call).await?;
            if read_again == read {
                // So it was one of the caller's own conditions that failed.
                return Err(error);
            }
            read = read_again;
        }
    }

    async fn commit_mutations(&self, call: &Call, mutations: Vec<Mutation>) -> Result<Committed> {
        let written_key = |it: &Mutation| it.properties.is_some().then(|| it.key.clone());
        let keys: Vec<_> = mutations.iter().map(written_key).collect();
        let written = self.commit_atomic(call, mutations).await?;
        let versions = written.into_iter().map(|written| written.revision.version);
        let versions = keys.into_iter().zip(versions).filter_map(|(key, it)| Some((key?, it)));
        Ok(Committed { partition: self.partition().clone(), versions: versions.collect() })
    }
}

impl Writes {
    /// Adds a new entity, and returns its key at once so that other writes can use it.
    ///
    /// It fails as [`put`](Self::put) does, or if no ID can be allocated.
    pub async fn create<T: Root>(&self, value: T) -> Result<Key<T>> {
        self.create_below(None, value).await
    }

    /// Like [`create`](Self::create), below a parent. It fails as [`create`](Self::create) does.
    pub async fn create_child<P: Entity, T: ChildOf<P>>(
        &self,
        parent: &Key<P>,
        value: T,
    ) -> Result<Key<T>> {
        self.create_below(Some(&parent.raw), value).await
    }

    async fn create_below<T: Entity>(&self, parent: Option<&RawKey>, value: T) -> Result<Key<T>> {
        let key = self.new_key(parent).await?;
        self.add(self.db.prepare_write(&key.raw, &Draft::bare(&value), Condition::Absent)?, None)?;
        Ok(key)
    }

    pub(super) async fn new_key<T: Entity>(&self, parent: Option<&RawKey>) -> Result<Key<T>> {
        let call = self.db.call("allocate_ids", T::KIND);
        call.end(self.db.new_key(&call, parent).await)
    }

    /// Adds an entity whose key must be free.
    ///
    /// If the key is taken, the commit fails with
    /// [`AlreadyExists`](crate::ErrorKind::AlreadyExists). Otherwise it fails as [`put`](Self::put)
    /// does.
    pub fn insert<T: Entity>(&self, key: &Key<T>, value: T) -> Result<()> {
        let mutation = self.db.prepare_write(&key.raw, &Draft::bare(&value), Condition::Absent)?;
        let condition = Datastore::insert_condition::<T> as InsertCondition;
        self.add(mutation, T::SCHEMA.expires.map(|_| condition))
    }

    /// Stores `value`, whatever is there.
    ///
    /// It fails at once with [`InvalidValue`](crate::ErrorKind::InvalidValue) if the value cannot
    /// be stored, with [`WrongPartition`](crate::ErrorKind::WrongPartition) if a key belongs to
    /// another namespace, and with [`ReadOnly`](crate::ErrorKind::ReadOnly) in a read-only
    /// transaction.
    pub fn put<V: Writable>(&self, key: &Key<V::Entity>, value: &V) -> Result<()> {
        self.add(self.db.prepare_write(&key.raw, &value.draft(), Condition::None)?, None)
    }

    /// Stores `value` if the entity is at `version`.
    ///
    /// At another version the commit fails with [`Conflict`](crate::ErrorKind::Conflict). Otherwise
    /// it fails as [`put`](Self::put) does.
    pub fn put_if<V: Writable>(
        &self,
        key: &Key<V::Entity>,
        value: &V,
        version: Version,
    ) -> Result<()> {
        self.write_at(key, &value.draft(), version, None).map(drop)
    }

    /// Writes back an entity that was read, if it is unchanged since.
    ///
    /// One value can be saved again and again. It is a [`Conflict`](crate::ErrorKind::Conflict) to
    /// save one that was read or cloned before some other write to the entity in this commit.
    pub fn save<T: Entity>(&self, stored: &Stored<T>) -> Result<()> {
        let saved_as = Some(stored.saved_as.get());
        stored.saved_as.set(self.write_at(
            &stored.key,
            &stored.draft(),
            stored.version(),
            saved_as,
        )?);
        Ok(())
    }

    /// Like [`save`](Self::save), but it writes nothing if nothing was edited, and moves
    /// `stored` on to the state that it wrote.
    pub(super) fn save_if_edited<T: Entity>(
        &self,
        stored: &mut Stored<T>,
        base: Option<Base>,
    ) -> Result<()> {
        let db = &self.db;
        db.check_not_read_only()?;
        let key = &stored.key.raw;
        let Some(properties) = db.encode_edit(stored, base)? else {
            stored.unchanged();
            return Ok(());
        };
        let condition = self.buffer.lock().condition(key, stored.version(), None)?;
        let origin = db.origin_of(properties.clone());
        let mutation = Mutation::write(key, condition, properties);
        let mutation = mutation.by(Model::of::<T>(), Some(stored.origin.entity.clone())).in_place();
        let mut entry = self.add_entry(mutation, None)?;
        let saved_as = entry.last_write.version;
        let receiver = entry.last_write.receiver();
        drop(entry);
        stored.rewritten(origin, Revision::default());
        stored.saved_as.set(saved_as);
        stored.awaited = Some(receiver);
        Ok(())
    }

    /// Deletes the entity, if there is one.
    ///
    /// It fails at once with [`WrongPartition`](crate::ErrorKind::WrongPartition) if the key
    /// belongs to another namespace, and with [`ReadOnly`](crate::ErrorKind::ReadOnly) in a
    /// read-only transaction.
    pub fn delete<T: Entity>(&self, key: &Key<T>) -> Result<()> {
        self.add(self.db.prepare_delete::<T>(&key.raw, Condition::None)?, None)
    }

    /// Deletes the entity if it is at `version`.
    ///
    /// At another version the commit fails with [`Conflict`](crate::ErrorKind::Conflict). Otherwise
    /// it fails as [`delete`](Self::delete) does.
    pub fn delete_if<T: Entity>(&self, key: &Key<T>, version: Version) -> Result<()> {
        let condition = self.buffer.lock().condition(&key.raw, version, None)?;
        self.add(self.db.prepare_delete::<T>(&key.raw, condition)?, None)
    }

    /// [`put`](Self::put) for each. It returns the first error.
    pub fn put_all<K: AsKey<Entity = V::Entity>, V: Writable>(
        &self,
        entities: impl IntoIterator<Item = (K, V)>,
    ) -> Result<()> {
        entities.into_iter().try_for_each(|(key, value)| self.put(key.as_key(), &value))
    }

    /// [`delete`](Self::delete) for each. It returns the first error.
    pub fn delete_all(&self, keys: impl IntoIterator<Item = impl AsKey>) -> Result<()> {
        keys.into_iter().try_for_each(|key| self.delete(key.as_key()))
    }

    /// Returns the version that stands for the write until the commit.
    fn write_at<T: Entity>(
        &self,
        key: &Key<T>,
        draft: &Draft<'_, T>,
        version: Version,
        saved_as: Option<Version>,
    ) -> Result<Version> {
        let condition = self.buffer.lock().condition(&key.raw, version, saved_as)?;
        let mutation = self.db.prepare_write(&key.raw, draft, condition)?;
        // A value that is put may have been read from another entity, or at another version.
        let mutation = if saved_as.is_some() { mutation.in_place() } else { mutation };
        Ok(self.add_entry(mutation, None)?.last_write.version)
    }

    pub(super) fn add(
        &self,
        mutation: Mutation,
        insert_condition: Option<InsertCondition>,
    ) -> Result<()> {
        self.add_entry(mutation, insert_condition).map(drop)
    }

    pub(super) fn add_entry(
        &self,
        mutation: Mutation,
        insert_condition: Option<InsertCondition>,
    ) -> Result<MappedMutexGuard<'_, BufferedWrite>> {
        self.db.check_not_read_only()?;
        if let View::Transaction(session) = &self.db.options.view {
            session.note_write(self.db.partition(), mutation.key.last().kind)?;
        }
        MutexGuard::try_map_or_err(self.buffer.lock(), |buffer| {
            buffer.add(mutation, insert_condition)
        })
        .map_err(|(_, error)| error)
    }

    pub(super) fn take_entries(&self) -> Vec<BufferedWrite> {
        self.buffer.lock().take_entries()
    }

    /// The mutations for `entries`, in which inserts replace the entities that have expired.
    pub(super) async fn finish(
        &self,
        mut entries: Vec<BufferedWrite>,
        call: &Call,
    ) -> Result<Vec<Mutation>> {
        let mut inserts: Vec<_> =
            entries.iter_mut().filter(|it| it.insert_condition.is_some()).collect();
        if !inserts.is_empty() {
            let keys: Vec<_> = inserts.iter().map(|entry| entry.mutation.key.clone()).collect();
            let found = Box::pin(self.db.look_up(call, &keys, &self.db.options.view)).await?;
            for (entry, found) in inserts.iter_mut().zip(found) {
                if let Some(insert_condition) = entry.insert_condition {
                    entry.mutation.condition = insert_condition(&self.db, found?.as_ref());
                }
            }
        }
        let mutations = buffer::into_mutations(entries);
        check_size(&mutations).map(|()| mutations)
    }
}

impl Drop for Writes {
    fn drop(&mut self) {
        // A transaction that does not commit has told its caller why.
        let is_transaction = matches!(self.db.options.view, View::Transaction(_));
        let entries = &self.buffer.get_mut().entries;
        if let Some(first) = entries.first().filter(|_| !is_transaction) {
            tracing::warn!(
                entities = entries.len(),
                kind = first.mutation.key.last().kind,
                "a `Writes` was dropped without `commit`, so none of its writes was stored"
            );
        }
    }
}

impl fmt::Debug for Writes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Writes")
            .field("entities", &self.buffer.lock().entries.len())
            .finish_non_exhaustive()
    }
}
