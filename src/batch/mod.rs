//! Shares RPCs among concurrent calls.
//!
//! A client has one [`BatchQueue`] for lookups, one for IDs and one for writes. A write takes this path:
//!
//! 1. It takes its place in the line for each of its keys (`key_order`). If the queue holds too many
//!    bytes, it waits there unencoded until there is room (`backpressure`, `reservation`).
//! 2. Once it is first on its keys, it waits for the service to have room (`waiting`, `in_flight`).
//! 3. A task takes it with the others that are waiting, as a batch (`queue`, `rpc_batch`). It brings
//!    along the like writes behind it on its key, and they count as one: a *run* (`runs`).
//! 4. The batch passes its kinds' ramps and the hot-spot watch (`admission`).
//! 5. It is sorted into commits, so that a write that may meet a lock goes alone (`writes`).
//! 6. Each is sent (`commit`). After a failure, a lookup may show what happened (`inquiry`).
//!    Otherwise the commit is sent again, or split to find the write at fault.
//! 7. Each caller gets the result of its own write (`replies`), and the next write to its key can go.
//!
//! An `update` is queued as a write whose bytes are not known yet. When its run's turn comes, the
//! entity is read once, each caller edits it in turn (`editor`), and the result is written once
//! (`edits`). That read and that write are queued as *steps*, which wait for nothing. Other work
//! that must read before it writes is queued whole, as a `procedure`, and sends steps too.
//!
//! A lookup has no line for its key and no bound on bytes, and ends in `lookups`. So it is with `ids`.
//!
//! These hold throughout:
//! - One client's writes to a key apply in the order in which they were first polled.
//! - Only the client's own tasks hold a key or a share of the service. A caller that is asked for
//!   its bytes or its edit, and is not polled, loses its place and takes a new one later.
//! - A write that has been encoded is sent even if its caller is dropped.
//! - Every item is answered by its own deadline, whatever those of its batch. One that cannot finish
//!   in time fails unsent. If its task dies with its runtime, the caller learns that.
//! - A write that the service refuses fails alone. An attempt with no clear answer is of unknown
//!   outcome for all who shared it, unless it has a receipt or is safe to send again.
//! - No task runs while the queue is idle, and a lone call waits for no timer.

mod admission;
mod alarm;
mod backpressure;
mod commit;
pub(crate) mod editor;
mod edits;
pub(crate) mod ids;
mod in_flight;
mod inquiry;
mod key_order;
pub(crate) mod lookups;
mod markers;
pub(crate) mod procedure;
mod queue;
mod replies;
mod reservation;
mod rpc_batch;
mod runs;
mod upkeep;
mod waiting;
pub(crate) mod writes;

pub(crate) use backpressure::Room;
pub(crate) use key_order::KeyHashes;
pub(crate) use queue::{BatchQueue, MAX_BYTES, Placement};
pub(crate) use replies::{Replies, Results, collect_small};
pub(crate) use reservation::Reservation;
