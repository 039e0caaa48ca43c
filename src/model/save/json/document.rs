//! JSON whose strings and numbers keep their text, so that nothing is rounded on its way through.

use std::collections::BTreeMap;

use serde_json::value::RawValue;

use crate::model::ValueError;
use crate::model::codec::json::{MAX_JSON_DEPTH, in_ascii};

pub(super) type Members = BTreeMap<String, Document>;

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(in crate::model::save) enum Document {
    /// A scalar, or anything that is too deep or too odd to be a part of the model's.
    Text(String),
    Array(Vec<Document>),
    Object(Members),
}

impl Document {
    pub fn parse(text: &[u8]) -> Result<Self, ValueError> {
        let raw = serde_json::from_slice(text)
            .map_err(|_| ValueError::custom("it is not JSON in UTF-8"))?;
        Ok(Self::of(raw, MAX_JSON_DEPTH))
    }

    fn of(raw: &RawValue, depth: usize) -> Self {
        let text = raw.get();
        let inner = |raw| Self::of(raw, depth - 1);
        let parsed = match text.as_bytes() {
            [b'[', ..] if depth > 0 => serde_json::from_str::<Vec<&RawValue>>(text)
                .map(|elements| Self::Array(elements.into_iter().map(inner).collect()))
                .ok(),
            [b'{', ..] if depth > 0 => serde_json::from_str::<BTreeMap<String, &RawValue>>(text)
                .map(|members| {
                    Self::Object(
                        members.into_iter().map(|(name, raw)| (name, inner(raw))).collect(),
                    )
                })
                .ok(),
            _ => None,
        };
        parsed.unwrap_or_else(|| Self::Text(text.to_owned()))
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut text = String::new();
        self.write(&mut text);
        in_ascii(text).into_bytes()
    }

    fn write(&self, out: &mut String) {
        match self {
            Self::Text(text) => out.push_str(text),
            Self::Array(elements) => {
                out.push('[');
                for (at, element) in elements.iter().enumerate() {
                    out.push_str(if at == 0 { "" } else { "," });
                    element.write(out);
                }
                out.push(']');
            }
            Self::Object(members) => {
                out.push('{');
                for (at, (name, member)) in members.iter().enumerate() {
                    out.push_str(if at == 0 { "" } else { "," });
                    out.push_str(&serde_json::Value::from(name.as_str()).to_string());
                    out.push(':');
                    member.write(out);
                }
                out.push('}');
            }
        }
    }

    /// What tells this part of a document from the others, for as long as the document lives.
    pub fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    pub fn holds_object(&self) -> bool {
        match self {
            Self::Text(_) => false,
            Self::Array(elements) => elements.iter().any(Self::holds_object),
            Self::Object(_) => true,
        }
    }

    /// The same with every array sorted, to compare what a type writes in no fixed order.
    pub fn unordered(self) -> Self {
        match self {
            Self::Text(_) => self,
            Self::Array(elements) => {
                let mut elements = Vec::from_iter(elements.into_iter().map(Self::unordered));
                elements.sort_unstable();
                Self::Array(elements)
            }
            Self::Object(members) => {
                Self::Object(members.into_iter().map(|(name, it)| (name, it.unordered())).collect())
            }
        }
    }
}
