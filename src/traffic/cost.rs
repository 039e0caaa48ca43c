//! Counts what calls are billed.

use std::ops::AddAssign;
use std::sync::Arc;

use parking_lot::Mutex;

/// How many index entries are billed as one read, where entries are billed.
pub(crate) const ENTRIES_PER_READ: u64 = 1000;

/// What some calls cost, by the service's billing rules.
///
/// Work that calls share, such as one RPC, counts once for each meter that had a part in it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cost {
    /// RPCs attempted, retries and hedges included.
    pub rpcs: u64,
    /// RPCs that repeated a failed one.
    pub retries: u64,
    /// RPCs that [repeated a slow read](crate::Builder::hedge_reads).
    pub hedges: u64,
    /// Entity reads. A hedged read counts twice, unless the hedge failed.
    pub reads: u64,
    /// Entity writes.
    pub writes: u64,
    /// Entity deletes.
    pub deletes: u64,
    /// Small operations: rows of keys-only and projection queries, and allocated IDs.
    pub small_operations: u64,
}

impl Cost {
    pub(crate) const NOTHING: Self = Self {
        rpcs: 0,
        retries: 0,
        hedges: 0,
        reads: 0,
        writes: 0,
        deletes: 0,
        small_operations: 0,
    };

    pub(crate) fn of_reads(reads: usize) -> Self {
        Self { reads: reads as u64, ..Self::NOTHING }
    }
}

impl AddAssign for Cost {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        self.rpcs += other.rpcs;
        self.retries += other.retries;
        self.hedges += other.hedges;
        self.reads += other.reads;
        self.writes += other.writes;
        self.deletes += other.deletes;
        self.small_operations += other.small_operations;
    }
}

/// The running [`Cost`] of a handle from [`Datastore::metered`](crate::Datastore::metered).
#[derive(Debug, Clone)]
pub struct Meter(Arc<Mutex<Cost>>);

impl Meter {
    pub(crate) fn new() -> Self {
        Self(Arc::default())
    }

    fn address(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    /// The cost so far.
    pub fn cost(&self) -> Cost {
        *self.0.lock()
    }

    /// The cost so far, after which the count starts again from zero.
    pub fn take(&self) -> Cost {
        std::mem::take(&mut self.0.lock())
    }
}

/// Costs that are charged once some work has succeeded, each to its own meters.
#[derive(Default)]
pub(crate) struct Bill {
    parts: Vec<(Meters, Cost)>,
    /// With the costs that no meter is charged.
    pub total: Cost,
}

impl Bill {
    #[inline]
    pub fn add(&mut self, meters: &Meters, cost: Cost) {
        self.total += cost;
        if meters.is_empty() {
            return;
        }
        match self.parts.last_mut() {
            Some((last, total)) if last.is_same(meters) => *total += cost,
            _ => self.parts.push((meters.clone(), cost)),
        }
    }

    pub fn charge_meters(&self) {
        self.parts.iter().for_each(|(meters, cost)| meters.charge(*cost));
    }
}

/// The meters that some work is charged to, each once.
#[derive(Debug, Clone, Default)]
pub(crate) struct Meters(Vec<Meter>);

impl Meters {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn is_same(&self, other: &Self) -> bool {
        self.0.iter().map(Meter::address).eq(other.0.iter().map(Meter::address))
    }

    /// Each meter that is in any of `sets`.
    #[inline]
    pub fn union<'a>(sets: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut meters = Vec::new();
        let mut previous = &Self(Vec::new());
        for set in sets {
            if !set.is_empty() && !set.is_same(previous) {
                meters.extend_from_slice(&set.0);
                previous = set;
            }
        }
        meters.sort_unstable_by_key(Meter::address);
        meters.dedup_by_key(|meter| meter.address());
        Self(meters)
    }

    pub fn add(&mut self, meter: &Meter) {
        self.add_all(&Self(vec![meter.clone()]));
    }

    pub fn add_all(&mut self, other: &Self) {
        *self = Self::union([&*self, other]);
    }

    #[inline]
    pub fn charge(&self, cost: Cost) {
        self.0.iter().for_each(|meter| *meter.0.lock() += cost);
    }
}
