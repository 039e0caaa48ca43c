//! Deletes expired entities. `docs/expiry.md` has the stored layout, which is fixed.
//!
//! Each shard of the expiry index is swept on its own, so tasks need not agree on anything, and a
//! shard that is new starts from the beginning of time.

use std::time::{Duration, SystemTime};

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

/// A swept range is not read again for this many generations and this long, while the service
/// clears away what was deleted there. A generation is one sweep of a shard up to the present.
const REST_GENERATIONS: u64 = 3;
const REST: Duration = Duration::from_secs(60 * 60);

/// How far one shard has been swept. A position is a companion without its prefix.
#[derive(Entity, Clone, Default)]
#[datastore(kind = "TypedDatastoreSweep")]
struct SweepState {
    kind: String,
    namespace: String,
    shard: u16,
    /// How many generations have ended.
    generation: u64,
    swept: String,
    /// Where the recheck ends, if one is waiting or under way. A recheck reads a swept range again,
    /// for entries that were written behind the sweep.
    recheck_until: Option<String>,
    rechecked: String,
    /// The generation and the time from which the recheck is due.
    rested_generation: u64,
    rested_time: Option<SystemTime>,
}

impl SweepState {
    /// Where the recheck ends, if it is due.
    fn due_recheck(&self, now: SystemTime) -> Option<String> {
        let has_rested = self.generation >= self.rested_generation
            && self.rested_time.is_none_or(|rested| now >= rested);
        self.recheck_until.clone().filter(|_| has_rested)
    }

    fn end_generation(&mut self, until: String, now: SystemTime) {
        self.generation = self.generation.saturating_add(1);
        self.swept = until;
        if self.recheck_until.is_none() {
            self.recheck_until = Some(self.swept.clone());
            self.rechecked = String::new();
            self.rested_generation = self.generation.saturating_add(REST_GENERATIONS);
            self.rested_time = now.checked_add(REST);
        }
    }
}

impl Datastore {
    /// A job that deletes the entities of a kind whose `expires` time has passed, by the service's
    /// clock. Run it as often as they should be gone.
    ///
    /// Each is deleted at the version that was seen to have expired, so one whose life is extended
    /// meanwhile stays. It always resumes, and two sweepers at once do no harm.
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
            let sweeper = Sweeper { context, property, now, started: Instant::now() };
            context.run_parts(|db| sweeper.shards::<T>(db), |shard| sweeper.sweep::<T>(shard)).await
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
    started: Instant,
}

struct SweepShard {
    db: Datastore,
    prefix: String,
    checkpoint: VersionedState<SweepState>,
}

impl Sweeper<'_> {
    /// This task's share of the shards that are in use in one namespace.
    async fn shards<T: Entity>(&self, db: Datastore) -> Result<Vec<SweepShard>> {
        let context = self.context;
        let namespace = db.namespace_name();
        // Every prefix is hexadecimal.
        let highest = self.entries::<T>(&db, "0", "g")?.order(Record::field(&self.property).desc());
        let Some(highest) = context.with_retries(|| highest.first()).await? else {
            return Ok(Vec::new());
        };
        let mine = context.share.of(namespace, usize::from(highest.shard) + 1);
        let prefixes: Vec<_> = mine.iter().map(|&shard| shard_prefix(shard as u16)).collect();
        let keys: Vec<Key<SweepState>> = prefixes
            .iter()
            .map(|it| hashed_key([T::KIND, &self.property, namespace, it]))
            .collect();
        let found = context.with_retries(|| context.db.get_all(&keys)).await?;
        let shard = |((prefix, key), found): ((String, _), _)| {
            let initial = SweepState {
                kind: T::KIND.to_owned(),
                namespace: namespace.to_owned(),
                shard: shard_of(&prefix).unwrap_or_default(),
                ..SweepState::default()
            };
            SweepShard {
                db: db.clone(),
                prefix,
                checkpoint: VersionedState::new(key, found, initial),
            }
        };
        Ok(prefixes.into_iter().zip(keys).zip(found).map(shard).collect())
    }

    async fn sweep<T: Entity>(
        &self,
        SweepShard { db, prefix, mut checkpoint }: SweepShard,
    ) -> Result<Summary> {
        let mut run = ShardRun { db, prefix, summary: Summary::default(), is_counted: false };
        // A paused writer, or one whose clock is slow, can put an entry any distance behind the
        // sweep.
        while let Some(until) = checkpoint.state.due_recheck(self.now) {
            match self.step::<T>(&mut run, &checkpoint.state.rechecked, &until).await? {
                Some(position) => checkpoint.state.rechecked = position,
                None => checkpoint.state.recheck_until = None,
            }
            checkpoint.store(self.context).await?;
        }
        let until = position_after(self.now)?;
        while checkpoint.state.swept < until {
            match self.step::<T>(&mut run, &checkpoint.state.swept, &until).await? {
                Some(position) => checkpoint.state.swept = position,
                None => checkpoint
                    .state
                    .end_generation(until.clone(), self.now + self.started.elapsed()),
            }
            checkpoint.store(self.context).await?;
        }
        Ok(run.summary)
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
        context.admit(rows).await;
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
