//! What other clients pack into byte strings.

use std::fmt;

use typed_datastore::dump::{RawProperties, RawValue};

/// How a zlib stream starts, if the library is to inflate it without a mark.
const ZLIB_START: &[u8] = b"\x78\x9c";

/// What says that a byte string is compressed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mark {
    None,
    /// It is in a list under dotted names, where NDB leaves the mark out.
    Dropped,
    /// Its meaning, or that of its list.
    Set,
}

impl Mark {
    pub fn or_that_of(self, raw: &RawValue) -> Self {
        if raw.is_compressed() { Self::Set } else { self }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Blob {
    pub packing: Packing,
    pub format: Format,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Packing {
    Plain,
    Compressed,
    /// It is marked as compressed, and does not inflate.
    Damaged,
    /// It inflates to more than the library reads.
    Oversized,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Format {
    Bytes,
    Text,
    /// Text such as `7` or `null`, which is JSON only if its neighbours are.
    JsonScalar,
    Json,
    Entity,
}

pub enum Content {
    Bytes(Vec<u8>),
    Text(String),
    Json(serde_json::Value),
    Entity(RawProperties),
}

impl Blob {
    /// Unpacks `stored`, the bytes of `raw`, as far as a field of a model could.
    pub fn unpack(raw: &RawValue, stored: &[u8], mark: Mark) -> (Self, Content) {
        let inflated =
            (mark == Mark::Set || stored.starts_with(ZLIB_START)).then(|| raw.inflated());
        let (packing, content) = match (inflated.flatten().map(Content::of), mark) {
            (None, Mark::Set) if raw.inflates_past_limit() => {
                (Packing::Oversized, Content::Bytes(stored.to_vec()))
            }
            (None, Mark::Set) => (Packing::Damaged, Content::Bytes(stored.to_vec())),
            // Unmarked bytes may be a zlib file of the user's own.
            (None, _) | (Some(Content::Bytes(_)), Mark::None) => {
                (Packing::Plain, Content::of(stored.to_vec()))
            }
            (Some(content), _) => (Packing::Compressed, content),
        };
        let content = raw.serialized_entity().map_or(content, Content::Entity);
        let format = match &content {
            Content::Bytes(_) => Format::Bytes,
            Content::Text(_) => Format::Text,
            Content::Json(json) if json.is_object() || json.is_array() => Format::Json,
            Content::Json(_) => Format::JsonScalar,
            Content::Entity(_) => Format::Entity,
        };
        (Self { packing, format }, content)
    }
}

impl Content {
    fn of(bytes: Vec<u8>) -> Self {
        let is_binary = |it: char| it.is_control() && !it.is_whitespace();
        match String::from_utf8(bytes) {
            Ok(text) => match serde_json::from_str(&text) {
                Ok(json) => Self::Json(json),
                Err(_) if text.contains(is_binary) => Self::Bytes(text.into_bytes()),
                Err(_) => Self::Text(text),
            },
            Err(error) => Self::Bytes(error.into_bytes()),
        }
    }
}

impl fmt::Display for Blob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let format = match (self.packing, self.format) {
            (Packing::Damaged, _) => return f.write_str("damaged compressed bytes"),
            (Packing::Oversized, _) => return f.write_str("compressed bytes of over 32 MiB"),
            (_, Format::Bytes) | (Packing::Plain, Format::Text | Format::JsonScalar) => "bytes",
            (_, Format::Text | Format::JsonScalar) => "text",
            (_, Format::Json) => "JSON",
            (_, Format::Entity) => "serialized entity",
        };
        write!(
            f,
            "{}{format}",
            if self.packing == Packing::Compressed { "compressed " } else { "" }
        )
    }
}
