//! What the jobs on a kind do about the markers of its unique values.

use futures::future::try_join_all;

use super::context::JobContext;
use super::scan::Scanner;
use super::summary::RowOutcome;
use super::{Batch, Summary};
use crate::catalog::entry::Entry;
use crate::client::Datastore;
use crate::error::Result;
use crate::model::unique::{MARKER_KIND, Unique};
use crate::model::{Key, KeyId, Kind, Record};
use crate::query::Field;
use crate::wire::key::{Id, RawKey};

/// Which markers of an index are to go.
#[derive(Clone, Copy)]
pub(super) enum Unwanted<'a> {
    /// Those whose owners no longer have their values, as after a delete with no model.
    Stale,
    /// All of them, since these entries are being dropped.
    All(&'a [Entry]),
}

/// Deletes markers of one index. It returns whether every task of the job has ended that.
pub(super) async fn clear_markers(
    context: &JobContext,
    kind: &str,
    unique: &Unique,
    unwanted: Unwanted<'_>,
) -> Result<bool> {
    let prefix = unique.prefix(kind);
    let markers = Kind::new(MARKER_KIND)?;
    let bound = |name: &str| markers.key(KeyId::trusted(Id::Name(name)));
    let key = Field::key();
    let range = key.gt(bound(&prefix)).and(key.lt(bound(&format!("{prefix}~"))));
    let query = context.db.records(&markers).filter(range).keys();
    let (kept, dropped) = match unwanted {
        Unwanted::Stale => (Some(unique), &[][..]),
        Unwanted::All(dropped) => (None, dropped),
    };
    let clear_all = |Batch { db, rows }: Batch<Key<Record>>| async move {
        let db = &db;
        let clear = |name| async move {
            context.with_retries(|| db.clear_marker(kind, name, kept)).await?;
            Ok(RowOutcome::Unchanged)
        };
        Summary::gather(db, rows.iter().filter_map(Key::name).map(clear)).await
    };
    let name = format!("markers {prefix}");
    let scanner = Scanner::new(context, &name, "markers", query).repeatable().after(dropped);
    scanner.run(clear_all).await?;
    Ok(scanner.failures_of_ended_run().await? == Some(0))
}

/// Each of these entities that `get_by` would not find, with the field.
pub(super) async fn find_unmarked(
    context: &JobContext,
    db: &Datastore,
    entities: Vec<(&RawKey, &[u8])>,
    uniques: &[Unique],
) -> Result<Vec<(Key<Record>, String)>> {
    let mut checks = Vec::new();
    for (key, entity) in entities {
        for unique in uniques {
            checks.push(async move {
                let lacks = context.with_retries(|| db.lacks_marker(key, entity, unique)).await;
                lacks.map(|lacks| {
                    lacks.then(|| (Key::from_raw(key.clone()), unique.property.clone()))
                })
            });
        }
    }
    Ok(try_join_all(checks).await?.into_iter().flatten().collect())
}
