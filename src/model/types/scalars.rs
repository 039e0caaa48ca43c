//! The field types that hold a single value.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use uuid::Uuid;

use crate::model::form::Base;
use crate::model::property::ByteString;
use crate::model::{Entity, Form, Key, Property, ValueError, ValueReader, ValueWriter};
use crate::wire::key::{RawKey, Tie};
use crate::wire::partition::Partition;
use crate::wire::protobuf::{Fields, Payload, Put};
use crate::wire::raw::{Data, note};
use crate::wire::time::Micros;

impl Property for bool {
    const FORM: Form = Form::of(Base::Other);

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn write(&self, out: ValueWriter<'_>) -> Result<(), ValueError> {
        out.scalar(Data::Bool(*self))
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn read(value: ValueReader<'_>) -> Result<Self, ValueError> {
        match value.raw.data {
            Data::Bool(value) => Ok(value),
            _ => Err(value.mismatch("a boolean")),
        }
    }
}

/// The integer that equals `double`, if there is one.
pub(crate) fn exact_integer(double: f64) -> Option<i64> {
    // Through `i128`, since a cast to `i64` would saturate and make 2^63 look exact.
    if double.fract() == 0.0 { i64::try_from(double as i128).ok() } else { None }
}

#[cfg_attr(not(debug_assertions), inline(always))]
fn read_integer(value: ValueReader<'_>) -> Result<i64, ValueError> {
    match value.raw.data {
        Data::Integer(integer) => Some(integer),
        Data::Double(bits) => exact_integer(f64::from_bits(bits)),
        _ => None,
    }
    .ok_or_else(|| value.mismatch("an integer"))
}

#[cold]
fn out_of_range(target: &str) -> ValueError {
    ValueError::custom(format!("the number does not fit in {target}"))
}

#[cold]
fn past_i64(number: impl TryInto<i128>) -> ValueError {
    out_of_range("the service's i64").with_floor(number.try_into().unwrap_or(i128::MAX))
}

macro_rules! integers {
    ($($integer:ty $({ $extra:item })?),*) => {$(
        impl Property for $integer {
            const FORM: Form = Form::of(Base::Integer);

            $($extra)?

            #[cfg_attr(not(debug_assertions), inline(always))]
            fn write(&self, out: ValueWriter<'_>) -> Result<(), ValueError> {
                let wide = i64::try_from(*self).map_err(|_| past_i64(*self))?;
                out.scalar(Data::Integer(wide))
            }

            #[cfg_attr(not(debug_assertions), inline(always))]
            fn read(value: ValueReader<'_>) -> Result<Self, ValueError> {
                Self::try_from(read_integer(value)?).map_err(|_| out_of_range(stringify!($integer)))
            }
        }
    )*};
}

integers!(i8, i16, i32, i64, i128, isize, u16, u32, u64, u128, usize);
integers!(u8 {
    const BYTES: Option<ByteString<u8>> =
        Some(ByteString { as_bytes: |bytes| bytes, from_bytes: |bytes| bytes });
});

impl Property for f64 {
    const FORM: Form = Form::of(Base::Float);

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn write(&self, out: ValueWriter<'_>) -> Result<(), ValueError> {
        out.scalar(Data::Double(self.to_bits()))
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn read(value: ValueReader<'_>) -> Result<Self, ValueError> {
        match value.raw.data {
            Data::Double(bits) => Ok(Self::from_bits(bits)),
            Data::Integer(integer) if exact_integer(integer as Self) == Some(integer) => {
                Ok(integer as Self)
            }
            Data::Integer(_) => Err(out_of_range("f64 without rounding")),
            _ => Err(value.mismatch("a double")),
        }
    }
}

impl Property for f32 {
    const FORM: Form = f64::FORM;

    fn write(&self, out: ValueWriter<'_>) -> Result<(), ValueError> {
        f64::from(*self).write(out)
    }

    fn read(value: ValueReader<'_>) -> Result<Self, ValueError> {
        match f64::read(value)? {
            wide if wide.is_nan() || f64::from(wide as Self) == wide => Ok(wide as Self),
            _ => Err(out_of_range("f32 without rounding")),
        }
    }
}

impl Property for String {
    const FORM: Form = Form::of(Base::Text);

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn write(&self, out: ValueWriter<'_>) -> Result<(), ValueError> {
        out.text(self)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn read(value: ValueReader<'_>) -> Result<Self, ValueError> {
        // The CPU stalls on bytes that were just copied, so they are checked before that.
        let text = match value.bytes("a string")? {
            Cow::Borrowed(bytes) => str::from_utf8(bytes).map(Self::from).ok(),
            Cow::Owned(bytes) => Self::from_utf8(bytes).ok(),
        };
        text.ok_or_else(|| ValueError::custom("wanted a string, found bytes that are not UTF-8"))
    }
}

/// Rounded down to microseconds, as the service does.
impl Property for SystemTime {
    const FORM: Form = Form::of(Base::Time);

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn write(&self, out: ValueWriter<'_>) -> Result<(), ValueError> {
        out.time(Micros::of(*self))
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn read(value: ValueReader<'_>) -> Result<Self, ValueError> {
        value.time()?.to_system().ok_or_else(|| out_of_range("this platform's SystemTime"))
    }
}

/// Stored as an integer of nanoseconds, as Go does. That holds 292 years.
impl Property for Duration {
    const FORM: Form = Form::scaled(9);

    fn write(&self, out: ValueWriter<'_>) -> Result<(), ValueError> {
        let too_long =
            |_| ValueError::custom("a duration can be up to 292 years").with_floor(i128::MAX);
        i64::try_from(self.as_nanos()).map_err(too_long)?.write(out)
    }

    fn read(value: ValueReader<'_>) -> Result<Self, ValueError> {
        u64::try_from(value.units()?).map(Self::from_nanos).map_err(|_| out_of_range("a Duration"))
    }
}

/// Stored as its hyphenated lowercase string.
impl Property for Uuid {
    const FORM: Form = String::FORM;

    fn write(&self, out: ValueWriter<'_>) -> Result<(), ValueError> {
        out.text(self.hyphenated().encode_lower(&mut Self::encode_buffer()))
    }

    fn read(value: ValueReader<'_>) -> Result<Self, ValueError> {
        match value.raw.data {
            Data::Blob(bytes) if bytes.len() == 16 => Self::from_slice(bytes),
            _ => Self::try_parse_ascii(&value.bytes("a UUID")?),
        }
        .map_err(|_| value.mismatch("a UUID"))
    }
}

impl<T: Entity> Property for Key<T> {
    const FORM: Form = Form::of_key(|| T::SCHEMA.secret);

    fn write(&self, out: ValueWriter<'_>) -> Result<(), ValueError> {
        let mut notes = if self.raw.secret { note::SECRET } else { 0 };
        match (out.destination(), self.raw.home()) {
            (Some(partition), _) => self.require_storable(partition)?,
            // It is on its way into a `Value`, which must remember as much.
            (None, Some((_, Tie::Guard))) => notes |= note::GUARDED,
            (None, Some((_, Tie::Text))) => notes |= note::FROM_TEXT,
            (None, _) => {}
        }
        let key = self.raw.encode(out.partition());
        out.with_note(notes).scalar(Data::Key(&key))
    }

    fn read(value: ValueReader<'_>) -> Result<Self, ValueError> {
        let Data::Key(bytes) = value.raw.data else { return Err(value.mismatch("a key")) };
        let has_note = |note| value.raw.notes & note != 0;
        let no_partition = Partition::default();
        let partition = value.partition().map_or(&no_partition, |partition| partition);
        let mut key = RawKey::decode(bytes, partition, has_note(note::SECRET))?;
        if let Some(partition) = value.partition() {
            key.guard(partition);
        } else if has_note(note::GUARDED | note::FROM_TEXT) {
            let home = Arc::new(key.absolute_home().cloned().unwrap_or_default());
            key.tie_to(home, if has_note(note::GUARDED) { Tie::Guard } else { Tie::Text });
        }
        let other_kind = || format!("wanted a key of kind {:?}, found one of another", T::KIND);
        Self::checked(key).map_err(|_| ValueError::custom(other_kind()))
    }
}

/// A point on the earth, in degrees. One that is off the map fails the write.
#[derive(Debug, Clone, Copy, PartialEq, Default)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct GeoPoint {
    /// From -90 to 90.
    pub latitude: f64,
    /// From -180 to 180.
    pub longitude: f64,
}

// The fields of a `LatLng` message.
const LATITUDE: u32 = 1;
const LONGITUDE: u32 = 2;

impl Property for GeoPoint {
    const FORM: Form = Form::of(Base::Other);

    fn write(&self, out: ValueWriter<'_>) -> Result<(), ValueError> {
        if !(self.latitude.abs() <= 90.0 && self.longitude.abs() <= 180.0) {
            return Err(ValueError::custom(
                "a latitude lies within ±90, and a longitude within ±180",
            ));
        }
        let mut point = Vec::with_capacity(18);
        point.put_double(LATITUDE, self.latitude.to_bits());
        point.put_double(LONGITUDE, self.longitude.to_bits());
        out.scalar(Data::Geo(&point))
    }

    fn read(value: ValueReader<'_>) -> Result<Self, ValueError> {
        let Data::Geo(bytes) = value.raw.data else { return Err(value.mismatch("a geo point")) };
        let mut point = Self::default();
        for field in Fields(bytes) {
            match field? {
                (LATITUDE, Payload::Fixed64(bits)) => point.latitude = f64::from_bits(bits),
                (LONGITUDE, Payload::Fixed64(bits)) => point.longitude = f64::from_bits(bits),
                _ => {}
            }
        }
        Ok(point)
    }
}
