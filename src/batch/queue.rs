//! Decides when queued items leave, and which leave together.
//!
//! There is no standing worker. Each batch has a task of its own, which takes what is queued when
//! it starts. On an idle queue that is at once; on a busy one it first lets other callers run. An
//! alarm looks after the items that are left waiting behind slow batches.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::admission::admit_and_serve;
use super::alarm::Alarm;
use super::backpressure::{Backpressure, QueueTurn};
use super::key_order::KeyOrder;
use super::replies::{Replies, Reply};
use crate::error::{Error, Result};
use crate::rpc::call::{Call, Length};
use crate::rpc::service::Service;
use crate::tasks::Running;
use crate::traffic::Operation;
use crate::transport::Rpc;

const MAX_IN_FLIGHT: usize = 64;
/// A batch's callers are served one after another, and each waits for all of them. In smaller
/// batches the client's work and the service's overlap, so this applies while few are in flight.
const MAX_SINGLE_CALLS: usize = 128;
/// Under the 4 MiB that the emulators take.
const MAX_BYTES: usize = 3 << 20;
/// Items share a batch, which runs to the last of their deadlines, if those are this close.
const DEADLINE_SLACK: Duration = Duration::from_millis(250);
/// The longest that an item waits for others to join it, should the batches ahead of it be slow.
const MAX_WAIT_FOR_COMPANY: Duration = Duration::from_millis(10);
/// The capacity that an idle queue keeps.
const IDLE_CAPACITY: usize = 4096;

/// One item of a batch.
pub(crate) trait BatchItem: Sized + Send + 'static {
    type Output: Send;

    /// The RPC that serves it.
    const RPC: Rpc;
    /// How many entities one RPC takes.
    const MAX_COUNT: usize;

    fn reply(&self) -> &Reply<Self::Output>;

    fn size(&self) -> usize;

    /// What it does, for the ramps and the watch.
    fn operations(&self) -> impl ExactSizeIterator<Item = Operation<'_>>;

    /// The keys on which it must keep its place in line.
    fn key_hashes(&self) -> &[u64] {
        &[]
    }

    /// Answers an item that will never be sent.
    fn fail_unsent(&mut self, error: Error);

    /// Answers every item.
    fn serve(batch: RpcBatch<Self>) -> impl Future<Output = ()> + Send;
}

pub(crate) struct BatchQueue<I: BatchItem> {
    service: Arc<Service>,
    backpressure: Arc<Backpressure>,
    state: Mutex<QueueState<I>>,
}

struct QueueState<I> {
    key_order: KeyOrder<I>,
    /// The items of short calls that are free to go.
    short: VecDeque<I>,
    /// Those of long calls. The two lines take turns, so that a long call does not hold up the rest.
    long: VecDeque<I>,
    last_taken: Length,
    in_flight: usize,
    /// Whether a task has been spawned that has not yet taken its batch.
    task_pending: bool,
    /// When to look for waiting items whose time is up.
    next_expiry: Option<Instant>,
    alarm: Alarm,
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
            key_order: KeyOrder::default(),
            short: VecDeque::new(),
            long: VecDeque::new(),
            last_taken: Length::Long,
            in_flight: 0,
            task_pending: false,
            next_expiry: None,
            alarm: Alarm::default(),
        };
        Arc::new(Self { service, backpressure: Arc::default(), state: Mutex::new(state) })
    }

    /// Waits behind earlier calls, and for room. Keep the turn until after the push.
    #[inline]
    pub async fn wait_for_room(&self, call: &Call) -> Result<Option<QueueTurn<'_>>> {
        if self.backpressure.has_room() {
            return Ok(None);
        }
        let _waiting = self.service.tasks.enter();
        let turn = Box::pin(self.service.wait_before(call, I::RPC, self.backpressure.wait())).await;
        turn.map(Some).ok_or_else(|| Error::timeout("while the queue was full"))
    }

    /// Queues an item for each of a call's `parts`, which hold about `bytes`.
    #[inline]
    pub fn push<P>(
        self: &Arc<Self>,
        call: &Call,
        bytes: usize,
        parts: impl ExactSizeIterator<Item = P>,
        item_of: impl Fn(P, Reply<I::Output>) -> I,
    ) -> Replies<I::Output> {
        let permit = self.backpressure.take(bytes + parts.len() * size_of::<I>());
        let replies = Replies::new(call, parts.len(), permit);
        let mut state = self.state.lock();
        state.next_expiry = earlier(state.next_expiry, call.deadline);
        for (position, part) in parts.enumerate() {
            let item = item_of(part, replies.reply(position));
            if let Some(item) = state.key_order.enter(item, I::key_hashes) {
                state.line(call.length).push_back(item);
            }
        }
        self.dispatch(state, Start::IfWorthwhile);
        replies
    }

    /// Joins the line for a key, and keeps later items waiting until the lock is dropped. The key
    /// is the caller's once the receiver, if there is one, is ready.
    pub fn lock_key(self: &Arc<Self>, hash: u64) -> (KeyLock<I>, Option<oneshot::Receiver<()>>) {
        let (ticket, turn) = self.state.lock().key_order.lock(hash);
        (KeyLock { queue: self.clone(), hash, ticket, _running: self.service.tasks.enter() }, turn)
    }

    /// Starts a batch if one is due, and otherwise sets the alarm for whatever is left waiting.
    #[inline]
    fn dispatch(self: &Arc<Self>, mut state: MutexGuard<'_, QueueState<I>>, start: Start) {
        // That task comes back here once it has taken its batch.
        if state.task_pending {
            return;
        }
        let waiting = state.waiting();
        let can_start = waiting > 0 && state.in_flight < MAX_IN_FLIGHT;
        if can_start && (start == Start::Now || 2 * waiting >= state.in_flight) {
            self.spawn_task(state);
        } else if can_start {
            self.set_alarm(&mut state, Instant::now() + MAX_WAIT_FOR_COMPANY);
        } else if waiting > 0 || state.key_order.holds_any() {
            if let Some(time) = state.next_expiry {
                self.set_alarm(&mut state, time);
            }
        } else {
            state.next_expiry = None;
            if state.in_flight == 0 {
                state.alarm.cancel();
            }
        }
    }

    fn spawn_task(self: &Arc<Self>, mut state: MutexGuard<'_, QueueState<I>>) {
        state.task_pending = true;
        let is_busy = state.in_flight > 0;
        drop(state);
        let mut task = BatchTask { queue: self.clone(), has_batch: false };
        self.service.tasks.spawn(async move {
            if is_busy {
                tokio::task::yield_now().await;
            }
            admit_and_serve(task.take_batch(), 0).await;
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
        let any_is_due = state.next_expiry.is_some_and(|time| time <= now);
        let expired = if any_is_due { state.expire(now) } else { Vec::new() };
        self.dispatch(state, Start::Now);
        // This lets the next writes to their keys go.
        drop(self.batch_of(expired, now));
    }

    fn batch_of(self: &Arc<Self>, items: Vec<I>, deadline: Instant) -> RpcBatch<I> {
        RpcBatch { items, deadline, queue: self.clone() }
    }
}

#[inline]
fn earlier(known: Option<Instant>, time: Instant) -> Option<Instant> {
    Some(known.map_or(time, |known| known.min(time)))
}

impl<I: BatchItem> QueueState<I> {
    #[inline]
    fn line(&mut self, length: Length) -> &mut VecDeque<I> {
        match length {
            Length::Short => &mut self.short,
            Length::Long => &mut self.long,
        }
    }

    #[inline]
    fn enqueue(&mut self, item: I) {
        self.line(item.reply().call().length).push_back(item);
    }

    #[inline]
    fn waiting(&self) -> usize {
        self.short.len() + self.long.len()
    }

    /// Fails the waiting items of short calls whose time is up. It returns those that were free to
    /// go; the others stay until the writes ahead of them have ended.
    fn expire(&mut self, now: Instant) -> Vec<I> {
        let error = Error::timeout("while it waited its turn");
        let mut next = None;
        for item in self.short.iter_mut().chain(self.key_order.held()) {
            let Call { deadline, length, .. } = *item.reply().call();
            match length {
                Length::Long => {}
                Length::Short if deadline <= now => item.fail_unsent(error.clone()),
                Length::Short => next = earlier(next, deadline),
            }
        }
        self.next_expiry = next.map(|next| next.max(now + DEADLINE_SLACK));
        let (expired, waiting): (_, Vec<_>) =
            self.short.drain(..).partition(|item| item.reply().is_sent());
        self.short = waiting.into();
        expired
    }

    /// The items of the next batch, and its deadline.
    fn take(&mut self, service: &Service) -> (Vec<I>, Instant) {
        let is_longs_turn = self.last_taken == Length::Short && !self.long.is_empty();
        self.last_taken =
            if is_longs_turn || self.short.is_empty() { Length::Long } else { Length::Short };
        let max_singles =
            if self.in_flight < MAX_IN_FLIGHT / 2 { MAX_SINGLE_CALLS } else { usize::MAX };
        let line = self.line(self.last_taken);
        let (count, deadline) = measure_batch(line, max_singles, service);
        (line.drain(..count).collect(), deadline)
    }
}

/// How many items from the front of `line` can share an RPC, and the last of their deadlines.
fn measure_batch<I: BatchItem>(
    line: &VecDeque<I>,
    max_singles: usize,
    service: &Service,
) -> (usize, Instant) {
    let deadline_of = |item: &I| service.renewed_deadline(item.reply().call(), I::RPC);
    let Some(mut previous) = line.front() else { return (0, Instant::now()) };
    let mut earliest = deadline_of(previous);
    let mut latest = earliest;
    let mut entities = 0;
    let mut bytes = 0;
    let mut singles = 0;
    for (position, item) in line.iter().enumerate() {
        entities += item.key_hashes().len().max(1);
        bytes += item.size();
        if position > 0 && (entities > I::MAX_COUNT || bytes > MAX_BYTES || singles >= max_singles)
        {
            return (position, latest);
        }
        singles += usize::from(item.reply().is_only_one());
        if !item.reply().same_call(previous.reply()) {
            let deadline = deadline_of(item);
            if !(earliest..=latest).contains(&deadline) {
                if latest.max(deadline) - earliest.min(deadline) > DEADLINE_SLACK {
                    return (position, latest);
                }
                earliest = earliest.min(deadline);
                latest = latest.max(deadline);
            }
            previous = item;
        }
    }
    (line.len(), latest)
}

/// A place in the line for one key, which is given up on drop.
pub(crate) struct KeyLock<I: BatchItem> {
    queue: Arc<BatchQueue<I>>,
    hash: u64,
    ticket: u64,
    _running: Running,
}

impl<I: BatchItem> Drop for KeyLock<I> {
    fn drop(&mut self) {
        let mut state = self.queue.state.lock();
        if let Some(item) = state.key_order.unlock(self.hash, self.ticket) {
            state.enqueue(item);
            self.queue.dispatch(state, Start::Now);
        }
    }
}

/// Keeps the count of batches in flight true, however the task that owns it ends.
struct BatchTask<I: BatchItem> {
    queue: Arc<BatchQueue<I>>,
    has_batch: bool,
}

impl<I: BatchItem> BatchTask<I> {
    fn take_batch(&mut self) -> RpcBatch<I> {
        let queue = &self.queue;
        let mut state = queue.state.lock();
        let (items, deadline) = state.take(&queue.service);
        self.has_batch = true;
        state.task_pending = false;
        state.in_flight += 1;
        queue.dispatch(state, Start::IfWorthwhile);
        queue.batch_of(items, deadline)
    }
}

impl<I: BatchItem> Drop for BatchTask<I> {
    fn drop(&mut self) {
        let queue = &self.queue;
        let mut state = queue.state.lock();
        if self.has_batch {
            state.in_flight -= 1;
            if state.in_flight == 0 && state.waiting() == 0 {
                state.short.shrink_to(IDLE_CAPACITY);
                state.long.shrink_to(IDLE_CAPACITY);
                state.key_order.shrink_to(IDLE_CAPACITY);
            }
            return queue.dispatch(state, Start::Now);
        }
        // Its runtime is gone, so nothing will come for the queued items. Dropping them tells their
        // callers so.
        while state.waiting() > 0 {
            let (items, deadline) = state.take(&queue.service);
            MutexGuard::unlocked(&mut state, || drop(queue.batch_of(items, deadline)));
        }
        state.task_pending = false;
    }
}

/// Items that travel together. Dropping it lets the next items on their keys go.
pub(crate) struct RpcBatch<I: BatchItem> {
    pub items: Vec<I>,
    pub deadline: Instant,
    queue: Arc<BatchQueue<I>>,
}

impl<I: BatchItem> RpcBatch<I> {
    pub fn service(&self) -> Arc<Service> {
        self.queue.service.clone()
    }

    /// Moves some items to a batch of their own.
    pub fn extract(&mut self, mut is_wanted: impl FnMut(&I) -> bool) -> Self {
        let items = self.items.extract_if(.., |item| is_wanted(item)).collect();
        self.queue.batch_of(items, self.deadline)
    }

    /// Splits it into at most `ways` batches of neighbours.
    pub fn split(mut self, ways: usize) -> Vec<Self> {
        let size = self.items.len().div_ceil(ways);
        let mut parts = Vec::new();
        while !self.items.is_empty() {
            let items = self.items.drain(..size.min(self.items.len())).collect();
            parts.push(self.queue.batch_of(items, self.deadline));
        }
        parts
    }
}

impl<I: BatchItem> Drop for RpcBatch<I> {
    fn drop(&mut self) {
        if self.items.iter().all(|item| item.key_hashes().is_empty()) {
            return;
        }
        let mut state = self.queue.state.lock();
        for &hash in self.items.iter().flat_map(I::key_hashes) {
            if let Some(item) = state.key_order.leave(hash) {
                state.enqueue(item);
            }
        }
        self.queue.dispatch(state, Start::Now);
    }
}
