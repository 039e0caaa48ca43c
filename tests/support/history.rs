//! Records what was seen of each key, and decides whether it could have happened one step at a time.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use tokio::time::Instant;

/// What a key holds. Each write has a value of its own.
pub type State = Option<i64>;

/// A time, and a count that orders the events at that time.
pub type Moment = (Instant, u64);

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Step {
    Read(State),
    /// An insert was refused.
    Exists,
    Write(State),
    /// A write that depends on what was there.
    Swap(State, State),
}

#[derive(Debug, Clone, Copy)]
pub struct Operation {
    pub step: Step,
    pub start: Moment,
    pub end: Moment,
    /// Whether it may never have happened.
    pub optional: bool,
}

/// The operations on some numbered keys, which all start out empty.
#[derive(Default)]
pub struct History {
    events: AtomicU64,
    operations: Mutex<BTreeMap<i64, Vec<Operation>>>,
}

impl History {
    /// A moment after all that were given before.
    pub fn now(&self) -> Moment {
        (Instant::now(), self.events.fetch_add(1, Relaxed))
    }

    pub fn record(&self, key: i64, operation: Operation) {
        self.operations.lock().entry(key).or_default().push(operation);
    }

    /// Fails at the first key whose operations no order explains.
    pub fn check(&self) -> Result<(), String> {
        for (key, operations) in self.operations.lock().iter() {
            if !is_linearizable(without_unseen(operations)) {
                return Err(format!("the history of key {key} is not linearizable"));
            }
        }
        Ok(())
    }
}

impl Step {
    fn apply(self, state: State) -> Option<State> {
        match self {
            Self::Read(seen) => (seen == state).then_some(state),
            Self::Exists => state.map(Some),
            Self::Write(new) => Some(new),
            Self::Swap(seen, new) => (seen == state).then_some(new),
        }
    }
}

/// Whether each operation can be given one moment between its start and its end.
fn is_linearizable(mut operations: Vec<Operation>) -> bool {
    operations.sort_by_key(|operation| operation.end);
    let overlapping = |at: usize| {
        (at..operations.len()).filter(|&it| operations[it].start < operations[at].end).collect()
    };
    let overlapping = (0..operations.len()).map(overlapping).collect();
    let mut search = Search { operations: &operations, overlapping, tried: HashMap::new() };
    search.extends(0, Vec::new(), None)
}

/// A search in depth. The operations are in the order of their ends.
struct Search<'a> {
    operations: &'a [Operation],
    /// For each, itself and the later ones that start before it ends.
    overlapping: Vec<Vec<usize>>,
    /// For each position reached, the sets of optional operations that were spent on the way.
    tried: HashMap<(usize, Vec<usize>, State), Vec<Vec<usize>>>,
}

impl Search<'_> {
    /// Whether an order can be finished, in which all before `next`, and those in `early`, are placed.
    fn extends(&mut self, mut next: usize, mut early: Vec<usize>, state: State) -> bool {
        while early.first() == Some(&next) {
            early.remove(0);
            next += 1;
        }
        let Some(due) = self.operations.get(next) else { return true };
        // What failed with fewer optional operations spent fails with more.
        let (spent, certain): (Vec<_>, _) =
            early.iter().partition(|&&at| self.operations[at].optional);
        let tried = self.tried.entry((next, certain, state)).or_default();
        if tried.iter().any(|fewer: &Vec<usize>| fewer.iter().all(|at| spent.contains(at))) {
            return false;
        }
        tried.push(spent);
        if due.optional && self.extends(next + 1, early.clone(), state) {
            return true;
        }
        let unplaced = || self.overlapping[next].iter().filter(|at| !early.contains(at));
        // An optional write can wait until it is due, or until a step needs what it leaves.
        let is_needed = |new| {
            let mut steps = unplaced().map(|&at| self.operations[at].step);
            steps.any(|step| step.apply(state).is_none() && step.apply(new).is_some())
        };
        let mut moves = Vec::new();
        for &at in unplaced() {
            let Operation { step, optional, .. } = self.operations[at];
            match (step, step.apply(state)) {
                // A read that fits now loses nothing by being placed now.
                (Step::Read(_) | Step::Exists, Some(_)) => {
                    moves = vec![(false, at, state)];
                    break;
                }
                (_, Some(new)) if !optional || at == next || is_needed(new) => {
                    moves.push((optional, at, new))
                }
                _ => {}
            }
        }
        moves.sort_unstable();
        moves.into_iter().any(|(_, at, state)| {
            let mut early = early.clone();
            early.insert(early.partition_point(|&it| it < at), at);
            self.extends(next, early, state)
        })
    }
}

/// Leaves out the optional writes that nothing can have depended on, which only slow the search.
fn without_unseen(operations: &[Operation]) -> Vec<Operation> {
    let seen = |operation: &Operation| match operation.step {
        Step::Read(seen) | Step::Swap(seen, _) => seen,
        _ => None,
    };
    let seen: HashSet<_> = operations.iter().filter_map(seen).collect();
    // An unseen value can explain a refused insert, unless a certain write came in between.
    let may_refuse_insert = |write: &Operation| {
        let inserts = operations.iter().filter(|it| it.step == Step::Exists);
        inserts.filter(|insert| write.start < insert.end).any(|insert| {
            !operations.iter().any(|it| {
                let is_certain = !it.optional && it.step != Step::Exists;
                is_certain && write.end < it.start && it.end < insert.start
            })
        })
    };
    let matters = |operation: &&Operation| match operation.step {
        Step::Write(Some(value)) | Step::Swap(_, Some(value)) if operation.optional => {
            seen.contains(&value) || may_refuse_insert(operation)
        }
        _ => true,
    };
    operations.iter().filter(matters).copied().collect()
}

#[test]
fn the_checker_tells_possible_histories_from_impossible_ones() {
    use Step::*;
    let now = Instant::now();
    let check = |steps: &[(Step, u64, u64, bool)]| {
        let operation = |&(step, start, end, optional): &_| Operation {
            step,
            start: (now, start),
            end: (now, end),
            optional,
        };
        is_linearizable(without_unseen(&Vec::from_iter(steps.iter().map(operation))))
    };
    let (a, b) = (Some(1), Some(2));
    assert!(check(&[(Write(a), 0, 5, false), (Write(b), 1, 2, false), (Read(a), 6, 7, false)]));
    assert!(!check(&[(Write(a), 0, 1, false), (Write(b), 2, 3, false), (Read(a), 6, 7, false)]));
    assert!(check(&[(Write(a), 0, 9, true), (Write(b), 2, 3, false), (Read(a), 6, 7, false)]));
    assert!(check(&[(Write(a), 0, 1, true), (Read(None), 2, 3, false)]));
    assert!(check(&[(Write(a), 0, 1, true), (Exists, 2, 3, false)]));
    assert!(!check(&[(Read(a), 0, 1, false)]));
    assert!(!check(&[(Swap(None, a), 0, 3, false), (Swap(None, b), 1, 2, false)]));
    let twice = [(Read(a), 1, 2, false), (Write(b), 3, 4, false), (Read(a), 5, 6, false)];
    assert!(!check(&[&[(Write(a), 0, 9, false)], &twice[..]].concat()));
}
