//! Checks a query, and settles the order of its rows.

use std::collections::BTreeSet;

use super::cursor::Cursors;
use super::filter::{self, Branch, FilterCondition};
use crate::memory::check;
use crate::memory::status::{Code, Result, Status, require};
use crate::memory::store::{Column, ColumnSource, ColumnValue, Database, Span};
use crate::pb;
use crate::pb::property_order::Direction;
use crate::query::index::shape::name_of;

const MAX_INEQUALITIES: usize = 10;
const MAX_COMPONENTS: usize = 100;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(in crate::memory) enum RowShape {
    Entities,
    Keys,
    Projection(BTreeSet<ColumnSource>),
}

pub(in crate::memory) struct ScanPlan {
    pub namespace: String,
    pub kind: Option<String>,
    pub shape: RowShape,
    /// How many leading columns no two rows may share.
    pub distinct: Option<usize>,
    /// How many properties have an inequality.
    pub inequalities: usize,
    pub(super) branches: Vec<Branch>,
    /// What a position is made of. The key is among them.
    pub(super) columns: Vec<Column>,
    pub(super) cursors: Cursors,
    /// The positions between the query's cursors.
    pub(super) span: Span,
    pub(super) start_cursor: Vec<u8>,
    pub(super) has_end_cursor: bool,
    pub(super) offset: usize,
    pub(super) limit: usize,
}

impl ScanPlan {
    pub fn new(
        query: &mut pb::Query,
        aggregated: &[&str],
        database: &Database,
        namespace: &str,
    ) -> Result<Self> {
        if query.find_nearest.is_some() {
            return Err(Status::new(
                Code::Unimplemented,
                "The embedded engine has no vector search.",
            ));
        }
        require!(query.kind.len() <= 1, "A query can have at most one kind.");
        let kind = query.kind.first().map(|kind| kind.name.clone());
        if let Some(kind) = &kind {
            check::name("kind", kind)?;
        }
        let branches = filter::branches(&mut query.filter, database, namespace)?;
        // The limit applies to the filter as an OR of ANDs.
        let filters: usize = branches.iter().map(Branch::len).sum();
        require!(
            filters + query.order.len() <= MAX_COMPONENTS,
            "The query has more than {MAX_COMPONENTS} filters and orders."
        );
        let ranged = sources(&branches, FilterCondition::is_inequality);
        require!(
            ranged.len() <= MAX_INEQUALITIES,
            "The query has inequalities on more than {MAX_INEQUALITIES} properties."
        );
        let shape = shape(query, &branches)?;
        let names = query.distinct_on.iter().map(|property| property.name.as_str());
        let distinct = each_once("distinct_on", names)?;
        require!(
            !distinct.contains(&ColumnSource::Key),
            "The key cannot be among the distinct_on properties."
        );
        require!(
            distinct.is_disjoint(&sources(&branches, FilterCondition::is_equality)),
            "A property with an equality filter cannot be among the distinct_on properties."
        );
        require!(
            distinct.is_empty()
                || aggregated.iter().all(|it| distinct.contains(&ColumnSource::named(it))),
            "A query with distinct_on can aggregate only those properties."
        );

        let mut columns = orders(query, &branches)?;
        require!(
            ranged.is_empty() || columns.first().is_none_or(|first| ranged.contains(&first.source)),
            "The first sort order must be on a property that has an inequality filter."
        );
        extend(&mut columns, ranged.iter().chain(&distinct).cloned());
        require!(
            columns.iter().take(distinct.len()).all(|column| distinct.contains(&column.source)),
            "The distinct_on properties must come before all others that are sorted or have an inequality."
        );
        if let RowShape::Projection(projected) = &shape {
            extend(&mut columns, projected.iter().cloned());
        }
        extend(
            &mut columns,
            aggregated.iter().map(|name| ColumnSource::named(name)).chain([ColumnSource::Key]),
        );
        require!(
            kind.is_some()
                || (columns == [Column::KEY]
                    && query.order.iter().all(|it| it.direction() != Direction::Descending)
                    && sources(&branches, |it| it.source != ColumnSource::Key).is_empty()),
            "A query without a kind can only filter on the key, and sort by it ascending."
        );

        let distinct = (!query.distinct_on.is_empty()).then_some(distinct.len());
        let cursors = Cursors::new(&(database, namespace, &kind, &branches, distinct), &columns);
        let count = |what, count: i32| {
            usize::try_from(count).map_err(|_| Status::invalid(format!("The {what} is negative.")))
        };
        Ok(Self {
            span: cursors.span(&query.start_cursor, &query.end_cursor)?,
            start_cursor: query.start_cursor.clone(),
            has_end_cursor: !query.end_cursor.is_empty(),
            offset: count("offset", query.offset)?,
            limit: query.limit.map_or(Ok(usize::MAX), |limit| count("limit", limit))?,
            namespace: namespace.to_owned(),
            inequalities: ranged.len(),
            kind,
            shape,
            distinct,
            branches,
            columns,
            cursors,
        })
    }

    /// Each column with what it holds in `position`.
    pub(super) fn split<'a>(
        &'a self,
        mut position: &'a [u8],
    ) -> impl Iterator<Item = (&'a Column, ColumnValue<'a>)> {
        self.columns
            .iter()
            .map_while(move |column| Some((column, column.split_off(&mut position)?)))
    }
}

fn sources(
    branches: &[Branch],
    wanted: impl Fn(&FilterCondition) -> bool,
) -> BTreeSet<ColumnSource> {
    branches.iter().flatten().filter(|it| wanted(it)).map(|it| it.source.clone()).collect()
}

/// Whether every branch sets a property equal to the same values, and has no other filter on it.
fn is_constant(source: &ColumnSource, branches: &[Branch]) -> bool {
    let on_source = |it: &&FilterCondition| it.source == *source;
    let mut each = branches.iter().map(|branch| branch.iter().filter(on_source));
    each.next().is_some_and(|first| {
        first.clone().next().is_some()
            && first.clone().all(FilterCondition::is_equality)
            && each.all(|other| other.eq(first.clone()))
    })
}

fn each_once<'a>(
    cursor_position: &str,
    names: impl Iterator<Item = &'a str>,
) -> Result<BTreeSet<ColumnSource>> {
    let mut sources = BTreeSet::new();
    for name in names {
        check::name("property name", name)?;
        require!(
            sources.insert(ColumnSource::named(name)),
            "The {cursor_position} names {name:?} twice."
        );
        require!(
            sources.len() <= MAX_COMPONENTS,
            "The {cursor_position} has over {MAX_COMPONENTS} properties."
        );
    }
    Ok(sources)
}

fn shape(query: &pb::Query, branches: &[Branch]) -> Result<RowShape> {
    let mut projected =
        each_once("projection", query.projection.iter().map(|it| name_of(&it.property)))?;
    let has_key = projected.remove(&ColumnSource::Key);
    require!(
        projected.is_disjoint(&sources(branches, FilterCondition::is_equality)),
        "A property with an equality filter cannot be projected."
    );
    if !projected.is_empty() {
        Ok(RowShape::Projection(projected))
    } else if has_key {
        Ok(RowShape::Keys)
    } else {
        Ok(RowShape::Entities)
    }
}

/// The explicit orders that make a difference.
fn orders(query: &pb::Query, branches: &[Branch]) -> Result<Vec<Column>> {
    each_once("order", query.order.iter().map(|order| name_of(&order.property)))?;
    let mut columns: Vec<Column> = Vec::new();
    for order in &query.order {
        let source = ColumnSource::named(name_of(&order.property));
        let decided = columns.iter().any(|column| column.source == ColumnSource::Key);
        // The key's order stays, since it says which way a cursor points.
        if !decided && (source == ColumnSource::Key || !is_constant(&source, branches)) {
            columns.push(Column { source, descending: order.direction() == Direction::Descending });
        }
    }
    Ok(columns)
}

fn extend(columns: &mut Vec<Column>, sources: impl Iterator<Item = ColumnSource>) {
    for source in sources {
        if columns.iter().all(|column| column.source != source) {
            columns.push(source.ascending());
        }
    }
}
