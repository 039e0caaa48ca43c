//! Derives the composite indexes that a wire query needs.

use std::collections::BTreeSet;

use super::composite::{CompositeIndex, Direction, Purpose};
use super::set::Indexes;
use super::shape::{KEY, branches, is_inequality, name_of};
use crate::pb;
use crate::pb::property_filter::Operator;

/// Far more than the service runs, so no index would help a query beyond it.
const MOST_BRANCHES: usize = 1_000;

/// The composite indexes that `query` needs: at most one for each OR branch, none twice.
///
/// `aggregated` names the properties that are summed or averaged over it.
pub(crate) fn needed_indexes(query: &pb::Query, aggregated: &[&str]) -> Vec<CompositeIndex> {
    let condition = |filter| {
        let filter: &pb::PropertyFilter = filter;
        vec![(name_of(&filter.property), filter.op())]
    };
    let Some(kind) = query.kind.first() else { return Vec::new() };
    let Some(branches) = branches(query.filter.as_ref(), MOST_BRANCHES, &condition) else {
        return Vec::new();
    };
    let projected = query.projection.iter().map(|projection| name_of(&projection.property));
    let common = CommonNeeds {
        kind: &kind.name,
        orders: &query.order,
        ranges: filtered_names(branches.iter().flatten(), is_inequality),
        distinct: query.distinct_on.iter().map(|property| property.name.as_str()).collect(),
        projected: projected.chain(aggregated.iter().copied()).collect(),
    };
    let needed: Indexes = branches.iter().filter_map(|branch| common.index_for(branch)).collect();
    needed.into_iter().collect()
}

fn filtered_names<'a: 'b, 'b>(
    conditions: impl IntoIterator<Item = &'b (&'a str, Operator)>,
    wanted: impl Fn(Operator) -> bool,
) -> BTreeSet<&'a str> {
    conditions.into_iter().filter(|(_, op)| wanted(*op)).map(|(name, _)| *name).collect()
}

/// What all branches need. That includes every inequality, since the service sorts the whole query
/// by a property that has one in any branch.
struct CommonNeeds<'a> {
    kind: &'a str,
    orders: &'a [pb::PropertyOrder],
    ranges: BTreeSet<&'a str>,
    distinct: BTreeSet<&'a str>,
    projected: BTreeSet<&'a str>,
}

impl CommonNeeds<'_> {
    fn index_for(&self, branch: &[(&str, Operator)]) -> Option<CompositeIndex> {
        let mut equalities =
            filtered_names(branch, |op| matches!(op, Operator::Equal | Operator::In));
        let ranged = filtered_names(branch, is_inequality);
        let mut listed: BTreeSet<&str> = equalities.difference(&ranged).copied().collect();

        let mut tail = Vec::new();
        // With an equality on the key, each branch has at most one row, so no order needs an index.
        let orders = if equalities.contains(KEY) { &[] } else { self.orders };
        for order in orders {
            let name = name_of(&order.property);
            if listed.insert(name) {
                tail.push((name, direction_of(order), Purpose::Sorted));
            }
            if name == KEY {
                break;
            }
        }
        let groups = [
            (&self.ranges, Purpose::Range),
            (&self.distinct, Purpose::Distinct),
            (&self.projected, Purpose::Projected),
        ];
        for (group, purpose) in groups {
            let unlisted = group.iter().filter(|name| **name != KEY && listed.insert(name));
            tail.extend(unlisted.map(|name| (*name, Direction::Ascending, purpose)));
            if purpose == Purpose::Range && group.contains(KEY) && listed.insert(KEY) {
                tail.push((KEY, Direction::Ascending, Purpose::Sorted));
            }
        }
        // Every index ends in the ascending key without saying so.
        tail.pop_if(|(name, direction, _)| (*name, *direction) == (KEY, Direction::Ascending));
        if ranged.is_empty() && tail.iter().all(|(.., purpose)| *purpose == Purpose::Sorted) {
            equalities.remove(KEY);
        }

        let ancestor = branch.iter().any(|(_, op)| *op == Operator::HasAncestor);
        let built_in = match tail.as_slice() {
            [] => true,
            [(name, ..)] => !ancestor && equalities.is_empty() && *name != KEY,
            _ => false,
        };
        if built_in {
            return None;
        }
        let mut index = CompositeIndex { ancestor, ..CompositeIndex::new(self.kind) };
        let head =
            equalities.into_iter().map(|name| (name, Direction::Ascending, Purpose::Equality));
        for (name, direction, purpose) in head.chain(tail) {
            index.push(name, direction, purpose);
        }
        Some(index)
    }
}

fn direction_of(order: &pb::PropertyOrder) -> Direction {
    match order.direction() {
        pb::property_order::Direction::Descending => Direction::Descending,
        _ => Direction::Ascending,
    }
}
