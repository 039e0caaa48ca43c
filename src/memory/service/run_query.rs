//! Queries and aggregations as RPCs: their snapshot, their bill, and their explanation.

use prost::Message;

use super::locks::{Reads, Unserved};
use super::transaction::ReadView;
use super::{EngineService, FULL_REPLY_BYTES, ServeMode};
use crate::memory::check;
use crate::memory::mask::Mask;
use crate::memory::observe::Usage;
use crate::memory::query::{
    Aggregations, BatchLimits, RowShape, Rows, ScanPlan, explain, read_batch, with_rows,
};
use crate::memory::status::{Code, Result, Status, require};
use crate::memory::store::Database;
use crate::memory::wire::{self, field};
use crate::pb::query_result_batch::MoreResultsType;
use crate::pb::{self, aggregation_query, run_aggregation_query_request, run_query_request};
use crate::query::index::needed_indexes;

const ENTRIES_PER_READ: u64 = 1_000;

impl EngineService {
    pub(super) fn run_query(
        &mut self,
        mut request: pb::RunQueryRequest,
        mode: ServeMode,
    ) -> Result<Vec<u8>, Unserved> {
        let database = check::database(request.project_id, request.database_id)?;
        let namespace = check::namespace(&mut request.partition_id, &database)?;
        let query = match request.query_type {
            Some(run_query_request::QueryType::Query(query)) => query,
            Some(_) => return Err(no_gql().into()),
            None => return Err(no_query().into()),
        };
        let mask = Mask::parse(request.property_mask)?;
        require!(
            mask.is_none() || query.projection.is_empty(),
            "A projection cannot have a property mask."
        );
        let plan = self.plan(query, &[], &database, namespace)?;
        let view = self.view(request.read_options, &database)?;
        let mut rest =
            pb::RunQueryResponse { transaction: view.begun.clone(), ..Default::default() };
        if let Some(metrics) = self.plan_only(request.explain_options, &plan) {
            rest.explain_metrics = Some(metrics);
            return Ok(rest.encode_to_vec());
        }

        let rate = self.reply_settings.empty_batch_rate;
        let empty = mode == ServeMode::Deferring || (rate > 0.0 && self.rng.f64() < rate);
        // An analysis covers the whole query, so it is not split into batches.
        let limits = match request.explain_options {
            Some(_) => BatchLimits { rows: usize::MAX, skips: usize::MAX, bytes: usize::MAX },
            None if empty => BatchLimits { rows: 0, skips: 0, bytes: 0 },
            None => BatchLimits {
                rows: self.reply_settings.batch_rows,
                skips: 1_000,
                bytes: FULL_REPLY_BYTES,
            },
        };
        let (batch, scanned) = self.scan(&plan, &view, &database, |rows| {
            read_batch(&plan, rows, mask.as_ref(), limits, view.time)
        })?;
        let usage = query_cost(&plan, (batch.returned + batch.skipped) as u64, scanned);
        self.cost += usage;
        rest.explain_metrics =
            request.explain_options.map(|_| explain(&plan, Some((batch.returned, usage))));
        Ok(wire::with_field(field::RESPONSE_BATCH, &batch.encoded, &rest))
    }

    pub(super) fn run_aggregation(
        &mut self,
        mut request: pb::RunAggregationQueryRequest,
    ) -> Result<Vec<u8>, Unserved> {
        let database = check::database(request.project_id, request.database_id)?;
        let namespace = check::namespace(&mut request.partition_id, &database)?;
        let outer = match request.query_type {
            Some(run_aggregation_query_request::QueryType::AggregationQuery(query)) => query,
            Some(_) => return Err(no_gql().into()),
            None => return Err(no_query().into()),
        };
        let aggregation_query::QueryType::NestedQuery(query) =
            outer.query_type.ok_or_else(no_query)?;
        let aggregations = Aggregations::parse(&outer.aggregations)?;
        let plan = self.plan(query, &aggregations.properties(), &database, namespace)?;
        require!(
            !matches!(plan.kind.as_deref(), Some("__namespace__" | "__kind__" | "__property__")),
            "Metadata cannot be aggregated."
        );
        let view = self.view(request.read_options, &database)?;
        let mut reply = pb::RunAggregationQueryResponse {
            transaction: view.begun.clone(),
            explain_metrics: self.plan_only(request.explain_options, &plan),
            ..Default::default()
        };
        if reply.explain_metrics.is_some() {
            return Ok(reply.encode_to_vec());
        }

        let (result, scanned) =
            self.scan(&plan, &view, &database, |rows| aggregations.run(&plan, rows))?;
        let reads = scanned.div_ceil(ENTRIES_PER_READ).max(1);
        let usage = Usage { reads, index_entries_scanned: scanned, ..Usage::default() };
        self.cost += usage;
        reply.explain_metrics = request.explain_options.map(|_| explain(&plan, Some((1, usage))));
        reply.batch = Some(pb::AggregationResultBatch {
            aggregation_results: vec![result],
            more_results: MoreResultsType::NoMoreResults.into(),
            read_time: Some(wire::timestamp(view.time)),
        });
        Ok(reply.encode_to_vec())
    }

    fn plan(
        &mut self,
        mut query: pb::Query,
        aggregated: &[&str],
        database: &Database,
        namespace: &str,
    ) -> Result<ScanPlan> {
        let plan = ScanPlan::new(&mut query, aggregated, database, namespace)?;
        if !plan.kind.as_deref().is_some_and(check::is_reserved) {
            self.indexes.check_query(needed_indexes(&query, aggregated))?;
        }
        Ok(plan)
    }

    /// The whole answer, if the request asks for the plan and no rows.
    fn plan_only(
        &mut self,
        options: Option<pb::ExplainOptions>,
        plan: &ScanPlan,
    ) -> Option<pb::ExplainMetrics> {
        options.filter(|options| !options.analyze)?;
        self.cost.reads += 1;
        Some(explain(plan, None))
    }

    /// Lets `read` take rows, and returns its result with the number of entries scanned.
    fn scan<T>(
        &mut self,
        plan: &ScanPlan,
        view: &ReadView,
        database: &Database,
        read: impl FnOnce(&mut Rows<'_>) -> T,
    ) -> Result<(T, u64), Unserved> {
        let store = self.stores.entry(database.clone()).or_default();
        let (result, scanned, ranges) = with_rows(plan, store, database, view.time, |rows| {
            let result = read(rows);
            let ranges = view.tracked_in.map(|_| rows.read_ranges());
            (result, rows.scanned, ranges.unwrap_or_default())
        });
        self.track_reads(view, database, Reads { ranges, ..Reads::default() })?;
        Ok((result, scanned))
    }
}

fn query_cost(plan: &ScanPlan, rows: u64, scanned: u64) -> Usage {
    let small = plan.shape != RowShape::Entities && plan.distinct.is_none();
    let for_entries = if plan.inequalities > 1 { scanned.div_ceil(ENTRIES_PER_READ) } else { 0 };
    Usage {
        reads: if small { 1 } else { rows.max(1) } + for_entries,
        small_operations: if small { rows } else { 0 },
        index_entries_scanned: scanned,
        ..Usage::default()
    }
}

fn no_gql() -> Status {
    Status::new(Code::Unimplemented, "The embedded engine does not run GQL.")
}

fn no_query() -> Status {
    Status::invalid("The request has no query.")
}
