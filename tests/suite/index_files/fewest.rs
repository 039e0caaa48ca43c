use fastrand::Rng;
use typed_datastore::memory::Engine;
use typed_datastore::{
    CompositeIndex, Datastore, Direction, Entity, ErrorKind, Indexes, Query, key,
};

use crate::support::*;

#[derive(Entity, Debug)]
struct Item {
    #[datastore(index)]
    a: i64,
    #[datastore(index)]
    b: i64,
    #[datastore(index)]
    c: i64,
    #[datastore(index)]
    d: i64,
    #[datastore(index)]
    e: i64,
    #[datastore(index)]
    t: i64,
}

/// What a query does after its equalities.
#[derive(Debug, Clone, Copy)]
enum Ending {
    Ascending,
    Descending,
    Range,
    ByEAndT,
}

/// A query with an equality for each of the low five bits of `head`, and an ancestor for the sixth.
#[derive(Debug, Clone, Copy)]
struct Shape {
    head: u8,
    ending: Ending,
}

impl Shape {
    fn query(self, db: &Datastore) -> Query<Item> {
        let f = Item::fields();
        let has = |bit: u8| self.head & 1 << bit != 0;
        let equalities = [f.a().eq(1), f.b().eq(1), f.c().eq(1), f.d().eq(1), f.e().eq(1)];
        let equalities = equalities.into_iter().zip(0..).filter(|(_, bit)| has(*bit));
        let query = equalities.fold(db.query(), |query, (filter, _)| query.filter(filter));
        let query = if has(5) { query.ancestor(&key!(Item, 1)) } else { query };
        match self.ending {
            Ending::Ascending => query.order(f.t().asc()),
            Ending::Descending => query.order(f.t().desc()),
            Ending::Range => query.filter(f.t().gt(1)),
            Ending::ByEAndT => query.order(f.e().asc()).order(f.t().asc()),
        }
    }
}

fn needs_of(shapes: &[Shape]) -> Indexes {
    let db = Datastore::in_memory();
    shapes.iter().flat_map(|shape| shape.query(&db).indexes().unwrap()).collect()
}

fn ascending(heads: &[u8]) -> Vec<Shape> {
    heads.iter().map(|&head| Shape { head, ending: Ending::Ascending }).collect()
}

fn indexes(all: &[&str]) -> Indexes {
    let add = |index: CompositeIndex, name| index.property(name, Direction::Ascending);
    all.iter().map(|names| names.split(' ').fold(CompositeIndex::new("Item"), add)).collect()
}

async fn assert_serves(indexes: &Indexes, shapes: &[Shape]) {
    let (engine, db) = embedded();
    engine.require_indexes(indexes.to_string().parse().unwrap());
    for shape in shapes {
        shape.query(&db).first().await.unwrap_or_else(|error| panic!("{error}\n{indexes}"));
    }
}

#[tokio::test]
async fn tests_in_any_order_give_the_same_few_indexes() {
    let endings = [Ending::Ascending, Ending::Descending, Ending::Range];
    let mut shapes: Vec<_> =
        (0..32).flat_map(|head| endings.map(|ending| Shape { head, ending })).collect();
    let (mut recorded_sizes, mut found) = (Vec::new(), Vec::new());
    for _ in 0..2 {
        let folder = tempfile::tempdir().unwrap();
        let (file, log) = (folder.path().join("index.yaml"), folder.path().join("needed.log"));
        for test in shapes.chunks(8) {
            let (engine, db) = embedded();
            engine.record_indexes(&file).unwrap().log_needed_indexes(&log).unwrap();
            for shape in test {
                shape.query(&db).first().await.unwrap();
            }
        }
        let recorded = Indexes::from_yaml(std::fs::read(file).unwrap()).unwrap();
        let needed = Indexes::from_log(std::fs::read(log).unwrap()).unwrap();
        let unneeded = recorded.unneeded(&needed);
        let kept: Indexes = recorded.iter().filter(|it| !unneeded.covers(it)).cloned().collect();
        assert_serves(&kept, &shapes).await;
        assert_eq!(kept.len(), 10);
        recorded_sizes.push(recorded.len());
        found.push(needed.minimal());
        shapes.reverse();
    }
    assert_ne!(recorded_sizes[0], recorded_sizes[1]);
    assert_eq!((found[0].len(), &found[0]), (10, &found[1]));
    assert_serves(&found[0], &shapes).await;
}

#[test]
fn indexes_are_split_only_where_that_makes_them_fewer() {
    let cases: [(&[u8], &[&str]); 4] = [
        (&[0b111], &["a b c t"]),
        (&[0b011, 0b110], &["a b t", "b c t"]),
        (&[0b0011, 0b1100, 0b1111], &["a b t", "c d t"]),
        // No query needs any of these on its own.
        (&[0b0011, 0b0101, 0b1001, 0b0110, 0b1010, 0b1100], &["a t", "b t", "c t", "d t"]),
    ];
    for (heads, fewest) in cases {
        assert_eq!(needs_of(&ascending(heads)).minimal(), indexes(fewest));
    }
}

#[tokio::test]
async fn the_minimal_set_serves_any_queries_and_has_nothing_to_spare() {
    let endings = [Ending::Ascending, Ending::Descending, Ending::Range, Ending::ByEAndT];
    for seed in 0..60 {
        let mut rng = Rng::with_seed(seed);
        let count = rng.usize(1..40);
        let draw = |_| Shape { head: rng.u8(..64), ending: rng.choice(endings).unwrap() };
        let mut shapes: Vec<_> = (0..count).map(draw).collect();
        let needed = needs_of(&shapes);
        let minimal = needed.minimal();
        assert_serves(&minimal, &shapes).await;
        assert!(minimal.unneeded(&needed).is_empty());
        assert!(minimal.len() <= needed.len() - needed.unneeded(&needed).len(), "{seed}");
        rng.shuffle(&mut shapes);
        assert_eq!(needs_of(&shapes).minimal(), minimal);
    }
}

#[test]
fn an_index_for_vectors_serves_no_query_and_is_never_unneeded() {
    let file = "indexes: [{kind: Item, properties: [{name: a}, {name: t, vectorConfig: {dimension: 2, flat: {}}}]}]";
    let vector: Indexes = file.parse().unwrap();
    let needed = needs_of(&ascending(&[0b1]));
    assert!(!needed.iter().any(|need| vector.covers(need)));
    assert_eq!(vector.minimal(), vector);

    let deployed: Indexes = vector.into_iter().chain(indexes(&["a t", "b t"])).collect();
    assert_eq!(deployed.unneeded(&needed), indexes(&["b t"]));
}

#[test]
fn a_log_that_cannot_be_used_is_an_error() {
    let folder = tempfile::tempdir().unwrap();
    assert_eq!(kind_of(Engine::new().log_needed_indexes(folder.path())), ErrorKind::Config);
    assert_eq!(kind_of(Indexes::from_log("indexes:")), ErrorKind::Config);
}
