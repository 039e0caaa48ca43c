//! A stored value with all that it carries.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io::{self, Read};
use std::sync::Arc;

use crate::model::codec::read::{MAX_DEPTH, MAX_INFLATED, ReadContext, too_deep};
use crate::model::limits::scalar_size;
use crate::model::{Property, Value, ValueError};
use crate::wire::partition::Partition;
use crate::wire::raw::{self, Data, Raw, meaning};

/// The properties of a [`RawEntity`](super::RawEntity) or of an embedded entity, by name.
pub type RawProperties = BTreeMap<String, RawValue>;

/// A value with its index flag and its meaning, both of which a [`Value`] lacks.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct RawValue {
    /// What it holds.
    pub data: RawData,
    /// Whether it lacks the flag that excludes it from indexes. That of a list is on its elements,
    /// and nothing inside an excluded entity is in an index.
    pub is_indexed: bool,
    /// The number by which App Engine and NDB tell more of its type, or zero.
    pub meaning: i32,
    /// Its size by the service's formula.
    pub size: usize,
}

/// What a [`RawValue`] holds.
#[derive(Debug, Clone, PartialEq)]
pub enum RawData {
    /// A value that is no array and no record.
    Single(Value),
    /// An array.
    List(Vec<RawValue>),
    /// An embedded entity.
    Entity(RawProperties),
}

impl RawValue {
    /// Whether its meaning marks it as compressed. On a list, that speaks for each element.
    pub fn is_compressed(&self) -> bool {
        self.meaning == meaning::ZLIB
    }

    /// What a byte string holds, if it is a zlib stream of up to 32 MiB. It need not be marked as
    /// one, since some clients drop the mark.
    pub fn inflated(&self) -> Option<Vec<u8>> {
        let RawData::Single(Value::Bytes(bytes)) = &self.data else { return None };
        let raw = Raw::parse(&[]).ok()?;
        ReadContext::detached().value(raw).inflate(bytes).ok()
    }

    /// Whether it is a zlib stream that is too large to be [`inflated`](Self::inflated).
    pub fn inflates_past_limit(&self) -> bool {
        let RawData::Single(Value::Bytes(bytes)) = &self.data else { return false };
        let limit = MAX_INFLATED as u64;
        let mut inflated = flate2::bufread::ZlibDecoder::new(&bytes[..]).take(limit + 1);
        io::copy(&mut inflated, &mut io::sink()).is_ok_and(|size| size > limit)
    }

    /// The properties in a byte string that a struct can be read from: a serialized entity, as NDB
    /// stores a `LocalStructuredProperty`.
    pub fn serialized_entity(&self) -> Option<RawProperties> {
        let bytes = match &self.data {
            _ if self.is_compressed() => Cow::Owned(self.inflated()?),
            RawData::Single(Value::Bytes(bytes)) => Cow::Borrowed(&bytes[..]),
            _ => return None,
        };
        let properties =
            raw::is_entity(&bytes).then(|| read_properties(&bytes, &Arc::default(), 0));
        properties?.ok().filter(|properties| !properties.is_empty())
    }
}

pub(super) fn read_properties(
    entity: &[u8],
    partition: &Arc<Partition>,
    depth: u8,
) -> Result<RawProperties, ValueError> {
    let read = |(name, value)| {
        let text = str::from_utf8(name).map_err(ValueError::custom)?;
        let value = read_value(Raw::parse(value)?, partition, depth);
        Ok((text.to_owned(), value.map_err(|error| error.in_property(name))?))
    };
    raw::properties(entity).map(|property| read(property?)).collect()
}

fn read_value(raw: Raw<'_>, partition: &Arc<Partition>, depth: u8) -> Result<RawValue, ValueError> {
    let (size, data) = match raw.data {
        Data::Array(_) | Data::Entity(_) if depth == MAX_DEPTH => return Err(too_deep()),
        Data::Array(array) => {
            let elements = raw::elements(array).map(|it| read_value(it?, partition, depth + 1));
            let elements = elements.collect::<Result<Vec<_>, _>>()?;
            (elements.iter().map(|element| element.size).sum(), RawData::List(elements))
        }
        Data::Entity(entity) => {
            let properties = read_properties(entity, partition, depth + 1)?;
            (entity_size(&properties), RawData::Entity(properties))
        }
        data => {
            let value = Value::read(ReadContext::new(partition).value(raw))?;
            (scalar_size(data)?, RawData::Single(value))
        }
    };
    Ok(RawValue { data, is_indexed: !raw.flags.excluded, meaning: raw.flags.meaning, size })
}

/// Without its key.
pub(super) fn entity_size(properties: &RawProperties) -> usize {
    32 + properties.iter().map(|(name, value)| name.len() + 1 + value.size).sum::<usize>()
}
