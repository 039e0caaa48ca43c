//! Builds and runs queries.

mod aggregate;
mod builder;
mod cursor;
mod descendants;
mod explain;
mod forms;
mod merge;
mod metadata;
mod page;
mod parts;
mod reader;
mod spread;
mod stream;

pub use builder::Query;
pub(super) use descendants::Descendants;
pub use explain::Explanation;
pub use metadata::Name;
pub(super) use spread::ShardSpread;
pub use stream::QueryStream;
