//! Whether a field exists in every entity that passes a branch, and how to find those that lack it.
//!
//! The service leaves an entity out of any query that sorts by a property that it lacks, or that
//! projects one.

use super::branches::{Branch, Term};
use super::conditions::IndexCondition;
use super::operand::WireValue;
use super::tree::Tree;
use crate::error::Result;
use crate::pb::property_filter::Operator;
use crate::query::filter::Test;
use crate::query::path::FieldPath;

/// A condition for each way in which an entity can pass `branch` and lack `field`. It fails if no
/// index can find such entities.
pub(super) fn absences(field: &FieldPath, branch: &Branch) -> Result<Vec<IndexCondition>> {
    let mut absences = Vec::new();
    for (at, step) in field.steps.iter().enumerate() {
        if let Some(only_in) = step.only_in.filter(|_| !is_of_owner(field, at, branch)) {
            if only_in.variants.fallback.is_some() || only_in.tag.form.list {
                return Err(field.refusal(
                    "is a field of only some variants, and no index finds the others: add a filter \
                     on the variant or on this field",
                ));
            }
            let tag = field.ancestor(at).child(only_in.tag);
            let mut others: Vec<_> = only_in.others().map(WireValue::text).collect();
            others.sort();
            let filter = Tree::leaf(&tag.name, Operator::In, others);
            absences.push(IndexCondition { field: tag, filter });
        }
        if field.enters_list(at) && !requires(branch, field, at, |other, _| other.enters_list(at)) {
            return Err(field.refusal(
                "is in a list, and no index finds the entities whose list is empty: add a filter on \
                 its elements, or `is_not_empty()`",
            ));
        }
        let has_value =
            |other: &FieldPath, rejects_null| rejects_null || other.steps.len() > at + 1;
        let is_optional_parent = step.form.nullable && at + 1 < field.steps.len();
        if is_optional_parent && !requires(branch, field, at, has_value) {
            let parent = field.ancestor(at + 1);
            absences.push(IndexCondition::new(&parent, Operator::In, WireValue::null()));
        }
    }
    Ok(absences)
}

/// Whether `branch` allows only variants that have the step of `field` at `position`.
pub(super) fn is_of_owner(field: &FieldPath, position: usize, branch: &Branch) -> bool {
    let Some(only_in) = field.steps.get(position).and_then(|it| it.only_in) else { return true };
    let is_of_no_other = |other: &FieldPath| {
        let step = other.steps.get(position).filter(|_| other.shares_steps(field, position));
        let owners = step.and_then(|step| step.only_in).map(|it| it.owners);
        owners.is_some_and(|owners| owners.iter().all(|it| only_in.owners.contains(it)))
    };
    has_tag_of_owner(field, position, branch)
        || branch.iter().filter_map(Term::field).any(is_of_no_other)
}

/// Whether `branch` says by their tags that it allows only such variants.
pub(super) fn has_tag_of_owner(field: &FieldPath, position: usize, branch: &Branch) -> bool {
    let Some(only_in) = field.steps.get(position).and_then(|it| it.only_in) else { return true };
    let tag = field.ancestor(position).child(only_in.tag);
    let is_owner = |name: &WireValue| {
        let variant = name.as_text().and_then(|name| only_in.variants.listed(name.as_bytes()));
        variant.is_some_and(|variant| only_in.owners.contains(&variant))
    };
    branch.iter().any(|term| match term {
        Term::Value { target, tests } if target.field.name == tag.name => {
            tests.iter().any(|it| matches!(&**it, Test::Among(names) if names.iter().all(is_owner)))
        }
        _ => false,
    })
}

/// Whether `branch` has a term that goes the way of `field` up to the step at `position`, and that
/// `is_enough`. That is given the term's field, and whether the term rejects null.
fn requires(
    branch: &Branch,
    field: &FieldPath,
    position: usize,
    is_enough: impl Fn(&FieldPath, bool) -> bool,
) -> bool {
    let null = WireValue::null();
    branch.iter().any(|term| {
        let rejects_null = match term {
            Term::Value { tests, .. } => !tests.iter().all(|test| null.passes(test)),
            _ => true,
        };
        term.field()
            .is_some_and(|it| it.shares_steps(field, position + 1) && is_enough(it, rejects_null))
    })
}
