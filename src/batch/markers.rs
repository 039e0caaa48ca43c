//! Gives a batch the markers of its unique values, and keeps apart the writes that cannot share them.

use std::sync::Arc;

use foldhash::HashSet;

use super::in_flight::Served;
use super::queue::BatchItem;
use super::rpc_batch::RpcBatch;
use super::waiting::timed_out;
use super::writes::PendingWrite;
use crate::model::description::Model;
use crate::model::upkeep::Duties;
use crate::rpc::call::HandleOptions;
use crate::rpc::leases::Leases;
use crate::rpc::locks::key_hash;
use crate::rpc::markers::NewValues;
use crate::rpc::mutation::{Condition, Mutation};
use crate::rpc::service::Service;
use crate::rpc::session::View;
use crate::wire::key::RawKey;
use crate::wire::partition::Partition;

type Writes = RpcBatch<PendingWrite>;

/// What a commit holds besides its callers' own mutations, each with its caller's options.
pub(super) type Markers = Vec<(Arc<HandleOptions>, Mutation)>;

pub(super) enum Planned {
    /// What is left of the batch can go with these.
    Markers(Markers),
    /// These writes have been taken out of the batch, and must end before the rest is planned.
    First(Writes),
}

/// For just before an attempt. A write whose value is taken fails, and leaves the batch.
pub(super) async fn plan_markers(
    service: &Service,
    batch: &mut Writes,
    leases: &Leases<'_>,
    new_values: NewValues,
    served: &mut Served,
) -> Planned {
    let alike: Vec<_> = batch.runs().map(|run| count_alike(run, leases)).collect();
    if alike.iter().sum::<usize>() < batch.items.len() {
        return take_first(batch, alike);
    }
    let writes = batch.runs().filter_map(<[_]>::last);
    let writes = writes.map(|it| (&*it.reply.call().options, &it.mutations[..])).collect();
    let context = batch.context();
    let plans = Box::pin(service.plan_markers(writes, leases, new_values, &View::Latest, &context));
    let plans = batch.waiting_for(plans, |write| write.fail(timed_out())).await;

    let mut markers = Markers::new();
    let mut touched = HashSet::default();
    let mut can_go = Vec::new();
    for (run, plan) in batch.runs().zip(plans) {
        let Some(last) = run.last() else { continue };
        let planned = plan.unwrap_or_else(|error| {
            if !error.is_transient() {
                *served = Served::Answered;
            }
            run.iter().for_each(|write| write.fail(error.clone()));
            Vec::new()
        });
        // One commit cannot check two conditions on one entity.
        let hashes =
            last.mutations.iter().chain(&planned).map(|it| key_hash(last.partition(), &it.key));
        if run.iter().all(|write| write.reply.is_sent()) {
            can_go.push(run.len());
        } else if hashes.clone().any(|hash| touched.contains(&hash)) {
            can_go.push(0);
        } else {
            can_go.push(run.len());
            touched.extend(hashes);
            let options = &last.reply.call().options;
            markers.extend(planned.into_iter().map(|marker| (options.clone(), marker)));
        }
    }
    if can_go.contains(&0) {
        return take_first(batch, can_go);
    }
    batch.drop_answered();
    Planned::Markers(markers)
}

/// How many of a run's first writes leave the same unique values. Only the last of those that go
/// together is sent, and the others must not succeed with a value that is taken.
fn count_alike(run: &[PendingWrite], leases: &Leases<'_>) -> usize {
    let mutations = || run.iter().flat_map(|write| &write.mutations);
    let uniques = mutations().map(|it| leases.uniques(it)).find(|uniques| !uniques.is_empty());
    let (Some(uniques), [first, _, ..]) = (uniques, run) else { return run.len() };
    let values = |mutation: &Mutation| {
        let entity = mutation.properties.as_deref();
        Vec::from_iter(
            uniques.iter().map(|it| it.held_by(&mutation.key, first.partition(), entity?)),
        )
    };
    let wanted = mutations().next().map(values);
    mutations().take_while(|mutation| Some(values(mutation)) == wanted).count()
}

/// Takes out so many of the first writes of each run.
fn take_first(batch: &mut Writes, counts: Vec<usize>) -> Planned {
    let each =
        batch.runs().zip(counts).flat_map(|(run, count)| (0..run.len()).map(move |at| at < count));
    let mut is_first = Vec::from_iter(each).into_iter();
    let mut first = batch.extract(|_| is_first.next() == Some(true));
    first.drop_answered();
    Planned::First(first)
}

/// Tells which of the edits of one entity give it a new unique value.
pub(super) struct ValueWatch<'a> {
    run: &'a Writes,
    key: &'a RawKey,
    model: &'static Model,
    stored: Option<&'a [u8]>,
    /// They are asked for only once edits are about to share a write.
    duties: Option<Arc<Duties>>,
}

impl<'a> ValueWatch<'a> {
    pub fn new(
        run: &'a Writes,
        key: &'a RawKey,
        model: &'static Model,
        stored: Option<&'a [u8]>,
    ) -> Self {
        Self { run, key, model, stored, duties: None }
    }

    /// Whether `entity` may have a value that the stored one does not.
    pub async fn gains_value(&mut self, partition: &Partition, entity: &[u8]) -> bool {
        let Self { run, key, model, .. } = *self;
        if self.duties.is_none()
            && let Some(source) = run.queue.service.lease_source()
        {
            let write = Mutation::delete(key, Condition::None);
            // If the catalog cannot be read, the write will say so.
            let lease = source.acquire((partition, &write), model, run.deadline).await;
            self.duties = Some(lease.map(|lease| lease.duties).unwrap_or_default());
        }
        self.duties.iter().flat_map(|duties| &duties.uniques).any(|unique| {
            let old = self.stored.and_then(|it| unique.held_by(key, partition, it));
            let new = unique.held_by(key, partition, entity);
            (new.is_some() && new != old) || !unique.names_agree(entity)
        })
    }
}
