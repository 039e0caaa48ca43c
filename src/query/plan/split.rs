//! Splits a filter that is larger than the service takes into several that it does.

use super::tree::{Leaf, Tree};
use crate::error::{Error, Result};
use crate::pb::property_filter::Operator;

/// What one query may have, once its filter is expanded to an OR of ANDs.
const SERVICE_ALTERNATIVES: usize = 30;
/// The filters in all of those ANDs, and the orders.
const SERVICE_COMPONENTS: usize = 100;
pub(super) const MAX_ALTERNATIVES: usize = 3000;

/// What a query has beside the filter that is split.
pub(super) struct Overhead {
    pub orders: usize,
    /// Filters that each alternative gets later.
    pub filters: usize,
}

/// Filters that together match what `tree` does. There are none if it matches nothing.
pub(super) fn split(tree: Tree, overhead: Overhead) -> Result<Vec<Tree>> {
    let width = widest(&tree) + overhead.filters;
    let most = |width: usize| {
        let fitting = SERVICE_COMPONENTS.saturating_sub(overhead.orders) / width.max(1);
        fitting.clamp(1, SERVICE_ALTERNATIVES)
    };
    match alternatives(&tree) {
        0 => Ok(Vec::new()),
        count if count <= most(width) => Ok(vec![tree]),
        // An average over several parts adds one more filter to each.
        1..=MAX_ALTERNATIVES => Ok(split_to(tree, most(width + 1))),
        count => Err(too_many_alternatives(count)),
    }
}

pub(super) fn too_many_alternatives(count: usize) -> Error {
    Error::invalid_query(format!(
        "the filter expands to {count} alternatives or more, and the limit is {MAX_ALTERNATIVES}: \
         for a list of keys use `get_all`, and otherwise run it in parts"
    ))
}

/// The most filters in one alternative.
fn widest(tree: &Tree) -> usize {
    match tree {
        Tree::All(trees) => trees.iter().map(widest).sum(),
        Tree::Any(trees) => trees.iter().map(widest).max().unwrap_or(0),
        Tree::Leaf(_) => 1,
    }
}

pub(super) fn alternatives(tree: &Tree) -> usize {
    match tree {
        Tree::All(trees) => trees.iter().map(alternatives).fold(1, usize::saturating_mul),
        Tree::Any(trees) => trees.iter().map(alternatives).fold(0, usize::saturating_add),
        Tree::Leaf(leaf) if leaf.operator == Operator::In => leaf.values.len(),
        Tree::Leaf(_) => 1,
    }
}

fn split_to(tree: Tree, most: usize) -> Vec<Tree> {
    let total = alternatives(&tree);
    match tree {
        tree if total <= most => vec![tree],
        Tree::Leaf(Leaf { path, operator, values }) => {
            values.chunks(most).map(|values| Tree::leaf(&path, operator, values.to_vec())).collect()
        }
        Tree::Any(trees) => {
            let mut groups: Vec<(usize, Vec<Tree>)> = Vec::new();
            for piece in trees.into_iter().flat_map(|tree| split_to(tree, most)) {
                let size = alternatives(&piece);
                match groups.last_mut() {
                    Some((used, group)) if *used + size <= most => {
                        *used += size;
                        group.push(piece);
                    }
                    _ => groups.push((size, vec![piece])),
                }
            }
            groups.into_iter().map(|(_, group)| Tree::Any(group)).collect()
        }
        Tree::All(mut trees) => {
            trees.sort_by_key(alternatives);
            let Some(widest) = trees.pop() else { return Vec::new() };
            let others = total / alternatives(&widest);
            let with = |piece| Tree::All(trees.iter().cloned().chain([piece]).collect());
            let pieces = split_to(widest, (most / others).max(1));
            pieces.into_iter().flat_map(|piece| split_to(with(piece), most)).collect()
        }
    }
}
