//! Unique fields, and the markers that say which entity holds each value.
//!
//! A marker is a root entity whose name is a hash of the value. `docs/layouts.md` has the format,
//! which is fixed.

use unicase::UniCase;
use uuid::Uuid;

use super::companion::scope_prefix;
use super::upkeep::{Missing, Step};
use super::{Key, Record, ValueError};
use crate::error::{Error, ErrorKind};
use crate::wire::hash;
use crate::wire::key::{Element, Id, RawKey};
use crate::wire::partition::Partition;
use crate::wire::raw::{self, Data, Flags, Raw, Slot};
use crate::wire::time::Micros;

pub(crate) const MARKER_KIND: &str = "TypedDatastoreUnique";
const OWNER: &[u8] = b"owner";
const TOKEN: &[u8] = b"token";
const PREFIX_BYTES: usize = 8;

/// The property that marks a migration's copy.
pub(crate) const COPY_MARK: &str = "~copy";
/// What that starts with if the original is of the same kind, and so holds the unique values for both.
/// The prefixes of the indexes in which the copy has a value of its own follow, each after a space.
pub(crate) const SAME_KIND: &str = "same kind";

/// What a field's `unique` attribute says.
#[doc(hidden)]
#[derive(Debug, Clone, Copy)]
pub struct UniqueField {
    pub field: &'static str,
    pub scope: &'static [&'static str],
    pub ignores_case: bool,
}

impl UniqueField {
    pub(crate) fn has_input(&self, name: &str) -> bool {
        self.field == name || self.scope.contains(&name)
    }
}

/// A unique index, as any writer of the kind computes it from an encoded entity.
#[derive(Debug, Clone)]
pub(crate) struct Unique {
    /// The writer's name for the field.
    pub property: String,
    /// The field, and then those of its scope.
    pub inputs: Vec<Input>,
    pub ignores_case: bool,
}

/// A top-level property that a unique index is computed from.
#[derive(Debug, Clone)]
pub(crate) struct Input {
    pub step: Step,
    /// Those that it is stored under, oldest first.
    pub names: Vec<String>,
}

impl Input {
    /// The value that the model which declares it reads. It is null if there is none.
    fn value<'a>(&'a self, entity: &'a [u8]) -> Result<Data<'a>, ValueError> {
        if !self.is_in_variant(entity)? {
            return Ok(Data::Null);
        }
        for name in &self.names {
            if let Some(value) = raw::find(entity, name.as_bytes())? {
                return Ok(value.data);
            }
        }
        Ok(match self.step.missing {
            Missing::Constant => Raw::parse(&self.step.constant)?.data,
            Missing::Leave | Missing::Each | Missing::Refuse | Missing::Computed => Data::Null,
        })
    }

    fn is_in_variant(&self, entity: &[u8]) -> Result<bool, ValueError> {
        let Some(tag) = &self.step.tag else { return Ok(true) };
        let classes = raw::find(entity, tag.as_bytes())?.map(Raw::as_list).transpose()?;
        let class = classes.and_then(|classes| classes.last().map(|class| class.data));
        Ok(self.step.variants.iter().any(|name| class == Some(Data::Text(name.as_bytes()))))
    }
}

impl Unique {
    /// What the names of all its markers start with.
    pub fn prefix(&self, kind: &str) -> String {
        let case = if self.ignores_case { "folded" } else { "exact" };
        let names = self.inputs.iter().map(|input| &*input.step.name);
        hex::encode(&hash::digest([kind, case].into_iter().chain(names))[..PREFIX_BYTES])
    }

    /// The marker for these values of its inputs. There is none if any is null.
    pub fn marker_for(
        &self,
        kind: &str,
        partition: &Partition,
        values: &[Data<'_>],
    ) -> Result<Option<RawKey>, ValueError> {
        if values.contains(&Data::Null) {
            return Ok(None);
        }
        let prefix = self.prefix(kind);
        let mut parts = vec![prefix.clone()];
        for (position, (input, &value)) in self.inputs.iter().zip(values).enumerate() {
            let folded = (position == 0 && self.ignores_case).then(|| fold_case(value)).flatten();
            let value = folded.as_ref().map_or(value, |text| Data::Text(text.as_bytes()));
            parts.push(scope_prefix(value, partition)?.ok_or_else(|| {
                ValueError::custom(format!("{} cannot be a unique value", value.type_name()))
                    .in_property(input.step.name.as_bytes())
            })?);
        }
        Ok(Some(marker_key(&(prefix + &hex::encode(hash::digest(parts))))))
    }

    /// The marker that an entity needs.
    pub fn marker_of(
        &self,
        key: &RawKey,
        partition: &Partition,
        entity: &[u8],
    ) -> Result<Option<RawKey>, ValueError> {
        let mark = raw::find(entity, COPY_MARK.as_bytes())?;
        if let Some(Data::Text(mark)) = mark.map(|mark| mark.data)
            && let Some(own) = mark.strip_prefix(SAME_KIND.as_bytes())
            && !String::from_utf8_lossy(own).contains(&self.prefix(key.last().kind))
        {
            return Ok(None);
        }
        let values = self.inputs.iter().map(|input| input.value(entity));
        self.marker_for(key.last().kind, partition, &values.collect::<Result<Vec<_>, _>>()?)
    }

    /// The same for what is stored, in which a value that cannot be unique blocks nobody.
    pub fn held_by(&self, key: &RawKey, partition: &Partition, entity: &[u8]) -> Option<RawKey> {
        self.marker_of(key, partition, entity).ok()?
    }

    /// Whether each input has one value under all its names. If not, the entity's value is known
    /// only once a write has brought those in line.
    pub fn names_agree(&self, entity: &[u8]) -> bool {
        let value = |name: &String| Some(raw::find(entity, name.as_bytes()).ok()??.data);
        let agree = |pair: &[String]| value(&pair[0]) == value(&pair[1]);
        self.inputs.iter().all(|input| input.names.windows(2).all(agree))
    }

    /// Whether it is computed from this top-level property.
    pub fn concerns(&self, property: &str) -> bool {
        self.inputs.iter().any(|input| input.names.iter().any(|name| name == property))
    }

    /// The error for a write to `key` of a value that `owner` holds, which it does not show.
    /// `since` is a time from which it has held that, if one is known.
    pub fn taken(&self, key: &RawKey, owner: &RawKey, since: Option<Micros>) -> Error {
        let message = format!("another entity has this value of {:?}", self.property);
        Error::new(ErrorKind::AlreadyExists, message)
            .with_property(&*self.property)
            .with_key(key)
            .with_detail(OwnerOfValue { key: owner.local(), since })
    }
}

struct OwnerOfValue {
    key: RawKey,
    since: Option<Micros>,
}

impl Error {
    /// The entity that has the unique value which a write was refused.
    pub(crate) fn owner_of_value(&self) -> Option<&RawKey> {
        self.detail().map(|OwnerOfValue { key, .. }| key)
    }

    /// Whether that entity is known to have had the value at `time` already.
    pub(crate) fn was_taken_at(&self, time: Micros) -> bool {
        self.detail()
            .and_then(|owner: &OwnerOfValue| owner.since)
            .is_some_and(|since| since <= time)
    }

    /// Whether an insert found its key taken.
    pub(crate) fn is_taken_key(&self) -> bool {
        self.kind() == ErrorKind::AlreadyExists && self.property().is_none()
    }

    /// Whether it is about a unique value, and not a key, that another entity has.
    pub(crate) fn is_taken_value(&self) -> bool {
        self.kind() == ErrorKind::AlreadyExists && self.property().is_some()
    }
}

fn fold_case(value: Data<'_>) -> Option<String> {
    let (Data::Text(bytes) | Data::Blob(bytes)) = value else { return None };
    Some(UniCase::new(str::from_utf8(bytes).ok()?).to_folded_case())
}

/// It is secret, since a short value can be found again from its hash.
pub(crate) fn marker_key(name: &str) -> RawKey {
    let mut key = RawKey::new(None, Element { kind: MARKER_KIND, id: Id::Name(name) });
    key.secret = true;
    key
}

/// The properties of a marker. A write that changes nothing keeps its version, so each has a new
/// token: whoever read the marker before must not be able to take it over.
pub(crate) fn marker_properties(owner: &RawKey, partition: &Partition) -> Vec<u8> {
    let mut properties = Vec::new();
    let owner = owner.local().encode(partition);
    let token = Uuid::new_v4();
    for (name, data) in [(OWNER, Data::Key(&owner)), (TOKEN, Data::Blob(token.as_bytes()))] {
        Slot::Property(name).put(&mut properties, data, Flags::indexed(false), &[]);
    }
    properties
}

/// The entity of `kind` that a marker names. Only its path counts, so that markers can be imported
/// into another database.
pub(crate) fn owner_of(marker: &[u8], kind: &str, partition: &Partition) -> Option<RawKey> {
    let Data::Key(owner) = raw::find(marker, OWNER).ok()??.data else { return None };
    let owner = RawKey::decode(owner, partition, false).ok()?.local();
    (owner.last().kind == kind).then(|| Key::<Record>::from_raw(owner).raw)
}
