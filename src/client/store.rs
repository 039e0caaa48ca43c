//! The calls that a handle and a transaction have in common.

use futures::future::BoxFuture;

use super::{Datastore, Query, Transaction, Writes};
use crate::error::Result;
use crate::model::{AsKey, Entity, Key, Root, Stored, Writable};

/// A [`Datastore`] or a [`Transaction`], so that a function can be written once for both.
///
/// On a handle each write is stored when it returns. In a transaction it waits for the commit, and
/// so does the version of what it returns. Every future is `Send`.
///
/// ```
/// use typed_datastore::{Datastore, Entity, Key, Result, Store};
///
/// #[derive(Entity)]
/// struct User {
///     name: String,
/// }
///
/// async fn rename(store: &impl Store, key: &Key<User>, name: &str) -> Result<()> {
///     store.update(key, |user| user.name = name.to_owned()).await?;
///     Ok(())
/// }
///
/// # #[tokio::main] async fn main() -> Result<()> {
/// # let db = Datastore::in_memory();
/// let user = db.create(User { name: "Ada".into() }).await?;
/// rename(&db, user.key(), "Grace").await?;
/// db.transaction(async |tx| rename(tx, user.key(), "Edsger").await).await?;
/// # Ok(()) }
/// ```
pub trait Store: Sync {
    /// The entity with this key, if there is one. It fails as [`Datastore::get`] does.
    fn get<'a, T: Entity>(&'a self, key: &'a Key<T>) -> BoxFuture<'a, Result<Option<Stored<T>>>>;

    /// The entities with these keys, in the same order. It fails as [`Datastore::get_all`] does.
    fn get_all<'a, K: AsKey + Send + Sync + 'a>(
        &'a self,
        keys: impl IntoIterator<Item = K>,
    ) -> BoxFuture<'a, Result<Vec<Option<Stored<K::Entity>>>>>;

    /// Stores `value` under a new, scattered ID.
    ///
    /// It fails as [`Datastore::create`] does, or in a transaction as [`Writes::create`].
    fn create<T: Root>(&self, value: T) -> BoxFuture<'_, Result<Stored<T>>>;

    /// Stores `value` under a key that must be free, or fails with
    /// [`AlreadyExists`](crate::ErrorKind::AlreadyExists). A transaction reads the key to know that.
    fn insert<'a, T: Entity>(
        &'a self,
        key: &'a Key<T>,
        value: T,
    ) -> BoxFuture<'a, Result<Stored<T>>>;

    /// Stores `value`, whatever was there.
    ///
    /// It fails as [`Datastore::put`] does, or in a transaction as [`Writes::put`].
    fn put<'a, V: Writable + Sync>(
        &'a self,
        key: &'a Key<V::Entity>,
        value: &'a V,
    ) -> BoxFuture<'a, Result<()>>;

    /// Reads the entity, edits it and saves it, or fails with
    /// [`NotFound`](crate::ErrorKind::NotFound). `edit` may run more than once.
    fn update<'a, T: Entity>(
        &'a self,
        key: &'a Key<T>,
        edit: impl FnMut(&mut T) + Send + 'a,
    ) -> BoxFuture<'a, Result<Stored<T>>>;

    /// Deletes the entity, if there is one.
    ///
    /// It fails as [`Datastore::delete`] does, or in a transaction as [`Writes::delete`].
    fn delete<'a, T: Entity>(&'a self, key: &'a Key<T>) -> BoxFuture<'a, Result<()>>;

    /// A query for all entities of a model. A transaction refuses to run one on a kind that it has
    /// written.
    fn query<T: Entity>(&self) -> Query<T>;
}

impl Store for Datastore {
    fn get<'a, T: Entity>(&'a self, key: &'a Key<T>) -> BoxFuture<'a, Result<Option<Stored<T>>>> {
        Box::pin(Self::get(self, key))
    }

    fn get_all<'a, K: AsKey + Send + Sync + 'a>(
        &'a self,
        keys: impl IntoIterator<Item = K>,
    ) -> BoxFuture<'a, Result<Vec<Option<Stored<K::Entity>>>>> {
        Self::get_all(self, keys)
    }

    fn create<T: Root>(&self, value: T) -> BoxFuture<'_, Result<Stored<T>>> {
        Box::pin(Self::create(self, value))
    }

    fn insert<'a, T: Entity>(
        &'a self,
        key: &'a Key<T>,
        value: T,
    ) -> BoxFuture<'a, Result<Stored<T>>> {
        Box::pin(Self::insert(self, key, value))
    }

    fn put<'a, V: Writable + Sync>(
        &'a self,
        key: &'a Key<V::Entity>,
        value: &'a V,
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move { Self::put(self, key, value).await.map(drop) })
    }

    fn update<'a, T: Entity>(
        &'a self,
        key: &'a Key<T>,
        edit: impl FnMut(&mut T) + Send + 'a,
    ) -> BoxFuture<'a, Result<Stored<T>>> {
        Box::pin(Self::update(self, key, edit))
    }

    fn delete<'a, T: Entity>(&'a self, key: &'a Key<T>) -> BoxFuture<'a, Result<()>> {
        Box::pin(Self::delete(self, key))
    }

    fn query<T: Entity>(&self) -> Query<T> {
        Self::query(self)
    }
}

impl Store for Transaction {
    fn get<'a, T: Entity>(&'a self, key: &'a Key<T>) -> BoxFuture<'a, Result<Option<Stored<T>>>> {
        Box::pin(Self::get(self, key))
    }

    fn get_all<'a, K: AsKey + Send + Sync + 'a>(
        &'a self,
        keys: impl IntoIterator<Item = K>,
    ) -> BoxFuture<'a, Result<Vec<Option<Stored<K::Entity>>>>> {
        Self::get_all(self, keys)
    }

    fn create<T: Root>(&self, value: T) -> BoxFuture<'_, Result<Stored<T>>> {
        Box::pin(self.create_stored(value))
    }

    fn insert<'a, T: Entity>(
        &'a self,
        key: &'a Key<T>,
        value: T,
    ) -> BoxFuture<'a, Result<Stored<T>>> {
        Box::pin(self.insert_stored(key, value))
    }

    fn put<'a, V: Writable + Sync>(
        &'a self,
        key: &'a Key<V::Entity>,
        value: &'a V,
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move { Writes::put(self, key, value) })
    }

    fn update<'a, T: Entity>(
        &'a self,
        key: &'a Key<T>,
        edit: impl FnMut(&mut T) + Send + 'a,
    ) -> BoxFuture<'a, Result<Stored<T>>> {
        Box::pin(Self::update(self, key, edit))
    }

    fn delete<'a, T: Entity>(&'a self, key: &'a Key<T>) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move { Writes::delete(self, key) })
    }

    fn query<T: Entity>(&self) -> Query<T> {
        Self::query(self)
    }
}

// A method of a trait comes before one that is reached through `Deref`. Without these, to import
// `Store` would change what `tx.put(..)` means.
impl Transaction {
    /// See [`Writes::create`].
    pub async fn create<T: Root>(&self, value: T) -> Result<Key<T>> {
        Writes::create(self, value).await
    }

    /// See [`Writes::insert`].
    pub fn insert<T: Entity>(&self, key: &Key<T>, value: T) -> Result<()> {
        Writes::insert(self, key, value)
    }

    /// See [`Writes::put`].
    pub fn put<V: Writable>(&self, key: &Key<V::Entity>, value: &V) -> Result<()> {
        Writes::put(self, key, value)
    }

    /// See [`Writes::delete`].
    pub fn delete<T: Entity>(&self, key: &Key<T>) -> Result<()> {
        Writes::delete(self, key)
    }
}
