//! A serializer that writes nothing, and refuses a top-level field `id`, which would be written a
//! second time beside the key's.

use serde::ser::{self, Error as _, Serialize};
use serde_json::{Error, Result};

pub(super) struct IdCheck;

fn require_not_id(name: &(impl Serialize + ?Sized)) -> Result<()> {
    if serde_json::to_value(name).is_ok_and(|name| name == "id") {
        return Err(Error::custom(
            "the model's field `id` clashes with the key's: give it a `#[serde(rename)]`",
        ));
    }
    Ok(())
}

macro_rules! accept {
    ($($method:ident($($argument:ty),*)),* => $output:ty: $result:expr) => {$(
        fn $method(self $(, _: $argument)*) -> Result<$output> {
            Ok($result)
        }
    )*};
}

type StaticName = &'static str;

impl ser::Serializer for IdCheck {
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
        serialize_i128(i128), serialize_u128(u128), serialize_f32(f32), serialize_f64(f64),
        serialize_none(), serialize_unit(), serialize_unit_struct(StaticName),
        serialize_unit_variant(StaticName, u32, StaticName)
        => (): ()
    }

    accept! {
        serialize_seq(Option<usize>), serialize_tuple(usize), serialize_tuple_struct(StaticName, usize),
        serialize_tuple_variant(StaticName, u32, StaticName, usize), serialize_map(Option<usize>),
        serialize_struct(StaticName, usize), serialize_struct_variant(StaticName, u32, StaticName, usize)
        => Self: Self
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
        _: &T,
    ) -> Result<()> {
        require_not_id(variant)
    }
}

/// What these hold is one level down.
macro_rules! nested {
    ($($compound:ident::$method:ident($($name:ty)?)),*) => {$(
        impl ser::$compound for IdCheck {
            type Ok = ();
            type Error = Error;

            fn $method<T: Serialize + ?Sized>(&mut self, $(_: $name,)? _: &T) -> Result<()> {
                Ok(())
            }

            fn end(self) -> Result<()> {
                Ok(())
            }
        }
    )*};
}

nested! {
    SerializeSeq::serialize_element(), SerializeTuple::serialize_element(),
    SerializeTupleStruct::serialize_field(), SerializeTupleVariant::serialize_field(),
    SerializeStructVariant::serialize_field(StaticName)
}

impl ser::SerializeMap for IdCheck {
    type Ok = ();
    type Error = Error;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, name: &T) -> Result<()> {
        require_not_id(name)
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, _: &T) -> Result<()> {
        Ok(())
    }

    fn end(self) -> Result<()> {
        Ok(())
    }
}

impl ser::SerializeStruct for IdCheck {
    type Ok = ();
    type Error = Error;

    fn serialize_field<T: Serialize + ?Sized>(&mut self, name: StaticName, _: &T) -> Result<()> {
        require_not_id(name)
    }

    fn end(self) -> Result<()> {
        Ok(())
    }
}
