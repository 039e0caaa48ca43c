//! Filters, orders, projections and metadata. `differential` combines them at random.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use typed_datastore::{
    Datastore, Entity, Error, ErrorKind, Filter, Key, Kind, Projection, Query, Record, Rpc, key,
};

use crate::support::*;

#[derive(Entity, Debug, Clone, PartialEq)]
pub struct Task {
    #[datastore(index)]
    pub n: i64,
    #[datastore(index)]
    pub name: String,
    #[datastore(index)]
    pub score: f64,
    #[datastore(index)]
    pub bonus: Option<i64>,
    #[datastore(index)]
    pub tags: Vec<i64>,
    #[datastore(index(unsharded))]
    pub at: SystemTime,
}

pub fn task(n: i64) -> Task {
    Task {
        n,
        name: format!("task {n}"),
        score: n as f64 / 2.0,
        bonus: (n % 3 != 0).then_some(n % 3),
        tags: vec![n, n + 1],
        at: UNIX_EPOCH + Duration::from_micros(n as u64),
    }
}

pub fn task_key(n: i64) -> Key<Task> {
    Key::hashed(&n.to_string()).unwrap()
}

pub async fn store_tasks(db: &Datastore, count: i64) {
    let tasks: Vec<_> = (0..count).map(|n| (task_key(n), task(n))).collect();
    db.put_all(tasks.iter().map(|(key, task)| (key, task))).await.unwrap();
}

pub async fn with_tasks(count: i64) -> Datastore {
    let db = db().await;
    store_tasks(&db, count).await;
    db
}

pub async fn numbers(query: Query<Task>) -> Vec<i64> {
    collect(query.stream()).await.iter().map(|task| task.n).collect()
}

async fn matching(db: &Datastore, filter: Filter<Task>) -> Vec<i64> {
    let mut found = numbers(db.query().filter(filter)).await;
    found.sort();
    found
}

#[derive(Projection, Debug, PartialEq)]
#[datastore(of = Task)]
struct Stamp {
    n: i64,
    at: SystemTime,
}

#[tokio::test]
async fn every_kind_of_filter_finds_its_rows() {
    let (db, f) = (with_tasks(12).await, Task::fields());
    let cases = [
        (f.n().gt(2).and(f.score().lt(2.5)), vec![3, 4]),
        (f.n().eq(1).or(f.name().eq("task 7")), vec![1, 7]),
        (f.n().is_in([5, 3, 5, 99]), vec![3, 5]),
        (f.n().not_in(1..=10), vec![0, 11]),
        (f.n().not_in(0..=10), vec![11]),
        (f.n().ne(1).and(f.n().lt(3)), vec![0, 2]),
        (f.name().starts_with("task 1"), vec![1, 10, 11]),
        (f.tags().contains(4), vec![3, 4]),
        (f.tags().contains(4).and(f.tags().contains(5)), vec![4]),
        (f.tags().contains_any([0, 1, 12]), vec![0, 1, 11]),
        (f.bonus().is_null(), vec![0, 3, 6, 9]),
        (f.bonus().is_not_null().and(f.n().lt(4)), vec![1, 2]),
        (f.key().is_in([task_key(2), task_key(8)]), vec![2, 8]),
        // The service takes neither two exclusions, nor NOT IN beside IN.
        (f.n().ne(1).and(f.n().ne(2)).and(f.n().lt(4)), vec![0, 3]),
        (f.n().not_in([1, 2]).and(f.bonus().is_in([1, 2])), vec![4, 5, 7, 8, 10, 11]),
    ];
    for (at, (filter, expected)) in cases.into_iter().enumerate() {
        assert_eq!(matching(&db, filter.clone()).await, expected, "case {at}");
        let count = db.transaction(async |tx| {
            Ok::<_, Error>(numbers(tx.query().filter(filter.clone())).await.len())
        });
        assert_eq!(count.await.unwrap(), expected.len(), "case {at}");
    }
}

#[tokio::test]
async fn empty_lists_mean_nothing_or_everything() {
    let ((engine, db), f) = (embedded(), Task::fields());
    store_tasks(&db, 3).await;
    assert!(matching(&db, f.n().is_in(0..0)).await.is_empty());
    assert_eq!(db.query().filter(Filter::<Task>::any([])).count().await.unwrap(), 0);
    assert_eq!(engine.count(Rpc::RunQuery) + engine.count(Rpc::RunAggregationQuery), 0);
    assert_eq!(matching(&db, f.n().is_in(0..0).or(f.n().eq(1))).await, [1]);
    assert_eq!(matching(&db, f.n().not_in(0..0)).await, [0, 1, 2]);
    assert_eq!(numbers(db.query().filter(None).order(f.n().desc())).await, [2, 1, 0]);
}

#[tokio::test]
async fn long_lists_are_split_and_merged_in_order_with_each_row_once() {
    let (db, f) = (with_tasks(100).await, Task::fields());
    // Ties in `bonus` span the parts, and a task's two tags can be in different parts.
    let query = db.query::<Task>().filter(f.tags().contains_any(0..70)).order(f.bonus().desc());
    let mut expected: Vec<_> = (0..70).collect();
    expected.sort_by_key(|&n| (std::cmp::Reverse(task(n).bonus), task_key(n)));
    assert_eq!(numbers(query.clone()).await, expected);
    let paged = crate::paging::pages(&query, 9).await;
    assert_eq!(paged.iter().flatten().map(|task| task.n).collect::<Vec<_>>(), expected);

    let query = db.query::<Task>().filter(f.n().not_in(2..98)).order(f.n().desc());
    assert_eq!(numbers(query).await, [99, 98, 1, 0]);
}

#[tokio::test]
async fn each_part_of_a_long_or_keeps_the_order() {
    let (db, f) = (with_tasks(70).await, Task::fields());
    let late = (30..62).map(|n| f.score().gt(f64::from(n)));
    let query = db.query::<Task>().filter(f.n().lt(2).or(Filter::any(late))).order(f.n().asc());
    assert_eq!(numbers(query).await, (0..2).chain(61..70).collect::<Vec<_>>());
}

#[tokio::test]
async fn what_no_index_can_answer_is_refused() {
    let (db, f) = (with_tasks(3).await, Task::fields());
    let long = db.query::<Task>().filter(f.n().is_in(0..40));
    for (query, reason) in [
        (long.clone().order(f.tags().element().asc()), "is in a list"),
        (long.distinct(f.tags().element()), "`distinct`"),
        (db.query().filter(f.n().is_in(0..3001)), "3001 alternatives"),
        (db.query().ancestor(&task_key(1)).ancestor(&task_key(2)), "one ancestor"),
    ] {
        let error = query.first().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidQuery);
        assert!(error.to_string().contains(reason), "{error}");
    }
}

#[tokio::test]
async fn a_query_of_records_is_split_and_merged_in_order() {
    let db = with_tasks(50).await;
    let query = db
        .records(&Kind::new("Task").unwrap())
        .filter(Record::field("n").is_in((0..40).map(typed_datastore::Value::Integer)));
    let rows = collect(query.clone().order(Record::field("score").desc()).stream()).await;
    assert!(rows.iter().map(|row| row.get("n").unwrap().to::<i64>().unwrap()).eq((0..40).rev()));
}

#[tokio::test]
async fn whole_floats_and_nanoseconds_are_filtered_as_they_were_stored() {
    let (db, f) = (db().await, Task::fields());
    let at = UNIX_EPOCH + Duration::from_nanos(1_700_000_000_123_456_789);
    db.create_all([Task { score: 2.5, at, ..task(1) }, Task { score: 6.0, ..task(2) }])
        .await
        .unwrap();
    assert_eq!(matching(&db, f.score().gt(1.0)).await, [1, 2]);
    assert_eq!(matching(&db, f.at().eq(at)).await, [1]);

    // The equality fixes the projected time, which is then not asked of the service.
    let rounded = Stamp { n: 1, at: at - Duration::from_nanos(789) };
    let query = db.query::<Task>().filter(f.at().eq(at));
    assert_eq!(query.clone().project().first().await.unwrap().as_ref(), Some(&rounded));
    assert_eq!(query.filter(f.n().eq(1)).project().first().await.unwrap(), Some(rounded));
}

#[tokio::test]
async fn a_projection_has_the_same_rows_when_whole_entities_stand_in_for_it() {
    let (fixture, f) = (Fixture::new().await, Task::fields());
    store_tasks(&fixture.db, 3).await;

    let expected: Vec<_> = (0..3).map(|n| Stamp { n, at: task(n).at }).collect();
    for filter in [f.n().ge(0), f.n().is_in(0..5), f.n().is_in(0..50)] {
        let query = fixture.db.query::<Task>().filter(filter).order(f.n().asc());
        assert_eq!(collect(query.project::<Stamp>().stream()).await, expected);
    }
}

#[tokio::test]
async fn distinct_keeps_the_first_row_of_each_value_and_a_repeated_order_is_ignored() {
    let (db, f) = (with_tasks(9).await, Task::fields());
    let sorted = db.query::<Task>().order(f.bonus().asc()).order(f.bonus().desc());
    let query = sorted.order(f.n().desc()).distinct(f.bonus()).distinct(f.bonus());
    assert_eq!(numbers(query).await, [6, 7, 8]);
}

#[tokio::test]
async fn a_transaction_can_delete_what_it_found_but_not_query_what_it_wrote() {
    let db = with_tasks(5).await;
    let refused = db.transaction(async |tx| {
        tx.delete_all(collect(tx.query::<Task>().keys().limit(3).stream()).await)?;
        Ok::<_, Error>(kind_of(tx.query::<Task>().first().await))
    });
    assert_eq!(refused.await.unwrap(), ErrorKind::Misuse);
    assert_eq!(db.query::<Task>().count().await.unwrap(), 2);
}

#[tokio::test]
async fn the_entities_that_a_page_refers_to_take_one_lookup() {
    #[derive(Entity)]
    struct Link {
        to: Key<Task>,
        also: Option<Key<Task>>,
    }
    let (engine, db) = embedded();
    store_tasks(&db, 3).await;
    let link = |n: i64| Link { to: task_key(n % 3), also: (n == 0).then(|| key!(Task, "gone")) };
    db.create_all((0..20).map(link)).await.unwrap();
    let links = db.query::<Link>().page(20, None).await.unwrap().items;
    let before = engine.usage();
    let tasks = db.get_referenced(&links, |it| it.also.iter().chain([&it.to])).await.unwrap();
    assert_eq!((engine.count(Rpc::Lookup), (engine.usage() - before).reads), (1, 4));
    assert_eq!((tasks.len(), tasks[&task_key(2)].n), (3, 2));
}

#[tokio::test]
async fn explain_gives_the_plan_and_analysis_the_figures() {
    let ((engine, db), f) = (embedded(), Task::fields());
    store_tasks(&db, 20).await;
    let (query, before) = (db.query::<Task>().filter(f.n().ge(5)), engine.usage());
    let plan = query.explain().await.unwrap();
    assert_eq!((plan.indexes_used.len(), plan.rows, (engine.usage() - before).reads), (1, 0, 1));
    assert!(plan.indexes_used[0].contains("n ASC"), "{plan:?}");
    let run = query.explain_analyze().await.unwrap();
    assert_eq!((run.rows, run.reads, run.index_entries_scanned), (15, 15, 15));
    assert_eq!(query.limit(4).explain_analyze().await.unwrap().rows, 4);
    let split = db.query::<Task>().filter(f.n().is_in(-20..15));
    assert_eq!(split.explain_analyze().await.unwrap().rows, 15);
}
