//! Filters on a float field in which Node stored the whole numbers as integers.

use typed_datastore::Filter;

use super::*;

#[derive(Entity, Debug)]
#[datastore(shared)]
struct Reading {
    #[datastore(index)]
    value: f64,
}

#[tokio::test]
async fn a_filter_finds_both_forms_once_and_an_order_merges_them() {
    let fixture = Fixture::new().await;
    let integers = [i64::MIN, -2, 0, 2, 3].map(|it| (it as f64, int(it)));
    let doubles = [-1e300, -2.5, 2.0, 2.5, 1e300, f64::INFINITY].map(|it| (it, double(it)));
    let rows = Vec::from_iter((1..).zip(integers.into_iter().chain(doubles)));
    for (id, (_, stored)) in &rows {
        fixture.put_raw(&Key::<Reading>::from_id(*id).unwrap(), [("value", stored.clone())]).await;
    }
    let check = async |filter: Filter<Reading>, what: String, holds: &dyn Fn(f64) -> bool| {
        let query = fixture.db.query::<Reading>().filter(filter);
        let found = collect(query.stream()).await;
        let mut found = Vec::from_iter(found.iter().filter_map(|it| it.key().id()));
        found.sort();
        let expected = Vec::from_iter(rows.iter().filter(|it| holds(it.1.0)).map(|it| it.0));
        assert_eq!(found, expected, "{what}");
        assert_eq!(query.count().await.unwrap(), expected.len() as u64, "count of {what}");
    };
    let f = Reading::fields().value();
    for x in [f64::NEG_INFINITY, -1e300, -2.5, 0.0, 2.0, 2.25, 1e19, f64::INFINITY] {
        check(f.eq(x), format!("= {x:?}"), &|it| it == x).await;
        check(f.ne(x), format!("!= {x:?}"), &|it| it != x).await;
        check(f.lt(x), format!("< {x:?}"), &|it| it < x).await;
        check(f.le(x), format!("<= {x:?}"), &|it| it <= x).await;
        check(f.gt(x), format!("> {x:?}"), &|it| it > x).await;
        check(f.ge(x), format!(">= {x:?}"), &|it| it >= x).await;
    }
    check(f.gt(-2.25).and(f.le(2.5)), "a range".into(), &|it| -2.25 < it && it <= 2.5).await;
    check(f.is_in([2.0, -2.5]), "a set".into(), &|it| it == 2.0 || it == -2.5).await;

    let sorted = |order| fixture.db.query::<Reading>().order(order);
    let found = collect(sorted(f.asc()).stream()).await;
    assert!(found.len() == rows.len() && found.is_sorted_by_key(|it| it.value));
    assert!(sorted(f.doubles_only().asc()).first().await.is_ok());
}
