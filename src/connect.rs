//! Makes a handle, and picks its backend.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use google_cloud_auth::build_errors::Error as BuildError;
use google_cloud_auth::credentials::Credentials;

use crate::client::{Datastore, Notice, Settings, Transports};
use crate::clock::Clock;
use crate::error::{Error, ErrorKind, Result};
#[cfg(feature = "memory")]
use crate::memory::Engine;
use crate::model::{Entity, Kind, names};
use crate::query::token::TokenSeal;
#[cfg(feature = "ndb-cache")]
use crate::rpc::ndb_cache::{NdbCache, NdbCacheSettings};
use crate::rpc::retry::RetryPolicy;
use crate::rpc::service::Backend;
use crate::tasks::check_runtime;
use crate::traffic::{Ramp, Traffic};
use crate::transport::{CredentialsSource, Endpoint, Grpc, GrpcSettings, environment};
use crate::wire::partition::Partition;

/// The settings of a client. Each is optional.
///
/// ```no_run
/// use typed_datastore::Datastore;
///
/// # #[tokio::main] async fn main() -> typed_datastore::Result<()> {
/// let db = Datastore::builder("my-project").database("orders").require_namespace().connect().await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use]
pub struct Builder {
    project: String,
    database: String,
    place: Option<Place>,
    credentials: Option<CredentialsSource>,
    root_certificates: Vec<Vec<u8>>,
    max_connections: usize,
    connect_timeout: Duration,
    keepalive: Duration,
    retry: RetryPolicy,
    clock: Option<Clock>,
    requires_namespace: bool,
    waits_for_leases: bool,
    ramps: BTreeMap<String, Ramp>,
    watches_hot_spots: bool,
    hedges_reads: Option<bool>,
    page_token_key: Option<[u8; 32]>,
    other_page_token_keys: Vec<[u8; 32]>,
    #[cfg(feature = "ndb-cache")]
    ndb_cache_settings: NdbCacheSettings,
    /// What `check` made of those.
    #[cfg(feature = "ndb-cache")]
    ndb_cache: Option<NdbCache>,
}

#[derive(Debug, Clone)]
enum Place {
    Url(String),
    Emulator(String),
}

impl Datastore {
    /// Connects to the default database of a project, with application default credentials.
    ///
    /// If `DATASTORE_EMULATOR_HOST` is set it goes there instead, in plain text, and neither looks
    /// for credentials nor sends any. It fails at once if the connection is refused, and after
    /// [two minutes](Builder::connect_timeout) if nothing answers.
    pub async fn connect(project: impl Into<String>) -> Result<Self> {
        Self::builder(project).connect().await
    }

    /// Like [`connect`](Self::connect), to the project that [`Builder::from_env`] finds.
    ///
    /// It fails with [`Config`](ErrorKind::Config) if no project is found, and otherwise as
    /// [`Builder::connect`] does.
    pub async fn from_env() -> Result<Self> {
        Builder::from_env().await?.connect().await
    }

    /// Starts the settings for a client of a project.
    pub fn builder(project: impl Into<String>) -> Builder {
        Builder {
            project: project.into(),
            database: String::new(),
            place: None,
            credentials: None,
            root_certificates: Vec::new(),
            max_connections: 8,
            connect_timeout: Duration::from_secs(120),
            keepalive: Duration::from_secs(30),
            retry: RetryPolicy::default(),
            clock: None,
            requires_namespace: false,
            waits_for_leases: false,
            ramps: BTreeMap::new(),
            watches_hot_spots: true,
            hedges_reads: None,
            page_token_key: None,
            other_page_token_keys: Vec::new(),
            #[cfg(feature = "ndb-cache")]
            ndb_cache_settings: NdbCacheSettings::default(),
            #[cfg(feature = "ndb-cache")]
            ndb_cache: None,
        }
    }

    /// A handle on a new, empty [embedded engine](crate::memory), for tests and first steps.
    #[cfg(feature = "memory")]
    pub fn in_memory() -> Self {
        Engine::new().datastore()
    }
}

#[cfg(feature = "memory")]
impl Engine {
    /// A new client of this engine, in the project `in-memory`, on the engine's clock.
    ///
    /// Each call makes a separate client, as if in another process. [`Builder::in_memory`] makes
    /// one with other settings.
    pub fn datastore(&self) -> Datastore {
        Datastore::builder("in-memory").on_engine(self)
    }
}

impl Builder {
    /// Starts the settings for the project that the environment names. As in Google's clients, it
    /// is the first of:
    ///
    /// 1. `DATASTORE_PROJECT_ID`, `DATASTORE_DATASET`, `GOOGLE_CLOUD_PROJECT` and `GCLOUD_PROJECT`;
    /// 2. the `project_id` in the file of application default credentials;
    /// 3. the project of `gcloud`'s active configuration;
    /// 4. the metadata server's project, on Google Cloud.
    ///
    /// If `DATASTORE_EMULATOR_HOST` is set, only the variables are read.
    ///
    /// # Errors
    /// [`Config`](ErrorKind::Config) if none of those names a project.
    pub async fn from_env() -> Result<Self> {
        check_runtime()?;
        environment::find_project().await.map(Datastore::builder)
    }

    /// Uses a named database. `""` and `(default)` are the default one.
    pub fn database(self, id: impl Into<String>) -> Self {
        Self {
            database: Some(id.into()).filter(|id| id != "(default)").unwrap_or_default(),
            ..self
        }
    }

    /// Refuses every call but `namespaces` until a namespace has been chosen, so that no tenant's
    /// data can land in the default one by mistake.
    pub fn require_namespace(self) -> Self {
        Self { requires_namespace: true, ..self }
    }

    /// Makes [`reindex`](Datastore::reindex) and [`drop_index`](Datastore::drop_index) wait for other
    /// processes on an emulator or the embedded engine, as they always do on the hosted service.
    ///
    /// Without this they do not wait there, and only the clients in this process learn of their changes
    /// at once.
    pub fn wait_for_leases(self) -> Self {
        Self { waits_for_leases: true, ..self }
    }

    /// Connects to this URL, such as a regional endpoint, whatever `DATASTORE_EMULATOR_HOST` says.
    /// An `http://` one gets no credentials.
    pub fn endpoint(self, url: impl Into<String>) -> Self {
        Self { place: Some(Place::Url(url.into())), ..self }
    }

    /// Connects to one of Google's emulators at `host:port`, as if `DATASTORE_EMULATOR_HOST` said so.
    pub fn emulator(self, host: impl Into<String>) -> Self {
        Self { place: Some(Place::Emulator(host.into())), ..self }
    }

    /// Uses these in place of application default credentials. An emulator never gets them.
    ///
    /// They keep a token until they think it expired, even one that the service refuses. With
    /// [`credentials_from`](Self::credentials_from) the client can get a new one.
    pub fn credentials(self, credentials: Credentials) -> Self {
        self.credentials_from(move || Ok(credentials.clone()))
    }

    /// Like [`credentials`](Self::credentials), but `build` is called again when the service
    /// refuses a token or the credentials stop giving any, at most once in 10 s.
    pub fn credentials_from(
        self,
        build: impl Fn() -> Result<Credentials, BuildError> + Send + Sync + 'static,
    ) -> Self {
        Self { credentials: Some(CredentialsSource::Given(Arc::new(build))), ..self }
    }

    /// Trusts this PEM certificate, and others so given, in place of the platform's roots.
    pub fn root_certificate(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.root_certificates.push(pem.into());
        self
    }

    /// The most connections to open, as load calls for them; 8 by default. Each carries 100 RPCs.
    pub fn max_connections(self, max_connections: usize) -> Self {
        Self { max_connections, ..self }
    }

    /// How long [`connect`](Self::connect) dials an address that does not answer; 2 minutes by
    /// default, since a new Cloud Run instance can be without its network for a minute or more.
    pub fn connect_timeout(self, connect_timeout: Duration) -> Self {
        Self { connect_timeout, ..self }
    }

    /// How long a connection may be silent before it must prove that it is alive; 30 s by default.
    /// It is kept between 100 ms and 24 hours.
    pub fn keepalive(self, keepalive: Duration) -> Self {
        Self { keepalive, ..self }
    }

    /// Sets how long calls may take, and how they are retried.
    pub fn retry(self, retry: RetryPolicy) -> Self {
        Self { retry, ..self }
    }

    /// Whether a read that is much slower than recent ones is sent again, so that the first answer
    /// can be taken. By default that is done on the hosted service, and not on an emulator, an
    /// `http://` endpoint or the embedded engine.
    ///
    /// It applies to reads by key, and to pages and other queries with a limit, outside
    /// transactions. It adds under 3% to the billed reads, and stops while the service shows signs
    /// of overload. Hedges have one connection to themselves, beyond
    /// [`max_connections`](Self::max_connections).
    pub fn hedge_reads(self, hedges: bool) -> Self {
        Self { hedges_reads: Some(hedges), ..self }
    }

    /// Encrypts and authenticates page tokens, so that whoever holds one can neither read it nor
    /// make another. Paging needs this wherever a token could show a `secret_key`.
    ///
    /// The key is 32 random bytes, which every process that serves the same tokens must share.
    /// Tokens that were made without it are refused. The cipher is AES-256-GCM-SIV.
    pub fn page_token_key(self, key: [u8; 32]) -> Self {
        Self { page_token_key: Some(key), ..self }
    }

    /// Also accepts the page tokens of this key, and of others so given, while a key is replaced.
    pub fn other_page_token_key(mut self, key: [u8; 32]) -> Self {
        self.other_page_token_keys.push(key);
        self
    }

    /// Keeps the Redis cache of Python's NDB right: each commit locks its keys there first, and
    /// clears them afterwards. It needs the feature `ndb-cache`.
    ///
    /// `url` is `redis://[[user]:password@]host[:port][/database]`, or `rediss://` for TLS, and
    /// must name the server and database that NDB uses. Reads never use it, and the first write
    /// opens the connection. A write whose keys cannot be locked is not sent. It fails with
    /// [`Unavailable`](ErrorKind::Unavailable) when its time is up, or at once with
    /// [`Config`](ErrorKind::Config) for a cause such as a wrong password.
    #[cfg(feature = "ndb-cache")]
    pub fn ndb_cache(mut self, url: impl Into<String>) -> Self {
        self.ndb_cache_settings.url = Some(url.into());
        self
    }

    /// Trusts this PEM certificate, and others so given, in place of the platform's roots, for a
    /// `rediss://` [`ndb_cache`](Self::ndb_cache) alone.
    #[cfg(feature = "ndb-cache")]
    pub fn ndb_cache_root_certificate(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.ndb_cache_settings.root_certificates.push(pem.into());
        self
    }

    /// Sets the clock behind `created`, `updated` and `expires`.
    pub fn clock(self, clock: Clock) -> Self {
        Self { clock: Some(clock), ..self }
    }

    /// Holds the reads, writes, deletes and queries of `T`'s kind to `ramp`, in all namespaces.
    ///
    /// A call that has waited there for half of its time fails with
    /// [`Timeout`](ErrorKind::Timeout), unsent. Other kinds are not delayed.
    pub fn ramp<T: Entity>(self, ramp: Ramp) -> Self {
        self.ramp_kind(&Kind(T::KIND.to_owned()), ramp)
    }

    /// Like [`ramp`](Self::ramp), for a kind chosen at run time.
    pub fn ramp_kind(mut self, kind: &Kind, ramp: Ramp) -> Self {
        self.ramps.insert(kind.as_str().to_owned(), ramp);
        self
    }

    /// Turns off the watch behind [`Datastore::hot_spots`], and its warnings.
    pub fn without_hot_spot_watch(self) -> Self {
        Self { watches_hot_spots: false, ..self }
    }

    /// Opens the first connection; see [`Datastore::connect`].
    ///
    /// It fails as [`connect_lazy`](Self::connect_lazy) does, and if the address refuses the
    /// connection or does not answer in time. Credentials that the service refuses show at the
    /// first call.
    pub async fn connect(mut self) -> Result<Datastore> {
        check_runtime()?;
        let (transport, backend) = self.take_transport()?;
        transport.connect(self.connect_timeout).await?;
        Ok(self.on_grpc(transport, backend))
    }

    /// Checks the settings and opens no connection. The first call does that, within its own time.
    ///
    /// It fails with [`InvalidName`](ErrorKind::InvalidName) for a bad project or database ID, and
    /// with [`Config`](ErrorKind::Config) for any other bad setting. It also fails if no
    /// credentials can be built.
    pub fn connect_lazy(mut self) -> Result<Datastore> {
        let (transport, backend) = self.take_transport()?;
        Ok(self.on_grpc(transport, backend))
    }

    fn take_transport(&mut self) -> Result<(Grpc, Backend)> {
        self.check()?;
        let place = self.place.take().or_else(|| environment::emulator_host().map(Place::Emulator));
        let (endpoint, backend) = match place {
            Some(Place::Url(url)) => (Endpoint::parse(&url)?, Backend::Hosted),
            Some(Place::Emulator(host)) => (Endpoint::emulator(&host)?, Backend::Emulator),
            None => (Endpoint::hosted(), Backend::Hosted),
        };
        self.hedges_reads.get_or_insert(!endpoint.is_plain_text());
        let credentials = match self.credentials.take() {
            _ if backend == Backend::Emulator => None,
            None if !endpoint.is_plain_text() => Some(CredentialsSource::ApplicationDefault),
            given => given,
        };
        let transport = Grpc::new(GrpcSettings {
            project: self.project.clone(),
            database: self.database.clone(),
            endpoint,
            credentials,
            root_certificates: std::mem::take(&mut self.root_certificates),
            max_connections: self.max_connections,
            keepalive: self.keepalive,
        })?;
        Ok((transport, backend))
    }

    fn on_grpc(self, transport: Grpc, backend: Backend) -> Datastore {
        static CHANGES_ON_EMULATORS: LazyLock<Arc<AtomicU64>> = LazyLock::new(Arc::default);
        let notice = match backend {
            Backend::Hosted => Notice::Wait,
            _ => self.notice(CHANGES_ON_EMULATORS.clone()),
        };
        let settings = self.settings(Clock::system(), fastrand::u64(..));
        let transport = Arc::new(transport);
        let transports = Transports { calls: transport.clone(), catalogs: transport };
        Datastore::on(transports, backend, notice, settings)
    }

    /// Makes a client of an embedded engine, on the engine's clock unless another was set.
    ///
    /// It fails if a setting is wrong, as [`connect_lazy`](Self::connect_lazy) does.
    #[cfg(feature = "memory")]
    pub fn in_memory(mut self, engine: &Engine) -> Result<Datastore> {
        self.check().map(|()| self.on_engine(engine))
    }

    #[cfg(feature = "memory")]
    fn on_engine(self, engine: &Engine) -> Datastore {
        let catalogs = Arc::new(crate::memory::CatalogTransport(engine.clone()));
        Datastore::on(
            Transports { calls: Arc::new(engine.clone()), catalogs },
            Backend::Embedded,
            self.notice(engine.catalog_changes()),
            self.settings(engine.clock(), engine.client_seed()),
        )
    }

    /// For a backend that is not the hosted service.
    fn notice(&self, changes: Arc<AtomicU64>) -> Notice {
        if self.waits_for_leases { Notice::Wait } else { Notice::InProcess(changes) }
    }

    fn check(&mut self) -> Result<()> {
        let is_legal = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte);
        if !(1..=100).contains(&self.project.len()) || !self.project.bytes().all(is_legal) {
            let message = format!(
                "{:.120?} is not a project ID: those have letters, digits and `-`",
                self.project
            );
            return Err(Error::new(ErrorKind::InvalidName, message));
        }
        if !self.database.is_empty() {
            names::require(names::database(&self.database))?;
        }
        if self.max_connections == 0 || self.connect_timeout.is_zero() || self.keepalive.is_zero() {
            let message = "`max_connections`, `connect_timeout` and `keepalive` must be above zero";
            return Err(Error::config(message));
        }
        if self.ramps.contains_key("") {
            let message = "a `Record` has no kind to ramp: use `ramp_kind`";
            return Err(Error::config(message));
        }
        if self.page_token_key.is_none() && !self.other_page_token_keys.is_empty() {
            return Err(Error::config("`other_page_token_key` needs a `page_token_key`"));
        }
        #[cfg(feature = "ndb-cache")]
        {
            self.ndb_cache = NdbCache::new(&self.ndb_cache_settings)?;
        }
        self.retry.check()
    }

    fn settings(self, clock: Clock, seed: u64) -> Settings {
        Settings {
            root: Partition::new(&self.project, &self.database, ""),
            retry: self.retry,
            clock: self.clock.unwrap_or(clock),
            requires_namespace: self.requires_namespace,
            traffic: Traffic::new(self.ramps, self.watches_hot_spots),
            hedges_reads: self.hedges_reads.unwrap_or(false),
            token_seal: match self.page_token_key {
                Some(key) => TokenSeal::Encrypted { key, other_keys: self.other_page_token_keys },
                None => TokenSeal::Checksum,
            },
            seed,
            #[cfg(feature = "ndb-cache")]
            ndb_cache: self.ndb_cache,
        }
    }
}

/// Leaves out the credentials.
impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder")
            .field("project", &self.project)
            .field("database", &self.database)
            .field("retry", &self.retry)
            .finish_non_exhaustive()
    }
}
