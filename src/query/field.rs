//! Typed handles for a model's fields.

use std::any::Any;
use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::OnceLock;

use super::filter::{Comparison, Filter, IndexChoice, Node, Order, Target, Test, VariantSet};
use super::index::Direction;
use super::markers::{
    HasScope, InScope, Indexed, List, Nested, Operand, PlainIndex, Queryable, Text,
};
use super::path::{FieldPath, Writers};
use super::prefix::Prefix;
use crate::error::Result;
use crate::model::companion::CompanionKind;
use crate::model::form::rules;
use crate::model::property::Floor;
use crate::model::variants::Variants;
use crate::model::{Entity, Key, Property, Record, Value};

/// A field of the model `E` that holds a `V` and is indexed as `I` says.
///
/// Handles come from the model's `fields()`. They make [`Filter`]s, [`Order`]s,
/// [`Aggregate`](super::Aggregate)s and [`Transform`](super::Transform)s. The handle of a struct or
/// of an enum with data derefs to the handles of what is in it.
///
/// A filter means what it would in Rust. A range passes only real values, so never `None` or NaN,
/// while `ne` and `not_in` pass both. A field inside a variant, an `Option` or a list passes no
/// filter where it does not exist.
pub struct Field<E, V, I> {
    pub(crate) path: FieldPath,
    scope: Option<Result<Value>>,
    /// The `V::Fields<E>` that it derefs to.
    inner: OnceLock<Box<dyn Any + Send + Sync>>,
    types: PhantomData<fn() -> (E, V, I)>,
}

/// Fails the build of the calling method if one of the [`rules`] rejects the type.
macro_rules! require {
    ($rule:ident, $ty:ty) => {
        const {
            if let Err(message) = rules::$rule(<$ty as Property>::FORM) {
                panic!("{}", message)
            }
        }
    };
}
pub(crate) use require;

impl<E, V, I> Field<E, V, I> {
    pub(super) fn at(path: FieldPath) -> Self {
        Self { path, scope: None, inner: OnceLock::new(), types: PhantomData }
    }

    fn retyped<W, J>(&self) -> Field<E, W, J> {
        Field { scope: self.scope.clone(), ..Field::at(self.path.clone()) }
    }
}

impl<E: Entity> Field<E, Key<E>, Indexed> {
    /// The entity's key. `fields().key()` is the same, unless the model has a field of that name.
    pub fn key() -> Self {
        Self::at(FieldPath::key())
    }
}

impl Record {
    /// A handle for querying records by a property, which must be indexed. `a.b` is the property
    /// `b` of the embedded entity `a`. On an array, a comparison matches if any element does, and an
    /// order leaves out the entities that lack the property.
    pub fn field(name: impl Into<String>) -> Field<Self, Value, Indexed> {
        Field::at(FieldPath::unmodelled(name.into()))
    }
}

impl<E: Entity, V: Property, I> Field<E, V, I> {
    /// Matches entities in which the field equals `value`.
    pub fn eq(&self, value: impl Operand<V>) -> Filter<E>
    where
        I: Queryable,
    {
        require!(comparable, V);
        self.test(self.operands([value]).map(Test::Among))
    }

    /// Matches values less than `value`.
    pub fn lt(&self, value: impl Operand<V>) -> Filter<E>
    where
        I: Queryable,
    {
        require!(ranged, V);
        self.compare(Comparison::Lt, Operand::value(value))
    }

    /// Matches values up to and including `value`.
    pub fn le(&self, value: impl Operand<V>) -> Filter<E>
    where
        I: Queryable,
    {
        require!(ranged, V);
        self.compare(Comparison::Le, Operand::value(value))
    }

    /// Matches values greater than `value`.
    pub fn gt(&self, value: impl Operand<V>) -> Filter<E>
    where
        I: Queryable,
    {
        require!(ranged, V);
        self.compare(Comparison::Gt, Operand::value(value))
    }

    /// Matches values from `value` up.
    pub fn ge(&self, value: impl Operand<V>) -> Filter<E>
    where
        I: Queryable,
    {
        require!(ranged, V);
        self.compare(Comparison::Ge, Operand::value(value))
    }

    /// Matches values other than `value`.
    pub fn ne(&self, value: impl Operand<V>) -> Filter<E>
    where
        I: PlainIndex,
    {
        require!(comparable, V);
        self.plain_test(self.operands([value]).map(Test::NotAmong))
    }

    /// Matches any of `values`, and nothing if there are none. Past the service's 30 the query is
    /// split, up to 3,000.
    pub fn is_in(&self, values: impl IntoIterator<Item = impl Operand<V>>) -> Filter<E>
    where
        I: PlainIndex,
    {
        require!(comparable, V);
        self.plain_test(self.operands(values).map(Test::Among))
    }

    /// Matches values that are none of `values`.
    pub fn not_in(&self, values: impl IntoIterator<Item = impl Operand<V>>) -> Filter<E>
    where
        I: PlainIndex,
    {
        require!(comparable, V);
        self.plain_test(self.operands(values).map(Test::NotAmong))
    }

    /// Matches strings that start with `prefix`.
    pub fn starts_with(&self, prefix: &str) -> Filter<E>
    where
        I: Queryable,
        V: Text,
    {
        let from = self.compare(Comparison::Ge, Ok(prefix.into()));
        match successor(prefix) {
            Some(end) => from.and(self.compare(Comparison::Lt, Ok(end.into()))),
            None => from,
        }
    }

    /// Sorts by this field, least first. `None` is the least, and so is a field that does not exist
    /// in an entity's variant. The elements of a list sort it by the least one that the filter passes.
    pub fn asc(&self) -> Order<E>
    where
        I: Queryable,
    {
        require!(sortable, V);
        Order::new(self.target(), Direction::Ascending)
    }

    /// Sorts by this field, greatest first.
    pub fn desc(&self) -> Order<E>
    where
        I: Queryable,
    {
        require!(sortable, V);
        Order::new(self.target(), Direction::Descending)
    }

    /// The name of an enum's variant, to sort alphabetically.
    pub fn by_name(&self) -> Field<E, String, I> {
        require!(named, V);
        self.retyped()
    }

    /// Matches lists that hold `value`.
    pub fn contains(&self, value: impl Operand<V::Item>) -> Filter<E>
    where
        I: PlainIndex,
        V: List,
    {
        require!(list, V);
        require!(comparable, V::Item);
        self.element().eq(value)
    }

    /// Matches lists that hold any of `values`.
    pub fn contains_any(&self, values: impl IntoIterator<Item = impl Operand<V::Item>>) -> Filter<E>
    where
        I: PlainIndex,
        V: List,
    {
        require!(list, V);
        require!(comparable, V::Item);
        self.element().is_in(values)
    }

    /// A list's elements, for a range, an order or a sum. One element must meet all the ranges that
    /// are joined by `and`.
    pub fn element(&self) -> Field<E, V::Item, Indexed>
    where
        I: PlainIndex,
        V: List,
    {
        require!(list, V);
        Field::at(self.path.elements())
    }

    /// Matches lists in which one element passes the whole of `filter`.
    ///
    /// The service finds the candidates and the client checks them, so this reads whole entities
    /// even for keys or a count.
    ///
    /// ```
    /// # use typed_datastore::{Entity, Property};
    /// #[derive(Entity)]
    /// struct Team {
    ///     #[datastore(index)]
    ///     members: Vec<Member>,
    /// }
    ///
    /// #[derive(Property)]
    /// struct Member {
    ///     #[datastore(index)]
    ///     user: String,
    ///     #[datastore(index)]
    ///     role: String,
    /// }
    ///
    /// let members = Team::fields().members();
    /// let run_by_eve = members.any(|member| member.user().eq("eve").and(member.role().eq("admin")));
    /// ```
    pub fn any(&self, filter: impl FnOnce(Field<E, V::Item, Indexed>) -> Filter<E>) -> Filter<E>
    where
        I: PlainIndex,
        V: List,
    {
        require!(list, V);
        let list = self.path.elements();
        let element = FieldPath { bound_steps: list.steps.len(), ..list.clone() };
        filter(Field::at(element))
            .wrapped(|filter| Node::Element { list, filter: Box::new(filter) })
    }

    /// Matches lists in which no element passes `filter`, and so empty ones too.
    ///
    /// No index can find those, so the client checks every entity that the rest of the query passes.
    pub fn none(&self, filter: impl FnOnce(Field<E, V::Item, Indexed>) -> Filter<E>) -> Filter<E>
    where
        I: PlainIndex,
        V: List,
    {
        require!(list, V);
        self.any(filter).wrapped(Node::not)
    }

    /// Matches lists that have an element.
    pub fn is_not_empty(&self) -> Filter<E>
    where
        I: PlainIndex,
        V: List,
    {
        require!(list, V);
        self.element().plain_test(Ok(Test::Exists))
    }

    /// The handles of an embedded struct's fields, or of an enum's variants and their fields.
    pub fn fields(&self) -> V::Fields<E>
    where
        I: PlainIndex,
        V: Nested,
    {
        V::fields(Prefix(self.path.clone()))
    }

    /// Keeps a query to the entities whose scope field equals `scope`.
    pub fn within(&self, scope: impl Operand<I::Scope>) -> Field<E, V, InScope>
    where
        I: HasScope,
    {
        Field { scope: Some(Operand::value(scope)), ..self.retyped() }
    }

    /// Vouches that a `shared` model's float field holds no integers, such as Node writes for
    /// whole numbers. A query then need not look for them, and sorts in one part.
    pub fn doubles_only(mut self) -> Self {
        if self.path.mixes_numbers() {
            self.path.writers = Writers::AnyWithDoubles;
        }
        self
    }

    fn target(&self) -> Result<Target>
    where
        I: Queryable,
    {
        let index = match self.scope.clone().transpose()? {
            Some(scope) => IndexChoice::Scoped(self.scope_field()?, scope),
            None if I::SHARDED => IndexChoice::Sharded,
            None => IndexChoice::Plain,
        };
        Ok(Target { field: self.path.clone(), index })
    }

    fn scope_field(&self) -> Result<&'static str> {
        let mut companions = E::SCHEMA.companions.iter().filter(|it| it.field == self.path.name);
        let scope = companions.find_map(|companion| match companion.kind {
            CompanionKind::Scope(scope) => Some(scope),
            _ => None,
        });
        scope.ok_or_else(|| self.path.refusal("has no scoped index"))
    }

    fn test(&self, test: Result<Test<Value>>) -> Filter<E>
    where
        I: Queryable,
    {
        Filter::from_node(self.target().and_then(|target| Ok(target.test(test?))))
    }

    fn plain_test(&self, test: Result<Test<Value>>) -> Filter<E> {
        Filter::from_node(test.map(|test| Target::plain(self.path.clone()).test(test)))
    }

    /// The values, but for those that nothing equals: NaN, and numbers that cannot be stored.
    fn operands(&self, values: impl IntoIterator<Item = impl Operand<V>>) -> Result<Vec<Value>> {
        let operands = values.into_iter().map(|value| self.operand(Operand::value(value)));
        let can_equal = |operand: &Result<Value>| match operand {
            Ok(value) => !is_nan(value),
            Err(error) => error.detail::<Floor>().is_none(),
        };
        operands.filter(can_equal).collect()
    }

    fn operand(&self, value: Result<Value>) -> Result<Value> {
        let name = &*self.path.name;
        match value {
            Ok(Value::Array(_) | Value::Record(_)) => {
                Err(self.path.refusal("cannot be compared with an array or an embedded entity"))
            }
            Ok(value) => Ok(value),
            Err(error) => {
                Err(error.context(format_args!("filter on {name:?}")).with_property(name))
            }
        }
    }

    fn compare(&self, comparison: Comparison, value: Result<Value>) -> Filter<E>
    where
        I: Queryable,
    {
        if let Some(floor) = value.as_ref().err().and_then(|error| error.detail()) {
            return self.test(Ok(compare_with_unstorable(comparison, *floor)));
        }
        let nothing = Test::Among(Vec::new());
        self.test(self.operand(value).and_then(|value| match (value, V::FORM.variants) {
            (value, _) if is_nan(&value) => Ok(nothing),
            // Every real value is above `None`.
            (Value::Null, _) if comparison.is_lower_bound() => Ok(Test::NotNull),
            (Value::Null, _) => Ok(nothing),
            (Value::String(name), Some(variants)) => {
                self.variant_range(variants, comparison, &name)
            }
            (value, _) => Ok(Test::Compare(comparison, value)),
        }))
    }

    fn variant_range(
        &self,
        variants: &'static Variants,
        comparison: Comparison,
        name: &str,
    ) -> Result<Test<Value>> {
        let bound = variants.position(name.as_bytes()).filter(|at| variants.fallback != Some(*at));
        let Some(bound) = bound else {
            return Err(self.path.refusal("has no order among the names that its fallback holds: compare with another variant"));
        };
        let passes =
            |at: &usize| comparison.allows(variants.ranks[*at].cmp(&variants.ranks[bound]));
        let positions = (0..variants.ranks.len()).filter(passes).collect();
        Ok(Test::Variant(VariantSet { variants, positions }))
    }
}

impl<E: Entity, V: Property, I> Field<E, Option<V>, I> {
    /// Matches entities in which the field is `None`.
    pub fn is_null(&self) -> Filter<E>
    where
        I: Queryable,
    {
        self.test(Ok(Test::Among(vec![Value::Null])))
    }

    /// Matches entities in which the field has a value.
    ///
    /// A struct is found through one of its fields that is indexed and always has a value. For a
    /// struct with no such field, a list or a map, the client checks every entity that the rest of
    /// the query passes.
    pub fn is_not_null(&self) -> Filter<E>
    where
        I: Queryable,
    {
        self.test(Ok(Test::NotNull))
    }
}

impl<E: Entity, V: Property> Field<E, V, InScope> {
    /// Matches the whole scope, for a query with no range or order, such as a count.
    pub fn all(&self) -> Filter<E> {
        self.test(Ok(Test::Exists))
    }
}

/// The same range, with a bound that can be stored.
fn compare_with_unstorable(comparison: Comparison, Floor(floor): Floor) -> Test<Value> {
    let (comparison, bound) = match (i64::try_from(floor.min(i64::MAX.into())), comparison) {
        (Ok(floor), Comparison::Gt | Comparison::Ge) => (Comparison::Gt, floor),
        (Ok(floor), Comparison::Lt | Comparison::Le) => (Comparison::Le, floor),
        (Err(_), Comparison::Gt | Comparison::Ge) => (Comparison::Ge, i64::MIN),
        (Err(_), Comparison::Lt | Comparison::Le) => (Comparison::Lt, i64::MIN),
    };
    Test::Compare(comparison, Value::Integer(bound))
}

fn is_nan(value: &Value) -> bool {
    matches!(value, Value::Double(double) if double.is_nan())
}

/// The least string above all that start with `prefix`.
fn successor(prefix: &str) -> Option<String> {
    let mut end = prefix.trim_end_matches(char::MAX).to_owned();
    let last = end.pop()?;
    end.extend((last..=char::MAX).nth(1));
    Some(end)
}

impl<E: Entity, V: Property + Nested, I: PlainIndex> Deref for Field<E, V, I>
where
    V::Fields<E>: Send + Sync + 'static,
{
    type Target = V::Fields<E>;

    fn deref(&self) -> &V::Fields<E> {
        let inner = self.inner.get_or_init(|| Box::new(self.fields()));
        inner.downcast_ref().expect("only this method fills it, and with this type")
    }
}

impl<E, V, I> Clone for Field<E, V, I> {
    fn clone(&self) -> Self {
        self.retyped()
    }
}

impl<E, V, I> fmt::Debug for Field<E, V, I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Field").field(&self.path.name).finish()
    }
}
