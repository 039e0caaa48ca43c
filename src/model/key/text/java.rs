//! The URL-safe keys of Java's client: a `Key` in protobuf's text format, form-encoded.

use percent_encoding::percent_decode_str;

use crate::pb;
use crate::pb::key::path_element::IdType;

pub(super) fn parse(text: &str) -> Option<pb::Key> {
    // A web framework has undone the form encoding of a key that came in a query string.
    if text.contains('\n') {
        return parse_message(text);
    }
    parse_message(percent_decode_str(&text.replace('+', " ")).decode_utf8().ok()?.trim())
}

fn parse_message(text: &str) -> Option<pb::Key> {
    let mut partition = pb::PartitionId::default();
    let mut path = Vec::new();
    let mut lines = text.lines().map(str::trim);
    while let Some(block) = lines.next() {
        let mut element = pb::key::PathElement::default();
        loop {
            let line = lines.next()?;
            if line == "}" {
                break;
            }
            let (field, value) = line.split_once(": ")?;
            match (block, field) {
                ("partition_id {", "project_id") => partition.project_id = unquote(value)?,
                ("partition_id {", "database_id") => partition.database_id = unquote(value)?,
                ("partition_id {", "namespace_id") => partition.namespace_id = unquote(value)?,
                ("path {", "kind") => element.kind = unquote(value)?,
                ("path {", "id") => element.id_type = Some(IdType::Id(value.parse().ok()?)),
                ("path {", "name") => element.id_type = Some(IdType::Name(unquote(value)?)),
                _ => return None,
            }
        }
        if block != "partition_id {" {
            path.push(element);
        }
    }
    Some(pb::Key { partition_id: Some(partition), path })
}

/// A string in quotes, with C's escapes.
fn unquote(quoted: &str) -> Option<String> {
    let mut bytes = quoted.strip_prefix('"')?.strip_suffix('"')?.bytes();
    let mut text = Vec::new();
    while let Some(byte) = bytes.next() {
        text.push(match byte {
            b'"' => return None,
            b'\\' => match bytes.next()? {
                b'a' => 0x07,
                b'b' => 0x08,
                b'f' => 0x0c,
                b'n' => b'\n',
                b'r' => b'\r',
                b't' => b'\t',
                b'v' => 0x0b,
                literal @ (b'\\' | b'\'' | b'"') => literal,
                first @ b'0'..=b'3' => {
                    let digits = [first, bytes.next()?, bytes.next()?];
                    u8::from_str_radix(str::from_utf8(&digits).ok()?, 8).ok()?
                }
                _ => return None,
            },
            plain => plain,
        });
    }
    String::from_utf8(text).ok()
}
