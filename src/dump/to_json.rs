//! From an entity's protobuf bytes straight to the service's JSON form.

use std::fmt::{Display, Write};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use prost::Message;

use crate::model::codec::read::{MAX_DEPTH, ReadContext, too_deep};
use crate::model::{GeoPoint, Property, ValueError};
use crate::pb;
use crate::pb::key::path_element::IdType;
use crate::wire::protobuf::Malformed;
use crate::wire::raw::{self, Data, Raw};
use crate::wire::time::Micros;

/// Properties are sorted, so that equal entities give equal lines.
pub(super) fn entity(
    out: &mut String,
    own_key: Option<&[u8]>,
    message: &[u8],
    depth: u8,
) -> Result<(), ValueError> {
    out.push('{');
    if let Some(own_key) = own_key {
        out.push_str(r#""key":"#);
        key(out, own_key)?;
        out.push(',');
    }
    let mut properties = raw::properties(message).collect::<Result<Vec<_>, _>>()?;
    properties.sort_unstable_by_key(|(name, _)| *name);
    out.push_str(r#""properties":{"#);
    for (name, property) in properties {
        comma(out);
        string(out, text(name)?);
        out.push(':');
        value(out, Raw::parse(property)?, depth).map_err(|error| error.in_property(name))?;
    }
    out.push_str("}}");
    Ok(())
}

fn value(out: &mut String, raw: Raw<'_>, depth: u8) -> Result<(), ValueError> {
    match raw.data {
        Data::Array(_) | Data::Entity(_) if depth == MAX_DEPTH => return Err(too_deep()),
        Data::Null => out.push_str(r#"{"nullValue":null"#),
        Data::Bool(it) => show(out, format_args!(r#"{{"booleanValue":{it}"#)),
        Data::Integer(it) => show(out, format_args!(r#"{{"integerValue":"{it}""#)),
        Data::Double(bits) => {
            out.push_str(r#"{"doubleValue":"#);
            double(out, f64::from_bits(bits));
        }
        Data::Time(time) => {
            let time = Micros::decode(time)?.storable()?.to_pb();
            show(out, format_args!(r#"{{"timestampValue":"{time}""#));
        }
        Data::Key(it) => {
            out.push_str(r#"{"keyValue":"#);
            key(out, it)?;
        }
        Data::Text(it) => {
            out.push_str(r#"{"stringValue":"#);
            string(out, text(it)?);
        }
        Data::Blob(it) => {
            out.push_str(r#"{"blobValue":""#);
            STANDARD.encode_string(it, out);
            out.push('"');
        }
        Data::Geo(_) => {
            let point = GeoPoint::read(ReadContext::detached().value(raw))?;
            out.push_str(r#"{"geoPointValue":{"latitude":"#);
            double(out, point.latitude);
            out.push_str(r#","longitude":"#);
            double(out, point.longitude);
            out.push('}');
        }
        Data::Entity(it) => {
            out.push_str(r#"{"entityValue":"#);
            entity(out, raw::key_of(it)?, it, depth + 1)?;
        }
        Data::Array(it) => {
            out.push_str(r#"{"arrayValue":{"values":["#);
            for element in raw::elements(it) {
                comma(out);
                value(out, element?, depth + 1)?;
            }
            out.push_str("]}");
        }
        Data::Unknown => return Err(ValueError::custom("this release does not know its type")),
    }
    if raw.flags.meaning != 0 {
        show(out, format_args!(r#","meaning":{}"#, raw.flags.meaning));
    }
    out.push_str(if raw.flags.excluded { r#","excludeFromIndexes":true}"# } else { "}" });
    Ok(())
}

fn key(out: &mut String, message: &[u8]) -> Result<(), Malformed> {
    let key = pb::Key::decode(message).map_err(|_| Malformed)?;
    out.push('{');
    if let Some(it) = &key.partition_id {
        out.push_str(r#""partitionId":{"#);
        member(out, "projectId", &it.project_id);
        member(out, "databaseId", &it.database_id);
        member(out, "namespaceId", &it.namespace_id);
        out.push_str("},");
    }
    out.push_str(r#""path":["#);
    for element in &key.path {
        comma(out);
        out.push('{');
        member(out, "kind", &element.kind);
        match &element.id_type {
            Some(IdType::Id(id)) => member(out, "id", &id.to_string()),
            Some(IdType::Name(name)) => member(out, "name", name),
            None => {}
        }
        out.push('}');
    }
    out.push_str("]}");
    Ok(())
}

/// An empty one is left out, as the service does.
fn member(out: &mut String, name: &str, text: &str) {
    if !text.is_empty() {
        comma(out);
        out.extend(["\"", name, "\":"]);
        string(out, text);
    }
}

fn comma(out: &mut String) {
    if !out.ends_with(['{', '[']) {
        out.push(',');
    }
}

fn double(out: &mut String, number: f64) {
    match number {
        f64::INFINITY => out.push_str(r#""Infinity""#),
        f64::NEG_INFINITY => out.push_str(r#""-Infinity""#),
        _ if number.is_nan() => out.push_str(r#""NaN""#),
        _ => show(out, format_args!("{number:?}")),
    }
}

/// Beyond what JSON asks for, it escapes all that a terminal would act on, or that splits a line.
fn string(out: &mut String, text: &str) {
    let is_special = |it: char| {
        it.is_control()
            || matches!(it, '"' | '\\' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    out.push('"');
    let mut copied = 0;
    for (at, special) in text.char_indices().filter(|(_, it)| is_special(*it)) {
        out.push_str(&text[copied..at]);
        match special {
            '"' | '\\' => out.extend(['\\', special]),
            '\n' => out.push_str("\\n"),
            _ => show(out, format_args!("\\u{:04x}", u32::from(special))),
        }
        copied = at + special.len_utf8();
    }
    out.extend([&text[copied..], "\""]);
}

fn text(bytes: &[u8]) -> Result<&str, ValueError> {
    str::from_utf8(bytes).map_err(|_| ValueError::custom("its text is not UTF-8"))
}

fn show(out: &mut String, value: impl Display) {
    // A `String` takes every write.
    let _ = write!(out, "{value}");
}
