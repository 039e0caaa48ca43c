//! Random queries, each as plain data and as a typed query.

use fastrand::Rng;
use typed_datastore::markers::{Indexed, Queryable};
use typed_datastore::{Datastore, Field, Filter, Order, Property, Query};

use super::data::{self, Column, Item, Rank};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Op {
    Eq,
    Lt,
    Le,
    Gt,
    Ge,
    In,
    NotIn,
}

#[derive(Debug, Clone)]
pub struct Leaf(pub Column, pub Op, pub Vec<Rank>);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rows {
    Entities,
    Keys,
    Briefs,
}

#[derive(Debug)]
pub struct Case {
    /// In each group, one leaf must match.
    pub filter: Vec<Vec<Leaf>>,
    pub ancestor: Option<Rank>,
    /// The scope in which `Spread` is read, if not across its shards.
    pub scope: Option<Rank>,
    /// Each with whether it is descending.
    pub orders: Vec<(Column, bool)>,
    /// Whether the first order's column is distinct.
    pub distinct: bool,
    pub limit: Option<usize>,
    pub rows: Rows,
    /// With none, it is streamed.
    pub page: Option<usize>,
    pub aggregated: bool,
}

const SCALARS: [Column; 7] = {
    use Column::*;
    [Small, Maybe, Wide, Text, Float, Time, Depth]
};
const RANGES: [Op; 4] = [Op::Lt, Op::Le, Op::Gt, Op::Ge];

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

fn one_in(rng: &mut Rng, odds: u8) -> bool {
    rng.u8(..odds) == 0
}

impl Leaf {
    fn draw(rng: &mut Rng, column: Column, op: Op) -> Self {
        let count = match op {
            // Above the service's caps, so that the query is split.
            Op::In | Op::NotIn if column == Column::Wide => rng.usize(8..60),
            Op::In | Op::NotIn => rng.usize(1..4),
            _ => 1,
        };
        Self(column, op, (0..count).map(|_| column.draw(rng)).collect())
    }

    pub fn is_range(&self) -> bool {
        !matches!(self.1, Op::Eq | Op::In)
    }
}

impl Case {
    /// `basic` keeps to what the legacy emulator has: no OR, IN, NOT IN or aggregation, and
    /// inequalities on one property.
    pub fn draw(rng: &mut Rng, basic: bool) -> Self {
        let special = [Column::Spread, Column::Spread, Column::List, Column::Key];
        let lead = if one_in(rng, 3) { pick(rng, &special) } else { pick(rng, &SCALARS) };
        let mut case = Self {
            filter: draw_filter(rng, lead, basic),
            ancestor: one_in(rng, 6).then(|| Some(12 * rng.i64(0..4))),
            scope: (lead == Column::Spread && rng.bool()).then(|| Column::Text.draw(rng)),
            orders: Vec::new(),
            distinct: false,
            limit: one_in(rng, 5).then(|| rng.usize(..12)),
            rows: pick(rng, &[Rows::Entities, Rows::Keys, Rows::Keys, Rows::Briefs]),
            page: one_in(rng, 3).then(|| rng.usize(4..20)),
            aggregated: !basic && one_in(rng, 4),
        };
        if !one_in(rng, 4) || !SCALARS.contains(&lead) {
            case.draw_orders(rng, lead);
        }
        if lead == Column::List {
            // Rows that an emulator repeats would use up a limit, and the legacy one cannot page.
            (case.limit, case.page) = (None, Some(1000));
        }
        let is_simple = |leaf: &Leaf| (leaf.0 == lead) == leaf.is_range() && leaf.2.len() == 1;
        case.distinct = SCALARS.contains(&lead)
            && case.orders.first().is_some_and(|(first, _)| *first == lead)
            && case.leaves().all(|leaf| is_simple(leaf) && leaf.1 != Op::NotIn)
            && !(basic && case.leaves().any(Leaf::is_range))
            && one_in(rng, 4);
        if case.distinct && (case.page.is_some() || case.rows == Rows::Briefs) {
            case.orders.truncate(1);
        }
        if case.distinct && case.orders.iter().any(|(_, descending)| *descending) {
            case.page = None;
        }
        // The service projects no property that has an equality, and with `distinct` whole entities
        // cannot stand in.
        if case.distinct && case.rows == Rows::Briefs && case.filter.iter().any(|or| or.len() > 1) {
            case.rows = Rows::Entities;
        }
        case
    }

    /// One that may break the rules on orders, `distinct`, projections and aggregations.
    pub fn draw_unruly(rng: &mut Rng) -> Self {
        let mut case = Self::draw(rng, false);
        let column = |rng: &mut Rng| {
            if one_in(rng, 4) {
                pick(rng, &[Column::List, Column::Key])
            } else {
                pick(rng, &SCALARS)
            }
        };
        let first = column(rng);
        case.orders.insert(0, (first, rng.bool()));
        for column in [first, column(rng)] {
            if rng.bool() {
                let op = pick(rng, &[Op::Eq, Op::In, Op::NotIn, Op::Lt]);
                case.filter.push(vec![Leaf::draw(rng, column, op)]);
            }
        }
        case.distinct = rng.bool();
        let has = |op| case.leaves().any(|leaf| leaf.0 == first && leaf.1 == op);
        if has(Op::Eq) && has(Op::In) { Self::draw_unruly(rng) } else { case }
    }

    fn draw_orders(&mut self, rng: &mut Rng, lead: Column) {
        let ranged: Vec<_> = self.leaves().filter(|it| it.is_range()).map(|it| it.0).collect();
        let leads = ranged.is_empty() || ranged.contains(&lead) || lead == Column::Spread;
        let mut columns = vec![if leads { lead } else { pick(rng, &ranged) }];
        if lead != Column::Spread {
            columns.extend((0..rng.u8(..3)).map(|_| pick(rng, &SCALARS)));
            // The emulators want the key last, also after the orders that inequalities imply.
            if rng.bool() {
                columns.extend(ranged.into_iter().chain([Column::Key]));
            }
        }
        self.orders = columns.into_iter().map(|column| (column, rng.bool())).collect();
    }

    pub fn leaves(&self) -> impl Iterator<Item = &Leaf> {
        self.filter.iter().flatten()
    }

    pub fn query(&self, db: &Datastore) -> Query<Item> {
        let mut query = db.query::<Item>();
        for group in &self.filter {
            let filters = group.iter().map(|leaf| self.handle(leaf.0).filter(leaf.1, &leaf.2));
            query = query.filter(Filter::any(filters));
        }
        for &(column, descending) in &self.orders {
            if column == Column::List && !self.leaves().any(|leaf| leaf.0 == column) {
                query = query.filter(Item::fields().list().is_not_empty());
            }
            query = query.order(self.handle(column).order(descending));
        }
        if let Some(ancestor) = self.ancestor {
            query = query.ancestor(&data::key(ancestor));
        }
        if self.distinct {
            query = self.handle(self.orders[0].0).distinct(query);
        }
        self.limit.into_iter().fold(query, |query, limit| query.limit(limit as u64))
    }

    fn handle(&self, column: Column) -> Box<dyn Handle> {
        let f = Item::fields();
        match (column, self.scope) {
            (Column::Small, _) => Box::new(Plain(f.small(), data::number)),
            (Column::Maybe, _) => Box::new(Plain(f.maybe(), |rank| rank)),
            (Column::Wide, _) => Box::new(Plain(f.wide(), data::number)),
            (Column::Text, _) => Box::new(Plain(f.text(), data::text)),
            (Column::Float, _) => Box::new(Plain(f.float(), data::float)),
            (Column::Time, _) => Box::new(Plain(f.time(), data::time)),
            (Column::List, _) => Box::new(Plain(f.list().element(), data::number)),
            (Column::Depth, _) => Box::new(Plain(f.inner().fields().depth(), data::number)),
            (Column::Key, _) => Box::new(Plain(f.key(), data::key)),
            (Column::Spread, None) => Box::new(f.spread()),
            (Column::Spread, Some(scope)) => Box::new(f.spread().within(data::text(scope))),
        }
    }
}

/// Only `lead` can be a range on the key, the list or the companion.
fn draw_filter(rng: &mut Rng, lead: Column, basic: bool) -> Vec<Vec<Leaf>> {
    // A query in parts cannot be merged in a list's order, and the key's order leaves no other.
    let basic = basic || lead == Column::List;
    let ranges = !basic && lead != Column::Key;
    let mut has_long_list = false;
    let mut other = |rng: &mut Rng| {
        let op = match rng.u8(..8) {
            0..3 if ranges => pick(rng, &RANGES),
            3 if ranges => Op::NotIn,
            4..6 if !basic => Op::In,
            _ => Op::Eq,
        };
        let column = match (pick(rng, &SCALARS), op) {
            (_, Op::Eq | Op::In) if lead != Column::List && one_in(rng, 6) => Column::List,
            (_, Op::In) if one_in(rng, 8) => Column::Key,
            (_, Op::In | Op::NotIn) if !has_long_list && one_in(rng, 3) => {
                has_long_list = true;
                Column::Wide
            }
            (Column::Wide, Op::Eq | Op::In | Op::NotIn) => Column::Small,
            (column, _) => column,
        };
        Leaf::draw(rng, column, op)
    };
    let mut filter = Vec::new();
    for _ in 0..pick(rng, &[0, 1, 1, 1, 2, 2]) {
        let branches = if !basic && one_in(rng, 4) { 2 } else { 1 };
        filter.push((0..branches).map(|_| other(rng)).collect());
    }
    for _ in 0..pick(rng, &[0, 0, 1, 1, 1, 2]) {
        let is_equality = lead == Column::Spread && one_in(rng, 5);
        let op = if is_equality { Op::Eq } else { pick(rng, &RANGES) };
        filter.push(vec![Leaf::draw(rng, lead, op)]);
    }
    filter
}

/// A field's handle, whatever its type.
trait Handle {
    fn filter(&self, op: Op, ranks: &[Rank]) -> Filter<Item>;
    fn order(&self, descending: bool) -> Order<Item>;
    fn distinct(&self, _: Query<Item>) -> Query<Item> {
        unreachable!("only a plain field is distinct")
    }
}

struct Plain<V>(Field<Item, V, Indexed>, fn(Rank) -> V);

impl<V: Property> Handle for Plain<V> {
    fn filter(&self, op: Op, ranks: &[Rank]) -> Filter<Item> {
        let values = ranks.iter().copied().map(self.1);
        match op {
            Op::In => self.0.is_in(values),
            Op::NotIn => self.0.not_in(values),
            _ => compare(&self.0, op, self.1(ranks[0])),
        }
    }

    fn order(&self, descending: bool) -> Order<Item> {
        if descending { self.0.desc() } else { self.0.asc() }
    }

    fn distinct(&self, query: Query<Item>) -> Query<Item> {
        query.distinct(self.0.clone())
    }
}

impl<I: Queryable> Handle for Field<Item, Option<i64>, I> {
    fn filter(&self, op: Op, ranks: &[Rank]) -> Filter<Item> {
        compare(self, op, ranks[0])
    }

    fn order(&self, descending: bool) -> Order<Item> {
        if descending { self.desc() } else { self.asc() }
    }
}

fn compare<V: Property, I: Queryable>(field: &Field<Item, V, I>, op: Op, value: V) -> Filter<Item> {
    match op {
        Op::Lt => field.lt(value),
        Op::Le => field.le(value),
        Op::Gt => field.gt(value),
        Op::Ge => field.ge(value),
        _ => field.eq(value),
    }
}
