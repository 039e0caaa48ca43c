//! A query in words, for traces. They hold no value, and no property name that was chosen at run time.

use std::collections::BTreeSet;
use std::fmt::{self, Display, Formatter};

use super::filter::{Comparison, IndexChoice, Node, Target, Test};
use super::index::Direction;
use super::path::FieldPath;
use super::plan::Spec;

impl Spec {
    /// The fields that it uses, such as ` where done, owner order by due`. It may be empty.
    pub fn outline(&self) -> impl Display {
        fmt::from_fn(|f| {
            let tested = self.nodes().into_iter().filter_map(|node| match node {
                Node::Test(target, _) => Some(name(&target.field)),
                _ => None,
            });
            let ancestor = self.ancestor.as_ref().map(|_| "ancestor");
            let tested = BTreeSet::from_iter(tested.chain(ancestor));
            list(f, " where ", ", ", tested)?;
            list(f, " order by ", ", ", self.orders.iter().map(|(target, _)| name(&target.field)))
        })
    }

    /// The query as the user built it, in the style of GQL, with `?` for each value.
    pub fn text(&self) -> impl Display {
        fmt::from_fn(|f| {
            f.write_str("SELECT")?;
            if !self.distinct.is_empty() {
                list(f, " DISTINCT ON (", ", ", self.distinct.iter().map(name))?;
                f.write_str(")")?;
            }
            f.write_str(" *")?;
            list(f, " FROM ", "", Some(&self.kind).filter(|kind| !kind.is_empty()))?;
            let ancestor = self.ancestor.as_ref().map(|_| "__key__ HAS ANCESTOR ?".to_owned());
            let filters = self.filters.iter().filter(|node| !is_blank(node));
            let filters = filters.map(|node| condition(node).to_string());
            list(f, " WHERE ", " AND ", ancestor.into_iter().chain(filters))?;
            let order = |(target, direction): &(Target, Direction)| {
                let suffix = if *direction == Direction::Descending { " DESC" } else { "" };
                format!("{}{suffix}", operand(target))
            };
            list(f, " ORDER BY ", ", ", self.orders.iter().map(order))?;
            list(f, " LIMIT ", "", self.limit.map(|_| "?"))
        })
    }
}

/// Writes nothing if there are no items.
fn list(
    f: &mut Formatter<'_>,
    heading: &str,
    separator: &str,
    items: impl IntoIterator<Item = impl Display>,
) -> fmt::Result {
    let mut items = items.into_iter().enumerate();
    items
        .try_for_each(|(at, item)| write!(f, "{}{item}", if at == 0 { heading } else { separator }))
}

/// A `Record`'s property names may be data, such as the keys of a map.
fn name(field: &FieldPath) -> &str {
    if field.steps.is_empty() && !field.is_key() { "?" } else { &field.name }
}

fn operand(target: &Target) -> impl Display {
    fmt::from_fn(move |f| match &target.index {
        IndexChoice::Scoped(scope, _) => write!(f, "{} WITHIN({scope} = ?)", name(&target.field)),
        IndexChoice::Plain | IndexChoice::Sharded => f.write_str(name(&target.field)),
    })
}

fn is_blank(node: &Node) -> bool {
    matches!(node, Node::All(inner) if inner.iter().all(is_blank))
}

fn condition(node: &Node) -> impl Display {
    fmt::from_fn(move |f| write_condition(f, node))
}

fn write_condition(f: &mut Formatter<'_>, node: &Node) -> fmt::Result {
    let mut group = |separator, nodes: &[Node], if_empty| match nodes {
        [] => f.write_str(if_empty),
        [only] => write_condition(f, only),
        _ => list(f, "(", separator, nodes.iter().map(condition)).and_then(|()| f.write_str(")")),
    };
    match node {
        Node::All(nodes) => group(" AND ", nodes, "TRUE"),
        Node::Any(nodes) => group(" OR ", nodes, "FALSE"),
        Node::Element { filter, .. } => write!(f, "ANY({})", condition(filter)),
        Node::Not(inner) => write!(f, "NOT {}", condition(inner)),
        Node::Test(target, test) => {
            let test = match test {
                Test::Among(values) if values.len() == 1 => "= ?",
                Test::NotAmong(values) if values.len() == 1 => "!= ?",
                Test::Among(_) | Test::Variant(_) => "IN (?)",
                Test::NotAmong(_) => "NOT IN (?)",
                Test::Compare(Comparison::Lt, _) => "< ?",
                Test::Compare(Comparison::Le, _) => "<= ?",
                Test::Compare(Comparison::Gt, _) => "> ?",
                Test::Compare(Comparison::Ge, _) => ">= ?",
                Test::NotNull => "IS NOT NULL",
                Test::Exists => "EXISTS",
            };
            write!(f, "{} {test}", operand(target))
        }
    }
}
