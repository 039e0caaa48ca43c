//! Keys as text: our own form, and the three that Google's clients write.

pub(crate) mod app_engine;
mod java;

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use prost::Message;

use crate::error::{Error, ErrorKind, Result};
use crate::model::{Entity, Key, names};
use crate::pb;
use crate::pb::key::path_element::IdType;
use crate::wire::key::{Element, Id, MAX_ELEMENTS, RawKey};
use crate::wire::partition::Partition;

/// Room for the largest key in Java's form, which spends up to six characters on a byte.
const MAX_TEXT: usize = 48 << 10;

/// Text that is safe in a URL: `k`, then the key's protobuf message in unpadded base64url.
///
/// Like the key, it names no project or namespace unless it [points](Key::points_to) elsewhere.
/// It is not encrypted, so it gives away the names of a `secret_key` kind.
impl<T> fmt::Display for Key<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let message = match &self.raw.home {
            Some(home) => &self.raw.encode(home),
            None => self.raw.path(),
        };
        write!(f, "k{}", URL_SAFE_NO_PAD.encode(message))
    }
}

/// Reads what `Display` writes, and the URL-safe keys of App Engine, Go and Java.
///
/// Those three name a namespace, which the key keeps, so that a handle on another refuses it.
/// [`Datastore::parse_key`](crate::Datastore::parse_key) checks that at once, and returns a key
/// that equals one that you built.
impl<T: Entity> FromStr for Key<T> {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.len() > MAX_TEXT {
            return Err(invalid("it is longer than any key's"));
        }
        let message = match text.split_at_checked(1) {
            Some(("k", rest)) => from_base64(rest),
            Some(("a", _)) => from_base64(text).and_then(app_engine::Reference::into_key),
            Some(("C" | "E", _)) => from_base64(text).map(|mut key: pb::Key| {
                // Go leaves out the partition of a key in the default namespace.
                key.partition_id.get_or_insert_default();
                key
            }),
            Some(("p", _)) => java::parse(text),
            _ => return Err(invalid("it is in no known format")),
        };
        let raw = checked(message.ok_or_else(|| invalid("it is damaged"))?)?;
        Self::checked(raw).map_err(|_| invalid(format_args!("its kind is not {:?}", T::KIND)))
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
    key.require_usable(&partition).map_err(|_| too_large())?;
    key.home = home;
    Ok(key)
}
