//! The range of a sharded or scoped index that a query reads.

use super::messages;
use crate::error::{Error, Result};
use crate::model::companion::{self, END};
use crate::model::entity::Index;
use crate::model::{Value, ValueError};
use crate::pb;
use crate::pb::composite_filter::Operator as Join;
use crate::pb::property_filter::Operator;
use crate::pb::value::ValueType;
use crate::query::filter::{Comparison, Target};
use crate::query::index::Direction;
use crate::wire::partition::Partition;
use crate::wire::raw::Raw;

/// Bounds on what follows a companion's prefix. Both are exclusive.
#[derive(Debug, Clone)]
pub(crate) struct Range {
    pub property: String,
    /// The one prefix of a scoped index. A sharded index has one for each shard.
    pub scope: Option<String>,
    pub descending: bool,
    lower: String,
    upper: String,
}

impl Range {
    /// The range that these conditions and this order select, if any of them reads a companion.
    pub(super) fn of(
        conditions: &[(&Target, Comparison, &Value)],
        orders: &[(Target, bool)],
        partition: &Partition,
    ) -> Result<Option<Self>> {
        let ordered = orders.iter().map(|(target, _)| target);
        let mut targets = conditions.iter().map(|(target, ..)| *target).chain(ordered);
        let found = targets.clone().find(|target| matches!(target, Target::Companion { .. }));
        let Some(target @ Target::Companion { companion, scope }) = found else { return Ok(None) };
        if let Some(other) = targets.find(|other| *other != target) {
            return Err(Error::invalid_query(format!(
                "{:?} has a sharded or scoped index, so it must be the query's only sort order and \
                 its only such field, in one scope; but the query also has {:?}",
                companion.field,
                other.name(),
            )));
        }
        let mut range = Self {
            property: companion.name(),
            scope: scope
                .as_ref()
                .map(|scope| {
                    companion_text(scope, partition, |it| {
                        companion::scope_prefix(it.data, partition)
                    })
                })
                .transpose()?,
            descending: orders.first().is_some_and(|(_, descending)| *descending),
            lower: String::new(),
            upper: END.to_string(),
        };
        for (_, comparison, value) in conditions {
            // A companion is its value and then a digest, so it lies strictly between these two.
            let before = companion_text(value, partition, |it| companion::ordered(it.data))?;
            let after = format!("{before}{END}");
            let (lower, upper) = match comparison {
                Comparison::Eq => (Some(before), Some(after)),
                Comparison::Ge => (Some(before), None),
                Comparison::Gt => (Some(after), None),
                Comparison::Le => (None, Some(after)),
                Comparison::Lt => (None, Some(before)),
            };
            range.narrow(lower, upper);
        }
        Ok(Some(range))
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
        if self.descending {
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

    /// `query`, kept to this range under one prefix and sorted by it.
    pub fn restrict(&self, query: &pb::Query, prefix: &str) -> pb::Query {
        let bound = |operator, bound: &str| {
            let value = messages::of_type(ValueType::StringValue([prefix, bound].concat()));
            messages::condition(&self.property, operator, value)
        };
        let bounds =
            [bound(Operator::GreaterThan, &self.lower), bound(Operator::LessThan, &self.upper)];
        let direction = if self.descending { Direction::Descending } else { Direction::Ascending };
        pb::Query {
            filter: messages::join(Join::And, query.filter.iter().cloned().chain(bounds)),
            order: vec![messages::order(&self.property, direction)],
            ..query.clone()
        }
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

fn companion_text(
    value: &Value,
    partition: &Partition,
    as_text: impl FnOnce(Raw<'_>) -> Result<Option<String>, ValueError>,
) -> Result<String> {
    let bytes = messages::encode_value(value, Index::Yes, partition)?;
    as_text(Raw::parse(&bytes)?)
        .map_err(|error| Error::invalid_value(error.to_string()))?
        .ok_or_else(|| {
            Error::invalid_query(
                "a sharded or scoped index cannot be searched for a value of this type",
            )
        })
}
