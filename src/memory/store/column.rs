//! What an index holds of an entity.

use std::ops::Deref;

use sha2::{Digest, Sha256};

use super::reader::SortKeyReader;
use crate::memory::wire::{self, Properties, embedded};
use crate::pb;
use crate::pb::value::ValueType;
use crate::query::index::shape::KEY;
use crate::query::sort_key::{invert, key_sort_key, sort_key};

const SCATTER: &str = "__scatter__";

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(in crate::memory) struct Column {
    pub source: ColumnSource,
    pub descending: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(in crate::memory) enum ColumnSource {
    Property(String),
    Key,
    /// The key and each of its ancestors.
    Ancestor,
    /// A hash of the key, which one entity in 128 has.
    Scatter,
}

/// What one column of an index entry holds.
pub(in crate::memory) struct ColumnValue<'a> {
    pub bytes: &'a [u8],
    pub value: ValueType,
}

impl ColumnSource {
    pub fn named(name: &str) -> Self {
        match name {
            KEY => Self::Key,
            SCATTER => Self::Scatter,
            _ => Self::Property(name.to_owned()),
        }
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Property(name) => name,
            Self::Key | Self::Ancestor => KEY,
            Self::Scatter => SCATTER,
        }
    }

    pub fn ascending(self) -> Column {
        Column { source: self, descending: false }
    }

    /// The sort keys of what an entity has here, each once.
    pub fn values(&self, path: &[u8], entity: &impl Deref<Target = pb::Entity>) -> Vec<Vec<u8>> {
        match self {
            Self::Key => vec![path.to_vec()],
            Self::Property(name) => indexed_values(&entity.properties, name),
            Self::Ancestor => {
                let mut key = entity.key.clone().unwrap_or_default();
                let next = || Some(key_sort_key(&key)).filter(|_| key.path.pop().is_some());
                std::iter::from_fn(next).collect()
            }
            Self::Scatter => match Sha256::digest(path).as_slice() {
                [0 | 1, a, b, c, d, ..] => {
                    vec![sort_key(&wire::value(ValueType::BlobValue(vec![*a, *b, *c, *d])))]
                }
                _ => Vec::new(),
            },
        }
    }
}

impl Column {
    pub const KEY: Self = Self { source: ColumnSource::Key, descending: false };

    /// Takes this column off the front of an entry. A timestamp comes back as an integer, and the
    /// entity's own key with no partition.
    pub fn split_off<'a>(&self, entry: &mut &'a [u8]) -> Option<ColumnValue<'a>> {
        let mut reader = SortKeyReader::new(entry, self);
        let value = match self.source {
            ColumnSource::Key | ColumnSource::Ancestor => {
                ValueType::KeyValue(pb::Key { partition_id: None, path: reader.path()? })
            }
            ColumnSource::Property(_) | ColumnSource::Scatter => reader.value()?,
        };
        Some(ColumnValue { bytes: entry.split_off(..entry.len() - reader.rest.len())?, value })
    }
}

/// An entity's entries in the index on `columns`: one for each combination of its values.
pub(in crate::memory) fn index_entries(
    columns: &[Column],
    path: &[u8],
    entity: &impl Deref<Target = pb::Entity>,
) -> Vec<Vec<u8>> {
    let mut entries = vec![Vec::new()];
    for column in columns {
        let mut values = column.source.values(path, entity);
        if column.descending {
            values.iter_mut().for_each(|value| invert(value));
        }
        entries = match (entries.as_mut_slice(), values.as_slice()) {
            (_, []) => return Vec::new(),
            (all, [only]) => {
                all.iter_mut().for_each(|entry| entry.extend_from_slice(only));
                continue;
            }
            (all, _) => {
                let pairs = all.iter().flat_map(|a| values.iter().map(move |b| (a, b)));
                pairs.map(|(a, b)| [a.as_slice(), b].concat()).collect()
            }
        };
    }
    entries
}

/// The sort keys of the indexed values under a dotted name, each once.
pub(in crate::memory) fn indexed_values(properties: &Properties, name: &str) -> Vec<Vec<u8>> {
    let indexed = |name: &str| properties.get(name).into_iter().flat_map(indexed_elements);
    let mut values: Vec<_> =
        indexed(name).filter(|it| embedded(it).is_none()).map(sort_key).collect();
    // A dot is a step into an embedded entity, or part of a name.
    for (dot, _) in name.match_indices('.') {
        let (outer, inner) = name.split_at(dot);
        for entity in indexed(outer).filter_map(embedded) {
            values.extend(indexed_values(entity, inner.strip_prefix('.').unwrap_or(inner)));
        }
    }
    values.sort_unstable();
    values.dedup();
    values
}

/// Whether a value lies in an array of several elements, at any depth.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::memory) enum Multiplicity {
    Single,
    Repeated,
}

/// Visits each indexed value, with the names that lead to it.
pub(in crate::memory) fn for_each_indexed(
    properties: &Properties,
    visit: &mut impl FnMut(&[&str], &pb::Value, Multiplicity),
) {
    fn walk<'a>(
        properties: &'a Properties,
        names: &mut Vec<&'a str>,
        multiplicity: Multiplicity,
        visit: &mut impl FnMut(&[&str], &pb::Value, Multiplicity),
    ) {
        for (name, value) in properties {
            names.push(name);
            let multiplicity =
                if wire::elements(value).len() > 1 { Multiplicity::Repeated } else { multiplicity };
            for value in indexed_elements(value) {
                match embedded(value) {
                    Some(inner) => walk(inner, names, multiplicity, visit),
                    None => visit(names, value, multiplicity),
                }
            }
            names.pop();
        }
    }
    walk(properties, &mut Vec::new(), Multiplicity::Single, visit);
}

fn indexed_elements(value: &pb::Value) -> impl Iterator<Item = &pb::Value> {
    let elements = if value.exclude_from_indexes { &[] } else { wire::elements(value) };
    elements.iter().filter(|element| !element.exclude_from_indexes)
}
