//! Decimals, stored as whole numbers of their smallest unit.

use std::fmt;
use std::ops::{Deref, DerefMut};

use rust_decimal::Decimal;

use crate::model::{Form, Property, ValueError, ValueReader, ValueWriter};

/// A [`Decimal`] with up to `SCALE` digits after the point, which can be 0 to 18.
///
/// It is stored as an integer, so 12.50 at a scale of 2 is 1250. That is exact, and the service
/// sorts and sums it as a number. Nothing is ever rounded: to write a value with more digits, or past
/// the range of that integer, is [`InvalidValue`](crate::ErrorKind::InvalidValue). A filter can
/// compare with any decimal.
///
/// The scale is not stored, and another would give the same integers another meaning. To change it,
/// add a field under a new name.
///
/// ```
/// use rust_decimal::Decimal;
/// use typed_datastore::{Entity, FixedDecimal};
///
/// #[derive(Entity)]
/// struct Invoice {
///     #[datastore(index)]
///     total: FixedDecimal<2>,
/// }
///
/// let invoice = Invoice { total: Decimal::new(1250, 2).into() };
/// let large = Invoice::fields().total().ge(Decimal::ONE_HUNDRED);
/// ```
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(transparent))]
pub struct FixedDecimal<const SCALE: u32>(pub Decimal);

impl<const SCALE: u32> Property for FixedDecimal<SCALE> {
    const FORM: Form = Form::scaled(SCALE);

    fn write(&self, out: ValueWriter<'_>) -> Result<(), ValueError> {
        let shortest = self.0.normalize();
        let Some(zeros) = SCALE.checked_sub(shortest.scale()) else {
            let floor = shortest.mantissa().div_euclid(10i128.pow(shortest.scale() - SCALE));
            let reason =
                format!("the decimal has more than {SCALE} digits after the point: round it first");
            return Err(ValueError::custom(reason).with_floor(floor));
        };
        // Whatever saturates is out of range too.
        shortest.mantissa().saturating_mul(10i128.saturating_pow(zeros)).write(out)
    }

    fn read(value: ValueReader<'_>) -> Result<Self, ValueError> {
        Decimal::try_new(value.units()?, SCALE)
            .map(Self)
            .map_err(|it| ValueError::custom(it.to_string()))
    }
}

impl<const SCALE: u32> From<Decimal> for FixedDecimal<SCALE> {
    fn from(decimal: Decimal) -> Self {
        Self(decimal)
    }
}

impl<const SCALE: u32> Deref for FixedDecimal<SCALE> {
    type Target = Decimal;

    fn deref(&self) -> &Decimal {
        &self.0
    }
}

impl<const SCALE: u32> DerefMut for FixedDecimal<SCALE> {
    fn deref_mut(&mut self) -> &mut Decimal {
        &mut self.0
    }
}

impl<const SCALE: u32> fmt::Display for FixedDecimal<SCALE> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
