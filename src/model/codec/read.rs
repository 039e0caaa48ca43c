//! Reads fields straight from protobuf bytes.

use std::borrow::Cow;
use std::cell::Cell;
use std::io::Read;
use std::sync::Arc;

use super::dotted::{self, DottedLayout};
use crate::model::entity::{Codec, FieldInfo};
use crate::model::variants::Variants;
use crate::model::{Property, Undeclared, ValueError};
use crate::wire::partition::Partition;
use crate::wire::protobuf::Put;
use crate::wire::raw::{self, Data, Raw, Slot, meaning, note};
use crate::wire::time::Micros;

/// Twice the nesting that the service allows, counting arrays and entities alike. It bounds the
/// recursion.
pub(crate) const MAX_DEPTH: u8 = 84;
/// What the compressed blobs of one entity may inflate to, in all.
pub(crate) const MAX_INFLATED: usize = 32 << 20;

/// What the readers of one entity share.
pub(crate) struct ReadContext<'a> {
    /// Where the entity was read.
    partition: Option<&'a Arc<Partition>>,
    inflated: Cell<usize>,
}

impl<'a> ReadContext<'a> {
    pub fn new(partition: &'a Arc<Partition>) -> Self {
        Self { partition: Some(partition), inflated: Cell::new(0) }
    }

    /// For values that come from no entity, or whose keys reach no caller.
    pub fn detached() -> Self {
        Self { partition: None, inflated: Cell::new(0) }
    }

    pub fn entity(&'a self, bytes: &'a [u8]) -> EntityReader<'a> {
        EntityReader { bytes, context: self, nesting: Nesting::default() }
    }

    pub fn value(&'a self, raw: Raw<'a>) -> ValueReader<'a> {
        ValueReader { raw, context: self, nesting: Nesting::default() }
    }
}

/// The content of a string or blob, inflated if it is marked as compressed.
pub(crate) fn plain_bytes(value: Raw<'_>) -> Result<Cow<'_, [u8]>, ValueError> {
    match value.data {
        Data::Text(bytes) => Ok(bytes.into()),
        Data::Blob(bytes) if value.flags.meaning != meaning::ZLIB => Ok(bytes.into()),
        _ => Ok(ReadContext::detached().value(value).bytes("bytes")?.into_owned().into()),
    }
}

/// What lies around a value.
#[derive(Clone, Copy, Default)]
struct Nesting {
    depth: u8,
    /// An entity around it is excluded from indexes.
    excluded: bool,
    /// It is where a blob does not keep the meaning that marks it as compressed.
    loses_meaning: bool,
}

/// The properties of one entity, at the top or embedded.
#[doc(hidden)]
#[derive(Clone, Copy)]
pub struct EntityReader<'a> {
    bytes: &'a [u8],
    context: &'a ReadContext<'a>,
    nesting: Nesting,
}

/// A field's encoded value, and which of its names it was found under: 0 is the current one.
#[doc(hidden)]
pub type Located<'a> = Option<(u8, &'a [u8])>;

impl<'a> EntityReader<'a> {
    /// Finds every field in one pass. `place` maps a property name to the position of its field and
    /// the age of that name: 0 for the current name, and more for older aliases. The oldest name
    /// wins, since older code writes only that one, and newer code writes them all.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn locate(
        self,
        found: &mut [Located<'a>],
        place: impl Fn(&[u8]) -> Option<(usize, u8)>,
    ) -> Result<(), ValueError> {
        for property in raw::properties(self.bytes) {
            let (name, value) = property?;
            if let Some((field, age)) = place(name)
                && let Some(slot) = found.get_mut(field)
                && slot.is_none_or(|(other, _)| age >= other)
            {
                *slot = Some((age, value));
            }
        }
        Ok(())
    }

    /// Finds one field.
    pub fn locate_one(self, info: &FieldInfo) -> Result<Located<'a>, ValueError> {
        let mut found = [None];
        self.locate(&mut found, |name| {
            let mut names = std::iter::once(&info.name).chain(info.aliases);
            names.position(|known| known.as_bytes() == name).map(|age| (0, age as u8))
        })?;
        Ok(found[0])
    }

    #[inline(never)]
    pub fn field<V: Property>(
        self,
        info: &FieldInfo,
        found: Located<'a>,
        default: Option<fn() -> V>,
    ) -> Result<V, ValueError> {
        self.read_field(info, found, default)
            .map_err(|error| error.in_property(info.name.as_bytes()))
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn read_field<V: Property>(
        mut self,
        info: &FieldInfo,
        found: Located<'a>,
        default: Option<fn() -> V>,
    ) -> Result<V, ValueError> {
        let mut raw = match found {
            Some((_, bytes)) => Some(Raw::parse(bytes)?),
            None => None,
        };
        let gathered;
        if V::FORM.is_embedded() {
            let names = info.aliases.iter().rev().chain([&info.name]).map(|name| name.as_bytes());
            let layout = if V::FORM.list { DottedLayout::List } else { DottedLayout::Single };
            gathered = dotted::gather(self.bytes, names, raw, layout)?;
            if let Some(gathered) = &gathered {
                raw = Some(gathered.value()?);
                // NDB leaves the meanings out of its parallel arrays.
                self.nesting.loses_meaning |= V::FORM.list && V::FORM.is_shared();
            }
        }
        match (raw, default) {
            // Null reads as the default, except in an `Option`, where it is `None`.
            (Some(Raw { data: Data::Null, .. }), Some(default)) if !V::FORM.nullable => {
                Ok(default())
            }
            (Some(raw), _) => V::read(self.value(raw)),
            (None, Some(default)) => Ok(default()),
            (None, None) => V::missing().ok_or_else(missing),
        }
    }

    /// Overwrites `value` with what was just written for it. That write has happened, so a value
    /// that does not read back cannot fail it.
    pub fn refresh<V: Property>(self, info: &FieldInfo, value: &mut V) {
        if let Ok(written) = self.locate_one(info).and_then(|found| self.field(info, found, None)) {
            *value = written;
        }
    }

    /// Which of `variants` an enum's tag names. Of a list of classes, the last that is listed counts.
    pub fn tag(self, info: &FieldInfo, variants: &Variants) -> Result<usize, ValueError> {
        let variant = || {
            let tag = self.locate_one(info)?.map(|(_, bytes)| Raw::parse(bytes)).transpose()?;
            let names = tag.map(Raw::as_list).transpose()?.unwrap_or_default();
            for name in names.iter().rev() {
                if let Some(variant) = variants.listed(&self.value(*name).bytes("a string")?) {
                    return Ok(variant);
                }
            }
            variants.fallback.ok_or_else(|| match names[..] {
                [] => ValueError::custom(
                    "it is missing: mark a variant as the `fallback` to read such values",
                ),
                _ => variants.unknown(),
            })
        };
        variant().map_err(|error| error.in_property(info.name.as_bytes()))
    }

    /// Reads a `rest` field: all that none of `fields` stands for.
    pub fn rest(self, fields: &[&FieldInfo]) -> Result<Undeclared, ValueError> {
        // Such names are the library's own, and it writes them itself.
        let is_own = |name: &[u8]| self.nesting.depth == 0 && name.starts_with(b"~");
        let mut properties = raw::properties(self.bytes).collect::<Result<Vec<_>, _>>()?;
        properties.retain(|(name, _)| !is_own(name) && !fields.iter().any(|it| it.declares(name)));
        properties.sort_unstable();
        let mut entity = Vec::new();
        if let Some(key) = self.embedded_key()? {
            entity.put_bytes(raw::ENTITY_KEY, key);
        }
        for (name, value) in properties {
            let mut value = Raw::parse(value)?;
            // It takes the flag of its surroundings along, so that a move does not index it.
            let mut excluded = Vec::new();
            if self.nesting.excluded && value.notes & note::UNDECLARED == 0 {
                Slot::Element.copy_excluded(&mut excluded, value)?;
                value = raw::elements(&excluded).next().unwrap_or(Ok(value))?;
            }
            Slot::Property(name).copy_sorted(&mut entity, value, MAX_DEPTH)?;
        }
        Ok(Undeclared { entity })
    }

    /// The whole `Entity` message.
    pub(crate) fn encoded(self) -> &'a [u8] {
        self.bytes
    }

    /// The key of an embedded entity, which few have.
    pub(crate) fn embedded_key(self) -> Result<Option<&'a [u8]>, ValueError> {
        Ok(if self.nesting.depth == 0 { None } else { raw::key_of(self.bytes)? })
    }

    /// Visits every property, for a type whose names are data.
    pub(crate) fn entries(
        self,
        mut visit: impl FnMut(&str, ValueReader<'_>) -> Result<(), ValueError>,
    ) -> Result<(), ValueError> {
        for property in raw::properties(self.bytes) {
            let (name, value) = property?;
            let text = str::from_utf8(name).map_err(ValueError::custom)?;
            visit(text, self.value(Raw::parse(value)?)).map_err(|error| error.in_property(name))?;
        }
        Ok(())
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn value<'v>(self, raw: Raw<'v>) -> ValueReader<'v>
    where
        'a: 'v,
    {
        ValueReader { raw, context: self.context, nesting: self.nesting }
    }
}

#[cold]
fn missing() -> ValueError {
    ValueError::custom("it is missing, and the field is no `Option` and has no `default`")
}

/// One stored value. Pass it on to the [`Property`] that your type is stored as.
///
/// It can be copied, to try one stored type and then another.
#[derive(Clone, Copy)]
pub struct ValueReader<'a> {
    pub(crate) raw: Raw<'a>,
    context: &'a ReadContext<'a>,
    nesting: Nesting,
}

impl<'a> ValueReader<'a> {
    pub(crate) fn partition(self) -> Option<&'a Arc<Partition>> {
        self.context.partition
    }

    /// For a value that has been through a form with no room for a meaning.
    pub(crate) fn without_meaning(self) -> Self {
        Self { nesting: Nesting { loses_meaning: true, ..self.nesting }, ..self }
    }

    /// Whether it could be a compressed blob that is not marked as one.
    pub(crate) fn may_have_lost_meaning(self) -> bool {
        self.nesting.loses_meaning || self.raw.flags.meaning == meaning::PROJECTED
    }

    #[cold]
    pub(crate) fn mismatch(self, wanted: &str) -> ValueError {
        ValueError::custom(format!("wanted {wanted}, found {}", self.raw.data.type_name()))
    }

    /// The content of a string or blob, inflated if it is marked as compressed.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn bytes(self, wanted: &str) -> Result<Cow<'a, [u8]>, ValueError> {
        match self.raw.data {
            Data::Blob(bytes) if self.raw.flags.meaning == meaning::ZLIB => {
                self.inflate(bytes).map(Cow::Owned)
            }
            Data::Text(bytes) | Data::Blob(bytes) => Ok(Cow::Borrowed(bytes)),
            _ => Err(self.mismatch(wanted)),
        }
    }

    pub(crate) fn inflate(self, compressed: &[u8]) -> Result<Vec<u8>, ValueError> {
        let allowed = MAX_INFLATED.saturating_sub(self.context.inflated.get());
        let mut bytes = Vec::new();
        flate2::bufread::ZlibDecoder::new(compressed)
            .take(allowed as u64 + 1)
            .read_to_end(&mut bytes)
            .map_err(ValueError::custom)?;
        self.context.inflated.update(|total| total + bytes.len());
        if bytes.len() > allowed {
            return Err(ValueError::custom("the entity's compressed values inflate past 32 MiB"));
        }
        Ok(bytes)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn time(self) -> Result<Micros, ValueError> {
        match (self.raw.data, self.raw.flags.meaning) {
            (Data::Time(bytes), _) => Ok(Micros::decode(bytes)?),
            (Data::Integer(micros), meaning::PROJECTED | meaning::FAR_TIME) => Ok(Micros(micros)),
            _ => Err(self.mismatch("a timestamp")),
        }
    }

    /// A count of some small unit. A double is refused, since it would be of whole ones.
    pub(crate) fn units(self) -> Result<i64, ValueError> {
        match self.raw.data {
            Data::Integer(units) => Ok(units),
            _ => Err(self.mismatch("an integer")),
        }
    }

    /// Visits an array's elements. Null counts as empty, and a single value as a list of one.
    #[inline]
    pub(crate) fn list(
        self,
        mut visit: impl FnMut(ValueReader<'_>) -> Result<(), ValueError>,
    ) -> Result<(), ValueError> {
        let nesting = self.deeper()?;
        match self.raw.data {
            Data::Null => Ok(()),
            Data::Array(array) => {
                for (at, element) in raw::encoded_elements(array).enumerate() {
                    let mut raw = Raw::parse(element?)?;
                    // NDB takes a meaning on the array to be that of each element.
                    if self.raw.flags.meaning == meaning::ZLIB {
                        raw.flags.meaning = meaning::ZLIB;
                    }
                    visit(Self { raw, nesting, ..self }).map_err(|error| error.in_element(at))?;
                }
                Ok(())
            }
            _ => visit(Self { nesting, ..self }),
        }
    }

    /// Reads an enum with data. A bare name is a variant as it was stored before any had data.
    #[doc(hidden)]
    pub fn tagged<T: Codec>(self, tag: &str) -> Result<T, ValueError> {
        let Data::Text(_) = self.raw.data else { return self.embedded() };
        let mut bytes = Vec::new();
        Slot::Property(tag.as_bytes()).copy(&mut bytes, self.raw.bytes);
        T::read_fields(EntityReader {
            bytes: &bytes,
            context: self.context,
            nesting: self.deeper()?,
        })
    }

    #[doc(hidden)]
    pub fn embedded<T: Codec>(self) -> Result<T, ValueError> {
        let Data::Blob(_) = self.raw.data else { return T::read_fields(self.entity()?) };
        // NDB can store a `LocalStructuredProperty` as a serialized entity.
        let bytes = &*self.bytes("an embedded entity")?;
        if !raw::is_entity(bytes) {
            return Err(self.mismatch("an embedded entity"));
        }
        T::read_fields(EntityReader { bytes, context: self.context, nesting: self.deeper()? })
    }

    #[inline]
    pub(crate) fn entity(self) -> Result<EntityReader<'a>, ValueError> {
        match self.raw.data {
            Data::Entity(bytes) => {
                Ok(EntityReader { bytes, context: self.context, nesting: self.deeper()? })
            }
            _ => Err(self.mismatch("an embedded entity")),
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn deeper(self) -> Result<Nesting, ValueError> {
        let Nesting { depth, excluded, .. } = self.nesting;
        if depth == MAX_DEPTH {
            return Err(too_deep());
        }
        Ok(Nesting {
            depth: depth + 1,
            excluded: excluded | self.raw.flags.excluded,
            ..self.nesting
        })
    }
}

#[cold]
pub(crate) fn too_deep() -> ValueError {
    ValueError::custom("it is nested deeper than the service allows")
}
