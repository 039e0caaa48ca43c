//! Transforms that the service makes by itself, with no read.
//!
//! It knows nothing of the model, nor of the many stored forms that the model reads alike. So this
//! is for the cases in which neither can matter.

use super::{Amount, FieldChange, NumberChange, Transform};
use crate::clock::Clock;
use crate::error::{Error, ErrorKind, Result};
use crate::model::codec::write::WriteContext;
use crate::model::companion::CompanionKind;
use crate::model::entity::{FieldInfo, Index, Schema};
use crate::model::form::{Base, Form};
use crate::model::save::draft::{touch, updated_fields};
use crate::model::{Entity, Value};
use crate::pb;
use crate::pb::property_transform::{ServerValue, TransformType};
use crate::pb::value::ValueType;
use crate::query::plan::messages;
use crate::wire::key::RawKey;
use crate::wire::partition::Partition;
use crate::wire::raw::{Data, Raw, Slot};
use std::sync::Arc;

/// The service's limit for one entity in one commit.
pub(crate) const MAX_TRANSFORMS: usize = 500;

/// Whether a [`BlindWrite`] of `transforms` is certain to give what `update` would, on an entity
/// whose fields hold values of their types.
pub(crate) fn is_blind<E: Entity>(transforms: &[Transform<E>]) -> bool {
    let is_alone = |one: &Transform<E>| {
        transforms.iter().filter(|other| other.path.name == one.path.name).count() == 1
    };
    // The service sets all values first, whatever their place among the transforms.
    let keeps_order =
        |it: &Transform<E>| !matches!(it.change, Ok(FieldChange::Set(..))) || is_alone(it);
    // `update` sets the `updated` times only if something changed.
    let can_touch = || {
        updated_fields::<E>().all(is_self_contained::<E>)
            && transforms.iter().any(|it| it.always_changes() && is_alone(it))
    };
    transforms.len() <= MAX_TRANSFORMS
        && has_no_say::<E>()
        && transforms.iter().all(|it| it.suits_service() && keeps_order(it))
        && (updated_fields::<E>().next().is_none() || can_touch())
}

/// Whether the model can leave a write to the service, as far as its own attributes go.
fn has_no_say<E: Entity>() -> bool {
    // With no `..`, so that a new attribute has to be judged here.
    let Schema {
        shared,
        expires,
        validate,
        after_read,
        before_write,
        clone: _,
        secret: _,
        is_root: _,
        parents: _,
        companions: _,
        uniques: _,
        variant_expires: _,
        restamp: _,
        swap_skipped: _,
    } = E::SCHEMA;
    // Other languages store numbers as either type, and give values meanings that an edit keeps.
    // A `with` module has no say here: it sees one field, whose operands go through it.
    let has_hook = validate.is_some() || after_read.is_some() || before_write.is_some();
    !shared && expires.is_none() && !has_hook
}

/// Whether a top-level field can be overwritten with no knowledge of the stored entity.
fn is_self_contained<E: Entity>(field: &FieldInfo) -> bool {
    let has_scope = E::SCHEMA.companions.iter().any(|companion| match companion.kind {
        CompanionKind::Scope(scope) => [companion.field, scope].contains(&field.name),
        CompanionKind::Shards(_) | CompanionKind::Expiry(_) => false,
    });
    // One that says neither `index` nor `unindexed` keeps whichever is stored.
    field.index != Index::Unspecified
        && field.only_in.is_none()
        && field.aliases.is_empty()
        && !field.name.contains(['.', '\\'])
        && !has_scope
        && !E::SCHEMA.uniques.iter().any(|unique| unique.has_input(field.name))
}

/// Whether a new value leaves nothing of the old one. A struct or a `Json` keeps what it does not
/// declare, and a list of floats may be stored as a vector.
fn is_replaced_whole(form: Form) -> bool {
    let has_floats = form.list && form.base == Base::Float;
    !form.is_embedded() && !form.is_opaque && !has_floats
}

impl<E: Entity> Transform<E> {
    /// Its field, if that is a whole one at the top. Inside a struct nothing is blind, as the struct
    /// may be stored under dotted names or serialized, and a path into it would replace it.
    fn top_field(&self) -> Option<&'static FieldInfo> {
        match self.path.steps[..] {
            [field] if !self.path.is_element => Some(field),
            _ => None,
        }
    }

    fn suits_service(&self) -> bool {
        let (Some(field), Ok(change)) = (self.top_field(), &self.change) else { return false };
        let has_companion = || E::SCHEMA.companions.iter().any(|it| it.field == field.name);
        let default_is = |blanks: &[Value]| {
            field.default.is_none_or(|default| default().is_ok_and(|it| blanks.contains(&it)))
        };
        let suits = match change {
            FieldChange::Set(_, operand) => {
                is_replaced_whole(field.form) && names_a_variant(field.form, operand)
            }
            // The service would clamp a decimal that is past its range.
            FieldChange::Number(NumberChange::Increment, _) if field.form.scale.is_some() => false,
            // The service takes a missing number for `None`.
            FieldChange::Number(NumberChange::Increment, _) => {
                !has_companion() && default_is(&[Value::Null, 0.into(), 0.0.into()])
            }
            FieldChange::Number(..) => !has_companion() && default_is(&[Value::Null]),
            // It always indexes its time.
            FieldChange::ServerTime => field.index == Index::Yes,
            // It would drop a single stored value, which the model reads as a list of one.
            FieldChange::AddMissing(..) | FieldChange::RemoveAll(..) => false,
        };
        suits && field.stamp.is_none() && is_self_contained::<E>(field)
    }

    fn always_changes(&self) -> bool {
        match self.change {
            Ok(FieldChange::Number(NumberChange::Increment, Amount::Integer(by))) => by != 0,
            Ok(FieldChange::ServerTime) => true,
            _ => false,
        }
    }
}

/// Through `by_name`, an enum can be set to any string.
fn names_a_variant(form: Form, operand: &[u8]) -> bool {
    match (form.variants, Raw::parse(operand).map(|operand| operand.data)) {
        (Some(variants), Ok(Data::Text(name))) => variants.position(name).is_some(),
        _ => true,
    }
}

/// What the service is to write, and then to compute.
pub(crate) struct BlindWrite {
    pub properties: Vec<u8>,
    /// The names that `properties` stands for. None of them is transformed.
    pub mask: Vec<String>,
    pub transforms: Vec<pb::PropertyTransform>,
}

impl BlindWrite {
    /// For transforms of which [`is_blind`] holds.
    pub fn of<E: Entity>(
        transforms: &[Transform<E>],
        key: &RawKey,
        partition: &Arc<Partition>,
        clock: &Clock,
    ) -> Result<Self> {
        let mut properties = Vec::new();
        let mut set = Vec::new();
        let mut computed = Vec::new();
        for transform in transforms {
            let needs_read = || Error::misuse("this transform needs a read").with_key(key);
            let field = transform.top_field().ok_or_else(needs_read)?;
            let name = field.name.as_bytes();
            let transform_type = match transform.change()? {
                FieldChange::Set(recode, operand) => {
                    let value =
                        recode.operand(operand, &WriteContext::plain(partition), field.index);
                    let value = value.map_err(|error| {
                        error.in_property(name).into_error(ErrorKind::InvalidValue, key)
                    })?;
                    Slot::Property(name).copy(&mut properties, &value);
                    set.push(field.name);
                    continue;
                }
                FieldChange::Number(change, amount) => change.to_pb(*amount, field.index),
                FieldChange::ServerTime => {
                    TransformType::SetToServerValue(ServerValue::RequestTime.into())
                }
                FieldChange::AddMissing(..) | FieldChange::RemoveAll(..) => {
                    return Err(needs_read());
                }
            };
            computed.push(pb::PropertyTransform {
                property: field.name.to_owned(),
                transform_type: Some(transform_type),
            });
        }
        let (properties, mask) = touch::<E>(properties, set, key, partition, clock)
            .map_err(|error| error.into_error(ErrorKind::InvalidValue, key))?;
        Ok(Self { properties, mask, transforms: computed })
    }
}

impl NumberChange {
    fn to_pb(self, amount: Amount, index: Index) -> TransformType {
        let amount = messages::of_type(match amount {
            Amount::Integer(integer) => ValueType::IntegerValue(integer),
            Amount::Double(double) => ValueType::DoubleValue(double),
        });
        let operand = pb::Value { exclude_from_indexes: index != Index::Yes, ..amount };
        match self {
            Self::Increment => TransformType::Increment(operand),
            Self::RaiseTo => TransformType::Maximum(operand),
            Self::LowerTo => TransformType::Minimum(operand),
        }
    }
}
