//! Work on many entities, at a pace that leaves room for production traffic.
//!
//! Each call returns a [`Job`], which is set up, watched and run in the same way. The manual's
//! pages on [jobs](crate::manual::jobs) and on [expiry](crate::manual::expiry) have the whole picture.

mod audit;
mod bulk;
mod checkpoint;
mod context;
mod delete;
mod drop_index;
mod dump;
mod handover;
mod job;
mod lease;
mod list;
mod load;
mod markers;
mod migration;
mod namespace;
mod progress;
mod reindex;
mod run;
mod sample;
mod scan;
mod share;
mod sizer;
mod split;
mod summary;
mod sweep;
mod window;

pub use crate::model::save::audit::Flaw;
pub use audit::{Finding, Report};
pub use bulk::{BulkWrite, Change, Failure, Failures};
pub use job::{Job, Scan};
pub use list::{JobState, JobStatus};
pub use load::Load;
pub use migration::{
    ConversionError, Dangling, Mapping, Migration, MigrationQuery, MigrationStatus, Phase,
    UserStatus, Verification,
};
pub use progress::{Progress, ProgressStream};
pub use scan::Batch;
pub use share::Share;
pub use summary::Summary;
