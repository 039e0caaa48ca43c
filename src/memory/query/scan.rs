//! Which part of which index serves one branch of a query.

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::ops::{Bound, Deref, Range};

use super::filter::{Branch, FilterCondition};
use super::plan::ScanPlan;
use super::{after, first};
use crate::memory::store::{
    Column, ColumnSource, ColumnValue, DatabaseStore, EntityAddress, EntityRecord, Span,
    index_entries,
};
use crate::pb;
use crate::pb::property_filter::Operator;
use crate::query::sort_key::invert;
use crate::wire::partition::unless_default;

pub(super) struct BranchScan<'a> {
    /// The index: columns that the branch fixes, and then the plan's.
    pub index: Vec<Column>,
    /// The values of the fixed columns.
    pub prefix: Vec<u8>,
    /// For each of the plan's columns, the spans that the branch allows, if it restricts them.
    allowed: Vec<Option<Vec<Span>>>,
    /// Equalities that the index does not enforce, which are checked on each entity.
    unchecked: Vec<&'a FilterCondition>,
}

impl<'a> BranchScan<'a> {
    /// `repeated` names the properties that may hold several values. Only one of them is fixed,
    /// since an index on more holds their cross product.
    pub fn new(plan: &ScanPlan, branch: &'a Branch, repeated: &BTreeSet<String>) -> Self {
        let allowed = plan.columns.iter().map(|column| allowed(column, branch)).collect();
        let mut scan =
            Self { index: Vec::new(), prefix: Vec::new(), allowed, unchecked: Vec::new() };
        let leading = plan.columns.first().map(|column| &column.source);
        let is_repeated = |source: &ColumnSource| matches!(source, ColumnSource::Property(name) if repeated.contains(name));
        for condition in branch.iter().filter(|it| !it.is_inequality()) {
            let source =
                if condition.is_ancestor() { &ColumnSource::Ancestor } else { &condition.source };
            let alone = branch.iter().filter(|it| it.source == condition.source).count() == 1;
            let clashes = |fixed: &Column| {
                fixed.source == *source || (is_repeated(&fixed.source) && is_repeated(source))
            };
            if leading == Some(&condition.source)
                && (alone || condition.source == ColumnSource::Key)
            {
                // The span of the leading column enforces it.
            } else if !scan.index.iter().any(clashes) {
                scan.index.push(source.clone().ascending());
                scan.prefix.extend(condition.values.iter().flatten());
            } else if condition.source != ColumnSource::Key {
                scan.unchecked.push(condition);
            }
        }
        scan.index.extend_from_slice(&plan.columns);
        scan
    }

    /// The spans of the index to read for these positions.
    pub fn spans(&self, positions: &Span) -> Vec<Span> {
        let within = std::slice::from_ref(positions);
        let leading = self.allowed.first().and_then(Option::as_deref).unwrap_or(within);
        let entry = |position: &[u8]| [&self.prefix, position].concat();
        overlaps(leading, within).map(|span| entry(span.start)..entry(span.end)).collect()
    }

    /// Whether an entry from one of its spans satisfies the rest of the branch.
    pub fn matches(&self, plan: &ScanPlan, position: &[u8], record: &EntityRecord) -> bool {
        let in_spans = |((_, held), spans): ((_, ColumnValue<'_>), &Option<Vec<Span>>)| {
            let bytes = held.bytes;
            let holds = |span: &Span| span.start.as_slice() <= bytes && bytes < span.end.as_slice();
            spans.as_ref().is_none_or(|spans| spans.iter().any(holds))
        };
        let entity = LazyCell::new(|| record.decode());
        (self.allowed.iter().skip(1).all(Option::is_none)
            || plan.split(position).zip(&self.allowed).all(in_spans))
            && self.unchecked.iter().all(|condition| {
                condition.source.values(&[], &entity).iter().any(|it| condition.values.contains(it))
            })
    }
}

/// The spans of a column's values that a branch allows, or `None` if it allows all.
fn allowed(column: &Column, branch: &Branch) -> Option<Vec<Span>> {
    let mut conditions: Vec<_> = branch.iter().filter(|it| it.source == column.source).collect();
    // One element of an array must satisfy all inequalities, but each equality may find another.
    if column.source != ColumnSource::Key {
        if conditions.iter().any(|it| it.is_inequality()) {
            conditions.retain(|it| it.is_inequality());
        } else {
            let pinned =
                if column.descending { conditions.pop() } else { conditions.first().copied() };
            conditions = pinned.into_iter().collect();
        }
    }
    let each = conditions.into_iter().flat_map(|condition| {
        condition.values.iter().map(|value| spans(condition.operator, value.clone(), column))
    });
    each.reduce(|a, b| intersect(&a, &b))
}

fn spans(operator: Operator, mut value: Vec<u8>, column: &Column) -> Vec<Span> {
    if operator == Operator::HasAncestor {
        // Without its last byte, a key is a prefix of its descendants.
        value.pop();
    }
    if column.descending {
        invert(&mut value);
    }
    let last = || after(&[]);
    let span = match (operator, column.descending) {
        (Operator::NotEqual | Operator::NotIn, _) => {
            let above = after(&value)..last();
            return vec![first()..value, above];
        }
        (Operator::LessThan, false) | (Operator::GreaterThan, true) => first()..value,
        (Operator::LessThanOrEqual, false) | (Operator::GreaterThanOrEqual, true) => {
            first()..after(&value)
        }
        (Operator::GreaterThan, false) | (Operator::LessThan, true) => after(&value)..last(),
        (Operator::GreaterThanOrEqual, false) | (Operator::LessThanOrEqual, true) => value..last(),
        _ => {
            let past = after(&value);
            value..past
        }
    };
    Vec::from([span])
}

fn intersect(a: &[Span], b: &[Span]) -> Vec<Span> {
    overlaps(a, b).map(|it| it.start.to_vec()..it.end.to_vec()).collect()
}

fn overlaps<'a>(a: &'a [Span], b: &'a [Span]) -> impl Iterator<Item = Range<&'a [u8]>> {
    let pairs = a.iter().flat_map(|a| b.iter().map(move |b| (a, b)));
    let overlaps =
        pairs.map(|(a, b)| Ord::max(&a.start[..], &b.start)..Ord::min(&a.end[..], &b.end));
    overlaps.filter(|it| !it.is_empty())
}

/// A span of an index that a transaction has read.
#[derive(Clone)]
pub(in crate::memory) struct ReadRange {
    pub(super) namespace: String,
    /// `None` stands for every kind.
    pub(super) kind: Option<String>,
    pub(super) index: Vec<Column>,
    pub(super) span: Span,
}

impl ReadRange {
    pub fn of_entity(address: EntityAddress) -> Self {
        let end = after(&address.path);
        Self {
            namespace: address.namespace.unwrap_or_default(),
            kind: Some(address.kind),
            index: vec![Column::KEY],
            span: address.path..end,
        }
    }

    /// Whether the entity at `address` lies within it.
    pub fn holds(&self, address: &EntityAddress, entity: &impl Deref<Target = pb::Entity>) -> bool {
        unless_default(&self.namespace) == address.namespace.as_deref()
            && self.kind.as_ref().is_none_or(|kind| *kind == address.kind)
            && index_entries(&self.index, &address.path, entity)
                .iter()
                .any(|it| self.span.contains(it))
    }

    /// Whether an entity has entered, left or changed within it since `time`.
    pub fn changed(&self, store: &mut DatabaseStore, time: i64) -> bool {
        let tables = store.tables_mut(&self.namespace).into_iter();
        let mut tables =
            tables.flat_map(|tables| tables.range_mut::<str, _>(kinds(self.kind.as_deref())));
        tables.any(|(_, table)| table.changed(&self.index, &self.span, time))
    }
}

/// One kind or all, as a range of a namespace's tables.
pub(super) fn kinds(kind: Option<&str>) -> (Bound<&str>, Bound<&str>) {
    let bound = kind.map_or(Bound::Unbounded, Bound::Included);
    (bound, bound)
}
