//! Reads a plan's rows in order, from a position on.

use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use super::cursor::{QueryCursor, Runner};
use super::merge::{FetchedRow, SortedMerge};
use crate::client::Datastore;
use crate::error::Result;
use crate::model::Entity;
use crate::query::Row;
use crate::query::plan::{Plan, Select};
use crate::query::row::RawRow;
use crate::query::token::{Position, invalid_token};
use crate::rpc::call::Call;
use crate::rpc::session::View;
use crate::wire::key::RawKey;
use crate::wire::partition::Partition;
use crate::wire::protobuf::Malformed;
use crate::wire::raw::{self, Raw};

/// How long a stream keeps to one snapshot of a sharded index. The service keeps one for an hour.
const SNAPSHOT_LIFE: Duration = Duration::from_secs(60);

/// A read that fails or is dropped loses no rows, so it can be tried again.
pub(super) struct Reader {
    runner: Runner,
    plan: Plan,
    /// How many more rows the query's limit allows.
    allowed: u64,
    is_expired: fn(&Datastore, &[u8]) -> bool,
    supply: RowSupply,
}

enum RowSupply {
    Single(Box<QueryCursor>),
    Merged(SortedMerge),
    /// An entity can move between shards, so they are only ever merged within one snapshot.
    Sharded(Option<Snapshot>),
}

struct Snapshot {
    merge: SortedMerge,
    view: View,
    taken: Instant,
}

impl Reader {
    pub fn new<T: Entity>((runner, mut plan): (Runner, Plan), position: &Position) -> Result<Self> {
        let cursor = |part: usize| position.cursors.get(part).cloned().unwrap_or_default();
        let cursors = || {
            plan.parts
                .iter()
                .enumerate()
                .map(|(at, part)| QueryCursor::new(part.clone(), cursor(at)))
        };
        let supply = match (&plan.shards, &plan.parts[..]) {
            (None, [only]) => {
                RowSupply::Single(Box::new(QueryCursor::new(only.clone(), cursor(0))))
            }
            (None, _) | (_, []) => RowSupply::Merged(SortedMerge::new(cursors(), None)),
            (Some(_), _) => RowSupply::Sharded(None),
        };
        if let (Some(range), Some(after)) = (&mut plan.shards, position.cursors.first()) {
            range.skip_past(String::from_utf8(after.to_vec()).map_err(|_| invalid_token())?);
        }
        let allowed = plan.limit.map_or(u64::MAX, |limit| limit.saturating_sub(position.rows));
        Ok(Self { runner, plan, allowed, is_expired: Datastore::is_expired::<T>, supply })
    }

    pub fn db(&self) -> &Datastore {
        &self.runner.db
    }

    pub fn constants(&self) -> &[u8] {
        &self.plan.constants
    }

    /// Whether it is known, without asking, that no rows are left.
    pub fn is_done(&self) -> bool {
        self.allowed == 0
            || match &self.supply {
                RowSupply::Single(cursor) => cursor.is_done,
                RowSupply::Merged(merge) | RowSupply::Sharded(Some(Snapshot { merge, .. })) => {
                    merge.is_done()
                }
                RowSupply::Sharded(None) => false,
            }
    }

    /// The next rows. There are none only at the end, and over `want` only after hidden ones.
    pub async fn next(&mut self, want: usize, call: &Call) -> Result<Vec<FetchedRow>> {
        let want = usize::try_from(self.allowed).map_or(want, |allowed| allowed.min(want));
        // After a run of hidden rows, ask for more at a time than is wanted.
        let mut asked = want;
        while want > 0
            && let Some(mut rows) = self.fetch(asked, call).await?
        {
            rows.retain(|fetched| self.shows(&fetched.row.entity));
            if !rows.is_empty() {
                rows.truncate(usize::try_from(self.allowed).unwrap_or(usize::MAX));
                self.allowed -= rows.len() as u64;
                return Ok(rows);
            }
            asked = (asked * 4).min(want.max(300));
        }
        Ok(Vec::new())
    }

    /// Whether a row has not expired, and a projection would have found it.
    fn shows(&self, entity: &[u8]) -> bool {
        // A damaged one is shown, so that decoding it fails.
        let is_indexed = |name: &&str| {
            raw::find(entity, name.as_bytes()).map_or(true, |it| it.is_some_and(Raw::is_indexed))
        };
        !(self.is_expired)(&self.runner.db, entity) && self.plan.required.iter().all(is_indexed)
    }

    async fn fetch(&mut self, want: usize, call: &Call) -> Result<Option<Vec<FetchedRow>>> {
        let runner = &self.runner;
        let view = &runner.db.options.view;
        let rows: Vec<_> = match &mut self.supply {
            RowSupply::Single(cursor) => cursor
                .fetch(runner, want, view, call)
                .await?
                .into_iter()
                .map(|row| FetchedRow::new(0, row))
                .collect(),
            RowSupply::Merged(merge) => {
                merge.advance(runner, want, view, call).await?;
                merge.ready.drain(..want.min(merge.ready.len())).collect()
            }
            RowSupply::Sharded(snapshot) => {
                return Box::pin(fetch_sharded(snapshot, &mut self.plan, runner, want, call)).await;
            }
        };
        Ok(Some(rows).filter(|rows| !rows.is_empty()))
    }
}

/// Probes for the shards, merges their index entries, and looks up the winners.
async fn fetch_sharded(
    snapshot: &mut Option<Snapshot>,
    plan: &mut Plan,
    runner: &Runner,
    want: usize,
    call: &Call,
) -> Result<Option<Vec<FetchedRow>>> {
    let (Some(range), Some(part)) = (&plan.shards, plan.parts.first()) else { return Ok(None) };
    let Snapshot { merge, view, .. } = match snapshot {
        Some(snapshot) if snapshot.taken.elapsed() < SNAPSHOT_LIFE => snapshot,
        _ if range.is_empty() => return Ok(None),
        _ => {
            let (shards, view) = runner.probe(range, part, call).await?;
            let cursors =
                plan.queries(shards).into_iter().map(|query| QueryCursor::new(query, Bytes::new()));
            snapshot.insert(Snapshot {
                merge: SortedMerge::new(cursors, Some(range.clone())),
                view,
                taken: Instant::now(),
            })
        }
    };
    merge.advance(runner, want, view, call).await?;
    let mut rows: Vec<_> = merge.ready.iter().take(want).cloned().collect();
    let count = rows.len();
    let Some((_, last)) = rows.last().and_then(|fetched| fetched.cursors.first().cloned()) else {
        return Ok(None);
    };
    if plan.select != Select::Keys {
        let db = &runner.db;
        let keys = rows.iter().map(|fetched| key_of(fetched, db.partition(), runner.secret));
        let keys = keys.collect::<Result<Vec<_>, _>>()?;
        let entities = db.look_up(call, &keys, view).await?.collect::<Result<Vec<_>>>()?;
        // One is missing only where there are no snapshots, as on the legacy emulator.
        let with_entity =
            |(fetched, entity): (_, Option<_>)| Some(FetchedRow { row: entity?, ..fetched });
        rows = rows.into_iter().zip(entities).filter_map(with_entity).collect();
    }
    merge.ready.drain(..count);
    if let Some(range) = &mut plan.shards {
        range.skip_past(String::from_utf8_lossy(&last).into_owned());
    }
    Ok(Some(rows))
}

fn key_of(fetched: &FetchedRow, partition: &Partition, secret: bool) -> Result<RawKey, Malformed> {
    RawKey::decode(raw::key_of(&fetched.row.entity)?.ok_or(Malformed)?, partition, secret)
}

#[inline]
pub(super) fn decode<R: Row>(fetched: &FetchedRow, constants: &[u8], db: &Datastore) -> Result<R> {
    R::decode(RawRow {
        entity: &fetched.row.entity,
        revision: fetched.row.revision(),
        constants,
        partition: db.partition(),
    })
}
