//! Follows one of the service's queries from batch to batch.

use bytes::Bytes;
use prost::Message;
use prost_types::Timestamp;

use crate::client::Datastore;
use crate::error::{Error, ErrorKind, Result};
use crate::model::companion::shard_of;
use crate::pb;
use crate::pb::query_result_batch::MoreResultsType as More;
use crate::query::index::shape::ranged_properties;
use crate::query::index::{Indexes, needed_indexes};
use crate::query::plan::companion_range::Range;
use crate::rpc::call::Call;
use crate::rpc::failure::timeout;
use crate::rpc::reply::{self, EntityResult, QueryReply};
use crate::rpc::session::View;
use crate::traffic::Cost;
use crate::traffic::cost::ENTRIES_PER_READ;
use crate::transport::Rpc;
use crate::wire::protobuf::{Malformed, Put};
use crate::wire::raw::{self, Data};

/// Sends the queries of one plan.
#[derive(Clone)]
pub(super) struct Runner {
    pub db: Datastore,
    pub secret: bool,
}

impl Error {
    /// For [`MissingIndex`](ErrorKind::MissingIndex), the indexes that the query needs. They
    /// print as an `index.yaml`.
    pub fn missing_index(&self) -> Option<&Indexes> {
        self.detail()
    }
}

impl Runner {
    /// Sends `body`, the fields of a query or aggregation request that is about `query`.
    pub async fn send(
        &self,
        rpc: Rpc,
        body: &[u8],
        (query, aggregated): (&pb::Query, &[&str]),
        view: &View,
        call: &Call,
    ) -> Result<Bytes> {
        let service = &self.db.shared.service;
        if let Some(ramp) = query.kind.first().and_then(|it| service.traffic.ramp_of(&it.name)) {
            let admitted = tokio::time::timeout_at(call.deadline, ramp.acquire(1)).await;
            admitted.map_err(|_| timeout("at the kind's ramp"))?;
        }
        let mut request = service.request(body.len());
        request.put_bytes(2, self.db.partition().encoded());
        request.extend_from_slice(body);
        service.read(rpc, request, view, &call.errand(self.secret)).await.map_err(|error| {
            match error.kind() {
                ErrorKind::Rejected => Error::invalid_query(error.to_string()),
                ErrorKind::MissingIndex => with_indexes(error, query, aggregated),
                _ => error,
            }
        })
    }

    /// The number of shards in use, and the snapshot that it holds for.
    pub async fn probe(
        &self,
        range: &Range,
        query: &pb::Query,
        call: &Call,
    ) -> Result<(u16, View)> {
        let (mut probe, view) =
            (Source::new(range.probe(query), Bytes::new()), &self.db.scope.view);
        let highest = match probe.fetch(self, 1, view, call).await?.first() {
            Some(row) => Some(
                shard_of(companion_of(row, range)?)
                    .filter(|shard| *shard < 256)
                    .ok_or(Malformed)?,
            ),
            None => None,
        };
        Ok((highest.map_or(0, |shard| shard + 1), view.pinned(probe.read_time)))
    }
}

fn with_indexes(error: Error, query: &pb::Query, aggregated: &[&str]) -> Error {
    let indexes = Indexes::from_iter(needed_indexes(query, aggregated));
    if indexes.is_empty() {
        return error;
    }
    let entries: String =
        indexes.iter().map(|index| format!("\n{}", index.to_string().trim_end())).collect();
    let message = format!(
        "the query needs a composite index; add this to index.yaml and deploy it:{entries}"
    );
    Error::new(ErrorKind::MissingIndex, message).with_detail(indexes).caused_by(error)
}

/// What a batch is billed. Of the index entries that it scanned, only those it returned are known.
fn cost_of(query: &pb::Query, rows: u64) -> Cost {
    let is_small = !query.projection.is_empty() && query.distinct_on.is_empty();
    let bills_entries = ranged_properties(query.filter.as_ref()).len() > 1;
    let for_entries = if bills_entries { rows.div_ceil(ENTRIES_PER_READ) } else { 0 };
    let (reads, small_operations) = if is_small { (1, rows) } else { (rows.max(1), 0) };
    Cost { reads: reads + for_entries, small_operations, ..Cost::NOTHING }
}

/// The companion that a row of a sharded index was projected to.
pub(super) fn companion_of<'a>(row: &'a EntityResult, range: &Range) -> Result<&'a str, Malformed> {
    match raw::find(&row.entity, range.property.as_bytes())?.map(|value| value.data) {
        Some(Data::Text(text) | Data::Blob(text)) => str::from_utf8(text).map_err(|_| Malformed),
        _ => Err(Malformed),
    }
}

/// One query and how far it has been read. A fetch that fails or is dropped changes nothing.
#[derive(Clone)]
pub(super) struct Source {
    pub query: pb::Query,
    cursor: Bytes,
    pub is_done: bool,
    pub read_time: Option<Timestamp>,
    /// Asks the service to explain the query, and gathers what it says.
    pub explain: Option<(pb::ExplainOptions, Vec<pb::ExplainMetrics>)>,
}

impl Source {
    pub fn new(query: pb::Query, cursor: Bytes) -> Self {
        Self { query, cursor, is_done: false, read_time: None, explain: None }
    }

    /// The next rows, at most `most`. There are none only at the end.
    pub async fn fetch(
        &mut self,
        runner: &Runner,
        most: usize,
        view: &View,
        call: &Call,
    ) -> Result<Vec<EntityResult>> {
        let mut stalls = runner.db.shared.service.retrier.start(call.deadline);
        while !self.is_done {
            let before = self.cursor.clone();
            let rows = self.fetch_batch(runner, most, view, call).await?;
            if !rows.is_empty() {
                return Ok(rows);
            }
            if !self.is_done && self.cursor == before && !stalls.pause().await {
                return Err(timeout("while the query made no progress"));
            }
        }
        Ok(Vec::new())
    }

    async fn fetch_batch(
        &mut self,
        runner: &Runner,
        most: usize,
        view: &View,
        call: &Call,
    ) -> Result<Vec<EntityResult>> {
        (self.query.start_cursor, self.query.limit) =
            (self.cursor.to_vec(), Some(i32::try_from(most).unwrap_or(i32::MAX)));
        let mut body = Vec::new();
        body.put_bytes(3, &self.query.encode_to_vec());
        self.explain.iter().for_each(|(options, _)| body.put_bytes(12, &options.encode_to_vec()));
        let reply = runner.send(Rpc::RunQuery, &body, (&self.query, &[]), view, call).await?;
        let QueryReply { batch, metrics } = reply::decode(reply)?;
        let rows = batch.as_ref().map_or(0, |batch| batch.rows.len());
        call.scope.meters.charge(cost_of(&self.query, rows as u64));
        if let Some((_, gathered)) = &mut self.explain {
            gathered.extend(metrics);
        }
        let Some(batch) = batch else {
            self.is_done = self.explain.is_some();
            return if self.is_done { Ok(Vec::new()) } else { Err(Malformed.into()) };
        };
        let is_done = match More::try_from(batch.more) {
            Ok(More::NotFinished) => false,
            // That says only that there may be more, and the legacy emulator always says it.
            Ok(More::MoreResultsAfterLimit) => rows < most,
            Ok(More::NoMoreResults | More::MoreResultsAfterCursor) => true,
            Ok(More::Unspecified) | Err(_) => rows == 0,
        };
        // The Firestore emulator gives an empty batch no cursor.
        let cursor = [Some(&batch.end_cursor), batch.rows.last().map(|row| &row.cursor)]
            .into_iter()
            .flatten()
            .find(|it| !it.is_empty());
        if !is_done && rows > 0 && cursor.is_none_or(|cursor| *cursor == self.cursor) {
            return Err(Error::new(
                ErrorKind::Internal,
                "the service sent rows with no cursor to go on from",
            ));
        }
        // A copy, since a slice would keep the whole reply alive.
        self.cursor = cursor.map_or(self.cursor.clone(), |cursor| Bytes::copy_from_slice(cursor));
        (self.is_done, self.read_time) = (is_done, batch.read_time);
        Ok(batch.rows)
    }
}
