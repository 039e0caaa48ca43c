//! What stands in the way of a model that is to take a kind over from another, as in a migration.

use super::entry::{Entry, EntryForm, State};
use super::view::ModelView;
use crate::model::description::Model;
use crate::model::upkeep::Step;

impl ModelView {
    /// A property that the model lacks, and that a listed index needs in every write.
    pub fn lacking_property(&self) -> Option<String> {
        let catalog = self.catalog()?;
        let lacks =
            |path: &[Step]| self.model.first_lacking(path, catalog).is_some_and(Step::is_required);
        let lacking = |entry: &Entry| match entry.form {
            _ if lacks(&entry.path) => Some(entry.property()),
            EntryForm::Scoped if lacks(&entry.within) => entry.other.clone(),
            _ => None,
        };
        self.kept_entries().find_map(lacking)
    }

    /// A property with a listed unique index that neither the model nor `other` declares.
    pub fn undeclared_unique(&self, other: &Model) -> Option<String> {
        let declared = Vec::from_iter(self.model.unique_entries().chain(other.unique_entries()));
        let mut listed = self.kept_entries().filter(|entry| entry.is_unique());
        listed.find(|it| !declared.iter().any(|own| own.is_same_index(it))).map(Entry::property)
    }

    /// The indexes that every writer must keep.
    fn kept_entries(&self) -> impl Iterator<Item = &Entry> {
        let entries = self.catalog().into_iter().flat_map(|catalog| &catalog.entries);
        entries.filter(|entry| entry.state != State::Stripping && entry.upkeep().is_some())
    }

    /// A property on which the model declares an index that the kind has not built.
    pub fn unbuilt_property(&self) -> Option<String> {
        let is_built = |own: &Entry| match self.catalog() {
            _ if own.is_unique() => self.ready_unique(own, None).is_some(),
            Some(catalog) => catalog.find(own).is_some_and(|listed| {
                matches!(listed.state, State::Ready | State::Adopting)
                    && listed.stored_type == own.stored_type
            }),
            None => true,
        };
        let mut indexes = self.declared.iter().filter(|own| own.form != EntryForm::Alias);
        indexes.find(|own| !is_built(own)).map(Entry::property)
    }
}
