//! Names, keys, values, entities and their wire form. No I/O happens here.

#[cfg(any(feature = "chrono", feature = "jiff", feature = "time"))]
mod calendars;
mod collections;
pub(crate) mod companion;
mod compressed;
mod dotted;
pub(crate) mod encode;
pub(crate) mod entity;
pub(crate) mod flaws;
pub(crate) mod form;
pub(crate) mod hash;
#[cfg(feature = "serde")]
pub(crate) mod json;
pub(crate) mod key;
mod key_id;
pub(crate) mod key_string;
mod limits;
mod lineage;
mod merge;
pub(crate) mod names;
pub(crate) mod partition;
pub(crate) mod path;
pub(crate) mod property;
pub(crate) mod raw;
pub(crate) mod read;
mod record;
mod scalars;
mod source;
pub(crate) mod stored;
pub(crate) mod time;
mod value;
pub(crate) mod wire;
pub(crate) mod write;

pub use compressed::{Compressed, Compressible};
pub use encode::{Converted, Writable};
pub use entity::{ChildOf, Entity, Root};
pub use form::Form;
#[cfg(feature = "serde")]
pub use json::Json;
pub use key::{AsKey, Key, Kind};
pub use key_id::KeyId;
pub use property::{Property, ValueError};
pub use read::ValueReader;
pub use record::{Indexing, Record};
pub use scalars::GeoPoint;
pub use stored::{Stored, Version};
pub use value::Value;
pub use write::ValueWriter;
