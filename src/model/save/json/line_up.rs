//! Lines stored JSON up with what its type makes of it.
//!
//! serde has no schema to ask. A stored member that the type does not write may be undeclared, or
//! it may be an alias, or a `None` that is skipped. And a set puts its elements in its own order.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::{HashMap, HashSet};

use super::document::{Document, Members};
use super::read_back;
use crate::model::ValueError;
use crate::model::codec::json::{Collections, RewriteJson};

/// How often one value may be read again to learn what its type declares.
const MAX_PROBES: usize = 200;
/// A name that no struct has, and a value that no field takes for its default.
const PROBE_NAME: &str = "\0";
const PROBE_VALUE: &str = r#"[[{"\u0000":[]}]]"#;

/// Stands for the names that an object has as its type writes it.
type Shape = usize;
/// A member that objects of one shape are stored with, and are not written with.
type Extra = (Shape, String);

/// `stored`, changed so that each part is where it is in `base`, and all else in it is undeclared.
pub(in crate::model::save) fn line_up(
    stored: &[u8],
    base: &Document,
    rewrite: RewriteJson,
) -> Result<Document, ValueError> {
    let mut document = Document::parse(stored)?;
    if document == *base || !base.holds_object() {
        return Ok(document);
    }
    let collections = rewrite(stored)?.collections;
    let mut prober = Prober { base, rewrite, shapes: HashMap::default(), probes: 0 };
    loop {
        let mut extras = BTreeSet::new();
        each_object(&mut document, base, collections, &mut |stored, base| {
            let shape = prober.shape(base);
            let names = stored.keys().filter(|name| !base.contains_key(*name));
            extras.extend(names.map(|name| (shape, name.clone())));
            Ok(())
        })?;
        let declared = prober.declared_among(Vec::from_iter(extras))?;
        if declared.is_empty() {
            return Ok(document);
        }
        // A member that gets its current name may hold more, so this goes round again.
        each_object(&mut document, base, collections, &mut |stored, base| {
            let shape = prober.shape(base);
            rename(stored, base, |name| declared.contains(&(shape, name.to_owned())))
        })?;
    }
}

fn unclear(what: &str) -> ValueError {
    ValueError::custom(format!(
        "{what}, so members that its type does not declare could be lost: give the type a \
         `#[serde(flatten)]` map for them, or replace the entity with `put`"
    ))
}

type Visit<'v> = dyn FnMut(&mut Members, &Members) -> Result<(), ValueError> + 'v;

/// Visits each stored object with its counterpart, inner ones first, and puts arrays in order.
fn each_object(
    stored: &mut Document,
    base: &Document,
    collections: Collections,
    visit: &mut Visit<'_>,
) -> Result<(), ValueError> {
    match (stored, base) {
        (Document::Object(stored), Document::Object(base)) => {
            for (name, base) in base {
                if let Some(stored) = stored.get_mut(name) {
                    each_object(stored, base, collections, visit)?;
                }
            }
            visit(stored, base)
        }
        (Document::Array(stored), Document::Array(elements)) if base.holds_object() => {
            put_in_order(stored, elements, collections)?;
            let mut pairs = stored.iter_mut().zip(elements);
            pairs.try_for_each(|(stored, base)| each_object(stored, base, collections, visit))
        }
        _ => Ok(()),
    }
}

fn put_in_order(
    stored: &mut Vec<Document>,
    base: &[Document],
    collections: Collections,
) -> Result<(), ValueError> {
    if let Some(order) = order_of(stored, base, collections) {
        let mut elements = Vec::from_iter(stored.drain(..).map(Some));
        stored.extend(order.into_iter().filter_map(|at| elements[at].take()));
    } else if all_names(stored).is_subset(&all_names(base)) {
        *stored = base.to_vec();
    } else {
        return Err(unclear(
            "its type drops or reorders the elements of a list when it reads them",
        ));
    }
    Ok(())
}

/// For each element of `base`, the position of the stored one that it was read from.
fn order_of(
    stored: &[Document],
    base: &[Document],
    collections: Collections,
) -> Option<Vec<usize>> {
    if stored.len() != base.len() {
        return None;
    }
    // Only a member that is written as it was stored can tell the elements apart.
    let stored_columns = columns(stored);
    let mut unaltered = columns(base);
    unaltered.retain(|name, values| stored_columns.get(name) == Some(values));
    let marks =
        |element| Vec::from_iter(scalars(element).filter(|(name, _)| unaltered.contains_key(name)));
    let stored = Vec::from_iter(stored.iter().map(marks));
    let base = Vec::from_iter(base.iter().map(marks));
    let positions = HashMap::from_iter(stored.iter().zip(0..));
    if stored == base && collections == Collections::Lists {
        Some(Vec::from_iter(0..base.len()))
    } else if positions.len() == stored.len() {
        let order: Vec<usize> =
            base.iter().map(|it| positions.get(it).copied()).collect::<Option<_>>()?;
        (HashSet::from_iter(&order).len() == order.len()).then_some(order)
    } else {
        None
    }
}

fn scalars(element: &Document) -> impl Iterator<Item = (&str, &str)> {
    let members = if let Document::Object(members) = element { Some(members) } else { None };
    members.into_iter().flatten().filter_map(|(name, member)| match member {
        Document::Text(text) => Some((name.as_str(), text.as_str())),
        _ => None,
    })
}

/// The values that each scalar member has in these elements, sorted.
fn columns(elements: &[Document]) -> BTreeMap<&str, Vec<&str>> {
    let mut columns = BTreeMap::<_, Vec<_>>::new();
    for (name, value) in elements.iter().flat_map(scalars) {
        columns.entry(name).or_default().push(value);
    }
    columns.values_mut().for_each(|values| values.sort_unstable());
    columns
}

/// The names of members, at any depth.
fn all_names(elements: &[Document]) -> HashSet<&str> {
    let mut names = HashSet::default();
    let mut pending = Vec::from_iter(elements);
    while let Some(document) = pending.pop() {
        match document {
            Document::Text(_) => {}
            Document::Array(elements) => pending.extend(elements),
            Document::Object(members) => {
                names.extend(members.keys().map(String::as_str));
                pending.extend(members.values());
            }
        }
    }
    names
}

/// Removes the members that the type reads and does not write by that name. One that may hold
/// undeclared members of its own gets the name that it is written by.
fn rename(
    stored: &mut Members,
    base: &Members,
    is_declared: impl Fn(&str) -> bool,
) -> Result<(), ValueError> {
    let is_old = |name: &String, _: &mut Document| !base.contains_key(name) && is_declared(name);
    let mut old = Vec::from_iter(stored.extract_if(.., is_old).map(|(_, member)| member));
    let new = Vec::from_iter(
        base.iter().filter(|(name, it)| !stored.contains_key(*name) && it.holds_object()),
    );
    old.retain(Document::holds_object);
    if let ([_], [(name, _)]) = (&old[..], &new[..]) {
        stored.extend(old.pop().map(|member| (name.to_string(), member)));
        return Ok(());
    }
    let new = Vec::from_iter(new.into_iter().map(|(_, member)| member.clone()));
    if new.is_empty() || all_names(&old).is_subset(&all_names(&new)) {
        return Ok(());
    }
    Err(unclear("its type reads several objects under other names than it writes"))
}

/// Learns whether the type reads a member, by giving it one and seeing whether that shows.
struct Prober<'b> {
    base: &'b Document,
    rewrite: RewriteJson,
    shapes: HashMap<Vec<String>, Shape>,
    probes: usize,
}

impl Prober<'_> {
    fn shape(&mut self, object: &Members) -> Shape {
        let next = self.shapes.len();
        *self.shapes.entry(object.keys().cloned().collect()).or_insert(next)
    }

    fn declared_among(&mut self, extras: Vec<Extra>) -> Result<BTreeSet<Extra>, ValueError> {
        if extras.is_empty() {
            return Ok(BTreeSet::new());
        }
        let plain = read_back(self.base, self.rewrite);
        if !self.reads_any(&extras, &plain)? {
            return Ok(BTreeSet::new());
        }
        // A map reads every name, so its keys need not be tried one by one.
        let mut any_name =
            Vec::from_iter(extras.iter().map(|(shape, _)| (*shape, PROBE_NAME.to_owned())));
        any_name.dedup();
        let maps = HashSet::from_iter(
            self.read_among(&any_name, &plain)?.into_iter().map(|(shape, _)| shape),
        );
        let (keys, names): (Vec<_>, Vec<_>) =
            extras.into_iter().partition(|(shape, _)| maps.contains(shape));
        Ok(keys.into_iter().chain(self.read_among(&names, &plain)?).collect())
    }

    /// Those of `extras` that the type reads, by bisection.
    fn read_among(
        &mut self,
        extras: &[Extra],
        plain: &Option<Document>,
    ) -> Result<Vec<Extra>, ValueError> {
        if extras.is_empty() || !self.reads_any(extras, plain)? {
            return Ok(Vec::new());
        }
        if extras.len() == 1 {
            return Ok(extras.to_vec());
        }
        let (first, second) = extras.split_at(extras.len() / 2);
        Ok([self.read_among(first, plain)?, self.read_among(second, plain)?].concat())
    }

    fn reads_any(
        &mut self,
        extras: &[Extra],
        plain: &Option<Document>,
    ) -> Result<bool, ValueError> {
        self.probes += 1;
        if self.probes > MAX_PROBES {
            return Err(unclear("its type reads too many members that it does not write"));
        }
        let mut probe = self.base.clone();
        self.add_members(&mut probe, extras);
        Ok(read_back(&probe, self.rewrite) != *plain)
    }

    /// `extras` are sorted. Each goes into the first object of its shape.
    fn add_members(&mut self, document: &mut Document, extras: &[Extra]) {
        let groups = extras.chunk_by(|one, other| one.0 == other.0);
        let mut waiting = HashMap::from_iter(groups.map(|group| (group[0].0, group)));
        let mut pending = vec![document];
        while let Some(document) = pending.pop() {
            match document {
                Document::Text(_) => {}
                Document::Array(elements) => pending.extend(elements),
                Document::Object(members) => {
                    for (_, name) in waiting.remove(&self.shape(members)).unwrap_or_default() {
                        members.insert(name.clone(), Document::Text(PROBE_VALUE.to_owned()));
                    }
                    pending.extend(members.values_mut());
                }
            }
        }
    }
}
