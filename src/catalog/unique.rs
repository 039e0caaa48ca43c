//! The unique indexes that a writer keeps, and the one that `get_by` may use.

use super::entry::{Catalog, Entry, EntryForm, State};
use super::view::ModelView;
use crate::error::{Error, ErrorKind};
use crate::model::description::Model;
use crate::model::unique::{Input, Unique};
use crate::model::upkeep::Step;
use crate::wire::time::Micros;

impl Entry {
    pub fn is_unique(&self) -> bool {
        matches!(self.form, EntryForm::Unique | EntryForm::UniqueIgnoringCase)
    }

    /// The properties that a unique index is computed from.
    pub fn inputs(&self) -> impl Iterator<Item = &Step> {
        self.path.iter().chain(&self.within)
    }

    /// The error for a `get_by` that needs this entry of the model's.
    pub fn unique_not_ready(&self, kind: &str) -> Error {
        let property = self.property();
        let message = format!(
            "the unique index on {property:?} of {kind:?} has not been built for the entities that \
             are read, so `get_by` could miss one: run `db.reindex::<{kind}>(name)` to its end on \
             the root handle"
        );
        Error::new(ErrorKind::IndexNotReady, message).with_property(property)
    }
}

impl Catalog {
    /// The model's own unique indexes, and then the others that are listed.
    pub(super) fn uniques(&self, model: &Model, declared: &[Entry]) -> Vec<Unique> {
        let others = self.entries.iter().filter(|entry| {
            entry.is_understood()
                && entry.state != State::Stripping
                && !declared.iter().any(|own| own.is_same_index(entry))
        });
        declared.iter().chain(others).filter_map(|entry| self.unique(entry, model)).collect()
    }

    /// How `model` computes the entry, if that is of a unique index.
    pub fn unique(&self, entry: &Entry, model: &Model) -> Option<Unique> {
        let field = model.fields_along(&entry.path, self).first().map(|field| field.name);
        entry.is_unique().then(|| Unique {
            property: field.map_or_else(|| entry.property(), str::to_owned),
            inputs: entry.inputs().map(|step| self.input(step, model)).collect(),
            ignores_case: entry.form == EntryForm::UniqueIgnoringCase,
        })
    }

    fn input(&self, step: &Step, model: &Model) -> Input {
        let mut names = self.names_of(&[], &step.name);
        let field = model.fields.iter().find(|field| field.name == step.name);
        for &alias in field.iter().flat_map(|field| field.aliases) {
            if !names.iter().any(|name| name == alias) {
                names.insert(0, alias.to_owned());
            }
        }
        let retired = self.entries.iter().filter(|entry| entry.state == State::Retired);
        let retired: Vec<_> = retired.filter_map(Entry::old_property).collect();
        names.retain(|name| !retired.contains(name));
        Input { step: step.clone(), names }
    }
}

impl ModelView {
    /// How the model computes the entry, if that is of a unique index.
    pub fn unique(&self, entry: &Entry) -> Option<Unique> {
        self.catalog().unwrap_or(&Catalog::default()).unique(entry, self.model)
    }

    /// The index that was complete at `read_time` for the model's entry `own`. While a field is being
    /// renamed, that is the one on its old name.
    pub fn ready_unique(&self, own: &Entry, read_time: Option<Micros>) -> Option<Unique> {
        let catalog = self.catalog()?;
        let declared = catalog.unique(own, self.model)?;
        let is_on_same_fields = |entry: &Entry| {
            entry.within.len() == own.within.len()
                && entry
                    .inputs()
                    .zip(&declared.inputs)
                    .all(|(it, own)| own.names.contains(&it.name))
        };
        let is_ready = |entry: &Entry| {
            entry.state == State::Ready
                && read_time.is_none_or(|time| entry.since.map(Micros::of) <= Some(time))
                && !self.model.has_other_type(entry, catalog)
        };
        let mut entries = catalog.entries.iter().filter(|entry| entry.form == own.form);
        catalog.unique(entries.find(|it| is_on_same_fields(it) && is_ready(it))?, self.model)
    }
}
