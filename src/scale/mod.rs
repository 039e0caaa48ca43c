//! Ways around hot spots: too much traffic on one entity, or on one narrow range of keys.
//!
//! | For | Use |
//! |---|---|
//! | Many writes to one value | [`Counter`], [`Sharded`] |
//! | Many reads of one value | [`Replicated`] |
//! | Traffic to a new kind | [`Ramp`], [`Cohort`] |
//! | Keys that start with a time | [`Rollover`] |
//! | Finding them | [`Datastore::hot_spots`](crate::Datastore::hot_spots) |

mod cohort;
mod combine;
mod counter;
mod piece;
mod replica;
mod rollover;
mod sharded;

pub use cohort::Cohort;
pub use counter::Counter;
pub(crate) use piece::{REPLICA_KIND, SHARD_KIND};
pub use replica::Replicated;
pub use rollover::Rollover;
pub use sharded::{Merge, Sharded};

pub use crate::traffic::{HotSpot, Pattern, Ramp};
