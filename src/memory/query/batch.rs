//! One batch of a query's results.

use foldhash::HashSet;
use prost::Message;

use super::plan::{RowShape, ScanPlan};
use super::rows::{IndexRow, Rows};
use crate::memory::check::INDEX_VALUE;
use crate::memory::mask::Mask;
use crate::memory::wire::{self, field};
use crate::pb;
use crate::pb::entity_result::ResultType;
use crate::pb::query_result_batch::MoreResultsType;

#[derive(Clone, Copy)]
pub(in crate::memory) struct BatchLimits {
    pub rows: usize,
    pub skips: usize,
    pub bytes: usize,
}

pub(in crate::memory) struct ResultBatch {
    /// A `QueryResultBatch`.
    pub encoded: Vec<u8>,
    pub returned: usize,
    pub skipped: usize,
}

pub(in crate::memory) fn read_batch(
    plan: &ScanPlan,
    rows: &mut Rows<'_>,
    mask: Option<&Mask>,
    limits: BatchLimits,
    time: i64,
) -> ResultBatch {
    let mut batch = ResultBatch { encoded: Vec::new(), returned: 0, skipped: 0 };
    let mut last = None;
    let mut last_skipped = None;
    // An entity that is sorted on an array has several positions. As in the service, it is returned
    // once in a batch, and may be returned again in a later one.
    let mut seen = HashSet::default();
    let mut projected = Vec::new();
    let more = loop {
        let skipping = batch.skipped < plan.offset;
        if !skipping && batch.returned >= plan.limit {
            break MoreResultsType::MoreResultsAfterLimit;
        }
        let full =
            if skipping { batch.skipped >= limits.skips } else { batch.returned >= limits.rows };
        if full || batch.encoded.len() > limits.bytes {
            break MoreResultsType::NotFinished;
        }
        let Some(row) = rows.next() else {
            break if plan.has_end_cursor {
                MoreResultsType::MoreResultsAfterCursor
            } else {
                MoreResultsType::NoMoreResults
            };
        };
        last = Some(row.cursor_position);
        project(plan, &row, &mut projected);
        if rows.may_repeat && !seen.insert((std::ptr::from_ref(row.record), projected.clone())) {
            continue;
        }
        if skipping {
            batch.skipped += 1;
            last_skipped = last;
        } else {
            batch.returned += 1;
            put_row(plan, &row, &projected, mask, &mut batch.encoded);
        }
    };
    let rest = pb::QueryResultBatch {
        skipped_results: i32::try_from(batch.skipped).unwrap_or(i32::MAX),
        skipped_cursor: last_skipped
            .map(|cursor_position| plan.cursors.after(cursor_position))
            .unwrap_or_default(),
        entity_result_type: match plan.shape {
            RowShape::Entities => ResultType::Full.into(),
            RowShape::Keys => ResultType::KeyOnly.into(),
            RowShape::Projection(_) => ResultType::Projection.into(),
        },
        entity_results: Vec::new(),
        end_cursor: match last {
            Some(cursor_position) => plan.cursors.after(cursor_position),
            None if plan.start_cursor.is_empty() => plan.cursors.at_start(),
            None => plan.start_cursor.clone(),
        },
        more_results: more.into(),
        snapshot_version: time,
        read_time: Some(wire::timestamp(time)),
    };
    batch.encoded.extend_from_slice(&rest.encode_to_vec());
    batch
}

/// Replaces `entity` with the encoded entity of a projection's row.
fn project(plan: &ScanPlan, row: &IndexRow<'_>, entity: &mut Vec<u8>) {
    let RowShape::Projection(projected) = &plan.shape else { return };
    let columns = plan.split(row.position).filter(|(column, _)| projected.contains(&column.source));
    entity.clear();
    entity.extend_from_slice(row.record.key_only());
    // The key comes after them, and need not be split off.
    for (column, held) in columns.take(projected.len()) {
        let value_type = Some(held.value);
        let value = pb::Value { meaning: INDEX_VALUE, exclude_from_indexes: false, value_type };
        wire::put_plain_property(column.source.name(), &value, entity);
    }
}

fn put_row(
    plan: &ScanPlan,
    row: &IndexRow<'_>,
    projected: &[u8],
    mask: Option<&Mask>,
    out: &mut Vec<u8>,
) {
    let (entity, metadata) = match plan.shape {
        RowShape::Projection(_) => (projected.into(), pb::EntityResult::default()),
        RowShape::Keys => (row.record.key_only().into(), pb::EntityResult::default()),
        RowShape::Entities => (Mask::trim(mask, row.record), row.record.metadata()),
    };
    let rest = pb::EntityResult { cursor: plan.cursors.after(row.cursor_position), ..metadata };
    wire::put_with_field(field::BATCH_RESULTS, field::RESULT_ENTITY, &entity, &rest, out);
}
