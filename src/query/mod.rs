//! Typed fields, filters, plans, page tokens and needed indexes. No I/O happens here.

pub(crate) mod aggregate;
pub(crate) mod field;
pub(crate) mod filter;
mod floats;
pub(crate) mod index;
pub mod markers;
pub(crate) mod order;
pub(crate) mod plan;
pub(crate) mod range;
pub(crate) mod row;
mod split;
pub(crate) mod tally;
pub(crate) mod token;
mod transform;
pub(crate) mod wire;

pub use aggregate::{Aggregate, Aggregates};
pub use field::Field;
pub use filter::{Filter, IntoFilter, Order};
pub(crate) use index::shape::KEY;
pub use row::{Projection, Row};
pub use token::{Page, PageToken};
pub use transform::Transform;

use crate::error::{Error, ErrorKind};

pub(crate) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidQuery, message)
}
