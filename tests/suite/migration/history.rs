//! Who read and wrote what and when, and whether a single copy of each entity could explain it.

use std::collections::{BTreeMap, BTreeSet};

/// An entity's points, which no two writes share, or its absence.
pub type Content = Option<i64>;

#[derive(Debug)]
struct Write {
    content: Content,
    started: u64,
    /// When it could no longer land.
    ended: u64,
    outcome: Outcome,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Outcome {
    Stored,
    NotStored,
    Unknown,
}

#[derive(Debug)]
struct Read {
    content: Content,
    started: u64,
    ended: u64,
}

#[derive(Default)]
pub struct History {
    now: u64,
    entities: BTreeMap<i64, (Vec<Write>, Vec<Read>)>,
    replaced: BTreeSet<i64>,
}

impl History {
    pub fn tick(&mut self) -> u64 {
        self.now += 1;
        self.now
    }

    pub fn wrote(&mut self, id: i64, content: Content, started: u64, outcome: Outcome) {
        let write = Write { content, started, ended: self.tick(), outcome };
        self.entities.entry(id).or_default().0.push(write);
    }

    pub fn read(&mut self, id: i64, content: Content, started: u64) {
        let read = Read { content, started, ended: self.tick() };
        self.entities.entry(id).or_default().1.push(read);
    }

    /// Notes the points that an acknowledged update started from.
    pub fn replaced(&mut self, points: i64) {
        assert!(self.replaced.insert(points), "two updates started from {points}: one was lost");
    }

    /// Each read must give a write that had begun, and that no acknowledged one had replaced.
    pub fn check(&self) {
        for (id, (writes, reads)) in &self.entities {
            for read in reads {
                let done = |it: &&Write| it.outcome == Outcome::Stored && it.ended < read.started;
                let latest = writes.iter().filter(done).max_by_key(|it| it.started).unwrap();
                let explains = |it: &Write| {
                    it.content == read.content
                        && it.outcome != Outcome::NotStored
                        && it.started < read.ended
                        && it.ended > latest.started
                };
                assert!(writes.iter().any(explains), "entity {id}: {read:?} after {latest:?}");
            }
        }
    }

    pub fn acknowledged(&self) -> usize {
        let writes = self.entities.values().flat_map(|(writes, _)| writes);
        writes.filter(|write| write.outcome == Outcome::Stored).count() - self.entities.len()
    }
}
