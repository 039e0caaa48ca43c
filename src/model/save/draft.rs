//! Turns a value into the properties that a write sends.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::computed::computed;
use super::merge::{Additions, merge};
use super::origins::Encodings;
use super::spelling::misspelt_inputs;
use crate::clock::Clock;
use crate::error::{Error, ErrorKind, Result};
use crate::model::codec::json::JsonTypes;
use crate::model::codec::read::ReadContext;
use crate::model::codec::write::{Created, Stamps, WriteContext};
use crate::model::companion::{CompanionInputs, holds_companion, time_of};
use crate::model::entity::{FieldInfo, Stamp};
use crate::model::stored::{Origin, Revision};
use crate::model::upkeep::without;
use crate::model::{Entity, Key, Record, Stored, ValueError, limits};
use crate::wire::key::RawKey;
use crate::wire::partition::Partition;
use crate::wire::raw::{self, Raw, Slot, note};
use crate::wire::time::Micros;

/// What `put` takes: a model's value, a [`Stored`] one, or a reference to either.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be put",
    note = "a bare value of a `shared` model would erase what other languages stored: use \
            `insert`, `update`, or `save` with the `Stored` value",
    note = "in generic code, add the bound `{Self}: Writable<Entity = {Self}>`",
    note = "a type that is no model needs `#[derive(Entity)]`"
)]
pub trait Writable {
    /// The model.
    type Entity: Entity;

    #[doc(hidden)]
    fn draft(&self) -> Draft<'_, Self::Entity>;
}

/// A value to write, and the stored bytes to merge it into, if it has any.
#[doc(hidden)]
pub struct Draft<'a, T> {
    value: &'a T,
    origin: Option<(&'a Origin, EncodeBase)>,
    created: Created,
    additions: Additions,
    sets_updated: bool,
}

/// Encodes stored bytes again as the model that read them does.
type EncodeBase = fn(&Origin, &JsonTypes) -> Result<Vec<u8>, ValueError>;

pub(super) fn encode_base<T: Entity>(
    Origin { entity, partition }: &Origin,
    json_types: &JsonTypes,
) -> Result<Vec<u8>, ValueError> {
    let value = T::read_fields(ReadContext::new(partition).entity(entity))?;
    merge_context(partition, json_types).entity(&value, entity.len())
}

/// A value's encoding before it is edited.
pub(crate) struct Base {
    properties: Vec<u8>,
    json_types: JsonTypes,
}

impl Base {
    /// For a value that has just been read. It saves decoding the entity again after the edit, unless
    /// a hook has changed the value since.
    pub fn of_unedited<T: Entity>(stored: &Stored<T>) -> Option<Self> {
        if T::SCHEMA.after_read.is_some() {
            return None;
        }
        let Origin { entity, partition } = &stored.origin;
        let json_types = JsonTypes::default();
        let properties = merge_context(partition, &json_types).entity(&stored.value, entity.len());
        Some(Self { properties: properties.ok()?, json_types })
    }

    fn decoding(origin: &Origin, encode_base: EncodeBase) -> Result<Self, ValueError> {
        let json_types = JsonTypes::default();
        Ok(Self { properties: encode_base(origin, &json_types)?, json_types })
    }
}

/// Like [`encode_base`], but what a `rest` field of `T` holds counts as undeclared.
fn encode_base_without_rest<T: Entity>(
    origin: &Origin,
    json_types: &JsonTypes,
) -> Result<Vec<u8>, ValueError> {
    let mut declared = Vec::new();
    for property in raw::properties(&encode_base::<T>(origin, json_types)?) {
        let (name, value) = property?;
        if Raw::parse(value)?.notes & note::UNDECLARED == 0 {
            Slot::Property(name).copy(&mut declared, value);
        }
    }
    Ok(declared)
}

fn merge_context<'a>(partition: &'a Partition, json_types: &'a JsonTypes) -> WriteContext<'a> {
    WriteContext { json_types: Some(json_types), ..WriteContext::for_merge(partition) }
}

/// Encodes `value` as a read would give it, so that its indexes hold what `after_read` makes of it.
#[inline]
fn encode_as_read<T: Entity>(
    context: WriteContext<'_>,
    partition: &Arc<Partition>,
    value: &T,
    capacity: usize,
) -> Result<Vec<u8>, ValueError> {
    let encoded = context.entity(value, capacity)?;
    let Some(after_read) = T::SCHEMA.after_read else { return Ok(encoded) };
    let encode = |value: &T| {
        WriteContext { stamps: None, inflated: 0.into(), ..context }.entity(value, encoded.len())
    };
    let decode = |entity: &[u8]| T::read_fields(ReadContext::new(partition).entity(entity));
    let mut read = decode(&encoded)?;
    let before = encode(&read)?;
    after_read(&mut read);
    let after = encode(&read)?;
    if after == before {
        return Ok(encoded);
    }
    // The next read runs it once more, which must not change what that read gives.
    let mut read = decode(&after)?;
    after_read(&mut read);
    Ok(if encode(&read)? == after { after } else { encoded })
}

/// A value's properties, as the fields of an `Entity` message.
pub(crate) struct Encoded {
    pub properties: Vec<u8>,
    /// Whether the properties differ from those stored, if only by what the model adds.
    pub changed: bool,
}

impl<'a, T: Entity> Draft<'a, T> {
    pub fn bare(value: &'a T) -> Self {
        // Other languages own a shared kind too, and a `Record` declares nothing that could be
        // added.
        let adds_nothing = T::SCHEMA.shared || T::KIND.is_empty();
        let additions = if adds_nothing { Additions::None } else { Additions::Missing };
        Self { value, origin: None, created: Created::IfUnset, additions, sets_updated: true }
    }

    /// Makes it add all that the model declares, also in a shared model, and leave `updated` alone.
    pub(crate) fn repairing(self) -> Self {
        let additions = if T::SCHEMA.shared { Additions::Defaults } else { Additions::Types };
        Self { additions, sets_updated: false, ..self }
    }

    /// The stored properties that it is merged into.
    #[inline]
    pub(crate) fn stored(&self) -> Option<bytes::Bytes> {
        self.origin.map(|(origin, _)| origin.entity.clone())
    }

    #[inline]
    pub(crate) fn encode(
        &self,
        key: &RawKey,
        partition: &Arc<Partition>,
        clock: &Clock,
    ) -> Result<Encoded> {
        let computed = self.computed(key, partition)?;
        let draft = Draft { value: computed.as_ref().unwrap_or(self.value), ..*self };
        draft.finish(draft.compare(None, key, partition)?, key, partition, clock)
    }

    #[inline]
    fn computed(&self, key: &RawKey, partition: &Arc<Partition>) -> Result<Option<T>> {
        computed(self.value, partition).map_err(|it| it.into_error(ErrorKind::InvalidValue, key))
    }

    /// What a read would give after it was written, but with no version.
    pub(crate) fn preview(
        &self,
        key: &Key<T>,
        partition: &Arc<Partition>,
        clock: &Clock,
    ) -> Result<Stored<T>> {
        let Encoded { properties, .. } = self.encode(&key.raw, partition, clock)?;
        Stored::decode(key.relative(), &properties, Revision::default(), partition)
    }

    /// `None` if the value equals the one that was read.
    pub(crate) fn encode_if_edited(
        &self,
        base: Option<Base>,
        key: &RawKey,
        partition: &Arc<Partition>,
        clock: &Clock,
    ) -> Result<Option<Encoded>> {
        let computed = self.computed(key, partition)?;
        let draft = Draft { value: computed.as_ref().unwrap_or(self.value), ..*self };
        match draft.compare(base, key, partition)? {
            Some(MergeInputs { base, new, .. }) if base == new => Ok(None),
            inputs => draft.finish(inputs, key, partition, clock).map(Some),
        }
    }

    #[inline]
    fn compare(
        &self,
        base: Option<Base>,
        key: &RawKey,
        partition: &Arc<Partition>,
    ) -> Result<Option<MergeInputs<'a>>> {
        key.require_usable(partition)?;
        let Some((origin, encode_base)) = self.origin else { return Ok(None) };
        partition
            .require_same(&origin.partition, "this `Stored` value")
            .map_err(|error| error.with_key(key))?;
        let base = base.map_or_else(|| Base::decoding(origin, encode_base), Ok);
        let inputs = base.and_then(|Base { properties: base, json_types }| {
            let new = encode_as_read(
                merge_context(partition, &json_types),
                partition,
                self.value,
                base.len() + 32,
            )?;
            Ok(Some(MergeInputs { stored: &origin.entity, base, new, json_types }))
        });
        inputs.map_err(|error| error.into_error(ErrorKind::InvalidValue, key))
    }

    #[inline]
    fn finish(
        &self,
        inputs: Option<MergeInputs<'_>>,
        key: &RawKey,
        partition: &Arc<Partition>,
        clock: &Clock,
    ) -> Result<Encoded> {
        if let Some(validate) = T::SCHEMA.validate {
            validate(self.value).map_err(|reason| {
                let message = format!("validation failed: {reason}");
                Error::invalid_value(message).with_key(key)
            })?;
        }
        self.finish_valid(inputs, key, partition, clock)
            .map_err(|error| error.into_error(ErrorKind::InvalidValue, key))
    }

    #[inline]
    fn finish_valid(
        &self,
        inputs: Option<MergeInputs<'_>>,
        key: &RawKey,
        partition: &Arc<Partition>,
        clock: &Clock,
    ) -> Result<Encoded, ValueError> {
        let now = || Micros::of(clock.now());
        let stamps = || T::SCHEMA.restamp.map(|_| Stamps { now: now(), created: self.created });
        let (mut encoded, declared) = match inputs {
            None => {
                let context = WriteContext { stamps: stamps(), ..WriteContext::plain(partition) };
                let properties =
                    encode_as_read(context, partition, self.value, 48 * T::FIELDS.len())?;
                (Encoded { properties, changed: true }, Vec::new())
            }
            Some(MergeInputs { stored, mut base, mut new, json_types }) => {
                if self.sets_updated && updated_fields::<T>().next().is_some() && new != base {
                    let context =
                        WriteContext { stamps: stamps(), ..merge_context(partition, &json_types) };
                    new = encode_as_read(context, partition, self.value, new.len())?;
                }
                if self.additions == Additions::Types {
                    // What the base lacks counts as edited, and so is written anew.
                    let misspelt = misspelt_inputs::<T>(stored, &base)?;
                    if !misspelt.is_empty() {
                        base = without(&base, |name| misspelt.contains(&name))?;
                    }
                }
                let encodings =
                    Encodings { stored, base: &base, new: &new, json_types: &json_types };
                let (properties, changed) = merge(encodings, self.additions)?;
                (Encoded { properties, changed }, new)
            }
        };
        // A record or stored bytes can hold companions that no model declares.
        let may_hold_others = self.origin.is_some() || T::KIND.is_empty();
        if !T::SCHEMA.companions.is_empty()
            || (may_hold_others && holds_companion(&encoded.properties))
        {
            let entity = &encoded.properties;
            let inputs =
                CompanionInputs { key, partition, now: now(), declared: &declared, entity };
            if let Some((properties, stale)) = inputs.refresh(T::SCHEMA.companions)? {
                encoded = Encoded { properties, changed: encoded.changed || !stale.is_empty() };
            }
        }
        limits::check(&encoded.properties, key, partition)?;
        Ok(encoded)
    }
}

/// The three encodings that the merge takes.
struct MergeInputs<'a> {
    stored: &'a bytes::Bytes,
    base: Vec<u8>,
    new: Vec<u8>,
    json_types: JsonTypes,
}

/// The name of a property that two values would store differently, if there is one.
pub(crate) fn difference<T: Entity>(
    one: &T,
    other: &T,
    key: &RawKey,
    partition: &Arc<Partition>,
) -> Result<Option<String>> {
    let encode = |value| {
        let encoded = computed(value, partition).and_then(|computed| {
            let value = computed.as_ref().unwrap_or(value);
            WriteContext::for_merge(partition).entity(value, 48 * T::FIELDS.len())
        });
        encoded.map_err(|error| error.into_error(ErrorKind::InvalidValue, key))
    };
    let one = encode(one)?;
    let other = encode(other)?;
    if one == other {
        return Ok(None);
    }
    let properties = |entity| raw::properties(entity).collect::<Result<BTreeSet<_>, _>>();
    let one = properties(&one)?;
    let other = properties(&other)?;
    let first = one.symmetric_difference(&other).next();
    Ok(first.map(|(name, _)| String::from_utf8_lossy(name).into_owned()))
}

pub(crate) fn updated_fields<T: Entity>() -> impl Iterator<Item = &'static FieldInfo> {
    T::FIELDS.iter().filter(|field| field.stamp == Some(Stamp::Updated))
}

/// Completes a write of only the fields `set`, whose properties are `entity`: it adds the `updated`
/// times, and the companions of all these. It returns the properties and the names that they stand for.
pub(crate) fn touch<T: Entity>(
    mut entity: Vec<u8>,
    mut set: Vec<&str>,
    key: &RawKey,
    partition: &Arc<Partition>,
    clock: &Clock,
) -> Result<(Vec<u8>, Vec<String>), ValueError> {
    let now = clock.now();
    let context = WriteContext::plain(partition);
    for field in updated_fields::<T>() {
        context.writer(&mut entity).field(field, &now)?;
        set.push(field.name);
    }
    let companions = T::SCHEMA.companions.iter().filter(|it| set.contains(&it.field));
    let companions: Vec<_> = companions.copied().collect();
    let inputs =
        CompanionInputs { key, partition, now: Micros::of(now), declared: &[], entity: &entity };
    if let Some((properties, _)) = inputs.refresh(&companions)? {
        entity = properties;
    }
    limits::check(&entity, key, partition)?;
    let names = set.into_iter().map(str::to_owned).chain(companions.iter().map(|it| it.name()));
    Ok((entity, names.collect()))
}

/// When the stored `entity` expires, if its model and its variant have such a field, and that holds
/// a time.
pub(crate) fn expiry_of<T: Entity>(entity: &[u8]) -> Option<Micros> {
    let field = T::SCHEMA.expires?;
    let context = ReadContext::detached();
    // A model that does not declare the property leaves it behind when it changes the variant.
    if T::SCHEMA.variant_expires.is_some_and(|expires| !expires(context.entity(entity))) {
        return None;
    }
    // Errors are ignored here, since the decoding that follows reports them.
    let (_, value) = context.entity(entity).locate_one(field).ok()??;
    time_of(Raw::parse(value).ok()?).ok()?
}

impl<T: Entity> Writable for Stored<T> {
    type Entity = T;

    fn draft(&self) -> Draft<'_, T> {
        let origin = Some((&self.origin, encode_base::<T> as EncodeBase));
        Draft { origin, created: Created::Keep, ..Draft::bare(&self.value) }
    }
}

impl Writable for Record {
    type Entity = Self;

    fn draft(&self) -> Draft<'_, Self> {
        Draft::bare(self)
    }
}

macro_rules! through_pointers {
    ($($pointer:ty),*) => {$(
        impl<V: Writable> Writable for $pointer {
            type Entity = V::Entity;

            fn draft(&self) -> Draft<'_, V::Entity> {
                V::draft(self)
            }
        }
    )*};
}

through_pointers!(&V, &mut V, Box<V>, Arc<V>);

/// A value of one model that carries the undeclared properties of an entity read with another.
///
/// It comes from [`Stored::convert`], and is written with `put`.
#[derive(Clone)]
pub struct Converted<T> {
    value: T,
    origin: Origin,
    encode_base: EncodeBase,
}

impl<T: Entity> Stored<T> {
    /// Pairs `value` with this entity's undeclared properties, to move them to another model.
    ///
    /// What `T` declares and `U` does not is left behind, and `updated` times are not touched.
    pub fn convert<U: Entity>(&self, value: U) -> Converted<U> {
        Converted { value, origin: self.origin.clone(), encode_base: encode_base_without_rest::<T> }
    }
}

impl<T: Entity> Writable for Converted<T> {
    type Entity = T;

    fn draft(&self) -> Draft<'_, T> {
        let origin = Some((&self.origin, self.encode_base));
        Draft { origin, created: Created::Keep, ..Draft::bare(&self.value) }.repairing()
    }
}
