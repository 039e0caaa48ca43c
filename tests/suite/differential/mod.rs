//! Random queries give the rows of a plain model, on the embedded engine and on the emulator alike.
//! Of those that are drawn with no regard to the service's rules, both refuse the same ones.
//!
//! Where an emulator departs from the service's documentation, the comparison steps around it:
//!
//! | Emulator | Fault | Here |
//! |---|---|---|
//! | Firestore | Breaks ties in the direction of the last order | No order among ties was asked for, so they are sets |
//! | Firestore | Returns a row for each matching element of a list | The client drops repeats |
//! | Firestore | Finds nothing for an equality and a NOT IN on one list | Not drawn |
//! | Firestore | Compares blobs and strings as one type | A typed field has one type |
//! | Firestore | Does not find -0.0 equal to 0.0 | Not drawn |
//! | Firestore | Drops entities that lack a property sorted after the key | The client sends no such order |
//! | Firestore | Repeats a group, or fails, when `distinct` is paged with a further or a descending order | Not drawn |
//! | Firestore | Refuses its own cursor for a projection in key order | The client reads whole entities |
//! | Firestore | Ignores a first order on a property with both `=` and IN, which the engine holds to the rule on inequalities | Not drawn |
//! | Legacy | Has the rules of the old Datastore | Its refusals are not compared |
//! | Legacy | Indexes an empty list | Not stored |
//! | Legacy | Ignores orders beside an equality on the key | Not drawn |
//! | Legacy | Repeats rows of a projection that is sorted on a list | The client reads whole entities |
//! | Legacy | Fails to page a range on a list | Read as one page |
//! | Legacy | Wants a column twice in the index for `distinct` with a range | Not drawn |

mod case;
mod data;
mod expected;
mod index_file;

use std::collections::HashSet;

use futures::StreamExt;
use typed_datastore::{Aggregate, Datastore, ErrorKind, Key, Query, Result, Row};

use self::case::{Case, Rows};
use self::data::{Brief, Column, Indexed, Item};
use crate::support::{Backend, backend, db};

const CASES: usize = 900;
const UNRULY_CASES: usize = 150;

async fn read<R: Row<Entity = Item>>(query: Query<Item, R>, page: Option<usize>) -> Result<Vec<R>> {
    let Some(size) = page else { return futures::TryStreamExt::try_collect(query.stream()).await };
    let (mut rows, mut token) = (Vec::new(), None);
    loop {
        let page = query.page(size, token.as_ref()).await?;
        assert!(page.items.len() == size || page.next.is_none(), "only the last page is short");
        assert!(!page.items.is_empty() || token.is_none(), "a token leads to a row");
        rows.extend(page.items);
        token = page.next;
        if token.is_none() {
            return Ok(rows);
        }
    }
}

/// The keys of the rows, and the rows themselves if they are projections.
async fn run(case: &Case, db: &Datastore) -> Result<(Vec<Key<Item>>, Vec<Brief>)> {
    let query = case.query(db);
    Ok(match case.rows {
        Rows::Keys => (read(query.keys(), case.page).await?, Vec::new()),
        Rows::Entities => {
            let rows = read(query, case.page).await?;
            (rows.iter().map(|row| row.key().clone()).collect(), Vec::new())
        }
        Rows::Briefs => {
            let rows = read(query.project::<Brief>(), case.page).await?;
            (rows.iter().map(|row| row.key.clone()).collect(), rows)
        }
    })
}

type Verdict = Result<(), Box<dyn std::error::Error>>;

fn same<T: PartialEq + std::fmt::Debug>(what: &str, found: T, expected: T) -> Verdict {
    let message = || format!("{what}: found {found:?}, expected {expected:?}").into();
    (found == expected).then_some(()).ok_or_else(message)
}

async fn check_rows(case: &Case, db: &Datastore, items: &[Indexed]) -> Verdict {
    let item = |key: &Key<Item>| items.iter().find(|item| item.key == *key).unwrap();
    let (keys, briefs) = run(case, db).await?;
    same("different rows", HashSet::<&Key<Item>>::from_iter(&keys).len(), keys.len())?;
    same("a row that does not match", keys.iter().find(|key| !case.returns(item(key))), None)?;
    same("places", keys.iter().map(|key| case.place(item(key))).collect(), case.places(items))?;
    briefs.into_iter().try_for_each(|brief| {
        let one = |column| item(&brief.key).of(column)[0];
        let expected =
            (one(Column::Maybe), data::time(one(Column::Time)), data::text(one(Column::Text)));
        same("projection", (brief.maybe, brief.time, brief.text), expected)
    })
}

async fn check_figures(case: &Case, db: &Datastore, items: &[Indexed]) -> Verdict {
    let count = items.iter().filter(|item| case.matches(item, &[])).count();
    let expected = count.min(case.limit.unwrap_or(count)) as u64;
    same("count", case.query(db).count().await?, expected)?;

    let on_list = case.leaves().any(|leaf| leaf.0 == Column::List)
        || case.orders.iter().any(|(column, _)| *column == Column::List);
    let may_overlap = case.filter.iter().any(|group| group.len() > 1);
    if case.limit.is_some() || on_list || may_overlap {
        return Ok(());
    }
    let rows: Vec<_> = items.iter().filter(|item| case.matches(item, &[Column::Maybe])).collect();
    let numbers: Vec<_> = rows.iter().filter_map(|item| item.of(Column::Maybe)[0]).collect();
    let sum: i64 = numbers.iter().sum();
    let avg = (!numbers.is_empty()).then(|| sum as f64 / numbers.len() as f64);
    let maybe = Item::fields().maybe();
    let found = case.query(db).aggregate((Aggregate::count(), maybe.sum(), maybe.avg())).await?;
    same("count, sum and avg", found, (rows.len() as u64, sum, avg))
}

/// The differences from the model on one backend.
async fn differences(cases: &[Case], db: &Datastore, on: Backend) -> Vec<String> {
    let items = &data::store(db, backend() != Backend::Legacy).await;
    let plural = cases.iter().filter(|case| case.places(items).len() >= 2).count();
    println!("{on:?}: {} queries, {plural} with two or more rows", cases.len());
    assert!(2 * plural >= cases.len());
    let check = |case| async move {
        let mut verdict = check_rows(case, db, items).await;
        if verdict.is_ok() && case.aggregated && !case.distinct {
            verdict = check_figures(case, db, items).await;
        }
        verdict
            .err()
            .map(|it| it.to_string())
            .map(|difference| format!("{on:?}: {difference:.400}\n  in {case:?}"))
    };
    let verdicts: Vec<_> = futures::stream::iter(cases).map(check).buffered(8).collect().await;
    verdicts.into_iter().flatten().collect()
}

/// Why the query is refused, if it is. It takes one round trip, or none.
async fn refusal(case: &Case, db: &Datastore) -> Option<typed_datastore::Error> {
    let query = case.query(db);
    match case.rows {
        _ if case.aggregated => query.aggregate(Item::fields().maybe().sum()).await.err(),
        Rows::Keys => query.keys().first().await.err(),
        Rows::Entities => query.first().await.err(),
        Rows::Briefs => query.project::<Brief>().first().await.err(),
    }
}

/// The queries that only one side refuses, or that fail in another way than by a refusal.
async fn unlike_refusals(engine: &Datastore, emulator: Option<&Datastore>) -> Vec<String> {
    let mut rng = fastrand::Rng::with_seed(2027);
    let cases = Vec::from_iter((0..UNRULY_CASES).map(|_| Case::draw_unruly(&mut rng)));
    let check = async |case: &Case| {
        let ours = refusal(case, engine).await;
        let theirs = match emulator {
            Some(emulator) => refusal(case, emulator).await,
            None => ours.clone(),
        };
        let kinds = [&ours, &theirs].map(|it| it.as_ref().map(|error| error.kind()));
        let agree = matches!(
            kinds,
            [None, None] | [Some(ErrorKind::InvalidQuery), Some(ErrorKind::InvalidQuery)]
        );
        (
            ours.is_some(),
            (!agree).then(|| format!("engine: {ours:?}, emulator: {theirs:?}\n  in {case:?}")),
        )
    };
    let verdicts: Vec<_> = futures::stream::iter(&cases).map(check).buffered(8).collect().await;
    let refused = verdicts.iter().filter(|(is_refused, _)| *is_refused).count();
    println!("{refused} of {} unruly queries are refused", cases.len());
    assert!((cases.len() / 10..cases.len() * 9 / 10).contains(&refused));
    verdicts.into_iter().filter_map(|(_, difference)| difference).collect()
}

fn cases(count: usize, basic: bool) -> Vec<Case> {
    let mut rng = fastrand::Rng::with_seed(2026);
    (0..count).map(|_| Case::draw(&mut rng, basic)).collect()
}

#[tokio::test]
async fn random_queries_give_the_rows_of_the_model() {
    let cases = cases(CASES, backend() == Backend::Legacy);
    let engine = Datastore::in_memory();
    let mut found = differences(&cases, &engine, Backend::Embedded).await;
    let mut emulator = None;
    // The hosted service would need more composite indexes for these than it allows.
    if matches!(backend(), Backend::Firestore | Backend::Legacy) {
        found.extend(differences(&cases, emulator.insert(db().await), backend()).await);
    }
    let emulator = emulator.filter(|_| backend() == Backend::Firestore);
    found.extend(unlike_refusals(&engine, emulator.as_ref()).await);
    found.sort_by_key(String::len);
    let shortest = found[..found.len().min(20)].join("\n");
    assert!(found.is_empty(), "{} differences, such as:\n{shortest}", found.len());
}
