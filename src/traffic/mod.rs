//! What each operation passes through before it is batched.

pub(crate) mod cost;
mod ramp;

pub use cost::{Cost, Meter};
pub use ramp::Ramp;
