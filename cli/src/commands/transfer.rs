//! `dump` and `load`.

use std::fs;
use std::io::Write;
use std::path::Path;

use typed_datastore::jobs::Summary;
use typed_datastore::{Datastore, ErrorKind, Kind};

use super::list::unlisted;
use crate::args::{Dump, Load, Target};
use crate::connect::open_dump;
use crate::failure::{Failure, Result, Status};
use crate::terminal::{Stdout, note};
use crate::{progress, show};

pub async fn dump(db: &Datastore, target: &Target, args: Dump) -> Result {
    let db = args.at.map_or(db.clone(), |time| db.at(time));
    if args.all_namespaces {
        db.namespaces().first().await.map_err(|error| unlisted(error, target))?;
    }
    let has_no_clock = |error: typed_datastore::Error| error.kind() == ErrorKind::Config;
    if target.is_emulator() && db.service_time().await.is_err_and(has_no_clock) {
        note(
            "This emulator has no snapshots, so the dump may hold writes that are made meanwhile.",
        );
    }
    let Summary { rows, .. } = match &args.output {
        Some(path) => write_file(&db, target, &args, path).await?,
        None => write(&db, &args, Stdout).await?,
    };
    let place = if args.all_namespaces {
        "all namespaces".into()
    } else {
        show::namespace(db.namespace_name())
    };
    note(format_args!("Dumped {} from {place}.", show::entities(rows)));
    Ok(())
}

async fn write(db: &Datastore, args: &Dump, output: impl Write + Send) -> Result<Summary> {
    for kind in args.kinds.iter().filter(|_| !args.all_namespaces) {
        // Most likely it is misspelt, and the dump would lack the kind that was meant.
        if db.records(kind).keys().first().await?.is_none() {
            note(format_args!("warning: there is no entity of the kind {:?}", kind.as_str()));
        }
    }
    let job = args.pace.apply(db.dump(&args.kinds, output))?;
    let job = if args.all_namespaces { job.all_namespaces() } else { job };
    Ok(progress::run("Dumping", job).await?)
}

/// A dump that fails leaves the last one as it was.
async fn write_file(db: &Datastore, target: &Target, args: &Dump, path: &Path) -> Result<Summary> {
    let in_file = |error: std::io::Error| Failure::from(error).in_file(path);
    if fs::metadata(path).is_ok_and(|it| !it.is_file()) {
        // A device or a pipe, which must not be replaced.
        return write(db, args, fs::File::create(path).map_err(in_file)?).await;
    }
    let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path)).map_err(in_file)?;
    if target.file.as_ref().is_some_and(|it| fs::canonicalize(it).is_ok_and(|it| it == path)) {
        return Err(Failure::new(
            Status::Usage,
            "--output cannot be the --file, which never changes",
        ));
    }
    let folder = path.parent().unwrap_or(&path);
    let mut file =
        tempfile::Builder::new().prefix(".dump-").tempfile_in(folder).map_err(in_file)?;
    let summary = write(db, args, &mut file).await?;
    file.as_file().sync_all().map_err(in_file)?;
    file.persist(&path).map_err(|it| in_file(it.error))?;
    Ok(summary)
}

pub async fn load(db: &Datastore, target: &Target, args: Load) -> Result {
    let in_file = |failure: Failure| failure.in_file(&args.input);
    let job = args.pace.apply(db.load(open_dump(&args.input).map_err(in_file)?))?;
    let job = if target.namespace.is_none() { job.all_namespaces() } else { job };
    let job = if args.overwrite { job.overwrite() } else { job };
    let Summary { changed, spared, kinds, .. } =
        progress::run("Loading", job).await.map_err(|error| in_file(error.into()))?;
    note(format_args!("Stored {} in {}.", show::entities(changed), target.describe(db)));
    if spared > 0 {
        let spared = show::entities(spared);
        note(format_args!(
            "Skipped {spared} with a key that is taken. --overwrite replaces those, except for a migration's phase."
        ));
    }
    advise_reindex(db, &kinds).await;
    Ok(())
}

async fn advise_reindex(db: &Datastore, kinds: &[Kind]) {
    let mut uncataloged = Vec::new();
    for kind in kinds.iter().filter(|kind| !kind.as_str().starts_with("TypedDatastore")) {
        // The load has succeeded, so a catalog that cannot be read only costs needless advice.
        if db.indexes_of(kind).await.unwrap_or_default().is_empty() {
            uncataloged.push(format!("{:?}", kind.as_str()));
        }
    }
    if !uncataloged.is_empty() {
        note(format_args!(
            "No catalog lists an index of {}. Run `reindex` before you use a Rust model of those \
             that has a unique, sharded, scoped or expiry index.",
            uncataloged.join(", ")
        ));
    }
}
