//! The rules for new names. They are `const`, so that macros and constructors share them.

use crate::error::{Error, ErrorKind, Result};

/// The service's limit on a kind, key name or property name, and on an indexed value.
pub(crate) const MAX_BYTES: usize = 1500;

/// The outcome of a check: what is wrong, and what to write instead.
pub type Check = Result<(), &'static str>;

/// Checks the name of a new kind.
pub const fn kind(kind: &str) -> Check {
    if contains(kind, b'/') {
        Err(
            "a kind cannot contain `/`: use `_`, or the `legacy` form for a kind that exists already",
        )
    } else {
        legacy_kind(kind)
    }
}

/// Checks the name of a kind that exists already.
pub const fn legacy_kind(kind: &str) -> Check {
    match kind.as_bytes() {
        [] => Err("a kind cannot be empty: give it a name, such as \"Task\""),
        [b'_', b'_', ..] if !is_statistics_kind(kind) => {
            Err("kinds that start with `__` are reserved: drop the underscores")
        }
        _ if kind.len() > MAX_BYTES => Err("a kind cannot be longer than 1,500 bytes: shorten it"),
        _ => Ok(()),
    }
}

/// Checks a new key name.
pub const fn key_name(name: &str) -> Check {
    if contains(name, b'/') {
        Err("a key name cannot contain `/`: use `Key::digest` for any text, or `Key::legacy_name` \
             for an entity that exists already")
    } else {
        legacy_key_name(name)
    }
}

/// Checks the name of a key that exists already.
pub const fn legacy_key_name(name: &str) -> Check {
    if name.is_empty() {
        Err("a key name cannot be empty: give one, or let `create` assign an ID")
    } else if name.len() > MAX_BYTES {
        Err("a key name cannot be longer than 1,500 bytes: use `Key::digest` for any text")
    } else if is_reserved(name) {
        Err("key names like `__this__` are reserved: use `Key::digest` for any text")
    } else {
        Ok(())
    }
}

/// Checks a new numeric ID.
pub const fn id(id: i64) -> Check {
    if id < 0 {
        Err("an ID cannot be negative: take one from `allocate_ids`, or use `Key::legacy_id` for \
             an entity that exists already")
    } else {
        legacy_id(id)
    }
}

/// Checks the ID of a key that exists already.
pub const fn legacy_id(id: i64) -> Check {
    if id == 0 { Err("an ID cannot be zero: let `create` assign one") } else { Ok(()) }
}

/// Checks a new property name.
pub const fn property(name: &str) -> Check {
    if contains(name, b'.') {
        Err(
            "a property name cannot contain `.`: use `_`, an embedded struct, or the `legacy` form \
             for a property that exists already",
        )
    } else if starts_with(name, "~shard~")
        || starts_with(name, "~scope~")
        || starts_with(name, "~expiry~")
    {
        Err("property names that start with `~shard~`, `~scope~` or `~expiry~` are this library's \
             own: drop the prefix")
    } else {
        legacy_property(name)
    }
}

/// Checks the name of a property that exists already.
pub const fn legacy_property(name: &str) -> Check {
    if name.is_empty() {
        Err("a property name cannot be empty: give it a name")
    } else if name.len() > MAX_BYTES {
        Err("a property name cannot be longer than 1,500 bytes: shorten it")
    } else if is_reserved(name) {
        Err("property names like `__this__` are reserved: drop the underscores")
    } else {
        Ok(())
    }
}

/// Checks a namespace. The empty one is the default.
pub const fn namespace(name: &str) -> Check {
    let mut rest = name.as_bytes();
    while let [byte, tail @ ..] = rest {
        if !(byte.is_ascii_alphanumeric() || matches!(byte, b'.' | b'_' | b'-')) {
            return Err("a namespace holds only ASCII letters, digits, `.`, `_` and `-`");
        }
        rest = tail;
    }
    if name.len() > 100 {
        Err("a namespace cannot be longer than 100 characters")
    } else if is_reserved(name) {
        Err("namespaces like `__this__` are reserved: drop the underscores")
    } else {
        Ok(())
    }
}

/// Checks the ID of a named database.
pub(crate) fn database(name: &str) -> Check {
    let legal = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    let fits = (4..=63).contains(&name.len())
        && name.bytes().all(legal)
        && name.starts_with(|first: char| first.is_ascii_lowercase())
        && !name.ends_with('-')
        && name.parse::<uuid::fmt::Hyphenated>().is_err();
    if fits {
        return Ok(());
    }
    Err("a database ID has 4 to 63 lowercase letters, digits and `-`, starts with a letter, does \
         not end in `-` and is not a UUID")
}

/// As much of a property's name as an error may show. A map's key can be of any length.
pub(crate) fn clipped(name: &[u8]) -> &[u8] {
    name.get(..MAX_BYTES).unwrap_or(name)
}

/// Turns a check into the error that a constructor returns. It never quotes the name, which may
/// be a secret.
pub(crate) fn require(check: Check) -> Result<()> {
    check.map_err(|rule| Error::new(ErrorKind::InvalidName, rule))
}

/// `__Stat_Kind__` and its family, which the service writes and anyone may read.
const fn is_statistics_kind(kind: &str) -> bool {
    starts_with(kind, "__Stat_") && is_reserved(kind)
}

const fn is_reserved(name: &str) -> bool {
    matches!(name.as_bytes(), [b'_', b'_', .., b'_', b'_'])
}

const fn contains(name: &str, wanted: u8) -> bool {
    let mut rest = name.as_bytes();
    while let [byte, tail @ ..] = rest {
        if *byte == wanted {
            return true;
        }
        rest = tail;
    }
    false
}

const fn starts_with(name: &str, prefix: &str) -> bool {
    let mut name = name.as_bytes();
    let mut prefix = prefix.as_bytes();
    while let [a, name_tail @ ..] = name
        && let [b, prefix_tail @ ..] = prefix
    {
        if *a != *b {
            return false;
        }
        name = name_tail;
        prefix = prefix_tail;
    }
    prefix.is_empty()
}
