//! Where each row stands, for a query whose rows the client merges or must give only once.

use smallvec::SmallVec;

use super::groups::{Group, SortColumn, SortValue};
use super::operand::WireValue;
use crate::model::form::Base;
use crate::query::index::Direction;
use crate::query::path::FieldPath;
use crate::query::sort_key::invert;
use crate::wire::protobuf::Malformed;

/// One total order over the rows of all parts: the query's own orders, then the group, then the
/// orders that the group's inequalities imply, then the key.
#[derive(Debug, Clone)]
pub(crate) struct RowOrder {
    pub(super) groups: Vec<Group>,
    pub(super) group_of_part: Vec<usize>,
    /// How many of the query's orders are `distinct`.
    pub(super) distinct: usize,
}

/// Bytes that sort as a row does. A merge holds hundreds, so the usual ones are not allocated.
pub(crate) type OrderBytes = SmallVec<[u8; 48]>;

/// Where one row stands.
#[derive(Default)]
pub(crate) struct RowPlace {
    pub order: OrderBytes,
    /// How many of those are for the `distinct` fields.
    pub distinct_len: usize,
    /// Whether the index also has the entity at later places, since it is sorted by a list.
    pub is_repeated: bool,
    /// Whether another group has the entity at an earlier place.
    pub is_taken: bool,
}

impl RowOrder {
    /// The first place of an entity that `part` returned. `None` if its values do not explain why
    /// it was returned.
    pub fn place(&self, part: usize, entity: &[u8]) -> Result<Option<RowPlace>, Malformed> {
        let own = self.group_of_part.get(part).copied().unwrap_or_default();
        let Some(mut place) = self.place_in(own, entity)? else { return Ok(None) };
        for other in (0..self.groups.len()).filter(|other| *other != own) {
            let is_earlier = self.place_in(other, entity)?.is_some_and(|it| it.order < place.order);
            if is_earlier && finds(&self.groups[other], entity)? {
                place.is_taken = true;
                break;
            }
        }
        Ok(Some(place))
    }

    fn place_in(&self, number: usize, entity: &[u8]) -> Result<Option<RowPlace>, Malformed> {
        let Some(group) = self.groups.get(number) else { return Ok(None) };
        let mut place = RowPlace::default();
        let key = SortColumn::new(&FieldPath::key(), Direction::Ascending);
        for (position, column) in group.columns().chain([&key]).enumerate() {
            if position == group.asked.len() {
                place.order.extend((number as u16).to_be_bytes());
            }
            // Only an order that was asked for has its integers and doubles in groups of their own.
            let is_numeric = position < group.asked.len() && column.field.mixes_numbers();
            let values = sort_keys(column, is_numeric.then_some(Base::Float), entity)?;
            place.is_repeated |= values.len() > 1;
            let Some(first) = values.into_iter().min() else { return Ok(None) };
            place.order.extend_from_slice(&first);
            if position < self.distinct {
                place.distinct_len = place.order.len();
            }
        }
        Ok(Some(place))
    }
}

/// The entity's places in one column, as bytes that ascend whatever its direction.
fn sort_keys(
    column: &SortColumn,
    read_as: Option<Base>,
    entity: &[u8],
) -> Result<Vec<Vec<u8>>, Malformed> {
    let field = &column.field;
    let mut values = Vec::new();
    match &column.value {
        SortValue::Absent => values.push(WireValue::null()),
        SortValue::Default(default) => values.push(default.clone()),
        SortValue::Indexed(filter) => {
            for stored in field.indexed_values(entity)? {
                let value = WireValue::stored(stored)?;
                if filter.admits(&value) {
                    values.push(value.read_as(read_as));
                }
            }
        }
    }
    let mut keys: Vec<_> = values.into_iter().map(|value| value.sort_key).collect();
    if column.direction == Direction::Descending {
        keys.iter_mut().for_each(|key| invert(key));
    }
    Ok(keys)
}

/// Whether the service finds `entity` for a group's filter.
fn finds(group: &Group, entity: &[u8]) -> Result<bool, Malformed> {
    'branches: for branch in &group.branches {
        for condition in &branch.conditions {
            if !condition.finds(entity)? {
                continue 'branches;
            }
        }
        return Ok(true);
    }
    Ok(false)
}
