//! Finds all that is wrong with an entity that does not decode.
//!
//! Decoding stops at the first bad field. So that is replaced with a blank value of its type, and
//! the entity is read again.

use std::sync::Arc;

use super::audit::Flaws;
use crate::error::{Error, ErrorKind};
use crate::model::codec::read::{MAX_DEPTH, ReadContext};
use crate::model::companion::CompanionKind;
use crate::model::entity::FieldInfo;
use crate::model::form::Base;
use crate::model::stored::Revision;
use crate::model::{Entity, Key, Stored, ValueError};
use crate::wire::partition::Partition;
use crate::wire::raw::{self, Data, Flags, Slot};
use crate::wire::time::Micros;

/// Why one property does not decode.
pub(crate) struct DecodeFailure {
    /// Its path, without positions in lists.
    pub property: String,
    pub reason: String,
    pub error: Error,
}

impl DecodeFailure {
    pub fn new<T>(error: ValueError, key: &Key<T>) -> Self {
        let steps = error.path().split('[').map(|it| it.split_once(']').map_or(it, |it| it.1));
        let property = steps.collect();
        let reason = error.reason().to_string();
        Self { property, reason, error: error.into_error(ErrorKind::Decode, &key.raw) }
    }
}

/// The fields of `entity` that do not decode, and the flaws of the others.
pub(crate) fn inspect<T: Entity>(
    key: &Key<T>,
    entity: &[u8],
    partition: &Arc<Partition>,
    now: Micros,
) -> (Vec<DecodeFailure>, Flaws) {
    let failure = |entity: &[u8]| T::read_fields(ReadContext::new(partition).entity(entity)).err();
    let mut entity = entity.to_vec();
    let mut failures = Vec::new();
    let mut replaced = Vec::<&FieldInfo>::new();
    while let Some(error) = failure(&entity) {
        let field = T::FIELDS.iter().find(|field| is_within(error.path(), field));
        failures.push(DecodeFailure::new(error, key));
        let Some(field) = field.filter(|it| replaced.iter().all(|done| done.name != it.name))
        else {
            return (failures, Flaws::new());
        };
        // The form does not tell these types apart.
        let others = [Data::Bool(false), Data::Geo(&[])];
        let mut blanked = others.into_iter().map(|other| with_blank(&entity, field, other));
        let decodes =
            |it: &Vec<u8>| failure(it).is_none_or(|error| !is_within(error.path(), field));
        let Some(blanked) = blanked.find(decodes) else { return (failures, Flaws::new()) };
        entity = blanked;
        replaced.push(field);
    }
    let stored = Stored::decode_kept(key.clone(), entity.into(), Revision::default(), partition);
    let mut flaws = match stored.map(|stored| stored.flaws(now)) {
        Ok(Ok(flaws)) => flaws,
        Ok(Err(error)) if failures.is_empty() => {
            return (vec![DecodeFailure::new(error, key)], Flaws::new());
        }
        _ => Flaws::new(),
    };
    // What a blank value lacks says nothing of the stored one.
    let is_replaced = |path: &str| replaced.iter().any(|field| is_within(path, field));
    let companions = T::SCHEMA.companions.iter().filter(|it| {
        is_replaced(it.field)
            || matches!(it.kind, CompanionKind::Scope(scope) if is_replaced(scope))
    });
    let companions = Vec::from_iter(companions.map(|it| it.name()));
    flaws.retain(|(_, path)| !is_replaced(path) && !companions.contains(path));
    (failures, flaws)
}

fn is_within(path: &str, field: &FieldInfo) -> bool {
    path.strip_prefix(field.name).is_some_and(|rest| {
        rest.is_empty()
            || rest.starts_with('[')
            || (field.form.is_embedded() && rest.starts_with('.'))
    })
}

fn with_blank(entity: &[u8], field: &FieldInfo, other: Data<'_>) -> Vec<u8> {
    let mut out = Vec::new();
    for (name, value) in raw::properties(entity).map_while(Result::ok) {
        if !field.declares(name) {
            Slot::Property(name).copy(&mut out, value);
        }
    }
    put_blank(&mut out, field, other, 0);
    out
}

/// Writes a value that `field` can probably read, unless it can do without.
fn put_blank(out: &mut Vec<u8>, field: &FieldInfo, other: Data<'_>, depth: u8) {
    let form = field.form;
    if form.list || form.nullable || field.default.is_some() || depth == MAX_DEPTH {
        return;
    }
    let mut members = Vec::new();
    let data = match form.base {
        Base::Integer => Data::Integer(0),
        Base::Float => Data::Double(0),
        Base::Time => Data::Time(&[]),
        Base::Bytes => Data::Blob(&[]),
        Base::Text => {
            let name = form.variants.and_then(|variants| variants.names.first());
            Data::Text(name.map_or(&[], |name| name.as_bytes()))
        }
        Base::Embedded => {
            let fields = form.fields.map(|fields| fields()).unwrap_or_default();
            for member in fields.iter().filter(|it| it.only_in.is_none()) {
                put_blank(&mut members, member, other, depth + 1);
            }
            Data::Entity(&members)
        }
        Base::Other => other,
    };
    Slot::Property(field.name.as_bytes()).put(out, data, Flags::indexed(false), &[]);
}
