//! Turns what a user asked for into the queries that the service can run.

pub(crate) mod aggregation;
pub(crate) mod companion_range;
pub(super) mod floats;
pub(crate) mod messages;
mod split;
mod tree;

use prost::Message;

use self::companion_range::Range;
use self::tree::{Leaf, Tree};
use super::KEY;
use super::filter::{Arity, Comparison, Node, Target};
use super::index::shape::name_of;
use super::index::{Direction, Indexes, needed_indexes};
use crate::error::{Error, Result};
use crate::model::companion::shard_prefix;
use crate::model::entity::Index;
use crate::model::{Key, Record, Value};
use crate::pb;
use crate::pb::property_filter::Operator;
use crate::wire::hash;
use crate::wire::key::RawKey;
use crate::wire::partition::Partition;
use crate::wire::raw::Slot;

/// A query as the user built it.
#[derive(Clone, Default)]
pub(crate) struct Spec {
    /// Empty for a query over all kinds.
    pub kind: String,
    pub ancestor: Option<RawKey>,
    /// All of them must hold.
    pub filters: Vec<Node>,
    /// Each with whether it is descending.
    pub orders: Vec<(Target, bool)>,
    pub distinct: Vec<String>,
    pub limit: Option<u64>,
}

/// What a query returns of each entity.
#[doc(hidden)]
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Select {
    Entities,
    Keys,
    Properties(Vec<&'static str>),
}

/// How to run a [`Spec`].
#[derive(Debug, Clone)]
pub(crate) struct Plan {
    /// The rows are the union of these queries' rows. With none, there are no rows.
    pub parts: Vec<pb::Query>,
    /// Whether adding up the service's counts could count an entity twice.
    pub counts_twice: bool,
    /// Set if each part is to be run on each shard of an index.
    pub shards: Option<Range>,
    pub select: Select,
    /// Projected properties that an equality fixes, which the service refuses to project.
    pub constants: Vec<u8>,
    /// Set where whole entities are read in place of a projection. These properties must be indexed
    /// in an entity, or the projection would not have returned it.
    pub required: Vec<&'static str>,
    pub limit: Option<u64>,
}

/// A query's conditions on plain indexes, and the filters that the service runs for them.
struct SplitFilter {
    whole: Tree,
    /// Together they match what `whole` does. Each is within the service's limits.
    parts: Vec<Tree>,
}

impl SplitFilter {
    /// Whether the rows of several parts must be merged.
    fn needs_merge(&self) -> bool {
        self.parts.len() > 1
    }
}

impl Spec {
    pub fn plan(&self, mut select: Select, partition: &Partition) -> Result<Plan> {
        let mut plain = Vec::new();
        let mut on_companions = Vec::new();
        separate_conditions(&self.filters, &mut plain, &mut on_companions);
        let range = Range::of(&on_companions, &self.orders, partition)?;
        let tree = self.tree(&plain, partition)?;
        let disjoint = split::is_disjoint(&tree);
        let tree = tree.with_legal_exclusions();
        let constants = take_constants(&mut select, &tree);
        let mut filter = SplitFilter { parts: split::split(tree.clone())?, whole: tree };
        if range.as_ref().is_some_and(Range::is_empty) {
            filter.parts.clear();
        }
        if !self.distinct.is_empty() && (filter.needs_merge() || range.is_some()) {
            return Err(Error::invalid_query(
                "`distinct` cannot be combined with a sharded or scoped index, or with more than 30 alternatives",
            ));
        }

        let order = self.order(&filter, range.as_ref())?;
        let projection = self.projection(&select, &filter, range.as_ref(), &order);
        let reads_entities = projection.is_empty() || range.as_ref().is_some_and(Range::is_sharded);
        let required = match &select {
            Select::Properties(names) if reads_entities => names.clone(),
            _ => Vec::new(),
        };
        let sorts_list = self.asked_orders().any(|order| order.arity == Arity::Many);
        let parts_overlap = filter.needs_merge() && !disjoint;
        let counts_twice = self.distinct.is_empty()
            && (parts_overlap || sorts_list || filter.whole.spans_elements());
        let parts = self.parts(filter, range.as_ref(), order, projection);
        let shards = range.filter(Range::is_sharded);
        Ok(Plan { parts, counts_twice, shards, select, constants, required, limit: self.limit })
    }

    /// The order of every part. A query on a companion has none here: [`Range::restrict`] adds it.
    fn order(&self, filter: &SplitFilter, range: Option<&Range>) -> Result<Vec<pb::PropertyOrder>> {
        if range.is_some() {
            Ok(Vec::new())
        } else if filter.needs_merge() {
            self.total_order(&filter.whole)
        } else {
            Ok(effective_orders(self.asked_orders()))
        }
    }

    /// What every part projects. It is empty where whole entities must be read.
    fn projection(
        &self,
        select: &Select,
        filter: &SplitFilter,
        range: Option<&Range>,
        order: &[pb::PropertyOrder],
    ) -> Vec<pb::Projection> {
        // The service projects no property that has an equality, and Google's emulator cannot page
        // a projection of one that would come after the key in the index.
        let sorts = |name: &str| order.iter().any(|it| name_of(&it.property) == name);
        let by_key = sorts(KEY) || filter.whole.has_range_on(KEY);
        let is_projectable = |name: &&str| {
            let leaves = filter.whole.leaves();
            let has_equality = leaves.iter().any(|it| it.is_equality() && it.path == *name);
            !has_equality && (!by_key || sorts(name))
        };
        let merged = filter.needs_merge();
        match (range, select) {
            (Some(range), _) if range.is_sharded() => {
                messages::keyed_projection(&[&range.property])
            }
            (_, Select::Entities) => Vec::new(),
            // Merging needs the values that the rows are sorted by.
            (Some(range), Select::Keys) if merged => messages::keyed_projection(&[&range.property]),
            (_, Select::Keys) if !merged || order.len() == 1 => messages::keyed_projection(&[]),
            _ if merged => Vec::new(),
            (_, Select::Properties(names))
                if !self.distinct.is_empty() || names.iter().all(is_projectable) =>
            {
                messages::keyed_projection(names)
            }
            _ => Vec::new(),
        }
    }

    /// One query for each part of the filter. A scoped range is applied here, and a sharded one by
    /// [`Plan::queries`], once the number of shards is known.
    fn parts(
        &self,
        filter: SplitFilter,
        range: Option<&Range>,
        order: Vec<pb::PropertyOrder>,
        projection: Vec<pb::Projection>,
    ) -> Vec<pb::Query> {
        let mut common = pb::Query {
            projection,
            order,
            distinct_on: self.distinct.iter().map(|name| messages::reference(name)).collect(),
            ..Default::default()
        };
        if !self.kind.is_empty() {
            common.kind = vec![pb::KindExpression { name: self.kind.clone() }];
        }
        let first_order = common.order.first().map(|order| name_of(&order.property));
        let ranged_order =
            first_order.filter(|name| *name != KEY && filter.whole.has_range_on(name));
        let query_for = |mut part: Tree| {
            if let Some(name) = ranged_order {
                part = part.sortable_by(name);
            }
            let query = pb::Query { filter: part.into_filter(), ..common.clone() };
            match range {
                Some(range @ Range { scope: Some(prefix), .. }) => range.restrict(&query, prefix),
                _ => query,
            }
        };
        filter.parts.into_iter().map(query_for).collect()
    }

    fn tree(&self, conditions: &[&Node], partition: &Partition) -> Result<Tree> {
        let mut trees = Vec::new();
        if let Some(ancestor) = &self.ancestor {
            ancestor.require_usable(partition)?;
            let key = Value::Key(Key::<Record>::from_raw(ancestor.clone()));
            let values = vec![messages::value(&key, Index::Yes, partition)?];
            trees.push(Tree::Leaf(Leaf {
                path: KEY.into(),
                arity: Arity::One,
                operator: Operator::HasAncestor,
                values,
            }));
        }
        for node in conditions {
            trees.push(Tree::of(node, partition)?);
        }
        Ok(Tree::all(trees))
    }

    fn asked_orders(&self) -> impl Iterator<Item = SortProperty<'_>> + Clone {
        self.orders.iter().map(|(target, descending)| SortProperty {
            name: target.name(),
            direction: if *descending { Direction::Descending } else { Direction::Ascending },
            arity: match target {
                Target::Property { arity, .. } => *arity,
                Target::Companion { .. } => Arity::One,
            },
        })
    }

    /// The user's orders, then those that inequalities imply, then the key. All parts share this
    /// order, so the copies of an entity that several parts return are adjacent in the merge.
    fn total_order(&self, tree: &Tree) -> Result<Vec<pb::PropertyOrder>> {
        let ranged =
            tree.leaves().into_iter().filter(|leaf| leaf.is_inequality() && leaf.path != KEY);
        let mut implied: Vec<_> =
            ranged.map(|leaf| SortProperty::ascending(&leaf.path, leaf.arity)).collect();
        implied.sort_unstable_by_key(|it| (it.name, it.arity));
        let key = SortProperty::ascending(KEY, Arity::One);
        let properties = self.asked_orders().chain(implied).chain([key]);
        if let Some(list) = properties.clone().find(|it| it.arity == Arity::Many) {
            return Err(unmergeable(list.name));
        }
        Ok(effective_orders(properties))
    }
}

/// A property to sort by.
#[derive(Clone, Copy)]
struct SortProperty<'a> {
    name: &'a str,
    direction: Direction,
    arity: Arity,
}

impl<'a> SortProperty<'a> {
    fn ascending(name: &'a str, arity: Arity) -> Self {
        Self { name, direction: Direction::Ascending, arity }
    }
}

/// Leaves out the orders that cannot matter: a repeat, which the service refuses, and any after the
/// key.
fn effective_orders<'a>(
    properties: impl Iterator<Item = SortProperty<'a>>,
) -> Vec<pb::PropertyOrder> {
    let mut orders = Vec::new();
    let mut seen = Vec::new();
    for SortProperty { name, direction, .. } in properties {
        if !seen.contains(&name) && !seen.contains(&KEY) {
            seen.push(name);
            orders.push(messages::order(name, direction));
        }
    }
    orders
}

pub(crate) fn unmergeable(name: &str) -> Error {
    Error::invalid_query(format!(
        "a filter with more than 30 alternatives is split, and the parts cannot be merged in the \
         order of {name:?}, which is a list"
    ))
}

/// Separates the conditions that must all hold into those on a companion and the rest.
fn separate_conditions<'a>(
    nodes: &'a [Node],
    plain: &mut Vec<&'a Node>,
    on_companions: &mut Vec<(&'a Target, Comparison, &'a Value)>,
) {
    for node in nodes {
        match node {
            Node::All(inner) => separate_conditions(inner, plain, on_companions),
            Node::Any(only) if only.len() == 1 => separate_conditions(only, plain, on_companions),
            Node::Compare(target @ Target::Companion { .. }, comparison, value) => {
                on_companions.push((target, *comparison, value));
            }
            _ => plain.push(node),
        }
    }
}

/// Takes the properties that an equality fixes out of a projection, and returns them encoded.
fn take_constants(select: &mut Select, tree: &Tree) -> Vec<u8> {
    let mut constants = Vec::new();
    let Select::Properties(names) = select else { return constants };
    let Tree::All(conditions) = tree else { return constants };
    for condition in conditions {
        if let Tree::Leaf(leaf) = condition
            && let Some(value) = leaf.only_value()
            && let Some(at) = names.iter().position(|name| *name == leaf.path)
        {
            Slot::Property(names.remove(at).as_bytes())
                .copy(&mut constants, &value.encode_to_vec());
        }
    }
    if names.is_empty() {
        *select = Select::Keys;
    }
    constants
}

impl Plan {
    /// The queries that are sent, those on a sharded index for the first `shards` shards.
    pub fn queries(&self, shards: u16) -> Vec<pb::Query> {
        let Some(range) = &self.shards else { return self.parts.clone() };
        let each_shard =
            |part| (0..shards).map(move |shard| range.restrict(part, &shard_prefix(shard)));
        self.parts.iter().flat_map(each_shard).collect()
    }

    /// The composite indexes that reading its rows needs.
    pub fn indexes(&self) -> Indexes {
        self.queries(1).iter().flat_map(|query| needed_indexes(query, &[])).collect()
    }

    /// What a page token must match. It leaves out the limit, which may change between pages.
    pub fn fingerprint(&self, partition: &Partition) -> [u8; 32] {
        let queries = self.queries(1).into_iter().map(|query| query.encode_to_vec());
        hash::digest([partition.encoded().to_vec()].into_iter().chain(queries))
    }
}
