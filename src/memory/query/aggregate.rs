//! Counts, sums and averages.

use std::collections::BTreeMap;

use super::plan::ScanPlan;
use super::rows::Rows;
use crate::memory::number::Numeric;
use crate::memory::status::{Result, Status, require};
use crate::memory::{check, wire};
use crate::pb;
use crate::pb::aggregation_query::Aggregation;
use crate::pb::aggregation_query::aggregation::Operator;
use crate::pb::value::ValueType;
use crate::query::index::shape::name_of;

const MAX_AGGREGATIONS: usize = 5;

/// By alias.
pub(in crate::memory) struct Aggregations<'a>(BTreeMap<String, AggregateFunction<'a>>);

#[derive(Clone, Copy)]
enum AggregateFunction<'a> {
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
                    AggregateFunction::Count { up_to }
                }
                Some(Operator::Sum(sum)) => AggregateFunction::Sum(property(&sum.property)?),
                Some(Operator::Avg(avg)) => AggregateFunction::Average(property(&avg.property)?),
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
            AggregateFunction::Count { .. } => None,
            AggregateFunction::Sum(name) | AggregateFunction::Average(name) => Some(name),
        });
        names.collect()
    }

    pub fn run(&self, plan: &ScanPlan, rows: &mut Rows<'_>) -> pb::AggregationResult {
        let wanted = self.0.values().map(|function| match function {
            AggregateFunction::Count { up_to } => usize::try_from(*up_to).unwrap_or(usize::MAX),
            AggregateFunction::Sum(_) | AggregateFunction::Average(_) => usize::MAX,
        });
        let mut accumulators: BTreeMap<_, _> =
            self.properties().into_iter().map(|name| (name, Accumulator::default())).collect();
        let mut count = 0;
        for row in rows.skip(plan.offset).take(plan.limit.min(wanted.max().unwrap_or(0))) {
            count += 1;
            if accumulators.is_empty() {
                continue;
            }
            for (column, held) in plan.split(row.position) {
                if let Some(accumulator) = accumulators.get_mut(column.source.name())
                    && let Some(number) = Numeric::of(&held.value)
                {
                    accumulator.add(number);
                }
            }
        }
        let accumulator = |name| accumulators.get(name).copied().unwrap_or_default();
        let values = self.0.iter().map(|(alias, function)| {
            let number = match *function {
                AggregateFunction::Count { up_to } => Some(Numeric::Integer(up_to.min(count))),
                AggregateFunction::Sum(name) => Some(accumulator(name).sum()),
                AggregateFunction::Average(name) => accumulator(name).average(),
            };
            (
                alias.clone(),
                number.map_or(wire::value(ValueType::NullValue(0)), Numeric::into_value),
            )
        });
        pb::AggregationResult { aggregate_properties: values.collect() }
    }
}

#[derive(Clone, Copy, Default)]
struct Accumulator {
    integers: i128,
    doubles: Option<f64>,
    count: u64,
}

impl Accumulator {
    fn add(&mut self, number: Numeric) {
        self.count += 1;
        match number {
            Numeric::Integer(integer) => self.integers += i128::from(integer),
            Numeric::Double(double) => *self.doubles.get_or_insert(0.0) += double,
        }
    }

    fn sum(self) -> Numeric {
        match (i64::try_from(self.integers), self.doubles) {
            (Ok(integer), None) => Numeric::Integer(integer),
            (_, doubles) => Numeric::Double(self.integers as f64 + doubles.unwrap_or(0.0)),
        }
    }

    fn average(self) -> Option<Numeric> {
        (self.count > 0).then(|| Numeric::Double(self.sum().as_f64() / self.count as f64))
    }
}
