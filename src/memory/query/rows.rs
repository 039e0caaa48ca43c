//! A query's rows in order: the merge of its branches' spans.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};

use super::plan::ScanPlan;
use super::scan::{BranchScan, ReadRange, kinds};
use super::{after, metadata};
use crate::memory::store::{Database, DatabaseStore, EntityRecord, Entries, Table, Tables};

/// Lets `read` take the rows of a query as they were at `time`.
pub(in crate::memory) fn with_rows<T>(
    plan: &ScanPlan,
    store: &mut DatabaseStore,
    database: &Database,
    time: i64,
    read: impl FnOnce(&mut Rows<'_>) -> T,
) -> T {
    let mut synthetic = metadata::tables(plan, store, database, time);
    let mut none = Tables::new();
    let tables = synthetic.as_mut().or(store.tables_mut(&plan.namespace)).unwrap_or(&mut none);
    let table = plan.kind.as_ref().and_then(|kind| tables.get(kind));
    let no_names = BTreeSet::new();
    let repeated = table.map_or(&no_names, |table| &table.repeated);
    let may_repeat = plan.columns.iter().any(|column| repeated.contains(column.source.name()));
    let scans: Vec<_> =
        plan.branches.iter().map(|branch| BranchScan::new(plan, branch, repeated)).collect();
    let tables = tables.range_mut::<str, _>(kinds(plan.kind.as_deref())).map(|(_, table)| {
        for scan in &scans {
            table.prepare(&scan.index);
        }
        &*table
    });
    let mut rows = Rows {
        plan,
        scans: &scans,
        tables: tables.collect(),
        time,
        runs: Vec::new(),
        heads: BinaryHeap::new(),
        last: None,
        finished: false,
        scanned: 0,
        may_repeat,
    };
    rows.seek(plan.span.start.clone());
    read(&mut rows)
}

pub(in crate::memory) struct IndexRow<'a> {
    pub position: &'a [u8],
    /// As much of the position as a cursor after this row needs.
    pub cursor_position: &'a [u8],
    pub record: &'a EntityRecord,
}

/// No two rows have one position, but an entity with an array may have several.
pub(in crate::memory) struct Rows<'a> {
    plan: &'a ScanPlan,
    scans: &'a [BranchScan<'a>],
    tables: Vec<&'a Table>,
    time: i64,
    runs: Vec<IndexRun<'a>>,
    /// The next position of each run that has one, with the run's number.
    heads: BinaryHeap<Reverse<(&'a [u8], usize)>>,
    /// The `cursor_position` of the last row.
    last: Option<&'a [u8]>,
    finished: bool,
    pub scanned: u64,
    /// Whether an entity may have several positions.
    pub may_repeat: bool,
}

struct IndexRun<'a> {
    scan: &'a BranchScan<'a>,
    entries: Entries<'a>,
    /// The record at the run's head, if it had one at the time of the read.
    record: Option<&'a EntityRecord>,
}

impl<'a> Rows<'a> {
    /// The spans that the rows taken so far depend on.
    pub fn read_ranges(&self) -> Vec<ReadRange> {
        let plan = self.plan;
        let end = match self.last {
            _ if self.finished => plan.span.end.clone(),
            Some(cursor_position) => after(cursor_position),
            None => return Vec::new(),
        };
        let read = plan.span.start.clone()..end;
        let of_scan = |scan: &'a BranchScan<'a>| {
            scan.spans(&read).into_iter().map(move |span| ReadRange {
                namespace: plan.namespace.clone(),
                kind: plan.kind.clone(),
                index: scan.index.clone(),
                span,
            })
        };
        self.scans.iter().flat_map(of_scan).collect()
    }

    fn seek(&mut self, start: Vec<u8>) {
        let positions = start..self.plan.span.end.clone();
        self.heads.clear();
        self.runs.clear();
        for scan in self.scans {
            for span in scan.spans(&positions) {
                let runs =
                    self.tables.iter().flat_map(|table| table.read(&scan.index, &span, self.time));
                self.runs.extend(runs.map(|entries| IndexRun { scan, entries, record: None }));
            }
        }
        for number in 0..self.runs.len() {
            self.advance(number);
        }
    }

    fn advance(&mut self, number: usize) {
        if let Some(run) = self.runs.get_mut(number)
            && let Some((entry, record)) = run.entries.next()
        {
            run.record = record.map(|record| &**record);
            let position = entry.get(run.scan.prefix.len()..).unwrap_or_default();
            self.heads.push(Reverse((position, number)));
        }
    }
}

impl<'a> Iterator for Rows<'a> {
    type Item = IndexRow<'a>;

    fn next(&mut self) -> Option<IndexRow<'a>> {
        let plan = self.plan;
        if plan.distinct.is_some()
            && let Some(cursor_position) = self.last
        {
            self.seek(after(cursor_position));
        }
        while let Some(Reverse((position, number))) = self.heads.pop() {
            let &IndexRun { scan, record, .. } = self.runs.get(number)?;
            self.advance(number);
            let Some(record) = record else { continue };
            self.scanned += 1;
            if self.last != Some(position) && scan.matches(plan, position, record) {
                let len = plan.distinct.map_or(position.len(), |columns| {
                    plan.split(position).take(columns).map(|(_, held)| held.bytes.len()).sum()
                });
                let cursor_position = position.get(..len)?;
                self.last = Some(cursor_position);
                return Some(IndexRow { position, cursor_position, record });
            }
        }
        self.finished = true;
        None
    }
}
