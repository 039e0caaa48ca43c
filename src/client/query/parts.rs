//! What jobs need to know of a query, to run it in parts.

use std::time::Duration;

use super::Query;
use crate::client::Datastore;
use crate::error::Result;
use crate::model::Entity;

use crate::query::Row;
use crate::query::plan::{Select, Spec};
use crate::wire::hash;

const COUNT_TIMEOUT: Duration = Duration::from_secs(10);

impl<T: Entity, R: Row<Entity = T>> Query<T, R> {
    pub(crate) fn db(&self) -> &Datastore {
        &self.db
    }

    pub(crate) fn spec(&self) -> &Spec {
        &self.spec
    }

    /// The same query through another handle.
    pub(crate) fn on(&self, db: &Datastore) -> Self {
        let mut query = self.clone();
        query.db = db.clone();
        query
    }

    /// A digest of what it asks for, and where. It fails if the query cannot run.
    pub(crate) fn fingerprint(&self) -> Result<[u8; 32]> {
        let (_, plan) = self.runner(R::select())?;
        let limit = plan.limit.map(|limit| limit.to_string()).unwrap_or_default();
        Ok(hash::digest([&plan.fingerprint(self.db.partition()), limit.as_bytes()]))
    }

    /// About how many rows it has, if the service can soon say.
    pub(crate) async fn estimate(&self) -> Option<u64> {
        self.on(&self.db.with_timeout(COUNT_TIMEOUT)).including_expired().count().await.ok()
    }

    /// Whether its rows are those of its key ranges together, which need no further index.
    pub(crate) fn splits_by_key(&self) -> bool {
        let spec = &self.spec;
        !spec.kind.is_empty()
            && spec.orders.is_empty()
            && spec.distinct.is_empty()
            && spec.limit.is_none()
            && !matches!(R::select(), Select::Properties(_))
            && self.plan(R::select()).is_ok_and(|plan| plan.is_in_key_order)
    }
}
