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
use super::index::{Indexes, needed_indexes};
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
    /// Where whole entities stand in for a projection, the properties that it would have to find
    /// in their indexes.
    pub required: Vec<&'static str>,
    pub limit: Option<u64>,
}

impl Spec {
    pub fn plan(&self, mut select: Select, partition: &Partition) -> Result<Plan> {
        let (mut plain, mut on_companions) = (Vec::new(), Vec::new());
        sort_conditions(&self.filters, &mut plain, &mut on_companions);
        let range = Range::of(&on_companions, &self.orders, partition)?;
        let tree = self.tree(&plain, partition)?;
        let disjoint = split::is_disjoint(&tree);
        let tree = tree.with_legal_exclusions();
        let constants = fix_constants(&mut select, &tree);
        let mut filters = split::split(tree.clone())?;
        if range.as_ref().is_some_and(Range::is_empty) {
            filters.clear();
        }
        let merged = filters.len() > 1;
        if !self.distinct.is_empty() && (merged || range.is_some()) {
            return Err(Error::invalid_query(
                "`distinct` cannot be combined with a sharded or scoped index, or with more than 30 alternatives",
            ));
        }
        let (scope, shards) = match range {
            Some(range) if range.scope.is_some() => (Some(range), None),
            range => (None, range),
        };
        let order = match (&scope, &shards) {
            (None, None) if merged => self.total_order(&tree)?,
            (None, None) => orders(self.asked_orders()),
            _ => Vec::new(),
        };
        // The service projects no property that has an equality, and Google's emulator cannot page
        // a projection of one that would come after the key in the index.
        let sorts = |name: &str| order.iter().any(|it| name_of(&it.property) == name);
        let by_key = sorts(KEY) || tree.has_range_on(KEY);
        let is_projectable = |name: &&str| {
            let has_equality = tree.leaves().iter().any(|it| it.is_equality() && it.path == *name);
            !has_equality && (!by_key || sorts(name))
        };
        let projection = match (shards.as_ref().or(scope.as_ref()), &select) {
            (Some(range), _) if shards.is_some() => messages::keyed_projection(&[&range.property]),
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
        };
        let required = match &select {
            Select::Properties(names) if shards.is_some() || projection.is_empty() => names.clone(),
            _ => Vec::new(),
        };
        let sorts_list = self.asked_orders().any(|(.., arity)| arity == Arity::Many);
        let counts_twice = self.distinct.is_empty()
            && ((merged && !disjoint) || sorts_list || tree.spans_elements());
        let kind = (!self.kind.is_empty()).then(|| pb::KindExpression { name: self.kind.clone() });
        let distinct_on = self.distinct.iter().map(|name| messages::reference(name)).collect();
        let common = pb::Query {
            kind: Vec::from_iter(kind),
            projection,
            order,
            distinct_on,
            ..Default::default()
        };
        let leading = common.order.first().map(|order| name_of(&order.property));
        let leading = leading.filter(|name| *name != KEY && tree.has_range_on(name));
        let part = |filter: Tree| {
            let filter = leading.into_iter().fold(filter, Tree::led_by);
            let query = pb::Query { filter: filter.into_filter(), ..common.clone() };
            let Some(range) = &scope else { return query };
            range.restrict(&query, range.scope.as_deref().unwrap_or_default())
        };
        let parts = filters.into_iter().map(part).collect();
        Ok(Plan { parts, counts_twice, shards, select, constants, required, limit: self.limit })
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

    fn asked_orders(&self) -> impl Iterator<Item = Column<'_>> + Clone {
        self.orders.iter().map(|(target, descending)| match target {
            Target::Property { path, arity } => (&**path, *descending, *arity),
            Target::Companion { .. } => (target.name(), *descending, Arity::One),
        })
    }

    /// The orders, then those that inequalities imply, then the key: one order for all parts, in
    /// which an entity that two of them hold meets itself.
    fn total_order(&self, tree: &Tree) -> Result<Vec<pb::PropertyOrder>> {
        let ranged =
            tree.leaves().into_iter().filter(|leaf| leaf.is_inequality() && leaf.path != KEY);
        let mut implied: Vec<_> =
            ranged.map(|leaf| (leaf.path.as_str(), false, leaf.arity)).collect();
        implied.sort_unstable();
        let columns = self.asked_orders().chain(implied).chain([(KEY, false, Arity::One)]);
        match columns.clone().find(|(.., arity)| *arity == Arity::Many) {
            Some((name, ..)) => Err(unmergeable(name)),
            None => Ok(orders(columns)),
        }
    }
}

/// A property to sort by, and whether descending.
type Column<'a> = (&'a str, bool, Arity);

/// Leaves out those that cannot matter: a repeat, which the service refuses, and any after the key.
fn orders<'a>(columns: impl Iterator<Item = Column<'a>>) -> Vec<pb::PropertyOrder> {
    let (mut orders, mut seen) = (Vec::new(), Vec::new());
    for (name, descending, _) in columns {
        if !seen.contains(&name) && !seen.contains(&KEY) {
            seen.push(name);
            orders.push(messages::order(name, descending));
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

/// Sorts the conditions that must all hold into those on a companion and the rest.
fn sort_conditions<'a>(
    nodes: &'a [Node],
    plain: &mut Vec<&'a Node>,
    on_companions: &mut Vec<(&'a Target, Comparison, &'a Value)>,
) {
    for node in nodes {
        match node {
            Node::All(inner) => sort_conditions(inner, plain, on_companions),
            Node::Any(only) if only.len() == 1 => sort_conditions(only, plain, on_companions),
            Node::Compare(target @ Target::Companion { .. }, comparison, value) => {
                on_companions.push((target, *comparison, value));
            }
            _ => plain.push(node),
        }
    }
}

/// Takes the properties that an equality fixes out of a projection, and returns them encoded.
fn fix_constants(select: &mut Select, tree: &Tree) -> Vec<u8> {
    let mut constants = Vec::new();
    let (Select::Properties(names), Tree::All(conditions)) = (&mut *select, tree) else {
        return constants;
    };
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
