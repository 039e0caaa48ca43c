//! Random filters and orders, each paired with what it means in plain Rust.

use std::cmp::Ordering;
use std::fmt::Debug;
use std::rc::Rc;

use fastrand::Rng;
use typed_datastore::markers::{Indexed, Queryable};
use typed_datastore::{Entity, Field, Filter, Order, Property};

pub struct Condition<T> {
    pub filter: Filter<T>,
    pub passes: Rc<dyn Fn(&T) -> bool>,
    pub text: String,
}

impl<T: Entity> Condition<T> {
    pub fn new(
        text: impl Into<String>,
        filter: Filter<T>,
        passes: impl Fn(&T) -> bool + 'static,
    ) -> Self {
        Self { filter, passes: Rc::new(passes), text: text.into() }
    }

    pub fn everything() -> Self {
        Self::new("true", Filter::all([]), |_| true)
    }

    pub fn and(self, other: Self) -> Self {
        let text = format!("({} and {})", self.text, other.text);
        Self::new(text, self.filter.and(other.filter), move |it| {
            (self.passes)(it) && (other.passes)(it)
        })
    }

    pub fn or(self, other: Self) -> Self {
        let text = format!("({} or {})", self.text, other.text);
        Self::new(text, self.filter.or(other.filter), move |it| {
            (self.passes)(it) || (other.passes)(it)
        })
    }

    /// Up to four of `leaf`'s conditions, joined at random.
    pub fn tree(rng: &mut Rng, depth: u8, leaf: &impl Fn(&mut Rng) -> Self) -> Self {
        match rng.u8(..5) {
            0 if depth > 0 => {
                Self::tree(rng, depth - 1, leaf).and(Self::tree(rng, depth - 1, leaf))
            }
            1 | 2 if depth > 0 => {
                Self::tree(rng, depth - 1, leaf).or(Self::tree(rng, depth - 1, leaf))
            }
            _ => leaf(rng),
        }
    }
}

/// A field's type, with a few values that are dense in the data.
pub trait Sample: Property + PartialOrd + Clone + Debug + 'static {
    fn draw(rng: &mut Rng) -> Self;

    fn is_none(&self) -> bool {
        false
    }
}

impl<V: Sample> Sample for Option<V> {
    fn draw(rng: &mut Rng) -> Self {
        (rng.u8(..4) > 0).then(|| V::draw(rng))
    }

    fn is_none(&self) -> bool {
        Option::is_none(self)
    }
}

impl Sample for i64 {
    fn draw(rng: &mut Rng) -> Self {
        rng.i64(-2..4)
    }
}

/// Wide enough for an `is_in` that must be split.
impl Sample for i16 {
    fn draw(rng: &mut Rng) -> Self {
        rng.i16(0..90)
    }
}

impl Sample for f64 {
    fn draw(rng: &mut Rng) -> Self {
        [f64::NEG_INFINITY, -1.5, 0.0, 2.0, 2.5, 3.0, f64::INFINITY, f64::NAN][rng.usize(..8)]
    }
}

/// A filter on one value.
pub struct ValueTest<T, V> {
    pub filter: Filter<T>,
    pub passes: Box<dyn Fn(&V) -> bool>,
    pub text: String,
}

impl<T: Entity, V: Sample> ValueTest<T, V> {
    pub fn range<I: Queryable>(rng: &mut Rng, field: &Field<T, V, I>) -> Self {
        let bound = V::draw(rng);
        let (name, filter, passes): (_, _, fn(&V, &V) -> bool) = match rng.u8(..4) {
            0 => ("<", field.lt(&bound), V::lt),
            1 => ("<=", field.le(&bound), V::le),
            2 => (">", field.gt(&bound), V::gt),
            _ => (">=", field.ge(&bound), V::ge),
        };
        let text = format!("{field:?} {name} {bound:?}");
        Self { filter, text, passes: Box::new(move |it| !it.is_none() && passes(it, &bound)) }
    }

    pub fn any(rng: &mut Rng, field: &Field<T, V, Indexed>) -> Self {
        let count = match (size_of::<V>(), rng.bool()) {
            (2, _) => rng.usize(8..60),
            (_, true) => 1,
            (_, false) => rng.usize(..4),
        };
        let values: Vec<_> = (0..count).map(|_| V::draw(rng)).collect();
        let (is_in, filter) = match rng.u8(..5) {
            0 | 1 => return Self::range(rng, field),
            2 => (false, field.not_in(&values)),
            _ => (true, field.is_in(&values)),
        };
        let text = format!("{field:?} {} {values:?}", if is_in { "in" } else { "not in" });
        Self { filter, text, passes: Box::new(move |it| values.contains(it) == is_in) }
    }

    /// The condition on the field that `get` reads, where it exists.
    pub fn on(self, get: fn(&T) -> Option<V>) -> Condition<T> {
        Condition::new(self.text, self.filter, move |it| {
            get(it).is_some_and(|it| (self.passes)(&it))
        })
    }
}

pub struct Sort<T> {
    pub order: Order<T>,
    pub compare: Box<dyn Fn(&T, &T) -> Ordering>,
    pub text: String,
}

impl<T: Entity> Sort<T> {
    /// `get` is told whether the order is descending.
    pub fn by<V: Sample, I: Queryable, K: PartialOrd>(
        rng: &mut Rng,
        field: Field<T, V, I>,
        get: impl Fn(&T, bool) -> K + 'static,
    ) -> Self {
        let is_descending = rng.bool();
        let compare = move |a: &T, b: &T| {
            let order = get(a, is_descending).partial_cmp(&get(b, is_descending)).unwrap();
            if is_descending { order.reverse() } else { order }
        };
        let order = if is_descending { field.desc() } else { field.asc() };
        Self { text: format!("{order:?}"), order, compare: Box::new(compare) }
    }
}
