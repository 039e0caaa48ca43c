//! Finds and replaces the indexes that a query reads.

use super::Spec;
use crate::pb;
use crate::pb::filter::FilterType;
use crate::query::KEY;
use crate::query::filter::{Node, Target};

impl Target {
    fn is_same(&self, other: &Self) -> bool {
        self.field.name == other.field.name && self.index == other.index
    }
}

impl Spec {
    /// The fields that it filters or sorts by, each once.
    pub fn targets(&self) -> Vec<Target> {
        let mut targets = Vec::<Target>::new();
        self.clone().visit_targets(&mut |target| {
            if !target.field.is_key() && !targets.iter().any(|known| known.is_same(target)) {
                targets.push(target.clone());
            }
        });
        targets
    }

    /// Reads the field of `from` through the property and the index of `to`.
    pub fn retarget(&mut self, from: &Target, to: &Target) {
        self.visit_targets(&mut |target| {
            if target.is_same(from) {
                target.index = to.index.clone();
                target.field.name = to.field.name.clone();
                target.field.writers = to.field.writers;
                target.field.was_optional = to.field.was_optional;
            }
        });
    }

    fn visit_targets(&mut self, visit: &mut dyn FnMut(&mut Target)) {
        self.filters.iter_mut().for_each(|node| visit_node(node, visit));
        self.orders.iter_mut().for_each(|(target, _)| visit(target));
        for field in &mut self.distinct {
            let mut target = Target::plain(field.clone());
            visit(&mut target);
            *field = target.field;
        }
    }
}

fn visit_node(node: &mut Node, visit: &mut dyn FnMut(&mut Target)) {
    match node {
        Node::All(nodes) | Node::Any(nodes) => {
            nodes.iter_mut().for_each(|node| visit_node(node, visit))
        }
        Node::Test(target, _) => visit(target),
        Node::Element { filter: node, .. } | Node::Not(node) => visit_node(node, visit),
    }
}

/// The properties whose indexes the service reads for `query`.
pub(crate) fn indexes_read(query: &pb::Query) -> Vec<String> {
    let sorted = query.order.iter().filter_map(|order| order.property.as_ref());
    let projected = query.projection.iter().filter_map(|it| it.property.as_ref());
    let mut properties: Vec<_> = sorted.chain(projected).chain(&query.distinct_on).collect();
    let mut filters = Vec::from_iter(&query.filter);
    while let Some(filter) = filters.pop() {
        match &filter.filter_type {
            Some(FilterType::CompositeFilter(composite)) => filters.extend(&composite.filters),
            Some(FilterType::PropertyFilter(filter)) => properties.extend(&filter.property),
            None => {}
        }
    }
    properties.into_iter().filter(|it| it.name != KEY).map(|it| it.name.clone()).collect()
}
