//! A kind's indexes and their states. No I/O happens here.
//!
//! Indexes belong to the kind, and not to any one model of it. `entry` is what is stored, and
//! `declared` what a model would have there. From the two, `duties` tells a writer what it must keep,
//! and `forms` tells a query what it may use. Jobs move entries on through `life_cycle`.

mod declared;
mod duties;
pub(crate) mod entry;
pub(crate) mod forms;
mod life_cycle;
mod status;
mod succession;
mod unique;
pub(crate) mod view;

pub use status::{IndexForm, IndexState, IndexStatus, NextStep};
