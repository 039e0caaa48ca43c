//! A filter as a tree of the conditions that the service knows.

use super::messages::{condition, join, of_type};
use super::operand::WireValue;
use super::split::alternatives;
use crate::pb;
use crate::pb::composite_filter::Operator as Join;
use crate::pb::property_filter::Operator;
use crate::pb::value::ValueType;
use crate::query::index::shape::is_inequality;

const MAX_NOT_IN: usize = 10;

/// A filter that has no empty parts, except as a whole.
#[derive(Debug, Clone, PartialEq)]
pub(super) enum Tree {
    All(Vec<Tree>),
    Any(Vec<Tree>),
    Leaf(Leaf),
}

#[derive(Debug, Clone, PartialEq)]
pub(super) struct Leaf {
    pub path: String,
    pub operator: Operator,
    /// Distinct and sorted. There is one, unless the operator is `In` or `NotIn`.
    pub values: Vec<WireValue>,
}

impl Tree {
    pub const EVERYTHING: Self = Self::All(Vec::new());
    pub const NOTHING: Self = Self::Any(Vec::new());

    pub fn leaf(path: &str, operator: Operator, values: Vec<WireValue>) -> Self {
        if values.is_empty() {
            return Self::NOTHING;
        }
        Self::Leaf(Leaf { path: path.to_owned(), operator, values })
    }

    pub fn all(trees: Vec<Self>) -> Self {
        let mut flat = Vec::new();
        for tree in trees {
            match tree {
                Self::Any(none) if none.is_empty() => return Self::NOTHING,
                Self::All(inner) => flat.extend(inner),
                tree => flat.push(tree),
            }
        }
        <[_; 1]>::try_from(flat).map_or_else(Self::All, |[only]| only)
    }

    pub fn any(trees: Vec<Self>) -> Self {
        let mut flat = Vec::new();
        for tree in trees {
            match tree {
                Self::All(none) if none.is_empty() => return Self::EVERYTHING,
                Self::Any(inner) => flat.extend(inner),
                tree => flat.push(tree),
            }
        }
        <[_; 1]>::try_from(flat).map_or_else(Self::Any, |[only]| only)
    }

    /// For a filter on one property, whether the service lets this value of it pass.
    pub fn admits(&self, value: &WireValue) -> bool {
        match self {
            Self::All(trees) => trees.iter().all(|tree| tree.admits(value)),
            Self::Any(trees) => trees.iter().any(|tree| tree.admits(value)),
            Self::Leaf(Leaf { operator, values, .. }) => match operator {
                Operator::LessThan => values.iter().all(|bound| value < bound),
                Operator::LessThanOrEqual => values.iter().all(|bound| value <= bound),
                Operator::GreaterThan => values.iter().all(|bound| value > bound),
                Operator::GreaterThanOrEqual => values.iter().all(|bound| value >= bound),
                Operator::NotIn => values.binary_search(value).is_err(),
                _ => values.binary_search(value).is_ok(),
            },
        }
    }

    /// The value that it sets its property equal to, if it does just that.
    pub fn only_value(&self) -> Option<&WireValue> {
        match self {
            Self::Leaf(Leaf { operator: Operator::In, values, .. }) if values.len() == 1 => {
                values.first()
            }
            _ => None,
        }
    }

    /// The same filter, with ranges in place of the exclusions that the service would refuse. It
    /// takes one exclusion in a query, of up to ten values, or of one if there are alternatives.
    pub fn with_legal_exclusions(self) -> Self {
        let mut exclusions = self.leaves();
        exclusions.retain(|leaf| leaf.operator == Operator::NotIn);
        let most = if alternatives(&self) > 1 { 1 } else { MAX_NOT_IN };
        match exclusions[..] {
            [] => self,
            [only] if only.values.len() <= most => self,
            _ => self.replace(&|leaf| (leaf.operator == Operator::NotIn).then(|| leaf.gaps())),
        }
    }

    /// The same filter, with ranges in place of the equalities on `path`.
    pub fn without_equalities_on(self, path: &str) -> Self {
        self.replace(&|leaf| {
            (leaf.path == path && leaf.operator == Operator::In).then(|| leaf.points())
        })
    }

    fn replace(self, replacement: &impl Fn(&Leaf) -> Option<Self>) -> Self {
        let each = |trees: Vec<Self>| trees.into_iter().map(|it| it.replace(replacement)).collect();
        match self {
            Self::All(trees) => Self::all(each(trees)),
            Self::Any(trees) => Self::any(each(trees)),
            Self::Leaf(leaf) => replacement(&leaf).unwrap_or(Self::Leaf(leaf)),
        }
    }

    pub fn has_range_on(&self, path: &str) -> bool {
        self.leaves().iter().any(|leaf| is_inequality(leaf.operator) && leaf.path == path)
    }

    pub fn has_equality_on(&self, path: &str) -> bool {
        self.leaves().iter().any(|leaf| leaf.operator == Operator::In && leaf.path == path)
    }

    pub fn has_range(&self) -> bool {
        self.leaves().iter().any(|leaf| is_inequality(leaf.operator))
    }

    /// The same filter, in a form that the service will sort by `path` first.
    ///
    /// If a query has inequalities, its first order must have one too. So where it has none, this
    /// adds one that every value meets.
    pub fn sortable_by(self, path: &str) -> Self {
        if self.has_range_on(path) || !self.has_range() {
            return self;
        }
        let any_value = Self::leaf(path, Operator::GreaterThanOrEqual, vec![WireValue::null()]);
        Self::all(vec![self, any_value])
    }

    pub fn leaves(&self) -> Vec<&Leaf> {
        match self {
            Self::All(trees) | Self::Any(trees) => trees.iter().flat_map(Self::leaves).collect(),
            Self::Leaf(leaf) => vec![leaf],
        }
    }

    pub fn into_filter(self) -> Option<pb::Filter> {
        let Leaf { path, operator, values } = match self {
            Self::All(trees) => {
                return join(Join::And, trees.into_iter().filter_map(Self::into_filter));
            }
            Self::Any(trees) => {
                return join(Join::Or, trees.into_iter().filter_map(Self::into_filter));
            }
            Self::Leaf(leaf) => leaf,
        };
        let mut values: Vec<_> = values.into_iter().map(|value| value.message).collect();
        Some(match (operator, values.len()) {
            (Operator::In, 1) => condition(&path, Operator::Equal, values.pop()?),
            (Operator::NotIn, 1) => condition(&path, Operator::NotEqual, values.pop()?),
            (_, 1) => condition(&path, operator, values.pop()?),
            _ => {
                let values = of_type(ValueType::ArrayValue(pb::ArrayValue { values }));
                condition(&path, operator, values)
            }
        })
    }
}

impl Leaf {
    fn bound(&self, operator: Operator, value: &WireValue) -> Tree {
        Tree::leaf(&self.path, operator, vec![value.clone()])
    }

    /// A `NotIn` as the ranges between its values. The service takes more ranges than exclusions.
    fn gaps(&self) -> Tree {
        let gap = |at: usize| {
            let before = at.checked_sub(1).map(|before| &self.values[before]);
            let above = before.map(|value| self.bound(Operator::GreaterThan, value));
            let below = self.values.get(at).map(|value| self.bound(Operator::LessThan, value));
            Tree::all(above.into_iter().chain(below).collect())
        };
        Tree::any((0..=self.values.len()).map(gap).collect())
    }

    /// An `In` as ranges that hold one value each.
    fn points(&self) -> Tree {
        let point = |value| {
            let from = self.bound(Operator::GreaterThanOrEqual, value);
            Tree::all(vec![from, self.bound(Operator::LessThanOrEqual, value)])
        };
        Tree::any(self.values.iter().map(point).collect())
    }
}
