//! Runs counts, sums and averages.

use foldhash::HashSet;
use futures::future::try_join_all;

use super::Query;
use super::cursor::Runner;
use super::reader::Reader;
use crate::error::Result;
use crate::model::{Entity, Property, Value};
use crate::pb;
use crate::pb::aggregation_query::{QueryType, aggregation};
use crate::pb::value::ValueType;
use crate::query::aggregate::Aggregation;
use crate::query::index::{Indexes, needed_indexes};
use crate::query::markers::{Number, PlainIndex};
use crate::query::plan::aggregation::AggregationRequest;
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
    /// Where the service would count an entity once for each matching element of a list, the
    /// keys are read and counted here.
    pub async fn count(&self) -> Result<u64> {
        self.aggregate(Aggregate::count()).await
    }

    /// How many entities match, but no more than `most`, which also bounds the cost.
    pub async fn count_up_to(&self, most: u64) -> Result<u64> {
        self.aggregate(Aggregate::count_up_to(most)).await
    }

    /// The sum of a field over the entities that match.
    pub async fn sum<V: Property + Number, I: PlainIndex>(
        &self,
        field: Field<T, V, I>,
    ) -> Result<V::Sum> {
        self.aggregate(field.sum()).await
    }

    /// The mean of a field over the entities that match, or `None` if none has a number there.
    pub async fn avg<V: Property + Number, I: PlainIndex>(
        &self,
        field: Field<T, V, I>,
    ) -> Result<Option<f64>> {
        self.aggregate(field.avg()).await
    }

    /// Up to five aggregations in one RPC. All of them leave out an entity that lacks any of their fields.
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
        let call = self.db.call("aggregate", &self.spec.kind);
        let aggregations = aggregates.aggregations();
        let results = async { run::<T>(self.runner(Select::Keys)?, &aggregations, &call).await };
        call.end(results.await.and_then(|results| A::read(&mut results.into_iter())))
    }

    /// The composite indexes that [`aggregate`](Self::aggregate) needs for these aggregations.
    pub fn aggregate_indexes<A: Aggregates<T>>(&self, aggregates: A) -> Result<Indexes> {
        let plan = self.plan(Select::Keys)?;
        let aggregations = aggregates.aggregations();
        plan.require_exact(&aggregations)?;
        if plan.counts_twice {
            return Ok(plan.indexes());
        }
        let requests = plan.aggregation_requests(&aggregations, 1);
        Ok(requests.iter().flat_map(|it| needed_indexes(&it.query, &it.properties())).collect())
    }
}

async fn run<T: Entity>(
    (runner, plan): (Runner, Plan),
    aggregations: &[Aggregation],
    call: &Call,
) -> Result<Vec<Value>> {
    plan.require_exact(aggregations)?;
    if !plan.counts_twice {
        return add_parts(&runner, &plan, aggregations, call).await;
    }
    let bounds: Vec<_> = aggregations.iter().map(|aggregation| plan.bound(aggregation)).collect();
    let most = bounds.iter().copied().max().unwrap_or(0);
    let count = count_keys::<T>(runner, plan, most, call).await?;
    Ok(bounds.into_iter().map(|most| Value::Integer(count.min(most) as i64)).collect())
}

/// Counts the different keys, until there are `most`, where the service would count some twice.
async fn count_keys<T: Entity>(runner: Runner, plan: Plan, most: u64, call: &Call) -> Result<u64> {
    let mut reader =
        Reader::new::<T>((runner, Plan { limit: None, ..plan }), &Position::default())?;
    let mut seen = HashSet::default();
    loop {
        let want = most.saturating_sub(seen.len() as u64).min(ENTRIES_PER_READ);
        let rows = reader.next(want as usize, call).await?;
        if rows.is_empty() {
            return Ok(seen.len() as u64);
        }
        for fetched in rows {
            seen.insert(hash::digest([raw::key_of(&fetched.row.entity)?.ok_or(Malformed)?]));
        }
    }
}

/// Asks each part, all in one snapshot.
async fn add_parts(
    runner: &Runner,
    plan: &Plan,
    aggregations: &[Aggregation],
    call: &Call,
) -> Result<Vec<Value>> {
    let mut results = Vec::new();
    let mut view = runner.db.options.view.clone();
    let mut shards = 0;
    if let (Some(range), Some(part)) = (&plan.shards, plan.parts.first()) {
        (shards, view) = runner.probe(range, part, call).await?;
    }
    let requests = plan.aggregation_requests(aggregations, shards);
    let mut waiting = requests.iter();
    if plan.shards.is_none()
        && let Some(first) = waiting.next()
    {
        let (values, read_time) = ask(runner, first, &view, call).await?;
        view = view.pinned(read_time);
        results.push(values);
    }
    let rest: Vec<_> = waiting.map(|request| ask(runner, request, &view, call)).collect();
    results.extend(try_join_all(rest).await?.into_iter().map(|(values, _)| values));
    Ok(plan.totals(aggregations, &requests.iter().zip(results).collect::<Vec<_>>()))
}

async fn ask(
    runner: &Runner,
    request: &AggregationRequest,
    view: &View,
    call: &Call,
) -> Result<(Vec<Value>, Option<Micros>)> {
    let mut aggregations = request.aggregations.clone();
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
            Aggregation::Sum(name) => aggregation::Operator::Sum(aggregation::Sum {
                property: Some(messages::reference(name)),
            }),
            Aggregation::Average(name) => aggregation::Operator::Avg(aggregation::Avg {
                property: Some(messages::reference(name)),
            }),
        };
        pb::aggregation_query::Aggregation {
            alias: format!("figure_{at}"),
            operator: Some(operator),
        }
    };
    let messages: Vec<_> = aggregations.iter().enumerate().map(message).collect();
    let query = pb::AggregationQuery {
        aggregations: messages,
        query_type: Some(QueryType::NestedQuery(request.query.clone())),
    };
    let read = ReadRequest::aggregation(runner.db.partition(), &query);
    let reply = runner.send(read, &request.query, &request.properties(), view, call).await?;

    let batch = reply::decode::<pb::RunAggregationQueryResponse>(reply)?.batch.ok_or(Malformed)?;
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
    call.options
        .meters
        .charge(Cost { reads: entries.div_ceil(ENTRIES_PER_READ).max(1), ..Cost::NOTHING });
    Ok((values, batch.read_time.map(Micros::from_pb)))
}
