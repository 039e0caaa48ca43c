//! The types that a field can have.

#[cfg(any(feature = "chrono", feature = "jiff", feature = "time"))]
mod calendars;
mod collections;
pub(super) mod compressed;
#[cfg(feature = "rust_decimal")]
pub(super) mod decimal;
#[cfg(feature = "serde")]
pub(crate) mod json;
pub(super) mod record;
pub(crate) mod scalars;
pub(super) mod undeclared;
pub(crate) mod value;
pub(crate) mod with;
