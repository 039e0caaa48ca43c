//! Counts, sums and averages.

use std::collections::BTreeMap;

use super::plan::Plan;
use super::rows::Rows;
use crate::memory::number::Number;
use crate::memory::status::{Result, Status, require};
use crate::memory::store::read_value;
use crate::memory::{check, wire};
use crate::pb;
use crate::pb::aggregation_query::Aggregation;
use crate::pb::aggregation_query::aggregation::Operator;
use crate::pb::value::ValueType;
use crate::query::index::shape::name_of;

const MAX_AGGREGATIONS: usize = 5;

/// By alias.
pub(in crate::memory) struct Aggregations<'a>(BTreeMap<String, Function<'a>>);

#[derive(Clone, Copy)]
enum Function<'a> {
    Count { up_to: i64 },
    Sum(&'a str),
    Average(&'a str),
}

impl<'a> Aggregations<'a> {
    pub fn parse(aggregations: &'a [Aggregation]) -> Result<Self> {
        require!(
            (1..=MAX_AGGREGATIONS).contains(&aggregations.len()),
            "A query must have 1 to {MAX_AGGREGATIONS} aggregations."
        );
        let mut functions = BTreeMap::new();
        let mut unnamed = 0;
        for aggregation in aggregations {
            let property = |property| {
                check::name("property name", name_of(property)).map(|()| name_of(property))
            };
            let function = match &aggregation.operator {
                Some(Operator::Count(count)) => {
                    let up_to = count.up_to.unwrap_or(i64::MAX);
                    require!(up_to >= 0, "A count's upper bound is negative.");
                    Function::Count { up_to }
                }
                Some(Operator::Sum(sum)) => Function::Sum(property(&sum.property)?),
                Some(Operator::Avg(avg)) => Function::Average(property(&avg.property)?),
                None => return Err(Status::invalid("An aggregation has no operator.")),
            };
            let mut alias = aggregation.alias.clone();
            if alias.is_empty() {
                unnamed += 1;
                alias = format!("property_{unnamed}");
            }
            check::name("alias", &alias)?;
            check::unreserved("alias", &alias)?;
            require!(
                functions.insert(alias, function).is_none(),
                "Two aggregations have one alias."
            );
        }
        Ok(Self(functions))
    }

    /// The properties that are summed or averaged.
    pub fn properties(&self) -> Vec<&'a str> {
        let names = self.0.values().filter_map(|function| match *function {
            Function::Count { .. } => None,
            Function::Sum(name) | Function::Average(name) => Some(name),
        });
        names.collect()
    }

    pub fn run(&self, plan: &Plan, rows: &mut Rows<'_>) -> pb::AggregationResult {
        let wanted = self.0.values().map(|function| match function {
            Function::Count { up_to } => usize::try_from(*up_to).unwrap_or(usize::MAX),
            Function::Sum(_) | Function::Average(_) => usize::MAX,
        });
        let mut totals: BTreeMap<_, _> =
            self.properties().into_iter().map(|name| (name, Total::default())).collect();
        let mut count = 0;
        for row in rows.skip(plan.offset).take(plan.limit.min(wanted.max().unwrap_or(0))) {
            count += 1;
            if totals.is_empty() {
                continue;
            }
            for (column, bytes) in plan.split(row.position) {
                if let Some(total) = totals.get_mut(column.source.name())
                    && let Some(number) =
                        read_value(bytes, column.descending).as_ref().and_then(Number::of)
                {
                    total.add(number);
                }
            }
        }
        let total = |name| totals.get(name).copied().unwrap_or_default();
        let values = self.0.iter().map(|(alias, function)| {
            let number = match *function {
                Function::Count { up_to } => Some(Number::Integer(up_to.min(count))),
                Function::Sum(name) => Some(total(name).sum()),
                Function::Average(name) => total(name).average(),
            };
            (alias.clone(), number.map_or(wire::value(ValueType::NullValue(0)), Number::into_value))
        });
        pb::AggregationResult { aggregate_properties: values.collect() }
    }
}

#[derive(Clone, Copy, Default)]
struct Total {
    integers: i128,
    doubles: Option<f64>,
    count: u64,
}

impl Total {
    fn add(&mut self, number: Number) {
        self.count += 1;
        match number {
            Number::Integer(integer) => self.integers += i128::from(integer),
            Number::Double(double) => *self.doubles.get_or_insert(0.0) += double,
        }
    }

    fn sum(self) -> Number {
        match (i64::try_from(self.integers), self.doubles) {
            (Ok(integer), None) => Number::Integer(integer),
            (_, doubles) => Number::Double(self.integers as f64 + doubles.unwrap_or(0.0)),
        }
    }

    fn average(self) -> Option<Number> {
        (self.count > 0).then(|| Number::Double(self.sum().as_f64() / self.count as f64))
    }
}
