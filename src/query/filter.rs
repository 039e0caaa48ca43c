//! Filters and sort orders, as plain values.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;

use super::index::Direction;
use crate::error::{Error, Result};
use crate::model::Value;
use crate::model::companion::Companion;

/// How deep `and` and `or` may alternate.
const MAX_NESTING: usize = 20;

/// A condition on the entities of the model `E`.
///
/// It is a plain value, so a handler can choose and combine filters at run time. One that could not
/// be built, say from a number that is out of range, fails the query that runs it.
pub struct Filter<E> {
    pub(crate) node: Result<Node>,
    nesting: usize,
    model: PhantomData<fn() -> E>,
}

#[derive(Debug, Clone)]
pub(crate) enum Node {
    All(Vec<Node>),
    Any(Vec<Node>),
    Compare(Target, Comparison, Value),
    Among { target: Target, values: Vec<Value>, negated: bool },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Comparison {
    Eq,
    Lt,
    Le,
    Gt,
    Ge,
}

#[derive(Clone, Copy)]
enum Connective {
    And,
    Or,
}

/// The index that a filter or an order reads.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Target {
    Property { path: Cow<'static, str>, arity: Arity },
    Companion { companion: Companion<'static>, scope: Option<Value> },
}

/// How many values one entity has for a property.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Arity {
    One,
    Many,
    /// There is no model to say.
    Unknown,
}

impl Target {
    pub fn compare(self, comparison: Comparison, value: Value) -> Node {
        Node::Compare(self, comparison, value)
    }

    pub fn one_of(self, values: Vec<Value>) -> Node {
        Node::Among { target: self, values, negated: false }
    }

    pub fn none_of(self, values: Vec<Value>) -> Node {
        Node::Among { target: self, values, negated: true }
    }

    /// The property that the user knows it by.
    pub fn name(&self) -> &str {
        match self {
            Self::Property { path, .. } => path,
            Self::Companion { companion, .. } => companion.field,
        }
    }
}

impl<E> Filter<E> {
    pub(crate) fn from_node(node: Result<Node>) -> Self {
        Self { node, nesting: 0, model: PhantomData }
    }

    /// Matches what both match.
    pub fn and(self, other: Self) -> Self {
        Self::all([self, other])
    }

    /// Matches what either matches.
    pub fn or(self, other: Self) -> Self {
        Self::any([self, other])
    }

    /// Matches what all of `filters` match, and everything if there are none.
    pub fn all(filters: impl IntoIterator<Item = Self>) -> Self {
        Self::join(filters, Connective::And)
    }

    /// Matches what any of `filters` matches, and nothing if there are none.
    pub fn any(filters: impl IntoIterator<Item = Self>) -> Self {
        Self::join(filters, Connective::Or)
    }

    fn join(filters: impl IntoIterator<Item = Self>, connective: Connective) -> Self {
        let mut nodes = Vec::new();
        let mut nesting = 0;
        for filter in filters {
            match (filter.node, connective) {
                (Ok(Node::All(inner)), Connective::And)
                | (Ok(Node::Any(inner)), Connective::Or) => {
                    nesting = nesting.max(filter.nesting);
                    if nodes.is_empty() { nodes = inner } else { nodes.extend(inner) }
                }
                (Ok(node), _) => {
                    nesting = nesting.max(filter.nesting + 1);
                    nodes.push(node);
                }
                (Err(error), _) => return Self::from_node(Err(error)),
            }
        }
        if nesting > MAX_NESTING {
            let message = format!("`and` and `or` cannot be nested more than {MAX_NESTING} deep");
            return Self::from_node(Err(Error::invalid_query(message)));
        }
        let node = match connective {
            Connective::And => Node::All(nodes),
            Connective::Or => Node::Any(nodes),
        };
        Self { nesting, ..Self::from_node(Ok(node)) }
    }
}

/// What `Query::filter` takes: a [`Filter`], or an `Option` of one.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a filter on `{E}`",
    note = "build it from `{E}::fields()`"
)]
pub trait IntoFilter<E> {
    /// The filter. `None` matches everything.
    fn into_filter(self) -> Filter<E>;
}

#[diagnostic::do_not_recommend]
impl<E> IntoFilter<E> for Filter<E> {
    fn into_filter(self) -> Self {
        self
    }
}

#[diagnostic::do_not_recommend]
impl<E> IntoFilter<E> for Option<Filter<E>> {
    fn into_filter(self) -> Filter<E> {
        Filter::all(self)
    }
}

/// A sort order for the entities of the model `E`, from a field's `asc` or `desc`.
pub struct Order<E> {
    pub(crate) target: Result<Target>,
    pub(crate) descending: bool,
    model: PhantomData<fn() -> E>,
}

impl<E> Order<E> {
    pub(crate) fn new(target: Result<Target>, direction: Direction) -> Self {
        Self { target, descending: direction == Direction::Descending, model: PhantomData }
    }
}

impl<E> Clone for Filter<E> {
    fn clone(&self) -> Self {
        Self { node: self.node.clone(), ..*self }
    }
}

impl<E> Clone for Order<E> {
    fn clone(&self) -> Self {
        Self { target: self.target.clone(), ..*self }
    }
}

/// Shows no operands, which are users' data.
impl<E> fmt::Debug for Filter<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Filter").finish_non_exhaustive()
    }
}

impl<E> fmt::Debug for Order<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let field = self.target.as_ref().map(Target::name);
        f.debug_struct("Order")
            .field("field", &field)
            .field("descending", &self.descending)
            .finish()
    }
}
