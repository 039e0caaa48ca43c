//! Opens a migration, and decides the phase in which a namespace starts.

use std::sync::Arc;

use super::indexes::require_indexes;
use super::mapping::Side;
use super::state::{EVERYONE, MigrationState};
use super::{Mapping, Migration, Phase};
use crate::Entity;
use crate::client::{Datastore, Transaction};
use crate::error::{Error, ErrorKind, Result};
use crate::jobs::checkpoint::hashed_key;
use crate::model::{Key, Record};

const MAX_NAME: usize = 200;
/// How many keys of a kind that holds both schemes a starting server looks at.
const KEYS_TO_CHECK: u64 = 1000;

/// One for each migration in a database, and one for each tenant that has finished it. All are in the
/// default namespace.
#[derive(Entity)]
#[datastore(kind = "TypedDatastoreMigrationStart")]
struct InitialPhase {
    phase: Phase,
}

impl Datastore {
    /// Opens the [`Migration`] with this name in this handle's namespace.
    ///
    /// A namespace that has none yet starts in [`OldOnly`](Phase::OldOnly) if it has old entities,
    /// and otherwise in the [initial phase](Self::set_initial_phase), or in
    /// [`NewOnly`](Phase::NewOnly) if it got there before it was deleted. That is refused with
    /// [`Config`](ErrorKind::Config) if it would hide entities that are on the new side already.
    ///
    /// It also fails if the name is not 1 to 200 bytes or belongs to a migration of other kinds, and
    /// for a model with `expires`, whose entities are deleted behind the handle's back.
    pub async fn migration<M: Mapping>(&self, name: &str, mapping: M) -> Result<Migration<M>> {
        check::<M>(name)?;
        Migration::open(self, name.into(), Arc::new(mapping)).await
    }

    /// Sets, for the whole database, the phase in which this migration starts in a namespace that
    /// has no old entities, such as a new tenant's. By default it is [`OldOnly`](Phase::OldOnly).
    ///
    /// A namespace in which the migration has been opened keeps its own phase.
    ///
    /// It fails for a name or models that [`migration`](Self::migration) refuses, and [as any call
    /// can](Self#errors). A later phase than the first is refused, as by [`Migration::enter`], if the
    /// new model does not fit its kind.
    pub async fn set_initial_phase<M: Mapping>(&self, name: &str, phase: Phase) -> Result<()> {
        check::<M>(name)?;
        if phase != Phase::OldOnly {
            require_indexes::<M>(self).await?;
        }
        let key = initial_phase_key::<M>(name);
        self.root().put(&key, &InitialPhase { phase }).await.map(drop)
    }

    /// What [`set_initial_phase`](Self::set_initial_phase) has set.
    ///
    /// It fails for a name or models that [`migration`](Self::migration) refuses, and [as any call
    /// can](Self#errors).
    pub async fn initial_phase<M: Mapping>(&self, name: &str) -> Result<Phase> {
        let found = self.root().get(&initial_phase_key::<M>(name)).await?;
        Ok(found.map_or(Phase::OldOnly, |found| found.phase))
    }
}

impl<M: Mapping> Migration<M> {
    pub(super) async fn open(db: &Datastore, name: Arc<str>, mapping: Arc<M>) -> Result<Self> {
        let this = Self::new(db, name, mapping)?;
        let state = match this.replica.get().await? {
            Some(state) => state,
            None => match this.start().await {
                Ok(state) => state,
                // Another process may have been first, and have written the entities that were found.
                Err(error) => this.replica.get().await?.ok_or(error)?,
            },
        };
        if (&*state.old_kind, &*state.new_kind) != (M::Old::KIND, M::New::KIND) {
            let message = format!(
                "the migration {:?} moves {:?} to {:?}: choose another name",
                this.name, state.old_kind, state.new_kind
            );
            return Err(Error::config(message));
        }
        if this.note_state(Some(state))?.is_finished() && !db.is_read_only() {
            this.note_end().await?;
        }
        Ok(this)
    }

    /// A handle that has seen the last phase never reads the phase again. So that must outlast the
    /// namespace, or a tenant of the same name would start anew, and hide such a handle's writes.
    pub(super) async fn note_end(&self) -> Result<()> {
        if self.db.namespace_name().is_empty() || self.has_ended_before().await? {
            return Ok(());
        }
        self.db.root().put(&self.end_key(), &InitialPhase { phase: Phase::NewOnly }).await.map(drop)
    }

    async fn has_ended_before(&self) -> Result<bool> {
        Ok(self.db.root().get(&self.end_key()).await?.is_some())
    }

    fn end_key(&self) -> Key<InitialPhase> {
        hashed_key([&self.name, M::Old::KIND, M::New::KIND, self.db.namespace_name()])
    }

    /// Inserts the first state. It does not read what it writes, so processes that start at once do
    /// not deadlock.
    async fn start(&self) -> Result<MigrationState> {
        loop {
            let initial = self.db.initial_phase::<M>(&self.name).await?;
            let state = first_state::<M>(self.first_phase(initial).await?);
            // So whoever sets the initial phase and then lists the namespaces misses none.
            let insert = async |tx: &Transaction| {
                let is_current = tx.db().initial_phase::<M>(&self.name).await? == initial;
                if is_current {
                    self.replica.insert_in(tx, &state)?;
                }
                Ok::<_, Error>(is_current)
            };
            if self.db.transaction(insert).await? {
                return Ok(state);
            }
        }
    }

    async fn first_phase(&self, initial: Phase) -> Result<Phase> {
        let initial = if self.has_ended_before().await? { Phase::NewOnly } else { initial };
        let new = self.first_on(Side::New, self.keys(Side::New)?.limit(KEYS_TO_CHECK)).await?;
        let has_old = initial != Phase::OldOnly
            && self.first_on(Side::Old, self.keys(Side::Old)?).await?.is_some();
        let phase = if has_old { Phase::OldOnly } else { initial };
        match new {
            Some(key) if phase != Phase::NewOnly => Err(self.unknown_entity(&key)),
            _ => Ok(phase),
        }
    }

    fn unknown_entity(&self, key: &Key<Record>) -> Error {
        let message = format!(
            "the migration {:?} has no phase in this namespace, and would hide this entity of the \
             new side: restore its phase, or, if no old entity is left, set its initial phase to \
             NewOnly with `set_initial_phase`",
            self.name
        );
        Error::config(message).with_key(&key.raw)
    }
}

/// With no old entities, a phase applies to all users at once and has nothing to verify.
fn first_state<M: Mapping>(phase: Phase) -> MigrationState {
    let has_begun = phase != Phase::OldOnly;
    MigrationState {
        old_kind: M::Old::KIND.to_owned(),
        new_kind: M::New::KIND.to_owned(),
        phase,
        cohort: if has_begun { EVERYONE } else { 0.0 },
        verified: has_begun,
        complete: has_begun,
        moved: phase >= Phase::ParallelReads,
        ..MigrationState::default()
    }
}

fn initial_phase_key<M: Mapping>(name: &str) -> Key<InitialPhase> {
    hashed_key([name, M::Old::KIND, M::New::KIND])
}

fn check<M: Mapping>(name: &str) -> Result<()> {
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
        return Err(Error::misuse("a migration needs models that name their kinds, not `Record`"));
    }
    Ok(())
}
