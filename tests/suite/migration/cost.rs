//! Meters each phase, and holds the manual's table to the result.

use std::fmt::Write;

use typed_datastore::{Meter, Result};

use super::*;
use crate::support::embedded;

const ENTITIES: i64 = 1000;

/// Reads, writes and deletes for each of `per` entities.
async fn cell<T>(meter: &Meter, per: i64, call: impl IntoFuture<Output = Result<T>>) -> String {
    let before = meter.cost();
    call.await.unwrap();
    let after = meter.cost();
    let counts = [
        (after.reads - before.reads, "R"),
        (after.writes - before.writes, "W"),
        (after.deletes - before.deletes, "D"),
    ];
    let each = counts.map(|(count, unit)| ((count as f64 / per as f64).round(), unit));
    let billed = each.iter().filter(|(count, _)| *count > 0.0);
    Vec::from_iter(billed.map(|(count, unit)| format!("{count}{unit}"))).join(" ")
}

/// The cells for `id`, which is as the row's title says, and for `id + 1`, which is alike.
async fn calls(meter: &Meter, migration: &Migration<NewKind>, id: i64) -> String {
    let (fresh, query) =
        (key(ENTITIES + 1), migration.query(|old| old.limit(1), |new| new.limit(1)));
    let cells = [
        cell(meter, 1, migration.get(&key(id))).await,
        cell(meter, 1, migration.get(&fresh)).await,
        cell(meter, 1, migration.put(&key(id), &client(id, 0))).await,
        cell(meter, 1, migration.update(&key(id + 1), |it| it.total += 1)).await,
        cell(meter, 1, migration.insert(&fresh, client(1, 0))).await,
        cell(meter, 1, migration.delete(&fresh)).await,
        cell(meter, 1, query.page(1, None)).await,
    ];
    cells.join(" | ")
}

#[tokio::test]
async fn the_manual_states_what_is_metered() {
    let (db, meter) = embedded().1.metered();
    let migration = start::<NewKind>(&db, ENTITIES).await;
    let (mut online, mut jobs) = (String::new(), String::new());
    let mut row = async |title: &str, id| {
        writeln!(online, "| {title} | {} |", calls(&meter, &migration, id).await).unwrap()
    };
    let mut job_row = async |title: &str| {
        let backfill = cell(&meter, ENTITIES, migration.backfill()).await;
        let verify = cell(&meter, ENTITIES, migration.verify()).await;
        writeln!(jobs, "| {title} | {backfill} | {verify} |").unwrap()
    };

    row("`OldOnly`", 1).await;
    enter(&migration, Phase::DualWrites).await;
    migration.backfill().await.unwrap();
    migration.roll_back().await.unwrap();
    job_row("`OldOnly`, after a rollback").await;
    enter(&migration, Phase::DualWrites).await;
    row("`DualWrites`", 1).await;
    job_row("`DualWrites`").await;
    enter(&migration, Phase::ParallelReads).await;

    row("`ParallelReads`, not yet moved", 1).await;
    row("`ParallelReads`, moved", 1).await;
    job_row("`ParallelReads`").await;
    migration.enter(Phase::NewOnly).await.unwrap();
    row("`NewOnly`", 1).await;

    let manual = include_str!("../../../docs/migration.md");
    assert!(manual.contains(&online) && manual.contains(&jobs), "metered:\n{online}\n{jobs}");
}
