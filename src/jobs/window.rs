//! Shuffles a stream of writes, a window at a time.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::time::Duration;

use foldhash::HashSet;
use futures::StreamExt;
use futures::stream::{BoxStream, Fuse};

use super::Change;
use crate::model::Writable;
use crate::tasks::check_runtime;
use crate::wire::key::RawKey;

/// How long a window waits to be filled.
const LINGER: Duration = Duration::from_secs(1);

pub(super) const DEFAULT_SIZE: usize = 10_000;
/// What a window of the default size may hold, as encoded. A larger one may hold as much more.
const MAX_BYTES: usize = 32 << 20;
/// A batch that is on its way is held three times: as values, encoded, and in a request.
const MAX_BATCH_BYTES: usize = 3 << 19;

pub(super) struct ShuffleWindow<'a, V: Writable> {
    /// Each write comes with its size.
    input: Fuse<BoxStream<'a, (Change<V>, usize)>>,
    size: usize,
    filling: Vec<(Change<V>, usize)>,
    filled_bytes: usize,
    shuffled: VecDeque<(Change<V>, usize)>,
    /// Where values can be handed over: the keys of this window, until it is closed.
    keys: HashSet<RawKey>,
    /// A write to one of those, which begins the next window.
    repeat: Option<(Change<V>, usize)>,
}

impl<'a, V: Writable> ShuffleWindow<'a, V> {
    pub fn new(input: BoxStream<'a, (Change<V>, usize)>, size: usize) -> Self {
        Self {
            input: input.fuse(),
            size,
            filling: Vec::new(),
            filled_bytes: 0,
            shuffled: VecDeque::new(),
            keys: HashSet::default(),
            repeat: None,
        }
    }

    /// Whether no further window comes until this one is [closed](Self::close).
    pub fn is_open(&self) -> bool {
        !self.keys.is_empty() && self.filling.is_empty()
    }

    pub fn close(&mut self) {
        self.keys.clear();
    }

    pub fn put_back(&mut self, writes: impl Iterator<Item = (Change<V>, usize)>) {
        self.shuffled.extend(writes);
    }

    /// The next writes: at most so many, and fewer if they are large. Dropping the future loses none.
    pub async fn take(&mut self, most: usize) -> Option<Vec<Change<V>>> {
        if self.shuffled.is_empty() {
            if self.is_open() {
                return None;
            }
            self.shuffled = VecDeque::new();
            self.shuffled = self.fill().await?.into();
        }
        let mut batch = Vec::new();
        let mut bytes = 0;
        while batch.len() < most
            && let Some((change, size)) = self
                .shuffled
                .pop_front_if(|(_, size)| bytes == 0 || bytes + *size <= MAX_BATCH_BYTES)
        {
            batch.push(change);
            bytes += size;
        }
        Some(batch)
    }

    async fn fill(&mut self) -> Option<Vec<(Change<V>, usize)>> {
        let max_bytes = MAX_BYTES.max((MAX_BYTES / DEFAULT_SIZE).saturating_mul(self.size));
        let changes = &mut self.filling;
        let mut is_new = |change: &Change<V>| {
            !Change::<V>::CAN_HAND_OVER || self.keys.insert(change.key().raw.local())
        };
        if changes.is_empty() {
            let first = match self.repeat.take() {
                Some(repeat) => repeat,
                None => self.input.next().await?,
            };
            is_new(&first.0);
            self.filled_bytes = first.1;
            changes.push(first);
        }
        let fill = async {
            while changes.len() < self.size
                && self.filled_bytes < max_bytes
                && let Some((change, size)) = self.input.next().await
            {
                if !is_new(&change) {
                    self.repeat = Some((change, size));
                    break;
                }
                changes.push((change, size));
                self.filled_bytes += size;
            }
        };
        // With no runtime there is no timer, and the write says so.
        if check_runtime().is_ok() {
            let _ = tokio::time::timeout(LINGER, fill).await;
        }
        // The sort is stable and goes by the key alone, so each key's writes keep their order.
        let hasher = foldhash::quality::FixedState::default();
        changes.sort_by_cached_key(|(change, _)| hasher.hash_one(change.key()));
        Some(std::mem::take(changes))
    }
}
