//! One change to one entity, and its wire form.

use bytes::Bytes;
use prost::Message;

use crate::error::{Error, ErrorKind};
use crate::model::Version;
use crate::model::description::Model;
use crate::model::upkeep::Duties;
use crate::pb;
use crate::traffic::{Action, Cost, Operation};
use crate::wire::key::RawKey;
use crate::wire::partition::Partition;
use crate::wire::protobuf::{Put, bytes_len, varint_len};
use crate::wire::raw::ENTITY_KEY;

const MUTATIONS: u32 = 6;
const INSERT: u32 = 4;
const UPDATE: u32 = 5;
const UPSERT: u32 = 6;
const DELETE: u32 = 7;
const BASE_VERSION: u32 = 8;
const STRATEGY: u32 = 10;

#[derive(Clone)]
pub(crate) struct Mutation {
    /// It is in the namespace of its call, except that a transaction's can be absolute.
    pub key: RawKey,
    pub condition: Condition,
    /// The entity's properties, or `None` to delete it.
    pub properties: Option<Vec<u8>>,
    pub patch: Option<Box<Patch>>,
    /// The model that wrote the properties, if their kind's catalog is to be kept.
    pub model: Option<&'static Model>,
    /// The stored properties that they were merged into.
    pub stored: Option<Bytes>,
    /// The version of `stored`, if the commit fails unless that is what it replaces.
    pub replaces: Option<Version>,
}

/// What must be true of the stored entity.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Condition {
    None,
    Absent,
    Present,
    At(Version),
}

/// Makes a write partial, and has the service change values after it.
#[derive(Clone, Default)]
pub(crate) struct Patch {
    /// The only properties that are written. None of them is transformed.
    pub mask: Vec<String>,
    pub transforms: Vec<pb::PropertyTransform>,
}

impl Mutation {
    pub fn write(key: &RawKey, condition: Condition, properties: Vec<u8>) -> Self {
        Self {
            key: key.clone(),
            condition,
            properties: Some(properties),
            patch: None,
            model: None,
            stored: None,
            replaces: None,
        }
    }

    #[inline]
    pub fn by(self, model: &'static Model, stored: Option<Bytes>) -> Self {
        Self { model: Some(model), stored, ..self }
    }

    /// Says that its `stored` properties are those of the version that it checks.
    #[inline]
    pub fn in_place(self) -> Self {
        match self.condition {
            Condition::At(version) => Self { replaces: Some(version), ..self },
            _ => self,
        }
    }

    /// Has a delete free the model's unique values. Any other needs no catalog, since a marker that
    /// is left behind blocks nobody.
    #[inline]
    pub fn deleted_by(self, model: &'static Model) -> Self {
        Self { model: (!model.uniques.is_empty()).then_some(model), ..self }
    }

    pub fn delete(key: &RawKey, condition: Condition) -> Self {
        Self {
            key: key.clone(),
            condition,
            properties: None,
            patch: None,
            model: None,
            stored: None,
            replaces: None,
        }
    }

    /// Whether applying it twice in a row is the same as once, and nothing stored can refuse it.
    pub fn is_unconditional(&self) -> bool {
        self.condition == Condition::None && self.patch.is_none()
    }

    /// Whether it is neither a delete nor a transform.
    pub fn is_whole_value(&self) -> bool {
        self.properties.is_some() && self.patch.is_none()
    }

    /// Whether it is safe to send again: once it is applied, its version check fails, or else it
    /// changed nothing.
    pub fn lands_once(&self) -> bool {
        matches!(self.condition, Condition::At(_)) && self.patch.is_none()
    }

    /// About the bytes that it holds, and that it adds to a request.
    #[inline]
    pub fn size(&self) -> usize {
        let transforms =
            self.patch.iter().flat_map(|patch| &patch.transforms).map(Message::encoded_len);
        self.key.path().len()
            + self.properties.as_ref().map_or(0, Vec::len)
            + transforms.sum::<usize>()
            + 128
    }

    #[inline]
    pub fn operation<'a>(&'a self, partition: &'a Partition) -> Operation<'a> {
        let action = self.properties.as_deref().map_or(Action::Delete, Action::Write);
        Operation { partition: self.key.partition_for(partition), key: &self.key, action }
    }

    /// With where it goes, in a call on `partition`.
    pub fn placed<'a>(&'a self, partition: &'a Partition) -> (&'a Partition, &'a Self) {
        (self.key.partition_for(partition), self)
    }

    pub fn cost(&self) -> Cost {
        let is_write = self.properties.is_some();
        Cost {
            reads: self.patch.is_some().into(),
            writes: is_write.into(),
            deletes: (!is_write).into(),
            ..Cost::NOTHING
        }
    }

    /// Appends it to a `CommitRequest`.
    pub fn put(&self, partition: &Partition, out: &mut Vec<u8>) {
        let partition = self.key.partition_for(partition);
        let key_len = self.key.len_in(partition);
        let (operation, len) = match (&self.properties, self.condition) {
            (None, _) => (DELETE, key_len),
            (Some(properties), condition) => {
                let operation = match condition {
                    Condition::None => UPSERT,
                    Condition::Absent => INSERT,
                    Condition::Present | Condition::At(_) => UPDATE,
                };
                (operation, bytes_len(ENTITY_KEY, key_len) + properties.len())
            }
        };
        let version = match self.condition {
            Condition::At(Version(version)) => Some(version as u64),
            _ => None,
        };
        let patch = self.patch.as_deref().map(Patch::encode).unwrap_or_default();
        let check_len = version.map_or(0, |version| 3 + varint_len(version));
        out.put_header(MUTATIONS, bytes_len(operation, len) + check_len + patch.len());
        out.put_header(operation, len);
        if self.properties.is_some() {
            out.put_header(ENTITY_KEY, key_len);
        }
        self.key.put_in(partition, out);
        out.extend_from_slice(self.properties.as_deref().unwrap_or_default());
        if let Some(version) = version {
            out.put_number(BASE_VERSION, version);
            // By default the service skips a stale write and still answers OK.
            out.put_number(STRATEGY, pb::mutation::ConflictResolutionStrategy::Fail as u64);
        }
        out.extend_from_slice(&patch);
    }
}

/// The `Key` messages that [`Mutation::put`] has appended to a `CommitRequest`.
#[cfg(feature = "ndb-cache")]
pub(super) fn keys_in(request: &[u8]) -> impl Iterator<Item = &[u8]> {
    use crate::wire::protobuf::{Fields, Payload};
    let mutations = Fields(request).repeated(MUTATIONS).flatten();
    mutations.flat_map(|mutation| Fields(mutation).flatten()).filter_map(|field| match field {
        (DELETE, Payload::Bytes(key)) => Some(key),
        (INSERT | UPDATE | UPSERT, Payload::Bytes(entity)) => {
            Fields(entity).repeated(ENTITY_KEY).flatten().next()
        }
        _ => None,
    })
}

impl Patch {
    /// Whether it writes anything that `duties` are about.
    pub fn concerns(&self, duties: &Duties) -> bool {
        let transformed = self.transforms.iter().map(|transform| &transform.property);
        duties.uncomputable.is_some()
            || self.mask.iter().chain(transformed).any(|name| {
                duties.concern(name.as_bytes()) || duties.uniques.iter().any(|it| it.concerns(name))
            })
    }
    fn encode(&self) -> Vec<u8> {
        let mut mutation = pb::Mutation {
            property_mask: Some(pb::PropertyMask { paths: self.mask.clone() }),
            property_transforms: self.transforms.clone(),
            ..Default::default()
        };
        if let Some(mask) = &mut mutation.property_mask {
            mask.paths.iter_mut().for_each(quote);
        }
        mutation.property_transforms.iter_mut().for_each(|it| quote(&mut it.property));
        mutation.encode_to_vec()
    }
}

/// Makes a property's name a path, in which all but an identifier stands between backticks.
fn quote(name: &mut String) {
    let is_identifier = !name.starts_with(|first: char| first.is_ascii_digit())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    if !is_identifier {
        *name = format!("`{}`", name.replace('\\', "\\\\").replace('`', "\\`"));
    }
}

impl Condition {
    /// Whether an entity at this version meets it. `None` says that there is no entity.
    pub fn holds_for(self, stored: Option<Version>) -> bool {
        match self {
            Self::None => true,
            Self::Absent => stored.is_none(),
            Self::Present => stored.is_some(),
            Self::At(version) => stored == Some(version),
        }
    }
    /// The error for a write that did not meet it.
    pub fn unmet(self) -> Error {
        match self {
            Self::Absent => Error::new(ErrorKind::AlreadyExists, "the entity exists already"),
            Self::None | Self::Present => {
                Error::new(ErrorKind::NotFound, "the entity does not exist")
            }
            Self::At(_) => Error::new(
                ErrorKind::Conflict,
                "the entity was changed or deleted since that version was read",
            ),
        }
    }
}
