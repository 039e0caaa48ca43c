//! Reads values back from the bytes of an index entry.

use super::column::Column;
use crate::pb;
use crate::pb::key::path_element::IdType;
use crate::pb::value::ValueType;
use crate::query::sort_key::{END, ESCAPED, MORE, SIGN, tag};

/// Undoes `sort_key` and `key_sort_key`.
pub(super) struct SortKeyReader<'a> {
    pub rest: &'a [u8],
    mask: u8,
}

impl<'a> SortKeyReader<'a> {
    pub fn new(rest: &'a [u8], column: &Column) -> Self {
        Self { rest, mask: if column.descending { u8::MAX } else { 0 } }
    }

    pub fn value(&mut self) -> Option<ValueType> {
        Some(match self.byte()? {
            tag::NULL => ValueType::NullValue(0),
            tag::INTEGER => ValueType::IntegerValue((self.word()? ^ SIGN).cast_signed()),
            tag::BOOLEAN => ValueType::BooleanValue(self.byte()? != 0),
            tag::BLOB => ValueType::BlobValue(self.text()?),
            tag::STRING => ValueType::StringValue(self.string()?),
            tag::DOUBLE => ValueType::DoubleValue(self.double()?),
            tag::GEO_POINT => {
                let mut point = ValueType::GeoPointValue(Default::default());
                if let ValueType::GeoPointValue(point) = &mut point {
                    point.latitude = self.double()?;
                    point.longitude = self.double()?;
                }
                point
            }
            tag::KEY => {
                let partition_id = Some(pb::PartitionId {
                    project_id: self.string()?,
                    database_id: self.string()?,
                    namespace_id: self.string()?,
                });
                ValueType::KeyValue(pb::Key { partition_id, path: self.path()? })
            }
            _ => return None,
        })
    }

    pub fn path(&mut self) -> Option<Vec<pb::key::PathElement>> {
        let mut path = Vec::new();
        while self.byte()? == MORE {
            let kind = self.string()?;
            let id_type = match self.value()? {
                ValueType::IntegerValue(id) => Some(IdType::Id(id)),
                ValueType::StringValue(name) => Some(IdType::Name(name)),
                _ => None,
            };
            path.push(pb::key::PathElement { kind, id_type });
        }
        Some(path)
    }

    fn double(&mut self) -> Option<f64> {
        let ordered = self.word()?;
        Some(f64::from_bits(if ordered & SIGN == 0 { !ordered } else { ordered ^ SIGN }))
    }

    fn string(&mut self) -> Option<String> {
        String::from_utf8(self.text()?).ok()
    }

    fn text(&mut self) -> Option<Vec<u8>> {
        let mut text = Vec::new();
        loop {
            let len = memchr::memchr(self.mask, self.rest)?;
            text.extend(self.rest.split_off(..=len)?.iter().map(|byte| byte ^ self.mask));
            // The zero that it ends in is part of the text only if it is escaped.
            match self.byte()? {
                END => return text.pop().map(|_| text),
                ESCAPED => {}
                _ => return None,
            }
        }
    }

    fn word(&mut self) -> Option<u64> {
        let (bytes, rest) = self.rest.split_first_chunk()?;
        self.rest = rest;
        Some(u64::from_be_bytes(*bytes) ^ u64::from_be_bytes([self.mask; 8]))
    }

    fn byte(&mut self) -> Option<u8> {
        Some(self.rest.split_off_first()? ^ self.mask)
    }
}
