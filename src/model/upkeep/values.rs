//! Makes one value what its index expects.

use typed_datastore_derive::Property;

use super::walk::Properties;
use crate::model::ValueError;
use crate::model::form::{Base, Form};
use crate::model::names::MAX_BYTES;
use crate::model::types::scalars::exact_integer;
use crate::pb;
use crate::pb::value::ValueType;
use crate::wire::raw::meaning;

/// The type of the values in an index. Catalogs store it.
#[derive(Property, Debug, Clone, PartialEq)]
pub(crate) enum StoredType {
    Integer,
    Double,
    String,
    Bytes,
    Timestamp,
    Entity,
    /// One that no field reads as another, or any at all.
    Other,
    #[datastore(fallback)]
    Unknown(String),
}

impl StoredType {
    pub fn of(form: Form) -> Self {
        match form.base {
            Base::Integer => Self::Integer,
            Base::Float => Self::Double,
            Base::Text => Self::String,
            Base::Bytes => Self::Bytes,
            Base::Time => Self::Timestamp,
            Base::Embedded => Self::Entity,
            Base::Other => Self::Other,
        }
    }
}

/// What the readers of an index take its values to be.
#[derive(Debug, Clone)]
pub(crate) struct ValueRule {
    pub stored_type: StoredType,

    /// The tag of the enum with data that the writer has here, which also reads bare names.
    pub writers_tag: Option<&'static str>,
}

impl ValueRule {
    /// Stores the value as the index's type, if that loses nothing. The index's readers cannot
    /// decode any other, so no row that they could read is hidden from them.
    pub(super) fn conform(&self, value: &mut pb::Value) {
        for element in elements_mut(value).iter_mut().filter(|it| it.meaning == 0) {
            if let Some(converted) = element.value_type.as_ref().and_then(|it| self.convert(it)) {
                element.value_type = Some(converted);
            }
        }
    }

    fn convert(&self, value: &ValueType) -> Option<ValueType> {
        match (value, &self.stored_type) {
            (ValueType::DoubleValue(number), StoredType::Integer) => {
                exact_integer(*number).map(ValueType::IntegerValue)
            }
            (ValueType::IntegerValue(number), StoredType::Double) => {
                let double = *number as f64;
                (exact_integer(double) == Some(*number)).then_some(ValueType::DoubleValue(double))
            }
            (ValueType::BlobValue(bytes), StoredType::String) => {
                String::from_utf8(bytes.clone()).ok().map(ValueType::StringValue)
            }
            (ValueType::StringValue(text), StoredType::Bytes) => {
                Some(ValueType::BlobValue(text.clone().into()))
            }
            (ValueType::EntityValue(entity), StoredType::String)
                if entity.properties.len() == 1 =>
            {
                let name = entity.properties.get(self.writers_tag?)?.value_type.clone();
                name.filter(|name| matches!(name, ValueType::StringValue(_)))
            }
            _ => None,
        }
    }
}

/// Indexes a value. What is inside an embedded entity has indexes of its own.
pub(super) fn index(value: &mut pb::Value, stored: Option<&pb::Value>) -> Result<(), ValueError> {
    let is_too_long = |it: &pb::Value| match &it.value_type {
        Some(ValueType::StringValue(text)) => text.len() > MAX_BYTES,
        Some(ValueType::BlobValue(bytes)) => bytes.len() > MAX_BYTES,
        _ => false,
    };
    if elements(value).iter().any(is_too_long) {
        return require_unchanged(
            value,
            stored,
            "it is over 1,500 bytes, which is too long to index",
        );
    }
    for element in elements_mut(value).iter_mut().filter(|it| members(it).is_none()) {
        element.exclude_from_indexes = false;
        if element.meaning == meaning::LONG_TEXT {
            element.meaning = 0;
        }
    }
    Ok(())
}

pub(super) fn exclude(value: &mut pb::Value) {
    // A vector has the flag itself, and its elements must not.
    if !value.exclude_from_indexes {
        elements_mut(value).iter_mut().for_each(|it| it.exclude_from_indexes = true);
    }
}

pub(super) fn require_unchanged(
    value: &pb::Value,
    stored: Option<&pb::Value>,
    reason: &'static str,
) -> Result<(), ValueError> {
    if stored.is_some_and(|stored| is_same(value, stored)) {
        Ok(())
    } else {
        Err(ValueError::custom(reason))
    }
}

/// Whether two values have the same content, however they are indexed.
pub(super) fn is_same(one: &pb::Value, other: &pb::Value) -> bool {
    same_content(one, other, is_same)
}

pub(super) fn is_identical(one: &pb::Value, other: &pb::Value) -> bool {
    one.exclude_from_indexes == other.exclude_from_indexes
        && one.meaning == other.meaning
        && same_content(one, other, is_identical)
}

type Comparison = fn(&pb::Value, &pb::Value) -> bool;

fn same_content(one: &pb::Value, other: &pb::Value, same: Comparison) -> bool {
    match (&one.value_type, &other.value_type) {
        (Some(ValueType::DoubleValue(one)), Some(ValueType::DoubleValue(other))) => {
            one.to_bits() == other.to_bits()
        }
        (Some(ValueType::EntityValue(one)), Some(ValueType::EntityValue(other))) => {
            one.key == other.key && same_properties(&one.properties, &other.properties, same)
        }
        (Some(ValueType::ArrayValue(one)), Some(ValueType::ArrayValue(other))) => {
            one.values.len() == other.values.len()
                && one.values.iter().zip(&other.values).all(|(one, other)| same(one, other))
        }
        (one, other) => one == other,
    }
}

pub(super) fn same_properties(one: &Properties, other: &Properties, same: Comparison) -> bool {
    one.len() == other.len()
        && one.iter().all(|(name, value)| other.get(name).is_some_and(|it| same(value, it)))
}

pub(super) fn is_blank(value: &pb::Value) -> bool {
    matches!(value.value_type, Some(ValueType::NullValue(_))) || elements(value).is_empty()
}

pub(super) fn is_array(value: &pb::Value) -> bool {
    matches!(value.value_type, Some(ValueType::ArrayValue(_)))
}

pub(super) fn array(values: Vec<pb::Value>) -> pb::Value {
    pb::Value {
        value_type: Some(ValueType::ArrayValue(pb::ArrayValue { values })),
        ..Default::default()
    }
}

pub(super) fn members(value: &pb::Value) -> Option<&Properties> {
    match &value.value_type {
        Some(ValueType::EntityValue(entity)) => Some(&entity.properties),
        _ => None,
    }
}

/// An array's elements. Any other value is its own only element.
pub(super) fn elements(value: &pb::Value) -> &[pb::Value] {
    match &value.value_type {
        Some(ValueType::ArrayValue(array)) => &array.values,
        _ => std::slice::from_ref(value),
    }
}

pub(super) fn elements_mut(value: &mut pb::Value) -> &mut [pb::Value] {
    match value {
        pb::Value { value_type: Some(ValueType::ArrayValue(array)), .. } => &mut array.values,
        value => std::slice::from_mut(value),
    }
}
