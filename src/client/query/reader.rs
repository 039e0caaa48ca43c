//! Reads a plan's rows in order, from a position on.

use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use super::cursor::{Runner, Source};
use super::merge::{Hit, Merge};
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
    hides: fn(&Datastore, &[u8]) -> bool,
    mode: Mode,
}

enum Mode {
    Single(Box<Source>),
    Merged(Merge),
    /// An entity can move between shards, so they are only ever merged within one snapshot.
    Sharded(Option<Snapshot>),
}

struct Snapshot {
    merge: Merge,
    view: View,
    taken: Instant,
}

impl Reader {
    pub fn new<T: Entity>((runner, mut plan): (Runner, Plan), position: &Position) -> Result<Self> {
        let cursor = |part: usize| position.cursors.get(part).cloned().unwrap_or_default();
        let sources = || {
            plan.parts.iter().enumerate().map(|(at, part)| Source::new(part.clone(), cursor(at)))
        };
        let mode = match (&plan.shards, &plan.parts[..]) {
            (None, [only]) => Mode::Single(Box::new(Source::new(only.clone(), cursor(0)))),
            (None, _) | (_, []) => Mode::Merged(Merge::new(sources(), None)),
            (Some(_), _) => Mode::Sharded(None),
        };
        if let (Some(range), Some(after)) = (&mut plan.shards, position.cursors.first()) {
            range.skip_past(String::from_utf8(after.to_vec()).map_err(|_| invalid_token())?);
        }
        let allowed = plan.limit.map_or(u64::MAX, |limit| limit.saturating_sub(position.rows));
        Ok(Self { runner, plan, allowed, hides: Datastore::hides::<T>, mode })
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
            || match &self.mode {
                Mode::Single(source) => source.is_done,
                Mode::Merged(merge) | Mode::Sharded(Some(Snapshot { merge, .. })) => {
                    merge.is_done()
                }
                Mode::Sharded(None) => false,
            }
    }

    /// The next rows. There are none only at the end, and over `want` only after hidden ones.
    pub async fn next(&mut self, want: usize, call: &Call) -> Result<Vec<Hit>> {
        let want = usize::try_from(self.allowed).map_or(want, |allowed| allowed.min(want));
        // After a run of hidden rows, ask for more at a time than is wanted.
        let mut asked = want;
        while want > 0
            && let Some(mut hits) = self.fetch(asked, call).await?
        {
            hits.retain(|hit| self.shows(&hit.row.entity));
            if !hits.is_empty() {
                hits.truncate(usize::try_from(self.allowed).unwrap_or(usize::MAX));
                self.allowed -= hits.len() as u64;
                return Ok(hits);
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
        !(self.hides)(&self.runner.db, entity) && self.plan.required.iter().all(is_indexed)
    }

    async fn fetch(&mut self, want: usize, call: &Call) -> Result<Option<Vec<Hit>>> {
        let (runner, view) = (&self.runner, &self.runner.db.scope.view);
        let hits: Vec<_> = match &mut self.mode {
            Mode::Single(source) => source
                .fetch(runner, want, view, call)
                .await?
                .into_iter()
                .map(|row| Hit::new(0, row))
                .collect(),
            Mode::Merged(merge) => {
                merge.advance(runner, want, view, call).await?;
                merge.ready.drain(..want.min(merge.ready.len())).collect()
            }
            Mode::Sharded(snapshot) => {
                return Box::pin(fetch_sharded(snapshot, &mut self.plan, runner, want, call)).await;
            }
        };
        Ok(Some(hits).filter(|hits| !hits.is_empty()))
    }
}

/// Probes for the shards, merges their index entries, and looks up the winners.
async fn fetch_sharded(
    snapshot: &mut Option<Snapshot>,
    plan: &mut Plan,
    runner: &Runner,
    want: usize,
    call: &Call,
) -> Result<Option<Vec<Hit>>> {
    let (Some(range), Some(part)) = (&plan.shards, plan.parts.first()) else { return Ok(None) };
    let Snapshot { merge, view, .. } = match snapshot {
        Some(snapshot) if snapshot.taken.elapsed() < SNAPSHOT_LIFE => snapshot,
        _ if range.is_empty() => return Ok(None),
        _ => {
            let (shards, view) = runner.probe(range, part, call).await?;
            let sources =
                plan.queries(shards).into_iter().map(|query| Source::new(query, Bytes::new()));
            snapshot.insert(Snapshot {
                merge: Merge::new(sources, Some(range.clone())),
                view,
                taken: Instant::now(),
            })
        }
    };
    merge.advance(runner, want, view, call).await?;
    let mut hits: Vec<_> = merge.ready.iter().take(want).cloned().collect();
    let (count, Some((_, last))) =
        (hits.len(), hits.last().and_then(|hit| hit.cursors.first().cloned()))
    else {
        return Ok(None);
    };
    if plan.select != Select::Keys {
        let db = &runner.db;
        let keys = hits
            .iter()
            .map(|hit| key_of(hit, db.partition(), runner.secret))
            .collect::<Result<_, _>>()?;
        let rows = db.look_up(call, keys, view).await?.collect::<Result<Vec<_>>>()?;
        // One is missing only where there are no snapshots, as on the legacy emulator.
        hits = hits
            .into_iter()
            .zip(rows)
            .filter_map(|(hit, row)| Some(Hit { row: row?, ..hit }))
            .collect();
    }
    merge.ready.drain(..count);
    plan.shards
        .iter_mut()
        .for_each(|range| range.skip_past(String::from_utf8_lossy(&last).into_owned()));
    Ok(Some(hits))
}

fn key_of(hit: &Hit, partition: &Partition, secret: bool) -> Result<RawKey, Malformed> {
    RawKey::decode(raw::key_of(&hit.row.entity)?.ok_or(Malformed)?, partition, secret)
}

#[inline]
pub(super) fn decode<R: Row>(hit: &Hit, constants: &[u8], db: &Datastore) -> Result<R> {
    R::decode(RawRow {
        entity: &hit.row.entity,
        revision: hit.row.revision(),
        constants,
        partition: db.partition(),
    })
}
