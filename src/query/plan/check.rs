//! Decides on the client whether an entity passes a filter, by the values that the model reads.

use super::branches::{Branch, Term};
use super::operand::WireValue;
use crate::model::ValueError;
use crate::query::filter::Test;
use crate::query::path::{FieldPath, bare};
use crate::wire::hash;
use crate::wire::raw::{Data, Raw};

/// A whole filter.
#[derive(Debug, Clone)]
pub(crate) struct RowCheck {
    pub(super) branches: Vec<Branch>,
    /// Whether the service's queries say all that it does, so that it guards only against a stale index.
    pub(super) is_sent: bool,
}

impl RowCheck {
    pub fn passes(&self, entity: &[u8]) -> Result<bool, ValueError> {
        Subject::Entity(entity).passes_any(&self.branches)
    }

    /// Tells it from any other filter, if the service's queries do not.
    pub(super) fn digest(&self) -> Option<[u8; 32]> {
        (!self.is_sent).then(|| digest_of(&self.branches))
    }
}

fn digest_of(branches: &[Branch]) -> [u8; 32] {
    hash::digest(branches.iter().map(|branch| hash::digest(branch.iter().map(digest_of_term))))
}

fn digest_of_term(term: &Term) -> [u8; 32] {
    match term {
        Term::Value { target, tests } => {
            let tests = hash::digest(tests.iter().map(|test| digest_of_test(test)));
            hash::digest([b"value", target.field.name.as_bytes(), &tests])
        }
        Term::Element { list, terms } => hash::digest([
            b"element",
            list.name.as_bytes(),
            &digest_of(std::slice::from_ref(terms)),
        ]),
        Term::Not(branches) => hash::digest([&b"not"[..], &digest_of(branches)]),
    }
}

fn digest_of_test(test: &Test<WireValue>) -> [u8; 32] {
    let (name, operands) = match test {
        Test::Among(values) => ("among".into(), &values[..]),
        Test::NotAmong(values) => ("not among".into(), &values[..]),
        Test::Compare(comparison, value) => {
            (format!("{comparison:?}"), std::slice::from_ref(value))
        }
        Test::Variant(set) => (format!("{:?}", set.positions), &[][..]),
        Test::NotNull => ("not null".into(), &[][..]),
        Test::Exists => ("exists".into(), &[][..]),
    };
    hash::digest([name.as_bytes()].into_iter().chain(operands.iter().map(|it| &it.sort_key[..])))
}

/// What the fields of a term are read from.
#[derive(Clone, Copy)]
enum Subject<'a> {
    Entity(&'a [u8]),
    /// The element of `list` that an `any` is looking at.
    Element {
        list: &'a FieldPath,
        value: Raw<'a>,
        outer: &'a Subject<'a>,
    },
}

impl<'a> Subject<'a> {
    fn passes_any(&self, branches: &[Branch]) -> Result<bool, ValueError> {
        for branch in branches {
            if self.passes_all(branch)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn passes_all(&self, terms: &[Term]) -> Result<bool, ValueError> {
        for term in terms {
            if !self.passes(term)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn passes(&self, term: &Term) -> Result<bool, ValueError> {
        match term {
            Term::Value { target, tests } => {
                let field = &target.field;
                field.any_value(self.start_of(field), &mut |value| {
                    let value = WireValue::stored(value)?.read_as(field.base());
                    Ok(tests.iter().all(|test| value.passes(test)))
                })
            }
            Term::Element { list, terms } => list.any_value(self.start_of(list), &mut |value| {
                Subject::Element { list, value, outer: self }.passes_all(terms)
            }),
            Term::Not(branches) => {
                let field = branches.iter().flatten().find_map(Term::field);
                let has_list =
                    field.map(|field| field.has_list(self.start_of(field))).transpose()?;
                Ok(has_list != Some(false) && !self.passes_any(branches)?)
            }
        }
    }

    fn start_of(&self, field: &FieldPath) -> Raw<'a> {
        match *self {
            Self::Entity(entity) => bare(Data::Entity(entity)),
            Self::Element { list, value, .. } if field.is_bound_by(list) => value,
            Self::Element { outer, .. } => outer.start_of(field),
        }
    }
}
