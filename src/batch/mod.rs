//! Shares RPCs among concurrent calls.

mod admission;
mod alarm;
mod backpressure;
mod key_order;
pub(crate) mod lookups;
mod queue;
mod replies;
pub(crate) mod writes;

pub(crate) use backpressure::Turn;
pub(crate) use key_order::lane_of;
pub(crate) use queue::Coalescer;
pub(crate) use replies::Replies;
