//! Native values to and from the generated types. Decoding moves strings rather than copy them.

use std::collections::HashMap;
use std::time::SystemTime;

use crate::pb::value::ValueType;
use crate::pb::{ArrayValue, Entity, Value};

pub type Properties = HashMap<String, Value>;

pub trait Record: Sized {
    fn to_properties(&self) -> Properties;
    fn from_properties(properties: Properties) -> Self;
}

pub trait Property: Sized {
    fn to_value(&self) -> Value;
    fn from_value(value: Value) -> Option<Self>;
}

// Inlining these two into a struct of 200 fields takes the compiler minutes.
#[inline(never)]
pub fn set(properties: &mut Properties, name: &str, value: &impl Property) {
    properties.insert(name.to_owned(), value.to_value());
}

#[inline(never)]
pub fn take<T: Property>(properties: &mut Properties, name: &str) -> T {
    properties.remove(name).and_then(T::from_value).expect("a property of the field's type")
}

fn unindexed(value: ValueType) -> Value {
    Value { meaning: 0, exclude_from_indexes: true, value_type: Some(value) }
}

macro_rules! scalars {
    ($($type:ty => $variant:ident),*) => {$(
        impl Property for $type {
            fn to_value(&self) -> Value {
                unindexed(ValueType::$variant(self.clone().into()))
            }

            fn from_value(value: Value) -> Option<Self> {
                let ValueType::$variant(value) = value.value_type? else { return None };
                value.try_into().ok()
            }
        }
    )*};
}

scalars! {
    bool => BooleanValue,
    i64 => IntegerValue,
    f64 => DoubleValue,
    String => StringValue,
    SystemTime => TimestampValue
}

impl<T: Property> Property for Vec<T> {
    fn to_value(&self) -> Value {
        let array = ArrayValue { values: self.iter().map(T::to_value).collect() };
        Value { value_type: Some(ValueType::ArrayValue(array)), ..Value::default() }
    }

    fn from_value(value: Value) -> Option<Self> {
        let ValueType::ArrayValue(array) = value.value_type? else { return None };
        array.values.into_iter().map(T::from_value).collect()
    }
}

impl<T: Record> Property for T {
    fn to_value(&self) -> Value {
        unindexed(ValueType::EntityValue(Entity { key: None, properties: self.to_properties() }))
    }

    fn from_value(value: Value) -> Option<Self> {
        let ValueType::EntityValue(entity) = value.value_type? else { return None };
        Some(T::from_properties(entity.properties))
    }
}
