//! Filters on a float field in which other languages may have stored integers.
//!
//! The service sorts every integer before every double and never compares the two, so each filter
//! is asked once for each type.

use crate::model::Value;
use crate::query::filter::{Comparison, Node, Target};

/// The values, and the integers that equal any of them.
pub(crate) fn with_integers(mut values: Vec<Value>) -> Vec<Value> {
    let integers: Vec<i64> = values.iter().filter_map(|value| value.to().ok()).collect();
    values.extend(integers.into_iter().map(Value::Integer));
    values
}

pub(crate) fn compare(target: &Target, comparison: Comparison, double: f64) -> Node {
    let is = |comparison, value: Value| target.clone().compare(comparison, value);
    let doubles = is(comparison, double.into());
    let integer =
        |bound: i128| Value::Integer(bound.clamp(i64::MIN.into(), i64::MAX.into()) as i64);
    // The casts saturate. Null sorts before the integers, so as on any field it is below every bound.
    let floor = double.floor() as i128;
    let ceiling = double.ceil() as i128;
    let first = i128::from(i64::MIN);
    let last = i128::from(i64::MAX);
    let above = |least: i128| {
        if least > last {
            Node::Any(Vec::new())
        } else {
            Node::All(vec![is(Comparison::Ge, integer(least)), is(Comparison::Le, integer(last))])
        }
    };
    let below = |most: i128| {
        let comparison = if most < first { Comparison::Lt } else { Comparison::Le };
        let least_double = is(Comparison::Ge, f64::NEG_INFINITY.into());
        Node::Any(vec![
            is(comparison, integer(most)),
            Node::All(vec![least_double, doubles.clone()]),
        ])
    };
    match comparison {
        _ if double.is_nan() => doubles,
        Comparison::Eq => target.clone().one_of(with_integers(vec![double.into()])),
        Comparison::Gt => Node::Any(vec![above(floor.saturating_add(1)), doubles]),
        Comparison::Ge => Node::Any(vec![above(ceiling), doubles]),
        Comparison::Lt => below(ceiling.saturating_sub(1)),
        Comparison::Le => below(floor),
    }
}
