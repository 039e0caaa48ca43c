//! Audits the models that the tool wrote for the data of `write_ndb.py` and `write_node.js`.
//! `scripts/check-cli` puts it beside them, and compiles it.

#![deny(warnings)]

pub mod models;

use std::collections::BTreeSet;

use typed_datastore::jobs::Flaw;
use typed_datastore::{Datastore, Entity, Result};

/// `gaps` are the indexed properties that the writers left out of the index in some entities. No
/// model can mend that, so there the audit must say so, and be clean after a reindex.
async fn check<T: Entity>(db: &Datastore, rows: u64, gaps: &[&str]) -> Result<()> {
    let report = db.audit::<T>().await?;
    let others = [Flaw::Undeclared, Flaw::Missing, Flaw::NotIndexed];
    assert!(
        report.rows == rows && report.findings.iter().all(|it| others.contains(&it.flaw)),
        "{report}"
    );
    let unindexed = report.findings.iter().filter(|it| it.flaw == Flaw::NotIndexed);
    let unindexed = BTreeSet::from_iter(unindexed.map(|it| it.property.as_str()));
    assert_eq!(unindexed, BTreeSet::from_iter(gaps.iter().copied()), "{report}");
    if !gaps.is_empty() {
        db.reindex::<T>(T::KIND).await?;
    }
    let report = db.audit::<T>().await?;
    assert!(report.is_clean(), "{report}");
    println!("{}: {rows} entities pass the audit", T::KIND);
    Ok(())
}

/// A model that is not `shared`, so that the tool has a catalog to show.
#[derive(Entity)]
struct Task {
    #[datastore(index)]
    done: bool,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let db = Datastore::from_env().await?;
    db.create(Task { done: false }).await?;
    check::<models::Animal>(&db, 24, &[]).await?;
    check::<models::Shift>(&db, 12, &[]).await?;
    check::<models::Keeper>(&db, 12, &["addedLater"]).await?;
    let gaps = ["home.city", "home.geo", "legacy", "sometimesIndexed", "visits.stars"];
    check::<models::Event>(&db, 30, &gaps).await
}
