//! Compares what is stored with a model, and writes nothing.

use std::collections::BTreeMap;
use std::fmt;

use parking_lot::Mutex;

use super::markers::find_unmarked;
use super::scan::Scanner;
use super::summary::RowOutcome;
use super::{Batch, Flaw, Job, Scan, Summary};
use crate::catalog::{IndexState, IndexStatus, NextStep};
use crate::client::Datastore;
use crate::error::{Error, Result};
use crate::model::description::Model;
use crate::model::save::undecodable;
use crate::model::{Entity, Key, Record};
use crate::query::Row;
use crate::query::plan::Select;
use crate::query::row::RawRow;
use crate::wire::key::Tie;
use crate::wire::time::Micros;

const EXAMPLES: usize = 5;
/// Property names can be users' data, so there may be any number.
const PROPERTIES_PER_FLAW: usize = 200;

/// What an [audit](Datastore::audit) found. It prints as a table.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Report {
    /// The entities that were read.
    pub rows: u64,
    /// The findings, worst first.
    pub findings: Vec<Finding>,
    /// The kind's indexes that need a further step.
    pub indexes: Vec<IndexStatus>,
    is_shared: bool,
}

/// The entities that have one flaw in one property. Each reason why it does not decode is a finding
/// of its own.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Finding {
    /// What is wrong.
    pub flaw: Flaw,
    /// The property's path. It is empty for all the properties with this flaw after the first 200.
    pub property: String,
    /// How many entities have it.
    pub rows: u64,
    /// Up to five of them. [`Datastore::follow`] goes to one in another namespace.
    pub examples: Vec<Key<Record>>,
    /// Why those examples do not decode, if that is the flaw.
    pub errors: Vec<Error>,
}

impl Report {
    /// Whether every query of the model is complete: it found nothing but undeclared properties and
    /// unused indexes, and no index is waiting for a reindex.
    ///
    /// For a `shared` model a [missing](Flaw::Missing) property does not count by itself, since other
    /// languages go on leaving it out. If a query would miss it, it is [`Flaw::NotIndexed`] too.
    pub fn is_clean(&self) -> bool {
        let is_harmless = |it: &Finding| match it.flaw {
            Flaw::Missing => self.is_shared,
            flaw => matches!(flaw, Flaw::Undeclared | Flaw::UnusedIndex),
        };
        self.findings.iter().all(is_harmless)
            && self.indexes.iter().all(|index| {
                index.next_step != Some(NextStep::Reindex) || index.state == IndexState::Trusted
            })
    }

    /// How many entities have `flaw` in `property`.
    pub fn count(&self, flaw: Flaw, property: &str) -> u64 {
        let findings = self.findings.iter();
        findings.filter(|it| it.flaw == flaw && it.property == property).map(|it| it.rows).sum()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} entities read, {} findings", self.rows, self.findings.len())?;
        for Finding { flaw, property, rows, examples, errors } in &self.findings {
            write!(f, "\n{rows:>10}  {flaw:<15}  ")?;
            match (errors.first(), examples.first()) {
                (Some(error), _) => write!(f, "as in {error}")?,
                (None, Some(key)) => write!(f, "{property:?}, as in {key:?}")?,
                (None, None) => write!(f, "{property:?}")?,
            }
        }
        self.indexes.iter().try_for_each(|index| write!(f, "\n{index}"))
    }
}

impl Datastore {
    /// A job that reads every entity of a kind, expired ones too, and reports how they differ from
    /// the model. It writes nothing, not even checkpoints. On a handle of the default namespace it
    /// covers all namespaces.
    ///
    /// An entity that does not fit is a finding, not an error. The job fails only [as any job
    /// can](Job#errors).
    ///
    /// ```
    /// # use typed_datastore::{Datastore, Entity, jobs::Flaw};
    /// # #[derive(Entity)] #[datastore(kind = "Task")] struct OldTask { done: bool }
    /// #[derive(Entity)]
    /// struct Task {
    ///     #[datastore(index)] // which it was not, when the entity was written
    ///     done: bool,
    /// }
    ///
    /// # #[tokio::main] async fn main() -> typed_datastore::Result<()> {
    /// # let db = Datastore::in_memory();
    /// # db.create(OldTask { done: true }).await?;
    /// assert_eq!(db.audit::<Task>().await?.count(Flaw::NotIndexed, "done"), 1);
    /// db.reindex::<Task>("index-done").await?;
    /// assert!(db.audit::<Task>().await?.is_clean());
    /// # Ok(()) }
    /// ```
    pub fn audit<T: Entity>(&self) -> Job<Scan<'static, Report>> {
        self.audit_up_to::<T>(None)
    }

    /// Like [`audit`](Self::audit), for at most so many entities of each namespace, which are
    /// taken in runs from all over the kind.
    ///
    /// It fails as that does.
    pub fn audit_sample<T: Entity>(&self, entities: u64) -> Job<Scan<'static, Report>> {
        self.audit_up_to::<T>(Some(entities))
    }

    fn audit_up_to<T: Entity>(&self, sample: Option<u64>) -> Job<Scan<'static, Report>> {
        Job::new(&self.read_only().including_expired(), move |mut context| async move {
            context.widen_to_kind().await?;
            let mut indexes = context.with_retries(|| context.db.indexes::<T>()).await?;
            indexes.retain(|index| index.next_step.is_some());
            let findings = Mutex::new(Findings::default());
            let query = context.db.query::<T>();
            let uniques =
                context.with_retries(|| context.db.declared_uniques(Model::of::<T>())).await?;
            let inspect = |batch: Batch<Undecoded<T>>| async {
                let Batch { db, rows } = { batch };
                let entities = rows.iter().map(|row| (&row.key.raw, &*row.entity));
                let unmarked = find_unmarked(&context, &db, entities.collect(), &uniques).await?;
                let mut findings = findings.lock();
                for (key, property) in unmarked {
                    findings
                        .entry(Flaw::NotIndexed, (property, String::new()))
                        .add(example(key, &db, &context.db), None);
                }
                let outcomes = rows.into_iter().map(|row| {
                    findings.inspect(row, &db, &context.db);
                    RowOutcome::Unchanged
                });
                Ok::<_, Error>(Summary::of(outcomes))
            };
            let scanner = Scanner::new(&context, "audit", "audit", query.returning());
            let rows = Scanner { sample, ..scanner }.run(inspect).await?.rows;
            let by_flaw = findings.into_inner().0.into_values();
            Ok(Report {
                rows,
                findings: by_flaw.flat_map(BTreeMap::into_values).collect(),
                indexes,
                is_shared: T::SCHEMA.shared,
            })
        })
    }
}

/// A key that was read through `db`, for a report to the user of `home`.
fn example(mut key: Key<Record>, db: &Datastore, home: &Datastore) -> Key<Record> {
    if db.namespace_name() != home.namespace_name() {
        key.raw.tie_to(db.partition().clone(), Tie::Absolute);
    }
    key
}

/// An entity as it is stored.
struct Undecoded<T> {
    key: Key<T>,
    entity: Vec<u8>,
}

impl<T: Entity> Row for Undecoded<T> {
    type Entity = T;

    fn select() -> Select {
        Select::Entities
    }

    fn decode(row: RawRow<'_>) -> Result<Self> {
        Ok(Self { entity: row.entity.to_vec(), key: Key::decode(row)? })
    }
}

/// By flaw, and then by property and the reason why that does not decode.
#[derive(Default)]
struct Findings(BTreeMap<Flaw, BTreeMap<(String, String), Finding>>);

impl Findings {
    /// Adds a row that was read through `db`, for a report to the user of `home`.
    fn inspect<T: Entity>(&mut self, row: Undecoded<T>, db: &Datastore, home: &Datastore) {
        let example = example(row.key.untyped(), db, home);
        let now = Micros::of(db.clock().now());
        let (failures, flaws) = undecodable::inspect(&row.key, &row.entity, db.partition(), now);
        let failures = failures
            .into_iter()
            .map(|it| (Flaw::Undecodable, it.property, it.reason, Some(it.error)));
        let flaws = flaws.into_iter().map(|(flaw, property)| (flaw, property, String::new(), None));
        let mut last_overflow = None;
        for (flaw, property, reason, error) in failures.chain(flaws) {
            let finding = self.entry(flaw, (property, reason));
            // Properties past the limit share one finding, which counts each entity once.
            if !finding.property.is_empty() || last_overflow.replace(flaw) != Some(flaw) {
                finding.add(example.clone(), error);
            }
        }
    }

    fn entry(&mut self, flaw: Flaw, mut place: (String, String)) -> &mut Finding {
        let findings = self.0.entry(flaw).or_default();
        if findings.len() >= PROPERTIES_PER_FLAW && !findings.contains_key(&place) {
            place = Default::default();
        }
        findings.entry(place).or_insert_with_key(|(property, _)| Finding {
            flaw,
            property: property.clone(),
            rows: 0,
            examples: Vec::new(),
            errors: Vec::new(),
        })
    }
}

impl Finding {
    fn add(&mut self, key: Key<Record>, error: Option<Error>) {
        self.rows += 1;
        if self.rows <= EXAMPLES as u64 {
            self.examples.push(key);
            self.errors.extend(error);
        }
    }
}
