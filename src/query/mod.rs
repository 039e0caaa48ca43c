//! Typed fields, filters, plans, page tokens and needed indexes. No I/O happens here.

pub(crate) mod index;
pub(crate) mod order;
