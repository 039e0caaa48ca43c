//! The aggregation requests that answer a plan, and how their results add up.

use super::{Plan, messages};
use crate::error::{Error, Result};
use crate::model::Value;
use crate::pb;
use crate::pb::composite_filter::Operator as Join;
use crate::pb::property_filter::Operator;
use crate::pb::value::ValueType;
use crate::query::aggregate::Aggregation;
use crate::query::index::shape::name_of;

/// One aggregation request.
pub(crate) struct AggregationRequest {
    pub query: pb::Query,
    pub figures: Vec<Aggregation>,
    /// Set if its first figure counts the numbers behind the average at this place.
    pub weighs: Option<usize>,
}

impl AggregationRequest {
    /// The properties that it sums or averages.
    pub fn properties(&self) -> Vec<&str> {
        self.figures.iter().filter_map(Aggregation::property).collect()
    }
}

impl Plan {
    fn is_split(&self) -> bool {
        self.parts.len() > 1 || self.shards.is_some()
    }

    /// Refuses figures that cannot be made exact.
    pub fn require_exact(&self, figures: &[Aggregation]) -> Result<()> {
        if figures.iter().all(Aggregation::is_count) {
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

    /// The requests for `figures`, those on a sharded index for the first `shards` shards.
    pub fn tallies(&self, figures: &[Aggregation], shards: u16) -> Vec<AggregationRequest> {
        let mut tallies = Vec::new();
        for mut query in self.queries(shards).into_iter().filter(|_| self.limit != Some(0)) {
            query.projection =
                query.distinct_on.iter().map(|it| messages::projection(&it.name)).collect();
            query.limit = self.limit.and_then(|limit| limit.try_into().ok());
            let mut asked = figures.to_vec();
            // Averages do not add up, but their sums and weights do.
            for (at, figure) in asked.iter_mut().enumerate().filter(|_| self.is_split()) {
                if let Aggregation::Average(name) = figure {
                    tallies.push(AggregationRequest {
                        weighs: Some(at),
                        ..self.weight(&query, name, figures)
                    });
                    *figure = Aggregation::Sum(std::mem::take(name));
                }
            }
            tallies.push(AggregationRequest { query, figures: asked, weighs: None });
        }
        tallies
    }

    /// Counts the entities in which `name` is not null, among those that have every figure's field.
    fn weight(&self, query: &pb::Query, name: &str, figures: &[Aggregation]) -> AggregationRequest {
        let mut query = query.clone();
        let null = messages::of_type(ValueType::NullValue(0));
        let not_null = messages::condition(name, Operator::GreaterThan, null);
        query.filter = messages::join(Join::And, query.filter.into_iter().chain([not_null]));
        // The first order must have an inequality, as a shard's has.
        if self.shards.is_none() {
            query.order.retain(|order| name_of(&order.property) != name);
            query.order.insert(0, messages::order(name, false));
        }
        let others =
            figures.iter().filter_map(Aggregation::property).filter(|other| *other != name);
        let others = others.map(|other| Aggregation::Sum(other.to_owned()));
        let figures = [Aggregation::Count { up_to: None }].into_iter().chain(others).collect();
        AggregationRequest { query, figures, weighs: None }
    }

    /// The most that a count can come to.
    pub fn bound(&self, figure: &Aggregation) -> u64 {
        let up_to = if let Aggregation::Count { up_to } = figure { *up_to } else { None };
        up_to.into_iter().chain(self.limit).min().unwrap_or(u64::MAX)
    }

    /// Each figure's value, from each tally's.
    pub fn totals(
        &self,
        figures: &[Aggregation],
        results: &[(&AggregationRequest, Vec<Value>)],
    ) -> Vec<Value> {
        let total = |weighs: Option<usize>, at: usize| {
            let results = results.iter().filter(|(tally, _)| tally.weighs == weighs);
            Total::of(results.filter_map(|(_, values)| values.get(at)))
        };
        let value = |(at, figure): (usize, &Aggregation)| {
            let Total { integers, doubles } = total(None, at);
            let sum = integers as f64 + doubles.unwrap_or(0.0);
            match figure {
                Aggregation::Count { .. } => {
                    let count = integers.min(self.bound(figure).into());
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
        figures.iter().enumerate().map(value).collect()
    }
}

#[derive(Default)]
struct Total {
    integers: i128,
    doubles: Option<f64>,
}

impl Total {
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
