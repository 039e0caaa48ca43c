//! Builds and runs queries.

mod aggregate;
mod builder;
mod cursor;
mod explain;
mod forms;
mod merge;
mod metadata;
mod page;
mod parts;
mod reader;
mod stream;

pub use builder::Query;
pub use explain::Explanation;
pub use metadata::Name;
pub use stream::QueryStream;
