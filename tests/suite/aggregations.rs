//! Counts, sums and averages.

use typed_datastore::{Aggregate, Error, ErrorKind, Filter, Rpc};

use crate::queries::{Task, store_tasks, task, with_tasks};
use crate::support::*;

#[tokio::test]
async fn figures_skip_nulls_and_keep_their_bounds() {
    let (db, f) = (with_tasks(9).await, Task::fields());
    let all = db.query::<Task>();
    assert_eq!(all.count_up_to(4).await.unwrap(), 4);
    assert_eq!(all.count_up_to(0).await.unwrap(), 0);
    assert_eq!(all.count_up_to(u64::MAX).await.unwrap(), 9);
    assert_eq!(all.clone().limit(5).count().await.unwrap(), 5);
    assert_eq!(all.clone().order(f.n().desc()).limit(2).sum(f.n()).await.unwrap(), 15);
    assert_eq!(all.sum(f.score()).await.unwrap(), 18.0);
    let mean = db.transaction(async |tx| tx.query::<Task>().avg(f.bonus()).await);
    assert_eq!(mean.await.map_err(|error: Error| error.kind()), Ok(Some(1.5)));
    for none in [f.n().gt(99), f.n().is_in(0..0), f.n().is_in(50..99)] {
        let figures = (Aggregate::count(), f.score().sum(), f.bonus().avg());
        assert_eq!(all.clone().filter(none).aggregate(figures).await.unwrap(), (0, 0.0, None));
    }
}

#[tokio::test]
async fn a_limit_takes_the_same_rows_for_a_sum_as_for_a_page_where_they_tie() {
    let (db, f) = (with_tasks(12).await, Task::fields());
    for limit in 1..4 {
        let query = db.query::<Task>().order(f.bonus().asc()).limit(limit);
        let sum: i64 = collect(query.stream()).await.iter().map(|task| task.n).sum();
        assert_eq!(query.sum(f.n()).await.unwrap(), sum);
    }
}

#[tokio::test]
async fn many_exclusions_on_one_field_count_as_one() {
    let (db, f) = (with_tasks(40).await, Task::fields());
    let odd = Filter::all((0..20).map(|n| f.n().ne(2 * n)));
    assert_eq!(db.query::<Task>().filter(odd).count().await.unwrap(), 20);
}

#[tokio::test]
async fn five_figures_take_one_rpc() {
    let ((engine, db), f) = (embedded(), Task::fields());
    store_tasks(&db, 5).await;
    let figures =
        (Aggregate::count(), Aggregate::count_up_to(2), f.n().sum(), f.n().avg(), f.score().sum());
    let found = db.metered().0.query::<Task>().aggregate(figures).await.unwrap();
    assert_eq!((found, engine.count(Rpc::RunAggregationQuery)), ((5, 2, 10, Some(2.0), 5.0), 1));
}

#[tokio::test]
async fn the_parts_of_a_long_list_add_up() {
    let (db, f) = (with_tasks(80).await, Task::fields());
    let query = db.query::<Task>().filter(f.n().is_in(0..63));
    let figures = (Aggregate::count(), f.bonus().sum(), f.bonus().avg(), f.score().avg());
    assert_eq!(query.aggregate(figures).await.unwrap(), (63, 63, Some(1.5), Some(15.5)));
    assert_eq!(query.clone().limit(40).count().await.unwrap(), 40);
    assert_eq!(query.order(f.n().desc()).limit(2).sum(f.n()).await.unwrap(), 62 + 61);
    assert_eq!(db.query().filter(f.n().not_in(1..78)).sum(f.n()).await.unwrap(), 78 + 79);
}

#[tokio::test]
async fn an_entity_that_matches_twice_is_counted_and_summed_once() {
    let (db, f) = (with_tasks(50).await, Task::fields());
    for (filter, count) in [
        (f.tags().contains_any([3, 4]), 3),
        (f.tags().contains_any(0..40), 40),
        (f.tags().element().lt(10), 10),
        (f.n().is_in(0..25).or(f.score().is_in((0..10).map(f64::from))), 25),
    ] {
        let query = db.query::<Task>().filter(filter);
        assert_eq!(query.count().await.unwrap(), count);
        assert_eq!(query.count_up_to(2).await.unwrap(), 2);
        let sum: i64 = collect(query.stream()).await.iter().map(|task| task.n).sum();
        assert_eq!(query.sum(f.n()).await.unwrap(), sum);
    }
    assert_eq!(db.query().filter(f.tags().contains(4)).sum(f.n()).await.unwrap(), 7);
}

#[tokio::test]
async fn a_sum_of_integers_is_exact_or_an_error() {
    let (db, f) = (db().await, Task::fields());
    let with = |n, bonus| Task { bonus: Some(bonus), ..task(n) };
    db.create_all([with(0, i64::MAX), with(1, 1), with(40, -5000)]).await.unwrap();
    let sum = async |filter| db.query::<Task>().filter(filter).sum(f.bonus()).await;
    assert_eq!(kind_of(sum(f.n().is_in([0, 1])).await), ErrorKind::Decode);
    // The first part is rounded, and the total would fit.
    assert_eq!(kind_of(sum(f.n().is_in(0..50)).await), ErrorKind::Decode);
    assert_eq!(sum(f.n().is_in((2..50).chain([0]))).await.unwrap(), i64::MAX - 5000);
}
