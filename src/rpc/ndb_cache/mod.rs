//! Locks a commit's keys in the Redis cache of Python's NDB, as NDB's own writers do.
//!
//! While a key is locked, NDB reads Datastore and caches nothing. So all is well as long as the
//! lock is there from before the commit is sent until it can no longer land. A lock that stays too
//! long costs only cache hits.

mod change;
mod doubts;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};
use uuid::Uuid;

use self::change::{CacheKey, Change, RENEW_AFTER};
use self::doubts::Doubts;
use super::failure::{FailedRequest, FailureClass};
use super::request::CommitRequest;
use crate::error::{Error, Result};
use crate::transport::{Redis, RpcFailure};

/// How long a commit that has ended waits for Redis, which is asked again without it after that.
const MAX_WAIT_FOR_UNLOCK: Duration = Duration::from_secs(1);

/// What the builder chose.
#[derive(Clone, Default)]
pub(crate) struct NdbCacheSettings {
    pub url: Option<String>,
    pub root_certificates: Vec<Vec<u8>>,
}

#[derive(Clone)]
pub(crate) struct NdbCache {
    redis: Arc<Redis>,
    doubts: Doubts,
}

/// What is known of a commit that has ended.
enum Ending {
    /// It was applied, or never will be.
    Clear,
    MayYetLand,
}

/// A commit's side of its lock. Dropping it says that the commit may yet land.
///
/// The lock itself is kept by a task. `close` does not wait for that, as it may run for minutes.
struct Lock {
    ending: oneshot::Sender<Ending>,
    keeper: JoinHandle<()>,
}

impl NdbCache {
    pub fn new(settings: &NdbCacheSettings) -> Result<Option<Self>> {
        let Some(url) = &settings.url else {
            if settings.root_certificates.is_empty() {
                return Ok(None);
            }
            return Err(Error::config("`ndb_cache_root_certificate` needs an `ndb_cache`"));
        };
        let redis = Redis::new(url, &settings.root_certificates)
            .map_err(|error| error.context("`ndb_cache`"))?;
        Ok(Some(Self { redis: Arc::new(redis), doubts: Doubts::default() }))
    }

    /// Has `send` send the commit while its keys are locked, or fails it as never sent.
    ///
    /// It waits for Redis for a part of the time until the most hurried caller needs an answer, `by`,
    /// so that this caller too learns the truth.
    pub(super) async fn around<T, F: Future<Output = Result<T, FailedRequest>>>(
        &self,
        mut request: CommitRequest,
        by: Instant,
        deadline: Instant,
        send: impl FnOnce(CommitRequest) -> F,
    ) -> Result<T, FailedRequest> {
        let time_left = || {
            let now = Instant::now();
            if now < by { by - now } else { deadline.saturating_duration_since(now) }
        };
        let keys: Vec<_> = request.keys().filter_map(CacheKey::of).collect();
        if keys.is_empty() {
            return send(request).await;
        }
        let lock = self.lock(keys, time_left() / 4 * 3).await;
        let lock = lock.map_err(|failure| FailedRequest::unlocked(failure, *request.kind()))?;
        let result = send(request).await;
        let _ = lock.ending.send(match &result {
            Err(failure) if failure.class() == FailureClass::Unclear => Ending::MayYetLand,
            _ => Ending::Clear,
        });
        // If Redis lost the lock meanwhile, this is what removes an entity that NDB then cached.
        let _ = timeout((time_left() / 2).min(MAX_WAIT_FOR_UNLOCK), lock.keeper).await;
        result
    }

    async fn lock(&self, keys: Vec<CacheKey>, wait: Duration) -> Result<Lock, RpcFailure> {
        let (report, placed) = oneshot::channel();
        let (ending, ended) = oneshot::channel();
        let keeper = tokio::spawn(self.clone().keep(keys, report, ended));
        let failure = match timeout(wait, placed).await {
            Ok(Ok(Ok(()))) => return Ok(Lock { ending, keeper }),
            Ok(Ok(Err(failure))) => failure,
            Ok(Err(_)) | Err(_) => self.redis.silence(),
        };
        let _ = ending.send(Ending::Clear);
        Err(failure)
    }

    /// The whole life of one lock. In a task, each command has its full time however hurried the
    /// callers are, so a dead connection is always found out.
    async fn keep(
        self,
        keys: Vec<CacheKey>,
        report: oneshot::Sender<Result<(), RpcFailure>>,
        ended: oneshot::Receiver<Ending>,
    ) {
        let Self { redis, doubts } = &self;
        let token = &Uuid::new_v4().to_string();
        if let Err(failure) = Change::Lock(token).make(redis, &keys).await {
            let _ = report.send(Err(failure));
            // It may be only the answer that was lost.
            let _ = Change::Unlock(token).make(redis, &keys).await;
            return;
        }
        let _ = report.send(Ok(()));
        let renew = async {
            loop {
                sleep(RENEW_AFTER).await;
                let _ = Change::Lock(token).insist(redis, &keys).await;
            }
        };
        let ending = tokio::select! {
            biased;
            ending = ended => ending.unwrap_or(Ending::MayYetLand),
            never = renew => never,
        };
        let last = match ending {
            Ending::Clear => Change::Unlock(token),
            Ending::MayYetLand => {
                doubts.add(redis, &keys);
                Change::Doubt(token)
            }
        };
        let _ = last.insist(redis, &keys).await;
    }
}
