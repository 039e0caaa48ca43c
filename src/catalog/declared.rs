//! The entries that a model would have in its kind's catalog.

use std::time::{Duration, SystemTime};

use super::entry::{Catalog, Entry, EntryForm, Nulls, State};
use crate::model::Value;
use crate::model::codec::write::WriteContext;
use crate::model::companion::CompanionKind;
use crate::model::description::Model;
use crate::model::entity::{FieldInfo, Index};
use crate::model::upkeep::{Missing, Step, StoredType};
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
            let mut entry = Entry { other, shards, ..entry(&[field], form) };
            // Then a later model can give the field a default, and go on using this index.
            if entry.form != EntryForm::Expiry && !field.form.nullable {
                entry.nulls = Nulls::Refused;
            }
            entries.push(entry);
        }
        entries.extend(self.unique_entries());
        entries
    }

    pub fn unique_entries(&self) -> impl Iterator<Item = Entry> {
        let field = |name: &str| self.fields.iter().find(|field| field.name == name);
        self.uniques.iter().filter_map(move |unique| {
            let form =
                if unique.ignores_case { EntryForm::UniqueIgnoringCase } else { EntryForm::Unique };
            let within = unique.scope.iter().filter_map(|name| field(name)).map(step).collect();
            Some(Entry { within, ..entry(&[field(unique.field)?], form) })
        })
    }

    /// Whether it has a field with this path, not counting aliases.
    pub(super) fn has_field(&self, property: &str) -> bool {
        fn has(fields: &[FieldInfo], path: &str) -> bool {
            fields.iter().any(|field| match path.strip_prefix(field.name) {
                Some("") => true,
                Some(rest) => rest
                    .strip_prefix('.')
                    .zip(field.form.fields)
                    .is_some_and(|(rest, inner)| has(inner(), rest)),
                None => false,
            })
        }
        has(self.fields, property)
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
            fields = field.form.fields.map_or(&[], |fields| fields());
        }
        found
    }

    /// Whether it reads null as a default, and the entry's companions may hold nulls. They sort those
    /// first, wherever the default stands.
    pub(super) fn misses_nulls_in(&self, entry: &Entry, catalog: &Catalog) -> bool {
        let has_default = |field: &FieldInfo| field.default.is_some() && !field.form.nullable;
        matches!(entry.form, EntryForm::Sharded | EntryForm::Scoped)
            && entry.nulls != Nulls::Refused
            && self.fields_along(&entry.path, catalog).pop().is_some_and(has_default)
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
        if let Some(inner) = field.form.fields {
            add_fields(entries, path, inner());
        }
        path.pop();
    }
}

fn is_same_field(one: &FieldInfo, other: &FieldInfo) -> bool {
    let members = |field: &FieldInfo| {
        field.form.fields.map(|it| Vec::from_iter(it().iter().map(|it| it.name)))
    };
    one.name == other.name && members(one) == members(other)
}

fn entry(path: &[&'static FieldInfo], form: EntryForm) -> Entry {
    let field = path.last();
    let reads_null_as_default =
        field.is_some_and(|it| it.default.is_some() && !it.form.nullable && !it.form.list);
    Entry {
        path: path.iter().map(|field| step(field)).collect(),
        form,
        other: None,
        within: Vec::new(),
        shards: None,
        stored_type: field.map_or(StoredType::Other, |field| StoredType::of(field.form)),
        nulls: if reads_null_as_default { Nulls::Refused } else { Nulls::Allowed },
        state: State::Ready,
        since: None,
    }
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
