//! The steps by which jobs change a catalog. Each is safe to repeat.
//!
//! Between two steps a job waits until every process must know of the first.

use super::entry::{Catalog, Entry, EntryForm, State};
use crate::error::{Error, ErrorKind, Result};
use crate::model::description::Model;

impl Catalog {
    /// That of a kind with no entities yet.
    pub fn for_new_kind(model: &Model) -> Self {
        Self { entries: model.entries() }
    }

    /// That of a kind whose entities may lack anything.
    pub fn for_adoption(model: &Model) -> Self {
        let mut catalog = Self::for_new_kind(model);
        for entry in &mut catalog.entries {
            // Nothing has trusted a unique index, and its duplicates may keep it unready for long.
            entry.enter(if entry.is_unique() { State::Building } else { State::Adopting });
        }
        catalog
    }

    fn require_understood(&self) -> Result<()> {
        if self.entries.iter().all(Entry::is_understood) {
            return Ok(());
        }
        Err(Error::config(
            "a later release has written this kind's catalog: run the job with that release",
        ))
    }

    /// Stops the queries on the indexes whose type the model changes.
    pub fn outdate(&mut self, model: &Model) -> Result<()> {
        self.require_understood()?;
        for own in model.entries() {
            let is_retired = |it: &Entry| {
                it.state == State::Retired && it.old_property() == Some(own.property())
            };
            if self.entries.iter().any(is_retired) {
                return Err(misuse(
                    &own,
                    "is a retired name, so only a model with the new one can be used",
                ));
            }
            if self.find(&own).is_some_and(Entry::is_being_dropped) {
                return Err(misuse(
                    &own,
                    "has an index that is being dropped: run that `drop_index` to its end first",
                ));
            }
        }
        let before = self.clone();
        for entry in self.entries.iter_mut().filter(|entry| !entry.is_being_dropped()) {
            if model.has_other_type(entry, &before) {
                entry.enter(State::Outdated);
            }
        }
        Ok(())
    }

    /// Lists what the model declares, so that every writer comes to keep it. `outdated` are the
    /// entries that no query uses any longer.
    pub fn announce(&mut self, model: &Model, outdated: &[Entry]) -> Result<()> {
        self.entries.retain(|entry| entry.state != State::Outdated || !outdated.contains(entry));
        for mut own in model.entries() {
            let misses_nulls = self.find(&own).is_some_and(|it| model.misses_nulls_in(it, self));
            match self.entries.iter_mut().find(|entry| entry.is_same_index(&own)) {
                Some(entry) if entry.state == State::Outdated => {
                    return Err(misuse(
                        &own,
                        "is being given another type by another reindex: run this one after that",
                    ));
                }
                Some(entry) => {
                    entry.shards = own.shards;
                    for (step, own) in
                        entry.path.iter_mut().chain(&mut entry.within).zip(own.inputs())
                    {
                        step.announce(own);
                    }
                    if misses_nulls {
                        own.enter(State::Building);
                        *entry = own;
                    }
                }
                None => {
                    own.enter(State::Building);
                    self.entries.push(own);
                }
            }
        }
        Ok(())
    }

    /// Whether every process must know of it before the model's entities are rewritten.
    pub fn has_news_for(&self, model: &Model) -> bool {
        model.entries().iter().filter_map(|own| self.find(own)).any(Entry::has_news)
    }

    /// Makes ready the model's entries that are among `filled`, and have not changed since.
    pub fn complete(&mut self, model: &Model, filled: &[Entry]) {
        for own in model.entries() {
            let Some(entry) =
                self.entries.iter_mut().find(|it| it.is_same_index(&own) && filled.contains(it))
            else {
                continue;
            };
            if entry.is_being_built() {
                entry.enter(State::Ready);
            }
            let steps = entry.path.iter_mut().chain(&mut entry.within);
            for (step, own) in steps.zip(own.path.into_iter().chain(own.within)) {
                step.complete(own);
            }
        }
    }

    /// Stops the queries on the forms of `property` that the model does not declare.
    pub fn retire(&mut self, model: &Model, property: &str) -> Result<()> {
        self.require_understood()?;
        let dropped = self.dropped(model, property);
        let own = model.entries();
        let is_rename = |entry: &&Entry| entry.old_property().is_some_and(|old| old == property);
        let renames: Vec<_> = dropped.iter().chain(&own).filter(is_rename).collect();
        let is_successor = |own: &&Entry| {
            let is_from = |name: &str| own.is_on(name) || own.scope_names().any(|it| it == name);
            own.is_on(property) || renames.iter().any(|rename| is_from(&rename.property()))
        };
        let is_complete = |entry: &Entry| {
            entry.state == State::Ready || !entry.is_being_built() && entry.form == EntryForm::Alias
        };
        let mut successors = own.iter().filter(is_successor).chain(renames.iter().copied());
        if let Some(unready) = successors.find(|it| !self.find(it).is_some_and(is_complete)) {
            let message = format!(
                "what is to replace it on {:?} is not ready: run `reindex` to its end first",
                unready.property()
            );
            return Err(Error::new(ErrorKind::IndexNotReady, message).with_property(property));
        }
        for entry in self.entries.iter_mut().filter(|entry| dropped.contains(entry)) {
            if !matches!(entry.state, State::Stripping | State::Retired) {
                entry.enter(State::Retiring);
            }
        }
        Ok(())
    }

    /// The entries that dropping `property` is about.
    pub fn dropped(&self, model: &Model, property: &str) -> Vec<Entry> {
        self.entries
            .iter()
            .filter(|entry| self.is_dropped(entry, model, property))
            .cloned()
            .collect()
    }

    fn is_dropped(&self, entry: &Entry, model: &Model, property: &str) -> bool {
        match entry.old_property() {
            // An `alias` in the model does not keep the old name, but a field of that name does.
            Some(old) => (old == property || entry.is_on(property)) && !model.has_field(property),
            None => {
                let mut scope = entry.other.as_deref().into_iter().chain(entry.scope_names());
                let is_in_scope = scope.any(|name| name == property) && !model.has_field(property);
                (entry.is_on(property) || is_in_scope)
                    && !model.entries().iter().any(|own| own.is_same_index(entry))
            }
        }
    }

    /// Stops the writers of the entries of `retiring`.
    pub fn stop_writers(&mut self, property: &str, retiring: &[Entry]) {
        for entry in self
            .entries
            .iter_mut()
            .filter(|it| it.state == State::Retiring && retiring.contains(it))
        {
            let is_old_name = entry.old_property().is_some_and(|old| old == property);
            entry.enter(if is_old_name { State::Retired } else { State::Stripping });
        }
    }

    /// Removes the entries that have been stripped from every entity.
    pub fn forget(&mut self, stripped: &[Entry]) {
        self.entries.retain(|entry| entry.state != State::Stripping || !stripped.contains(entry));
    }
}

impl Entry {
    /// Whether it is on `property`, or on something inside that.
    pub fn is_on(&self, property: &str) -> bool {
        self.property()
            .strip_prefix(property)
            .is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
    }
}

fn misuse(entry: &Entry, reason: &str) -> Error {
    let property = entry.property();
    Error::misuse(format!("{property:?} {reason}")).with_property(&*property)
}
