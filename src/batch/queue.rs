//! Decides when queued items leave.
//!
//! There is no standing worker. Each batch has a task of its own, which takes what is queued when
//! it starts. On an idle queue that is at once; on a busy one it first lets other callers run, unless
//! enough are waiting. An alarm looks after whatever is left waiting.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::time::Instant;

use super::admission::admit_and_serve;
use super::alarm::Alarm;
use super::backpressure::{Charge, Room};
use super::in_flight::{InFlight, MAX_BATCHES, Served};
use super::replies::{Replies, Reply};
use super::reservation::Reservation;
use super::rpc_batch::RpcBatch;
use super::waiting::{Allowance, Waiting};
use crate::error::Error;
use crate::rpc::call::{Call, Length};
use crate::rpc::service::Service;
use crate::rpc::telemetry::metrics::QueueDepth;
use crate::traffic::Operation;
use crate::transport::Rpc;

/// A batch's callers are served one after another, and each waits for all of them. In smaller
/// batches the client's work and the service's overlap, so this applies while few are in flight.
const MAX_SINGLE_CALLS: usize = 128;
/// Of one RPC. It is under the 4 MiB that the emulators take.
pub(crate) const MAX_BYTES: usize = 3 << 20;
/// The longest that an item waits for others to join it, should the batches ahead of it be slow.
const MAX_WAIT_FOR_COMPANY: Duration = Duration::from_millis(10);
/// Each call that finds room wakes this many more. In case those are not polled, the alarm wakes many.
const WOKEN_IN_TURN: usize = 2;
const WOKEN_BY_ALARM: usize = 1024;

/// One item of a batch.
pub(crate) trait BatchItem: Sized + Send + Sync + 'static {
    type Output: Send;

    /// The RPC that serves it.
    const RPC: Rpc;
    /// How many entities one RPC takes.
    const MAX_COUNT: usize;

    fn reply(&self) -> &Reply<Self::Output>;

    fn size(&self) -> usize;

    /// What it does to each of its entities.
    fn operations(&self) -> impl ExactSizeIterator<Item = Operation<'_>> + Clone;

    /// Whether its caller is gone, and it need not be served.
    #[inline]
    fn is_abandoned(&self) -> bool {
        self.reply().is_caller_gone()
    }

    /// Answers it with an error, as it is not on its way.
    fn fail(&self, error: Error);

    /// Answers every item.
    fn serve(batch: RpcBatch<Self>) -> impl Future<Output = Served> + Send;

    /// The keys on which it must keep its place in line.
    fn key_hashes(&self) -> &[u64] {
        &[]
    }

    /// Is shown the items behind this one on its key, in order. For each that can join its run, it
    /// returns the bytes that the run would then send.
    fn run_sizer(&self) -> impl FnMut(&Self) -> Option<usize> {
        |_| None
    }

    fn charge(&self) -> Charge {
        Charge::default()
    }

    fn set_charge(&mut self, _: Charge) {}
}

/// How a call's items enter the queue. By default they count against no bound.
#[derive(Default)]
pub(crate) struct Placement {
    /// The room that they count against, and their size together.
    pub room: Option<(Room, usize)>,
    /// Their places, if they had to wait for room.
    pub reservation: Option<Reservation>,
}

pub(crate) struct BatchQueue<I: BatchItem> {
    pub(super) service: Arc<Service>,
    is_crowded: AtomicBool,
    state: Mutex<QueueState<I>>,
}

struct QueueState<I> {
    waiting: Waiting<I>,
    in_flight: InFlight,
    /// Whether a task has been spawned that has not yet taken its batch.
    task_pending: bool,
    alarm: Alarm,
    depth: QueueDepth,
}

/// How readily a further batch starts.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Start {
    /// The more are in flight, the more items it must have.
    IfWorthwhile,
    /// With any number of items, since a batch has ended or they have waited long enough.
    Now,
}

impl<I: BatchItem> BatchQueue<I> {
    pub fn new(service: Arc<Service>) -> Arc<Self> {
        let state = QueueState {
            waiting: Waiting::new(service.traffic.ramps.len()),
            in_flight: InFlight::new(),
            task_pending: false,
            alarm: Alarm::default(),
            depth: service.telemetry.metrics.queue_depth(I::RPC),
        };
        Arc::new(Self { service, is_crowded: AtomicBool::new(false), state: Mutex::new(state) })
    }

    /// Whether a call might have to wait for room. Its size does not matter, so that it need not
    /// be encoded while it waits.
    #[inline]
    pub fn is_crowded(&self) -> bool {
        self.is_crowded.load(Relaxed)
    }

    /// Whether no item is waiting to leave.
    pub fn is_empty(&self) -> bool {
        self.inspect(|waiting| waiting.count() == 0)
    }

    /// Queues an item for each of a call's `parts`.
    #[inline]
    pub fn push<P>(
        self: &Arc<Self>,
        call: &Call,
        placement: Placement,
        parts: impl ExactSizeIterator<Item = P>,
        mut item_of: impl FnMut(P, Reply<I::Output>) -> I,
    ) -> Replies<I::Output> {
        let replies = Replies::new(call, parts.len());
        let overhead = size_of::<I>();
        let room = placement.room.map(|(room, bytes)| (room, bytes + parts.len() * overhead));
        let charge = |item: &I, held: Option<Room>| match room {
            Some((room, total)) => Charge::new(held.unwrap_or(room), item.size() + overhead, total),
            None => Charge::default(),
        };
        let first = placement.reservation.as_ref().map(|reservation| reservation.first);

        let mut state = self.state.lock();
        let waiting = &mut state.waiting;
        let _waiter = first.and_then(|first| waiting.backpressure.remove_waiter(first));
        waiting.sweep_if_grown();
        waiting.line(call.length).reserve(parts.len());
        if call.length == Length::Short {
            waiting.next_expiry = Some(earliest(waiting.next_expiry, call.deadline));
        }
        for (position, part) in parts.enumerate() {
            let reserved = first.map(|first| first + position as u64);
            waiting.add(item_of(part, replies.reply(position)), reserved, charge);
        }
        self.dispatch(state, Start::IfWorthwhile);
        replies
    }

    pub(super) fn inspect<T>(&self, look: impl FnOnce(&Waiting<I>) -> T) -> T {
        look(&self.state.lock().waiting)
    }

    /// Changes what is waiting, and starts whatever that lets go.
    pub(super) fn change<T>(self: &Arc<Self>, change: impl FnOnce(&mut Waiting<I>) -> T) -> T {
        let mut state = self.state.lock();
        let free_before = state.waiting.free();
        let result = change(&mut state.waiting);
        let has_freed = state.waiting.free() > free_before;
        self.dispatch(state, if has_freed { Start::Now } else { Start::IfWorthwhile });
        result
    }

    /// Wakes calls that have room now, starts a batch if one is due, and sets the alarm for the rest.
    #[inline]
    fn dispatch(self: &Arc<Self>, mut state: MutexGuard<'_, QueueState<I>>, start: Start) {
        let backpressure = &mut state.waiting.backpressure;
        let more_could_go = backpressure.wake(WOKEN_IN_TURN);
        if self.is_crowded() != backpressure.is_crowded() {
            self.is_crowded.store(backpressure.is_crowded(), Relaxed);
        }
        // That task comes back here once it has taken its batch.
        if state.task_pending {
            return;
        }
        let QueueState { waiting, in_flight, depth, .. } = &mut *state;
        depth.set(waiting.count());
        let can_start = waiting.has_free(in_flight.long_calls()) && in_flight.allowance() > 0;
        let is_due = start == Start::Now || 2 * waiting.free() >= in_flight.batches();
        if waiting.has_steps() || (can_start && is_due) {
            return self.spawn_task(state);
        }
        if waiting.count() == 0 {
            waiting.next_expiry = None;
        }
        let times = [
            (can_start || more_could_go).then(|| Instant::now() + MAX_WAIT_FOR_COMPANY),
            (waiting.free() > 0 && !can_start).then(|| in_flight.next_probe()).flatten(),
            waiting.next_expiry,
            waiting.backpressure.next_eviction().map(|(_, time)| time),
        ];
        if let Some(time) = times.into_iter().flatten().min() {
            self.set_alarm(&mut state, time);
        } else if in_flight.batches() == 0 && waiting.count() == 0 {
            in_flight.note_idle();
            waiting.shrink();
            state.alarm.cancel();
        }
    }

    fn spawn_task(self: &Arc<Self>, mut state: MutexGuard<'_, QueueState<I>>) {
        state.task_pending = true;
        // The batch of edits that a step belongs to is no sign that others will come.
        let is_busy = state.in_flight.batches() > usize::from(state.waiting.has_steps());
        drop(state);
        let mut task = BatchTask { queue: self.clone(), stage: Stage::Pending };
        self.service.tasks.spawn(async move {
            if is_busy && task.queue.inspect(Waiting::free) < MAX_SINGLE_CALLS {
                tokio::task::yield_now().await;
            }
            if let Some(batch) = task.take_batch() {
                let served = admit_and_serve(batch, 0).await;
                task.finish(served);
            }
        });
    }

    fn set_alarm(self: &Arc<Self>, state: &mut QueueState<I>, time: Instant) {
        let queue = Arc::downgrade(self);
        state.alarm.set(time, move || {
            if let Some(queue) = queue.upgrade() {
                queue.on_alarm();
            }
        });
    }

    fn on_alarm(self: &Arc<Self>) {
        let now = Instant::now();
        let mut state = self.state.lock();
        state.alarm.cancel();
        let waiting = &mut state.waiting;
        if waiting.next_expiry.is_some_and(|time| time <= now) {
            waiting.sweep(now);
        }
        // They count as running until the writes behind them have their task.
        let mut evicted = Vec::new();
        while let Some((first, time)) = waiting.backpressure.next_eviction()
            && time <= now
        {
            evicted.push(waiting.cancel_reservation(first));
        }
        waiting.backpressure.wake(WOKEN_BY_ALARM);
        self.dispatch(state, Start::Now);
    }
}

#[inline]
fn earliest(known: Option<Instant>, time: Instant) -> Instant {
    known.map_or(time, |known| known.min(time))
}

/// Keeps the record of what is in flight true, however the task that owns it ends.
struct BatchTask<I: BatchItem> {
    queue: Arc<BatchQueue<I>>,
    stage: Stage,
}

enum Stage {
    Pending,
    InFlight(u64),
    /// It has ended, or it holds only steps, whose edits are in flight already.
    Uncounted,
}

impl<I: BatchItem> BatchTask<I> {
    fn take_batch(&mut self) -> Option<RpcBatch<I>> {
        let queue = &self.queue;
        let now = Instant::now();
        let mut state = queue.state.lock();
        let QueueState { waiting, in_flight, task_pending, .. } = &mut *state;
        let are_few = in_flight.batches() < MAX_BATCHES / 2;
        let allowance = Allowance {
            entities: in_flight.allowance(),
            single_calls: if are_few { MAX_SINGLE_CALLS } else { usize::MAX },
            long_calls: in_flight.long_calls(),
            latency: in_flight.latency,
        };
        let are_steps = waiting.has_steps();
        let taken = waiting.take(&queue.service, &allowance, now);
        self.stage = if are_steps || taken.items.is_empty() {
            Stage::Uncounted
        } else {
            Stage::InFlight(in_flight.start(taken.entities, taken.timeout, now))
        };
        *task_pending = false;
        queue.dispatch(state, Start::IfWorthwhile);
        RpcBatch::new(queue, taken, allowance.latency)
    }

    fn finish(&mut self, served: Served) {
        if let Stage::InFlight(number) = std::mem::replace(&mut self.stage, Stage::Uncounted) {
            let times_over_capacity = self.queue.service.trouble.times_over_capacity();
            let mut state = self.queue.state.lock();
            state.in_flight.end(number, served, times_over_capacity);
            self.queue.dispatch(state, Start::Now);
        }
    }
}

impl<I: BatchItem> Drop for BatchTask<I> {
    fn drop(&mut self) {
        if !matches!(self.stage, Stage::Pending) {
            return self.finish(Served::Unanswered);
        }
        // Its runtime is gone, so nothing will come for the queued items. Dropping them tells their
        // callers so.
        let mut state = self.queue.state.lock();
        while state.waiting.free() > 0 || state.waiting.has_steps() {
            let items = state.waiting.drain();
            items.iter().for_each(|item| state.waiting.release(item));
        }
        self.queue.is_crowded.store(state.waiting.backpressure.is_crowded(), Relaxed);
        state.task_pending = false;
    }
}
