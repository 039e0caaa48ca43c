//! Gives each struct a hidden identity, in an undeclared property, and follows it through seeded
//! edits across lists, maps and fields: as embedded entities, and as JSON.

use std::collections::BTreeMap;

use fastrand::Rng;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use typed_datastore::{Datastore, Json, Property, Undeclared, key};

use super::*;

/// What other code stores.
#[derive(Property, Serialize, Deserialize, Debug, Clone, Copy, PartialEq, Default)]
struct Full {
    n: i64,
    identity: Option<i64>,
}

#[derive(Property, Serialize, Deserialize, Default)]
struct Bare {
    n: i64,
}

#[derive(Property, Serialize, Deserialize, Default)]
struct WithRest {
    n: i64,
    #[datastore(rest)]
    #[serde(skip)]
    rest: Undeclared,
    #[datastore(skip)]
    #[serde(flatten)]
    members: BTreeMap<String, serde_json::Value>,
}

trait Item: Property + Serialize + DeserializeOwned + Default + Send + Sync + 'static {
    fn n(&mut self) -> &mut i64;
}

macro_rules! items {
    ($($item:ty),*) => {$(
        impl Item for $item {
            fn n(&mut self) -> &mut i64 {
                &mut self.n
            }
        }
    )*};
}

items!(Full, Bare, WithRest);

#[derive(Entity, Serialize, Deserialize, Debug, Clone, PartialEq, Default)]
struct World<I> {
    first: Vec<I>,
    #[datastore(index)]
    second: Vec<I>,
    field: Option<I>,
    #[datastore(index)]
    inner: Inner<I>,
}

#[derive(Property, Serialize, Deserialize, Debug, Clone, PartialEq, Default)]
struct Inner<I> {
    list: Vec<I>,
    field: Option<I>,
    #[datastore(index)]
    map: BTreeMap<String, I>,
}

#[derive(Entity)]
#[datastore(kind = "World")]
struct Holder<V> {
    world: V,
}

/// How a world is stored.
trait Layout {
    type Model<I: Item>: Entity + typed_datastore::Root;

    fn wrap<I: Item>(world: World<I>) -> Self::Model<I>;

    fn world<I: Item>(model: &mut Self::Model<I>) -> &mut World<I>;
}

struct Embedded;

impl Layout for Embedded {
    type Model<I: Item> = World<I>;

    fn wrap<I: Item>(world: World<I>) -> World<I> {
        world
    }

    fn world<I: Item>(model: &mut World<I>) -> &mut World<I> {
        model
    }
}

struct InJson;

impl Layout for InJson {
    type Model<I: Item> = Holder<Json<World<I>>>;

    fn wrap<I: Item>(world: World<I>) -> Self::Model<I> {
        Holder { world: Json(world) }
    }

    fn world<I: Item>(model: &mut Self::Model<I>) -> &mut World<I> {
        &mut model.world
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Place {
    List(usize, usize),
    Field(usize),
    Key(u8),
}

#[derive(Debug, Clone, Copy)]
enum Step {
    Edit(Place, i64),
    Move(Place, Place),
    Swap(Place, Place),
    Insert(Place, i64),
    Replace(Place, i64),
    Remove(Place),
}

impl<I: Item> World<I> {
    fn list(&mut self, list: usize) -> &mut Vec<I> {
        [&mut self.first, &mut self.second, &mut self.inner.list].into_iter().nth(list).unwrap()
    }

    fn field(&mut self, field: usize) -> &mut Option<I> {
        if field == 0 { &mut self.field } else { &mut self.inner.field }
    }

    fn at(&mut self, place: Place) -> Option<&mut I> {
        match place {
            Place::List(list, at) => self.list(list).get_mut(at),
            Place::Field(field) => self.field(field).as_mut(),
            Place::Key(key) => self.inner.map.get_mut(&key.to_string()),
        }
    }

    fn take(&mut self, place: Place) -> I {
        match place {
            Place::List(list, at) => self.list(list).remove(at),
            Place::Field(field) => self.field(field).take().unwrap(),
            Place::Key(key) => self.inner.map.remove(&key.to_string()).unwrap(),
        }
    }

    fn put(&mut self, place: Place, item: I) {
        match place {
            Place::List(list, at) => {
                let list = self.list(list);
                list.insert(at.min(list.len()), item)
            }
            Place::Field(field) => *self.field(field) = Some(item),
            Place::Key(key) => drop(self.inner.map.insert(key.to_string(), item)),
        }
    }

    fn apply(&mut self, step: Step) {
        let new = |n| {
            let mut item = I::default();
            *item.n() = n;
            item
        };
        match step {
            Step::Edit(place, n) => *self.at(place).unwrap().n() = n,
            Step::Move(from, to) => {
                let item = self.take(from);
                self.put(to, item)
            }
            Step::Swap(one, other) if one != other => {
                let item = std::mem::take(self.at(one).unwrap());
                *self.at(one).unwrap() = std::mem::replace(self.at(other).unwrap(), item);
            }
            Step::Swap(..) => {}
            Step::Insert(place, n) => self.put(place, new(n)),
            Step::Replace(place, n) => *self.at(place).unwrap() = new(n),
            Step::Remove(place) => drop(self.take(place)),
        }
    }

    /// The places that hold an item, and those where one can be added.
    fn places(&mut self) -> (Vec<Place>, Vec<Place>) {
        let named = (0..2).map(Place::Field).chain((0..4).map(Place::Key));
        let (mut full, mut free): (Vec<_>, Vec<_>) = named.partition(|it| self.at(*it).is_some());
        for list in 0..3 {
            let len = self.list(list).len();
            full.extend((0..len).map(|at| Place::List(list, at)));
            free.extend((0..=len).map(|at| Place::List(list, at)));
        }
        (full, free)
    }
}

/// Which steps a case draws.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Mix {
    MovesAndInsertions,
    MovesAndRemovals,
    Anything,
}

struct Case {
    mix: Mix,
    before: World<Full>,
    steps: Vec<Step>,
    /// With each identity where it truly belongs.
    after: World<Full>,
}

impl Case {
    /// `next_value` makes each declared value.
    fn draw(rng: &mut Rng, mut next_value: impl FnMut(&mut Rng) -> i64) -> Self {
        let mix = [Mix::MovesAndInsertions, Mix::MovesAndRemovals, Mix::Anything, Mix::Anything]
            [rng.usize(..4)];
        let mut before = World::default();
        for identity in 0..rng.i64(4..12) {
            let place = rng.choice(before.places().1).unwrap();
            before.put(place, Full { n: next_value(rng), identity: Some(identity) });
        }
        let mut after = before.clone();
        let mut steps = Vec::new();
        for _ in 0..rng.u8(1..5) {
            let (full, free) = after.places();
            let [one, other, free] = [&full, &full, &free].map(|it| *rng.choice(it).unwrap());
            let step = match (rng.u8(..6), mix) {
                (0, _) => Step::Move(one, free),
                (1, _) => Step::Swap(one, other),
                (_, Mix::MovesAndInsertions) | (2, Mix::Anything) => {
                    Step::Insert(free, next_value(rng))
                }
                (_, Mix::MovesAndRemovals) | (3, _) => Step::Remove(one),
                (4, _) => Step::Edit(one, next_value(rng)),
                _ => Step::Replace(one, next_value(rng)),
            };
            after.apply(step);
            steps.push(step);
        }
        Self { mix, before, steps, after }
    }

    /// What other code reads after a model with `I`s has taken the steps.
    async fn run<L: Layout, I: Item>(&self, db: &Datastore) -> Result<World<Full>> {
        let key = key!(World<Full>, 1);
        db.delete(&key).await?;
        db.insert(&key.cast()?, L::wrap(self.before.clone())).await?;
        let edit =
            |it: &mut L::Model<I>| self.steps.iter().for_each(|step| L::world(it).apply(*step));
        db.update(&key.cast()?, edit).await?;
        let mut read = db.get(&key.cast::<L::Model<Full>>()?).await?.unwrap();
        Ok(L::world(&mut read).clone())
    }

    /// The truth, except for what no values can show: a changed struct in a field or under a key
    /// has the identity that was there, even if the one that had it has gone into a list.
    fn by_the_rules(&self) -> World<Full> {
        let mut before = self.before.clone();
        let mut after = self.after.clone();
        let old_places = before.places().0;
        for place in after.places().0 {
            let item = *after.at(place).unwrap();
            let home =
                old_places.iter().find(|it| before.at(**it).unwrap().identity == item.identity);
            let is_unchanged = home.is_some_and(|home| *before.at(*home).unwrap() == item);
            if is_unchanged || matches!(home, Some(Place::List(..))) {
                continue;
            }
            after.at(place).unwrap().identity = match place {
                Place::List(..) if home.is_none_or(|it| self.after.clone().at(*it).is_some()) => {
                    None
                }
                Place::List(..) => item.identity,
                _ => before.at(place).and_then(|it| it.identity),
            };
        }
        after
    }
}

/// Each case costs the emulator several round trips.
fn seeds() -> std::ops::Range<u64> {
    if backend() == Backend::Embedded { 0..500 } else { 0..12 }
}

async fn with_rest_every_save_is_exact<L: Layout>() {
    let db = db().await;
    for seed in seeds() {
        // With so few values, many structs look alike.
        let case = Case::draw(&mut Rng::with_seed(seed), |rng| rng.i64(0..3));
        let found = case.run::<L, WithRest>(&db).await;
        assert_eq!(found.ok().as_ref(), Some(&case.after), "seed {seed}: {:?}", case.steps);
    }
}

async fn without_it_no_identity_goes_astray<L: Layout>() {
    let db = db().await;
    let mut changed = 0;
    for seed in seeds() {
        let mut values = 0..;
        let case = Case::draw(&mut Rng::with_seed(seed), |_| values.next().unwrap());
        match case.run::<L, Bare>(&db).await {
            Ok(found) => {
                assert_eq!(found, case.by_the_rules(), "seed {seed}: {:?}", case.steps);
                changed += usize::from(case.mix == Mix::Anything);
            }
            Err(error) => {
                let is_unclear = error.to_string().contains("unclear whose they are");
                assert!(is_unclear && case.mix == Mix::Anything, "seed {seed}: {error}");
            }
        }
    }
    assert!(changed > 0);
}

#[tokio::test]
async fn embedded_structs_with_rest() {
    with_rest_every_save_is_exact::<Embedded>().await;
}

#[tokio::test]
async fn embedded_structs_without_rest() {
    without_it_no_identity_goes_astray::<Embedded>().await;
}

#[tokio::test]
async fn json_objects_with_a_flattened_map() {
    with_rest_every_save_is_exact::<InJson>().await;
}

#[tokio::test]
async fn json_objects_without_one() {
    without_it_no_identity_goes_astray::<InJson>().await;
}
