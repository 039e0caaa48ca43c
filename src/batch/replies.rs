//! Carries the results for one call's items back to it, through one allocation.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::backpressure::BytePermit;
use crate::rpc::call::Call;

/// A result for each item, in order. One is `None` if the task that had its item is gone.
pub(crate) type Results<T> = SmallVec<[Option<T>; 1]>;

/// The caller's end, which is ready once every [`Reply`] was sent or dropped.
pub(crate) struct Replies<T>(Arc<CallResults<T>>);

/// The end that one item takes along.
pub(crate) struct Reply<T> {
    inner: Arc<CallResults<T>>,
    /// `None` once it was sent.
    position: Option<usize>,
}

struct CallResults<T> {
    call: Call,
    count: usize,
    state: Mutex<Collected<T>>,
}

struct Collected<T> {
    results: Results<T>,
    open: usize,
    waker: Option<Waker>,
    permit: Option<BytePermit>,
}

impl<T> Replies<T> {
    /// Both ends for `count` items. The permit is held until the last is answered.
    #[inline]
    pub fn new(call: &Call, count: usize, permit: BytePermit) -> Self {
        let results = std::iter::repeat_with(|| None).take(count).collect();
        let state =
            Mutex::new(Collected { results, open: count, waker: None, permit: Some(permit) });
        Self(Arc::new(CallResults { call: call.clone(), count, state }))
    }

    /// The end for the item at `position`. Each must be taken exactly once.
    #[inline]
    pub fn reply(&self, position: usize) -> Reply<T> {
        Reply { inner: self.0.clone(), position: Some(position) }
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
        state.waker = Some(cx.waker().clone());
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
        self.position.is_none()
    }

    pub fn same_call(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.inner, &other.inner)
    }

    /// Only the first result counts.
    #[inline]
    pub fn send(&mut self, result: T) {
        self.close(Some(result));
    }

    #[inline]
    fn close(&mut self, result: Option<T>) {
        let Some(position) = self.position.take() else { return };
        let mut state = self.inner.state.lock();
        if let Some(slot) = state.results.get_mut(position) {
            *slot = result;
        }
        state.open -= 1;
        if state.open == 0 {
            let waker = state.waker.take();
            let _permit = state.permit.take();
            drop(state);
            if let Some(waker) = waker {
                waker.wake();
            }
        }
    }
}

impl<T> Drop for Reply<T> {
    #[inline]
    fn drop(&mut self) {
        self.close(None);
    }
}
