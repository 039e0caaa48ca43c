//! What to ask of the plain indexes, so that they find every entity that passes a branch.
//!
//! The service orders all values in one line, from null through the integers to the doubles and NaN,
//! and its ranges run across those types. So a range gets the bounds that keep it to real values.

use std::sync::Arc;

use super::branches::{Branch, Term};
use super::messages;
use super::operand::WireValue;
use super::presence::has_tag_of_owner;
use super::tree::Tree;
use crate::error::Result;
use crate::model::entity::{FieldInfo, Index};
use crate::model::types::scalars::exact_integer;
use crate::pb::property_filter::Operator;
use crate::pb::value::ValueType;
use crate::query::filter::{Comparison, IndexChoice, Test, VariantSet};
use crate::query::path::{FieldPath, Writers};
use crate::wire::partition::Partition;
use crate::wire::protobuf::Malformed;

type Tests = [Arc<Test<WireValue>>];

/// One indexed value of `field` must pass `filter`.
#[derive(Debug, Clone)]
pub(super) struct IndexCondition {
    pub field: FieldPath,
    pub filter: Tree,
}

impl IndexCondition {
    pub fn new(field: &FieldPath, operator: Operator, value: WireValue) -> Self {
        Self { field: field.clone(), filter: Tree::leaf(&field.name, operator, vec![value]) }
    }

    pub fn is_inequality(&self) -> bool {
        self.filter.has_range_on(&self.field.name)
    }

    pub fn finds(&self, entity: &[u8]) -> Result<bool, Malformed> {
        for value in self.field.indexed_values(entity)? {
            if self.filter.admits(&WireValue::stored(value)?) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

impl PartialEq for IndexCondition {
    fn eq(&self, other: &Self) -> bool {
        self.filter == other.filter
    }
}

/// The conditions for one branch.
#[derive(Debug, Clone)]
pub(super) struct IndexBranch {
    pub conditions: Vec<IndexCondition>,
    /// Whether they find only entities that pass the branch, so that the client need not check.
    pub is_exact: bool,
}

impl IndexBranch {
    /// It leaves out the terms on sharded and scoped indexes.
    pub fn of(branch: &Branch, partition: &Partition) -> Result<Self> {
        let mut required = Vec::new();
        for term in branch {
            term.visit_required(&mut |target, tests| required.push((target, tests)));
        }
        let is_exact = branch.iter().all(|term| matches!(term, Term::Value { .. }));
        let mut found = Self { conditions: Vec::new(), is_exact };
        for (target, tests) in required {
            found.is_exact &= !may_be_of_other_variant(&target.field, branch);
            if target.index == IndexChoice::Plain {
                found.add_tests(&target.field, tests, partition)?;
            }
        }
        Ok(found)
    }

    /// Leaves to the client the conditions that `is_unwanted` picks.
    pub fn relax(&mut self, mut is_unwanted: impl FnMut(&IndexCondition) -> bool) {
        let count = self.conditions.len();
        self.conditions.retain(|condition| !is_unwanted(condition));
        self.is_exact &= self.conditions.len() == count;
    }

    pub fn on<'a>(&'a self, field: &'a FieldPath) -> impl Iterator<Item = &'a IndexCondition> {
        self.conditions.iter().filter(|condition| condition.field.name == field.name)
    }

    pub fn add(&mut self, condition: IndexCondition) {
        // The service wants one element to meet all the inequalities on a list.
        let clashes = condition.field.is_repeated()
            && condition.is_inequality()
            && self.on(&condition.field).any(IndexCondition::is_inequality);
        if clashes {
            self.is_exact = false;
        } else {
            self.conditions.push(condition);
        }
    }

    fn add_tests(&mut self, field: &FieldPath, tests: &Tests, partition: &Partition) -> Result<()> {
        let passes = |value: &WireValue| tests.iter().all(|test| value.passes(test));
        let null = WireValue::null();
        if is_compound(field) && !matches!(tests, [test] if matches!(**test, Test::Among(_))) {
            // The index has no entry for a list or a struct itself, unless it is null.
            match witness(field).filter(|_| !passes(&null)) {
                Some(inner) => {
                    self.add(IndexCondition::new(&inner, Operator::GreaterThanOrEqual, null))
                }
                None => self.is_exact = false,
            }
            return Ok(());
        }
        let default = field.default_for_null()?;
        let default = default.map(|it| messages::operand(&it, partition)).transpose()?;
        let null_passes = passes(default.as_ref().unwrap_or(&null));
        // The index does not tell a null element from a null in place of the whole list.
        self.is_exact &= !(null_passes && field.info().is_some_and(|info| info.form.list));
        let filter = TestFilter { field, null_passes, has_default: default.is_some() }.of(tests);
        self.add(IndexCondition { field: field.clone(), filter });
        Ok(())
    }
}

/// Whether the field is a whole list, a struct, a map or an enum with data.
fn is_compound(field: &FieldPath) -> bool {
    field.info().is_some_and(|it| it.form.is_embedded() || (it.form.list && !field.is_element))
}

/// An indexed field that every value of this struct or enum has.
fn witness(field: &FieldPath) -> Option<FieldPath> {
    let form = field.info()?.form;
    let is_always_there = |info: &&FieldInfo| {
        info.index == Index::Yes
            && info.only_in.is_none()
            && info.default.is_none()
            && !(info.form.list || info.form.nullable || info.form.is_embedded())
    };
    let fields = form.fields.filter(|_| field.is_element || !form.list)?;
    Some(field.child(fields().iter().find(is_always_there)?))
}

/// Whether the index can hold the field for a variant that does not declare it: one that the model
/// does not know, or that another language wrote.
fn may_be_of_other_variant(field: &FieldPath, branch: &Branch) -> bool {
    field.steps.iter().enumerate().any(|(at, step)| {
        step.only_in.is_some_and(|only_in| {
            let has_strangers =
                only_in.variants.fallback.is_some() || field.writers != Writers::Library;
            has_strangers && step.name != only_in.tag.name && !has_tag_of_owner(field, at, branch)
        })
    })
}

/// Turns the tests of one value into a filter.
struct TestFilter<'a> {
    field: &'a FieldPath,
    /// Whether a stored null passes the tests, as itself or as the field's default.
    null_passes: bool,
    has_default: bool,
}

impl TestFilter<'_> {
    fn of(&self, tests: &Tests) -> Tree {
        let mut bounds = Vec::new();
        for test in tests {
            match &**test {
                Test::Among(values) => return self.among(values.clone()),
                Test::NotAmong(values) => return self.not_among(values.clone()),
                Test::Variant(set) => return self.variants(set, tests),
                Test::Exists => return self.compare(Comparison::Ge, WireValue::null()),
                Test::Compare(comparison, value) => bounds.push((*comparison, value.clone())),
                Test::NotNull => {}
            }
        }
        let is_float = bounds.iter().any(|(_, value)| value.as_double().is_some());
        let range = if is_float { self.float_range(bounds) } else { self.range(bounds) };
        if !self.must_add_null() || range.admits(&WireValue::null()) {
            return range;
        }
        // An inequality, so that the query needs no other index than without it.
        Tree::any(vec![self.compare(Comparison::Le, WireValue::null()), range])
    }

    /// Other languages and models store null for a field that is unset, and that reads as the default.
    fn must_add_null(&self) -> bool {
        self.has_default && self.null_passes && self.field.may_be_null_for_default()
    }

    fn among(&self, values: Vec<WireValue>) -> Tree {
        let mut values = self.with_integers(values);
        if self.must_add_null() {
            values.insert(0, WireValue::null());
        }
        Tree::leaf(&self.field.name, Operator::In, values)
    }

    fn not_among(&self, values: Vec<WireValue>) -> Tree {
        let mut values = self.with_integers(values);
        let has_null = values.first().is_some_and(WireValue::is_null);
        if !self.null_passes && !has_null && self.field.may_be_null() {
            values.insert(0, WireValue::null());
        }
        if values.is_empty() {
            return self.compare(Comparison::Ge, WireValue::null());
        }
        Tree::leaf(&self.field.name, Operator::NotIn, values)
    }

    fn variants(&self, set: &VariantSet, tests: &Tests) -> Tree {
        let mut passing = Vec::new();
        let mut failing = Vec::new();
        for name in set.variants.names.iter().map(|name| WireValue::text(name)) {
            let passes = tests.iter().all(|test| name.passes(test));
            if passes { passing.push(name) } else { failing.push(name) }
        }
        let fallback = set.variants.fallback.map(|at| WireValue::text(set.variants.names[at]));
        let any_name_passes = fallback.is_some_and(|name| passing.contains(&name));
        passing.sort();
        failing.sort();
        if any_name_passes { self.not_among(failing) } else { self.among(passing) }
    }

    fn range(&self, mut bounds: Vec<(Comparison, WireValue)>) -> Tree {
        let is_open_below = !bounds.iter().any(|(comparison, _)| comparison.is_lower_bound());
        if bounds.is_empty() || (is_open_below && !self.null_passes && self.field.may_be_null()) {
            let comparison = if self.null_passes { Comparison::Ge } else { Comparison::Gt };
            bounds.push((comparison, WireValue::null()));
        }
        Tree::all(bounds.into_iter().map(|(it, value)| self.compare(it, value)).collect())
    }

    /// The infinities close it, which keeps out NaN wherever a backend sorts that.
    fn float_range(&self, mut bounds: Vec<(Comparison, WireValue)>) -> Tree {
        let integers = self.field.mixes_numbers().then(|| self.integer_range(&bounds));
        for (comparison, end) in
            [(Comparison::Ge, f64::NEG_INFINITY), (Comparison::Le, f64::INFINITY)]
        {
            if bounds.iter().all(|(it, _)| it.is_lower_bound() != comparison.is_lower_bound()) {
                bounds.push((comparison, WireValue::of(ValueType::DoubleValue(end))));
            }
        }
        let doubles = self.range(bounds);
        Tree::any(integers.into_iter().chain([doubles]).collect())
    }

    /// The integers within these bounds on a float. The service never compares the two types.
    fn integer_range(&self, bounds: &[(Comparison, WireValue)]) -> Tree {
        let mut least = i128::from(i64::MIN);
        let mut most = i128::from(i64::MAX);
        for (comparison, bound) in bounds {
            // The casts saturate.
            let bound = bound.as_double().unwrap_or_default();
            match comparison {
                Comparison::Gt => least = least.max((bound.floor() as i128).saturating_add(1)),
                Comparison::Ge => least = least.max(bound.ceil() as i128),
                Comparison::Lt => most = most.min((bound.ceil() as i128).saturating_sub(1)),
                Comparison::Le => most = most.min(bound.floor() as i128),
            }
        }
        if least > most {
            return Tree::NOTHING;
        }
        let integer = |bound: i128| WireValue::of(ValueType::IntegerValue(bound as i64));
        Tree::all(vec![
            self.compare(Comparison::Ge, integer(least)),
            self.compare(Comparison::Le, integer(most)),
        ])
    }

    /// The values, and the integers that other languages may have stored for them.
    fn with_integers(&self, mut values: Vec<WireValue>) -> Vec<WireValue> {
        if self.field.mixes_numbers() {
            let integers = values.iter().filter_map(|value| exact_integer(value.as_double()?));
            let integers: Vec<_> =
                integers.map(ValueType::IntegerValue).map(WireValue::of).collect();
            values.extend(integers);
            values.sort();
        }
        values
    }

    fn compare(&self, comparison: Comparison, value: WireValue) -> Tree {
        let operator = match comparison {
            Comparison::Lt => Operator::LessThan,
            Comparison::Le => Operator::LessThanOrEqual,
            Comparison::Gt => Operator::GreaterThan,
            Comparison::Ge => Operator::GreaterThanOrEqual,
        };
        Tree::leaf(&self.field.name, operator, vec![value])
    }
}
