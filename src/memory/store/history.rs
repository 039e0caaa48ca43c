//! An ordered map that can be read as it was at an earlier time.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Bound::{Excluded, Included};
use std::ops::{Bound, Range};
use std::sync::Arc;

use smallvec::SmallVec;

use super::record::EntityRecord;

/// A range of index entries.
pub(in crate::memory) type Span = Range<Vec<u8>>;

/// Entries in order, each with its record unless it had none at the time of the read.
pub(in crate::memory) type Entries<'a> =
    Box<dyn Iterator<Item = (&'a [u8], Option<&'a Arc<EntityRecord>>)> + 'a>;

const SEGMENT_LEN: usize = 1_024;

/// Entries that were replaced or removed are kept apart from the live ones, in segments ordered by
/// the time at which they ended. So a read skips the segments that ended before its own time, and
/// old versions are freed a segment at a time.
#[derive(Default)]
pub(super) struct History {
    live: BTreeMap<Box<[u8]>, Arc<EntityRecord>>,
    past: VecDeque<Segment>,
}

#[derive(Default)]
struct Segment {
    /// The versions of each entry, oldest first.
    entries: BTreeMap<Box<[u8]>, SmallVec<[EndedVersion; 1]>>,
    len: usize,
    last_end: i64,
}

#[derive(Clone)]
struct EndedVersion {
    record: Arc<EntityRecord>,
    end: i64,
}

impl History {
    pub fn insert(&mut self, entry: Vec<u8>, record: Arc<EntityRecord>) {
        self.live.insert(entry.as_slice().into(), record);
    }

    /// Ends an entry at `time`, and returns its record.
    pub fn remove(&mut self, entry: &[u8], time: i64) -> Option<Arc<EntityRecord>> {
        let (entry, record) = self.live.remove_entry(entry)?;
        let last = self.past.pop_back_if(|segment| segment.len < SEGMENT_LEN);
        let mut last = last.unwrap_or_default();
        last.add(entry, EndedVersion { record: record.clone(), end: time });
        self.past.push_back(last);
        Some(record)
    }

    pub fn get(&self, entry: &[u8], time: i64) -> Option<&Arc<EntityRecord>> {
        let live = self.live.get(entry).filter(|record| record.version <= time);
        live.or_else(|| self.since(time).find_map(|past| at(past.entries.get(entry)?, time)))
    }

    /// Runs that together hold the entries in `span` as they were at `time`.
    pub fn read<'a>(&'a self, span: &Span, time: i64) -> Vec<Entries<'a>> {
        let live = self.live.range::<[u8], _>(bounds(span));
        let live = live.map(move |(entry, it)| (&**entry, (it.version <= time).then_some(it)));
        let mut runs: Vec<Entries<'a>> = vec![Box::new(live)];
        for past in self.since(time) {
            let entries = past.entries.range::<[u8], _>(bounds(span));
            runs.push(Box::new(entries.map(move |(entry, ended)| (&**entry, at(ended, time)))));
        }
        runs
    }

    /// Whether an entry in `span` began or ended after `time`.
    pub fn changed(&self, span: &Span, time: i64) -> bool {
        self.live.range::<[u8], _>(bounds(span)).any(|(_, record)| record.version > time)
            || self.since(time).any(|past| {
                let mut entries = past.entries.range::<[u8], _>(bounds(span));
                entries.any(|(_, ended)| ended.last().is_some_and(|last| last.end > time))
            })
    }

    /// The same history under other entries, which `entries` derives from each of this one's.
    pub fn reindexed(&self, entries: impl Fn(&[u8], &EntityRecord) -> Vec<Vec<u8>>) -> Self {
        let live = self.live.iter().flat_map(|(entry, record)| {
            entries(entry, record).into_iter().map(|new| (new.as_slice().into(), record.clone()))
        });
        let past = self.past.iter().map(|past| {
            let mut segment = Segment::default();
            for (entry, versions) in &past.entries {
                for ended in versions {
                    for new in entries(entry, &ended.record) {
                        segment.add(new.into(), ended.clone());
                    }
                }
            }
            Segment { last_end: past.last_end, ..segment }
        });
        Self { live: live.collect(), past: past.collect() }
    }

    pub fn forget_before(&mut self, time: i64) {
        while self.past.pop_front_if(|segment| segment.last_end <= time).is_some() {}
    }

    pub fn is_empty(&self) -> bool {
        self.live.is_empty() && self.past.is_empty()
    }

    /// The segments with an entry that ended after `time`.
    fn since(&self, time: i64) -> impl Iterator<Item = &Segment> {
        self.past.range(self.past.partition_point(|segment| segment.last_end <= time)..)
    }
}

impl Segment {
    fn add(&mut self, entry: Box<[u8]>, ended: EndedVersion) {
        self.len += 1;
        self.last_end = ended.end;
        self.entries.entry(entry).or_default().push(ended);
    }
}

fn at(versions: &[EndedVersion], time: i64) -> Option<&Arc<EntityRecord>> {
    let ended = versions.get(versions.partition_point(|ended| ended.end <= time))?;
    (ended.record.version <= time).then_some(&ended.record)
}

/// A span that ends before it starts is empty.
fn bounds(span: &Span) -> (Bound<&[u8]>, Bound<&[u8]>) {
    (Included(&span.start), Excluded(std::cmp::max(&span.start, &span.end)))
}
