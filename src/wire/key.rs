//! A key without its type, kept in the form in which it is sent.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::hash;
use super::partition::Partition;
use super::path::Path;
use super::protobuf::{
    Fields, LENGTH_DELIMITED, Malformed, Payload, Put, VARINT, bytes_len, short_tag, varint,
    varint_len,
};
use crate::error::{Error, ErrorKind, Result};

// The fields of a `Key` message.
pub(crate) const PARTITION: u32 = 1;
pub(crate) const ELEMENT: u32 = 2;
// The fields of a `PathElement` message.
const KIND: u32 = 1;
const ID: u32 = 2;
const NAME: u32 = 3;

pub(crate) const MAX_ELEMENTS: usize = 100;
const MAX_SIZE: usize = 6 * 1024;

/// The variants are in the service's order: IDs come before names.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Id<'a> {
    Number(i64),
    Name(&'a str),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Element<'a> {
    pub kind: &'a str,
    pub id: Id<'a>,
}

impl<'a> Element<'a> {
    #[inline]
    fn parse(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let text = |bytes| str::from_utf8(bytes).map_err(|_| Malformed);
        let mut kind = "";
        let mut id = None;
        for field in Fields(bytes) {
            match field? {
                (KIND, Payload::Bytes(bytes)) => kind = text(bytes)?,
                (ID, Payload::Varint(number)) => id = Some(Id::Number(number as i64)),
                (NAME, Payload::Bytes(bytes)) => id = Some(Id::Name(text(bytes)?)),
                _ => {}
            }
        }
        Ok(Self { kind, id: id.ok_or(Malformed)? })
    }

    #[inline]
    fn len(self) -> usize {
        bytes_len(KIND, self.kind.len())
            + match self.id {
                Id::Number(number) => 1 + varint_len(number as u64),
                Id::Name(name) => bytes_len(NAME, name.len()),
            }
    }

    /// The path that `above` makes with it.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn below(self, above: &[u8]) -> Path {
        let (id_tag, id, name) = match self.id {
            Id::Number(number) => (short_tag(ID, VARINT), number as u64, ""),
            Id::Name(name) => (short_tag(NAME, LENGTH_DELIMITED), name.len() as u64, name),
        };
        let (len, len_len) = varint(self.len() as u64);
        let (kind_len, kind_len_len) = varint(self.kind.len() as u64);
        let (id, id_len) = varint(id);
        Path::concat([
            above,
            &[short_tag(ELEMENT, LENGTH_DELIMITED)],
            &len[..len_len],
            &[short_tag(KIND, LENGTH_DELIMITED)],
            &kind_len[..kind_len_len],
            self.kind.as_bytes(),
            &[id_tag],
            &id[..id_len],
            name.as_bytes(),
        ])
    }

    pub fn put(self, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.below(&[]));
    }
}

/// The `PartitionId` of a `Key` message, and its path.
///
/// Paths are compared bytewise, so a path is returned in its canonical encoding. The service sends
/// that encoding, so usually nothing is copied.
pub(crate) fn split(key: &[u8]) -> Result<(&[u8], std::borrow::Cow<'_, [u8]>), Malformed> {
    let mut partition = &[][..];
    let mut path = key;
    let mut fields = Fields(key);
    if let Some(Ok((PARTITION, Payload::Bytes(bytes)))) = fields.next() {
        partition = bytes;
        path = fields.0;
    }
    let mut len = 0;
    let mut kind_first = true;
    for element in Fields(path).repeated(ELEMENT) {
        let element = element?;
        len += bytes_len(ELEMENT, Element::parse(element)?.len());
        kind_first &= element.first() == Some(&short_tag(KIND, LENGTH_DELIMITED));
    }
    if len == 0 {
        return Err(Malformed);
    }
    if len == path.len() && kind_first {
        return Ok((partition, path.into()));
    }
    let mut canonical = Vec::with_capacity(len);
    for element in elements(path) {
        element.put(&mut canonical);
    }
    let partition = Fields(key).repeated(PARTITION).last().transpose()?;
    Ok((partition.unwrap_or_default(), canonical.into()))
}

/// The `Key` message for an entity of `kind` that has yet to get its ID.
pub(crate) fn encode_incomplete(
    partition: &Partition,
    parent: Option<&RawKey>,
    kind: &str,
) -> Vec<u8> {
    let mut key = Vec::with_capacity(128);
    key.put_bytes(PARTITION, partition.encoded());
    key.extend_from_slice(parent.map_or(&[], RawKey::path));
    key.put_header(ELEMENT, bytes_len(KIND, kind.len()));
    key.put_bytes(KIND, kind.as_bytes());
    key
}

/// The elements of a path that is known to be well formed.
pub(crate) fn elements(path: &[u8]) -> impl Iterator<Item = Element<'_>> {
    Fields(path).repeated(ELEMENT).filter_map(|element| Element::parse(element.ok()?).ok())
}

/// What it means that a key has a partition.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tie {
    /// It was read or created there, and cannot be used or stored elsewhere. In all else it is a
    /// relative key.
    Guard,
    /// A key string named it. That is a guard too, but the key's text keeps it.
    Text,
    /// It is a reference to there, which can be stored anywhere and followed.
    Absolute,
}

/// A complete key, whose path has one element or more.
#[derive(Clone)]
pub(crate) struct RawKey {
    path: Path,
    /// `None` for a key that is relative to whichever handle uses it.
    home: Option<Arc<Partition>>,
    /// It says nothing without a `home`. The two are apart, which keeps a key a word shorter.
    tie: Tie,
    /// Whether its names and IDs must stay out of `Debug` and errors.
    pub secret: bool,
}

impl RawKey {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn new(parent: Option<&Self>, element: Element<'_>) -> Self {
        Self {
            path: element.below(parent.map_or(&[], Self::path)),
            home: parent.and_then(|parent| parent.home.clone()),
            tie: parent.map_or(Tie::Guard, |parent| parent.tie),
            secret: parent.is_some_and(|parent| parent.secret),
        }
    }

    /// Reads a `Key` message. It is relative if it is in `handle`, and absolute otherwise.
    pub fn decode(key: &[u8], handle: &Partition, secret: bool) -> Result<Self, Malformed> {
        let (partition, path) = split(key)?;
        let home = handle.elsewhere(partition)?;
        Ok(Self { path: Path::from(&*path), home, tie: Tie::Absolute, secret })
    }

    pub fn home(&self) -> Option<(&Partition, Tie)> {
        Some((self.home.as_deref()?, self.tie))
    }

    /// The partition that is a part of its text, if one is.
    pub fn points_to(&self) -> Option<&Partition> {
        self.home.as_deref().filter(|_| self.tie != Tie::Guard)
    }

    /// The partition that is a part of its identity, if one is.
    pub fn absolute_home(&self) -> Option<&Partition> {
        self.home.as_deref().filter(|_| self.tie == Tie::Absolute)
    }

    /// Where a call on `handle` finds it. Only an absolute key leads to another namespace.
    #[inline]
    pub fn partition_for<'a>(&'a self, handle: &'a Partition) -> &'a Partition {
        self.absolute_home().filter(|home| home.namespace != handle.namespace).unwrap_or(handle)
    }

    /// Whether its path goes on from that of `ancestor`.
    pub fn is_below(&self, ancestor: &Self) -> bool {
        self.path.len() > ancestor.path.len() && self.path.starts_with(&ancestor.path)
    }

    #[inline]
    pub fn tie_to(&mut self, partition: Arc<Partition>, tie: Tie) {
        self.home = Some(partition);
        self.tie = tie;
    }

    /// Makes a relative key remember that it was read or created in `partition`.
    #[inline]
    pub fn guard(&mut self, partition: &Arc<Partition>) {
        if self.home.is_none() {
            self.tie_to(partition.clone(), Tie::Guard);
        }
    }

    /// The `path` fields of its `Key` message.
    #[inline]
    pub fn path(&self) -> &[u8] {
        &self.path
    }

    pub fn elements(&self) -> impl Iterator<Item = Element<'_>> {
        elements(&self.path)
    }

    pub fn last(&self) -> Element<'_> {
        let last = Fields(&self.path).repeated(ELEMENT).flatten().last();
        last.and_then(|bytes| Element::parse(bytes).ok())
            .unwrap_or(Element { kind: "", id: Id::Number(0) })
    }

    pub fn parent(&self) -> Option<Self> {
        let above = self.path.len().checked_sub(bytes_len(ELEMENT, self.last().len()))?;
        let path = self.path.get(..above).filter(|path| !path.is_empty())?;
        Some(Self { path: path.into(), home: self.home.clone(), ..*self })
    }

    /// The size of the `Key` message that [`put_in`](Self::put_in) writes.
    #[inline]
    pub fn len_in(&self, partition: &Partition) -> usize {
        bytes_len(PARTITION, partition.encoded().len()) + self.path.len()
    }

    /// Appends the `Key` message for this path in `partition`.
    #[inline]
    pub fn put_in(&self, partition: &Partition, out: &mut Vec<u8>) {
        out.put_bytes(PARTITION, partition.encoded());
        out.extend_from_slice(&self.path);
    }

    /// Whether `key` is, byte for byte, the message that [`put_in`](Self::put_in) writes.
    #[inline]
    pub fn is_encoded_as(&self, key: &[u8], partition: &Partition) -> bool {
        let mut fields = Fields(key);
        matches!(fields.next(), Some(Ok((PARTITION, Payload::Bytes(it)))) if it == partition.encoded())
            && *fields.0 == *self.path
    }

    /// The same path, relative to the handle. For a key that has passed `require_usable`.
    #[inline]
    pub fn local(&self) -> Self {
        Self { path: self.path.clone(), home: None, ..*self }
    }

    /// The `Key` message for a reference, which may point away from `handle`.
    pub fn encode(&self, handle: &Partition) -> Vec<u8> {
        let home = self.home.as_ref().map(|home| home.seen_from(handle));
        let partition = home.as_ref().unwrap_or(handle);
        let mut out = Vec::with_capacity(self.len_in(partition));
        self.put_in(partition, &mut out);
        out
    }

    /// Refuses a key that `handle` cannot address.
    #[inline]
    pub fn require_usable(&self, handle: &Partition) -> Result<()> {
        if let Some(home) = self.home.as_deref().filter(|home| !handle.is_same(home)) {
            return Err(self.wrong_partition(home, handle));
        }
        // No path this short can break a limit.
        if self.path.len() < 7 * MAX_ELEMENTS { Ok(()) } else { self.require_small(handle) }
    }

    #[cold]
    fn wrong_partition(&self, home: &Partition, handle: &Partition) -> Error {
        let remedy = match self.tie {
            Tie::Guard => ": to mean the entity with that path here, use `relative()`",
            Tie::Text => "",
            Tie::Absolute => ": to go there, use `follow`",
        };
        let key = self.local();
        let message =
            format!("the key {key:?} belongs to {home}, but this handle is for {handle}{remedy}");
        Error::new(ErrorKind::WrongPartition, message)
    }

    fn require_small(&self, handle: &Partition) -> Result<()> {
        let size = storage_size(&handle.namespace, &self.path);
        let excess = match self.elements().count() {
            count if count > MAX_ELEMENTS => format!("{count} levels; the limit is {MAX_ELEMENTS}"),
            _ if size > MAX_SIZE => format!("{size} bytes; the limit is {MAX_SIZE}"),
            _ => return Ok(()),
        };
        let kind = self.last().kind;
        Err(Error::new(ErrorKind::InvalidKey, format!("a key of kind {kind:?} has {excess}")))
    }

    /// The hash of the path: over each element's kind, then `#` and its ID in decimal or `'` and
    /// its name.
    pub fn digest(&self) -> [u8; 32] {
        hash::digest(self.elements().flat_map(|Element { kind, id }| {
            let id = match id {
                Id::Number(number) => format!("#{number}"),
                Id::Name(name) => ["'", name].concat(),
            };
            [kind.to_owned(), id]
        }))
    }
}

/// A key's size by the service's formula.
pub(crate) fn storage_size(namespace: &str, path: &[u8]) -> usize {
    let element = |Element { kind, id }| match id {
        Id::Number(_) => kind.len() + 1 + 8,
        Id::Name(name) => kind.len() + 1 + name.len() + 1,
    };
    let namespace = if namespace.is_empty() { 0 } else { namespace.len() + 1 };
    16 + namespace + elements(path).map(element).sum::<usize>()
}

impl PartialEq for RawKey {
    fn eq(&self, other: &Self) -> bool {
        self.path() == other.path() && self.absolute_home() == other.absolute_home()
    }
}

impl Eq for RawKey {}

impl Hash for RawKey {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.path.hash(state);
    }
}

impl Ord for RawKey {
    fn cmp(&self, other: &Self) -> Ordering {
        self.absolute_home()
            .cmp(&other.absolute_home())
            .then_with(|| self.elements().cmp(other.elements()))
    }
}

impl PartialOrd for RawKey {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Debug for RawKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (depth, Element { kind, id }) in self.elements().enumerate() {
            write!(f, "{}{}", if depth == 0 { "" } else { "/" }, kind.escape_debug())?;
            match id {
                _ if self.secret => f.write_str("(<secret>)")?,
                Id::Number(number) => write!(f, "({number})")?,
                Id::Name(name) => write!(f, "({name:?})")?,
            }
        }
        self.points_to().map_or(Ok(()), |home| write!(f, " in {home}"))
    }
}
