//! A serializer that writes nothing, and finds the values that serde would silently get wrong.

use serde::ser::{self, Error as _, Serialize};
use serde_json::{Error, Result};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum JsonCheck {
    /// Refuses NaN and the infinities at any depth, since serde_json writes them as null.
    FiniteNumbers,
    /// Refuses a top-level field `id`, which would be written a second time beside the key's `id`.
    NoId,
}

impl JsonCheck {
    fn name(self, name: &(impl Serialize + ?Sized)) -> Result<Self> {
        if self == Self::NoId && serde_json::to_value(name).is_ok_and(|name| name == "id") {
            return Err(Error::custom(
                "the model's field `id` clashes with the key's: give it a `#[serde(rename)]`",
            ));
        }
        Ok(self)
    }

    fn inner(self, value: &(impl Serialize + ?Sized)) -> Result<()> {
        if self == Self::FiniteNumbers { value.serialize(self) } else { Ok(()) }
    }
}

macro_rules! accept {
    ($($method:ident($($argument:ty),*)),* => $output:ty: |$check:ident| $result:expr) => {$(
        fn $method(self $(, _: $argument)*) -> Result<$output> {
            let $check = self;
            Ok($result)
        }
    )*};
}

type StaticName = &'static str;

impl ser::Serializer for JsonCheck {
    type Ok = ();
    type Error = Error;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    accept! {
        serialize_bool(bool), serialize_char(char), serialize_str(&str), serialize_bytes(&[u8]),
        serialize_i8(i8), serialize_i16(i16), serialize_i32(i32), serialize_i64(i64),
        serialize_u8(u8), serialize_u16(u16), serialize_u32(u32), serialize_u64(u64),
        serialize_i128(i128), serialize_u128(u128), serialize_none(), serialize_unit(),
        serialize_unit_struct(StaticName), serialize_unit_variant(StaticName, u32, StaticName)
        => (): |_check| ()
    }

    accept! {
        serialize_seq(Option<usize>), serialize_tuple(usize), serialize_tuple_struct(StaticName, usize),
        serialize_tuple_variant(StaticName, u32, StaticName, usize), serialize_map(Option<usize>),
        serialize_struct(StaticName, usize), serialize_struct_variant(StaticName, u32, StaticName, usize)
        => Self: |check| check
    }

    fn serialize_f32(self, number: f32) -> Result<()> {
        self.serialize_f64(number.into())
    }

    fn serialize_f64(self, number: f64) -> Result<()> {
        if !number.is_finite() {
            return Err(Error::custom(format_args!("JSON cannot hold the number {number}")));
        }
        Ok(())
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<()> {
        value.serialize(self)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        _: StaticName,
        value: &T,
    ) -> Result<()> {
        value.serialize(self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: StaticName,
        _: u32,
        variant: StaticName,
        value: &T,
    ) -> Result<()> {
        self.name(variant)?.inner(value)
    }
}

macro_rules! compounds {
    ($($compound:ident { $($method:ident($($name:ident)?) => $check:ident),* })*) => {$(
        impl ser::$compound for JsonCheck {
            type Ok = ();
            type Error = Error;

            $(fn $method<T: Serialize + ?Sized>(&mut self, $($name: StaticName,)? it: &T) -> Result<()> {
                self$(.name($name)?)?.$check(it).map(drop)
            })*

            fn end(self) -> Result<()> {
                Ok(())
            }
        }
    )*};
}

compounds! {
    SerializeSeq { serialize_element() => inner }
    SerializeTuple { serialize_element() => inner }
    SerializeTupleStruct { serialize_field() => inner }
    SerializeTupleVariant { serialize_field() => inner }
    SerializeMap { serialize_key() => name, serialize_value() => inner }
    SerializeStruct { serialize_field(field) => inner }
}

/// A variant's fields are one level down, under its name.
impl ser::SerializeStructVariant for JsonCheck {
    type Ok = ();
    type Error = Error;

    fn serialize_field<T: Serialize + ?Sized>(&mut self, _: StaticName, value: &T) -> Result<()> {
        self.inner(value)
    }

    fn end(self) -> Result<()> {
        Ok(())
    }
}
