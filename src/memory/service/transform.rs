//! Changes that the service computes from the stored value.

use std::cmp::Ordering;

use crate::memory::check;
use crate::memory::mask::PropertyPath;
use crate::memory::number::Numeric;
use crate::memory::status::{Result, Status, require};
use crate::memory::store::Database;
use crate::memory::wire::{self, Properties};
use crate::pb;
use crate::pb::property_transform::{ServerValue, TransformType};
use crate::pb::value::ValueType;
use crate::query::sort_key::sort_key;

pub(super) struct CheckedTransform {
    path: PropertyPath,
    operation: TransformOperation,
}

enum TransformOperation {
    RequestTime,
    /// Combines the stored number, if there is one, with the operand. `None` keeps the stored one.
    Arithmetic {
        operand: Numeric,
        unindexed: bool,
        combine: fn(Numeric, Numeric) -> Option<Numeric>,
    },
    Append(Vec<pb::Value>),
    Remove(Vec<pb::Value>),
}

impl CheckedTransform {
    pub fn parse(transform: pb::PropertyTransform, database: &Database) -> Result<Self> {
        let path = PropertyPath::parse(&transform.property)?;
        let arithmetic = |value: pb::Value, combine| {
            let operand = value.value_type.as_ref().and_then(Numeric::of);
            let operand =
                operand.ok_or_else(|| Status::invalid("The operand must be a number."))?;
            Ok::<_, Status>(TransformOperation::Arithmetic {
                operand,
                unindexed: value.exclude_from_indexes,
                combine,
            })
        };
        let elements = |mut array: pb::ArrayValue| {
            check::elements(&mut array.values, database, path.depth()).map(|()| array.values)
        };
        let operation = match transform.transform_type {
            Some(TransformType::SetToServerValue(value)) => {
                require!(value == ServerValue::RequestTime as i32, "The server value is unknown.");
                TransformOperation::RequestTime
            }
            Some(TransformType::Increment(by)) => arithmetic(by, |a, b| Some(a.saturating_add(b)))?,
            Some(TransformType::Maximum(of)) => {
                arithmetic(of, |a, b| extreme(a, b, Ordering::Greater))?
            }
            Some(TransformType::Minimum(of)) => {
                arithmetic(of, |a, b| extreme(a, b, Ordering::Less))?
            }
            Some(TransformType::AppendMissingElements(array)) => {
                TransformOperation::Append(elements(array)?)
            }
            Some(TransformType::RemoveAllFromArray(array)) => {
                TransformOperation::Remove(elements(array)?)
            }
            None => return Err(Status::invalid("A transform has no type.")),
        };
        Ok(Self { path, operation })
    }

    /// What it counts towards the limit on transforms.
    pub fn weight(&self) -> usize {
        match &self.operation {
            TransformOperation::Append(elements) | TransformOperation::Remove(elements) => {
                elements.len().max(1)
            }
            TransformOperation::RequestTime | TransformOperation::Arithmetic { .. } => 1,
        }
    }

    /// Applies it in a commit at `time`, and returns its result.
    pub fn apply(self, properties: &mut Properties, time: i64) -> pb::Value {
        let stored = self.path.get(properties);
        let old = stored.and_then(|value| value.value_type.as_ref());
        let mut values = match old {
            Some(ValueType::ArrayValue(array)) => array.values.clone(),
            _ => Vec::new(),
        };
        let new = match self.operation {
            TransformOperation::RequestTime => {
                wire::value(ValueType::TimestampValue(wire::timestamp(time - time % 1_000)))
            }
            TransformOperation::Arithmetic { operand, unindexed, combine } => {
                match old.and_then(Numeric::of).map_or(Some(operand), |old| combine(old, operand)) {
                    Some(new) => pb::Value { exclude_from_indexes: unindexed, ..new.into_value() },
                    None => return stored.cloned().unwrap_or_default(),
                }
            }
            TransformOperation::Append(elements) => {
                for element in elements {
                    if !values.iter().any(|value| equivalent(value, &element)) {
                        values.push(element);
                    }
                }
                wire::value(ValueType::ArrayValue(pb::ArrayValue { values }))
            }
            TransformOperation::Remove(elements) => {
                values.retain(|value| !elements.iter().any(|element| equivalent(value, element)));
                wire::value(ValueType::ArrayValue(pb::ArrayValue { values }))
            }
        };
        let result = match new.value_type {
            Some(ValueType::ArrayValue(_)) => wire::value(ValueType::NullValue(0)),
            _ => new.clone(),
        };
        self.path.set(properties, Some(new), &Properties::new());
        result
    }
}

/// The operand, if it lies on the `wanted` side of the stored number. NaN beats all.
fn extreme(stored: Numeric, operand: Numeric, wanted: Ordering) -> Option<Numeric> {
    let wins = operand.compare(stored).map_or(!stored.as_f64().is_nan(), |side| side == wanted);
    wins.then_some(operand)
}

/// Equal as array transforms see it: 3 is 3.0, and NaN is NaN.
fn equivalent(a: &pb::Value, b: &pb::Value) -> bool {
    let Some(a_type) = &a.value_type else { return false };
    let Some(b_type) = &b.value_type else { return false };
    let numbers = Numeric::of(a_type).zip(Numeric::of(b_type));
    numbers.is_some_and(|(a, b)| a.compare(b) == Some(Ordering::Equal))
        || (std::mem::discriminant(a_type) == std::mem::discriminant(b_type)
            && sort_key(a) == sort_key(b))
}
