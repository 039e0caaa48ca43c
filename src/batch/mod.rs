//! Shares RPCs among concurrent calls.
//!
//! A client has one [`BatchQueue`] for lookups and one for writes. A write takes this path:
//!
//! 1. It waits until the queue has room (`backpressure`), and only then is encoded.
//! 2. It is held back while an earlier write to one of its keys is unfinished (`key_order`).
//! 3. A task takes it with the others that are queued, as a batch (`queue`).
//! 4. The batch passes its kinds' ramps and the hot-spot watch (`admission`).
//! 5. It is committed, and split up if the service refuses it (`writes`).
//! 6. Each caller gets the result of its own write (`replies`), and the next write to its key can go.
//!
//! A lookup takes the same path without the second step, and ends in `lookups`.
//!
//! These hold throughout:
//! - One client's writes to a key are sent one at a time, in the order in which they were queued.
//! - A queued write is sent even if its caller is dropped.
//! - Every item is answered. If its task dies with its runtime, the caller learns that.
//! - A write that the service refuses fails alone. An attempt with no clear answer is of unknown
//!   outcome for all who shared it, unless it is safe to send again.
//! - No task runs while the queue is idle, and a lone call waits for no timer.

mod admission;
mod alarm;
mod backpressure;
mod key_order;
pub(crate) mod lookups;
mod queue;
mod replies;
pub(crate) mod writes;

pub(crate) use backpressure::QueueTurn;
pub(crate) use key_order::key_hash;
pub(crate) use queue::BatchQueue;
pub(crate) use replies::{Replies, Results};
