//! Reads a sample of a kind, and keeps what `profile` and `model` need of it, in bounded memory.

pub mod blob;
pub mod sequence;
mod shape;

use std::collections::{BTreeMap, BTreeSet};

pub use shape::{Members, Shape, Type, is_new_name};
use typed_datastore::dump::{RawData, RawEntity, RawProperties, RawValue};
use typed_datastore::{Datastore, Key, KeyId, Kind, Record, Stored, Value};

use self::blob::Mark;
use self::shape::{Place, list, named, split_dotted};
use crate::args::Sample;
use crate::failure::{Failure, Result, Status};
use crate::{progress, show};

/// The property in which NDB's `PolyModel` lists an entity's classes.
pub const CLASS: &str = "class";

const KEYS_PER_LOOKUP: usize = 100;
const MAX_SHAPES: usize = 10_000;
const MAX_ROOTS: usize = 1000;
const MAX_PARENTS: usize = 20;
const MAX_CLASSES: usize = 200;

pub struct Survey {
    pub kind: Kind,
    /// Whether it read the whole kind.
    pub is_complete: bool,
    pub members: Members,
    /// How many entities have a parent of each kind, or none.
    pub parents: BTreeMap<Option<String>, u64>,
    /// The first steps of some keys, which decide where in the key space they lie.
    pub roots: BTreeSet<Key<Record>>,
    /// By their own names, of which `None` is that of the entities without one. It is empty unless
    /// each `class` property is as NDB's `PolyModel` writes it.
    pub classes: BTreeMap<Option<String>, Class>,
    pub total_size: usize,
    pub largest: Option<(usize, Key<Record>)>,
    pub most_entries: Option<IndexEntries>,
    /// A key with a `/` in a name, or a negative ID.
    pub illegal_key: Option<Key<Record>>,
    is_polymodel: bool,
    room: usize,
}

#[derive(Default, Clone)]
pub struct Class {
    /// The classes between the kind and this one.
    pub extends: Vec<String>,
    pub entities: u64,
    pub names: BTreeSet<String>,
}

/// What one composite index on an entity's two longest indexed lists would hold for it.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct IndexEntries {
    pub count: usize,
    pub lists: Vec<String>,
    pub key: Key<Record>,
}

impl Survey {
    pub async fn of(db: &Datastore, kind: Kind, sample: &Sample) -> Result<Self> {
        let bar = progress::bar("Reading");
        let mut survey = Self::new(kind.clone());
        if sample.all {
            let mut entities = db.records(&kind).stream();
            while let Some(entity) = entities.try_next().await? {
                survey.add(&entity)?;
                bar.inc(1);
            }
        } else {
            let keys = db.sample_keys(&kind, sample.size.get()).await?;
            survey.is_complete = keys.len() < sample.size.get();
            for keys in keys.chunks(KEYS_PER_LOOKUP) {
                db.get_all(keys).await?.iter().flatten().try_for_each(|it| survey.add(it))?;
                bar.inc(keys.len() as u64);
            }
        }
        if survey.members.entities == 0 {
            let place = show::namespace(db.namespace_name());
            let message = format!("there is no entity of the kind {:?} in {place}", kind.as_str());
            return Err(Failure::new(Status::NotFound, message));
        }
        if !survey.is_polymodel || survey.classes.keys().all(Option::is_none) {
            survey.classes.clear();
        }
        Ok(survey)
    }

    fn new(kind: Kind) -> Self {
        Self {
            kind,
            is_complete: true,
            members: Members::default(),
            parents: BTreeMap::new(),
            roots: BTreeSet::new(),
            classes: BTreeMap::new(),
            total_size: 0,
            largest: None,
            most_entries: None,
            illegal_key: None,
            is_polymodel: true,
            room: MAX_SHAPES,
        }
    }

    /// Such as "all 12 entities".
    pub fn extent(&self) -> String {
        let entities = show::entities(self.members.entities);
        match (self.is_complete, self.members.entities) {
            (true, 1) => "its only entity".to_owned(),
            (true, _) => format!("all {entities}"),
            (false, _) => format!("a sample of {entities}"),
        }
    }

    fn add(&mut self, stored: &Stored<Record>) -> Result {
        let entity = RawEntity::from(stored);
        let key = entity.key();
        let properties = entity.properties()?;
        let size = entity.size()?;
        let place =
            Place { depth: 0, is_indexed: true, mark: Mark::None, created: stored.create_time() };
        self.members.add(named(&properties), place, &mut self.room);
        self.add_key(key);
        self.is_polymodel = self.is_polymodel && self.add_class(&properties).is_some();
        self.total_size += size;
        self.largest = self.largest.take().max(Some((size, key.clone())));
        self.most_entries = self.most_entries.take().max(Some(IndexEntries::of(key, &properties)));
        Ok(())
    }

    fn add_key(&mut self, key: &Key<Record>) {
        let parent = key.ancestors().next().map(|parent| parent.kind().to_owned());
        if self.parents.len() < MAX_PARENTS || self.parents.contains_key(&parent) {
            *self.parents.entry(parent).or_default() += 1;
        }
        if self.roots.len() < MAX_ROOTS {
            self.roots.insert(key.ancestors().last().unwrap_or(key.clone()));
        }
        let is_illegal = key.name().is_some_and(|name| KeyId::from_name(name).is_err())
            || key.id().is_some_and(|id| KeyId::from_id(id).is_err());
        if is_illegal {
            self.illegal_key.get_or_insert(key.clone());
        }
    }

    /// `None` if its `class` is no list of classes that starts with the kind.
    fn add_class(&mut self, properties: &RawProperties) -> Option<()> {
        let text = |it: &RawValue| match &it.data {
            RawData::Single(Value::String(text)) if !text.is_empty() => Some(text.clone()),
            _ => None,
        };
        let mut chain = Vec::new();
        if let Some(classes) = properties.get(CLASS) {
            chain = list(classes)?.iter().map(text).collect::<Option<_>>()?;
            chain.first().filter(|first| *first == self.kind.as_str())?;
        }
        let own = chain.pop();
        let extends = chain.into_iter().skip(1).collect();
        let class = self.classes.entry(own).or_insert(Class { extends, ..Class::default() });
        let names = properties.keys().map(|name| split_dotted(name).map_or(&**name, |it| it.0));
        class
            .names
            .extend(names.filter(|it| self.members.shapes.contains_key(*it)).map(String::from));
        class.entities += 1;
        (self.classes.len() <= MAX_CLASSES).then_some(())
    }
}

impl IndexEntries {
    fn of(key: &Key<Record>, properties: &RawProperties) -> Self {
        let mut counts = BTreeMap::new();
        for (name, value) in properties {
            count_indexed(&mut counts, name, value);
        }
        let mut lists = Vec::from_iter(counts.into_iter().filter(|(_, count)| *count > 1));
        lists.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
        lists.truncate(2);
        let count = lists.iter().map(|(_, count)| count).product();
        Self { count, lists: lists.into_iter().map(|(path, _)| path).collect(), key: key.clone() }
    }
}

fn count_indexed(counts: &mut BTreeMap<String, usize>, path: &str, value: &RawValue) {
    match &value.data {
        _ if !value.is_indexed => {}
        RawData::Single(_) => *counts.entry(path.to_owned()).or_default() += 1,
        RawData::List(elements) => elements.iter().for_each(|it| count_indexed(counts, path, it)),
        RawData::Entity(members) => {
            members
                .iter()
                .for_each(|(name, it)| count_indexed(counts, &format!("{path}.{name}"), it));
        }
    }
}
