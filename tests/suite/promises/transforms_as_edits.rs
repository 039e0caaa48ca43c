//! Random transforms on oddly stored entities, each against the same edit in `update`.

use std::collections::{BTreeSet, HashMap};
use std::fmt::Debug;
use std::time::{SystemTime, UNIX_EPOCH};

use fastrand::Rng;
use typed_datastore::{Clock, Property, Transform};

use super::*;

#[derive(Property, Debug, Clone, PartialEq)]
struct Place {
    #[datastore(index)]
    city: String,
    #[datastore(index, default)]
    visits: i64,
}

/// `None` if the entity lacks what is to be edited.
type Edit<T> = Box<dyn Fn(&mut T) -> Option<()>>;
type Properties = HashMap<String, pb::Value>;

trait Model: Entity + typed_datastore::Root + Default + Debug + PartialEq {
    fn random_change(rng: &mut Rng) -> (Transform<Self>, Edit<Self>);
}

fn word(rng: &mut Rng) -> &'static str {
    ["a", "b", "c", "LOUD"][rng.usize(..4)]
}

fn add_missing<T: PartialEq>(list: &mut Vec<T>, values: impl IntoIterator<Item = T>) {
    for value in values {
        if !list.contains(&value) {
            list.push(value);
        }
    }
}

/// Models with the same fields, and attributes and further fields of their own.
macro_rules! models {
    ($($(#[$attribute:meta])* $name:ident { $($more:tt)* })*) => {$(
        #[derive(Entity, Debug, Default, PartialEq)]
        $(#[$attribute])*
        struct $name {
            #[datastore(index, default)]
            likes: i64,
            #[datastore(unindexed)]
            ratio: Option<f64>,
            #[datastore(unindexed, default)]
            note: String,
            loose: Option<i64>,
            #[datastore(unindexed, default = seven)]
            stock: i64,
            #[datastore(index, default, alias = "heading")]
            title: String,
            #[datastore(index(sharded = 4))]
            rank: i64,
            #[datastore(index(scope = owner))]
            position: i64,
            #[datastore(index)]
            owner: String,
            #[datastore(index)]
            tags: Vec<String>,
            #[datastore(unindexed)]
            scores: BTreeSet<i64>,
            #[datastore(index)]
            home: Option<Place>,
            trips: Vec<Place>,
            $($more)*
        }

        impl Model for $name {
            fn random_change(rng: &mut Rng) -> (Transform<Self>, Edit<Self>) {
                let f = Self::fields();
                let n = rng.i64(-3..=3);
                let x = n as f64 / 2.0;
                let w = word(rng);
                let v = word(rng);
                let place = move || Place { city: w.into(), visits: n };
                macro_rules! case {
                    ($transform:expr, |$it:ident| $edit:expr) => {
                        ($transform, Box::new(move |$it: &mut Self| { $edit; Some(()) }) as Edit<Self>)
                    };
                }
                match rng.u8(..30) {
                    0..=3 => case!(f.likes().increment(n), |it| it.likes += n),
                    4 => case!(f.likes().raise_to(n), |it| it.likes = it.likes.max(n)),
                    5 => case!(f.likes().set(n), |it| it.likes = n),
                    6 => case!(f.ratio().increment(x), |it| *it.ratio.get_or_insert(0.0) += x),
                    7 => case!(f.ratio().raise_to(x), |it| it.ratio = Some(it.ratio.unwrap_or(x).max(x))),
                    8 => case!(f.ratio().lower_to(x), |it| it.ratio = Some(it.ratio.unwrap_or(x).min(x))),
                    9 => case!(f.ratio().set(None::<f64>), |it| it.ratio = None),
                    10 => case!(f.note().set(w), |it| it.note = w.into()),
                    11 => case!(f.loose().increment(n), |it| *it.loose.get_or_insert(0) += n),
                    12 => case!(f.loose().set(n), |it| it.loose = Some(n)),
                    13 => case!(f.stock().increment(n), |it| it.stock += n),
                    14 => case!(f.stock().lower_to(n + 7), |it| it.stock = it.stock.min(n + 7)),
                    15 => case!(f.title().set(w), |it| it.title = w.into()),
                    16 => case!(f.rank().increment(n), |it| it.rank += n),
                    17 => case!(f.rank().set(n), |it| it.rank = n),
                    18 => case!(f.position().set(n), |it| it.position = n),
                    19 => case!(f.owner().set(w), |it| it.owner = w.into()),
                    20 => case!(f.tags().add_missing([w, v]), |it| add_missing(&mut it.tags, [w.into(), v.into()])),
                    21 => case!(f.tags().remove_all([w, v]), |it| it.tags.retain(|tag| tag != w && tag != v)),
                    22 => case!(f.tags().set(vec![w.to_owned()]), |it| it.tags = vec![w.into()]),
                    23 => case!(f.scores().add_missing([n]), |it| it.scores.insert(n)),
                    24 => case!(
                        f.scores().inside(|scores| scores.element().raise_to(n)),
                        |it| it.scores = it.scores.iter().map(|score| n.max(*score)).collect()
                    ),
                    25 => case!(f.home().city().set(w), |it| it.home.as_mut()?.city = w.into()),
                    26 => case!(f.home().set(place()), |it| it.home = Some(place())),
                    27 => case!(f.trips().add_missing([place()]), |it| add_missing(&mut it.trips, [place()])),
                    28 => case!(f.trips().remove_all([place()]), |it| it.trips.retain(|trip| *trip != place())),
                    _ => case!(
                        f.trips().inside(|trips| trips.visits().increment(n)),
                        |it| it.trips.iter_mut().for_each(|trip| trip.visits += n)
                    ),
                }
            }
        }
    )*};
}

fn seven() -> i64 {
    7
}

models! {
    Plain {}
    Stamped {
        #[datastore(updated, index(sharded = 2))]
        updated: Option<SystemTime>,
    }
    #[datastore(validate = Self::check, after_read = Self::tidy)]
    Hooked {
        #[datastore(skip)]
        most_likes: i64,
    }
}

impl Hooked {
    fn tidy(&mut self) {
        self.note.make_ascii_lowercase();
        self.most_likes = self.likes + 2;
    }

    fn check(&self) -> Result<(), &'static str> {
        if self.likes > self.most_likes { Err("too many likes at once") } else { Ok(()) }
    }
}

/// Stores some fields in other forms that the model reads.
fn make_odd(stored: &mut Properties, rng: &mut Rng) {
    let n = rng.i64(-3..=3);
    let w = word(rng);
    let place = || entity([("city", text(w)), ("visits", int(n)), ("zip", int(75))]);
    let numbers = || vec![int(n), double(n as f64), unindexed(int(n)), null()];
    let texts = || vec![text(w), unindexed(text(w)), blob(w), null()];
    let forms = [
        ("likes", numbers()),
        ("ratio", numbers()),
        ("loose", numbers()),
        ("stock", numbers()),
        ("note", texts()),
        ("title", texts()),
        ("heading", texts()),
        ("tags", vec![text(w), null(), array([text(w), text("b"), text(w)]), array([blob(w)])]),
        ("scores", vec![int(n), null(), array([int(2), double(n as f64), int(2)])]),
        ("home", vec![place(), unindexed(place()), null()]),
        ("trips", vec![place(), array([place()]), array([entity([("city", text(w))])]), null()]),
        ("undeclared", texts()),
    ];
    for (name, forms) in forms {
        match forms.get(rng.usize(..=forms.len())) {
            Some(form) => stored.insert(name.into(), form.clone()),
            None => stored.remove(name),
        };
    }
    if rng.u8(..4) == 0 {
        stored.remove("home");
        stored.extend(named([("home.city", text(w)), ("home.zip", int(75))]));
    }
}

/// The service keeps a double a double, where the model would store an integer.
fn as_double(value: Option<&pb::Value>) -> Option<pb::Value> {
    value.map(|value| match value.value_type {
        Some(ValueType::IntegerValue(n)) => {
            pb::Value { value_type: double(n as f64).value_type, ..value.clone() }
        }
        _ => value.clone(),
    })
}

async fn transform_somehow<T: Model>(
    db: &Datastore,
    key: &Key<T>,
    transforms: Vec<Transform<T>>,
    rng: &mut Rng,
) -> Result<()> {
    match rng.u8(..5) {
        0 => db.transaction(async |tx| tx.transform(key, transforms)).await,
        1 => {
            let writes = db.writes();
            writes.transform(key, transforms)?;
            db.commit(writes).await.map(drop)
        }
        2 => {
            let returned = db.transform_and_get(key, transforms).await?;
            assert_eq!(Some(returned.version()), db.get(key).await?.map(|it| it.version()));
            Ok(())
        }
        _ => db.transform(key, transforms).await.map(drop),
    }
}

/// Returns how many cases were blind.
async fn agrees_with_update<T: Model + typed_datastore::Writable<Entity = T>>() -> usize {
    let fixture = Fixture::new().await;
    let clock = Clock::stopped_at(UNIX_EPOCH + SECOND);
    let db = fixture.client(|it| it.clock(clock.clone())).await;
    let key = Key::<T>::from_id(1).unwrap();
    db.put(&key, &T::default()).await.unwrap();
    let blank = fixture.get_raw(&key).await;
    clock.advance(SECOND);

    let mut blind = 0;
    for seed in 0..if emulator_host().is_some() { 60 } else { 600 } {
        let rng = &mut Rng::with_seed(seed);
        let mut before = blank.clone();
        make_odd(&mut before, rng);
        let reset = || fixture.put_raw(&key, before.iter().map(|(name, it)| (&**name, it.clone())));
        let count = [0, 1, 1, 1, 1, 2, 2, 3][rng.usize(..8)];
        let (transforms, edits): (Vec<_>, Vec<_>) =
            (0..count).map(|_| T::random_change(rng)).unzip();
        let case = format!("seed {seed}: {transforms:?}");

        reset().await;
        let absent = || Error::new(ErrorKind::InvalidValue, "absent");
        let edit = |it: &mut T| edits.iter().try_for_each(|edit| edit(it)).ok_or_else(absent);
        let expected = db.try_update(&key, edit).await.map(drop).map_err(|error| error.kind());
        let expected_value = db.get(&key).await.unwrap().unwrap().into_inner();
        let updated = fixture.get_raw(&key).await;

        reset().await;
        let before = fixture.get_raw(&key).await;
        let (metered, meter) = db.metered();
        let outcome = transform_somehow(&metered, &key, transforms, rng).await;
        assert_eq!(outcome.map_err(|error| error.kind()), expected, "{case}");
        assert_eq!(*db.get(&key).await.unwrap().unwrap(), expected_value, "{case}");
        let transformed = fixture.get_raw(&key).await;
        if meter.cost().rpcs > 1 || meter.cost().writes == 0 {
            assert_eq!(transformed, updated, "{case}");
            continue;
        }
        // `update` also mends fields that were not edited, and stores no value that reads as before.
        blind += 1;
        for name in transformed.keys().chain(updated.keys()) {
            let [before, transformed, updated] =
                [&before, &transformed, &updated].map(|it| as_double(it.get(name)));
            let is_field = !name.starts_with('~');
            let agrees = transformed == updated
                || (is_field && (transformed == before || updated == before));
            assert!(agrees, "{case}: {name} is {transformed:?}, not {updated:?}");
        }
    }
    blind
}

#[tokio::test]
async fn on_a_plain_model() {
    assert!(agrees_with_update::<Plain>().await > 5);
}

#[tokio::test]
async fn on_a_model_with_an_updated_time() {
    assert!(agrees_with_update::<Stamped>().await > 0);
}

#[tokio::test]
async fn on_a_model_with_hooks() {
    assert_eq!(agrees_with_update::<Hooked>().await, 0);
}
