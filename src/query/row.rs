//! What a query can return for each entity.

use std::sync::Arc;

use super::KEY;
use super::field::{Field, require};
use super::markers::PlainIndex;
use super::plan::Select;
use crate::error::{ErrorKind, Result};
use crate::model::Value;
use crate::model::codec::read::{EntityReader, ReadContext};
use crate::model::codec::write::WriteContext;
use crate::model::entity::FieldInfo;
use crate::model::form::rules;
use crate::model::stored::Revision;
use crate::model::types::value::recast;
use crate::model::types::with::Wrapper;
use crate::model::{Entity, Key, Property, Stored, ValueError};
use crate::wire::key::RawKey;
use crate::wire::partition::Partition;
use crate::wire::protobuf::{Malformed, Put};
use crate::wire::raw;
use crate::wire::raw::Raw;

/// A query's row: a [`Stored`] entity, a [`Key`], a [`Projection`], or a `Result` of one of those.
pub trait Row: Sized + Send + 'static {
    /// The model that is queried.
    type Entity: Entity;

    #[doc(hidden)]
    fn select() -> Select;

    #[doc(hidden)]
    fn decode(row: RawRow<'_>) -> Result<Self>;
}

/// One row as the service sent it.
#[doc(hidden)]
pub struct RawRow<'a> {
    pub(crate) entity: &'a [u8],
    pub(crate) revision: Revision,
    pub(crate) constants: &'a [u8],
    pub(crate) partition: &'a Arc<Partition>,
}

impl RawRow<'_> {
    #[inline]
    fn key<T: Entity>(&self) -> Result<Key<T>> {
        let key = raw::key_of(self.entity)?.ok_or(Malformed)?;
        let mut key = RawKey::decode(key, self.partition, false)?;
        key.guard(self.partition);
        Ok(Key::from_raw(key))
    }
}

impl<T: Entity> Row for Stored<T> {
    type Entity = T;

    fn select() -> Select {
        Select::Entities
    }

    fn decode(row: RawRow<'_>) -> Result<Self> {
        Self::decode(row.key()?, row.entity, row.revision, row.partition)
    }
}

impl<T: Entity> Row for Key<T> {
    type Entity = T;

    fn select() -> Select {
        Select::Keys
    }

    fn decode(row: RawRow<'_>) -> Result<Self> {
        row.key()
    }
}

impl<R: Row> Row for Result<R> {
    type Entity = R::Entity;

    fn select() -> Select {
        R::select()
    }

    fn decode(row: RawRow<'_>) -> Result<Self> {
        Ok(R::decode(row))
    }
}

/// A struct that holds some indexed fields of a model, and is read from the index alone.
///
/// Implement it with [`derive(Projection)`](macro@crate::Projection).
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a projection",
    note = "add `#[derive(Projection)]` and `#[datastore(of = Model)]` to it"
)]
pub trait Projection: Sized + Send + 'static {
    /// The model that it is a part of.
    type Entity: Entity;

    #[doc(hidden)]
    fn properties() -> Vec<&'static FieldInfo>;

    #[doc(hidden)]
    fn read(key: &Key<Self::Entity>, entity: EntityReader<'_>) -> Result<Self, ValueError>;
}

impl<P: Projection> Row for P {
    type Entity = P::Entity;

    fn select() -> Select {
        // The hook takes a whole value.
        match P::Entity::SCHEMA.after_read {
            Some(_) => Select::Entities,
            None => Select::Properties(P::properties()),
        }
    }

    fn decode(row: RawRow<'_>) -> Result<Self> {
        let key = row.key()?;
        let read = || {
            let entity = match P::Entity::SCHEMA.after_read {
                Some(_) => as_read::<P::Entity>(row.entity, row.partition)?,
                None => [row.constants, row.entity].concat(),
            };
            P::read(&key, ReadContext::new(row.partition).entity(&entity))
        };
        read().map_err(|error| error.into_error(ErrorKind::Decode, &key.raw))
    }
}

pub(crate) type AsRead = fn(&[u8], &Arc<Partition>) -> Result<Vec<u8>, ValueError>;

/// What the model declares of `entity`, as its `after_read` leaves that.
pub(crate) fn as_read<T: Entity>(
    entity: &[u8],
    partition: &Arc<Partition>,
) -> Result<Vec<u8>, ValueError> {
    let mut value = T::read_fields(ReadContext::new(partition).entity(entity))?;
    if let Some(after_read) = T::SCHEMA.after_read {
        after_read(&mut value);
    }
    let mut encoded = WriteContext::for_merge(partition).entity(&value, entity.len())?;
    if let Some(key) = raw::key_of(entity)? {
        encoded.put_bytes(raw::ENTITY_KEY, key);
    }
    Ok(encoded)
}

#[doc(hidden)]
pub fn projected<E, V, I: PlainIndex>(field: Field<E, V, I>) -> &'static FieldInfo {
    info_of(&field)
}

fn info_of<E, V, I>(field: &Field<E, V, I>) -> &'static FieldInfo {
    field.path.info().unwrap_or(const { &FieldInfo::indexed(KEY, Value::FORM) })
}

#[doc(hidden)]
pub fn read_projected_with<E, W: Wrapper, I>(
    field: Field<E, W, I>,
    entity: EntityReader<'_>,
) -> Result<W::Plain, ValueError> {
    require!(projected, W);
    read_projected(field, entity).map(W::into_plain)
}

#[doc(hidden)]
pub fn read_projected<E, V: Property, I>(
    field: Field<E, V, I>,
    entity: EntityReader<'_>,
) -> Result<V, ValueError> {
    let info = info_of(&field);
    let found = entity.locate_one(info)?;
    let stored = found.map(|(_, bytes)| Raw::parse(bytes)).transpose()?;
    match info.default_in_place_of(stored) {
        Some(default) => recast(&default?),
        None => entity.field(info, found, None),
    }
}
