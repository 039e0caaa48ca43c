//! Where a write goes in each phase.

use super::found::Found;
use super::state::MigrationState;
use super::{Mapping, Migration, Phase};
use crate::client::internal::Condition;
use crate::client::{Datastore, Transaction};
use crate::error::Result;
use crate::model::{Entity, Key, Stored, Version};

/// Where the write of one entity goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Route {
    Old,
    /// To the old key, and to a copy under the new one.
    Both,
    /// To the new key, and the old entity is deleted.
    Move,
    New,
}

/// Where a write reads what it depends on.
#[derive(Clone, Copy)]
pub(super) enum Source<'a> {
    /// The transaction that it commits in, which guards what was read.
    Transaction(&'a Transaction),
    /// The latest state, so that its commit must check the versions.
    Latest(&'a Datastore),
    /// The same, as it was read for a run of writes and as the earlier ones leave it.
    Run(&'a Found),
}

impl Source<'_> {
    pub async fn get<T: Entity>(self, key: &Key<T>) -> Result<Option<Stored<T>>> {
        match self {
            Self::Transaction(tx) => tx.get(key).await,
            Self::Latest(db) => db.get(key).await,
            Self::Run(found) => found.get(key),
        }
    }

    pub async fn get_all<T: Entity>(self, keys: Vec<Key<T>>) -> Result<Vec<Option<Stored<T>>>> {
        match self {
            Self::Transaction(tx) => tx.get_all(keys).await,
            Self::Latest(db) => db.get_all(keys).await,
            Self::Run(found) => keys.iter().map(|key| found.get(key)).collect(),
        }
    }

    /// The condition under which an entity is still as it was `found`.
    pub fn unchanged<T>(self, found: Option<&Stored<T>>) -> Condition {
        match self {
            Self::Transaction(_) => Condition::None,
            Self::Latest(_) | Self::Run(_) => found.map_or(Condition::Absent, still_at_version),
        }
    }
}

/// What an earlier write of the run leaves has no version yet, and that write has the condition.
pub(super) fn still_at_version<T>(found: &Stored<T>) -> Condition {
    let version = found.version();
    if version == Version::default() { Condition::None } else { Condition::At(version) }
}

impl<M: Mapping> Migration<M> {
    pub(super) async fn route(
        &self,
        source: Source<'_>,
        state: &MigrationState,
        key: &Key<M::New>,
    ) -> Result<Route> {
        Ok(self.routes(source, state, std::slice::from_ref(key)).await?.pop().unwrap_or(Route::New))
    }

    pub(super) async fn routes(
        &self,
        source: Source<'_>,
        state: &MigrationState,
        keys: &[Key<M::New>],
    ) -> Result<Vec<Route>> {
        if state.is_finished() {
            return Ok(vec![Route::New; keys.len()]);
        }
        let pairs = keys.iter().map(|key| self.pair_of_new(key)).collect::<Result<Vec<_>>>()?;
        let route = |is_member| match state.phase {
            Phase::ParallelReads if is_member && state.moved => Route::Move,
            // All copies stay up to date, since queries may use them.
            Phase::ParallelReads => Route::Both,
            _ if is_member => Route::Both,
            _ => Route::Old,
        };
        let routes = pairs.iter().map(|pair| self.is_in_cohort(state, pair).map(route));
        let mut routes = routes.collect::<Result<Vec<_>>>()?;
        if state.groups {
            let (others, their_routes): (Vec<_>, Vec<_>) =
                pairs.iter().zip(&mut routes).filter(|(_, route)| **route != Route::Move).unzip();
            let statuses = self.have_status(source, &others).await?;
            for (route, has_status) in their_routes.into_iter().zip(statuses) {
                if has_status {
                    *route = Route::Move;
                }
            }
        }
        Ok(routes)
    }

    /// The route on which the transaction's commit then depends.
    pub(super) async fn route_in(&self, tx: &Transaction, key: &Key<M::New>) -> Result<Route> {
        if self.is_finished() {
            return tx.require_partition_of(&self.db, "this migration").map(|()| Route::New);
        }
        self.route(Source::Transaction(tx), &self.state_in(tx).await?, key).await
    }
}
