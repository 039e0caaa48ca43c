//! Whether a query's page tokens could show a secret key. A token holds the last row's key, and its
//! values in the index that was read.

use super::filter::Node;
use super::path::FieldPath;
use super::plan::{Select, Spec};
use crate::model::entity::FieldInfo;
use crate::model::{Key, Record};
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
        let mut nodes = Vec::from_iter(&self.filters);
        while let Some(node) = nodes.pop() {
            match node {
                Node::All(inner) | Node::Any(inner) => nodes.extend(inner),
                Node::Element { filter: inner, .. } | Node::Not(inner) => nodes.push(inner),
                Node::Test(target, _) => fields.push(&target.field),
            }
        }
        fields
    }
}
