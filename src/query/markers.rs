//! The traits that decide, at compile time, what a field's handle can do.

use std::collections::{BTreeSet, HashSet};
use std::marker::PhantomData;
use std::time::Duration;

#[cfg(feature = "rust_decimal")]
use rust_decimal::Decimal;

use super::prefix::Prefix;
use crate::error::Result;
#[cfg(feature = "rust_decimal")]
use crate::model::FixedDecimal;
use crate::model::codec::write::WriteContext;
use crate::model::entity::Index;
pub use crate::model::types::with::With;
use crate::model::types::with::{Conversion, Plain};
use crate::model::{Property, Value, ValueError};
use crate::wire::partition::Partition;

/// A field with a plain index.
#[derive(Debug)]
pub enum Indexed {}

/// A field with no index.
#[derive(Debug)]
pub enum Unindexed {}

/// A field with `index(sharded = N)`.
#[derive(Debug)]
pub enum Sharded {}

/// A field with `index(scope = other)`, where `other` is an `S`.
#[derive(Debug)]
pub struct Scoped<S>(PhantomData<S>);

/// A field with `index(sharded = N, scope = other)`, which can be queried either way.
#[derive(Debug)]
pub struct ShardedAndScoped<S>(PhantomData<S>);

/// A scoped field whose scope has been chosen.
#[derive(Debug)]
pub enum InScope {}

/// An index that serves equality, ranges and order.
#[diagnostic::on_unimplemented(
    message = "this field is `{Self}`, so it cannot be filtered or sorted like this",
    label = "no index serves this",
    note = "if it is `Unindexed`, add `#[datastore(index)]` to it, and reindex what is stored",
    note = "if it is `Scoped`, choose the scope first: `field().within(&scope)`"
)]
pub trait Queryable {
    #[doc(hidden)]
    const SHARDED: bool = false;
}

impl Queryable for Indexed {}
impl Queryable for InScope {}
impl Queryable for Sharded {
    const SHARDED: bool = true;
}
impl<S> Queryable for ShardedAndScoped<S> {
    const SHARDED: bool = true;
}

/// An index on the value itself, which serves everything.
#[diagnostic::on_unimplemented(
    message = "this field is `{Self}`, but this needs a plain index",
    label = "no plain index serves this",
    note = "if it is `Unindexed`, add `#[datastore(index)]` to it, and reindex what is stored",
    note = "a sharded or scoped index serves only equality, ranges and order"
)]
pub trait PlainIndex {}

impl PlainIndex for Indexed {}

/// An index that has a scope.
#[diagnostic::on_unimplemented(
    message = "this field is `{Self}`, so it has no scope",
    note = "declare one with `#[datastore(index(scope = other_field))]`"
)]
pub trait HasScope {
    /// The type of the scope's field.
    type Scope;
}

impl<S> HasScope for Scoped<S> {
    type Scope = S;
}

impl<S> HasScope for ShardedAndScoped<S> {
    type Scope = S;
}

/// What a field of type `V` can be compared with or set to: a `V`, or a borrowed or unwrapped form of one.
#[diagnostic::on_unimplemented(
    message = "a field of type `{V}` cannot be compared with `{Self}`",
    label = "this should be a `{V}`",
    note = "a list is searched with `contains`, or with `any(|it| it.field().eq(..))` if it holds \
            structs; a struct is compared through its fields"
)]
pub trait Operand<V>: Sized {
    // These take no `self`, or every type would seem to have them, as any can be that of a `With`.
    #[doc(hidden)]
    fn value(operand: Self) -> Result<Value>;

    /// Unlike a [`Value`], this keeps all that the type writes.
    #[doc(hidden)]
    fn encoded(operand: Self) -> Result<Vec<u8>, ValueError>;
}

macro_rules! operands {
    ($([$($generics:tt)*] $operand:ty => $field:ty: |$it:ident| $property:expr;)*) => {$(
        #[diagnostic::do_not_recommend]
        impl<$($generics)*> Operand<$field> for $operand {
            fn value($it: Self) -> Result<Value> {
                Value::of($property)
            }

            fn encoded($it: Self) -> Result<Vec<u8>, ValueError> {
                WriteContext::for_merge(&Partition::default()).value($property, Index::Yes)
            }
        }
    )*};
}

operands! {
    [V: Property] V => V: |it| &it;
    [V: Property] &V => V: |it| it;
    [V: Property] V => Option<V>: |it| &it;
    [V: Property] &V => Option<V>: |it| it;
    [] &str => String: |it| &it.to_owned();
    [] &str => Option<String>: |it| &it.to_owned();
    [] &[u8] => Vec<u8>: |it| &it.to_vec();
    [T, C: Conversion<T>] T => With<T, C>: |it| &Plain::<With<T, C>>(&it);
    [T, C: Conversion<T>] &T => With<T, C>: |it| &Plain::<With<T, C>>(it);
    [T, C: Conversion<T>] T => Option<With<T, C>>: |it| &Plain::<With<T, C>>(&it);
    [T, C: Conversion<T>] &T => Option<With<T, C>>: |it| &Plain::<With<T, C>>(it);
    [T, C: Conversion<T>] Option<T> => Option<With<T, C>>: |it| &Plain::<Option<With<T, C>>>(&it);
    [T, C: Conversion<T>] Vec<T> => Vec<With<T, C>>: |it| &Plain::<Vec<With<T, C>>>(&it);
}

#[cfg(feature = "rust_decimal")]
operands! {
    [const SCALE: u32] Decimal => FixedDecimal<SCALE>: |it| &FixedDecimal::<SCALE>(it);
    [const SCALE: u32] Decimal => Option<FixedDecimal<SCALE>>: |it| &FixedDecimal::<SCALE>(it);
}

/// A field type that is stored as the string that it holds.
#[diagnostic::on_unimplemented(message = "`{Self}` is not a string, or a newtype of one")]
pub trait Text {}

impl Text for String {}
impl<T: Text> Text for Option<T> {}

/// A field type that is stored as an array.
#[diagnostic::on_unimplemented(message = "`{Self}` is not a list or a set", note = "use `eq`")]
pub trait List {
    /// The type of its elements.
    type Item: Property;
}

impl<T: Property> List for Vec<T> {
    type Item = T;
}

impl<T: Property> List for BTreeSet<T> {
    type Item = T;
}

impl<T: Property, S> List for HashSet<T, S> {
    type Item = T;
}

impl<L: List> List for Option<L> {
    type Item = L::Item;
}

/// A field type that can be summed and averaged.
#[diagnostic::on_unimplemented(message = "`{Self}` is not a number")]
pub trait Number {
    /// `i64` for integers and `f64` for floats, also inside a newtype. A duration or a decimal has
    /// a sum of its own type.
    type Sum: Property;
}

macro_rules! numbers {
    ($sum:ty: $($number:ty),*) => {$(
        impl Number for $number {
            type Sum = $sum;
        }
    )*};
}

numbers!(i64: i8, i16, i32, i64, i128, isize, u8, u16, u32, u64, u128, usize);
numbers!(f64: f32, f64);
numbers!(Duration: Duration);

#[cfg(feature = "rust_decimal")]
impl<const SCALE: u32> Number for FixedDecimal<SCALE> {
    type Sum = Self;
}

impl<N: Number> Number for Option<N> {
    type Sum = N::Sum;
}

/// A field type that holds every result of the service's arithmetic.
#[diagnostic::on_unimplemented(
    message = "the service's arithmetic could leave a value that `{Self}` cannot hold",
    note = "make the field an `i64` or an `f64`, or edit it with `update`"
)]
pub trait Arithmetic {}

impl Arithmetic for i64 {}
impl Arithmetic for f64 {}
#[cfg(feature = "rust_decimal")]
impl<const SCALE: u32> Arithmetic for FixedDecimal<SCALE> {}
impl<A: Arithmetic> Arithmetic for Option<A> {}

/// A field type with fields of its own.
#[diagnostic::on_unimplemented(
    message = "`{Self}` has no fields to query",
    note = "`#[derive(Property)]` gives them to a struct"
)]
pub trait Nested {
    /// The handles of its fields, inside the model `E`.
    type Fields<E>;

    #[doc(hidden)]
    fn fields<E>(prefix: Prefix) -> Self::Fields<E>;
}

macro_rules! nested_through {
    ($($wrapper:ident),*) => {$(
        impl<N: Nested> Nested for $wrapper<N> {
            type Fields<E> = N::Fields<E>;

            fn fields<E>(prefix: Prefix) -> N::Fields<E> {
                N::fields(prefix)
            }
        }
    )*};
}

nested_through!(Option, Box, Vec);
