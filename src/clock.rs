//! The time that a handle, or the embedded engine, takes to be now.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tokio::time::Instant;

/// The source of `created` and `updated` times, and of the time that expiry is checked against.
///
/// Clones share one time, so a test keeps one and moves it.
///
/// ```
/// use std::time::{Duration, UNIX_EPOCH};
/// use typed_datastore::Clock;
///
/// let clock = Clock::stopped_at(UNIX_EPOCH);
/// clock.advance(Duration::from_secs(60));
/// assert_eq!(clock.now(), UNIX_EPOCH + Duration::from_secs(60));
/// ```
#[derive(Debug, Clone, Default)]
pub struct Clock(Arc<Mutex<TimeSource>>);

#[derive(Debug, Clone, Copy, Default)]
enum TimeSource {
    #[default]
    System,
    Stopped(SystemTime),
    Running(SystemTime, Instant),
}

impl Clock {
    /// The system's time, until it is [`set`](Self::set).
    pub fn system() -> Self {
        Self::default()
    }

    /// A clock that moves only when told to.
    pub fn stopped_at(time: SystemTime) -> Self {
        Self(Arc::new(Mutex::new(TimeSource::Stopped(time))))
    }

    /// A clock that starts at `time` and follows tokio's time, also when that is paused.
    pub fn running_from(time: SystemTime) -> Self {
        Self(Arc::new(Mutex::new(TimeSource::Running(time, Instant::now()))))
    }

    /// The current time.
    pub fn now(&self) -> SystemTime {
        let source = *self.0.lock();
        match source {
            TimeSource::System => SystemTime::now(),
            TimeSource::Stopped(time) => time,
            TimeSource::Running(time, since) => later(time, since.elapsed()),
        }
    }

    /// Moves the clock to `time`. One that was running runs on from there.
    pub fn set(&self, time: SystemTime) {
        let mut source = self.0.lock();
        *source = match *source {
            TimeSource::Stopped(_) => TimeSource::Stopped(time),
            TimeSource::System | TimeSource::Running(..) => {
                TimeSource::Running(time, Instant::now())
            }
        };
    }

    /// Moves the clock forward.
    pub fn advance(&self, by: Duration) {
        self.set(later(self.now(), by));
    }
}

fn later(time: SystemTime, by: Duration) -> SystemTime {
    time.checked_add(by).unwrap_or(time)
}
