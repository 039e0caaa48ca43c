//! Structs under dotted names, as NDB and Go's `flatten` store them.

use typed_datastore::{Property, Undeclared, key};

use super::*;

#[derive(Property, Debug, Clone, PartialEq)]
#[datastore(shared)]
struct Place {
    #[datastore(index)]
    city: String,
    #[datastore(index)]
    geo: Option<Geo>,
}

#[derive(Property, Debug, Clone, PartialEq)]
#[datastore(shared)]
struct Geo {
    #[datastore(index)]
    lat: i64,
}

#[derive(Entity, Debug, Clone, PartialEq)]
#[datastore(shared)]
struct Person {
    #[datastore(index, dotted)]
    home: Option<Place>,
    #[datastore(index)]
    visits: Vec<Place>,
}

fn place(city: &str, lat: Option<i64>) -> Place {
    Place { city: city.into(), geo: lat.map(|lat| Geo { lat }) }
}

#[tokio::test]
async fn members_keep_their_own_flags_at_any_depth() {
    let it = Existing::<Person>::new([
        ("home.city", text("Oslo")),
        ("home.zip", int(150)),
        ("home.note", meaning(15, unindexed(text(&long())))),
        ("home.geo.lat", int(59)),
        ("home.geo.lon", unindexed(int(10))),
        ("homely", int(1)),
    ])
    .await;
    assert_eq!(it.read().await.unwrap().home, Some(place("Oslo", Some(59))));
    it.changes(|_| {}, []).await;
    let moved = [("home.city", text("Bergen")), ("home.geo.lat", int(60))];
    it.changes(|it| it.home = Some(place("Bergen", Some(60))), moved).await;
    let gone = it.saved(|it| it.home = None).await.unwrap();
    assert_same(&gone, &named([("home", null()), ("homely", int(1))]));

    let city = Person::fields().home().fields().city();
    let query = it.fixture.db.query::<Person>().filter(city.eq("Oslo"));
    assert!(query.first().await.unwrap().is_some());
}

fn visits(rows: &[(&str, i64, Option<&str>)]) -> [(&'static str, pb::Value); 3] {
    let notes = rows.iter().map(|row| unindexed(row.2.map_or(null(), text)));
    [
        ("visits.city", array(rows.iter().map(|row| text(row.0)))),
        ("visits.geo.lat", array(rows.iter().map(|row| int(row.1)))),
        ("visits.note", array(notes)),
    ]
}

#[tokio::test]
async fn parallel_arrays_stay_in_step() {
    let [a, b] = [("a", 1, Some("first")), ("b", 2, Some("second"))];
    let it = Existing::<Person>::new(visits(&[a, b])).await;
    assert_eq!(it.read().await.unwrap().visits, [place("a", Some(1)), place("b", Some(2))]);
    it.changes(|_| {}, []).await;
    it.changes(|it| it.visits.reverse(), visits(&[b, a])).await;
    it.changes(|it| it.visits.truncate(1), visits(&[a])).await;
    it.refuses(|it| it.visits[1].city = "c".into(), ADD_REST).await;
    it.changes(|it| it.visits.insert(0, place("c", Some(3))), visits(&[("c", 3, None), a, b]))
        .await;
    it.refuses(|it| it.visits.push(place("c", None)), "`None` in others").await;
    assert_same(&it.saved(|it| it.visits.clear()).await.unwrap(), &named([("visits", array([]))]));
}

#[derive(Entity)]
#[datastore(shared)]
struct Traveller {
    #[datastore(index)]
    visits: Vec<Visit>,
}

#[derive(Property)]
#[datastore(shared)]
struct Visit {
    #[datastore(index)]
    city: String,
    #[datastore(rest)]
    rest: Undeclared,
}

#[tokio::test]
async fn a_rest_field_holds_the_other_columns() {
    let [a, b] = [("a", 1, Some("first")), ("b", 2, Some("second"))];
    let it = Existing::<Traveller>::new(visits(&[a, b])).await;
    let edit = |it: &mut Traveller| {
        it.visits[1].city = "c".into();
        it.visits.reverse();
    };
    it.changes(edit, visits(&[("c", 2, b.2), a])).await;
}

#[tokio::test]
async fn an_untouched_column_stays_even_if_it_is_odd() {
    let mixed = array([int(1), unindexed(int(2))]);
    let cities = |first| ("visits.city", array([text(first), text("b")]));
    let it = Existing::<Traveller>::new([cities("a"), ("visits.odd", mixed)]).await;
    it.changes(|it| it.visits[0].city = "c".into(), [cities("c")]).await;
}

#[tokio::test]
async fn only_a_new_struct_takes_the_form_that_the_field_asks_for() {
    let (fixture, key) = (Fixture::new().await, key!(Person, 1));
    let person = Person { home: Some(place("a", None)), visits: vec![place("b", None)] };
    fixture.db.insert(&key, person.clone()).await.unwrap();
    assert_eq!(*fixture.db.get(&key).await.unwrap().unwrap(), person);
    let embedded = |city| entity([("city", text(city)), ("geo", null())]);
    let dotted = || [("home.city", text("a")), ("home.geo", null())];
    let expected = named(dotted().into_iter().chain([("visits", array([embedded("b")]))]));
    assert_same(&fixture.get_raw(&key).await, &expected);

    let settle = |it: &mut Person| it.home = Some(place("a", None));
    let it = Existing::<Person>::new([("home", embedded("b"))]).await;
    it.changes(settle, [("home", embedded("a"))]).await;
    let it = Existing::<Person>::new([("home", null()), ("home.city", null())]).await;
    it.changes(|it| assert_eq!(it.home, None), []).await;
    assert_same(&it.saved(settle).await.unwrap(), &named(dotted()));
}

#[tokio::test]
async fn overruled_members_do_not_come_back() {
    let both = [("home", entity([("city", text("new"))])), ("home.city", text("stale"))];
    let it = Existing::<Person>::new(both).await;
    it.changes(|it| assert_eq!(it.home, Some(place("new", None))), []).await;
    assert_same(&it.saved(|it| it.home = None).await.unwrap(), &named([("home", null())]));
}

#[tokio::test]
async fn an_alias_renames_the_whole_group() {
    #[derive(Entity)]
    struct Renamed {
        #[datastore(index, alias = "old")]
        new: Geo,
    }
    let both = [("old.lat", int(1)), ("old.lon", int(2)), ("new.lat", int(3))];
    let after = Existing::<Renamed>::new(both).await.saved(|_| {}).await.unwrap();
    assert_same(
        &after,
        &named([
            ("new.lat", int(1)),
            ("new.lon", int(2)),
            ("old.lat", int(1)),
            ("old.lon", int(2)),
        ]),
    );
}

#[tokio::test]
async fn a_member_cannot_belong_to_two_fields() {
    #[derive(Entity)]
    struct Twice {
        #[datastore(legacy_name = "geo.lat")]
        lat: i64,
        geo: Geo,
    }
    let it = Existing::<Twice>::new([("geo.lat", int(1))]).await;
    it.refuses(|it| it.lat = 2, "property \"geo.lat\": both").await;
}
