//! The service's protobuf messages, read in place and written straight to bytes. No I/O happens
//! here, and nothing here knows of models.

pub(crate) mod hash;
pub(crate) mod key;
pub(crate) mod partition;
mod path;
pub(crate) mod protobuf;
pub(crate) mod raw;
pub(crate) mod time;
