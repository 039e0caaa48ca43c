//! NDB's keys in Redis, and the changes that are made to their locks.
//!
//! A lock is `00`, and then `.` and a token for each writer. NDB treats others' tokens as opaque,
//! so ours end in `@` and the time at which they lapse. Without that, a killed writer's token would
//! stay on a key for as long as other writes kept renewing the lock.

use std::time::Duration;

use redis::Cmd;
use tokio::time::sleep;

use crate::rpc::commit::LANDING;
use crate::rpc::retry::after;
use crate::transport::{Redis, RpcFailure};
use crate::wire::key;

/// NDB's writes cut any lock's life to this.
const NDB_LIFE: Duration = Duration::from_secs(64);
/// It leaves time for a renewal to be tried many times within `NDB_LIFE`.
pub(super) const RENEW_AFTER: Duration = Duration::from_secs(30);
/// A lock outlasts its commit, at whatever moment its process is killed.
const LIFE: Duration = LANDING.saturating_add(RENEW_AFTER);

/// All the unclear commits on a key share this token, so that an outage does not make its lock grow.
const IN_DOUBT: &str = "in-doubt";
/// Left out so that no query, which may wait for a catalog, ever waits for Redis.
const CATALOG_KIND: &str = "TypedDatastoreCatalog";

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// The key under which NDB caches an entity.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct CacheKey(Vec<u8>);

impl CacheKey {
    /// From a `Key` message as it is sent, which is byte for byte as NDB serializes it.
    pub fn of(message: &[u8]) -> Option<Self> {
        let is_catalog = key::elements(message).last().is_some_and(|it| it.kind == CATALOG_KIND);
        (!is_catalog).then(|| Self([b"NDB30", message].concat()))
    }
}

/// Each drops any cached entity, and any reader's claim to cache one.
#[derive(Clone, Copy)]
pub(super) enum Change<'a> {
    /// Places or renews a commit's token.
    Lock(&'a str),
    Unlock(&'a str),
    /// Trades a commit's token for [`IN_DOUBT`], which is never removed, and lapses.
    Doubt(&'a str),
    RenewDoubt,
}

impl Change<'_> {
    /// One round trip.
    pub async fn make(self, redis: &Redis, keys: &[CacheKey]) -> Result<(), RpcFailure> {
        redis.run(&self.command(keys)).await
    }

    /// Tries until it is made, or for as long as a lock lasts.
    pub async fn insist(self, redis: &Redis, keys: &[CacheKey]) -> Result<(), RpcFailure> {
        let until = after(LIFE);
        let mut pause = FIRST_PAUSE;
        loop {
            match self.make(redis, keys).await {
                Ok(()) => return Ok(()),
                Err(failure) if after(pause) >= until => {
                    tracing::warn!(
                        cause = failure.message,
                        "a lock in NDB's cache was left to lapse"
                    );
                    return Err(failure);
                }
                Err(_) => sleep(pause).await,
            }
            pause = (2 * pause).min(LONGEST_PAUSE);
        }
    }

    /// `EVAL`, since `EVALSHA` takes more round trips whenever the server has forgotten the script.
    fn command(self, keys: &[CacheKey]) -> Cmd {
        let (remove, add, life) = match self {
            Self::Lock(token) => ("", token, LIFE),
            Self::Unlock(token) => (token, "", Duration::ZERO),
            Self::Doubt(token) => (token, IN_DOUBT, LIFE),
            Self::RenewDoubt => ("", IN_DOUBT, NDB_LIFE),
        };
        let mut command = redis::cmd("EVAL");
        command.arg(include_str!("change.lua")).arg(keys.len());
        for CacheKey(key) in keys {
            command.arg(key);
        }
        command.arg(remove).arg(add).arg(life.as_secs());
        command
    }
}
