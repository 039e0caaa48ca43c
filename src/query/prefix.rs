//! What the derived handles are built on.

use super::field::Field;
use super::filter::{Filter, Node, Target, Test};
use super::path::{FieldPath, Writers};
use crate::model::entity::FieldInfo;
use crate::model::variants::Variants;
use crate::model::{Entity, Value};

/// The entity, struct or enum that a set of handles points into.
#[doc(hidden)]
#[derive(Debug, Clone)]
pub struct Prefix(pub(super) FieldPath);

impl Prefix {
    pub const fn root<E: Entity>() -> Self {
        Self(FieldPath::root(if E::SCHEMA.shared { Writers::Any } else { Writers::Library }))
    }

    pub fn field<E, V, I>(&self, info: &'static FieldInfo) -> Field<E, V, I> {
        Field::at(self.0.child(info))
    }

    /// Matches the variant at `position`. In a `polymodel`, it matches its subclasses too.
    pub fn is_variant<E>(
        &self,
        tag: &'static FieldInfo,
        variants: &Variants,
        position: usize,
    ) -> Filter<E> {
        if variants.fallback != Some(position) {
            return Filter::from_node(Ok(self.tag_among(tag, [variants.names[position]])));
        }
        // No index holds a value that has no tag.
        let is_other = self.tag_among(tag, others(variants, position));
        let exists = self.whole(Test::NotNull);
        self.of_one_value(Node::All(vec![exists, is_other.not()]))
    }

    /// Matches every other variant, and `None`.
    pub fn is_not_variant<E>(
        &self,
        tag: &'static FieldInfo,
        variants: &Variants,
        position: usize,
    ) -> Filter<E> {
        let tags_tell = !tag.form.list && variants.fallback.is_none_or(|it| it == position);
        if !tags_tell {
            let is_variant = self.tag_among(tag, [variants.names[position]]);
            return self.of_one_value(Node::All(vec![self.whole(Test::Exists), is_variant.not()]));
        }
        let mut alternatives = vec![self.tag_among(tag, others(variants, position))];
        if self.0.info().is_some_and(|info| info.form.nullable || info.form.list) {
            alternatives.push(self.whole(Test::Among(vec![Value::Null])));
        }
        self.of_one_value(Node::Any(alternatives))
    }

    fn tag_among<'a>(
        &self,
        tag: &'static FieldInfo,
        names: impl IntoIterator<Item = &'a str>,
    ) -> Node {
        let tag = FieldPath { is_element: tag.form.list, ..self.0.child(tag) };
        Target::plain(tag).test(Test::Among(names.into_iter().map(Value::from).collect()))
    }

    /// A test of the enum's value itself, which an entity always passes.
    fn whole(&self, test: Test<Value>) -> Node {
        if self.0.steps.is_empty() {
            return Node::All(Vec::new());
        }
        Target::plain(self.0.clone()).test(test)
    }

    /// Refuses `node` inside a list, where it could be about some element or about all of them.
    fn of_one_value<E>(&self, node: Node) -> Filter<E> {
        if self.0.elements().unbound_lists().next().is_some() {
            return Filter::from_node(Err(self.0.negation_in_list()));
        }
        Filter::from_node(Ok(node))
    }
}

fn others(variants: &Variants, position: usize) -> impl Iterator<Item = &'static str> {
    let names = variants.names.iter().enumerate();
    names.filter(move |(at, _)| *at != position).map(|(_, name)| *name)
}
