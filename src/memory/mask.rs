//! Property paths, as masks and transforms give them.

use std::borrow::Cow;

use super::check;
use super::status::{Result, Status, require};
use super::store::EntityRecord;
use super::wire::{self, Properties};
use crate::pb;
use crate::pb::value::ValueType;
use crate::query::index::shape::KEY;

/// One more than the embedded entities that a property can lie in.
const MAX_NAMES: usize = 21;

/// A property, and the embedded entities that lead to it.
pub(super) struct PropertyPath {
    parents: Vec<String>,
    name: String,
}

impl PropertyPath {
    /// Splits at dots. A name that is no identifier stands between backticks, and a backslash makes
    /// the next character part of it.
    pub fn parse(text: &str) -> Result<Self> {
        let mut parents = Vec::new();
        let mut name = String::new();
        let mut chars = text.chars();
        let mut is_quoted = false;
        while let Some(char) = chars.next() {
            match char {
                '`' => is_quoted = !is_quoted,
                '.' if !is_quoted => parents.push(std::mem::take(&mut name)),
                '\\' => {
                    name.push(chars.next().ok_or_else(|| Status::invalid("A path ends in `\\`."))?)
                }
                _ if is_quoted || char == '_' || char.is_ascii_alphanumeric() => name.push(char),
                _ => return Err(Status::invalid("A name in a property path needs backticks.")),
            }
        }
        require!(!is_quoted, "A property path lacks a closing backtick.");
        require!(parents.len() < MAX_NAMES, "A property path has more than {MAX_NAMES} names.");
        for name in parents.iter().chain([&name]) {
            check::name("name in a property path", name)?;
            check::unreserved("property name", name)?;
        }
        Ok(Self { parents, name })
    }

    pub fn depth(&self) -> usize {
        self.parents.len()
    }

    pub fn get<'a>(&self, mut properties: &'a Properties) -> Option<&'a pb::Value> {
        for parent in &self.parents {
            let Some(ValueType::EntityValue(entity)) = &properties.get(parent)?.value_type else {
                return None;
            };
            properties = &entity.properties;
        }
        properties.get(&self.name)
    }

    /// Sets or removes the property. When setting, a parent that is missing or holds another type
    /// becomes an embedded entity, with the index flag that it has in `template`.
    pub fn set(
        &self,
        properties: &mut Properties,
        value: Option<pb::Value>,
        template: &Properties,
    ) {
        let mut properties = properties;
        let mut template = Some(template);
        for parent in &self.parents {
            let in_template = template.and_then(|template| template.get(parent));
            template = in_template.and_then(wire::embedded);
            if value.is_some() && properties.get(parent).and_then(wire::embedded).is_none() {
                let empty = pb::Value {
                    exclude_from_indexes: in_template
                        .is_some_and(|in_template| in_template.exclude_from_indexes),
                    ..wire::value(ValueType::EntityValue(pb::Entity::default()))
                };
                properties.insert(parent.clone(), empty);
            }
            match properties.get_mut(parent).and_then(|value| value.value_type.as_mut()) {
                Some(ValueType::EntityValue(entity)) => properties = &mut entity.properties,
                _ => return,
            }
        }
        match value {
            Some(value) => properties.insert(self.name.clone(), value),
            None => properties.remove(&self.name),
        };
    }
}

/// The properties that a read returns or a write touches.
pub(super) struct Mask(Vec<PropertyPath>);

impl Mask {
    pub fn parse(mask: Option<pb::PropertyMask>) -> Result<Option<Self>> {
        let Some(mask) = mask else { return Ok(None) };
        let paths =
            mask.paths.iter().filter(|path| *path != KEY).map(|path| PropertyPath::parse(path));
        Ok(Some(Self(paths.collect::<Result<_>>()?)))
    }

    /// Makes `target` equal to `source` in the masked properties.
    pub fn copy(&self, source: &Properties, target: &mut Properties) {
        for path in &self.0 {
            path.set(target, path.get(source).cloned(), source);
        }
    }

    /// The encoded entity that a read with this mask returns.
    pub fn trim<'a>(mask: Option<&Self>, record: &'a EntityRecord) -> Cow<'a, [u8]> {
        let Some(mask) = mask else { return Cow::Borrowed(&record.bytes) };
        let mut kept = Properties::new();
        mask.copy(&record.decode().properties, &mut kept);
        Cow::Owned(record.with_properties(&kept))
    }
}
