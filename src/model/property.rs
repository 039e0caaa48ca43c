//! The trait of everything that a field can hold.

use std::error::Error as StdError;
use std::fmt;

use super::{Form, ValueReader, ValueWriter, names};
use crate::error::{Error, ErrorKind};
use crate::wire::key::RawKey;
use crate::wire::protobuf::Malformed;

/// A type that a field of a model can have.
///
/// [`derive(Property)`](macro@crate::Property) covers structs, newtypes and enums. For anything
/// else, hand the work to the type that it is stored as:
///
/// ```
/// use std::net::Ipv4Addr;
/// use typed_datastore::{Form, Property, ValueError, ValueReader, ValueWriter};
///
/// struct Address(Ipv4Addr);
///
/// impl Property for Address {
///     const FORM: Form = String::FORM;
///
///     fn write(&self, out: ValueWriter<'_>) -> Result<(), ValueError> {
///         self.0.to_string().write(out)
///     }
///
///     fn read(value: ValueReader<'_>) -> Result<Self, ValueError> {
///         String::read(value)?.parse().map(Address).map_err(ValueError::custom)
///     }
/// }
/// ```
///
/// Equal values must be written alike, and a list of structs in the order in which it was read:
/// that is how a save tells what changed, and whose undeclared properties are whose.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be stored in a Datastore property",
    note = "for a type of your own, derive or implement `Property`",
    note = "for a type of another crate, give the field `#[datastore(with = module)]`",
    note = "to leave the field out, give it `#[datastore(skip)]`"
)]
pub trait Property: Sized {
    /// How the type is stored.
    const FORM: Form;

    /// Writes the value. An error fails the write with [`InvalidValue`](ErrorKind::InvalidValue).
    fn write(&self, out: ValueWriter<'_>) -> Result<(), ValueError>;

    /// Reads a value, or says why it does not fit.
    ///
    /// An error fails the read with [`Decode`](ErrorKind::Decode).
    fn read(value: ValueReader<'_>) -> Result<Self, ValueError>;

    /// What a missing property reads as. Without one, that is an error.
    fn missing() -> Option<Self> {
        None
    }

    /// Set for `u8` alone, whose `Vec` is a byte string and not an array.
    #[doc(hidden)]
    const BYTES: Option<ByteString<Self>> = None;
}

/// The two identity functions that let `Vec<T>` treat itself as bytes when `T` is `u8`.
#[doc(hidden)]
pub struct ByteString<T> {
    pub(crate) as_bytes: fn(&[T]) -> &[u8],
    pub(crate) from_bytes: fn(Vec<u8>) -> Vec<T>,
}

/// Why one value could not be read or written. The library adds the key and the property's path.
#[derive(Debug)]
pub struct ValueError(Box<PathAndReason>);

#[derive(Debug)]
struct PathAndReason {
    path: String,
    reason: Box<dyn StdError + Send + Sync>,
    /// Set if it is not the kind that a failed read or write usually has.
    kind: Option<ErrorKind>,
    floor: Option<Floor>,
}

/// Where a number that cannot be stored would lie among the stored integers: it is this one rounded
/// down, which may be past the range of `i64`.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Floor(pub i128);

impl ValueError {
    /// An error from a message, or from another error.
    pub fn custom(reason: impl Into<Box<dyn StdError + Send + Sync>>) -> Self {
        Self(Box::new(PathAndReason {
            path: String::new(),
            reason: reason.into(),
            kind: None,
            floor: None,
        }))
    }

    pub(crate) fn with_kind(mut self, kind: ErrorKind) -> Self {
        self.0.kind = Some(kind);
        self
    }

    #[cold]
    pub(crate) fn with_floor(mut self, floor: i128) -> Self {
        self.0.floor = Some(Floor(floor));
        self
    }

    pub(crate) fn floor(&self) -> Option<Floor> {
        self.0.floor
    }

    pub(crate) fn path(&self) -> &str {
        &self.0.path
    }

    pub(crate) fn reason(&self) -> impl fmt::Display {
        &self.0.reason
    }

    /// Puts a property's name in front of the path.
    #[cold]
    pub(crate) fn in_property(self, name: &[u8]) -> Self {
        self.below(&String::from_utf8_lossy(names::clipped(name)))
    }

    #[cold]
    pub(crate) fn in_element(self, position: usize) -> Self {
        self.below(&format!("[{position}]"))
    }

    fn below(mut self, step: &str) -> Self {
        let path = &mut self.0.path;
        let dot = if path.is_empty() || path.starts_with('[') { "" } else { "." };
        *path = format!("{step}{dot}{path}");
        self
    }

    #[cold]
    pub(crate) fn into_error(self, kind: ErrorKind, key: &RawKey) -> Error {
        self.into_keyless_error(kind).with_key(key)
    }

    #[cold]
    pub(crate) fn into_keyless_error(self, kind: ErrorKind) -> Error {
        let error = Error::new(self.0.kind.unwrap_or(kind), self.to_string());
        if self.0.path.is_empty() { error } else { error.with_property(self.0.path) }
    }
}

impl fmt::Display for ValueError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.path.as_str() {
            "" => self.0.reason.fmt(f),
            path => write!(f, "property {path:?}: {}", self.0.reason),
        }
    }
}

impl StdError for ValueError {}

impl From<Malformed> for ValueError {
    #[cold]
    fn from(_: Malformed) -> Self {
        Self::custom("the stored bytes are damaged")
    }
}
