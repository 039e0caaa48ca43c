//! The entities of one kind in one namespace, with every index that a query has asked for.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::column::{Column, index_entries};
use super::history::{Entries, History, Span};
use super::record::EntityRecord;

#[derive(Default)]
pub(in crate::memory) struct Table {
    /// By ascending key.
    rows: History,
    indexes: BTreeMap<Vec<Column>, History>,
    /// The properties that have held several values at once.
    pub repeated: BTreeSet<String>,
}

impl Table {
    pub fn get(&self, path: &[u8], time: i64) -> Option<&Arc<EntityRecord>> {
        self.rows.get(path, time)
    }

    /// Replaces or deletes an entity at `time`, which is later than every earlier commit.
    pub fn write(&mut self, path: Vec<u8>, record: Option<Arc<EntityRecord>>, time: i64) {
        if let Some(old) = self.rows.remove(&path, time) {
            let entity = LazyCell::new(|| old.decode());
            for (columns, index) in &mut self.indexes {
                for entry in index_entries(columns, &path, &entity) {
                    index.remove(&entry, time);
                }
            }
        }
        let Some(record) = record else { return };
        let entity = LazyCell::new(|| record.decode());
        for (columns, index) in &mut self.indexes {
            for entry in index_entries(columns, &path, &entity) {
                index.insert(entry, record.clone());
            }
        }
        self.rows.insert(path, record.clone());
    }

    /// Builds the index on `columns` if there is none. Writes keep it current from then on.
    pub fn prepare(&mut self, columns: &[Column]) {
        if self.index(columns).is_none() {
            let index = self.rows.reindexed(|path, record| {
                index_entries(columns, path, &LazyCell::new(|| record.decode()))
            });
            self.indexes.insert(columns.to_vec(), index);
        }
    }

    /// Reads a span of a prepared index, as runs to be merged.
    pub fn read(&self, columns: &[Column], span: &Span, time: i64) -> Vec<Entries<'_>> {
        self.index(columns).map(|index| index.read(span, time)).unwrap_or_default()
    }

    /// Every entity that there was at `time`, in no order.
    pub fn records(&self, time: i64) -> impl Iterator<Item = &Arc<EntityRecord>> {
        let runs = self.rows.read(&(Vec::new()..vec![u8::MAX]), time);
        runs.into_iter().flatten().filter_map(|(_, record)| record)
    }

    /// Whether a span of an index has changed since `time`.
    pub fn changed(&mut self, columns: &[Column], span: &Span, time: i64) -> bool {
        self.prepare(columns);
        self.index(columns).is_some_and(|index| index.changed(span, time))
    }

    /// Frees what only a read before `time` could see, and returns whether anything is left.
    pub fn forget_before(&mut self, time: i64) -> bool {
        self.rows.forget_before(time);
        self.indexes.values_mut().for_each(|index| index.forget_before(time));
        !self.rows.is_empty()
    }

    fn index(&self, columns: &[Column]) -> Option<&History> {
        if columns == [Column::KEY] { Some(&self.rows) } else { self.indexes.get(columns) }
    }
}
