//! Runs a model's `before_write` on a value that is only borrowed.

use std::sync::Arc;

use crate::model::codec::read::ReadContext;
use crate::model::codec::write::WriteContext;
use crate::model::{Entity, ValueError};
use crate::wire::partition::Partition;

/// What `before_write` makes of a copy of `value`, if the model has that hook.
#[inline]
pub(crate) fn computed<T: Entity>(
    value: &T,
    partition: &Arc<Partition>,
) -> Result<Option<T>, ValueError> {
    let Some(before_write) = T::SCHEMA.before_write else { return Ok(None) };
    let mut copy = match (T::SCHEMA.clone)(value) {
        Some(clone) => clone,
        None => {
            let entity = WriteContext::for_merge(partition).entity(value, 48 * T::FIELDS.len())?;
            T::read_fields(ReadContext::new(partition).entity(&entity))?
        }
    };
    before_write(&mut copy);
    Ok(Some(copy))
}
