//! The catalog as it is stored. `docs/layouts.md` has the layout, which is fixed.

use std::time::SystemTime;

use typed_datastore_derive::{Entity, Property};

use crate::model::upkeep::{CompanionOf, Nulls, Step, StoredType};
use crate::model::{Key, KeyId};
use crate::wire::key::Id;

/// The indexes and the former property names of one kind, in every namespace.
#[derive(Entity, Debug, Clone, Default, PartialEq)]
#[datastore(kind = "TypedDatastoreCatalog")]
pub(crate) struct Catalog {
    pub entries: Vec<Entry>,
}

#[derive(Property, Debug, Clone, PartialEq)]
pub(crate) struct Entry {
    pub path: Vec<Step>,
    pub form: EntryForm,
    /// The scope of a scoped index, or the old name of an alias.
    pub other: Option<String>,
    /// The scope of a scoped index, or the other properties of a unique one.
    pub within: Vec<Step>,
    /// How many shards a writer uses whose model does not say. Queries learn that from the data.
    pub shards: Option<u16>,
    pub stored_type: StoredType,

    pub state: State,
    /// When it entered that state. It is stored as `None` by the write that does so, since the
    /// service's time of that write is the entity's own.
    pub since: Option<SystemTime>,
}

#[derive(Property, Debug, Clone, PartialEq)]
pub(crate) enum EntryForm {
    Plain,
    Sharded,
    Scoped,
    Expiry,
    Unique,
    UniqueIgnoringCase,
    /// The property is stored under an old name too.
    Alias,
    #[datastore(fallback)]
    Unknown(String),
}

#[derive(Property, Debug, Clone, PartialEq)]
pub(crate) enum State {
    /// It is being built in a kind that had no catalog, where queries go on trusting their models.
    Adopting,
    Building,
    Ready,
    /// Queries have stopped, since a reindex is about to change its type.
    Outdated,
    /// Queries have stopped, and writers still keep it.
    Retiring,
    /// Writers have stopped too.
    Stripping,
    /// An old name that every write removes, for good.
    Retired,
    #[datastore(fallback)]
    Unknown(String),
}

impl Catalog {
    pub fn key(kind: &str) -> Key<Self> {
        Key::new(KeyId::trusted(Id::Name(kind)))
    }

    /// Whether a kind can have one. The library's own and the service's have none.
    #[inline]
    pub fn is_for(kind: &str) -> bool {
        !(kind.is_empty() || kind.starts_with("TypedDatastore") || kind.starts_with("__"))
    }

    /// The entry for the same index as `wanted`.
    pub fn find(&self, wanted: &Entry) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.is_same_index(wanted))
    }

    pub fn is_adopting(&self) -> bool {
        self.entries.iter().any(|entry| entry.state == State::Adopting)
    }
}

impl Entry {
    /// Its path, as a query names it.
    pub fn property(&self) -> String {
        Vec::from_iter(self.names()).join(".")
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.path.iter().map(|step| &*step.name)
    }

    /// The path of an alias under its old name.
    pub fn old_property(&self) -> Option<String> {
        let old = self.other.as_deref().filter(|_| self.form == EntryForm::Alias)?;
        Some(
            Vec::from_iter(self.names().take(self.path.len().saturating_sub(1)).chain([old]))
                .join("."),
        )
    }

    pub fn companion(&self) -> Option<CompanionOf> {
        let shards = self.shards.unwrap_or_default();
        match self.form {
            EntryForm::Sharded => Some(CompanionOf::Shards(shards)),
            EntryForm::Scoped => self.other.clone().map(CompanionOf::Scope),
            EntryForm::Expiry => Some(CompanionOf::Expiry(shards)),
            _ => None,
        }
    }

    /// The property that the service indexes for it.
    pub fn index_name(&self) -> Option<String> {
        let property = self.property();
        match self.companion() {
            Some(companion) => Some(companion.field(&property).name()),
            None => (self.form == EntryForm::Plain).then_some(property),
        }
    }

    pub fn is_same_index(&self, other: &Self) -> bool {
        self.form == other.form
            && self.other == other.other
            && self.names().eq(other.names())
            && self.scope_names().eq(other.scope_names())
    }

    /// The names of the other properties of a unique index.
    pub fn scope_names(&self) -> impl Iterator<Item = &str> {
        self.within.iter().map(|step| &*step.name)
    }

    pub fn is_understood(&self) -> bool {
        !(matches!(self.form, EntryForm::Unknown(_))
            || matches!(self.stored_type, StoredType::Unknown(_))
            || matches!(self.state, State::Unknown(_)))
    }

    /// Whether the property itself can hold null.
    pub fn nulls(&self) -> Nulls {
        self.path.last().map_or(Nulls::Allowed, |step| step.nulls)
    }

    /// Each of its steps, with that of a model's entry for the same index.
    pub fn steps_beside<'a>(&'a self, own: &'a Self) -> impl Iterator<Item = (&'a Step, &'a Step)> {
        self.inputs().zip(own.inputs())
    }

    /// Whether every process must know of it before entities are rewritten for it.
    pub fn has_news(&self) -> bool {
        self.is_being_built() || self.inputs().any(Step::has_news)
    }

    pub fn is_being_built(&self) -> bool {
        matches!(self.state, State::Adopting | State::Building)
    }

    pub fn is_being_dropped(&self) -> bool {
        matches!(self.state, State::Retiring | State::Stripping)
    }

    pub fn enter(&mut self, state: State) {
        if self.state != state {
            self.state = state;
            self.since = None;
        }
    }
}
