//! The one place that makes a handle.

use std::fs::File;
use std::io::{self, Seek};
use std::path::Path;
use std::time::Duration;

use typed_datastore::dump::Reader;
use typed_datastore::memory::Engine;
use typed_datastore::{Builder, Datastore, Record};

use crate::args::Target;
use crate::failure::{Failure, Result, Status};
use crate::terminal::note;
use crate::{progress, show};

/// Someone is waiting, so it is far below the library's.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

impl Target {
    pub async fn connect(&self) -> Result<Datastore> {
        let db = match &self.file {
            Some(path) => engine_from(path).await.map_err(|failure| failure.in_file(path))?,
            None => self.builder().await?.connect().await?,
        };
        if self.file.is_some() && self.namespace.is_none() {
            point_to_entities(&db).await?;
        }
        self.namespace.as_deref().map_or(Ok(db.clone()), |name| enter(&db, name))
    }

    async fn builder(&self) -> Result<Builder> {
        let mut builder = match &self.project {
            Some(project) => Datastore::builder(project),
            None if self.emulator.is_some() => {
                return Err(Failure::new(Status::Usage, "an emulator needs a --project too"));
            }
            None => Builder::from_env().await?,
        };
        if let Some(database) = &self.database {
            builder = builder.database(database);
        }
        if let Some(host) = &self.emulator {
            builder = builder.emulator(host);
        }
        if let Some(url) = self.ndb_cache.as_ref().filter(|url| !url.is_empty()) {
            builder = builder.ndb_cache(url);
        }
        if let Some(path) = &self.ndb_cache_certificate {
            let pem = std::fs::read(path).map_err(|error| Failure::from(error).in_file(path))?;
            builder = builder.ndb_cache_root_certificate(pem);
        }
        // On the engine nothing but the settings can fail, and those are all arguments.
        let wrong_argument = |error| Failure::from(error).with_status(Status::Usage);
        builder.clone().in_memory(&Engine::new()).map_err(wrong_argument)?;
        Ok(builder.connect_timeout(CONNECT_TIMEOUT))
    }

    pub fn is_emulator(&self) -> bool {
        let is_named = std::env::var_os("DATASTORE_EMULATOR_HOST").is_some_and(|it| !it.is_empty());
        self.file.is_none() && (self.emulator.is_some() || is_named)
    }

    /// Where `db` leads, for a message.
    pub fn describe(&self, db: &Datastore) -> String {
        match (&self.file, db.database()) {
            (Some(path), _) => format!("a copy of {} in memory", path.display()),
            (None, database) => format!(
                "the {} database of the project {:?}{}",
                if database.is_empty() { "default" } else { database },
                db.project(),
                if self.is_emulator() { " on an emulator" } else { "" },
            ),
        }
    }
}

/// A handle on a namespace, of which the empty one is the default.
pub fn enter(db: &Datastore, namespace: &str) -> Result<Datastore> {
    Ok(if namespace.is_empty() { db.default_namespace() } else { db.namespace(namespace) }?)
}

/// It takes the dump's project, database and namespace, so that key strings from there work.
async fn engine_from(path: &Path) -> Result<Datastore> {
    let mut file = open_dump(path)?;
    let mut reader = Reader::new(&file);
    reader.next().transpose()?;
    let header = reader.header().cloned().unwrap_or_default();
    file.rewind()?;
    let project = if header.project.is_empty() { "in-memory" } else { &header.project };
    let builder = Datastore::builder(project).database(&header.database);
    let engine = Engine::new();
    let loader = builder.clone().in_memory(&engine)?;
    progress::run("Reading", loader.load(file).all_namespaces().overwrite()).await?;
    // That deletes its receipts, which would show as a kind.
    loader.close().await;
    enter(&builder.in_memory(&engine)?, &header.namespace)
}

/// For a file whose entities are all in other namespaces, and which would seem empty.
async fn point_to_entities(db: &Datastore) -> Result {
    if db.query::<Record>().keys().first().await?.is_none()
        && let Some(other) = db.namespaces().first().await?
    {
        note(format_args!(
            "The file has nothing in {}, but has entities in {}. Choose one with --namespace; \
             `namespaces` lists them.",
            show::namespace(db.namespace_name()),
            show::namespace(&other),
        ));
    }
    Ok(())
}

/// A load reads its input more than once, so a pipe is copied to a temporary file.
pub fn open_dump(path: &Path) -> Result<File> {
    let unreadable = |error| Failure::from(error).with_status(Status::BadDump);
    let mut pipe: Box<dyn io::Read> = if path == Path::new("-") {
        Box::new(io::stdin())
    } else {
        match File::open(path).map_err(unreadable)? {
            file if file.metadata()?.is_file() => return Ok(file),
            pipe => Box::new(pipe),
        }
    };
    let mut copy = tempfile::tempfile()?;
    io::copy(&mut pipe, &mut copy).map_err(unreadable)?;
    copy.rewind()?;
    Ok(copy)
}
