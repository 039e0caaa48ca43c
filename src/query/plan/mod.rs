//! Turns what a user asked for into the queries that the service can run.
//!
//! 1. The filter is expanded to an OR of ANDs (`branches`).
//! 2. Each branch becomes conditions on the indexes, which find at least the entities that pass it
//!    (`conditions`, `companion_range`). Where they can find more, the client checks each (`check`).
//! 3. Branches that the service cannot run in one order go to separate groups (`groups`).
//! 4. Each group becomes one query, or several if it is too large (`parts`, `split`).
//! 5. If there are several, or an entity can come twice, the client merges them (`row_order`).

pub(crate) mod aggregation;
mod branches;
pub(crate) mod check;
pub(crate) mod companion_range;
mod conditions;
mod groups;
pub(crate) mod messages;
mod operand;
mod parts;
mod presence;
mod retarget;
mod reversal;
pub(crate) mod row_order;
mod split;
mod tree;

use prost::Message;

use self::branches::{Branch, Term};
use self::check::RowCheck;
use self::companion_range::Range;
use self::groups::SortColumn;
use self::parts::PartBuilder;
pub(crate) use self::retarget::indexes_read;
use self::row_order::RowOrder;
use super::filter::{IndexChoice, Node, Target, Test};
use super::index::{Direction, Indexes, needed_indexes};
use super::path::FieldPath;
use crate::error::{Error, Result};
use crate::model::entity::FieldInfo;
use crate::pb;
use crate::wire::hash;
use crate::wire::key::RawKey;
use crate::wire::partition::Partition;

/// A query as the user built it.
#[derive(Clone, Default)]
pub(crate) struct Spec {
    /// Empty for a query over all kinds.
    pub kind: String,
    /// The fields of its model.
    pub fields: &'static [FieldInfo],
    pub ancestor: Option<RawKey>,
    /// All of them must hold.
    pub filters: Vec<Node>,
    /// Whether one of them was built from a `None` or an empty `Filter::all`.
    pub has_blank_filter: bool,
    pub orders: Vec<(Target, Direction)>,
    pub distinct: Vec<FieldPath>,
    pub limit: Option<u64>,
    pub is_reversible: bool,
}

/// What a query needs of each entity.
#[doc(hidden)]
#[derive(Debug, Clone)]
pub enum Select {
    Entities,
    /// Entities that the client has checked against the filter, whatever the index says.
    CheckedEntities,
    Keys,
    Properties(Vec<&'static FieldInfo>),
}

/// How to run a [`Spec`].
#[derive(Debug, Clone)]
pub(crate) struct Plan {
    /// The rows are among those of these queries. With none, there are no rows.
    pub parts: Vec<pb::Query>,
    /// Set if each part is to be run on each shard of an index.
    pub shards: Option<Range>,
    /// Set if the client must put the rows in order, or drop repeats.
    pub merge: Option<RowOrder>,
    /// Set if the parts can return entities that do not pass the filter.
    pub check: Option<RowCheck>,
    /// Whether the rows of a sharded index are looked up.
    pub needs_entities: bool,
    /// Whether adding up the service's counts could count an entity twice.
    pub counts_twice: bool,
    /// Whether the client must keep only the first row of each `distinct` value.
    pub is_distinct_on_client: bool,
    /// Whether the service reads the parts in the order of the key alone.
    pub is_in_key_order: bool,
    /// Projected properties that an equality fixes, which the service refuses to project.
    pub constants: Vec<u8>,
    pub limit: Option<u64>,
    /// For a reversible query: the same parts, with every order reversed.
    pub backward: Option<Box<Self>>,
}

impl Spec {
    pub fn plan(&self, select: Select, partition: &Partition) -> Result<Plan> {
        if self.is_reversible {
            self.plan_both_ways(select, partition)
        } else {
            self.plan_one_way(select, partition, None)
        }
    }

    /// `key_order` is to follow the order of a scoped index.
    fn plan_one_way(
        &self,
        select: Select,
        partition: &Partition,
        key_order: Option<Direction>,
    ) -> Result<Plan> {
        let mut branches = branches::branches(&self.filters, partition)?;
        let mut range = Range::of(&branches, &self.orders, partition)?;
        if let Some(range) = &mut range {
            range.key_order = key_order.filter(|_| !range.is_sharded());
            self.check_beside_companion(range, &branches)?;
            if range.is_empty() {
                branches.clear();
            }
        }
        self.check_projected(&select, &branches)?;
        let orders = if range.is_some() { Vec::new() } else { self.sort_columns(&branches)? };
        let groups = groups::groups(&branches, &orders, partition)?;

        let is_exact = groups.iter().flat_map(|group| &group.branches).all(|it| it.is_exact)
            && range.as_ref().is_none_or(|range| range.is_exact);
        // Writers that know nothing of companions leave them stale.
        // And an older model leaves a variant's field behind when it changes the variant.
        let is_of_variant = |term: &Term| {
            term.field().is_some_and(|field| field.steps.iter().any(|step| step.only_in.is_some()))
        };
        let may_be_stray = matches!(select, Select::Entities)
            && self.distinct.is_empty()
            && branches.iter().flatten().any(is_of_variant);
        let must_check = !is_exact
            || may_be_stray
            || matches!(select, Select::CheckedEntities)
            || (range.is_some() && !matches!(select, Select::Keys));
        let mut check = None;
        if must_check {
            self.add_scope(&mut branches, range.as_ref(), partition)?;
            check = Some(RowCheck { branches, is_sent: is_exact });
        }

        let builder = PartBuilder { spec: self, groups, range, select, check, partition };
        builder.build()
    }

    /// The orders that can matter, with the `distinct` fields leading.
    fn sort_columns(&self, branches: &[Branch]) -> Result<Vec<SortColumn>> {
        let asked = self.orders.iter().map(|(target, it)| SortColumn::new(&target.field, *it));
        let distinct = self.distinct.iter().map(|it| SortColumn::new(it, Direction::Ascending));
        let is_distinct =
            |column: &SortColumn| self.distinct.iter().any(|field| field.name == column.field.name);
        let mut columns = Vec::<SortColumn>::new();
        for column in asked.chain(distinct) {
            let is_repeat = columns.iter().any(|known| known.field.name == column.field.name);
            let follows_key = columns.iter().any(|known| known.field.is_key());
            if !is_repeat && (!follows_key || is_distinct(&column)) {
                columns.push(column);
            }
        }
        if self.distinct.is_empty() {
            return Ok(columns);
        }
        if let Some(list) = self.distinct.iter().find(|it| !it.is_unmodelled() && it.is_repeated())
        {
            return Err(
                list.refusal("is in a list, so an entity has no one value to be `distinct` by")
            );
        }
        // An order on a field that has one value changes nothing, wherever it stands.
        columns.sort_by_key(|it| !(is_distinct(it) && is_fixed(&it.field, branches)));
        columns.retain(|it| is_distinct(it) || !is_fixed(&it.field, branches));
        match columns.iter().take(self.distinct.len()).find(|column| !is_distinct(column)) {
            Some(column) => Err(column.field.refusal(
                "is sorted before a `distinct` field: sort by the `distinct` fields first",
            )),
            None => Ok(columns),
        }
    }

    fn check_beside_companion(&self, range: &Range, branches: &[Branch]) -> Result<()> {
        let field = &range.target.field;
        if !self.distinct.is_empty() {
            return Err(
                field.refusal("has a sharded or scoped index, so the query cannot have `distinct`")
            );
        }
        if !branches.iter().all(|branch| presence::is_of_owner(field, 0, branch)) {
            return Err(field.refusal(
                "is a field of only some variants, and its sharded or scoped index does not hold \
                 the others: add a filter on the variant or on this field",
            ));
        }
        Ok(())
    }

    fn check_projected(&self, select: &Select, branches: &[Branch]) -> Result<()> {
        let Select::Properties(fields) = select else { return Ok(()) };
        for field in fields.iter().map(|info| FieldPath::of(info)) {
            if !branches.iter().all(|branch| presence::is_of_owner(&field, 0, branch)) {
                return Err(field.refusal(
                    "is a field of only some variants, so the others cannot be projected: add a \
                     filter on the variant",
                ));
            }
        }
        Ok(())
    }

    /// Adds the condition that a scoped index stands for.
    fn add_scope(
        &self,
        branches: &mut [Branch],
        range: Option<&Range>,
        partition: &Partition,
    ) -> Result<()> {
        if let Some(IndexChoice::Scoped(name, value)) = range.map(|range| &range.target.index) {
            let info = self.fields.iter().find(|info| info.declares(name.as_bytes()));
            let info =
                info.ok_or_else(|| Error::invalid_query("the model lacks the scope's field"))?;
            let scope = Target::plain(FieldPath::of(info));
            let in_scope = Term::new(&scope, &Test::Among(vec![value.clone()]), partition)?;
            branches.iter_mut().for_each(|branch| branch.push(in_scope.clone()));
        }
        Ok(())
    }
}

/// Whether every branch sets `field` equal to one and the same value.
fn is_fixed(field: &FieldPath, branches: &[Branch]) -> bool {
    let value_in = |branch: &Branch| {
        branch.iter().find_map(|term| match term {
            Term::Value { target, tests } if target.field.name == field.name => tests
                .iter()
                .find(|it| matches!(&***it, Test::Among(one) if one.len() == 1))
                .cloned(),
            _ => None,
        })
    };
    let first = branches.first().and_then(value_in);
    first.is_some() && !field.is_repeated() && branches.iter().all(|it| value_in(it) == first)
}

impl Plan {
    /// The queries that are sent, those on a sharded index for the first `shards` shards.
    pub fn queries(&self, shards: u16) -> Vec<pb::Query> {
        match &self.shards {
            Some(range) => range.on_each_shard(&self.parts, shards),
            None => self.parts.clone(),
        }
    }

    /// The composite indexes that reading its rows needs.
    pub fn indexes(&self) -> Indexes {
        let queries =
            [self].into_iter().chain(self.backward.as_deref()).flat_map(|it| it.queries(1));
        queries.flat_map(|query| needed_indexes(&query, &[])).collect()
    }

    /// What a page token must match. It leaves out the limit, which may change between pages.
    pub fn fingerprint(&self, partition: &Partition) -> [u8; 32] {
        let queries = self.queries(1).into_iter().map(|query| query.encode_to_vec());
        let check = self.check.as_ref().and_then(RowCheck::digest).map(Vec::from);
        let distinct = self.merge.as_ref().filter(|_| self.is_distinct_on_client);
        let unsent =
            check.into_iter().chain(distinct.map(|it| it.distinct.to_string().into_bytes()));
        hash::digest([partition.encoded().to_vec()].into_iter().chain(queries).chain(unsent))
    }
}
