//! The handle and its calls.
//!
//! Each public method starts a [`Call`](crate::rpc::call::Call), which carries the handle's options,
//! one deadline and a span. Reads by key then meet in `Datastore::look_up` (`read`), and writes in
//! `Datastore::submit` (`submit`). Queries (`query`) and the commits of transactions that have read
//! (`transaction`) go straight to `rpc`.

mod bulk;
mod catalogs;
mod edit;
mod expiry;
mod handle;
mod ids;
mod indexes;
pub(crate) mod internal;
mod key_strings;
mod outcomes;
mod query;
mod read;
mod store;
mod submit;
mod time;
mod transaction;
mod transform;
mod tree;
mod unique;
mod write;

pub(crate) use catalogs::Notice;
pub use handle::Datastore;
pub(crate) use handle::{Settings, Transports};
pub use outcomes::{Outcome, WriteStatus};
pub use query::{Explanation, Name, Query, QueryStream};
pub use store::Store;
pub use transaction::{Committed, Transaction, Writes};
