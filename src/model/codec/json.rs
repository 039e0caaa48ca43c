//! What the codec and the merge know of a `Json<T>`.

use std::cell::RefCell;

use foldhash::HashMap;

use crate::model::ValueError;
use crate::wire::raw::Raw;

/// How many arrays and objects may lie within each other. serde_json reads no more.
pub(crate) const MAX_JSON_DEPTH: usize = 127;

/// Reads JSON as some type, and writes that value again.
pub(crate) type RewriteJson = fn(&[u8]) -> Result<WrittenJson, ValueError>;

#[doc(hidden)]
#[derive(Clone, Copy)]
pub struct JsonType {
    pub(crate) name: fn() -> &'static str,
    pub(crate) rewrite: RewriteJson,
}

pub(crate) struct WrittenJson {
    pub text: Vec<u8>,
    pub collections: Collections,
}

/// What a value's arrays come from.
#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(not(feature = "serde"), allow(dead_code))]
pub(crate) enum Collections {
    Lists,
    /// Some of them are sets that hold objects, which they put in an order of their own.
    SetsOfObjects,
}

/// The types of the `Json` values in an entity's encodings, by their tags.
#[derive(Default)]
pub(crate) struct JsonTypes(RefCell<HashMap<u64, RewriteJson>>);

impl JsonTypes {
    pub fn note(&self, tag: u64, rewrite: RewriteJson) {
        self.0.borrow_mut().insert(tag, rewrite);
    }

    pub fn of(&self, value: Raw<'_>) -> Option<RewriteJson> {
        self.0.borrow().get(&value.type_tag()?).copied()
    }
}

/// Escapes every character outside ASCII, since NDB decodes the blob as ASCII. JSON has such
/// characters only inside strings, where escapes are allowed.
pub(crate) fn in_ascii(json: String) -> String {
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
