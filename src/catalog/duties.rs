//! What a model's writes must do to keep all that the catalog lists.

use super::entry::{Catalog, Entry, EntryForm, Nulls, State};
use crate::model::description::Model;
use crate::model::upkeep::{Duties, IndexAction, IndexDuty, Mirror, ValueRule};

impl Entry {
    /// The duty to do `action` about this entry's property.
    pub fn duty(&self, action: IndexAction) -> IndexDuty {
        let allows_null = self.nulls == Nulls::Allowed;
        let rule =
            ValueRule { stored_type: self.stored_type.clone(), allows_null, writers_tag: None };
        IndexDuty { path: self.path.clone(), rule, action }
    }

    /// What keeping its index takes. An alias has none.
    pub fn upkeep(&self) -> Option<IndexAction> {
        match self.companion() {
            _ if !self.is_understood() => Some(IndexAction::Freeze),
            Some(companion) => Some(IndexAction::Compute(companion)),
            None if self.is_unique() => Some(IndexAction::Fill),
            None => (self.form == EntryForm::Plain).then_some(IndexAction::Index),
        }
    }
}

impl Catalog {
    /// `declared` are the model's own entries.
    pub(super) fn duties(&self, model: &Model, declared: &[Entry]) -> Duties {
        let mirrors = self.mirrors(model, declared);
        let mut indexes = Vec::new();
        for entry in &self.entries {
            let own = declared.iter().find(|it| it.is_same_index(entry));
            let is_kept = own.is_some_and(|own| {
                own.stored_type == entry.stored_type
                    && (own.nulls == Nulls::Refused || entry.nulls == Nulls::Allowed)
            });
            // A shared model adds nothing to what it did not edit, and a mirror may replace any value.
            if is_kept && !model.shared && mirrors.is_empty() {
                continue;
            }
            let action = match entry.state {
                State::Stripping if own.is_some() => None,
                State::Stripping => entry.companion().map(IndexAction::Remove),
                _ => entry.upkeep(),
            };
            let fields = model.fields_along(&entry.path, self);
            indexes.extend(action.map(|action| {
                let mut duty = entry.duty(action);
                duty.rule.writers_tag =
                    fields.get(entry.path.len().saturating_sub(1)).and_then(|it| it.form.tag);
                duty
            }));
        }
        Duties { mirrors, indexes, strays: None, uniques: self.uniques(model, declared) }
    }

    /// None, if the model writes every name by itself.
    fn mirrors(&self, model: &Model, declared: &[Entry]) -> Vec<Mirror> {
        let aliases = || self.entries.iter().filter(|entry| entry.form == EntryForm::Alias);
        let is_kept = |entry: &Entry| {
            entry.state != State::Retired && declared.iter().any(|it| it.is_same_index(entry))
        };
        if aliases().all(is_kept) {
            return Vec::new();
        }
        let mut mirrors = Vec::<Mirror>::new();
        for entry in aliases().filter(|entry| entry.state != State::Stripping) {
            let Some((last, parents)) = entry.path.split_last() else { continue };
            let is_same = |it: &&mut Mirror| {
                it.names.contains(&last.name)
                    && it.parents.iter().map(|it| &it.name).eq(parents.iter().map(|it| &it.name))
            };
            let retired = entry.other.clone().filter(|_| entry.state == State::Retired);
            if let Some(mirror) = mirrors.iter_mut().find(is_same) {
                mirror.retired.extend(retired);
                continue;
            }
            let written = model
                .fields_along(&entry.path, self)
                .get(parents.len())
                .map(|it| it.name.to_owned());
            let names = self.names_of(parents, &last.name);
            mirrors.push(Mirror {
                parents: parents.to_vec(),
                names,
                retired: Vec::from_iter(retired),
                written,
            });
        }
        mirrors.sort_by_key(|mirror| mirror.parents.len());
        mirrors
    }
}
