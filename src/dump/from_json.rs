//! From the service's JSON form of an entity to its protobuf bytes.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD};
use prost::Message;
use serde::de::{self, IgnoredAny, MapAccess, Unexpected, Visitor};
use serde::{Deserialize, Deserializer};

use super::RawEntity;
use crate::error::{Error, ErrorKind, Result};
use crate::model::codec::write::{MAX_ENTITY_DEPTH, WriteContext};
use crate::model::entity::Index;
use crate::model::{GeoPoint, Key, ValueError, limits, names};
use crate::pb;
use crate::pb::key::path_element::IdType;
use crate::wire::key::RawKey;
use crate::wire::partition::Partition;
use crate::wire::protobuf::Put;
use crate::wire::raw::{ARRAY, Data, ENTITY, ENTITY_KEY, Flags, Raw, Slot};
use crate::wire::time::Micros;

/// The meaning of the one sort of array that has flags of its own.
const VECTOR: i32 = 31;

type Encoded<T = ()> = Result<T, ValueError>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an entity")]
struct JsonEntity<'a> {
    #[serde(borrow)]
    key: Option<JsonKey<'a>>,
    #[serde(borrow, default)]
    properties: JsonProperties<'a>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase", expecting = "a key")]
pub(super) struct JsonKey<'a> {
    #[serde(borrow, alias = "partition_id")]
    partition_id: Option<JsonPartition<'a>>,
    #[serde(borrow, default)]
    path: Vec<JsonElement<'a>>,
}

#[derive(Deserialize, Default)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase", expecting = "a partition")]
struct JsonPartition<'a> {
    #[serde(borrow, alias = "project_id")]
    project_id: Cow<'a, str>,
    #[serde(borrow, alias = "database_id")]
    database_id: Cow<'a, str>,
    #[serde(borrow, alias = "namespace_id")]
    namespace_id: Cow<'a, str>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a kind with a name or an ID")]
struct JsonElement<'a> {
    #[serde(borrow)]
    kind: Cow<'a, str>,
    id: Option<Number<i64>>,
    name: Option<String>,
}

#[derive(Default)]
pub(super) struct JsonProperties<'a>(Vec<(Text<'a>, JsonValue<'a>)>);

#[derive(Deserialize)]
#[serde(transparent)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

struct JsonValue<'a> {
    data: JsonData<'a>,
    flags: Flags,
}

enum JsonData<'a> {
    Null,
    Bool(bool),
    Integer(Number<i64>),
    Double(Number<f64>),
    Time(Text<'a>),
    Key(Box<JsonKey<'a>>),
    Text(Text<'a>),
    Blob(Text<'a>),
    Geo(JsonPoint),
    Entity(Box<JsonEntity<'a>>),
    Array(JsonArray<'a>),
}

#[derive(Deserialize)]
#[serde(field_identifier, rename_all = "camelCase")]
enum ValueMember {
    #[serde(alias = "null_value")]
    NullValue,
    #[serde(alias = "boolean_value")]
    BooleanValue,
    #[serde(alias = "integer_value")]
    IntegerValue,
    #[serde(alias = "double_value")]
    DoubleValue,
    #[serde(alias = "timestamp_value")]
    TimestampValue,
    #[serde(alias = "key_value")]
    KeyValue,
    #[serde(alias = "string_value")]
    StringValue,
    #[serde(alias = "blob_value")]
    BlobValue,
    #[serde(alias = "geo_point_value")]
    GeoPointValue,
    #[serde(alias = "entity_value")]
    EntityValue,
    #[serde(alias = "array_value")]
    ArrayValue,
    Meaning,
    #[serde(alias = "exclude_from_indexes")]
    ExcludeFromIndexes,
}

#[derive(Deserialize, Default)]
#[serde(default, deny_unknown_fields, expecting = "a latitude and a longitude")]
struct JsonPoint {
    latitude: Number<f64>,
    longitude: Number<f64>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = r#"an array such as {"values": []}"#)]
struct JsonArray<'a> {
    #[serde(borrow, default)]
    values: Vec<JsonValue<'a>>,
}

/// Protobuf's JSON allows any number to be a string, as 64-bit integers and NaN must be.
#[derive(Clone, Copy, Default)]
struct Number<T>(T);

/// `home` is where an entity is whose key names no partition.
pub(super) fn entity(
    key: &JsonKey<'_>,
    properties: &JsonProperties<'_>,
    home: &Arc<Partition>,
    capacity: usize,
) -> Result<RawEntity> {
    let partition = match &key.partition_id {
        Some(it) if !it.is(home) => {
            Arc::new(Partition::new(&it.project_id, &it.database_id, &it.namespace_id))
        }
        _ => home.clone(),
    };
    let key = key.own(&partition).map_err(|it| it.into_keyless_error(ErrorKind::InvalidKey))?;
    key.raw.require_usable(&partition)?;
    let mut message = Vec::with_capacity(capacity);
    properties
        .encode(&mut message, &partition, 0)
        .and_then(|()| limits::check(&message, &key.raw, &partition))
        .map_err(|error| error.into_error(ErrorKind::InvalidValue, &key.raw))?;
    Ok(RawEntity { key, partition, message })
}

/// Some of serde's messages quote the value, which no error may show.
pub(super) fn syntax_error(error: &serde_json::Error) -> Error {
    let message = error.to_string();
    let message = message.rsplit_once(" at line ").map_or(&*message, |(message, _)| message);
    let column = error.column();
    Error::config(match message.rsplit_once(", expected ") {
        Some((_, wanted)) if message.starts_with("invalid ") => {
            format!("at column {column}, expected {wanted}")
        }
        _ => format!("at column {column}, {message:.400}"),
    })
}

pub(super) fn time(text: &str) -> Encoded<Micros> {
    let invalid = |_| ValueError::custom("a timestamp is written as 2024-05-31T17:30:00Z");
    Micros::from_pb(text.parse().map_err(invalid)?).storable()
}

impl JsonPartition<'_> {
    fn is(&self, other: &Partition) -> bool {
        self.project_id == other.project
            && self.database_id == other.database
            && self.namespace_id == other.namespace
    }
}

impl JsonKey<'_> {
    fn own(&self, partition: &Partition) -> Encoded<Key<crate::Record>> {
        for name in self.path.iter().filter_map(|element| element.name.as_deref()) {
            names::legacy_key_name(name).map_err(ValueError::custom)?;
        }
        let key = RawKey::decode(&self.complete(partition)?, partition, false)?;
        Ok(Key::from_raw(key.local()))
    }

    fn complete(&self, home: &Partition) -> Encoded<Vec<u8>> {
        let is_complete = |it: &JsonElement<'_>| it.id.is_some() || it.name.is_some();
        if self.path.is_empty() || !self.path.iter().all(is_complete) {
            return Err(ValueError::custom(
                "a key needs a path, with a name or an ID at each step",
            ));
        }
        self.encode(home)
    }

    /// A key that names no partition is in that of its entity.
    fn encode(&self, home: &Partition) -> Encoded<Vec<u8>> {
        let (project, database, namespace) = match &self.partition_id {
            Some(it) => (&*it.project_id, &*it.database_id, &*it.namespace_id),
            None => (&*home.project, &*home.database, &*home.namespace),
        };
        names::namespace(namespace).map_err(ValueError::custom)?;
        let partition = pb::PartitionId {
            project_id: project.into(),
            database_id: database.into(),
            namespace_id: namespace.into(),
        };
        let path = self.path.iter().map(JsonElement::checked).collect::<Encoded<_>>()?;
        Ok(pb::Key { partition_id: Some(partition), path }.encode_to_vec())
    }
}

impl JsonElement<'_> {
    fn checked(&self) -> Encoded<pb::key::PathElement> {
        let fits = |name: &str| (1..=names::MAX_BYTES).contains(&name.len());
        let id_type = match (self.id, &self.name) {
            _ if !fits(&self.kind) => Err("a kind has 1 to 1,500 bytes"),
            (Some(_), Some(_)) => Err("a step of a key has a name or an ID, and not both"),
            (Some(Number(0)), None) => Err("a key's ID cannot be zero"),
            (Some(Number(id)), None) => Ok(Some(IdType::Id(id))),
            (None, Some(name)) if !fits(name) => Err("a key's name has 1 to 1,500 bytes"),
            (None, name) => Ok(name.clone().map(IdType::Name)),
        };
        let kind = self.kind.clone().into();
        Ok(pb::key::PathElement { kind, id_type: id_type.map_err(ValueError::custom)? })
    }
}

impl JsonProperties<'_> {
    fn encode(&self, out: &mut Vec<u8>, home: &Partition, depth: u8) -> Encoded {
        let mut previous = None;
        self.0.iter().try_for_each(|(Text(name), value)| {
            let encoded = match names::legacy_property(name) {
                Err(rule) => Err(ValueError::custom(rule)),
                Ok(()) if previous.replace(name) == Some(name) => {
                    Err(ValueError::custom("it is there twice"))
                }
                Ok(()) => value.encode(out, Slot::Property(name.as_bytes()), home, depth),
            };
            encoded.map_err(|error| error.in_property(name.as_bytes()))
        })
    }
}

impl JsonValue<'_> {
    fn encode(&self, out: &mut Vec<u8>, slot: Slot<'_>, home: &Partition, depth: u8) -> Encoded {
        let flags = self.flags;
        let mut put = |data: Data<'_>| slot.put(out, data, flags, &[]);
        match &self.data {
            JsonData::Null => put(Data::Null),
            JsonData::Bool(it) => put(Data::Bool(*it)),
            JsonData::Integer(Number(it)) => put(Data::Integer(*it)),
            JsonData::Double(Number(it)) => put(Data::Double(it.to_bits())),
            JsonData::Time(Text(it)) => put(Data::Time(time(it)?.encode(&mut [0; 32]))),
            JsonData::Key(it) => put(Data::Key(&it.complete(home)?)),
            JsonData::Text(Text(it)) => put(Data::Text(it.as_bytes())),
            JsonData::Blob(Text(it)) => put(Data::Blob(&blob(it)?)),
            JsonData::Geo(it) => {
                let point = GeoPoint { latitude: it.latitude.0, longitude: it.longitude.0 };
                put(Raw::parse(&WriteContext::plain(home).value(&point, Index::Yes)?)?.data);
            }
            JsonData::Entity(_) if depth == MAX_ENTITY_DEPTH => {
                return Err(ValueError::custom(
                    "embedded entities cannot be nested more than 20 deep",
                ));
            }
            JsonData::Entity(it) => {
                let opened = slot.open(out, ENTITY);
                if let Some(key) = &it.key {
                    out.put_bytes(ENTITY_KEY, &key.encode(home)?);
                }
                it.properties.encode(out, home, depth + 1)?;
                opened.close(out, flags, &[]);
            }
            JsonData::Array(_) if matches!(slot, Slot::Element) => {
                return Err(ValueError::custom("the service cannot store an array in an array"));
            }
            JsonData::Array(_) if flags.excluded && flags.meaning != VECTOR => {
                return Err(ValueError::custom("`excludeFromIndexes` goes on an array's elements"));
            }
            JsonData::Array(it) => {
                let opened = slot.open(out, ARRAY);
                for (at, element) in it.values.iter().enumerate() {
                    element
                        .encode(out, Slot::Element, home, depth)
                        .map_err(|it| it.in_element(at))?;
                }
                opened.close(out, flags, &[]);
            }
        }
        Ok(())
    }
}

fn blob(text: &str) -> Encoded<Vec<u8>> {
    let text = text.trim_end_matches('=');
    let bytes = STANDARD_NO_PAD.decode(text).or_else(|_| URL_SAFE_NO_PAD.decode(text));
    bytes.map_err(|_| ValueError::custom("a blob is written in base64"))
}

/// Reads a `T`.
struct Wanted<T>(PhantomData<T>);

impl<'de: 'a, 'a> Deserialize<'de> for JsonProperties<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Wanted::<Self>(PhantomData))
    }
}

impl<'de: 'a, 'a> Visitor<'de> for Wanted<JsonProperties<'a>> {
    type Value = JsonProperties<'a>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of properties")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut properties = Vec::<(Text<'a>, _)>::new();
        while let Some(property) = map.next_entry()? {
            properties.push(property);
        }
        properties.sort_by(|(a, _), (b, _)| a.0.cmp(&b.0));
        Ok(JsonProperties(properties))
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for JsonValue<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Wanted::<Self>(PhantomData))
    }
}

impl<'de: 'a, 'a> Visitor<'de> for Wanted<JsonValue<'a>> {
    type Value = JsonValue<'a>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(r#"a value with its type, such as {"stringValue": "text"}"#)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut data = None;
        let mut flags = Flags::default();
        while let Some(member) = map.next_key()? {
            let found = match member {
                ValueMember::Meaning => {
                    flags.meaning = map.next_value()?;
                    continue;
                }
                ValueMember::ExcludeFromIndexes => {
                    flags.excluded = map.next_value()?;
                    continue;
                }
                ValueMember::NullValue => map.next_value().map(|IgnoredAny| JsonData::Null)?,
                ValueMember::BooleanValue => JsonData::Bool(map.next_value()?),
                ValueMember::IntegerValue => JsonData::Integer(map.next_value()?),
                ValueMember::DoubleValue => JsonData::Double(map.next_value()?),
                ValueMember::TimestampValue => JsonData::Time(map.next_value()?),
                ValueMember::KeyValue => JsonData::Key(map.next_value()?),
                ValueMember::StringValue => JsonData::Text(map.next_value()?),
                ValueMember::BlobValue => JsonData::Blob(map.next_value()?),
                ValueMember::GeoPointValue => JsonData::Geo(map.next_value()?),
                ValueMember::EntityValue => JsonData::Entity(map.next_value()?),
                ValueMember::ArrayValue => JsonData::Array(map.next_value()?),
            };
            if data.replace(found).is_some() {
                return Err(de::Error::custom("a value has two types"));
            }
        }
        Ok(JsonValue { data: data.ok_or_else(|| de::Error::custom("a value has no type"))?, flags })
    }
}

trait Numeric: Sized {
    /// `None` for a number that does not fit.
    fn parse(text: &str) -> Option<Self>;
}

impl Numeric for i64 {
    fn parse(text: &str) -> Option<Self> {
        text.parse().ok()
    }
}

impl Numeric for f64 {
    fn parse(text: &str) -> Option<Self> {
        let is_word = || !text.contains(|it: char| it.is_ascii_digit());
        text.parse().ok().filter(|it: &Self| it.is_finite() || is_word())
    }
}

impl<'de, T: Numeric> Deserialize<'de> for Number<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // Through its text, so that no integer is rounded on its way.
        let text = <&serde_json::value::RawValue>::deserialize(deserializer)?.get();
        let wanted = format_args!("a number that fits in {}", std::any::type_name::<T>());
        let invalid = || de::Error::invalid_value(Unexpected::Other("text"), &&*wanted.to_string());
        T::parse(text.trim_matches('"')).map(Self).ok_or_else(invalid)
    }
}
