//! Writes equal values as equal JSON, and refuses those that JSON cannot hold.

use std::any::type_name;
use std::cell::Cell;

use serde::ser::{self, Error as _, Serialize, Serializer};
use serde_json::Value;

use crate::model::codec::json::{Collections, MAX_JSON_DEPTH};

/// How many `Option`s and newtypes may lie within each other. They take stack, but no level of JSON.
const MAX_WRAPPERS: usize = 4 * MAX_JSON_DEPTH;

/// The value, with the members of its objects and the elements of its hash sets sorted.
pub(super) fn to_value(value: &impl Serialize) -> serde_json::Result<(Value, Collections)> {
    let collections = &Cell::new(Collections::Lists);
    let tree = Level { depth: 0, wrappers: 0, collections }.to_value(value)?;
    Ok((tree, collections.get()))
}

/// How deep a value lies.
#[derive(Clone, Copy)]
struct Level<'c> {
    depth: usize,
    wrappers: usize,
    collections: &'c Cell<Collections>,
}

impl<'c> Level<'c> {
    fn below<E: ser::Error>(self, depth: usize, wrappers: usize) -> Result<Self, E> {
        let level = Self { depth: self.depth + depth, wrappers: self.wrappers + wrappers, ..self };
        if level.depth > MAX_JSON_DEPTH || level.wrappers > MAX_WRAPPERS {
            return Err(E::custom(format_args!(
                "JSON cannot be nested more than {MAX_JSON_DEPTH} deep"
            )));
        }
        Ok(level)
    }

    fn of<T>(self, inner: T) -> Canonical<'c, T> {
        Canonical { inner, level: self }
    }

    fn to_value(self, value: &impl Serialize) -> serde_json::Result<Value> {
        let mut tree = serde_json::to_value(self.of(value))?;
        tree.sort_all_objects();
        Ok(tree)
    }
}

/// Wraps a value, a serializer or one of its compounds, so that it wraps all that lies below.
struct Canonical<'c, T> {
    inner: T,
    level: Level<'c>,
}

impl<T: Serialize + ?Sized> Serialize for Canonical<'_, &T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.inner.serialize(self.level.of(serializer))
    }
}

type StaticName = &'static str;

macro_rules! scalars {
    ($($method:ident($($name:ident: $argument:ty),*)),*) => {$(
        fn $method(self $(, $name: $argument)*) -> Result<S::Ok, S::Error> {
            self.inner.$method($($name),*)
        }
    )*};
}

macro_rules! openers {
    ($($method:ident($($name:ident: $argument:ty),*) -> $compound:ident, $depth:literal;)*) => {$(
        type $compound = Canonical<'c, S::$compound>;

        fn $method(self $(, $name: $argument)*) -> Result<Self::$compound, S::Error> {
            Ok(self.level.below($depth, 0)?.of(self.inner.$method($($name),*)?))
        }
    )*};
}

impl<'c, S: Serializer> Serializer for Canonical<'c, S> {
    type Ok = S::Ok;
    type Error = S::Error;

    scalars! {
        serialize_bool(it: bool), serialize_char(it: char), serialize_str(it: &str),
        serialize_bytes(it: &[u8]), serialize_i8(it: i8), serialize_i16(it: i16),
        serialize_i32(it: i32), serialize_i64(it: i64), serialize_i128(it: i128),
        serialize_u8(it: u8), serialize_u16(it: u16), serialize_u32(it: u32), serialize_u64(it: u64),
        serialize_u128(it: u128), serialize_none(), serialize_unit(),
        serialize_unit_struct(name: StaticName),
        serialize_unit_variant(name: StaticName, at: u32, variant: StaticName)
    }

    openers! {
        serialize_seq(len: Option<usize>) -> SerializeSeq, 1;
        serialize_tuple(len: usize) -> SerializeTuple, 1;
        serialize_tuple_struct(name: StaticName, len: usize) -> SerializeTupleStruct, 1;
        serialize_tuple_variant(name: StaticName, at: u32, variant: StaticName, len: usize) -> SerializeTupleVariant, 2;
        serialize_map(len: Option<usize>) -> SerializeMap, 1;
        serialize_struct(name: StaticName, len: usize) -> SerializeStruct, 1;
        serialize_struct_variant(name: StaticName, at: u32, variant: StaticName, len: usize) -> SerializeStructVariant, 2;
    }

    fn serialize_f32(self, number: f32) -> Result<S::Ok, S::Error> {
        require_finite(number.into())?;
        self.inner.serialize_f32(number)
    }

    fn serialize_f64(self, number: f64) -> Result<S::Ok, S::Error> {
        require_finite(number)?;
        self.inner.serialize_f64(number)
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<S::Ok, S::Error> {
        self.inner.serialize_some(&self.level.below(0, 1)?.of(value))
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        name: StaticName,
        value: &T,
    ) -> Result<S::Ok, S::Error> {
        self.inner.serialize_newtype_struct(name, &self.level.below(0, 1)?.of(value))
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        name: StaticName,
        at: u32,
        variant: StaticName,
        value: &T,
    ) -> Result<S::Ok, S::Error> {
        self.inner.serialize_newtype_variant(name, at, variant, &self.level.below(1, 0)?.of(value))
    }

    /// serde gives no sign of a set but the name of the type that is collected.
    fn collect_seq<I: IntoIterator<Item: Serialize>>(self, items: I) -> Result<S::Ok, S::Error> {
        let level = self.level.below(1, 0)?;
        let collection = type_name::<I>().split('<').next().unwrap_or_default();
        if !collection.ends_with("Set") {
            let mut list = self.inner.serialize_seq(None)?;
            for item in items {
                ser::SerializeSeq::serialize_element(&mut list, &level.of(&item))?;
            }
            return ser::SerializeSeq::end(list);
        }
        let elements = items.into_iter().map(|item| level.to_value(&item));
        let mut elements = elements.collect::<Result<Vec<_>, _>>().map_err(S::Error::custom)?;
        if elements.iter().any(holds_object) {
            level.collections.set(Collections::SetsOfObjects);
        }
        if collection.ends_with("HashSet") {
            elements.sort_by_cached_key(Value::to_string);
        }
        elements.serialize(self.inner)
    }
}

/// serde_json would write NaN and the infinities as null.
fn require_finite<E: ser::Error>(number: f64) -> Result<(), E> {
    if !number.is_finite() {
        return Err(E::custom(format_args!("JSON cannot hold the number {number}")));
    }
    Ok(())
}

fn holds_object(value: &Value) -> bool {
    value.is_object() || value.as_array().is_some_and(|elements| elements.iter().any(holds_object))
}

macro_rules! compounds {
    ($($compound:ident { $($method:ident($($name:ident)?)),* })*) => {$(
        impl<C: ser::$compound> ser::$compound for Canonical<'_, C> {
            type Ok = C::Ok;
            type Error = C::Error;

            $(fn $method<T: Serialize + ?Sized>(&mut self, $($name: StaticName,)? value: &T) -> Result<(), C::Error> {
                self.inner.$method($($name,)? &self.level.of(value))
            })*

            fn end(self) -> Result<C::Ok, C::Error> {
                self.inner.end()
            }
        }
    )*};
}

compounds! {
    SerializeSeq { serialize_element() }
    SerializeTuple { serialize_element() }
    SerializeTupleStruct { serialize_field() }
    SerializeTupleVariant { serialize_field() }
    SerializeMap { serialize_key(), serialize_value() }
    SerializeStruct { serialize_field(name) }
    SerializeStructVariant { serialize_field(name) }
}
