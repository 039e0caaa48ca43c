//! Whether a query's page tokens could show a secret key. A token holds the last row's key, and its
//! values in the index that was read.

use super::filter::{IndexChoice, Node, Test};
use super::path::FieldPath;
use super::plan::{Select, Spec};
use crate::model::entity::FieldInfo;
use crate::model::key::secret::any_kind_is_secret;
use crate::model::{Key, Record, Value};
use crate::wire::key::RawKey;
use crate::wire::partition::Partition;
use crate::wire::protobuf::Malformed;
use crate::wire::raw::Data;

impl Spec {
    /// Whether the type of a field that it reads from an index is a secret key.
    pub fn reads_secret_field(&self, select: &Select) -> bool {
        let projected = if let Select::Properties(fields) = select { &fields[..] } else { &[] };
        let named = self.named_fields().into_iter().filter_map(FieldPath::info);
        named.chain(projected.iter().copied()).any(|field: &FieldInfo| field.form.is_secret_key())
    }

    /// Whether one of its filters holds a secret key.
    pub fn names_secret(&self) -> bool {
        let is_secret = |value: &Value| matches!(value, Value::Key(key) if key.raw.secret);
        let holds_secret = |node: &Node| {
            let Node::Test(target, test) = node else { return false };
            let in_operands = match test {
                Test::Among(values) | Test::NotAmong(values) => values.iter().any(is_secret),
                Test::Compare(_, value) => is_secret(value),
                _ => false,
            };
            in_operands
                || matches!(&target.index, IndexChoice::Scoped(_, scope) if is_secret(scope))
        };
        any_kind_is_secret() && self.nodes().into_iter().any(holds_secret)
    }

    /// Whether only a whole entity can tell if its place in the order is a secret key.
    pub fn may_sort_by_secret(&self) -> bool {
        any_kind_is_secret() && self.named_fields().into_iter().any(FieldPath::is_unmodelled)
    }

    /// Whether a row's place is a secret key, where the model cannot tell.
    pub fn is_at_secret(&self, entity: &[u8]) -> Result<bool, Malformed> {
        for field in self.named_fields().into_iter().chain([&FieldPath::key()]) {
            for value in field.indexed_values(entity)? {
                if let Data::Key(key) = value.data
                    && Key::<Record>::from_raw(RawKey::decode(key, &Partition::default(), false)?)
                        .raw
                        .secret
                {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    fn named_fields(&self) -> Vec<&FieldPath> {
        let mut fields = Vec::from_iter(self.orders.iter().map(|(target, _)| &target.field));
        fields.extend(&self.distinct);
        for node in self.nodes() {
            if let Node::Test(target, _) = node {
                fields.push(&target.field);
            }
        }
        fields
    }

    /// Its filters, and all that they are made of.
    pub(super) fn nodes(&self) -> Vec<&Node> {
        let mut nodes = Vec::new();
        let mut waiting = Vec::from_iter(&self.filters);
        while let Some(node) = waiting.pop() {
            match node {
                Node::All(inner) | Node::Any(inner) => waiting.extend(inner),
                Node::Element { filter: inner, .. } | Node::Not(inner) => waiting.push(inner),
                Node::Test(..) => {}
            }
            nodes.push(node);
        }
        nodes
    }
}
