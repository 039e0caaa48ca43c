//! Changes of the phase and the cohort.

use super::indexes::require_indexes;
use super::mapping::{Side, has_one_kind};
use super::state::{EVERYONE, MigrationState};
use super::{Mapping, Migration, Phase};
use crate::client::Query;
use crate::error::{Error, ErrorKind, Result};
use crate::model::{Key, Kind, Record};
use crate::scale::Cohort;
use crate::traffic::ramp::{GROWTH, START, STEP};

impl<M: Mapping> Migration<M> {
    /// Enters the next phase, with an empty cohort. If the migration is in `phase` already, it does
    /// nothing.
    ///
    /// | To enter | It needs |
    /// |---|---|
    /// | `DualWrites` | No entity on the new side |
    /// | `ParallelReads` | A clean [`verify`](Self::verify) under dual writes |
    /// | `NewOnly` | A clean [`verify`](Self::verify) under parallel reads, and still no old entity |
    ///
    /// The first two also need a new model that fits its kind's catalog. It must have a value for
    /// each index that is listed there, and each index that it declares must be built.
    ///
    /// It fails if a need is not met, or `phase` is not the next one. The error says what to do.
    pub async fn enter(&self, phase: Phase) -> Result<()> {
        let seen = self.state().await?;
        let needs_verification =
            |under: &str| Error::misuse(format!("{phase:?} needs a clean `verify` under {under}"));
        match (seen.phase, phase) {
            (now, _) if now == phase => return Ok(()),
            (Phase::OldOnly, Phase::DualWrites) => {
                let reason = if seen.rolled_back {
                    "the rollback left this copy behind: run `backfill` to clear them"
                } else {
                    "the new side must be empty, or the migration could overwrite it"
                };
                self.require_empty(Side::New, reason).await?;
                require_indexes::<M>(&self.db).await?
            }
            (Phase::DualWrites, Phase::ParallelReads) if seen.verified => {
                require_indexes::<M>(&self.db).await?
            }
            (Phase::DualWrites, Phase::ParallelReads) => {
                return Err(needs_verification("dual writes"));
            }
            (Phase::ParallelReads, Phase::NewOnly) if seen.verified => {
                // No write makes an old entity after this, so the look below misses none.
                self.allow_moves(seen.clone()).await?;
                let reason = "code that bypasses the migration has written this since `verify`";
                self.require_empty(Side::Old, reason).await?;
                self.note_end().await?
            }
            (Phase::ParallelReads, Phase::NewOnly) => {
                return Err(needs_verification("parallel reads"));
            }
            (now, _) => return Err(Error::misuse(format!("{phase:?} does not follow {now:?}"))),
        }
        let enter = |state: &mut MigrationState| {
            if state.phase != phase {
                state.require_generation(&seen)?;
                state.begin(phase);
            }
            Ok(())
        };
        self.change(enter).await.map(drop)
    }

    /// Goes back to [`OldOnly`](Phase::OldOnly). It is refused once moves have begun, which is
    /// when a cohort or a group starts under parallel reads.
    ///
    /// The copies stay, unused, until [`backfill`](Self::backfill) clears them.
    pub async fn roll_back(&self) -> Result<()> {
        let roll_back = |state: &mut MigrationState| {
            if state.moved {
                return Err(Error::misuse(
                    "moves have begun, so the migration can only go forward",
                ));
            }
            if state.phase != Phase::OldOnly {
                state.begin(Phase::OldOnly);
            }
            Ok(())
        };
        self.change(roll_back).await.map(drop)
    }

    /// Grows the phase's cohort to `percent` of all users, and waits as long as that takes.
    ///
    /// `peak` is the most operations a second that all users together make on the kind. The cohort
    /// starts at the share that makes 500 of them, and grows by half every 5 minutes. Dropping the
    /// future stops the growth, and any process can take it up again. A cohort never shrinks.
    ///
    /// Under parallel reads, the first step rules out a rollback.
    ///
    /// It fails with [`Config`](ErrorKind::Config) if `percent` is not from 0 to 100 or `peak` is
    /// zero, and with [`Misuse`](ErrorKind::Misuse) in `OldOnly`. It also fails if the phase
    /// changes meanwhile.
    pub async fn grow_to(&self, percent: impl Into<f64>, peak: u32) -> Result<()> {
        let target = Cohort::new("", percent)?.percent();
        if peak == 0 {
            return Err(Error::config("the peak rate must be above zero"));
        }
        let phase = self.state().await?.phase;
        let first = EVERYONE * START / f64::from(peak);
        if phase == Phase::OldOnly {
            return Err(Error::misuse("OldOnly has no cohort: enter DualWrites first"));
        }
        loop {
            let now = self.db.service_time().await?;
            let wait = |state: &MigrationState| {
                let since = state.grown.map(|then| now.duration_since(then).unwrap_or_default());
                STEP.saturating_sub(since.unwrap_or(STEP))
            };
            let grow = |state: &mut MigrationState| {
                state.require_phase(phase)?;
                let earned = if wait(state).is_zero() { state.cohort * GROWTH } else { 0.0 };
                let cohort = earned.max(first).min(target);
                if cohort > state.cohort {
                    state.cohort = cohort;
                    state.grown = Some(now);
                }
                state.allow_moves();
                Ok(())
            };
            match self.change(grow).await? {
                state if state.cohort >= target => return Ok(()),
                state => tokio::time::sleep(wait(&state)).await,
            }
        }
    }

    /// Release 0.1.0 could leave a cohort under parallel reads whose moves have not begun. This
    /// begins them, and returns the state.
    pub(super) async fn allow_moves(&self, seen: MigrationState) -> Result<MigrationState> {
        if seen.phase != Phase::ParallelReads || seen.moved || self.db.is_read_only() {
            return Ok(seen);
        }
        let allow = |state: &mut MigrationState| {
            state.require_generation(&seen).map(|()| state.allow_moves())
        };
        self.change(allow).await
    }

    /// All keys of a side's kind, whether or not their entities decode.
    pub(super) fn keys(&self, side: Side) -> Result<Query<Record, Key<Record>>> {
        Ok(self.db.records(&Kind::legacy(side.kind::<M>())?).keys())
    }

    async fn require_empty(&self, side: Side, reason: &str) -> Result<()> {
        let found = self.first_on(side, self.keys(side)?).await?;
        found.map_or(Ok(()), |key| Err(Error::misuse(reason).with_key(&key.raw)))
    }

    /// The first of `keys` that is on this side.
    pub(super) async fn first_on(
        &self,
        side: Side,
        keys: Query<Record, Key<Record>>,
    ) -> Result<Option<Key<Record>>> {
        let mut keys = if has_one_kind::<M>() { keys } else { keys.limit(1) }.stream();
        while let Some(key) = keys.try_next().await? {
            if self.side_of(&key) == side {
                return Ok(Some(key));
            }
        }
        Ok(None)
    }
}

impl MigrationState {
    pub fn require_phase(&self, phase: Phase) -> Result<()> {
        if self.phase != phase {
            return Err(self.changed_meanwhile());
        }
        Ok(())
    }

    pub fn require_generation(&self, seen: &Self) -> Result<()> {
        if self.generation != seen.generation {
            return Err(self.changed_meanwhile());
        }
        Ok(())
    }

    fn changed_meanwhile(&self) -> Error {
        let message = format!("the migration changed meanwhile, and is in {:?}", self.phase);
        Error::new(ErrorKind::Conflict, message)
    }
}
