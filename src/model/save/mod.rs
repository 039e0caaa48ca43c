//! Turns a value into the properties that a write sends, keeping what the model does not declare.

pub(crate) mod audit;
mod computed;
pub(crate) mod draft;
mod json;
mod matching;
mod merge;
mod origins;
mod precedent;
mod spelling;
mod stored_fields;
mod tree;
pub(crate) mod undecodable;
