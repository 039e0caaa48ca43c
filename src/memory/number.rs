//! Integers and doubles as transforms and aggregations mix them.

use std::cmp::Ordering;

use super::wire;
use crate::pb;
use crate::pb::value::ValueType;

#[derive(Debug, Clone, Copy)]
pub(super) enum Numeric {
    Integer(i64),
    Double(f64),
}

impl Numeric {
    pub fn of(value: &ValueType) -> Option<Self> {
        match value {
            ValueType::IntegerValue(integer) => Some(Self::Integer(*integer)),
            ValueType::DoubleValue(double) => Some(Self::Double(*double)),
            _ => None,
        }
    }

    pub fn into_value(self) -> pb::Value {
        wire::value(match self {
            Self::Integer(integer) => ValueType::IntegerValue(integer),
            Self::Double(double) => ValueType::DoubleValue(double),
        })
    }

    pub fn as_f64(self) -> f64 {
        match self {
            Self::Integer(integer) => integer as f64,
            Self::Double(double) => double,
        }
    }

    pub fn saturating_add(self, other: Self) -> Self {
        match (self, other) {
            (Self::Integer(a), Self::Integer(b)) => Self::Integer(a.saturating_add(b)),
            _ => Self::Double(self.as_f64() + other.as_f64()),
        }
    }

    /// Compares exactly, also where an integer has more digits than a double holds.
    pub fn compare(self, other: Self) -> Option<Ordering> {
        let whole = |number| match number {
            Self::Integer(integer) => i128::from(integer),
            Self::Double(double) => double as i128,
        };
        Some(self.as_f64().partial_cmp(&other.as_f64())?.then(whole(self).cmp(&whole(other))))
    }
}
