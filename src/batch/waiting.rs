//! The items that have not left yet, and which of them leave together.

use std::collections::VecDeque;
use std::time::Duration;

use foldhash::HashSet;
use tokio::time::Instant;

use super::backpressure::{Backpressure, Charge, Room, Waiter};
use super::in_flight::LongCalls;
use super::key_order::{KeyHashes, KeyOrder, Next, Ticket};
use super::queue::{BatchItem, MAX_BYTES};
use super::rpc_batch::{Deadlines, is_too_late};
use crate::error::Error;
use crate::rpc::call::Length;
use crate::rpc::service::Service;
use crate::tasks::Running;

/// The capacity that an idle queue keeps. Up to this many items, abandoned ones are not looked for.
const IDLE_CAPACITY: usize = 4096;

pub(super) struct Waiting<I> {
    pub key_order: KeyOrder<I>,
    pub backpressure: Backpressure,
    steps: VecDeque<I>,
    /// The items of short calls that are free to go.
    short: VecDeque<I>,
    /// Those of long calls. The two lines take turns, so that a long call does not hold up the rest.
    long: VecDeque<I>,
    last_taken: Length,
    /// No waiting item's time is up before this.
    pub next_expiry: Option<Instant>,
    /// How many items the last sweep left.
    swept_to: usize,
}

/// How much the next batch may hold.
pub(super) struct Allowance {
    pub entities: usize,
    pub single_calls: usize,
    pub long_calls: LongCalls,
    /// How long batches have taken lately.
    pub latency: Duration,
}

pub(super) struct Taken<I> {
    pub items: Vec<I>,
    pub entities: usize,
    pub deadlines: Deadlines,
    /// The shortest of its calls' timeouts.
    pub timeout: Duration,
}

/// What the deadlines of a batch's items are judged by.
struct TakingTime<'a> {
    service: &'a Service,
    now: Instant,
    latency: Duration,
    /// No deadline after this is too late.
    comfortable: Instant,
}

impl<I: BatchItem> Taken<I> {
    /// Whether `item` is still wanted and can finish in time. If so, its deadline is the batch's too.
    /// `previous` is the item before it, if that is not yet among `items`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn admits(&mut self, item: &I, previous: Option<&I>, time: &TakingTime<'_>) -> bool {
        if item.is_abandoned() {
            return false;
        }
        if previous.or(self.items.last()).is_some_and(|it| it.reply().same_call(item.reply())) {
            return true;
        }
        let call = item.reply().call();
        let deadline = time.service.renewed_deadline(call, I::RPC);
        if deadline <= time.comfortable && is_too_late(call, deadline, time.latency, time.now) {
            return false;
        }
        self.deadlines.add(deadline);
        self.timeout = self.timeout.min(call.options.timeout);
        true
    }
}

/// Moves the first `count` of `line` to the end of `items`. A whole line is handed over uncopied.
fn move_front<I>(line: &mut VecDeque<I>, count: usize, items: &mut Vec<I>) {
    if count == line.len() && items.is_empty() {
        *items = std::mem::replace(line, VecDeque::with_capacity(count)).into();
    } else {
        items.extend(line.drain(..count));
    }
}

impl<I: BatchItem> Waiting<I> {
    pub fn new(ramps: usize) -> Self {
        Self {
            key_order: KeyOrder::default(),
            backpressure: Backpressure::new(ramps),
            steps: VecDeque::new(),
            short: VecDeque::new(),
            long: VecDeque::new(),
            last_taken: Length::Long,
            next_expiry: None,
            swept_to: 0,
        }
    }

    /// How many items are free to go, besides steps.
    #[inline]
    pub fn free(&self) -> usize {
        self.short.len() + self.long.len()
    }

    #[inline]
    pub fn has_steps(&self) -> bool {
        !self.steps.is_empty()
    }

    /// Whether any item could go.
    #[inline]
    pub fn has_free(&self, long_calls: LongCalls) -> bool {
        !self.short.is_empty() || (long_calls == LongCalls::MayGo && !self.long.is_empty())
    }

    /// How many items there are, besides steps.
    #[inline]
    pub fn count(&self) -> usize {
        self.free() + self.key_order.held_count()
    }

    #[inline]
    pub fn line(&mut self, length: Length) -> &mut VecDeque<I> {
        match length {
            Length::Step => &mut self.steps,
            Length::Short => &mut self.short,
            Length::Long => &mut self.long,
        }
    }

    /// Adds an item, in a place that was reserved or else in a new one. `charge` is what it counts
    /// for in a room, given the room that it would need.
    #[inline]
    pub fn add(
        &mut self,
        mut item: I,
        reserved: Option<Ticket>,
        charge: impl FnOnce(&I, Option<Room>) -> Charge,
    ) {
        let ticket = reserved.unwrap_or_else(|| self.key_order.join(item.key_hashes()));
        let is_first = self.key_order.is_first(ticket);
        let charge = charge(&item, (!is_first).then_some(Room::HELD));
        item.set_charge(charge);
        self.backpressure.add(charge);
        if is_first {
            self.line(item.reply().call().length).push_back(item);
        } else {
            self.key_order.hold(ticket, item);
        }
    }

    /// Frees the keys and the bytes of an item that was first on its keys.
    #[inline]
    pub fn release(&mut self, item: &I) {
        self.backpressure.release(item.charge());
        for &hash in item.key_hashes() {
            let next = self.key_order.leave(hash);
            self.let_go(next);
        }
    }

    #[inline]
    fn let_go(&mut self, next: Option<Next<I>>) {
        match next {
            Some(Next::Item(item)) => self.line(item.reply().call().length).push_back(item),
            Some(Next::Reserved(ticket)) => self.backpressure.note_first(ticket),
            None => {}
        }
    }

    fn cancel(&mut self, ticket: Ticket, hashes: &[u64]) {
        for &hash in hashes {
            let next = self.key_order.cancel(ticket, hash);
            self.let_go(next);
        }
    }

    /// Returns the first of the places' tickets.
    pub fn reserve(&mut self, places: Vec<KeyHashes>, room: Room, running: Running) -> Ticket {
        let mut first = None;
        let mut behind = HashSet::default();
        let mut seen = HashSet::default();
        for hashes in &places {
            let ticket = self.key_order.join(hashes);
            first.get_or_insert(ticket);
            // A call that writes a key twice must not wait for itself.
            let is_repeat = places.len() > 1 && !seen.insert(hashes);
            if !is_repeat && !self.key_order.is_first(ticket) {
                behind.insert(ticket);
            }
        }
        let first = first.unwrap_or_default();
        self.backpressure.add_waiter(first, Waiter::new(places, behind, room, running));
        first
    }

    /// `None` if it has been filled or cancelled already.
    pub fn cancel_reservation(&mut self, first: Ticket) -> Option<Waiter> {
        let waiter = self.backpressure.remove_waiter(first)?;
        for (ticket, hashes) in (first..).zip(&waiter.places) {
            self.cancel(ticket, hashes);
        }
        Some(waiter)
    }

    /// Sweeps if the items have doubled, so that callers who left cannot fill the memory.
    #[inline]
    pub fn sweep_if_grown(&mut self) {
        if self.count() > IDLE_CAPACITY.max(2 * self.swept_to) {
            self.sweep(Instant::now());
        }
    }

    /// Fails the items of short calls whose time is up, and drops those that nobody wants.
    pub fn sweep(&mut self, now: Instant) {
        let error = timed_out();
        let mut next_expiry: Option<Instant> = None;
        let mut is_over = |item: &I| {
            let call = item.reply().call();
            let is_short = call.length == Length::Short;
            if item.is_abandoned() || (is_short && call.deadline <= now + call.slack()) {
                item.fail(error.clone());
                return true;
            }
            if is_short {
                next_expiry = Some(next_expiry.map_or(call.deadline, |it| it.min(call.deadline)));
            }
            false
        };
        let held = self.key_order.extract_held(&mut is_over);
        let mut free = Vec::new();
        for line in [&mut self.short, &mut self.long] {
            let mut items = Vec::from(std::mem::take(line));
            free.extend(items.extract_if(.., |item| is_over(item)));
            *line = items.into();
        }
        for (ticket, item) in held {
            self.backpressure.release(item.charge());
            self.cancel(ticket, item.key_hashes());
        }
        free.iter().for_each(|item| self.release(item));
        self.next_expiry = next_expiry;
        self.swept_to = self.count();
    }

    /// The line whose turn it is.
    fn next_line(&mut self, long_calls: LongCalls) -> Length {
        if self.has_steps() {
            return Length::Step;
        }
        if long_calls == LongCalls::MustWait {
            self.last_taken = Length::Short;
            return Length::Short;
        }
        let is_longs_turn = self.last_taken == Length::Short && !self.long.is_empty();
        self.last_taken =
            if is_longs_turn || self.short.is_empty() { Length::Long } else { Length::Short };
        self.last_taken
    }

    /// The items of the next batch. Those that could not finish in time are failed on the way.
    pub fn take(&mut self, service: &Service, allowance: &Allowance, now: Instant) -> Taken<I> {
        let length = self.next_line(allowance.long_calls);
        let most = match length {
            Length::Step => I::MAX_COUNT,
            _ => I::MAX_COUNT.min(allowance.entities),
        };
        let mut taken = Taken::<I> {
            items: Vec::new(),
            entities: 0,
            deadlines: Deadlines::default(),
            timeout: Duration::MAX,
        };
        let mut bytes = 0;
        let mut single_calls = 0;
        // So many at the front of the line are in the batch. They are moved there together.
        let mut chosen = 0;
        let has_runs = self.key_order.held_count() > 0;
        // A step's time was judged when its edits' turn came.
        let latency = if length == Length::Step { Duration::ZERO } else { allowance.latency };
        let time = TakingTime { service, now, latency, comfortable: now + 2 * latency };
        while most > 0
            && let line = self.line(length)
            && let Some(first) = line.get(chosen)
        {
            // A procedure may name no key.
            let entities = first.operations().len().max(1);
            let mut size = first.size();
            if taken.entities > 0
                && (taken.entities + entities > most
                    || bytes + size > MAX_BYTES
                    || single_calls >= allowance.single_calls)
            {
                break;
            }
            single_calls += usize::from(first.reply().is_only_one());
            if !has_runs && taken.admits(first, line.get(chosen.wrapping_sub(1)), &time) {
                chosen += 1;
            } else {
                move_front(line, std::mem::take(&mut chosen), &mut taken.items);
                let Some(first) = line.pop_front() else { break };
                let before = taken.items.len();
                let mut followers = Vec::new();
                size = self.take_followers(&first, MAX_BYTES.saturating_sub(bytes), &mut followers);
                for item in std::iter::once(first).chain(followers) {
                    if taken.admits(&item, None, &time) {
                        taken.items.push(item);
                    } else {
                        self.give_up(item);
                    }
                }
                if taken.items.len() == before {
                    continue;
                }
            }
            taken.entities += entities;
            bytes += size;
        }
        move_front(self.line(length), chosen, &mut taken.items);
        taken
    }

    #[cold]
    fn give_up(&mut self, item: I) {
        item.fail(timed_out());
        self.release(&item);
    }

    /// Takes the items that form a run with `first`, and returns the bytes that the run will send.
    fn take_followers(&mut self, first: &I, max_bytes: usize, followers: &mut Vec<I>) -> usize {
        let mut size = first.size();
        let &[hash] = first.key_hashes() else { return size };
        let mut size_with = first.run_sizer();
        let mut fits = |next: &I| {
            let grown = size_with(next).filter(|grown| *grown <= max_bytes);
            size = grown.unwrap_or(size);
            grown.is_some()
        };
        while let Some(next) = self.key_order.share(hash, &mut fits) {
            followers.push(next);
        }
        size
    }

    /// Takes out all that are free to go.
    pub fn drain(&mut self) -> Vec<I> {
        self.steps.drain(..).chain(self.short.drain(..)).chain(self.long.drain(..)).collect()
    }

    /// Gives back the memory that a burst took.
    pub fn shrink(&mut self) {
        self.steps.shrink_to(IDLE_CAPACITY);
        self.short.shrink_to(IDLE_CAPACITY);
        self.long.shrink_to(IDLE_CAPACITY);
        self.key_order.shrink_to(IDLE_CAPACITY);
        self.swept_to = 0;
    }
}

pub(super) fn timed_out() -> Error {
    Error::timeout("while it waited its turn")
}
