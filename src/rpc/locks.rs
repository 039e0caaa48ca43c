//! What this client knows of the service's locks.
//!
//! A commit waits for the lock on each of its entities, so one locked entity holds up all that
//! share its commit. This tells which writes should keep to themselves.

use std::collections::hash_map::Entry;
use std::hash::{BuildHasher, Hasher};
use std::time::Duration;

use foldhash::HashMap;
use foldhash::quality::FixedState;
use parking_lot::{Mutex, MutexGuard};
use tokio::time::Instant;

use crate::wire::key::RawKey;
use crate::wire::partition::Partition;

/// How long an entity is under suspicion after a slow or aborted commit.
const REMEMBERED_FOR: Duration = Duration::from_secs(60);
const MAX_REMEMBERED: usize = 4096;

/// Stands for a key. Two keys with one hash only wait for each other.
#[inline]
pub(crate) fn key_hash(partition: &Partition, key: &RawKey) -> u64 {
    let mut hasher = FixedState::default().build_hasher();
    // Each write mixes in its length.
    hasher.write(key.partition_for(partition).namespace.as_bytes());
    hasher.write(key.path());
    hasher.finish()
}

/// What a transaction's read locks, as a hash.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum LockTarget {
    Entity(u64),
    /// Some of a kind, by a query.
    Kind(u64),
}

impl LockTarget {
    pub fn entity(partition: &Partition, key: &RawKey) -> Self {
        Self::Entity(key_hash(partition, key))
    }

    /// The empty kind is every kind.
    pub fn kind(partition: &Partition, kind: &str) -> Self {
        Self::Kind(FixedState::default().hash_one((&partition.namespace, kind)))
    }

    /// The locks that a write to `key` may meet.
    pub fn met_by(partition: &Partition, key: &RawKey) -> [Self; 3] {
        let kind = key.last().kind;
        let partition = key.partition_for(partition);
        [Self::entity(partition, key), Self::kind(partition, kind), Self::kind(partition, "")]
    }
}

/// How likely a write is to wait for a lock.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum LockRisk {
    None,
    /// One of this client's transactions has queried its kind.
    Kind,
    /// One of them has read the entity, or its last commit was slow or aborted.
    Entity,
}

#[derive(Default)]
pub(crate) struct Locks(Mutex<KnownLocks>);

#[derive(Default)]
pub(crate) struct KnownLocks {
    /// How many of this client's transactions hold each.
    held: HashMap<LockTarget, usize>,
    /// How many of those are on kinds.
    held_kinds: usize,
    /// By the hash of a key.
    suspects: HashMap<u64, Suspect>,
    /// When the last suspicion ends.
    suspects_until: Option<Instant>,
}

struct Suspect {
    until: Instant,
    /// Whether it was the only entity of that commit.
    is_proven: bool,
}

impl Locks {
    /// `None` if no write is at risk, which is usual.
    pub fn known(&self) -> Option<MutexGuard<'_, KnownLocks>> {
        let mut known = self.0.lock();
        if known.suspects_until.take_if(|until| *until <= Instant::now()).is_some() {
            known.suspects = HashMap::default();
        }
        (!known.held.is_empty() || !known.suspects.is_empty()).then_some(known)
    }

    pub fn note_taken(&self, targets: impl Iterator<Item = LockTarget>) {
        let mut known = self.0.lock();
        for target in targets {
            *known.held.entry(target).or_default() += 1;
            known.held_kinds += usize::from(matches!(target, LockTarget::Kind(_)));
        }
    }

    pub fn note_freed(&self, targets: impl Iterator<Item = LockTarget>) {
        let mut known = self.0.lock();
        for target in targets {
            known.held_kinds -= usize::from(matches!(target, LockTarget::Kind(_)));
            if let Entry::Occupied(mut holders) = known.held.entry(target) {
                *holders.get_mut() -= 1;
                if *holders.get() == 0 {
                    holders.remove();
                }
            }
        }
    }

    /// A commit of the entities with these hashes was slow, or was aborted.
    pub fn note_held_up(&self, hashes: &[u64]) {
        let now = Instant::now();
        let until = now + REMEMBERED_FOR;
        let is_proven = hashes.iter().all(|hash| Some(hash) == hashes.first());
        let mut known = self.0.lock();
        if known.suspects.len() + hashes.len() > MAX_REMEMBERED {
            known.suspects.retain(|_, suspect| suspect.is_proven && suspect.until > now);
        }
        let room = MAX_REMEMBERED.saturating_sub(known.suspects.len());
        for &hash in hashes.iter().take(room) {
            let suspect = known.suspects.entry(hash).or_insert(Suspect { until, is_proven });
            *suspect = Suspect { until, is_proven: is_proven || suspect.is_proven };
        }
        known.suspects_until = Some(until);
    }

    /// A commit of these went through promptly, which clears those that only had bad company.
    pub fn note_prompt(&self, hashes: impl Iterator<Item = u64>) {
        let suspects = &mut self.0.lock().suspects;
        if suspects.is_empty() {
            return;
        }
        let now = Instant::now();
        for hash in hashes {
            if suspects.get(&hash).is_some_and(|it| !it.is_proven || it.until <= now) {
                suspects.remove(&hash);
            }
        }
    }
}

impl KnownLocks {
    pub fn risk(&self, partition: &Partition, key: &RawKey) -> LockRisk {
        let hash = key_hash(partition, key);
        let is_queried = |kind| self.held.contains_key(&LockTarget::kind(partition, kind));
        if self.held.contains_key(&LockTarget::Entity(hash)) || self.suspects.contains_key(&hash) {
            LockRisk::Entity
        } else if self.held_kinds > 0 && (is_queried(key.last().kind) || is_queried("")) {
            LockRisk::Kind
        } else {
            LockRisk::None
        }
    }
}
