//! Entities exactly as they are stored, and files of them as JSON lines.
//!
//! [`Datastore::dump`](crate::Datastore::dump) and [`Datastore::load`](crate::Datastore::load) move
//! entities between a database and such a file. A [`Reader`] and a [`Writer`] work on the file alone.
//! The manual's page on dumps has the format.
//!
//! ```
//! use typed_datastore::dump::{Header, Reader, Writer};
//!
//! let fixtures = r#"{"key": {"path": [{"kind": "Task", "name": "milk"}]}}"#;
//! let mut writer = Writer::new(Vec::new(), &Header::default())?;
//! for entity in Reader::new(fixtures.as_bytes()) {
//!     writer.write(&entity?)?;
//! }
//! assert_eq!(Reader::new(&writer.finish()?[..]).count(), 1);
//! # Ok::<(), typed_datastore::Error>(())
//! ```

mod entity;
mod frame;
mod from_json;
mod reader;
mod to_json;
mod value;
mod writer;

pub use entity::RawEntity;
pub(crate) use entity::is_portable;
pub use frame::Header;
pub use reader::Reader;
pub(crate) use reader::cannot_read;
pub use value::{RawData, RawProperties, RawValue};
pub use writer::Writer;
