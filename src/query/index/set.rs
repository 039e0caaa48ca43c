//! A set of composite indexes, and what it covers.

use std::collections::{BTreeMap, BTreeSet, btree_set};

use super::composite::{CompositeIndex, Direction, IndexedProperty, Purpose};
use super::shape::KEY;

/// A set of composite indexes. It parses from an `index.yaml`, and displays as one.
///
/// ```
/// use typed_datastore::{CompositeIndex, Direction, Indexes};
///
/// let deployed: Indexes = "
/// indexes:
/// - kind: Task
///   properties:
///   - name: done
///   - name: priority
///     direction: desc
/// ".parse()?;
/// let index = CompositeIndex::new("Task")
///     .property("done", Direction::Ascending)
///     .property("priority", Direction::Descending);
/// assert!(deployed.covers(&index));
/// # Ok::<(), typed_datastore::Error>(())
/// ```
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Indexes(pub(super) BTreeSet<CompositeIndex>);

impl Indexes {
    /// The empty set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an index, and tells whether it was new.
    pub fn insert(&mut self, mut index: CompositeIndex) -> bool {
        let known = self.0.take(&index);
        // If two queries need a property for different purposes, only its exact position suits
        // both.
        if let Some(known) = &known {
            for (purpose, other) in index.purposes.iter_mut().zip(&known.purposes) {
                if purpose != other {
                    *purpose = Purpose::Sorted;
                }
            }
        }
        self.0.insert(index);
        known.is_none()
    }

    /// How many indexes there are.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The indexes, sorted by kind and properties.
    pub fn iter(&self) -> btree_set::Iter<'_, CompositeIndex> {
        self.0.iter()
    }

    /// Whether these indexes serve the query that needs `needed`.
    ///
    /// They need not hold that very index. Properties with an equality filter may stand in any
    /// order, and the service merges indexes that end alike: `(a, t)` and `(b, t)` serve
    /// `a = ? AND b = ? ORDER BY t`. An index that came from no query is covered only by itself.
    pub fn covers(&self, needed: &CompositeIndex) -> bool {
        if self.0.contains(needed) {
            return true;
        }
        let mut merged: BTreeMap<&[IndexedProperty], (BTreeSet<&str>, bool)> = BTreeMap::new();
        for index in self {
            if let Some((head, tail)) = index.split_for(needed) {
                let (covered, ancestor) = merged.entry(tail).or_default();
                covered.extend(names(head));
                *ancestor |= index.ancestor;
            }
        }
        let equalities = names(needed.equalities());
        merged.values().any(|(head, ancestor)| *head == equalities && *ancestor == needed.ancestor)
    }
}

impl CompositeIndex {
    /// Whether it can be one of the indexes that serve the query that needs `needed`.
    pub(super) fn helps(&self, needed: &Self) -> bool {
        self.split_for(needed).is_some()
    }

    /// If it can, the part of it that serves equalities, and the rest.
    fn split_for(&self, needed: &Self) -> Option<(&[IndexedProperty], &[IndexedProperty])> {
        if self.kind != needed.kind || self.is_for_search() || needed.is_for_search() {
            return None;
        }
        let properties = without_final_key(&self.properties);
        let (head, tail) = properties.split_at(properties.len().checked_sub(needed.tail().len())?);
        let is_equality = |name: &String| needed.equalities().iter().any(|(it, _)| it == name);
        let fits = (needed.ancestor || !self.ancestor)
            && head.iter().all(|(name, _)| is_equality(name))
            && serves(tail, needed);
        fits.then_some((head, tail))
    }
}

fn names(properties: &[IndexedProperty]) -> BTreeSet<&str> {
    properties.iter().map(|(name, _)| name.as_str()).collect()
}

fn without_final_key(properties: &[IndexedProperty]) -> &[IndexedProperty] {
    match properties {
        [rest @ .., (name, Direction::Ascending)] if name == KEY => rest,
        all => all,
    }
}

/// Whether `have` can stand in for the tail of `needed`.
pub(super) fn serves(mut have: &[IndexedProperty], needed: &CompositeIndex) -> bool {
    let mut want = needed.tail();
    let purposes = &needed.purposes[needed.equalities().len()..];
    have.len() == want.len()
        && purposes.chunk_by(|a, b| a == b).all(|group| {
            let have = have.split_off(..group.len());
            let want = want.split_off(..group.len());
            if group.contains(&Purpose::Sorted) {
                have == want
            } else {
                have.map(names) == want.map(names)
            }
        })
}

impl Extend<CompositeIndex> for Indexes {
    fn extend<I: IntoIterator<Item = CompositeIndex>>(&mut self, indexes: I) {
        for index in indexes {
            self.insert(index);
        }
    }
}

impl FromIterator<CompositeIndex> for Indexes {
    fn from_iter<I: IntoIterator<Item = CompositeIndex>>(indexes: I) -> Self {
        let mut set = Self::new();
        set.extend(indexes);
        set
    }
}

impl IntoIterator for Indexes {
    type Item = CompositeIndex;
    type IntoIter = btree_set::IntoIter<CompositeIndex>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl<'a> IntoIterator for &'a Indexes {
    type Item = &'a CompositeIndex;
    type IntoIter = btree_set::Iter<'a, CompositeIndex>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}
