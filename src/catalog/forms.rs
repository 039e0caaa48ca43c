//! Which indexes a query may use, and the query in each form that they allow.

use super::entry::{Catalog, Entry, EntryForm, State};
use super::view::ModelView;
use crate::error::{Error, ErrorKind};
use crate::model::entity::FieldInfo;
use crate::model::upkeep::{Nulls, Step, StoredType};
use crate::query::filter::{IndexChoice, Target, Test};
use crate::query::path::{FieldPath, Writers};
use crate::query::plan::Spec;
use crate::wire::time::Micros;

/// A query on several fields that each have several forms is tried in no more than this many.
const MAX_FORMS: usize = 64;

/// The indexes that are complete at one read time.
#[derive(Clone, Copy)]
pub(crate) struct ReadyIndexes<'a> {
    view: &'a ModelView,
    catalog: &'a Catalog,
    read_time: Option<Micros>,
}

impl ModelView {
    /// `None` if the kind had no catalog at that time.
    pub fn ready_at(&self, read_time: Option<Micros>) -> Option<ReadyIndexes<'_>> {
        let stored =
            self.stored.as_ref().filter(|it| read_time.is_none_or(|time| it.created <= time))?;
        Some(ReadyIndexes { view: self, catalog: &stored.catalog, read_time })
    }
}

impl<'a> ReadyIndexes<'a> {
    fn is_ready(self, entry: &Entry) -> bool {
        let is_in_time =
            self.read_time.is_none_or(|time| entry.since.map(Micros::of) <= Some(time));
        entry.is_understood()
            && (entry.state == State::Adopting || (entry.state == State::Ready && is_in_time))
            && !self.view.model.has_other_type(entry, self.catalog)
            && !self.view.model.misses_nulls_in(entry, self.catalog)
            && !self.view.model.has_step(entry, self.catalog, Step::lacks_variant_of)
    }

    fn listed(self, index: &str) -> Option<&'a Entry> {
        self.catalog
            .entries
            .iter()
            .find(|entry| entry.index_name().is_some_and(|name| name == index))
    }

    pub fn lists(self, index: &str) -> bool {
        self.listed(index).is_some()
    }

    /// Whether a query may filter, sort or project by the property `index`.
    pub fn allows(self, index: &str) -> bool {
        if let Some(entry) = self.listed(index) {
            return self.is_ready(entry);
        }
        let declared = &self.view.declared;
        if declared.iter().any(|own| own.index_name().is_some_and(|name| name == index)) {
            return self.catalog.is_adopting();
        }
        // It is no index of the model's, or lies deep in a type that holds itself.
        let root = index.split('.').next();
        let mut siblings = declared
            .iter()
            .filter(|own| own.names().next() == root && own.form == EntryForm::Plain);
        siblings.all(|own| self.catalog.find(own).is_some_and(|entry| self.is_ready(entry)))
    }

    /// Whether `index` holds what the model reads. It does not if it has nulls for a default.
    pub fn is_exact(self, index: &str) -> bool {
        let own = self
            .view
            .declared
            .iter()
            .find(|own| own.index_name().is_some_and(|name| name == index));
        let has_nulls = self.listed(index).is_some_and(|entry| entry.nulls() != Nulls::Refused);
        self.allows(index) && !(has_nulls && own.is_some_and(|own| own.nulls() == Nulls::Refused))
    }

    /// The query with its fields read from each index that is ready for them, the declared ones first.
    pub fn forms_of(self, spec: &Spec) -> Vec<Spec> {
        let mut forms = vec![spec.clone()];
        for target in spec.targets() {
            let others = self.stand_ins(&target, spec.fields);
            let in_each = |form: &Spec| {
                Vec::from_iter(others.iter().map(|other| replace(form, &target, other)))
            };
            forms = forms.iter().flat_map(in_each).take(MAX_FORMS).collect();
        }
        forms
    }

    fn stand_ins(self, target: &Target, fields: &'static [FieldInfo]) -> Vec<Target> {
        let entries = self.catalog.entries.iter().filter(|entry| is_on(entry, &target.field));
        let mut found: Vec<_> = entries
            .filter(|entry| self.is_ready(entry))
            .filter_map(|entry| stand_in(entry, target, fields))
            .collect();
        let is_declared =
            |it: &Target| it.field.name == target.field.name && it.index == target.index;
        found.sort_by_key(|it| !is_declared(it));
        // A scope stands for a filter, so no other form has the composite indexes of this one.
        if matches!(target.index, IndexChoice::Scoped(..))
            && found.first().is_some_and(is_declared)
            && self.view.agrees
            && self.view.duties.is_empty()
        {
            found.truncate(1);
        }
        // The planner may need no index for it, and a `Record` may name one that no model has.
        if !found.first().is_some_and(is_declared)
            && (found.is_empty() || self.catalog.is_adopting())
        {
            found.insert(0, target.clone());
        }
        found
    }

    /// The error for a query that has no form without `index`.
    pub fn not_ready(self, kind: &str, index: &str) -> Error {
        let own = self
            .view
            .declared
            .iter()
            .find(|own| own.index_name().is_some_and(|name| name == index));
        let entry = self.listed(index);
        let property = entry.or(own).map_or(index.to_owned(), Entry::property);
        let is_retired = |it: &Entry| {
            it.state == State::Retired && it.old_property().as_ref() == Some(&property)
        };
        if self.catalog.entries.iter().any(is_retired) {
            let message = format!(
                "{property:?} of {kind:?} has been renamed and its index dropped: use a model with the new name"
            );
            return Error::new(ErrorKind::IndexNotReady, message).with_property(&*property);
        }
        let reason = match entry {
            None if own.is_none() => "has been dropped",
            None => "has not been built for the entities that are stored",
            Some(entry) if self.view.model.has_other_type(entry, self.catalog) => {
                "holds another type than the field's"
            }
            Some(entry) if self.view.model.misses_nulls_in(entry, self.catalog) => {
                "holds nulls, which the field reads as its default"
            }
            Some(entry)
                if self.view.model.has_step(entry, self.catalog, Step::lacks_variant_of) =>
            {
                "has not been built for each variant that has the field"
            }
            Some(entry) if entry.is_being_built() => "is still being built",
            Some(entry) if entry.state == State::Ready => {
                "was not yet built at the time that is read"
            }
            Some(_) => "is being removed or replaced",
        };
        let message = format!(
            "the index on {property:?} of {kind:?} {reason}, so the query could miss entities: run \
             `db.reindex::<{kind}>(name)` to its end on the root handle, or accept that with `allow_incomplete()`"
        );
        Error::new(ErrorKind::IndexNotReady, message).with_property(&*property)
    }
}

/// Whether the entry is on this field, under any of its names.
fn is_on(entry: &Entry, field: &FieldPath) -> bool {
    if field.steps.is_empty() {
        return entry.property() == field.name;
    }
    entry.path.len() == field.steps.len()
        && entry
            .names()
            .zip(&field.steps)
            .all(|(name, step)| step.name == name || step.aliases.contains(&name))
}

/// `target`, as read from the entry's index.
fn stand_in(entry: &Entry, target: &Target, fields: &'static [FieldInfo]) -> Option<Target> {
    let index = match (&entry.form, &target.index) {
        (EntryForm::Plain, _) => IndexChoice::Plain,
        (EntryForm::Sharded, _) => IndexChoice::Sharded,
        (EntryForm::Scoped, IndexChoice::Scoped(scope, value)) => {
            let scope = fields.iter().find(|field| field.name == *scope)?;
            let name = [&scope.name]
                .into_iter()
                .chain(scope.aliases)
                .find(|it| Some(**it) == entry.other.as_deref())?;
            IndexChoice::Scoped(name, value.clone())
        }
        _ => return None,
    };
    let mut field = FieldPath { name: entry.property().into(), ..target.field.clone() };
    field.was_optional = entry.nulls() != Nulls::Refused;
    let mut steps = entry.path.iter().zip(&field.steps);
    let is_beyond = |(listed, own): (&Step, &&FieldInfo)| {
        own.only_in
            .is_some_and(|it| it.others().any(|other| listed.variants.iter().any(|it| it == other)))
    };
    // Then the client checks the variant, as it does where other languages write.
    if field.writers == Writers::Library && steps.any(is_beyond) {
        field.writers = Writers::AnyWithDoubles;
    }
    if index != IndexChoice::Plain {
        if entry.stored_type == StoredType::Entity {
            return None;
        }
        field.writers = Writers::Library;
        field.was_optional = false;
    }
    Some(Target { field, index })
}

/// `spec` with `other` in place of `target`.
fn replace(spec: &Spec, target: &Target, other: &Target) -> Spec {
    let mut spec = spec.clone();
    spec.retarget(target, other);
    if let IndexChoice::Scoped(scope, value) = &target.index
        && !matches!(other.index, IndexChoice::Scoped(..))
        && let Some(scope) = spec.fields.iter().find(|field| field.name == *scope)
    {
        spec.filters
            .push(Target::plain(FieldPath::of(scope)).test(Test::Among(vec![value.clone()])));
    }
    spec
}
