//! Deletes expired entities. `docs/expiry.md` has the stored layout, which is fixed.
//!
//! Each shard of the expiry index is swept on its own, so tasks need not agree on anything, and a
//! shard that is new starts from the beginning of time.

use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use super::checkpoint::{Kept, key_of};
use super::context::Context;
use super::delete::Seen;
use super::summary::Fate;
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

/// A swept range is left alone for so many generations and so long, while the service clears away
/// what was deleted there.
const REST_GENERATIONS: u64 = 3;
const REST: Duration = Duration::from_secs(60 * 60);

/// How far one shard has been swept. A position is a companion less its prefix.
#[derive(Entity, Clone, Default)]
#[datastore(kind = "TypedDatastoreSweep")]
struct Generations {
    kind: String,
    namespace: String,
    shard: u16,
    /// How many have ended.
    generation: u64,
    swept: String,
    /// The pass for stragglers that is waiting or under way, if there is one.
    recheck_until: Option<String>,
    rechecked: String,
    rested_generation: u64,
    rested_time: Option<SystemTime>,
}

impl Generations {
    /// Where the pass for stragglers ends, if it is due.
    fn due_recheck(&self, now: SystemTime) -> Option<String> {
        let has_rested = self.generation >= self.rested_generation
            && self.rested_time.is_none_or(|rested| now >= rested);
        self.recheck_until.clone().filter(|_| has_rested)
    }

    fn end_generation(&mut self, until: String, now: SystemTime) {
        self.generation = self.generation.saturating_add(1);
        self.swept = until;
        if self.recheck_until.is_none() {
            (self.recheck_until, self.rechecked) = (Some(self.swept.clone()), String::new());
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
            let now = context.patiently(|| context.db.service_time()).await?;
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
    context: &'a Context,
    property: String,
    /// The service's time when the run started.
    now: SystemTime,
    started: Instant,
}

struct Shard {
    db: Datastore,
    prefix: String,
    kept: Kept<Generations>,
}

impl Sweeper<'_> {
    /// This task's among the shards that are in use in one namespace.
    async fn shards<T: Entity>(&self, db: Datastore) -> Result<Vec<Shard>> {
        let (context, namespace) = (self.context, db.namespace_name());
        // Every prefix is hexadecimal.
        let highest = self.entries::<T>(&db, "0", "g")?.order(Record::field(&self.property).desc());
        let Some(highest) = context.patiently(|| highest.first()).await? else {
            return Ok(Vec::new());
        };
        let mine = context.share.of(namespace, usize::from(highest.shard) + 1);
        let prefixes: Vec<_> = mine.iter().map(|&shard| shard_prefix(shard as u16)).collect();
        let keys: Vec<Key<Generations>> =
            prefixes.iter().map(|it| key_of([T::KIND, &self.property, namespace, it])).collect();
        let found = context.patiently(|| context.db.get_all(&keys)).await?;
        let shard = |((prefix, key), found): ((String, _), _)| {
            let initial = Generations {
                kind: T::KIND.to_owned(),
                namespace: namespace.to_owned(),
                shard: shard_of(&prefix).unwrap_or_default(),
                ..Generations::default()
            };
            Shard { db: db.clone(), prefix, kept: Kept::new(key, found, initial) }
        };
        Ok(prefixes.into_iter().zip(keys).zip(found).map(shard).collect())
    }

    async fn sweep<T: Entity>(&self, Shard { db, prefix, mut kept }: Shard) -> Result<Summary> {
        let mut pass = Pass { db, prefix, summary: Summary::default(), is_counted: false };
        // A paused writer, or one whose clock is slow, can put an entry any distance behind.
        while let Some(until) = kept.state.due_recheck(self.now) {
            match self.step::<T>(&mut pass, &kept.state.rechecked, &until).await? {
                Some(position) => kept.state.rechecked = position,
                None => kept.state.recheck_until = None,
            }
            kept.store(self.context).await?;
        }
        let until = position_after(self.now)?;
        while kept.state.swept < until {
            match self.step::<T>(&mut pass, &kept.state.swept, &until).await? {
                Some(position) => kept.state.swept = position,
                None => kept.state.end_generation(until.clone(), self.now + self.started.elapsed()),
            }
            kept.store(self.context).await?;
        }
        Ok(pass.summary)
    }

    /// Sweeps one batch of those between two positions. It returns where that ended, if any is left.
    async fn step<T: Entity>(
        &self,
        pass: &mut Pass,
        after: &str,
        until: &str,
    ) -> Result<Option<String>> {
        let (context, Pass { db, prefix, .. }) = (self.context, &*pass);
        let entries =
            self.entries::<T>(db, &[prefix, after].concat(), &[prefix, until].concat())?;
        let in_order = entries.clone().order(Record::field(&self.property).asc());
        let page = context.patiently(|| in_order.page(context.next_batch_size(), None)).await?;
        let (rows, has_more) = (page.items.len(), page.next.is_some());
        if !pass.is_counted {
            let counted = if has_more { entries.estimate().await } else { None };
            context.tracker.expect(counted.or(Some(rows as u64)), 1);
        }
        let end = page.items.last().filter(|_| has_more).map(|entry| entry.position.clone());
        context.admit(rows).await;
        let now = Micros::of(self.now);
        // The field decides, and not the index, which other code may have left out of date.
        let fates = page.items.into_iter().map(|entry| async move {
            match entry.expires.is_some_and(|time| time <= now) {
                true => entry.seen.delete(context, db).await,
                false => Ok(Fate::Spared),
            }
        });
        let summary = Summary::gather(db, fates).await?;
        pass.summary.add(summary);
        pass.is_counted = has_more;
        context.tracker.advance(rows);
        Ok(end)
    }

    /// The entities whose companions lie strictly between these two.
    fn entries<T: Entity>(
        &self,
        db: &Datastore,
        after: &str,
        until: &str,
    ) -> Result<Query<Record, Entry<T>>> {
        let index = Record::field(&self.property);
        let between = index.gt(Value::from(after)).and(index.lt(Value::from(until)));
        Ok(db.records(&Kind::legacy(T::KIND)?).filter(between).returning())
    }
}

/// One shard's part of a run.
struct Pass {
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
struct Entry<T> {
    seen: Seen<T>,
    expires: Option<Micros>,
    shard: u16,
    position: String,
}

impl<T: Entity> Row for Entry<T> {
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
        let (expires, position) = (expiry_of::<T>(row.entity), position.to_owned());
        Ok(Self { seen: Seen::decode(row)?, expires, shard, position })
    }
}
