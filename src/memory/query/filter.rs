//! Checks a query's filter, and spells it out as branches of conditions on sort keys.

use std::collections::BTreeSet;

use crate::memory::status::{Result, Status, require};
use crate::memory::store::{ColumnSource, Database};
use crate::memory::{check, wire};
use crate::pb;
use crate::pb::filter::FilterType;
use crate::pb::property_filter::Operator;
use crate::pb::value::ValueType;
use crate::query::index::shape::{self, KEY, is_inequality, name_of};
use crate::query::sort_key::{key_sort_key, sort_key};

const MAX_BRANCHES: usize = 30;
const MAX_IN: usize = 30;
const MAX_NOT_IN: usize = 10;

/// No operator is `IN`, and only `NOT_IN` has more than one value.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct FilterCondition {
    pub source: ColumnSource,
    pub operator: Operator,
    pub values: Vec<Vec<u8>>,
}

/// Conditions that must all hold.
pub(super) type Branch = BTreeSet<FilterCondition>;

impl FilterCondition {
    pub fn is_equality(&self) -> bool {
        self.operator == Operator::Equal
    }

    pub fn is_inequality(&self) -> bool {
        is_inequality(self.operator)
    }

    pub fn is_ancestor(&self) -> bool {
        self.operator == Operator::HasAncestor
    }
}

/// The branches of a filter.
pub(super) fn branches(
    filter: &mut Option<pb::Filter>,
    database: &Database,
    namespace: &str,
) -> Result<Vec<Branch>> {
    let mut checker = FilterChecker { database, namespace, operators: Vec::new(), has_or: false };
    if let Some(filter) = filter {
        checker.filter(filter)?;
    }
    let count = |wanted| checker.operators.iter().filter(|operator| **operator == wanted).count();
    require!(
        count(Operator::NotEqual) + count(Operator::NotIn) <= 1,
        "Only a single NOT_EQUAL or NOT_IN filter is allowed per query."
    );
    require!(
        count(Operator::NotIn) == 0 || (count(Operator::In) == 0 && !checker.has_or),
        "NOT_IN cannot be used in the same query as IN or OR."
    );
    let branches =
        shape::branches(filter.as_ref(), MAX_BRANCHES, &alternatives).ok_or_else(|| {
            Status::invalid(format!("The query has more than {MAX_BRANCHES} disjunctions."))
        })?;
    let branches: Vec<Branch> = branches.into_iter().map(Branch::from_iter).collect();
    let mut ancestors = branches.iter().map(|branch| branch.iter().filter(|it| it.is_ancestor()));
    require!(
        ancestors.next().is_some_and(|first| {
            first.clone().count() <= 1 && ancestors.all(|other| other.eq(first.clone()))
        }),
        "A query can have one ancestor, which must be the same in every disjunction."
    );
    Ok(branches)
}

fn alternatives(filter: &pb::PropertyFilter) -> Vec<FilterCondition> {
    let source = ColumnSource::named(name_of(&filter.property));
    let values =
        filter.value.iter().flat_map(wire::elements).map(|value| match &value.value_type {
            Some(ValueType::KeyValue(key)) if source == ColumnSource::Key => key_sort_key(key),
            _ => sort_key(value),
        });
    let condition = |operator, values| FilterCondition { source: source.clone(), operator, values };
    match filter.op() {
        Operator::In => values.map(|value| condition(Operator::Equal, vec![value])).collect(),
        operator => vec![condition(operator, values.collect())],
    }
}

struct FilterChecker<'a> {
    database: &'a Database,
    namespace: &'a str,
    operators: Vec<Operator>,
    has_or: bool,
}

impl FilterChecker<'_> {
    fn filter(&mut self, filter: &mut pb::Filter) -> Result<()> {
        use pb::composite_filter::Operator::{Or, Unspecified};
        match &mut filter.filter_type {
            None => Err(Status::invalid("A filter has no type.")),
            Some(FilterType::PropertyFilter(filter)) => self.property_filter(filter),
            Some(FilterType::CompositeFilter(composite)) => {
                require!(composite.op() != Unspecified, "A composite filter has no operator.");
                require!(!composite.filters.is_empty(), "A composite filter is empty.");
                self.has_or |= composite.op() == Or;
                composite.filters.iter_mut().try_for_each(|filter| self.filter(filter))
            }
        }
    }

    fn property_filter(&mut self, filter: &mut pb::PropertyFilter) -> Result<()> {
        let name = name_of(&filter.property);
        let operator = filter.op();
        check::name("filter's property name", name)?;
        require!(operator != Operator::Unspecified, "The filter on {name:?} has no operator.");
        require!(
            operator != Operator::HasAncestor || name == KEY,
            "An ancestor filter must be on {KEY}."
        );
        self.operators.push(operator);
        let value = filter.value.get_or_insert_default();
        let most = match operator {
            Operator::In => MAX_IN,
            Operator::NotIn => MAX_NOT_IN,
            _ => return self.operand(name, value),
        };
        match &mut value.value_type {
            Some(ValueType::ArrayValue(array)) if (1..=most).contains(&array.values.len()) => {
                array.values.iter_mut().try_for_each(|value| self.operand(name, value))
            }
            _ => Err(Status::invalid(format!(
                "{} needs an array of 1 to {most} values.",
                operator.as_str_name()
            ))),
        }
    }

    fn operand(&self, name: &str, value: &mut pb::Value) -> Result<()> {
        match &mut value.value_type {
            Some(ValueType::KeyValue(key)) if name == KEY => {
                let namespace = check::namespace(&mut key.partition_id, self.database)?;
                require!(
                    namespace == self.namespace,
                    "The key in a filter is of another namespace."
                );
                check::complete_path(key)
            }
            _ if name == KEY => {
                Err(Status::invalid("A filter on __key__ must have a key as its value."))
            }
            Some(ValueType::ArrayValue(_) | ValueType::EntityValue(_)) => Err(Status::invalid(
                format!("The filter on {name:?} cannot have an array or an entity."),
            )),
            _ => {
                require!(
                    !value.exclude_from_indexes,
                    "The value of the filter on {name:?} is unindexed."
                );
                value.meaning = 0;
                check::value(value, self.database, 0)
            }
        }
    }
}
