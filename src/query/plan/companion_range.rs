//! The range of a sharded or scoped index that a query reads.

use std::sync::Arc;

use prost::Message;

use super::branches::Branch;
use super::messages;
use super::operand::WireValue;
use crate::error::{Error, Result};
use crate::model::ValueError;
use crate::model::companion::{self, Companion, CompanionKind, END};
use crate::pb;
use crate::pb::composite_filter::Operator as Join;
use crate::pb::property_filter::Operator;
use crate::pb::value::ValueType;
use crate::query::KEY;
use crate::query::filter::{Comparison, IndexChoice, Target, Test};
use crate::query::index::Direction;
use crate::query::path::FieldPath;
use crate::wire::partition::Partition;
use crate::wire::raw::Raw;

/// Bounds on what follows a companion's prefix. Both are exclusive.
#[derive(Debug, Clone)]
pub(crate) struct Range {
    pub property: String,
    /// The one prefix of a scoped index. A sharded index has one for each shard.
    pub scope: Option<String>,
    pub direction: Direction,
    /// It breaks no ties, but the service reverses a cursor only if the key is the last order.
    pub(super) key_order: Option<Direction>,
    pub(super) target: Target,
    /// Whether it holds only values that pass the tests on its field.
    pub(super) is_exact: bool,
    lower: String,
    upper: String,
}

impl Range {
    /// The range for a query's branches and orders, if any of them reads a companion.
    pub(super) fn of(
        branches: &[Branch],
        orders: &[(Target, Direction)],
        partition: &Partition,
    ) -> Result<Option<Self>> {
        let terms_by_branch: Vec<_> = branches.iter().map(companion_terms).collect();
        let terms = terms_by_branch.iter().flatten().map(|(target, _)| *target);
        let mut targets = terms.chain(orders.iter().map(|(target, _)| target));
        let Some(target) = targets.clone().find(|target| target.index != IndexChoice::Plain) else {
            return Ok(None);
        };
        let is_other =
            |it: &&Target| it.field.name != target.field.name || it.index != target.index;
        if let Some(other) = targets.find(is_other) {
            return Err(target.field.refusal(format_args!(
                "has a sharded or scoped index, so it must be the query's only sort order and its \
                 only such field, in one scope; but the query also has {:?}",
                other.field.name,
            )));
        }
        let tests_of = |terms: &[(&Target, &[Arc<Test<WireValue>>])]| -> Vec<_> {
            terms.iter().flat_map(|(_, tests)| tests.to_vec()).collect()
        };
        let tests = terms_by_branch.first().map(|terms| tests_of(terms)).unwrap_or_default();
        if terms_by_branch.iter().any(|terms| tests_of(terms) != tests) {
            return Err(inside_or(&target.field));
        }
        let direction = orders.first().map_or(Direction::Ascending, |(_, direction)| *direction);
        let mut range = Self::whole(target, direction, partition)?;
        for test in tests {
            range.apply(&test, &target.field)?;
        }
        Ok(Some(range))
    }

    fn whole(target: &Target, direction: Direction, partition: &Partition) -> Result<Self> {
        let (kind, scope) = match &target.index {
            IndexChoice::Scoped(field, value) => {
                let value = messages::operand(value, partition)?;
                let prefix =
                    companion_text(&value, |it| companion::scope_prefix(it.data, partition))?;
                (CompanionKind::Scope(field), Some(prefix))
            }
            _ => (CompanionKind::Shards(0), None),
        };
        Ok(Self {
            property: Companion { field: &target.field.name, kind }.name(),
            target: target.clone(),
            scope,
            direction,
            key_order: None,
            is_exact: true,
            lower: String::new(),
            upper: END.to_string(),
        })
    }

    fn apply(&mut self, test: &Test<WireValue>, field: &FieldPath) -> Result<()> {
        // A companion is its value and then a digest, so it lies strictly between these two.
        let before = |value: &WireValue| companion_text(value, |it| companion::ordered(it.data));
        let after = |value: &WireValue| before(value).map(|text| format!("{text}{END}"));
        match test {
            Test::Among(values) if values.len() == 1 => {
                self.narrow(Some(before(&values[0])?), Some(after(&values[0])?))
            }
            Test::Compare(Comparison::Ge, value) => self.narrow(Some(before(value)?), None),
            Test::Compare(Comparison::Gt, value) => self.narrow(Some(after(value)?), None),
            Test::Compare(Comparison::Le, value) => self.narrow(None, Some(after(value)?)),
            Test::Compare(Comparison::Lt, value) => self.narrow(None, Some(before(value)?)),
            Test::Exists => self.narrow(Some(before(&WireValue::null())?), None),
            Test::NotNull => {}
            Test::Among(_) | Test::NotAmong(_) | Test::Variant(_) => self.is_exact = false,
        }
        let is_nullable = field.info().is_none_or(|info| info.form.nullable);
        if is_nullable && !WireValue::null().passes(test) {
            self.narrow(Some(after(&WireValue::null())?), None);
        }
        Ok(())
    }

    fn narrow(&mut self, lower: Option<String>, upper: Option<String>) {
        if let Some(lower) = lower.filter(|lower| *lower > self.lower) {
            self.lower = lower;
        }
        if let Some(upper) = upper.filter(|upper| *upper < self.upper) {
            self.upper = upper;
        }
    }

    /// Drops what comes up to and including `position`.
    pub fn skip_past(&mut self, position: String) {
        if self.direction == Direction::Descending {
            self.narrow(None, Some(position))
        } else {
            self.narrow(Some(position), None)
        }
    }

    pub(super) fn is_sharded(&self) -> bool {
        self.scope.is_none()
    }

    pub fn is_empty(&self) -> bool {
        self.lower >= self.upper
    }

    /// `query`, kept to this range under one prefix, and sorted by it ahead of its own orders.
    pub fn restrict(&self, query: &pb::Query, prefix: &str) -> pb::Query {
        let bound = |operator, bound: &str| {
            let value = messages::of_type(ValueType::StringValue([prefix, bound].concat()));
            messages::condition(&self.property, operator, value)
        };
        let bounds =
            [bound(Operator::GreaterThan, &self.lower), bound(Operator::LessThan, &self.upper)];
        let by_key = self.key_order.map(|direction| messages::order(KEY, direction));
        pb::Query {
            filter: messages::join(Join::And, query.filter.iter().cloned().chain(bounds)),
            order: [messages::order(&self.property, self.direction)]
                .into_iter()
                .chain(query.order.iter().cloned())
                .chain(by_key)
                .collect(),
            ..query.clone()
        }
    }

    /// Each of `queries`, kept to this range in each of the first `shards` shards.
    pub fn on_each_shard(&self, queries: &[pb::Query], shards: u16) -> Vec<pb::Query> {
        let each = |query| {
            (0..shards).map(move |shard| self.restrict(query, &companion::shard_prefix(shard)))
        };
        queries.iter().flat_map(each).collect()
    }

    /// The query for the highest shard in use.
    pub fn probe(&self, query: &pb::Query) -> pb::Query {
        pb::Query {
            kind: query.kind.clone(),
            projection: vec![messages::projection(&self.property)],
            order: vec![messages::order(&self.property, Direction::Descending)],
            ..Default::default()
        }
    }
}

/// A branch's tests on sharded and scoped indexes.
fn companion_terms(branch: &Branch) -> Vec<(&Target, &[Arc<Test<WireValue>>])> {
    let mut terms = Vec::new();
    for term in branch {
        term.visit_required(&mut |target, tests| terms.push((target, tests)));
    }
    terms.retain(|(target, _)| target.index != IndexChoice::Plain);
    terms
}

fn inside_or(field: &FieldPath) -> Error {
    field.refusal(
        "has a sharded or scoped index, so it cannot be inside an `or`: run a query for each side",
    )
}

/// The part of a companion that `as_text` makes of `value`.
fn companion_text(
    value: &WireValue,
    as_text: impl FnOnce(Raw<'_>) -> Result<Option<String>, ValueError>,
) -> Result<String> {
    let bytes = value.message.encode_to_vec();
    let text = as_text(Raw::parse(&bytes)?).map_err(|it| Error::invalid_value(it.to_string()))?;
    text.ok_or_else(|| {
        Error::invalid_query(
            "a sharded or scoped index cannot be searched for a value of this type",
        )
    })
}
