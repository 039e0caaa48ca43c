//! Reads the catalogs of the kinds that a client uses, and holds each for its lease.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use async_trait::async_trait;
use foldhash::HashMap;
use futures::future::{BoxFuture, try_join_all};
use parking_lot::{Mutex, RwLock};
use tokio::time::{Instant, timeout_at};

use super::Datastore;
use crate::catalog::entry::Catalog;
use crate::catalog::view::{ModelView, StoredCatalog};
use crate::error::{Error, ErrorKind, Result};
use crate::model::description::Model;
use crate::model::upkeep::Duties;
use crate::model::{Key, KeyId, Kind, Record, Stored};
use crate::rpc::commit::LANDING;
use crate::rpc::leases::{LEASE, Lease, LeaseSource, Moment, Placed};
use crate::rpc::retry::is_lost_race;
use crate::wire::key::Id;
use crate::wire::time::Micros;

/// A copy is used only while this much of its lease is left, so that a request leaves in time.
const MARGIN: Duration = Duration::from_secs(30);
/// After this, a call on the kind has it read again in the background.
const RENEW_AFTER: Duration = Duration::from_secs(150);

static NO_DUTIES: LazyLock<Arc<Duties>> = LazyLock::new(Arc::default);

/// How a job makes sure that every writer knows of a change to a catalog.
#[derive(Clone)]
pub(crate) enum Notice {
    /// It waits until every lease has ended.
    Wait,
    /// It counts the change here, which ends the leases of the clients in this process.
    InProcess(Arc<AtomicU64>),
}

impl Notice {
    fn changes(&self) -> u64 {
        match self {
            Self::Wait => 0,
            Self::InProcess(changes) => changes.load(Relaxed),
        }
    }
}

#[derive(Clone)]
pub(crate) struct Catalogs(Arc<CatalogsState>);

struct CatalogsState {
    /// A client of its own, so that this traffic waits in no line and counts on no meter.
    db: Datastore,
    notice: Notice,
    kinds: RwLock<HashMap<String, Arc<KindSlot>>>,
}

#[derive(Default)]
struct KindSlot {
    copy: Mutex<Option<Arc<CatalogCopy>>>,
    /// Held by the one task that reads the catalog.
    reading: tokio::sync::Mutex<()>,
    is_renewing: AtomicBool,
}

struct CatalogCopy {
    found: Found,
    /// When the read was sent.
    start: Moment,
    changes: u64,
    views: Mutex<Vec<Arc<ModelView>>>,
}

#[derive(Clone)]
enum Found {
    Catalog(Arc<StoredCatalog>),
    /// The kind has entities from before catalogs, so it gets one only from a job.
    OlderData,
    /// Any write may be about to make one.
    Nothing,
}

/// Who needs a catalog.
#[derive(Clone)]
struct Request {
    kind: String,
    model: &'static Model,
    /// Where to look for entities if there is no catalog.
    namespace: Option<String>,
    purpose: Purpose,
    /// A copy that was asked for since then is good enough, whatever it found.
    since: Instant,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// Any copy within its lease will do.
    Use,
    /// The same, for a write that makes the catalog if the kind is empty.
    Add,
    /// A copy from the last second will do.
    Recheck,
    /// Only a new read will do.
    Refresh,
}

impl Purpose {
    fn accepts(self, copy: &CatalogCopy) -> bool {
        match self {
            Self::Use | Self::Add => true,
            Self::Recheck => copy.start.elapsed() < Duration::from_secs(1),
            Self::Refresh => false,
        }
    }
}

impl CatalogCopy {
    fn view(&self, model: &'static Model) -> Arc<ModelView> {
        let mut views = self.views.lock();
        if let Some(view) = views.iter().find(|view| std::ptr::eq(view.model, model)) {
            return view.clone();
        }
        let stored =
            if let Found::Catalog(stored) = &self.found { Some(stored.clone()) } else { None };
        let view = Arc::new(ModelView::new(model, stored));
        views.push(view.clone());
        view
    }

    fn lease(&self, model: &'static Model) -> Lease {
        Lease { duties: self.view(model).duties.clone(), start: self.start }
    }
}

impl Catalogs {
    pub fn new(db: Datastore, notice: Notice) -> Self {
        Self(Arc::new(CatalogsState { db, notice, kinds: RwLock::default() }))
    }

    /// The kind's catalog, as `model` sees it from `namespace`.
    pub async fn view(
        &self,
        kind: &str,
        model: &'static Model,
        namespace: &str,
        purpose: Purpose,
        deadline: Instant,
    ) -> Result<Arc<ModelView>> {
        if !Catalog::is_for(kind) {
            return Ok(Arc::new(ModelView::new(Model::of::<Record>(), None)));
        }
        Ok(self.copy(kind, model, namespace, purpose, deadline).await?.view(model))
    }

    /// The same, but `None` if the kind has no catalog because it has no entities yet.
    pub async fn view_unless_empty(
        &self,
        model: &'static Model,
        namespace: &str,
        purpose: Purpose,
        deadline: Instant,
    ) -> Result<Option<Arc<ModelView>>> {
        let copy = self.copy(model.kind, model, namespace, purpose, deadline).await?;
        Ok((!matches!(copy.found, Found::Nothing)).then(|| copy.view(model)))
    }

    async fn copy(
        &self,
        kind: &str,
        model: &'static Model,
        namespace: &str,
        purpose: Purpose,
        deadline: Instant,
    ) -> Result<Arc<CatalogCopy>> {
        if let Some(copy) = self.held_copy(kind, model).filter(|copy| purpose.accepts(copy)) {
            return Ok(copy);
        }
        let namespace = (!model.shared).then(|| namespace.to_owned());
        let request =
            Request { kind: kind.to_owned(), model, namespace, purpose, since: Instant::now() };
        // In a task, so that a caller who is no longer polled holds up no other.
        let reading = tokio::spawn(self.clone().read_by(request, deadline));
        reading.await.map_err(|_| Error::runtime_ended())?
    }

    /// What `model` must do by the last copy that was read, even if its lease has ended.
    pub fn last_duties(&self, kind: &str, model: &'static Model) -> Option<Arc<Duties>> {
        let copy = self.0.kinds.read().get(kind)?.copy.lock().clone()?;
        Some(copy.view(model).duties.clone())
    }

    #[inline]
    fn held_copy(&self, kind: &str, model: &'static Model) -> Option<Arc<CatalogCopy>> {
        let kinds = self.0.kinds.read();
        let slot = kinds.get(kind)?;
        let copy = slot.copy.lock().clone()?;
        let age = copy.start.elapsed();
        let is_settled = model.shared || !matches!(copy.found, Found::Nothing);
        if age >= LEASE - MARGIN || copy.changes != self.0.notice.changes() || !is_settled {
            return None;
        }
        if age >= RENEW_AFTER && !slot.is_renewing.swap(true, Relaxed) {
            let since = Instant::now();
            let request = Request {
                kind: kind.to_owned(),
                model,
                namespace: None,
                purpose: Purpose::Refresh,
                since,
            };
            let renewal = self.clone().read_by(request, since + MARGIN);
            let slot = slot.clone();
            tokio::spawn(async move {
                // If it fails, the next call on the kind tries again.
                let _ = renewal.await;
                slot.is_renewing.store(false, Relaxed);
            });
        }
        Some(copy)
    }

    fn read_by(
        self,
        request: Request,
        deadline: Instant,
    ) -> BoxFuture<'static, Result<Arc<CatalogCopy>>> {
        Box::pin(async move {
            let read = timeout_at(deadline, self.read(&request, deadline)).await;
            let read = read.unwrap_or_else(|_| Err(Error::timeout("before the service answered")));
            read.map_err(|error| {
                error.context(format_args!("cannot read the catalog of {:?}", request.kind))
            })
        })
    }

    async fn read(&self, request: &Request, deadline: Instant) -> Result<Arc<CatalogCopy>> {
        let Request { kind, model, purpose, .. } = request;
        let slot = self.0.kinds.write().entry(kind.clone()).or_default().clone();
        let _reading = slot.reading.lock().await;
        let previous = slot.copy.lock().clone();
        let changes = self.0.notice.changes();
        let is_new = |copy: &Arc<CatalogCopy>| {
            let must_add = *purpose == Purpose::Add && matches!(copy.found, Found::Nothing);
            copy.start.instant > request.since && copy.changes == changes && !must_add
        };
        let held = self.held_copy(kind, model).filter(|copy| purpose.accepts(copy));
        if let Some(copy) = held.or(previous.clone().filter(is_new)) {
            return Ok(copy);
        }
        let start = Moment::now();
        let db = self.0.db.with_timeout(deadline.saturating_duration_since(start.instant));
        let found = match (stored_catalog(&db, kind).await?, previous.as_ref().map(|it| &it.found))
        {
            (Some(stored), _) => Found::Catalog(stored),
            (None, Some(Found::OlderData)) => Found::OlderData,
            (None, _) => look_at_kind(&db, request).await?,
        };
        let copy = Arc::new(CatalogCopy { found, start, changes, views: Mutex::default() });
        *slot.copy.lock() = Some(copy.clone());
        Ok(copy)
    }

    /// Edits a kind's catalog, which starts as `initial` if there is none and that gives one.
    pub async fn change(
        &self,
        kind: &str,
        initial: &(dyn Fn() -> Option<Catalog> + Sync),
        edit: &(dyn Fn(&mut Catalog) -> Result<()> + Sync),
    ) -> Result<Option<Arc<StoredCatalog>>> {
        let db = &self.0.db;
        let key = Catalog::key(kind);
        let mut retries = db.retries(db.begin_write()?);
        let changed = loop {
            let written = match (db.get(&key).await?, initial()) {
                (Some(mut stored), _) => {
                    *stored = with_times(&stored).catalog.clone();
                    let before = Catalog::clone(&stored);
                    edit(&mut stored)?;
                    if *stored == before { Ok(()) } else { db.save(&mut stored).await }
                }
                (None, Some(catalog)) => db.insert(&key, catalog).await.map(drop),
                (None, None) => return Ok(None),
            };
            match written {
                Ok(()) => break stored_catalog(db, kind).await,
                Err(error) => retries.after_lost_race(error).await?,
            }
        };
        self.note_change(kind);
        changed
    }

    pub async fn forget(&self, kind: &str) -> Result<()> {
        let deleted = self.0.db.delete(&Catalog::key(kind)).await;
        self.note_change(kind);
        deleted
    }

    fn note_change(&self, kind: &str) {
        self.0.kinds.write().remove(kind);
        if let Notice::InProcess(changes) = &self.0.notice {
            changes.fetch_add(1, Relaxed);
        }
    }

    /// Waits until every process must know of `stored`, and what others sent before has landed.
    pub async fn wait_until_known(&self, stored: &StoredCatalog) -> Result<()> {
        if let Notice::InProcess(_) = self.0.notice {
            return Ok(());
        }
        let known = stored.updated.to_system().unwrap_or(std::time::UNIX_EPOCH) + LEASE + LANDING;
        while let Ok(left) = known.duration_since(self.0.db.service_time().await?) {
            tracing::info!(
                seconds = left.as_secs(),
                "waiting until every writer knows the catalog"
            );
            tokio::time::sleep(left.max(Duration::from_secs(1))).await;
        }
        Ok(())
    }
}

async fn stored_catalog(db: &Datastore, kind: &str) -> Result<Option<Arc<StoredCatalog>>> {
    Ok(db.get(&Catalog::key(kind)).await?.map(|stored| with_times(&stored)))
}

fn with_times(stored: &Stored<Catalog>) -> Arc<StoredCatalog> {
    // The legacy emulator gives no times.
    let updated = stored.update_time().unwrap_or(std::time::UNIX_EPOCH);
    let mut catalog = Catalog::clone(stored);
    catalog.entries.iter_mut().for_each(|entry| entry.since = entry.since.or(Some(updated)));
    let created = stored.create_time().unwrap_or(updated);
    Arc::new(StoredCatalog { catalog, created: Micros::of(created), updated: Micros::of(updated) })
}

async fn has_entities(db: &Datastore, namespace: &str, kind: &str) -> Result<bool> {
    let keys = db.listed_namespace(namespace)?.query_kind::<Record, Key<Record>>(kind);
    Ok(keys.first().await?.is_some())
}

/// Whether a cheap look finds the kind outside `namespace`, as it would for a tenant who is new to an
/// old database.
async fn is_used_elsewhere(db: &Datastore, namespace: &str, kind: &str) -> Result<bool> {
    const SAMPLE: usize = 8;
    // The statistics cover all namespaces, but can be a day or two old.
    let statistics = Kind::new("__Stat_Kind__")?.key(KeyId::trusted(Id::Name(kind)));
    if db.is_hosted() && unless_refused(db.get(&statistics).await)?.flatten().is_some() {
        return Ok(true);
    }
    let listed = unless_refused(db.namespaces().page(SAMPLE, None).await)?;
    let names =
        listed.as_ref().map_or(vec![""], |page| page.items.iter().map(|it| &**it).collect());
    let mut looks = Vec::new();
    for name in names.into_iter().filter(|name| *name != namespace) {
        looks.push(has_entities(db, name, kind));
    }
    Ok(try_join_all(looks).await?.contains(&true))
}

/// An emulator, or a role with few permissions, may refuse what the write itself does not need.
fn unless_refused<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if !error.is_transient() => Ok(None),
        result => result.map(Some),
    }
}

/// Finds out why a kind has no catalog, and gives it one if it is new.
async fn look_at_kind(db: &Datastore, request: &Request) -> Result<Found> {
    let Request { kind, model, namespace, purpose, .. } = request;
    let Some(namespace) = namespace else { return Ok(Found::Nothing) };
    let is_in_use = has_entities(db, namespace, kind).await?
        || (*purpose == Purpose::Add && is_used_elsewhere(db, namespace, kind).await?);
    if is_in_use {
        // That may be the first entity of a client which has made the catalog just now.
        let found = stored_catalog(db, kind).await?;
        if found.is_none() && model.owns_kind() {
            tracing::warn!(
                kind,
                "this kind has no catalog, so a change to its model can hide entities: run `reindex` once"
            );
        }
        return Ok(found.map_or(Found::OlderData, Found::Catalog));
    }
    if *purpose != Purpose::Add {
        return Ok(Found::Nothing);
    }
    // A write that is in doubt must not be reported as if it were the caller's own.
    loop {
        match db.insert(&Catalog::key(kind), Catalog::for_new_kind(model)).await {
            Ok(stored) => return Ok(Found::Catalog(with_times(&stored))),
            Err(error)
                if is_lost_race(&error)
                    || matches!(
                        error.kind(),
                        ErrorKind::OutcomeUnknown | ErrorKind::Contention
                    ) => {}
            Err(error) => return Err(error),
        }
        if let Some(stored) = stored_catalog(db, kind).await? {
            return Ok(Found::Catalog(stored));
        }
    }
}

#[async_trait]
impl LeaseSource for Catalogs {
    #[inline]
    fn held(&self, kind: &str, model: &'static Model) -> Option<Lease> {
        if !Catalog::is_for(kind) {
            return Some(Lease { duties: NO_DUTIES.clone(), start: Moment::now() });
        }
        Some(self.held_copy(kind, model)?.lease(model))
    }

    async fn acquire(
        &self,
        (partition, mutation): Placed<'_>,
        model: &'static Model,
        deadline: Instant,
    ) -> Result<Lease> {
        let kind = mutation.key.last().kind;
        if let Some(lease) = self.held(kind, model) {
            return Ok(lease);
        }
        let may_add = model.owns_kind() && mutation.is_whole_value();
        let purpose = if may_add { Purpose::Add } else { Purpose::Use };
        Ok(self.copy(kind, model, &partition.namespace, purpose, deadline).await?.lease(model))
    }

    async fn repair(&self, write @ (partition, mutation): Placed<'_>, model: &'static Model) {
        let repaired = async {
            let db = self.0.db.listed_namespace(&partition.namespace)?;
            let lease = self.acquire(write, model, db.begin_write()?).await?;
            db.apply_duties(&mutation.key, &lease.duties).await?;
            for unique in &lease.duties.uniques {
                db.repair_marker(&mutation.key, None, unique, model).await?;
            }
            Ok::<_, Error>(())
        };
        if let Err(error) = repaired.await {
            let kind = mutation.key.last().kind;
            tracing::warn!(kind, error = ?error.kind(), "a write outlasted its lease and could not be checked: run `reindex`");
        }
    }

    fn now(&self) -> Micros {
        Micros::of(self.0.db.clock().now())
    }
}
