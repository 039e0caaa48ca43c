//! A kind's indexes, as users see them.

use std::fmt;
use std::time::SystemTime;

use super::entry::{Entry, EntryForm, State};
use super::view::ModelView;
use crate::model::upkeep::Step;

/// One index of a kind, or one rename; see [`Datastore::indexes`](crate::Datastore::indexes). It
/// prints as one line.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct IndexStatus {
    /// The property's path, such as `address.city`. For a rename it is the old one.
    pub property: String,
    /// How it is indexed.
    pub form: IndexForm,
    /// How far it has come.
    pub state: IndexState,
    /// When it entered that state, by the service's clock.
    pub since: Option<SystemTime>,
    /// What to do about it, if anything.
    pub next_step: Option<NextStep>,
}

/// How a property is indexed.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum IndexForm {
    /// By the service alone.
    Plain,
    /// Spread over shards.
    Sharded,
    /// Within each value of this other property.
    Scoped(String),
    /// For the sweep of expired entities.
    Expiry,
    /// No two entities have one value of it.
    Unique {
        /// The properties that must be equal too, for two values to clash.
        scope: Vec<String>,
        /// Whether values that differ only in case are one.
        ignores_case: bool,
    },
    /// It is an old name of this property, and holds the same value.
    OldNameOf(String),
    /// In a way that only a later release knows.
    Unknown,
}

/// Where an index is in its life.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum IndexState {
    /// The model declares it, and the catalog does not list it with the field's type.
    Unlisted,
    /// The kind has no catalog, so queries take the model's word for it.
    Trusted,
    /// Writers keep it, and older entities may lack it.
    Building,
    /// Every entity has it.
    Ready,
    /// Queries no longer use it.
    Retiring,
    /// It is an old name, which every write removes.
    Retired,
}

/// The job that moves an index on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum NextStep {
    /// Run [`reindex`](crate::Datastore::reindex) to its end.
    Reindex,
    /// Once no running code needs it, run [`drop_index`](crate::Datastore::drop_index) to its end.
    DropIndex,
}

impl ModelView {
    /// What the catalog lists, and then what only the model declares.
    pub fn statuses(&self) -> Vec<IndexStatus> {
        let catalog = self.catalog().cloned().unwrap_or_default();
        let listed = catalog.entries.iter().map(|entry| {
            let own = self.declared.iter().find(|own| own.is_same_index(entry));
            let is_unused =
                (own.is_none() || entry.form == EntryForm::Alias) && !self.model.kind.is_empty();
            let lags = own
                .is_some_and(|own| entry.steps_beside(own).any(|(it, own)| it.lacks_nulls_of(own)))
                || self.model.misses_nulls_in(entry, &catalog)
                || self.model.has_step(entry, &catalog, Step::lacks_variant_of);
            let (state, next_step) = match entry.state {
                State::Retired => (IndexState::Retired, None),
                State::Retiring | State::Stripping => {
                    (IndexState::Retiring, Some(NextStep::DropIndex))
                }
                State::Outdated => (IndexState::Retiring, Some(NextStep::Reindex)),
                State::Ready if lags || self.model.has_other_type(entry, &catalog) => {
                    (IndexState::Ready, Some(NextStep::Reindex))
                }
                State::Ready => (IndexState::Ready, is_unused.then_some(NextStep::DropIndex)),
                State::Adopting | State::Building => {
                    (IndexState::Building, Some(NextStep::Reindex))
                }
                State::Unknown(_) => (IndexState::Building, None),
            };
            status(entry, state, next_step)
        });
        let is_listed = |own: &&Entry| {
            catalog.find(own).is_some_and(|it| !self.model.has_other_type(it, &catalog))
        };
        let unlisted_state = |own: &Entry| {
            if self.stored.is_some() || own.is_unique() {
                IndexState::Unlisted
            } else {
                IndexState::Trusted
            }
        };
        let needs_catalog = self.model.owns_kind() || self.stored.is_some();
        let unlisted = self.declared.iter().filter(|own| needs_catalog && !is_listed(own));
        listed
            .chain(unlisted.map(|own| status(own, unlisted_state(own), Some(NextStep::Reindex))))
            .collect()
    }
}

fn status(entry: &Entry, state: IndexState, next_step: Option<NextStep>) -> IndexStatus {
    let form = match entry.form {
        EntryForm::Plain => IndexForm::Plain,
        EntryForm::Sharded => IndexForm::Sharded,
        EntryForm::Scoped => IndexForm::Scoped(entry.other.clone().unwrap_or_default()),
        EntryForm::Expiry => IndexForm::Expiry,
        EntryForm::Unique | EntryForm::UniqueIgnoringCase => IndexForm::Unique {
            scope: entry.scope_names().map(str::to_owned).collect(),
            ignores_case: entry.form == EntryForm::UniqueIgnoringCase,
        },
        EntryForm::Alias => IndexForm::OldNameOf(entry.property()),
        EntryForm::Unknown(_) => IndexForm::Unknown,
    };
    let property = entry.old_property().unwrap_or_else(|| entry.property());
    IndexStatus { property, form, state, since: entry.since, next_step }
}

impl fmt::Display for IndexStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let property = &self.property;
        write!(f, "{property:?} ")?;
        match &self.form {
            IndexForm::Plain => write!(f, "(plain)"),
            IndexForm::Sharded => write!(f, "(sharded)"),
            IndexForm::Scoped(scope) => write!(f, "(within {scope:?})"),
            IndexForm::Expiry => write!(f, "(expiry)"),
            IndexForm::Unique { scope, ignores_case } => {
                write!(f, "(unique{}", if *ignores_case { " ignoring case" } else { "" })?;
                scope.iter().try_for_each(|name| write!(f, ", within {name:?}"))?;
                write!(f, ")")
            }
            IndexForm::OldNameOf(new) => write!(f, "(old name of {new:?})"),
            IndexForm::Unknown => write!(f, "(of a later release)"),
        }?;
        f.write_str(match self.state {
            IndexState::Unlisted => " is not built",
            IndexState::Trusted => " is in no catalog yet",
            IndexState::Building => " is being built",
            IndexState::Ready => " is ready",
            IndexState::Retiring => " is being removed",
            IndexState::Retired => " is retired",
        })?;
        match self.next_step {
            Some(NextStep::Reindex) => write!(f, ": run `reindex` to its end"),
            Some(NextStep::DropIndex) => {
                write!(f, ": once no running code needs it, run `drop_index({property:?})`")
            }
            None => Ok(()),
        }
    }
}
