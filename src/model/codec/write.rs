//! Writes fields straight to protobuf bytes.

use std::any::type_name;
use std::cell::Cell;
use std::hash::BuildHasher;
use std::ops::RangeInclusive;

use super::json::{JsonType, JsonTypes};
use super::{aliases, dotted};
use crate::model::entity::{Codec, FieldInfo, Index, Stamp};
use crate::model::{Property, Undeclared, ValueError, names};
use crate::wire::partition::Partition;
use crate::wire::protobuf::Put;
use crate::wire::raw::{self, ARRAY, Data, ENTITY, Flags, Raw, Slot, note};
use crate::wire::time::Micros;

/// How deep the service lets embedded entities go.
pub(crate) const MAX_ENTITY_DEPTH: u8 = 20;
/// With more, and an entity in each, a request can pass the 100 levels that protobuf parsers read.
const MAX_LIST_DEPTH: u8 = 17;

/// What a value lies inside of.
#[derive(Clone, Copy, Default)]
struct Depth {
    entities: u8,
    lists: u8,
}
/// The years 1 to 9999.
const STORABLE_TIMES: RangeInclusive<i64> = -62_135_596_800_000_000..=253_402_300_799_999_999;

impl Micros {
    #[inline]
    pub(crate) fn storable(self) -> Result<Self, ValueError> {
        if !STORABLE_TIMES.contains(&self.0) {
            return Err(ValueError::custom("a timestamp must lie in the years 1 to 9999"));
        }
        Ok(self)
    }
}

/// What the writers of one entity share.
pub(crate) struct WriteContext<'a> {
    pub partition: &'a Partition,
    /// Whether the bytes are for the merge, which needs notes, rather than for the service.
    pub for_merge: bool,
    pub stamps: Option<Stamps>,
    /// What the compressed values so far will inflate to.
    pub inflated: Cell<usize>,
    /// Where the types of `Json` values are noted for the merge.
    pub json_types: Option<&'a JsonTypes>,
}

/// Which of `created` and `updated` a write sets, and to what.
#[derive(Clone, Copy)]
pub(crate) struct Stamps {
    pub now: Micros,
    pub created: Created,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Created {
    /// Now, if the field holds `None` or the epoch.
    IfUnset,
    Keep,
}

impl<'a> WriteContext<'a> {
    pub fn plain(partition: &'a Partition) -> Self {
        Self { partition, for_merge: false, stamps: None, inflated: Cell::new(0), json_types: None }
    }

    pub fn for_merge(partition: &'a Partition) -> Self {
        Self { for_merge: true, ..Self::plain(partition) }
    }

    /// The properties of `value`, as the fields of an `Entity` message.
    pub fn entity(&self, value: &impl Codec, capacity: usize) -> Result<Vec<u8>, ValueError> {
        let mut out = Vec::with_capacity(capacity);
        value.write_fields(&mut self.writer(&mut out))?;
        Ok(out)
    }

    pub fn writer<'w>(&'w self, out: &'w mut Vec<u8>) -> EntityWriter<'w> {
        EntityWriter { out, context: self, index: Index::Yes, depth: Depth::default() }
    }

    /// One `Value` message.
    pub fn value(&self, value: &impl Property, index: Index) -> Result<Vec<u8>, ValueError> {
        let mut out = Vec::new();
        value.write(self.writer(&mut out).value(b"", index))?;
        let only = raw::properties(&out).next().transpose()?;
        Ok(only.map(|(_, value)| value.to_vec()).unwrap_or_default())
    }
}

/// Takes the fields of one entity, at the top or embedded.
#[doc(hidden)]
pub struct EntityWriter<'a> {
    out: &'a mut Vec<u8>,
    context: &'a WriteContext<'a>,
    index: Index,
    depth: Depth,
}

impl EntityWriter<'_> {
    /// Not inlined, so that it is compiled once for each field type and not for each field. That
    /// keeps a wide model quick to compile.
    #[inline(never)]
    pub fn field<V: Property>(&mut self, info: &FieldInfo, value: &V) -> Result<(), ValueError> {
        let written = if info.stamp.is_some() || info.dotted || !info.aliases.is_empty() {
            self.unusual_field(info, &|out| value.write(out))
        } else {
            value.write(self.declared(info))
        };
        written.map_err(|error| error.in_property(info.name.as_bytes()))
    }

    /// A writer to the same entity that indexes nothing, whatever the fields say.
    pub(crate) fn unindexed(&mut self) -> EntityWriter<'_> {
        EntityWriter { out: self.out, context: self.context, index: Index::No, depth: self.depth }
    }

    /// Writes an enum's tag: its variant's name, or a list of classes that ends in it.
    pub fn tag(&mut self, info: &FieldInfo, classes: &[&str]) -> Result<(), ValueError> {
        match classes {
            [name] if !info.form.list => self.declared(info).text(name),
            _ => self.declared(info).list(classes, |name, out| out.text(name)),
        }
    }

    /// Writes a `rest` field. It may have come from a struct or a variant with other `fields`, and
    /// then this one's own values win.
    pub fn rest(&mut self, fields: &[&FieldInfo], rest: &Undeclared) -> Result<(), ValueError> {
        if let Some(key) = raw::key_of(&rest.entity)? {
            self.key(key);
        }
        for property in raw::properties(&rest.entity) {
            let (name, value) = property?;
            let slot = Slot::Property(name);
            if fields.iter().any(|field| field.declares(name)) {
                continue;
            } else if self.context.for_merge {
                slot.copy_noted_undeclared(self.out, value);
            } else if self.index == Index::No {
                slot.copy_excluded(self.out, Raw::parse(value)?)?;
            } else {
                slot.copy(self.out, value);
            }
        }
        Ok(())
    }

    /// Writes properties that are encoded already.
    pub(crate) fn encoded(&mut self, properties: &[u8]) {
        self.out.extend_from_slice(properties);
    }

    /// Writes an embedded entity's key.
    pub(crate) fn key(&mut self, key: &[u8]) {
        if self.depth.entities > 0 {
            self.out.put_bytes(raw::ENTITY_KEY, key);
        }
    }

    /// Writes a property whose name is data, such as a map's key.
    pub(crate) fn entry(
        &mut self,
        name: &str,
        index: Index,
        write: impl FnOnce(ValueWriter<'_>) -> Result<(), ValueError>,
    ) -> Result<(), ValueError> {
        let mut out = self.value(name.as_bytes(), index);
        match names::property(name) {
            Err(rule) if !out.context.for_merge => Err(ValueError::custom(rule)),
            Err(_) => {
                out.notes |= note::LEGACY_NAME;
                write(out)
            }
            Ok(()) => write(out),
        }
        .map_err(|error| error.in_property(name.as_bytes()))
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn value<'v>(&'v mut self, name: &'v [u8], index: Index) -> ValueWriter<'v> {
        ValueWriter {
            out: self.out,
            context: self.context,
            slot: Slot::Property(name),
            index: index.inside(self.index),
            depth: self.depth,
            meaning: 0,
            notes: 0,
            aliases: &[],
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn declared(&mut self, info: &FieldInfo) -> ValueWriter<'_> {
        let mut notes = 0;
        if info.form.is_embedded() {
            notes |= note::EMBEDDED;
        }
        if info.form.is_embedded() && info.form.list {
            notes |= note::LIST;
        }
        if info.dotted {
            notes |= note::DOTTED;
        }
        ValueWriter { notes, aliases: info.aliases, ..self.value(info.name.as_bytes(), info.index) }
    }

    fn unusual_field(
        &mut self,
        info: &FieldInfo,
        write: &dyn Fn(ValueWriter<'_>) -> Result<(), ValueError>,
    ) -> Result<(), ValueError> {
        let start = self.out.len();
        self.stamped_or_dotted_field(info, write)?;
        // The merge does this itself, for what it has made of the field.
        let old_names = info.aliases.iter().filter(|_| !self.context.for_merge);
        Ok(aliases::repeat(
            self.out,
            start,
            info.name.as_bytes(),
            old_names.map(|it| it.as_bytes()),
        )?)
    }

    /// Writes a field as usual, then replaces that if it is to be stamped or dotted.
    fn stamped_or_dotted_field(
        &mut self,
        info: &FieldInfo,
        write: &dyn Fn(ValueWriter<'_>) -> Result<(), ValueError>,
    ) -> Result<(), ValueError> {
        let start = self.out.len();
        write(self.declared(info))?;
        let written = self.out.split_off(start);
        let Some(value) = raw::find(&written, info.name.as_bytes())? else { return Ok(()) };
        let stamps = self.context.stamps.filter(|_| self.depth.entities == 0);
        let unset = matches!(value.data, Data::Null | Data::Time([]));
        match (info.stamp, stamps) {
            (Some(Stamp::Updated), Some(Stamps { now, .. })) => self.declared(info).time(now),
            (Some(Stamp::Created), Some(Stamps { now, created: Created::IfUnset })) if unset => {
                self.declared(info).time(now)
            }
            _ if info.dotted && !self.context.for_merge => {
                dotted::scatter(self.out, info.name.as_bytes(), value, &[])
            }
            _ => {
                self.out.extend_from_slice(&written);
                Ok(())
            }
        }
    }
}

/// Takes one value. Pass it on to the [`Property`] that your type is stored as.
pub struct ValueWriter<'a> {
    out: &'a mut Vec<u8>,
    context: &'a WriteContext<'a>,
    slot: Slot<'a>,
    index: Index,
    depth: Depth,
    meaning: i32,
    notes: u16,
    aliases: &'static [&'static str],
}

impl ValueWriter<'_> {
    pub(crate) fn partition(&self) -> &Partition {
        self.context.partition
    }

    /// The partition of the entity that is written, or `None` for a value that is only converted.
    pub(crate) fn destination(&self) -> Option<&Partition> {
        Some(self.context.partition).filter(|partition| !partition.project.is_empty())
    }

    pub(crate) fn with_note(self, note: u16) -> Self {
        Self { notes: self.notes | note, ..self }
    }

    /// Counts a value that is about to be compressed, and returns the entity's total.
    pub(crate) fn note_inflated(&self, len: usize) -> usize {
        self.context.inflated.update(|total| total.saturating_add(len));
        self.context.inflated.get()
    }

    /// Sets the value's `meaning`, or each element's.
    pub(crate) fn with_meaning(self, meaning: i32) -> Self {
        Self { meaning, ..self }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn flags(&self) -> Flags {
        Flags { meaning: self.meaning, excluded: self.index != Index::Yes }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn notes(&self, type_name: Option<&str>) -> Vec<u8> {
        if !self.context.for_merge {
            return Vec::new();
        }
        let unindexed = if self.index == Index::No { note::UNINDEXED } else { 0 };
        raw::encode_notes(self.notes | unindexed, self.aliases, type_name.map(type_tag))
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn scalar(self, data: Data<'_>) -> Result<(), ValueError> {
        let has_notes = || self.notes != 0 || self.index == Index::No || !self.aliases.is_empty();
        if self.context.for_merge && has_notes() {
            self.noted_scalar(data);
        } else {
            let flags = self.flags();
            self.slot.put(self.out, data, flags, &[]);
        }
        Ok(())
    }

    #[inline(never)]
    fn noted_scalar(self, data: Data<'_>) {
        let flags = self.flags();
        let notes = self.notes(None);
        self.slot.put(self.out, data, flags, &notes);
    }

    /// Writes a blob. For JSON, `json` lets the merge keep the members that its type lacks.
    pub(crate) fn blob(self, bytes: &[u8], json: Option<JsonType>) -> Result<(), ValueError> {
        let Some(json) = json.filter(|_| self.context.for_merge) else {
            return self.scalar(Data::Blob(bytes));
        };
        let name = (json.name)();
        if let Some(types) = self.context.json_types {
            types.note(type_tag(name), json.rewrite);
        }
        let out = self.with_note(note::JSON);
        let flags = out.flags();
        let notes = out.notes(Some(name));
        out.slot.put(out.out, Data::Blob(bytes), flags, &notes);
        Ok(())
    }

    #[doc(hidden)]
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn text(self, text: &str) -> Result<(), ValueError> {
        self.scalar(Data::Text(text.as_bytes()))
    }

    #[inline]
    pub(crate) fn time(self, time: Micros) -> Result<(), ValueError> {
        // App Engine may have stored a time outside the service's range, and that must not fail a
        // save. So the merge does this check itself, on the times that were edited.
        let time = if self.context.for_merge { time } else { time.storable()? };
        self.scalar(Data::Time(time.encode(&mut [0; 32])))
    }

    pub(crate) fn list<I: IntoIterator>(
        self,
        items: I,
        write: impl Fn(I::Item, ValueWriter<'_>) -> Result<(), ValueError>,
    ) -> Result<(), ValueError> {
        if matches!(self.slot, Slot::Element) {
            return Err(ValueError::custom("the service cannot store an array in an array"));
        }
        if self.depth.lists == MAX_LIST_DEPTH {
            return Err(ValueError::custom("lists cannot be nested more than 17 deep"));
        }
        let depth = Depth { lists: self.depth.lists + 1, ..self.depth };
        let notes = self.notes(None);
        let array = self.slot.open(self.out, ARRAY);
        for (position, item) in items.into_iter().enumerate() {
            let out = &mut *self.out;
            let element =
                ValueWriter { out, slot: Slot::Element, notes: 0, aliases: &[], depth, ..self };
            write(item, element).map_err(|error| error.in_element(position))?;
        }
        array.close(self.out, Flags::default(), &notes);
        Ok(())
    }

    #[doc(hidden)]
    pub fn embedded<T: Codec>(self, value: &T) -> Result<(), ValueError> {
        self.entity(Some(type_name::<T>()), |out| value.write_fields(out))
    }

    /// `type_name` is that of a struct, and `None` for a map.
    pub(crate) fn entity(
        self,
        type_name: Option<&str>,
        write: impl FnOnce(&mut EntityWriter<'_>) -> Result<(), ValueError>,
    ) -> Result<(), ValueError> {
        if self.depth.entities == MAX_ENTITY_DEPTH {
            return Err(ValueError::custom("embedded entities cannot be nested more than 20 deep"));
        }
        let flags = self.flags();
        let notes = self.notes(type_name);
        let entity = self.slot.open(self.out, ENTITY);
        let Self { out, context, index, depth, .. } = self;
        let depth = Depth { entities: depth.entities + 1, ..depth };
        write(&mut EntityWriter { out, context, index, depth })?;
        entity.close(out, flags, &notes);
        Ok(())
    }
}

fn type_tag(type_name: &str) -> u64 {
    foldhash::quality::FixedState::default().hash_one(type_name)
}
