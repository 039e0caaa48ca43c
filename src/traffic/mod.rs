//! What each operation passes through before it is batched.

pub(crate) mod cost;

pub use cost::{Cost, Meter};
