//! The name or number that tells an entity from its siblings.

use std::fmt;

use crate::error::Result;
use crate::model::names;
use crate::wire::hash;
use crate::wire::key::Id;

/// The last part of a key: a checked name or numeric ID.
///
/// Root keys have shortcuts such as [`Key::from_name`](super::Key::from_name); a child's key is
/// built from one of these with [`Key::child`](super::Key::child).
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct KeyId(Repr);

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Repr {
    Number(i64),
    Name(String),
}

impl KeyId {
    /// A name. It fails if that is empty, longer than 1,500 bytes, reserved (`__x__`) or holds a `/`.
    pub fn from_name(name: impl Into<String>) -> Result<Self> {
        let name = name.into();
        names::require(names::key_name(&name)).map(|()| Self(Repr::Name(name)))
    }

    /// A numeric ID, which should come from the service. It fails if that is zero or negative.
    pub fn from_id(id: i64) -> Result<Self> {
        names::require(names::id(id)).map(|()| Self(Repr::Number(id)))
    }

    /// A random name: a version 4 UUID.
    pub fn random() -> Self {
        Self(Repr::Name(uuid::Uuid::new_v4().to_string()))
    }

    /// A name that scatters values such as "Customer1" and "Customer2" over the key space: the
    /// first 8 hex digits of the name's SHA-256, a `-`, and the name.
    ///
    /// It fails as [`from_name`](Self::from_name) does, for `name` or for the result.
    pub fn hashed(name: &str) -> Result<Self> {
        names::require(names::key_name(name))?;
        let mut prefix = hash::hex_sha256(name);
        prefix.truncate(8);
        Self::from_name(format!("{prefix}-{name}"))
    }

    /// A name for any text, such as an e-mail address or a URL: its SHA-256 in hex.
    pub fn digest(text: &str) -> Self {
        Self(Repr::Name(hash::hex_sha256(text)))
    }

    /// The name of an entity that exists already, which may hold a `/`.
    ///
    /// It fails with [`InvalidName`](crate::ErrorKind::InvalidName) if that is empty, longer than
    /// 1,500 bytes or reserved.
    pub fn legacy_name(name: impl Into<String>) -> Result<Self> {
        let name = name.into();
        names::require(names::legacy_key_name(&name)).map(|()| Self(Repr::Name(name)))
    }

    /// The ID of an entity that exists already, which may be negative.
    ///
    /// It fails with [`InvalidName`](crate::ErrorKind::InvalidName) if that is zero.
    pub fn legacy_id(id: i64) -> Result<Self> {
        names::require(names::legacy_id(id)).map(|()| Self(Repr::Number(id)))
    }

    pub(crate) fn borrowed(&self) -> Id<'_> {
        match &self.0 {
            Repr::Number(number) => Id::Number(*number),
            Repr::Name(name) => Id::Name(name),
        }
    }

    /// For an ID that was checked at compile time, or that the service sent.
    pub(crate) fn trusted(id: Id<'_>) -> Self {
        Self(match id {
            Id::Number(number) => Repr::Number(number),
            Id::Name(name) => Repr::Name(name.to_owned()),
        })
    }
}

/// The bare name, or the ID in decimal.
impl fmt::Display for KeyId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Repr::Number(number) => number.fmt(f),
            Repr::Name(name) => name.fmt(f),
        }
    }
}

/// Shows no value, since an ID does not know whether its kind's keys are secret.
impl fmt::Debug for KeyId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("KeyId").finish_non_exhaustive()
    }
}
