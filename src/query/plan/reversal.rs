//! Plans a query that can be read in both directions.
//!
//! The service takes a cursor from the query with every order reversed, but only if the last order
//! is the key. So each direction names all that it sorts by.

use super::companion_range::Range;
use super::{Plan, Select, Spec, branches, groups};
use crate::error::{Error, Result};
use crate::query::filter::Target;
use crate::query::index::Direction;
use crate::query::path::FieldPath;
use crate::wire::partition::Partition;

impl Spec {
    pub(super) fn plan_both_ways(&self, select: Select, partition: &Partition) -> Result<Plan> {
        if self.limit.is_some() || !self.distinct.is_empty() {
            return Err(Error::invalid_query(
                "a query with a limit or `distinct` has other rows from its end than from its \
                 start, so it cannot be `reversible`",
            ));
        }
        let mut spec = Self { orders: self.total_order(partition)?, ..self.clone() };
        let forward = spec.plan_one_way(select.clone(), partition, Some(Direction::Ascending))?;
        for (_, direction) in &mut spec.orders {
            *direction = direction.reversed();
        }
        let backward = spec.plan_one_way(select, partition, Some(Direction::Descending))?;
        Ok(Plan { backward: Some(Box::new(backward)), ..forward })
    }

    /// Its orders, then those that its inequalities imply, and then the key.
    fn total_order(&self, partition: &Partition) -> Result<Vec<(Target, Direction)>> {
        let branches = branches::branches(&self.filters, partition)?;
        if let Some(range) = Range::of(&branches, &self.orders, partition)? {
            // No two entities have one companion.
            let groups = groups::groups(&branches, &[], partition)?;
            groups.iter().flat_map(|it| it.columns()).try_for_each(|it| single(&it.field))?;
            return Ok(vec![(range.target, range.direction)]);
        }
        let mut orders = self.orders.clone();
        let ascending = |field| (Target::plain(field), Direction::Ascending);
        for group in groups::groups(&branches, &self.sort_columns(&branches)?, partition)? {
            group.columns().try_for_each(|column| single(&column.field))?;
            orders.extend(group.implied.into_iter().map(|column| ascending(column.field)));
        }
        orders.push(ascending(FieldPath::key()));
        Ok(orders)
    }
}

/// Refuses a field that can have several values.
fn single(field: &FieldPath) -> Result<()> {
    if field.is_repeated() {
        return Err(field.refusal(
            "is in a list, or may be, and each direction would sort by another element: a \
             `reversible` query can have no order or range on it",
        ));
    }
    Ok(())
}
