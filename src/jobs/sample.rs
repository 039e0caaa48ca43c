//! Picks keys from all over a kind.

use std::collections::BinaryHeap;

use super::split::scattered_keys;
use crate::client::Datastore;
use crate::error::Result;
use crate::model::{Key, Kind, Record};

impl Datastore {
    /// The keys of up to `most` entities from all over a kind, in order. A kind with no more than
    /// that gives all its keys, and the same data gives the same sample.
    ///
    /// They are those that the service has marked at random, which is about one in 128. Where that
    /// is too few, it reads every key of the kind, and picks by a hash.
    ///
    /// ```
    /// # use typed_datastore::{Datastore, Entity, Kind};
    /// # #[derive(Entity)] struct Task {}
    /// # #[tokio::main] async fn main() -> typed_datastore::Result<()> {
    /// # let db = Datastore::in_memory();
    /// db.create_all((0..100).map(|_| Task {})).await?;
    /// let keys = db.sample_keys(&Kind::new("Task")?, 10).await?;
    /// assert_eq!(db.get_all(&keys).await?.len(), 10);
    /// # Ok(()) }
    /// ```
    pub async fn sample_keys(&self, kind: &Kind, most: usize) -> Result<Vec<Key<Record>>> {
        let mut sample = scattered_keys(self, kind.as_str(), most as u64).await?;
        if sample.len() < most {
            let mut least = BinaryHeap::new();
            let mut keys = self.records(kind).keys().stream();
            while let Some(key) = keys.try_next().await? {
                least.push((key.raw.digest(), key));
                if least.len() > most {
                    least.pop();
                }
            }
            sample = least.into_iter().map(|(_, key)| key).collect();
        }
        sample.sort_unstable();
        Ok(sample)
    }
}
