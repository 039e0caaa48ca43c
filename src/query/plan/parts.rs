//! Writes the service's queries for a query's groups.

use prost::Message;

use super::check::RowCheck;
use super::companion_range::Range;
use super::groups::{Group, SortColumn, SortValue};
use super::row_order::RowOrder;
use super::split::{Overhead, split};
use super::tree::Tree;
use super::{Plan, Select, Spec, messages};
use crate::error::Result;
use crate::model::{Key, Record, Value};
use crate::pb;
use crate::pb::property_filter::Operator;
use crate::query::KEY;
use crate::query::index::Direction;
use crate::query::path::FieldPath;
use crate::wire::partition::Partition;
use crate::wire::raw::Slot;

pub(super) struct PartBuilder<'a> {
    pub spec: &'a Spec,
    pub groups: Vec<Group>,
    pub range: Option<Range>,
    pub select: Select,
    pub check: Option<RowCheck>,
    pub partition: &'a Partition,
}

/// The filter of one of the service's queries.
struct Part {
    group: usize,
    filter: Tree,
}

impl PartBuilder<'_> {
    pub fn build(mut self) -> Result<Plan> {
        let mut parts = self.split_groups()?;
        let sorts_by_list = self.groups.iter().any(Group::sorts_by_list);
        let mut is_distinct_on_client = false;
        if !self.spec.distinct.is_empty() {
            match self.distinct_part(&parts).filter(|_| !sorts_by_list) {
                Some(part) => parts = vec![part],
                None => is_distinct_on_client = true,
            }
        }
        let is_merged = parts.len() > 1 || sorts_by_list || is_distinct_on_client;
        let constants = if is_merged { Vec::new() } else { self.take_constants() };

        let mut queries = Vec::new();
        for Part { group, filter } in &parts {
            let group = &self.groups[*group];
            let order = if is_merged { self.total_order(group) } else { self.order(group, filter) };
            let mut query = self.query(group, filter.clone(), &order);
            query.projection = if is_merged {
                self.merged_projection(&order)
            } else {
                self.projection(filter, &order)
            };
            if !is_distinct_on_client {
                let names = self.spec.distinct.iter().map(|field| &field.name);
                query.distinct_on = names.map(|name| messages::reference(name)).collect();
            }
            queries.push(query);
        }

        let has_alternatives =
            self.groups.len() > 1 || self.groups.iter().any(|it| it.branches.len() > 1);
        let counts_twice =
            (parts.len() > 1 && has_alternatives) || self.groups.iter().any(Group::spans_elements);
        let has_only_key = |group: &Group| group.columns().all(|column| column.field.is_key());
        let is_in_key_order = self.range.is_none() && self.groups.iter().all(has_only_key);
        let needs_entities = self.check.is_some() || !matches!(self.select, Select::Keys);
        let merge = is_merged.then(|| self.row_order(&parts));
        Ok(Plan {
            parts: queries,
            shards: self.range.filter(Range::is_sharded),
            merge,
            check: self.check,
            needs_entities,
            counts_twice,
            is_distinct_on_client,
            is_in_key_order,
            constants,
            limit: self.spec.limit,
            backward: None,
        })
    }

    fn split_groups(&self) -> Result<Vec<Part>> {
        let mut parts = Vec::new();
        for (number, group) in self.groups.iter().enumerate() {
            let filter = Tree::all(vec![self.ancestor()?, group.filter()]);
            let filters = self.split(group, filter)?;
            parts.extend(filters.into_iter().map(|filter| Part { group: number, filter }));
        }
        Ok(parts)
    }

    fn split(&self, group: &Group, filter: Tree) -> Result<Vec<Tree>> {
        let filter = filter.with_legal_exclusions();
        let added = match &self.range {
            // Its two bounds, and the filter that an average over several parts adds.
            Some(range) => 2 + usize::from(range.is_sharded()),
            None => usize::from(filter.has_range()),
        };
        let key_orders = self.range.iter().filter(|range| range.key_order.is_some()).count();
        split(filter, Overhead { orders: group.columns().count() + 1 + key_orders, filters: added })
    }

    fn ancestor(&self) -> Result<Tree> {
        let Some(ancestor) = &self.spec.ancestor else { return Ok(Tree::EVERYTHING) };
        ancestor.require_usable(self.partition)?;
        let key = Value::Key(Key::<Record>::from_raw(ancestor.clone()));
        Ok(Tree::leaf(KEY, Operator::HasAncestor, vec![messages::operand(&key, self.partition)?]))
    }

    /// The one part, if the service can make it `distinct`. It takes no equality on such a field.
    fn distinct_part(&self, parts: &[Part]) -> Option<Part> {
        let [Part { group, filter }] = parts else { return None };
        if self.check.is_some() || self.spec.distinct.iter().any(FieldPath::is_key) {
            return None;
        }
        let names = self.spec.distinct.iter().map(|field| &field.name);
        let filter = names.fold(filter.clone(), |filter, name| filter.without_equalities_on(name));
        let [filter] = self.split(&self.groups[*group], filter).ok()?.try_into().ok()?;
        Some(Part { group: *group, filter })
    }

    /// The order of a part that stands alone. A query on a companion gets its own from its range.
    fn order<'g>(&self, group: &'g Group, filter: &Tree) -> Vec<(&'g str, Direction)> {
        // With no inequality, `distinct` sorts by itself.
        if self.range.is_some() || (self.spec.orders.is_empty() && !filter.has_range()) {
            return Vec::new();
        }
        sorted_by(group.asked.iter())
    }

    /// An order that leaves no ties, so that the client knows it as well as the service.
    fn total_order<'g>(&self, group: &'g Group) -> Vec<(&'g str, Direction)> {
        if self.range.is_some() {
            return Vec::new();
        }
        let mut order = sorted_by(group.columns());
        if order.iter().all(|(name, _)| *name != KEY) {
            order.push((KEY, Direction::Ascending));
        }
        order
    }

    fn query(&self, group: &Group, mut filter: Tree, order: &[(&str, Direction)]) -> pb::Query {
        // The service ignores an order on a property that has one value.
        let common = group.common();
        let is_fixed = |name: &str| {
            let mut conditions = common.iter().filter(|it| it.field.name == name);
            !filter.has_range_on(name) && conditions.any(|it| it.filter.only_value().is_some())
        };
        if let Some((first, _)) = order.iter().find(|(name, _)| !is_fixed(name))
            && *first != KEY
        {
            filter = filter.sortable_by(first);
        }
        let kind = Some(&self.spec.kind).filter(|kind| !kind.is_empty());
        let mut query = pb::Query {
            kind: Vec::from_iter(kind.map(|name| pb::KindExpression { name: name.clone() })),
            filter: filter.into_filter(),
            order: order.iter().map(|(name, it)| messages::order(name, *it)).collect(),
            ..Default::default()
        };
        match &self.range {
            Some(range @ Range { scope: Some(prefix), key_order, .. }) => {
                // The service would add these by itself, ascending in both directions.
                if let Some(direction) = *key_order {
                    let implied = group.implied.iter().map(|column| &column.field.name);
                    query.order = implied.map(|name| messages::order(name, direction)).collect();
                }
                range.restrict(&query, prefix)
            }
            _ => query,
        }
    }

    /// What a part that stands alone projects. It is empty where whole entities must be read.
    fn projection(&self, filter: &Tree, order: &[(&str, Direction)]) -> Vec<pb::Projection> {
        // The service projects no property that has an equality, and Google's emulator cannot page
        // a projection of one that would come after the key in the index.
        let sorts = |name: &str| order.iter().any(|(sorted, _)| *sorted == name);
        let by_key = sorts(KEY)
            || filter.has_range_on(KEY)
            || self.range.as_ref().is_some_and(|range| range.key_order.is_some());
        let is_projectable =
            |name: &&str| !filter.has_equality_on(name) && (!by_key || sorts(name));
        match (&self.range, &self.select) {
            (Some(range), _) if range.is_sharded() => {
                messages::keyed_projection(&[&range.property])
            }
            _ if self.check.is_some() => Vec::new(),
            (_, Select::Keys) => messages::keyed_projection(&[]),
            (_, Select::Properties(fields)) => {
                let names: Vec<_> = fields.iter().map(|field| field.name).collect();
                if names.iter().all(is_projectable) {
                    messages::keyed_projection(&names)
                } else {
                    Vec::new()
                }
            }
            (_, Select::Entities | Select::CheckedEntities) => Vec::new(),
        }
    }

    /// What a merged part projects, which must include all that the rows are sorted by.
    fn merged_projection(&self, order: &[(&str, Direction)]) -> Vec<pb::Projection> {
        let wants_keys = self.check.is_none() && matches!(self.select, Select::Keys);
        let is_by_key = self.groups.len() == 1 && order.iter().all(|(name, _)| *name == KEY);
        match &self.range {
            Some(range) if range.is_sharded() || wants_keys => {
                messages::keyed_projection(&[&range.property])
            }
            None if wants_keys && is_by_key => messages::keyed_projection(&[]),
            _ => Vec::new(),
        }
    }

    /// Takes the properties that an equality fixes out of a projection, and returns them encoded.
    fn take_constants(&mut self) -> Vec<u8> {
        let mut constants = Vec::new();
        let (Select::Properties(fields), [group], None) =
            (&mut self.select, &self.groups[..], &self.check)
        else {
            return constants;
        };
        for condition in group.common() {
            if let Some(value) = condition.filter.only_value()
                && let Some(at) = fields.iter().position(|field| field.name == condition.field.name)
            {
                let name = fields.remove(at).name;
                Slot::Property(name.as_bytes())
                    .copy(&mut constants, &value.message.encode_to_vec());
            }
        }
        if fields.is_empty() {
            self.select = Select::Keys;
        }
        constants
    }

    fn row_order(&mut self, parts: &[Part]) -> RowOrder {
        let Some(range) = &self.range else {
            return RowOrder {
                groups: std::mem::take(&mut self.groups),
                group_of_part: parts.iter().map(|part| part.group).collect(),
                distinct: self.spec.distinct.len(),
            };
        };
        // No two entities have one companion, so that alone is a total order for all groups.
        let companion = FieldPath::unmodelled(range.property.clone());
        let asked = vec![SortColumn::new(&companion, range.direction)];
        let group = Group { branches: Vec::new(), asked, implied: Vec::new() };
        RowOrder { groups: vec![group], group_of_part: vec![0; parts.len()], distinct: 0 }
    }
}

fn sorted_by<'g>(columns: impl Iterator<Item = &'g SortColumn>) -> Vec<(&'g str, Direction)> {
    let present = columns.filter(|column| column.value != SortValue::Absent);
    present.map(|column| (&*column.field.name, column.direction)).collect()
}
