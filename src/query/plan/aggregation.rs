//! The aggregation requests that answer a plan, and how their results add up.

use super::{Plan, messages};
use crate::error::{Error, Result};
use crate::model::Value;
use crate::pb;
use crate::pb::composite_filter::Operator as Join;
use crate::pb::property_filter::Operator;
use crate::pb::value::ValueType;
use crate::query::aggregate::Aggregation;
use crate::query::index::Direction;
use crate::query::index::shape::name_of;

/// One aggregation request.
pub(crate) struct AggregationRequest {
    pub query: pb::Query,
    pub aggregations: Vec<Aggregation>,
    /// Set if it only fetches the weight of the average at this position: how many values that
    /// average is over. Its first aggregation is that count.
    pub weight_of: Option<usize>,
}

impl AggregationRequest {
    /// The properties that it sums or averages.
    pub fn properties(&self) -> Vec<&str> {
        self.aggregations.iter().filter_map(Aggregation::property).collect()
    }
}

impl Plan {
    fn is_split(&self) -> bool {
        self.parts.len() > 1 || self.shards.is_some()
    }

    /// Refuses aggregations that cannot be made exact.
    pub fn require_exact(&self, aggregations: &[Aggregation]) -> Result<()> {
        if aggregations.iter().all(Aggregation::is_count) {
            Ok(())
        } else if self.counts_twice {
            Err(Error::invalid_query(
                "`sum` and `avg` could take an entity twice here, as it can match several elements \
                 of a list, or several parts of an `or` with more than 30 alternatives: stream a \
                 projection and add that up",
            ))
        } else if self.is_split() && self.limit.is_some() {
            Err(Error::invalid_query(
                "`sum` and `avg` cannot have a `limit` in a query that runs in parts, as one on a \
                 sharded index or with more than 30 alternatives does",
            ))
        } else {
            Ok(())
        }
    }

    /// The requests for `aggregations`, those on a sharded index for the first `shards` shards.
    pub fn aggregation_requests(
        &self,
        aggregations: &[Aggregation],
        shards: u16,
    ) -> Vec<AggregationRequest> {
        let mut requests = Vec::new();
        if self.limit == Some(0) {
            return requests;
        }
        for mut query in self.queries(shards) {
            query.projection =
                query.distinct_on.iter().map(|it| messages::projection(&it.name)).collect();
            query.limit = self.limit.and_then(|limit| limit.try_into().ok());
            let mut asked = aggregations.to_vec();
            // The parts' averages cannot be combined, so each part is asked for a sum and a count.
            for (at, aggregation) in asked.iter_mut().enumerate() {
                if self.is_split()
                    && let Aggregation::Average(name) = aggregation
                {
                    requests.push(AggregationRequest {
                        weight_of: Some(at),
                        ..self.weight(&query, name, aggregations)
                    });
                    *aggregation = Aggregation::Sum(std::mem::take(name));
                }
            }
            requests.push(AggregationRequest { query, aggregations: asked, weight_of: None });
        }
        requests
    }

    /// Counts the entities in which `name` is not null, among those that have every aggregated
    /// field.
    fn weight(
        &self,
        query: &pb::Query,
        name: &str,
        aggregations: &[Aggregation],
    ) -> AggregationRequest {
        let mut query = query.clone();
        let null = messages::of_type(ValueType::NullValue(0));
        let not_null = messages::condition(name, Operator::GreaterThan, null);
        query.filter = messages::join(Join::And, query.filter.into_iter().chain([not_null]));
        // The service wants the first order to have an inequality. A shard's query has that
        // already.
        if self.shards.is_none() {
            query.order.retain(|order| name_of(&order.property) != name);
            query.order.insert(0, messages::order(name, Direction::Ascending));
        }
        let others =
            aggregations.iter().filter_map(Aggregation::property).filter(|other| *other != name);
        let others = others.map(|other| Aggregation::Sum(other.to_owned()));
        let aggregations = [Aggregation::Count { up_to: None }].into_iter().chain(others).collect();
        AggregationRequest { query, aggregations, weight_of: None }
    }

    /// The most that a count can come to.
    pub fn bound(&self, aggregation: &Aggregation) -> u64 {
        let up_to = if let Aggregation::Count { up_to } = aggregation { *up_to } else { None };
        up_to.into_iter().chain(self.limit).min().unwrap_or(u64::MAX)
    }

    /// Adds up the results of the requests, into one value for each aggregation.
    pub fn totals(
        &self,
        aggregations: &[Aggregation],
        results: &[(&AggregationRequest, Vec<Value>)],
    ) -> Vec<Value> {
        let total = |weight_of: Option<usize>, at: usize| {
            let results = results.iter().filter(|(request, _)| request.weight_of == weight_of);
            RunningSum::of(results.filter_map(|(_, values)| values.get(at)))
        };
        let value = |(at, aggregation): (usize, &Aggregation)| {
            let RunningSum { integers, doubles } = total(None, at);
            let sum = integers as f64 + doubles.unwrap_or(0.0);
            match aggregation {
                Aggregation::Count { .. } => {
                    let count = integers.min(self.bound(aggregation).into());
                    Value::Integer(count.try_into().unwrap_or(i64::MAX))
                }
                Aggregation::Sum(_) => match (integers.try_into(), doubles) {
                    (Ok(integer), None) => Value::Integer(integer),
                    _ => Value::Double(sum),
                },
                Aggregation::Average(_) if !self.is_split() => doubles.into(),
                Aggregation::Average(_) => match total(Some(at), 0).integers {
                    0 => Value::Null,
                    weight => Value::Double(sum / weight as f64),
                },
            }
        };
        aggregations.iter().enumerate().map(value).collect()
    }
}

#[derive(Default)]
struct RunningSum {
    integers: i128,
    doubles: Option<f64>,
}

impl RunningSum {
    fn of<'a>(values: impl Iterator<Item = &'a Value>) -> Self {
        let mut total = Self::default();
        for value in values {
            match value {
                Value::Integer(integer) => total.integers += i128::from(*integer),
                Value::Double(double) => *total.doubles.get_or_insert(0.0) += double,
                _ => {}
            }
        }
        total
    }
}
