//! Protobuf output that the generated types cannot give: properties in a fixed order, and stored
//! bytes placed in a reply without being decoded.

use std::collections::HashMap;

use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint, encoded_len_varint, key_len, message};
use prost_types::Timestamp;

use crate::pb;
use crate::pb::value::ValueType;

pub(super) type Properties = HashMap<String, pb::Value>;

/// Field numbers of `google.datastore.v1`.
pub(super) mod field {
    pub const ENTITY_KEY: u32 = 1;
    pub const ENTITY_PROPERTIES: u32 = 3;
    pub const MAP_KEY: u32 = 1;
    pub const MAP_VALUE: u32 = 2;
    pub const VALUE_ENTITY: u32 = 6;
    pub const VALUE_ARRAY: u32 = 9;
    pub const ARRAY_VALUES: u32 = 1;
    pub const RESULT_ENTITY: u32 = 1;
    pub const LOOKUP_FOUND: u32 = 1;
    pub const RESPONSE_BATCH: u32 = 1;
    pub const BATCH_RESULTS: u32 = 2;
}

/// Appends a field that holds a message, a string or bytes.
pub(super) fn put(field: u32, bytes: &[u8], out: &mut Vec<u8>) {
    put_header(field, bytes.len(), out);
    out.extend_from_slice(bytes);
}

fn put_header(field: u32, len: usize, out: &mut Vec<u8>) {
    encode_key(field, WireType::LengthDelimited, out);
    encode_varint(len as u64, out);
}

fn field_len(field: u32, len: usize) -> usize {
    key_len(field) + encoded_len_varint(len as u64) + len
}

/// Appends an entity's key, which alone is a keys-only entity.
pub(super) fn put_key(key: &pb::Key, out: &mut Vec<u8>) {
    message::encode(field::ENTITY_KEY, key, out);
}

/// Appends an entity's properties, so that equal ones give equal bytes.
pub(super) fn put_properties(properties: &Properties, out: &mut Vec<u8>) {
    let mut sorted: Vec<_> = properties.iter().collect();
    sorted.sort_unstable_by_key(|(name, _)| *name);
    let mut entry = Vec::new();
    for (name, value) in sorted {
        entry.clear();
        put(field::MAP_KEY, name.as_bytes(), &mut entry);
        put_value(field::MAP_VALUE, value, &mut entry);
        put(field::ENTITY_PROPERTIES, &entry, out);
    }
}

/// Appends a property that is no array or embedded entity.
pub(super) fn put_plain_property(name: &str, value: &pb::Value, out: &mut Vec<u8>) {
    let value_len = value.encoded_len();
    let entry_len = field_len(field::MAP_KEY, name.len()) + field_len(field::MAP_VALUE, value_len);
    put_header(field::ENTITY_PROPERTIES, entry_len, out);
    put(field::MAP_KEY, name.as_bytes(), out);
    put_header(field::MAP_VALUE, value_len, out);
    value.encode_raw(out);
}

fn put_value(field: u32, value: &pb::Value, out: &mut Vec<u8>) {
    let mut inner = Vec::new();
    let inner_field = match &value.value_type {
        Some(ValueType::EntityValue(entity)) => {
            if let Some(key) = &entity.key {
                put_key(key, &mut inner);
            }
            put_properties(&entity.properties, &mut inner);
            field::VALUE_ENTITY
        }
        Some(ValueType::ArrayValue(array)) => {
            for value in &array.values {
                put_value(field::ARRAY_VALUES, value, &mut inner);
            }
            field::VALUE_ARRAY
        }
        _ => return message::encode(field, value, out),
    };
    put_with_field(field, inner_field, &inner, &pb::Value { value_type: None, ..*value }, out);
}

/// Appends a field that holds the message `rest`, with `inner` as one more field of it.
pub(super) fn put_with_field(
    field: u32,
    inner_field: u32,
    inner: &[u8],
    rest: &impl Message,
    out: &mut Vec<u8>,
) {
    put_header(field, field_len(inner_field, inner.len()) + rest.encoded_len(), out);
    put(inner_field, inner, out);
    rest.encode_raw(out);
}

/// The bytes of `rest`, with one more field.
pub(super) fn with_field(field: u32, bytes: &[u8], rest: &impl Message) -> Vec<u8> {
    let mut out = Vec::with_capacity(bytes.len() + rest.encoded_len() + 8);
    put(field, bytes, &mut out);
    rest.encode_raw(&mut out);
    out
}

pub(super) fn timestamp(micros: i64) -> Timestamp {
    let nanos = micros.rem_euclid(1_000_000) as i32 * 1_000;
    Timestamp { seconds: micros.div_euclid(1_000_000), nanos }
}

/// An indexed value with no meaning.
pub(super) fn value(value_type: ValueType) -> pb::Value {
    pb::Value { value_type: Some(value_type), ..pb::Value::default() }
}

/// The elements of an array, or else the value itself.
pub(super) fn elements(value: &pb::Value) -> &[pb::Value] {
    match &value.value_type {
        Some(ValueType::ArrayValue(array)) => &array.values,
        _ => std::slice::from_ref(value),
    }
}

/// The properties of an embedded entity.
pub(super) fn embedded(value: &pb::Value) -> Option<&Properties> {
    match &value.value_type {
        Some(ValueType::EntityValue(entity)) => Some(&entity.properties),
        _ => None,
    }
}
