//! One value in several pieces, for writes at a rate that one entity cannot take.

use std::fmt;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::time::Instant;

use super::combine;
use super::piece::{self, IgnoredValue, Piece, PieceKind, ValueAddress};
use crate::client::{Datastore, Transaction, Writes};
use crate::error::{ErrorKind, Result};
use crate::model::{Key, Record, Root, Stored, ValueError};

const RESETS_WITHOUT_LOCK: usize = 6;

/// A model whose values can be folded into one, as a [`Sharded`] value needs.
///
/// The order and grouping of merges must not matter, and merging the default must change nothing.
pub trait Merge: Root + Default {
    /// Folds `other` into `self`. After an error, `self` is thrown away.
    fn merge(&mut self, other: &Self) -> Result<(), ValueError>;
}

enum Shards {}

impl PieceKind for Shards {
    const KIND: &'static str = piece::SHARD_KIND;
}

type Shard<T> = Piece<Shards, T>;

/// A value that is stored in several shards, so that it can be changed that many times as often.
///
/// Each [`add`](Self::add) goes to one shard, and [`get`](Self::get) merges them all. The number of
/// shards can differ between processes, and change at any time.
///
/// ```
/// use std::collections::BTreeSet;
/// use typed_datastore::scale::Merge;
/// use typed_datastore::{Datastore, Entity, ValueError};
///
/// #[derive(Entity, Default)]
/// struct Votes {
///     voters: BTreeSet<String>,
/// }
///
/// impl Merge for Votes {
///     fn merge(&mut self, other: &Self) -> Result<(), ValueError> {
///         self.voters.extend(other.voters.iter().cloned());
///         Ok(())
///     }
/// }
///
/// # #[tokio::main] async fn main() -> typed_datastore::Result<()> {
/// # let db = Datastore::in_memory();
/// let votes = db.sharded::<Votes>("best-pizza", 8)?;
/// for voter in ["ada", "bo", "ada"] {
///     votes.add(Votes { voters: [voter.to_owned()].into() }).await?;
/// }
/// assert_eq!(votes.get().await?.voters.len(), 2);
/// # Ok(()) }
/// ```
pub struct Sharded<T> {
    pub(super) db: Datastore,
    pub(super) address: ValueAddress,
    pub(super) shards: u16,
    model: PhantomData<fn() -> T>,
}

impl Datastore {
    /// The [`Sharded`] `T` with this name, which may be any text but the empty one.
    ///
    /// It fails unless there are from 1 to 256 shards, and for a model with `expires`.
    pub fn sharded<T: Merge>(&self, name: &str, shards: usize) -> Result<Sharded<T>> {
        let address = ValueAddress::of::<T>(name)?;
        let shards = piece::width(shards, "shards")?;
        Ok(Sharded { db: self.clone(), address, shards, model: PhantomData })
    }
}

impl<T: Merge> Sharded<T> {
    /// Merges `change` into the value, and returns once that is stored.
    ///
    /// Concurrent adds of one client share a write. Each is applied exactly once, also when a reply
    /// is lost, so [`OutcomeUnknown`](ErrorKind::OutcomeUnknown) takes an outage that outlasts the
    /// call. A change that [`Merge::merge`] refuses, or panics on, is
    /// [`InvalidValue`](ErrorKind::InvalidValue).
    pub async fn add(&self, change: T) -> Result<()> {
        self.db.traced("sharded.add", T::KIND, combine::add(self, change)).await
    }

    /// [`add`](Self::add) in a transaction. It takes no lock, but the transaction runs again if
    /// another writes the same shard first.
    ///
    /// A change that [`Merge::merge`] refuses is [`InvalidValue`](ErrorKind::InvalidValue).
    pub async fn add_in(&self, tx: &Transaction, change: T) -> Result<()> {
        tx.require_partition_of(&self.db, "this sharded value")?;
        self.stage(tx, |key| async move { tx.get_unlocked(&key).await }, &[&change]).await
    }

    /// The merge of all shards, from one snapshot. It is the default if nothing was added.
    ///
    /// It fails as [`Datastore::get`] does, and with [`InvalidValue`](ErrorKind::InvalidValue) if
    /// the shards cannot be merged.
    pub async fn get(&self) -> Result<T> {
        let get = async {
            let shards = read_shards::<T>(&self.db, &[self.address], self.shards).await?;
            self.merged(T::default(), shards.iter().flatten())
        };
        self.db.traced("sharded.get", T::KIND, get).await
    }

    /// Sets the value back to the default. An add that races with it is either kept or cleared whole.
    ///
    /// It fails as [`Datastore::transaction`] does.
    pub async fn reset(&self) -> Result<()> {
        let db = self.db.exactly_once();
        let key = |index| self.address.key::<Shard<IgnoredValue>>(index);
        let runs = AtomicUsize::new(0);
        let reset = db.transaction(async |tx| {
            // Only a lock gets it past a steady stream of adds.
            let first = if runs.fetch_add(1, Relaxed) < RESETS_WITHOUT_LOCK {
                tx.get_unlocked(&key(0)).await?
            } else {
                tx.get(&key(0)).await?
            };
            let Some(first) = first else { return Ok(()) };
            // The first shard stays, since writers rely on the width never shrinking.
            tx.put_if(&self.key(0), &Shard::new(first.width, T::default()), first.version())?;
            tx.delete_all((1..first.width).map(key))
        });
        self.db.traced("sharded.reset", T::KIND, reset).await
    }

    /// Adds `changes` through `db` in one commit, and tries other shards while others get there first.
    pub(super) async fn store(
        &self,
        db: &Datastore,
        changes: &[&T],
        deadline: Instant,
    ) -> Result<()> {
        let mut retries = db.retries(deadline);
        loop {
            let writes = db.writes();
            self.stage(&writes, |key| async move { db.get(&key).await }, changes).await?;
            match db.exactly_once().commit(writes).await {
                Ok(_) => return Ok(()),
                Err(error) => {
                    retries.after_lost_race(error).await.map_err(|error| match error.kind() {
                        ErrorKind::Contention => error.context("use more shards"),
                        _ => error,
                    })?
                }
            }
        }
    }

    /// Merges `changes` into a random shard. Readers learn how many shards there are from the width
    /// in shard 0, so that is raised before a new shard is added beyond it.
    async fn stage<F>(
        &self,
        writes: &Writes,
        get: impl Fn(Key<Shard<T>>) -> F,
        changes: &[&T],
    ) -> Result<()>
    where
        F: Future<Output = Result<Option<Stored<Shard<T>>>>>,
    {
        let index = fastrand::u16(..self.shards);
        if let Some(mut shard) = get(self.key(index)).await? {
            let value = &mut shard.value.value;
            *value = self.merged(std::mem::take(value), changes.iter().copied())?;
            return writes.save(&shard);
        }
        let value = self.merged(T::default(), changes.iter().copied())?;
        let mut width = self.shards;
        if index > 0 {
            match get(self.key(0)).await? {
                Some(first) if first.width >= width => width = first.width,
                Some(mut first) => {
                    first.width = width;
                    writes.save(&first)?;
                }
                None => writes.insert(&self.key(0), Shard::new(width, T::default()))?,
            }
        }
        writes.insert(&self.key(index), Shard::new(width, value))
    }

    fn merged<'a>(&self, mut value: T, others: impl IntoIterator<Item = &'a T>) -> Result<T> {
        match others.into_iter().try_for_each(|other| value.merge(other)) {
            Ok(()) => Ok(value),
            Err(error) => Err(error.into_error(ErrorKind::InvalidValue, &self.key(0).raw)),
        }
    }

    pub(super) fn first_key(&self) -> Key<Record> {
        self.key(0).untyped()
    }

    fn key(&self, index: u16) -> Key<Shard<T>> {
        self.address.key(index)
    }
}

/// The shards of each value, from one snapshot. It takes a second lookup for those beyond `guess`.
pub(super) async fn read_shards<T: Merge>(
    db: &Datastore,
    addresses: &[ValueAddress],
    guess: u16,
) -> Result<Vec<Vec<T>>> {
    db.read_only_transaction(async |tx| {
        let mut values: Vec<Vec<T>> = addresses.iter().map(|_| Vec::new()).collect();
        let mut wanted: Vec<_> =
            (0..addresses.len()).flat_map(|at| (0..guess).map(move |index| (at, index))).collect();
        while !wanted.is_empty() {
            let keys: Vec<Key<Shard<T>>> =
                wanted.iter().map(|&(at, index)| addresses[at].key(index)).collect();
            let found = tx.get_all(keys).await?;
            for ((at, index), shard) in std::mem::take(&mut wanted).into_iter().zip(found) {
                let Some(shard) = shard.map(Stored::into_inner) else { continue };
                if index == 0 {
                    wanted.extend((guess..shard.width).map(|index| (at, index)));
                }
                values[at].push(shard.value);
            }
        }
        Ok(values)
    })
    .await
}

impl<T> Clone for Sharded<T> {
    fn clone(&self) -> Self {
        Self { db: self.db.clone(), ..*self }
    }
}

impl<T> fmt::Debug for Sharded<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sharded").field("shards", &self.shards).finish_non_exhaustive()
    }
}
