//! Ways around hot spots: too much traffic on one entity, or on one narrow range of keys.

mod cohort;
mod piece;
mod replica;

pub use cohort::Cohort;
pub use replica::Replicated;

pub use crate::traffic::Ramp;
