//! Merges several sorted queries into one order, within one snapshot.

use std::collections::VecDeque;

use futures::future::join_all;

use super::cursor::{QueryCursor, Runner, companion_of};
use crate::error::{Error, ErrorKind, Result};
use crate::model::companion::SHARD_DIGITS;
use crate::query::index::Direction;
use crate::query::plan::Plan;
use crate::query::plan::row_order::{OrderBytes, RowPlace};
use crate::query::sort_key::invert;
use crate::rpc::call::Call;
use crate::rpc::reply::EntityResult;
use crate::rpc::session::View;
use crate::wire::protobuf::Malformed;

/// The fewest rows to ask a part for.
const FIRST_FETCH_SIZE: usize = 8;

/// A row of one of the parts.
pub(super) struct MergedRow {
    /// In a sharded index, its cursor is its companion less the prefix, which is one position in
    /// all the shards.
    pub row: EntityResult,
    /// Which of a position's cursors its own cursor replaces.
    pub part: usize,
    pub place: RowPlace,
}

pub(super) struct SortedMerge {
    parts: Vec<MergedPart>,
    /// An entity can move from one part to another, so all are read as of one time.
    pub view: View,
    /// Rows that no part can come before any more. An entity can be here more than once.
    pub ready: VecDeque<MergedRow>,
}

struct MergedPart {
    cursor: QueryCursor,
    rows: VecDeque<MergedRow>,
    /// The order of the last row that it gave.
    last_order: OrderBytes,
    fetch_size: usize,
}

impl SortedMerge {
    pub fn new(cursors: impl IntoIterator<Item = QueryCursor>, view: View) -> Self {
        let part = |cursor| MergedPart {
            cursor,
            rows: VecDeque::new(),
            last_order: OrderBytes::new(),
            fetch_size: 0,
        };
        Self { parts: cursors.into_iter().map(part).collect(), view, ready: VecDeque::new() }
    }

    pub fn is_done(&self) -> bool {
        self.ready.is_empty()
            && self.parts.iter().all(|part| part.cursor.is_done && part.rows.is_empty())
    }

    /// Fetches until some rows are ready, or all have been.
    pub async fn advance(
        &mut self,
        plan: &Plan,
        runner: &Runner,
        want: usize,
        call: &Call,
    ) -> Result<()> {
        // Whole entities are billed, so each part starts with twice its fair share. A shard's rows
        // are small and free, and it may hold all the winners.
        let twice_fair = 2 * want / self.parts.len().max(1);
        let even_share = twice_fair + FIRST_FETCH_SIZE;
        let spread = &runner.db.shared.shard_spread;
        let is_first = self.parts.iter().all(|part| part.fetch_size == 0);
        let share = match plan.shards {
            Some(_) if is_first && spread.is_even() => even_share,
            Some(_) => want,
            None => twice_fair.max(FIRST_FETCH_SIZE),
        };
        if let ([_, _, ..], View::Latest, None) = (&self.parts[..], &self.view, &plan.shards)
            && self.parts.iter().all(|part| part.last_order.is_empty())
            && let Some(number) = self.parts.iter().position(|part| !part.cursor.is_done)
        {
            let first = &mut self.parts[number];
            first.fetch_size = share.min(want);
            first.fetch(number, plan, runner, &self.view, call).await?;
            self.view = self.view.pinned(first.cursor.read_time);
        }
        self.release();
        while self.ready.is_empty() && !self.is_done() {
            let mut fetches = Vec::new();
            for (number, part) in self.parts.iter_mut().enumerate() {
                if !part.cursor.is_done && part.rows.len() <= part.fetch_size / 4 {
                    part.fetch_size = (part.fetch_size * 2).max(share).min(want);
                    fetches.push(part.fetch(number, plan, runner, &self.view, call));
                }
            }
            join_all(fetches).await.into_iter().collect::<Result<()>>()?;
            if is_first && plan.shards.is_some() && even_share < want {
                match self.rows_within(even_share) {
                    Some(count) if count < want => spread.note_uneven(),
                    Some(_) => spread.note_even(),
                    None => {}
                }
            }
            self.release();
        }
        Ok(())
    }

    /// How many rows would be ready had each part given `share` at most. `None` if none has so many.
    fn rows_within(&self, share: usize) -> Option<usize> {
        let last_rows = self.parts.iter().filter_map(|part| part.rows.get(share - 1));
        let horizon = last_rows.map(|row| &row.place.order).min()?;
        let count =
            |part: &MergedPart| part.rows.partition_point(|row| row.place.order <= *horizon);
        Some(self.parts.iter().map(count).sum())
    }

    /// Makes ready every row up to the last one of the part that has been read least far.
    fn release(&mut self) {
        let unfinished = self.parts.iter().filter(|part| !part.cursor.is_done);
        if unfinished.clone().any(|part| part.last_order.is_empty()) {
            return;
        }
        let horizon = unfinished.map(|part| &part.last_order).min();
        let is_safe = |row: &MergedRow| horizon.is_none_or(|it| row.place.order <= *it);
        // Rows are large, so their orders are sorted, and each row is moved once.
        let mut orders = Vec::new();
        for (number, part) in self.parts.iter().enumerate() {
            let safe = part.rows.range(..part.rows.partition_point(is_safe));
            orders.extend(safe.map(|row| (&row.place.order[..], number)));
        }
        orders.sort_unstable();
        let turns = Vec::from_iter(orders.into_iter().map(|(_, number)| number));
        self.ready.reserve(turns.len());
        self.ready.extend(turns.into_iter().filter_map(|part| self.parts[part].rows.pop_front()));
    }
}

impl MergedPart {
    async fn fetch(
        &mut self,
        number: usize,
        plan: &Plan,
        runner: &Runner,
        view: &View,
        call: &Call,
    ) -> Result<()> {
        let place_all = |rows| place_all(rows, &self.last_order, number, plan);
        let rows = self.cursor.fetch_into(runner, self.fetch_size, view, call, place_all).await?;
        if let Some(last) = rows.last() {
            self.last_order.clone_from(&last.place.order);
        }
        if self.rows.is_empty() {
            self.rows = rows.into();
        } else {
            self.rows.extend(rows);
        }
        Ok(())
    }
}

/// The rows of a part, which must come in order from `after` on.
fn place_all(
    rows: Vec<EntityResult>,
    after: &[u8],
    part: usize,
    plan: &Plan,
) -> Result<Vec<MergedRow>> {
    let mut placed = Vec::<MergedRow>::with_capacity(rows.len());
    for row in rows {
        let mut row = place(row, part, plan)?;
        let last_order = placed.last().map_or(after, |last| &last.place.order);
        if !last_order.is_empty() && *row.place.order < *last_order {
            if !row.place.is_repeated {
                return Err(unmergeable());
            }
            // The entity came before, at an earlier element of its list.
            row.place.order = OrderBytes::from_slice(last_order);
            row.place.is_taken = true;
        }
        placed.push(row);
    }
    Ok(placed)
}

fn place(mut row: EntityResult, part: usize, plan: &Plan) -> Result<MergedRow> {
    let Some(range) = &plan.shards else {
        let order = plan.merge.as_ref().ok_or_else(unmergeable)?;
        let place = order.place(part, &row.entity)?.ok_or_else(unmergeable)?;
        return Ok(MergedRow { row, part, place });
    };
    let position = companion_of(&row, range)?.as_bytes().get(SHARD_DIGITS..).ok_or(Malformed)?;
    let mut order = OrderBytes::from_slice(position);
    if range.direction == Direction::Descending {
        invert(&mut order);
    }
    row.cursor = row.entity.slice_ref(position);
    Ok(MergedRow { row, part: 0, place: RowPlace { order, ..RowPlace::default() } })
}

fn unmergeable() -> Error {
    Error::new(ErrorKind::Internal, "the service sent rows out of order, so they cannot be merged")
}
