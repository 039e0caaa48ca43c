//! Writes a renamed field under its old names too, so that older code goes on reading it.

use super::dotted;
use super::read::MAX_DEPTH;
use crate::wire::protobuf::Malformed;
use crate::wire::raw::{self, Raw, Slot};

/// Repeats the properties of the field `name`, which `out` has from `start` on, under each alias.
pub(crate) fn repeat<'a>(
    out: &mut Vec<u8>,
    start: usize,
    name: &[u8],
    aliases: impl Iterator<Item = &'a [u8]>,
) -> Result<(), Malformed> {
    let written = out[start..].to_vec();
    for alias in aliases {
        for property in raw::properties(&written) {
            let (property, value) = property?;
            if !is_of_field(property, name) {
                continue;
            }
            let old_name = [alias, &property[name.len()..]].concat();
            if raw::find(&written, &old_name)?.is_none() {
                Slot::Property(&old_name).copy(out, value);
            }
        }
    }
    Ok(())
}

fn is_of_field(property: &[u8], name: &[u8]) -> bool {
    property == name || dotted::member(property, name).is_some()
}

/// What `entity` has under `name`, dotted members included, in a form that is equal for equal values.
pub(crate) fn stored_under(entity: &[u8], name: &[u8]) -> Result<Vec<u8>, Malformed> {
    sorted(entity, |property| is_of_field(property, name).then(|| &property[name.len()..]))
}

pub(crate) fn is_same_entity(one: &[u8], other: &[u8]) -> Result<bool, Malformed> {
    Ok(sorted(one, Some)? == sorted(other, Some)?)
}

/// The properties that `name_of` gives a name, under that, and sorted at every depth.
fn sorted<'a>(
    entity: &'a [u8],
    name_of: impl Fn(&'a [u8]) -> Option<&'a [u8]>,
) -> Result<Vec<u8>, Malformed> {
    let mut properties = Vec::new();
    for property in raw::properties(entity) {
        let (name, value) = property?;
        properties.extend(name_of(name).map(|name| (name, value)));
    }
    properties.sort_unstable();
    let mut out = Vec::new();
    for (property, value) in properties {
        Slot::Property(property).copy_sorted(&mut out, Raw::parse(value)?, MAX_DEPTH)?;
    }
    Ok(out)
}
