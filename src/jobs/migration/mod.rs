//! Moves a live kind to another kind or key scheme.
//!
//! Three rules hold in every phase, and all reads rest on them:
//! - An old entity that exists is the truth. Only a move, which deletes it, hands over to the new one.
//! - From dual writes on, a new entity that exists is up to date.
//! - Every write reads the phase in its own transaction, so none commits under a phase that has ended.

mod backfill;
mod handle;
mod mapping;
mod phases;
mod query;
mod state;
mod users;
mod verify;
mod writes;

pub use handle::Migration;
pub use mapping::{ConversionError, Mapping};
pub use query::MigrationQuery;
pub use state::{MigrationStatus, Phase};
pub use users::UserStatus;
pub use verify::Verification;
