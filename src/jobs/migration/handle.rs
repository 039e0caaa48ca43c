//! The handle, and its reads by key.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use futures::future::BoxFuture;
use parking_lot::Mutex;

use super::mapping::KeyPair;
use super::state::MigrationState;
use super::{Mapping, MigrationStatus};
use crate::client::{Datastore, Transaction};
use crate::error::{Error, ErrorKind, Result};
use crate::model::{AsKey, Entity, Key, Stored};
use crate::scale::{Cohort, Replicated};

/// How many copies of the state are stored. Every write reads one of them.
const COPIES: usize = 64;
const MAX_NAME: usize = 200;

/// The handle through which an application reads and writes a kind while it moves to another kind
/// or key scheme, and through which the move is run.
///
/// It takes and returns the new model and the new keys in every [`Phase`](super::Phase). Clones are
/// cheap.
///
// The page's links to other pages are defined here first, so that in rustdoc they lead to the API.
/// [jobs]: crate::jobs
/// [indexes]: crate::Indexes
/// [replicated value]: crate::scale::Replicated
///
#[doc = include_str!("../../../docs/migration.md")]
pub struct Migration<M> {
    pub(super) db: Datastore,
    pub(super) name: Arc<str>,
    pub(super) mapping: Arc<M>,
    pub(super) replica: Replicated<MigrationState>,
    /// Whether the last phase has been seen. It cannot end, so this alone is safe to cache.
    finished: Arc<AtomicBool>,
}

impl Datastore {
    /// Opens the [`Migration`] with this name in this handle's namespace. If there is none, it is
    /// stored, in [`OldOnly`](super::Phase::OldOnly).
    ///
    /// It fails if the name is not 1 to 200 bytes or belongs to a migration of other kinds, and for
    /// a model with `expires`, whose entities are deleted behind the handle's back.
    pub async fn migration<M: Mapping>(&self, name: &str, mapping: M) -> Result<Migration<M>> {
        if !(1..=MAX_NAME).contains(&name.len()) {
            let message = format!("a migration's name has 1 to {MAX_NAME} bytes");
            return Err(Error::new(ErrorKind::InvalidName, message));
        }
        if M::Old::SCHEMA.expires.is_some() || M::New::SCHEMA.expires.is_some() {
            return Err(Error::misuse(
                "a model with `expires` cannot be migrated: a sweep would delete only one side",
            ));
        }
        if M::Old::KIND.is_empty() || M::New::KIND.is_empty() {
            return Err(Error::misuse(
                "a migration needs models that name their kinds, not `Record`",
            ));
        }
        let migration = Migration {
            db: self.clone(),
            name: name.into(),
            mapping: Arc::new(mapping),
            replica: self.replicated(name, COPIES)?,
            finished: Arc::default(),
        };
        migration.open().await.map(|()| migration)
    }
}

impl<M: Mapping> Migration<M> {
    /// The value under this key, if there is one. It is never stale, whatever phase this process
    /// last saw.
    pub async fn get(&self, key: &Key<M::New>) -> Result<Option<M::New>> {
        Ok(self.get_all([key]).await?.pop().flatten())
    }

    /// The values under these keys, in the same order.
    pub fn get_all<K: AsKey<Entity = M::New>>(
        &self,
        keys: impl IntoIterator<Item = K>,
    ) -> BoxFuture<'_, Result<Vec<Option<M::New>>>> {
        let keys: Vec<_> = keys.into_iter().map(|key| key.as_key().clone()).collect();
        Box::pin(async move {
            if !self.is_finished() {
                let pairs: Result<Vec<_>> = keys.iter().map(|key| self.pair_of_new(key)).collect();
                match pairs {
                    Ok(pairs) => return self.read_old_first(&pairs).await,
                    Err(error) if !self.state().await?.is_finished() => return Err(error),
                    // In the last phase a key needs no old one.
                    Err(_) => {}
                }
            }
            let found = self.db.get_all(keys).await?;
            Ok(found.into_iter().map(|found| found.map(Stored::into_inner)).collect())
        })
    }

    /// [`get`](Self::get) in a transaction.
    pub async fn get_in(&self, tx: &Transaction, key: &Key<M::New>) -> Result<Option<M::New>> {
        let state = self.state_in(tx).await?;
        if !state.is_finished() {
            let pair = self.pair_of_new(key)?;
            if let Some(old) = tx.get(&pair.old).await? {
                return self.value_of(&old).map(Some);
            }
            if !self.may_have_moved(&state, &pair)? {
                return Ok(None);
            }
        }
        Ok(tx.get(key).await?.map(Stored::into_inner))
    }

    /// Where the migration stands now.
    pub async fn status(&self) -> Result<MigrationStatus> {
        Ok(self.state().await?.status())
    }

    async fn read_old_first(&self, pairs: &[KeyPair<M>]) -> Result<Vec<Option<M::New>>> {
        let found = self.db.get_all(pairs.iter().map(|pair| &pair.old)).await?;
        let values = found.into_iter().map(|old| old.map(|old| self.value_of(&old)).transpose());
        let mut values = values.collect::<Result<Vec<_>>>()?;
        if values.iter().all(Option::is_some) {
            return Ok(values);
        }
        // The state is read after the miss, so that it reflects any move that caused the miss.
        let state = self.state().await?;
        let mut keys = Vec::new();
        let mut misses = Vec::new();
        for (pair, value) in pairs.iter().zip(&mut values) {
            if value.is_none() && self.may_have_moved(&state, pair)? {
                keys.push(&pair.new);
                misses.push(value);
            }
        }
        for (value, new) in misses.into_iter().zip(self.db.get_all(keys).await?) {
            *value = new.map(Stored::into_inner);
        }
        Ok(values)
    }

    fn may_have_moved(&self, state: &MigrationState, pair: &KeyPair<M>) -> Result<bool> {
        Ok(state.moved && (state.groups || self.is_in_cohort(state, pair)?))
    }

    pub(super) fn is_in_cohort(&self, state: &MigrationState, pair: &KeyPair<M>) -> Result<bool> {
        Ok(Cohort::new(&*self.name, state.cohort)?.contains(self.mapping.user(&pair.old)))
    }

    pub(super) fn is_finished(&self) -> bool {
        self.finished.load(Relaxed)
    }

    async fn open(&self) -> Result<()> {
        let old_kind = M::Old::KIND.to_owned();
        let new_kind = M::New::KIND.to_owned();
        let first = MigrationState { old_kind, new_kind, ..MigrationState::default() };
        let state = match self.replica.get().await? {
            Some(state) => state,
            None => {
                let store = async |tx: &Transaction| match self.replica.get_in(tx).await? {
                    Some(state) => Ok(state),
                    None => self.replica.put_in(tx, &first).await.map(|()| first.clone()),
                };
                self.db.transaction(store).await?
            }
        };
        if (&state.old_kind, &state.new_kind) != (&first.old_kind, &first.new_kind) {
            let message = format!(
                "the migration {:?} moves {:?} to {:?}: choose another name",
                self.name, state.old_kind, state.new_kind
            );
            return Err(Error::config(message));
        }
        self.note_state(Some(state)).map(drop)
    }

    pub(super) async fn state(&self) -> Result<MigrationState> {
        self.note_state(self.replica.get().await?)
    }

    /// The state, on which the transaction's commit then depends.
    pub(super) async fn state_in(&self, tx: &Transaction) -> Result<MigrationState> {
        self.note_state(self.replica.get_in(tx).await?)
    }

    fn note_state(&self, state: Option<MigrationState>) -> Result<MigrationState> {
        let state = state.ok_or_else(|| {
            let message = format!("the phase of the migration {:?} has been deleted", self.name);
            Error::config(message)
        })?;
        self.finished.fetch_or(state.is_finished(), Relaxed);
        Ok(state)
    }

    /// Edits the state in a transaction of its own, and returns it.
    pub(super) async fn change(
        &self,
        edit: impl FnMut(&mut MigrationState) -> Result<()> + Send,
    ) -> Result<MigrationState> {
        let edit = Mutex::new(edit);
        let change = async |tx: &Transaction| {
            let before = self.state_in(tx).await?;
            let mut after = before.clone();
            edit.lock()(&mut after)?;
            if after == before {
                return Ok(after);
            }
            self.replica.update_in(tx, |state| *state = after).await
        };
        self.note_state(Some(self.db.transaction(change).await?))
    }
}

impl<M> Clone for Migration<M> {
    fn clone(&self) -> Self {
        Self {
            db: self.db.clone(),
            name: self.name.clone(),
            mapping: self.mapping.clone(),
            replica: self.replica.clone(),
            finished: self.finished.clone(),
        }
    }
}

impl<M> fmt::Debug for Migration<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Migration").field("name", &self.name).finish_non_exhaustive()
    }
}
