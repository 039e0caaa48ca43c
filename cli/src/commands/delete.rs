//! `delete`.

use std::io::{Write, stderr, stdin};

use typed_datastore::jobs::Summary;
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
    let Summary { changed, spared, .. } = match &args.kind {
        Some(kind) => delete_kind(db, kind, &args).await?,
        None => {
            let job = db.delete_namespace(db.namespace_name());
            progress::run("Deleting", args.pace.apply(job)?).await?
        }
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

async fn delete_kind(db: &Datastore, kind: &Kind, args: &Delete) -> Result<Summary> {
    let name = show::clipped(format!("typed-datastore delete {kind}"), 200);
    // A run that resumed would miss what has since been stored in the ranges that it had done.
    db.forget_job(&name).await?;
    let summary =
        progress::run("Deleting", args.pace.apply(db.records(kind).delete(&name))?).await?;
    db.forget_job(&name).await?;
    Ok(summary)
}
