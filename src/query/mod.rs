//! Typed fields, filters, plans, page tokens and needed indexes. No I/O happens here.

pub(crate) mod aggregate;
pub(crate) mod field;
pub(crate) mod filter;
pub(crate) mod index;
pub mod markers;
pub(crate) mod path;
pub(crate) mod plan;
pub(crate) mod prefix;
pub(crate) mod row;
mod secrecy;
pub(crate) mod sort_key;
mod summary;
pub(crate) mod token;
pub(crate) mod transform;
pub(crate) mod unique;

pub use aggregate::{Aggregate, Aggregates};
pub use field::Field;
pub use filter::{Filter, IntoFilter, Order};
pub(crate) use index::shape::KEY;
pub use row::{Projection, Row};
pub use token::{Page, PageToken};
pub use transform::Transform;
pub use unique::UniqueFields;
