//! The engine's public handle.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use fastrand::Rng;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;

use super::capacity::Capacity;
use super::fault::Fault;
use super::network::Network;
use super::observe::{Call, Usage};
use super::service::{Billing, Concurrency, EngineService, ServeMode};
use super::status::Status;
use crate::clock::Clock;
use crate::error::Result;
use crate::query::index::Indexes;
use crate::transport::Rpc;

/// A Datastore in this process's memory. Clones share the data and every setting.
///
/// It holds any number of projects, databases and namespaces, and is gone with its last handle.
/// Settings can change at any time, and each returns the handle so that they chain.
///
/// ```
/// use std::time::Duration;
/// use typed_datastore::memory::{Engine, Fault, Rpc};
///
/// let engine = Engine::with_seed(7);
/// engine.set_latency(Duration::from_millis(5)).limit_query_batches(10);
/// engine.inject(Rpc::Commit, Fault::LoseReply);
/// assert_eq!(engine.count(Rpc::Commit), 0);
/// ```
#[derive(Clone)]
pub struct Engine(pub(super) Arc<EngineState>);

pub(super) struct EngineState {
    seed: u64,
    clients: AtomicU64,
    pub service: Mutex<EngineService>,
    pub network: Mutex<Network>,
    pub stalled: watch::Sender<bool>,
    pub includes_catalog_traffic: AtomicBool,
    catalog_changes: Arc<AtomicU64>,
}

impl Engine {
    /// An empty engine with seed 0.
    pub fn new() -> Self {
        Self::with_seed(0)
    }

    /// An empty engine whose IDs, shuffles and random faults follow from `seed`.
    pub fn with_seed(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let clock = Clock::running_from(SystemTime::now());
        Self(Arc::new(EngineState {
            seed,
            clients: AtomicU64::new(0),
            service: Mutex::new(EngineService::new(rng.fork(), clock)),
            network: Mutex::new(Network::new(rng)),
            stalled: watch::Sender::new(false),
            includes_catalog_traffic: AtomicBool::new(false),
            catalog_changes: Arc::default(),
        }))
    }

    /// Counts the changes that its clients' jobs have made to catalogs.
    pub(crate) fn catalog_changes(&self) -> Arc<AtomicU64> {
        self.0.catalog_changes.clone()
    }

    /// A seed for one more client, so that clients back off differently but repeatably.
    pub(crate) fn client_seed(&self) -> u64 {
        self.0.seed.wrapping_add(self.0.clients.fetch_add(1, Ordering::Relaxed) << 32)
    }

    /// The service's clock. It starts at the system's time and follows tokio's, paused or not.
    ///
    /// Versions and read times never go back, even if the clock does.
    pub fn clock(&self) -> Clock {
        self.0.service.lock().clock.clone()
    }

    /// Gives the service another clock.
    pub fn set_clock(&self, clock: Clock) -> &Self {
        self.with_service(|service| service.clock = clock)
    }

    /// Makes every call take this long, half on the way there and half on the way back.
    pub fn set_latency(&self, round_trip: Duration) -> &Self {
        self.with_network(|network| network.latency = round_trip)
    }

    /// Sets how the transactions that begin from now on are kept apart. By default they take locks.
    pub fn set_concurrency(&self, concurrency: Concurrency) -> &Self {
        self.with_service(|service| service.concurrency = concurrency)
    }

    /// Serves only this many operations a second (at least one). Further requests queue, and one
    /// that would wait there for more than `longest_wait` fails with `ResourceExhausted`.
    ///
    /// Each key of a lookup and each mutation of a commit is an operation, and so is any other request.
    pub fn set_capacity(&self, per_second: u32, longest_wait: Duration) -> &Self {
        let capacity = Capacity::new(per_second, longest_wait);
        self.with_network(|network| network.capacity = Some(capacity))
    }

    /// Answers at most this many keys of a lookup (at least one), and defers the rest.
    pub fn limit_lookups(&self, keys: usize) -> &Self {
        self.with_service(|service| service.reply_settings.lookup_keys = keys.max(1))
    }

    /// Whether a lookup answers its keys in a random order.
    pub fn shuffle_lookups(&self, shuffle: bool) -> &Self {
        self.with_service(|service| service.reply_settings.shuffle_lookups = shuffle)
    }

    /// Ends a query's batch after this many rows (at least one), in place of 300.
    pub fn limit_query_batches(&self, rows: usize) -> &Self {
        self.with_service(|service| service.reply_settings.batch_rows = rows.max(1))
    }

    /// Answers this share of query requests, from 0 to 1, with an empty batch that is not the last.
    pub fn send_empty_batches(&self, rate: f64) -> &Self {
        self.with_service(|service| service.reply_settings.empty_batch_rate = rate)
    }

    fn with_service(&self, change: impl FnOnce(&mut EngineService)) -> &Self {
        change(&mut self.0.service.lock());
        self
    }

    fn with_network(&self, change: impl FnOnce(&mut Network)) -> &Self {
        change(&mut self.0.network.lock());
        self
    }
}

/// Composite indexes.
impl Engine {
    /// Refuses every query that `indexes` do not cover, as the hosted service does.
    pub fn require_indexes(&self, indexes: Indexes) -> &Self {
        self.with_service(|service| service.indexes.deployed = Some(indexes))
    }

    /// The composite indexes that queries have needed so far, refused ones included.
    pub fn needed_indexes(&self) -> Indexes {
        self.0.service.lock().indexes.needed.clone()
    }

    /// Adds to the `index.yaml` at `path` each index that a query has needed or comes to need,
    /// unless the file covers it. Its entries and comments stay.
    ///
    /// Any number of engines, threads and processes can record into one file. If it cannot be
    /// written later on, the query fails.
    ///
    /// # Errors
    /// [`ErrorKind::Config`](crate::ErrorKind::Config) if the file cannot be created, or is no
    /// index file in UTF-8.
    pub fn record_indexes(&self, path: impl Into<PathBuf>) -> Result<&Self> {
        self.0.service.lock().indexes.record_into(path.into())?;
        Ok(self)
    }

    /// Appends to the file at `path` what each query has needed or comes to need, covered or not.
    ///
    /// Any number of engines, threads and processes can log into one file. [`Indexes::from_log`]
    /// reads it, for [`Indexes::minimal`] and [`Indexes::unneeded`].
    ///
    /// # Errors
    /// [`ErrorKind::Config`](crate::ErrorKind::Config) if the file cannot be written. If that
    /// happens later on, the query fails.
    pub fn log_needed_indexes(&self, path: impl Into<PathBuf>) -> Result<&Self> {
        self.0.service.lock().indexes.log_into(path.into())?;
        Ok(self)
    }
}

/// Faults.
impl Engine {
    /// Makes the next call of `rpc` suffer `fault`. Faults for one RPC strike in the order given.
    pub fn inject(&self, rpc: Rpc, fault: Fault) -> &Self {
        self.inject_times(rpc, fault, 1)
    }

    /// Makes the next `calls` calls of `rpc` suffer `fault`.
    pub fn inject_times(&self, rpc: Rpc, fault: Fault, calls: usize) -> &Self {
        self.with_network(|network| network.faults.queue(rpc, fault, calls))
    }

    /// Makes this share of all calls, from 0 to 1, suffer a transient fault of any kind.
    ///
    /// Some of these make the caller wait out its deadline, so pause tokio's time.
    pub fn inject_randomly(&self, rate: f64) -> &Self {
        self.with_network(|network| network.faults.at_random(rate, None))
    }

    /// Makes this share of all calls, from 0 to 1, suffer one of `faults`.
    pub fn inject_randomly_from(
        &self,
        rate: f64,
        faults: impl IntoIterator<Item = Fault>,
    ) -> &Self {
        let faults = faults.into_iter().collect();
        self.with_network(|network| network.faults.at_random(rate, Some(faults)))
    }

    /// Withdraws the faults that have not struck, and stops the random ones.
    pub fn clear_faults(&self) -> &Self {
        self.with_network(|network| network.faults.clear())
    }

    /// Makes every call wait, unapplied, until [`resume`](Self::resume) or its deadline.
    pub fn stall(&self) -> &Self {
        self.0.stalled.send_replace(true);
        self
    }

    /// Ends a [`stall`](Self::stall).
    pub fn resume(&self) -> &Self {
        self.0.stalled.send_replace(false);
        self
    }
}

/// Observation.
impl Engine {
    /// How many calls of `rpc` were attempted, failed ones included.
    pub fn count(&self, rpc: Rpc) -> u64 {
        self.0.network.lock().counts.get(&rpc).copied().unwrap_or(0)
    }

    /// How many calls were attempted in all.
    pub fn total_count(&self) -> u64 {
        self.0.network.lock().counts.values().sum()
    }

    /// What the service would have billed so far.
    pub fn usage(&self) -> Usage {
        self.0.service.lock().usage
    }

    /// How many transactions have begun and have neither ended nor expired.
    pub fn open_transactions(&self) -> usize {
        self.0.service.lock().open_transactions()
    }

    /// Starts to log every call, for [`take_calls`](Self::take_calls).
    pub fn record_calls(&self) -> &Self {
        self.with_network(|network| {
            network.log.get_or_insert_default();
        })
    }

    /// Empties the log, and returns its calls in the order that they started.
    pub fn take_calls(&self) -> Vec<Call> {
        self.0.network.lock().log.as_mut().map(std::mem::take).unwrap_or_default()
    }
}

/// Raw access, in `google.datastore.v1` protobuf messages.
impl Engine {
    /// Serves a request for a fixture: with no fault, stall or latency, and neither counted,
    /// logged nor billed. It waits for locks like any other.
    ///
    /// # Errors
    /// The status with which the service refuses it.
    pub async fn raw(&self, rpc: Rpc, request: &[u8]) -> Result<Vec<u8>, Status> {
        tokio::task::yield_now().await;
        self.handle(rpc, Bytes::copy_from_slice(request), ServeMode::Full, Billing::Free).await
    }

    /// Serves a request as if a client had sent it, as a mock server would.
    ///
    /// # Errors
    /// The status of the service or of a fault; `DeadlineExceeded` after `timeout`.
    pub async fn raw_with_faults(
        &self,
        rpc: Rpc,
        request: &[u8],
        timeout: Duration,
    ) -> Result<Vec<u8>, Status> {
        const YEAR: Duration = Duration::from_secs(365 * 24 * 60 * 60);
        let deadline = Instant::now() + timeout.min(YEAR);
        let outcome = self.attempt(rpc, Bytes::copy_from_slice(request), deadline).await;
        outcome.map(Vec::from).map_err(|(_, status)| status)
    }
}

impl Default for Engine {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").field("seed", &self.0.seed).finish_non_exhaustive()
    }
}
