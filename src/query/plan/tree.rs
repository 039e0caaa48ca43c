//! A filter as a tree of the conditions that the service knows.

use super::messages::{condition, join, of_type, value};
use super::split::alternatives;
use crate::error::{Error, Result};
use crate::model::entity::Index;
use crate::pb;
use crate::pb::composite_filter::Operator as Join;
use crate::pb::property_filter::Operator;
use crate::pb::value::ValueType;
use crate::query::filter::{Arity, Comparison, Node, Target};
use crate::query::index::shape::is_inequality;
use crate::query::sort_key::sort_key;
use crate::wire::partition::Partition;

const MAX_NOT_IN: usize = 10;

/// A filter tree whose values are in wire form, distinct and sorted, and which has no empty parts
/// except at the top: an empty `All` matches everything, and an empty `Any` nothing.
#[derive(Clone)]
pub(super) enum Tree {
    All(Vec<Tree>),
    Any(Vec<Tree>),
    Leaf(Leaf),
}

#[derive(Clone)]
pub(super) struct Leaf {
    pub path: String,
    pub arity: Arity,
    pub operator: Operator,
    /// One, unless the operator is `In` or `NotIn`.
    pub values: Vec<pb::Value>,
}

impl Tree {
    pub fn of(node: &Node, partition: &Partition) -> Result<Self> {
        let children = |nodes: &[Node]| {
            nodes.iter().map(|node| Self::of(node, partition)).collect::<Result<Vec<_>>>()
        };
        let (target, operator, values) = match node {
            Node::All(nodes) => return Ok(Self::all(children(nodes)?)),
            Node::Any(nodes) => return Ok(Self::any(children(nodes)?)),
            Node::Compare(target, comparison, value) => {
                (target, comparison.operator(), std::slice::from_ref(value))
            }
            Node::Among { target, values, negated: false } => (target, Operator::In, &values[..]),
            Node::Among { target, values, negated: true } => (target, Operator::NotIn, &values[..]),
        };
        let Target::Property { path, arity } = target else {
            return Err(Error::invalid_query(format!(
                "{:?} has a sharded or scoped index, so it cannot be inside an `or`",
                target.name()
            )));
        };
        let mut values =
            values.iter().map(|it| value(it, Index::Yes, partition)).collect::<Result<Vec<_>>>()?;
        values.sort_by_cached_key(sort_key);
        values.dedup();
        let leaf = Leaf { path: path.to_string(), arity: *arity, operator, values };
        Ok(match (operator, leaf.values.len()) {
            (Operator::In, 0) => Self::Any(Vec::new()),
            (Operator::NotIn, 0) => Self::All(Vec::new()),
            _ => Self::Leaf(leaf),
        })
    }

    pub fn all(trees: Vec<Self>) -> Self {
        let mut flat = Vec::new();
        for tree in trees {
            match tree {
                Self::Any(none) if none.is_empty() => return Self::Any(none),
                Self::All(inner) => flat.extend(inner),
                tree => flat.push(tree),
            }
        }
        Self::All(flat)
    }

    fn any(trees: Vec<Self>) -> Self {
        let mut flat = Vec::new();
        for tree in trees {
            match tree {
                Self::All(none) if none.is_empty() => return Self::All(none),
                Self::Any(inner) => flat.extend(inner),
                tree => flat.push(tree),
            }
        }
        Self::Any(flat)
    }

    /// The same filter, with `NotIn` rewritten as ranges where the service would refuse it. The
    /// service takes one `NotIn` in a query, with up to ten values, or with just one value if the
    /// filter has alternatives.
    pub fn with_legal_exclusions(self) -> Self {
        let mut exclusions = self.leaves();
        exclusions.retain(|leaf| leaf.operator == Operator::NotIn);
        let most = if alternatives(&self) > 1 { 1 } else { MAX_NOT_IN };
        match exclusions[..] {
            [] => self,
            [only] if only.values.len() <= most => self,
            _ => self.with_exclusions_as_ranges(),
        }
    }

    fn with_exclusions_as_ranges(self) -> Self {
        match self {
            Self::All(trees) => {
                Self::all(trees.into_iter().map(Self::with_exclusions_as_ranges).collect())
            }
            Self::Any(trees) => {
                Self::any(trees.into_iter().map(Self::with_exclusions_as_ranges).collect())
            }
            Self::Leaf(leaf) if leaf.operator == Operator::NotIn => leaf.ranges_between(),
            leaf => leaf,
        }
    }

    pub fn has_range_on(&self, path: &str) -> bool {
        self.leaves().iter().any(|leaf| leaf.is_inequality() && leaf.path == path)
    }

    /// The same filter, made legal for a query whose first order is `path`.
    ///
    /// If a filter has inequalities, the service wants one on the first order. A part of a split
    /// `or` may have lost that one, and then gets `path >= null`, which every value meets.
    pub fn sortable_by(self, path: &str) -> Self {
        if self.has_range_on(path) || !self.leaves().iter().any(|leaf| leaf.is_inequality()) {
            return self;
        }
        let operator = Operator::GreaterThanOrEqual;
        let values = vec![of_type(ValueType::NullValue(0))];
        let any_value = Leaf { path: path.to_owned(), arity: Arity::One, operator, values };
        Self::all(vec![self, Self::Leaf(any_value)])
    }

    /// Whether one entity can match it at several elements of a list.
    pub fn spans_elements(&self) -> bool {
        match self {
            Self::All(trees) => trees.iter().any(Self::spans_elements),
            Self::Any(_) => self.leaves().iter().any(|leaf| leaf.arity == Arity::Many),
            Self::Leaf(leaf) => leaf.arity == Arity::Many && leaf.only_value().is_none(),
        }
    }

    pub fn leaves(&self) -> Vec<&Leaf> {
        match self {
            Self::All(trees) | Self::Any(trees) => trees.iter().flat_map(Self::leaves).collect(),
            Self::Leaf(leaf) => vec![leaf],
        }
    }

    pub fn into_filter(self) -> Option<pb::Filter> {
        let Leaf { path, operator, mut values, .. } = match self {
            Self::All(trees) => {
                return join(Join::And, trees.into_iter().filter_map(Self::into_filter));
            }
            Self::Any(trees) => {
                return join(Join::Or, trees.into_iter().filter_map(Self::into_filter));
            }
            Self::Leaf(leaf) => leaf,
        };
        Some(match (operator, values.len()) {
            (Operator::In, 1) => condition(&path, Operator::Equal, values.pop()?),
            (Operator::NotIn, 1) => condition(&path, Operator::NotEqual, values.pop()?),
            (_, 1) => condition(&path, operator, values.pop()?),
            _ => condition(
                &path,
                operator,
                of_type(ValueType::ArrayValue(pb::ArrayValue { values })),
            ),
        })
    }
}

impl Leaf {
    pub fn is_equality(&self) -> bool {
        matches!(self.operator, Operator::Equal | Operator::In)
    }

    /// The value that it sets its property equal to, if there is just one.
    pub fn only_value(&self) -> Option<&pb::Value> {
        self.values.first().filter(|_| self.is_equality() && self.values.len() == 1)
    }

    pub fn is_inequality(&self) -> bool {
        is_inequality(self.operator)
    }

    /// A `NotIn` as the ranges between its values, which the service allows more of.
    fn ranges_between(&self) -> Tree {
        let bound = |operator, value: &pb::Value| {
            Tree::Leaf(Self {
                path: self.path.clone(),
                arity: self.arity,
                operator,
                values: vec![value.clone()],
            })
        };
        let range = |at: usize| {
            let above =
                at.checked_sub(1).map(|before| bound(Operator::GreaterThan, &self.values[before]));
            let below = self.values.get(at).map(|value| bound(Operator::LessThan, value));
            Tree::All(above.into_iter().chain(below).collect())
        };
        Tree::Any((0..=self.values.len()).map(range).collect())
    }
}

impl Comparison {
    fn operator(self) -> Operator {
        match self {
            Self::Eq => Operator::Equal,
            Self::Lt => Operator::LessThan,
            Self::Le => Operator::LessThanOrEqual,
            Self::Gt => Operator::GreaterThan,
            Self::Ge => Operator::GreaterThanOrEqual,
        }
    }
}
