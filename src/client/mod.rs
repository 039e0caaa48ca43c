//! The handle, and everything between its calls and the transport.
//!
//! From the bottom: `rpc` makes and retries one RPC; `batch` shares RPCs among calls; the other
//! modules are the calls that users have.

mod batch;
mod bulk;
mod call;
mod edit;
pub(crate) mod extend;
mod handle;
mod ids;
mod key_strings;
mod query;
mod read;
pub(crate) mod rpc;
mod time;
mod transaction;
mod write;

pub use bulk::{Outcome, WriteStatus};
pub use handle::Datastore;
pub(crate) use handle::Settings;
pub use query::{Explanation, Name, Query, QueryStream};
pub use rpc::retry::RetryPolicy;
pub use transaction::{Committed, Transaction, Writes};
