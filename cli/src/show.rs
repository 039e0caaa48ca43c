//! Values as people read them.

use std::time::SystemTime;

use prost_types::Timestamp;
use typed_datastore::Value;
use typed_datastore::dump::{RawData, RawValue};

use crate::key_path;
use crate::survey::blob::{Blob, Content, Format, Mark, Packing};

const SHOWN_BYTES: usize = 32;

pub fn time(time: SystemTime) -> String {
    Timestamp::from(time).to_string()
}

pub fn parse_time(text: &str) -> Result<SystemTime, &'static str> {
    let time = text.parse::<Timestamp>().ok().and_then(|time| time.try_into().ok());
    time.ok_or("a time is written as 2024-05-31T17:30:00Z")
}

/// A value on one line. What is packed in a byte string is unpacked.
pub fn value(raw: &RawValue, mark: Mark) -> String {
    let mark = mark.or_that_of(raw);
    match &raw.data {
        RawData::Single(Value::Bytes(stored)) => match Blob::unpack(raw, stored, mark) {
            (Blob { packing: Packing::Plain, format: Format::Text | Format::JsonScalar }, _) => {
                format!("b{}", quoted(&String::from_utf8_lossy(stored)))
            }
            (Blob { format: Format::JsonScalar, .. }, Content::Json(json)) => {
                quoted(&json.to_string())
            }
            (_, Content::Json(json)) => json.to_string(),
            (_, Content::Text(text)) => quoted(&text),
            (_, Content::Entity(properties)) => entity(properties.iter()),
            (_, Content::Bytes(bytes)) => hex(&bytes),
        },
        RawData::Single(single) => match single {
            Value::Null => "null".to_owned(),
            Value::Bool(it) => it.to_string(),
            Value::Integer(it) => it.to_string(),
            Value::Double(it) => format!("{it:?}"),
            Value::Timestamp(it) => time(*it),
            Value::String(it) => quoted(it),
            Value::GeoPoint(it) => format!("({:?}, {:?})", it.latitude, it.longitude),
            Value::Key(key) => match key.points_to() {
                Some((project, database, namespace)) => format!(
                    "{} in project {project:?}, database {database:?}, namespace {namespace:?}",
                    key_path::show(key)
                ),
                None => key_path::show(key),
            },
            other => format!("{other:?}"),
        },
        RawData::List(elements) => {
            format!("[{}]", Vec::from_iter(elements.iter().map(|it| value(it, mark))).join(", "))
        }
        RawData::Entity(properties) => entity(properties.iter()),
    }
}

fn entity<'a>(properties: impl Iterator<Item = (&'a String, &'a RawValue)>) -> String {
    let properties = properties.map(|(name, it)| format!("{name}: {}", value(it, Mark::None)));
    format!("{{{}}}", Vec::from_iter(properties).join(", "))
}

/// Unlike `{:?}`, it leaves the combining marks of other scripts alone.
fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""))
}

fn hex(bytes: &[u8]) -> String {
    let start: String = bytes.iter().take(SHOWN_BYTES).map(|byte| format!("{byte:02x}")).collect();
    let more = if bytes.len() > SHOWN_BYTES { "..." } else { "" };
    format!("0x{start}{more} ({})", size(bytes.len()))
}

pub fn clipped(text: String, most: usize) -> String {
    if text.chars().nth(most).is_none() {
        return text;
    }
    text.chars().take(most.saturating_sub(3)).chain("...".chars()).collect()
}

pub fn size(bytes: usize) -> String {
    if bytes < 10 << 10 { format!("{bytes} B") } else { format!("{} KiB", bytes >> 10) }
}

/// It is 0% only for none, and 100% only for all.
pub fn share(part: u64, whole: u64) -> String {
    match (100.0 * part as f64 / whole.max(1) as f64).round() {
        0.0 if part > 0 => "<1%".to_owned(),
        100.0 if part < whole => ">99%".to_owned(),
        percent => format!("{percent}%"),
    }
}

pub fn entities(count: u64) -> String {
    format!("{count} {}", if count == 1 { "entity" } else { "entities" })
}

pub fn namespace(name: &str) -> String {
    if name.is_empty() { "the default namespace".into() } else { format!("the namespace {name:?}") }
}
