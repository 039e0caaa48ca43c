//! Property values in their wire form.

use std::collections::HashMap;

pub use googleapis_tonic_google_datastore_v1::google::datastore::v1 as pb;
pub use pb::value::ValueType;

pub fn named<'a>(
    properties: impl IntoIterator<Item = (&'a str, pb::Value)>,
) -> HashMap<String, pb::Value> {
    properties.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
}

/// An indexed value.
pub fn value(value: ValueType) -> pb::Value {
    pb::Value { value_type: Some(value), ..Default::default() }
}

pub fn unindexed(value: pb::Value) -> pb::Value {
    pb::Value { exclude_from_indexes: true, ..value }
}

pub fn null() -> pb::Value {
    value(ValueType::NullValue(0))
}

pub fn int(integer: i64) -> pb::Value {
    value(ValueType::IntegerValue(integer))
}

pub fn double(double: f64) -> pb::Value {
    value(ValueType::DoubleValue(double))
}

pub fn text(text: &str) -> pb::Value {
    value(ValueType::StringValue(text.into()))
}

pub fn array(values: impl IntoIterator<Item = pb::Value>) -> pb::Value {
    value(ValueType::ArrayValue(pb::ArrayValue { values: values.into_iter().collect() }))
}

pub fn entity<'a>(properties: impl IntoIterator<Item = (&'a str, pb::Value)>) -> pb::Value {
    value(ValueType::EntityValue(pb::Entity { key: None, properties: named(properties) }))
}

pub fn meaning(meaning: i32, value: pb::Value) -> pb::Value {
    pb::Value { meaning, ..value }
}

pub fn blob(bytes: impl Into<Vec<u8>>) -> pb::Value {
    unindexed(value(ValueType::BlobValue(bytes.into())))
}

pub fn timestamp(seconds: i64, nanos: i32) -> pb::Value {
    value(ValueType::TimestampValue(prost_types::Timestamp { seconds, nanos }))
}
