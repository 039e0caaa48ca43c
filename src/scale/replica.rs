//! One value in several copies, for reads at a rate that one entity cannot serve.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::piece::{self, IgnoredValue, Piece, PieceKind, ValueAddress};
use crate::client::{Datastore, Transaction};
use crate::error::{Error, ErrorKind, Result};
use crate::model::{Key, Root, Stored};

enum Replicas {}

impl PieceKind for Replicas {
    const KIND: &'static str = piece::REPLICA_KIND;
}

type Replica<T> = Piece<Replicas, T>;

/// A value that is stored in several copies, so that it can be read that many times as often.
///
/// A write changes all copies in one transaction, so no read is ever stale. The number of copies
/// can differ between processes: each write leaves as many as its own handle asks for.
///
/// ```
/// use typed_datastore::{Datastore, Entity};
///
/// #[derive(Entity, Clone)]
/// struct Settings {
///     banner: String,
/// }
///
/// # #[tokio::main] async fn main() -> typed_datastore::Result<()> {
/// # let db = Datastore::in_memory();
/// let settings = db.replicated::<Settings>("site", 8)?;
/// settings.put(&Settings { banner: "Welcome".into() }).await?;
/// settings.update(|settings| settings.banner.push('!')).await?;
/// assert_eq!(settings.get().await?.unwrap().banner, "Welcome!");
/// # Ok(()) }
/// ```
pub struct Replicated<T> {
    db: Datastore,
    address: ValueAddress,
    copies: u16,
    /// How many copies there were at the last read, to choose among at the next.
    seen: Arc<AtomicU16>,
    model: PhantomData<fn() -> T>,
}

impl Datastore {
    /// The [`Replicated`] `T` with this name, which may be any text but the empty one.
    ///
    /// It fails unless there are from 1 to 256 copies, and for a model with `expires`.
    pub fn replicated<T: Root + Clone>(&self, name: &str, copies: usize) -> Result<Replicated<T>> {
        let address = ValueAddress::of::<T>(name)?;
        let copies = piece::width(copies, "copies")?;
        let seen = Arc::new(copies.into());
        Ok(Replicated { db: self.clone(), address, copies, seen, model: PhantomData })
    }
}

impl<T: Root + Clone> Replicated<T> {
    /// The value, from one copy chosen at random. It fails as [`Datastore::get`] does.
    pub async fn get(&self) -> Result<Option<T>> {
        let start = Instant::now();
        let get = |key| async move { self.db.with_time_left(start).get(&key).await };
        let read = self.read(fastrand::u32(..), get);
        self.db.traced("replica.get", T::KIND, read).await
    }

    /// Replaces the value, undeclared properties included.
    ///
    /// It fails as [`Datastore::put`] does, and then changes all copies or none.
    pub async fn put(&self, value: &T) -> Result<()> {
        let put = self.db.transaction(async |tx| self.put_in(tx, value).await);
        self.db.traced("replica.put", T::KIND, put).await
    }

    /// Edits the value and returns it, or fails with [`NotFound`](ErrorKind::NotFound).
    ///
    /// Properties that `T` does not declare are kept. On contention `edit` runs again. Even an edit
    /// that changes nothing brings the number of copies to this handle's.
    pub async fn update(&self, edit: impl FnMut(&mut T)) -> Result<T> {
        let edit = Mutex::new(edit);
        let update = self.db.transaction(async |tx| {
            let first = tx.get_unlocked(&self.key(0)).await?;
            self.edit(tx, first, |value| edit.lock()(value)).await
        });
        self.db.traced("replica.update", T::KIND, update).await
    }

    /// Deletes every copy.
    ///
    /// It fails as [`Datastore::delete`] does, and then deletes all copies or none.
    pub async fn delete(&self) -> Result<()> {
        let delete = self.db.transaction(async |tx| self.delete_in(tx).await);
        self.db.traced("replica.delete", T::KIND, delete).await
    }

    /// [`get`](Self::get) in a transaction, which then commits only if the value is unchanged.
    /// All its reads go to one copy, so that it locks no more than that.
    ///
    /// It fails as the call outside a transaction does.
    pub async fn get_in(&self, tx: &Transaction) -> Result<Option<T>> {
        self.require_same_partition(tx)?;
        self.read(tx.random(), |key| async move { tx.get(&key).await }).await
    }

    /// Stores the value without reading it. If there is one, the commit fails with `AlreadyExists`.
    pub(crate) fn insert_in(&self, tx: &Transaction, value: &T) -> Result<()> {
        let copy = || Replica::new(self.copies, value.clone());
        (0..self.copies).try_for_each(|index| tx.insert(&self.key(index), copy()))
    }

    /// [`put`](Self::put) in a transaction. It fails as the call outside a transaction does.
    pub async fn put_in(&self, tx: &Transaction, value: &T) -> Result<()> {
        self.require_same_partition(tx)?;
        let old = tx.get_unlocked(&self.first_key()).await?;
        let new = Replica::new(self.copies, value.clone());
        match &old {
            Some(old) => tx.put_if(&self.key(0), &new, old.version())?,
            None => tx.insert(&self.key(0), new)?,
        }
        self.copy_first(tx, old.map_or(0, |old| old.width)).await.map(drop)
    }

    /// [`update`](Self::update) in a transaction. It reads the value as [`Transaction::update`]
    /// does, so two at once make one of them run again.
    ///
    /// It fails as the call outside a transaction does.
    pub async fn update_in(&self, tx: &Transaction, edit: impl FnOnce(&mut T)) -> Result<T> {
        self.require_same_partition(tx)?;
        self.edit(tx, tx.get(&self.key(0)).await?, edit).await
    }

    /// [`delete`](Self::delete) in a transaction. It fails as the call outside a transaction does.
    pub async fn delete_in(&self, tx: &Transaction) -> Result<()> {
        self.require_same_partition(tx)?;
        let first = match tx.get_unlocked(&self.first_key()).await? {
            // With nothing to write there is no version to check, so a lock must keep it absent.
            None => tx.get(&self.first_key()).await?,
            found => found,
        };
        let Some(first) = first else { return Ok(()) };
        tx.delete_if(&self.key(0), first.version())?;
        tx.delete_all((1..first.width).map(|index| self.key(index)))
    }

    async fn edit(
        &self,
        tx: &Transaction,
        first: Option<Stored<Replica<T>>>,
        edit: impl FnOnce(&mut T),
    ) -> Result<T> {
        let mut first = first.ok_or_else(not_found)?;
        let width = std::mem::replace(&mut first.width, self.copies);
        edit(&mut first.value.value);
        tx.put_if(&self.key(0), &first, first.version())?;
        self.copy_first(tx, width).await
    }

    async fn read<F>(&self, random: u32, get: impl Fn(Key<Replica<T>>) -> F) -> Result<Option<T>>
    where
        F: Future<Output = Result<Option<Stored<Replica<T>>>>>,
    {
        let index = (random % u32::from(self.seen.load(Relaxed).max(1))) as u16;
        let found = match get(self.key(index)).await? {
            None if index > 0 => get(self.key(0)).await?,
            found => found,
        };
        let found = found.map(Stored::into_inner);
        self.seen.store(found.as_ref().map_or(1, |copy| copy.width), Relaxed);
        Ok(found.map(|copy| copy.value))
    }

    /// Makes every copy like the first, which has just been written. `width` copies were stored
    /// before, and any extra ones are deleted.
    async fn copy_first(&self, tx: &Transaction, width: u16) -> Result<T> {
        // Read back from the transaction's buffer, so that all copies get the same time stamps.
        let first = tx.get(&self.key(0)).await?.ok_or_else(not_found)?;
        tx.put_all((1..self.copies).map(|index| (self.key(index), &first)))?;
        tx.delete_all((self.copies..width).map(|index| self.key(index)))?;
        Ok(first.into_inner().value)
    }

    /// To learn how many copies are stored. The value is not decoded, so a bad one can be replaced.
    fn first_key(&self) -> Key<Replica<IgnoredValue>> {
        self.address.key(0)
    }

    fn key(&self, index: u16) -> Key<Replica<T>> {
        self.address.key(index)
    }

    fn require_same_partition(&self, tx: &Transaction) -> Result<()> {
        tx.require_partition_of(&self.db, "this replicated value")
    }
}

fn not_found() -> Error {
    Error::new(ErrorKind::NotFound, "the replicated value does not exist")
}

impl<T> Clone for Replicated<T> {
    fn clone(&self) -> Self {
        Self { db: self.db.clone(), seen: self.seen.clone(), ..*self }
    }
}

impl<T> fmt::Debug for Replicated<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Replicated").field("copies", &self.copies).finish_non_exhaustive()
    }
}
