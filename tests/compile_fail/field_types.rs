use std::collections::BTreeSet;
use typed_datastore::{Entity, Property};

#[derive(Property, PartialEq, Eq, PartialOrd, Ord)]
struct Point {
    x: i64,
}

#[derive(Entity)]
struct Lossy {
    grid: Vec<Vec<i64>>,
    maybe: Option<Option<i64>>,
    points: BTreeSet<Point>,
}

fn main() {}
