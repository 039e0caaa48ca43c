//! Entities and their indexes, as they are and as they were.

mod column;
mod history;
mod reader;
mod record;
mod table;

use std::collections::BTreeMap;
use std::sync::Arc;

pub(super) use column::{
    Column, ColumnSource, Multiplicity, for_each_indexed, index_entries, indexed_values,
};
pub(super) use history::{Entries, Span};
pub(super) use reader::read_value;
pub(super) use record::EntityRecord;
pub(super) use table::Table;

use crate::pb;
use crate::query::sort_key::key_sort_key;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Database {
    pub project: String,
    pub id: String,
}

impl Database {
    pub fn partition(&self, namespace: &str) -> pb::PartitionId {
        pb::PartitionId {
            project_id: self.project.clone(),
            database_id: self.id.clone(),
            namespace_id: namespace.to_owned(),
        }
    }
}

/// Where in its database an entity is kept.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct EntityAddress {
    pub path: Vec<u8>,
    pub namespace: String,
    pub kind: String,
}

impl EntityAddress {
    pub fn of(key: &pb::Key) -> Self {
        let namespace = key.partition_id.as_ref().map(|partition| partition.namespace_id.clone());
        let kind = key.path.last().map(|element| element.kind.clone());
        Self {
            path: key_sort_key(key),
            namespace: namespace.unwrap_or_default(),
            kind: kind.unwrap_or_default(),
        }
    }
}

/// The tables of one namespace, by kind.
pub(super) type Tables = BTreeMap<String, Table>;

/// All the data of one database.
#[derive(Default)]
pub(super) struct DatabaseStore {
    pub namespaces: BTreeMap<String, Tables>,
}

impl DatabaseStore {
    /// The entity as it was at `time`.
    pub fn get(&self, address: &EntityAddress, time: i64) -> Option<&Arc<EntityRecord>> {
        self.namespaces.get(&address.namespace)?.get(&address.kind)?.get(&address.path, time)
    }

    pub fn table_mut(&mut self, namespace: String, kind: String) -> &mut Table {
        self.namespaces.entry(namespace).or_default().entry(kind).or_default()
    }

    /// Frees what only a read before `time` could see.
    pub fn forget_before(&mut self, time: i64) {
        self.namespaces.retain(|_, tables| {
            tables.retain(|_, table| table.forget_before(time));
            !tables.is_empty()
        });
    }
}
