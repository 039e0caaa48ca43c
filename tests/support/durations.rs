//! Short ways to write a duration.

use std::time::Duration;

pub const MILLISECOND: Duration = ms(1);
pub const SECOND: Duration = Duration::from_secs(1);
pub const MINUTE: Duration = minutes(1);
pub const DAY: Duration = minutes(24 * 60);

pub const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub const fn minutes(count: u64) -> Duration {
    Duration::from_secs(60 * count)
}
