//! What a transaction's closure is given.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use futures::future::BoxFuture;
use smallvec::SmallVec;

use super::Writes;
use super::buffer::Pending;
use super::scope::Scope;
use crate::client::Query;
use crate::client::read::by_key;
use crate::error::Result;
use crate::model::description::Model;
use crate::model::stored::Revision;
use crate::model::{AsKey, Entity, Key, Kind, Record, Stored};
use crate::wire::key::RawKey;

/// One attempt at a transaction; see [`Datastore::transaction`](crate::Datastore::transaction).
///
/// Its reads see one state of the database. Its writes are those of [`Writes`], and are sent when
/// the closure returns `Ok`.
pub struct Transaction {
    /// Those to its namespace.
    pub(super) writes: Arc<Writes>,
    pub(super) scope: Arc<Scope>,
}

impl fmt::Debug for Transaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Transaction").field(&self.writes).finish()
    }
}

impl Deref for Transaction {
    type Target = Writes;

    fn deref(&self) -> &Writes {
        &self.writes
    }
}

impl Transaction {
    /// The entity with this key, as this transaction's own writes have left it.
    ///
    /// It fails as [`Datastore::get`](crate::Datastore::get) does, and with
    /// [`Misuse`](crate::ErrorKind::Misuse) if this transaction has transformed the entity, or has
    /// ended.
    pub async fn get<T: Entity>(&self, key: &Key<T>) -> Result<Option<Stored<T>>> {
        let mut row = None;
        self.read("get", std::slice::from_ref(key), |found| row = found).await?;
        Ok(row)
    }

    /// The entities with these keys, in the same order, in one round trip.
    ///
    /// It fails as [`get`](Self::get) does.
    pub fn get_all<K: AsKey>(
        &self,
        keys: impl IntoIterator<Item = K>,
    ) -> BoxFuture<'_, Result<Vec<Option<Stored<K::Entity>>>>> {
        let keys: Vec<_> = keys.into_iter().map(|key| key.as_key().clone()).collect();
        Box::pin(async move {
            let mut rows = Vec::with_capacity(keys.len());
            self.read("get_all", &keys, |row| rows.push(row)).await?;
            Ok(rows)
        })
    }

    /// The entities that `rows` refer to, as in
    /// [`Datastore::get_referenced`](crate::Datastore::get_referenced).
    ///
    /// It fails as [`get`](Self::get) does.
    pub fn get_referenced<'a, R, U: Entity, I: IntoIterator<Item = &'a Key<U>>>(
        &'a self,
        rows: &'a [R],
        references: impl FnMut(&'a R) -> I,
    ) -> BoxFuture<'a, Result<HashMap<Key<U>, Stored<U>>>> {
        by_key(self.get_all(self.db.without_repeats(rows.iter().flat_map(references))))
    }

    /// A query in this transaction. It cannot see the transaction's writes, so running one on a
    /// kind that has been written is an error.
    pub fn query<T: Entity>(&self) -> Query<T> {
        self.db.query()
    }

    /// Like [`query`](Self::query), for [`Record`]s.
    pub fn records(&self, kind: &Kind) -> Query<Record> {
        self.db.records(kind)
    }

    /// A random number that is the same throughout this attempt.
    pub(crate) fn random(&self) -> u32 {
        *self.buffer.lock().random.get_or_insert_with(|| fastrand::u32(..))
    }

    /// The descendants of `root` as this transaction's writes leave them, given the stored ones.
    pub(in crate::client) fn as_written_below(
        &self,
        root: &RawKey,
        stored: Vec<Key<Record>>,
    ) -> BTreeSet<Key<Record>> {
        let mut keys = BTreeSet::from_iter(stored);
        for mutation in self.buffer.lock().entries.iter().map(|entry| &entry.mutation) {
            if mutation.key.is_below(root) {
                let key = Key::from_raw(mutation.key.clone());
                match mutation.properties {
                    Some(_) => keys.insert(key),
                    None => keys.remove(&key),
                };
            }
        }
        keys
    }

    /// Gives `take` the entity of each key, in order.
    async fn read<T: Entity>(
        &self,
        operation: &'static str,
        keys: &[Key<T>],
        mut take: impl FnMut(Option<Stored<T>>),
    ) -> Result<()> {
        let db = &self.db;
        let call = db.call(operation, T::KIND);
        let rows = async {
            keys.iter().try_for_each(|key| key.raw.require_usable(db.partition()))?;
            let mut pending = keys
                .iter()
                .map(|key| self.buffer.lock().pending(&key.raw))
                .collect::<Result<SmallVec<[_; 1]>>>()?;
            for (key, pending) in keys.iter().zip(&mut pending) {
                match pending {
                    Some(Pending::Written(written, ..)) => {
                        Box::pin(db.complete_for(Model::of::<T>(), written, &call)).await?
                    }
                    // So that an edit of it finds the catalog held.
                    _ if T::KIND.is_empty() && !db.options.read_only => {
                        Box::pin(db.listed_duties(key.kind())).await.map(drop)?
                    }
                    _ => {}
                }
            }
            let unwritten = keys.iter().zip(&pending).filter(|(_, pending)| pending.is_none());
            let unwritten: SmallVec<[_; 1]> = unwritten.map(|(key, _)| key).collect();
            let mut found = db.look_up(&call, &unwritten, &db.options.view).await?;
            let mut row = |key: &Key<T>, pending| match pending {
                Some(Pending::Written(written, version, receiver)) => {
                    let Some(entity) = written.properties.filter(|it| !db.is_expired::<T>(it))
                    else {
                        return Ok(None);
                    };
                    let revision = Revision { version, ..Revision::default() };
                    let mut stored =
                        Stored::decode(key.relative(), &entity, revision, db.partition())?;
                    stored.awaited = Some(receiver);
                    Ok(Some(stored))
                }
                Some(Pending::Deleted) => Ok(None),
                None => {
                    let found = found.next().transpose()?.flatten();
                    self.buffer
                        .lock()
                        .note_read(&key.raw, found.as_ref().map(|it| it.revision().version));
                    db.decode(key, found)
                }
            };
            keys.iter().zip(pending).try_for_each(|(key, pending)| row(key, pending).map(&mut take))
        };
        call.end(rows.await)
    }
}
