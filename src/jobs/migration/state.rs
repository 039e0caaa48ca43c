//! What a migration keeps in Datastore. `docs/layouts.md` has the layout, which is fixed.

use std::time::SystemTime;

use crate::error::{Error, Result};
use crate::{Entity, Property};

pub(super) const EVERYONE: f64 = 100.0;

/// The stages of a [`Migration`](super::Migration), in order.
#[derive(Property, Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[datastore(rename_all = "snake_case")]
pub enum Phase {
    /// Only old entities are read and written.
    #[default]
    OldOnly,
    /// The cohort's writes also go to a copy under the new key. Reads ignore the copy.
    DualWrites,
    /// The cohort's writes move their entities, and its reads try the old key and then the new.
    ParallelReads,
    /// Only new entities are read and written. No phase follows.
    NewOnly,
}

/// Where a [`Migration`](super::Migration) stands.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct MigrationStatus {
    /// The phase.
    pub phase: Phase,
    /// The percentage of users that the phase applies to.
    pub cohort: f64,
    /// Whether the last `verify` of this phase was clean.
    pub verified: bool,
    /// Whether moves have yet to begin.
    pub can_roll_back: bool,
}

#[derive(Entity, Clone, Default, PartialEq)]
#[datastore(kind = "TypedDatastoreMigration")]
pub(super) struct MigrationState {
    pub old_kind: String,
    pub new_kind: String,
    pub phase: Phase,
    pub cohort: f64,
    /// When the cohort last grew, by the service's clock.
    pub grown: Option<SystemTime>,
    /// Rises with each phase and each `verify` that is not clean. What a job has learned counts for
    /// one generation only.
    pub generation: u64,
    pub verified: bool,
    /// Whether every entity is known to be on the new side, as a copy or moved.
    pub complete: bool,
    /// Whether entities may move, which rules out a rollback. The operator's steps set it, and
    /// nothing clears it.
    pub moved: bool,
    /// Whether any user has a status.
    pub groups: bool,
    /// Whether the new side may hold copies that are no longer kept up to date.
    pub rolled_back: bool,
}

impl MigrationState {
    pub fn is_finished(&self) -> bool {
        self.phase == Phase::NewOnly
    }

    /// Refuses unless the phase applies to all users. Until then, writes can undo what a job has
    /// done or seen.
    pub fn require_everyone(&self, purpose: &str) -> Result<()> {
        if self.phase == Phase::OldOnly || self.cohort >= EVERYONE {
            return Ok(());
        }
        Err(Error::misuse(format!(
            "{:?} applies to {:.1}% of users: grow the cohort to 100% before you {purpose}",
            self.phase, self.cohort
        )))
    }

    pub fn begin(&mut self, phase: Phase) {
        self.cohort = if phase == Phase::NewOnly { EVERYONE } else { 0.0 };
        self.complete &= phase > self.phase;
        self.moved |= phase == Phase::NewOnly;
        self.rolled_back = phase == Phase::OldOnly;
        self.phase = phase;
        self.grown = None;
        self.next_generation();
    }

    /// Under parallel reads, lets the cohort's writes move their entities.
    pub fn allow_moves(&mut self) {
        self.moved |= self.phase == Phase::ParallelReads && self.cohort > 0.0;
    }

    pub fn note_verification(&mut self, problems: u64) {
        let is_clean = problems == 0;
        match self.phase {
            Phase::OldOnly => self.rolled_back &= !is_clean,
            Phase::DualWrites => self.complete = is_clean,
            Phase::ParallelReads | Phase::NewOnly => self.complete |= is_clean,
        }
        if is_clean {
            self.verified = true;
        } else {
            self.next_generation();
        }
    }

    fn next_generation(&mut self) {
        self.generation = self.generation.saturating_add(1);
        self.verified = false;
    }

    pub fn status(&self) -> MigrationStatus {
        let Self { phase, cohort, verified, moved, .. } = *self;
        MigrationStatus { phase, cohort, verified, can_roll_back: !moved }
    }
}
