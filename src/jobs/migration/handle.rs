//! The handle, and its reads by key.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use futures::future::BoxFuture;
use parking_lot::Mutex;

use super::copies::is_copy;
use super::group_commit::Committer;
use super::mapping::KeyPair;
use super::state::MigrationState;
use super::{Mapping, MigrationStatus};
use crate::client::{Datastore, Transaction};
use crate::error::{Error, Result};
use crate::model::{AsKey, Key, Stored};
use crate::scale::{Cohort, Replicated};

/// How many copies of the state are stored. Every commit reads one of them.
const COPIES: usize = 64;

/// The handle through which an application reads and writes a kind while it moves to another kind
/// or key scheme, and through which the move is run.
///
/// It takes and returns the new model and the new keys in every [`Phase`](super::Phase). Clones are
/// cheap, and their concurrent writes share transactions.
///
/// The manual's page on [migration](crate::manual::migration) has an example, and the steps to take.
pub struct Migration<M> {
    pub(super) db: Datastore,
    pub(super) name: Arc<str>,
    pub(super) mapping: Arc<M>,
    pub(super) replica: Replicated<MigrationState>,
    pub(super) committer: Arc<Committer>,
    seen: Arc<Seen>,
}

/// What this process has read of the state.
#[derive(Default)]
struct Seen {
    /// It may be stale, so it is only a guess that a commit must confirm.
    state: Mutex<MigrationState>,
    /// The last phase cannot end, so this alone can be trusted.
    finished: AtomicBool,
}

impl<M: Mapping> Migration<M> {
    /// A handle that has yet to read its state.
    pub(super) fn new(db: &Datastore, name: Arc<str>, mapping: Arc<M>) -> Result<Self> {
        Ok(Self {
            db: db.clone(),
            replica: db.replicated(&name, COPIES)?,
            name,
            mapping,
            committer: Arc::new(Committer::new(db)),
            seen: Arc::default(),
        })
    }
    /// The value under this key, if there is one. It is never stale, whatever phase this process
    /// last saw.
    ///
    /// It fails as [`Datastore::get`] does, with [`InvalidKey`](crate::ErrorKind::InvalidKey) if
    /// the mapping has no old key for it, and if the mapping cannot convert the value.
    pub async fn get(&self, key: &Key<M::New>) -> Result<Option<M::New>> {
        Ok(self.get_all([key]).await?.pop().flatten())
    }

    /// The values under these keys, in the same order. It fails as [`get`](Self::get) does.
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

    /// [`get`](Self::get) in a transaction. It fails as [`get`](Self::get) does.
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
        Ok(moved_value(&state, tx.get(key).await?))
    }

    /// Where the migration stands now.
    ///
    /// It reads the phase, and so fails [as any call can](Datastore#errors).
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
            *value = moved_value(&state, new);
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
        self.seen.finished.load(Relaxed)
    }

    pub(super) fn last_seen_state(&self) -> MigrationState {
        self.seen.state.lock().clone()
    }

    pub(super) async fn state(&self) -> Result<MigrationState> {
        self.note_state(self.replica.get().await?)
    }

    /// The state, on which the transaction's commit then depends.
    pub(super) async fn state_in(&self, tx: &Transaction) -> Result<MigrationState> {
        self.note_state(self.replica.get_in(tx).await?)
    }

    pub(super) fn note_state(&self, state: Option<MigrationState>) -> Result<MigrationState> {
        let state = state.ok_or_else(|| {
            let message = format!("the phase of the migration {:?} has been deleted", self.name);
            Error::config(message)
        })?;
        self.seen.finished.fetch_or(state.is_finished(), Relaxed);
        self.seen.state.lock().clone_from(&state);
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

/// The value of a new entity that has no old one. If it is a copy, other code has deleted that.
fn moved_value<T>(state: &MigrationState, new: Option<Stored<T>>) -> Option<T> {
    new.filter(|new| state.is_finished() || !is_copy(new)).map(Stored::into_inner)
}

impl<M> Clone for Migration<M> {
    fn clone(&self) -> Self {
        Self {
            db: self.db.clone(),
            name: self.name.clone(),
            mapping: self.mapping.clone(),
            replica: self.replica.clone(),
            committer: self.committer.clone(),
            seen: self.seen.clone(),
        }
    }
}

impl<M> fmt::Debug for Migration<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Migration").field("name", &self.name).finish_non_exhaustive()
    }
}
