//! Does for every entity what the phase does for those that are written.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::copies::is_copy;
use super::mapping::{KeyPair, Side, has_one_kind};
use super::route::Route;
use super::state::MigrationState;
use super::{Mapping, Migration, Phase};
use crate::client::Transaction;
use crate::client::internal::Condition;
use crate::error::{Error, ErrorKind, Result};
use crate::jobs::context::JobContext;
use crate::jobs::scan::Scanner;
use crate::jobs::summary::RowOutcome;
use crate::jobs::{Batch, Job, Scan, Summary};
use crate::model::{Key, Record, Writable};

/// The entities of one transaction, few enough that live writes do not wait long for their locks.
const PER_TRANSACTION: usize = 50;

impl<M: Mapping> Migration<M> {
    /// A job that brings every entity in line with the phase, once that applies to all users.
    ///
    /// | Phase | What it does |
    /// |---|---|
    /// | `DualWrites` | Copies old entities, and corrects or deletes copies that disagree |
    /// | `ParallelReads` | Moves old entities, and deletes the copies of those that other code has deleted |
    /// | `OldOnly` | Deletes the copies that a rollback left, if there are any |
    /// | `NewOnly` | Nothing |
    ///
    /// It reads what it writes in one transaction, so it never overwrites a newer write or brings
    /// back a deleted entity. One that cannot be mapped, decoded or converted stays as it is, and
    /// the job then ends as [`Incomplete`](ErrorKind::Incomplete). A job that was stopped resumes
    /// when it is run again.
    pub fn backfill(&self) -> Job<Scan<'static>> {
        let this = self.clone();
        Job::new(&self.db, |context| async move { this.fill(context.writable()?).await })
    }

    async fn fill(&self, context: &JobContext) -> Result<Summary> {
        let state = self.state_for_everyone(context, "backfill").await?;
        let sides = sides_to_fill(&state);
        if sides.is_empty() {
            context.tracker.finish();
            return Ok(Summary::default());
        }
        let require = |now: &MigrationState| {
            now.require_phase(state.phase).and_then(|()| now.require_everyone("backfill"))
        };
        let fill = |Batch::<Key<Record>> { rows, .. }| async move {
            let count = rows.len() as u64;
            let keys = context.with_retries(|| self.keys_to_fill(state.phase, &rows)).await?;
            Ok(Summary { rows: count, ..self.reconcile_all(context, keys, &require).await? })
        };
        let name = format!("migration {} {}", self.name, state.generation);
        let summary = self.scan(context, &name, sides, fill).await?;
        // A task of a fleet cannot know that the others are done.
        if context.share.count() == 1 {
            for side in sides {
                let name = scan_name(&name, *side);
                context.with_retries(|| self.db.forget_job(&name)).await?;
            }
            // From here on the new side may be put to other use, so a rerun must not clear it again.
            if state.phase == Phase::OldOnly && summary.failed == 0 {
                let cleared = |now: &mut MigrationState| {
                    now.require_generation(&state)?;
                    now.rolled_back = false;
                    Ok(())
                };
                context.with_retries(|| self.change(cleared)).await?;
            }
        }
        summary.require_complete()
    }

    /// Those of a scan's keys whose entities may need work.
    async fn keys_to_fill(&self, phase: Phase, keys: &[Key<Record>]) -> Result<Vec<Key<Record>>> {
        let (mut old, new): (Vec<_>, Vec<_>) =
            keys.iter().cloned().partition(|key| self.side_of(key) == Side::Old);
        match phase {
            // If both sides share a kind, the scan finds old keys too.
            Phase::OldOnly => return Ok(new),
            Phase::DualWrites => old.extend(new),
            Phase::ParallelReads | Phase::NewOnly => {
                old.extend(self.orphans(&self.db.get_all(new).await?).await?)
            }
        }
        Ok(old)
    }

    /// The state as a job starts that needs the phase to apply to all users.
    pub(super) async fn state_for_everyone(
        &self,
        context: &JobContext,
        purpose: &str,
    ) -> Result<MigrationState> {
        let state = self.state_for(context).await?;
        state.require_everyone(purpose)?;
        context.with_retries(|| self.allow_moves(state.clone())).await
    }

    /// The state as a job starts.
    pub(super) async fn state_for(&self, context: &JobContext) -> Result<MigrationState> {
        if context.all_namespaces {
            return Err(Error::misuse("this step is for one namespace: `run_to` takes them all"));
        }
        context.with_retries(|| self.state()).await
    }

    /// Gives `handle` all keys of these sides' kinds.
    pub(super) async fn scan<F: Future<Output = Result<Summary>>>(
        &self,
        context: &JobContext,
        name: &str,
        sides: &[Side],
        handle: impl Fn(Batch<Key<Record>>) -> F + Sync,
    ) -> Result<Summary> {
        let mut all = Summary::default();
        for &side in sides.iter().take(if has_one_kind::<M>() { 1 } else { 2 }) {
            // The end of the first scan cleared the estimate, so its rows are added again.
            context.tracker.expect((all.rows > 0).then_some(all.rows), 0);
            let name = scan_name(name, side);

            all.add(Scanner::new(context, &name, "migrate", self.keys(side)?).run(&handle).await?);
        }
        Ok(all)
    }

    /// Brings these entities in line with the phase, for as long as `require` accepts the state.
    ///
    /// A transaction that meets a bad entity or contention is cut in half, so that one entity
    /// neither fails nor starves its neighbours.
    pub(super) async fn reconcile_all(
        &self,
        context: &JobContext,
        keys: Vec<Key<Record>>,
        require: &(impl Fn(&MigrationState) -> Result<()> + Sync),
    ) -> Result<Summary> {
        let mut pairs = Vec::new();
        let mut outcomes = Vec::new();
        for key in keys {
            match self.pair_of(&key) {
                Ok(pair) => pairs.push(pair),
                Err(error) => outcomes.push(RowOutcome::Failed(error)),
            }
        }
        let mut groups: Vec<_> = pairs.chunks(PER_TRANSACTION).rev().collect();
        while let Some(group) = groups.pop() {
            match context.with_retries(|| self.try_to_reconcile(group, require)).await {
                Ok(Some(reconciled)) => outcomes.extend(reconciled),
                Err(error) if !is_about_data(&error) => return Err(error),
                Err(error) if group.len() == 1 => outcomes.push(RowOutcome::Failed(error)),
                Ok(None) | Err(_) => {
                    let (first, second) = group.split_at(group.len() / 2);
                    groups.extend([second, first]);
                }
            }
        }
        Ok(Summary::of(outcomes))
    }

    /// Does that in one transaction. It returns `None` if there are several entities and they met
    /// contention, so that the caller can split them.
    async fn try_to_reconcile(
        &self,
        pairs: &[KeyPair<M>],
        require: &(impl Fn(&MigrationState) -> Result<()> + Sync),
    ) -> Result<Option<Vec<RowOutcome>>> {
        let has_run = AtomicBool::new(false);
        let reconcile = async |tx: &Transaction| {
            if has_run.swap(true, Relaxed) && pairs.len() > 1 {
                return Ok(None);
            }
            let state = self.state_in(tx).await?;
            require(&state)?;
            let outcomes = match state.phase {
                Phase::OldOnly if state.rolled_back => clear(tx, pairs),
                Phase::DualWrites => self.copy(tx, pairs).await,
                Phase::ParallelReads => self.move_all(tx, pairs).await,
                // Another run has cleared the copies, or the migration has ended. Whatever is
                // stored now, other code wrote.
                Phase::OldOnly | Phase::NewOnly => {
                    Ok(pairs.iter().map(|_| RowOutcome::Unchanged).collect())
                }
            };
            outcomes.map(Some)
        };
        self.db.transaction(reconcile).await
    }

    async fn copy(&self, tx: &Transaction, pairs: &[KeyPair<M>]) -> Result<Vec<RowOutcome>> {
        let duties = self.new_duties().await?;
        let mut outcomes = Vec::new();
        for (pair, sides) in pairs.iter().zip(self.both_sides(tx, pairs).await?) {
            let copy = self.stage_copy(pair, sides, &duties)?;
            outcomes.push(if copy.is_some() { RowOutcome::Changed } else { RowOutcome::Unchanged });
            match copy {
                // One whose value a stale copy holds fails its group, and so comes here alone.
                Some(copy) if pairs.len() == 1 => self.add_in(tx, Route::Both, copy).await?,
                Some(copy) => copy.add_to(tx)?,
                None => {}
            }
        }
        Ok(outcomes)
    }

    async fn move_all(&self, tx: &Transaction, pairs: &[KeyPair<M>]) -> Result<Vec<RowOutcome>> {
        let found = tx.get_all(pairs.iter().map(|pair| &pair.old));
        let mut outcomes = Vec::new();
        let mut gone = Vec::new();
        for (pair, old) in pairs.iter().zip(found.await?) {
            let Some(old) = old else {
                gone.push(pair.new.untyped());
                continue;
            };
            let new = self.preview(&pair.new, self.copy_of(&old)?.draft())?;
            self.stage_moved(&pair.new, &new, None, Condition::None)?.add_to(tx)?;
            tx.delete(&pair.old)?;
            outcomes.push(RowOutcome::Changed);
        }
        for new in tx.get_all(gone).await? {
            outcomes.push(match new.filter(is_copy) {
                Some(orphan) => {
                    tx.delete(&orphan.key().cast::<M::New>()?).map(|()| RowOutcome::Changed)?
                }
                None => RowOutcome::Unchanged,
            });
        }
        Ok(outcomes)
    }
}

fn clear<M: Mapping>(tx: &Transaction, pairs: &[KeyPair<M>]) -> Result<Vec<RowOutcome>> {
    pairs.iter().map(|pair| tx.delete(&pair.new).map(|()| RowOutcome::Changed)).collect()
}

fn sides_to_fill(state: &MigrationState) -> &'static [Side] {
    match state.phase {
        // Only after a rollback is the new side known to hold nothing but copies.
        Phase::OldOnly if state.rolled_back => &[Side::New],
        // The new side first, while it is small.
        Phase::DualWrites => &[Side::New, Side::Old],
        // The new side last, when the only copies left are those of nothing.
        Phase::ParallelReads => &[Side::Old, Side::New],
        Phase::OldOnly | Phase::NewOnly => &[],
    }
}

fn scan_name(job: &str, side: Side) -> String {
    format!("{job} {}", side.name())
}

pub(super) fn is_about_data(error: &Error) -> bool {
    use ErrorKind::{Decode, InvalidKey, InvalidName, InvalidValue, Rejected};
    matches!(error.kind(), Decode | InvalidKey | InvalidName | InvalidValue | Rejected)
        || error.is_taken_value()
}
