//! Single values as the service compares them, and the tests that they pass.

use std::cmp::Ordering;

use prost::Message;

use super::messages;
use crate::model::form::Base;
use crate::model::types::scalars::exact_integer;
use crate::pb;
use crate::pb::value::ValueType;
use crate::query::filter::Test;
use crate::query::sort_key::sort_key;
use crate::wire::protobuf::Malformed;
use crate::wire::raw::{Data, Raw};

/// A value in the service's form and order.
#[derive(Debug, Clone)]
pub(super) struct WireValue {
    pub message: pb::Value,
    pub sort_key: Vec<u8>,
}

impl WireValue {
    pub fn new(message: pb::Value) -> Self {
        Self { sort_key: sort_key(&message), message }
    }

    pub fn of(value: ValueType) -> Self {
        Self::new(messages::of_type(value))
    }

    pub fn null() -> Self {
        Self::of(ValueType::NullValue(0))
    }

    pub fn text(text: &str) -> Self {
        Self::of(ValueType::StringValue(text.to_owned()))
    }

    /// A stored value. Of an array or an embedded entity, only the type is kept.
    pub fn stored(value: Raw<'_>) -> Result<Self, Malformed> {
        let decoded = match value.data {
            Data::Null => return Ok(Self::null()),
            Data::Array(_) => return Ok(Self::of(ValueType::ArrayValue(Default::default()))),
            Data::Entity(_) => return Ok(Self::of(ValueType::EntityValue(Default::default()))),
            Data::Key(key) => pb::Key::decode(key).map(ValueType::KeyValue).map(messages::of_type),
            _ => pb::Value::decode(value.bytes),
        };
        decoded.map(Self::new).map_err(|_| Malformed)
    }

    /// The same value in the type that a field of this `base` reads it as.
    pub fn read_as(self, base: Option<Base>) -> Self {
        let converted = match (base, &self.message.value_type) {
            (Some(Base::Float), Some(ValueType::IntegerValue(integer))) => {
                Some(ValueType::DoubleValue(*integer as f64))
            }
            (Some(Base::Integer), Some(ValueType::DoubleValue(double))) => {
                exact_integer(*double).map(ValueType::IntegerValue)
            }
            (Some(Base::Text), Some(ValueType::BlobValue(bytes))) => {
                str::from_utf8(bytes).ok().map(|text| ValueType::StringValue(text.to_owned()))
            }
            _ => None,
        };
        converted.map_or(self, Self::of)
    }

    pub fn is_null(&self) -> bool {
        matches!(self.message.value_type, None | Some(ValueType::NullValue(_)))
    }

    pub fn as_double(&self) -> Option<f64> {
        match self.message.value_type {
            Some(ValueType::DoubleValue(double)) => Some(double),
            _ => None,
        }
    }

    pub fn as_text(&self) -> Option<&str> {
        match &self.message.value_type {
            Some(ValueType::StringValue(text)) => Some(text),
            _ => None,
        }
    }

    pub fn passes(&self, test: &Test<Self>) -> bool {
        match test {
            Test::Among(values) => values.binary_search(self).is_ok(),
            Test::NotAmong(values) => values.binary_search(self).is_err(),
            Test::Compare(comparison, bound) => {
                // A sort key starts with its type.
                self.sort_key.first() == bound.sort_key.first()
                    && !self.as_double().is_some_and(f64::is_nan)
                    && comparison.allows(self.cmp(bound))
            }
            Test::Variant(set) => {
                let position = self.as_text().and_then(|it| set.variants.position(it.as_bytes()));
                position.is_some_and(|position| set.positions.contains(&position))
            }
            Test::NotNull => !self.is_null(),
            Test::Exists => true,
        }
    }
}

impl PartialEq for WireValue {
    fn eq(&self, other: &Self) -> bool {
        self.sort_key == other.sort_key
    }
}

impl Eq for WireValue {}

impl PartialOrd for WireValue {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for WireValue {
    fn cmp(&self, other: &Self) -> Ordering {
        self.sort_key.cmp(&other.sort_key)
    }
}
