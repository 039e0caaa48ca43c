//! Writes one snapshot of some kinds to a dump.

use std::io::Write;
use std::time::{Duration, SystemTime};

use futures::TryStreamExt;

use super::context::{JobContext, pause_after};
use super::{Job, Scan, Summary};
use crate::client::{Datastore, Query};
use crate::dump::{Header, Writer, is_portable};
use crate::error::{Error, ErrorKind, Result};
use crate::model::{Kind, Record};

/// How long the service keeps a snapshot, less a margin for the two readings of its clock.
const SNAPSHOT_LIFE: Duration = Duration::from_secs(59 * 60);

impl Datastore {
    /// A job that writes the entities of `kinds` to `output` as a [dump](crate::dump). With no
    /// kinds it takes all, but for those that describe this database, such as catalogs and job runs.
    ///
    /// It reads one snapshot: that of the handle's [`at`](Self::at), or else of the job's start.
    /// The service keeps that for an hour. If the job fails, the dump has no trailer and will not
    /// load. It writes to `output` in the task that awaits it.
    ///
    /// ```
    /// # use typed_datastore::{Datastore, Entity, Kind};
    /// # #[derive(Entity)] struct Task {}
    /// # #[tokio::main] async fn main() -> typed_datastore::Result<()> {
    /// # let db = Datastore::in_memory();
    /// db.create(Task {}).await?;
    /// let mut file = Vec::new();
    /// assert_eq!(db.dump(&[Kind::new("Task")?], &mut file).await?.rows, 1);
    /// # Ok(()) }
    /// ```
    pub fn dump<'a>(&self, kinds: &[Kind], output: impl Write + Send + 'a) -> Job<Scan<'a>> {
        let mut kinds = kinds.to_vec();
        kinds.sort_unstable();
        kinds.dedup();
        Job::new(&self.read_only(), move |mut context| async move {
            if context.share.count() > 1 {
                return Err(Error::config("a dump is one file, so it cannot be shared"));
            }
            if let Some(kind) = kinds.iter().find(|kind| !is_portable(kind.as_str())) {
                let message = format!("{kind} describes this database, so no dump holds it");
                return Err(Error::misuse(message));
            }
            let latest = context.db.clone();
            let Some(time) = snapshot_time(&context).await? else {
                return write_dump(&context, &kinds, output).await;
            };
            context.db = latest.at(time);
            match write_dump(&context, &kinds, output).await {
                Err(error) if has_expired(&error, time, &latest).await => Err(error.context(
                    "the dump's snapshot has expired, as the service keeps one for an hour: dump \
                     fewer kinds at a time, or turn on point-in-time recovery and dump at a whole minute",
                )),
                result => result,
            }
        })
    }
}

/// `None` on the legacy emulator, which has no snapshots.
async fn snapshot_time(context: &JobContext) -> Result<Option<SystemTime>> {
    let db = &context.db;
    if let Some(time) = db.read_time() {
        return Ok(Some(time));
    }
    match context.with_retries(|| db.service_time()).await {
        Err(error) if db.is_emulator() && error.kind() == ErrorKind::Config => Ok(None),
        time => time.map(Some),
    }
}

/// The words of the service's refusal are not documented, so this goes by the clock.
async fn has_expired(error: &Error, snapshot: SystemTime, db: &Datastore) -> bool {
    if error.status().is_none() || error.is_transient() {
        return false;
    }
    let now = db.service_time().await.unwrap_or_else(|_| db.clock().now());
    now.duration_since(snapshot).is_ok_and(|age| age > SNAPSHOT_LIFE)
}

async fn write_dump(context: &JobContext, kinds: &[Kind], output: impl Write) -> Result<Summary> {
    let db = &context.db;
    let header = Header {
        project: db.project().to_owned(),
        database: db.database().to_owned(),
        namespace: db.namespace_name().to_owned(),
        read_time: db.read_time(),
    };
    let mut writer = Writer::new(output, &header)?;
    let mut summary = Summary::default();
    let mut namespaces = context.namespaces();
    while let Some(db) = namespaces.try_next().await? {
        let of_all_kinds = kinds.is_empty().then(|| db.query::<Record>());
        let queries = Vec::from_iter(kinds.iter().map(|it| db.records(it)).chain(of_all_kinds));
        for query in queries {
            summary.rows += write_rows(context, query, &mut writer).await?;
        }
    }
    writer.finish()?;
    context.tracker.finish();
    Ok(summary)
}

async fn write_rows(
    context: &JobContext,
    query: Query<Record>,
    writer: &mut Writer<impl Write>,
) -> Result<u64> {
    let mut rows = query.raw().stream();
    let mut written = 0;
    let mut in_batch = 0;
    let mut failures = 0;
    loop {
        match rows.try_next().await {
            Ok(Some(entity)) if is_portable(entity.key().kind()) => {
                writer.write(&entity)?;
                written += 1;
                in_batch += 1;
                failures = 0;
            }
            Ok(Some(_)) => {}
            Ok(None) => break,
            Err(error) => pause_after(error, &mut failures).await?,
        }
        if in_batch >= context.batch_size {
            context.tracker.advance(in_batch);
            context.admit(std::mem::take(&mut in_batch)).await;
        }
    }
    context.tracker.advance(in_batch);
    Ok(written)
}
