//! The derive macros of `typed-datastore`. Use them through that crate.
