//! A typed, async client for Firestore in Datastore mode.

mod clock;
mod error;
#[cfg(feature = "memory")]
pub mod memory;
mod query;
mod transport;

pub use clock::Clock;
pub use error::{Error, ErrorKind, Result};
pub use query::index::{CompositeIndex, Direction, Indexes};
pub use transport::Rpc;

/// Google's generated protobuf types.
use googleapis_tonic_google_datastore_v1::google::datastore::v1 as pb;
