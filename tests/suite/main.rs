//! The one suite. It runs on the embedded engine, or on the emulator at `DATASTORE_EMULATOR_HOST`,
//! where each test has a project of its own. It can also be lent an empty database on Google
//! Cloud; see `support/hosted.rs`. Tests that need the engine's controls always use the engine.

#[path = "../support/mod.rs"]
mod support;

mod aggregations;
mod attributes;
mod calls;
mod catalog;
mod codec;
mod conversions;
mod cost;
mod differential;
mod dumps;
mod engine;
mod existing_data;
mod field_types;
mod hedging;
mod hosted;
mod index_files;
mod indexes;
#[path = "../interop/mod.rs"]
mod interop;
mod jobs;
mod key_strings;
mod keys;
mod layouts;
mod manual;
mod meaning;
mod metrics;
mod migration;
mod page_tokens;
mod paging;
mod paging_back;
mod promises;
mod queries;
mod releases;
mod scale;
mod sharded;
mod stores;
mod traces;
mod transport;
mod unique;
mod validator;
