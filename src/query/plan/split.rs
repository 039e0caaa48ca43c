//! Splits a filter with more alternatives than the service takes into several that it does.

use super::tree::{Leaf, Tree};
use crate::error::{Error, Result};
use crate::pb::property_filter::Operator;
use crate::query::filter::Arity;

/// What one query may have, once its filter is expanded to an OR of ANDs.
const SERVICE_ALTERNATIVES: usize = 30;
const MAX_ALTERNATIVES: usize = 3000;

/// Filters that together match what `tree` does. There are none if it matches nothing.
pub(super) fn split(tree: Tree) -> Result<Vec<Tree>> {
    match alternatives(&tree) {
        0 => Ok(Vec::new()),
        1..=MAX_ALTERNATIVES => Ok(split_to(tree, SERVICE_ALTERNATIVES)),
        count => Err(Error::invalid_query(format!(
            "the filter expands to {count} alternatives, and the limit is {MAX_ALTERNATIVES}: for \
             a list of keys use `get_all`, and otherwise run it in parts"
        ))),
    }
}

/// Whether no entity can match two of the filters that `tree` is split into.
pub(super) fn is_disjoint(tree: &Tree) -> bool {
    match tree {
        Tree::All(trees) => trees.iter().all(is_disjoint),
        Tree::Any(trees) => trees.len() <= 1 && trees.iter().all(is_disjoint),
        Tree::Leaf(leaf) => leaf.arity == Arity::One || leaf.only_value().is_some(),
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
        Tree::Leaf(Leaf { path, arity, operator, values }) => {
            let leaf = |values: &[_]| Leaf {
                path: path.clone(),
                arity,
                operator,
                values: values.to_vec(),
            };
            values.chunks(most).map(leaf).map(Tree::Leaf).collect()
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
