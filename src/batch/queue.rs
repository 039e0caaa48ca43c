//! Decides when queued items leave, and which leave together.
//!
//! There is no standing worker. Each batch is a task, a flight, that takes what is queued when it
//! starts. Idle, that is at once; busy, it first lets other callers run. An alarm looks after the
//! items that are left waiting behind slow flights.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};

use super::admission;
use super::alarm::Alarm;
use super::backpressure::{Gate, Turn};
use super::key_order::Lanes;
use super::replies::{Replies, Reply};
use crate::error::{Error, Result};
use crate::rpc::call::Call;
use crate::rpc::failure::timeout;
use crate::rpc::service::Service;
use crate::tasks::Running;
use crate::traffic::Operation;

const MAX_FLIGHTS: usize = 64;
/// A batch's callers are served one after another, and each waits for all of them. In smaller
/// batches the client's work and the service's overlap, so this applies while flights are to spare.
const MAX_SINGLE_CALLS: usize = 128;
/// Under the 4 MiB that the emulators take.
const MAX_BYTES: usize = 3 << 20;
/// Items share a batch, which runs to the last of their deadlines, if those are this close.
const DEADLINE_SLACK: Duration = Duration::from_millis(250);
/// The longest that an item waits for others to join it, should the flights ahead of it be slow.
const PATIENCE: Duration = Duration::from_millis(10);
/// The capacity that an idle queue keeps.
const IDLE_CAPACITY: usize = 4096;

/// One item of a batch.
pub(crate) trait Work: Sized + Send + 'static {
    type Output: Send;

    /// How many entities one RPC takes.
    const MAX_COUNT: usize;

    fn reply(&self) -> &Reply<Self::Output>;

    fn size(&self) -> usize;

    /// What it does, for the ramps and the watch.
    fn operations(&self) -> impl ExactSizeIterator<Item = Operation<'_>>;

    /// The keys on which it must keep its place in line.
    fn lanes(&self) -> &[u64] {
        &[]
    }

    /// Answers an item that will never be sent.
    fn give_up(&mut self, error: Error);

    /// Answers every item.
    fn serve(batch: Batch<Self>) -> impl Future<Output = ()> + Send;
}

pub(crate) struct Coalescer<W: Work> {
    service: Arc<Service>,
    gate: Arc<Gate>,
    state: Mutex<State<W>>,
}

struct State<W> {
    lanes: Lanes<W>,
    ready: VecDeque<W>,
    /// Items of calls that fill more than one RPC. They give way to the others.
    bulk: VecDeque<W>,
    in_flight: usize,
    /// Whether a flight has been spawned that has not yet taken its batch.
    boarding: bool,
    /// Whether that flight has been passed over for the other queue.
    bulk_is_next: bool,
    last_success: Option<Instant>,
    /// When to look for waiting items whose time is up.
    next_expiry: Option<Instant>,
    alarm: Alarm,
}

impl<W: Work> Coalescer<W> {
    pub fn new(service: Arc<Service>) -> Arc<Self> {
        let (ready, bulk) = Default::default();
        let state = State {
            lanes: Lanes::default(),
            ready,
            bulk,
            in_flight: 0,
            boarding: false,
            bulk_is_next: false,
            last_success: None,
            next_expiry: None,
            alarm: Alarm::default(),
        };
        Arc::new(Self { service, gate: Arc::default(), state: Mutex::new(state) })
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.gate.is_open()
    }

    /// Waits behind earlier calls, and for room. Hold the turn until after the push.
    pub async fn wait_for_room(&self, call: &Call) -> Result<Turn<'_>> {
        let _waiting = self.service.tasks.enter();
        timeout_at(call.deadline, self.gate.wait())
            .await
            .map_err(|_| timeout("while the queue was full"))
    }

    /// Queues a call's items, which hold about `bytes`.
    #[inline]
    pub fn push<I>(
        self: &Arc<Self>,
        call: &Call,
        bytes: usize,
        items: impl ExactSizeIterator<Item = I>,
        make: impl Fn(I, Reply<W::Output>) -> W,
    ) -> Replies<W::Output> {
        let weight = self.gate.weigh(bytes + items.len() * size_of::<W>());
        let replies = Replies::new(call, items.len(), Some(weight));
        let mut state = self.state.lock();
        state.next_expiry =
            Some(state.next_expiry.map_or(call.deadline, |it| it.min(call.deadline)));
        for (position, item) in items.enumerate() {
            if let Some(item) = state.lanes.enter(make(item, replies.reply(position)), W::lanes) {
                state.enqueue(item);
            }
        }
        self.dispatch(state, false);
        replies
    }

    /// Takes a place in a lane, and keeps later items out of it. The lane is the holder's once the
    /// receiver, if there is one, is ready.
    pub fn hold(self: &Arc<Self>, lane: u64) -> (Hold<W>, Option<oneshot::Receiver<()>>) {
        let (ticket, turn) = self.state.lock().lanes.claim(lane);
        (Hold { coalescer: self.clone(), lane, ticket, _running: self.service.tasks.enter() }, turn)
    }

    /// Starts a flight if one is due. The more there are, the more items a further one must have,
    /// unless one has just ended.
    #[inline]
    fn dispatch(self: &Arc<Self>, mut state: MutexGuard<'_, State<W>>, one_ended: bool) {
        let waiting = state.ready.len() + state.bulk.len();
        let can_leave = waiting > 0 && state.in_flight < MAX_FLIGHTS;
        if state.boarding {
            // That flight comes back here as it departs.
        } else if can_leave && (one_ended || 2 * waiting >= state.in_flight) {
            state.boarding = true;
            let is_busy = state.in_flight > 0;
            drop(state);
            self.launch(is_busy);
        } else if can_leave {
            self.set_alarm(&mut state, Instant::now() + PATIENCE);
        } else if waiting > 0 || state.lanes.holds_any() {
            state.next_expiry.into_iter().for_each(|time| self.set_alarm(&mut state, time));
        } else {
            state.next_expiry = None;
            if state.in_flight == 0 {
                state.alarm.cancel();
            }
        }
    }

    fn set_alarm(self: &Arc<Self>, state: &mut State<W>, time: Instant) {
        let coalescer = Arc::downgrade(self);
        state.alarm.set(time, move || coalescer.upgrade().iter().for_each(Self::ring));
    }

    fn ring(self: &Arc<Self>) {
        let (mut state, now) = (self.state.lock(), Instant::now());
        state.alarm.cancel();
        let is_time = state.next_expiry.is_some_and(|time| time <= now);
        let items = if is_time { state.expire(now) } else { Vec::new() };
        self.dispatch(state, true);
        drop(Batch { items, deadline: now, coalescer: self.clone() });
    }

    fn launch(self: &Arc<Self>, is_busy: bool) {
        let mut flight = Flight { coalescer: self.clone(), departed: false };
        self.service.tasks.spawn(async move {
            if is_busy {
                tokio::task::yield_now().await;
            }
            let batch = flight.depart();
            admission::serve_after(0, batch).await;
        });
    }
}

impl<W: Work> State<W> {
    #[inline]
    fn enqueue(&mut self, item: W) {
        if is_bulk(&item) { self.bulk.push_back(item) } else { self.ready.push_back(item) }
    }

    /// Fails the waiting items whose time is up, and returns those that can leave their lanes.
    fn expire(&mut self, now: Instant) -> Vec<W> {
        let error = timeout("while it waited its turn");
        let mut next = None::<Instant>;
        for item in self.ready.iter_mut().chain(self.lanes.held()).filter(|it| !is_bulk(*it)) {
            match item.reply().call().deadline {
                deadline if deadline <= now => item.give_up(error.clone()),
                deadline => next = Some(next.map_or(deadline, |it| it.min(deadline))),
            }
        }
        self.next_expiry = next.map(|next| next.max(now + DEADLINE_SLACK));
        let (ready, late): (Vec<_>, _) = self.ready.drain(..).partition(|it| it.reply().is_open());
        self.ready = ready.into();
        late
    }

    /// The next batch and its deadline. The two queues take turns.
    fn take(&mut self) -> (Vec<W>, Instant) {
        let from_bulk = self.ready.is_empty() || (self.bulk_is_next && !self.bulk.is_empty());
        self.bulk_is_next = !from_bulk;
        // A call of any length has its time anew as long as the service keeps answering.
        let progress = self.last_success.filter(|_| from_bulk);
        let deadline_of = |item: &W| match (item.reply().call(), progress) {
            (call, Some(then)) => {
                call.deadline.max(then.checked_add(call.scope.timeout).unwrap_or(then))
            }
            (call, None) => call.deadline,
        };
        let mut singles_left =
            if self.in_flight < MAX_FLIGHTS / 2 { MAX_SINGLE_CALLS } else { usize::MAX };
        let queue = if from_bulk { &mut self.bulk } else { &mut self.ready };
        let first = queue.front().map_or_else(Instant::now, deadline_of);
        let (mut earliest, mut latest, mut count, mut bytes, mut taken) = (first, first, 0, 0, 0);
        for item in queue.iter() {
            let deadline = deadline_of(item);
            count += item.lanes().len().max(1);
            bytes += item.size();
            let fits = count <= W::MAX_COUNT && bytes <= MAX_BYTES && singles_left > 0;
            singles_left = singles_left.saturating_sub(usize::from(item.reply().siblings() == 1));
            let is_close = (earliest..=latest).contains(&deadline)
                || latest.max(deadline) - earliest.min(deadline) <= DEADLINE_SLACK;
            if taken > 0 && !(fits && is_close) {
                break;
            }
            (earliest, latest, taken) = (earliest.min(deadline), latest.max(deadline), taken + 1);
        }
        (queue.drain(..taken).collect(), latest)
    }
}

#[inline]
pub(super) fn is_bulk<W: Work>(item: &W) -> bool {
    item.reply().siblings() > W::MAX_COUNT
}

/// A place in a lane, which is given up on drop.
pub(crate) struct Hold<W: Work> {
    coalescer: Arc<Coalescer<W>>,
    lane: u64,
    ticket: u64,
    _running: Running,
}

impl<W: Work> Drop for Hold<W> {
    fn drop(&mut self) {
        let mut state = self.coalescer.state.lock();
        if let Some(item) = state.lanes.release(self.lane, self.ticket) {
            state.enqueue(item);
            self.coalescer.dispatch(state, true);
        }
    }
}

/// Keeps the count of flights true, however its task ends.
struct Flight<W: Work> {
    coalescer: Arc<Coalescer<W>>,
    departed: bool,
}

impl<W: Work> Flight<W> {
    fn depart(&mut self) -> Batch<W> {
        let mut state = self.coalescer.state.lock();
        let (items, deadline) = state.take();
        (state.boarding, self.departed) = (false, true);
        state.in_flight += 1;
        self.coalescer.dispatch(state, false);
        Batch { items, deadline, coalescer: self.coalescer.clone() }
    }
}

impl<W: Work> Drop for Flight<W> {
    fn drop(&mut self) {
        let coalescer = &self.coalescer;
        let mut state = coalescer.state.lock();
        if self.departed {
            state.in_flight -= 1;
            if state.in_flight == 0 && state.ready.is_empty() && state.bulk.is_empty() {
                state.ready.shrink_to(IDLE_CAPACITY);
                state.bulk.shrink_to(0);
                state.lanes.shrink_to(IDLE_CAPACITY);
            }
            return coalescer.dispatch(state, true);
        }
        // Its runtime is gone, and nothing else will come for what is queued: fail that, not hang.
        while !(state.ready.is_empty() && state.bulk.is_empty()) {
            let (items, deadline) = state.take();
            MutexGuard::unlocked(&mut state, || {
                drop(Batch { items, deadline, coalescer: coalescer.clone() })
            });
        }
        state.boarding = false;
    }
}

/// Items that travel together. Dropping it lets the next in their lanes go.
pub(crate) struct Batch<W: Work> {
    pub items: Vec<W>,
    pub deadline: Instant,
    coalescer: Arc<Coalescer<W>>,
}

impl<W: Work> Batch<W> {
    pub fn service(&self) -> Arc<Service> {
        self.coalescer.service.clone()
    }

    pub fn note_success(&self) {
        self.coalescer.state.lock().last_success = Some(Instant::now());
    }

    /// Moves some items to a batch of their own.
    pub fn extract(&mut self, mut wanted: impl FnMut(&W) -> bool) -> Self {
        let items = self.items.extract_if(.., |item| wanted(item)).collect();
        Self { items, deadline: self.deadline, coalescer: self.coalescer.clone() }
    }

    /// Splits it into at most `ways` batches of neighbours.
    pub fn split(mut self, ways: usize) -> Vec<Self> {
        let (size, mut parts) = (self.items.len().div_ceil(ways), Vec::new());
        while !self.items.is_empty() {
            let items = self.items.drain(..size.min(self.items.len())).collect();
            parts.push(Self { items, deadline: self.deadline, coalescer: self.coalescer.clone() });
        }
        parts
    }
}

impl<W: Work> Drop for Batch<W> {
    fn drop(&mut self) {
        if self.items.iter().all(|item| item.lanes().is_empty()) {
            return;
        }
        let mut state = self.coalescer.state.lock();
        for &lane in self.items.iter().flat_map(W::lanes) {
            if let Some(item) = state.lanes.leave(lane) {
                state.enqueue(item);
            }
        }
        self.coalescer.dispatch(state, true);
    }
}
