//! Makes transforms on a value that was read, as an edit in `update` would.
//!
//! Handles know names, not Rust's fields. So the value is encoded, changed there, and decoded. That
//! encoding is the model's own: each field is under its current name, with its own type.

use foldhash::HashSet;

use super::{Amount, FieldChange, NumberChange, Recode, Transform};
use crate::error::{Error, ErrorKind, Result};
use crate::model::codec::read::ReadContext;
use crate::model::codec::write::WriteContext;
use crate::model::entity::Index;
use crate::model::{Entity, ValueError};
use crate::query::path::FieldPath;
use crate::wire::partition::Partition;
use crate::wire::protobuf::Put;
use crate::wire::raw::{self, ARRAY, Data, ENTITY, ENTITY_KEY, Flags, Raw, Slot, note};
use crate::wire::time::Micros;
use std::sync::Arc;

/// `server_time` is the service's, if it is known.
pub(crate) fn apply<E: Entity>(
    transforms: &[Transform<E>],
    value: &mut E,
    partition: &Arc<Partition>,
    server_time: Option<Micros>,
) -> Result<()> {
    if server_time.is_none() && transforms.iter().any(Transform::needs_server_time) {
        return Err(Error::config("this backend does not say what time it is"));
    }
    let server_time = Micros(server_time.map_or(0, |time| time.0 - time.0.rem_euclid(1000)));
    let invalid = |error: ValueError| error.into_keyless_error(ErrorKind::InvalidValue);
    let mut entity = WriteContext::for_merge(partition).entity(value, 0).map_err(invalid)?;
    for transform in transforms {
        let edit = FieldEdit {
            path: &transform.path,
            change: transform.change()?,
            partition,
            server_time,
        };
        let mut edited = Vec::with_capacity(entity.len());
        edit.entity(&mut edited, &entity, 0).map_err(invalid)?;
        entity = edited;
    }
    let mut edited =
        E::read_fields(ReadContext::new(partition).entity(&entity)).map_err(invalid)?;
    if let Some(swap_skipped) = E::SCHEMA.swap_skipped {
        swap_skipped(value, &mut edited);
    }
    *value = edited;
    Ok(())
}

struct FieldEdit<'a> {
    path: &'a FieldPath,
    change: &'a FieldChange,
    partition: &'a Arc<Partition>,
    server_time: Micros,
}

impl FieldEdit<'_> {
    /// Copies `entity`, with the edit made in its field that is the path's step at `position`.
    fn entity(&self, out: &mut Vec<u8>, entity: &[u8], position: usize) -> Result<(), ValueError> {
        if let Some(key) = raw::key_of(entity)? {
            out.put_bytes(ENTITY_KEY, key);
        }
        let wanted = self.path.steps[position].name.as_bytes();
        let mut is_found = false;
        for property in raw::properties(entity) {
            let (name, value) = property?;
            let value = Raw::parse(value)?;
            if name == wanted && value.notes & note::UNDECLARED == 0 {
                is_found = true;
                self.field(out, Slot::Property(name), value, position)
                    .map_err(|error| error.in_property(name))?;
            } else {
                Slot::Property(name).copy(out, value.bytes);
            }
        }
        if is_found { Ok(()) } else { self.allow_absent(position) }
    }

    fn field(
        &self,
        out: &mut Vec<u8>,
        slot: Slot<'_>,
        value: Raw<'_>,
        position: usize,
    ) -> Result<(), ValueError> {
        if !self.path.enters_list(position) {
            return self.value(out, slot, value, position);
        }
        let Data::Array(elements) = value.data else {
            slot.copy(out, value.bytes);
            return Ok(());
        };
        let array = slot.open(out, ARRAY);
        for element in raw::elements(elements) {
            self.value(out, Slot::Element, element?, position)?;
        }
        array.close(out, value.flags, &[]);
        Ok(())
    }

    /// `value` is that of the step at `position`, or one of its elements.
    fn value(
        &self,
        out: &mut Vec<u8>,
        slot: Slot<'_>,
        value: Raw<'_>,
        position: usize,
    ) -> Result<(), ValueError> {
        let next = position + 1;
        if next == self.path.steps.len() {
            return self.change(out, slot, value);
        }
        let Data::Entity(entity) = value.data else {
            slot.copy(out, value.bytes);
            return self.allow_absent(next);
        };
        let embedded = slot.open(out, ENTITY);
        self.entity(out, entity, next)?;
        embedded.close(out, value.flags, &[]);
        Ok(())
    }

    /// In a list, an element that lacks the step at `position` is passed over. Anywhere else the
    /// whole transform would come to nothing.
    fn allow_absent(&self, position: usize) -> Result<(), ValueError> {
        if (0..position).any(|outer| self.path.enters_list(outer)) {
            return Ok(());
        }
        let reason = "it cannot be transformed, as it is in a `None` or in another variant";
        Err(ValueError::custom(reason).in_property(self.path.steps[position].name.as_bytes()))
    }

    fn change(&self, out: &mut Vec<u8>, slot: Slot<'_>, old: Raw<'_>) -> Result<(), ValueError> {
        match self.change {
            FieldChange::Set(recode, operand) => slot.copy(out, &self.operand(*recode, operand)?),
            FieldChange::Number(change, amount) => {
                self.require_in_range(old.data)?;
                slot.put(out, change.result(old.data, *amount), old.flags, &[]);
            }
            FieldChange::ServerTime => {
                slot.put(out, Data::Time(self.server_time.encode(&mut [0; 32])), old.flags, &[]);
            }
            FieldChange::AddMissing(recode, operands) => {
                let array = slot.open(out, ARRAY);
                let mut held = HashSet::default();
                for element in old.as_list()? {
                    held.insert(identity(self.element(*recode, element)?)?);
                    Slot::Element.copy(out, element.bytes);
                }
                for operand in operands {
                    let element = self.operand(*recode, operand)?;
                    if held.insert(identity(element.clone())?) {
                        Slot::Element.copy(out, &element);
                    }
                }
                array.close(out, Flags::default(), &[]);
            }
            FieldChange::RemoveAll(..) if old.data == Data::Null => slot.copy(out, old.bytes),
            FieldChange::RemoveAll(recode, operands) => {
                let unwanted = operands.iter().map(|it| identity(self.operand(*recode, it)?));
                let unwanted = unwanted.collect::<Result<HashSet<_>, _>>()?;
                let array = slot.open(out, ARRAY);
                for element in old.as_list()? {
                    if !unwanted.contains(&identity(self.element(*recode, element)?)?) {
                        Slot::Element.copy(out, element.bytes);
                    }
                }
                array.close(out, Flags::default(), &[]);
            }
        }
        Ok(())
    }

    /// A plain integer stops at its ends, but a decimal is never changed to fit.
    fn require_in_range(&self, old: Data<'_>) -> Result<(), ValueError> {
        if let FieldChange::Number(NumberChange::Increment, Amount::Integer(amount)) = self.change
            && let Data::Integer(old) = old
            && old.checked_add(*amount).is_none()
            && self.path.info().is_some_and(|field| field.form.scale.is_some())
        {
            return Err(ValueError::custom("the sum is past the range of the decimal"));
        }
        Ok(())
    }

    fn operand(&self, recode: Recode, operand: &[u8]) -> Result<Vec<u8>, ValueError> {
        recode.operand(operand, &WriteContext::for_merge(self.partition), Index::Yes)
    }

    /// An element as it would be encoded if it were an operand.
    fn element(&self, recode: Recode, element: Raw<'_>) -> Result<Vec<u8>, ValueError> {
        let context = WriteContext::for_merge(self.partition);
        recode.0(ReadContext::new(self.partition).value(element), &context, Index::Yes)
    }
}

/// Equal for elements that count as the same.
#[derive(PartialEq, Eq, Hash)]
enum Identity {
    Zero,
    NotANumber,
    Encoded(Vec<u8>),
}

fn identity(encoded: Vec<u8>) -> Result<Identity, ValueError> {
    Ok(match Raw::parse(&encoded)?.data {
        Data::Double(bits) if f64::from_bits(bits) == 0.0 => Identity::Zero,
        Data::Double(bits) if f64::from_bits(bits).is_nan() => Identity::NotANumber,
        _ => Identity::Encoded(encoded),
    })
}

impl NumberChange {
    /// `old` is of the type of `amount`, or null.
    fn result(self, old: Data<'_>, amount: Amount) -> Data<'static> {
        match (old, amount) {
            (Data::Integer(old), Amount::Integer(amount)) => Data::Integer(match self {
                Self::Increment => old.saturating_add(amount),
                Self::RaiseTo => old.max(amount),
                Self::LowerTo => old.min(amount),
            }),
            (Data::Double(old), Amount::Double(amount)) => {
                let old = f64::from_bits(old);
                let new = match self {
                    _ if old.is_nan() => old,
                    Self::Increment => old + amount,
                    Self::RaiseTo if amount <= old => old,
                    Self::LowerTo if amount >= old => old,
                    Self::RaiseTo | Self::LowerTo => amount,
                };
                Data::Double(new.to_bits())
            }
            (_, Amount::Integer(amount)) => Data::Integer(amount),
            (_, Amount::Double(amount)) => Data::Double(amount.to_bits()),
        }
    }
}
