//! A filter as an OR of ANDs, with its operands in the service's form.

use std::sync::Arc;

use super::messages;
use super::operand::WireValue;
use super::split::{MAX_ALTERNATIVES, too_many_alternatives};
use crate::error::{Error, Result};
use crate::model::Value;
use crate::query::filter::{IndexChoice, Node, Target, Test};
use crate::query::path::FieldPath;
use crate::wire::partition::Partition;

/// Terms that must all hold.
pub(super) type Branch = Vec<Term>;

#[derive(Debug, Clone)]
pub(super) enum Term {
    /// One value of the field passes all the tests.
    Value { target: Arc<Target>, tests: Vec<Arc<Test<WireValue>>> },
    /// One element of the list passes all the terms.
    Element { list: FieldPath, terms: Branch },
    /// None of the branches holds.
    Not(Vec<Branch>),
}

impl Term {
    pub fn new(target: &Target, test: &Test<Value>, partition: &Partition) -> Result<Self> {
        let operand = |value: &Value| messages::operand(value, partition);
        let sorted = |values: &[Value]| {
            let mut operands = values.iter().map(operand).collect::<Result<Vec<_>>>()?;
            operands.sort();
            operands.dedup();
            Ok::<_, Error>(operands)
        };
        let test = match test {
            Test::Among(values) => Test::Among(sorted(values)?),
            Test::NotAmong(values) => Test::NotAmong(sorted(values)?),
            Test::Compare(comparison, value) => Test::Compare(*comparison, operand(value)?),
            Test::Variant(set) => Test::Variant(set.clone()),
            Test::NotNull => Test::NotNull,
            Test::Exists => Test::Exists,
        };
        Ok(Self::Value { target: Arc::new(target.clone()), tests: vec![Arc::new(test)] })
    }

    /// Visits the tests of values that it requires, also those inside an element.
    pub fn visit_required<'a>(
        &'a self,
        visit: &mut impl FnMut(&'a Target, &'a [Arc<Test<WireValue>>]),
    ) {
        match self {
            Self::Value { target, tests } => visit(target, tests),
            Self::Element { terms, .. } => terms.iter().for_each(|it| it.visit_required(visit)),
            Self::Not(_) => {}
        }
    }

    /// The field that it looks at, unless it is a negation.
    pub fn field(&self) -> Option<&FieldPath> {
        match self {
            Self::Value { target, .. } => Some(&target.field),
            Self::Element { list, .. } => Some(list),
            Self::Not(_) => None,
        }
    }
}

/// The branches of which one must hold for all of `filters` to. With none, nothing matches.
pub(super) fn branches(filters: &[Node], partition: &Partition) -> Result<Vec<Branch>> {
    let mut expander = Expander { partition, bound: Vec::new() };
    expander.all(filters)?.into_iter().map(finish).collect()
}

struct Expander<'a> {
    partition: &'a Partition,
    /// The lists of the enclosing `any`s.
    bound: Vec<&'a FieldPath>,
}

impl<'a> Expander<'a> {
    fn expand(&mut self, node: &'a Node) -> Result<Vec<Branch>> {
        match node {
            Node::All(nodes) => self.all(nodes),
            Node::Any(nodes) => {
                let mut branches = Vec::new();
                for node in nodes {
                    branches.extend(self.expand(node)?);
                    check_count(branches.len())?;
                }
                Ok(branches)
            }
            Node::Test(target, test) => self.test(target, test),
            Node::Element { list, filter } => self.element(list, filter),
            Node::Not(inner) => {
                let branches =
                    self.expand(inner)?.into_iter().map(finish).collect::<Result<_>>()?;
                Ok(vec![vec![Term::Not(branches)]])
            }
        }
    }

    fn all(&mut self, nodes: &'a [Node]) -> Result<Vec<Branch>> {
        let mut branches = vec![Branch::new()];
        for node in nodes {
            let next = self.expand(node)?;
            check_count(branches.len() * next.len())?;
            if let [only] = &next[..] {
                branches.iter_mut().for_each(|branch| branch.extend_from_slice(only));
            } else {
                let pairs = branches.iter().flat_map(|a| next.iter().map(move |b| [&a[..], b]));
                branches = pairs.map(|pair| pair.concat()).collect();
            }
        }
        Ok(branches)
    }

    fn test(&self, target: &Target, test: &Test<Value>) -> Result<Vec<Branch>> {
        let field = &target.field;
        self.check_bound(field)?;
        match test {
            Test::Among(values) if values.is_empty() => Ok(Vec::new()),
            Test::NotAmong(_) if field.unbound_lists().next().is_some() => {
                Err(field.negation_in_list())
            }
            Test::NotAmong(values) if values.is_empty() => self.test(target, &Test::Exists),
            // Every entity has such a field.
            Test::Exists if target.index == IndexChoice::Plain && !field.is_conditional() => {
                Ok(vec![Branch::new()])
            }
            _ => Ok(vec![vec![Term::new(target, test, self.partition)?]]),
        }
    }

    fn element(&mut self, list: &'a FieldPath, filter: &'a Node) -> Result<Vec<Branch>> {
        self.check_bound(list)?;
        if self.bound.iter().any(|outer| outer.name == list.name) {
            return Err(
                list.refusal("has an `any` inside another on the same list: join them with `and`")
            );
        }
        self.bound.push(list);
        let branches = self.expand(filter)?;
        self.bound.pop();
        let element = |terms| Ok(vec![Term::Element { list: list.clone(), terms: finish(terms)? }]);
        branches.into_iter().map(element).collect()
    }

    fn check_bound(&self, field: &FieldPath) -> Result<()> {
        if field.bound_steps == 0 || self.bound.iter().any(|list| field.is_bound_by(list)) {
            return Ok(());
        }
        Err(field.refusal("is an element of an `any`, and is used outside it"))
    }
}

fn check_count(branches: usize) -> Result<()> {
    if branches > MAX_ALTERNATIVES { Err(too_many_alternatives(branches)) } else { Ok(()) }
}

fn finish(branch: Branch) -> Result<Branch> {
    let branch = join_exclusions(join_ranges(branch));
    check_unambiguous(&branch)?;
    Ok(branch)
}

/// Makes one term of all the ranges on a field, so that in a list one element must meet them all.
pub(super) fn join_ranges(branch: Branch) -> Branch {
    let is_range = |test: &Arc<Test<_>>| {
        matches!(**test, Test::Compare(..) | Test::Variant(_) | Test::NotNull)
    };
    let mut joined = Branch::with_capacity(branch.len());
    let mut ranges = foldhash::HashMap::default();
    for term in branch {
        if let Term::Value { target, tests } = &term
            && tests.iter().all(is_range)
        {
            let FieldPath { name, is_element, bound_steps, .. } = &target.field;
            let first =
                *ranges.entry((name.clone(), *is_element, *bound_steps)).or_insert(joined.len());
            if let Some(Term::Value { target: earlier, tests: earlier_tests }) =
                joined.get_mut(first)
                && earlier.index == target.index
            {
                earlier_tests.extend_from_slice(tests);
                continue;
            }
        }
        joined.push(term);
    }
    joined
}

/// Makes one term of all the exclusions on a field, since each alone would double the alternatives.
fn join_exclusions(branch: Branch) -> Branch {
    let mut joined = Branch::with_capacity(branch.len());
    let mut firsts = foldhash::HashMap::default();
    for term in branch {
        if let Term::Value { target, tests } = &term
            && let [test] = &tests[..]
            && let Test::NotAmong(values) = &**test
            && target.index == IndexChoice::Plain
            && !target.field.is_repeated()
        {
            let first = *firsts.entry(target.field.name.clone()).or_insert(joined.len());
            if let Some(Term::Value { tests, .. }) = joined.get_mut(first)
                && let Some(Test::NotAmong(earlier)) = tests.first_mut().map(Arc::make_mut)
            {
                earlier.extend_from_slice(values);
                earlier.sort();
                earlier.dedup();
                continue;
            }
        }
        joined.push(term);
    }
    joined
}

/// Refuses conditions on two fields of a list's elements. They read as if they were about one
/// element, and the service would let a different one meet each.
fn check_unambiguous(branch: &Branch) -> Result<()> {
    let mut by_list = foldhash::HashMap::default();
    for field in branch.iter().filter_map(Term::field) {
        let Some(list) = field.unbound_lists().find(|at| at + 1 < field.steps.len()) else {
            continue;
        };
        let list = field.ancestor(list + 1);
        let other = *by_list.entry(list.name.clone()).or_insert(&field.name);
        if *other != field.name {
            return Err(list.refusal(format_args!(
                "is a list, and different elements could meet the conditions on {other:?} and on \
                 {:?}: put both inside one `any`, or each in an `any` of its own",
                field.name
            )));
        }
    }
    Ok(())
}
