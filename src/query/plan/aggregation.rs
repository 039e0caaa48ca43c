//! How a plan's counts, sums and averages are found, and how the parts' results add up.

use std::collections::BTreeMap;

use super::{Plan, Select, Spec, messages};
use crate::error::Result;
use crate::model::{Value, ValueError};
use crate::pb;
use crate::pb::composite_filter::Operator as Join;
use crate::pb::property_filter::Operator;
use crate::pb::value::ValueType;
use crate::query::aggregate::Aggregation;
use crate::query::filter::IndexChoice;
use crate::query::index::shape::name_of;
use crate::query::index::{Direction, Indexes, needed_indexes};
use crate::query::path::{FieldPath, Writers, bare};
use crate::wire::raw::Data;

/// The kinds that list a database's names. The service aggregates none of them.
const METADATA_KINDS: [&str; 3] = ["__namespace__", "__kind__", "__property__"];

pub(crate) enum AggregationMethod {
    /// The service's own results are right, or add up to what is.
    Service,
    /// It could count an entity twice, so the client counts the different keys.
    CountKeys,
    /// The client reads the rows, and adds them up itself.
    ReadRows(Select),
}

/// One of the service's aggregation queries.
pub(crate) struct AggregationRequest {
    pub query: pb::Query,
    pub asked: Vec<(Aggregation, Contribution)>,
}

/// What a result of the service is to the user's aggregation at some position.
#[derive(Clone, Copy)]
pub(crate) enum Contribution {
    Count(usize),
    Sum(usize),
    /// The average itself, of a query with one part.
    Mean(usize),
}

impl AggregationRequest {
    /// The properties that it sums or averages.
    pub fn properties(&self) -> Vec<&str> {
        self.asked.iter().filter_map(|(it, _)| Some(&*it.field()?.name)).collect()
    }

    pub fn add_to(&self, totals: &mut [Total], results: Vec<Value>) {
        for ((_, contribution), result) in self.asked.iter().zip(results) {
            match (*contribution, result) {
                (Contribution::Count(at), count) => totals[at].count += count.to().unwrap_or(0u64),
                (Contribution::Sum(at), Value::Integer(sum)) => {
                    totals[at].integers += i128::from(sum)
                }
                (Contribution::Sum(at), Value::Double(sum)) => totals[at].add_double(sum),
                (Contribution::Mean(at), Value::Double(mean)) => {
                    totals[at].add_double(mean);
                    totals[at].count = 1;
                }
                _ => {}
            }
        }
    }
}

impl Spec {
    /// Drops the orders if they cannot change `aggregations`, and would make the plan larger.
    pub fn drop_needless_orders(&mut self, aggregations: &[Aggregation]) {
        let chooses_rows = self.limit.is_some() || !self.distinct.is_empty();
        if chooses_rows && !aggregations.iter().all(Aggregation::is_count) {
            return;
        }
        let is_costly = |field: &FieldPath| field.may_be_absent() || field.mixes_numbers();
        if self.orders.iter().any(|(it, _)| it.index == IndexChoice::Plain && is_costly(&it.field))
        {
            self.orders.retain(|(target, _)| target.index != IndexChoice::Plain);
        }
    }
}

impl Plan {
    fn is_split(&self) -> bool {
        self.parts.len() > 1 || self.shards.is_some()
    }

    /// For the plan of `spec` that selects keys.
    pub fn aggregation_method(
        &self,
        spec: &Spec,
        aggregations: &[Aggregation],
    ) -> Result<AggregationMethod> {
        let is_distinct = !spec.distinct.is_empty();
        if aggregations.iter().all(Aggregation::is_count) {
            return Ok(if self.check.is_some() || self.is_distinct_on_client {
                AggregationMethod::ReadRows(Select::Keys)
            } else if (self.counts_twice && !is_distinct) || METADATA_KINDS.contains(&&*spec.kind) {
                AggregationMethod::CountKeys
            } else {
                AggregationMethod::Service
            });
        }
        // The service would break ties by the fields that it adds up, so a limit could take other rows.
        let mut service_is_right =
            self.check.is_none() && !self.counts_twice && !is_distinct && self.limit.is_none();
        for aggregation in aggregations {
            service_is_right &= self.can_ask_service(aggregation)?;
        }
        Ok(if service_is_right {
            AggregationMethod::Service
        } else {
            AggregationMethod::ReadRows(Select::Entities)
        })
    }

    fn can_ask_service(&self, aggregation: &Aggregation) -> Result<bool> {
        let Some(field) = aggregation.field() else { return Ok(true) };
        // The service skips the nulls that the model reads as a default.
        let default = field.default_for_null()?.filter(|_| field.writers != Writers::Library);
        let is_zero = |value: &Value| value.to::<f64>().is_ok_and(|number| number == 0.0);
        let misses_default = default.is_some_and(|default| {
            matches!(aggregation, Aggregation::Average(_)) || !is_zero(&default)
        });
        // An index has each value of a list once, and what other variants store under the same name.
        Ok(!(misses_default
            || field.steps.iter().any(|step| step.only_in.is_some())
            || field.is_repeated()))
    }

    /// The composite indexes that the service needs to answer `aggregations`.
    pub fn aggregation_indexes(&self, aggregations: &[Aggregation]) -> Indexes {
        let requests = self.aggregation_requests(aggregations, 1);
        requests.iter().flat_map(|it| needed_indexes(&it.query, &it.properties())).collect()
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
            requests.extend(self.requests_for_part(&query, aggregations));
        }
        requests
    }

    /// A request leaves out every entity that lacks any of its fields. So a field that can be
    /// absent gets a request of its own.
    fn requests_for_part(
        &self,
        query: &pb::Query,
        aggregations: &[Aggregation],
    ) -> Vec<AggregationRequest> {
        let mut by_absent_field = BTreeMap::<_, Vec<_>>::new();
        let mut requests = Vec::new();
        for (at, aggregation) in aggregations.iter().enumerate() {
            let asked = match aggregation {
                Aggregation::Count { .. } => (aggregation.clone(), Contribution::Count(at)),
                Aggregation::Sum(_) => (aggregation.clone(), Contribution::Sum(at)),
                // The parts' averages cannot be combined, so each is asked for a sum and a count.
                Aggregation::Average(field) if self.is_split() => {
                    requests.push(self.count_of_numbers(query, field, at));
                    (Aggregation::Sum(field.clone()), Contribution::Sum(at))
                }
                Aggregation::Average(_) => (aggregation.clone(), Contribution::Mean(at)),
            };
            let absent_field = aggregation.field().filter(|field| field.may_be_absent());
            by_absent_field.entry(absent_field.map(|field| &field.name)).or_default().push(asked);
        }
        let request = |asked| AggregationRequest { query: query.clone(), asked };
        requests.extend(by_absent_field.into_values().map(request));
        requests
    }

    /// Counts the entities in which `field` is not null, for the average at `position`.
    fn count_of_numbers(
        &self,
        query: &pb::Query,
        field: &FieldPath,
        position: usize,
    ) -> AggregationRequest {
        let mut query = query.clone();
        let null = messages::of_type(ValueType::NullValue(0));
        let not_null = messages::condition(&field.name, Operator::GreaterThan, null);
        query.filter = messages::join(Join::And, query.filter.into_iter().chain([not_null]));
        // The service wants the first order to have an inequality. A shard's query has that already.
        if self.shards.is_none() {
            query.order.retain(|order| name_of(&order.property) != field.name);
            query.order.insert(0, messages::order(&field.name, Direction::Ascending));
        }
        let asked = vec![(Aggregation::Count { up_to: None }, Contribution::Count(position))];
        AggregationRequest { query, asked }
    }

    /// The most rows that can matter to an aggregation.
    fn bound(&self, aggregation: &Aggregation) -> u64 {
        let up_to = if let Aggregation::Count { up_to } = aggregation { *up_to } else { None };
        up_to.into_iter().chain(self.limit).min().unwrap_or(u64::MAX)
    }

    pub fn rows_needed(&self, aggregations: &[Aggregation]) -> u64 {
        aggregations.iter().map(|aggregation| self.bound(aggregation)).max().unwrap_or(0)
    }

    pub fn result(&self, aggregation: &Aggregation, total: Total) -> Value {
        let Total { count, integers, doubles } = total;
        let sum = integers as f64 + doubles.unwrap_or(0.0);
        match aggregation {
            Aggregation::Count { .. } => {
                Value::Integer(count.min(self.bound(aggregation)).try_into().unwrap_or(i64::MAX))
            }
            Aggregation::Sum(_) => match (integers.try_into(), doubles) {
                (Ok(integer), None) => Value::Integer(integer),
                _ => Value::Double(sum),
            },
            Aggregation::Average(_) if count == 0 => Value::Null,
            Aggregation::Average(_) => Value::Double(sum / count as f64),
        }
    }
}

/// An aggregation so far.
#[derive(Clone, Copy, Default)]
pub(crate) struct Total {
    count: u64,
    integers: i128,
    doubles: Option<f64>,
}

impl Total {
    pub fn of_count(count: u64) -> Self {
        Self { count, ..Self::default() }
    }

    fn add_double(&mut self, double: f64) {
        *self.doubles.get_or_insert(0.0) += double;
    }

    pub fn add_entity(
        &mut self,
        aggregation: &Aggregation,
        entity: &[u8],
    ) -> Result<(), ValueError> {
        let Some(field) = aggregation.field() else {
            self.count += 1;
            return Ok(());
        };
        field.any_value(bare(Data::Entity(entity)), &mut |value| {
            match value.data {
                Data::Integer(integer) => self.integers += i128::from(integer),
                Data::Double(bits) => self.add_double(f64::from_bits(bits)),
                _ => return Ok(false),
            }
            self.count += 1;
            Ok(false)
        })?;
        Ok(())
    }
}
