//! What the values of each property have been like.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::SystemTime;

use typed_datastore::dump::{RawData, RawProperties, RawValue};
use typed_datastore::{Indexing, Record, Value};

use super::blob::{Blob, Content, Mark};
use super::sequence::looks_like_time;
use crate::show;

/// Names can be users' data, so there may be any number of them, at any depth.
const MAX_NAMES: usize = 1000;
const MAX_DEPTH: usize = 8;
const MAX_INDEXED_BYTES: usize = 1500;
const MAX_TIMELINE: usize = 100;

/// The type of a value that is no list and no null.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Type {
    Boolean,
    Integer,
    Double,
    Timestamp,
    Key,
    String,
    GeoPoint,
    Entity,
    Blob(Blob),
    Unknown,
}

/// The properties of some entities, at the top or embedded. `a.b` counts as a member of `a`.
#[derive(Default)]
pub struct Members {
    pub entities: u64,
    pub shapes: BTreeMap<String, Shape>,
    /// Whether there were names that `shapes` had no room for.
    pub is_partial: bool,
}

#[derive(Default)]
pub struct Shape {
    /// The entities that have the property. Of those, the ones in which it is null, a list, or
    /// stored under dotted names.
    pub present: u64,
    pub nulls: u64,
    pub lists: u64,
    pub dotted: u64,
    /// Whether dotted names were one struct that holds a list, which a list of structs misreads.
    pub has_dotted_list_member: bool,
    /// Whether dotted names stood beside a value of its own, which hides them from a model.
    pub hides_dotted: bool,
    pub total_size: usize,
    pub largest: usize,

    /// The rest is about single values and the elements of lists alike.
    pub types: BTreeMap<Type, u64>,
    pub has_null_element: bool,
    pub values: IndexTally,
    pub null_values: IndexTally,
    pub is_too_long_to_index: bool,
    pub has_integer_beyond_double: bool,
    /// Two are enough to know that there are several.
    pub key_kinds: BTreeSet<String>,
    pub indexed_times: u64,
    /// Some indexed integers, by when their entities were created.
    pub timeline: BTreeMap<SystemTime, i64>,
    pub members: Members,
}

#[derive(Default, Clone, Copy)]
pub struct IndexTally {
    pub indexed: u64,
    pub excluded: u64,
}

/// What lies around a value.
#[derive(Clone, Copy)]
pub struct Place {
    pub depth: usize,
    pub is_indexed: bool,
    pub mark: Mark,
    pub created: Option<SystemTime>,
}

type Named<'a> = (&'a str, &'a RawValue);

/// A name's own value, and the dotted names that start with it.
#[derive(Default)]
struct Group<'a> {
    own: Option<&'a RawValue>,
    dotted: Vec<Named<'a>>,
}

pub fn named(properties: &RawProperties) -> Vec<Named<'_>> {
    properties.iter().map(|(name, value)| (name.as_str(), value)).collect()
}

/// The struct that a dotted name belongs to, and its name in there.
pub fn split_dotted(name: &str) -> Option<(&str, &str)> {
    name.split_once('.').filter(|(outer, _)| is_new_name(outer))
}

/// Whether the library lets a new property have this name.
pub fn is_new_name(name: &str) -> bool {
    Record::new().set_with(name, Value::Null, Indexing::Unindexed).is_ok()
}

impl Members {
    /// Adds an entity, and returns whether anything in it is indexed. Each new name uses up one of
    /// `room`.
    pub fn add(&mut self, properties: Vec<Named<'_>>, place: Place, room: &mut usize) -> bool {
        self.entities += 1;
        if place.depth > MAX_DEPTH {
            self.is_partial = true;
            return place.is_indexed;
        }
        let mut groups = BTreeMap::<&str, Group<'_>>::new();
        for (name, value) in properties {
            match split_dotted(name).filter(|_| place.depth < MAX_DEPTH) {
                Some((outer, inner)) => {
                    groups.entry(outer).or_default().dotted.push((inner, value))
                }
                None => groups.entry(name).or_default().own = Some(value),
            }
        }
        let mut is_indexed = false;
        for (name, group) in groups {
            if !self.shapes.contains_key(name) && self.shapes.len() < MAX_NAMES && *room > 0 {
                *room -= 1;
                self.shapes.insert(name.to_owned(), Shape::default());
            }
            match self.shapes.get_mut(name) {
                Some(shape) => is_indexed |= shape.add(group, place, room),
                None => self.is_partial = true,
            }
        }
        is_indexed
    }
}

impl Shape {
    /// It chooses between a name's own value and its dotted names as the library does.
    fn add(&mut self, Group { own, dotted }: Group<'_>, place: Place, room: &mut usize) -> bool {
        let size = own.into_iter().chain(dotted.iter().map(|it| it.1)).map(|it| it.size).sum();
        self.present += 1;
        self.total_size += size;
        self.largest = self.largest.max(size);
        let is_padding = dotted.iter().all(|(_, value)| is_null(value));
        match own {
            Some(own)
                if is_padding || !(is_null(own) || list(own).is_some_and(<[_]>::is_empty)) =>
            {
                self.hides_dotted |= !is_padding;
                self.add_own(own, place, room)
            }
            _ => self.add_dotted(dotted, place, room),
        }
    }

    fn add_own(&mut self, own: &RawValue, place: Place, room: &mut usize) -> bool {
        let Some(elements) = list(own) else {
            self.nulls += u64::from(is_null(own));
            return self.add_value(own, place, room);
        };
        self.lists += 1;
        self.has_null_element |= elements.iter().any(is_null);
        let is_indexed = place.is_indexed && own.is_indexed;
        let place = Place { is_indexed, mark: place.mark.or_that_of(own), ..place };
        elements.iter().fold(false, |any, element| self.add_value(element, place, room) | any)
    }

    /// Parallel arrays stand for a list of structs, and anything else for one struct.
    fn add_dotted(&mut self, dotted: Vec<Named<'_>>, place: Place, room: &mut usize) -> bool {
        self.dotted += 1;
        let columns =
            Vec::from_iter(dotted.iter().filter_map(|(name, it)| Some((*name, list(it)?))));
        if columns.len() < dotted.len() {
            self.has_dotted_list_member |= !columns.is_empty();
            return self.add_struct(Type::Entity, dotted, place, room);
        }
        self.lists += 1;
        let rows = columns.iter().map(|(_, column)| column.len()).max().unwrap_or(0);
        (0..rows).fold(false, |any, row| {
            let cells = columns.iter().filter_map(|(name, column)| Some((*name, column.get(row)?)));
            let place = Place { mark: Mark::Dropped, ..place };
            self.add_struct(Type::Entity, cells.collect(), place, room) | any
        })
    }

    fn add_struct(
        &mut self,
        of: Type,
        members: Vec<Named<'_>>,
        place: Place,
        room: &mut usize,
    ) -> bool {
        *self.types.entry(of).or_default() += 1;
        let is_empty = members.is_empty();
        let mark = if place.mark == Mark::Dropped { Mark::Dropped } else { Mark::None };
        let place = Place { depth: place.depth + 1, mark, ..place };
        let is_indexed = self.members.add(members, place, room);
        if !is_empty {
            self.values.add(is_indexed);
        }
        is_indexed
    }

    fn add_value(&mut self, raw: &RawValue, place: Place, room: &mut usize) -> bool {
        let is_indexed = place.is_indexed && raw.is_indexed;
        let (of, content) = Type::of(raw, place.mark);
        let single = match (&raw.data, &content) {
            (RawData::Entity(members), _) => {
                return self.add_struct(of, named(members), Place { is_indexed, ..place }, room);
            }
            (_, Some(Content::Entity(members))) => {
                let place = Place { is_indexed: false, ..place };
                return self.add_struct(of, named(members), place, room);
            }
            (RawData::Single(Value::Null), _) => {
                self.null_values.add(is_indexed);
                return is_indexed;
            }
            (RawData::Single(single), _) => single,
            // The service has no list in a list.
            (RawData::List(_), _) => &Value::Null,
        };
        *self.types.entry(of).or_default() += 1;
        self.values.add(is_indexed);
        self.indexed_times += u64::from(is_indexed && looks_like_time(single));
        match single {
            Value::String(text) => self.is_too_long_to_index |= text.len() > MAX_INDEXED_BYTES,
            Value::Bytes(bytes) => self.is_too_long_to_index |= bytes.len() > MAX_INDEXED_BYTES,
            Value::Key(key) if self.key_kinds.len() < 2 => {
                self.key_kinds.insert(key.kind().to_owned());
            }
            Value::Integer(integer) => {
                self.has_integer_beyond_double |= *integer as f64 as i128 != i128::from(*integer);
                if is_indexed && self.timeline.len() < MAX_TIMELINE {
                    self.timeline.extend(place.created.map(|created| (created, *integer)));
                }
            }
            _ => {}
        }
        is_indexed
    }

    /// Its types, the most frequent first, each with its share if there are several.
    pub fn type_shares(&self) -> String {
        let mut counts = BTreeMap::<String, u64>::new();
        for (of, count) in &self.types {
            *counts.entry(of.to_string()).or_default() += count;
        }
        let mut counts = Vec::from_iter(counts);
        counts.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
        let all = self.types.values().sum();
        let shares = counts.iter().map(|(name, count)| match counts.len() {
            1 => name.clone(),
            _ => format!("{name} {}", show::share(*count, all)),
        });
        Vec::from_iter(shares).join(", ")
    }

    /// The entities in which it is one value, as opposed to a list or null.
    pub fn singles(&self) -> u64 {
        self.present - self.nulls - self.lists
    }
}

impl IndexTally {
    fn add(&mut self, is_indexed: bool) {
        self.indexed += u64::from(is_indexed);
        self.excluded += u64::from(!is_indexed);
    }

    pub fn all(self) -> u64 {
        self.indexed + self.excluded
    }
}

impl Type {
    /// With what a byte string holds.
    pub fn of(raw: &RawValue, mark: Mark) -> (Self, Option<Content>) {
        let of = match &raw.data {
            RawData::Single(Value::Bytes(stored)) => {
                let (blob, content) = Blob::unpack(raw, stored, mark.or_that_of(raw));
                return (Self::Blob(blob), Some(content));
            }
            RawData::Single(Value::Bool(_)) => Self::Boolean,
            RawData::Single(Value::Integer(_)) => Self::Integer,
            RawData::Single(Value::Double(_)) => Self::Double,
            RawData::Single(Value::Timestamp(_)) => Self::Timestamp,
            RawData::Single(Value::Key(_)) => Self::Key,
            RawData::Single(Value::String(_)) => Self::String,
            RawData::Single(Value::GeoPoint(_)) => Self::GeoPoint,
            RawData::Entity(_) => Self::Entity,
            RawData::Single(_) | RawData::List(_) => Self::Unknown,
        };
        (of, None)
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Boolean => "boolean",
            Self::Integer => "integer",
            Self::Double => "double",
            Self::Timestamp => "timestamp",
            Self::Key => "key",
            Self::String => "string",
            Self::GeoPoint => "geo point",
            Self::Entity => "entity",
            Self::Blob(blob) => return blob.fmt(f),
            Self::Unknown => "unknown",
        })
    }
}

fn is_null(raw: &RawValue) -> bool {
    raw.data == RawData::Single(Value::Null)
}

pub fn list(raw: &RawValue) -> Option<&[RawValue]> {
    if let RawData::List(elements) = &raw.data { Some(elements) } else { None }
}
