//! Counts, sums and averages, as plain values.

use std::fmt;
use std::marker::PhantomData;

use super::field::Field;
use super::markers::{Number, PlainIndex};
use super::path::FieldPath;
use crate::error::{Error, ErrorKind, Result};
use crate::model::form::Base;
use crate::model::{Entity, Property, Value};

/// One count, sum or average over a query's entities of the model `E`, whose result is an `O`.
pub struct Aggregate<E, O> {
    aggregation: Aggregation,
    types: PhantomData<fn() -> (E, O)>,
}

#[doc(hidden)]
#[derive(Debug, Clone)]
pub enum Aggregation {
    Count { up_to: Option<u64> },
    Sum(FieldPath),
    Average(FieldPath),
}

impl Aggregation {
    pub(crate) fn is_count(&self) -> bool {
        matches!(self, Self::Count { .. })
    }

    pub(crate) fn field(&self) -> Option<&FieldPath> {
        match self {
            Self::Count { .. } => None,
            Self::Sum(field) | Self::Average(field) => Some(field),
        }
    }
}

impl<E, O> Aggregate<E, O> {
    fn new(aggregation: Aggregation) -> Self {
        Self { aggregation, types: PhantomData }
    }
}

impl<E> Aggregate<E, u64> {
    /// How many entities there are.
    pub fn count() -> Self {
        Self::new(Aggregation::Count { up_to: None })
    }

    /// How many entities there are, but no more than `most`, which also bounds the cost.
    pub fn count_up_to(most: u64) -> Self {
        Self::new(Aggregation::Count { up_to: Some(most) })
    }
}

impl<E: Entity, V: Property, I> Field<E, V, I> {
    /// The sum of this field, which is zero over no values. One of integers that passes `i64` is
    /// an error.
    pub fn sum(&self) -> Aggregate<E, V::Sum>
    where
        I: PlainIndex,
        V: Number,
    {
        Aggregate::new(Aggregation::Sum(self.path.clone()))
    }

    /// The mean of this field, which is `None` over no values. That of `Duration`s is in seconds.
    pub fn avg(&self) -> Aggregate<E, Option<f64>>
    where
        I: PlainIndex,
        V: Number,
    {
        Aggregate::new(Aggregation::Average(self.path.clone()))
    }
}

/// What `Query::aggregate` takes: one [`Aggregate`], or a tuple of up to five.
pub trait Aggregates<E> {
    /// The results, in the same shape.
    type Output;

    #[doc(hidden)]
    fn aggregations(&self) -> Vec<Aggregation>;

    #[doc(hidden)]
    fn read(&self, results: &mut dyn Iterator<Item = Value>) -> Result<Self::Output>;
}

impl<E, O: Property> Aggregates<E> for Aggregate<E, O> {
    type Output = O;

    fn aggregations(&self) -> Vec<Aggregation> {
        vec![self.aggregation.clone()]
    }

    fn read(&self, results: &mut dyn Iterator<Item = Value>) -> Result<O> {
        let wants_float = O::FORM.base == Base::Float;
        let field = self.aggregation.field().and_then(FieldPath::info);
        let scale = field.and_then(|field| field.form.scale);
        let units_in_one = 10f64.powi(scale.unwrap_or(0) as i32);
        match results.next().unwrap_or_default() {
            Value::Integer(units) if wants_float => Value::Double(units as f64 / units_in_one).to(),
            Value::Double(units) if wants_float => Value::Double(units / units_in_one).to(),
            // The service turns to doubles when a sum of integers overflows, and those are rounded.
            Value::Double(_) => Err(Error::new(
                ErrorKind::Decode,
                "a sum of integers passed the range of `i64`, or took in a double",
            )),
            result => result.to(),
        }
    }
}

macro_rules! tuples {
    ($(($($member:ident $at:tt),*))*) => {$(
        impl<E, $($member: Property),*> Aggregates<E> for ($(Aggregate<E, $member>,)*) {
            type Output = ($($member,)*);

            fn aggregations(&self) -> Vec<Aggregation> {
                vec![$(self.$at.aggregation.clone()),*]
            }

            fn read(&self, results: &mut dyn Iterator<Item = Value>) -> Result<Self::Output> {
                Ok(($(self.$at.read(results)?,)*))
            }
        }
    )*};
}

tuples!((A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, F 4));

impl<E, O> Clone for Aggregate<E, O> {
    fn clone(&self) -> Self {
        Self::new(self.aggregation.clone())
    }
}

impl<E, O> fmt::Debug for Aggregate<E, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Aggregate")
            .field("field", &self.aggregation.field().map(|it| &it.name))
            .finish_non_exhaustive()
    }
}
