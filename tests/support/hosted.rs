//! A database on Google Cloud, which its owner lends to the suite.
//!
//! The tests take turns in it, and delete all that it holds between turns. So it must be a named
//! database, and empty when the run starts.

use std::str::FromStr;
use std::time::Duration;

use futures::TryStreamExt;
use http::{Extensions, HeaderMap};
use tokio::runtime::{Handle, Id, Runtime};
use tokio::sync::{Mutex, MutexGuard, OnceCell};
use typed_datastore::credentials::{self, CacheableResource};
use typed_datastore::{Builder, Datastore, Kind, Query, Record, Result};

const VARIABLE: &str = "TYPED_DATASTORE_TEST_DATABASE";
pub const HOSTED_URL: &str = "https://datastore.googleapis.com";

/// An abandoned transaction can hold its locks for a minute.
const CLEAN_UP_TIMEOUT: Duration = Duration::from_secs(180);

static TURN: Mutex<()> = Mutex::const_new(());
/// The runtime of the test whose turn it is.
static HOLDER: parking_lot::Mutex<Option<Id>> = parking_lot::Mutex::new(None);
/// Why the database must not be used, if it must not. That is decided once, before any write.
static REFUSAL: OnceCell<Option<String>> = OnceCell::const_new();

#[derive(Debug, Clone, PartialEq)]
pub struct HostedDatabase {
    pub project: String,
    pub id: String,
}

impl FromStr for HostedDatabase {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name.split('/').collect::<Vec<_>>()[..] {
            ["projects", _, "databases", "" | "(default)"] => {
                Err("the suite deletes what it finds, so it never runs in a default database"
                    .into())
            }
            ["projects", project, "databases", id] => {
                Ok(Self { project: project.into(), id: id.into() })
            }
            _ => Err(format!("{name:?} is not projects/PROJECT/databases/DATABASE")),
        }
    }
}

impl HostedDatabase {
    pub fn from_env() -> Option<Self> {
        let name = std::env::var(VARIABLE).ok().filter(|name| !name.is_empty())?;
        assert!(super::emulator_host().is_none(), "{VARIABLE} cannot be used with an emulator");
        Some(name.parse().unwrap_or_else(|fault| panic!("{VARIABLE}: {fault}")))
    }

    /// Connects, unless the settings lead to another database.
    pub fn connect(&self, builder: Builder) -> Datastore {
        let db = builder.endpoint(HOSTED_URL).connect_lazy().unwrap();
        let target = (db.project(), db.database());
        assert_eq!(target, (&*self.project, &*self.id), "use `Fixture::with_other_databases`");
        db
    }

    fn janitor(&self) -> Datastore {
        let builder = Datastore::builder(&self.project).database(&self.id);
        self.connect(builder).with_timeout(CLEAN_UP_TIMEOUT)
    }

    /// Waits until the calling test has the database to itself, and empties it. The turn ends with
    /// the test's runtime.
    pub async fn take_turn(&self) {
        let janitor = self.janitor();
        if let Some(refusal) = REFUSAL.get_or_init(|| refusal(&janitor)).await {
            panic!("{VARIABLE}: {refusal}");
        }
        let runtime = Handle::current().id();
        if *HOLDER.lock() != Some(runtime) {
            let turn = Turn { database: self.clone(), _guard: TURN.lock().await };
            *HOLDER.lock() = Some(runtime);
            tokio::spawn(async move {
                let _turn = turn;
                std::future::pending::<()>().await
            });
        }
        delete_everything(&janitor).await.unwrap();
    }

    /// What a request that bypasses the client must carry.
    pub async fn headers(&self) -> HeaderMap {
        let credentials = credentials::Builder::default().build().unwrap();
        let headers = credentials.headers(Extensions::new()).await.unwrap();
        let CacheableResource::New { data: mut headers, .. } = headers else { unreachable!() };
        let routing = format!("project_id={}&database_id={}", self.project, self.id);
        headers.insert("x-goog-request-params", routing.parse().unwrap());
        headers
    }
}

/// Leaves the database empty, so that the next run accepts it.
struct Turn {
    database: HostedDatabase,
    _guard: MutexGuard<'static, ()>,
}

impl Drop for Turn {
    fn drop(&mut self) {
        // The test's own runtime is ending, and can run nothing more.
        let clean_up =
            || Runtime::new().unwrap().block_on(delete_everything(&self.database.janitor()));
        if let Ok(Err(error)) = std::thread::scope(|scope| scope.spawn(clean_up).join()) {
            eprintln!("the database was not emptied: {error}");
        }
    }
}

/// Why the suite must not use this database, if it must not. It only reads.
pub async fn refusal(db: &Datastore) -> Option<String> {
    let find_data = async {
        for (_, entities) in every_kind(db).await? {
            if let Some(key) = entities.keys().first().await? {
                return Ok(Some(format!("the database is not empty: it has a {:?}", key.kind())));
            }
        }
        Ok(None)
    };
    let found: Result<_> = find_data.await;
    found.unwrap_or_else(|error| Some(format!("the database cannot be read: {error}")))
}

pub async fn delete_everything(db: &Datastore) -> Result<()> {
    for (namespace, entities) in every_kind(db).await? {
        let keys: Vec<_> = entities.keys().stream().try_collect().await?;
        namespace.delete_all(&keys).await?;
    }
    Ok(())
}

/// A query for each kind in each namespace, but for the service's own, with its handle.
async fn every_kind(db: &Datastore) -> Result<Vec<(Datastore, Query<Record>)>> {
    let mut all = Vec::new();
    for namespace in db.namespaces().stream().try_collect::<Vec<_>>().await? {
        let db =
            if namespace.is_empty() { db.default_namespace() } else { db.namespace(&namespace) }?;
        for kind in db.kinds().stream().try_collect::<Vec<_>>().await? {
            if !(kind.starts_with("__") && kind.ends_with("__")) {
                all.push((db.clone(), db.records(&Kind::legacy(kind)?)));
            }
        }
    }
    Ok(all)
}
