//! Stored values that a model reads as one which it would write in another way, such as a UUID in
//! capitals. An index goes by what is stored, so there they count as different values.

use std::mem::discriminant;

use super::stored_fields::StoredProperties;
use crate::model::companion::CompanionKind;
use crate::model::{Entity, ValueError};
use crate::wire::raw::{self, Data, Raw, note};

/// Whether `stored` is of the type of `declared`, which is the model's encoding of it, and yet differs.
pub(super) fn is_misspelt(stored: Raw<'_>, declared: Raw<'_>) -> bool {
    match (stored.data, declared.data) {
        (Data::Text(stored), Data::Text(declared)) => stored != declared,
        (Data::Integer(stored), Data::Integer(declared)) => stored != declared,
        _ => false,
    }
}

/// The inputs of markers and companions that `entity` does not hold as the model would write them.
pub(super) fn misspelt_inputs<'a, T: Entity>(
    entity: &'a [u8],
    declared: &'a [u8],
) -> Result<Vec<&'a [u8]>, ValueError> {
    let mut misspelt = Vec::new();
    let mut stored = StoredProperties::of(entity)?;
    for property in raw::properties(declared) {
        let (name, declared) = property?;
        let declared = Raw::parse(declared)?;
        let field = &*String::from_utf8_lossy(name);
        let is_unique = T::SCHEMA.uniques.iter().any(|unique| unique.has_input(field));
        let has_companion = T::SCHEMA.companions.iter().any(|companion| {
            companion.field == field
                || matches!(companion.kind, CompanionKind::Scope(scope) if scope == field)
        });
        if declared.notes & note::UNDECLARED != 0 || !(is_unique || has_companion) {
            continue;
        }
        let stored = stored.take_field(name, declared)?;
        let Some(stored) = stored.value()?.filter(|it| it.data != Data::Null) else { continue };
        let has_other_type = discriminant(&stored.data) != discriminant(&declared.data);
        if is_misspelt(stored, declared) || (is_unique && has_other_type) {
            misspelt.push(name);
        }
    }
    Ok(misspelt)
}
