//! Short ways to write requests.

use pb::commit_request::{Mode, TransactionSelector};
use pb::key::path_element::IdType;
use pb::mutation::Operation;
pub use pb::property_filter::Operator as Op;
pub use pb::read_options::ConsistencyType as Read;

use crate::support::{named, pb};

pub const PROJECT: &str = "demo";

pub type Properties<'a> = &'a [(&'a str, pb::Value)];

pub fn path(elements: &[(&str, Option<IdType>)]) -> pb::Key {
    let path = elements.iter().cloned();
    let path = path.map(|(kind, id_type)| pb::key::PathElement { kind: kind.into(), id_type });
    let partition = pb::PartitionId { project_id: PROJECT.into(), ..Default::default() };
    pb::Key { partition_id: Some(partition), path: path.collect() }
}

/// A key of the kind `T`.
pub fn key(id: i64) -> pb::Key {
    path(&[("T", Some(IdType::Id(id)))])
}

pub fn id_of(result: &pb::EntityResult) -> i64 {
    match result.entity.as_ref().unwrap().key.as_ref().unwrap().path.last().unwrap().id_type {
        Some(IdType::Id(id)) => id,
        ref other => panic!("{other:?} is no ID"),
    }
}

pub fn write(
    verb: fn(pb::Entity) -> Operation,
    key: pb::Key,
    properties: Properties,
) -> pb::Mutation {
    let entity = pb::Entity { key: Some(key), properties: named(properties.iter().cloned()) };
    pb::Mutation { operation: Some(verb(entity)), ..Default::default() }
}

pub fn put(id: i64, properties: Properties) -> pb::Mutation {
    write(Operation::Upsert, key(id), properties)
}

pub fn delete(id: i64) -> pb::Mutation {
    pb::Mutation { operation: Some(Operation::Delete(key(id))), ..Default::default() }
}

pub fn property(name: &str) -> Option<pb::PropertyReference> {
    Some(pb::PropertyReference { name: name.into() })
}

pub fn filter(name: &str, op: Op, value: pb::Value) -> pb::Filter {
    let filter = pb::PropertyFilter { property: property(name), op: op.into(), value: Some(value) };
    pb::Filter { filter_type: Some(pb::filter::FilterType::PropertyFilter(filter)) }
}

fn composite(op: pb::composite_filter::Operator, filters: Vec<pb::Filter>) -> pb::Filter {
    let filter = pb::CompositeFilter { op: op.into(), filters };
    pb::Filter { filter_type: Some(pb::filter::FilterType::CompositeFilter(filter)) }
}

pub fn or(filters: Vec<pb::Filter>) -> pb::Filter {
    composite(pb::composite_filter::Operator::Or, filters)
}

/// A query on the kind `T`. An order that starts with `-` is descending.
pub fn query(filters: Vec<pb::Filter>, orders: &[&str]) -> pb::Query {
    let order = orders.iter().map(|order| pb::PropertyOrder {
        property: property(order.trim_start_matches('-')),
        direction: if order.starts_with('-') { 2 } else { 1 },
    });
    pb::Query {
        kind: vec![pb::KindExpression { name: "T".into() }],
        filter: (!filters.is_empty())
            .then(|| composite(pb::composite_filter::Operator::And, filters)),
        order: order.collect(),
        ..Default::default()
    }
}

pub fn projecting(names: &[&str], query: pb::Query) -> pb::Query {
    let projection = names.iter().map(|name| pb::Projection { property: property(name) });
    pb::Query { projection: projection.collect(), ..query }
}

pub fn options(read: Option<Read>) -> Option<pb::ReadOptions> {
    Some(pb::ReadOptions { consistency_type: read })
}

pub fn commit_request(
    selector: Option<TransactionSelector>,
    mutations: Vec<pb::Mutation>,
) -> pb::CommitRequest {
    let mode = if selector.is_some() { Mode::Transactional } else { Mode::NonTransactional };
    pb::CommitRequest {
        project_id: PROJECT.into(),
        mode: mode.into(),
        mutations,
        transaction_selector: selector,
        ..Default::default()
    }
}

pub fn query_request(query: pb::Query, read: Option<Read>) -> pb::RunQueryRequest {
    pb::RunQueryRequest {
        project_id: PROJECT.into(),
        read_options: options(read),
        query_type: Some(pb::run_query_request::QueryType::Query(query)),
        ..Default::default()
    }
}
