//! An async client for Datastore, Google's hosted NoSQL database (Firestore in Datastore mode).
//!
//! You store Rust structs and query them by their fields, and the compiler checks each query. The
//! library batches and retries requests, and keeps indexes right while your models change. It
//! includes an in-memory database for your tests.
//!
//! ```
//! use typed_datastore::{Datastore, Entity};
//!
//! #[derive(Entity)]
//! struct Task {
//!     #[datastore(index)]
//!     done: bool,
//!     notes: String,
//! }
//!
//! # #[tokio::main] async fn main() -> typed_datastore::Result<()> {
//! let db = Datastore::in_memory(); // or Datastore::connect("my-project").await?
//! let task = db.create(Task { done: false, notes: "Buy milk".into() }).await?;
//! db.update(task.key(), |task| task.done = true).await?;
//!
//! let done = db.query::<Task>().filter(Task::fields().done().eq(true));
//! assert_eq!(done.count().await?, 1);
//! # Ok(()) }
//! ```
//!
//! Start with the [tutorial](manual::tutorial). The rest of the [`manual`] has a page for each task.
//!
//! | To | See |
//! |---|---|
//! | Describe your data | [`derive(Entity)`](macro@Entity), [`Key`] |
//! | Connect, read and write | [`Datastore`], [`Stored`], [`Transaction`] |
//! | Find entities | [`Query`], [`Field`] |
//! | Handle a failure | [`ErrorKind`], and the manual's page on [errors](manual::errors) |
//! | Work through a whole kind | [`jobs`] |
//! | Spread heavy traffic | [`scale`] |

// The derives name the crate by its path, also for the library's own models.
extern crate self as typed_datastore;

mod batch;
mod catalog;
mod client;
mod clock;
mod connect;
pub mod dump;
mod error;
#[cfg(fuzzing)]
#[doc(hidden)]
pub mod fuzzing;
pub mod jobs;
#[cfg(any(doc, doctest))]
pub mod manual;
#[cfg(feature = "memory")]
pub mod memory;
mod model;
mod query;
mod rpc;
pub mod scale;
mod status;
mod tasks;
mod traffic;
mod transport;
mod wire;

#[doc(hidden)]
#[path = "private.rs"]
pub mod __private;

pub use catalog::{IndexForm, IndexState, IndexStatus, NextStep};
pub use client::{
    Committed, Datastore, Explanation, Name, Outcome, Query, QueryStream, Store, Transaction,
    WriteStatus, Writes,
};
pub use clock::Clock;
pub use connect::Builder;
pub use error::{Error, ErrorKind, Result};
/// Google's credentials, for [`Builder::credentials`].
pub use google_cloud_auth::credentials;
#[cfg(feature = "rust_decimal")]
pub use model::FixedDecimal;
#[cfg(feature = "serde")]
pub use model::Json;
pub use model::{
    AsKey, ChildOf, Compressed, Compressible, Converted, Entity, Form, GeoPoint, Indexing, Key,
    KeyId, Kind, Property, Record, Root, Stored, Undeclared, Value, ValueError, ValueReader,
    ValueWriter, Version, Writable,
};
pub use query::index::{CompositeIndex, Direction, Indexes};
pub use query::{
    Aggregate, Aggregates, Field, Filter, IntoFilter, Order, Page, PageToken, Projection, Row,
    Transform, UniqueFields, markers,
};
pub use rpc::retry::RetryPolicy;
pub use status::{Code, Status};
pub use traffic::{Cost, Meter};
pub use transport::Rpc;
/// The manual introduces [models](manual::models), and lists all their
/// [attributes and field types](manual::attributes).
pub use typed_datastore_derive::Entity;
/// ```
/// use typed_datastore::{Entity, Key, Projection};
///
/// #[derive(Entity)]
/// struct Task {
///     #[datastore(index)]
///     title: String,
///     notes: String,
/// }
///
/// /// Each field has the name and type of an indexed field of the model, or is the key.
/// #[derive(Projection)]
/// #[datastore(of = Task)]
/// struct Heading {
///     #[datastore(key)]
///     key: Key<Task>,
///     title: String,
/// }
///
/// # let db = typed_datastore::Datastore::in_memory();
/// let headings = db.query::<Task>().project::<Heading>();
/// ```
pub use typed_datastore_derive::Projection;
/// The manual lists its [attributes](manual::attributes), and has a page on [enums](manual::enums).
pub use typed_datastore_derive::Property;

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
