//! Keys as text: our own form, and the three that Google's clients write.

pub(crate) mod app_engine;
mod java;

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use percent_encoding::percent_decode_str;
use prost::Message;

use crate::error::{Error, ErrorKind, Result};
use crate::model::{Entity, Key, names};
use crate::pb;
use crate::pb::key::path_element::IdType;
use crate::wire::key::{Element, Id, MAX_ELEMENTS, RawKey, Tie};
use crate::wire::partition::Partition;

/// Room for the largest key in Java's form, which spends up to six characters on a byte.
const MAX_TEXT: usize = 48 << 10;
/// The longest ID of a project or a database.
const MAX_ID: usize = 100;

/// Text that is safe in a URL: `k`, then the key's protobuf message in unpadded base64url.
///
/// Like the key, it names no project or namespace unless it [points](Key::points_to) elsewhere.
/// It is not encrypted, so it gives away the names of a `secret_key` kind.
impl<T> fmt::Display for Key<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let message = match self.raw.points_to() {
            Some(home) => &self.raw.encode(home),
            None => self.raw.path(),
        };
        write!(f, "k{}", URL_SAFE_NO_PAD.encode(message))
    }
}

/// Reads what `Display` writes, and the URL-safe keys of App Engine, Go and Java. White space around
/// the text and percent-encoding are ignored.
///
/// The key's ancestors must be those that the model declares, unless it is `shared`. If the text
/// names a namespace, the key can be used and stored only there;
/// [`Datastore::parse_key`](crate::Datastore::parse_key) checks that at once.
impl<T: Entity> FromStr for Key<T> {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let key = Self::with_any_ancestors(text)?;
        if !is_path_of::<T>(&Vec::from_iter(key.raw.elements().map(|element| element.kind))) {
            return Err(invalid(format_args!("its ancestors are not those of a {:?}", T::KIND)));
        }
        Ok(key)
    }
}

impl<T: Entity> Key<T> {
    fn with_any_ancestors(text: &str) -> Result<Self> {
        if text.len() > MAX_TEXT {
            return Err(invalid("it is longer than any key's"));
        }
        let plain = as_written(text);
        let message = match plain.split_at_checked(1) {
            Some(("k", rest)) => from_base64(rest),
            Some(("a", _)) => from_base64(&plain).and_then(app_engine::Reference::into_key),
            Some(("C" | "E", _)) => from_base64(&plain).map(|mut key: pb::Key| {
                // Go leaves out the partition of a key in the default namespace.
                key.partition_id.get_or_insert_default();
                key
            }),
            Some(("p", _)) => java::parse(text.trim()),
            _ => return Err(invalid("it is in no known format")),
        };
        let raw = checked(message.ok_or_else(|| invalid("it is damaged"))?)?;
        Self::checked(raw).map_err(|_| invalid(format_args!("its kind is not {:?}", T::KIND)))
    }

    /// Reads a key string that is stored in an entity of `partition`, as a stored key is read.
    #[cfg(feature = "serde")]
    pub(crate) fn parse_stored(text: &str, partition: Option<&Arc<Partition>>) -> Result<Self> {
        let mut key = Self::with_any_ancestors(text)?;
        if let Some(partition) = partition {
            match key.raw.points_to().filter(|home| !partition.is_same(home)) {
                Some(home) => key.raw.tie_to(Arc::new(home.seen_from(partition)), Tie::Absolute),
                None => key.raw.tie_to(partition.clone(), Tie::Guard),
            }
        }
        Ok(key)
    }
}

/// Whether a path of these kinds, root first, is one that `T` declares.
#[doc(hidden)]
pub fn is_path_of<T: Entity>(kinds: &[&str]) -> bool {
    let schema = T::SCHEMA;
    match kinds {
        [] => false,
        _ if T::KIND.is_empty() => true,
        [.., kind] if *kind != T::KIND => false,
        _ if schema.shared => true,
        [_] => schema.is_root,
        [above @ .., _] => schema.parents.iter().any(|is_path_of_parent| is_path_of_parent(above)),
    }
}

/// Text in base64url as it was before a URL or a clipboard carried it.
pub(crate) fn as_written(text: &str) -> Cow<'_, str> {
    match percent_decode_str(text).decode_utf8_lossy() {
        Cow::Borrowed(text) => text.trim().into(),
        Cow::Owned(text) => text.trim().to_owned().into(),
    }
}

/// It never quotes the text, which may be a secret, or come from an untrusted user.
fn invalid(reason: impl fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidKey, format!("invalid key string: {reason}"))
}

fn from_base64<M: Message + Default>(text: &str) -> Option<M> {
    M::decode(&*URL_SAFE_NO_PAD.decode(text.trim_end_matches('=')).ok()?).ok()
}

/// A key string addresses an entity that exists, so the rules for old names apply.
fn checked(message: pb::Key) -> Result<RawKey> {
    let too_large = || invalid("a key has at most 100 levels and 6 KiB");
    if message.path.len() > MAX_ELEMENTS {
        return Err(too_large());
    }
    let mut key = None;
    for element in &message.path {
        let (id, rule) = match &element.id_type {
            Some(IdType::Id(id)) => (Id::Number(*id), names::legacy_id(*id)),
            Some(IdType::Name(name)) => (Id::Name(name), names::legacy_key_name(name)),
            None => return Err(invalid("it lacks a name or an ID")),
        };
        names::legacy_kind(&element.kind).and(rule).map_err(invalid)?;
        key = Some(RawKey::new(key.as_ref(), Element { kind: &element.kind, id }));
    }
    let mut key = key.ok_or_else(|| invalid("it has no path"))?;
    let home = message
        .partition_id
        .map(|it| Arc::new(Partition::new(&it.project_id, &it.database_id, &it.namespace_id)));
    let partition = home.clone().unwrap_or_default();
    names::namespace(&partition.namespace).map_err(invalid)?;
    if partition.project.len().max(partition.database.len()) > MAX_ID {
        return Err(invalid("its project or database is longer than any"));
    }
    key.require_usable(&partition).map_err(|_| too_large())?;
    if let Some(home) = home {
        key.tie_to(home, Tie::Text);
    }
    Ok(key)
}
