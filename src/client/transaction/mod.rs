//! Transactions, and writes that are committed together.

mod buffer;
mod commit;
mod reads;
mod run;
mod unlocked;
mod watchdog;
mod writes;

pub use reads::Transaction;

pub use writes::{Committed, Writes};
