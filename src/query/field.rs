//! Typed handles for a model's fields.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;

use super::KEY;
use super::filter::{Arity, Comparison, Filter, Node, Order, Target};
use super::index::Direction;
use super::markers::{HasScope, InScope, Indexed, List, Nested, Operand, PlainIndex, Queryable};
use super::plan::floats;
use crate::error::{Error, Result};
use crate::model::companion::{Companion, CompanionKind};
use crate::model::entity::FieldInfo;
use crate::model::form::Base;
use crate::model::{Entity, Key, Property, Record, Value};

/// A field of the model `E` that holds a `V` and is indexed as `I` says.
///
/// Handles come from the model's `fields()`. They make [`Filter`]s, [`Order`]s,
/// [`Aggregate`](super::Aggregate)s and [`Transform`](super::Transform)s.
///
/// The service leaves an entity out of a query if a property that the query filters or sorts by is
/// missing from it. Null is a value, and sorts before all others.
pub struct Field<E, V, I> {
    pub(super) path: Cow<'static, str>,
    pub(super) info: &'static FieldInfo,
    pub(super) default: Option<fn() -> V>,
    arity: Arity,
    /// Whether other languages may have stored integers among its doubles.
    mixed_numbers: bool,
    scope: Option<Result<Value>>,
    types: PhantomData<fn() -> (E, I)>,
}

/// Where in an entity a set of handles points.
#[doc(hidden)]
#[derive(Debug)]
pub struct Prefix {
    path: String,
    arity: Arity,
}

impl Prefix {
    pub const fn root() -> Self {
        Self { path: String::new(), arity: Arity::One }
    }

    pub fn field<E: Entity, V, I>(
        &self,
        info: &'static FieldInfo,
        default: Option<fn() -> V>,
    ) -> Field<E, V, I> {
        let path = match self.path.as_str() {
            "" => Cow::Borrowed(info.name),
            path => Cow::Owned(format!("{path}.{}", info.name)),
        };
        let arity = if info.form.list { Arity::Many } else { self.arity };
        let mixed_numbers = E::SCHEMA.shared && info.form.base == Base::Float;
        Field { path, info, default, arity, mixed_numbers, scope: None, types: PhantomData }
    }

    pub fn variant<E: Entity>(&self, tag: &'static FieldInfo, name: &str) -> Filter<E> {
        self.field::<E, String, Indexed>(tag, None).eq(name)
    }
}

impl<E: Entity> Field<E, Key<E>, Indexed> {
    /// The entity's key. `fields().key()` is the same, unless the model has a field of that name.
    pub fn key() -> Self {
        Prefix::root().field(const { &FieldInfo::indexed(KEY, Key::<E>::FORM) }, None)
    }
}

impl Record {
    /// A handle for querying records by a property, which must be indexed. `a.b` is the property
    /// `b` of the embedded entity `a`. On an array, a comparison matches if any element does.
    pub fn field(name: impl Into<String>) -> Field<Self, Value, Indexed> {
        let any = Prefix::root().field(const { &FieldInfo::indexed("", Value::FORM) }, None);
        Field { path: Cow::Owned(name.into()), arity: Arity::Unknown, ..any }
    }
}

impl<E: Entity, V: Property, I> Field<E, V, I> {
    /// Matches entities in which the field equals `value`.
    pub fn eq(&self, value: impl Operand<V>) -> Filter<E>
    where
        I: Queryable,
    {
        self.compare(Comparison::Eq, value.value())
    }

    /// Matches values less than `value`.
    pub fn lt(&self, value: impl Operand<V>) -> Filter<E>
    where
        I: Queryable,
    {
        self.compare(Comparison::Lt, value.value())
    }

    /// Matches values up to and including `value`.
    pub fn le(&self, value: impl Operand<V>) -> Filter<E>
    where
        I: Queryable,
    {
        self.compare(Comparison::Le, value.value())
    }

    /// Matches values greater than `value`.
    pub fn gt(&self, value: impl Operand<V>) -> Filter<E>
    where
        I: Queryable,
    {
        self.compare(Comparison::Gt, value.value())
    }

    /// Matches values from `value` up.
    pub fn ge(&self, value: impl Operand<V>) -> Filter<E>
    where
        I: Queryable,
    {
        self.compare(Comparison::Ge, value.value())
    }

    /// Matches values other than `value`.
    pub fn ne(&self, value: impl Operand<V>) -> Filter<E>
    where
        I: PlainIndex,
    {
        self.not_in([value])
    }

    /// Matches any of `values`, and nothing if there are none. Past the service's 30 the query is
    /// split, up to 3,000.
    pub fn is_in(&self, values: impl IntoIterator<Item = impl Operand<V>>) -> Filter<E>
    where
        I: PlainIndex,
    {
        self.among(values.into_iter().map(Operand::value), Target::one_of)
    }

    /// Matches values that are none of `values`.
    pub fn not_in(&self, values: impl IntoIterator<Item = impl Operand<V>>) -> Filter<E>
    where
        I: PlainIndex,
    {
        self.among(values.into_iter().map(Operand::value), Target::none_of)
    }

    /// Matches strings that start with `prefix`.
    pub fn starts_with<'a>(&self, prefix: &'a str) -> Filter<E>
    where
        I: Queryable,
        &'a str: Operand<V>,
    {
        let from = self.compare(Comparison::Ge, Ok(prefix.into()));
        match successor(prefix) {
            Some(end) => from.and(self.compare(Comparison::Lt, Ok(end.into()))),
            None => from,
        }
    }

    /// Sorts by this field, least first.
    pub fn asc(&self) -> Order<E>
    where
        I: Queryable,
    {
        self.order(Direction::Ascending)
    }

    /// Sorts by this field, greatest first.
    pub fn desc(&self) -> Order<E>
    where
        I: Queryable,
    {
        self.order(Direction::Descending)
    }

    /// Matches lists that hold `value`.
    pub fn contains(&self, value: impl Operand<V::Item>) -> Filter<E>
    where
        I: PlainIndex,
        V: List,
    {
        self.element().eq(value)
    }

    /// Matches lists that hold any of `values`.
    pub fn contains_any(&self, values: impl IntoIterator<Item = impl Operand<V::Item>>) -> Filter<E>
    where
        I: PlainIndex,
        V: List,
    {
        self.element().is_in(values)
    }

    /// A list's elements, for other comparisons. One element must meet all of a query's ranges.
    pub fn element(&self) -> Field<E, V::Item, Indexed>
    where
        I: PlainIndex,
        V: List,
    {
        self.retyped(None)
    }

    /// The handles of an embedded struct's fields.
    pub fn fields(&self) -> V::Fields<E>
    where
        I: PlainIndex,
        V: Nested,
    {
        V::fields(Prefix { path: self.path.to_string(), arity: self.arity })
    }

    /// Keeps a query to the entities whose scope field equals `scope`.
    pub fn within(&self, scope: impl Operand<I::Scope>) -> Field<E, V, InScope>
    where
        I: HasScope,
    {
        Field { scope: Some(scope.value()), ..self.retyped(self.default) }
    }

    /// Vouches that a `shared` model's float field holds no integers, such as Node writes for
    /// whole numbers, so that it can be sorted.
    pub fn doubles_only(self) -> Self {
        Self { mixed_numbers: false, ..self }
    }

    pub(crate) fn path(&self) -> &str {
        &self.path
    }

    fn retyped<W, J>(&self, default: Option<fn() -> W>) -> Field<E, W, J> {
        let Self { info, arity, mixed_numbers, .. } = *self;
        let path = self.path.clone();
        let scope = self.scope.clone();
        Field { path, info, default, arity, mixed_numbers, scope, types: PhantomData }
    }

    fn plain(&self) -> Target {
        Target::Property { path: self.path.clone(), arity: self.arity }
    }

    fn target(&self) -> Result<Target>
    where
        I: Queryable,
    {
        let scope = self.scope.clone().transpose()?;
        if scope.is_none() && !I::SHARDED {
            return Ok(self.plain());
        }
        let serves = |companion: &&Companion<'_>| match companion.kind {
            CompanionKind::Scope(_) => scope.is_some(),
            CompanionKind::Shards(_) => scope.is_none(),
            CompanionKind::Expiry(_) => false,
        };
        let mut companions = E::SCHEMA.companions.iter().filter(serves);
        match companions.find(|companion| companion.field == self.path) {
            Some(companion) => Ok(Target::Companion { companion: *companion, scope }),
            None => Err(Error::invalid_query(format!("{:?} has no such index", self.path))),
        }
    }

    fn comparable(&self, value: Result<Value>) -> Result<Value> {
        match value.map_err(|error| error.context(format_args!("filter on {:?}", self.path)))? {
            Value::Array(_) | Value::Record(_) => Err(Error::invalid_query(format!(
                "{:?} cannot be compared as a whole: use `contains` for a list, and `fields` for a struct",
                self.path
            ))),
            value => Ok(value),
        }
    }

    fn compare(&self, comparison: Comparison, value: Result<Value>) -> Filter<E>
    where
        I: Queryable,
    {
        Filter::from_node(self.target().and_then(|target| {
            Ok(match self.comparable(value)? {
                Value::Double(double) if self.mixed_numbers => {
                    floats::compare(&target, comparison, double)
                }
                value => target.compare(comparison, value),
            })
        }))
    }

    fn among(
        &self,
        values: impl Iterator<Item = Result<Value>>,
        condition: fn(Target, Vec<Value>) -> Node,
    ) -> Filter<E> {
        let values: Result<Vec<_>> = values.map(|value| self.comparable(value)).collect();
        let values =
            values.map(|it| if self.mixed_numbers { floats::with_integers(it) } else { it });
        Filter::from_node(values.map(|values| condition(self.plain(), values)))
    }

    fn order(&self, direction: Direction) -> Order<E>
    where
        I: Queryable,
    {
        let target = if self.mixed_numbers {
            Err(Error::invalid_query(format!(
                "{:?} cannot be sorted: Node stores whole floats as integers, which sort before \
                 every double; if this field holds none, say so with `doubles_only()`",
                self.path
            )))
        } else {
            self.target()
        };
        Order::new(target, direction)
    }
}

impl<E: Entity, V: Property, I> Field<E, Option<V>, I> {
    /// Matches entities in which the field is null. The service cannot find those that lack it.
    pub fn is_null(&self) -> Filter<E>
    where
        I: Queryable,
    {
        self.compare(Comparison::Eq, Ok(Value::Null))
    }

    /// Matches entities in which the field has a value.
    pub fn is_not_null(&self) -> Filter<E>
    where
        I: Queryable,
    {
        self.compare(Comparison::Gt, Ok(Value::Null))
    }
}

impl<E: Entity, V: Property> Field<E, V, InScope> {
    /// Matches the whole scope, for a query with no range or order, such as a count.
    pub fn all(&self) -> Filter<E> {
        self.compare(Comparison::Ge, Ok(Value::Null))
    }
}

/// The least string above all that start with `prefix`.
fn successor(prefix: &str) -> Option<String> {
    let mut end = prefix.trim_end_matches(char::MAX).to_owned();
    let last = end.pop()?;
    end.extend((last..=char::MAX).nth(1));
    Some(end)
}

impl<E: Entity, V: Property, I> Clone for Field<E, V, I> {
    fn clone(&self) -> Self {
        self.retyped(self.default)
    }
}

impl<E, V, I> fmt::Debug for Field<E, V, I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Field").field(&self.path).finish()
    }
}
