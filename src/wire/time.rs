//! Timestamps as the service keeps them.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::protobuf::{Fields, Malformed, Payload, VARINT, short_tag, split_number, varint};

// The fields of a `Timestamp` message.
const SECONDS: u32 = 1;
const NANOS: u32 = 2;

const PER_SECOND: i64 = 1_000_000;

/// Microseconds since 1970.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Default)]
pub(crate) struct Micros(pub i64);

/// An `Option<Micros>` in one word, for the times that come with every entity.
#[derive(Debug, Clone, Copy)]
pub(crate) struct OptionalTime(i64);

impl OptionalTime {
    /// No time in the service's range.
    const NONE: i64 = i64::MIN;

    #[inline]
    pub fn get(self) -> Option<Micros> {
        (self.0 != Self::NONE).then_some(Micros(self.0))
    }

    #[inline]
    pub fn or(self, other: Self) -> Self {
        self.get().map_or(other, Self::from)
    }
}

impl Default for OptionalTime {
    #[inline]
    fn default() -> Self {
        Self(Self::NONE)
    }
}

impl From<Micros> for OptionalTime {
    #[inline]
    fn from(time: Micros) -> Self {
        Self(time.0)
    }
}

impl Micros {
    /// Rounds down, and saturates far outside the service's range.
    #[inline]
    pub fn of(time: SystemTime) -> Self {
        Self(match time.duration_since(UNIX_EPOCH) {
            Ok(since) => i64::try_from(since.as_micros()).unwrap_or(i64::MAX),
            Err(before) => i64::try_from(before.duration().as_nanos().div_ceil(1000))
                .map_or(i64::MIN, |micros| -micros),
        })
    }

    /// `None` where the platform's clock cannot hold the time.
    #[inline]
    pub fn to_system(self) -> Option<SystemTime> {
        let distance = Duration::from_micros(self.0.unsigned_abs());
        if self.0 < 0 { UNIX_EPOCH.checked_sub(distance) } else { UNIX_EPOCH.checked_add(distance) }
    }

    #[inline]
    pub fn from_pb(time: prost_types::Timestamp) -> Self {
        let micros = i64::from(time.nanos).div_euclid(1000);
        Self(time.seconds.saturating_mul(PER_SECOND).saturating_add(micros))
    }

    #[inline]
    pub fn to_pb(self) -> prost_types::Timestamp {
        let nanos = self.0.rem_euclid(PER_SECOND) as i32 * 1000;
        prost_types::Timestamp { seconds: self.0.div_euclid(PER_SECOND), nanos }
    }

    #[inline]
    pub fn decode(message: &[u8]) -> Result<Self, Malformed> {
        // They come in this order, and then nothing is left for the loop.
        let (seconds, rest) = split_number(SECONDS, message)?;
        let (nanos, rest) = split_number(NANOS, rest)?;
        let mut time = prost_types::Timestamp { seconds: seconds as i64, nanos: nanos as i32 };
        for field in Fields(rest) {
            match field? {
                (SECONDS, Payload::Varint(seconds)) => time.seconds = seconds as i64,
                (NANOS, Payload::Varint(nanos)) => time.nanos = nanos as i32,
                _ => {}
            }
        }
        Ok(Self::from_pb(time))
    }

    /// The `Timestamp` message, in `buffer`. Zeros are left out, as protobuf does.
    #[inline]
    pub fn encode(self, buffer: &mut [u8; 32]) -> &[u8] {
        let time = self.to_pb();
        let mut end = 0;
        for (tag, value) in [
            (short_tag(SECONDS, VARINT), time.seconds as u64),
            (short_tag(NANOS, VARINT), time.nanos as u64),
        ] {
            if value != 0 {
                let (bytes, len) = varint(value);
                buffer[end] = tag;
                buffer[end + 1..end + 17].copy_from_slice(&bytes);
                end += 1 + len;
            }
        }
        &buffer[..end]
    }
}
