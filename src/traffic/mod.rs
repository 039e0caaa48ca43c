//! What each operation passes through before it is sent: its kind's ramp, the watch, and meters.

pub(crate) mod cost;
pub(crate) mod ramp;
mod watch;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

pub use cost::{Cost, Meter};
use parking_lot::Mutex;
pub use ramp::Ramp;
use tokio::time::Instant;
use watch::Watch;
pub use watch::{HotSpot, Pattern};

use crate::tasks::in_task;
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
    pub ramps: Vec<KindRamp>,
    watch: Option<Watch>,
    /// How often the service has pushed back, for jobs, which bring their own ramps.
    push_backs: AtomicU64,
    last_push_back: Mutex<Option<Instant>>,
}

/// The ramp of one kind.
pub(crate) struct KindRamp {
    pub kind: String,
    pub ramp: Ramp,
    /// Lets one batch of long calls wait at the ramp at a time, so that short calls get between.
    long_call_turn: Arc<tokio::sync::Mutex<()>>,
}

impl KindRamp {
    /// Waits until `count` operations may start.
    pub async fn acquire(&self, count: usize, gives_way: bool) {
        if !gives_way {
            return self.ramp.acquire(count).await;
        }
        let turn = self.long_call_turn.clone();
        let ramp = self.ramp.clone();
        let _ = in_task(async move {
            let _turn = turn.lock().await;
            ramp.acquire(count).await;
        })
        .await;
    }
    /// How many of `operations` it applies to.
    pub fn count<'a>(&self, operations: impl Iterator<Item = Operation<'a>>) -> usize {
        operations.filter(|operation| operation.key.last().kind == self.kind).count()
    }
}

impl Traffic {
    pub fn new(ramps: impl IntoIterator<Item = (String, Ramp)>, is_watched: bool) -> Self {
        let for_kind = |(kind, ramp)| KindRamp { kind, ramp, long_call_turn: Default::default() };
        let ramps: Vec<_> = ramps.into_iter().map(for_kind).collect();
        let ramped = ramps.iter().map(|it| it.kind.clone()).collect();
        Self {
            watch: is_watched.then(|| Watch::new(ramped)),
            ramps,
            push_backs: AtomicU64::new(0),
            last_push_back: Mutex::default(),
        }
    }

    /// Has the watch call `count` for each hot spot that it finds.
    pub fn on_hot_spot(&mut self, count: impl Fn(Pattern) + Send + Sync + 'static) {
        if let Some(watch) = &mut self.watch {
            watch.on_found = Box::new(count);
        }
    }

    /// Shows the watch operations that have passed their ramps. It asks for few of them.
    #[inline]
    pub fn observe<'a>(&self, count: usize, at: impl FnMut(usize) -> Option<Operation<'a>>) {
        if let Some(watch) = &self.watch {
            watch.observe(count, at);
        }
    }

    /// For operations that must not wait, since they hold locks. Later ones wait longer instead.
    pub fn admit_at_once<'a>(&self, operations: impl Iterator<Item = Operation<'a>> + Clone) {
        self.ramps.iter().for_each(|it| it.ramp.charge(it.count(operations.clone())));
        let mut rest = operations.clone().enumerate();
        self.observe(operations.count(), |at| Some(rest.find(|(position, _)| *position == at)?.1));
    }

    pub fn ramp_of(&self, kind: &str) -> Option<&KindRamp> {
        self.ramps.iter().find(|it| it.kind == kind)
    }

    /// An RPC may serve many kinds, and the service does not say which was too much for it.
    pub fn push_back(&self) {
        self.push_backs.fetch_add(1, Relaxed);
        *self.last_push_back.lock() = Some(Instant::now());
        self.ramps.iter().for_each(|it| it.ramp.push_back());
    }

    pub fn was_pushed_back_within(&self, time: Duration) -> bool {
        self.last_push_back.lock().is_some_and(|then| then.elapsed() < time)
    }

    pub fn push_backs(&self) -> u64 {
        self.push_backs.load(Relaxed)
    }

    pub fn hot_spots(&self) -> Vec<HotSpot> {
        self.watch.as_ref().map(Watch::findings).unwrap_or_default()
    }
}
