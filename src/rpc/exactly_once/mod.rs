//! Finds out what became of a commit that got no clear answer.

pub(super) mod receipt;
mod revisions;
