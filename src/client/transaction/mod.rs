//! Transactions, and writes that are committed together.

mod buffer;
mod commit;
mod edits;
mod get_by;
mod reads;
mod refusal;
mod run;
mod scope;
mod screening;
mod staged;
mod transforms;
mod unlocked;
mod watchdog;
mod writes;

pub use reads::Transaction;
pub(crate) use screening::Turn;
pub(crate) use staged::Staged;

pub use writes::{Committed, Writes};
