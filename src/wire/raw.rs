//! The service's `Entity` and `Value` messages, read in place and written straight to bytes.

use super::protobuf::{
    FIXED64, Fields, LENGTH_DELIMITED, Malformed, Opened, Payload, Put, Repeated, VARINT,
    bytes_len, short_tag, split_payload, split_short, split_varint, varint_len,
};

// The fields of an `Entity` message, of an entry in its map of properties, and of an `ArrayValue`.
pub(crate) const ENTITY_KEY: u32 = 1;
const ENTITY_PROPERTY: u32 = 3;
const PROPERTY_NAME: u32 = 1;
const PROPERTY_VALUE: u32 = 2;
const ARRAY_ELEMENT: u32 = 1;

// The fields of a `Value` message.
const BOOLEAN: u32 = 1;
const INTEGER: u32 = 2;
const DOUBLE: u32 = 3;
const KEY: u32 = 5;
pub(crate) const ENTITY: u32 = 6;
const GEO_POINT: u32 = 8;
pub(crate) const ARRAY: u32 = 9;
const TIMESTAMP: u32 = 10;
const NULL: u32 = 11;
const STRING: u32 = 17;
const BLOB: u32 = 18;
const MEANING: u32 = 14;
const EXCLUDED: u32 = 19;
/// Fields that only the merge sees. The service has no such numbers, and they are never sent.
const NOTES: u32 = 100;
const ALIAS: u32 = 101;
const TYPE_TAG: u32 = 102;

// How those fields start.
const BOOLEAN_TAG: u8 = short_tag(BOOLEAN, VARINT);
const INTEGER_TAG: u8 = short_tag(INTEGER, VARINT);
const DOUBLE_TAG: u8 = short_tag(DOUBLE, FIXED64);
const KEY_TAG: u8 = short_tag(KEY, LENGTH_DELIMITED);
const ENTITY_TAG: u8 = short_tag(ENTITY, LENGTH_DELIMITED);
const ARRAY_TAG: u8 = short_tag(ARRAY, LENGTH_DELIMITED);
const TIMESTAMP_TAG: u8 = short_tag(TIMESTAMP, LENGTH_DELIMITED);
const NULL_TAG: u8 = short_tag(NULL, VARINT);
const STRING_TAG: [u8; 2] = [(STRING << 3 | LENGTH_DELIMITED) as u8, (STRING >> 4) as u8];
const EXCLUDED_FLAG: [u8; 3] = [(EXCLUDED << 3) as u8, (EXCLUDED >> 4) as u8, 1];
/// The notes of a value from a `rest` field, encoded. They come last, after the value as it was read.
const UNDECLARED_NOTE: [u8; 3] =
    [(NOTES << 3) as u8 | 0x80, (NOTES >> 4) as u8, note::UNDECLARED as u8];

/// The `meaning` numbers that change how a value is read or written.
pub(crate) mod meaning {
    /// An integer that holds a time in microseconds, outside the range of a timestamp.
    pub const FAR_TIME: i32 = 7;
    /// App Engine's `Text`, which is a string like any other but cannot be indexed.
    pub const LONG_TEXT: i32 = 15;
    /// A value that a projection read from an index, where a time is an integer.
    pub const PROJECTED: i32 = 18;
    /// A compressed blob.
    pub const ZLIB: i32 = 22;
}

/// The bits that tell the merge what the model knows of a value, beyond its wire form.
pub(crate) mod note {
    /// The field says `unindexed` or `sharded`, as opposed to saying nothing.
    pub const UNINDEXED: u16 = 1;
    /// The field holds embedded entities, so it may be stored under dotted names.
    pub const EMBEDDED: u16 = 2;
    /// The field holds a list of embedded entities.
    pub const LIST: u16 = 4;
    /// The field asks for dotted names.
    pub const DOTTED: u16 = 8;
    /// The name is allowed only if it is stored already.
    pub const LEGACY_NAME: u16 = 16;
    /// It is a key whose names stay out of `Debug`.
    pub const SECRET: u16 = 32;
    /// It comes from a `rest` field, and is to be written as it is.
    pub const UNDECLARED: u16 = 64;
    /// It is the text of a `Json` value, perhaps compressed.
    pub const JSON: u16 = 128;
    /// It is a key that was read or created in its partition.
    pub const GUARDED: u16 = 256;
    /// It is a key whose partition a key string named.
    pub const FROM_TEXT: u16 = 512;
}

/// A value's content. Messages inside it are still encoded.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
// With a tag of one byte it is copied in odd pieces, on which the CPU stalls.
#[repr(u64)]
pub(crate) enum Data<'a> {
    Null,
    Bool(bool),
    Integer(i64),
    /// The bits, so that a NaN equals itself.
    Double(u64),
    Time(&'a [u8]),
    Key(&'a [u8]),
    Text(&'a [u8]),
    Blob(&'a [u8]),
    Geo(&'a [u8]),
    Entity(&'a [u8]),
    Array(&'a [u8]),
    /// A type that the service did not have when this was written.
    Unknown,
}

impl<'a> Data<'a> {
    pub fn type_name(self) -> &'static str {
        match self {
            Self::Null => "null",
            Self::Bool(_) => "a boolean",
            Self::Integer(_) => "an integer",
            Self::Double(_) => "a double",
            Self::Time(_) => "a timestamp",
            Self::Key(_) => "a key",
            Self::Text(_) => "a string",
            Self::Blob(_) => "bytes",
            Self::Geo(_) => "a geo point",
            Self::Entity(_) => "an embedded entity",
            Self::Array(_) => "an array",
            Self::Unknown => "a value of an unknown type",
        }
    }

    /// The content that a `Value` message starts with and what follows, for the common types.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn split_common(value: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let holding = |data: fn(&'a [u8]) -> Self, rest| {
            split_payload(rest).map(|(payload, rest)| (data(payload), rest))
        };
        if let Some(rest) = value.strip_prefix(&STRING_TAG) {
            return holding(Self::Text, rest);
        }
        match value.split_first()? {
            (&INTEGER_TAG, rest) => {
                let (integer, rest) = split_varint(rest).ok()?;
                Some((Self::Integer(integer as i64), rest))
            }
            (&BOOLEAN_TAG, [flag @ (0 | 1), rest @ ..]) => Some((Self::Bool(*flag == 1), rest)),
            (&DOUBLE_TAG, rest) => {
                let (bits, rest) = rest.split_first_chunk()?;
                Some((Self::Double(u64::from_le_bytes(*bits)), rest))
            }
            (&NULL_TAG, [0, rest @ ..]) => Some((Self::Null, rest)),
            (&TIMESTAMP_TAG, rest) => holding(Self::Time, rest),
            (&KEY_TAG, rest) => holding(Self::Key, rest),
            (&ARRAY_TAG, rest) => holding(Self::Array, rest),
            (&ENTITY_TAG, rest) => holding(Self::Entity, rest),
            _ => None,
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn field(self) -> (u32, Payload<'a>) {
        match self {
            Self::Null | Self::Unknown => (NULL, Payload::Varint(0)),
            Self::Bool(value) => (BOOLEAN, Payload::Varint(value.into())),
            Self::Integer(value) => (INTEGER, Payload::Varint(value as u64)),
            Self::Double(bits) => (DOUBLE, Payload::Fixed64(bits)),
            Self::Time(bytes) => (TIMESTAMP, Payload::Bytes(bytes)),
            Self::Key(bytes) => (KEY, Payload::Bytes(bytes)),
            Self::Text(bytes) => (STRING, Payload::Bytes(bytes)),
            Self::Blob(bytes) => (BLOB, Payload::Bytes(bytes)),
            Self::Geo(bytes) => (GEO_POINT, Payload::Bytes(bytes)),
            Self::Entity(bytes) => (ENTITY, Payload::Bytes(bytes)),
            Self::Array(bytes) => (ARRAY, Payload::Bytes(bytes)),
        }
    }
}

/// What a value carries beside its content.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Flags {
    pub meaning: i32,
    pub excluded: bool,
}

impl Flags {
    pub fn indexed(indexed: bool) -> Self {
        Self { meaning: 0, excluded: !indexed }
    }

    /// Long text that gains an index becomes plain text, since the service refuses it otherwise.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn writes_meaning(self) -> bool {
        self.meaning != 0 && (self.excluded || self.meaning != meaning::LONG_TEXT)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn len(self) -> usize {
        let meaning = if self.writes_meaning() { 1 + varint_len(self.meaning as u64) } else { 0 };
        meaning + if self.excluded { 3 } else { 0 }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn put(self, out: &mut Vec<u8>) {
        if self.writes_meaning() {
            out.put_number(MEANING, self.meaning as u64);
        }
        if self.excluded {
            out.put_number(EXCLUDED, 1);
        }
    }
}

/// One parsed `Value` message.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Raw<'a> {
    pub data: Data<'a>,
    pub flags: Flags,
    pub notes: u16,
    pub bytes: &'a [u8],
}

impl<'a> Raw<'a> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Malformed> {
        // Most values hold their content first, and then at most the flag.
        let (data, mut rest) = Data::split_common(bytes).unwrap_or((Data::Unknown, bytes));
        let mut raw = Self { data, flags: Flags::default(), notes: 0, bytes };
        if *rest == EXCLUDED_FLAG {
            raw.flags.excluded = true;
            rest = &[];
        }
        for field in Fields(rest) {
            match field? {
                (STRING, Payload::Bytes(bytes)) => raw.data = Data::Text(bytes),
                (EXCLUDED, Payload::Varint(flag)) => raw.flags.excluded = flag != 0,
                (INTEGER, Payload::Varint(value)) => raw.data = Data::Integer(value as i64),
                (BOOLEAN, Payload::Varint(value)) => raw.data = Data::Bool(value != 0),
                (DOUBLE, Payload::Fixed64(bits)) => raw.data = Data::Double(bits),
                (TIMESTAMP, Payload::Bytes(bytes)) => raw.data = Data::Time(bytes),
                (NULL, Payload::Varint(_)) => raw.data = Data::Null,
                (KEY, Payload::Bytes(bytes)) => raw.data = Data::Key(bytes),
                (BLOB, Payload::Bytes(bytes)) => raw.data = Data::Blob(bytes),
                (GEO_POINT, Payload::Bytes(bytes)) => raw.data = Data::Geo(bytes),
                (ENTITY, Payload::Bytes(bytes)) => raw.data = Data::Entity(bytes),
                (ARRAY, Payload::Bytes(bytes)) => raw.data = Data::Array(bytes),
                (MEANING, Payload::Varint(meaning)) => raw.flags.meaning = meaning as i32,
                (NOTES, Payload::Varint(notes)) => raw.notes = notes as u16,
                _ => {}
            }
        }
        Ok(raw)
    }

    /// The field's earlier names, newest first.
    pub fn aliases(self) -> impl Iterator<Item = &'a [u8]> {
        Fields(self.bytes).repeated(ALIAS).flatten()
    }

    /// A number that is equal for structs, or `Json` values, of one type.
    pub fn type_tag(self) -> Option<u64> {
        Fields(self.bytes).find_map(|field| match field {
            Ok((TYPE_TAG, Payload::Varint(tag))) => Some(tag),
            _ => None,
        })
    }

    pub fn without_undeclared_note(self) -> &'a [u8] {
        let is_noted = self.notes & note::UNDECLARED != 0;
        self.bytes.strip_suffix(&UNDECLARED_NOTE).filter(|_| is_noted).unwrap_or(self.bytes)
    }

    /// An array's elements. Null has none, and any other value is its own only element.
    pub fn as_list(self) -> Result<Vec<Raw<'a>>, Malformed> {
        match self.data {
            Data::Array(bytes) => elements(bytes).collect(),
            Data::Null => Ok(Vec::new()),
            _ => Ok(vec![self]),
        }
    }

    pub fn is_blank(self) -> bool {
        matches!(self.data, Data::Null | Data::Array([]))
    }

    /// Whether it is a vector embedding: the only array that is itself excluded from indexes.
    /// Any other has that flag on its elements.
    pub fn is_vector(self) -> bool {
        self.flags.excluded && matches!(self.data, Data::Array(_))
    }

    /// Whether it has an index entry, as far as its own flags go.
    pub fn is_indexed(self) -> bool {
        match self.data {
            Data::Array(bytes) => elements(bytes).flatten().any(|it| !it.flags.excluded),
            _ => !self.flags.excluded,
        }
    }
}

/// An entity's property names and encoded values.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(crate) fn properties(entity: &[u8]) -> Properties<'_> {
    Properties(Fields(entity).repeated(ENTITY_PROPERTY))
}

#[derive(Clone)]
pub(crate) struct Properties<'a>(Repeated<'a>);

impl<'a> Properties<'a> {
    /// The rest of the message.
    #[inline]
    pub fn unread(&self) -> &'a [u8] {
        self.0.unread()
    }
}

impl<'a> Iterator for Properties<'a> {
    type Item = Result<(&'a [u8], &'a [u8]), Malformed>;

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn next(&mut self) -> Option<Self::Item> {
        let Ok(entry) = self.0.next()? else { return Some(Err(Malformed)) };
        if let Some((name, rest)) = split_short(PROPERTY_NAME, entry)
            && let Some((value, [])) = split_short(PROPERTY_VALUE, rest)
        {
            return Some(Ok((name, value)));
        }
        Some(name_and_value(entry))
    }
}

fn name_and_value(entry: &[u8]) -> Result<(&[u8], &[u8]), Malformed> {
    let mut name = &[][..];
    let mut value = &[][..];
    for field in Fields(entry) {
        match field? {
            (PROPERTY_NAME, Payload::Bytes(bytes)) => name = bytes,
            (PROPERTY_VALUE, Payload::Bytes(bytes)) => value = bytes,
            _ => {}
        }
    }
    Ok((name, value))
}

/// The value of the property with this name.
pub(crate) fn find<'a>(entity: &'a [u8], name: &[u8]) -> Result<Option<Raw<'a>>, Malformed> {
    for property in properties(entity) {
        let (found, value) = property?;
        if found == name {
            return Raw::parse(value).map(Some);
        }
    }
    Ok(None)
}

/// Whether these bytes could be an `Entity` message and nothing else.
pub(crate) fn is_entity(bytes: &[u8]) -> bool {
    Fields(bytes)
        .all(|field| matches!(field, Ok((ENTITY_KEY | ENTITY_PROPERTY, Payload::Bytes(_)))))
}

/// An entity's encoded key.
#[inline]
pub(crate) fn key_of(entity: &[u8]) -> Result<Option<&[u8]>, Malformed> {
    Fields(entity).repeated(ENTITY_KEY).next().transpose()
}

#[inline]
pub(crate) fn elements(array: &[u8]) -> impl Iterator<Item = Result<Raw<'_>, Malformed>> {
    encoded_elements(array).map(|element| Raw::parse(element?))
}

#[inline]
pub(crate) fn encoded_elements(array: &[u8]) -> Repeated<'_> {
    Fields(array).repeated(ARRAY_ELEMENT)
}

/// Where a value goes: under a name in an entity, or at the end of an array.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Slot<'a> {
    Property(&'a [u8]),
    Element,
}

impl Slot<'_> {
    /// Everything that comes before a `Value` message of `len` bytes.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn put_header(self, out: &mut Vec<u8>, len: usize) {
        match self {
            // Each of the three lengths takes a byte.
            Self::Property(name) if name.len() + len + 4 < 0x80 => {
                let entry = name.len() + len + 4;
                let tag = |number| short_tag(number, LENGTH_DELIMITED);
                let name_len = name.len() as u8;
                out.extend_from_slice(&[
                    tag(ENTITY_PROPERTY),
                    entry as u8,
                    tag(PROPERTY_NAME),
                    name_len,
                ]);
                out.extend_from_slice(name);
                out.extend_from_slice(&[tag(PROPERTY_VALUE), len as u8]);
            }
            Self::Property(name) => {
                out.put_header(
                    ENTITY_PROPERTY,
                    bytes_len(PROPERTY_NAME, name.len()) + bytes_len(PROPERTY_VALUE, len),
                );
                out.put_bytes(PROPERTY_NAME, name);
                out.put_header(PROPERTY_VALUE, len);
            }
            Self::Element => out.put_header(ARRAY_ELEMENT, len),
        }
    }

    /// Writes an encoded `Value` message as it is.
    pub fn copy(self, out: &mut Vec<u8>, value: &[u8]) {
        self.put_header(out, value.len());
        out.extend_from_slice(value);
    }

    /// Writes a value from a `rest` field for the merge.
    pub fn copy_noted_undeclared(self, out: &mut Vec<u8>, value: &[u8]) {
        self.put_header(out, value.len() + UNDECLARED_NOTE.len());
        out.extend_from_slice(value);
        out.extend_from_slice(&UNDECLARED_NOTE);
    }

    /// Writes a stored value with the properties of its entities sorted, down to `depth`, so that
    /// equal values have equal bytes.
    pub fn copy_sorted(
        self,
        out: &mut Vec<u8>,
        value: Raw<'_>,
        depth: u8,
    ) -> Result<(), Malformed> {
        match (value.data, depth.checked_sub(1)) {
            (Data::Entity(entity), Some(depth)) => {
                let mut sorted = properties(entity).collect::<Result<Vec<_>, _>>()?;
                sorted.sort_unstable();
                let opened = self.open(out, ENTITY);
                if let Some(key) = key_of(entity)? {
                    out.put_bytes(ENTITY_KEY, key);
                }
                for (name, member) in sorted {
                    Slot::Property(name).copy_sorted(out, Raw::parse(member)?, depth)?;
                }
                opened.close(out, value.flags, &[]);
            }
            (Data::Array(array), Some(depth)) => {
                let opened = self.open(out, ARRAY);
                for element in elements(array) {
                    Slot::Element.copy_sorted(out, element?, depth)?;
                }
                opened.close(out, value.flags, &[]);
            }
            (Data::Unknown, _) => self.copy(out, value.without_undeclared_note()),
            (data, _) => self.put(out, data, value.flags, &[]),
        }
        Ok(())
    }

    /// Writes a stored value with its exclusion flag set, on each element if it is an array.
    pub fn copy_excluded(self, out: &mut Vec<u8>, value: Raw<'_>) -> Result<(), Malformed> {
        let exclude = |slot: Slot<'_>, out: &mut Vec<u8>, value: Raw<'_>| {
            // The flag is appended, unless the value has it already.
            let flag = Flags { meaning: 0, excluded: !value.flags.excluded };
            slot.put_header(out, value.bytes.len() + flag.len());
            out.extend_from_slice(value.bytes);
            flag.put(out);
        };
        match value.data {
            // An array that has the flag itself is a vector, whose elements have none.
            Data::Array(array) if !value.flags.excluded => {
                let opened = self.open(out, ARRAY);
                for element in elements(array) {
                    exclude(Slot::Element, out, element?);
                }
                opened.close(out, value.flags, &[]);
            }
            _ => exclude(self, out, value),
        }
        Ok(())
    }

    /// Writes a value whose content is at hand. `notes` is empty or comes from [`encode_notes`].
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn put(self, out: &mut Vec<u8>, data: Data<'_>, flags: Flags, notes: &[u8]) {
        let (number, payload) = data.field();
        let len = match payload {
            Payload::Varint(value) => 1 + varint_len(value),
            Payload::Bytes(bytes) => bytes_len(number, bytes.len()),
            Payload::Fixed64(_) | Payload::Fixed32 => 9,
        };
        self.put_header(out, len + flags.len() + notes.len());
        match payload {
            Payload::Varint(value) => out.put_number(number, value),
            Payload::Bytes(bytes) => out.put_bytes(number, bytes),
            Payload::Fixed64(bits) => out.put_double(number, bits),
            Payload::Fixed32 => {}
        }
        flags.put(out);
        if !notes.is_empty() {
            out.extend_from_slice(notes);
        }
    }

    /// Starts an [`ENTITY`] or [`ARRAY`] value, whose content the caller appends.
    #[inline]
    pub fn open(self, out: &mut Vec<u8>, number: u32) -> Container {
        let (entry, value) = match self {
            Self::Property(name) => {
                let entry = out.open(ENTITY_PROPERTY);
                out.put_bytes(PROPERTY_NAME, name);
                (Some(entry), out.open(PROPERTY_VALUE))
            }
            Self::Element => (None, out.open(ARRAY_ELEMENT)),
        };
        Container { entry, value, content: out.open(number) }
    }
}

/// An embedded entity or array that is being written.
#[must_use]
pub(crate) struct Container {
    entry: Option<Opened>,
    value: Opened,
    content: Opened,
}

impl Container {
    #[inline]
    pub fn close(self, out: &mut Vec<u8>, flags: Flags, notes: &[u8]) {
        out.close(self.content);
        flags.put(out);
        out.extend_from_slice(notes);
        out.close(self.value);
        if let Some(entry) = self.entry {
            out.close(entry);
        }
    }
}

pub(crate) fn encode_notes(notes: u16, aliases: &[&str], type_tag: Option<u64>) -> Vec<u8> {
    let mut out = Vec::new();
    if let Some(tag) = type_tag {
        out.put_number(TYPE_TAG, tag);
    }
    if notes != 0 {
        out.put_number(NOTES, notes.into());
    }
    for alias in aliases {
        out.put_bytes(ALIAS, alias.as_bytes());
    }
    out
}
