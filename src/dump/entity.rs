//! An entity that no model has read.

use std::fmt;
use std::sync::Arc;

use super::to_json;
use super::value::{RawProperties, read_properties};
use crate::catalog::entry::Catalog;
use crate::client::Query;
use crate::error::{Error, ErrorKind, Result};
use crate::model::codec::read::{MAX_DEPTH, too_deep};
use crate::model::unique::MARKER_KIND;
use crate::model::{Entity, Key, Record, Stored, ValueError};
use crate::query::Row;
use crate::query::plan::Select;
use crate::query::row::RawRow;
use crate::rpc::RECEIPT_KIND;
use crate::wire::key::{self, PARTITION};
use crate::wire::partition::Partition;
use crate::wire::protobuf::{Fields, Put};
use crate::wire::raw::{self, ARRAY, Data, ENTITY, ENTITY_KEY, Raw, Slot};

/// An entity exactly as it is stored, with the index flag and the meaning of every value.
///
/// It comes from a [`Reader`](super::Reader), from [`Query::raw`], or from any [`Stored`] value.
///
/// ```
/// use typed_datastore::dump::RawEntity;
/// use typed_datastore::{Datastore, Entity};
///
/// #[derive(Entity)]
/// struct Task {
///     notes: String,
/// }
///
/// # #[tokio::main] async fn main() -> typed_datastore::Result<()> {
/// let task = Datastore::in_memory().create(Task { notes: "Buy milk".into() }).await?;
/// let raw = RawEntity::from(&task);
/// assert!(!raw.properties()?["notes"].is_indexed);
/// assert!(raw.to_json()?.contains(r#""stringValue":"Buy milk""#));
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct RawEntity {
    /// It is relative.
    pub(super) key: Key<Record>,
    pub(super) partition: Arc<Partition>,
    /// An `Entity` message, whose own key does not count.
    pub(super) message: Vec<u8>,
}

impl RawEntity {
    /// Its key, relative to whichever handle uses it.
    pub fn key(&self) -> &Key<Record> {
        &self.key
    }

    /// The namespace that it comes from, which is empty for the default one.
    pub fn namespace(&self) -> &str {
        &self.partition.namespace
    }

    /// Its properties, by name.
    pub fn properties(&self) -> Result<RawProperties> {
        read_properties(&self.message, &self.partition, 0).map_err(|it| self.undecodable(it))
    }

    /// Its size by the service's formula, by which an entity can have 1,048,572 bytes.
    pub fn size(&self) -> Result<usize> {
        let key = key::storage_size(self.namespace(), self.key.raw.path());
        Ok(key + super::value::entity_size(&self.properties()?))
    }

    /// The service's JSON form of it, which is one line of a dump.
    pub fn to_json(&self) -> Result<String> {
        let mut line = String::with_capacity(3 * self.message.len() + 200);
        self.append_json(&mut line).map(|()| line)
    }

    pub(super) fn append_json(&self, line: &mut String) -> Result<()> {
        let key = self.key.raw.encode(&self.partition);
        to_json::entity(line, Some(&key), &self.message, 0).map_err(|it| self.undecodable(it))
    }

    pub(crate) fn encoded(&self) -> &[u8] {
        &self.message
    }

    /// Its key and its properties, as they are to be stored in `target`.
    pub(crate) fn moved_to(self, target: &Partition) -> Result<(Key<Record>, Vec<u8>)> {
        let mut properties = Vec::with_capacity(self.message.len() + 32);
        Move { source: &self.partition, target }
            .properties(&mut properties, &self.message, 0)
            .map_err(|it| self.undecodable(it))?;
        Ok((self.key, properties))
    }

    fn undecodable(&self, error: ValueError) -> Error {
        error.into_error(ErrorKind::Decode, &self.key.raw)
    }
}

/// Whether a kind's entities mean the same in another database. The service's own cannot be
/// written, and these of the library's speak of the database that they are in.
pub(crate) fn is_portable(kind: &str) -> bool {
    let is_reserved = kind.strip_prefix("__").is_some_and(|rest| rest.ends_with("__"));
    let is_of_jobs = matches!(
        kind.strip_prefix("TypedDatastore"),
        Some("Job" | "JobLease" | "JobRange" | "JobRun" | "MigrationStart" | "Sweeper")
    );
    !is_reserved && !is_of_jobs && ![Catalog::KIND, MARKER_KIND, RECEIPT_KIND].contains(&kind)
}

/// Takes the keys in an entity along with it.
struct Move<'a> {
    source: &'a Partition,
    target: &'a Partition,
}

impl Move<'_> {
    fn properties(&self, out: &mut Vec<u8>, entity: &[u8], depth: u8) -> Result<(), ValueError> {
        raw::properties(entity).try_for_each(|property| {
            let (name, value) = property?;
            self.value(out, Slot::Property(name), Raw::parse(value)?, depth)
        })
    }

    fn value(
        &self,
        out: &mut Vec<u8>,
        slot: Slot<'_>,
        value: Raw<'_>,
        depth: u8,
    ) -> Result<(), ValueError> {
        match value.data {
            Data::Array(_) | Data::Entity(_) if depth == MAX_DEPTH => return Err(too_deep()),
            Data::Key(key) => slot.put(out, Data::Key(&self.key(key)?), value.flags, &[]),
            Data::Array(array) => {
                let opened = slot.open(out, ARRAY);
                for element in raw::elements(array) {
                    self.value(out, Slot::Element, element?, depth + 1)?;
                }
                opened.close(out, value.flags, &[]);
            }
            Data::Entity(entity) => {
                let opened = slot.open(out, ENTITY);
                if let Some(key) = raw::key_of(entity)? {
                    out.put_bytes(ENTITY_KEY, &self.key(key)?);
                }
                self.properties(out, entity, depth + 1)?;
                opened.close(out, value.flags, &[]);
            }
            _ => slot.copy(out, value.bytes),
        }
        Ok(())
    }

    /// The key of an embedded entity may be incomplete, so the path is copied unread.
    fn key(&self, key: &[u8]) -> Result<Vec<u8>, ValueError> {
        let Some(partition) = Fields(key).repeated(PARTITION).last().transpose()? else {
            return Ok(key.to_vec());
        };
        let Self { source, target } = self;
        let mut moved = Vec::with_capacity(key.len() + 32);
        match source.elsewhere(partition)? {
            None => moved.put_bytes(PARTITION, target.encoded()),
            Some(other) if other.project == source.project && other.database == source.database => {
                moved.put_bytes(PARTITION, target.with_namespace(&other.namespace).encoded());
            }
            Some(_) => return Ok(key.to_vec()),
        }
        for element in Fields(key).repeated(key::ELEMENT) {
            moved.put_bytes(key::ELEMENT, element?);
        }
        Ok(moved)
    }
}

/// The entity as it was read or last saved, with none of the edits since.
impl<T> From<&Stored<T>> for RawEntity {
    fn from(stored: &Stored<T>) -> Self {
        Self {
            key: stored.key.untyped().relative(),
            partition: stored.origin.partition.clone(),
            message: stored.origin.entity.to_vec(),
        }
    }
}

impl Query<Record> {
    /// Returns each entity exactly as it is stored, and decodes nothing.
    pub fn raw(self) -> Query<Record, RawEntity> {
        self.returning()
    }
}

impl Row for RawEntity {
    type Entity = Record;

    fn select() -> Select {
        Select::Entities
    }

    fn decode(row: RawRow<'_>) -> Result<Self> {
        let partition = row.partition.clone();
        let message = row.entity.to_vec();
        Ok(Self { key: Key::decode(row)?.relative(), partition, message })
    }
}

impl fmt::Debug for RawEntity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RawEntity").field("key", &self.key).finish_non_exhaustive()
    }
}
