//! Shares RPCs among concurrent calls.

mod coalescer;
mod gate;
mod lanes;
pub(super) mod lookup;
mod pace;
mod replies;
pub(super) mod writer;

pub(super) use coalescer::Coalescer;
pub(super) use lanes::{KeyLocks, lane_of};
pub(super) use replies::Replies;
