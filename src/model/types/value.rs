//! Any value that the service can store.

use std::time::SystemTime;

use crate::error::{Error, ErrorKind, Result};
use crate::model::codec::read::ReadContext;
use crate::model::codec::write::WriteContext;
use crate::model::entity::Index;
use crate::model::form::Base;
use crate::model::limits::fits_index;
use crate::model::{Form, GeoPoint, Key, Property, Record, ValueError, ValueReader, ValueWriter};
use crate::wire::partition::Partition;
use crate::wire::raw::{Data, Raw};

/// A value whose type is known only at run time, as a [`Record`] holds them.
#[derive(Debug, Clone, PartialEq, Default)]
#[non_exhaustive]
pub enum Value {
    /// Null, which unlike a missing property can be queried.
    #[default]
    Null,
    /// A boolean.
    Bool(bool),
    /// An integer.
    Integer(i64),
    /// A double.
    Double(f64),
    /// A timestamp.
    Timestamp(SystemTime),
    /// A reference to an entity.
    Key(Key<Record>),
    /// A string.
    String(String),
    /// A byte string, as it is stored: a compressed one is not inflated.
    Bytes(Vec<u8>),
    /// A geo point.
    GeoPoint(GeoPoint),
    /// An array.
    Array(Vec<Value>),
    /// An embedded entity.
    Record(Record),
}

impl Value {
    /// The value that `value` is stored as.
    ///
    /// It fails with [`InvalidValue`](ErrorKind::InvalidValue) if that cannot be stored.
    pub fn of(value: &impl Property) -> Result<Self> {
        recast(value).map_err(|error| {
            error
                .floor()
                .into_iter()
                .fold(Error::invalid_value(error.to_string()), Error::with_detail)
        })
    }

    /// Reads this value as a field of type `V` would.
    ///
    /// It fails with [`Decode`](ErrorKind::Decode) if the value does not fit.
    pub fn to<V: Property>(&self) -> Result<V> {
        recast(self).map_err(|error| Error::new(ErrorKind::Decode, error.to_string()))
    }

    pub(crate) fn fits_index(&self) -> bool {
        match self {
            Self::String(text) => fits_index(Data::Text(text.as_bytes())),
            Self::Bytes(bytes) => fits_index(Data::Blob(bytes)),
            Self::Array(values) => values.iter().all(Self::fits_index),
            _ => true,
        }
    }

    /// Whether indexing it would index a timestamp.
    pub(crate) fn holds_time(&self) -> bool {
        match self {
            Self::Timestamp(_) => true,
            Self::Array(values) => values.iter().any(Self::holds_time),
            _ => false,
        }
    }
}

/// Writes one type and reads the bytes as another.
#[doc(hidden)]
pub fn recast<V: Property>(value: &impl Property) -> Result<V, ValueError> {
    let no_partition = Partition::default();
    // The merge's encoding accepts any property name. Names are checked when they are stored.
    let bytes = WriteContext::for_merge(&no_partition).value(value, Index::Yes)?;
    V::read(ReadContext::detached().value(Raw::parse(&bytes)?).without_meaning())
}

impl Property for Value {
    const FORM: Form = Form::of(Base::Other).optional();

    fn write(&self, out: ValueWriter<'_>) -> Result<(), ValueError> {
        match self {
            Self::Null => out.scalar(Data::Null),
            Self::Bool(value) => value.write(out),
            Self::Integer(value) => value.write(out),
            Self::Double(value) => value.write(out),
            Self::Timestamp(value) => value.write(out),
            Self::Key(value) => value.write(out),
            Self::String(value) => value.write(out),
            Self::Bytes(value) => value.write(out),
            Self::GeoPoint(value) => value.write(out),
            Self::Array(values) => values.write(out),
            Self::Record(value) => value.write(out),
        }
    }

    fn read(value: ValueReader<'_>) -> Result<Self, ValueError> {
        match value.raw.data {
            Data::Null => Ok(Self::Null),
            Data::Bool(value) => Ok(Self::Bool(value)),
            Data::Integer(value) => Ok(Self::Integer(value)),
            Data::Double(bits) => Ok(Self::Double(f64::from_bits(bits))),
            Data::Time(_) => Property::read(value).map(Self::Timestamp),
            Data::Key(_) => Property::read(value).map(Self::Key),
            Data::Text(_) => Property::read(value).map(Self::String),
            Data::Blob(bytes) => Ok(Self::Bytes(bytes.to_vec())),
            Data::Geo(_) => Property::read(value).map(Self::GeoPoint),
            Data::Array(_) => Property::read(value).map(Self::Array),
            Data::Entity(_) => Property::read(value).map(Self::Record),
            Data::Unknown => Err(value.mismatch("a value of a known type")),
        }
    }

    fn missing() -> Option<Self> {
        Some(Self::Null)
    }
}

macro_rules! conversions {
    ($($from:ty => $variant:ident),*) => {$(
        impl From<$from> for Value {
            fn from(value: $from) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

conversions! {
    bool => Bool, i32 => Integer, i64 => Integer, u32 => Integer, f64 => Double,
    SystemTime => Timestamp, &str => String, String => String, Vec<u8> => Bytes,
    GeoPoint => GeoPoint, Vec<Value> => Array, Record => Record
}

impl<T> From<Key<T>> for Value {
    fn from(key: Key<T>) -> Self {
        Self::Key(key.untyped())
    }
}

impl<V: Into<Value>> From<Option<V>> for Value {
    fn from(value: Option<V>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}
