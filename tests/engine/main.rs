//! The embedded engine, spoken to in raw protobuf.
#![cfg(feature = "memory")]

mod faults;
mod indexes;
mod queries;
mod support;
mod transactions;
mod writes;
