//! Composite indexes: which ones a query needs, and `index.yaml`.

mod composite;
mod dialect;
mod fewest;
mod needed;
#[cfg(feature = "memory")]
mod needs_log;
mod set;
pub(crate) mod shape;
mod yaml;

pub use composite::{CompositeIndex, Direction};
pub(crate) use needed::needed_indexes;
pub use set::Indexes;
