//! The narrowest field type that reads every value that a property was seen with.

use crate::survey::blob::{Blob, Format, Packing};
use crate::survey::{Members, Shape, Type};

/// More names than this, of which each entity has few, are the keys of a map.
const MANY_NAMES: usize = 20;

/// The type of a single value, or of each element of a list.
#[derive(PartialEq, Eq)]
pub enum Element<'a> {
    Plain(&'static str),
    /// It cannot be indexed.
    Compressed(&'static str),
    /// With its kind, if that is always the same.
    Key(Option<&'a str>),
    Struct,
    /// Embedded entities whose names are data, or are not known.
    Record,
    /// Values of several types, or of none.
    Value,
}

impl<'a> Element<'a> {
    pub fn of(shape: &'a Shape) -> Self {
        let types = Vec::from_iter(shape.types.keys().copied());
        let is_entity = |it: &Type| {
            matches!(it, Type::Entity | Type::Blob(Blob { format: Format::Entity, .. }))
        };
        match types[..] {
            [] => Self::Value,
            [Type::Boolean] => Self::Plain("bool"),
            [Type::Integer] => Self::Plain("i64"),
            [Type::Double] => Self::Plain("f64"),
            // Node stores 2.0 as 2.
            [Type::Integer, Type::Double] if !shape.has_integer_beyond_double => Self::Plain("f64"),
            [Type::Timestamp] => Self::Plain("SystemTime"),
            [Type::String] => Self::Plain("String"),
            [Type::GeoPoint] => Self::Plain("GeoPoint"),
            [Type::Key] => Self::Key(
                shape.key_kinds.first().filter(|_| shape.key_kinds.len() == 1).map(|it| &**it),
            ),
            _ if !types.iter().all(is_entity) => Self::of_blobs(&types).unwrap_or(Self::Value),
            _ if is_map(&shape.members) => Self::Record,
            _ => Self::Struct,
        }
    }

    fn of_blobs(types: &[Type]) -> Option<Self> {
        let blob = |it: &Type| match it {
            Type::Blob(blob) => {
                Some(*blob).filter(|it| matches!(it.packing, Packing::Plain | Packing::Compressed))
            }
            _ => None,
        };
        let has_strings = types.contains(&Type::String);
        let blobs = types.iter().filter(|it| **it != Type::String).map(blob);
        let blobs: Vec<_> = blobs.collect::<Option<_>>()?;
        let are_all = |formats: &[Format]| blobs.iter().all(|it| formats.contains(&it.format));
        let is_text = are_all(&[Format::Text, Format::JsonScalar, Format::Json]);
        let is_json =
            are_all(&[Format::JsonScalar, Format::Json]) && !are_all(&[Format::JsonScalar]);
        if blobs.iter().all(|it| it.packing == Packing::Plain) {
            let plain = if is_json { "Json<serde_json::Value>" } else { "Vec<u8>" };
            return (!has_strings).then_some(Self::Plain(plain));
        }
        // Text that became compressed at some point is strings before that.
        match (is_json, is_text, has_strings) {
            (true, _, false) => Some(Self::Compressed("Compressed<Json<serde_json::Value>>")),
            (_, true, _) => Some(Self::Compressed("Compressed<String>")),
            (.., false) => Some(Self::Compressed("Compressed<Vec<u8>>")),
            (.., true) => None,
        }
    }
}

fn is_map(members: &Members) -> bool {
    let names = members.shapes.len();
    let present: u64 = members.shapes.values().map(|shape| shape.present).sum();
    let are_rare = names > MANY_NAMES && 4 * present < names as u64 * members.entities;
    names == 0 || members.is_partial || are_rare
}
