//! Shares RPCs among concurrent calls.

mod alarm;
mod coalescer;
mod gate;
mod lanes;
pub(super) mod lookup;
mod pace;
mod replies;
pub(super) mod writer;

pub(super) use coalescer::Coalescer;
pub(super) use gate::Turn;
pub(super) use lanes::lane_of;
pub(super) use replies::Replies;
