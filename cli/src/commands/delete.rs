//! `delete`.

use std::io::{Write, stderr, stdin};

use typed_datastore::jobs::{Job, Scan, Summary};
use typed_datastore::{Datastore, Kind};

use super::list::kinds_in;
use super::query::count_of;
use crate::args::{Delete, Target};
use crate::failure::{Failure, Result, Status};
use crate::terminal::note;
use crate::{progress, show};

pub async fn delete(db: &Datastore, target: &Target, args: Delete) -> Result {
    let kinds = doomed_kinds(db, target, &args).await?;
    note(format_args!("In {} of {}:", show::namespace(db.namespace_name()), target.describe(db)));
    let mut total = 0;
    for kind in &kinds {
        let count = count_of(db.records(kind)).await?;
        note(format_args!("  {} of the kind {:?}", show::entities(count), kind.as_str()));
        total += count;
    }
    if total == 0 {
        note("There is nothing to delete.");
        return Ok(());
    }
    if !args.yes {
        confirm(total)?;
    }
    let doomed = Doomed { db, target, kinds: &kinds, total };
    let Summary { changed, spared, .. } = match &args.kind {
        Some(kind) => {
            let name = show::clipped(format!("typed-datastore delete {kind}"), 200);
            // A run that resumed would count what an earlier one deleted.
            db.forget_job(&name).await?;
            let summary = doomed.delete(args.pace.apply(db.records(kind).delete(&name))?).await?;
            if let Err(error) = db.forget_job(&name).await {
                note(format_args!("warning: the record of the job {name:?} stays: {error}"));
            }
            summary
        }
        None => doomed.delete(args.pace.apply(db.delete_namespace(db.namespace_name()))?).await?,
    };
    note(format_args!("Deleted {}.", show::entities(changed)));
    if spared > 0 {
        let message = format!("{} changed meanwhile, and may still exist", show::entities(spared));
        return Err(Failure::new(Status::Partial, message));
    }
    Ok(())
}

async fn doomed_kinds(db: &Datastore, target: &Target, args: &Delete) -> Result<Vec<Kind>> {
    let refuse = |reason| Err(Failure::new(Status::Usage, reason));
    match &args.kind {
        Some(kind)
            if ["TypedDatastoreCatalog", "TypedDatastoreUnique"].contains(&kind.as_str()) =>
        {
            refuse("the library keeps indexes and unique values right by that kind, so it stays")
        }
        Some(kind) => Ok(vec![kind.clone()]),
        None if target.namespace.as_deref().is_none_or(str::is_empty) => {
            refuse("--all-kinds needs a --namespace other than the default one")
        }
        None => kinds_in(db, target).await?.into_iter().map(|it| Ok(Kind::legacy(it)?)).collect(),
    }
}

fn confirm(total: u64) -> Result {
    write!(stderr(), "Delete {}? Type yes: ", show::entities(total))?;
    let mut answer = String::new();
    stdin().read_line(&mut answer)?;
    if answer.trim().eq_ignore_ascii_case("yes") {
        return Ok(());
    }
    note("");
    Err(Failure::new(Status::Declined, "nothing was deleted. --yes deletes without asking"))
}

/// What was counted before the delete.
struct Doomed<'a> {
    db: &'a Datastore,
    target: &'a Target,
    kinds: &'a [Kind],
    total: u64,
}

impl Doomed<'_> {
    /// A job that fails does not know how much of its last batches went, so this counts again.
    async fn delete(&self, job: Job<Scan<'static>>) -> Result<Summary> {
        let failure = match progress::run("Deleting", job).await {
            Ok(summary) => return Ok(summary),
            Err(error) => Failure::from(error),
        };
        let total = show::entities(self.total);
        let extent = match self.left().await.map(|left| self.total.saturating_sub(left)) {
            Ok(0) if !failure.is_partial() => return Err(failure.advising("Nothing was deleted.")),
            Ok(deleted) => format!("Deleted {deleted} of {total}."),
            Err(_) => format!("Some of the {total} may be gone, and the rest cannot be counted."),
        };
        Err(failure.with_status(Status::Partial).advising(&format!("{extent} Run it again.")))
    }

    async fn left(&self) -> Result<u64> {
        // Deletes may still be on their way, and only `close` waits for those.
        self.db.close().await;
        let db = self.target.connect().await?;
        let mut left = 0;
        for kind in self.kinds {
            left += count_of(db.records(kind)).await?;
        }
        Ok(left)
    }
}
