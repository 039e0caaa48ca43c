//! A wire query's filter as an OR of ANDs, which is how the service runs it.

use std::collections::BTreeSet;

use crate::pb;
use crate::pb::filter::FilterType;
use crate::pb::property_filter::Operator;

/// The name under which filters, orders and projections refer to the key.
pub(crate) const KEY: &str = "__key__";

/// The name in a filter, order or projection; empty if there is none.
pub(crate) fn name_of(property: &Option<pb::PropertyReference>) -> &str {
    property.as_ref().map_or("", |property| &property.name)
}

/// Whether the operator selects a range, and so implies an order on its property.
pub(crate) fn is_inequality(operator: Operator) -> bool {
    !matches!(
        operator,
        Operator::Equal | Operator::In | Operator::HasAncestor | Operator::Unspecified
    )
}

/// The properties that have an inequality anywhere in `filter`.
pub(crate) fn ranged_properties(filter: Option<&pb::Filter>) -> BTreeSet<&str> {
    match filter.and_then(|filter| filter.filter_type.as_ref()) {
        Some(FilterType::PropertyFilter(it)) if is_inequality(it.op()) => {
            [name_of(&it.property)].into()
        }
        Some(FilterType::CompositeFilter(composite)) => {
            composite.filters.iter().map(Some).flat_map(ranged_properties).collect()
        }
        _ => BTreeSet::new(),
    }
}

/// The branches of `filter`, or `None` if there are more than `most`.
///
/// `alternatives` turns one property filter into the conditions of which any one satisfies it.
pub(crate) fn branches<'a, T: Clone>(
    filter: Option<&'a pb::Filter>,
    most: usize,
    alternatives: &impl Fn(&'a pb::PropertyFilter) -> Vec<T>,
) -> Option<Vec<Vec<T>>> {
    let all = match filter.and_then(|filter| filter.filter_type.as_ref()) {
        None => vec![Vec::new()],
        Some(FilterType::PropertyFilter(filter)) => {
            alternatives(filter).into_iter().map(|condition| vec![condition]).collect()
        }
        Some(FilterType::CompositeFilter(composite)) => {
            let or = composite.op() == pb::composite_filter::Operator::Or;
            let mut all = if or { Vec::new() } else { vec![Vec::new()] };
            for part in &composite.filters {
                let mut part = branches(Some(part), most, alternatives)?;
                let count = if or { all.len() + part.len() } else { all.len() * part.len() };
                match (all.as_mut_slice(), part.as_mut_slice()) {
                    _ if count > most => return None,
                    _ if or => all.extend(part),
                    ([branch], [only]) => branch.append(only),
                    (all, [only]) => {
                        all.iter_mut().for_each(|branch| branch.extend_from_slice(only))
                    }
                    _ => {
                        let pairs = all.iter().flat_map(|a| part.iter().map(move |b| (a, b)));
                        all = pairs.map(|(a, b)| [a.as_slice(), b].concat()).collect();
                    }
                }
            }
            all
        }
    };
    (all.len() <= most).then_some(all)
}
