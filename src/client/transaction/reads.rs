//! What a transaction's closure is given.

use std::ops::Deref;

use futures::future::BoxFuture;

use super::Writes;
use super::buffer::Pending;
use crate::client::Query;
use crate::error::Result;
use crate::model::description::Model;
use crate::model::stored::Revision;
use crate::model::{AsKey, Entity, Key, Kind, Record, Stored};
use crate::rpc::mutation::Condition;

/// One attempt at a transaction; see [`Datastore::transaction`](crate::Datastore::transaction).
///
/// Its reads see one state of the database. Its writes are those of [`Writes`], and are sent when
/// the closure returns `Ok`.
#[derive(Debug)]
pub struct Transaction(pub(super) Writes);

impl Deref for Transaction {
    type Target = Writes;

    fn deref(&self) -> &Writes {
        &self.0
    }
}

impl Transaction {
    /// The entity with this key, as this transaction's own writes have left it.
    pub async fn get<T: Entity>(&self, key: &Key<T>) -> Result<Option<Stored<T>>> {
        Ok(self.read("get", vec![key.clone()]).await?.pop().flatten())
    }

    /// The entities with these keys, in the same order, in one round trip.
    pub fn get_all<K: AsKey>(
        &self,
        keys: impl IntoIterator<Item = K>,
    ) -> BoxFuture<'_, Result<Vec<Option<Stored<K::Entity>>>>> {
        Box::pin(self.read("get_all", keys.into_iter().map(|key| key.as_key().clone()).collect()))
    }

    /// Reads the entity, edits it and saves it, or fails with [`NotFound`](crate::ErrorKind::NotFound).
    ///
    /// The result has its `updated` time at once. It gets its new [version](Stored::version) when
    /// the transaction commits, unless the entity is written again before that. Until then it has
    /// one that no conditional write accepts.
    pub async fn update<T: Entity>(
        &self,
        key: &Key<T>,
        edit: impl FnOnce(&mut T),
    ) -> Result<Stored<T>> {
        let mut stored =
            self.get(key).await?.ok_or_else(|| Condition::Present.unmet().with_key(&key.raw))?;
        edit(&mut stored);
        self.save_if_edited(&mut stored)?;
        Ok(stored)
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

    async fn read<T: Entity>(
        &self,
        operation: &'static str,
        keys: Vec<Key<T>>,
    ) -> Result<Vec<Option<Stored<T>>>> {
        let db = &self.db;
        let call = db.call(operation, T::KIND);
        let rows = async {
            keys.iter().try_for_each(|key| key.raw.require_usable(db.partition()))?;
            let mut pending = keys
                .iter()
                .map(|key| self.buffer.lock().pending(&key.raw))
                .collect::<Result<Vec<_>>>()?;
            for (key, pending) in keys.iter().zip(&mut pending) {
                match pending {
                    Some(Pending::Written(written, ..)) => {
                        db.complete_for(Model::of::<T>(), written, &call).await?
                    }
                    // So that an edit of it finds the catalog held.
                    _ if T::KIND.is_empty() && !db.options.read_only => {
                        db.listed_duties(key.kind()).await.map(drop)?
                    }
                    _ => {}
                }
            }
            let unwritten = keys.iter().zip(&pending).filter(|(_, pending)| pending.is_none());
            let unwritten: Vec<_> = unwritten.map(|(key, _)| key).collect();
            let mut found = db.look_up(&call, &unwritten, &db.options.view).await?;
            let row = |(key, pending): (&Key<T>, _)| match pending {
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
            keys.iter().zip(pending).map(row).collect()
        };
        call.end(rows.await)
    }
}
