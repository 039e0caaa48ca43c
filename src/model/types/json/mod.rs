//! Any serde type as a field, and the library's types in a JSON response.

mod check;
mod impls;

use std::borrow::Cow;
use std::ops::{Deref, DerefMut};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use self::check::JsonCheck;
pub(crate) use self::impls::as_text;
use crate::model::{Compressible, Form, Property, ValueError, ValueReader, ValueWriter};
use crate::wire::raw::Data;

/// Any serde type, stored as a blob of JSON, as NDB's `JsonProperty` stores it.
///
/// It is one value. A save keeps the stored bytes unless the value was edited, and then replaces
/// them, so members that `T` does not declare are lost unless it has a `#[serde(flatten)]` map for
/// them. Object members are written in sorted order; for the same effect on a set, use a
/// `BTreeSet`. What JSON cannot hold, such as NaN, fails the write.
///
/// ```
/// use std::collections::HashMap;
/// use typed_datastore::{Entity, Json};
///
/// #[derive(Entity)]
/// struct Profile {
///     settings: Json<HashMap<String, (u8, bool)>>,
/// }
/// ```
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Json<T>(pub T);

impl<T: Serialize + DeserializeOwned> Compressible for Json<T> {
    fn to_bytes(&self) -> Result<Cow<'_, [u8]>, ValueError> {
        let written = || {
            self.0.serialize(JsonCheck::FiniteNumbers)?;
            let mut tree = serde_json::to_value(&self.0)?;
            tree.sort_all_objects();
            let json = in_ascii(tree.to_string());
            // JSON that cannot be parsed again, such as very deep nesting, would make the entity
            // unreadable.
            serde_json::from_str::<T>(&json).map(|_| json.into_bytes().into())
        };
        written().map_err(ValueError::custom)
    }

    fn from_bytes(bytes: Cow<'_, [u8]>) -> Result<Self, ValueError> {
        serde_json::from_slice(&bytes).map_err(ValueError::custom)
    }
}

/// Escapes every character outside ASCII, since NDB decodes the blob as ASCII. JSON has such
/// characters only inside strings, where escapes are allowed.
fn in_ascii(json: String) -> String {
    if json.is_ascii() {
        return json;
    }
    let mut ascii = String::with_capacity(json.len());
    for unit in json.encode_utf16() {
        match u8::try_from(unit) {
            Ok(byte) if byte.is_ascii() => ascii.push(byte.into()),
            _ => ascii.push_str(&format!("\\u{unit:04x}")),
        }
    }
    ascii
}

impl<T: Serialize + DeserializeOwned> Property for Json<T> {
    const FORM: Form = Vec::<u8>::FORM;

    fn write(&self, out: ValueWriter<'_>) -> Result<(), ValueError> {
        out.scalar(Data::Blob(&self.to_bytes()?))
    }

    fn read(value: ValueReader<'_>) -> Result<Self, ValueError> {
        Self::from_bytes(value.bytes("JSON")?)
    }
}

impl<T> From<T> for Json<T> {
    fn from(value: T) -> Self {
        Self(value)
    }
}

impl<T> Deref for Json<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> DerefMut for Json<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}
