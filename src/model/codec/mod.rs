//! Reads a model's fields straight from protobuf bytes, and writes them straight back.

pub(crate) mod aliases;
pub(crate) mod dotted;
pub(crate) mod json;
pub(crate) mod read;
pub(crate) mod write;
