//! A query's rows in order: the merge of its branches' spans.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};

use super::plan::Plan;
use super::scan::{Footprint, Scan, kinds};
use super::{after, metadata};
use crate::memory::store::{Database, Entries, Record, Store, Table, Tables};

/// Lets `read` take the rows of a query as they were at `time`.
pub(in crate::memory) fn with_rows<T>(
    plan: &Plan,
    store: &mut Store,
    database: &Database,
    time: i64,
    read: impl FnOnce(&mut Rows<'_>) -> T,
) -> T {
    let mut made_up = metadata::tables(plan, store, database, time);
    let mut none = Tables::new();
    let tables =
        made_up.as_mut().or(store.namespaces.get_mut(&plan.namespace)).unwrap_or(&mut none);
    let table = plan.kind.as_ref().and_then(|kind| tables.get(kind));
    let no_names = BTreeSet::new();
    let repeated = table.map_or(&no_names, |table| &table.repeated);
    let scans: Vec<_> =
        plan.branches.iter().map(|branch| Scan::new(plan, branch, repeated)).collect();
    let tables = tables.range_mut::<str, _>(kinds(plan.kind.as_deref())).map(|(_, table)| {
        scans.iter().for_each(|scan| table.prepare(&scan.index));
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
    };
    rows.seek(plan.span.start.clone());
    read(&mut rows)
}

pub(in crate::memory) struct Row<'a> {
    pub position: &'a [u8],
    /// As much of the position as a cursor after this row needs.
    pub place: &'a [u8],
    pub record: &'a Record,
}

/// No two rows have one position, but an entity with an array may stand at several.
pub(in crate::memory) struct Rows<'a> {
    plan: &'a Plan,
    scans: &'a [Scan<'a>],
    tables: Vec<&'a Table>,
    time: i64,
    runs: Vec<Run<'a>>,
    /// The next position of each run that has one, with the run's number.
    heads: BinaryHeap<Reverse<(&'a [u8], usize)>>,
    /// The place of the last row.
    last: Option<&'a [u8]>,
    finished: bool,
    pub scanned: u64,
}

struct Run<'a> {
    scan: &'a Scan<'a>,
    entries: Entries<'a>,
    /// The record at the run's head, if it had one at the time of the read.
    record: Option<&'a Record>,
}

impl<'a> Rows<'a> {
    /// The spans that the rows taken so far depend on.
    pub fn footprints(&self) -> Vec<Footprint> {
        let plan = self.plan;
        let end = match self.last {
            _ if self.finished => plan.span.end.clone(),
            Some(place) => after(place),
            None => return Vec::new(),
        };
        let read = plan.span.start.clone()..end;
        let of_scan = |scan: &'a Scan<'a>| {
            scan.spans(&read).into_iter().map(move |span| Footprint {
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
                self.runs.extend(runs.map(|entries| Run { scan, entries, record: None }));
            }
        }
        (0..self.runs.len()).for_each(|number| self.advance(number));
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
    type Item = Row<'a>;

    fn next(&mut self) -> Option<Row<'a>> {
        let plan = self.plan;
        if let (Some(_), Some(place)) = (plan.distinct, self.last) {
            self.seek(after(place));
        }
        while let Some(Reverse((position, number))) = self.heads.pop() {
            let &Run { scan, record, .. } = self.runs.get(number)?;
            self.advance(number);
            let Some(record) = record else { continue };
            self.scanned += 1;
            if self.last != Some(position) && scan.admits(plan, position, record) {
                let len = plan.distinct.map_or(position.len(), |columns| {
                    plan.split(position).take(columns).map(|(_, bytes)| bytes.len()).sum()
                });
                let place = position.get(..len)?;
                self.last = Some(place);
                return Some(Row { position, place, record });
            }
        }
        self.finished = true;
        None
    }
}
