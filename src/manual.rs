//! The manual. If you are new to Datastore or to this library, start with the [`tutorial`].
//!
//! | Start here | Topic |
//! |---|---|
//! | [Tutorial](tutorial) | One small service, from `cargo add` to a deploy |
//! | [Comparison](comparison) | When to choose this client, and when another |
//!
//! | Everyday tasks | Topic |
//! |---|---|
//! | [Models](models) | Describing a kind as a Rust type |
//! | [Keys](keys) | Choosing keys, parents, and keys in URLs |
//! | [Enums](enums) | Storing and filtering enums |
//! | [Reading and writing](calls) | Calls by key, `Stored` and versions |
//! | [Transforms](transforms) | Increments and other edits of one field |
//! | [Transactions](transactions) | Changing several entities together |
//! | [Queries](queries) | Filters, orders, pages, streams and counts |
//! | [Composite indexes](indexes) | An `index.yaml` that your tests write and check |
//! | [Sharded and scoped indexes](sharded_indexes) | Filtering and sorting by time |
//! | [Unique fields](unique_fields) | Values that no two entities share |
//! | [Expiry](expiry) | Entities that end by themselves |
//! | [Namespaces and secrets](namespaces) | Keeping tenants apart, and keys out of logs |
//! | [Records](records) | Entities without a model |
//! | [Errors](errors) | Each kind of error, and what to do about it |
//! | [Testing](testing) | The embedded engine, its clock and its faults |
//!
//! | In production | Topic |
//! |---|---|
//! | [Connecting](connecting) | Projects, credentials, emulators, proxies and cargo features |
//! | [Running on Google Cloud](google_cloud) | Roles, deploying indexes, and Cloud Run |
//! | [Changing a model](changing_a_model) | New indexes, renames and new types, under traffic |
//! | [What a save keeps](saving) | Data that your model does not declare |
//! | [Jobs](jobs) | Bulk loads, scans, audits and reindexing |
//! | [Telemetry](telemetry) | Spans and metrics |
//! | [Cost](cost) | What is billed, and how to meter it |
//! | [Hot spots](hot_spots) | Finding and spreading concentrated traffic |
//! | [Counters and replicas](counters) | Values that every request touches |
//! | [Migration](migration) | Moving a live kind to another name or other keys |
//! | [Beside other languages](other_clients) | Sharing a database with Python, Node, Go or Java |
//! | [NDB's cache](ndb_cache) | Keeping the Redis cache of Python's NDB up to date |
//! | [The command line](command_line) | The `typed-datastore` tool |
//! | [Dumps](dumps) | Entities in a file, for fixtures and copies |
//!
//! | Reference | Topic |
//! |---|---|
//! | [Attributes and field types](attributes) | All that a model can say and hold |
//! | [Guarantees](guarantees) | Order, retries, and what each failure may have stored |
//! | [How queries are run](query_plans) | Which queries cost more, and why |
//! | [Under load](load) | Batches, busy keys, overload and locks |
//! | [Stored layouts](layouts) | What the library stores beside your fields |
//! | [Google's best practices](practices) | How the library helps with each |
//! | [Performance](performance) | Measured figures, and their methods |
//! | [Glossary](glossary) | The terms that this manual uses |
//!
//! The [`changelog`] has the steps to upgrade from an earlier release.

// A page links to another as `[text][page#heading]`, and defines that label at its end as a Markdown
// file. The first definition of a label wins, so those put in front here make it lead to a module.
macro_rules! pages {
    ($($module:ident: $page:literal [$($heading:literal),* $(,)?],)*) => {
        macro_rules! links {
            () => {
                concat!($(
                    "[", $page, "]: crate::manual::", stringify!($module), "\n",
                    $("[", $page, "#", $heading, "]: crate::manual::", stringify!($module), "#", $heading, "\n",)*
                )*)
            };
        }
        $(
            #[doc = links!()]
            #[doc = include_str!(concat!("../docs/", $page, ".md"))]
            pub mod $module {}
        )*
    };
}

// Each page, with the headings that other pages link to.
pages! {
    tutorial: "tutorial" ["test-it"],
    comparison: "comparison" [],
    models: "models" ["checking-and-computing-fields", "types-of-your-own-and-of-other-crates"],
    keys: "keys" ["keys-as-text", "parents-and-children", "rules-for-names"],
    enums: "enums" ["variants-that-you-do-not-know"],
    calls: "calls" ["changing-an-entity"],
    transforms: "transforms" ["when-a-transform-reads-first"],
    transactions: "transactions" [
        "several-namespaces-and-work-after-the-commit",
        "what-a-transaction-sees",
    ],
    queries: "queries" ["reading-less"],
    indexes: "indexes" ["keeping-it-small", "writing-the-file"],
    sharded_indexes: "sharded-indexes" [],
    unique_fields: "unique-fields" ["adding-changing-and-removing-it", "what-it-costs"],
    expiry: "expiry" ["running-the-sweep"],
    namespaces: "namespaces" ["keys-stay-in-their-namespace", "secret-keys"],
    records: "records" [],
    errors: "errors" ["every-kind", "when-the-outcome-is-unknown"],
    testing: "testing" ["faults", "time"],
    connecting: "connecting" ["emulators-and-endpoints", "proxies", "the-project"],
    google_cloud: "google-cloud" [
        "deploy-the-indexes",
        "grant-the-role",
        "if-the-first-call-fails",
        "what-has-not-been-tested-there",
    ],
    changing_a_model: "changing-a-model" ["the-catalog"],
    saving: "saving" ["structs-in-lists"],
    jobs: "jobs" [
        "audit",
        "bulk-write",
        "delete-a-namespace",
        "delete-by-query",
        "reindex",
        "scan",
        "settings-of-a-job",
    ],
    telemetry: "telemetry" [],
    cost: "cost" [],
    hot_spots: "hot-spots" ["cohorts", "ramp-up"],
    counters: "counters" ["replicas"],
    migration: "migration" [],
    other_clients: "other-clients" ["key-strings", "their-types-and-ours"],
    ndb_cache: "ndb-cache" [],
    command_line: "command-line" [],
    dumps: "dumps" ["fixtures"],
    attributes: "attributes" ["limits"],
    guarantees: "guarantees" ["receipts", "retries"],
    query_plans: "query-plans" ["sharded-indexes"],
    load: "load" ["a-hot-key", "batches", "futures-that-are-not-polled", "overload", "slow-reads"],
    layouts: "layouts" [
        "catalogs",
        "companions",
        "counters-and-replicas",
        "job-runs",
        "key-strings",
        "markers-of-unique-values",
        "migrations",
        "sweeps",
    ],
    practices: "practices" [],
    performance: "performance" [],
    glossary: "glossary" [],
}

#[doc = links!()]
#[doc = include_str!("../CHANGELOG.md")]
pub mod changelog {}

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
mod readme {}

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
        #[cfg(doctest)]
        mod $module {}
    )*};
}

rejected_queries! {
    order_by_name: "f.level().desc()",
    whole_enum: "f.status().eq(Status::Open)",
    whole_list: "f.tags().asc()",
    distinct_enum: "typed_datastore::Datastore::in_memory().query().distinct(f.status())",
}
