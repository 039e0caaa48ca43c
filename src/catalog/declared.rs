//! The entries that a model would have in its kind's catalog.

use std::time::{Duration, SystemTime};

use super::entry::{Catalog, Entry, EntryForm, State};
use crate::model::Value;
use crate::model::codec::write::WriteContext;
use crate::model::companion::CompanionKind;
use crate::model::description::Model;
use crate::model::entity::{FieldInfo, Index};
use crate::model::upkeep::{Missing, Nulls, Step, StoredType};
use crate::wire::partition::Partition;

impl Model {
    /// Its indexes and aliases, as ready entries.
    pub fn entries(&self) -> Vec<Entry> {
        let mut entries = Vec::new();
        add_fields(&mut entries, &mut Vec::new(), self.fields);
        for companion in self.companions {
            let Some(field) = self.fields.iter().find(|it| it.name == companion.field) else {
                continue;
            };
            let (form, other, shards) = match companion.kind {
                CompanionKind::Shards(count) => (EntryForm::Sharded, None, Some(count)),
                CompanionKind::Scope(scope) => (EntryForm::Scoped, Some(scope.to_owned()), None),
                CompanionKind::Expiry(count) => (EntryForm::Expiry, None, Some(count)),
            };
            let scope = self.fields.iter().filter(|it| Some(it.name) == other.as_deref());
            let within = scope.map(strict_step).collect();
            let path =
                vec![if form == EntryForm::Expiry { step(field) } else { strict_step(field) }];
            entries.push(Entry { path, other, within, shards, ..entry(&[field], form) });
        }
        entries.extend(self.unique_entries());
        if self.computes {
            let indexes = entries.iter_mut().filter(|entry| entry.form != EntryForm::Alias);
            indexes.for_each(|entry| self.require_inputs(entry));
        }
        entries
    }

    /// A writer that lacks one of the entry's fields cannot know what `before_write` would put there.
    fn require_inputs(&self, entry: &mut Entry) {
        let fields = self.fields_along(&entry.path, &Catalog::default());
        // An empty list under dotted names leaves no property, so nobody can be asked for one.
        if fields.iter().any(|field| field.dotted) {
            return;
        }
        let steps = entry.path.iter_mut().chain(&mut entry.within);
        steps
            .filter(|step| step.missing != Missing::Each)
            .for_each(|it| it.require(Missing::Computed));
    }

    pub fn unique_entries(&self) -> impl Iterator<Item = Entry> {
        let field = |name: &str| self.fields.iter().find(|field| field.name == name);
        self.uniques.iter().filter_map(move |unique| {
            let form =
                if unique.ignores_case { EntryForm::UniqueIgnoringCase } else { EntryForm::Unique };
            let within = unique.scope.iter().filter_map(|name| field(name)).map(step).collect();
            let field = field(unique.field)?;
            let mut entry = Entry { within, ..entry(&[field], form) };
            // With no scope, only one entity could have the default.
            let is_some = |default: fn() -> _| !matches!(default(), Ok(Value::Null));
            if unique.scope.is_empty() && field.default.is_some_and(is_some) {
                entry.path.iter_mut().for_each(|step| step.require(Missing::Refuse));
            }
            Some(entry)
        })
    }

    /// Whether it has a field with this path, not counting aliases.
    pub(super) fn has_field(&self, property: &str) -> bool {
        fn has(fields: &[FieldInfo], path: &str) -> bool {
            fields.iter().any(|field| match path.strip_prefix(field.name) {
                Some("") => true,
                Some(rest) => {
                    rest.strip_prefix('.').is_some_and(|it| has(field.form.members(), it))
                }
                None => false,
            })
        }
        has(self.fields, property)
    }

    /// The first step of `path` that it has no field for, unless that belongs to a variant.
    pub(super) fn first_lacking<'a>(
        &self,
        path: &'a [Step],
        catalog: &Catalog,
    ) -> Option<&'a Step> {
        path.get(self.fields_along(path, catalog).len()).filter(|step| step.tag.is_none())
    }

    /// Its fields along `path`, for as far as it has them under any name that it or the catalog knows.
    pub(super) fn fields_along(&self, path: &[Step], catalog: &Catalog) -> Vec<&'static FieldInfo> {
        let mut found = Vec::new();
        let mut fields = self.fields;
        for (depth, step) in path.iter().enumerate() {
            let names = catalog.names_of(&path[..depth], &step.name);
            let is_it = |field: &&FieldInfo| {
                names.iter().any(|it| *it == field.name || field.aliases.contains(&&**it))
            };
            let Some(field) = fields.iter().find(is_it) else { break };
            found.push(field);
            fields = field.form.members();
        }
        found
    }

    /// Whether it reads as a default a null that the entry may have, where no query can make up for
    /// that: in a struct around the property, in a scope, or in a companion, which sorts it first.
    pub(super) fn misses_nulls_in(&self, entry: &Entry, catalog: &Catalog) -> bool {
        let misses = |path: &[Step], count: usize| {
            let mut steps = path.iter().zip(self.fields_along(path, catalog)).take(count);
            steps.any(|(step, field)| step.nulls != Nulls::Refused && reads_null_as_default(field))
        };
        match entry.form {
            EntryForm::Plain => misses(&entry.path, entry.path.len().saturating_sub(1)),
            EntryForm::Sharded | EntryForm::Scoped => {
                misses(&entry.path, 1) || misses(&entry.within, 1)
            }
            _ => false,
        }
    }

    /// Whether `test` holds for any of the entry's steps and its own for that property.
    pub(super) fn has_step(
        &self,
        entry: &Entry,
        catalog: &Catalog,
        test: fn(&Step, &Step) -> bool,
    ) -> bool {
        let mut steps = entry.path.iter().zip(self.fields_along(&entry.path, catalog));
        steps.any(|(listed, field)| test(listed, &step(field)))
    }

    /// Whether it stores something else at the entry's path than the entry says.
    pub(super) fn has_other_type(&self, entry: &Entry, catalog: &Catalog) -> bool {
        let fields = self.fields_along(&entry.path, catalog);
        let Some(stored_type) = fields.last().map(|field| StoredType::of(field.form)) else {
            return false;
        };
        let listed =
            if fields.len() == entry.path.len() { &entry.stored_type } else { &StoredType::Entity };
        entry.form != EntryForm::Alias && stored_type != *listed
    }
}

impl Catalog {
    /// All the names of the property `name` below `parents`, oldest first.
    pub(super) fn names_of(&self, parents: &[Step], name: &str) -> Vec<String> {
        let rename = |entry: &Entry| {
            let (new, own_parents) =
                entry.path.split_last().filter(|_| entry.form == EntryForm::Alias)?;
            let is_sibling =
                own_parents.iter().map(|it| &it.name).eq(parents.iter().map(|it| &it.name));
            Some((entry.other.clone().filter(|_| is_sibling)?, new.name.clone()))
        };
        let renames: Vec<_> = self.entries.iter().filter_map(rename).collect();
        let mut names = vec![name.to_owned()];
        while let Some((old, new)) =
            renames.iter().find(|(old, new)| names.contains(old) != names.contains(new))
        {
            match names.iter().position(|name| name == new) {
                Some(position) => names.insert(position, old.clone()),
                None => names.push(new.clone()),
            }
        }
        names
    }
}

fn add_fields(
    entries: &mut Vec<Entry>,
    path: &mut Vec<&'static FieldInfo>,
    fields: &'static [FieldInfo],
) {
    for field in fields {
        // A type that holds itself has no end of paths.
        if path.iter().any(|outer| is_same_field(outer, field)) {
            continue;
        }
        path.push(field);
        for alias in field.aliases.iter().rev() {
            entries
                .push(Entry { other: Some((*alias).to_owned()), ..entry(path, EntryForm::Alias) });
        }
        // A struct itself is in the index only if it is null.
        let has_entries = !field.form.is_embedded() || field.form.nullable;
        if has_entries && path.iter().all(|step| step.index == Index::Yes) {
            entries.push(entry(path, EntryForm::Plain));
        }
        add_fields(entries, path, field.form.members());
        path.pop();
    }
}

fn is_same_field(one: &FieldInfo, other: &FieldInfo) -> bool {
    let members = |field: &FieldInfo| Vec::from_iter(field.form.members().iter().map(|it| it.name));
    one.name == other.name && members(one) == members(other)
}

fn entry(path: &[&'static FieldInfo], form: EntryForm) -> Entry {
    let field = path.last();
    let step_at = |at: usize| match path[at] {
        field if at > 0 && path[at - 1].form.is_map() => {
            Step { missing: Missing::Each, ..step(field) }
        }
        field if at + 1 < path.len() => strict_step(field),
        field => step(field),
    };
    Entry {
        path: (0..path.len()).map(step_at).collect(),
        form,
        other: None,
        within: Vec::new(),
        shards: None,
        stored_type: field.map_or(StoredType::Other, |field| StoredType::of(field.form)),

        state: State::Ready,
        since: None,
    }
}

fn reads_null_as_default(field: &FieldInfo) -> bool {
    field.default.is_some() && !field.form.nullable && !field.form.list
}

/// A step that takes no null unless the field is an `Option`. So a later model can give the field a
/// default, and go on using the index.
fn strict_step(field: &FieldInfo) -> Step {
    let allows_null = field.form.nullable || field.form.list;
    Step { nulls: if allows_null { Nulls::Allowed } else { Nulls::Refused }, ..step(field) }
}

fn step(field: &FieldInfo) -> Step {
    let constant = constant_of(field);
    let missing = match constant {
        Some(_) => Missing::Constant,
        None if field.default.is_none() && (field.form.list || field.form.is_map()) => {
            Missing::Leave
        }
        None => Missing::Refuse,
    };
    let owners = field
        .only_in
        .iter()
        .flat_map(|it| it.owners.iter().map(|&at| it.variants.names[at].to_owned()));
    Step {
        name: field.name.to_owned(),
        missing,
        constant: constant.unwrap_or_default(),
        tag: field.only_in.map(|it| it.tag.name.to_owned()),
        variants: owners.collect(),
        other_variants: field
            .only_in
            .iter()
            .flat_map(|it| it.others())
            .map(str::to_owned)
            .collect(),
        nulls: if reads_null_as_default(field) { Nulls::Refused } else { Nulls::Allowed },
    }
}

/// What the field reads as when it is missing, encoded, if that is always the same.
fn constant_of(field: &FieldInfo) -> Option<Vec<u8>> {
    const NEAR: Duration = Duration::from_secs(366 * 24 * 3600);
    let value = match field.default {
        Some(default) => {
            default().ok().filter(|value| default().is_ok_and(|again| again == *value))?
        }
        None if field.form.nullable => Value::Null,
        None => return None,
    };
    // Two readings of a clock can be equal, and a key means another entity in each namespace.
    let is_now = |time: SystemTime| time.elapsed().unwrap_or_else(|ahead| ahead.duration()) < NEAR;
    if matches!(value, Value::Key(_)) || value.to::<SystemTime>().is_ok_and(is_now) {
        return None;
    }
    WriteContext::plain(&Partition::default()).value(&value, Index::No).ok()
}
