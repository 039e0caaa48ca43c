//! The handle, and everything between its calls and the transport.
//!
//! From the bottom: `rpc` makes and retries one RPC; `batch` shares RPCs among calls; the other
//! modules are the calls that users have.

mod bulk;
mod edit;
mod handle;
mod ids;
pub(crate) mod internal;
mod key_strings;
mod query;
mod read;
mod time;
mod transaction;
mod write;

pub use bulk::{Outcome, WriteStatus};
pub use handle::Datastore;
pub(crate) use handle::Settings;
pub use query::{Explanation, Name, Query, QueryStream};
pub use transaction::{Committed, Transaction, Writes};
