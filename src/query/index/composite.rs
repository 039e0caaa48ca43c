//! One composite index.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};

use serde::{Deserialize, Serialize};

pub(super) type IndexedProperty = (String, Direction);

/// The way that an index sorts a property.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Direction {
    /// Least first.
    #[default]
    Ascending,
    /// Greatest first.
    Descending,
}

impl Direction {
    pub(crate) fn reversed(self) -> Self {
        match self {
            Self::Ascending => Self::Descending,
            Self::Descending => Self::Ascending,
        }
    }
}

/// An index over several properties. It displays as its entry in `index.yaml`.
///
/// ```
/// use typed_datastore::{CompositeIndex, Direction};
///
/// let index = CompositeIndex::new("Task")
///     .property("done", Direction::Ascending)
///     .property("priority", Direction::Descending);
/// assert_eq!(
///     index.to_string(),
///     "- kind: Task\n  properties:\n  - name: done\n  - name: priority\n    direction: desc\n",
/// );
/// ```
#[derive(Debug, Clone)]
pub struct CompositeIndex {
    pub(super) kind: String,
    pub(super) ancestor: bool,
    pub(super) properties: Vec<IndexedProperty>,
    /// The properties, by position, that it searches and does not sort by.
    pub(super) searches: BTreeMap<usize, Search>,
    /// One for each property. They tell which other indexes would do as well, and are no part of
    /// this one's identity.
    pub(super) purposes: Vec<Purpose>,
}

/// A way to index a property that only other clients' queries use.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Search {
    Geospatial,
    Vector { dimension: i64 },
}

/// Why a query needs a property. Neighbours with the same purpose, unless it is `Sorted`, may
/// stand in any order and direction.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Purpose {
    Equality,
    Sorted,
    Range,
    Distinct,
    Projected,
}

impl CompositeIndex {
    /// An index on `kind`, with no properties yet.
    pub fn new(kind: impl Into<String>) -> Self {
        Self {
            kind: kind.into(),
            ancestor: false,
            properties: Vec::new(),
            searches: BTreeMap::new(),
            purposes: Vec::new(),
        }
    }

    /// Makes it an index for queries with an ancestor.
    #[must_use]
    pub fn with_ancestor(self) -> Self {
        Self { ancestor: true, ..self }
    }

    /// Adds a property after the others.
    #[must_use]
    pub fn property(mut self, name: impl Into<String>, direction: Direction) -> Self {
        self.push(name, direction, Purpose::Sorted);
        self
    }

    /// The kind that it indexes.
    pub fn kind(&self) -> &str {
        &self.kind
    }

    /// Whether it serves queries with an ancestor.
    pub fn has_ancestor(&self) -> bool {
        self.ancestor
    }

    /// Its properties, in order.
    pub fn properties(&self) -> impl ExactSizeIterator<Item = (&str, Direction)> {
        self.properties.iter().map(|(name, direction)| (name.as_str(), *direction))
    }

    pub(super) fn push(&mut self, name: impl Into<String>, direction: Direction, purpose: Purpose) {
        self.properties.push((name.into(), direction));
        self.purposes.push(purpose);
    }

    pub(super) fn is_for_search(&self) -> bool {
        !self.searches.is_empty()
    }

    /// The properties at its start, which its query filters by equality.
    pub(super) fn equalities(&self) -> &[IndexedProperty] {
        let count = self.purposes.iter().take_while(|it| **it == Purpose::Equality).count();
        &self.properties[..count]
    }

    /// The properties after the equalities.
    pub(super) fn tail(&self) -> &[IndexedProperty] {
        &self.properties[self.equalities().len()..]
    }

    fn identity(&self) -> (&str, bool, &[IndexedProperty], &BTreeMap<usize, Search>) {
        (&self.kind, self.ancestor, &self.properties, &self.searches)
    }
}

impl PartialEq for CompositeIndex {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for CompositeIndex {}

impl PartialOrd for CompositeIndex {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for CompositeIndex {
    fn cmp(&self, other: &Self) -> Ordering {
        self.identity().cmp(&other.identity())
    }
}

impl Hash for CompositeIndex {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}
