//! Finds and replaces the indexes that a query reads.

use super::{Select, Spec};
use crate::error::Result;
use crate::model::entity::FieldInfo;
use crate::pb;
use crate::pb::filter::FilterType;
use crate::query::KEY;
use crate::query::filter::{IndexChoice, Node, Target};
use crate::query::index::Indexes;
use crate::wire::partition::Partition;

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

    /// The query as it runs until its renamed fields are reindexed, if it has any.
    fn under_old_names(&self) -> Option<Self> {
        let old_name = |field: &FieldInfo| field.aliases.first().copied().unwrap_or(field.name);
        let mut old = self.clone();
        let mut is_renamed = false;
        old.visit_targets(&mut |Target { field, index }| {
            if field.steps.iter().any(|step| !step.aliases.is_empty()) {
                let names = Vec::from_iter(field.steps.iter().map(|step| old_name(step)));
                field.name = names.join(".").into();
                is_renamed = true;
            }
            if let IndexChoice::Scoped(scope, _) = index
                && let Some(renamed) =
                    self.fields.iter().find(|it| it.name == *scope && !it.aliases.is_empty())
            {
                *scope = old_name(renamed);
                is_renamed = true;
            }
        });
        is_renamed.then_some(old)
    }

    /// The composite indexes that it needs as it is declared, and during a rename.
    pub fn indexes(&self, select: Select, partition: &Partition) -> Result<Indexes> {
        // A projection of a renamed field reads whole entities until then.
        let old_select = match &select {
            Select::Properties(fields) if fields.iter().any(|it| !it.aliases.is_empty()) => {
                Select::Entities
            }
            select => select.clone(),
        };
        let old = self.under_old_names().and_then(|old| old.plan(old_select, partition).ok());
        let plans = [self.plan(select, partition)?].into_iter().chain(old);
        Ok(plans.flat_map(|plan| plan.indexes()).collect())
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
