//! Asks the service how it runs a query.

use std::time::Duration;

use bytes::Bytes;
use prost_types::value::Kind;

use super::Query;
use super::cursor::QueryCursor;
use super::forms::QueryForm;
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
    ///
    /// It fails with [`Rejected`](ErrorKind::Rejected) on a backend that gives none, and otherwise
    /// as [`page`](Self::page) does.
    pub async fn explain(&self) -> Result<Explanation> {
        let call = self.call("explain");
        call.end(self.explanation(pb::ExplainOptions { analyze: false }, &call).await)
    }

    /// The plan, and the figures of running the query to its end or its limit, which is billed.
    ///
    /// For a query that runs in parts, such as one on a sharded index, they are the sums over the
    /// parts, without the lookups that follow.
    ///
    /// It fails as [`explain`](Self::explain) does.
    pub async fn explain_analyze(&self) -> Result<Explanation> {
        let call = self.call("explain");
        call.end(self.explanation(pb::ExplainOptions { analyze: true }, &call).await)
    }

    async fn explanation(&self, options: pb::ExplainOptions, call: &Call) -> Result<Explanation> {
        self.in_ready_form(R::select(), call, |form| self.explain_form(form, options, call)).await
    }

    async fn explain_form(
        &self,
        QueryForm { runner, plan, .. }: QueryForm<'_>,
        options: pb::ExplainOptions,
        call: &Call,
    ) -> Result<Explanation> {
        let (shards, view) = match (&plan.shards, plan.parts.first()) {
            (Some(range), Some(part)) if options.analyze => runner.probe(range, part, call).await?,
            _ => (1, self.db.options.view.clone()),
        };
        let mut explanation = Explanation::default();
        let limit = plan.limit.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX);
        for query in plan.queries(shards) {
            let mut cursor = QueryCursor::new(query, Bytes::new());
            cursor.explain = Some(options);
            let mut left = if options.analyze { limit.max(1) } else { 1 };
            while left > 0 && !cursor.is_done {
                left = left.saturating_sub(cursor.fetch(&runner, left, &view, call).await?.len());
            }
            let Some(metrics) = cursor.metrics else {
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
