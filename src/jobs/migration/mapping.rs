//! What the user says about the two sides, and the checks that hold them to it.

use super::{Dangling, Migration};
use crate::error::{Error, ErrorKind, Result};
use crate::model::entity::{Codec, FieldInfo};
use crate::model::save::draft::difference;
use crate::model::{Converted, Entity, Key, Record, Stored};
use crate::wire::raw;

/// Why a [`Mapping`] cannot convert a value. Any error or text turns into one with `?` or `into`.
pub type ConversionError = Box<dyn std::error::Error + Send + Sync>;

/// How the entities of a [`Migration`] correspond.
///
/// Each method must give the same answer for the same input, in every process, until the migration
/// has ended.
pub trait Mapping: Send + Sync + 'static {
    /// The model to move from.
    type Old: Entity;
    /// The model to move to, which the application uses throughout.
    type New: Entity;

    /// Where an old entity goes, or `None` if this is no key of the old scheme.
    fn new_key(&self, old: &Key<Self::Old>) -> Option<Key<Self::New>>;

    /// The inverse of [`new_key`](Self::new_key), or `None` if this is no key of the new scheme.
    ///
    /// If both models have one kind, no key may belong to both schemes.
    fn old_key(&self, new: &Key<Self::New>) -> Option<Key<Self::Old>>;

    /// The new form of an old value.
    ///
    /// An error fails the call that needed it, or makes a job count the entity as failed.
    fn to_new(&self, old: &Self::Old) -> Result<Self::New, ConversionError>;

    /// The old form of a new value. For an edit, `before` is what is stored, from which to keep the
    /// fields that the new model has dropped.
    ///
    /// A write is refused unless [`to_new`](Self::to_new) turns the result back into `new`.
    fn to_old(
        &self,
        new: &Self::New,
        before: Option<&Self::Old>,
    ) -> Result<Self::Old, ConversionError>;

    /// Whose entity this is. A user's entities join the cohort together.
    ///
    /// By default it is the name or ID of the key's root.
    fn user(&self, old: &Key<Self::Old>) -> String {
        old.ancestors().last().map_or_else(|| old.key_id(), |root| root.key_id()).to_string()
    }

    /// Whether this child or reference may keep an old key. By default none may, and
    /// [`verify`](Migration::verify) reports each as a problem.
    fn allows(&self, _dangling: &Dangling) -> bool {
        false
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Old,
    New,
}

impl Side {
    pub fn kind<M: Mapping>(self) -> &'static str {
        match self {
            Self::Old => M::Old::KIND,
            Self::New => M::New::KIND,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Old => "old",
            Self::New => "new",
        }
    }
}

/// The two keys of one entity, which map to each other and so to nothing else.
pub(super) struct KeyPair<M: Mapping> {
    pub old: Key<M::Old>,
    pub new: Key<M::New>,
}

pub(super) fn has_one_kind<M: Mapping>() -> bool {
    M::Old::KIND == M::New::KIND
}

impl<M: Mapping> Migration<M> {
    pub(super) fn pair_of_new(&self, new: &Key<M::New>) -> Result<KeyPair<M>> {
        // The mapping builds its key anew, so that one knows nothing of where this is from.
        new.raw.require_usable(self.db.partition())?;
        let old = self.mapping.old_key(new).ok_or_else(|| bad_key(new, "it has no old key"))?;
        if self.mapping.new_key(&old).as_ref() != Some(new) {
            return Err(bad_key(new, format!("its old key, {old:?}, does not map back to it")));
        }
        self.require_one_scheme(KeyPair { old, new: new.clone() })
    }

    fn pair_of_old(&self, old: &Key<M::Old>) -> Result<KeyPair<M>> {
        let new = self.mapping.new_key(old).ok_or_else(|| bad_key(old, "it has no new key"))?;
        match self.mapping.old_key(&new) {
            Some(back) if back == *old => self.require_one_scheme(KeyPair { old: back, new }),
            Some(other) => Err(bad_key(old, format!("it collides with {other:?} at {new:?}"))),
            None => Err(bad_key(old, format!("its new key, {new:?}, does not map back to it"))),
        }
    }

    /// Refuses a key that belongs to both schemes. If the sides share a kind, the scheme of its key
    /// is all that tells a copy from an entity that has yet to move.
    fn require_one_scheme(&self, pair: KeyPair<M>) -> Result<KeyPair<M>> {
        const BOTH: &str = "it belongs to both key schemes";
        if has_one_kind::<M>() {
            if self.mapping.old_key(&pair.old.cast()?).is_some() {
                return Err(bad_key(&pair.old, BOTH));
            }
            if self.mapping.new_key(&pair.new.cast()?).is_some() {
                return Err(bad_key(&pair.new, BOTH));
            }
        }
        Ok(pair)
    }

    /// The side that a stored key is on. One of neither scheme counts as old, since it has to move.
    pub(super) fn side_of(&self, key: &Key<Record>) -> Side {
        let is_new = |key| !has_one_kind::<M>() || self.mapping.old_key(&key).is_some();
        if key.cast().is_ok_and(is_new) { Side::New } else { Side::Old }
    }

    pub(super) fn pair_of(&self, key: &Key<Record>) -> Result<KeyPair<M>> {
        match self.side_of(key) {
            Side::Old => self.pair_of_old(&key.cast()?),
            Side::New => self.pair_of_new(&key.cast()?),
        }
    }

    /// An old entity as the application sees it.
    pub(super) fn row_of(&self, old: &Stored<M::Old>) -> Result<(Key<M::New>, M::New)> {
        let mut key = self.pair_of_old(old.key())?.new;
        key.raw.guard(self.db.partition());
        Ok((key, self.value_of(old)?))
    }

    pub(super) fn value_of(&self, old: &Stored<M::Old>) -> Result<M::New> {
        let failed = |reason| unconverted(ErrorKind::Decode, "to_new", reason, old.key());
        let mut value = self.mapping.to_new(old).map_err(failed)?;
        // So that it reads the same before and after it has moved.
        if let Some(before_write) = M::New::SCHEMA.before_write {
            before_write(&mut value);
        }
        Ok(value)
    }

    /// What an old entity becomes, with its undeclared properties.
    pub(super) fn copy_of(&self, old: &Stored<M::Old>) -> Result<Converted<M::New>> {
        let is_declared = |name: &&str| declared_names(M::Old::FIELDS).any(|old| old == *name);
        for name in declared_names(M::New::FIELDS).filter(|name| !is_declared(name)) {
            let stored = raw::find(&old.origin.entity, name.as_bytes())?;
            if stored.is_some_and(|stored| stored.data != raw::Data::Null) {
                let message = format!(
                    "the new model would overwrite the stored property {name:?}: declare it in the \
                     old model, and convert it"
                );
                return Err(Error::invalid_value(message).with_key(&old.key().raw));
            }
        }
        Ok(old.convert(self.value_of(old)?))
    }

    /// The old form of a value, provided that reading it gives the value back.
    pub(super) fn old_form(
        &self,
        key: &Key<M::New>,
        value: &M::New,
        before: Option<&M::Old>,
    ) -> Result<M::Old> {
        let failed =
            |method| move |reason| unconverted(ErrorKind::InvalidValue, method, reason, key);
        let old = self.mapping.to_old(value, before).map_err(failed("to_old"))?;
        let back = self.mapping.to_new(&old).map_err(failed("to_new"))?;
        match difference(value, &back, &key.raw, self.db.partition())? {
            None => Ok(old),
            Some(name) => {
                let message = format!(
                    "the old model cannot hold this value of {name:?}, and the entity has not moved"
                );
                Err(Error::invalid_value(message).with_key(&key.raw))
            }
        }
    }
}

fn declared_names(fields: &'static [FieldInfo]) -> impl Iterator<Item = &'static str> {
    fields.iter().flat_map(|field| field.aliases.iter().copied().chain([field.name]))
}

fn bad_key<T>(key: &Key<T>, reason: impl std::fmt::Display) -> Error {
    let message = format!("the key mapping is not one-to-one: {reason}");
    Error::new(ErrorKind::InvalidKey, message).with_key(&key.raw)
}

fn unconverted<T>(kind: ErrorKind, method: &str, reason: ConversionError, key: &Key<T>) -> Error {
    Error::new(kind, format!("`{method}` failed: {reason}")).with_key(&key.raw)
}
