//! The signs of trouble that a client's recent attempts have shown.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::failure::{FailedRequest, FailureClass};
use crate::status::Code;
use crate::transport::Rpc;

/// Contention has winners. So many aborts over so long a time, with no commit between, are overload.
const MANY_ABORTS: u32 = 3;
const LONG_WITHOUT_COMMIT: Duration = Duration::from_secs(1);
/// How long after an unclear attempt the network counts as unreliable.
const UNRELIABLE_FOR: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct Trouble(Mutex<Signs>);

#[derive(Default)]
struct Signs {
    /// The first of the commits that were aborted since one succeeded, and how many there are.
    aborts: Option<(Instant, u32)>,
    last_unclear: Option<Instant>,
    times_over_capacity: u64,
}

impl Trouble {
    pub(super) fn note_success(&self, rpc: Rpc) {
        if rpc == Rpc::Commit {
            self.0.lock().aborts = None;
        }
    }

    pub(super) fn note_failure(&self, rpc: Rpc, failure: &FailedRequest) {
        let mut signs = self.0.lock();
        match failure.class() {
            FailureClass::Unclear => signs.last_unclear = Some(Instant::now()),
            FailureClass::Overloaded => signs.times_over_capacity += 1,
            _ if rpc == Rpc::Commit && failure.code == Code::Aborted => {
                let (_, count) = signs.aborts.get_or_insert((Instant::now(), 0));
                *count = count.saturating_add(1);
            }
            _ => {}
        }
    }

    /// Whether the service aborts every commit, which is one of its ways to shed load.
    pub fn aborts_everything(&self) -> bool {
        let aborts = self.0.lock().aborts;
        aborts.is_some_and(|(first, count)| {
            count >= MANY_ABORTS && first.elapsed() >= LONG_WITHOUT_COMMIT
        })
    }

    /// Whether a reply may well be lost.
    pub fn is_unreliable(&self) -> bool {
        self.0.lock().last_unclear.is_some_and(|then| then.elapsed() < UNRELIABLE_FOR)
    }

    /// How often the service has said that it is over its capacity.
    pub fn times_over_capacity(&self) -> u64 {
        self.0.lock().times_over_capacity
    }
}
