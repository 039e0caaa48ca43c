//! Any serde type as a field, and the library's types in a JSON response.

mod canonical;
mod id_check;
mod impls;
mod keys;

use std::borrow::Cow;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub(crate) use self::impls::as_text;
use crate::model::codec::json::{JsonType, WrittenJson, in_ascii};
use crate::model::{Compressible, Form, Property, ValueError, ValueReader, ValueWriter};

/// Any serde type, stored as a blob of JSON, as NDB's `JsonProperty` stores it.
///
/// A save keeps the members that `T` does not declare, by the rules for structs. Where it refuses
/// an edit of a list, give the elements a `#[serde(flatten)]` map for them. The members of objects
/// and the elements of a `HashSet` are written in sorted order. What JSON cannot hold, such as NaN,
/// fails the write, and so does nesting more than 127 deep.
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
    const JSON: Option<JsonType> = Some(JsonType {
        name: std::any::type_name::<Self>,
        rewrite: |text| keys::in_entity(None, || write(&read::<T>(text)?)),
    });

    fn to_bytes(&self, out: &ValueWriter<'_>) -> Result<Cow<'_, [u8]>, ValueError> {
        keys::in_entity(out.destination().cloned().map(Arc::new), || {
            let WrittenJson { text, .. } = write(&self.0)?;
            // JSON that its type cannot read again would make the entity unreadable.
            read::<T>(&text)?;
            Ok(text.into())
        })
    }

    fn from_bytes(bytes: Cow<'_, [u8]>, source: ValueReader<'_>) -> Result<Self, ValueError> {
        keys::in_entity(source.partition().cloned(), || read(&bytes).map(Self))
    }
}

fn write(value: &impl Serialize) -> Result<WrittenJson, ValueError> {
    let (tree, collections) = canonical::to_value(value).map_err(ValueError::custom)?;
    Ok(WrittenJson { text: in_ascii(tree.to_string()).into_bytes(), collections })
}

fn read<T: DeserializeOwned>(text: &[u8]) -> Result<T, ValueError> {
    serde_json::from_slice(text).map_err(|error| {
        let message = error.to_string();
        // Most of serde's messages quote the value, at any length. These quote only the type.
        let is_safe = !error.is_data()
            || ["missing field `", "duplicate field `"].iter().any(|it| message.starts_with(it));
        ValueError::custom(if is_safe {
            format!("invalid JSON: {message}")
        } else {
            format!(
                "the JSON does not fit its type at line {} column {}",
                error.line(),
                error.column()
            )
        })
    })
}

impl<T: Serialize + DeserializeOwned> Property for Json<T> {
    const FORM: Form = Form::OPAQUE;

    fn write(&self, out: ValueWriter<'_>) -> Result<(), ValueError> {
        let text = self.to_bytes(&out)?;
        out.blob(&text, Self::JSON)
    }

    fn read(value: ValueReader<'_>) -> Result<Self, ValueError> {
        Self::from_bytes(value.bytes("JSON")?, value)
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
