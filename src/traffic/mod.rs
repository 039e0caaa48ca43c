//! What each operation passes through before it is sent: its kind's ramp, the watch, and meters.

pub(crate) mod cost;
pub(crate) mod ramp;
mod watch;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub use cost::{Cost, Meter};
pub use ramp::Ramp;
use watch::Watch;
pub use watch::{HotSpot, Pattern};

use crate::wire::key::RawKey;
use crate::wire::partition::Partition;

/// A read, write or delete of one entity.
#[derive(Clone, Copy)]
pub(crate) struct Operation<'a> {
    pub partition: &'a Partition,
    pub key: &'a RawKey,
    pub action: Action<'a>,
}

#[derive(Clone, Copy)]
pub(crate) enum Action<'a> {
    Read,
    /// With the entity's properties.
    Write(&'a [u8]),
    Delete,
}

/// One client's ramps and watch.
pub(crate) struct Traffic {
    pub limits: Vec<Limit>,
    watch: Option<Watch>,
    /// How often the service has pushed back, for jobs, which bring their own ramps.
    push_backs: AtomicU64,
}

/// The ramp of one kind.
pub(crate) struct Limit {
    pub kind: String,
    pub ramp: Ramp,
    /// Lets one batch of large calls wait at the ramp at a time, so that small calls get between.
    pub bulk_turn: tokio::sync::Mutex<()>,
}

impl Limit {
    /// How many of `operations` it applies to.
    pub fn count<'a>(&self, operations: impl Iterator<Item = Operation<'a>>) -> usize {
        operations.filter(|operation| operation.key.last().kind == self.kind).count()
    }
}

impl Traffic {
    pub fn new(ramps: impl IntoIterator<Item = (String, Ramp)>, is_watched: bool) -> Self {
        let limit = |(kind, ramp)| Limit { kind, ramp, bulk_turn: Default::default() };
        let limits: Vec<_> = ramps.into_iter().map(limit).collect();
        let ramped = limits.iter().map(|limit| limit.kind.clone()).collect();
        Self {
            watch: is_watched.then(|| Watch::new(ramped)),
            limits,
            push_backs: AtomicU64::new(0),
        }
    }

    /// Shows the watch operations that have passed their ramps. It asks for few of them.
    #[inline]
    pub fn observe<'a>(&self, count: usize, at: impl FnMut(usize) -> Option<Operation<'a>>) {
        if let Some(watch) = &self.watch {
            watch.observe(count, at);
        }
    }

    /// Waits for the ramps of `operations`, then observes them.
    pub async fn admit(&self, operations: &[Operation<'_>]) {
        for limit in &self.limits {
            if let count @ 1.. = limit.count(operations.iter().copied()) {
                limit.ramp.acquire(count).await;
            }
        }
        self.observe(operations.len(), |at| operations.get(at).copied());
    }

    /// For operations that must not wait, since they hold locks: later ones wait for them.
    pub fn admit_at_once<'a>(
        &self,
        operations: impl ExactSizeIterator<Item = Operation<'a>> + Clone,
    ) {
        self.limits.iter().for_each(|limit| limit.ramp.charge(limit.count(operations.clone())));
        self.observe(operations.len(), |at| operations.clone().nth(at));
    }

    pub fn ramp_of(&self, kind: &str) -> Option<&Ramp> {
        self.limits.iter().find(|limit| limit.kind == kind).map(|limit| &limit.ramp)
    }

    /// An RPC may serve many kinds, and the service does not say which was too much for it.
    pub fn push_back(&self) {
        self.push_backs.fetch_add(1, Relaxed);
        self.limits.iter().for_each(|limit| limit.ramp.push_back());
    }

    pub fn push_backs(&self) -> u64 {
        self.push_backs.load(Relaxed)
    }

    pub fn hot_spots(&self) -> Vec<HotSpot> {
        self.watch.as_ref().map(Watch::findings).unwrap_or_default()
    }
}
