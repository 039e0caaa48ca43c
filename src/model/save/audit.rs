//! How a stored entity differs from what its model would write.

use std::collections::BTreeSet;
use std::fmt;
use std::mem::discriminant;

use super::computed::computed;
use super::draft::encode_base;
use super::spelling::{is_misspelt, misspelt_inputs};
use super::stored_fields::StoredProperties;
use crate::error::{ErrorKind, Result};
use crate::model::codec::json::JsonTypes;
use crate::model::codec::write::WriteContext;
use crate::model::companion::{Companion, CompanionInputs};
use crate::model::limits::fits_index;
use crate::model::unique::UniqueField;
use crate::model::{Entity, Stored, ValueError};
use crate::wire::raw::{self, Data, Raw, note};
use crate::wire::time::Micros;

/// A way in which a stored entity differs from its model.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Flaw {
    /// The entity cannot be read with the model.
    Undecodable,
    /// An indexed field has no index entry for its value, so queries on it miss the entity. Or a
    /// `unique` value is not marked as the entity's, as with a duplicate, so `get_by` misses it.
    NotIndexed,
    /// An indexed field holds a string or bytes of over 1,500 bytes, which no index takes. Queries
    /// on it miss the entity until the value is shortened.
    TooLong,
    /// An indexed field is stored as another type, such as an integer for a float, or in another
    /// spelling, such as a UUID in capitals. It can be read, but filters and `get_by` miss it.
    /// Reindexing rewrites it, or counts it as failed if the model is `shared`.
    OtherType,
    /// The companion of a sharded, scoped or expiry index is missing or out of date.
    StaleCompanion,
    /// A declared property is missing, or is null where the field has a default.
    Missing,
    /// A property is stored under an alias, and its own name does not hold the same.
    OldName,
    /// The model's `after_read` or `before_write` changes an indexed field, so queries go by a value
    /// that is out of date.
    StaleIndex,
    /// It has the companion of an index that the model does not declare. That costs storage and
    /// writes until [`drop_index`](crate::Datastore::drop_index) removes it.
    UnusedIndex,
    /// The model does not declare a property. That is harmless, and every save keeps it.
    Undeclared,
}

impl fmt::Display for Flaw {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Undecodable => "undecodable",
            Self::NotIndexed => "not indexed",
            Self::TooLong => "too long",
            Self::OtherType => "other type",
            Self::StaleCompanion => "stale companion",
            Self::StaleIndex => "stale index",
            Self::UnusedIndex => "unused index",
            Self::Missing => "missing",
            Self::OldName => "old name",
            Self::Undeclared => "undeclared",
        })
    }
}

/// Each flaw with the path of its property.
pub(crate) type Flaws = BTreeSet<(Flaw, String)>;

impl<T: Entity> Stored<T> {
    /// Fails if an entity that was just repaired still has a flaw that does harm.
    pub(crate) fn require_repaired(&self, now: Micros) -> Result<()> {
        let invalid = |error: ValueError| error.into_error(ErrorKind::InvalidValue, &self.key.raw);
        let does_harm =
            |(flaw, _): &(Flaw, String)| !matches!(flaw, Flaw::UnusedIndex | Flaw::Undeclared);
        let Some((flaw, path)) = self.flaws(now).map_err(invalid)?.into_iter().find(does_harm)
        else {
            return Ok(());
        };
        let reason = match flaw {
            Flaw::TooLong => "it has over 1,500 bytes, which no index takes: shorten it".to_owned(),
            _ => format!("no repair mends the flaw \"{flaw}\": write another value"),
        };
        Err(invalid(ValueError::custom(reason).in_property(path.as_bytes())))
    }

    /// The flaws of an entity that was just read.
    pub(crate) fn flaws(&self, now: Micros) -> Result<Flaws, ValueError> {
        let key = &self.key.raw;
        let partition = &self.origin.partition;
        let entity = &self.origin.entity;

        let declared = &encode_base::<T>(&self.origin, &JsonTypes::default())?;
        let mut finder = FlawFinder { flaws: Flaws::new(), shared: T::SCHEMA.shared };
        finder.entity(entity, declared, "", Visibility::Visible)?;
        for name in misspelt_inputs::<T>(entity, declared)? {
            finder.note(Flaw::OtherType, &String::from_utf8_lossy(name));
        }
        let encode = |value| WriteContext::for_merge(partition).entity(value, declared.len());
        let computed = computed(&self.value, partition)?;
        let hooked = computed.as_ref().or(T::SCHEMA.after_read.map(|_| &self.value));
        let as_read = hooked.map(encode).transpose()?;
        if let Some(as_read) = &as_read {
            finder.stale_indexes(declared, as_read, T::SCHEMA.uniques)?;
        }
        let declared = as_read.as_ref().unwrap_or(declared);
        let refreshed = CompanionInputs { key, partition, now, declared, entity }
            .refresh(T::SCHEMA.companions)?;
        if let Some((_, stale)) = refreshed {
            finder.flaws.extend(stale.into_iter().map(|name| (Flaw::StaleCompanion, name)));
        }
        let is_declared =
            |name: &[u8]| T::SCHEMA.companions.iter().any(|it| it.name().as_bytes() == name);
        for (name, _) in raw::properties(entity).flatten().filter(|(name, _)| !is_declared(name)) {
            finder
                .flaws
                .extend(Companion::named(name).map(|it| (Flaw::UnusedIndex, it.field.to_owned())));
        }
        Ok(finder.flaws)
    }
}

/// Whether a query by the model's property names can find a stored value. It cannot if the value,
/// or an entity around it, is stored under an alias or excluded from indexes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Visibility {
    Visible,
    Hidden,
}

/// Walks the stored bytes beside the model's own encoding of them.
struct FlawFinder {
    flaws: Flaws,
    shared: bool,
}

impl FlawFinder {
    fn entity(
        &mut self,
        entity: &[u8],
        declared: &[u8],
        prefix: &str,
        visibility: Visibility,
    ) -> Result<(), ValueError> {
        let path_of = |name| format!("{prefix}{}", String::from_utf8_lossy(name));
        let mut stored = StoredProperties::of(entity)?;
        for property in raw::properties(declared) {
            let (name, declared) = property?;
            let path = path_of(name);
            let declared = Raw::parse(declared)?;
            if declared.notes & note::UNDECLARED != 0 {
                continue;
            }
            let stored_field = stored.take_field(name, declared)?;
            if stored_field.renamed {
                self.note(Flaw::OldName, &path);
            }
            let visibility = if stored_field.renamed { Visibility::Hidden } else { visibility };
            self.value(stored_field.value()?, declared, &path, visibility)?;
        }
        for (name, _) in stored.rest() {
            if !prefix.is_empty() || Companion::named(name).is_none() {
                self.note(Flaw::Undeclared, &path_of(name));
            }
        }
        Ok(())
    }

    fn value(
        &mut self,
        stored: Option<Raw<'_>>,
        declared: Raw<'_>,
        path: &str,
        visibility: Visibility,
    ) -> Result<(), ValueError> {
        let is_blank = matches!(declared.data, Data::Null | Data::Array([]));
        let Some(stored) = stored.filter(|it| is_blank || it.data != Data::Null) else {
            self.note(Flaw::Missing, path);
            if has_index_entry(declared)? {
                self.note(Flaw::NotIndexed, path);
            }
            return Ok(());
        };
        let visibility = if stored.flags.excluded { Visibility::Hidden } else { visibility };
        match (stored.data, declared.data) {
            (Data::Entity(stored), Data::Entity(declared)) => {
                self.entity(stored, declared, &format!("{path}."), visibility)?
            }
            (_, Data::Array(_)) => {
                let stored = stored.as_list()?;
                let declared = declared.as_list()?;
                for (stored, declared) in stored.into_iter().zip(declared) {
                    self.value(Some(stored), declared, path, visibility)?;
                }
            }
            (_, data) if wants_index(declared) && !fits_index(data) => {
                self.note(Flaw::TooLong, path)
            }
            _ if !has_index_entry(declared)? => {}
            _ if visibility == Visibility::Hidden => self.note(Flaw::NotIndexed, path),
            // A shared model's filters on a float match integers as well as doubles.
            (Data::Integer(_), Data::Double(_)) if self.shared => {}
            _ if is_misspelt(stored, declared) => self.note(Flaw::OtherType, path),
            (stored, declared) if discriminant(&stored) != discriminant(&declared) => {
                self.note(Flaw::OtherType, path)
            }
            _ => {}
        }
        Ok(())
    }

    /// Notes the indexed and unique properties that the model's hooks have changed.
    fn stale_indexes(
        &mut self,
        declared: &[u8],
        as_read: &[u8],
        uniques: &[UniqueField],
    ) -> Result<(), ValueError> {
        let properties = |entity| raw::properties(entity).collect::<Result<BTreeSet<_>, _>>();
        for (name, value) in properties(declared)?.symmetric_difference(&properties(as_read)?) {
            let name = &String::from_utf8_lossy(name);
            if has_index_entry(Raw::parse(value)?)? || uniques.iter().any(|it| it.has_input(name)) {
                self.note(Flaw::StaleIndex, name);
            }
        }
        Ok(())
    }

    fn note(&mut self, flaw: Flaw, path: &str) {
        self.flaws.insert((flaw, path.to_owned()));
    }
}

fn wants_index(value: Raw<'_>) -> bool {
    !value.flags.excluded && value.notes & note::UNDECLARED == 0
}

/// Whether a value, or anything in it, is indexed.
fn has_index_entry(value: Raw<'_>) -> Result<bool, ValueError> {
    let inside: Vec<_> = match value.data {
        _ if !wants_index(value) => return Ok(false),
        Data::Array(_) => value.as_list()?,
        Data::Entity(entity) => {
            raw::properties(entity).map(|it| Raw::parse(it?.1)).collect::<Result<_, _>>()?
        }
        data => return Ok(fits_index(data)),
    };
    inside.into_iter().try_fold(false, |found, value| Ok(found || has_index_entry(value)?))
}
