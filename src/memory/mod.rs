//! The embedded engine: Datastore in this process, for tests and first steps.
//!
//! It speaks the service's protocol and keeps its limits and rules, so the client that runs on it
//! is the one that runs in production. An [`Engine`] also has what no emulator offers: a clock,
//! [faults](Fault), a [bill](Usage), and the `index.yaml` that its queries need.

mod capacity;
mod catalog_traffic;
mod check;
mod engine;
mod fault;
mod index_file;
mod mask;
mod network;
mod number;
mod observe;
mod query;
mod service;
mod status;
mod store;
mod wire;

pub(crate) use catalog_traffic::CatalogTransport;
pub use engine::Engine;
pub use fault::Fault;
pub use observe::{Call, Usage};
pub use service::Concurrency;

pub use crate::status::{Code, Status};
pub use crate::transport::Rpc;
