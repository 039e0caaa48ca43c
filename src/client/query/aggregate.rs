//! Runs counts, sums and averages.

use bytes::Bytes;
use foldhash::HashSet;
use futures::future::try_join_all;
use parking_lot::Mutex;

use super::Query;
use super::cursor::{QueryCursor, Runner, with_all_indexes};
use super::forms::QueryForm;
use super::reader::Reader;
use super::stream::BATCH_BYTES;
use crate::error::{Error, ErrorKind, Result};
use crate::model::{Entity, Property, Value};
use crate::pb;
use crate::pb::aggregation_query::{QueryType, aggregation};
use crate::pb::value::ValueType;
use crate::query::aggregate::Aggregation;
use crate::query::index::Indexes;
use crate::query::markers::{Number, PlainIndex};
use crate::query::plan::aggregation::{AggregationMethod, AggregationRequest, Total};
use crate::query::plan::{Plan, Select, messages};
use crate::query::token::Position;
use crate::query::{Aggregate, Aggregates, Field, Row};
use crate::rpc::call::Call;
use crate::rpc::reply;
use crate::rpc::request::ReadRequest;
use crate::rpc::session::View;
use crate::traffic::Cost;
use crate::traffic::cost::ENTRIES_PER_READ;
use crate::wire::protobuf::Malformed;
use crate::wire::time::Micros;
use crate::wire::{hash, raw};

const MAX_AGGREGATIONS: usize = 5;

impl<T: Entity, R: Row<Entity = T>> Query<T, R> {
    /// How many entities match. That is billed as one read for each 1,000.
    ///
    /// Where the service could count an entity twice, the client counts the different keys. Where
    /// the client must check the filter, it reads whole entities.
    ///
    /// It fails with [`InvalidQuery`](ErrorKind::InvalidQuery),
    /// [`MissingIndex`](ErrorKind::MissingIndex) or [`IndexNotReady`](ErrorKind::IndexNotReady) as
    /// [`page`](Self::page) does.
    pub async fn count(&self) -> Result<u64> {
        self.aggregate(Aggregate::count()).await
    }

    /// How many entities match, but no more than `most`, which also bounds the cost.
    ///
    /// It fails as [`count`](Self::count) does.
    pub async fn count_up_to(&self, most: u64) -> Result<u64> {
        self.aggregate(Aggregate::count_up_to(most)).await
    }

    /// The sum of a field over the entities that match.
    ///
    /// It fails as [`count`](Self::count) does, and if a sum of integers does not fit an `i64`.
    pub async fn sum<V: Property + Number, I: PlainIndex>(
        &self,
        field: Field<T, V, I>,
    ) -> Result<V::Sum> {
        self.aggregate(field.sum()).await
    }

    /// The mean of a field over the entities that match, or `None` if none has a number there.
    ///
    /// It fails as [`count`](Self::count) does.
    pub async fn avg<V: Property + Number, I: PlainIndex>(
        &self,
        field: Field<T, V, I>,
    ) -> Result<Option<f64>> {
        self.aggregate(field.avg()).await
    }

    /// Up to five aggregations of one snapshot, in one RPC where the service can answer them together.
    ///
    /// It fails as [`count`](Self::count) and [`sum`](Self::sum) do.
    ///
    /// ```
    /// # use typed_datastore::{Aggregate, Datastore, Entity};
    /// # #[derive(Entity)] struct Task { #[datastore(index)] points: i64 }
    /// # #[tokio::main] async fn main() -> typed_datastore::Result<()> {
    /// # let db = Datastore::in_memory();
    /// # db.create_all([Task { points: 1 }, Task { points: 2 }]).await?;
    /// let points = Task::fields().points();
    /// let aggregations = (Aggregate::count(), points.sum(), points.avg());
    /// assert_eq!(db.query::<Task>().aggregate(aggregations).await?, (2, 3, Some(1.5)));
    /// # Ok(()) }
    /// ```
    pub async fn aggregate<A: Aggregates<T>>(&self, aggregates: A) -> Result<A::Output> {
        let call = self.call("aggregate");
        let results = self.run_aggregations(&aggregates.aggregations(), &call).await;
        call.end(results.and_then(|results| aggregates.read(&mut results.into_iter())))
    }

    /// The composite indexes that [`aggregate`](Self::aggregate) needs for these aggregations.
    ///
    /// It sends nothing, and fails with [`InvalidQuery`](ErrorKind::InvalidQuery) if the query
    /// cannot be run.
    pub fn aggregate_indexes<A: Aggregates<T>>(&self, aggregates: A) -> Result<Indexes> {
        let aggregations = aggregates.aggregations();
        let query = self.for_aggregations(&aggregations);
        let plan = query.plan(Select::Keys)?;
        Ok(match plan.aggregation_method(&query.spec, &aggregations)? {
            AggregationMethod::Service => plan.aggregation_indexes(&aggregations),
            AggregationMethod::CountKeys => plan.indexes(),
            AggregationMethod::ReadRows(select) => query.plan(select)?.indexes(),
        })
    }

    fn for_aggregations(&self, aggregations: &[Aggregation]) -> Self {
        let mut query = self.clone();
        query.spec.is_reversible = false;
        query.spec.drop_needless_orders(aggregations);
        query
    }

    async fn run_aggregations(
        &self,
        aggregations: &[Aggregation],
        call: &Call,
    ) -> Result<Vec<Value>> {
        let query = self.for_aggregations(aggregations);
        query
            .in_ready_form(Select::Keys, call, |form| aggregate_form(form, aggregations, call))
            .await
    }
}

async fn aggregate_form(
    QueryForm { spec, runner, plan }: QueryForm<'_>,
    aggregations: &[Aggregation],
    call: &Call,
) -> Result<Vec<Value>> {
    let mut fields = aggregations.iter().filter_map(Aggregation::field);
    let can_read = runner
        .basis
        .as_ref()
        .is_none_or(|basis| fields.all(|it| basis.can_read(&it.name, &runner.db)));
    let method = plan.aggregation_method(&spec, aggregations)?;
    let totals = match if can_read { method } else { AggregationMethod::ReadRows(Select::Entities) }
    {
        AggregationMethod::Service => {
            let totals = ask_service(&runner, &plan, aggregations, call).await;
            totals.map_err(|error| {
                with_all_indexes(error, || plan.aggregation_indexes(aggregations))
            })?
        }
        AggregationMethod::CountKeys => {
            let count = count_keys(&runner, &plan, plan.rows_needed(aggregations), call).await;
            let count = count.map_err(|error| with_all_indexes(error, || plan.indexes()))?;
            vec![Total::of_count(count); aggregations.len()]
        }
        AggregationMethod::ReadRows(select) => {
            let rows = spec.plan(select, runner.db.partition())?;
            let reader = Reader::new(runner, rows, &Position::default());
            add_rows(reader, aggregations, plan.rows_needed(aggregations), call).await?
        }
    };
    Ok(aggregations.iter().zip(totals).map(|(it, total)| plan.result(it, total)).collect())
}

/// The view to read all of a plan's parts in, as far as it is known, and how many shards they have.
async fn probe(runner: &Runner, plan: &Plan, call: &Call) -> Result<(u16, View)> {
    match (&plan.shards, plan.parts.first()) {
        (Some(range), Some(part)) => runner.probe(range, part, call).await,
        _ => Ok((0, runner.db.options.view.clone())),
    }
}

/// Has the service aggregate each part, all in one snapshot.
async fn ask_service(
    runner: &Runner,
    plan: &Plan,
    aggregations: &[Aggregation],
    call: &Call,
) -> Result<Vec<Total>> {
    let (shards, mut view) = probe(runner, plan, call).await?;
    let requests = plan.aggregation_requests(aggregations, shards);
    let mut waiting = requests.iter();
    let mut results = Vec::new();
    if plan.shards.is_none()
        && let Some(first) = waiting.next()
    {
        let (values, read_time) = ask(runner, first, &view, call).await?;
        view = view.pinned(read_time);
        results.push(values);
    }
    let rest: Vec<_> = waiting.map(|request| ask(runner, request, &view, call)).collect();
    results.extend(try_join_all(rest).await?.into_iter().map(|(values, _)| values));

    let mut totals = vec![Total::default(); aggregations.len()];
    for (request, values) in requests.iter().zip(results) {
        request.add_to(&mut totals, values);
    }
    Ok(totals)
}

/// Counts the different keys of all parts, in one snapshot, until there are `most`.
async fn count_keys(runner: &Runner, plan: &Plan, most: u64, call: &Call) -> Result<u64> {
    let seen = Mutex::new(HashSet::default());
    // Reads one batch, and says whether more are needed.
    let read_batch = async |cursor: &mut QueryCursor, view: &View| {
        let want = most.saturating_sub(seen.lock().len() as u64).min(ENTRIES_PER_READ);
        if want == 0 {
            return Ok(false);
        }
        for row in cursor.fetch(runner, want as usize, view, call).await? {
            seen.lock().insert(hash::digest([raw::key_of(&row.entity)?.ok_or(Malformed)?]));
        }
        Ok::<_, Error>(!cursor.is_done)
    };
    let (shards, mut view) = probe(runner, plan, call).await?;
    let keys_only = |query| pb::Query { projection: messages::keyed_projection(&[]), ..query };
    let queries = plan.queries(shards).into_iter().map(keys_only);
    let mut cursors: Vec<_> = queries.map(|query| QueryCursor::new(query, Bytes::new())).collect();
    if let Some(first) = cursors.first_mut() {
        read_batch(first, &view).await?;
        view = view.pinned(first.read_time);
    }
    let mut reads = Vec::new();
    for cursor in &mut cursors {
        reads.push(async {
            while read_batch(cursor, &view).await? {}
            Ok::<_, Error>(())
        });
    }
    try_join_all(reads).await?;
    Ok(seen.into_inner().len() as u64)
}

/// Aggregates up to `most` rows on the client.
async fn add_rows(
    reader: Reader,
    aggregations: &[Aggregation],
    most: u64,
    call: &Call,
) -> Result<Vec<Total>> {
    let mut reader = reader.within_bytes(BATCH_BYTES);
    let mut totals = vec![Total::default(); aggregations.len()];
    let mut left = most;
    loop {
        let rows = reader.next(left.min(ENTRIES_PER_READ) as usize, call).await?;
        if rows.is_empty() {
            return Ok(totals);
        }
        left = left.saturating_sub(rows.len() as u64);
        for row in rows {
            for (aggregation, total) in aggregations.iter().zip(&mut totals) {
                let added = total.add_entity(aggregation, &row.row.entity);
                added.map_err(|error| error.into_keyless_error(ErrorKind::Decode))?;
            }
        }
    }
}

async fn ask(
    runner: &Runner,
    request: &AggregationRequest,
    view: &View,
    call: &Call,
) -> Result<(Vec<Value>, Option<Micros>)> {
    let mut aggregations: Vec<_> = request.asked.iter().map(|(it, _)| it.clone()).collect();
    // The bill goes by the entries scanned, which only a count shows.
    let is_metered = !call.options.meters.is_empty();
    if is_metered
        && aggregations.len() < MAX_AGGREGATIONS
        && !aggregations.iter().all(Aggregation::is_count)
    {
        aggregations.push(Aggregation::Count { up_to: None });
    }
    let message = |(at, aggregation): (usize, &Aggregation)| {
        let operator = match aggregation {
            Aggregation::Count { up_to } => aggregation::Operator::Count(aggregation::Count {
                up_to: up_to.and_then(|most| most.max(1).try_into().ok()),
            }),
            Aggregation::Sum(field) => aggregation::Operator::Sum(aggregation::Sum {
                property: Some(messages::reference(&field.name)),
            }),
            Aggregation::Average(field) => aggregation::Operator::Avg(aggregation::Avg {
                property: Some(messages::reference(&field.name)),
            }),
        };
        pb::aggregation_query::Aggregation {
            alias: format!("figure_{at}"),
            operator: Some(operator),
        }
    };
    let asked: Vec<_> = aggregations.iter().enumerate().map(message).collect();
    let query = pb::AggregationQuery {
        aggregations: asked,
        query_type: Some(QueryType::NestedQuery(request.query.clone())),
    };
    let read = ReadRequest::aggregation(runner.db.partition(), &query);
    let reply = runner.send(read, &request.query, &request.properties(), view, call).await?;

    let batch =
        reply::decode::<pb::RunAggregationQueryResponse>(reply.bytes)?.batch.ok_or(Malformed)?;
    let results = &batch.aggregation_results.first().ok_or(Malformed)?.aggregate_properties;
    let value = |it: &pb::aggregation_query::Aggregation| match results
        .get(&it.alias)
        .and_then(|value| value.value_type.as_ref())
    {
        Some(ValueType::IntegerValue(integer)) => Ok(Value::Integer(*integer)),
        Some(ValueType::DoubleValue(double)) => Ok(Value::Double(*double)),
        Some(ValueType::NullValue(_)) => Ok(Value::Null),
        _ => Err(Malformed),
    };
    let values = query.aggregations.iter().map(value).collect::<Result<Vec<_>, _>>()?;
    let counts = aggregations.iter().zip(&values).filter(|(aggregation, _)| aggregation.is_count());
    let entries: u64 = counts.filter_map(|(_, count)| count.to().ok()).max().unwrap_or(0);
    let cost = Cost { reads: entries.div_ceil(ENTRIES_PER_READ).max(1), ..Cost::NOTHING };
    runner.db.shared.service.charge(&call.options.meters, cost);
    let read_time = batch.read_time.map(Micros::from_pb);
    view.note_read_time(read_time);
    Ok((values, read_time))
}
