//! Builds the parts of the service's query messages.

use prost::Message;

use super::operand::WireValue;
use crate::error::{ErrorKind, Result};
use crate::model::Value;
use crate::model::codec::write::WriteContext;
use crate::model::entity::Index;
use crate::pb;
use crate::pb::composite_filter::Operator as Join;
use crate::pb::filter::FilterType;
use crate::pb::property_filter::Operator;
use crate::pb::value::ValueType;
use crate::query::KEY;
use crate::query::index::Direction;
use crate::wire::partition::Partition;
use crate::wire::protobuf::Malformed;

pub(crate) fn encode_value(value: &Value, index: Index, partition: &Partition) -> Result<Vec<u8>> {
    let encoded = WriteContext::plain(partition).value(value, index);
    encoded.map_err(|error| error.into_keyless_error(ErrorKind::InvalidValue))
}

pub(crate) fn value(value: &Value, index: Index, partition: &Partition) -> Result<pb::Value> {
    Ok(pb::Value::decode(&*encode_value(value, index, partition)?).map_err(|_| Malformed)?)
}

pub(super) fn operand(operand: &Value, partition: &Partition) -> Result<WireValue> {
    value(operand, Index::Yes, partition).map(WireValue::new)
}

pub(crate) fn of_type(value: ValueType) -> pb::Value {
    pb::Value { value_type: Some(value), ..Default::default() }
}

pub(crate) fn reference(name: &str) -> pb::PropertyReference {
    pb::PropertyReference { name: name.to_owned() }
}

pub(crate) fn projection(name: &str) -> pb::Projection {
    pb::Projection { property: Some(reference(name)) }
}

pub(crate) fn order(name: &str, direction: Direction) -> pb::PropertyOrder {
    let direction = match direction {
        Direction::Ascending => pb::property_order::Direction::Ascending,
        Direction::Descending => pb::property_order::Direction::Descending,
    };
    pb::PropertyOrder { property: Some(reference(name)), direction: direction.into() }
}

pub(crate) fn condition(name: &str, operator: Operator, value: pb::Value) -> pb::Filter {
    let filter = pb::PropertyFilter {
        property: Some(reference(name)),
        op: operator.into(),
        value: Some(value),
    };
    pb::Filter { filter_type: Some(FilterType::PropertyFilter(filter)) }
}

/// Projects these properties and the key, which the service may otherwise leave out.
pub(crate) fn keyed_projection(names: &[&str]) -> Vec<pb::Projection> {
    names.iter().copied().chain([KEY]).map(projection).collect()
}

/// `None` for no filters, since the service refuses an empty composite.
pub(crate) fn join(
    operator: Join,
    filters: impl IntoIterator<Item = pb::Filter>,
) -> Option<pb::Filter> {
    let mut flat = Vec::new();
    for filter in filters {
        match filter.filter_type {
            Some(FilterType::CompositeFilter(inner)) if inner.op() == operator => {
                flat.extend(inner.filters)
            }
            _ => flat.push(filter),
        }
    }
    if flat.len() <= 1 {
        return flat.pop();
    }
    let composite = pb::CompositeFilter { op: operator.into(), filters: flat };
    Some(pb::Filter { filter_type: Some(FilterType::CompositeFilter(composite)) })
}
