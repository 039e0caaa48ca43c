use typed_datastore::{Entity, Property};

#[derive(Entity)]
struct Twice {
    notes: String,
    #[datastore(rename = "notes")]
    description: String,
    #[datastore(alias = "notes")]
    text: String,
}

#[derive(Entity)]
#[datastore(rename_all = "Camel")]
struct Options {
    #[datastore(indexed)]
    misspelt: bool,
    #[datastore(index, unindexed)]
    both: bool,
    #[datastore(index(sharded = 0))]
    none: i64,
    #[datastore(index(scope = nobody))]
    lost: i64,
    #[datastore(skip, index)]
    skipped: i64,
}

#[derive(Entity)]
struct Tuple(i64, i64);

#[derive(Property)]
struct Inner {
    #[datastore(index(sharded = 4))]
    at: i64,
}

#[derive(Entity)]
enum Shape {
    Circle { size: f64 },
    Square { size: i64 },
}

#[derive(Property)]
struct Rests {
    #[datastore(rest, index)]
    first: typed_datastore::Undeclared,
    #[datastore(rest)]
    second: typed_datastore::Undeclared,
}

fn main() {}
