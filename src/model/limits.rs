//! The service's limits on an entity, checked before it is sent so that the error can name the
//! property.

use super::ValueError;
use super::codec::read::{MAX_DEPTH, too_deep};
use super::entity::Index;
use super::names::MAX_BYTES;
use crate::wire::key::{self, RawKey};
use crate::wire::partition::Partition;
use crate::wire::raw::{self, Data, Raw};

const MAX_ENTITY: usize = 1_048_572;
const MAX_UNINDEXED: usize = 1_048_487;
const MAX_INDEX_ENTRIES: usize = 20_000;

/// Whether a value is short enough to be indexed.
pub(crate) fn fits_index(data: Data<'_>) -> bool {
    !matches!(data, Data::Text(bytes) | Data::Blob(bytes) if bytes.len() > MAX_BYTES)
}

#[inline]
pub(crate) fn check(entity: &[u8], key: &RawKey, partition: &Partition) -> Result<(), ValueError> {
    // No entity this short can break a limit.
    if entity.len() <= MAX_BYTES { Ok(()) } else { check_long(entity, key, partition) }
}

fn check_long(entity: &[u8], key: &RawKey, partition: &Partition) -> Result<(), ValueError> {
    let mut total =
        EntitySize { size: 32 + key::storage_size(&partition.namespace, key.path()), entries: 0 };
    let mut largest = (0, &[][..]);
    let mut most_indexed = (0, &[][..]);
    for property in raw::properties(entity) {
        let (name, value) = property?;
        let before = total;
        total.property(name, value, Index::Yes, 0)?;
        largest = largest.max((total.size - before.size, name));
        most_indexed = most_indexed.max((total.entries - before.entries, name));
    }
    let EntitySize { size, entries } = total;
    let (excess, (share, name)) = if size > MAX_ENTITY {
        (format!("{size} bytes, over the limit of {MAX_ENTITY}"), largest)
    } else if entries > MAX_INDEX_ENTRIES {
        (format!("{entries} indexed values, over the limit of {MAX_INDEX_ENTRIES}"), most_indexed)
    } else {
        return Ok(());
    };
    let message = format!("the entity has {excess}, and {share} of them are here");
    Err(ValueError::custom(message).in_property(name))
}

/// Bytes by the service's storage formula, and index entries.
#[derive(Clone, Copy)]
struct EntitySize {
    size: usize,
    entries: usize,
}

impl EntitySize {
    fn property(
        &mut self,
        name: &[u8],
        value: &[u8],
        outer: Index,
        depth: u8,
    ) -> Result<(), ValueError> {
        self.size += name.len() + 1;
        self.value(Raw::parse(value)?, outer, depth).map_err(|error| error.in_property(name))
    }

    fn value(&mut self, value: Raw<'_>, outer: Index, depth: u8) -> Result<(), ValueError> {
        let index = if value.flags.excluded { Index::No } else { outer };
        let indexed = index == Index::Yes;
        match value.data {
            Data::Array(_) | Data::Entity(_) if depth == MAX_DEPTH => return Err(too_deep()),
            Data::Array(array) => {
                return raw::elements(array).enumerate().try_for_each(|(at, element)| {
                    self.value(element?, index, depth + 1).map_err(|error| error.in_element(at))
                });
            }
            Data::Entity(entity) => {
                self.size += 32;
                return raw::properties(entity).try_for_each(|property| {
                    let (name, value) = property?;
                    self.property(name, value, index, depth + 1)
                });
            }
            Data::Text(bytes) | Data::Blob(bytes) => {
                let (limit, what) = if indexed {
                    (MAX_BYTES, "an indexed value")
                } else {
                    (MAX_UNINDEXED, "a value")
                };
                if bytes.len() > limit {
                    let message =
                        format!("{} bytes is over the limit of {limit} for {what}", bytes.len());
                    return Err(ValueError::custom(message));
                }
            }
            _ => {}
        }
        self.size += scalar_size(value.data)?;
        self.entries += usize::from(indexed);
        Ok(())
    }
}

/// Bytes by the service's storage formula, apart from any values inside.
pub(crate) fn scalar_size(data: Data<'_>) -> Result<usize, ValueError> {
    Ok(match data {
        Data::Array(_) | Data::Entity(_) => 0,
        Data::Text(bytes) => bytes.len() + 1,
        Data::Blob(bytes) => bytes.len(),
        Data::Key(key) => {
            let (partition, path) = key::split(key)?;
            let [.., namespace] = Partition::parts(partition)?;
            key::storage_size(namespace, &path)
        }
        Data::Null | Data::Bool(_) | Data::Unknown => 1,
        Data::Integer(_) | Data::Double(_) | Data::Time(_) => 8,
        Data::Geo(_) => 16,
    })
}
