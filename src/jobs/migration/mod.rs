//! Moves a live kind to another kind or key scheme.
//!
//! Three rules hold in every phase, and all reads rest on them:
//! - An old entity that exists is the truth. Only a move, which deletes it, hands over to the new one.
//! - From dual writes on, a new entity that exists is up to date, unless it is a copy of nothing.
//! - Every write's transaction reads the phase, so none commits under a phase that has ended.

mod backfill;
mod copies;
mod dangling;
mod fold;
mod found;
mod group_commit;
mod handle;
mod indexes;
mod key_queue;
mod loading;
mod mapping;
mod open;
mod phases;
mod query;
mod query_jobs;
mod route;
mod run;
mod stage;
mod stale;
mod state;
mod users;
mod verify;
mod writes;

pub use dangling::Dangling;
pub use handle::Migration;
pub(super) use loading::{DumpedPhases, is_loaded_phase};
pub use mapping::{ConversionError, Mapping};
pub use query::MigrationQuery;
pub use state::{MigrationStatus, Phase};
pub use users::UserStatus;
pub use verify::Verification;
