//! `kinds` and `namespaces`.

use std::collections::BTreeSet;

use futures::TryStreamExt;
use typed_datastore::{Datastore, Error, ErrorKind, Record};

use crate::args::Target;
use crate::failure::{Failure, Result};
use crate::show;
use crate::terminal::{line, note};

pub async fn kinds(db: &Datastore, target: &Target) -> Result {
    let kinds = kinds_in(db, target).await?;
    if kinds.is_empty() {
        note(format_args!("There are no entities in {}.", show::namespace(db.namespace_name())));
    }
    Ok(kinds.iter().try_for_each(line)?)
}

/// The kinds, apart from the service's own.
pub async fn kinds_in(db: &Datastore, target: &Target) -> Result<BTreeSet<String>> {
    let mut kinds = match db.kinds().stream().map_ok(String::from).try_collect().await {
        Err(error) if is_not_emulated(&error, target) => {
            note("This emulator cannot list kinds, so they are found by reading every key.");
            let keys = db.query::<Record>().keys().stream();
            keys.map_ok(|key| key.kind().to_owned()).try_collect::<BTreeSet<_>>().await?
        }
        kinds => kinds?,
    };
    kinds.retain(|kind| !(kind.starts_with("__") && kind.ends_with("__")));
    Ok(kinds)
}

pub async fn namespaces(db: &Datastore, target: &Target) -> Result {
    let mut names = db.namespaces().stream();
    while let Some(name) = names.try_next().await.map_err(|error| unlisted(error, target))? {
        // No namespace has brackets in its name.
        line(if name.is_empty() { "(default)" } else { &name })?;
    }
    Ok(())
}

/// For the error of a call that lists the namespaces.
pub fn unlisted(error: Error, target: &Target) -> Failure {
    if !is_not_emulated(&error, target) {
        return error.into();
    }
    Failure::from(error).advising(
        "The Firestore emulator cannot list namespaces. Name each one with --namespace, or use the \
         legacy Datastore emulator, which can.",
    )
}

fn is_not_emulated(error: &Error, target: &Target) -> bool {
    target.is_emulator() && matches!(error.kind(), ErrorKind::Rejected | ErrorKind::InvalidQuery)
}
