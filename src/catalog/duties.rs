//! What a model's writes must do to keep all that the catalog lists.

use super::entry::{Catalog, Entry, EntryForm, State};
use crate::model::description::Model;
use crate::model::entity::FieldInfo;
use crate::model::upkeep::{
    Duties, IndexAction, IndexDuty, Mirror, Missing, Step, StoredType, ValueRule,
};

impl Entry {
    /// The duty to do `action` about this entry's property.
    pub fn duty(&self, action: IndexAction) -> IndexDuty {
        let rule = ValueRule { stored_type: self.stored_type.clone(), writers_tag: None };
        IndexDuty { path: self.path.clone(), rule, action }
    }

    /// The duty to have a value for the scope, which its companion is computed from.
    fn scope_duty(&self) -> Option<IndexDuty> {
        let rule = ValueRule { stored_type: StoredType::Other, writers_tag: None };
        let is_kept = self.form == EntryForm::Scoped && self.state != State::Stripping;
        is_kept.then(|| IndexDuty { path: self.within.clone(), rule, action: IndexAction::Fill })
    }

    /// Whether a model whose entry for this index is `own` keeps it by itself.
    fn is_kept_by(&self, own: &Self) -> bool {
        let differs = |(listed, own): (&Step, &Step)| {
            listed.lacks_nulls_of(own)
                || listed.lacks_variant_of(own)
                || listed.has_variant_beyond(own)
        };
        own.stored_type == self.stored_type && !self.steps_beside(own).any(differs)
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
            let is_kept = own.is_some_and(|own| entry.is_kept_by(own));
            // A shared model adds nothing to what it did not edit, and a mirror may replace any value.
            if is_kept && !model.shared && mirrors.is_empty() {
                continue;
            }
            let action = match entry.state {
                State::Stripping if own.is_some() => None,
                State::Stripping => entry.companion().map(IndexAction::Remove),
                _ => entry.upkeep(),
            };
            indexes.extend(entry.scope_duty());
            let fields = model.fields_along(&entry.path, self);
            indexes.extend(action.map(|action| {
                let mut duty = entry.duty(action);
                duty.rule.writers_tag =
                    fields.get(entry.path.len().saturating_sub(1)).and_then(|it| it.form.tag);
                duty
            }));
        }
        let uniques = self.uniques(model, declared);
        Duties { mirrors, indexes, strays: None, uniques, uncomputable: self.uncomputable(model) }
    }

    /// A `Record` has every property, and is trusted with them.
    fn uncomputable(&self, model: &Model) -> Option<String> {
        let lacks = |path: &[Step]| {
            model.first_lacking(path, self).is_some_and(|step| step.missing == Missing::Computed)
        };
        let mut kept = self.entries.iter().filter(|entry| entry.state != State::Stripping);
        kept.find(|entry| !model.kind.is_empty() && lacks(&entry.path)).map(Entry::property)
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
            mirrors.push(Mirror {
                retired: Vec::from_iter(retired),
                ..self.mirror(parents, &last.name, model)
            });
        }
        mirrors.sort_by_key(|mirror| mirror.parents.len());
        mirrors
    }

    /// For the property `name` below `parents`, with the names that only the model knows for it yet.
    fn mirror(&self, parents: &[Step], name: &str, model: &Model) -> Mirror {
        let mut names = self.names_of(parents, name);
        let outer = model.fields_along(parents, self);
        let siblings = match outer.last() {
            _ if outer.len() < parents.len() => &[],
            Some(parent) => parent.form.members(),
            None => model.fields,
        };
        let is_named = |field: &&FieldInfo| {
            names.iter().any(|it| it == field.name || field.aliases.contains(&&**it))
        };
        let mut fields = Vec::from_iter(siblings.iter().filter(is_named));
        fields.sort_by_key(|field| {
            names.iter().position(|it| it == field.name).unwrap_or(usize::MAX)
        });
        let written = fields.pop();
        if let Some(field) = written {
            let older =
                field.aliases.iter().rev().filter(|alias| !names.iter().any(|it| it == *alias));
            names.splice(..0, Vec::from_iter(older.map(|alias| (*alias).to_owned())));
            if !names.iter().any(|it| it == field.name) {
                names.push(field.name.to_owned());
            }
        }
        let name_of = |field: &FieldInfo| field.name.to_owned();
        let reused = fields.pop().map(name_of);
        Mirror {
            parents: parents.to_vec(),
            names,
            retired: Vec::new(),
            written: written.map(name_of),
            reused,
        }
    }
}
