//! Unique fields, apart from the writes, whose markers `rpc/markers.rs` plans.

mod get_by;
mod repair;

pub(super) use get_by::WantedValue;
