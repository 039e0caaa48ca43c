//! Whole migrations under live traffic. `MIGRATION_SEEDS` sets how many are run.

use crate::support::engine_with_seed;
use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::pin::pin;
use std::time::Duration;

use fastrand::Rng;
use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use tokio::time::{sleep, timeout};
use typed_datastore::{ErrorKind, Result, Stored};

use super::pauses::frozen;
use super::queries::rows;
use super::upgrade::try_to_skip_verification;
use super::*;
use crate::support::history::{History, Moment, Operation, Step};
use crate::support::{Fixture, MINUTE};

#[derive(Clone, Copy)]
struct Plan {
    /// Half of them exist at the start.
    entities: i64,
    /// Decides how many steps a cohort takes.
    peak: u32,

    /// The longest that a server thinks between calls, and that it pauses within one.
    think: Duration,
    pause: Duration,
    /// How long the traffic stays dense during one step of the operator's.
    patience: Duration,
    rolls_back: bool,
    /// Whether copies are backfilled, or moves begin without them, as release 0.1.0 allowed.
    copies: bool,
}

struct World {
    plan: Plan,
    rng: RefCell<Rng>,
    history: History,
    /// The points that acknowledged updates started from.
    replaced: RefCell<BTreeSet<i64>>,
    acknowledged: Cell<usize>,
    is_busy: Cell<bool>,
    may_be_finished: Cell<bool>,
    is_over: Cell<bool>,
}

async fn paused<T>(call: impl Future<Output = T>, polls: u32, pause: Duration) -> T {
    frozen(call, polls, async { sleep(pause).await }).await
}

fn read<C: Case>(found: Option<C::New>) -> Step {
    Step::Read(found.map(|mut it| *C::points(&mut it)))
}

impl World {
    fn new(seed: u64, plan: Plan) -> Self {
        Self {
            plan,
            rng: Rng::with_seed(seed).into(),
            history: History::default(),
            replaced: RefCell::default(),
            acknowledged: 0.into(),
            is_busy: true.into(),
            may_be_finished: false.into(),
            is_over: false.into(),
        }
    }

    fn below(&self, bound: u32) -> u32 {
        self.rng.borrow_mut().u32(..bound)
    }

    fn up_to(&self, most: Duration) -> Duration {
        most.mul_f64(self.rng.borrow_mut().f64())
    }

    async fn think(&self) {
        for _ in 0..100 {
            if self.is_busy.get() {
                break;
            }
            sleep(MINUTE / 100).await;
        }
        sleep(self.up_to(self.plan.think)).await;
    }

    async fn serve<C: Case>(&self, server: &Migration<C>) {
        let mut calls = FuturesUnordered::new();
        while !self.is_over.get() {
            // Some pauses are as long as a phase change, and some as a whole phase.
            let pause = match self.below(8) {
                0 => self.up_to(self.plan.pause),
                1 => self.up_to(self.plan.think * 10),
                _ => Duration::ZERO,
            };
            calls.push(self.call(server, pause));

            let mut thinking = pin!(self.think());
            loop {
                tokio::select! {
                    biased;
                    Some(_) = calls.next() => {}
                    () = &mut thinking => break,
                }
            }
        }
        while calls.next().await.is_some() {}
    }

    async fn call<C: Case>(&self, server: &Migration<C>, pause: Duration) {
        let id = i64::from(self.below(self.plan.entities as u32)) + 1;
        let key = C::key(id);
        let started = self.history.now();
        // No two writes share their points.
        let points = 1000 + started.1 as i64;
        let polls = self.below(4);
        let (step, result): (Step, Result<()>) = match self.below(16) {
            0..2 => {
                let value = C::value(id, points);
                (Step::Write(Some(points)), paused(server.put(&key, &value), polls, pause).await)
            }
            2..4 => {
                let insert = server.insert(&key, C::value(id, points));
                (Step::Swap(None, Some(points)), paused(insert, polls, pause).await)
            }
            4..6 => (Step::Write(None), paused(server.delete(&key), polls, pause).await),
            6..9 => {
                let mut before = 0;
                let update =
                    server.update(&key, |it| before = std::mem::replace(C::points(it), points));
                let result = paused(update, polls, pause).await.map(drop);
                if result.is_ok() {
                    let is_first = self.replaced.borrow_mut().insert(before);
                    assert!(is_first, "two updates started from {before}: one was lost");
                }
                (Step::Swap(Some(before), Some(points)), result)
            }
            9 => {
                let query = server.query(|old| old, |new| new);
                match paused(rows(&query, 25), polls, pause).await {
                    Ok(rows) => self.saw_all(&rows, started),
                    Err(error) if error.kind() == ErrorKind::InvalidQuery => {
                        assert!(!self.plan.copies, "{error}")
                    }
                    Err(error) if error.kind() == ErrorKind::InvalidPageToken => {}
                    Err(error) => assert!(is_passing(&error), "{error:?}"),
                }
                return;
            }
            _ => {
                return match paused(server.get(&key), polls, pause).await {
                    Ok(found) => self.happened(id, read::<C>(found), started),
                    Err(error) => assert!(is_passing(&error), "{error:?}"),
                };
            }
        };
        self.wrote(id, step, started, result).await;
    }

    /// Records what the result of a write says.
    async fn wrote(&self, id: i64, step: Step, started: Moment, result: Result<()>) {
        match result {
            Ok(()) => {
                self.acknowledged.update(|count| count + 1);
                self.happened(id, step, started);
            }
            Err(error) => match error.kind() {
                ErrorKind::NotFound => return self.happened(id, Step::Read(None), started),
                ErrorKind::AlreadyExists => return self.happened(id, Step::Exists, started),
                ErrorKind::OutcomeUnknown => {
                    // No fault holds a commit back for longer.
                    sleep(self.plan.pause).await;
                    self.may_have_happened(id, step, started);
                }
                _ => return assert!(is_passing(&error), "{error:?}"),
            },
        }
        // After the migration, a put or a delete is in no transaction and may be sent again.
        if self.may_be_finished.get() && matches!(step, Step::Write(_)) {
            self.may_have_happened(id, step, started);
        }
    }

    fn happened(&self, id: i64, step: Step, start: Moment) {
        let end = self.history.now();
        self.history.record(id, Operation { step, start, end, optional: false });
    }

    fn may_have_happened(&self, id: i64, step: Step, start: Moment) {
        let end = self.history.now();
        self.history.record(id, Operation { step, start, end, optional: true });
    }

    fn saw_all(&self, rows: &[(i64, i64)], started: Moment) {
        assert!(rows.windows(2).all(|pair| pair[0].0 < pair[1].0), "a row repeats: {rows:?}");
        for id in 1..=self.plan.entities {
            let points = rows.iter().find(|row| row.0 == id).map(|row| row.1);
            self.happened(id, Step::Read(points), started);
        }
    }

    /// Tries a step until it succeeds, and often kills it half-way.
    async fn insist<T, F: IntoFuture<Output = Result<T>>>(&self, step: impl Fn() -> F) -> T {
        for attempt in 0..200 {
            sleep(self.up_to(self.plan.think * 4)).await;
            let life = if attempt < 2 { self.up_to(self.plan.think * 4) } else { 30 * MINUTE };
            match self.watched(timeout(life, step())).await {
                Ok(Ok(done)) => return done,
                Ok(Err(error)) => assert!(is_passing(&error), "{error:?}"),
                Err(_) => {}
            }
        }
        panic!("a step never succeeds");
    }

    /// Thins the traffic out if `step` has to wait for long: for the ramp, or for a lost reply.
    async fn watched<T>(&self, step: impl Future<Output = T>) -> T {
        let mut step = pin!(step);
        let done = match timeout(self.plan.patience, &mut step).await {
            Ok(done) => done,
            Err(_) => {
                self.is_busy.set(false);
                step.await
            }
        };
        self.is_busy.set(true);
        done
    }

    async fn grow<C: Case>(&self, migration: &Migration<C>) {
        self.insist(|| migration.grow_to(100, self.plan.peak)).await
    }

    async fn fill<C: Case>(&self, migration: &Migration<C>) {
        self.insist(|| migration.backfill().batch_size(6)).await;
        let verification = self.insist(|| migration.verify()).await;
        assert!(verification.is_clean(), "{verification:?}");
    }

    async fn operate<C: Case>(&self, db: &Datastore, migration: &Migration<C>) {
        if self.plan.rolls_back {
            self.insist(|| migration.enter(Phase::DualWrites)).await;
            self.grow(migration).await;
            self.fill(migration).await;
            if self.below(2) == 0 {
                self.insist(|| migration.enter(Phase::ParallelReads)).await;
            }
            self.insist(|| migration.roll_back()).await;
            self.insist(|| migration.backfill()).await;
        }
        self.insist(|| migration.enter(Phase::DualWrites)).await;
        self.grow(migration).await;
        if self.plan.copies {
            self.fill(migration).await;
        } else {
            self.insist(|| try_to_skip_verification(db)).await;
        }
        self.insist(|| migration.enter(Phase::ParallelReads)).await;
        if self.below(2) == 0 {
            let group = [self.below(4), self.below(4) + 4];
            self.insist(|| migration.move_users(group, |query, _| query)).await;
        }
        self.grow(migration).await;
        self.fill(migration).await;
        self.may_be_finished.set(true);
        self.insist(|| migration.enter(Phase::NewOnly)).await;
        sleep(self.plan.think * 10).await;
        self.is_over.set(true);
    }
}

fn is_passing(error: &typed_datastore::Error) -> bool {
    use ErrorKind::*;
    matches!(
        error.kind(),
        Timeout | Unavailable | Internal | Exhausted | Contention | OutcomeUnknown
    )
}

/// Runs a migration through the first client, under traffic from the others. It returns how many
/// writes were acknowledged.
async fn simulate<C: Case>(
    seed: u64,
    plan: Plan,
    clients: &[Datastore],
    faults: impl Fn(bool),
) -> usize {
    let world = World::new(seed, plan);
    let (db, existing) = (&clients[0], plan.entities / 2);
    let operator = start::<C>(db, existing).await;
    for id in 1..=existing {
        world.happened(id, Step::Write(Some(id)), world.history.now());
    }
    let servers = join_all(clients[1..].iter().map(open::<C>)).await;

    faults(true);
    let traffic = join_all(servers.iter().map(|server| world.serve(server)));
    tokio::join!(biased; world.operate(db, &operator), traffic);
    faults(false);

    // What is left is read without the handle.
    let ended = world.history.now();
    for id in 1..=plan.entities {
        let found = db.get(&C::key(id)).await.unwrap();
        world.happened(id, read::<C>(found.map(Stored::into_inner)), ended);
        assert!(!exists(db, &old_key(id)).await);
    }
    world.history.check().unwrap_or_else(|fault| panic!("seed {seed}: {fault}"));
    world.acknowledged.get()
}

async fn simulate_with_faults<C: Case>() {
    let seeds = std::env::var("MIGRATION_SEEDS").map_or(4, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        println!("seed {seed}");
        // Replicas choose their copies with the thread's generator.
        fastrand::seed(seed);
        let engine = engine_with_seed(seed);
        engine.set_latency(Duration::from_millis(20)).shuffle_lookups(true).limit_query_batches(10);
        // The operator, a plain server, one that settles lost replies, and one that outwaits pauses.
        let clients = [
            engine.datastore(),
            engine.datastore(),
            engine.datastore().exactly_once(),
            engine.datastore().with_timeout(20 * MINUTE),
        ];
        let plan = Plan {
            entities: 32,
            peak: 1000,

            think: Duration::from_millis(200),
            pause: 8 * MINUTE,
            patience: Duration::from_secs(1),
            rolls_back: seed % 2 == 0,
            copies: seed % 4 < 2,
        };
        let faults = |on| _ = if on { engine.inject_randomly(0.02) } else { engine.clear_faults() };
        let acknowledged = simulate::<C>(seed, plan, &clients, faults).await;
        println!("{acknowledged} writes");
        assert!(acknowledged > 50, "{acknowledged}");
    }
}

#[tokio::test(start_paused = true)]
async fn no_write_is_lost_and_no_read_is_stale_across_two_kinds() {
    simulate_with_faults::<NewKind>().await;
}

#[tokio::test(start_paused = true)]
async fn no_write_is_lost_and_no_read_is_stale_within_one_kind() {
    simulate_with_faults::<SameKind>().await;
}

/// In real time and with no injected faults, so that it runs on an emulator too.
#[tokio::test]
async fn a_small_one_passes_on_any_backend() {
    let fixture = Fixture::new().await;
    let clients = join_all([(); 4].map(|()| fixture.client(|builder| builder))).await;
    let (think, pause) = (Duration::from_millis(50), Duration::from_millis(500));
    let plan = Plan {
        entities: 24,
        peak: QUIET,

        think,
        pause,
        patience: MINUTE,
        rolls_back: true,
        copies: true,
    };
    assert!(simulate::<NewKind>(1, plan, &clients, |_| {}).await > 10);
}
