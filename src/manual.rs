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
    jobs: "../docs/jobs.md",
    testing: "../docs/testing.md",
}
