//! Models, their keys and field types, and how they are read and saved. No I/O happens here.

pub(crate) mod codec;
pub(crate) mod companion;
pub(crate) mod description;
pub(crate) mod entity;
pub(crate) mod form;
pub(crate) mod key;
pub(crate) mod limits;
pub(crate) mod names;
pub(crate) mod property;
pub(crate) mod save;
pub(crate) mod stored;
pub(crate) mod types;
pub(crate) mod unique;
pub(crate) mod upkeep;
pub(crate) mod variants;

pub use codec::read::ValueReader;
pub use codec::write::ValueWriter;
pub use entity::{ChildOf, Entity, Root};
pub use form::Form;
pub use key::id::KeyId;
pub use key::{AsKey, Key, Kind};
pub use property::{Property, ValueError};
pub use save::draft::{Converted, Writable};
pub use stored::{Stored, Version};
pub use types::compressed::{Compressed, Compressible};
#[cfg(feature = "rust_decimal")]
pub use types::decimal::FixedDecimal;
#[cfg(feature = "serde")]
pub use types::json::Json;
pub use types::record::{Indexing, Record};
pub use types::scalars::GeoPoint;
pub use types::undeclared::Undeclared;
pub use types::value::Value;
