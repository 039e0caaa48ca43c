//! The service's limits and name rules. What passes is also brought into its stored form.

use super::status::{Result, Status, require};
use super::store::{Database, for_each_indexed, indexed_values};
use super::wire::{self, Properties};
use crate::pb;
use crate::pb::key::path_element::IdType;
use crate::pb::value::ValueType;
use crate::query::index::shape::KEY;
use crate::query::index::{CompositeIndex, Indexes};
use crate::wire::partition::unless_default;
use crate::wire::time::Micros;

const MAX_NAME_BYTES: usize = 1_500;
const MAX_INDEXED_BYTES: usize = 1_500;
const MAX_UNINDEXED_BYTES: usize = 1_048_487;
const MAX_ENTITY_BYTES: usize = 1_048_572;
const MAX_KEY_BYTES: usize = 6 << 10;
const MAX_PATH_ELEMENTS: usize = 100;
const MAX_DEPTH: usize = 20;
const MAX_INDEX_ENTRIES: usize = 20_000;
/// The years 1 to 9999.
const MIN_MICROS: i64 = -62_135_596_800_000_000;
pub(super) const MAX_MICROS: i64 = 253_402_300_799_999_999;

/// The meaning of a value that was read from an index.
pub(super) const INDEX_VALUE: i32 = 18;
const LONG_TEXT: i32 = 15;
const ZLIB: i32 = 22;
const VECTOR: i32 = 31;

pub(super) fn is_reserved(name: &str) -> bool {
    name.strip_prefix("__").is_some_and(|rest| rest.ends_with("__"))
}

pub(super) fn name(what: &str, name: &str) -> Result<()> {
    require!(!name.is_empty(), "The {what} is the empty string.");
    require!(name.len() <= MAX_NAME_BYTES, "The {what} is longer than {MAX_NAME_BYTES} bytes.");
    Ok(())
}

pub(super) fn unreserved(what: &str, name: &str) -> Result<()> {
    require!(!is_reserved(name), "The {what} {name:?} is reserved.");
    Ok(())
}

/// The database that a request names.
pub(super) fn database(project: String, id: String) -> Result<Database> {
    require!(!project.is_empty(), "The request names no project.");
    let named = (4..=63).contains(&id.len())
        && id.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
        && id.starts_with(|first: char| first.is_ascii_lowercase())
        && !id.ends_with('-')
        && !(id.len() == 36 && uuid::Uuid::try_parse(&id).is_ok());
    require!(id.is_empty() || named, "{id:?} is not a valid database ID; the default one is \"\".");
    Ok(Database { project, id: named.then_some(id) })
}

/// Checks a partition that may lie anywhere, and fills in the project if it is left out.
fn any_partition<'a>(
    partition: &'a mut Option<pb::PartitionId>,
    database: &Database,
) -> Result<&'a pb::PartitionId> {
    let partition = partition.get_or_insert_default();
    if partition.project_id.is_empty() {
        partition.project_id.clone_from(&database.project);
    }
    let namespace = &partition.namespace_id;
    let legal = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'.' | b'_' | b'-');
    require!(
        namespace.len() <= 100 && namespace.bytes().all(legal),
        "The namespace {namespace:?} is not valid."
    );
    Ok(partition)
}

/// The namespace of a partition, which must lie in the request's database.
pub(super) fn namespace<'a>(
    partition: &'a mut Option<pb::PartitionId>,
    database: &Database,
) -> Result<&'a str> {
    let pb::PartitionId { project_id, database_id, namespace_id } =
        any_partition(partition, database)?;
    require!(
        *project_id == database.project && unless_default(database_id) == database.id.as_deref(),
        "mismatched databases within request: {:?}/{:?} vs. {project_id:?}/{database_id:?}",
        database.project,
        database.id.as_deref().unwrap_or_default()
    );
    Ok(namespace_id)
}

pub(super) fn is_complete(key: &pb::Key) -> bool {
    key.path.last().is_some_and(|element| element.id_type.is_some())
}

/// Checks a complete key in the request's database.
pub(super) fn key_to_read(key: &mut pb::Key, database: &Database) -> Result<()> {
    namespace(&mut key.partition_id, database)?;
    complete_path(key)
}

/// Checks a key in the request's database, whose last element may lack an ID.
pub(super) fn key_to_write(key: &mut pb::Key, database: &Database) -> Result<()> {
    unreserved("namespace", namespace(&mut key.partition_id, database)?)?;
    for element in &key.path {
        unreserved("kind", &element.kind)?;
        if let Some(IdType::Name(name)) = &element.id_type {
            unreserved("key name", name)?;
        }
    }
    path(key)
}

pub(super) fn complete_path(key: &pb::Key) -> Result<()> {
    path(key)?;
    require!(is_complete(key), "The key is incomplete.");
    Ok(())
}

fn path(key: &pb::Key) -> Result<()> {
    require!(
        (1..=MAX_PATH_ELEMENTS).contains(&key.path.len()),
        "A key's path must have 1 to {MAX_PATH_ELEMENTS} elements."
    );
    for (element, number) in key.path.iter().zip(1..) {
        name("kind", &element.kind)?;
        match &element.id_type {
            Some(IdType::Id(id)) => require!(*id != 0, "A key's ID is zero."),
            Some(IdType::Name(text)) => name("key name", text)?,
            None => require!(number == key.path.len(), "A key's ancestor is incomplete."),
        }
    }
    require!(key_size(key) <= MAX_KEY_BYTES, "The key is larger than {MAX_KEY_BYTES} bytes.");
    Ok(())
}

/// Checks the properties of an entity that lies `depth` deep, in arrays and embedded entities.
pub(super) fn properties(all: &mut Properties, database: &Database, depth: usize) -> Result<()> {
    nesting(depth)?;
    let faults = all.iter_mut().filter_map(|(property, it)| {
        let checked = name("property name", property)
            .and_then(|()| unreserved("property name", property))
            .and_then(|()| value(it, database, depth));
        Some((property, checked.err()?))
    });
    // The first by name is reported, so that the message does not depend on a hash map's order.
    match faults.min_by_key(|(property, _)| *property) {
        Some((property, fault)) => Err(Status::invalid(format!("{property:?}: {}", fault.message))),
        None => Ok(()),
    }
}

pub(super) fn value(it: &mut pb::Value, database: &Database, depth: usize) -> Result<()> {
    meaning(it)?;
    let most = if it.exclude_from_indexes { MAX_UNINDEXED_BYTES } else { MAX_INDEXED_BYTES };
    let fits = |len| {
        require!(len <= most, "The value is longer than {most} bytes.");
        Ok(())
    };
    match it.value_type.as_mut().ok_or_else(|| Status::invalid("The value has no type."))? {
        ValueType::StringValue(string) => fits(string.len())?,
        ValueType::BlobValue(blob) => fits(blob.len())?,
        ValueType::TimestampValue(time) => *time = wire::timestamp(timestamp(time)?),
        ValueType::GeoPointValue(point) => require!(
            point.latitude.abs() <= 90.0 && point.longitude.abs() <= 180.0,
            "The geo point is out of range."
        ),
        ValueType::KeyValue(key) => {
            any_partition(&mut key.partition_id, database)?;
            complete_path(key)?;
        }
        ValueType::EntityValue(entity) => properties(&mut entity.properties, database, depth + 1)?,
        ValueType::ArrayValue(array) => {
            require!(
                it.meaning == VECTOR || (it.meaning == 0 && !it.exclude_from_indexes),
                "An array cannot have a meaning or be excluded from indexes; flag its elements."
            );
            elements(&mut array.values, database, depth)?;
            // The service keeps indexed and unindexed elements apart.
            array.values.sort_by_key(|element| element.exclude_from_indexes);
        }
        ValueType::NullValue(_)
        | ValueType::BooleanValue(_)
        | ValueType::IntegerValue(_)
        | ValueType::DoubleValue(_) => {}
    }
    Ok(())
}

fn nesting(depth: usize) -> Result<()> {
    require!(depth <= MAX_DEPTH, "At most {MAX_DEPTH} nested array/entity values are supported.");
    Ok(())
}

fn meaning(it: &pb::Value) -> Result<()> {
    let meaning = it.meaning;
    require!(meaning != INDEX_VALUE, "A projected value (meaning 18) cannot be written.");
    let suits_type = match meaning {
        LONG_TEXT => matches!(it.value_type, Some(ValueType::StringValue(_))),
        ZLIB => matches!(it.value_type, Some(ValueType::BlobValue(_))),
        _ => return Ok(()),
    };
    require!(suits_type, "The value has a meaning {meaning} which does not match its type.");
    require!(it.exclude_from_indexes, "Indexed value has meaning {meaning}.");
    Ok(())
}

pub(super) fn elements(all: &mut [pb::Value], database: &Database, depth: usize) -> Result<()> {
    all.iter_mut().try_for_each(|element| {
        nesting(depth + 1)?;
        let nested = matches!(element.value_type, Some(ValueType::ArrayValue(_)));
        require!(!nested, "An array cannot hold an array.");
        value(element, database, depth + 1)
    })
}

/// The time in microseconds, rounded down.
pub(super) fn timestamp(time: &prost_types::Timestamp) -> Result<i64> {
    let in_range = (MIN_MICROS..=MAX_MICROS).contains(&Micros::from_pb(*time).0);
    require!(
        in_range && (0..1_000_000_000).contains(&time.nanos),
        "The timestamp is out of range."
    );
    Ok(Micros::from_pb(*time).0)
}

/// Checks the limits on a whole entity, as it is about to be stored.
pub(super) fn entity(key: &pb::Key, all: &Properties, deployed: Option<&Indexes>) -> Result<()> {
    require!(
        entity_size(Some(key), all) <= MAX_ENTITY_BYTES,
        "The entity is larger than {MAX_ENTITY_BYTES} bytes."
    );
    let mut entries = 0_usize;
    for_each_indexed(all, &mut |_, _, _| entries += 1);
    let on_kind =
        |index: &&CompositeIndex| key.path.last().is_some_and(|it| it.kind == index.kind());
    for index in deployed.into_iter().flatten().filter(on_kind) {
        let names = index.properties().map(|(name, _)| name).filter(|name| *name != KEY);
        let counts = names.map(|name| indexed_values(all, name).len());
        let ancestors = if index.has_ancestor() { key.path.len() } else { 1 };
        entries = entries.saturating_add(counts.fold(ancestors, usize::saturating_mul));
    }
    require!(
        entries <= MAX_INDEX_ENTRIES,
        "The entity has over {MAX_INDEX_ENTRIES} index entries."
    );
    Ok(())
}

fn entity_size(key: Option<&pb::Key>, all: &Properties) -> usize {
    let properties = all.iter().map(|(name, value)| name.len() + 1 + value_size(value));
    32 + key.map_or(0, key_size) + properties.sum::<usize>()
}

fn key_size(key: &pb::Key) -> usize {
    let namespace = key.partition_id.as_ref().map_or(0, |partition| partition.namespace_id.len());
    let elements = key.path.iter().map(|element| match &element.id_type {
        Some(IdType::Name(name)) => element.kind.len() + 1 + name.len() + 1,
        _ => element.kind.len() + 1 + 8,
    });
    16 + namespace + usize::from(namespace > 0) + elements.sum::<usize>()
}

fn value_size(value: &pb::Value) -> usize {
    match &value.value_type {
        None | Some(ValueType::NullValue(_) | ValueType::BooleanValue(_)) => 1,
        Some(
            ValueType::IntegerValue(_) | ValueType::DoubleValue(_) | ValueType::TimestampValue(_),
        ) => 8,
        Some(ValueType::GeoPointValue(_)) => 16,
        Some(ValueType::StringValue(string)) => string.len() + 1,
        Some(ValueType::BlobValue(blob)) => blob.len(),
        Some(ValueType::KeyValue(key)) => key_size(key),
        Some(ValueType::ArrayValue(array)) => array.values.iter().map(value_size).sum(),
        Some(ValueType::EntityValue(entity)) => {
            entity_size(entity.key.as_ref(), &entity.properties)
        }
    }
}
