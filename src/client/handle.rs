//! The handle, and the ways to derive one from another.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use super::catalogs::{Catalogs, Notice};
use super::ids::IdPools;
use super::internal::Locals;
use super::query::ShardSpread;
use crate::batch::BatchQueue;
use crate::batch::ids::PendingId;
use crate::batch::lookups::PendingLookup;
use crate::batch::writes::PendingWrite;
use crate::clock::Clock;
use crate::error::{Error, ErrorKind, Result};
use crate::model::{Key, names};
use crate::query::token::TokenSeal;
use crate::rpc::call::{Call, HandleOptions, Length};
use crate::rpc::hedge::Hedger;
use crate::rpc::retry::{RetryPolicy, later};
use crate::rpc::service::{Backend, Service};
use crate::rpc::session::View;
use crate::rpc::telemetry::{Subject, Telemetry};
use crate::tasks::check_runtime;
use crate::traffic::cost::{Meter, Meters};
use crate::traffic::{HotSpot, Traffic};
use crate::transport::Transport;
use crate::wire::key::Tie;
use crate::wire::partition::Partition;
use crate::wire::time::Micros;

/// A handle on one namespace of one database.
///
/// Clones are cheap, and they and all handles derived from them share connections and batches. So
/// make one at start-up, and clone it or borrow it everywhere.
///
/// ```
/// use typed_datastore::{Datastore, Entity};
///
/// #[derive(Entity)]
/// struct Task {
///     done: bool,
/// }
///
/// # #[tokio::main] async fn main() -> typed_datastore::Result<()> {
/// let db = Datastore::in_memory().namespace("tenant-a")?;
/// let task = db.create(Task { done: false }).await?;
/// db.update(task.key(), |task| task.done = true).await?;
/// assert!(db.get(task.key()).await?.is_some_and(|task| task.done));
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// Each method says how it can fail. Besides that, any call that goes to the service can fail with:
///
/// - a [transient](crate::Error::is_transient) error such as [`Timeout`](ErrorKind::Timeout), after
///   it has retried for as long as its time allowed;
/// - [`Unauthenticated`](ErrorKind::Unauthenticated),
///   [`PermissionDenied`](ErrorKind::PermissionDenied), [`Config`](ErrorKind::Config) or
///   [`Rejected`](ErrorKind::Rejected), if the service refuses it;
/// - [`WrongPartition`](ErrorKind::WrongPartition), if a key belongs to another namespace, or a
///   mandatory one was not chosen;
/// - [`Misuse`](ErrorKind::Misuse), if it is made inside the closure of a transaction;
/// - [`Closed`](ErrorKind::Closed), after [`close`](Self::close).
///
/// A write that fails was not stored, unless the error is
/// [`OutcomeUnknown`](ErrorKind::OutcomeUnknown) or [`PartlyStored`](ErrorKind::PartlyStored). The
/// manual says [what to do about each kind](crate::manual::errors).
#[derive(Clone)]
pub struct Datastore {
    pub(super) shared: Arc<Client>,
    pub(super) options: Arc<HandleOptions>,
}

/// What all the handles of one client have in common.
pub(super) struct Client {
    pub service: Arc<Service>,
    pub lookups: Arc<BatchQueue<PendingLookup>>,
    pub allocations: Arc<BatchQueue<PendingId>>,
    pub writes: Arc<BatchQueue<PendingWrite>>,
    pub ids: IdPools,
    pub shard_spread: ShardSpread,

    /// `None` in the client that serves the catalogs of another.
    pub catalogs: Option<Catalogs>,
    pub clock: Clock,
    pub locals: Locals,
    pub token_seal: TokenSeal,
    requires_namespace: bool,
    closed: AtomicBool,
}

/// What the builder chose.
pub(crate) struct Settings {
    pub root: Partition,
    pub retry: RetryPolicy,
    pub clock: Clock,
    pub requires_namespace: bool,
    pub traffic: Traffic,
    pub hedges_reads: bool,
    pub token_seal: TokenSeal,
    pub seed: u64,
    #[cfg(feature = "ndb-cache")]
    pub ndb_cache: Option<crate::rpc::ndb_cache::NdbCache>,
}

/// The ways to one backend.
pub(crate) struct Transports {
    pub calls: Arc<dyn Transport>,
    pub catalogs: Arc<dyn Transport>,
}

impl Datastore {
    pub(crate) fn on(
        transports: Transports,
        backend: Backend,
        notice: Notice,
        settings: Settings,
    ) -> Self {
        let for_catalogs = Settings {
            root: settings.root.clone(),
            retry: settings.retry.clone(),
            clock: settings.clock.clone(),
            requires_namespace: false,
            traffic: Traffic::new([], false),
            hedges_reads: false,
            token_seal: TokenSeal::Checksum,
            seed: !settings.seed,
            // That client also repairs the user's entities.
            #[cfg(feature = "ndb-cache")]
            ndb_cache: settings.ndb_cache.clone(),
        };
        let catalogs =
            Catalogs::new(Self::client(transports.catalogs, backend, for_catalogs, None), notice);
        Self::client(transports.calls, backend, settings, Some(catalogs))
    }

    fn client(
        transport: Arc<dyn Transport>,
        backend: Backend,
        settings: Settings,
        catalogs: Option<Catalogs>,
    ) -> Self {
        let Settings {
            root,
            retry,
            clock,
            requires_namespace,
            traffic,
            hedges_reads,
            token_seal,
            seed,
            ..
        } = settings;
        let options = HandleOptions {
            partition: Arc::new(root.clone()),
            view: View::Latest,
            read_time: None,
            meters: Meters::default(),
            timeout: retry.timeout,
            steps_until: None,
            read_only: false,
            exactly_once: false,
            include_expired: false,
            outside_transaction: false,
            outlives_close: false,
            needs_namespace: requires_namespace,
        };
        // The client that reads catalogs serves no one call, and leaves no trace.
        let telemetry = catalogs.as_ref().map(|_| Telemetry::new(&root, transport.endpoint()));
        let telemetry = telemetry.unwrap_or_default();
        let mut service = Service::new(transport, backend, root, retry, traffic, telemetry, seed);
        service.hedger = hedges_reads.then(Hedger::default);
        service.leases = catalogs.clone().map(|catalogs| Box::new(catalogs) as _);
        #[cfg(feature = "ndb-cache")]
        {
            service.ndb_cache = settings.ndb_cache;
        }
        let service = Arc::new(service);
        let shared = Client {
            lookups: BatchQueue::new(service.clone()),
            allocations: BatchQueue::new(service.clone()),
            writes: BatchQueue::new(service.clone()),
            service,
            ids: IdPools::default(),
            shard_spread: ShardSpread::default(),

            catalogs,
            clock,
            locals: Locals::default(),
            token_seal,
            requires_namespace,
            closed: AtomicBool::new(false),
        };
        Self { shared: Arc::new(shared), options: Arc::new(options) }
    }

    pub(super) fn with(&self, change: impl FnOnce(&mut HandleOptions)) -> Self {
        let mut options = HandleOptions::clone(&self.options);
        change(&mut options);
        Self { shared: self.shared.clone(), options: Arc::new(options) }
    }

    /// A handle on another namespace.
    ///
    /// It fails if the name is not 1 to 100 ASCII letters, digits, `.`, `_` and `-`, or is reserved.
    pub fn namespace(&self, name: &str) -> Result<Self> {
        if name.is_empty() {
            let message =
                "a namespace's name cannot be empty: for the default one, use `default_namespace`";
            return Err(Error::new(ErrorKind::InvalidName, message));
        }
        self.listed_namespace(name)
    }

    /// A handle on the default namespace. It fails if the builder made a namespace mandatory.
    pub fn default_namespace(&self) -> Result<Self> {
        self.listed_namespace("")
    }

    /// A handle on a namespace as the service names it, where the default one is empty.
    pub(crate) fn listed_namespace(&self, name: &str) -> Result<Self> {
        names::require(names::namespace(name))?;
        if name.is_empty() && self.shared.requires_namespace {
            return Err(no_namespace());
        }
        Ok(self.with(|options| {
            options.partition = Arc::new(options.partition.with_namespace(name));
            options.needs_namespace = false;
        }))
    }

    /// A reference to this handle's entity with that key, which can be stored in any namespace and
    /// [followed](Self::follow) from there. It fails if the key belongs to another namespace.
    ///
    /// ```
    /// # use typed_datastore::{Datastore, Entity, Key};
    /// # #[derive(Entity)] struct Plan {}
    /// # #[derive(Entity)] struct Account { plan: Key<Plan> }
    /// # #[tokio::main] async fn main() -> typed_datastore::Result<()> {
    /// let db = Datastore::in_memory();
    /// let tenant = db.namespace("acme")?;
    /// let plan = db.create(Plan {}).await?;
    /// assert!(tenant.create(Account { plan: plan.key().clone() }).await.is_err());
    ///
    /// let account = tenant.create(Account { plan: db.absolute_key(plan.key())? }).await?;
    /// let (there, key) = tenant.follow(&account.plan)?;
    /// assert!(there.get(&key).await?.is_some());
    /// # Ok(()) }
    /// ```
    pub fn absolute_key<T>(&self, key: &Key<T>) -> Result<Key<T>> {
        self.check_usable()?;
        key.raw.require_usable(self.partition())?;
        let mut key = key.relative();
        key.raw.tie_to(self.partition().clone(), Tie::Absolute);
        Ok(key)
    }

    /// A handle on the namespace that a reference points to, and the key as it is known there.
    ///
    /// Only an [absolute](Self::absolute_key) key leads to another namespace, so a key string from
    /// a caller never does. One to another project or database can only be followed from a handle
    /// on that one.
    ///
    /// It fails with [`WrongPartition`](ErrorKind::WrongPartition) for a key of another project or
    /// database, or one that was read in another namespace.
    pub fn follow<T>(&self, key: &Key<T>) -> Result<(Self, Key<T>)> {
        let db = match key.raw.absolute_home() {
            Some(home) => self.listed_namespace(&home.namespace)?,
            None => self.clone(),
        };
        let mut key = key.clone();
        if let Some((home, _)) = key.raw.home() {
            db.partition().require_same(home, format_args!("the key {:?}", key.relative()))?;
            key.raw.tie_to(db.partition().clone(), Tie::Guard);
        }
        Ok((db, key))
    }

    /// A handle that refuses every write, for a safe look at production.
    #[must_use]
    pub fn read_only(&self) -> Self {
        self.with(|options| options.read_only = true)
    }

    /// A read-only handle on the data as it was at `time`.
    ///
    /// The service keeps the past hour, and with point-in-time recovery whole minutes of the past week.
    #[must_use]
    pub fn at(&self, time: SystemTime) -> Self {
        let time = Micros::of(time);
        self.read_only().with(|options| {
            options.view = View::At(time);
            options.read_time = Some(time);
        })
    }

    /// A handle whose writes and transactions find out what became of a commit whose reply was
    /// lost, and go on from there.
    ///
    /// Each is applied at most once, and [`OutcomeUnknown`](ErrorKind::OutcomeUnknown) is left for
    /// an outage that outlasts the call. It costs one more entity write in each commit.
    #[must_use]
    pub fn exactly_once(&self) -> Self {
        self.with(|options| options.exactly_once = true)
    }

    /// A handle that sees entities whose `expires` time has passed, as long as they are stored.
    #[must_use]
    pub fn including_expired(&self) -> Self {
        self.with(|options| options.include_expired = true)
    }

    /// A handle that may be used inside a transaction's closure. Its calls are no part of the
    /// transaction: what it reads may change before the commit, and what it writes is not rolled
    /// back, and is written again whenever the closure runs again.
    #[must_use]
    pub fn outside_transaction(&self) -> Self {
        self.with(|options| options.outside_transaction = true)
    }

    /// A handle whose calls have this long, in place of the policy's [`timeout`](RetryPolicy::timeout).
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        self.with(|options| options.timeout = timeout)
    }

    /// A handle that counts what its calls cost, and those of the handles derived from it.
    ///
    /// ```
    /// # use typed_datastore::{Datastore, Entity, key};
    /// # #[derive(Entity)] struct Task {}
    /// # #[tokio::main] async fn main() -> typed_datastore::Result<()> {
    /// let (db, meter) = Datastore::in_memory().metered();
    /// db.get(&key!(Task, "inbox")).await?;
    /// assert_eq!(meter.cost().reads, 1);
    /// # Ok(()) }
    /// ```
    #[must_use]
    pub fn metered(&self) -> (Self, Meter) {
        let meter = Meter::new();
        (self.with(|options| options.meters.add(&meter)), meter)
    }

    /// The hot spots that this client's traffic has shown so far, each of which was also logged as
    /// one `tracing` warning. A load test can assert that there are none.
    pub fn hot_spots(&self) -> Vec<HotSpot> {
        self.shared.service.traffic.hot_spots()
    }

    /// The project's ID.
    pub fn project(&self) -> &str {
        &self.partition().project
    }

    /// The database's ID, which is empty for the default one.
    pub fn database(&self) -> &str {
        &self.partition().database
    }

    /// This handle's namespace, which is empty for the default one.
    pub fn namespace_name(&self) -> &str {
        &self.partition().namespace
    }

    /// Whether this handle refuses every write.
    pub fn is_read_only(&self) -> bool {
        self.options.read_only
    }

    /// The clock behind `created`, `updated` and `expires`.
    pub fn clock(&self) -> &Clock {
        &self.shared.clock
    }

    /// Refuses new calls on this handle and all that share its client, then waits for queued
    /// writes, running updates and transactions, and rollbacks. Call it before the process exits.
    pub async fn close(&self) {
        self.shared.closed.store(true, SeqCst);
        let service = &self.shared.service;
        service.tasks.wait_until_idle().await;
        if check_runtime().is_ok() {
            let call = self.call("close", "");
            service.delete_idle_receipts(&call.context()).await;
            call.timer.stop(None);
        }
    }

    #[inline]
    pub(crate) fn partition(&self) -> &Arc<Partition> {
        &self.options.partition
    }

    /// Starts a call on a model's kind, or on none.
    #[inline]
    pub(super) fn call(&self, operation: &'static str, kind: &'static str) -> Call {
        self.start(Subject { operation, kind, model_kind: kind, query: None })
    }

    /// Like [`call`](Self::call), for a kind that may have been chosen at run time.
    pub(super) fn call_on_kind(&self, operation: &'static str, kind: &str) -> Call {
        self.start(Subject { operation, kind, model_kind: "", query: None })
    }

    /// Like [`call`](Self::call), for one that writes `size` entities.
    pub(super) fn bulk_call(
        &self,
        operation: &'static str,
        kind: &'static str,
        size: usize,
    ) -> Call {
        let call = self.call(operation, kind);
        call.span.record("db.operation.batch.size", (size != 1).then_some(size));
        call.on_entities(size)
    }

    /// Starts the span, the timer and the deadline of a call.
    #[inline]
    pub(super) fn start(&self, subject: Subject<'_>) -> Call {
        let telemetry = &self.shared.service.telemetry;
        let span = telemetry.call_span(subject);
        let now = Instant::now();
        let (deadline, length) = match self.options.steps_until {
            Some(deadline) => (deadline, Length::Step),
            None => (later(now, self.options.timeout), Length::Short),
        };
        let timer = telemetry.metrics.time_call(subject, now);
        Call { options: self.options.clone(), deadline, length, span, timer }
    }

    /// Refuses a call that this handle cannot make at all. Every call checks this before it waits
    /// for anything, since a timer panics outside a runtime.
    #[inline]
    pub(super) fn check_open(&self) -> Result<()> {
        self.check_usable()?;
        check_runtime()
    }

    /// The part of [`check_open`](Self::check_open) that needs no runtime.
    #[inline]
    pub(super) fn check_usable(&self) -> Result<()> {
        if self.options.needs_namespace {
            Err(no_namespace())
        } else if self.shared.closed.load(SeqCst) && !self.options.outlives_close {
            Err(Error::new(ErrorKind::Closed, "the handle was closed"))
        } else {
            Ok(())
        }
    }
}

fn no_namespace() -> Error {
    Error::new(
        ErrorKind::WrongPartition,
        "this client requires a namespace: choose one with `namespace`",
    )
}

impl fmt::Debug for Datastore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Datastore")
            .field("backend", &self.shared.service.backend)
            .field("project", &self.project())
            .field("database", &self.database())
            .field("namespace", &self.namespace_name())
            .finish_non_exhaustive()
    }
}
