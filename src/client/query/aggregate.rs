//! Runs counts, sums and averages.

use futures::future::try_join_all;
use prost::Message;
use prost_types::Timestamp;

use super::Query;
use super::reader::Reader;
use super::source::Runner;
use crate::client::call::Call;
use crate::client::rpc::messages;
use crate::client::rpc::session::View;
use crate::error::Result;
use crate::model::wire::{Damaged, Put};
use crate::model::{Entity, Property, Value};
use crate::pb;
use crate::pb::aggregation_query::{Aggregation, QueryType, aggregation};
use crate::pb::value::ValueType;
use crate::query::aggregate::Figure;
use crate::query::markers::{Number, PlainIndex};
use crate::query::plan::{Plan, Select};
use crate::query::token::Position;
use crate::query::{Aggregate, Aggregates, Field, Row, invalid, wire};
use crate::traffic::Cost;
use crate::transport::Rpc;

const MAX_FIGURES: usize = 5;
const ENTRIES_PER_READ: u64 = 1000;

impl<T: Entity, R: Row<Entity = T>> Query<T, R> {
    /// How many entities match. That is billed as one read for each 1,000.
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

    /// Up to five figures in one RPC. All of them leave out an entity that lacks any of their fields.
    ///
    /// ```
    /// # use typed_datastore::{Aggregate, Datastore, Entity};
    /// # #[derive(Entity)] struct Task { #[datastore(index)] points: i64 }
    /// # #[tokio::main] async fn main() -> typed_datastore::Result<()> {
    /// # let db = Datastore::in_memory();
    /// # db.create_all([Task { points: 1 }, Task { points: 2 }]).await?;
    /// let points = Task::fields().points();
    /// let figures = (Aggregate::count(), points.sum(), points.avg());
    /// assert_eq!(db.query::<Task>().aggregate(figures).await?, (2, 3, Some(1.5)));
    /// # Ok(()) }
    /// ```
    pub async fn aggregate<A: Aggregates<T>>(&self, aggregates: A) -> Result<A::Output> {
        let call = self.db.call("aggregate", &self.spec.kind);
        let figures = aggregates.figures();
        let results = async { run::<T>(self.runner(Select::Keys)?, &figures, &call).await };
        call.end(results.await.and_then(|results| A::read(&mut results.into_iter())))
    }
}

async fn run<T: Entity>(
    (runner, plan): (Runner, Plan),
    figures: &[Figure],
    call: &Call,
) -> Result<Vec<Value>> {
    let is_split = plan.parts.len() > 1 || plan.shards.is_some();
    let overlaps = plan.parts.len() > 1 && !plan.disjoint;
    let adds_up = |figure: &Figure| match figure {
        Figure::Count { .. } => true,
        Figure::Sum(_) => !overlaps && plan.limit.is_none(),
        Figure::Average(_) => false,
    };
    if is_split && !figures.iter().all(adds_up) {
        return Err(invalid(
            "this query runs in parts, as it has a sharded index or more than 30 alternatives: \
             `avg` cannot be put together from those (divide `sum` by `count`), nor can `sum` if \
             there is a limit or an entity can be in two parts",
        ));
    }
    let limit = plan.limit.unwrap_or(u64::MAX);
    let bound = |figure: &Figure| {
        if let Figure::Count { up_to } = figure {
            Some(up_to.unwrap_or(u64::MAX).min(limit))
        } else {
            None
        }
    };
    let totals = if overlaps {
        let most = figures.iter().filter_map(bound).max();
        vec![count_keys::<T>(runner, Plan { limit: most, ..plan }, call).await?; figures.len()]
    } else {
        add_parts(&runner, &plan, figures, call).await?
    };
    let capped = |(total, figure)| match (total, bound(figure)) {
        (Value::Integer(count), Some(most)) => {
            Value::Integer(count.min(i64::try_from(most).unwrap_or(i64::MAX)))
        }
        (total, _) => total,
    };
    Ok(totals.into_iter().zip(figures).map(capped).collect())
}

/// Counts by merging, where adding would count an entity twice.
async fn count_keys<T: Entity>(runner: Runner, plan: Plan, call: &Call) -> Result<Value> {
    let (mut reader, mut count) = (Reader::new::<T>((runner, plan), &Position::default())?, 0);
    while let found @ 1.. = reader.next(1000, call).await?.len() {
        count += found as i64;
    }
    Ok(Value::Integer(count))
}

/// Asks each part, all in one snapshot.
async fn add_parts(
    runner: &Runner,
    plan: &Plan,
    figures: &[Figure],
    call: &Call,
) -> Result<Vec<Value>> {
    let (mut parts, mut view, mut shards) = (Vec::new(), runner.db.scope.view.clone(), 0);
    if let (Some(range), Some(part)) = (&plan.shards, plan.parts.first()) {
        (shards, view) = runner.probe(range, part, call).await?;
    }
    let mut queries = plan.queries(shards).into_iter().filter(|_| plan.limit != Some(0));
    if plan.shards.is_none()
        && let Some(first) = queries.next()
    {
        let (values, read_time) = ask(runner, first, plan.limit, figures, &view, call).await?;
        view = view.pinned(read_time);
        parts.push(values);
    }
    let rest: Vec<_> =
        queries.map(|query| ask(runner, query, plan.limit, figures, &view, call)).collect();
    parts.extend(try_join_all(rest).await?.into_iter().map(|(values, _)| values));
    let add = |total: Value, part: &Value| match (&total, part) {
        (Value::Null, part) => part.clone(),
        (Value::Integer(a), Value::Integer(b)) if a.checked_add(*b).is_some() => {
            Value::Integer(a + b)
        }
        _ => Value::Double(as_double(&total) + as_double(part)),
    };
    let total = |(at, figure): (usize, &Figure)| {
        let empty =
            if matches!(figure, Figure::Average(_)) { Value::Null } else { Value::Integer(0) };
        parts.iter().filter_map(|values| values.get(at)).fold(empty, add)
    };
    Ok(figures.iter().enumerate().map(total).collect())
}

fn as_double(value: &Value) -> f64 {
    match value {
        Value::Integer(integer) => *integer as f64,
        Value::Double(double) => *double,
        _ => 0.0,
    }
}

async fn ask(
    runner: &Runner,
    mut query: pb::Query,
    limit: Option<u64>,
    figures: &[Figure],
    view: &View,
    call: &Call,
) -> Result<(Vec<Value>, Option<Timestamp>)> {
    query.projection = query.distinct_on.iter().map(|it| wire::projection(&it.name)).collect();
    query.limit = limit.and_then(|limit| limit.try_into().ok());
    let mut figures = figures.to_vec();
    // The bill goes by the entries scanned, which only a count shows.
    let is_count = |figure: &Figure| matches!(figure, Figure::Count { .. });
    if !call.scope.meters.is_empty() && figures.len() < MAX_FIGURES && !figures.iter().all(is_count)
    {
        figures.push(Figure::Count { up_to: None });
    }
    let aggregation = |(at, figure): (usize, &Figure)| {
        let operator = match figure {
            Figure::Count { up_to } => aggregation::Operator::Count(aggregation::Count {
                up_to: up_to.and_then(|most| most.max(1).try_into().ok()),
            }),
            Figure::Sum(name) => aggregation::Operator::Sum(aggregation::Sum {
                property: Some(wire::reference(name)),
            }),
            Figure::Average(name) => aggregation::Operator::Avg(aggregation::Avg {
                property: Some(wire::reference(name)),
            }),
        };
        Aggregation { alias: format!("figure_{at}"), operator: Some(operator) }
    };
    let aggregations: Vec<_> = figures.iter().enumerate().map(aggregation).collect();
    let request = pb::AggregationQuery {
        aggregations,
        query_type: Some(QueryType::NestedQuery(query.clone())),
    };
    let mut body = Vec::new();
    body.put_bytes(3, &request.encode_to_vec());
    let aggregated: Vec<_> = figures.iter().filter_map(Figure::property).collect();
    let reply =
        runner.send(Rpc::RunAggregationQuery, &body, (&query, &aggregated), view, call).await?;

    let batch = messages::decode::<pb::RunAggregationQueryResponse>(reply)?.batch.ok_or(Damaged)?;
    let results = &batch.aggregation_results.first().ok_or(Damaged)?.aggregate_properties;
    let value =
        |it: &Aggregation| match results.get(&it.alias).and_then(|value| value.value_type.as_ref())
        {
            Some(ValueType::IntegerValue(integer)) => Ok(Value::Integer(*integer)),
            Some(ValueType::DoubleValue(double)) => Ok(Value::Double(*double)),
            Some(ValueType::NullValue(_)) => Ok(Value::Null),
            _ => Err(Damaged),
        };
    let values = request.aggregations.iter().map(value).collect::<Result<Vec<_>, _>>()?;
    let counts = figures.iter().zip(&values).filter(|(figure, _)| is_count(figure));
    let entries: u64 = counts.filter_map(|(_, count)| count.to().ok()).max().unwrap_or(0);
    call.scope
        .meters
        .charge(Cost { reads: entries.div_ceil(ENTRIES_PER_READ).max(1), ..Cost::NOTHING });
    Ok((values, batch.read_time))
}
