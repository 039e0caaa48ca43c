//! Keeps, in an encoded entity, the indexes and names that its writer's model does not.
//!
//! This runs only while a model and its kind's catalog disagree. It decodes only the properties that
//! it may change, and copies the others as they are.

mod mirror;
mod step;
mod values;
mod walk;

use prost::Message;

pub(crate) use self::mirror::Mirror;
pub(crate) use self::step::{Missing, Nulls, Step};
pub(crate) use self::values::{StoredType, ValueRule};
use self::walk::{Place, Properties, Reach};
use super::companion::{Companion, CompanionInputs, CompanionKind};
use super::unique::Unique;
use super::{ValueError, limits};
use crate::error::{ErrorKind, Result};
use crate::model::codec::aliases::is_same_entity;
use crate::pb;
use crate::wire::key::RawKey;
use crate::wire::partition::Partition;
use crate::wire::protobuf::Malformed;
use crate::wire::raw::{self, Slot};
use crate::wire::time::Micros;

/// What a writer must do beyond encoding its model.
#[derive(Debug, Default)]
pub(crate) struct Duties {
    /// Outer properties first.
    pub mirrors: Vec<Mirror>,
    pub indexes: Vec<IndexDuty>,
    pub strays: Option<StrayCompanions>,
    /// The unique indexes whose markers it writes, its model's own among them.
    pub uniques: Vec<Unique>,
    /// An indexed property that another model may compute, and this one lacks. It can change nothing.
    pub uncomputable: Option<String>,
}

/// The companions of a field that are to go, whatever their form: all but those named.
#[derive(Debug)]
pub(crate) struct StrayCompanions {
    pub field: String,
    pub kept: Vec<String>,
}

impl StrayCompanions {
    fn remove(&self, entity: &[u8]) -> Result<Option<Vec<u8>>, Malformed> {
        let is_stray = |name: &[u8]| {
            Companion::named(name).is_some_and(|it| it.field == self.field)
                && !self.kept.iter().any(|kept| kept.as_bytes() == name)
        };
        let has_any = raw::properties(entity).flatten().any(|(name, _)| is_stray(name));
        has_any.then(|| without(entity, is_stray)).transpose()
    }
}

#[derive(Debug, Clone)]
pub(crate) struct IndexDuty {
    pub path: Vec<Step>,
    pub rule: ValueRule,
    pub action: IndexAction,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum IndexAction {
    Index,
    Unindex,
    Compute(CompanionOf),
    Remove(CompanionOf),
    /// The index lies outside the entity, which only has to hold its input.
    Fill,
    /// The index is of a form that this release cannot compute, so its input must not change.
    Freeze,
}

/// A companion of the duty's property.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum CompanionOf {
    Shards(u16),
    Scope(String),
    Expiry(u16),
}

impl CompanionOf {
    pub fn field<'a>(&'a self, field: &'a str) -> Companion<'a> {
        let kind = match self {
            Self::Shards(count) => CompanionKind::Shards(*count),
            Self::Scope(scope) => CompanionKind::Scope(scope),
            Self::Expiry(count) => CompanionKind::Expiry(*count),
        };
        Companion { field, kind }
    }
}

/// An entity that is about to be written.
#[derive(Clone, Copy)]
pub(crate) struct Subject<'a> {
    pub key: &'a RawKey,
    pub partition: &'a Partition,
    pub now: Micros,
    pub entity: &'a [u8],
    /// What it was made from. An index that cannot be computed is an error only if its input differs
    /// from this.
    pub stored: Option<&'a [u8]>,
}

impl IndexDuty {
    fn root(&self) -> &str {
        self.path.first().map_or("", |step| &step.name)
    }

    /// The top-level names that it reads or writes.
    fn names(&self) -> impl Iterator<Item = &str> {
        let scope = match &self.action {
            IndexAction::Compute(CompanionOf::Scope(scope)) => Some(&**scope),
            _ => None,
        };
        let tag = self.path.first().and_then(|step| step.tag.as_deref());
        [Some(self.root()), scope, tag].into_iter().flatten()
    }

    fn edit_values(&self, place: Place<'_>) -> Result<(), ValueError> {
        let reach = match self.action {
            IndexAction::Index => Reach::Index,
            IndexAction::Compute(_) | IndexAction::Fill => Reach::Fill,
            IndexAction::Unindex | IndexAction::Freeze => Reach::Look,
            IndexAction::Remove(_) => return Ok(()),
        };
        walk::values(place, &self.path, reach, &|value, stored| match self.action {
            IndexAction::Index => {
                self.rule.conform(value);
                values::index(value, stored)
            }
            IndexAction::Compute(_) | IndexAction::Fill => {
                self.rule.conform(value);
                Ok(())
            }
            IndexAction::Unindex => {
                values::exclude(value);
                Ok(())
            }
            IndexAction::Freeze => values::require_unchanged(
                value,
                stored,
                "only a later release can compute its index",
            ),
            IndexAction::Remove(_) => Ok(()),
        })
    }

    /// The entity with this duty's companion as it should be, if it was not.
    fn edit_companion(&self, subject: Subject<'_>) -> Result<Option<Vec<u8>>, ValueError> {
        let Subject { key, partition, now, entity, stored } = subject;
        match &self.action {
            IndexAction::Compute(of) => {
                let inputs = CompanionInputs { key, partition, now, declared: &[], entity };
                let value_in =
                    |entity| raw::find(entity, self.root().as_bytes()).ok()?.map(|it| it.data);
                match inputs.refresh_one(of.field(self.root())) {
                    Err(_) if stored.is_some_and(|it| value_in(it) == value_in(entity)) => Ok(None),
                    refreshed => refreshed,
                }
            }
            IndexAction::Remove(of) => {
                let name = of.field(self.root()).name();
                let is_there = raw::find(entity, name.as_bytes())?.is_some();
                Ok(is_there.then(|| without(entity, |it| it == name.as_bytes())).transpose()?)
            }
            _ => Ok(None),
        }
    }
}

impl Duties {
    /// Whether they leave the entity itself as it is.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.mirrors.is_empty()
            && self.indexes.is_empty()
            && self.strays.is_none()
            && self.uncomputable.is_none()
    }

    /// Whether any of them involves this top-level property.
    pub fn concern(&self, property: &[u8]) -> bool {
        let mirrored = self.mirrors.iter().flat_map(Mirror::roots);
        let mut names = mirrored.chain(self.indexes.iter().flat_map(IndexDuty::names));
        names.any(|name| matches!(property.strip_prefix(name.as_bytes()), Some([] | [b'.', ..])))
    }

    /// The entity's new properties, or `None` if it needs no change.
    pub fn apply(&self, subject: Subject<'_>) -> Result<Option<Vec<u8>>> {
        self.rewrite(subject)
            .map_err(|error| error.into_error(ErrorKind::InvalidValue, subject.key))
    }

    fn rewrite(&self, subject: Subject<'_>) -> Result<Option<Vec<u8>>, ValueError> {
        if let Some(property) = &self.uncomputable
            && !subject.stored.map_or(Ok(false), |stored| is_same_entity(stored, subject.entity))?
        {
            let reason = "the model that indexes it may compute it in `before_write`, so this write could \
                          leave it out of date: write with a model that has the field";
            return Err(ValueError::custom(reason).in_property(property.as_bytes()));
        }
        let mut rewritten = self.edit_values(subject)?;
        for duty in &self.indexes {
            let entity = rewritten.as_deref().unwrap_or(subject.entity);
            rewritten = duty.edit_companion(Subject { entity, ..subject })?.or(rewritten);
        }
        if let Some(strays) = &self.strays {
            rewritten =
                strays.remove(rewritten.as_deref().unwrap_or(subject.entity))?.or(rewritten);
        }
        if let Some(entity) = &rewritten {
            limits::check(entity, subject.key, subject.partition)?;
        }
        Ok(rewritten)
    }

    fn edit_values(&self, subject: Subject<'_>) -> Result<Option<Vec<u8>>, ValueError> {
        let before = self.decode(subject.entity)?;
        let stored = subject.stored.map(|stored| self.decode(stored)).transpose()?;
        let mut properties = before.clone();
        for mirror in &self.mirrors {
            mirror.spread(Place::top(&mut properties, stored.as_ref()))?;
        }
        // A rename inside a renamed struct has so far reached only the struct's newest name.
        for mirror in self.mirrors.iter().rev() {
            mirror.finish(Place::top(&mut properties, None))?;
        }
        for duty in &self.indexes {
            duty.edit_values(Place::top(&mut properties, stored.as_ref()))?;
        }
        if values::same_properties(&before, &properties, values::is_identical) {
            return Ok(None);
        }
        let mut entity = without(subject.entity, |name| self.concern(name))?;
        for (name, value) in properties {
            Slot::Property(name.as_bytes()).copy(&mut entity, &value.encode_to_vec());
        }
        Ok(Some(entity))
    }

    fn decode(&self, entity: &[u8]) -> Result<Properties, ValueError> {
        let mut properties = Properties::new();
        for property in raw::properties(entity) {
            let (name, value) = property?;
            if self.concern(name) {
                let name = str::from_utf8(name).map_err(ValueError::custom)?;
                properties
                    .insert(name.to_owned(), pb::Value::decode(value).map_err(|_| Malformed)?);
            }
        }
        Ok(properties)
    }
}

/// The properties of `entity` other than those named.
pub(crate) fn without(
    entity: &[u8],
    is_named: impl Fn(&[u8]) -> bool,
) -> Result<Vec<u8>, Malformed> {
    let mut rest = Vec::with_capacity(entity.len() + 96);
    for property in raw::properties(entity) {
        let (name, value) = property?;
        if !is_named(name) {
            Slot::Property(name).copy(&mut rest, value);
        }
    }
    Ok(rest)
}
