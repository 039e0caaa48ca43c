//! Tells what a commit would make of staged writes, without sending it.

use foldhash::HashSet;
use futures::future::join;
use tokio::time::Instant;

use super::Staged;
use crate::client::Datastore;
use crate::error::Result;
use crate::rpc::call::Call;
use crate::rpc::leases::Leases;
use crate::rpc::markers::NewValues;
use crate::rpc::mutation::{Condition, Mutation};
use crate::rpc::request::LookupMask;
use crate::rpc::retry::after;
use crate::rpc::session::View;
use crate::wire::key::RawKey;

/// When a write that is not refused can be committed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Turn {
    Now,
    /// An earlier write needs one of its markers, and must end first.
    Later,
}

impl Staged {
    /// The marker of each unique value that they store, after its kind. It fails if they cannot keep
    /// an index.
    pub async fn markers(&self, db: &Datastore) -> Result<Vec<(&str, RawKey)>> {
        let leases = db.leases_for(&[self], after(db.options.timeout)).await;
        let mut markers = Vec::new();
        if leases.ask_nothing() {
            return Ok(markers);
        }
        for (Mutation { key, .. }, sent) in self.0.iter().zip(self.as_sent(db, &leases)?) {
            let Some(entity) = &sent.properties else { continue };
            let held =
                leases.uniques(&sent).iter().flat_map(|it| it.held_by(key, db.partition(), entity));
            markers.extend(held.map(|marker| (key.last().kind, marker)));
        }
        Ok(markers)
    }

    fn as_sent(&self, db: &Datastore, leases: &Leases<'_>) -> Result<Vec<Mutation>> {
        let mut mutations = self.0.clone();
        mutations.iter_mut().try_for_each(|it| leases.apply(db.partition(), it))?;
        Ok(mutations)
    }
}

impl Datastore {
    /// Judges each of the writes on its own, with lookups that they all share and that take no locks.
    pub(crate) async fn screen(&self, writes: &[&Staged]) -> Result<Vec<Result<Turn>>> {
        let call = self.call("screen", "");
        let leases = self.leases_for(writes, call.deadline).await;
        let sent = Vec::from_iter(writes.iter().map(|write| write.as_sent(self, &leases)));
        let each = sent.iter().map(|it| (&*self.options, it.as_deref().unwrap_or_default()));
        let context = call.context();
        let service = &self.shared.service;
        let plans = service.plan_markers(
            each.collect(),
            &leases,
            NewValues::MaybeTaken,
            &View::Latest,
            &context,
        );
        let (unmet, plans) = join(self.unmet_among(writes, &call), plans).await;
        let unmet = call.end(unmet)?;

        let mut touched = HashSet::default();
        let judge = |(sent, plan): (Result<Vec<Mutation>>, Result<Vec<Mutation>>)| {
            let sent = sent?;
            if let Some(unmet) = sent.iter().find(|it| unmet.contains(&it.key)) {
                return Err(unmet.condition.unmet().with_key(&unmet.key));
            }
            let keys = Vec::from_iter(sent.iter().chain(&plan?).map(|it| it.key.local()));
            if keys.iter().any(|key| touched.contains(key)) {
                return Ok(Turn::Later);
            }
            touched.extend(keys);
            Ok(Turn::Now)
        };
        Ok(sent.into_iter().zip(plans).map(judge).collect())
    }

    /// The keys of the mutations whose conditions do not hold.
    async fn unmet_among(&self, writes: &[&Staged], call: &Call) -> Result<HashSet<RawKey>> {
        let mutations = writes.iter().flat_map(|write| &write.0);
        let checked = Vec::from_iter(mutations.filter(|it| it.condition != Condition::None));
        let context = call.context();
        let keys = checked.iter().map(|it| (self.partition().as_ref(), &it.key, &context.meters));
        let service = &self.shared.service;
        let found = service.lookup_latest(keys.collect(), LookupMask::KeysOnly, &context).await?;
        let versions = found.into_iter().map(|found| found.map(|it| it.revision().version));
        let unmet = checked.iter().zip(versions).filter(|(it, now)| !it.condition.holds_for(*now));
        Ok(unmet.map(|(it, _)| it.key.clone()).collect())
    }

    async fn leases_for(&self, writes: &[&Staged], deadline: Instant) -> Leases<'_> {
        let mutations = writes.iter().flat_map(|write| &write.0);
        let placed = mutations.map(|it| it.placed(self.partition())).collect();
        Leases::acquire(self.shared.service.lease_source(), placed, deadline).await
    }
}
