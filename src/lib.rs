//! A typed, async client for Firestore in Datastore mode.

// The derives name the crate by its path, also for the library's own models.
extern crate self as typed_datastore;

mod client;
mod clock;
mod connect;
mod error;
#[cfg(doctest)]
mod manual;
#[cfg(feature = "memory")]
pub mod memory;
mod model;
mod query;
mod traffic;
mod transport;

#[doc(hidden)]
#[path = "private.rs"]
pub mod __private;

pub use client::{
    Committed, Datastore, Explanation, Name, Outcome, Query, QueryStream, RetryPolicy, Transaction,
    WriteStatus, Writes,
};
pub use clock::Clock;
pub use connect::Builder;
pub use error::{Error, ErrorKind, Result};
/// Google's credentials, for [`Builder::credentials`].
pub use google_cloud_auth::credentials;
#[cfg(feature = "serde")]
pub use model::Json;
pub use model::{
    AsKey, ChildOf, Compressed, Compressible, Converted, Entity, Form, GeoPoint, Indexing, Key,
    KeyId, Kind, Property, Record, Root, Stored, Value, ValueError, ValueReader, ValueWriter,
    Version, Writable,
};
pub use query::index::{CompositeIndex, Direction, Indexes};
pub use query::{
    Aggregate, Aggregates, Field, Filter, IntoFilter, Order, Page, PageToken, Projection, Row,
    Transform, markers,
};
pub use traffic::{Cost, Meter};
pub use transport::Rpc;
pub use typed_datastore_derive::{Entity, Projection, Property};

/// Google's generated protobuf types.
use googleapis_tonic_google_datastore_v1::google::datastore::v1 as pb;

/// A [`Key`] from a literal name or ID, which is checked at compile time.
///
/// ```
/// use typed_datastore::{Entity, key};
///
/// #[derive(Entity)]
/// struct Order {}
///
/// #[derive(Entity)]
/// #[datastore(parent = Order)]
/// struct Line {}
///
/// let order = key!(Order, "spring-sale");
/// let line = key!(Line, 7, parent = order);
/// assert_eq!(line.parent(), Some(order));
/// ```
#[macro_export]
macro_rules! key {
    ($($arguments:tt)*) => {
        $crate::__private::checked_key!($crate $($arguments)*)
    };
}
