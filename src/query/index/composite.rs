//! One composite index.

use std::cmp::Ordering;
use std::hash::{Hash, Hasher};

/// The way that an index sorts a property.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Direction {
    /// Least first.
    #[default]
    Ascending,
    /// Greatest first.
    Descending,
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
    pub(super) properties: Vec<(String, Direction)>,
    /// One for each property. They tell which other indexes would do as well, and are no part of
    /// this one's identity.
    pub(super) purposes: Vec<Purpose>,
}

/// Why a query needs a property. Neighbours with the same purpose, unless it is `Sorted`, may
/// stand in any order and direction.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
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
        Self { kind: kind.into(), ancestor: false, properties: Vec::new(), purposes: Vec::new() }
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

    fn identity(&self) -> (&str, bool, &[(String, Direction)]) {
        (&self.kind, self.ancestor, &self.properties)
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
