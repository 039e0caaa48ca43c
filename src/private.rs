//! What the macros' output refers to. None of it is public API.

pub use std::marker::PhantomData;
pub use std::option::Option::{self, None, Some};
pub use std::result::Result::Ok;
pub use std::string::String;
pub use std::vec::Vec;

pub use inventory;
pub use typed_datastore_derive::checked_key;

pub use crate::model::codec::read::EntityReader;
pub use crate::model::codec::write::EntityWriter;
pub use crate::model::companion::{Companion, CompanionKind};
pub use crate::model::entity::{Codec, FieldInfo, Index, Schema, Stamp};
pub use crate::model::form::rules;
pub use crate::model::key::secret::SecretKind;
pub use crate::model::key::text::is_path_of;
pub use crate::model::save::draft::Draft;
pub use crate::model::types::value::recast;
pub use crate::model::types::with::{Conversion, With, Wrapper};
pub use crate::model::unique::UniqueField;
pub use crate::model::variants::{OnlyIn, Variants};
pub use crate::model::{
    ChildOf, Entity, Form, Key, KeyId, Property, Root, ValueError, ValueReader, ValueWriter,
    Writable,
};
pub use crate::query::field::Field;
pub use crate::query::filter::Filter;
pub use crate::query::markers::{
    Arithmetic, Indexed, Nested, Number, Scoped, Sharded, ShardedAndScoped, Text, Unindexed,
};
pub use crate::query::prefix::Prefix;
pub use crate::query::row::{Projection, projected, read_projected, read_projected_with};
use crate::wire::key::Id;

pub mod names {
    pub use crate::model::names::{id, key_name, kind, legacy_kind, legacy_property, property};
}

pub type ValueResult<T> = Result<T, ValueError>;

/// What a model's type parameters must be, besides storable.
pub trait ThreadSafe: Send + Sync + 'static {}

impl<T: Send + Sync + 'static> ThreadSafe for T {}

pub fn named(checked: &str) -> KeyId {
    KeyId::trusted(Id::Name(checked))
}

pub fn numbered(checked: i64) -> KeyId {
    KeyId::trusted(Id::Number(checked))
}

/// A free function, since a missing bound on `Key::new` would lose the message of [`Root`].
pub fn root_key<T: Root>(id: KeyId) -> Key<T> {
    Key::new(id)
}
