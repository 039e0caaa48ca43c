//! Single RPCs: their messages, their retries, and what their failures mean.

pub(crate) mod commit;
pub(crate) mod failure;
pub(crate) mod messages;
pub(crate) mod mutation;
mod receipt;
pub(crate) mod retry;
mod revisions;
pub(crate) mod service;
pub(crate) mod session;
pub(crate) mod tasks;
