//! Checks that the data is as the phase should leave it.

use std::collections::BTreeSet;

use parking_lot::Mutex;

use super::indexes::require_indexes;
use super::mapping::{KeyPair, Side};
use super::state::MigrationState;
use super::{Mapping, Migration, Phase};
use crate::client::Transaction;
use crate::error::{Error, ErrorKind, Result};
use crate::jobs::context::JobContext;
use crate::jobs::summary::RowOutcome;
use crate::jobs::{Batch, Job, Scan, Summary};

use crate::model::{Key, Record, Stored};

/// What [`Migration::verify`] found.
#[derive(Debug, Clone)]
#[non_exhaustive]
#[must_use = "a verification that is not clean is no error"]
pub struct Verification {
    /// The entities checked, on both sides.
    pub checked: u64,
    /// Those that are not as they should be.
    pub problems: u64,
    /// The first hundred problems. Each has its [`key`](Error::key).
    pub errors: Vec<Error>,
}

impl Verification {
    /// Whether there was no problem.
    pub fn is_clean(&self) -> bool {
        self.problems == 0
    }
}

pub(super) type FoundRecord = Option<Stored<Record>>;

impl<M: Mapping> Migration<M> {
    /// A job that checks every entity, once the phase applies to all users.
    ///
    /// | Phase | It is clean when |
    /// |---|---|
    /// | `OldOnly` | Every old entity can be moved, and the new side is empty |
    /// | `DualWrites` | The two sides agree, undeclared properties included |
    /// | Later ones | No old entity or copy is left, and every new one decodes |
    ///
    /// In every phase, a child or a reference that would be left with an old key is a problem too,
    /// unless the mapping [`allows`](Mapping::allows) it. Until moves begin, it fails as
    /// [`enter`](Self::enter) does if the new model does not fit the indexes of its kind.
    ///
    /// The verdict is stored with the phase, unless the handle is read-only. It fails with
    /// [`Conflict`](ErrorKind::Conflict) if the phase changed meanwhile. A verdict needs all of the
    /// data as it is now, so this job cannot be shared and does not resume.
    pub fn verify(&self) -> Job<Scan<'static, Verification>> {
        let this = self.clone();
        Job::new(&self.db.read_only(), |context| async move { this.check_all(&context).await })
    }

    async fn check_all(&self, context: &JobContext) -> Result<Verification> {
        let seen = self.state_for_everyone(context, "verify").await?;
        if !seen.moved {
            context.with_retries(|| require_indexes::<M>(&self.db)).await?;
        }
        let root_kinds = &Mutex::new(BTreeSet::new());
        let check = |Batch::<Key<Record>> { rows, .. }| async move {
            root_kinds.lock().extend(rows.iter().filter_map(|key| self.old_root_kind(key)));
            let findings = context.with_retries(|| self.check(seen.phase, &rows)).await?;
            let outcome = |finding: Result<()>| {
                finding.map_or_else(RowOutcome::Failed, |()| RowOutcome::Unchanged)
            };
            Ok(Summary::of(findings.into_iter().map(outcome)))
        };
        let mut summary = self.scan(context, "verify", &[Side::Old, Side::New], check).await?;
        let root_kinds = std::mem::take(&mut *root_kinds.lock());
        for kind in root_kinds {
            summary.add(self.check_children(context, &kind).await?);
        }
        let Summary { rows, failed, errors, .. } = summary;
        let note = |state: &mut MigrationState| {
            state.require_generation(&seen)?;
            state.note_verification(failed);
            Ok(())
        };
        if self.db.is_read_only() {
            self.state().await?.require_generation(&seen)?;
        } else {
            self.change(note).await?;
        }
        Ok(Verification { checked: rows, problems: failed, errors })
    }

    /// A finding for each key.
    async fn check(&self, phase: Phase, keys: &[Key<Record>]) -> Result<Vec<Result<()>>> {
        if phase == Phase::DualWrites {
            return self.compare(keys).await;
        }
        let duties = &self.new_duties().await?;
        let found = self.db.get_all(keys).await?;
        let orphans =
            if phase == Phase::ParallelReads { self.orphans(&found).await? } else { Vec::new() };
        let judge = |found: FoundRecord| {
            let Some(found) = found else { return Ok(()) };
            match (phase, self.side_of(found.key())) {
                (Phase::OldOnly, Side::Old) => {
                    let pair = self.pair_of(found.key())?;
                    self.check_references(&self.wanted_copy(&pair, &found, duties)?)
                }
                (Phase::OldOnly, Side::New) => Err(problem(found.key(), "the new side is in use")),
                (_, Side::Old) => Err(problem(found.key(), "it has not moved")),
                (_, Side::New) if orphans.contains(found.key()) => Err(problem(
                    found.key(),
                    "other code has deleted its old entity: `backfill` deletes this copy too",
                )),
                (_, Side::New) => {
                    found.read_as::<M::New>().and_then(|_| self.check_references(&found))
                }
            }
        };
        Ok(found.into_iter().map(judge).collect())
    }

    async fn compare(&self, keys: &[Key<Record>]) -> Result<Vec<Result<()>>> {
        let mut pairs = Vec::new();
        let mut sides = Vec::new();
        let mut findings = Vec::new();
        for key in keys {
            match self.pair_of(key) {
                Ok(pair) => {
                    pairs.push(pair);
                    sides.push(self.side_of(key));
                }
                Err(error) => findings.push(Err(error)),
            }
        }
        let duties = &self.new_duties().await?;
        let read = async |tx: &Transaction| self.both_sides(tx, &pairs).await;
        let found = self.db.read_only_transaction(read).await?;
        // Each pair is compared from its old side, so that no problem counts twice.
        let judge =
            |((pair, side), found): ((&KeyPair<M>, Side), (FoundRecord, FoundRecord))| match (
                side, found,
            ) {
                (Side::New, (None, Some(_))) => Err(problem(&pair.new, "it has no old entity")),
                (Side::Old, (Some(old), new)) => {
                    let wanted = self.wanted_copy(pair, &old, duties)?;
                    let new = new.ok_or_else(|| problem(&pair.old, "it has no copy"))?;
                    if let Some(name) = self.disagreement(&wanted, &new)? {
                        return Err(problem(&pair.old, format!("its copy differs in {name:?}")));
                    }
                    self.check_references(&new)
                }
                _ => Ok(()),
            };
        findings.extend(pairs.iter().zip(sides).zip(found).map(judge));
        Ok(findings)
    }

    /// Each pair's old and new entity, which need not decode.
    pub(super) async fn both_sides(
        &self,
        tx: &Transaction,
        pairs: &[KeyPair<M>],
    ) -> Result<Vec<(FoundRecord, FoundRecord)>> {
        let keys = pairs.iter().flat_map(|pair| [pair.old.untyped(), pair.new.untyped()]);
        let found = tx.get_all(keys);
        let mut found = found.await?.into_iter();
        Ok(std::iter::from_fn(|| found.next().zip(found.next())).collect())
    }
}

pub(super) fn problem<T>(key: &Key<T>, what: impl Into<String>) -> Error {
    Error::new(ErrorKind::Conflict, what).with_key(&key.raw)
}
