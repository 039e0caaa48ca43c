//! Single RPCs: their messages, their retries, and what their failures mean.

pub(crate) mod call;
pub(crate) mod commit;
mod exactly_once;
pub(crate) mod failure;
pub(crate) mod mutation;
pub(crate) mod reply;
pub(crate) mod retry;
pub(crate) mod service;
pub(crate) mod session;
