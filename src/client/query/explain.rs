//! Asks the service how it runs a query.

use std::time::Duration;

use bytes::Bytes;
use prost_types::value::Kind;

use super::Query;
use super::cursor::Source;
use crate::error::{Error, ErrorKind, Result};
use crate::model::Entity;
use crate::pb;
use crate::query::Row;
use crate::rpc::call::Call;

/// How the service runs a query. The figures are zero unless it was [analysed](Query::explain_analyze).
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Explanation {
    /// The properties of each index that it reads, in the service's words.
    pub indexes_used: Vec<String>,
    /// The rows returned.
    pub rows: u64,
    /// The reads billed.
    pub reads: u64,
    /// The index entries scanned.
    pub index_entries_scanned: u64,
    /// The time that the service took.
    pub duration: Duration,
}

impl<T: Entity, R: Row<Entity = T>> Query<T, R> {
    /// The service's plan, without running the query. Google's emulators cannot give one.
    pub async fn explain(&self) -> Result<Explanation> {
        let call = self.db.call("explain", &self.spec.kind);
        call.end(self.explained(false, &call).await)
    }

    /// The plan, and the figures of running the query to its end or its limit, which is billed.
    ///
    /// For a query that runs in parts, such as one on a sharded index, they are the sums over the
    /// parts, without the lookups that follow.
    pub async fn explain_analyze(&self) -> Result<Explanation> {
        let call = self.db.call("explain", &self.spec.kind);
        call.end(self.explained(true, &call).await)
    }

    async fn explained(&self, analyze: bool, call: &Call) -> Result<Explanation> {
        let (runner, plan) = self.runner(R::select())?;
        let (shards, view) = match (&plan.shards, plan.parts.first()) {
            (Some(range), Some(part)) if analyze => runner.probe(range, part, call).await?,
            _ => (1, self.db.scope.view.clone()),
        };
        let mut explanation = Explanation::default();
        for query in plan.queries(shards) {
            let mut source = Source::new(query, Bytes::new());
            source.explain = Some((pb::ExplainOptions { analyze }, Vec::new()));
            let mut left = if analyze {
                plan.limit.and_then(|it| it.try_into().ok()).unwrap_or(usize::MAX)
            } else {
                1
            }
            .max(1);
            while left > 0 && !source.is_done {
                left = left.saturating_sub(source.fetch(&runner, left, &view, call).await?.len());
            }
            let Some(metrics) = source.explain.and_then(|(_, mut gathered)| gathered.pop()) else {
                return Err(Error::new(
                    ErrorKind::Rejected,
                    "this backend does not explain queries",
                ));
            };
            explanation.add(metrics);
        }
        Ok(explanation)
    }
}

impl Explanation {
    fn add(&mut self, metrics: pb::ExplainMetrics) {
        let text = |fields: &prost_types::Struct, name: &str| match fields
            .fields
            .get(name)?
            .kind
            .as_ref()?
        {
            Kind::StringValue(text) => Some(text.clone()),
            Kind::NumberValue(number) => Some(number.to_string()),
            _ => None,
        };
        for index in metrics.plan_summary.iter().flat_map(|plan| &plan.indexes_used) {
            let properties = text(index, "properties").filter(|it| !self.indexes_used.contains(it));
            self.indexes_used.extend(properties);
        }
        let Some(stats) = metrics.execution_stats else { return };
        let scanned =
            stats.debug_stats.and_then(|it| text(&it, "index_entries_scanned")?.parse().ok());
        let duration = stats.execution_duration.and_then(|it| it.try_into().ok());
        self.rows = self.rows.saturating_add_signed(stats.results_returned);
        self.reads = self.reads.saturating_add_signed(stats.read_operations);
        self.index_entries_scanned =
            self.index_entries_scanned.saturating_add(scanned.unwrap_or(0));
        self.duration = self.duration.saturating_add(duration.unwrap_or_default());
    }
}
