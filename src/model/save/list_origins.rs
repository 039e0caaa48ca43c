//! Tells which element of an edited list of structs came from which stored one.

use foldhash::{HashMap, HashSet};

use crate::model::ValueError;
use crate::wire::raw::{self, Data, Raw};

/// For each element of `new`, the position that it was read from, if any.
///
/// `stored[i]` is what `base[i]` was read from. It fails where a wrong guess would lose undeclared
/// properties, or give them to another element.
pub(crate) fn trace(
    stored: &[Raw<'_>],
    base: &[Raw<'_>],
    new: &[Raw<'_>],
) -> Result<Vec<Option<usize>>, ValueError> {
    let mut origins = match_equals(base, new);
    match_edits(base, new, &mut origins);

    let kept: HashSet<usize> = origins.iter().flatten().copied().collect();
    let twins: HashMap<&[u8], usize> = kept.iter().map(|&at| (base[at].bytes, at)).collect();
    let carries = |at: usize| has_undeclared(stored[at], base[at]);
    let any_new = origins.contains(&None);
    let unclear = (0..base.len()).filter(|at| !kept.contains(at)).any(|gone| {
        // It may have become one of the new elements, or its equal twin may be the one that left.
        let twin = twins.get(base[gone].bytes).copied();
        let twin = twin.filter(|&twin| stored[twin].bytes != stored[gone].bytes);
        (carries(gone) && (any_new || twin.is_some())) || twin.is_some_and(carries)
    });
    if unclear {
        return Err(ValueError::custom(
            "its elements have properties that the model does not declare, and after this edit it \
             is unclear whose they are: save moves, edits and removals one kind at a time, or \
             declare those properties",
        ));
    }
    Ok(origins)
}

fn match_equals(base: &[Raw<'_>], new: &[Raw<'_>]) -> Vec<Option<usize>> {
    let mut groups = HashMap::<&[u8], (Vec<usize>, Vec<usize>)>::default();
    for (at, element) in base.iter().enumerate() {
        groups.entry(element.bytes).or_default().0.push(at);
    }
    for (at, element) in new.iter().enumerate() {
        groups.entry(element.bytes).or_default().1.push(at);
    }
    let mut origins = vec![None; new.len()];
    for (bytes, (mut from, mut to)) in groups {
        if base.len() == new.len() && from.len() != to.len() {
            // Some of these twins were edited, so the others are those that stayed in place.
            let stayed = |at: usize| base[at].bytes == bytes && new[at].bytes == bytes;
            from.iter().filter(|&&at| stayed(at)).for_each(|&at| origins[at] = Some(at));
            from.retain(|&at| !stayed(at));
            to.retain(|&at| !stayed(at));
        }
        from.into_iter().zip(to).for_each(|(from, to)| origins[to] = Some(from));
    }
    origins
}

/// Pairs the leftovers that were edited in place.
fn match_edits(base: &[Raw<'_>], new: &[Raw<'_>], origins: &mut [Option<usize>]) {
    let matched: HashSet<usize> = origins.iter().flatten().copied().collect();
    let nothing_moved = base.len() == new.len()
        && origins.iter().enumerate().all(|(at, origin)| origin.is_none_or(|from| from == at));

    // A property that only one leftover had is evidence of where an element came from.
    let mut owners = HashMap::default();
    for (at, element) in base.iter().enumerate().filter(|(at, _)| !matched.contains(at)) {
        for property in members(*element) {
            owners.entry(property).and_modify(|owner| *owner = None).or_insert(Some(at));
        }
    }
    let mut evidence = HashMap::<(usize, usize), usize>::default();
    for (to, element) in new.iter().enumerate().filter(|(to, _)| origins[*to].is_none()) {
        for from in members(*element).filter_map(|property| *owners.get(&property)?) {
            *evidence.entry((from, to)).or_default() += 1;
        }
    }
    let mut rivals = vec![0; base.len().max(new.len())];
    for (&(from, to), &votes) in evidence.iter().filter(|((from, to), _)| from != to) {
        rivals[from] = rivals[from].max(votes);
        rivals[to] = rivals[to].max(votes);
    }
    let votes = |at: usize| evidence.get(&(at, at)).copied().unwrap_or(0);
    // Evidence of a move is overruled only where edits in place explain the whole list as well.
    let all_in_place = nothing_moved && (0..new.len()).all(|at| votes(at) >= rivals[at]);
    for (at, origin) in origins.iter_mut().enumerate().take(base.len()) {
        let in_place = all_in_place || (votes(at) > 0 && rivals[at] == 0);
        if origin.is_none() && !matched.contains(&at) && in_place {
            *origin = Some(at);
        }
    }
}

fn members(element: Raw<'_>) -> impl Iterator<Item = (&[u8], &[u8])> {
    let entity = if let Data::Entity(entity) = element.data { entity } else { &[] };
    raw::properties(entity).flatten()
}

/// Whether `stored` holds anything that `base` does not account for. It goes no deeper than
/// `base`, which was written within the service's limit.
pub(crate) fn has_undeclared(stored: Raw<'_>, base: Raw<'_>) -> bool {
    match (stored.data, base.data) {
        (Data::Entity(entity), Data::Entity(known)) => {
            let declared: HashMap<_, _> = members(base).collect();
            raw::key_of(entity) != raw::key_of(known)
                || members(stored).any(|(name, value)| {
                    match (Raw::parse(value), declared.get(name).map(|base| Raw::parse(base))) {
                        (Ok(stored), Some(Ok(base))) => has_undeclared(stored, base),
                        _ => true,
                    }
                })
        }
        // A serialized entity, which may be compressed.
        (Data::Blob(_), Data::Entity(_)) => true,
        (_, Data::Array(_)) => {
            let (Ok(stored), Ok(base)) = (stored.as_list(), base.as_list()) else { return true };
            stored.iter().enumerate().any(|(at, &stored)| match base.get(at) {
                Some(&base) => has_undeclared(stored, base),
                None => matches!(stored.data, Data::Entity(_)),
            })
        }
        _ => false,
    }
}
