//! serde for the library's types. Numbers of 64 bits are strings, since JavaScript would round them.

use serde::ser::Error as _;
use serde::{Serialize, Serializer};

use super::id_check::IdCheck;
use crate::model::{Key, KeyId, Stored, Version};

/// Implements serde's traits through `Display` and `FromStr`.
macro_rules! as_text {
    ($ty:ty) => {
        /// As the string that `Display` writes.
        impl serde::Serialize for $ty {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        /// From a string that `FromStr` reads.
        impl<'de> serde::Deserialize<'de> for $ty {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                <String as serde::Deserialize>::deserialize(deserializer)?
                    .parse()
                    .map_err(serde::de::Error::custom)
            }
        }
    };
}

pub(crate) use as_text;

as_text!(Version);

/// As a string. There is no way back, since `"7"` may be a name or an ID: send a [`Key`] for that.
impl Serialize for KeyId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// As `T`'s own fields after `"id"`, which holds its [`Key`] as any reference to it does.
///
/// Undeclared properties stay out, and so does the `"id"` of a `secret_key` kind. It fails if `T` has an `id` of its own.
impl<T: Serialize> Serialize for Stored<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        #[serde(bound = "T: Serialize")]
        struct WithId<'a, T> {
            #[serde(skip_serializing_if = "Option::is_none")]
            id: Option<&'a Key<T>>,
            #[serde(flatten)]
            value: &'a T,
        }

        self.value.serialize(IdCheck).map_err(S::Error::custom)?;
        let id = (!self.key.raw.secret).then_some(&self.key);
        WithId { id, value: &self.value }.serialize(serializer)
    }
}
