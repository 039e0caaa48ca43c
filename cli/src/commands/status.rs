//! `indexes` and `jobs`.

use typed_datastore::jobs::{JobState, JobStatus};
use typed_datastore::{Datastore, Kind};

use crate::failure::Result;
use crate::show;
use crate::terminal::{line, note, table};

pub async fn indexes(db: &Datastore, kind: &Kind) -> Result {
    let indexes = db.indexes_of(kind).await?;
    if indexes.is_empty() {
        note(format_args!(
            "No catalog lists an index of {:?}. A kind gets one from the first write or a `reindex` \
             of a Rust model that is not `shared`. To see what is indexed, use `profile`.",
            kind.as_str()
        ));
    }
    Ok(indexes.iter().try_for_each(line)?)
}

pub async fn jobs(db: &Datastore) -> Result {
    let rows = Vec::from_iter(db.jobs().await?.into_iter().map(row));
    if rows.is_empty() {
        note(format_args!("No job has run in {}.", show::namespace(db.namespace_name())));
        return Ok(());
    }
    Ok(table(&["JOB", "STATE", "DONE", "CHANGED", "SPARED", "FAILED", "STARTED", "ENDED"], &rows)?)
}

fn row(job: JobStatus) -> Vec<String> {
    let state = match job.state {
        JobState::Running => "running",
        JobState::Stopped => "stopped: run it again to resume",
        JobState::Finished => "finished",
        JobState::Incomplete => "ended with failures",
        _ => "unknown",
    };
    let counts = [job.rows, job.changed, job.spared, job.failed].map(|count| count.to_string());
    let times = [job.started, job.ended].map(|time| time.map(show::time).unwrap_or_default());
    [job.name, state.to_owned()].into_iter().chain(counts).chain(times).collect()
}
