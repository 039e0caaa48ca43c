//! Filters and sort orders, as plain values.

use std::cmp::Ordering;
use std::fmt;
use std::marker::PhantomData;

use super::index::Direction;
use super::path::FieldPath;
use crate::error::{Error, Result};
use crate::model::Value;
use crate::model::variants::Variants;

/// How deep `and` and `or` may alternate.
const MAX_NESTING: usize = 20;

/// A condition on the entities of the model `E`.
///
/// It is a plain value, so a handler can choose and combine filters at run time. One that could not
/// be built, say from a value that cannot be encoded, fails the query that runs it.
pub struct Filter<E> {
    pub(crate) node: Result<Node>,
    nesting: usize,
    /// Whether it was built from a `None` or an empty `all`, which a delete refuses.
    pub(crate) has_blank: bool,
    model: PhantomData<fn() -> E>,
}

#[derive(Debug, Clone)]
pub(crate) enum Node {
    All(Vec<Node>),
    Any(Vec<Node>),
    /// Some value of the field passes the test.
    Test(Target, Test<Value>),
    /// One element of the list passes the filter.
    Element {
        list: FieldPath,
        filter: Box<Node>,
    },
    /// No index serves this, so the client checks it.
    Not(Box<Node>),
}

/// What one value must be. `V` is the form of the operands.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Test<V> {
    Among(Vec<V>),
    NotAmong(Vec<V>),
    /// Only a value of the operand's own type passes, so never null or NaN.
    Compare(Comparison, V),
    /// A range on an enum that is stored by name.
    Variant(VariantSet),
    NotNull,
    /// Any value at all, null too.
    Exists,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Comparison {
    Lt,
    Le,
    Gt,
    Ge,
}

impl Comparison {
    /// Whether a value passes that stands in this order to the operand.
    pub fn allows(self, order: Ordering) -> bool {
        match self {
            Self::Lt => order.is_lt(),
            Self::Le => order.is_le(),
            Self::Gt => order.is_gt(),
            Self::Ge => order.is_ge(),
        }
    }

    pub fn is_lower_bound(self) -> bool {
        matches!(self, Self::Gt | Self::Ge)
    }
}

/// Some variants of an enum.
#[derive(Debug, Clone)]
pub(crate) struct VariantSet {
    pub variants: &'static Variants,
    pub positions: Vec<usize>,
}

impl PartialEq for VariantSet {
    fn eq(&self, other: &Self) -> bool {
        self.positions == other.positions
    }
}

/// A field, and the index that a filter or an order reads it from.
#[derive(Debug, Clone)]
pub(crate) struct Target {
    pub field: FieldPath,
    pub index: IndexChoice,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum IndexChoice {
    Plain,
    Sharded,
    /// Within the scope where this other field of the model has this value.
    Scoped(&'static str, Value),
}

impl Target {
    pub fn plain(field: FieldPath) -> Self {
        Self { field, index: IndexChoice::Plain }
    }

    pub fn test(self, test: Test<Value>) -> Node {
        Node::Test(self, test)
    }
}

impl Node {
    pub fn not(self) -> Self {
        Self::Not(Box::new(self))
    }
}

#[derive(Clone, Copy)]
enum Connective {
    And,
    Or,
}

impl<E> Filter<E> {
    pub(crate) fn from_node(node: Result<Node>) -> Self {
        Self { node, nesting: 0, has_blank: false, model: PhantomData }
    }

    /// Puts the filter inside one more level of nesting.
    pub(super) fn wrapped(self, wrap: impl FnOnce(Node) -> Node) -> Self {
        let inner = Self { nesting: self.nesting + 1, node: self.node.map(wrap), ..self };
        Self::all([inner])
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
        let mut filters = filters.into_iter().peekable();
        let is_blank = filters.peek().is_none();
        let all = Self::join(filters, Connective::And);
        Self { has_blank: is_blank || all.has_blank, ..all }
    }

    /// Matches what any of `filters` matches, and nothing if there are none.
    pub fn any(filters: impl IntoIterator<Item = Self>) -> Self {
        Self::join(filters, Connective::Or)
    }

    fn join(filters: impl IntoIterator<Item = Self>, connective: Connective) -> Self {
        let mut nodes = Vec::new();
        let mut nesting = 0;
        let mut has_blank = false;
        for filter in filters {
            has_blank |= filter.has_blank;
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
        Self { nesting, has_blank, ..Self::from_node(Ok(node)) }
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
    pub(crate) direction: Direction,
    model: PhantomData<fn() -> E>,
}

impl<E> Order<E> {
    pub(crate) fn new(target: Result<Target>, direction: Direction) -> Self {
        Self { target, direction, model: PhantomData }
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
        let field = self.target.as_ref().map(|target| &target.field.name);
        f.debug_struct("Order").field("field", &field).field("direction", &self.direction).finish()
    }
}
