//! Derives the composite indexes that a wire query needs.

use std::collections::BTreeSet;

use super::composite::{CompositeIndex, Direction, Role};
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
    let branches = branches(query.filter.as_ref(), MOST_BRANCHES, &condition);
    let (Some(kind), Some(branches)) = (query.kind.first(), branches) else {
        return Vec::new();
    };
    let projected = query.projection.iter().map(|projection| name_of(&projection.property));
    let shared = Shared {
        kind: &kind.name,
        orders: &query.order,
        ranges: names(branches.iter().flatten(), is_inequality),
        distinct: query.distinct_on.iter().map(|property| property.name.as_str()).collect(),
        projected: projected.chain(aggregated.iter().copied()).collect(),
    };
    let needed: Indexes = branches.iter().filter_map(|branch| shared.index_for(branch)).collect();
    needed.into_iter().collect()
}

fn names<'a: 'b, 'b>(
    conditions: impl IntoIterator<Item = &'b (&'a str, Operator)>,
    wanted: impl Fn(Operator) -> bool,
) -> BTreeSet<&'a str> {
    conditions.into_iter().filter(|(_, op)| wanted(*op)).map(|(name, _)| *name).collect()
}

/// What all branches have in common. An inequality in one of them orders them all.
struct Shared<'a> {
    kind: &'a str,
    orders: &'a [pb::PropertyOrder],
    ranges: BTreeSet<&'a str>,
    distinct: BTreeSet<&'a str>,
    projected: BTreeSet<&'a str>,
}

impl Shared<'_> {
    fn index_for(&self, branch: &[(&str, Operator)]) -> Option<CompositeIndex> {
        let mut equalities = names(branch, |op| matches!(op, Operator::Equal | Operator::In));
        let ranged = names(branch, is_inequality);
        let mut listed: BTreeSet<&str> = equalities.difference(&ranged).copied().collect();

        let mut tail = Vec::new();
        for order in self.orders.iter().filter(|_| !equalities.contains(KEY)) {
            let name = name_of(&order.property);
            if listed.insert(name) {
                tail.push((name, direction_of(order), Role::Sorted));
            }
            if name == KEY {
                break;
            }
        }
        let groups = [
            (&self.ranges, Role::Range),
            (&self.distinct, Role::Distinct),
            (&self.projected, Role::Projected),
        ];
        for (group, role) in groups {
            let unlisted = group.iter().filter(|name| **name != KEY && listed.insert(name));
            tail.extend(unlisted.map(|name| (*name, Direction::Ascending, role)));
            if role == Role::Range && group.contains(KEY) && listed.insert(KEY) {
                tail.push((KEY, Direction::Ascending, Role::Sorted));
            }
        }
        // Every index ends in the ascending key without saying so.
        tail.pop_if(|(name, direction, _)| (*name, *direction) == (KEY, Direction::Ascending));
        if ranged.is_empty() && tail.iter().all(|(.., role)| *role == Role::Sorted) {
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
        let head = equalities.into_iter().map(|name| (name, Direction::Ascending, Role::Equality));
        head.chain(tail).for_each(|(name, direction, role)| index.push(name, direction, role));
        Some(index)
    }
}

fn direction_of(order: &pb::PropertyOrder) -> Direction {
    match order.direction() {
        pb::property_order::Direction::Descending => Direction::Descending,
        _ => Direction::Ascending,
    }
}
