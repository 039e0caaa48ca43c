//! Finds what a change of keys would leave pointing at nothing.

use super::mapping::Side;
use super::verify::problem;
use super::{Mapping, Migration};
use crate::error::Result;
use crate::jobs::Summary;
use crate::jobs::context::JobContext;
use crate::jobs::summary::RowOutcome;
use crate::model::{Entity, Key, KeyId, Kind, Record, Stored, Value};
use crate::query::Field;

/// Something that keeps an old key, under which nothing is stored after the migration.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Dangling {
    /// An entity that is stored below an old key.
    Child(Key<Record>),
    /// A key that a new entity holds, which is an old key or is below one.
    Reference {
        /// The new entity.
        from: Key<Record>,
        /// Its property that holds the key, perhaps in a list or a struct.
        property: String,
        /// The key that it holds.
        to: Key<Record>,
    },
}

impl<M: Mapping> Migration<M> {
    /// Refuses a new entity that is below an old key, or that holds one.
    pub(super) fn check_references(&self, new: &Stored<Record>) -> Result<()> {
        self.check_parents(new.key())?;
        for (property, value) in new.iter() {
            let mut dangles = |to: &Key<Record>| {
                let reference = || Dangling::Reference {
                    from: new.key().clone(),
                    property: property.to_owned(),
                    to: to.clone(),
                };
                to.points_to().is_none()
                    && (self.is_old(to) || self.is_below_old(to))
                    && !self.mapping.allows(&reference())
            };
            if holds_key(value, &mut dangles) {
                let message = format!(
                    "its {property:?} holds an old key, which will dangle: convert it in the \
                     mapping, or accept it in `Mapping::allows`"
                );
                return Err(problem(new.key(), message).with_property(property));
            }
        }
        Ok(())
    }

    /// The kind at the root of the old key of this entity, from whichever side it is.
    pub(super) fn old_root_kind(&self, key: &Key<Record>) -> Option<String> {
        self.pair_of(key).ok().map(|pair| root_kind(&pair.old.untyped()))
    }

    /// Counts as failed the entities of other kinds that are below an old key with this root kind.
    ///
    /// All keys with one root kind are neighbours, so one query over every kind finds them.
    pub(super) async fn check_children(&self, context: &JobContext, kind: &str) -> Result<Summary> {
        let lowest = Kind::legacy(kind)?.key(KeyId::legacy_id(i64::MIN)?);
        let query = self.db.query::<Record>().filter(Field::key().ge(lowest)).keys();
        let mut summary = Summary::default();
        let mut token = None;
        loop {
            let page = || query.bounded_page(context.next_batch_size(), token.as_ref());
            let page = context.with_retries(page).await?;
            context.admit(page.items.len()).await;
            for key in page.items {
                if root_kind(&key) != kind {
                    return Ok(summary);
                }
                if ![M::Old::KIND, M::New::KIND].contains(&key.kind())
                    && let Err(problem) = self.check_parents(&key)
                {
                    summary.add(Summary::of([RowOutcome::Failed(problem)]));
                }
            }
            let Some(next) = page.next else { return Ok(summary) };
            token = Some(next);
        }
    }

    fn check_parents(&self, key: &Key<Record>) -> Result<()> {
        if self.is_below_old(key) && !self.mapping.allows(&Dangling::Child(key.clone())) {
            let message = "it is below an old key, and will have no parent: migrate its kind first, \
                           or accept it in `Mapping::allows`";
            return Err(problem(key, message));
        }
        Ok(())
    }

    fn is_old(&self, key: &Key<Record>) -> bool {
        key.kind() == M::Old::KIND
            && self.side_of(key) == Side::Old
            && key.cast().is_ok_and(|old| self.mapping.new_key(&old).is_some())
    }

    fn is_below_old(&self, key: &Key<Record>) -> bool {
        key.ancestors().any(|ancestor| self.is_old(&ancestor))
    }
}

fn root_kind(key: &Key<Record>) -> String {
    key.ancestors().last().as_ref().unwrap_or(key).kind().to_owned()
}

fn holds_key(value: &Value, is_wanted: &mut impl FnMut(&Key<Record>) -> bool) -> bool {
    match value {
        Value::Key(key) => is_wanted(key),
        Value::Array(values) => values.iter().any(|value| holds_key(value, is_wanted)),
        Value::Record(record) => record.iter().any(|(_, value)| holds_key(value, is_wanted)),
        _ => false,
    }
}
