//! Values that are stored as zlib blobs, as NDB's `compressed=True` stores them.

use std::borrow::Cow;
use std::io::Read;
use std::ops::{Deref, DerefMut};

use flate2::Compression;
use flate2::bufread::ZlibEncoder;

use crate::model::codec::json::JsonType;
use crate::model::codec::read::MAX_INFLATED;
use crate::model::{Form, Property, ValueError, ValueReader, ValueWriter};
use crate::wire::raw::{Data, meaning};

/// How a zlib stream starts at the default level. No UTF-8 text does.
const ZLIB_START: &[u8] = b"\x78\x9c";

/// Bytes, a string or `Json` that is stored compressed, as NDB does it.
///
/// It also reads values that were stored uncompressed, so a field can be given this type at any
/// time. The compressed values of one entity may hold 32 MiB in all.
///
/// ```
/// use typed_datastore::{Compressed, Entity};
///
/// #[derive(Entity)]
/// struct Article {
///     body: Compressed<String>,
/// }
///
/// let article = Article { body: Compressed("la ".repeat(1_000_000)) };
/// assert_eq!(article.body.len(), 3_000_000);
/// ```
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(transparent))]
pub struct Compressed<T>(pub T);

/// What [`Compressed`] can hold.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be compressed",
    note = "`Compressed` holds a `Vec<u8>`, a `String` or a `Json<_>`"
)]
pub trait Compressible: Sized {
    /// Whether it is text, so that a blob that starts as zlib does can only be a compressed one.
    #[doc(hidden)]
    const IS_TEXT: bool = true;

    #[doc(hidden)]
    const JSON: Option<JsonType> = None;

    #[doc(hidden)]
    fn to_bytes(&self, _: &ValueWriter<'_>) -> Result<Cow<'_, [u8]>, ValueError>;

    #[doc(hidden)]
    fn from_bytes(bytes: Cow<'_, [u8]>, _: ValueReader<'_>) -> Result<Self, ValueError>;
}

impl Compressible for Vec<u8> {
    const IS_TEXT: bool = false;

    fn to_bytes(&self, _: &ValueWriter<'_>) -> Result<Cow<'_, [u8]>, ValueError> {
        Ok(self.into())
    }

    fn from_bytes(bytes: Cow<'_, [u8]>, _: ValueReader<'_>) -> Result<Self, ValueError> {
        Ok(bytes.into_owned())
    }
}

impl Compressible for String {
    fn to_bytes(&self, _: &ValueWriter<'_>) -> Result<Cow<'_, [u8]>, ValueError> {
        Ok(self.as_bytes().into())
    }

    fn from_bytes(bytes: Cow<'_, [u8]>, _: ValueReader<'_>) -> Result<Self, ValueError> {
        Self::from_utf8(bytes.into_owned()).map_err(ValueError::custom)
    }
}

impl<T: Compressible> Property for Compressed<T> {
    const FORM: Form = Form::OPAQUE;

    fn write(&self, out: ValueWriter<'_>) -> Result<(), ValueError> {
        let plain = self.0.to_bytes(&out)?;
        if out.note_inflated(plain.len()) > MAX_INFLATED {
            return Err(ValueError::custom(
                "an entity's compressed values cannot hold over 32 MiB",
            ));
        }
        out.with_meaning(meaning::ZLIB).blob(&deflate(&plain)?, T::JSON)
    }

    fn read(value: ValueReader<'_>) -> Result<Self, ValueError> {
        // Node drops the meaning. But plain bytes may be a zlib file of the user's own.
        let needs_no_mark = T::IS_TEXT || value.may_have_lost_meaning();
        let bytes = match value.raw.data {
            Data::Blob(blob) if needs_no_mark && blob.starts_with(ZLIB_START) => {
                value.inflate(blob)?.into()
            }
            _ => value.bytes("compressed bytes")?,
        };
        T::from_bytes(bytes, value).map(Self)
    }
}

pub(crate) fn deflate(plain: &[u8]) -> Result<Vec<u8>, ValueError> {
    let mut blob = Vec::new();
    ZlibEncoder::new(plain, Compression::default())
        .read_to_end(&mut blob)
        .map_err(ValueError::custom)?;
    Ok(blob)
}

impl<T> From<T> for Compressed<T> {
    fn from(value: T) -> Self {
        Self(value)
    }
}

impl<T> Deref for Compressed<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> DerefMut for Compressed<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}
