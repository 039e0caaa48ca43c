//! Makes a handle, and picks its backend.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use google_cloud_auth::credentials::Credentials;

use crate::client::{Datastore, Settings};
use crate::clock::Clock;
use crate::error::{Error, ErrorKind, Result};
#[cfg(feature = "memory")]
use crate::memory::Engine;
use crate::model::{Entity, Kind, names};
use crate::rpc::retry::RetryPolicy;
use crate::rpc::service::Backend;
use crate::traffic::{Ramp, Traffic};
use crate::transport::{Endpoint, Grpc, GrpcSettings, default_credentials};
use crate::wire::partition::Partition;

const EMULATOR_HOST: &str = "DATASTORE_EMULATOR_HOST";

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
    credentials: Option<Credentials>,
    root_certificates: Vec<Vec<u8>>,
    max_connections: usize,
    keepalive: Duration,
    retry: RetryPolicy,
    clock: Option<Clock>,
    requires_namespace: bool,
    ramps: BTreeMap<String, Ramp>,
    watches_hot_spots: bool,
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
    /// for credentials nor sends any. It fails at once if the backend cannot be reached.
    pub async fn connect(project: impl Into<String>) -> Result<Self> {
        Self::builder(project).connect().await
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
            keepalive: Duration::from_secs(30),
            retry: RetryPolicy::default(),
            clock: None,
            requires_namespace: false,
            ramps: BTreeMap::new(),
            watches_hot_spots: true,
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
    pub fn credentials(self, credentials: Credentials) -> Self {
        Self { credentials: Some(credentials), ..self }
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

    /// How long a connection may be silent before it must prove that it is alive; 30 s by default.
    /// It is kept between 100 ms and 24 hours.
    pub fn keepalive(self, keepalive: Duration) -> Self {
        Self { keepalive, ..self }
    }

    /// Sets how long calls may take, and how they are retried.
    pub fn retry(self, retry: RetryPolicy) -> Self {
        Self { retry, ..self }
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
    pub async fn connect(mut self) -> Result<Datastore> {
        self.check()?;
        let from_environment = || std::env::var_os(EMULATOR_HOST).filter(|host| !host.is_empty());
        let place = self
            .place
            .take()
            .or_else(|| Some(Place::Emulator(from_environment()?.to_string_lossy().into())));
        let (endpoint, backend) = match place {
            Some(Place::Url(url)) => (Endpoint::parse(&url)?, Backend::Hosted),
            Some(Place::Emulator(host)) => (Endpoint::emulator(&host)?, Backend::Emulator),
            None => (Endpoint::hosted(), Backend::Hosted),
        };
        let credentials = match self.credentials.take() {
            _ if backend == Backend::Emulator => None,
            None if !endpoint.is_plain_text() => Some(default_credentials()?),
            given => given,
        };
        let transport = Grpc::connect(GrpcSettings {
            project: self.project.clone(),
            database: self.database.clone(),
            endpoint,
            credentials,
            root_certificates: std::mem::take(&mut self.root_certificates),
            max_connections: self.max_connections,
            keepalive: self.keepalive,
        });
        Ok(Datastore::on(
            Arc::new(transport.await?),
            backend,
            self.settings(Clock::system(), fastrand::u64(..)),
        ))
    }

    /// Makes a client of an embedded engine, on the engine's clock unless another was set.
    #[cfg(feature = "memory")]
    pub fn in_memory(self, engine: &Engine) -> Result<Datastore> {
        self.check().map(|()| self.on_engine(engine))
    }

    #[cfg(feature = "memory")]
    fn on_engine(self, engine: &Engine) -> Datastore {
        Datastore::on(
            Arc::new(engine.clone()),
            Backend::Embedded,
            self.settings(engine.clock(), engine.client_seed()),
        )
    }

    fn check(&self) -> Result<()> {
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
        if self.max_connections == 0 || self.keepalive.is_zero() {
            return Err(Error::config("`max_connections` and `keepalive` must be above zero"));
        }
        if self.ramps.contains_key("") {
            let message = "a `Record` has no kind to ramp: use `ramp_kind`";
            return Err(Error::config(message));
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
            seed,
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
