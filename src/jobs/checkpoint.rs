//! What jobs keep in Datastore. `docs/layouts.md` has the layout, which is fixed.

use futures::future::try_join_all;

use super::Summary;
use super::context::{JobContext, with_retries};
use crate::Entity;
use crate::client::{Datastore, Query};
use crate::error::{ErrorKind, Result};
use crate::model::{Key, KeyId, Record, Root, Stored, Version, Writable};
use crate::wire::hash;

/// How one job splits one namespace. The first task to store it decides for all.
#[derive(Entity, Clone)]
#[datastore(kind = "TypedDatastoreJob")]
pub(super) struct JobPlan {
    /// The ID of the run.
    #[datastore(index)]
    pub job: String,
    pub namespace: String,
    /// A digest of what the job does, so that its name cannot be taken for other work.
    pub work: String,
    /// Random, so that no checkpoint of a forgotten job counts for a new one of its name.
    pub id: String,
    pub cuts: Vec<Key<Record>>,
    pub estimate: Option<u64>,
}

/// How far one range has been handled.
#[derive(Entity, Clone, Default)]
#[datastore(kind = "TypedDatastoreJobRange")]
pub(super) struct Checkpoint {
    /// The ID of the run.
    #[datastore(index)]
    pub job: String,
    pub token: Option<String>,
    pub finished: bool,
    pub rows: u64,
    pub changed: u64,
    pub spared: u64,
    pub failed: u64,
}

impl JobPlan {
    pub fn key(run: &str, namespace: &str) -> Key<Self> {
        hashed_key([run, namespace])
    }

    pub fn all_of(db: &Datastore, run: &str) -> Query<Self> {
        db.query().filter(Self::fields().job().eq(run))
    }

    pub fn key_of_range(&self, index: usize) -> Key<Checkpoint> {
        hashed_key([&self.id, &index.to_string()])
    }
}

impl Checkpoint {
    pub fn summary(&self) -> Summary {
        let Self { rows, changed, spared, failed, .. } = *self;
        Summary { rows, changed, spared, failed, ..Summary::default() }
    }

    pub fn count(&mut self, summary: &Summary) {
        let Summary { rows, changed, spared, failed, .. } = *summary;
        self.rows = rows;
        self.changed = changed;
        self.spared = spared;
        self.failed = failed;
    }
}

pub(super) fn hashed_key<T: Root, const N: usize>(parts: [&str; N]) -> Key<T> {
    let name = hex::encode(hash::digest(parts));
    Key::new(KeyId::trusted(crate::wire::key::Id::Name(&name)))
}

/// State that is only ever written under a version check.
pub(super) struct VersionedState<T> {
    key: Key<T>,
    version: Option<Version>,
    pub state: T,
}

impl<T: Entity + Writable<Entity = T> + Clone> VersionedState<T> {
    pub fn new(key: Key<T>, found: Option<Stored<T>>, initial: T) -> Self {
        let version = found.as_ref().map(Stored::version);
        Self { key, version, state: found.map_or(initial, Stored::into_inner) }
    }

    /// Stores the state. If another process has stored one meanwhile, this adopts that one. That is
    /// safe, since a state is stored only after the work that it records.
    pub async fn store(&mut self, context: &JobContext) -> Result<()> {
        let db = &context.db;
        let key = &self.key;
        let state = &self.state;
        let write = || async {
            match self.version {
                Some(version) => db.put_if(key, state, version).await,
                None => db.insert(key, state.clone()).await.map(|stored| stored.version()),
            }
        };
        match context.with_retries(write).await {
            Ok(version) => self.version = Some(version),
            Err(error) if may_be_stale(error.kind()) => {
                let found = context.with_retries(|| db.get(key)).await?;
                *self = Self::new(key.clone(), found, state.clone());
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

/// Whether, after a write failed like this, the stored state may not be the one that we know.
pub(super) fn may_be_stale(kind: ErrorKind) -> bool {
    matches!(kind, ErrorKind::Conflict | ErrorKind::AlreadyExists | ErrorKind::OutcomeUnknown)
}

/// Whether every range of every plan that is stored under `run` is finished.
pub(super) async fn is_finished(db: &Datastore, run: &str) -> Result<bool> {
    let mut plans = JobPlan::all_of(db, run).stream();
    while let Some(plan) = plans.try_next().await? {
        let keys: Vec<_> = (0..=plan.cuts.len()).map(|index| plan.key_of_range(index)).collect();
        if !db.get_all(&keys).await?.into_iter().all(|it| it.is_some_and(|it| it.finished)) {
            return Ok(false);
        }
    }
    Ok(true)
}

pub(super) async fn delete_checkpoints(db: &Datastore, run: &str) -> Result<()> {
    // The plans go first, since checkpoints without them count for nothing.
    delete_keys(JobPlan::all_of(db, run)).await?;
    delete_keys(db.query().filter(Checkpoint::fields().job().eq(run))).await
}

pub(super) async fn delete_keys<T: Entity>(query: Query<T>) -> Result<()> {
    let query = query.keys();
    let db = query.db();
    let mut token = None;
    loop {
        let page = with_retries(|| query.page(300, token.as_ref())).await?;
        let delete = |key| with_retries(move || db.delete(key));
        try_join_all(page.items.iter().map(delete)).await?;
        let Some(next) = page.next else { return Ok(()) };
        token = Some(next);
    }
}
