//! The kinds that describe the data: `__namespace__`, `__kind__` and `__property__`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::plan::ScanPlan;
use crate::memory::store::{
    Database, DatabaseStore, EntityRecord, Table, Tables, for_each_indexed,
};
use crate::memory::wire::{self, Properties};
use crate::pb;
use crate::pb::key::PathElement;
use crate::pb::key::path_element::IdType;
use crate::pb::value::ValueType;
use crate::query::sort_key::key_sort_key;

const NAMESPACE: &str = "__namespace__";
const KIND: &str = "__kind__";
const PROPERTY: &str = "__property__";

/// The table to run the query on, if it asks for one of these kinds.
pub(super) fn tables(
    plan: &ScanPlan,
    store: &DatabaseStore,
    database: &Database,
    time: i64,
) -> Option<Tables> {
    let wanted = plan.kind.as_deref()?;
    let mut synthetic = Table::default();
    let mut add = |path, properties: Properties| {
        let key = pb::Key { partition_id: Some(database.partition(&plan.namespace)), path };
        synthetic.write(
            key_sort_key(&key),
            Some(Arc::new(EntityRecord::new(&key, &properties, time, time))),
            time,
        );
    };
    let in_use = |table: &Table| table.records(time).next().is_some();
    let kinds = store.tables(&plan.namespace).into_iter().flatten();
    match wanted {
        NAMESPACE => {
            for (name, _) in store.namespaces().filter(|(_, tables)| tables.values().any(in_use)) {
                add(vec![element(NAMESPACE, name)], Properties::new());
            }
        }
        KIND => {
            for (kind, _) in kinds.filter(|(_, table)| in_use(table)) {
                add(vec![element(KIND, kind)], Properties::new());
            }
        }
        PROPERTY => {
            for (kind, table) in kinds {
                for (name, types) in indexed_properties(table, time) {
                    let values =
                        types.into_iter().map(|it| wire::value(ValueType::StringValue(it.into())));
                    let array = wire::value(ValueType::ArrayValue(pb::ArrayValue {
                        values: values.collect(),
                    }));
                    let path = vec![element(KIND, kind), element(PROPERTY, &name)];
                    add(path, Properties::from([("property_representation".to_owned(), array)]));
                }
            }
        }
        _ => return None,
    }
    Some(Tables::from([(wanted.to_owned(), synthetic)]))
}

/// The default namespace has no name, so its key has the ID 1.
fn element(kind: &str, name: &str) -> PathElement {
    let id = if name.is_empty() { IdType::Id(1) } else { IdType::Name(name.to_owned()) };
    PathElement { kind: kind.to_owned(), id_type: Some(id) }
}

fn indexed_properties(table: &Table, time: i64) -> BTreeMap<String, BTreeSet<&'static str>> {
    let mut found: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
    for record in table.records(time) {
        for_each_indexed(&record.decode().properties, &mut |names, value, _| {
            found.entry(names.join(".")).or_default().insert(representation(value));
        });
    }
    found
}

fn representation(value: &pb::Value) -> &'static str {
    match value.value_type {
        Some(ValueType::IntegerValue(_) | ValueType::TimestampValue(_)) => "INT64",
        Some(ValueType::StringValue(_) | ValueType::BlobValue(_)) => "STRING",
        Some(ValueType::BooleanValue(_)) => "BOOLEAN",
        Some(ValueType::DoubleValue(_)) => "DOUBLE",
        Some(ValueType::GeoPointValue(_)) => "POINT",
        Some(ValueType::KeyValue(_)) => "REFERENCE",
        _ => "NULL",
    }
}
