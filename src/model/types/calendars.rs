//! The types of chrono, jiff and time.
//!
//! All are timestamps, rounded down to microseconds. As in NDB, a type without a zone is taken as
//! UTC, a date is its midnight, and a time of day is on 1 January 1970.

use crate::model::form::Base;
use crate::model::{Form, Property, ValueError, ValueReader, ValueWriter};
use crate::wire::time::Micros;

/// Each type gives its nanoseconds since 1970, and is built from them.
macro_rules! timestamps {
    ($($ty:ty, $base:ident: |$it:ident| $to_nanos:expr, |$nanos:ident| $from_nanos:expr;)*) => {$(
        /// Stored as a timestamp in UTC, rounded down to microseconds.
        impl Property for $ty {
            const FORM: Form = Form::of(Base::$base);

            fn write(&self, out: ValueWriter<'_>) -> Result<(), ValueError> {
                let $it = *self;
                out.time(Micros(i64::try_from($to_nanos.div_euclid(1000)).unwrap_or(i64::MAX)))
            }

            fn read(value: ValueReader<'_>) -> Result<Self, ValueError> {
                let stored = i128::from(value.time()?.0) * 1000;
                let $nanos = stored;
                // A date, for one, would lose the time of day of a timestamp that is not a
                // midnight.
                let loses_nothing = |&$it: &Self| $to_nanos == stored;
                $from_nanos.filter(loses_nothing).ok_or_else(|| {
                    ValueError::custom(concat!("the timestamp does not fit in ", stringify!($ty)))
                })
            }
        }
    )*};
}

// Dates and times of day are `Base::Other`, not `Base::Time`. They cannot hold a `created` time.
// And a plain index on them is no hot spot: many entities share a value, and those are sorted by
// key.

#[cfg(feature = "chrono")]
mod with_chrono {
    use chrono::{DateTime, NaiveDate, NaiveDateTime, NaiveTime, Timelike, Utc};

    use super::*;

    fn nanos(time: NaiveDateTime) -> i128 {
        i128::from(time.and_utc().timestamp_micros()) * 1000
    }

    fn at(nanos: i128) -> Option<DateTime<Utc>> {
        DateTime::from_timestamp_micros(i64::try_from(nanos / 1000).ok()?)
    }

    /// A leap second would spill into the next day.
    fn on_first_day(time: NaiveTime) -> NaiveDateTime {
        let time = time.with_nanosecond(time.nanosecond().min(999_999_999)).unwrap_or(time);
        DateTime::UNIX_EPOCH.date_naive().and_time(time)
    }

    timestamps! {
        DateTime<Utc>, Time: |it| nanos(it.naive_utc()), |n| at(n);
        NaiveDateTime, Time: |it| nanos(it), |n| at(n).map(|it| it.naive_utc());
        NaiveDate, Other: |it| nanos(it.into()), |n| at(n).map(|it| it.date_naive());
        NaiveTime, Other: |it| nanos(on_first_day(it)), |n| at(n).map(|it| it.time());
    }
}

#[cfg(feature = "jiff")]
mod with_jiff {
    use jiff::civil::{self, Date, DateTime, Time};
    use jiff::{SignedDuration, Timestamp};

    use super::*;

    const EPOCH: DateTime = civil::datetime(1970, 1, 1, 0, 0, 0, 0);

    fn nanos(time: DateTime) -> i128 {
        time.duration_since(EPOCH).as_nanos()
    }

    fn at(nanos: i128) -> Option<DateTime> {
        EPOCH.checked_add(SignedDuration::from_micros(i64::try_from(nanos / 1000).ok()?)).ok()
    }

    timestamps! {
        Timestamp, Time: |it| it.as_nanosecond(), |n| Timestamp::from_nanosecond(n).ok();
        DateTime, Time: |it| nanos(it), |n| at(n);
        Date, Other: |it| nanos(it.into()), |n| at(n).map(DateTime::date);
        Time, Other: |it| nanos(it.on(1970, 1, 1)), |n| at(n).map(DateTime::time);
    }
}

#[cfg(feature = "time")]
mod with_time {
    use ::time::{Date, OffsetDateTime, PrimitiveDateTime, Time};

    use super::*;

    fn nanos(date: Date, time: Time) -> i128 {
        date.with_time(time).assume_utc().unix_timestamp_nanos()
    }

    fn at(nanos: i128) -> Option<OffsetDateTime> {
        OffsetDateTime::from_unix_timestamp_nanos(nanos).ok()
    }

    timestamps! {
        OffsetDateTime, Time: |it| it.unix_timestamp_nanos(), |n| at(n);
        PrimitiveDateTime, Time: |it| nanos(it.date(), it.time()),
            |n| at(n).map(|it| it.date().with_time(it.time()));
        Date, Other: |it| nanos(it, Time::MIDNIGHT), |n| at(n).map(OffsetDateTime::date);
        Time, Other: |it| nanos(OffsetDateTime::UNIX_EPOCH.date(), it),
            |n| at(n).map(OffsetDateTime::time);
    }
}
