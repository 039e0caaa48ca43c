//! A query's plan and statistics, in the service's format.

use std::collections::BTreeSet;

use prost_types::value::Kind;
use prost_types::{Struct, Value};

use super::plan::ScanPlan;
use crate::memory::observe::Usage;
use crate::memory::store::{Column, ColumnSource};
use crate::pb;

/// `run` is the number of results and the bill, if the query was run.
pub(in crate::memory) fn explain(
    plan: &ScanPlan,
    run: Option<(usize, Usage)>,
) -> pb::ExplainMetrics {
    let indexes = plan.branches.iter().map(|branch| {
        let equal =
            branch.iter().filter(|it| it.is_equality()).map(|it| it.source.clone().ascending());
        let fixed: BTreeSet<_> = equal
            .filter(|it| plan.columns.iter().all(|column| column.source != it.source))
            .collect();
        let columns: Vec<_> = fixed.iter().chain(&plan.columns).map(describe).collect();
        format!("({})", columns.join(", "))
    });
    let indexes_used = indexes.collect::<BTreeSet<_>>().into_iter().map(|properties| {
        texts([("query_scope", "Collection group".to_owned()), ("properties", properties)])
    });
    let execution_stats = run.map(|(results, usage)| pb::ExecutionStats {
        results_returned: i64::try_from(results).unwrap_or(i64::MAX),
        execution_duration: Some(prost_types::Duration::default()),
        read_operations: usage.reads.cast_signed(),
        debug_stats: Some(texts([(
            "index_entries_scanned",
            usage.index_entries_scanned.to_string(),
        )])),
    });
    pb::ExplainMetrics {
        plan_summary: Some(pb::PlanSummary { indexes_used: indexes_used.collect() }),
        execution_stats,
    }
}

fn describe(column: &Column) -> String {
    let name = if column.source == ColumnSource::Key { "__name__" } else { column.source.name() };
    format!("{name} {}", if column.descending { "DESC" } else { "ASC" })
}

fn texts<const N: usize>(fields: [(&str, String); N]) -> Struct {
    let field =
        |(name, text): (&str, _)| (name.to_owned(), Value { kind: Some(Kind::StringValue(text)) });
    Struct { fields: fields.into_iter().map(field).collect() }
}
