//! Deletes expired entities. `docs/layouts.md` has the stored layout.
//!
//! What is stored only says which parts of the index to keep off for now. Without it a sweep reads
//! each shard from the beginning of time, so tasks need not agree on anything.

use std::time::{Duration, SystemTime};

use futures::future::try_join_all;
use tokio::sync::{Mutex, Semaphore};
use tokio::time::Instant;

use super::checkpoint::{VersionedState, hashed_key};
use super::context::JobContext;
use super::delete::VersionedKey;
use super::summary::RowOutcome;
use super::{Job, Scan, Summary};
use crate::Entity;
use crate::client::{Datastore, Query};
use crate::error::{Error, ErrorKind, Result};
use crate::model::companion::{self, CompanionKind, END, SHARD_DIGITS, shard_of, shard_prefix};
use crate::model::save::draft::expiry_of;
use crate::model::{Key, Kind, Record, Value};
use crate::query::Row;
use crate::query::plan::Select;
use crate::query::row::RawRow;
use crate::wire::raw::{self, Data};
use crate::wire::time::Micros;

/// A range is not read again for this long after it was swept, while the service clears away what
/// was deleted there.
const REST: Duration = Duration::from_secs(60 * 60);
/// How often a shard with many entries stores its position.
const STORE_EVERY: Duration = Duration::from_secs(10);

/// How far one task has swept one namespace. A position is a companion without its prefix.
#[derive(Entity, Clone, Default)]
#[datastore(kind = "TypedDatastoreSweeper")]
struct SweepState {
    kind: String,
    namespace: String,
    /// The position of each shard.
    swept: Vec<String>,
    /// When all that was swept has rested.
    rested: Option<SystemTime>,
    /// Where the next recheck ends. A recheck reads a swept range again, for entries that were
    /// written behind the sweep.
    recheck_until: String,
    recheck_due: Option<SystemTime>,
}

impl SweepState {
    fn position(&self, shard: usize) -> String {
        self.swept.get(shard).cloned().unwrap_or_default()
    }

    fn advance(&mut self, shard: usize, position: &str) {
        self.swept.resize(self.swept.len().max(shard + 1), String::new());
        position.clone_into(&mut self.swept[shard]);
    }
}

impl Datastore {
    /// A job that deletes the entities of a kind whose `expires` time has passed, by the service's
    /// clock. Run it as often as they should be gone.
    ///
    /// Each is deleted at the version that was seen to have expired, so one whose life is extended
    /// meanwhile stays. It always resumes, and two sweepers at once do no harm.
    ///
    /// It fails with [`Misuse`](ErrorKind::Misuse) if the model has no `expires` field or leaves it
    /// to a TTL policy, and [as any job can](Job#errors).
    ///
    /// ```
    /// # use std::time::{Duration, SystemTime};
    /// # use typed_datastore::{Datastore, Entity};
    /// #[derive(Entity)]
    /// struct Session {
    ///     #[datastore(expires)]
    ///     until: SystemTime,
    /// }
    ///
    /// # #[tokio::main] async fn main() -> typed_datastore::Result<()> {
    /// # let db = Datastore::in_memory();
    /// let hour = Duration::from_secs(3600);
    /// let session = db.create(Session { until: db.clock().now() + hour }).await?;
    /// db.clock().advance(hour);
    /// assert!(db.get(session.key()).await?.is_none());
    /// assert_eq!(db.sweep::<Session>().await?.changed, 1);
    /// # Ok(()) }
    /// ```
    pub fn sweep<T: Entity>(&self) -> Job<Scan<'static>> {
        Job::new(&self.exactly_once(), |context| async move {
            let context = context.writable()?;
            let property = index_of::<T>()?;
            let now = context.with_retries(|| context.db.service_time()).await?;
            let sweeper = Sweeper {
                context,
                property,
                now,
                until: position_after(now)?,
                started: Instant::now(),
                batches: Semaphore::new(context.parallel.min(Semaphore::MAX_PERMITS)),
            };
            context.run_parts(|db| sweeper.find::<T>(db), |it| sweeper.sweep::<T>(it)).await
        })
    }
}

/// The name of the model's expiry companion.
fn index_of<T: Entity>() -> Result<String> {
    let index = T::SCHEMA.companions.iter().find(|it| matches!(it.kind, CompanionKind::Expiry(_)));
    index.map(|index| index.name()).ok_or_else(|| {
        let reason = match T::SCHEMA.expires {
            Some(_) => "its model leaves that to the service's TTL policy",
            None => "its model has no `expires` field",
        };
        Error::misuse(format!("{:?} cannot be swept: {reason}", T::KIND))
    })
}

/// One run of the sweeper.
struct Sweeper<'a> {
    context: &'a JobContext,
    property: String,
    /// The service's time when the run started.
    now: SystemTime,
    /// The position of that time.
    until: String,
    started: Instant,
    /// Bounds the batches in hand, over all namespaces.
    batches: Semaphore,
}

/// This task's part of one namespace.
struct Shards {
    db: Datastore,
    mine: Vec<usize>,
    checkpoint: Mutex<VersionedState<SweepState>>,
}

impl Sweeper<'_> {
    /// This task's share of the shards that are in use in one namespace, if it has any.
    async fn find<T: Entity>(&self, db: Datastore) -> Result<Vec<Shards>> {
        let context = self.context;
        let namespace = db.namespace_name();
        // Every prefix is hexadecimal.
        let highest = self.entries::<T>(&db, "0", "g")?.order(Record::field(&self.property).desc());
        let highest = context.with_retries(|| highest.first()).await?;
        let mine = context.share.of(namespace, highest.map_or(0, |it| usize::from(it.shard) + 1));
        if mine.is_empty() {
            context.admit(1).await;
            return Ok(Vec::new());
        }
        let task = format!("{}/{}", context.share.index(), context.share.count());
        let key: Key<SweepState> = hashed_key([T::KIND, &self.property, namespace, &task]);
        let found = context.with_retries(|| context.db.get(&key)).await?;
        let initial = SweepState {
            kind: T::KIND.to_owned(),
            namespace: namespace.to_owned(),
            ..SweepState::default()
        };
        let mut checkpoint = VersionedState::new(key, found, initial.clone());
        if checkpoint.state.rested.is_none_or(|rested| rested <= self.now) {
            checkpoint.state = initial;
        }
        Ok(vec![Shards { db, mine, checkpoint: Mutex::new(checkpoint) }])
    }

    async fn sweep<T: Entity>(&self, shards: Shards) -> Result<Summary> {
        let start = shards.checkpoint.lock().await.state.clone();
        let mut all = Summary { ranges: shards.mine.len() as u64, ..Summary::default() };
        let sweep = |&shard: &usize| self.sweep_shard::<T>(&shards, shard, start.position(shard));
        try_join_all(shards.mine.iter().map(sweep)).await?.into_iter().for_each(|it| all.add(it));
        // An idle namespace needs neither a write nor a recheck, since it is read whole once it
        // has rested.
        if all.rows > 0 {
            // A paused writer, or one whose clock is slow, can put an entry any distance behind.
            let is_due = start.recheck_due.is_some_and(|due| due <= self.now);
            if is_due {
                let recheck = |&shard: &usize| self.recheck::<T>(&shards.db, shard, &start);
                let rechecked = try_join_all(shards.mine.iter().map(recheck)).await?;
                rechecked.into_iter().for_each(|it| all.add(it));
            }
            self.store(&shards, |state| {
                shards.mine.iter().for_each(|&shard| state.advance(shard, &self.until));
                state.recheck_due = state.recheck_due.filter(|_| !is_due);
            })
            .await?;
        }
        // For the two reads that found the shards.
        self.context.admit(2).await;
        Ok(all)
    }

    async fn sweep_shard<T: Entity>(
        &self,
        shards: &Shards,
        shard: usize,
        mut after: String,
    ) -> Result<Summary> {
        let mut run = ShardRun::new(&shards.db, shard);
        let mut stored: Option<Instant> = None;
        while after < self.until
            && let Some(position) = self.step::<T>(&mut run, &after, &self.until).await?
        {
            after = position;
            if stored.is_none_or(|then| then.elapsed() >= STORE_EVERY) {
                self.store(shards, |state| state.advance(shard, &after)).await?;
                stored = Some(Instant::now());
            }
        }
        Ok(run.summary)
    }

    async fn recheck<T: Entity>(
        &self,
        db: &Datastore,
        shard: usize,
        state: &SweepState,
    ) -> Result<Summary> {
        let mut run = ShardRun::new(db, shard);
        let mut after = String::new();
        while let Some(position) = self.step::<T>(&mut run, &after, &state.recheck_until).await? {
            after = position;
        }
        Ok(run.summary)
    }

    /// Stores a change of the state after entries were swept, which starts their rest.
    async fn store(&self, shards: &Shards, change: impl FnOnce(&mut SweepState)) -> Result<()> {
        let mut checkpoint = shards.checkpoint.lock().await;
        let state = &mut checkpoint.state;
        change(state);
        state.rested = self.now.checked_add(self.started.elapsed() + REST);
        if state.recheck_due.is_none() {
            state.recheck_due = state.rested;
            state.recheck_until.clone_from(&self.until);
        }
        checkpoint.store(self.context).await?;
        self.context.admit(1).await;
        Ok(())
    }

    /// Sweeps one batch of the entries between two positions. It returns where the batch ended, or
    /// `None` if no entry is left.
    async fn step<T: Entity>(
        &self,
        run: &mut ShardRun,
        after: &str,
        until: &str,
    ) -> Result<Option<String>> {
        let context = self.context;
        let _in_hand = self.batches.acquire().await;
        let ShardRun { db, prefix, .. } = &*run;
        let entries =
            self.entries::<T>(db, &[prefix, after].concat(), &[prefix, until].concat())?;
        let in_order = entries.clone().order(Record::field(&self.property).asc());
        let page =
            context.with_retries(|| in_order.bounded_page(context.next_batch_size(), None)).await?;
        let rows = page.items.len();
        let has_more = page.next.is_some();
        if !run.is_counted {
            let counted = if has_more { entries.estimate().await } else { None };
            context.tracker.expect(counted.or(Some(rows as u64)), 1);
        }
        let end = page.items.last().filter(|_| has_more).map(|entry| entry.position.clone());
        // A query that finds nothing is billed as one read.
        context.admit(rows.max(1)).await;
        let now = Micros::of(self.now);
        // The field decides, and not the index, which other code may have left out of date.
        let outcomes = page.items.into_iter().map(|entry| async move {
            if entry.expires.is_some_and(|time| time <= now) {
                entry.key.delete(context, db).await
            } else {
                Ok(RowOutcome::Spared)
            }
        });
        let summary = Summary::gather(db, outcomes).await?;
        run.summary.add(summary);
        run.is_counted = has_more;
        context.tracker.advance(rows);
        Ok(end)
    }

    /// The entities whose companions lie strictly between these two.
    fn entries<T: Entity>(
        &self,
        db: &Datastore,
        after: &str,
        until: &str,
    ) -> Result<Query<Record, ExpiryEntry<T>>> {
        let index = Record::field(&self.property);
        let between = index.gt(Value::from(after)).and(index.lt(Value::from(until)));
        Ok(db.records(&Kind::legacy(T::KIND)?).filter(between).returning())
    }
}

/// One shard's part of a run.
struct ShardRun {
    db: Datastore,
    prefix: String,
    summary: Summary,
    /// Whether the estimate already has the entries that come next.
    is_counted: bool,
}

impl ShardRun {
    fn new(db: &Datastore, shard: usize) -> Self {
        let prefix = shard_prefix(shard as u16);
        Self { db: db.clone(), prefix, summary: Summary::default(), is_counted: false }
    }
}

/// The position that follows every entry for `time`.
fn position_after(time: SystemTime) -> Result<String> {
    let value = companion::ordered(Data::Integer(Micros::of(time).0));
    let value = value.map_err(|error| Error::new(ErrorKind::Internal, error.to_string()))?;
    Ok(format!("{}{END}", value.unwrap_or_default()))
}

/// An entity in the expiry index, which need not decode.
struct ExpiryEntry<T> {
    key: VersionedKey<T>,
    expires: Option<Micros>,
    shard: u16,
    position: String,
}

impl<T: Entity> Row for ExpiryEntry<T> {
    type Entity = Record;

    fn select() -> Select {
        Select::Entities
    }

    fn decode(row: RawRow<'_>) -> Result<Self> {
        let companion = match raw::find(row.entity, index_of::<T>()?.as_bytes())? {
            Some(raw::Raw { data: Data::Text(text), .. }) => str::from_utf8(text).ok(),
            _ => None,
        };
        let place = companion.and_then(|it| Some((shard_of(it)?, it.get(SHARD_DIGITS..)?)));
        let Some((shard, position)) = place else {
            let message = "other code has overwritten its expiry index: run `reindex`";
            return Err(
                Error::new(ErrorKind::Decode, message).with_key(&Key::<T>::decode(row)?.raw)
            );
        };
        let expires = expiry_of::<T>(row.entity);
        let position = position.to_owned();
        Ok(Self { key: VersionedKey::decode(row)?, expires, shard, position })
    }
}
