//! Merges several sorted queries into one order, with each entity once.

use std::collections::VecDeque;

use bytes::Bytes;
use futures::future::join_all;
use prost::Message;
use smallvec::{SmallVec, smallvec};

use super::cursor::{QueryCursor, Runner, companion_of};
use crate::error::{Error, ErrorKind, Result};
use crate::model::companion::SHARD_DIGITS;
use crate::pb;
use crate::pb::property_order::Direction;
use crate::query::KEY;
use crate::query::index::shape::name_of;
use crate::query::plan::companion_range::Range;
use crate::query::plan::unmergeable;
use crate::query::sort_key::{invert, key_sort_key, sort_key};
use crate::rpc::call::Call;
use crate::rpc::reply::EntityResult;
use crate::rpc::session::View;
use crate::wire::protobuf::Malformed;
use crate::wire::raw::{self, Data, Raw};

/// The fewest whole entities to ask a part for.
const FIRST_FETCH_SIZE: usize = 8;

/// A row, and where it leaves the parts that held it.
#[derive(Clone)]
pub(super) struct FetchedRow {
    pub row: EntityResult,
    pub cursors: SmallVec<[(usize, Bytes); 1]>,
}

impl FetchedRow {
    #[inline]
    pub fn new(part: usize, mut row: EntityResult) -> Self {
        Self { cursors: smallvec![(part, std::mem::take(&mut row.cursor))], row }
    }
}

pub(super) struct SortedMerge {
    parts: Vec<Part>,
    /// Set if the parts are shards. Their rows are then small and free, and a row's cursor is its
    /// companion less the prefix, which is one position in all of them.
    shards: Option<Range>,
    /// Rows that no part can come before any more.
    pub ready: VecDeque<FetchedRow>,
    /// The order of the last row that was made ready.
    passed: Vec<u8>,
}

struct Part {
    cursor: QueryCursor,
    /// Each with the bytes that it sorts by.
    rows: VecDeque<(Vec<u8>, FetchedRow)>,
    fetch_size: usize,
}

impl SortedMerge {
    pub fn new(cursors: impl IntoIterator<Item = QueryCursor>, shards: Option<Range>) -> Self {
        let parts =
            cursors.into_iter().map(|cursor| Part { cursor, rows: VecDeque::new(), fetch_size: 0 });
        Self { parts: parts.collect(), shards, ready: VecDeque::new(), passed: Vec::new() }
    }

    pub fn is_done(&self) -> bool {
        self.ready.is_empty()
            && self.parts.iter().all(|part| part.cursor.is_done && part.rows.is_empty())
    }

    /// Fetches until some rows are ready, or all have been.
    pub async fn advance(
        &mut self,
        runner: &Runner,
        want: usize,
        view: &View,
        call: &Call,
    ) -> Result<()> {
        while self.ready.is_empty() && !self.is_done() {
            // Whole entities are billed, so each part starts with twice its fair share. A shard
            // is asked for all, since any of them may hold all the winners.
            let share = if self.shards.is_some() {
                want
            } else {
                (2 * want / self.parts.len()).max(FIRST_FETCH_SIZE)
            };
            let mut fetches = Vec::new();
            for (at, part) in self.parts.iter_mut().enumerate() {
                if !part.cursor.is_done && part.rows.len() <= part.fetch_size / 4 {
                    part.fetch_size = (part.fetch_size * 2).max(share).min(want);
                    fetches.push(part.fetch(at, self.shards.as_ref(), runner, view, call));
                }
            }
            join_all(fetches).await.into_iter().collect::<Result<()>>()?;
            self.release();
        }
        Ok(())
    }

    /// Makes ready every row up to the last one of the part that has been read least far.
    fn release(&mut self) {
        let unfinished = self.parts.iter().filter(|part| !part.cursor.is_done);
        let horizon = unfinished.map(|part| part.rows.back().map(|(order, _)| order.clone())).min();
        let mut rows = Vec::new();
        for part in &mut self.parts {
            let count = part.rows.partition_point(|(order, _)| {
                horizon.as_ref().is_none_or(|it| Some(order) <= it.as_ref())
            });
            rows.extend(part.rows.drain(..count));
        }
        rows.sort_by(|a, b| a.0.cmp(&b.0));
        rows.dedup_by(|twin, first| {
            let is_twin = twin.0 == first.0;
            if is_twin {
                first.1.cursors.append(&mut twin.1.cursors);
            }
            is_twin
        });
        // A range on a list finds an entity once for each element, and a batch can end among those.
        rows.retain(|(order, _)| *order != self.passed);
        if let Some((last, _)) = rows.last() {
            self.passed.clone_from(last);
        }
        self.ready.extend(rows.into_iter().map(|(_, fetched)| fetched));
    }
}

impl Part {
    async fn fetch(
        &mut self,
        at: usize,
        shards: Option<&Range>,
        runner: &Runner,
        view: &View,
        call: &Call,
    ) -> Result<()> {
        // On a copy, so that a batch that cannot be merged is not passed over.
        let mut cursor = self.cursor.clone();
        let mut rows = Vec::new();
        for mut row in cursor.fetch(runner, self.fetch_size, view, call).await? {
            let (order, part) = match shards {
                Some(range) => {
                    let position = companion_of(&row, range)?
                        .as_bytes()
                        .get(SHARD_DIGITS..)
                        .ok_or(Malformed)?;
                    let order = directed(position.to_vec(), range.descending);
                    row.cursor = row.entity.slice_ref(position);
                    (order, 0)
                }
                None => (order_of(&row.entity, &self.cursor.query.order)?, at),
            };
            rows.push((order, FetchedRow::new(part, row)));
        }
        if !self.rows.back().into_iter().chain(&rows).is_sorted_by_key(|(order, _)| order) {
            let message = "the service sent rows out of order, so they cannot be merged";
            return Err(Error::new(ErrorKind::Internal, message));
        }
        self.cursor = cursor;
        self.rows.extend(rows);
        Ok(())
    }
}

fn directed(mut order: Vec<u8>, descending: bool) -> Vec<u8> {
    if descending {
        invert(&mut order);
    }
    order
}

fn order_of(entity: &[u8], orders: &[pb::PropertyOrder]) -> Result<Vec<u8>> {
    let mut whole = Vec::new();
    for order in orders {
        let bytes = match name_of(&order.property) {
            KEY => pb::Key::decode(raw::key_of(entity)?.ok_or(Malformed)?)
                .map(|key| key_sort_key(&key)),
            path => match value_at(entity, path)? {
                // The service found a value, so if none is here, it is inside a list of structs.
                None | Some(Raw { data: Data::Array(_), .. }) => return Err(unmergeable(path)),
                Some(value) => pb::Value::decode(value.bytes).map(|value| sort_key(&value)),
            },
        };
        whole.extend(directed(
            bytes.map_err(|_| Malformed)?,
            order.direction() == Direction::Descending,
        ));
    }
    Ok(whole)
}

/// A dot in `path` is part of a name, or leads into an embedded entity.
fn value_at<'a>(entity: &'a [u8], path: &str) -> Result<Option<Raw<'a>>, Malformed> {
    for (dot, _) in path.match_indices('.') {
        if let Some(Raw { data: Data::Entity(inner), .. }) =
            raw::find(entity, &path.as_bytes()[..dot])?
            && let Some(value) = value_at(inner, &path[dot + 1..])?
        {
            return Ok(Some(value));
        }
    }
    raw::find(entity, path.as_bytes())
}
