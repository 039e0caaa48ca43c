//! A query is right in every phase, or refused.

use typed_datastore::jobs::MigrationQuery;
use typed_datastore::{ErrorKind, Result};

use super::*;
use crate::support::{db, kind_of};

/// The IDs and points of all rows, by ID.
pub(super) async fn rows<C: Case>(
    query: &MigrationQuery<C>,
    size: usize,
) -> Result<Vec<(i64, i64)>> {
    let (mut rows, mut token) = (Vec::new(), None);
    loop {
        let page = query.page(size, token.as_ref()).await?;
        for (key, mut value) in page.items {
            rows.push((id_of(&key).unwrap(), *C::points(&mut value)));
        }
        let Some(next) = page.next else { break };
        token = Some(next.to_string().parse()?);
    }
    rows.sort_unstable();
    Ok(rows)
}

/// `is_counted` says whether a count works in the middle phases.
async fn is_right_throughout<C: Case>(
    migration: Migration<C>,
    query: MigrationQuery<C>,
    is_counted: bool,
) {
    let check = async |is_counted: bool| {
        assert_eq!(rows(&query, 2).await.unwrap(), [(1, 1), (9, 9), (17, 17)]);
        let wanted = if is_counted { Ok(3) } else { Err(ErrorKind::InvalidQuery) };
        assert_eq!(query.count().await.map_err(|error| error.kind()), wanted);
    };
    check(true).await;
    let early = query.page(1, None).await.unwrap().next;
    enter(&migration, Phase::DualWrites).await;
    migration.update(&C::key(9), |_| {}).await.unwrap();
    check(is_counted).await;
    migration.roll_back().await.unwrap();
    check(is_counted).await;
    fill(&migration).await;
    check(true).await;
    enter(&migration, Phase::DualWrites).await;
    fill(&migration).await;
    enter(&migration, Phase::ParallelReads).await;
    check(is_counted).await;
    migration.update(&C::key(9), |_| {}).await.unwrap();
    check(is_counted).await;
    fill(&migration).await;
    migration.enter(Phase::NewOnly).await.unwrap();
    check(true).await;
    assert_eq!(kind_of(query.page(1, early.as_ref()).await), ErrorKind::InvalidPageToken);
}

#[tokio::test]
async fn across_two_kinds() {
    let migration = start::<NewKind>(&db().await, 20).await;
    let query = migration.query(
        |old| old.filter(Customer::fields().user().eq(1)),
        |new| new.filter(Client::fields().user().eq(1)),
    );
    is_right_throughout(migration, query, true).await;
}

#[tokio::test]
async fn within_one_kind() {
    let migration = start::<SameKind>(&db().await, 20).await;
    let query = migration.query(
        |old| old.filter(Customer::fields().user().eq(1)),
        |new| new.filter(Rekeyed::fields().user().eq(1)),
    );
    is_right_throughout(migration, query, false).await;
}

#[tokio::test]
async fn a_limit_is_refused_while_one_kind_holds_both_schemes() {
    let migration = start::<SameKind>(&db().await, 3).await;
    let query = migration.query(|old| old.limit(2), |new| new.limit(2));
    assert_eq!(rows(&query, 5).await.unwrap().len(), 2);
    enter(&migration, Phase::DualWrites).await;
    assert_eq!(kind_of(query.page(5, None).await), ErrorKind::InvalidQuery);
}

#[tokio::test]
async fn it_is_refused_while_neither_side_has_every_entity() {
    let migration = start::<NewKind>(&db().await, 2).await;
    let query = migration.query(|old| old, |new| new);
    enter(&migration, Phase::DualWrites).await;
    enter(&migration, Phase::ParallelReads).await;
    assert_eq!(query.count().await.unwrap(), 2);
    migration.update(&key(1), |it| it.total = 10).await.unwrap();
    let error = query.page(5, None).await.unwrap_err();
    assert!(error.kind() == ErrorKind::InvalidQuery && error.to_string().contains("backfill"));
    fill(&migration).await;
    assert_eq!(rows(&query, 5).await.unwrap(), [(1, 10), (2, 2)]);
}
