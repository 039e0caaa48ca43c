//! The merge, on seeded random entities.

use std::collections::BTreeMap;

use fastrand::Rng;
use typed_datastore::{Property, Undeclared};

use super::*;

/// Each case costs the emulator several round trips.
fn seeds() -> std::ops::Range<u64> {
    if backend() == Backend::Embedded { 0..300 } else { 0..8 }
}

#[derive(Property, Debug, Clone)]
struct Node {
    n: i64,
    list: Vec<Leaf>,
    map: BTreeMap<String, Leaf>,
    #[datastore(rest)]
    rest: Undeclared,
}

#[derive(Property, Debug, Clone)]
struct Leaf {
    n: i64,
    #[datastore(rest)]
    rest: Undeclared,
}

#[derive(Entity, Debug)]
struct Root {
    n: i64,
    node: Node,
    nodes: Vec<Node>,
}

fn flagged(rng: &mut Rng, value: pb::Value) -> pb::Value {
    pb::Value { exclude_from_indexes: rng.bool(), ..value }
}

fn list(rng: &mut Rng, element: impl Fn(&mut Rng) -> pb::Value) -> pb::Value {
    let exclude_from_indexes = rng.bool();
    array((0..rng.u8(..4)).map(|_| pb::Value { exclude_from_indexes, ..element(rng) }))
}

fn anything(rng: &mut Rng, depth: u8) -> pb::Value {
    let value = match rng.u8(..if depth < 2 { 9 } else { 7 }) {
        0 => null(),
        1 => int(rng.i64(..)),
        2 => double(rng.f64()),
        3 => timestamp(rng.i64(0..1 << 32), 1000),
        4 => text("short"),
        5 => return meaning(15, unindexed(text(&long()))),
        6 => return meaning(22, zlib(&b"packed"[..])),
        7 => entity(undeclared(rng, depth + 1)),
        _ => return list(rng, |rng| entity(undeclared(rng, depth + 1))),
    };
    flagged(rng, value)
}

fn undeclared(rng: &mut Rng, depth: u8) -> Vec<(&'static str, pb::Value)> {
    let names = rng.choose_multiple(["a", "b.c", "nn", "é", "nodes2"], rng.clone().usize(..4));
    names.into_iter().map(|name| (name, anything(rng, depth))).collect()
}

/// Undeclared properties, and an `n` that no other in the entity equals.
fn members(rng: &mut Rng) -> Vec<(&'static str, pb::Value)> {
    let n = int(rng.i64(1..));
    [("n", flagged(rng, n))].into_iter().chain(undeclared(rng, 0)).collect()
}

fn node(rng: &mut Rng) -> pb::Value {
    let leaf = |rng: &mut Rng| entity(members(rng));
    let entry = leaf(rng);
    let map = entity([("k", flagged(rng, entry))]);
    let inside = [("list", list(rng, leaf)), ("map", flagged(rng, map))];
    entity(members(rng).into_iter().chain(inside))
}

/// Negates `n` wherever it is, and does nothing else.
fn negate(value: &mut pb::Value, n: i64) {
    match value.value_type.as_mut().unwrap() {
        ValueType::IntegerValue(found) if *found == n => *found = -n,
        ValueType::EntityValue(it) => it.properties.values_mut().for_each(|it| negate(it, n)),
        ValueType::ArrayValue(it) => it.values.iter_mut().for_each(|it| negate(it, n)),
        _ => {}
    }
}

#[tokio::test]
async fn a_save_changes_what_was_edited_and_nothing_else() {
    for seed in seeds() {
        println!("seed {seed}");
        let rng = &mut Rng::with_seed(seed);
        let one = node(rng);
        let declared = [("node", flagged(rng, one)), ("nodes", list(rng, node))];
        let it = Existing::<Root>::new(members(rng).into_iter().chain(declared)).await;
        it.changes(|_| {}, []).await;

        let mut expected = it.before.clone();
        let after = it.saved(|root| {
            let mut numbers = vec![&mut root.n];
            for node in root.nodes.iter_mut().chain([&mut root.node]) {
                numbers.push(&mut node.n);
                numbers
                    .extend(node.list.iter_mut().chain(node.map.values_mut()).map(|it| &mut it.n));
            }
            for n in numbers.into_iter().filter(|_| rng.u8(..4) == 0) {
                expected.values_mut().for_each(|value| negate(value, *n));
                *n = -*n;
            }
        });
        assert_same(&after.await.unwrap(), &expected);
    }
}
