//! Finds few indexes that serve many queries.
//!
//! The service merges indexes that end alike. So the queries that share a tail need only a basis:
//! some heads, of which each query's own is a union. Finding the smallest basis is NP-hard, so this
//! takes the best of three quick ones.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::composite::{CompositeIndex, Direction, IndexedProperty};
use super::set::{Indexes, serves};

/// What stands before an index's tail.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum HeadPart<'a> {
    Ancestor,
    Equality(&'a str),
}

type Head<'a> = BTreeSet<HeadPart<'a>>;

impl Indexes {
    /// As few indexes as it can find that serve every query that needs one of these. The order in
    /// which these were added makes no difference.
    ///
    /// It is for the indexes that queries gave, which know why they hold each property. One that
    /// was read from an `index.yaml` is covered only by itself, and so it stays.
    #[must_use]
    pub fn minimal(&self) -> Self {
        let (searches, ordinary): (Vec<_>, Vec<_>) = self.iter().partition(|it| it.is_for_search());
        let mut all: Self = searches.into_iter().cloned().collect();
        for needs in ordinary.chunk_by(|a, b| a.kind == b.kind) {
            let mut chosen = cover(needs);
            chosen.remove_spares(needs);
            all.extend(chosen);
        }
        all
    }

    /// Those of these indexes that can all be deleted, with every query that needs one of `needed`
    /// still served if it was. Vector and geospatial indexes are never among them.
    #[must_use]
    pub fn unneeded(&self, needed: &Self) -> Self {
        let served: Vec<_> = needed.iter().filter(|need| self.covers(need)).collect();
        self.clone().remove_spares(&served)
    }

    /// Removes and returns the indexes without which `needs` stay covered. The longest go first,
    /// since they serve the fewest queries.
    fn remove_spares(&mut self, needs: &[&CompositeIndex]) -> Self {
        let mut candidates: Vec<_> =
            self.iter().filter(|it| !it.is_for_search()).cloned().collect();
        candidates.sort_by_key(|index| Reverse((index.properties.len(), index.ancestor)));
        let mut spares = Self::new();
        for index in candidates {
            self.0.remove(&index);
            let mut affected = needs.iter().filter(|need| **need == &index || index.helps(need));
            if affected.all(|need| self.covers(need)) {
                spares.insert(index);
            } else {
                self.insert(index);
            }
        }
        spares
    }
}

/// Indexes that cover `needs`, which are of one kind.
fn cover(needs: &[&CompositeIndex]) -> Indexes {
    let mut chosen = Indexes::new();
    // An index with a long tail can also serve a query with a short one, but not the reverse.
    let mut groups: Vec<_> = group_by_tail(needs).into_iter().collect();
    groups.sort_by_key(|(tail, _)| Reverse(tail.len()));
    for (tail, needs) in groups {
        let unserved = needs.iter().filter(|need| !chosen.covers(need));
        let heads = unserved.map(|need| head_of(need)).collect();
        let kind = needs.first().map_or("", |need| &need.kind);
        chosen.extend(basis(heads).iter().map(|head| index_of(kind, head, tail)));
    }
    chosen
}

/// A query that several tails would serve takes the one that serves the most queries.
fn group_by_tail<'a>(
    needs: &[&'a CompositeIndex],
) -> BTreeMap<&'a [IndexedProperty], Vec<&'a CompositeIndex>> {
    let tails: BTreeSet<_> = needs.iter().map(|need| need.tail()).collect();
    let mut tails = Vec::from_iter(tails);
    tails.sort_by_cached_key(|tail| Reverse(needs.iter().filter(|it| serves(tail, it)).count()));
    let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for need in needs {
        let tail = tails.iter().copied().find(|tail| serves(tail, need));
        groups.entry(tail.unwrap_or(need.tail())).or_default().push(*need);
    }
    groups
}

fn head_of(need: &CompositeIndex) -> Head<'_> {
    let equalities = need.equalities().iter().map(|(name, _)| HeadPart::Equality(name));
    equalities.chain(need.ancestor.then_some(HeadPart::Ancestor)).collect()
}

fn index_of(kind: &str, head: &Head<'_>, tail: &[IndexedProperty]) -> CompositeIndex {
    let start = head.iter().fold(CompositeIndex::new(kind), |index, part| match part {
        HeadPart::Ancestor => index.with_ancestor(),
        HeadPart::Equality(name) => index.property(*name, Direction::Ascending),
    });
    tail.iter().fold(start, |index, (name, direction)| index.property(name, *direction))
}

/// Heads of which each of `heads` is a union. Of two that are as small, it takes the one that needs
/// less merging.
fn basis(mut heads: BTreeSet<Head<'_>>) -> BTreeSet<Head<'_>> {
    // A query with no head merges nothing, so only its own index serves it.
    let empty = heads.take(&Head::new());
    let shared = shared_parts(&heads);
    let mixed = greedy(&heads, heads.union(&shared));
    let options = [irreducible(&heads), mixed, shared];
    options.into_iter().min_by_key(BTreeSet::len).into_iter().flatten().chain(empty).collect()
}

/// The heads that are no union of others.
fn irreducible<'a>(heads: &BTreeSet<Head<'a>>) -> BTreeSet<Head<'a>> {
    let is_irreducible = |head: &&Head<'a>| {
        let smaller = heads.iter().filter(|other| other != head && other.is_subset(head));
        smaller.flatten().copied().collect::<Head<'a>>() != **head
    };
    heads.iter().filter(is_irreducible).cloned().collect()
}

/// For each part, what all the heads with that part have in common.
fn shared_parts<'a>(heads: &BTreeSet<Head<'a>>) -> BTreeSet<Head<'a>> {
    let mut shared: BTreeMap<HeadPart<'a>, Head<'a>> = BTreeMap::new();
    for head in heads {
        for part in head {
            shared.entry(*part).or_insert_with(|| head.clone()).retain(|it| head.contains(it));
        }
    }
    shared.into_values().collect()
}

/// Takes the candidate that supplies the most missing parts, until no head misses any.
fn greedy<'a: 'b, 'b>(
    heads: &BTreeSet<Head<'a>>,
    candidates: impl Iterator<Item = &'b Head<'a>>,
) -> BTreeSet<Head<'a>> {
    let fitting = |candidate: &Head<'a>| -> Vec<usize> {
        let numbered = heads.iter().enumerate();
        numbered.filter(|(_, head)| candidate.is_subset(head)).map(|(at, _)| at).collect()
    };
    let candidates: Vec<_> = candidates.map(|candidate| (candidate, fitting(candidate))).collect();
    let mut missing: Vec<_> = heads.iter().cloned().collect();
    let mut chosen = BTreeSet::new();
    loop {
        let with_gain = candidates.iter().map(|(candidate, fits)| {
            let gain: usize =
                fits.iter().map(|&at| missing[at].intersection(candidate).count()).sum();
            (gain, *candidate, fits)
        });
        let Some((1.., best, fits)) = with_gain.max_by_key(|(gain, ..)| *gain) else {
            return chosen;
        };
        fits.iter().for_each(|&at| missing[at].retain(|part| !best.contains(part)));
        chosen.insert(best.clone());
    }
}
