//! Random entities. Each value is made from its rank among its column's values, so that the
//! expected rows follow from comparing small integers.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use fastrand::Rng;
use typed_datastore::{Datastore, Entity, Key, KeyId, Projection, Property, key};

#[derive(Entity, Debug)]
#[datastore(parent = Item)]
pub struct Item {
    #[datastore(index)]
    pub small: i64,
    #[datastore(index)]
    pub maybe: Option<i64>,
    #[datastore(index)]
    pub wide: i64,
    #[datastore(index)]
    pub text: String,
    #[datastore(index)]
    pub float: f64,
    #[datastore(index(unsharded))]
    pub time: SystemTime,
    #[datastore(index)]
    pub list: Vec<i64>,
    #[datastore(index)]
    pub inner: Option<Inner>,
    #[datastore(index(sharded = 3, scope = text))]
    pub spread: Option<i64>,
}

#[derive(Property, Debug)]
pub struct Inner {
    #[datastore(index)]
    pub depth: i64,
}

#[derive(Projection, Debug, PartialEq)]
#[datastore(of = Item)]
pub struct Brief {
    #[datastore(key)]
    pub key: Key<Item>,
    pub maybe: Option<i64>,
    pub time: SystemTime,
    pub text: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Column {
    Small,
    Maybe,
    Wide,
    Text,
    Float,
    Time,
    List,
    Depth,
    Spread,
    Key,
}

/// `None` is null, which sorts first in the service too.
pub type Rank = Option<i64>;

const ITEMS: i64 = 48;

impl Column {
    pub fn draw(self, rng: &mut Rng) -> Rank {
        match self {
            Self::Maybe | Self::Spread if rng.u8(..6) == 0 => None,
            Self::Wide => Some(rng.i64(-30..30)),
            Self::Key => Some(rng.i64(0..ITEMS)),
            _ => Some(rng.i64(-2..3)),
        }
    }
}

pub fn number(rank: Rank) -> i64 {
    rank.unwrap()
}

pub fn text(rank: Rank) -> String {
    ["", "a", "a\0", "\u{ffff}", "🦀"][(number(rank) + 2) as usize].to_owned()
}

/// Without -0.0, which the Firestore emulator does not find equal to 0.0.
pub fn float(rank: Rank) -> f64 {
    [f64::NEG_INFINITY, -1.5, 0.0, 2.0, f64::MAX][(number(rank) + 2) as usize]
}

pub fn time(rank: Rank) -> SystemTime {
    UNIX_EPOCH - Duration::from_micros(2) + Duration::from_micros((number(rank) + 2) as u64)
}

/// Four roots, each followed by children with IDs and then by children with names.
pub fn key(rank: Rank) -> Key<Item> {
    let roots = [key!(Item, 9), key!(Item, 10), key!(Item, "1"), key!(Item, "é")];
    let root = &roots[number(rank) as usize / 12];
    match number(rank) % 12 {
        0 => root.clone(),
        child @ ..6 => root.child(KeyId::from_id(1 << (8 * child)).unwrap()),
        child => root.child(KeyId::from_name("a".repeat(child as usize)).unwrap()),
    }
}

/// What the indexes hold of one entity.
pub struct Indexed {
    pub key: Key<Item>,
    values: BTreeMap<Column, Vec<Rank>>,
}

impl Indexed {
    pub fn of(&self, column: Column) -> &[Rank] {
        self.values.get(&column).map_or(&[], Vec::as_slice)
    }
}

/// Stores the same items on every call.
pub async fn store(db: &Datastore, empty_lists: bool) -> Vec<Indexed> {
    use Column as C;
    let (rng, mut items, writes) = (&mut Rng::with_seed(6), Vec::new(), db.writes());
    for rank in (0..ITEMS).map(Some) {
        let columns =
            [C::Small, C::Maybe, C::Wide, C::Text, C::Float, C::Time, C::Depth, C::Spread];
        let mut values = BTreeMap::from(columns.map(|column| (column, vec![column.draw(rng)])));
        let length = rng.usize(usize::from(!empty_lists)..4);
        values.insert(C::List, (0..length).map(|_| C::List.draw(rng)).collect());
        values.insert(C::Key, vec![rank]);
        let one = |column| values[&column][0];
        let item = Item {
            small: number(one(C::Small)),
            maybe: one(C::Maybe),
            wide: number(one(C::Wide)),
            text: text(one(C::Text)),
            float: float(one(C::Float)),
            time: time(one(C::Time)),
            list: values[&C::List].iter().copied().map(number).collect(),
            inner: Some(Inner { depth: number(one(C::Depth)) }),
            spread: one(C::Spread),
        };
        writes.put(&key(rank), &item).unwrap();
        items.push(Indexed { key: key(rank), values });
    }
    db.commit(writes).await.unwrap();
    items
}
