//! Does for every entity what the phase does for those that are written.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::mapping::{KeyPair, Side, has_one_kind};
use super::state::MigrationState;
use super::verify::FoundRecord;
use super::{Mapping, Migration, Phase};
use crate::client::Transaction;
use crate::error::{Error, ErrorKind, Result};
use crate::jobs::context::JobContext;
use crate::jobs::scan::Scanner;
use crate::jobs::summary::RowOutcome;
use crate::jobs::{Batch, Job, Scan, Summary};
use crate::model::{Key, Record};

/// The entities of one transaction, few enough that live writes do not wait long for their locks.
const PER_TRANSACTION: usize = 50;

impl<M: Mapping> Migration<M> {
    /// A job that brings every entity in line with the phase, once that applies to all users.
    ///
    /// | Phase | What it does |
    /// |---|---|
    /// | `DualWrites` | Copies old entities, and corrects or deletes copies that disagree |
    /// | `ParallelReads` | Moves old entities |
    /// | `OldOnly` | Deletes the copies that a rollback left |
    ///
    /// It reads what it writes in one transaction, so it never overwrites a newer write or brings
    /// back a deleted entity. One that cannot be mapped, decoded or converted stays as it is, and
    /// counts as [`failed`](Summary::failed). A job that was stopped resumes when it is run again.
    pub fn backfill(&self) -> Job<Scan<'static>> {
        let this = self.clone();
        Job::new(&self.db, |context| async move { this.fill(context.writable()?).await })
    }

    async fn fill(&self, context: &JobContext) -> Result<Summary> {
        let state = self.state_for(context).await?;
        let sides = sides_to_fill(&state)?;
        let require = |now: &MigrationState| {
            now.require_phase(state.phase).and_then(|()| sides_to_fill(now).map(drop))
        };
        let fill = |Batch::<Key<Record>> { rows, .. }| async move {
            // If both sides share a kind, the scan also finds keys of a side that needs no work.
            let count = rows.len() as u64;
            let keys = rows.into_iter().filter(|key| sides.contains(&self.side_of(key))).collect();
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
        Ok(summary)
    }

    /// The state as a job starts.
    pub(super) async fn state_for(&self, context: &JobContext) -> Result<MigrationState> {
        if context.all_namespaces {
            return Err(Error::misuse("a migration belongs to one namespace: open it in each"));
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
                Phase::OldOnly => clear(tx, pairs),
                Phase::DualWrites => self.copy(tx, pairs).await,
                Phase::ParallelReads => self.move_all(tx, state, pairs).await,
                // Only other code can have written an old entity now, and the new one may be newer.
                Phase::NewOnly => Ok(pairs.iter().map(|_| RowOutcome::Unchanged).collect()),
            };
            outcomes.map(Some)
        };
        self.db.transaction(reconcile).await
    }

    async fn copy(&self, tx: &Transaction, pairs: &[KeyPair<M>]) -> Result<Vec<RowOutcome>> {
        let reconcile = |(pair, (old, new)): (&KeyPair<M>, (FoundRecord, FoundRecord))| {
            let Some(old) = old else {
                if new.is_none() {
                    return Ok(RowOutcome::Unchanged);
                }
                return tx.delete(&pair.new).map(|()| RowOutcome::Changed);
            };
            let copy = self.copy_of(&old.read_as()?)?;
            match new {
                Some(new) if self.disagreement(pair, &copy, &new)?.is_none() => {
                    Ok(RowOutcome::Unchanged)
                }
                _ => tx.put(&pair.new, &copy).map(|()| RowOutcome::Changed),
            }
        };
        pairs.iter().zip(self.both_sides(tx, pairs).await?).map(reconcile).collect()
    }

    async fn move_all(
        &self,
        tx: &Transaction,
        mut state: MigrationState,
        pairs: &[KeyPair<M>],
    ) -> Result<Vec<RowOutcome>> {
        let found = tx.get_all(pairs.iter().map(|pair| &pair.old));
        let mut outcomes = Vec::new();
        for (pair, old) in pairs.iter().zip(found.await?) {
            if let Some(old) = &old {
                self.move_as(tx, &state, pair, &self.copy_of(old)?).await?;
                state.moved = true;
            }
            outcomes.push(if old.is_some() { RowOutcome::Changed } else { RowOutcome::Unchanged });
        }
        Ok(outcomes)
    }
}

fn clear<M: Mapping>(tx: &Transaction, pairs: &[KeyPair<M>]) -> Result<Vec<RowOutcome>> {
    pairs.iter().map(|pair| tx.delete(&pair.new).map(|()| RowOutcome::Changed)).collect()
}

fn sides_to_fill(state: &MigrationState) -> Result<&'static [Side]> {
    state.require_everyone("backfill")?;
    match state.phase {
        // Only after a rollback is the new side known to hold nothing but copies.
        Phase::OldOnly if state.rolled_back => Ok(&[Side::New]),
        // The new side first, while it is small.
        Phase::DualWrites => Ok(&[Side::New, Side::Old]),
        Phase::ParallelReads => Ok(&[Side::Old]),
        phase => Err(Error::misuse(format!("there is nothing to backfill in {phase:?}"))),
    }
}

fn scan_name(job: &str, side: Side) -> String {
    format!("{job} {}", side.name())
}

fn is_about_data(error: &Error) -> bool {
    use ErrorKind::{Decode, InvalidKey, InvalidName, InvalidValue, Rejected};
    matches!(error.kind(), Decode | InvalidKey | InvalidName | InvalidValue | Rejected)
}
