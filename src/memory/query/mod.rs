//! Runs queries.
//!
//! Each OR branch is a span of one index, whose entries are the branch's equality values followed
//! by a position in the order that all branches share. So the rows are a merge of those spans,
//! and a cursor is a position.

mod aggregate;
mod batch;
mod cursor;
mod explain;
mod filter;
mod metadata;
mod plan;
mod rows;
mod scan;

pub(super) use aggregate::Aggregations;
pub(super) use batch::{BatchLimits, read_batch};
pub(super) use explain::explain;
pub(super) use plan::{RowShape, ScanPlan};
pub(super) use rows::{Rows, with_rows};
pub(super) use scan::ReadRange;

/// The bound at or before every entry. It is not empty, as that is slow to compare.
fn first() -> Vec<u8> {
    vec![0]
}

/// The bound just past every entry that starts with `prefix`. No column starts with this byte.
fn after(prefix: &[u8]) -> Vec<u8> {
    [prefix, &[u8::MAX]].concat()
}
