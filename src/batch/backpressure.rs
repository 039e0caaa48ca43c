//! Bounds the bytes of queued writes, and picks which of the calls that wait for room to wake.
//!
//! Writes that are stuck must not crowd out those that can go. So there are several rooms: one for
//! the writes that are behind others on their keys, one for each ramp, and one for the rest.

use std::collections::{BTreeMap, BTreeSet};
use std::task::Waker;
use std::time::Duration;

use foldhash::HashSet;
use tokio::time::Instant;

use super::key_order::{KeyHashes, Ticket};
use crate::tasks::Running;

/// Of each room. The memory in use is a few times this: a request in flight holds a second copy, and
/// a buffer can be up to twice its content.
const CAPACITY: usize = 16 << 20;
/// A call that was woken, and is not polled for this long, loses its places.
const PATIENCE: Duration = Duration::from_secs(1);

/// A bound that some writes share.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Room(u32);

impl Room {
    pub const MAIN: Self = Self(0);
    pub(super) const HELD: Self = Self(1);

    /// That of the client's ramp at this position.
    pub fn of_ramp(position: usize) -> Self {
        Self(2 + position as u32)
    }
}

/// What an item counts for, until it has ended.
#[derive(Clone, Copy, Default)]
pub(crate) struct Charge {
    room: Room,
    bytes: u32,
}

impl Charge {
    /// For an item of `size`, in a call of `total`. A call counts for at most a quarter of its
    /// room, so that a huge one does not shut out the rest.
    #[inline]
    pub(super) fn new(room: Room, size: usize, total: usize) -> Self {
        let most = CAPACITY as u64 / 4;
        let bytes = match total as u64 {
            total if total <= most => size as u64,
            total => (size as u64 * most).div_ceil(total),
        };
        Self { room, bytes: bytes.min(most) as u32 }
    }
}

pub(super) struct Backpressure {
    rooms: Vec<RoomState>,
    /// By the first of their tickets, which are consecutive.
    waiters: BTreeMap<Ticket, Waiter>,
    /// The waiters that were woken and have not been polled since, by the time of that.
    woken: BTreeSet<(Instant, Ticket)>,
}

#[derive(Default)]
struct RoomState {
    used: usize,
    /// The waiters that have yet to be woken.
    line: BTreeSet<Ticket>,
}

/// A call that has its places on its keys, and no bytes yet.
pub(super) struct Waiter {
    /// The keys of each of its writes.
    pub places: Vec<KeyHashes>,
    /// Its tickets that are behind those of other calls.
    behind: HashSet<Ticket>,
    /// The room that it needs once none is.
    own_room: Room,
    stage: Stage,
    _running: Running,
}

enum Stage {
    /// Its caller is running, and about to look for room or to encode.
    Active,
    InLine(Waker),
    Woken(Instant),
}

impl Waiter {
    pub fn new(
        places: Vec<KeyHashes>,
        behind: HashSet<Ticket>,
        own_room: Room,
        running: Running,
    ) -> Self {
        Self { places, behind, own_room, stage: Stage::Active, _running: running }
    }

    fn room(&self) -> usize {
        if self.behind.is_empty() { self.own_room } else { Room::HELD }.0 as usize
    }
}

/// What a waiter finds when it is polled.
pub(super) enum Entrance {
    Open,
    Full,
    /// It has lost its places.
    Evicted,
}

impl Backpressure {
    pub fn new(ramps: usize) -> Self {
        let rooms = std::iter::repeat_with(RoomState::default).take(2 + ramps).collect();
        Self { rooms, waiters: BTreeMap::new(), woken: BTreeSet::new() }
    }

    /// Whether some call might have to wait.
    #[inline]
    pub fn is_crowded(&self) -> bool {
        self.rooms.iter().any(|room| room.used >= CAPACITY || !room.line.is_empty())
    }

    #[inline]
    pub fn add(&mut self, charge: Charge) {
        self.rooms[charge.room.0 as usize].used += charge.bytes as usize;
    }

    #[inline]
    pub fn release(&mut self, charge: Charge) {
        self.rooms[charge.room.0 as usize].used -= charge.bytes as usize;
    }

    pub fn add_waiter(&mut self, first: Ticket, waiter: Waiter) {
        self.waiters.insert(first, waiter);
    }

    pub fn remove_waiter(&mut self, first: Ticket) -> Option<Waiter> {
        self.activate(first)?;
        self.waiters.remove(&first)
    }

    /// Takes a waiter out of line, and returns the stage that it was at.
    fn activate(&mut self, first: Ticket) -> Option<Stage> {
        let waiter = self.waiters.get_mut(&first)?;
        self.rooms[waiter.room()].line.remove(&first);
        if let Stage::Woken(time) = waiter.stage {
            self.woken.remove(&(time, first));
        }
        Some(std::mem::replace(&mut waiter.stage, Stage::Active))
    }

    /// A waiter goes in if there is room, and it was woken or nobody is ahead of it.
    pub fn poll(&mut self, first: Ticket, waker: &Waker) -> Entrance {
        let was_woken = matches!(self.activate(first), Some(Stage::Woken(_)));
        let Some(waiter) = self.waiters.get_mut(&first) else { return Entrance::Evicted };
        let room = &mut self.rooms[waiter.room()];
        if room.used < CAPACITY && (was_woken || room.line.first().is_none_or(|it| *it > first)) {
            return Entrance::Open;
        }
        room.line.insert(first);
        waiter.stage = Stage::InLine(waker.clone());
        Entrance::Full
    }

    /// A reserved ticket has become first on its keys.
    pub fn note_first(&mut self, ticket: Ticket) {
        let Some((first, waiter)) = self.waiters.range_mut(..=ticket).next_back() else { return };
        let was_in_line = self.rooms[waiter.room()].line.remove(first);
        waiter.behind.remove(&ticket);
        if was_in_line {
            self.rooms[waiter.room()].line.insert(*first);
        }
    }

    /// Wakes up to `count` waiters for each room that is not full, and says whether more could go.
    #[inline]
    pub fn wake(&mut self, count: usize) -> bool {
        if self.waiters.is_empty() {
            return false;
        }
        let now = Instant::now();
        let mut more_could_go = false;
        for room in self.rooms.iter_mut().filter(|room| room.used < CAPACITY) {
            for first in std::iter::from_fn(|| room.line.pop_first()).take(count) {
                let Some(waiter) = self.waiters.get_mut(&first) else { continue };
                if let Stage::InLine(waker) =
                    std::mem::replace(&mut waiter.stage, Stage::Woken(now))
                {
                    waker.wake();
                }
                self.woken.insert((now, first));
            }
            more_could_go |= !room.line.is_empty();
        }
        more_could_go
    }

    /// The waiter that was woken longest ago, and when it loses its places.
    #[inline]
    pub fn next_eviction(&self) -> Option<(Ticket, Instant)> {
        self.woken.first().map(|&(time, first)| (first, time + PATIENCE))
    }
}
