//! The rows that a query should return, worked out with no index.

use super::case::{Case, Leaf, Op, Rows};
use super::data::{Column, Indexed, Rank, number};

/// Where a row stands in the orders that were asked for. Rows that tie may come in any order.
pub type Place = Vec<i64>;

impl Leaf {
    fn admits(&self, value: Rank) -> bool {
        let Self(_, op, operands) = self;
        match op {
            Op::Eq | Op::In => operands.contains(&value),
            Op::NotIn => !operands.contains(&value),
            _ if value.is_none() => false,
            Op::Lt => value < operands[0],
            Op::Le => value <= operands[0],
            Op::Gt => value > operands[0],
            Op::Ge => value >= operands[0],
        }
    }
}

impl Case {
    /// The values at which an item can stand. One element of a list must meet all ranges.
    fn values(&self, item: &Indexed, column: Column) -> Vec<Rank> {
        let on_list = |leaf: &&Leaf| column == Column::List && leaf.0 == column && leaf.is_range();
        let fits = |value: &Rank| self.leaves().filter(on_list).all(|leaf| leaf.admits(*value));
        item.of(column).iter().copied().filter(fits).collect()
    }

    /// A repeated order cannot matter, nor can one after the key's.
    fn sent_orders(&self) -> Vec<(Column, bool)> {
        let mut sent: Vec<(Column, bool)> = Vec::new();
        for &order in &self.orders {
            if sent.iter().all(|(column, _)| ![order.0, Column::Key].contains(column)) {
                sent.push(order);
            }
        }
        sent
    }

    /// Whether an item matches, and has all that is read from an index, `also` included.
    pub fn matches(&self, item: &Indexed, also: &[Column]) -> bool {
        let ranged = self.leaves().filter(|leaf| leaf.is_range()).map(|leaf| leaf.0);
        let mut read =
            ranged.chain(self.sent_orders().into_iter().map(|it| it.0)).chain(also.to_vec());
        let holds = |leaf: &Leaf| item.of(leaf.0).iter().any(|value| leaf.admits(*value));
        let family = |rank| number(rank) / 12;
        read.all(|column| !self.values(item, column).is_empty())
            && self.filter.iter().all(|group| group.iter().any(holds))
            && self.scope.is_none_or(|scope| item.of(Column::Text) == [scope])
            && self.ancestor.is_none_or(|root| family(root) == family(item.of(Column::Key)[0]))
    }

    pub fn returns(&self, item: &Indexed) -> bool {
        let projected = [Column::Maybe, Column::Time, Column::Text];
        self.matches(item, if self.rows == Rows::Briefs { &projected } else { &[] })
    }

    pub fn place(&self, item: &Indexed) -> Place {
        let place = |&(column, descending): &(Column, bool)| {
            let values = self.values(item, column).into_iter().map(|rank| rank.unwrap_or(-100));
            values.map(|value| if descending { -value } else { value }).min().unwrap()
        };
        self.sent_orders().iter().map(place).collect()
    }

    pub fn places(&self, items: &[Indexed]) -> Vec<Place> {
        let rows = items.iter().filter(|item| self.returns(item));
        let mut places: Vec<_> = rows.map(|item| self.place(item)).collect();
        places.sort();
        if self.distinct {
            places.dedup_by_key(|place| place[0]);
        }
        places.truncate(self.limit.unwrap_or(usize::MAX));
        places
    }
}
