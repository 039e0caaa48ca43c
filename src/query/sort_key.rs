//! The service's total order over values and keys, as bytes that compare the same way.
//!
//! No encoding is a prefix of another, so encodings can be concatenated, and inverted for a
//! descending order. None starts with `0x00` or `0xFF`.

use crate::pb;
use crate::pb::key::path_element::IdType;
use crate::pb::value::ValueType;
use crate::wire::time::Micros;

/// The first byte of a value, in the order of the types.
pub(crate) mod tag {
    pub const NULL: u8 = 1;
    /// Timestamps too, as microseconds.
    pub const INTEGER: u8 = 2;
    pub const BOOLEAN: u8 = 3;
    pub const BLOB: u8 = 4;
    pub const STRING: u8 = 5;
    pub const DOUBLE: u8 = 6;
    pub const GEO_POINT: u8 = 7;
    pub const KEY: u8 = 8;
    // No index holds these two. They have a place so that the order is total.
    pub const ARRAY: u8 = 9;
    pub const ENTITY: u8 = 10;
}

/// Closes a list, such as a key's path.
pub(crate) const END: u8 = 1;
/// Precedes each item of a list, so that a shorter list sorts first.
pub(crate) const MORE: u8 = 2;
/// Follows a zero byte that is part of a text, where [`END`] would close the text.
pub(crate) const ESCAPED: u8 = 0xFF;
pub(crate) const SIGN: u64 = 1 << 63;

/// Bytes that order as the service orders `value`, and are equal where a filter finds it equal.
pub(crate) fn sort_key(value: &pb::Value) -> Vec<u8> {
    let mut out = Vec::with_capacity(32);
    push_value(value, &mut out);
    out
}

/// Bytes that order as the service orders the keys of one partition, which is left out.
///
/// Without its last byte, this is a prefix of the same for every descendant.
#[cfg(feature = "memory")]
pub(crate) fn key_sort_key(key: &pb::Key) -> Vec<u8> {
    let mut out = Vec::with_capacity(32);
    push_path(&key.path, &mut out);
    out
}

/// Turns the bytes of an ascending order into those of the descending one, and back.
pub(crate) fn invert(bytes: &mut [u8]) {
    bytes.iter_mut().for_each(|byte| *byte = !*byte);
}

fn push_value(value: &pb::Value, out: &mut Vec<u8>) {
    match &value.value_type {
        None | Some(ValueType::NullValue(_)) => out.push(tag::NULL),
        Some(ValueType::IntegerValue(integer)) => push_integer(*integer, out),
        Some(ValueType::TimestampValue(time)) => push_integer(Micros::from_pb(*time).0, out),
        Some(ValueType::BooleanValue(boolean)) => out.extend([tag::BOOLEAN, u8::from(*boolean)]),
        Some(ValueType::BlobValue(blob)) => {
            out.push(tag::BLOB);
            push_text(blob, out);
        }
        Some(ValueType::StringValue(string)) => push_string(string, out),
        Some(ValueType::DoubleValue(double)) => {
            out.push(tag::DOUBLE);
            push_double(*double, out);
        }
        Some(ValueType::GeoPointValue(point)) => {
            out.push(tag::GEO_POINT);
            push_double(point.latitude, out);
            push_double(point.longitude, out);
        }
        Some(ValueType::KeyValue(key)) => {
            out.push(tag::KEY);
            let unset = pb::PartitionId::default();
            let partition = key.partition_id.as_ref().unwrap_or(&unset);
            for part in [&partition.project_id, &partition.database_id, &partition.namespace_id] {
                push_text(part.as_bytes(), out);
            }
            push_path(&key.path, out);
        }
        Some(ValueType::ArrayValue(array)) => {
            out.push(tag::ARRAY);
            push_list(&array.values, out, push_value);
        }
        Some(ValueType::EntityValue(entity)) => {
            out.push(tag::ENTITY);
            let mut properties: Vec<_> = entity.properties.iter().collect();
            properties.sort_unstable_by_key(|(name, _)| *name);
            push_list(&properties, out, |(name, value), out| {
                push_text(name.as_bytes(), out);
                push_value(value, out);
            });
        }
    }
}

fn push_path(path: &[pb::key::PathElement], out: &mut Vec<u8>) {
    push_list(path, out, |element, out| {
        push_text(element.kind.as_bytes(), out);
        match &element.id_type {
            None => out.push(tag::NULL),
            Some(IdType::Id(id)) => push_integer(*id, out),
            Some(IdType::Name(name)) => push_string(name, out),
        }
    });
}

fn push_list<T>(items: &[T], out: &mut Vec<u8>, push: impl Fn(&T, &mut Vec<u8>)) {
    for item in items {
        out.push(MORE);
        push(item, out);
    }
    out.push(END);
}

fn push_integer(integer: i64, out: &mut Vec<u8>) {
    out.push(tag::INTEGER);
    out.extend_from_slice(&(integer.cast_unsigned() ^ SIGN).to_be_bytes());
}

fn push_double(double: f64, out: &mut Vec<u8>) {
    // Every NaN is one value above infinity, and adding zero makes the two zeros one.
    let bits = if double.is_nan() { 0x7FF8 << 48 } else { (double + 0.0).to_bits() };
    let ordered = if bits & SIGN == 0 { bits ^ SIGN } else { !bits };
    out.extend_from_slice(&ordered.to_be_bytes());
}

fn push_string(string: &str, out: &mut Vec<u8>) {
    out.push(tag::STRING);
    push_text(string.as_bytes(), out);
}

fn push_text(text: &[u8], out: &mut Vec<u8>) {
    if text.contains(&0) {
        for &byte in text {
            out.push(byte);
            if byte == 0 {
                out.push(ESCAPED);
            }
        }
    } else {
        out.extend_from_slice(text);
    }
    out.extend_from_slice(&[0, END]);
}
