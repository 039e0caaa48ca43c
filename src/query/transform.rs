//! Changes that the service applies to a stored value by itself.

use std::fmt;
use std::marker::PhantomData;

use super::field::Field;
use super::markers::{Arithmetic, List, Operand, Transformable};
use super::plan::messages;
use crate::error::{Error, Result};
use crate::model::companion::CompanionKind;
use crate::model::entity::FieldInfo;
use crate::model::form::Base;
use crate::model::{Entity, Property, Value};
use crate::pb;
use crate::pb::property_transform::{ServerValue, TransformType};
use crate::wire::partition::Partition;

/// A change to one field of the model `E` that needs no read, and so cannot conflict.
///
/// It comes from a field's handle, and is applied by
/// [`Datastore::transform`](crate::Datastore::transform).
pub struct Transform<E> {
    field: &'static FieldInfo,
    change: Result<FieldChange>,
    model: PhantomData<fn() -> E>,
}

#[derive(Clone)]
enum FieldChange {
    Number(fn(pb::Value) -> TransformType, Value),
    Elements(fn(pb::ArrayValue) -> TransformType, Vec<Value>),
    ServerTime,
}

impl<E: Entity, V: Property, I> Field<E, V, I> {
    /// Adds `amount`, which may be negative. Integers stop at the ends of `i64`.
    pub fn increment(&self, amount: impl Operand<V>) -> Transform<E>
    where
        I: Transformable,
        V: Arithmetic,
    {
        self.arithmetic(TransformType::Increment, amount.value())
    }

    /// Raises the field to `value` if it is less.
    pub fn raise_to(&self, value: impl Operand<V>) -> Transform<E>
    where
        I: Transformable,
        V: Arithmetic,
    {
        self.arithmetic(TransformType::Maximum, value.value())
    }

    /// Lowers the field to `value` if it is greater.
    pub fn lower_to(&self, value: impl Operand<V>) -> Transform<E>
    where
        I: Transformable,
        V: Arithmetic,
    {
        self.arithmetic(TransformType::Minimum, value.value())
    }

    /// Appends those of `values` that the list does not hold.
    pub fn add_missing(
        &self,
        values: impl IntoIterator<Item = impl Operand<V::Item>>,
    ) -> Transform<E>
    where
        I: Transformable,
        V: List,
    {
        self.elements(TransformType::AppendMissingElements, values.into_iter().map(Operand::value))
    }

    /// Removes every element that equals one of `values`.
    pub fn remove_all(
        &self,
        values: impl IntoIterator<Item = impl Operand<V::Item>>,
    ) -> Transform<E>
    where
        I: Transformable,
        V: List,
    {
        self.elements(TransformType::RemoveAllFromArray, values.into_iter().map(Operand::value))
    }

    /// Sets a timestamp to the service's time, in milliseconds.
    pub fn set_to_server_time(&self) -> Transform<E>
    where
        I: Transformable,
    {
        let is_time = self.info().form.base == Base::Time && !self.info().form.list;
        self.transform(if is_time {
            Ok(FieldChange::ServerTime)
        } else {
            Err(self.refusal("it is not a timestamp"))
        })
    }

    fn arithmetic(
        &self,
        operation: fn(pb::Value) -> TransformType,
        operand: Result<Value>,
    ) -> Transform<E> {
        self.transform(operand.and_then(|operand| match operand {
            Value::Null => Err(self.refusal("the operand is `None`")),
            operand => Ok(FieldChange::Number(operation, operand)),
        }))
    }

    fn elements(
        &self,
        operation: fn(pb::ArrayValue) -> TransformType,
        values: impl Iterator<Item = Result<Value>>,
    ) -> Transform<E> {
        self.transform(match self.info().form {
            form if !form.list => Err(self.refusal("it is a byte string")),
            form if form.is_embedded() => Err(self.refusal("its elements are structs")),
            _ => {
                values.collect::<Result<_>>().map(|values| FieldChange::Elements(operation, values))
            }
        })
    }

    fn transform(&self, change: Result<FieldChange>) -> Transform<E> {
        let change =
            change.and_then(|change| self.info().require_index_specified().map(|()| change));
        let change = match self.obstacle() {
            Some(reason) => Err(self.refusal(reason)),
            None => change,
        };
        Transform { field: self.info(), change, model: PhantomData }
    }

    /// Why the service, which knows nothing of the model, would leave a wrong entity.
    fn obstacle(&self) -> Option<&'static str> {
        let name = self.info().name;
        let mut companions = E::SCHEMA.companions.iter();
        let is_blank =
            |value| [Value::Null, 0.into(), 0.0.into(), Value::Array(Vec::new())].contains(&value);
        let has_own_default = self.info().form.base != Base::Time
            && self.info().default.is_some_and(|default| !default().is_ok_and(is_blank));
        if companions.any(|it| it.field == name || it.kind == CompanionKind::Scope(name)) {
            Some("a sharded, scoped or expiry index depends on it")
        } else if E::SCHEMA.validate.is_some() {
            Some("the model's `validate` would not see the result")
        } else if !self.info().aliases.is_empty() {
            Some("it may be stored under its `alias`")
        } else if has_own_default {
            Some("the service would start from zero, not from its `default`")
        } else if self.path.name.contains(['.', '\\']) {
            Some("it is inside a struct, or its name holds a `.` or `\\`")
        } else {
            None
        }
    }

    fn info(&self) -> &'static FieldInfo {
        self.path.info().unwrap_or(const { &FieldInfo::indexed("", Value::FORM) })
    }

    fn refusal(&self, reason: &str) -> Error {
        let message = format!(
            "{:?} cannot be transformed, as {reason}: edit it with `update`",
            self.path.name
        );
        Error::misuse(message).with_property(&*self.path.name)
    }
}

impl<E> Transform<E> {
    pub(crate) fn to_pb(&self, partition: &Partition) -> Result<pb::PropertyTransform> {
        let value = |value| messages::value(value, self.field.index, partition);
        let change = match self.change.as_ref().map_err(Error::clone)? {
            FieldChange::Number(operation, operand) => operation(value(operand)?),
            FieldChange::Elements(operation, values) => operation(pb::ArrayValue {
                values: values.iter().map(value).collect::<Result<_>>()?,
            }),
            FieldChange::ServerTime => {
                TransformType::SetToServerValue(ServerValue::RequestTime.into())
            }
        };
        Ok(pb::PropertyTransform {
            property: self.field.name.to_owned(),
            transform_type: Some(change),
        })
    }
}

impl<E> Clone for Transform<E> {
    fn clone(&self) -> Self {
        Self { change: self.change.clone(), ..*self }
    }
}

impl<E> fmt::Debug for Transform<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transform").field("field", &self.field.name).finish_non_exhaustive()
    }
}
