//! Keeps the keys of unclear commits locked until those can no longer land.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use super::change::{CacheKey, Change, RENEW_AFTER};
use crate::rpc::commit::{LANDING, WRITES_PER_COMMIT};
use crate::rpc::retry::after;
use crate::transport::Redis;

/// One task renews them all, so an outage costs Redis no more than its number of keys.
#[derive(Clone, Default)]
pub(super) struct Doubts(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// Until when a commit to each key can land.
    keys: HashMap<CacheKey, Instant>,
    renewer: Option<JoinHandle<()>>,
}

impl Doubts {
    pub fn add(&self, redis: &Arc<Redis>, keys: &[CacheKey]) {
        let until = after(LANDING);
        let mut state = self.0.lock();
        state.keys.extend(keys.iter().map(|key| (key.clone(), until)));
        // A task also ends with its runtime, which a client can outlive.
        if state.renewer.as_ref().is_none_or(JoinHandle::is_finished) {
            state.renewer = Some(tokio::spawn(self.clone().renew(redis.clone())));
        }
    }

    /// A key's last renewal comes after its time, and so drops whatever was cached if Redis lost
    /// the lock.
    async fn renew(self, redis: Arc<Redis>) {
        loop {
            sleep(RENEW_AFTER).await;
            let start = Instant::now();
            let keys: Vec<_> = self.0.lock().keys.keys().cloned().collect();
            for keys in keys.chunks(WRITES_PER_COMMIT) {
                if Change::RenewDoubt.insist(&redis, keys).await.is_err() {
                    break;
                }
            }
            let mut state = self.0.lock();
            state.keys.retain(|_, until| *until > start);
            if state.keys.is_empty() {
                *state = State::default();
                return;
            }
        }
    }
}
