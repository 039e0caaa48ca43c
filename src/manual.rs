//! Has `cargo test` compile and run the code in the manual.

macro_rules! pages {
    ($($module:ident: $path:literal,)*) => {$(
        #[doc = include_str!($path)]
        mod $module {}
    )*};
}

pages! {
    readme: "../README.md",
    calls: "../docs/calls.md",
    changing_a_model: "../docs/changing-a-model.md",
    connecting: "../docs/connecting.md",
    counters: "../docs/counters.md",
    google_cloud: "../docs/google-cloud.md",
    hot_spots: "../docs/hot-spots.md",
    guarantees: "../docs/guarantees.md",
    indexes: "../docs/indexes.md",
    cost: "../docs/cost.md",
    queries: "../docs/queries.md",
    sharded_indexes: "../docs/sharded-indexes.md",
    other_clients: "../docs/other-clients.md",
    expiry: "../docs/expiry.md",
    unique_fields: "../docs/unique-fields.md",
    jobs: "../docs/jobs.md",
    telemetry: "../docs/telemetry.md",
    testing: "../docs/testing.md",
}

/// Queries that are rejected as the code is built, which is later than `tests/compile_fail` looks.
macro_rules! rejected_queries {
    ($($module:ident: $query:literal,)*) => {$(
        /// ```compile_fail,E0080
        /// use typed_datastore::{Entity, Property};
        /// #[derive(Property)] enum Level { Low, High }
        /// #[derive(Property)] enum Status { Open, Closed { reason: String } }
        /// #[derive(Entity)]
        /// struct Task {
        ///     #[datastore(index)] level: Level,
        ///     #[datastore(index)] status: Status,
        ///     #[datastore(index)] tags: Vec<String>,
        /// }
        /// let f = Task::fields();
        #[doc = concat!("let _ = ", $query, ";")]
        /// ```
        mod $module {}
    )*};
}

rejected_queries! {
    order_by_name: "f.level().desc()",
    whole_enum: "f.status().eq(Status::Open)",
    whole_list: "f.tags().asc()",
    distinct_enum: "typed_datastore::Datastore::in_memory().query().distinct(f.status())",
}
