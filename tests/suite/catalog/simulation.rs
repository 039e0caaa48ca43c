//! Clients on neighbouring versions of a model, through deploys, rollbacks, pauses, faults and killed
//! jobs. Every read and query is compared with a map.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use futures::future::BoxFuture;
use tokio::task::JoinHandle;
use tokio::time::sleep;
use typed_datastore::memory::Engine;
use typed_datastore::{Datastore, Entity, ErrorKind, Filter, Property, Query, Result};

use super::{id_of, key};
use crate::support::engine_with_seed;

const STEPS: usize = 90;
const KEYS: i64 = 6;
const DEFAULT_LEVEL: i64 = 2;

/// What an entity holds, whatever model wrote it.
#[derive(Debug, Clone, Copy, PartialEq)]
struct Row {
    at: i64,
    nick: Option<i64>,
    level: i64,
    price: i64,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Column {
    At,
    Nick,
    Level,
    Price,
}

impl Row {
    fn get(self, column: Column) -> Option<i64> {
        match column {
            Column::At => Some(self.at),
            Column::Nick => self.nick,
            Column::Level => Some(self.level),
            Column::Price => Some(self.price),
        }
    }

    fn with(mut self, column: Column, value: i64) -> Self {
        match column {
            Column::At => self.at = value,
            Column::Nick => self.nick = (value > 0).then_some(value),
            Column::Level => self.level = value,
            Column::Price => self.price = value,
        }
        self
    }
}

#[derive(Property)]
struct NoLevel {}

#[derive(Property)]
struct Level {
    #[datastore(index, default = default_level)]
    level: i64,
}

fn default_level() -> i64 {
    DEFAULT_LEVEL
}

trait Extra: Sized {
    fn of(level: i64) -> Self;
    fn level(&self) -> i64;
}

impl Extra for NoLevel {
    fn of(_: i64) -> Self {
        Self {}
    }

    fn level(&self) -> i64 {
        DEFAULT_LEVEL
    }
}

impl Extra for Level {
    fn of(level: i64) -> Self {
        Self { level }
    }

    fn level(&self) -> i64 {
        self.level
    }
}

#[derive(Debug, Clone, Copy)]
enum Operation {
    Put(i64, Row),
    Update(i64, Column, i64),
    UpdateInTransaction(i64, Column, i64),
    Get(i64),
    /// The rows in which the column is at least this.
    Query(Column, i64),
    Reindex,
    Drop(&'static str),
}

/// The rows that an operation has read.
type Rows = Vec<(i64, Row)>;
type Version = fn(Datastore, Operation) -> BoxFuture<'static, Result<Rows>>;

trait Item: Entity + typed_datastore::Root + typed_datastore::Writable<Entity = Self> {
    fn of(row: Row) -> Self;
    fn row(&self) -> Row;
    fn at_least(column: Column, value: i64) -> Filter<Self>;
}

macro_rules! version {
    ($model:ident, [$($at:tt)+], $nick:ident [$($alias:tt)*], $extra:ident, $price:ident, |$f:ident, $value:ident| $level:expr) => {
        #[derive(Entity)]
        #[datastore(kind = "Item")]
        struct $model {
            #[datastore($($at)+)]
            at: i64,
            #[datastore(index, $($alias)*)]
            $nick: Option<i64>,
            #[datastore(index)]
            extra: $extra,
            #[datastore(index)]
            price: $price,
        }

        #[allow(clippy::unnecessary_cast)]
        impl Item for $model {
            fn of(row: Row) -> Self {
                Self { at: row.at, $nick: row.nick, extra: Extra::of(row.level), price: row.price as $price }
            }

            fn row(&self) -> Row {
                Row { at: self.at, nick: self.$nick, level: self.extra.level(), price: self.price as i64 }
            }

            fn at_least(column: Column, $value: i64) -> Filter<Self> {
                let $f = Self::fields();
                match column {
                    Column::At => $f.at().ge($value),
                    Column::Nick => $f.$nick().ge($value),
                    Column::Level => $level,
                    Column::Price => $f.price().ge($value as $price),
                }
            }
        }
    };
}

version!(First, [index], nick [], NoLevel, i64, |f, value| unreachable!());
version!(Sharded, [index(sharded = 2)], nick [], NoLevel, i64, |f, value| unreachable!());
version!(
    Aliased,
    [index(sharded = 2)],
    handle[alias = "nick"],
    NoLevel,
    i64,
    |f, value| unreachable!()
);
version!(Levelled, [index(sharded = 2)], handle [], Level, i64, |f, value| f.extra().level().ge(value));
version!(Priced, [index], handle [], Level, f64, |f, value| f.extra().level().ge(value));

const VERSIONS: [Version; 5] = [
    perform::<First>,
    perform::<Sharded>,
    perform::<Aliased>,
    perform::<Levelled>,
    perform::<Priced>,
];
const ALIASED: usize = 2;
const LEVELLED: usize = 3;

fn perform<T: Item>(db: Datastore, operation: Operation) -> BoxFuture<'static, Result<Rows>> {
    Box::pin(async move {
        match operation {
            Operation::Put(id, row) => db.put(&key(id), &T::of(row)).await.map(drop)?,
            Operation::Update(id, column, value) => db
                .update(&key(id), |it: &mut T| *it = T::of(it.row().with(column, value)))
                .await
                .map(drop)?,
            Operation::UpdateInTransaction(id, column, value) => {
                let edit = move |it: &mut T| *it = T::of(it.row().with(column, value));
                db.transaction(async move |tx| tx.update(&key(id), edit).await.map(drop)).await?
            }
            Operation::Get(id) => {
                return Ok(Vec::from_iter(db.get(&key::<T>(id)).await?.map(|it| (id, it.row()))));
            }
            Operation::Query(column, value) => {
                return all(db.query::<T>().filter(T::at_least(column, value))).await;
            }
            Operation::Reindex => db.reindex::<T>("deploy").batch_size(2).await.map(drop)?,
            Operation::Drop(property) => {
                db.drop_index::<T>(property).batch_size(2).await.map(drop)?
            }
        }
        Ok(Vec::new())
    })
}

async fn all<T: Item>(query: Query<T>) -> Result<Rows> {
    let mut rows = Vec::from_iter(
        query.page(100, None).await?.items.iter().map(|it| (id_of(it.key()), it.row())),
    );
    rows.sort_by_key(|(id, _)| *id);
    Ok(rows)
}

/// A fault that is planted, to show that the comparison would find one.
#[derive(Clone, Copy, PartialEq)]
enum Planted {
    Nothing,
    JobsDoNotWait,
    AliasGoesBeforeTheReindex,
}

struct World {
    rng: Rng,
    engine: Engine,
    planted: Planted,
    rows: BTreeMap<i64, Row>,
    /// Each with the version that it runs.
    servers: Vec<(Datastore, usize)>,
    /// No server may go back to a version before this.
    oldest: usize,
    is_renamed: bool,
    job: Option<RunningJob>,
}

struct RunningJob {
    version: usize,
    operation: Operation,
    task: JoinHandle<Result<Rows>>,
}

impl World {
    fn client(&self) -> Datastore {
        Datastore::builder("test").wait_for_leases().in_memory(&self.engine).unwrap().exactly_once()
    }

    fn start_job(&mut self, version: usize, operation: Operation) {
        let db = match self.planted {
            Planted::JobsDoNotWait => Datastore::builder("test").in_memory(&self.engine).unwrap(),
            _ => self.client(),
        };
        self.job = Some(RunningJob {
            version,
            operation,
            task: tokio::spawn(VERSIONS[version](db, operation)),
        });
    }

    /// Starts, kills or collects the job. One that did not succeed is run again.
    async fn operate(&mut self) {
        let Some(RunningJob { version, operation, task }) = self.job.take() else {
            let version = self.servers[self.rng.usize(..self.servers.len())].1;
            let all_have = self.servers.iter().map(|(_, version)| *version).min().unwrap();
            let drops_nick = self.is_renamed && all_have >= ALIASED && self.rng.u8(..3) == 0;
            self.oldest = if drops_nick { ALIASED } else { self.oldest };
            let operation = if drops_nick { Operation::Drop("nick") } else { Operation::Reindex };
            return self.start_job(version, operation);
        };
        if !task.is_finished() && self.rng.u8(..5) > 0 {
            self.job = Some(RunningJob { version, operation, task });
            return;
        }
        task.abort();
        match task.await {
            Ok(Ok(_)) => self.is_renamed |= version == ALIASED,
            _ => self.start_job(version, operation),
        }
    }

    /// Restarts a server one version on or back, so that all stay within one of each other.
    fn deploy(&mut self) {
        let at = self.rng.usize(..self.servers.len());
        let now = self.servers[at].1;
        let version = if self.rng.u8(..6) == 0 { now.saturating_sub(1) } else { now + 1 };
        let may_lose_alias = self.is_renamed || self.planted == Planted::AliasGoesBeforeTheReindex;
        let newest = if may_lose_alias { VERSIONS.len() - 1 } else { ALIASED };
        if (self.oldest..=newest).contains(&version)
            && self.servers.iter().all(|(_, it)| it.abs_diff(version) <= 1)
        {
            self.servers[at] = (self.client(), version);
        }
    }

    async fn serve(&mut self) -> Result<(), String> {
        let (db, version) = self.servers[self.rng.usize(..self.servers.len())].clone();
        let rng = &mut self.rng;
        let columns = [Column::At, Column::Nick, Column::Price, Column::Level];
        let column = columns[rng.usize(..if version >= LEVELLED { 4 } else { 3 })];
        let (id, value) = (rng.i64(0..KEYS), rng.i64(0..4));
        let seen =
            |row: Row| if version >= LEVELLED { row } else { Row { level: DEFAULT_LEVEL, ..row } };
        let row = seen(Row {
            at: rng.i64(0..4),
            nick: Some(rng.i64(1..4)),
            level: value,
            price: rng.i64(0..4),
        });
        let edited = self.rows.get(&id).map(|row| row.with(column, value));
        let (operation, written) = match (rng.u8(..8), edited) {
            (0, Some(edited)) => (Operation::Update(id, column, value), Some(edited)),
            (1, Some(edited)) => (Operation::UpdateInTransaction(id, column, value), Some(edited)),
            (0..=2, _) => (Operation::Put(id, row), Some(row)),
            (3, _) => (Operation::Get(id), None),
            _ => (Operation::Query(column, value), None),
        };
        let is_read = |(key, row): &(&i64, &Row)| match operation {
            Operation::Get(id) => **key == id,
            Operation::Query(column, value) => row.get(column) >= Some(value),
            _ => false,
        };
        let expected: Rows =
            self.rows.iter().filter(is_read).map(|(id, row)| (*id, seen(*row))).collect();
        // Only a new index and a new type may have to wait.
        let may_be_unready =
            matches!(operation, Operation::Query(Column::Level | Column::Price, _));
        let mut outcome = VERSIONS[version](db.clone(), operation).await;
        // Every write here is safe to repeat, once the attempt in doubt can no longer land.
        if outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutcomeUnknown) {
            while outcome
                .as_ref()
                .is_err_and(|it| it.is_transient() || it.kind() == ErrorKind::OutcomeUnknown)
            {
                sleep(Duration::from_secs(330)).await;
                outcome = VERSIONS[version](db.clone(), operation).await;
            }
        }
        match outcome {
            Ok(rows) if rows == expected => self.rows.extend(written.map(|row| (id, row))),
            Err(error) if error.kind() == ErrorKind::IndexNotReady && may_be_unready => {}
            Err(error) if error.is_transient() => {}
            outcome => {
                return Err(format!(
                    "version {version}: {operation:?} gave {outcome:?}, not {expected:?}"
                ));
            }
        }
        Ok(())
    }
}

fn simulate(seed: u64, planted: Planted) -> Result<usize, String> {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.unwrap().block_on(async {
        let engine = engine_with_seed(seed);
        let mut world = World {
            rng: Rng::with_seed(seed),
            engine: engine.clone(),
            planted,
            rows: BTreeMap::new(),
            servers: Vec::new(),
            oldest: 0,
            is_renamed: false,
            job: None,
        };
        world.servers = vec![(world.client(), 0), (world.client(), 0)];
        let first = Row { at: 0, nick: Some(1), level: DEFAULT_LEVEL, price: 0 };
        perform::<First>(world.client(), Operation::Put(0, first)).await.unwrap();
        world.rows.insert(0, first);
        engine
            .include_catalog_traffic(true)
            .set_latency(Duration::from_millis(20))
            .inject_randomly(0.01);
        for step in 0..STEPS {
            match world.rng.u8(..10) {
                0..=2 => world.deploy(),
                3..=6 => world.operate().await,
                7 => sleep(Duration::from_secs(world.rng.u64(..100))).await,
                _ => sleep(Duration::from_secs(world.rng.u64(..900))).await,
            }
            for _ in 0..2 {
                world
                    .serve()
                    .await
                    .map_err(|fault| format!("seed {seed}, step {step}, {fault}"))?;
            }
        }
        Ok(world.servers.iter().map(|(_, version)| *version).max().unwrap())
    })
}

#[test]
fn no_row_is_missed_and_no_value_lost() {
    let seeds = std::env::var("CATALOG_SEEDS").map_or(200, |seeds| seeds.parse().unwrap());
    let newest: Vec<_> = (0..seeds).map(|seed| simulate(seed, Planted::Nothing).unwrap()).collect();
    assert!(newest.contains(&(VERSIONS.len() - 1)), "no run reached the last version");
}

#[test]
fn planted_faults_are_found() {
    for planted in [Planted::JobsDoNotWait, Planted::AliasGoesBeforeTheReindex] {
        assert!((0..200).any(|seed| simulate(seed, planted).is_err()));
    }
}
