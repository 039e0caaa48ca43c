//! Edits of single fields, as data.
//!
//! `apply` makes them on a value that was read, and so says what each means. `blind` knows when the
//! service is certain to do the same by itself, and builds that write.

mod apply;
mod blind;

use std::fmt;
use std::marker::PhantomData;

pub(crate) use self::apply::apply;
pub(crate) use self::blind::{BlindWrite, MAX_TRANSFORMS, is_blind};
use super::field::Field;
use super::markers::{Arithmetic, Indexed, List, Operand};
use super::path::FieldPath;
use crate::error::{Error, ErrorKind, Result};
use crate::model::codec::read::ReadContext;
use crate::model::codec::write::WriteContext;
use crate::model::entity::Index;
use crate::model::form::Base;
use crate::model::{Entity, Property, Value, ValueError, ValueReader};
use crate::wire::raw::Raw;

/// An edit of one field of the model `E`.
///
/// It comes from a field's handle, and is applied by
/// [`Datastore::transform`](crate::Datastore::transform). It gives what the same edit would give in
/// [`update`](crate::Datastore::update).
pub struct Transform<E> {
    path: FieldPath,
    change: Result<FieldChange>,
    model: PhantomData<fn() -> E>,
}

#[derive(Clone)]
enum FieldChange {
    Set(Recode, Vec<u8>),
    Number(NumberChange, Amount),
    AddMissing(Recode, Vec<Vec<u8>>),
    RemoveAll(Recode, Vec<Vec<u8>>),
    ServerTime,
}

#[derive(Clone, Copy)]
enum NumberChange {
    Increment,
    RaiseTo,
    LowerTo,
}

#[derive(Clone, Copy)]
enum Amount {
    Integer(i64),
    Double(f64),
}

/// Reads a value as the type of a field or of its elements, and encodes it as that type does.
#[derive(Clone, Copy)]
struct Recode(fn(ValueReader<'_>, &WriteContext<'_>, Index) -> Result<Vec<u8>, ValueError>);

impl Recode {
    fn of<V: Property>() -> Self {
        Self(|value, context, index| context.value(&V::read(value)?, index))
    }

    /// For what [`Operand::encoded`] gave.
    fn operand(
        self,
        operand: &[u8],
        context: &WriteContext<'_>,
        index: Index,
    ) -> Result<Vec<u8>, ValueError> {
        self.0(ReadContext::detached().value(Raw::parse(operand)?), context, index)
    }
}

impl<E: Entity, V: Property, I> Field<E, V, I> {
    /// Gives the field this value.
    pub fn set(&self, value: impl Operand<V>) -> Transform<E> {
        self.transform(self.encode(value).map(|value| FieldChange::Set(Recode::of::<V>(), value)))
    }

    /// Adds `amount`, which may be negative. `None` counts as zero. An integer stops at the ends of
    /// `i64`, as with `saturating_add`, and a decimal past its range is
    /// [`InvalidValue`](ErrorKind::InvalidValue).
    pub fn increment(&self, amount: impl Operand<V>) -> Transform<E>
    where
        V: Arithmetic,
    {
        self.arithmetic(NumberChange::Increment, amount)
    }

    /// Raises the field to `value` if it is less, or `None`. If either is NaN, so is the result.
    pub fn raise_to(&self, value: impl Operand<V>) -> Transform<E>
    where
        V: Arithmetic,
    {
        self.arithmetic(NumberChange::RaiseTo, value)
    }

    /// Lowers the field to `value` if it is greater, or `None`. If either is NaN, so is the result.
    pub fn lower_to(&self, value: impl Operand<V>) -> Transform<E>
    where
        V: Arithmetic,
    {
        self.arithmetic(NumberChange::LowerTo, value)
    }

    /// Appends those of `values` that the list does not hold. Here NaN equals NaN.
    pub fn add_missing(
        &self,
        values: impl IntoIterator<Item = impl Operand<V::Item>>,
    ) -> Transform<E>
    where
        V: List,
    {
        self.elements(FieldChange::AddMissing, values)
    }

    /// Removes every element that equals one of `values`. Here NaN equals NaN.
    pub fn remove_all(
        &self,
        values: impl IntoIterator<Item = impl Operand<V::Item>>,
    ) -> Transform<E>
    where
        V: List,
    {
        self.elements(FieldChange::RemoveAll, values)
    }

    /// Sets a timestamp to the service's time, in milliseconds.
    pub fn set_to_server_time(&self) -> Transform<E> {
        self.transform(if V::FORM.base == Base::Time && !V::FORM.list {
            Ok(FieldChange::ServerTime)
        } else {
            Err(self.refusal("is not a timestamp"))
        })
    }

    /// Transforms something inside a struct, an enum or a list that has no index, and so has no
    /// handles of its own for what it holds.
    ///
    /// ```
    /// # use typed_datastore::{Entity, Property};
    /// #[derive(Entity)]
    /// struct Player {
    ///     address: Address,
    ///     scores: Vec<i64>,
    /// }
    ///
    /// #[derive(Property)]
    /// struct Address {
    ///     city: String,
    /// }
    ///
    /// let f = Player::fields();
    /// let moved = f.address().inside(|address| address.city().set("Paris"));
    /// let bonus = f.scores().inside(|scores| scores.element().increment(1));
    /// ```
    pub fn inside(
        &self,
        transform: impl FnOnce(Field<E, V, Indexed>) -> Transform<E>,
    ) -> Transform<E> {
        transform(Field::at(self.path.clone()))
    }

    fn arithmetic(&self, change: NumberChange, operand: impl Operand<V>) -> Transform<E> {
        let amount = Operand::value(operand).and_then(|operand| match operand {
            Value::Integer(integer) => Ok(Amount::Integer(integer)),
            Value::Double(double) => Ok(Amount::Double(double)),
            _ => Err(self.refusal("cannot be incremented by `None`, or raised or lowered to it")),
        });
        self.transform(amount.map(|amount| FieldChange::Number(change, amount)))
    }

    fn elements<T: Property>(
        &self,
        change: fn(Recode, Vec<Vec<u8>>) -> FieldChange,
        values: impl IntoIterator<Item = impl Operand<T>>,
    ) -> Transform<E> {
        if !V::FORM.list {
            return self.transform(Err(self.refusal("is a byte string, which has no elements")));
        }
        let values = values.into_iter().map(|value| self.encode(value)).collect::<Result<_>>();
        self.transform(values.map(|values| change(Recode::of::<T>(), values)))
    }

    fn encode<T>(&self, operand: impl Operand<T>) -> Result<Vec<u8>> {
        Operand::encoded(operand).map_err(|error| {
            error.in_property(self.path.name.as_bytes()).into_keyless_error(ErrorKind::InvalidValue)
        })
    }

    fn transform(&self, change: Result<FieldChange>) -> Transform<E> {
        let change = match self.path.info() {
            Some(_) => change,
            None => Err(self.refusal("is no field of a model, so it cannot be transformed")),
        };
        Transform { path: self.path.clone(), change, model: PhantomData }
    }

    fn refusal(&self, reason: &str) -> Error {
        Error::misuse(format!("{:?} {reason}", self.path.name)).with_property(&*self.path.name)
    }
}

impl<E> Transform<E> {
    /// Fails if it could not be made.
    pub(crate) fn check(&self) -> Result<()> {
        self.change().map(drop)
    }

    pub(crate) fn needs_server_time(&self) -> bool {
        matches!(self.change, Ok(FieldChange::ServerTime))
    }

    fn change(&self) -> Result<&FieldChange> {
        self.change.as_ref().map_err(Error::clone)
    }
}

impl<E> Clone for Transform<E> {
    fn clone(&self) -> Self {
        Self { path: self.path.clone(), change: self.change.clone(), model: PhantomData }
    }
}

impl<E> fmt::Debug for Transform<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transform").field("field", &self.path.name).finish_non_exhaustive()
    }
}
