//! Sorts the branches of a filter into groups that the service can each run in one order.
//!
//! A query needs more than one where a single one would lose or misplace entities:
//! - An inequality also sorts by its property, and so leaves out every entity that lacks it, even one
//!   that passes another branch.
//! - A sorted field may be absent, or stored as a null or an integer that the model reads as
//!   something else. The index has each of those in a place of its own.

use super::branches::Branch;
use super::conditions::{IndexBranch, IndexCondition};
use super::messages;
use super::operand::WireValue;
use super::presence::absences;
use super::split::{MAX_ALTERNATIVES, too_many_alternatives};
use super::tree::Tree;
use crate::error::Result;
use crate::pb::property_filter::Operator;
use crate::pb::value::ValueType;
use crate::query::index::Direction;
use crate::query::path::FieldPath;
use crate::wire::partition::Partition;

/// A field that rows are sorted by.
#[derive(Debug, Clone)]
pub(super) struct SortColumn {
    pub field: FieldPath,
    pub direction: Direction,
    pub value: SortValue,
}

/// Which value of a field a row stands at.
#[derive(Debug, Clone, PartialEq)]
pub(super) enum SortValue {
    /// The first that the index has, among those that pass this filter.
    Indexed(Tree),
    /// The default, which the index has as null.
    Default(WireValue),
    /// The rows lack the field, so the service is not asked to sort by it. It sorts as null.
    Absent,
}

impl SortColumn {
    pub fn new(field: &FieldPath, direction: Direction) -> Self {
        Self { field: field.clone(), direction, value: SortValue::Indexed(Tree::EVERYTHING) }
    }
}

impl PartialEq for SortColumn {
    fn eq(&self, other: &Self) -> bool {
        self.field.name == other.field.name && self.value == other.value
    }
}

#[derive(Debug, Clone)]
pub(super) struct Group {
    pub branches: Vec<IndexBranch>,
    /// One for each order of the query.
    pub asked: Vec<SortColumn>,
    /// The other fields that have an inequality, by name.
    pub implied: Vec<SortColumn>,
}

impl Group {
    pub fn columns(&self) -> impl Iterator<Item = &SortColumn> + Clone {
        self.asked.iter().chain(&self.implied)
    }

    /// The conditions that all its branches have.
    pub fn common(&self) -> Vec<&IndexCondition> {
        let Some((first, others)) = self.branches.split_first() else { return Vec::new() };
        let is_common =
            |it: &&IndexCondition| others.iter().all(|other| other.conditions.contains(it));
        first.conditions.iter().filter(is_common).collect()
    }

    /// Its whole filter, with the common conditions outside the `or`.
    pub fn filter(&self) -> Tree {
        let common = self.common();
        let own = |branch: &IndexBranch| {
            let own = branch.conditions.iter().filter(|it| !common.contains(it));
            Tree::all(own.map(|it| it.filter.clone()).collect())
        };
        let mut filters: Vec<_> = common.iter().map(|it| it.filter.clone()).collect();
        if self.branches.len() > 1 {
            filters.push(Tree::any(self.branches.iter().map(own).collect()));
        }
        Tree::all(filters)
    }

    /// Whether an entity can stand at several places in its order.
    pub fn sorts_by_list(&self) -> bool {
        self.columns().any(|column| column.field.is_repeated())
    }

    /// Whether an entity can meet its filter at several elements of a list.
    pub fn spans_elements(&self) -> bool {
        let common = self.common();
        let mut conditions = self.branches.iter().flat_map(|branch| &branch.conditions);
        self.sorts_by_list()
            || conditions.any(|it| {
                it.field.is_repeated()
                    && !(it.filter.only_value().is_some() && common.contains(&it))
            })
    }

    /// Whether one query in one order serves both.
    fn can_join(&self, other: &Self) -> bool {
        let may_be_absent = |column: &&SortColumn| column.field.may_be_absent();
        self.asked == other.asked
            && self
                .implied
                .iter()
                .filter(may_be_absent)
                .eq(other.implied.iter().filter(may_be_absent))
    }

    fn join(&mut self, other: Self) {
        self.branches.extend(other.branches);
        self.implied.extend(other.implied);
        sort_by_name(&mut self.implied);
    }
}

fn sort_by_name(columns: &mut Vec<SortColumn>) {
    columns.sort_by(|a, b| a.field.name.cmp(&b.field.name));
    columns.dedup_by(|a, b| a.field.name == b.field.name);
}

/// The groups for these branches, sorted by `orders`.
pub(super) fn groups(
    branches: &[Branch],
    orders: &[SortColumn],
    partition: &Partition,
) -> Result<Vec<Group>> {
    let mut groups = Vec::<Group>::new();
    let mut count = 0;
    for branch in branches {
        let mut cases =
            vec![Case { branch: IndexBranch::of(branch, partition)?, columns: Vec::new() }];
        cases.retain(|case| case.branch.conditions.iter().all(|it| it.filter != Tree::NOTHING));
        for order in orders {
            let absences = absences(&order.field, branch)?;
            let mut divided = Vec::new();
            for case in cases {
                divided.extend(case.divide(order, &absences, partition)?);
            }
            cases = divided;
            if count + cases.len() > MAX_ALTERNATIVES {
                return Err(too_many_alternatives(count + cases.len()));
            }
        }
        count += cases.len();
        for group in cases.into_iter().map(Case::into_group) {
            match groups.iter_mut().find(|known| known.can_join(&group)) {
                Some(known) => known.join(group),
                None => groups.push(group),
            }
        }
    }
    Ok(groups)
}

/// Those entities of one branch that the index has in the right order.
#[derive(Clone)]
struct Case {
    branch: IndexBranch,
    columns: Vec<SortColumn>,
}

impl Case {
    /// Adds one more order, with a case for each part of the index in which its field can be.
    fn divide(
        self,
        order: &SortColumn,
        absences: &[IndexCondition],
        partition: &Partition,
    ) -> Result<Vec<Self>> {
        let field = &order.field;
        let mut cases = Vec::new();
        for absence in absences {
            cases.push(self.with(order, SortValue::Absent, [absence.clone()]));
        }
        let null = WireValue::null();
        let on_field =
            |operator, value: &WireValue| IndexCondition::new(field, operator, value.clone());
        let mut present = Vec::new();
        let may_hold_null = field.may_be_null_for_default()
            && !field.is_repeated()
            && self.branch.on(field).all(|condition| condition.filter.admits(&null));
        if let Some(default) = field.default_for_null()?.filter(|_| may_hold_null) {
            let default = SortValue::Default(messages::operand(&default, partition)?);
            cases.push(self.with(order, default, [on_field(Operator::LessThanOrEqual, &null)]));
            present.push(on_field(Operator::GreaterThan, &null));
        }
        if !field.mixes_numbers() {
            cases.push(self.with(order, order.value.clone(), present));
            return Ok(cases);
        }
        let last_integer = WireValue::of(ValueType::IntegerValue(i64::MAX));
        for operator in [Operator::LessThanOrEqual, Operator::GreaterThan] {
            let of_one_type = on_field(operator, &last_integer);
            let value = SortValue::Indexed(of_one_type.filter.clone());
            cases.push(self.with(order, value, present.iter().cloned().chain([of_one_type])));
        }
        Ok(cases)
    }

    fn with(
        &self,
        order: &SortColumn,
        value: SortValue,
        conditions: impl IntoIterator<Item = IndexCondition>,
    ) -> Self {
        let mut case = self.clone();
        case.branch.conditions.extend(conditions);
        case.columns.push(SortColumn { value, ..order.clone() });
        case
    }

    fn into_group(self) -> Group {
        let Self { mut branch, columns: mut asked } = self;
        let is_asked = |field: &FieldPath| asked.iter().any(|it| it.field.name == field.name);
        // The service sorts by nothing after the key, so it takes no inequality that would need that.
        if asked.iter().any(|column| column.field.is_key()) {
            branch.relax(|condition| condition.is_inequality() && !is_asked(&condition.field));
        }
        let ranged = branch.conditions.iter().filter(|it| it.is_inequality() && !it.field.is_key());
        let unasked = ranged.filter(|condition| !is_asked(&condition.field));
        let mut implied: Vec<_> =
            unasked.map(|it| SortColumn::new(&it.field, Direction::Ascending)).collect();
        sort_by_name(&mut implied);
        for column in asked.iter_mut().chain(&mut implied) {
            if column.field.is_repeated() && column.value != SortValue::Absent {
                column.value = SortValue::Indexed(choose_elements(&mut branch, &column.field));
            }
        }
        Group { branches: vec![branch], asked, implied }
    }
}

/// The filter on a list that decides at which element the service finds an entity: its
/// inequalities, or else an equality. Of several equalities it could take any, so it gets only one.
fn choose_elements(branch: &mut IndexBranch, field: &FieldPath) -> Tree {
    let ranges = branch.on(field).filter(|it| it.is_inequality());
    let ranges: Vec<_> = ranges.map(|it| it.filter.clone()).collect();
    if !ranges.is_empty() {
        return Tree::all(ranges);
    }
    let Some(first) = branch.on(field).next().cloned() else { return Tree::EVERYTHING };
    branch.relax(|condition| condition.field.name == field.name && *condition != first);
    first.filter
}
