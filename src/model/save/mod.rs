//! Turns a value into the properties that a write sends, keeping what the model does not declare.

pub(crate) mod audit;
pub(crate) mod draft;
mod list_origins;
mod merge;
mod stored_fields;
