//! Carries the results for one call's items back to it, through one allocation.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Waker};

use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;

use crate::rpc::call::Call;

/// A result for each item, in order. One is `None` if the task that had its item is gone.
pub(crate) type Results<T> = SmallVec<[Option<T>; 1]>;

/// Like `collect`, which is slow for the usual single item.
#[inline]
pub(crate) fn collect_small<T>(mut items: impl Iterator<Item = T>) -> SmallVec<[T; 1]> {
    if items.size_hint().1 == Some(1) {
        return items.next().map_or_else(SmallVec::new, |only| SmallVec::from_buf([only]));
    }
    items.collect()
}

/// The caller's end, which is ready once every [`Reply`] was sent or dropped.
pub(crate) struct Replies<T>(Arc<CallResults<T>>);

/// The end that one item takes along.
pub(crate) struct Reply<T> {
    inner: Arc<CallResults<T>>,
    position: usize,
    /// Only one task uses it, but that may give up on the item while an RPC has borrowed it.
    is_sent: AtomicBool,
}

struct CallResults<T> {
    call: Call,
    count: usize,
    is_caller_gone: AtomicBool,
    state: Mutex<Collected<T>>,
}

struct Collected<T> {
    results: Results<T>,
    open: usize,
    waker: Option<Waker>,
}

impl<T> Replies<T> {
    /// Both ends for `count` items.
    #[inline]
    pub fn new(call: &Call, count: usize) -> Self {
        let results = collect_small(std::iter::repeat_with(|| None).take(count));
        let state = Mutex::new(Collected { results, open: count, waker: None });
        let is_caller_gone = AtomicBool::new(false);
        Self(Arc::new(CallResults { call: call.clone(), count, is_caller_gone, state }))
    }

    /// The end for the item at `position`. Each must be taken exactly once.
    #[inline]
    pub fn reply(&self, position: usize) -> Reply<T> {
        Reply { inner: self.0.clone(), position, is_sent: AtomicBool::new(false) }
    }
}

impl<T> Drop for Replies<T> {
    #[inline]
    fn drop(&mut self) {
        self.0.is_caller_gone.store(true, Relaxed);
    }
}

impl<T> Future for Replies<T> {
    type Output = Results<T>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Results<T>> {
        let mut state = self.0.state.lock();
        if state.open == 0 {
            return Poll::Ready(std::mem::take(&mut state.results));
        }
        if !state.waker.as_ref().is_some_and(|waker| waker.will_wake(cx.waker())) {
            state.waker = Some(cx.waker().clone());
        }
        Poll::Pending
    }
}

impl<T> Reply<T> {
    #[inline]
    pub fn call(&self) -> &Call {
        &self.inner.call
    }

    /// Whether its call has no other item.
    #[inline]
    pub fn is_only_one(&self) -> bool {
        self.inner.count == 1
    }

    #[inline]
    pub fn is_sent(&self) -> bool {
        self.is_sent.load(Relaxed)
    }

    #[inline]
    pub fn is_caller_gone(&self) -> bool {
        self.inner.is_caller_gone.load(Relaxed)
    }

    pub fn same_call(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.inner, &other.inner)
    }

    /// Only the first result counts.
    #[inline]
    pub fn send(&self, result: T) {
        self.close(Some(result));
    }

    #[inline]
    fn close(&self, result: Option<T>) {
        if !self.is_sent() {
            ReplySender::default().close(self, result);
        }
    }
}

/// Sends results, with one lock for those of a call that follow each other. Nothing else may use
/// their replies until it is dropped.
pub(crate) struct ReplySender<'a, T>(Option<(&'a CallResults<T>, MutexGuard<'a, Collected<T>>)>);

impl<T> Default for ReplySender<'_, T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<'a, T> ReplySender<'a, T> {
    /// Only the first result counts.
    #[inline]
    pub fn send(&mut self, reply: &'a Reply<T>, result: T) {
        if !reply.is_sent() {
            self.close(reply, Some(result));
        }
    }

    #[inline]
    fn close(&mut self, reply: &'a Reply<T>, result: Option<T>) {
        reply.is_sent.store(true, Relaxed);
        let call = &*reply.inner;
        self.0.take_if(|(locked, _)| !std::ptr::eq(*locked, call));
        let (_, state) = self.0.get_or_insert_with(|| (call, call.state.lock()));
        if let Some(slot) = state.results.get_mut(reply.position) {
            *slot = result;
        }
        state.open -= 1;
        if state.open == 0 {
            let waker = state.waker.take();
            self.0 = None;
            waker.into_iter().for_each(Waker::wake);
        }
    }
}

impl<T> Drop for Reply<T> {
    #[inline]
    fn drop(&mut self) {
        self.close(None);
    }
}
