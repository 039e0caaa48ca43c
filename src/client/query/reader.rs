//! Reads a plan's rows in order, each once, from a position on.

use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use super::cursor::{QueryCursor, Runner, with_all_indexes};
use super::merge::{MergedRow, SortedMerge};
use crate::client::Datastore;
use crate::error::{Error, ErrorKind, Result};

use crate::query::Row;
use crate::query::plan::Plan;
use crate::query::plan::check::RowCheck;
use crate::query::row::RawRow;
use crate::query::token::{Position, invalid_token};
use crate::rpc::call::Call;
use crate::rpc::reply::EntityResult;
use crate::wire::key::RawKey;
use crate::wire::protobuf::Malformed;
use crate::wire::raw;

/// How long a merge keeps to one snapshot. The service keeps one for an hour.
const SNAPSHOT_LIFE: Duration = Duration::from_secs(60);
/// The largest entity.
const MAX_ROW_BYTES: usize = 1 << 20;

/// A row to show.
pub(super) struct FetchedRow {
    pub row: EntityResult,
    /// `None` if the position is one cursor, and then the row's own says all.
    step: Option<Box<PositionStep>>,
}

/// How a merge's position moves with one row, and with the hidden rows just before it.
struct PositionStep {
    /// Each with the number of its part.
    cursors: Vec<(usize, Bytes)>,
    order: Bytes,
}

impl FetchedRow {
    /// Moves `position` to just after this row.
    pub fn advance(self, position: &mut Position) -> Result<()> {
        let own = || PositionStep { cursors: vec![(0, self.row.cursor)], order: Bytes::new() };
        let step = self.step.map_or_else(own, |step| *step);
        for (part, cursor) in step.cursors {
            set_cursor(position, part, cursor)?;
        }
        position.last_order = step.order;
        position.order_behind = Bytes::new();
        position.rows = position.rows.saturating_add(1);
        Ok(())
    }

    #[inline]
    pub fn decode<R: Row>(&self, constants: &[u8], db: &Datastore) -> Result<R> {
        let row = &self.row;
        let partition = db.partition();
        R::decode(RawRow { entity: &row.entity, revision: row.revision(), constants, partition })
    }
}

fn set_cursor(position: &mut Position, part: usize, cursor: Bytes) -> Result<()> {
    if cursor.is_empty() {
        return Err(Error::new(ErrorKind::Internal, "the service sent a row with no cursor"));
    }
    position.cursors.resize(position.cursors.len().max(part + 1), Bytes::new());
    position.cursors[part] = cursor;
    Ok(())
}

/// A read that fails or is dropped loses no rows, so it can be tried again.
pub(super) struct Reader {
    source: RowSource,
    /// How many more rows the query's limit allows.
    allowed: u64,
    supply: RowSupply,
}

/// What stays the same while a query is read.
struct RowSource {
    runner: Runner,
    plan: Plan,
}

enum RowSupply {
    Single(Box<QueryCursor>),
    Merged(Box<MergedRows>),
}

struct MergedRows {
    /// Just after the last row that was taken from the merge, whether or not it was shown.
    position: Position,
    /// The cursors of the hidden rows since the last one that was shown.
    hidden: Vec<(usize, Bytes)>,
    /// With the time at which its snapshot was taken.
    merge: Option<(SortedMerge, Instant)>,
    window: Option<RowWindow>,
}

/// How many entities to fetch at once, so that they take about so many bytes. The service bounds a
/// batch of one query by itself, but not the sum of several, nor a lookup.
#[derive(Clone, Copy)]
struct RowWindow {
    bytes: usize,
    rows: usize,
}

impl RowWindow {
    fn learn(&mut self, rows: &[FetchedRow]) {
        if let Some(largest) = rows.iter().map(|it| it.row.entity.len()).max() {
            self.rows = (self.bytes / largest.max(1)).clamp(1, self.rows.saturating_mul(8));
        }
    }
}

impl Reader {
    pub fn new(runner: Runner, plan: Plan, position: &Position) -> Self {
        let supply = match (&plan.parts[..], &plan.shards, &plan.merge) {
            ([only], None, None) => {
                let cursor = position.cursors.first().cloned().unwrap_or_default();
                RowSupply::Single(Box::new(QueryCursor::new(only.clone(), cursor)))
            }
            _ => RowSupply::Merged(Box::new(MergedRows {
                position: position.clone(),
                hidden: Vec::new(),
                merge: None,
                window: None,
            })),
        };
        let allowed = plan.limit.map_or(u64::MAX, |limit| limit.saturating_sub(position.rows));
        let source = RowSource { runner, plan };
        Self { source, allowed, supply }
    }

    /// Keeps what it fetches at once to about `bytes`, at the price of more round trips at first.
    pub fn within_bytes(mut self, bytes: usize) -> Self {
        if let RowSupply::Merged(merged) = &mut self.supply {
            merged.window = Some(RowWindow { bytes, rows: bytes.div_ceil(MAX_ROW_BYTES) });
        }
        self
    }

    pub fn constants(&self) -> &[u8] {
        &self.source.plan.constants
    }

    /// Whether it is known, without asking, that no rows are left.
    pub fn is_done(&self) -> bool {
        self.allowed == 0
            || match &self.supply {
                RowSupply::Single(cursor) => cursor.is_done,
                RowSupply::Merged(rows) => rows.merge.as_ref().is_some_and(|(it, _)| it.is_done()),
            }
    }

    /// The next rows. There are none only at the end, and over `want` only after hidden ones.
    pub async fn next(&mut self, want: usize, call: &Call) -> Result<Vec<FetchedRow>> {
        let allowed = usize::try_from(self.allowed).unwrap_or(usize::MAX);
        let want = want.min(allowed);
        let mut asked = want;
        while want > 0 && !self.is_done() {
            let rows = match &mut self.supply {
                RowSupply::Single(cursor) => self.source.fetch(cursor, asked, call).await,
                RowSupply::Merged(rows) => Box::pin(rows.fetch(&self.source, asked, call)).await,
            };
            let mut rows =
                rows.map_err(|it| with_all_indexes(it, || self.source.plan.indexes()))?;
            if !rows.is_empty() {
                rows.truncate(allowed);
                self.allowed -= rows.len() as u64;
                return Ok(rows);
            }
            // After a run of hidden rows, ask for more at a time than is wanted.
            asked = (asked * 4).min(want.max(300));
        }
        Ok(Vec::new())
    }
}

impl RowSource {
    /// A row that cannot be checked is shown, so that decoding it fails.
    #[inline]
    fn shows(&self, entity: &[u8]) -> bool {
        let Runner { db, is_expired, as_read, .. } = &self.runner;
        let passes = |check: &RowCheck| {
            let read = as_read.and_then(|as_read| as_read(entity, db.partition()).ok());
            check.passes(read.as_deref().unwrap_or(entity)).unwrap_or(true)
        };
        !is_expired(db, entity) && self.plan.check.as_ref().is_none_or(passes)
    }

    async fn fetch(
        &self,
        cursor: &mut QueryCursor,
        want: usize,
        call: &Call,
    ) -> Result<Vec<FetchedRow>> {
        let rows = cursor.fetch(&self.runner, want, &self.runner.db.options.view, call).await?;
        let mut shown = Vec::with_capacity(rows.len());
        for row in rows {
            if self.shows(&row.entity) {
                shown.push(FetchedRow { row, step: None });
            }
        }
        Ok(shown)
    }

    /// A merge of the rows after `position`, in a new snapshot.
    async fn start_merge(&self, position: &Position, call: &Call) -> Result<SortedMerge> {
        let Self { runner, plan, .. } = self;
        let view = runner.db.options.view.clone();
        let Some(range) = &plan.shards else {
            let cursor_of = |part: usize| position.cursors.get(part).cloned().unwrap_or_default();
            let parts = plan.parts.iter().cloned().enumerate();
            let cursors = parts.map(|(at, part)| {
                let mut cursor = QueryCursor::new(part, cursor_of(at));
                cursor.is_done = position.has_finished(at);
                cursor
            });
            return Ok(SortedMerge::new(cursors, view));
        };
        let mut range = range.clone();
        if let Some(after) = position.cursors.first() {
            range.skip_past(String::from_utf8(after.to_vec()).map_err(|_| invalid_token())?);
        }
        let Some(part) = plan.parts.first().filter(|_| !range.is_empty()) else {
            return Ok(SortedMerge::new([], view));
        };
        let (shards, view) = runner.probe(&range, part, call).await?;
        let queries = range.on_each_shard(&plan.parts, shards).into_iter();
        Ok(SortedMerge::new(queries.map(|query| QueryCursor::new(query, Bytes::new())), view))
    }

    /// Replaces the index entries among the first `count` ready rows with their entities.
    async fn look_up(&self, merge: &mut SortedMerge, count: usize, call: &Call) -> Result<()> {
        let db = &self.runner.db;
        let key_of = |it: &MergedRow| {
            let key = raw::key_of(&it.row.entity)?.ok_or(Malformed)?;
            RawKey::decode(key, db.partition(), self.runner.secret)
        };
        let keys = merge.ready.iter().take(count).map(key_of).collect::<Result<Vec<_>, _>>()?;
        let entities = db.look_up(call, &keys, &merge.view).await?.collect::<Result<Vec<_>>>()?;
        for (entry, entity) in merge.ready.iter_mut().zip(entities) {
            match entity {
                Some(mut entity) => {
                    entity.cursor = std::mem::take(&mut entry.row.cursor);
                    entry.row = entity;
                }
                // That happens only where there are no snapshots, as on the legacy emulator.
                None => entry.place.is_taken = true,
            }
        }
        Ok(())
    }
}

impl MergedRows {
    async fn fetch(
        &mut self,
        source: &RowSource,
        want: usize,
        call: &Call,
    ) -> Result<Vec<FetchedRow>> {
        let plan = &source.plan;
        let (merge, _) = match &mut self.merge {
            Some(merge) if merge.1.elapsed() < SNAPSHOT_LIFE => merge,
            stale => {
                stale.insert((source.start_merge(&self.position, call).await?, Instant::now()))
            }
        };
        let most = self.window.map_or(want, |window| window.rows.min(want));
        let is_sharded = plan.shards.is_some();
        merge.advance(plan, &source.runner, if is_sharded { want } else { most }, call).await?;
        let count = merge.ready.len().min(most);
        if is_sharded && plan.needs_entities {
            source.look_up(merge, count, call).await?;
        }

        let taken: Vec<_> = merge.ready.drain(..count).collect();
        let mut shown = Vec::with_capacity(count);
        for row in taken {
            shown.extend(self.pass(row, source)?);
        }
        if let Some(window) = &mut self.window {
            window.learn(&shown);
        }
        Ok(shown)
    }

    /// Moves the position past a row, and returns it unless it is hidden.
    fn pass(&mut self, row: MergedRow, source: &RowSource) -> Result<Option<FetchedRow>> {
        let MergedRow { row, part, place } = row;
        set_cursor(&mut self.position, part, row.cursor.clone())?;

        // The order tells that an entity came before, also if it has moved to another part since.
        let last_order = &self.position.last_order;
        let came_before = place.is_taken || *place.order <= **last_order;
        let repeats_value = source.plan.is_distinct_on_client
            && last_order.starts_with(&place.order[..place.distinct_len]);
        let is_shown = !came_before && !repeats_value && source.shows(&row.entity);
        if is_shown {
            self.position.last_order = place.order.into_vec().into();
        }
        // A sharded index has one cursor, which is also its place in the order.
        if source.plan.shards.is_some() {
            return Ok(is_shown.then_some(FetchedRow { row, step: None }));
        }
        self.hidden.retain(|(other, _)| *other != part);
        self.hidden.push((part, row.cursor.clone()));
        Ok(is_shown.then(|| {
            let cursors = std::mem::take(&mut self.hidden);
            let step = PositionStep { cursors, order: self.position.last_order.clone() };
            FetchedRow { row, step: Some(Box::new(step)) }
        }))
    }
}
