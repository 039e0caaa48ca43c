//! The random calls, and the log of what each reported.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use typed_datastore::{Datastore, Entity, Error, ErrorKind, Key, Result, Stored, WriteStatus};

use crate::history::{History, Moment, Operation, State, Step};

const KEYS: usize = 4;
/// Each is raised by the transforms of one burst at most.
const TALLIES: usize = 12;
const USUAL_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Entity, Clone)]
struct Cell {
    #[datastore(unindexed)]
    value: i64,
}

fn key(at: usize) -> Key<Cell> {
    Key::from_id(at as i64 + 1).unwrap()
}

fn state(found: &Option<Stored<Cell>>) -> State {
    found.as_ref().map(|cell| cell.value)
}

pub async fn prepare(db: &Datastore) {
    db.put_all((KEYS..KEYS + TALLIES).map(|at| (key(at), Cell { value: 0 }))).await.unwrap();
}

/// What a caller was told of a write.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Told {
    Stored,
    NotStored,
    Nothing,
}

impl Told {
    /// `None` is a cancelled call.
    fn of<T>(result: &Option<Result<T>>) -> Self {
        match result {
            Some(Ok(_)) => Self::Stored,
            Some(Err(error)) if error.kind() != ErrorKind::OutcomeUnknown => Self::NotStored,
            _ => Self::Nothing,
        }
    }

    /// For the entity at this position of a write of many.
    fn of_one(result: &Option<Result<()>>, position: usize) -> Self {
        let Some(Err(error)) = result else { return Self::of(result) };
        match error.outcomes().get(position).map(|outcome| &outcome.status) {
            Some(WriteStatus::Stored) => Self::Stored,
            Some(WriteStatus::Unknown(_)) => Self::Nothing,
            Some(WriteStatus::NotStored(_)) | None => Self::NotStored,
        }
    }
}

/// How the calls ended that had the usual timeout, and were polled throughout.
#[derive(Debug, Default)]
pub struct Score {
    /// With success, or with a refusal that the data explains.
    pub answered: u64,
    /// With an error that says "not stored".
    pub failed: u64,
    pub unknown: u64,
    pub cancelled: u64,
}

impl Score {
    pub fn add(&mut self, other: &Self) {
        self.answered += other.answered;
        self.failed += other.failed;
        self.unknown += other.unknown;
        self.cancelled += other.cancelled;
    }
}

pub struct Log {
    history: History,
    /// What the callers were told who raised each tally.
    tallies: Mutex<Vec<Vec<Told>>>,
    longest_flight: Duration,
}

impl Log {
    pub fn new(longest_flight: Duration) -> Self {
        Self { history: History::default(), tallies: Mutex::default(), longest_flight }
    }
    fn now(&self) -> Moment {
        self.history.now()
    }

    fn record(&self, at: usize, step: Step, start: Moment, told: Told, optional: bool) {
        let end = match told {
            Told::Stored => self.now(),
            Told::NotStored => return,
            Told::Nothing => (start.0 + self.longest_flight, 0),
        };
        let optional = optional || told == Told::Nothing;
        self.history.record(at as i64, Operation { step, start, end, optional });
    }

    /// Reads what is left at the end, and checks everything.
    pub async fn check(&self, db: &Datastore) -> Result<(), String> {
        let start = self.now();
        let left = db.get_all((0..KEYS + TALLIES).map(key)).await.unwrap();
        for (at, found) in left[..KEYS].iter().enumerate() {
            self.record(at, Step::Read(state(found)), start, Told::Stored, false);
        }
        self.history.check()?;
        for (told, found) in self.tallies.lock().iter().zip(&left[KEYS..]) {
            let count = |wanted| told.iter().filter(|told| **told == wanted).count() as i64;
            let possible = count(Told::Stored)..=count(Told::Stored) + count(Told::Nothing);
            if !state(found).is_some_and(|raised| possible.contains(&raised)) {
                return Err(format!("increments, {told:?}, left {:?}", state(found)));
            }
        }
        Ok(())
    }
}

pub struct Worker {
    db: Datastore,
    exactly_once: bool,
    log: Arc<Log>,
    rng: Rng,
    /// That of the call at hand.
    timeout: Duration,
    score: Score,
}

impl Worker {
    pub fn new(db: Datastore, exactly_once: bool, log: Arc<Log>, rng: Rng) -> Self {
        Self { db, exactly_once, log, rng, timeout: USUAL_TIMEOUT, score: Score::default() }
    }

    pub async fn run(mut self, calls: usize) -> Score {
        for _ in 0..calls {
            let longest = if self.rng.u8(..10) == 0 { 3_000 } else { 20 };
            sleep(Duration::from_millis(self.rng.u64(..longest))).await;
            let db = self.next_handle();
            let first = self.rng.usize(..KEYS);
            let pair = [first, (first + self.rng.usize(1..KEYS)) % KEYS];
            match self.rng.u8(..21) {
                0..4 => _ = self.get(&db, first).await,
                4..6 => self.get_all(&db, pair).await,
                6..10 => self.put_or_delete(&db, first).await,
                10..12 => self.put_or_delete_all(&db, pair).await,
                12 => self.insert(&db, first).await,
                13..15 => self.update(&db, first).await,
                15 => self.save(&db, pair).await,
                16 => self.transform_together().await,
                17 => self.write_together(first).await,
                _ => self.transact(&db, pair).await,
            }
        }
        self.score
    }

    /// A handle for the next call, which is now and then in a hurry.
    fn next_handle(&mut self) -> Datastore {
        self.timeout = match self.rng.u8(..6) {
            0 => Duration::from_millis(self.rng.u64(20..5_000)),
            _ => USUAL_TIMEOUT,
        };
        self.db.with_timeout(self.timeout)
    }

    /// Has a few more callers of this client each do `work`, all at once.
    async fn together<T>(&mut self, work: impl AsyncFn(&mut Self, Datastore) -> T) -> Vec<T> {
        let mut callers = Vec::new();
        for _ in 0..self.rng.usize(2..6) {
            let rng = self.rng.fork();
            callers.push(Self::new(self.db.clone(), self.exactly_once, self.log.clone(), rng));
        }
        let mut calls = Vec::new();
        for caller in &mut callers {
            let db = caller.next_handle();
            calls.push(work(caller, db));
        }
        let results = join_all(calls).await;
        callers.iter().for_each(|caller| self.score.add(&caller.score));
        results
    }

    /// Makes a call. Now and then it drops it on its way, or leaves it unpolled for a while.
    async fn call<T>(&mut self, call: impl Future<Output = Result<T>>) -> Option<Result<T>> {
        let mut call = pin!(call);
        let mut due = Instant::now() + self.timeout;
        let mut counts = self.timeout == USUAL_TIMEOUT;
        let moment = Duration::from_millis(self.rng.u64(..60));
        let result = match self.rng.u8(..16) {
            0 | 1 => timeout(moment, call).await.ok(),
            2 => match timeout(moment, &mut call).await {
                Ok(result) => Some(result),
                Err(_) => {
                    let longest = if self.rng.u8(..8) == 0 { 90_000 } else { 4_000 };
                    sleep(Duration::from_millis(self.rng.u64(..longest))).await;
                    (due, counts) = (due.max(Instant::now()), false);
                    Some(call.await)
                }
            },
            _ => Some(call.await),
        };
        assert!(Instant::now() <= due, "a call ended {:?} late", due.elapsed());
        use ErrorKind::*;
        *match result.as_ref().map(|result| result.as_ref().err().map(Error::kind)) {
            None => &mut self.score.cancelled,
            Some(None | Some(AlreadyExists | NotFound | Conflict)) => &mut self.score.answered,
            Some(Some(OutcomeUnknown)) => &mut self.score.unknown,
            Some(Some(
                Timeout | Unavailable | Internal | Contention | Exhausted | PartlyStored,
            )) => &mut self.score.failed,
            Some(Some(kind)) => panic!("no fault explains {kind:?}"),
        } += u64::from(counts);
        result
    }

    /// The start of a call, and a value that no other write has.
    fn start(&self) -> (Moment, i64) {
        let start = self.log.now();
        (start, start.1 as i64)
    }

    fn saw(&self, at: usize, step: Step, start: Moment) {
        self.log.record(at, step, start, Told::Stored, false);
    }

    fn wrote_blindly(&self, at: usize, new: State, start: Moment, told: Told) {
        self.log.record(at, Step::Write(new), start, told, false);
        if !self.exactly_once {
            self.log.record(at, Step::Write(new), start, told, true);
        }
    }

    async fn get(&mut self, db: &Datastore, at: usize) -> Option<Stored<Cell>> {
        let start = self.log.now();
        let found = self.call(db.get(&key(at))).await?.ok()?;
        self.saw(at, Step::Read(state(&found)), start);
        found
    }

    async fn get_all(&mut self, db: &Datastore, pair: [usize; 2]) {
        let start = self.log.now();
        let Some(Ok(found)) = self.call(db.get_all(pair.map(key))).await else { return };
        pair.iter().zip(found).for_each(|(&at, it)| self.saw(at, Step::Read(state(&it)), start));
    }

    async fn put_or_delete(&mut self, db: &Datastore, at: usize) {
        let (start, value) = self.start();
        let (new, told) = match self.rng.u8(..4) {
            0 => (None, Told::of(&self.call(db.delete(&key(at))).await)),
            _ => (Some(value), Told::of(&self.call(db.put(&key(at), &Cell { value })).await)),
        };
        self.wrote_blindly(at, new, start, told);
    }

    async fn put_or_delete_all(&mut self, db: &Datastore, pair: [usize; 2]) {
        let (start, value) = self.start();
        let (new, call) = match self.rng.u8(..4) {
            0 => (None, db.delete_all(pair.map(key))),
            _ => (Some(value), db.put_all(pair.map(|at| (key(at), Cell { value })))),
        };
        let result = self.call(call).await;
        for (position, at) in pair.into_iter().enumerate() {
            self.wrote_blindly(at, new, start, Told::of_one(&result, position));
        }
    }

    async fn insert(&mut self, db: &Datastore, at: usize) {
        let (start, value) = self.start();
        match self.call(db.insert(&key(at), Cell { value })).await {
            Some(Err(error)) if error.kind() == ErrorKind::AlreadyExists => {
                self.saw(at, Step::Exists, start)
            }
            it => self.log.record(at, Step::Swap(None, Some(value)), start, Told::of(&it), false),
        }
    }

    async fn update(&mut self, db: &Datastore, at: usize) {
        let ((start, value), mut seen) = (self.start(), None);
        let edit = |cell: &mut Cell| seen = Some(std::mem::replace(&mut cell.value, value));
        match self.call(db.update(&key(at), edit)).await {
            Some(Err(error)) if error.kind() == ErrorKind::NotFound => {
                self.saw(at, Step::Read(None), start)
            }
            _ if seen.is_none() => {}
            it => self.log.record(at, Step::Swap(seen, Some(value)), start, Told::of(&it), false),
        }
    }

    /// A `save`, alone or in one commit with a `put`.
    async fn save(&mut self, db: &Datastore, [at, other]: [usize; 2]) {
        let Some(mut cell) = self.get(db, at).await else { return };
        let (start, value) = self.start();
        let step = Step::Swap(Some(std::mem::replace(&mut cell.value, value)), Some(value));
        let told = if self.rng.bool() {
            Told::of(&self.call(db.save(&mut cell)).await)
        } else {
            let writes = db.writes();
            writes.save(&cell).and(writes.put(&key(other), &Cell { value })).unwrap();
            let told = Told::of(&self.call(db.commit(writes)).await);
            self.log.record(other, Step::Write(Some(value)), start, told, false);
            told
        };
        self.log.record(at, step, start, told, false);
    }

    /// Updates, puts and deletes that meet on one key.
    async fn write_together(&mut self, at: usize) {
        let write = async move |caller: &mut Self, db| match caller.rng.u8(..3) {
            0 => caller.put_or_delete(&db, at).await,
            _ => caller.update(&db, at).await,
        };
        self.together(write).await;
    }

    async fn transform_together(&mut self) {
        let at = self.log.tallies.lock().len();
        if at == TALLIES {
            return;
        }
        self.log.tallies.lock().push(Vec::new());
        let raise = async move |caller: &mut Self, db: Datastore| {
            let raise = Cell::fields().value().increment(1);
            Told::of(&caller.call(db.transform(&key(KEYS + at), [raise])).await)
        };
        let told = self.together(raise).await;
        self.log.tallies.lock()[at] = told;
    }

    async fn transact(&mut self, db: &Datastore, pair: [usize; 2]) {
        let ((start, value), seen) = (self.start(), Mutex::new(None));
        let pause = Duration::from_millis(self.rng.u64(..20));
        let transaction = db.transaction(async |tx| {
            let found = tx.get_all(pair.map(key)).await?;
            sleep(pause).await;
            *seen.lock() = Some([state(&found[0]), state(&found[1])]);
            tx.put_all(pair.map(|at| (key(at), Cell { value })))
        });
        let told = Told::of(&self.call(transaction).await);
        for (at, seen) in pair.into_iter().zip(seen.into_inner().into_iter().flatten()) {
            self.log.record(at, Step::Swap(seen, Some(value)), start, told, false);
        }
    }
}
