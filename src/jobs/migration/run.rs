//! All of the operator's steps as one job, for one namespace or for all.

use std::future::ready;

use super::{Mapping, Migration, Phase};
use crate::client::Datastore;
use crate::error::{Error, ErrorKind, Result};
use crate::jobs::context::JobContext;
use crate::jobs::summary::RowOutcome;
use crate::jobs::{Job, Scan, Summary};

/// About how many entities a namespace's steps write, even if it has no data.
const WRITES_FOR_STEPS: usize = 500;

impl<M: Mapping> Migration<M> {
    /// A job that takes every step up to `phase`: for each phase [`enter`](Self::enter),
    /// [`grow_to`](Self::grow_to) 100% with this `peak`, [`backfill`](Self::backfill) and
    /// [`verify`](Self::verify). It goes on from wherever the migration stands, and never back.
    ///
    /// With [`all_namespaces`](Job::all_namespaces) it first raises the
    /// [initial phase](Datastore::set_initial_phase) to `phase`, so that no new tenant is left
    /// behind. Its summary and its progress count namespaces. One that fails does not stop the
    /// others, but the job then ends with an error that names it.
    pub fn run_to(&self, phase: Phase, peak: u32) -> Job<Scan<'static>> {
        let this = self.clone();
        Job::new(&self.db, move |context| async move {
            this.run_everywhere(context.writable()?, phase, peak).await
        })
    }

    async fn run_everywhere(
        &self,
        context: &JobContext,
        phase: Phase,
        peak: u32,
    ) -> Result<Summary> {
        let name = &self.name;
        if context.all_namespaces
            && context.with_retries(|| self.db.initial_phase::<M>(name)).await? < phase
        {
            context.with_retries(|| self.db.set_initial_phase::<M>(name, phase)).await?;
        }
        let if_mine = |db: Datastore| {
            let is_mine = !context.share.of(db.namespace_name(), 1).is_empty();
            ready(Ok(Vec::from_iter(is_mine.then_some(db))))
        };
        let run = |db: Datastore| async move {
            let outcome = self.run_in(context, &db, phase, peak).await.unwrap_or_else(|error| {
                let place = format!("in the namespace {:?}", db.namespace_name());
                RowOutcome::Failed(error.context(place))
            });
            context.tracker.advance(1);
            Ok::<_, Error>(Summary::of([outcome]))
        };
        let summary = context.run_parts(if_mine, run).await?;
        let Some(first) = summary.errors.first().cloned() else { return Ok(summary) };
        let Summary { failed, rows, .. } = summary;
        let counts = format!("{failed} of {rows} namespaces did not reach {phase:?}; first");
        Err(first.context(counts).with_detail(summary))
    }

    async fn run_in(
        &self,
        context: &JobContext,
        db: &Datastore,
        target: Phase,
        peak: u32,
    ) -> Result<RowOutcome> {
        context.admit(1).await;
        let open = || Self::open(db, self.name.clone(), self.mapping.clone());
        let tenant = context.with_retries(open).await?;
        let state = tenant.last_seen_state();
        let has_work = matches!(state.phase, Phase::DualWrites | Phase::ParallelReads);
        if state.phase > target || (state.phase == target && (state.verified || !has_work)) {
            return Ok(RowOutcome::Unchanged);
        }
        context.admit(WRITES_FOR_STEPS).await;
        if state.rolled_back {
            paced(tenant.backfill(), context).await?;
        }
        for phase in [Phase::DualWrites, Phase::ParallelReads, Phase::NewOnly] {
            if (state.phase..=target).contains(&phase) {
                tenant.complete(context, phase, peak).await?;
            }
        }
        Ok(RowOutcome::Changed)
    }

    async fn complete(&self, context: &JobContext, phase: Phase, peak: u32) -> Result<()> {
        context.with_retries(|| self.enter(phase)).await?;
        if phase == Phase::NewOnly {
            return Ok(());
        }
        context.with_retries(|| self.grow_to(100, peak)).await?;
        paced(self.backfill(), context).await?;
        let verification = paced(self.verify(), context).await?;
        let Some(first) = verification.errors.first().cloned() else { return Ok(()) };
        let count =
            format!("`verify` under {phase:?} found {} problems; first", verification.problems);
        Err(first.with_kind(ErrorKind::Conflict).context(count))
    }
}

/// Gives a step the ramp and the sizes of the job that it is part of.
fn paced<O>(mut step: Job<Scan<'static, O>>, whole: &JobContext) -> Job<Scan<'static, O>> {
    step.context.ramp.clone_from(&whole.ramp);
    step.batch_size(whole.batch_size).parallel(whole.parallel)
}
