//! Follows one of the service's queries from batch to batch.

use bytes::Bytes;

use super::forms::PlanBasis;
use crate::client::Datastore;
use crate::error::{Error, ErrorKind, Result};
use crate::model::companion::shard_of;
use crate::pb;
use crate::pb::query_result_batch::MoreResultsType as More;
use crate::query::index::shape::ranged_properties;
use crate::query::index::{Indexes, needed_indexes};
use crate::query::plan::companion_range::Range;
use crate::query::row::AsRead;
use crate::rpc::call::Call;
use crate::rpc::hedge::Answer;
use crate::rpc::reply::{self, EntityResult, QueryReply};
use crate::rpc::request::ReadRequest;
use crate::rpc::session::View;
use crate::traffic::Cost;
use crate::traffic::cost::ENTRIES_PER_READ;
use crate::wire::protobuf::Malformed;
use crate::wire::raw::{self, Data};
use crate::wire::time::Micros;

/// Sends the queries of one plan.
#[derive(Clone)]
pub(super) struct Runner {
    pub db: Datastore,
    /// Whether the keys of its rows are secret.
    pub secret: bool,
    /// Whether a filter or an order holds a secret key, which the service's text could quote.
    pub names_secret: bool,
    pub is_expired: fn(&Datastore, &[u8]) -> bool,
    /// Set if rows are to be checked as the model's `after_read` leaves them.
    pub as_read: Option<AsRead>,
    /// `None` if no catalog has a say in the plan.
    pub basis: Option<PlanBasis>,
    /// Whether the caller wants only so many rows. Only then is a slow batch hedged.
    pub is_limited: bool,
}

impl Error {
    /// For [`MissingIndex`](ErrorKind::MissingIndex), the indexes that the query needs. They
    /// print as an `index.yaml`.
    pub fn missing_index(&self) -> Option<&Indexes> {
        self.detail()
    }
}

impl Runner {
    pub fn limited(self) -> Self {
        Self { is_limited: true, ..self }
    }

    /// Sends a request that runs `query`, or that aggregates these properties over it.
    pub async fn send(
        &self,
        mut request: ReadRequest,
        query: &pb::Query,
        aggregated: &[&str],
        view: &View,
        call: &Call,
    ) -> Result<Answer> {
        // A stream outlives the checks that were made when it was built.
        self.db.check_open()?;
        if let Some(basis) = &self.basis {
            basis.check(query, &self.db, call).await?;
        }
        let service = &self.db.shared.service;
        if let Some(ramp) = query.kind.first().and_then(|it| service.traffic.ramp_of(&it.name)) {
            service.wait_at_ramp(ramp, 1, call, request.kind().rpc).await?;
        }
        request.kind().secret = self.secret || self.names_secret;
        let reply = service.read(request, view, &call.context()).await;
        reply.map_err(|error| {
            with_all_indexes(error, || needed_indexes(query, aggregated).into_iter().collect())
        })
    }

    /// The number of shards in use, and the snapshot that it holds for.
    pub async fn probe(
        &self,
        range: &Range,
        query: &pb::Query,
        call: &Call,
    ) -> Result<(u16, View)> {
        let view = &self.db.options.view;
        let mut probe = QueryCursor::new(range.probe(query), Bytes::new());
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

/// Adds `needed` to what a `MissingIndex` error names, so that one deploy serves the whole query.
pub(super) fn with_all_indexes(error: Error, needed: impl FnOnce() -> Indexes) -> Error {
    if error.kind() != ErrorKind::MissingIndex {
        return error;
    }
    let named = error.missing_index().cloned().unwrap_or_default();
    let indexes = Indexes::from_iter(named.into_iter().chain(needed()));
    if indexes.is_empty() {
        return error;
    }
    let entries: String =
        indexes.iter().map(|index| format!("\n{}", index.to_string().trim_end())).collect();
    let message = format!(
        "the query needs a composite index; add this to index.yaml and deploy it:{entries}"
    );
    Error::new(ErrorKind::MissingIndex, message)
        .with_detail(indexes)
        .with_status(error.status().cloned())
}

/// What a batch is billed. Of the index entries that it scanned, only those it returned are known.
fn cost_of(query: &pb::Query, rows: u64) -> Cost {
    let is_small = !query.projection.is_empty() && query.distinct_on.is_empty();
    let for_entries = if bills_entries(query) { rows.div_ceil(ENTRIES_PER_READ) } else { 0 };
    let reads = if is_small { 1 } else { rows.max(1) };
    let small_operations = if is_small { rows } else { 0 };
    Cost { reads: reads + for_entries, small_operations, ..Cost::NOTHING }
}

fn bills_entries(query: &pb::Query) -> bool {
    ranged_properties(query.filter.as_ref()).len() > 1
}

/// The companion that a row of a sharded index was projected to.
pub(super) fn companion_of<'a>(row: &'a EntityResult, range: &Range) -> Result<&'a str, Malformed> {
    match raw::find(&row.entity, range.property.as_bytes())?.map(|value| value.data) {
        Some(Data::Text(text) | Data::Blob(text)) => str::from_utf8(text).map_err(|_| Malformed),
        _ => Err(Malformed),
    }
}

/// One query and how far it has been read. A fetch that fails or is dropped changes nothing.
pub(super) struct QueryCursor {
    pub query: pb::Query,
    cursor: Bytes,
    pub is_done: bool,
    pub read_time: Option<Micros>,
    /// Set to ask the service to explain the query.
    pub explain: Option<pb::ExplainOptions>,
    /// The last explanation that it gave.
    pub metrics: Option<pb::ExplainMetrics>,
}

impl QueryCursor {
    pub fn new(query: pb::Query, cursor: Bytes) -> Self {
        Self { query, cursor, is_done: false, read_time: None, explain: None, metrics: None }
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
                return Err(Error::timeout("while the query made no progress"));
            }
        }
        Ok(Vec::new())
    }

    /// Like [`fetch`](Self::fetch), but rows that `accept` refuses are not passed over.
    pub async fn fetch_into<T>(
        &mut self,
        runner: &Runner,
        most: usize,
        view: &View,
        call: &Call,
        accept: impl FnOnce(Vec<EntityResult>) -> Result<T>,
    ) -> Result<T> {
        let before = (self.cursor.clone(), self.is_done);
        let rows = self.fetch(runner, most, view, call).await?;
        accept(rows).inspect_err(|_| (self.cursor, self.is_done) = before)
    }

    /// The most that a batch of `most` rows can be billed, if it may be hedged. No limit bounds
    /// the index entries that a query scans.
    fn hedge_price(&self, runner: &Runner, most: usize) -> Option<u32> {
        runner.db.shared.service.hedger.as_ref()?;
        let may_hedge = runner.is_limited && self.explain.is_none() && !bills_entries(&self.query);
        may_hedge.then(|| cost_of(&self.query, most as u64).reads)?.try_into().ok()
    }

    async fn fetch_batch(
        &mut self,
        runner: &Runner,
        most: usize,
        view: &View,
        call: &Call,
    ) -> Result<Vec<EntityResult>> {
        self.query.start_cursor = self.cursor.to_vec();
        self.query.limit = Some(i32::try_from(most).unwrap_or(i32::MAX));
        let service = &runner.db.shared.service;
        let mut request = ReadRequest::query(runner.db.partition(), &self.query, self.explain);
        let hedge_price = self.hedge_price(runner, most);
        request.kind().hedge_price = hedge_price;
        let answer = runner.send(request, &self.query, &[], view, call).await?;
        let QueryReply { batch, metrics } = reply::decode(answer.bytes)?;
        let rows = batch.as_ref().map_or(0, |batch| batch.rows.len());
        let cost = cost_of(&self.query, rows as u64);
        service.charge(&call.options.meters, cost);
        if answer.is_doubled {
            service.charge(&call.options.meters, cost);
            // Where the service stopped early, it may have gone further for the other copy.
            let is_whole = batch.as_ref().is_some_and(|it| it.more != More::NotFinished as i32);
            if is_whole && let (Some(hedger), Some(price)) = (&service.hedger, hedge_price) {
                hedger.refund(u64::from(price).saturating_sub(cost.reads));
            }
        }
        self.metrics = metrics.or(self.metrics.take());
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
        self.is_done = is_done;
        self.read_time = batch.read_time;
        view.note_read_time(batch.read_time);
        Ok(batch.rows)
    }
}
