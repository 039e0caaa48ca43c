//! Shuffles a stream of writes, a window at a time.

use std::hash::BuildHasher;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::{BoxStream, Fuse};

use super::Change;
use crate::model::Writable;

/// How long a window waits to be filled.
const LINGER: Duration = Duration::from_secs(1);

pub(super) struct ShuffleWindow<'a, V: Writable> {
    input: Fuse<BoxStream<'a, Change<V>>>,
    size: usize,
    filling: Vec<Change<V>>,
    shuffled: std::vec::IntoIter<Change<V>>,
}

impl<'a, V: Writable> ShuffleWindow<'a, V> {
    pub fn new(input: BoxStream<'a, Change<V>>, size: usize) -> Self {
        Self { input: input.fuse(), size, filling: Vec::new(), shuffled: Vec::new().into_iter() }
    }

    /// The next writes, at most so many. Dropping the future loses none.
    pub async fn take(&mut self, most: usize) -> Option<Vec<Change<V>>> {
        if self.shuffled.len() == 0 {
            self.shuffled = Vec::new().into_iter();
            self.shuffled = self.fill().await?.into_iter();
        }
        Some(self.shuffled.by_ref().take(most).collect())
    }

    async fn fill(&mut self) -> Option<Vec<Change<V>>> {
        let changes = &mut self.filling;
        if changes.is_empty() {
            changes.push(self.input.next().await?);
        }
        let fill = async {
            while changes.len() < self.size
                && let Some(change) = self.input.next().await
            {
                changes.push(change);
            }
        };
        let _ = tokio::time::timeout(LINGER, fill).await;
        // The sort is stable and goes by the key alone, so each key's writes keep their order.
        let hasher = foldhash::quality::FixedState::default();
        changes.sort_by_cached_key(|change| hasher.hash_one(change.key()));
        Some(std::mem::take(changes))
    }
}
