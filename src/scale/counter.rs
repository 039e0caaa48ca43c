//! The simplest sharded value.

use futures::future::BoxFuture;

use super::piece::{self, ValueAddress};
use super::sharded::{self, Merge, Sharded};
use crate::client::{Datastore, Transaction};
use crate::error::{Error, Result};
use crate::model::{Entity, ValueError};

const DEFAULT_SHARDS: usize = 16;
const OVERFLOW: &str = "the count does not fit in an `i64`";

#[derive(crate::Entity, Default)]
#[datastore(kind = "TypedDatastoreCounter")]
struct Count {
    count: i64,
}

impl Merge for Count {
    fn merge(&mut self, other: &Self) -> Result<(), ValueError> {
        self.count =
            self.count.checked_add(other.count).ok_or_else(|| ValueError::custom(OVERFLOW))?;
        Ok(())
    }
}

/// A number that many callers can add to at once. It starts at zero.
///
/// Making one is cheap and sends nothing, so a request can make its own.
///
/// ```
/// # #[tokio::main] async fn main() -> typed_datastore::Result<()> {
/// # let db = typed_datastore::Datastore::in_memory();
/// let views = db.counter("page-views")?;
/// views.add(3).await?;
/// views.add(-1).await?;
/// assert_eq!(views.total().await?, 2);
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct Counter(Sharded<Count>);

impl Datastore {
    /// The [`Counter`] with this name, which may be any text but the empty one. It has 16 shards.
    ///
    /// An empty name is [`InvalidName`](crate::ErrorKind::InvalidName).
    pub fn counter(&self, name: &str) -> Result<Counter> {
        self.sharded(name, DEFAULT_SHARDS).map(Counter)
    }

    /// The totals of the counters with these names, in the same order and from one snapshot.
    ///
    /// It fails as [`Counter::total`] does, and with [`InvalidName`](crate::ErrorKind::InvalidName)
    /// for an empty name.
    pub fn counter_totals(
        &self,
        names: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> BoxFuture<'_, Result<Vec<i64>>> {
        let addresses: Result<Vec<_>> =
            names.into_iter().map(|name| ValueAddress::of::<Count>(name.as_ref())).collect();
        Box::pin(self.traced("sharded.get_all", Count::KIND, async move {
            sharded::read_shards(self, &addresses?, 1).await?.into_iter().map(sum).collect()
        }))
    }
}

impl Counter {
    /// The same counter, with its adds spread over this many shards, from 1 to 256.
    ///
    /// The number can differ between processes, and change at any time.
    ///
    /// A number out of that range is [`Config`](crate::ErrorKind::Config).
    pub fn with_shards(mut self, shards: usize) -> Result<Self> {
        self.0.shards = piece::width(shards, "shards")?;
        Ok(self)
    }

    /// Adds `amount`, which may be negative, exactly once, as [`Sharded::add`] does.
    ///
    /// It fails with [`InvalidValue`](crate::ErrorKind::InvalidValue) if its shard would overflow.
    pub async fn add(&self, amount: i64) -> Result<()> {
        self.0.add(Count { count: amount }).await
    }

    /// [`add`](Self::add) in a transaction, as [`Sharded::add_in`] does. It fails as that does.
    pub async fn add_in(&self, tx: &Transaction, amount: i64) -> Result<()> {
        self.0.add_in(tx, Count { count: amount }).await
    }

    /// The sum of all shards, from one snapshot.
    ///
    /// It fails with [`InvalidValue`](crate::ErrorKind::InvalidValue) if that overflows an `i64`.
    pub async fn total(&self) -> Result<i64> {
        let Sharded { db, address, shards, .. } = &self.0;
        let total = async {
            sum(sharded::read_shards(db, &[*address], *shards).await?.into_iter().flatten())
        };
        db.traced("sharded.get", Count::KIND, total).await
    }

    /// Sets it back to zero. An add that races with this is either kept or cleared whole.
    ///
    /// It fails as [`Sharded::reset`] does.
    pub async fn reset(&self) -> Result<()> {
        self.0.reset().await
    }
}

/// Adds in `i128`, since a partial sum can overflow where the total fits.
fn sum(shards: impl IntoIterator<Item = Count>) -> Result<i64> {
    let total: i128 = shards.into_iter().map(|shard| i128::from(shard.count)).sum();
    total.try_into().map_err(|_| Error::invalid_value(OVERFLOW))
}
