//! Entities and their indexes, as they are and as they were.

mod column;
mod history;
mod reader;
mod record;
mod table;

use std::collections::BTreeMap;
use std::sync::Arc;

pub(super) use column::{
    Column, ColumnSource, ColumnValue, Multiplicity, for_each_indexed, index_entries,
    indexed_values,
};
pub(super) use history::{Entries, Span};
pub(super) use record::EntityRecord;
pub(super) use table::Table;

use crate::pb;
use crate::query::sort_key::key_sort_key;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Database {
    pub project: String,
    /// `None` for the default one.
    pub id: Option<String>,
}

impl Database {
    pub fn partition(&self, namespace: &str) -> pb::PartitionId {
        pb::PartitionId {
            project_id: self.project.clone(),
            database_id: self.id.clone().unwrap_or_default(),
            namespace_id: namespace.to_owned(),
        }
    }
}

/// Where in its database an entity is kept.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct EntityAddress {
    pub path: Vec<u8>,
    /// `None` for the default one.
    pub namespace: Option<String>,
    pub kind: String,
}

impl EntityAddress {
    pub fn of(key: &pb::Key) -> Self {
        let namespace = key.partition_id.as_ref().map(|partition| partition.namespace_id.clone());
        let kind = key.path.last().map(|element| element.kind.clone());
        Self {
            path: key_sort_key(key),
            namespace: namespace.filter(|namespace| !namespace.is_empty()),
            kind: kind.unwrap_or_default(),
        }
    }
}

/// The tables of one namespace, by kind.
pub(super) type Tables = BTreeMap<String, Table>;

/// All the data of one database.
#[derive(Default)]
pub(super) struct DatabaseStore {
    default: Tables,
    /// The other namespaces, by name.
    named: BTreeMap<String, Tables>,
}

impl DatabaseStore {
    pub fn tables(&self, namespace: &str) -> Option<&Tables> {
        if namespace.is_empty() { Some(&self.default) } else { self.named.get(namespace) }
    }

    pub fn tables_mut(&mut self, namespace: &str) -> Option<&mut Tables> {
        if namespace.is_empty() { Some(&mut self.default) } else { self.named.get_mut(namespace) }
    }

    pub fn namespaces(&self) -> impl Iterator<Item = (&str, &Tables)> {
        let named = self.named.iter().map(|(name, tables)| (name.as_str(), tables));
        std::iter::once(("", &self.default)).chain(named)
    }

    pub fn is_empty(&self) -> bool {
        self.default.is_empty() && self.named.is_empty()
    }

    /// The entity as it was at `time`.
    pub fn get(&self, address: &EntityAddress, time: i64) -> Option<&Arc<EntityRecord>> {
        let tables = self.tables(address.namespace.as_deref().unwrap_or_default())?;
        tables.get(&address.kind)?.get(&address.path, time)
    }

    pub fn table_mut(&mut self, namespace: Option<String>, kind: String) -> &mut Table {
        let tables = match namespace {
            Some(namespace) => self.named.entry(namespace).or_default(),
            None => &mut self.default,
        };
        tables.entry(kind).or_default()
    }

    /// Frees what only a read before `time` could see.
    pub fn forget_before(&mut self, time: i64) {
        for tables in std::iter::once(&mut self.default).chain(self.named.values_mut()) {
            tables.retain(|_, table| table.forget_before(time));
        }
        self.named.retain(|_, tables| !tables.is_empty());
    }
}
